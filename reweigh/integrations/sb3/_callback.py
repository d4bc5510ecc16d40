"""The callback that turns an ordinary `model.learn()` into a log."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

from reweigh._collecting.sources import multi_step_error, stated_regret
from reweigh._core.callbacks import Notifier
from reweigh._core.log import BanditLog, held_log
from reweigh._core.rounds import Rounds
from reweigh.integrations.sb3._action_draws import ActionDraw, algorithm_of
from reweigh.integrations.sb3._envs import as_rows, raw_space, require_finite, vec_env_name
from reweigh.integrations.sb3._watcher import Outcome, Watcher


class LogCallback(Watcher):
    """Pass it to `learn` of PPO, A2C, DQN or MaskablePPO; `log` then holds every round played.

    The log has raw contexts and rewards, also under VecNormalize, and the very distribution that
    each action was drawn from. Further calls of `learn` add to it.

    floor      the least probability of each allowed action while `learn` runs, at most 1/K.
               Without one, a confident model leaves a log that says little of other actions.
    callbacks  reweigh's own, such as a tracker, which follow the rounds as they do in `collect`.
    """

    def __init__(self, floor: float | None = None, *, callbacks: Iterable[Any] = ()) -> None:
        self._notifier = Notifier(callbacks)
        super().__init__(floor, self._notifier.rounds_to_next_look)
        self._warned_of_masks = False

    @property
    def log(self) -> BanditLog:
        """The rounds so far, also during `learn` or after it raised."""
        if not self._played:
            raise ValueError("nothing is logged yet: first call model.learn(..., callback=this)")
        return self._history.log()

    def _on_training_start(self) -> None:
        model, env = self.model, self.training_env
        _refuse_evaluation_on(env, self.locals["callback"])
        self._space = raw_space(env)
        if not self.locals["reset_num_timesteps"] and not self._sees_the_current_round():
            model._last_obs = env.reset()
            if (normalizer := model.get_vec_normalize_env()) is not None:
                model._last_original_obs = normalizer.get_original_obs()
        self._shown = self._raw_rows(model._last_obs)
        require_finite(self._shown, self._played)
        super()._on_training_start()
        config = {
            "env": vec_env_name(env),
            "agent": algorithm_of(model).__name__,
            "seed": model.seed,
            "num_envs": env.num_envs,
            "floor": self._floor,
        }
        rounds = self._played + self.locals["total_timesteps"] - model.num_timesteps
        self._notifier.on_start("collect", rounds, config)

    def _on_step(self) -> bool:
        self._record_step()
        self._shown = self._raw_rows(self.locals["new_obs"])
        require_finite(self._shown, self._played)
        return not self._stopped

    def _on_training_end(self) -> None:
        super()._on_training_end()
        if self._played and self._notifier.callbacks:
            self._notifier.on_end("collect", self.log)

    def _outcome(self, draw: ActionDraw) -> Outcome:
        if not self.locals["dones"].all():
            raise multi_step_error(vec_env_name(self.training_env))
        if self.locals.get("action_masks") is None and not self._warned_of_masks:
            self._warn_of_masks()
        normalizer = self.model.get_vec_normalize_env()
        rewards = self.locals["rewards"] if normalizer is None else normalizer.get_original_reward()
        stated = list(map(stated_regret, self.locals["infos"], rewards))
        regrets = None if None in stated else np.array(stated, dtype=np.float64)
        return self._shown, np.array(rewards, dtype=np.float64), regrets

    def _deliver(self, block: Rounds) -> bool:
        first_round = self._sent - block.size
        return self._notifier.on_rounds(held_log(self._history.header, block, first_round))

    def _warn_of_masks(self) -> None:
        infos = self.training_env.unwrapped.reset_infos
        if not all(np.all(info["action_mask"]) for info in infos if "action_mask" in info):
            self._warned_of_masks = True
            warnings.warn(
                f"{vec_env_name(self.training_env)} forbids some actions, but this model plays "
                "them all, so the log has no masks. MaskablePPO keeps to them.",
                stacklevel=2,
            )

    def _raw_rows(self, seen: Any) -> np.ndarray:
        normalizer = self.model.get_vec_normalize_env()
        raw = seen if normalizer is None else normalizer.get_original_obs()
        return as_rows(self._space, raw, self.training_env.num_envs)

    def _sees_the_current_round(self) -> bool:
        """After an early stop, or other use of its env, a model recalls a context that is gone."""
        inner, recalled = self.training_env.unwrapped, self.model._last_obs
        if not isinstance(inner, DummyVecEnv) or self.model.get_vec_normalize_env() is not None:
            return False
        current = as_rows(inner.observation_space, inner._obs_from_buf(), inner.num_envs)
        return np.array_equal(current, self._raw_rows(recalled))


def _refuse_evaluation_on(env: Any, callback: Any) -> None:
    for each in _nested(callback):
        other = getattr(each, "eval_env", None)
        if other is not None and _innermost(other) & _innermost(env):
            raise ValueError(
                f"{type(each).__name__} plays the training env itself, so rewards would be logged "
                "against the wrong contexts. Give it an env of its own"
            )


def _nested(callback: Any) -> Iterator[Any]:
    yield callback
    for child in getattr(callback, "callbacks", None) or [getattr(callback, "callback", None)]:
        if child is not None:
            yield from _nested(child)


def _innermost(env: Any) -> set[int]:
    return {id(each.unwrapped) for each in getattr(env.unwrapped, "envs", [env])}
