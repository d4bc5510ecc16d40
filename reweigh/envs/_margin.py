import numpy as np

from reweigh._support.validation import real_number
from reweigh.envs._bandit_env import drawn_in_bulk
from reweigh.envs._synthetic import SyntheticEnv


@drawn_in_bulk
class MarginEnv(SyntheticEnv):
    """Two arms whose gap |x₁|^(1/ν) has P(gap ≤ s) = s^ν. Arm 1 is the better where x₁ > 0.

    X is uniform on [-1, 1] in each feature. A larger `nu` leaves fewer close calls.
    """

    def __init__(
        self, *, nu: float = 1.0, n_features: int = 1, noise: float = 1.0, problem_seed: int = 0
    ) -> None:
        super().__init__(2, n_features, low=-1.0, high=1.0, noise=noise, problem_seed=problem_seed)
        self.nu = real_number("nu", nu, 0, strict=True)

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        first = np.asarray(contexts)[:, 0]
        half_gap = np.sign(first) * np.abs(first) ** (1 / self.nu) / 2
        return np.column_stack([-half_gap, half_gap])


make_vector = MarginEnv.vector
