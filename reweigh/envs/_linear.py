import math

import numpy as np

from reweigh._support.validation import require_cells
from reweigh.envs._bandit_env import drawn_in_bulk
from reweigh.envs._synthetic import SyntheticEnv


@drawn_in_bulk
class LinearEnv(SyntheticEnv):
    """Mean rewards x·θ_a with Gaussian noise.

    Features are independent and uniform with variance 1, and θ_a is N(0, I / n_features).
    """

    def __init__(
        self, n_actions: int = 5, n_features: int = 10, *, noise: float = 1.0, problem_seed: int = 0
    ) -> None:
        reach = math.sqrt(3)
        super().__init__(
            n_actions, n_features, low=-reach, high=reach, noise=noise, problem_seed=problem_seed
        )
        require_cells(n_actions, n_features, "the env's coefficients")
        rng = np.random.default_rng([problem_seed, 0])
        self.coefficients = rng.standard_normal((n_actions, n_features)) / math.sqrt(n_features)

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        # Not BLAS, whose rounding depends on how many rows it is given.
        return np.einsum("nd,kd->nk", contexts, self.coefficients)


make_vector = LinearEnv.vector
