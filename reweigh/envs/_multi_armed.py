from collections.abc import Sequence
from functools import cached_property

import numpy as np
from gymnasium import spaces

from reweigh._support.validation import as_vector
from reweigh.envs._bandit_env import BanditEnv, drawn_in_bulk
from reweigh.envs._synthetic import coin_flips
from reweigh.envs._truth import Population, equally_likely


@drawn_in_bulk
class MultiArmedEnv(BanditEnv):
    """Arms with no context. Rewards are 0/1, or Gaussian if `noise` is given.

    Without `means`, they are drawn uniformly from [0.1, 0.9], for five arms by default.
    """

    def __init__(
        self,
        n_actions: int | None = None,
        *,
        means: Sequence[float] | None = None,
        noise: float | None = None,
        problem_seed: int = 0,
    ) -> None:
        given = None if means is None else as_vector("means", means, n_actions)
        if n_actions is None:
            n_actions = 5 if given is None else len(given)
        super().__init__(n_actions, 1, noise=noise, problem_seed=problem_seed)
        self.observation_space = spaces.Box(0, 1, (1,))
        drawn = np.random.default_rng([problem_seed, 0]).uniform(0.1, 0.9, n_actions)
        self.means = drawn if given is None else given
        self._binary = noise is None
        if not np.isfinite(self.means).all():
            raise ValueError(f"means must be finite, not {means}")
        if self._binary and not ((self.means >= 0) & (self.means <= 1)).all():
            raise ValueError(f"0/1 rewards need means in [0, 1], not {means}; or else set noise")

    def sample_contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return np.zeros((n, 1))

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        return np.tile(self.means, (len(contexts), 1))

    def sample_rewards(self, means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return coin_flips(means, rng) if self._binary else super().sample_rewards(means, rng)

    @cached_property
    def _population(self) -> Population:
        return equally_likely(np.zeros((1, 1)))


make_vector = MultiArmedEnv.vector
