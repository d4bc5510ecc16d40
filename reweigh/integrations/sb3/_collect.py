"""Models in `collect`, where they train as usual on an env that is lent, and models by name."""

import contextlib
import copy
import inspect
import math
import random
from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn
from torch.nn import ReLU

from reweigh._support.documents import fingerprint
from reweigh._support.sampling import spawn_streams
from reweigh._support.validation import missing_extra, real_number, whole_number
from reweigh.data.amounts import Grid
from reweigh.data.lineage import Lineage, world_of
from reweigh.data.log import BanditLog, with_header
from reweigh.data.rounds import Rounds
from reweigh.envs._layout import Layout, OfferLayout
from reweigh.envs._texts import TextLayout
from reweigh.integrations.sb3._amounts import with_bounds
from reweigh.integrations.sb3._callback import ShownAndPaid, StepLogger, resolved_settings
from reweigh.integrations.sb3._draws import (
    algorithm_of,
    floored_actions,
    require_floor_fits,
    require_known,
)
from reweigh.integrations.sb3._policy import as_observations, require_finite, training_of
from reweigh.online.collecting.recorder import Recorder
from reweigh.online.collecting.sources import (
    AnyEnv,
    BulkSource,
    Source,
    env_layout,
    env_name,
    env_spaces,
    open_source,
)

_EXPLORED_SHARE = 0.05  # the default floor, times the number of actions
_SIDE_BY_SIDE = 16  # an on-policy model stands still during a rollout, so this only saves time
_LEAST = {"learning_starts": 0, "verbose": 0, "gradient_steps": -1, "sde_sample_freq": -1}
_FOR_SAC, _FOR_CLIPPED = {"net_arch": [64, 64]}, {"log_std_init": -0.7}
_SHARES = ("exploration_", "gamma", "gae_lambda", "tau")


class ModelPlayer:
    """The `Player` for a model, which learns inside SB3's own loop."""

    def __init__(
        self,
        env: AnyEnv,
        model: BaseAlgorithm,
        layout: Layout,
        batch_size: int,
        seed: int,
        delay: int,
        resume: bool,
    ) -> None:
        if resume:
            raise ValueError(
                "a stable-baselines3 agent cannot resume: its state is not plain arrays"
            )
        if batch_size != 1:
            raise ValueError(
                "a stable-baselines3 agent updates on its own schedule: "
                "set its n_steps or train_freq, not the batch size"
            )
        if delay:
            raise ValueError(
                "a stable-baselines3 agent learns from each step at once: it takes no delay"
            )
        require_known(model)
        env_seed, self._rng = spawn_streams(seed)
        self._model, self._training, grid = model, training_of(model), layout.header.grid
        self.layout = layout.on_grid(with_bounds(grid, model))
        rescales = grid is not None and grid == self._training.rescaled_to
        self._env = _LentEnv(open_source(env, env_seed), self.layout, model.n_envs, rescales)
        # DQN tosses one coin for all the envs of a step.
        self.shared_draws = isinstance(model, DQN) and self._env.num_envs > 1

    def play(self, rounds: int, recorder: Recorder, config: Mapping[str, object]) -> None:
        model, floor = self._model, self._training.floor
        collector = _Collector(self._env, rounds, recorder, floor)
        resolved = {
            "num_envs": self._env.num_envs,
            "floor": floor,
            "agent_settings": resolved_settings(model),
        }
        recorder.notifier.on_start("collect", rounds, {**config, **resolved})
        with _own_randomness(), _lending(model, self._env):
            set_random_seed(int(self._rng.integers(2**31)))
            model.action_space.seed(int(self._rng.integers(2**62)))
            try:
                model.learn(rounds, callback=collector, reset_num_timesteps=False)
            finally:
                collector.close()

    def remember(self, log: BanditLog, planned_id: str) -> None:
        # The run's id says nothing of the weights, so other runs may have it too. Its first half
        # still tells the logs that repeat these contexts and this noise.
        own = f"{world_of(planned_id)}-{fingerprint(log.propensities)}"
        self._training.collected.append(Lineage.of(with_header(log, run_id=own)))
        self._training.lent, self._training.lent_at = self.layout, self._model.start_time


class _LentEnv(VecEnv):
    """Any single or vector Gymnasium env as SB3's VecEnv. It keeps the last step in float64.

    If it `rescales`, an amount is chosen from -1 to 1, which is where a fresh network plays.
    """

    def __init__(self, source: Source, layout: Layout, wanted_width: int, rescales: bool) -> None:
        if isinstance(layout, TextLayout):
            raise ValueError(
                f"stable-baselines3 takes only numbers, and {env_name(source.env)} shows text. "
                "Use AutoAgent (--agent auto), or wrap the env so that it shows numbers"
            )
        self._attributes: dict[str, object] = {
            "render_mode": None,
            "action_labels": layout.labels,
            "feature_names": layout.names,
            "_offer_layout": layout if isinstance(layout, OfferLayout) else None,
            "action_masks": self.action_masks,
        }
        # Only a built-in env can show any number of rounds at once.
        width = wanted_width if isinstance(source, BulkSource) else source.width
        self.grid: Grid | None = layout.header.grid
        self._rescaled_to, own = self.grid if rescales else None, source.actions
        actions = spaces.Discrete(len(layout.labels)) if self.grid is None else own
        actions = spaces.Box(-1, 1, (1,)) if self._rescaled_to else actions
        super().__init__(width, env_spaces(source.env)[0], actions)
        self.name, self._source = env_name(source.env), source
        self._rounds = 0

    def reset(self) -> VecEnvObs:
        self._contexts, self._masks = self._source.observe(self.num_envs)
        require_finite(self._contexts, self._rounds)
        return as_observations(self.observation_space, self._contexts)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions if self.grid is None else actions.astype(np.float64).ravel()
        if (grid := self._rescaled_to) is not None:
            amounts = np.interp(self.actions, (-1, 1), grid.ends)
            self.actions = amounts.astype(self._source.actions.dtype).astype(np.float64)

    def step_wait(self) -> VecEnvStepReturn:
        rewards, regrets = self._source.act(self.actions)
        self.played = self._contexts, self._masks, rewards, regrets
        self._rounds += self.num_envs
        infos = [{"episode": {"r": reward, "l": 1}} for reward in rewards.tolist()]
        return self.reset(), rewards.astype(np.float32), np.ones(self.num_envs, dtype=bool), infos

    def action_masks(self) -> np.ndarray:
        everything = np.ones((self.num_envs, self.action_space.n), dtype=bool)
        return everything if self._masks is None else self._masks

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[object]:
        if attr_name not in self._attributes:
            raise AttributeError(attr_name)
        return [self._attributes[attr_name] for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        self._attributes[attr_name] = value

    def env_method(
        self, method_name: str, *_: object, indices: VecEnvIndices = None, **__: object
    ) -> list[object]:
        self.get_attr(method_name)  # the only method among them is this
        rows = self.action_masks()
        return [rows[index] for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def close(self) -> None:
        """The env is its owner's to close."""


class _Collector(StepLogger):
    """Hands the recorder exactly `rounds` rounds, unless it says stop."""

    def __init__(self, env: _LentEnv, rounds: int, recorder: Recorder, floor: float | None) -> None:
        super().__init__(floor, recorder.notifier)
        self._lent, self._rounds, self._recorder = env, rounds, recorder
        self._grid = env.grid

    def close(self) -> None:
        """SB3 does not end a call of `learn` that raised."""
        if self._played:
            self._on_training_end()

    def _on_step(self) -> bool:
        if self._stopped:
            return False
        self._record_step()
        # After a full last rollout the model trains once more, and then ends by itself.
        ends_rollout = self.locals.get("n_steps", 0) + 1 == self.locals.get("n_rollout_steps")
        return not self._stopped and (self._played < self._rounds or ends_rollout)

    def _outcome(self) -> ShownAndPaid:
        contexts, masks, rewards, regrets = self._lent.played
        if masks is not None and not masks.all() and self.locals.get("action_masks") is None:
            raise ValueError(
                f"{self._lent.name} forbids some actions, and {algorithm_of(self.model).__name__} "
                "ignores masks: use MaskablePPO (maskable-ppo)"
            )
        return contexts, rewards, regrets

    def _amounts(self) -> np.ndarray:
        return self._lent.actions

    def _keep(self, rounds: Rounds) -> Rounds:
        return rounds.cut(0, self._rounds - self._played)

    def _deliver(self, block: Rounds) -> bool:
        return self._recorder.add(block)


@contextlib.contextmanager
def _lending(model: BaseAlgorithm, env: _LentEnv) -> Iterator[None]:
    """Put `env` in the place of the model's own, under the same running normalisation."""
    buffer = "replay_buffer" if isinstance(model, DQN | SAC) else "rollout_buffer"
    own = {key: getattr(model, key) for key in ("env", "n_envs", "_vec_normalize_env", buffer)}
    try:
        try:
            if (normalizer := copy.copy(model.get_vec_normalize_env())) is not None:
                normalizer.set_venv(env)  # the copy shares the statistics, and has no env
            model.n_envs = env.num_envs
            model.set_env(normalizer or env)
        except (AssertionError, ValueError) as error:
            problem = f"the model was made for another env than {env.name}: {error}"
            raise ValueError(problem) from error
        if env.num_envs != own["n_envs"]:
            setattr(model, buffer, _fresh(model, buffer))
        yield
    finally:
        vars(model).update(own, _last_obs=None)


def _fresh(model: BaseAlgorithm, buffer: str) -> BaseBuffer:
    """An empty buffer for the model's present number of envs."""
    twin = copy.copy(model)
    vars(twin).update({buffer: None, "seed": None})
    twin._setup_model()
    return getattr(twin, buffer)


@contextlib.contextmanager
def _own_randomness() -> Iterator[None]:
    """SB3 seeds and draws from the global generators, which the caller gets back as they were."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        # Asked for all of them, torch would start up every GPU.
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


def make_model(name: str, env: AnyEnv, seed: int, /, **settings: object) -> BaseAlgorithm:
    """`settings` are the algorithm's own, and `floor`, `normalize`, `n_envs` and `update_every`."""
    algorithm = _algorithm(name)
    _require_settings(name, algorithm, settings)
    env_seed, draws = spawn_streams(seed)
    asked = cast(int | None, settings.pop("n_envs", None))
    every = cast(int | None, settings.pop("update_every", None))
    if every and (own := settings.keys() & {"n_steps", "train_freq"}):
        raise ValueError(f"{min(own)} also sets the rounds between updates: give only one of them")
    side_by_side = 1 if algorithm is DQN else math.gcd(every or 0, _SIDE_BY_SIDE)
    layout = env_layout(env)
    played = _LentEnv(open_source(env, env_seed), layout, asked or side_by_side, rescales=True)
    if asked not in (None, width := played.num_envs):
        kind = "vector env" if isinstance(env, VectorEnv) else "env"
        raise ValueError(f"n_envs must be {width} for the {kind} {env_name(env)}, not {asked}")
    space, n_actions = played.observation_space, floored_actions(played.action_space)
    floor = real_number("floor", settings.pop("floor", _EXPLORED_SHARE / n_actions) or 0, 0, 1)
    require_floor_fits(floor, n_actions)
    if settings.pop("normalize", True):
        numbers = isinstance(space, spaces.Box) and not is_image_space(space)
        played = VecNormalize(played, norm_obs=numbers, gamma=0.0)
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    chosen = {"policy": policy, "device": "cpu", **_defaults(algorithm, width, every), **settings}
    clips = layout.header.grid is not None and algorithm in (PPO, A2C)
    # A fresh tanh network is an odd function, and stays blind to rewards that are even in x.
    chosen["policy_kwargs"] = {
        "activation_fn": ReLU,
        **(_FOR_SAC if algorithm is SAC else _FOR_CLIPPED if clips else {}),
        **cast(dict, settings.get("policy_kwargs") or {}),
    }
    try:
        with _own_randomness():
            model = algorithm(env=played, seed=int(draws.spawn(1)[0].integers(2**31)), **chosen)
    except (AssertionError, TypeError, ValueError, NotImplementedError, RuntimeError) as error:
        raise ValueError(f"cannot make {name!r} for {env_name(env)}: {error}") from error
    if not (model.verbose or model.tensorboard_log):
        model.set_logger(Logger(None, []))  # the default one leaves a temporary folder behind
    training_of(model).floor, training_of(model).rescaled_to = floor, layout.header.grid
    return model


def _algorithm(name: str) -> type[BaseAlgorithm]:
    if name != "maskable-ppo":
        return {"ppo": PPO, "a2c": A2C, "dqn": DQN, "sac": SAC}[name]
    try:
        from sb3_contrib import MaskablePPO
    except ImportError as error:
        raise missing_extra("sb3-contrib", "sb3") from error
    return MaskablePPO


def _defaults(algorithm: type[BaseAlgorithm], width: int, every: int | None) -> dict[str, object]:
    """Nothing follows a round, so nothing is discounted, and updates can come often."""
    if algorithm in (DQN, SAC):
        own = {"exploration_fraction": 0.2} if algorithm is DQN else {"ent_coef": "auto_0.1"}
        return {
            "gamma": 0.0,
            "learning_rate": 2e-3,
            "learning_starts": 200,
            "buffer_size": 100_000,
            "batch_size": 128,
            "train_freq": -(-every // width) if every else max(16 // width, 1),
            **own,
        }
    n_steps = -(-(every or (32 if algorithm is A2C else 256)) // width)
    normalize = n_steps * width > 1  # one round has no spread to scale by
    if algorithm is A2C:
        return {
            "gamma": 0.0,
            "learning_rate": 7e-4,
            "n_steps": n_steps,
            "normalize_advantage": normalize,
            "ent_coef": 0.01,
        }
    return {
        "gamma": 0.0,
        "learning_rate": 2e-3,
        "n_steps": n_steps,
        "batch_size": 128 if n_steps * width % 128 == 0 else n_steps * width,
        "normalize_advantage": normalize,
        "n_epochs": 4,
        "ent_coef": 0.01,
    }


def _require_settings(
    name: str, algorithm: type[BaseAlgorithm], settings: dict[str, object]
) -> None:
    """SB3 finds most bad values only when it first trains."""
    defaults = {
        key: parameter.default
        for key, parameter in inspect.signature(algorithm).parameters.items()
        if key not in ("env", "seed") and not key.startswith("_")
    }
    defaults |= {"floor": None, "normalize": True, "n_envs": 1, "update_every": 1}
    for key, value in settings.items():
        if key not in defaults:
            raise ValueError(
                f"{name!r} has no setting {key!r}; its settings are: {', '.join(defaults)}"
            )
        default = defaults[key]
        if isinstance(default, bool):
            if not isinstance(value, bool):
                raise ValueError(f"{key} must be true or false, not {value!r}")
        elif isinstance(default, int):
            whole_number(key, value, _LEAST.get(key, 1))
        elif isinstance(default, float) and not callable(value):
            real_number(key, value, 0, 1 if key.startswith(_SHARES) else math.inf)
        elif key.endswith("_kwargs") and not isinstance(value, dict | None):
            raise ValueError(f"{key} must be a dict, not {value!r}")
        elif key in ("target_kl", "clip_range_vf") and value is not None:
            real_number(key, value, 0)
