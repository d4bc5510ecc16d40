"""The callback that turns an ordinary `model.learn()` into a log."""

import warnings
from collections.abc import Iterable

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

from reweigh.callbacks import Callback, Notifier
from reweigh.data.log import BanditLog, held_log
from reweigh.data.rounds import Rounds
from reweigh.integrations.sb3._action_draws import algorithm_of
from reweigh.integrations.sb3._env_use import refuse_evaluation_on
from reweigh.integrations.sb3._envs import (
    as_rows,
    raw_rows,
    require_finite,
    vec_env_name,
)
from reweigh.integrations.sb3._settings import resolved_settings
from reweigh.integrations.sb3._step_logger import ShownAndPaid, StepLogger
from reweigh.integrations.sb3._supervision import PlayedStep
from reweigh.models.observations import as_logged
from reweigh.online.collecting.sources import multi_step_error, stated_regret


class LogCallback(StepLogger):
    """Pass it to `learn` of PPO, A2C, DQN or MaskablePPO; `log` then holds every round played.

    The log has raw contexts and rewards, also under VecNormalize, and the very distribution that
    each action was drawn from. Further calls of `learn` add to it.

    Args:
        floor: The least probability of each allowed action while `learn` runs, at most 1/K.
            Without one, a confident model leaves a log that says little of other actions.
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

    @property
    def log(self) -> BanditLog:
        """The rounds so far, also during `learn` or after it raised."""
        if not self._played:
            raise ValueError("nothing is logged yet: first call model.learn(..., callback=this)")
        return self._history.log()

    def _on_training_start(self) -> None:
        model, env = self.model, self.training_env
        refuse_evaluation_on(env, self.locals["callback"])
        if not self.locals["reset_num_timesteps"] and not self._sees_the_current_round():
            model._last_obs = env.reset()
            if (normalizer := model.get_vec_normalize_env()) is not None:
                model._last_original_obs = normalizer.get_original_obs()
            self._supervision.env_use.claim()
        require_finite(raw_rows(model, model._last_obs), self._played)
        super()._on_training_start()
        config = {
            "env": vec_env_name(env),
            "agent": algorithm_of(model).__name__,
            "seed": model.seed,
            "num_envs": env.num_envs,
            "floor": self._floor,
            "agent_settings": resolved_settings(model),
        }
        rounds = self._played + self.locals["total_timesteps"] - model.num_timesteps
        self._notifier.on_start("collect", rounds, config)

    def _on_step(self) -> bool:
        self._record_step()
        require_finite(self._supervision.shown, self._played)
        return not self._stopped

    def _on_training_end(self) -> None:
        super()._on_training_end()
        if self._played and self._notifier.callbacks:
            self._notifier.on_end("collect", self.log)

    def _outcome(self, step: PlayedStep) -> ShownAndPaid:
        if not step.ended:
            raise multi_step_error(vec_env_name(self.training_env))
        if self.locals.get("action_masks") is None and not self._warned_of_masks:
            self._warn_of_masks()
        stated = list(map(stated_regret, step.infos, step.rewards))
        regrets = None if None in stated else np.array(stated, dtype=np.float64)
        return step.contexts, step.rewards, regrets

    def _deliver(self, block: Rounds) -> bool:
        first_round = self._sent - block.size
        header = self._history.header
        return self._notifier.on_rounds(held_log(header, as_logged(header, block), first_round))

    def _warn_of_masks(self) -> None:
        infos = self.training_env.unwrapped.reset_infos
        if not all(np.all(info["action_mask"]) for info in infos if "action_mask" in info):
            self._warned_of_masks = True
            warnings.warn(
                f"{vec_env_name(self.training_env)} forbids some actions, but this model plays "
                "them all, so the log has no masks. MaskablePPO keeps to them.",
                stacklevel=2,
            )

    def _sees_the_current_round(self) -> bool:
        """After an early stop, or other use of its env, a model recalls a context that is gone."""
        inner, recalled = self.training_env.unwrapped, self.model._last_obs
        if not isinstance(inner, DummyVecEnv) or self.model.get_vec_normalize_env() is not None:
            return False
        current = as_rows(inner.observation_space, inner._obs_from_buf(), inner.num_envs)
        moved = self._supervision.env_use.since_last_training
        return not moved and np.array_equal(current, raw_rows(self.model, recalled))
