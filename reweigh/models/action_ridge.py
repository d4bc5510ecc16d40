"""The default reward model: a ridge regression for each action."""

import math

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.data.columns import Columns
from reweigh.models.featurizer import Featurizer

_MAX_GRAM_CELLS = 2_000_000
_MAX_WIDTH = 256
_MAX_SCORE = 10.0  # in standard deviations; one wild feature must not make one wild prediction
_ROWS_AT_ONCE = 4096


class DesignMatrix:
    """Contexts as a constant and standardised features, hashed down if there are too many.

    It takes the columns of `sample`, and its scaling from those contexts, never from rewards.
    """

    def __init__(self, sample: Columns, max_width: int) -> None:
        room = max_width - 1
        self.width = 1
        if not (sample.names and room > 0):
            return
        self._encoder = Featurizer.fit(sample)
        encoded = self._encoder.transform(sample)
        size = np.maximum(np.abs(encoded).max(axis=0), 1e-300)
        spread = (encoded / size).std(axis=0)
        self._used = np.flatnonzero(spread > 1e-12)
        self.width += min(len(self._used), room)
        self._centre = encoded.mean(axis=0)[self._used]
        self._scale = 1 / (spread * size)[self._used] / math.sqrt(max(len(self._used) / room, 1))

    def transform(self, contexts: Columns) -> np.ndarray:
        rows = np.zeros((len(contexts), self.width))
        rows[:, 0] = 1
        if self.width > 1:
            for start in range(0, len(contexts), _ROWS_AT_ONCE):
                part = slice(start, start + _ROWS_AT_ONCE)
                encoded = self._encoder.transform(contexts[part])
                _standardise(encoded, self._used, self._centre, self._scale, rows[part])
        return rows


def ridge_width(n_actions: int) -> int:
    return min(math.isqrt(_MAX_GRAM_CELLS // n_actions), _MAX_WIDTH)


class RidgeModel:
    """Each action's coefficients are shrunk towards those of one fit to all the actions."""

    def __init__(self, width: int, n_actions: int) -> None:
        self._grams = np.zeros((n_actions, width, width))
        self._targets = np.zeros((n_actions, width))
        self._penalty = np.diag([1.0] + [float(width)] * (width - 1))
        self._coefficients = np.zeros((n_actions, width))
        self._origin: float | None = None  # so that a large common offset costs no digits
        self._seen = self.fitted_range = (math.inf, -math.inf)

    def add(self, rows: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        if self._origin is None:
            self._origin = float(rewards[0])
        low, high = _accumulate(rows, actions, rewards, self._origin, self._grams, self._targets)
        self._seen = min(self._seen[0], low), max(self._seen[1], high)

    def refit(self) -> None:
        pooled = self._grams.sum(axis=0) + self._penalty
        pooled[0, 0] -= 1  # a free intercept, so that shifting the rewards changes nothing
        shared = np.linalg.solve(pooled, self._targets.sum(axis=0))
        targets = (self._targets + self._penalty @ shared)[..., None]
        self._coefficients = np.linalg.solve(self._grams + self._penalty, targets)[..., 0]
        self._coefficients[:, 0] += self._origin or 0.0
        self.fitted_range = self._seen

    def predict(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self._coefficients.T

    def at(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.vecdot(rows, self._coefficients[actions])

    @property
    def parameters(self) -> int:
        """Of the actions that were played."""
        return int(np.count_nonzero(self._grams[:, 0, 0])) * self._targets.shape[1]

    def direction(self, rows: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """How the sum of these shares of the predictions turns on the coefficients."""
        return shares.T @ (rows if len(shares) > 1 else rows.sum(0, keepdims=True))

    def leverage(self, directions: np.ndarray) -> float:
        """The variance of Σ_a directions[a] · coefficients[a], for noise of variance 1."""
        solved = np.linalg.solve(self._grams + self._penalty, directions[..., None])[..., 0]
        return float(np.vdot(directions, solved))


@compiled()
def _standardise(
    encoded: np.ndarray, used: np.ndarray, centre: np.ndarray, scale: np.ndarray, rows: np.ndarray
) -> None:
    for t in range(len(rows)):
        column = 1
        for j in range(len(used)):
            score = (encoded[t, used[j]] - centre[j]) * scale[j]
            rows[t, column] += min(max(score, -_MAX_SCORE), _MAX_SCORE)
            column = column + 1 if column + 1 < rows.shape[1] else 1


@compiled()
def _accumulate(
    rows: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    origin: float,
    grams: np.ndarray,
    targets: np.ndarray,
) -> tuple[float, float]:
    """Returns the smallest and the largest reward."""
    low, high = np.inf, -np.inf
    for t in range(len(rows)):
        action, reward = actions[t], rewards[t]
        low, high = min(low, reward), max(high, reward)
        for i in range(rows.shape[1]):
            x = rows[t, i]
            targets[action, i] += x * (reward - origin)
            for j in range(rows.shape[1]):
                grams[action, i, j] += x * rows[t, j]
    return low, high
