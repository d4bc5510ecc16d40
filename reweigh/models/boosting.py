"""Boosted trees with one split a level, and the reward model that adds them to ridge."""

from typing import NamedTuple

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.data.extras import mix
from reweigh.models.forecast import Forecast
from reweigh.models.linear import ActionRidge
from reweigh.models.pairs import Pairs

DEPTH, BINS, RATE = 5, 32, 0.2
SPLIT_COLUMNS = 32  # that each tree may choose from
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
            self._trees = _boosted(rows, rewards - self.at(rows, actions))
            self._next_try = self._kept * (4 if self._trees is None else 2)

    def forecast(self, pairs: Pairs) -> Forecast:
        means = super().forecast(pairs).means
        if self._trees is not None:
            means += _sum_of_trees(pairs.contexts, *self._trees)[:, None]
        return Forecast.of_means(means)


def _boosted(rows: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, ...] | None:
    """Each tree's columns, thresholds and leaves. A fifth of the rows say when to stop."""
    if not (scale := residuals.std()) > 1e-9 * np.abs(residuals).max():
        return None
    left, lots = residuals / scale, mix(np.arange(1, len(rows) + 1, dtype=np.uint64))
    # A customer's rounds stay on one side, or else learning them by heart would seem to pay.
    keys = (rows * np.sqrt(np.arange(2, rows.shape[1] + 2) + np.pi)).sum(axis=1)
    _, firsts, context = np.unique(keys, return_index=True, return_inverse=True)
    owners = firsts[context] if len(firsts) >= _MANY_CONTEXTS else slice(None)
    is_held, columns = lots[owners] % np.uint64(5) == 0, np.arange(1, rows.shape[1])
    grower = WeakTreeGrower(rows, columns)
    trees: list[tuple[np.ndarray, ...]] = []
    errors = [float(left[is_held] @ left[is_held])]
    while len(errors) - np.argmin(errors) <= _PATIENCE and len(trees) < _MOST_TREES:
        moments = (np.column_stack([left, np.ones(len(left))]) * ~is_held[:, None]).astype("f4")
        half = np.flatnonzero(~is_held & (lots.view(np.int64) >> 8 + len(trees) % 56 & 1 > 0))
        offered = np.roll(np.arange(len(columns)), -SPLIT_COLUMNS * len(trees))[:SPLIT_COLUMNS]
        tree = grower.grow(moments, half, offered, _RIDGE)
        totals, counts = tree.sums.T
        values = RATE * totals / (counts + _RIDGE)
        left -= values[tree.leaf]
        trees.append((tree.column, tree.threshold, values * scale))
        errors.append(float(left[is_held] @ left[is_held]))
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


class GrownTree(NamedTuple):
    column: np.ndarray  # for each level
    threshold: np.ndarray
    leaf: np.ndarray  # for each row
    sums: np.ndarray  # of the moments, for each leaf


class WeakTreeGrower:
    """Grows trees on these columns of the features, each cut into at most 256 `bins`."""

    def __init__(
        self, features: np.ndarray, columns: np.ndarray, depth: int = DEPTH, bins: int = BINS
    ) -> None:
        self._columns, self._depth = columns, depth
        self._cuts = np.array([_cuts(features[:, column], bins) for column in columns])
        self._bins = np.empty((len(columns), len(features)), dtype=np.uint8)
        for cuts, row, column in zip(self._cuts, self._bins, columns, strict=True):
            row[:] = np.searchsorted(cuts, features[:, column])

    def grow(
        self, moments: np.ndarray, rows: np.ndarray, offered: np.ndarray, ridge: float
    ) -> GrownTree:
        """`moments` has each row's slopes in the outputs and then its curvatures, as float32.

        Only `rows` choose the splits, among the `offered` places in its columns.
        """
        bins = np.ascontiguousarray(self._bins[offered].take(rows, axis=1))
        chosen, cut = _splits(bins, moments.take(rows, axis=0), self._depth, np.float32(ridge))
        own = offered[chosen]
        leaf = (1 << np.arange(self._depth, dtype=np.uint8)) @ (self._bins[own] > cut[:, None])
        sums = _leaf_sums(leaf, moments, 1 << self._depth)
        return GrownTree(self._columns[own], self._cuts[own, cut], leaf, sums)


def _cuts(values: np.ndarray, count: int) -> np.ndarray:
    """Thresholds midway between distinct values, padded with one that nothing exceeds."""
    distinct = np.unique(values)
    below = np.arange(len(distinct) - 1)
    if len(distinct) > count:
        shifted = np.quantile(values, np.arange(1, count) / count, method="lower")
        below = np.unique(np.searchsorted(distinct, shifted).clip(max=len(distinct) - 2))
    cuts = np.full(count, np.finfo(float).max)
    cuts[: len(below)] = distinct[below] / 2 + distinct[below + 1] / 2
    return cuts


@compiled(inline="always")
def _add(total: np.ndarray, part: np.ndarray) -> None:
    for k in range(len(part)):
        total[k] += part[k]


@compiled(nogil=True)
def _leaf_sums(leaf: np.ndarray, moments: np.ndarray, leaves: int) -> np.ndarray:
    sums = np.zeros((leaves, moments.shape[1]))
    for row in range(len(leaf)):
        _add(sums[leaf[row]], moments[row])
    return sums


@compiled(nogil=True, fastmath=True, error_model="numpy")
def _splits(
    bins: np.ndarray, moments: np.ndarray, depth: int, ridge: np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """One split for each level, shared by all its nodes."""
    width = moments.shape[1]
    n_actions = width // 2
    columns, cuts = np.zeros(depth, np.int64), np.zeros(depth, np.int64)
    node = np.zeros(len(moments), np.int64)
    tops = [int(own.max()) if len(own) else 0 for own in bins]
    for level in range(depth):
        best = -1.0
        for column, top in enumerate(tops):
            below = np.zeros((top + 1, 1 << level, width), np.float32)
            for row in range(len(moments)):
                _add(below[bins[column, row], node[row]], moments[row])
            for cut in range(top):
                _add(below[cut + 1].ravel(), below[cut].ravel())
            for cut in range(top):
                gain = np.float32(0)
                for each in range(1 << level):
                    left, whole = below[cut, each], below[top, each]
                    for k in range(n_actions):
                        bend, rest = left[n_actions + k], whole[n_actions + k] - left[n_actions + k]
                        gain += left[k] ** 2 / (bend + ridge)
                        gain += (whole[k] - left[k]) ** 2 / (rest + ridge)
                if gain > best:
                    best, columns[level], cuts[level] = float(gain), column, cut
        for row in range(len(moments)):
            node[row] += (bins[columns[level], row] > cuts[level]) << level
    return columns, cuts
