import numpy as np

from reweigh._support.validation import real_number
from reweigh.envs._bandit_env import drawn_in_bulk
from reweigh.envs._linear import LinearEnv
from reweigh.envs._synthetic import coin_flips


@drawn_in_bulk
class LogisticEnv(LinearEnv):
    """0/1 rewards whose log-odds are `intercept` plus Linear-v0's means. -4.4 gives 2% ones."""

    def __init__(
        self,
        n_actions: int = 5,
        n_features: int = 10,
        *,
        intercept: float = 0.0,
        problem_seed: int = 0,
    ) -> None:
        super().__init__(n_actions, n_features, noise=0.0, problem_seed=problem_seed)
        self.intercept = real_number("intercept", intercept, -100, 100)

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-self.intercept - super().mean_rewards(contexts)))

    def sample_rewards(self, means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return coin_flips(means, rng)


make_vector = LogisticEnv.vector
