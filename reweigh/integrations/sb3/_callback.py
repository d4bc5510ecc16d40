"""The callback that turns an ordinary `model.learn()` into a log.

SB3 tells its callbacks of a step one after another, and each may change the model, the step's
arrays or the env. So ours goes before the others, and watches the env while they run.
"""

import inspect
import math
import time
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Real
from weakref import WeakKeyDictionary

import gymnasium
import numpy as np
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    EvalCallback,
    EventCallback,
)
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from reweigh._support.validation import real_number, refuse_rows
from reweigh.callbacks import Callback, Notifier
from reweigh.data.amounts import Grid
from reweigh.data.log import BanditLog, held_log
from reweigh.data.rounds import Rounds, join_rounds
from reweigh.integrations.sb3._amounts import with_bounds
from reweigh.integrations.sb3._draws import (
    algorithm_of,
    amounts_drawn_from,
    epsilon_greedy_drawn_from,
    impose_floor,
    lift_floor,
    require_known,
    require_steady_values,
    softmax_drawn_from,
)
from reweigh.integrations.sb3._policy import (
    PlayedRounds,
    as_rows,
    layout_of,
    raw_rows,
    require_finite,
    training_of,
)
from reweigh.models.observations import as_logged
from reweigh.online.collecting.sources import env_name, multi_step_error, stated_regret

_BLOCK_SECONDS = 0.2

ShownAndPaid = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # contexts, rewards, regrets


class StepLogger(BaseCallback):
    """Turns each step into rounds, and hands those to `_deliver` in blocks."""

    _grid: Grid | None  # of the log, if the action is a number

    def __init__(self, floor: float | None, notifier: Notifier) -> None:
        super().__init__()
        self._floor = 0.0 if floor is None else real_number("floor", floor, 0, 1)
        self._notifier, self._next_look = notifier, notifier.rounds_to_next_look
        self._unsent: list[Rounds] = []
        self._played = self._sent = 0
        self._batch = -1
        self._stopped = False
        self._reordered: list[tuple[CallbackList, list[BaseCallback]]] = []

    @abstractmethod
    def _outcome(self) -> ShownAndPaid:
        """What the env showed and paid in the step just played."""

    def _amounts(self) -> np.ndarray:
        """Those that the env was given in that step."""
        played = self.locals["actions" if isinstance(self.model, SAC) else "clipped_actions"]
        return np.array(played, dtype=np.float64).ravel()

    @abstractmethod
    def _keep(self, rounds: Rounds) -> Rounds:
        """Take a step, and give those of its rounds that count."""

    @abstractmethod
    def _deliver(self, block: Rounds) -> bool:
        """Take a block, and say whether to stop."""

    def on_training_start(self, locals_: dict[str, object], globals_: dict[str, object]) -> None:
        with self._leaving_on_error():
            super().on_training_start(locals_, globals_)

    def on_step(self) -> bool:
        with self._leaving_on_error():
            return super().on_step()

    def _init_callback(self) -> None:
        require_known(self.model)
        self._env, self._watch = self.training_env, _watch_of(self.training_env)
        self._watch.start(self._env)

    def _on_training_start(self) -> None:
        self._go_first(self.locals["callback"])
        if isinstance(self.model, DQN):
            require_steady_values(self.model)
        if isinstance(self.model, DQN | SAC):
            # SB3 gives this space the env's own seed, which ties random actions to the contexts.
            space = self.model.action_space
            space.seed(int(space.np_random.integers(2**62)))
        if self._floor:
            impose_floor(self.model, self._floor)
        self._timesteps, self._stopped = self.model.num_timesteps, False
        self._sent_at = self._paused_at = time.monotonic()
        self._pause = math.inf

    def _on_rollout_start(self) -> None:
        self._batch += 1
        self._watch.streams_left = []  # unless this call of `learn` ends well
        if self._played:
            self._pause = time.monotonic() - self._paused_at
        stated = self.logger.name_to_value
        if losses := {
            key: float(stated[key])
            for key in stated
            if key.startswith("train/") and isinstance(stated[key], Real)
        }:
            self._notifier.on_step("collect", {"round": self._played, **losses})
        self._hand_back()

    def _on_rollout_end(self) -> None:
        self._hand_over()
        self._paused_at = time.monotonic()
        # The model now trains, probably for as long as it did last time.
        if self._paused_at + self._pause > self._sent_at + _BLOCK_SECONDS:
            self._send()

    def _on_training_end(self) -> None:
        self._leave()
        self._watch.streams_left = [] if self._watch.tripped else _streams(self._env)
        self._send()

    def _record_step(self) -> None:
        self._require_unbroken_play()
        drawn = self._drawn_actions() if self._grid is None else self._drawn_amounts(self._grid)
        contexts, rewards, regrets = self._outcome()
        refuse_rows(
            ~np.isfinite(rewards),
            lambda row: f"the env paid {rewards[row]}, not a finite reward",
            self._played,
        )
        batches = np.full(len(rewards), self._batch)
        rounds = drawn(contexts, rewards=rewards, batches=batches, regrets=regrets)
        self._unsent.append(self._keep(rounds))
        self._played += self._unsent[-1].size
        self._hand_over()
        look = self._next_look(self._sent) or math.inf
        if self._played - self._sent >= look or time.monotonic() > self._sent_at + _BLOCK_SECONDS:
            self._send()
        self._hand_back()

    def _drawn_actions(self) -> "partial[Rounds]":
        model, actions = self.model, np.array(self.locals["actions"], dtype=np.int64).ravel()
        if (masks := self.locals.get("action_masks")) is not None:
            masks = np.array(masks, dtype=bool).reshape(len(actions), -1)
        if isinstance(model, DQN):
            given = epsilon_greedy_drawn_from(model)
            if self.locals["num_collected_steps"] > 1:
                self._batch += 1  # one coin serves a step's envs, so each step is a batch
        else:
            given = softmax_drawn_from(model, actions, masks, self.locals["log_probs"])
        return partial(
            Rounds,
            actions=actions,
            propensities=given[np.arange(len(actions)), actions],
            probabilities=given,
            masks=None if masks is None or masks.all() else masks,
        )

    def _drawn_amounts(self, grid: Grid) -> "partial[Rounds]":
        """Without the cells' chances, which would say that a draw is uniform within each."""
        law, amounts = amounts_drawn_from(self.model, grid), self._amounts()
        places, densities = grid.places(amounts), law.densities(amounts)
        return partial(
            Rounds,
            actions=places,
            propensities=densities * grid.widths[places],
            amounts=amounts,
            densities=densities,
        )

    def _require_unbroken_play(self) -> None:
        if self.locals["env"] is not self._env:
            raise ValueError("the model's env was replaced during learn, so its log must end here")
        self._timesteps += self._env.num_envs
        if self._timesteps != self.model.num_timesteps:
            raise _misplaced("this LogCallback was called only now and then")
        if self._watch.tripped:
            raise _shared_env("another callback has played the training env")

    def _send(self) -> None:
        while self._unsent and not self._stopped:
            held = join_rounds(self._unsent)
            block = held.cut(0, self._next_look(self._sent) or held.size)
            self._unsent = [held.cut(block.size, held.size)] if block.size < held.size else []
            self._sent += block.size
            self._stopped = self._deliver(block)
        self._sent_at = time.monotonic()

    def _go_first(self, top: BaseCallback) -> None:
        """Put the loggers at the head of this call's callbacks, and the end of the watch last."""
        lists = [each for each in _nested(top) if isinstance(each, CallbackList)]
        for each in lists:
            order = sorted(each.callbacks, key=lambda child: not _holds_logger(child))
            if each is top and not isinstance(order[-1], _EndOfWatch):
                order.append(end := _EndOfWatch())
                end.init_callback(self.model)
            if order != each.callbacks:
                self._reordered.append((each, each.callbacks))
                each.callbacks = order
        for each in _nested(top):
            if each is self:
                self._is_alone = top is self
                return
            if not isinstance(each, StepLogger | CallbackList):
                raise _misplaced(f"a {type(each).__name__} stands before this LogCallback")

    def _hand_over(self) -> None:
        """Other callbacks may run from now on."""
        if self._notifier.callbacks or not self._is_alone:
            self._watch.arm(self._env)

    def _hand_back(self) -> None:
        if self._is_alone:
            self._watch.disarm()

    def _leave(self) -> None:
        lift_floor(self.model)
        self._watch.disarm()
        for each, order in self._reordered:
            each.callbacks = order
        self._reordered = []

    @contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._leave()
            raise


class LogCallback(StepLogger):
    """Pass it to `learn` of PPO, A2C, DQN, SAC or MaskablePPO; `log` then holds every round played.

    The log has raw contexts and rewards, also under VecNormalize, and the very distribution that
    each action was drawn from. Further calls of `learn` add to it.

    Args:
        floor: The least probability of each allowed action while `learn` runs, at most 1/K.
            Without one, a confident model leaves a log that says little of other actions.
            If the action is a number, it is the share of draws that are uniform over the range.
        callbacks: reweigh's own, such as a tracker, which follow the rounds as in `collect`.

    Examples:
        >>> from stable_baselines3 import A2C
        >>> recorder = LogCallback(floor=0.05)
        >>> model = A2C("MlpPolicy", "reweigh/Linear-v0", seed=0).learn(10, callback=recorder)
        >>> len(recorder.log)
        10
    """

    def __init__(self, floor: float | None = None, *, callbacks: Iterable[Callback] = ()) -> None:
        super().__init__(floor, Notifier(callbacks))
        self._warned_of_masks = False
        self._rounds: PlayedRounds

    @property
    def log(self) -> BanditLog:
        """The rounds so far, also during `learn` or after it raised."""
        if not self._played:
            raise ValueError("nothing is logged yet: first call model.learn(..., callback=this)")
        return self._rounds.log()

    def _on_training_start(self) -> None:
        model, env = self.model, self._env
        _refuse_evaluation_on(env, self.locals["callback"])
        if not self.locals["reset_num_timesteps"] and not self._sees_the_current_round():
            model._last_obs = env.reset()
            if (normalizer := model.get_vec_normalize_env()) is not None:
                model._last_original_obs = normalizer.get_original_obs()
            self._watch.start(env)
        self._shown = raw_rows(model, model._last_obs)
        require_finite(self._shown, self._played)
        self._follow(model)
        super()._on_training_start()
        config = {
            "env": _env_name(env),
            "agent": algorithm_of(model).__name__,
            "seed": model.seed,
            "num_envs": env.num_envs,
            "floor": self._floor,
            "agent_settings": resolved_settings(model),
        }
        rounds = self._played + self.locals["total_timesteps"] - model.num_timesteps
        self._notifier.on_start("collect", rounds, config)

    def _follow(self, model: BaseAlgorithm) -> None:
        """The next rounds are this model's."""
        layout = layout_of(self._env)
        self._grid = with_bounds(layout.header.grid, model)
        fresh = PlayedRounds(
            layout.on_grid(self._grid), isinstance(model, DQN) and model.n_envs > 1
        )
        if not self._played:
            self._rounds = fresh
        elif (fresh.layout, fresh.header) != (self._rounds.layout, self._rounds.header):
            raise ValueError(
                "this LogCallback holds rounds with other actions, features or kind of draws; "
                "make a new one for this model"
            )
        if self._rounds not in (logs := training_of(model).callback_logs):
            logs.append(self._rounds)

    def _on_step(self) -> bool:
        self._record_step()
        require_finite(self._shown, self._played)
        return not self._stopped

    def _on_training_end(self) -> None:
        super()._on_training_end()
        if self._played and self._notifier.callbacks:
            self._notifier.on_end("collect", self.log)

    def _outcome(self) -> ShownAndPaid:
        if not self.locals["dones"].all():
            raise multi_step_error(_env_name(self._env))
        if self.locals.get("action_masks") is None and not self._warned_of_masks:
            self._warn_of_masks()
        contexts, self._shown = self._shown, raw_rows(self.model, self.locals["new_obs"])
        normalizer = self.model.get_vec_normalize_env()
        paid = self.locals["rewards"] if normalizer is None else normalizer.get_original_reward()
        rewards = np.array(paid, dtype=np.float64)
        stated = list(map(stated_regret, self.locals["infos"], rewards))
        return contexts, rewards, None if None in stated else np.array(stated, dtype=np.float64)

    def _keep(self, rounds: Rounds) -> Rounds:
        self._rounds.add(rounds)
        return rounds

    def _deliver(self, block: Rounds) -> bool:
        first_round = self._sent - block.size
        header = self._rounds.header
        return self._notifier.on_rounds(held_log(header, as_logged(header, block), first_round))

    def _warn_of_masks(self) -> None:
        infos = self._env.unwrapped.reset_infos
        if not all(np.all(info["action_mask"]) for info in infos if "action_mask" in info):
            self._warned_of_masks = True
            warnings.warn(
                f"{_env_name(self._env)} forbids some actions, but this model plays "
                "them all, so the log has no masks. MaskablePPO keeps to them.",
                stacklevel=2,
            )

    def _sees_the_current_round(self) -> bool:
        """After an early stop, or other use of its env, a model recalls a context that is gone."""
        inner, recalled = self._env.unwrapped, self.model._last_obs
        if not isinstance(inner, DummyVecEnv) or self.model.get_vec_normalize_env() is not None:
            return False
        current = as_rows(inner.observation_space, inner._obs_from_buf(), inner.num_envs)
        moved = self._watch.streams_left not in (None, _streams(inner))
        return not moved and np.array_equal(current, raw_rows(self.model, recalled))


class _EnvWatch:
    """Whether anyone but the model has played its env.

    A model remembers the context that it was last shown. Once someone else has stepped or reset
    the env, its next action is paid for another context. No wrapper would notice that, since a
    callback can play the innermost env. So while other callbacks run, that env's methods have a
    tripwire, which takes itself off at the first call.
    """

    def __init__(self) -> None:
        self.tripped = False
        # Nothing is watched between two calls of `learn`, but the envs' random streams move.
        self.streams_left: list[str] | None = None
        self._wired: list[tuple[object, str, object | None]] = []  # with what the env itself had

    def start(self, env: VecEnv) -> None:
        """The model's last observation is current."""
        self.tripped = False
        self.arm(env)

    def arm(self, env: VecEnv) -> None:
        for inner in () if self._wired else _innermost(env):
            for name in ("reset", "step_async" if isinstance(inner, VecEnv) else "step"):
                self._wired.append((inner, name, vars(inner).get(name)))
                setattr(inner, name, partial(self._trip, getattr(inner, name)))

    def disarm(self) -> None:
        for inner, name, own in self._wired:
            vars(inner).pop(name, None)
            if own is not None:
                setattr(inner, name, own)
        self._wired = []

    def _trip(self, method: Callable[..., object], *arguments: object, **options: object) -> object:
        self.tripped = True
        self.disarm()
        return method(*arguments, **options)


_WATCHES: "WeakKeyDictionary[VecEnv, _EnvWatch]" = WeakKeyDictionary()


def _watch_of(env: VecEnv) -> _EnvWatch:
    return _WATCHES.setdefault(env.unwrapped, _EnvWatch())


class _EndOfWatch(BaseCallback):
    """The last of the callbacks, after which the model itself plays."""

    def _on_rollout_start(self) -> None:
        self._on_step()

    def _on_step(self) -> bool:
        _watch_of(self.training_env).disarm()
        return True


def _streams(env: VecEnv) -> list[str]:
    envs = [each for each in _innermost(env) if isinstance(each, gymnasium.Env)]
    return [repr(each.np_random.bit_generator.state) for each in envs]


def _refuse_evaluation_on(env: VecEnv, callback: BaseCallback) -> None:
    """The commonest case, which need not wait for the first evaluation."""
    ours = set(map(id, _innermost(env)))
    for each in _nested(callback):
        if isinstance(each, EvalCallback) and ours & set(map(id, _innermost(each.eval_env))):
            raise _shared_env(f"{type(each).__name__} plays the training env itself")


def _nested(callback: BaseCallback | None) -> Iterator[BaseCallback | None]:
    yield callback
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            yield from _nested(child)
    elif isinstance(callback, EventCallback):
        yield from _nested(callback.callback)


def _innermost(env: VecEnv) -> list[gymnasium.Env | VecEnv]:
    """Envs in other processes can be played only through their vector env."""
    inner = env.unwrapped
    return [each.unwrapped for each in inner.envs] if isinstance(inner, DummyVecEnv) else [inner]


def _holds_logger(callback: BaseCallback) -> bool:
    return any(isinstance(each, StepLogger) for each in _nested(callback))


def _shared_env(cause: str) -> ValueError:
    return ValueError(
        f"{cause}, so rewards would be logged against the wrong contexts. Give it an env of its own"
    )


def _misplaced(how: str) -> ValueError:
    return ValueError(
        f"{how}, and a log must have every step as it was played. Pass it to learn itself, alone "
        "or in a list"
    )


def _env_name(env: VecEnv) -> str:
    if isinstance(inner := env.unwrapped, DummyVecEnv):
        return env_name(inner.envs[0])
    spec = env.get_attr("spec", [0])[0] if env.has_attr("spec") else None
    return "the model's env" if spec is None else str(spec.id)


def resolved_settings(model: BaseAlgorithm) -> dict[str, object]:
    """Those of the algorithm's arguments that the model still holds, as JSON values."""
    names = inspect.signature(algorithm_of(model)).parameters.keys() & vars(model).keys()
    settings = {name: _plain(vars(model)[name]) for name in sorted(names - {"env", "policy"})}
    for name in names & {"learning_rate", "clip_range", "clip_range_vf"}:
        if callable(schedule := vars(model)[name]):
            settings[name] = float(schedule(1.0))  # at the start of training
    return settings | {
        "policy": type(model.policy).__name__,
        "net_arch": _plain(model.policy.net_arch),
        "normalize": model.get_vec_normalize_env() is not None,
    }


def _plain(value: object) -> object:
    if isinstance(value, TrainFreq):
        return value.frequency
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, type):
        return value.__name__
    return value if isinstance(value, str | int | float | None) else str(value)
