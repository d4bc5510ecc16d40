"""The doubly robust scores of one policy, summed by group."""

from typing import NamedTuple

import numpy as np

from reweigh._support.compiling import compiled

# Each is times h: 1, the policy's mass Σ_a f, its prediction Σ_a f·m, then w, wY and w·m(A).
ONE, MASS, PREDICTED, WEIGHT, EARNED, WEIGHTED_PREDICTION = range(6)
TERMS = 6


class Calibrated(NamedTuple):
    value: float
    mass: float  # the mean of Σ_a f, which is below 1 for one sign of a difference
    intercept: float
    slope: float
    influence: np.ndarray  # on each term; it turns a group's sums into its part of the error


class ScoreSums:
    """Γ = Σ_a f·μ + w(Y - μ), with μ = b + s·m for the reward model's m.

    Γ is linear in b and s, so they can wait until the end. The slope s is that of Y on m where
    the policy agreed with the logger, and switches off a model that predicts nothing. The
    intercept b makes the weighted residuals sum to 0, which self-normalises the estimate.
    """

    def __init__(self, clusterings: int) -> None:
        self.by_group = np.zeros((clusterings, 0, TERMS))
        self._regression = np.zeros(7)  # Σ f(A) times 1, m, Y, m², mY and Y²; then Σ(hw)²

    def add(
        self,
        policy: np.ndarray,
        actions: np.ndarray,
        propensities: np.ndarray,
        rewards: np.ndarray,
        predictions: np.ndarray,
        time_weights: np.ndarray,
        groups: np.ndarray,
    ) -> None:
        if (missing := int(groups.max()) + 1 - self.by_group.shape[1]) > 0:
            self.by_group = np.pad(self.by_group, [(0, 0), (0, missing), (0, 0)])
        rounds = policy, actions, propensities, rewards, predictions, time_weights, groups
        _add(self.by_group, self._regression, *rounds)

    @property
    def ess(self) -> float:
        squares = self._regression[6]
        return float(self.by_group[0, :, WEIGHT].sum() ** 2 / squares) if squares else 0.0

    def calibrated(self) -> Calibrated:
        sums = np.ones(self.by_group.shape[1]) @ self.by_group[0]
        total, weight = sums[ONE], sums[WEIGHT]
        slope, intercept, leverage = 1.0, 0.0, 0.0  # for a policy that was never played
        if weight:
            slope, leverage = self._slope(), sums[MASS] / weight
            intercept = (sums[EARNED] - slope * sums[WEIGHTED_PREDICTION]) / weight
        value = (intercept * sums[MASS] + slope * sums[PREDICTED]) / total
        residual = np.array([-intercept, 1, -slope]) * leverage
        influence = np.array([-value, intercept, slope, *residual]) / total
        return Calibrated(float(value), float(sums[MASS] / total), intercept, slope, influence)

    def _slope(self) -> float:
        """Shrunk as if by one more round, in which Y varied as usual and m did not follow."""
        count = self._regression[0]
        m, y, mm, my, yy = self._regression[1:6] / count
        spread = mm - m * m + (yy - y * y) / count
        return min(max((my - m * y) / spread, 0.0), 1.0) if spread > 1e-12 * (mm + yy) else 0.0


@compiled(error_model="numpy")
def _add(
    by_group: np.ndarray,
    regression: np.ndarray,
    policy: np.ndarray,
    actions: np.ndarray,
    propensities: np.ndarray,
    rewards: np.ndarray,
    predictions: np.ndarray,
    time_weights: np.ndarray,
    groups: np.ndarray,
) -> None:
    step = int(len(policy) > 1)
    for t in range(len(actions)):
        mass = predicted = 0.0
        for action in range(policy.shape[1]):
            mass += policy[t * step, action]
            predicted += policy[t * step, action] * predictions[t, action]
        chosen, m, y = policy[t * step, actions[t]], predictions[t, actions[t]], rewards[t]
        h = time_weights[t]
        w = h * chosen / propensities[t]
        for clustering in range(len(groups)):
            group = groups[clustering, t]
            for term, amount in enumerate((h, h * mass, h * predicted, w, w * y, w * m)):
                by_group[clustering, group, term] += amount
        for term, amount in enumerate((1.0, m, y, m * m, m * y, y * y)):
            regression[term] += chosen * amount
        regression[6] += w * w
