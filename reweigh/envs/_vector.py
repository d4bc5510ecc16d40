"""Many rounds of one bandit at a time, through Gymnasium's vector API."""

from functools import partial
from typing import Protocol, cast, runtime_checkable

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from reweigh._support.validation import require_cells, whole_number
from reweigh.envs._bandit_env import (
    BanditEnv,
    PotentialOutcomes,
    draw_rounds,
    observation_of,
    pay,
    seed_rounds,
)
from reweigh.envs._truth import as_amounts_in
from reweigh.protocols import PolicyLike


@runtime_checkable
class _HasHoldout(Protocol):
    def holdout_value(self, policy: PolicyLike, /) -> float: ...


class BanditVectorEnv(VectorEnv):
    """Each step plays `num_envs` rounds. Every autoreset mode plays the same ones for a seed."""

    def __init__(self, env: BanditEnv, num_envs: int, autoreset_mode: AutoresetMode | str) -> None:
        modes = [mode.value for mode in AutoresetMode]
        if not isinstance(autoreset_mode, AutoresetMode) and autoreset_mode not in modes:
            raise ValueError(f"autoreset_mode must be one of {modes}, not {autoreset_mode!r}")
        self._mode = AutoresetMode(autoreset_mode)
        self.metadata = {"autoreset_mode": self._mode}
        self.num_envs = whole_number("num_envs", num_envs, 1)
        require_cells(num_envs, env.n_actions + env.n_features, "a step of the vector env")
        self.single_action_space = env.action_space
        self.single_observation_space = env.observation_space
        self.action_space = batch_space(env.action_space, num_envs)
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_labels, self.feature_names = env.action_labels, env.feature_names
        self.value, self.optimal_value_in = env.value, env.optimal_value_in
        self.drifts, self.action_range = env.drifts, env.action_range
        if isinstance(env, _HasHoldout):
            self.holdout_value = env.holdout_value
        self.single_env = env
        self._rounds: PotentialOutcomes | None = None
        self._has_started = False

    @property
    def optimal_value(self) -> float:
        return self.single_env.optimal_value

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        if not np.all(np.asarray((options or {}).get("reset_mask", True))):
            raise ValueError(
                "all the rounds of a step end together, so reset_mask must be all True"
            )
        super().reset(seed=seed)
        seed_rounds(self.single_env, seed)
        self._has_started = True
        return self._next_rounds({})

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, object]]:
        every = np.ones(self.num_envs, dtype=bool)
        if self._rounds is None:
            if not self._has_started or self._mode == AutoresetMode.DISABLED:
                raise gymnasium.error.ResetNeeded("no round has been started: call reset first")
            contexts, info = self._next_rounds({})
            return contexts, np.zeros(self.num_envs), ~every, ~every, info
        if (grid := self.single_env._grid) is not None:
            actions = as_amounts_in(grid, actions, self.num_envs)
        elif not self.action_space.contains(np.asarray(actions)):
            raise ValueError(f"the actions must lie in {self.action_space}, not {actions!r}")
        played, self._rounds = self._rounds, None
        rewards, regrets = pay(self.single_env, played, np.asarray(actions))
        contexts = self._shown(played.contexts)
        info = self._for_all(regret=regrets, reward=rewards.copy())
        if self._mode == AutoresetMode.SAME_STEP:
            contexts, info = self._next_rounds(self._for_all(final_obs=contexts, final_info=info))
        return contexts, rewards, every, ~every, info

    def action_masks(self) -> np.ndarray:
        if self._rounds is None or self._rounds.masks is None:
            return np.ones((self.num_envs, self.single_env.n_actions), dtype=bool)
        return self._rounds.masks.copy()

    def _next_rounds(self, info: dict[str, object]) -> tuple[np.ndarray, dict[str, object]]:
        self._rounds = draw_rounds(self.single_env, self.num_envs)
        if self._rounds.masks is not None:
            info |= self._for_all(action_mask=self._rounds.masks.astype(np.int8))
        return self._shown(self._rounds.contexts), info

    def _shown(self, contexts: np.ndarray) -> np.ndarray:
        if contexts.dtype != object:
            return contexts.copy()
        space, each = self.single_observation_space, partial(observation_of, self.single_env)
        empty = cast(np.ndarray, create_empty_array(space, self.num_envs))
        return cast(np.ndarray, concatenate(space, [*map(each, contexts)], empty))

    def _for_all(self, **entries: object) -> dict[str, object]:
        """Info entries with the flags by which Gymnasium says that every env has them."""
        return entries | {f"_{key}": np.ones(self.num_envs, dtype=bool) for key in entries}
