import numpy as np

from reweigh.envs._bandit_env import drawn_in_bulk
from reweigh.envs._synthetic import SyntheticEnv


@drawn_in_bulk
class QuadraticEnv(SyntheticEnv):
    """X is uniform on [-2, 2]³, and the arms' means are x₁² and 2 - x₁², which no line fits."""

    def __init__(self, *, noise: float = 1.0, problem_seed: int = 0) -> None:
        super().__init__(2, 3, low=-2.0, high=2.0, noise=noise, problem_seed=problem_seed)

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        square = np.asarray(contexts)[:, 0] ** 2
        return np.column_stack([square, 2 - square])


make_vector = QuadraticEnv.vector
