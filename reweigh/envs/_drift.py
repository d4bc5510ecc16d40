import math
from typing import Literal

import numpy as np

from reweigh._support.validation import whole_number
from reweigh.envs._bandit_env import drawn_in_bulk
from reweigh.envs._linear import LinearEnv


@drawn_in_bulk
class DriftEnv(LinearEnv):
    """Linear-v0, whose coefficients are drawn afresh for every `period` rounds.

    With `change="switch"` the new ones take over at once. With "slide" each period turns the old
    ones into the new along a quarter circle, so that the means keep their spread.
    """

    def __init__(
        self,
        n_actions: int = 5,
        n_features: int = 10,
        *,
        change: Literal["switch", "slide"] = "switch",
        period: int = 5000,
        noise: float = 1.0,
        problem_seed: int = 0,
    ) -> None:
        super().__init__(n_actions, n_features, noise=noise, problem_seed=problem_seed)
        if change not in ("switch", "slide"):
            raise ValueError(f"change must be 'switch' or 'slide', not {change!r}")
        self.change, self.period = change, whole_number("period", period, 1)

    def mean_rewards(self, contexts: np.ndarray, rounds: np.ndarray | int = 0) -> np.ndarray:
        contexts = np.asarray(contexts)
        periods, into = np.divmod(np.broadcast_to(rounds, len(contexts)), self.period)
        means = np.empty((len(contexts), self.n_actions))
        for period in np.unique(periods).tolist():
            rows = periods == period
            means[rows] = self._means_in(period, contexts[rows])
            if self.change == "slide":
                angle = into[rows, None] * (math.pi / 2 / self.period)
                coming = self._means_in(period + 1, contexts[rows])
                means[rows] = np.cos(angle) * means[rows] + np.sin(angle) * coming
        return means

    def _means_in(self, period: int, contexts: np.ndarray) -> np.ndarray:
        if period == 0:
            return super().mean_rewards(contexts)
        rng = np.random.default_rng([self.problem_seed, 2, period])
        coefficients = rng.standard_normal(self.coefficients.shape) / math.sqrt(self.n_features)
        return np.einsum("nd,kd->nk", contexts, coefficients)


make_vector = DriftEnv.vector
