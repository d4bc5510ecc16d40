import numpy as np

from reweigh._support.validation import real_number
from reweigh.envs._bandit_env import drawn_in_bulk
from reweigh.envs._synthetic import SyntheticEnv

_SAFE, _ORDINARY, _JACKPOT = 1.2, 1.0, 50.0


@drawn_in_bulk
class WheelEnv(SyntheticEnv):
    """The wheel bandit of Riquelme, Tucker and Snoek (2018).

    Contexts are uniform on the unit disc. Arm 0 pays 1.2 and the other four pay 1, except beyond
    radius `delta`, where the arm of the context's quadrant pays 50.
    """

    def __init__(self, *, delta: float = 0.95, noise: float = 0.01, problem_seed: int = 0) -> None:
        super().__init__(5, 2, low=-1.0, high=1.0, noise=noise, problem_seed=problem_seed)
        self.delta = real_number("delta", delta, 0, 1)

    def _from_uniforms(self, uniforms: np.ndarray) -> np.ndarray:
        radius, angle = np.sqrt(uniforms[:, 0]), 2 * np.pi * uniforms[:, 1]
        return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        x, y = np.asarray(contexts).T
        means = np.full((len(x), 5), _ORDINARY)
        means[:, 0] = _SAFE
        rim = np.flatnonzero(np.hypot(x, y) > self.delta)
        means[rim, 1 + 2 * (x[rim] < 0) + (y[rim] < 0)] = _JACKPOT
        return means


make_vector = WheelEnv.vector
