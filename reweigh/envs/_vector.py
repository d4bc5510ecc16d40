"""Many rounds of one bandit at a time, through Gymnasium's vector API."""

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from reweigh._support.validation import whole_number
from reweigh.envs._bandit_env import BanditEnv, PotentialOutcomes, draw_rounds, seed_rounds


class BanditVectorEnv(VectorEnv):
    """Each step plays `num_envs` rounds and shows the next ones, so no step is spent on a reset."""

    def __init__(self, env: BanditEnv, num_envs: int) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = whole_number("num_envs", num_envs, 1)
        self.single_action_space = env.action_space
        self.single_observation_space = env.observation_space
        self.action_space = batch_space(env.action_space, num_envs)
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_labels, self.feature_names = env.action_labels, env.feature_names
        self.value = env.value
        if hasattr(env, "holdout_value"):
            self.holdout_value = env.holdout_value
        self.single_env = env
        self._rounds: PotentialOutcomes | None = None

    @property
    def optimal_value(self) -> float:
        return self.single_env.optimal_value

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        super().reset(seed=seed)
        seed_rounds(self.single_env, seed)
        return self._next_rounds({})

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, object]]:
        if self._rounds is None:
            raise gymnasium.error.ResetNeeded("call reset before the first step")
        if not self.action_space.contains(np.asarray(actions)):
            raise ValueError(f"the actions must lie in {self.action_space}, not {actions!r}")
        played, cells = self._rounds, (np.arange(self.num_envs), actions)
        final_info = self._for_all(regret=played.regrets[cells], reward=played.rewards[cells])
        contexts, info = self._next_rounds(
            self._for_all(final_obs=played.contexts, final_info=final_info)
        )
        ended = np.ones(self.num_envs, dtype=bool)
        return contexts, played.rewards[cells], ended, ~ended, info

    def action_masks(self) -> np.ndarray:
        if self._rounds is None or self._rounds.masks is None:
            return np.ones((self.num_envs, self.single_env.n_actions), dtype=bool)
        return self._rounds.masks.copy()

    def _next_rounds(self, info: dict[str, object]) -> tuple[np.ndarray, dict[str, object]]:
        self._rounds = draw_rounds(self.single_env, self.num_envs)
        if self._rounds.masks is not None:
            info |= self._for_all(action_mask=self._rounds.masks.astype(np.int8))
        return self._rounds.contexts.copy(), info

    def _for_all(self, **entries: object) -> dict[str, object]:
        """Info entries with the flags by which Gymnasium says that every env has them."""
        return entries | {f"_{key}": np.ones(self.num_envs, dtype=bool) for key in entries}
