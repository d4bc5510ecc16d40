"""The reward model of the doubly robust and direct methods: a ridge regression an action."""

import math

import numpy as np
from numba import njit

from reweigh._core.encoder import Encoder
from reweigh._core.log import BanditLog, columns_of

_SAMPLE_ROWS = 2000
_MAX_GRAM_CELLS = 2_000_000
_MAX_WIDTH = 256
_MAX_SCORE = 10.0  # in standard deviations; one wild feature must not make one wild prediction
_ROWS_AT_ONCE = 4096
_GROWTH = 1.5


class Design:
    """Contexts as a constant and standardised features, hashed down if there are too many.

    The scaling comes from the contexts of the log's opening rows, never from rewards.
    """

    def __init__(self, log: BanditLog, *, contextual: bool = True) -> None:
        room = min(math.isqrt(_MAX_GRAM_CELLS // log.n_actions), _MAX_WIDTH) - 1
        self.width = 1
        self.hashed = False
        if not (contextual and log.feature_names and room > 0):
            return
        opening = columns_of(log[:_SAMPLE_ROWS])
        self._encoder = Encoder.fit(opening)
        sample = self._encoder.transform(opening)
        size = np.maximum(np.abs(sample).max(axis=0), 1e-300)
        spread = (sample / size).std(axis=0)
        self._used = np.flatnonzero(spread > 1e-12)
        self.hashed = len(self._used) > room
        self.width += min(len(self._used), room)
        self._centre = sample.mean(axis=0)[self._used]
        self._scale = 1 / (spread * size)[self._used] / math.sqrt(max(len(self._used) / room, 1))

    def of(self, block: BanditLog) -> np.ndarray:
        rows = np.zeros((len(block), self.width))
        rows[:, 0] = 1
        if self.width > 1:
            for start in range(0, len(block), _ROWS_AT_ONCE):
                part = slice(start, start + _ROWS_AT_ONCE)
                encoded = self._encoder.transform(columns_of(block)[part])
                _standardise(encoded, self._used, self._centre, self._scale, rows[part])
        return rows


class RidgeModel:
    """Each action's coefficients are shrunk towards those of one fit to all the actions."""

    def __init__(self, design: Design, n_actions: int) -> None:
        self.design = design
        width = design.width
        self._grams = np.zeros((n_actions, width, width))
        self._targets = np.zeros((n_actions, width))
        self._penalty = np.diag([1.0] + [float(width)] * (width - 1))
        self.coefficients = np.zeros((n_actions, width))
        self._rounds = 0
        self._next_refit = 1
        self._batch = 0
        self._seen = self._fitted_range = (math.inf, -math.inf)

    def add(self, rows: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        low, high = _accumulate(rows, actions, rewards, self._grams, self._targets)
        self._seen = min(self._seen[0], low), max(self._seen[1], high)
        self._rounds += len(rows)

    def refit(self) -> None:
        pooled = self._grams.sum(axis=0) + self._penalty
        pooled[0, 0] -= 1  # a free intercept, so that shifting the rewards changes nothing
        shared = np.linalg.solve(pooled, self._targets.sum(axis=0))
        targets = self._targets + self._penalty @ shared
        self.coefficients = np.linalg.solve(self._grams + self._penalty, targets[..., None])[..., 0]
        self._fitted_range = self._seen
        self._next_refit = math.ceil(self._rounds * _GROWTH)

    def leverage(self, directions: np.ndarray) -> float:
        """The variance of Σ_a directions[a] · coefficients[a], for noise of variance 1."""
        solved = np.linalg.solve(self._grams + self._penalty, directions[..., None])[..., 0]
        return float(np.vdot(directions, solved))

    def forecast(self, block: BanditLog, rewards: np.ndarray) -> np.ndarray:
        """(n, K) predictions, each from earlier batches only; the block is then learned from.

        Refits come at the first new batch after the data has grown by half, so their cost is
        linear in the log's length and their places do not depend on the blocks.
        """
        rows, batches, actions = self.design.of(block), block.batches, block.actions
        predictions = np.zeros((len(block), block.n_actions))
        start = 0
        while start < len(block):
            if self._rounds >= self._next_refit and batches[start] != self._batch:
                self.refit()
            due = min(start + max(self._next_refit - self._rounds, 1), len(block))
            self._batch = batches[due - 1]
            part = slice(start, int(batches.searchsorted(self._batch, "right")))
            low, high = self._fitted_range
            if low <= high:
                np.matmul(rows[part], self.coefficients.T, out=predictions[part])
                predictions[part].clip(low, high, out=predictions[part])
            self.add(rows[part], actions[part], rewards[part])
            start = part.stop
        return predictions


@njit(cache=True)
def _standardise(
    encoded: np.ndarray, used: np.ndarray, centre: np.ndarray, scale: np.ndarray, rows: np.ndarray
) -> None:
    for t in range(len(rows)):
        column = 1
        for j in range(len(used)):
            score = (encoded[t, used[j]] - centre[j]) * scale[j]
            rows[t, column] += min(max(score, -_MAX_SCORE), _MAX_SCORE)
            column = column + 1 if column + 1 < rows.shape[1] else 1


@njit(cache=True)
def _accumulate(
    rows: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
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
            targets[action, i] += x * reward
            for j in range(rows.shape[1]):
                grams[action, i, j] += x * rows[t, j]
    return low, high
