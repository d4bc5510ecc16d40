"""Reward models that are sums of small trees, each with one value an action in every leaf."""

from __future__ import annotations

import numpy as np

from reweigh.learning.auto.families.losses import loss_of, to_slopes
from reweigh.learning.auto.links import Link
from reweigh.learning.auto.model import BoostedTrees, FittedModel
from reweigh.learning.auto.pooled_rounds import PooledRounds
from reweigh.learning.auto.workers import check_time
from reweigh.models.boosting import (
    BINS,
    RATE,
    SPLIT_COLUMNS,
    binned,
    grow,
    leaf_sums,
    leaves_of,
)

_MAX_SPLIT_ROWS = 10_000  # that choose a tree's splits; all rows set its leaves


class BoostedFamily:
    """Newton boosting. Its penalty is one over the number of trees."""

    def __init__(
        self, columns: np.ndarray, rng: np.random.Generator, cells: PooledRounds, later: int
    ) -> None:
        self._columns, self._features, self._rng = columns, cells.features, rng
        self._cuts, self._bins = binned(cells.features, columns, BINS)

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
            leaf = leaves_of(self._bins[column], cut)
            values = _leaf_values(leaf_sums(leaf, moments), ridge, link.kind != "competing")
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
        offered = offered[: max(SPLIT_COLUMNS, len(offered) // 8)]
        bins = np.ascontiguousarray(self._bins[offered].take(sample, axis=1))
        column, cut = grow(bins, moments.take(sample, axis=0), np.float32(ridge))
        return offered[column], cut


def _leaf_values(sums: np.ndarray, ridge: float, share: bool) -> np.ndarray:
    """A damped Newton step. With `share`, actions are shrunk to their leaf's mean, not to 0."""
    slope, curvature = np.hsplit(sums, 2)
    own = 1 / (curvature + ridge)
    common = np.zeros((len(sums), 1))
    if share:
        common -= (slope * own).sum(1, keepdims=True) / ((curvature * own).sum(1)[:, None] + 0.5)
    return (RATE * (common - (slope + curvature * common) * own)).astype(np.float32)
