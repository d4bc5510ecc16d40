"""Reward models that are sums of small trees, each with one value an action in every leaf."""

from __future__ import annotations

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.evaluation.learners.auto._links import Link
from reweigh.evaluation.learners.auto._model import BoostedTrees, FittedModel
from reweigh.evaluation.learners.auto._pooled_rounds import PooledRounds
from reweigh.evaluation.learners.auto._workers import check_time
from reweigh.evaluation.learners.auto.families._losses import loss_of, to_slopes

_DEPTH = 5
_BINS = 32
_RATE = 0.2
_MAX_SPLIT_COLUMNS = 32  # drawn afresh for each tree
_MAX_SPLIT_ROWS = 10_000  # that choose a tree's splits; all rows set its leaves


class BoostedFamily:
    """Newton boosting. Its penalty is one over the number of trees."""

    def __init__(
        self, columns: np.ndarray, rng: np.random.Generator, cells: PooledRounds, later: int
    ) -> None:
        self._columns, self._features, self._rng = columns, cells.features, rng
        self._cuts, self._bins = binned(cells.features, columns, _BINS)

    def penalties(self, link: Link) -> np.ndarray:
        return 1 / np.array([8, 14, 24, 40, 70, 120, 200])

    def fit(
        self, cells: PooledRounds, link: Link, penalty: float, start: FittedModel | None = None
    ) -> FittedModel:
        count, trees = round(1 / penalty), []
        outputs = np.zeros((len(cells.features), cells.n_actions), dtype=np.float32)
        if start and isinstance(begun := start.model, BoostedTrees) and len(begun.leaves) < count:
            trees = list(zip(begun.column, begun.threshold, begun.leaves, strict=True))
            outputs += np.asarray(start.parameters)
        rows = np.unique(cells.context[cells.weight > 0])
        loss, contexts = loss_of(cells, link)[0], np.arange(len(outputs))
        ridge = 0.5 if link.kind == "competing" else 10.0
        while len(trees) < count:
            check_time()
            slopes, curvature = outputs.copy(), np.empty_like(outputs)
            to_slopes(slopes, contexts, loss, curvature)
            moments = np.hstack([slopes, curvature])
            column, cut = self._splits(moments, rows, ridge)
            leaf = (1 << np.arange(_DEPTH, dtype=np.uint8)) @ (self._bins[column] > cut[:, None])
            values = _leaf_values(_leaf_sums(leaf, moments), ridge, link.kind != "competing")
            outputs += values.take(leaf, axis=0)
            trees.append((self._columns[column], self._cuts[column, cut], values))
        columns, thresholds, leaves = map(np.array, zip(*trees, strict=True))
        return FittedModel(BoostedTrees(columns, thresholds, leaves, link), outputs)

    def means(self, fit: FittedModel, start: int, stop: int) -> np.ndarray:
        assert isinstance(fit.model, BoostedTrees)
        return fit.model.link.means(np.asarray(fit.parameters)[start:stop])

    def _splits(
        self, moments: np.ndarray, rows: np.ndarray, ridge: float
    ) -> tuple[np.ndarray, np.ndarray]:
        size = min(-(-len(rows) // 2), _MAX_SPLIT_ROWS)
        sample = np.sort(self._rng.choice(rows, size, replace=False, shuffle=False))
        offered = self._rng.permutation(len(self._columns))
        offered = offered[: max(_MAX_SPLIT_COLUMNS, len(offered) // 8)]
        bins = np.ascontiguousarray(self._bins[offered].take(sample, axis=1))
        column, cut = _grow(bins, moments.take(sample, axis=0), np.float32(ridge))
        return offered[column], cut


def binned(features: np.ndarray, columns: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of the columns, so many thresholds, and how many of them each row exceeds."""
    cuts = np.array([_cuts(features[:, column], count) for column in columns])
    bins = np.empty((len(columns), len(features)), dtype=np.uint8)
    for own, row, column in zip(cuts, bins, columns, strict=True):
        row[:] = np.searchsorted(own, features[:, column])
    return cuts, bins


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


def _leaf_values(sums: np.ndarray, ridge: float, share: bool) -> np.ndarray:
    """A damped Newton step. With `share`, actions are shrunk to their leaf's mean, not to 0."""
    slope, curvature = np.hsplit(sums, 2)
    own = 1 / (curvature + ridge)
    common = np.zeros((len(sums), 1))
    if share:
        common -= (slope * own).sum(1, keepdims=True) / ((curvature * own).sum(1)[:, None] + 0.5)
    return (_RATE * (common - (slope + curvature * common) * own)).astype(np.float32)


@compiled(inline="always")
def _add(total: np.ndarray, part: np.ndarray) -> None:
    for k in range(len(part)):
        total[k] += part[k]


@compiled(nogil=True)
def _leaf_sums(leaf: np.ndarray, moments: np.ndarray) -> np.ndarray:
    sums = np.zeros((1 << _DEPTH, moments.shape[1]))
    for row in range(len(leaf)):
        _add(sums[leaf[row]], moments[row])
    return sums


@compiled(nogil=True, fastmath=True, error_model="numpy")
def _grow(
    bins: np.ndarray, moments: np.ndarray, ridge: np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """One split for each level, shared by all its nodes. `moments` are slopes, then curvatures."""
    width = moments.shape[1]
    n_actions = width // 2
    columns, cuts = np.zeros(_DEPTH, np.int64), np.zeros(_DEPTH, np.int64)
    node = np.zeros(len(moments), np.int64)
    for level in range(_DEPTH):
        best = -1.0
        for column in range(len(bins)):
            below = np.zeros((_BINS, 1 << level, width), np.float32)
            top = 0
            for row in range(len(moments)):
                cut = int(bins[column, row])
                top = max(top, cut)
                _add(below[cut, node[row]], moments[row])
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
