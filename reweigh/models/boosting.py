"""The reward model that adds boosted trees to ridge."""

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.data.extras import fixed_lots
from reweigh.models.forecast import Forecast
from reweigh.models.linear import ActionRidge
from reweigh.models.pairs import Pairs
from reweigh.models.trees import DEPTH, LevelGrower, leaf_sums

_RATE, _SPLIT_COLUMNS = 0.2, 32
_FEWEST_ROWS, _MOST_ROWS = 400, 12_000
_MOST_TREES, _PATIENCE = 200, 12
_RIDGE, _MANY_CONTEXTS = 20.0, 100
_LEAST_GAIN = 0.03  # of the residuals' variance


class BoostedRidge(ActionRidge):
    """Ridge for each action, plus trees for what the contexts add whichever action is played.

    The trees are kept only if they predict rounds that they did not see, and cost little if not.
    """

    def __init__(self, width: int, n_actions: int) -> None:
        super().__init__(width, n_actions)
        self._rounds: list[tuple[np.ndarray, ...]] = []
        self._kept, self._next_try = 0, _FEWEST_ROWS if width > 1 else np.inf
        self._trees: tuple[np.ndarray, ...] | None = None

    @property
    def has_trees(self) -> bool:
        return self._trees is not None

    def add(self, pairs: Pairs, places: np.ndarray, rewards: np.ndarray) -> None:
        super().add(pairs, places, rewards)
        rows = pairs.contexts
        if room := _MOST_ROWS - self._kept:
            self._rounds.append(tuple(each[:room].copy() for each in (rows, places, rewards)))
            self._kept += min(len(rows), room)

    def refit(self) -> None:
        super().refit()
        if self._kept >= self._next_try:
            rows, actions, rewards = map(np.concatenate, zip(*self._rounds, strict=True))
            self._trees = boosted_trees(rows, rewards - self.at(rows, actions))
            self._next_try = self._kept * (4 if self._trees is None else 2)

    def forecast(self, pairs: Pairs) -> Forecast:
        means = super().forecast(pairs).means
        if self._trees is not None:
            means += _sum_of_trees(pairs.contexts, *self._trees)[:, None]
        return Forecast.of_means(means)


def boosted_trees(rows: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, ...] | None:
    """Each tree's columns, thresholds and leaves. A fifth of the rows say when to stop."""
    if not (scale := residuals.std()) > 1e-9 * np.abs(residuals).max():
        return None
    left, lots = residuals / scale, fixed_lots(len(rows))
    # A customer's rounds stay on one side, or else learning them by heart would seem to pay.
    keys = (rows * np.sqrt(np.arange(2, rows.shape[1] + 2) + np.pi)).sum(axis=1)
    _, firsts, context = np.unique(keys, return_index=True, return_inverse=True)
    owners = firsts[context] if len(firsts) >= _MANY_CONTEXTS else slice(None)
    is_held, columns = lots[owners] % np.uint64(5) == 0, np.arange(1, rows.shape[1])
    grower = LevelGrower(rows, columns)
    trees: list[tuple[np.ndarray, ...]] = []
    held, fitted = np.flatnonzero(is_held), np.flatnonzero(~is_held)
    coins, moments = lots[fitted].view(np.int64), np.zeros((len(rows), 2), np.float32)
    moments[:, 1] = ~is_held
    errors = [float(left[held] @ left[held])]
    while len(errors) - np.argmin(errors) <= _PATIENCE and len(trees) < _MOST_TREES:
        moments[:, 0] = left * moments[:, 1]
        half = fitted.compress(coins >> 8 + len(trees) % 56 & 1 > 0)
        offered = np.roll(np.arange(len(columns)), -_SPLIT_COLUMNS * len(trees))[:_SPLIT_COLUMNS]
        tree = grower.grow(moments.take(half, axis=0), half, offered, _RIDGE)
        totals, counts = leaf_sums(tree.leaf, moments).T
        values = _RATE * totals / (counts + _RIDGE)
        left -= values[tree.leaf]
        trees.append((tree.column, tree.threshold, values * scale))
        errors.append(float(left[held] @ left[held]))
    if min(errors) >= (1 - _LEAST_GAIN) * errors[0]:
        return None
    return tuple(map(np.array, zip(*trees[: np.argmin(errors)], strict=True)))


@compiled()
def _sum_of_trees(
    rows: np.ndarray, columns: np.ndarray, thresholds: np.ndarray, leaves: np.ndarray
) -> np.ndarray:
    sums = np.zeros(len(rows))
    for row in range(len(rows)):
        for tree in range(len(leaves)):
            leaf = 0
            for level in range(DEPTH):
                leaf += (rows[row, columns[tree, level]] > thresholds[tree, level]) << level
            sums[row] += leaves[tree, leaf]
    return sums
