"""Reward models that are sums of small trees, each with one value an output in every leaf."""

from typing import NamedTuple

import numpy as np

from reweigh.learning.default.losses import loss_of, to_slopes
from reweigh.learning.default.rounds import PooledRounds
from reweigh.learning.default.search import Family, Fit
from reweigh.learning.default.workers import check_time
from reweigh.models.boosting import BINS, DEPTH, RATE, SPLIT_COLUMNS, WeakTreeGrower
from reweigh.models.fitted import BoostedTrees, Link

_MAX_SPLIT_ROWS = 10_000  # that choose a tree's splits; all rows set its leaves


class Grain(NamedTuple):
    depth: int
    bins: int
    rate: float
    ridge: float
    counts: tuple[int, ...]  # of trees, to try


# A tree's cost grows with its outputs, so with only one it can afford to be finer.
COARSE = Grain(DEPTH, BINS, RATE, 10.0, (8, 14, 24, 40, 70, 120, 200))
FINE = Grain(6, 255, 0.07, 5.0, (25, 50, 100, 170, 300, 500))


class TreeFamily(Family):
    """Newton boosting. Its penalty is one over the number of trees."""

    def __init__(
        self, grain: Grain, columns: np.ndarray, rng: np.random.Generator, pooled: PooledRounds
    ) -> None:
        self._grain, self._width, self._rng = grain, len(columns), rng
        self._grower = WeakTreeGrower(pooled.features, columns, grain.depth, grain.bins)

    def penalties(self, link: Link) -> np.ndarray:
        return 1 / np.array(self._grain.counts)

    def fit(
        self, pooled: PooledRounds, link: Link, penalty: float, start: Fit | None = None
    ) -> Fit:
        count, trees = round(1 / penalty), []
        outputs = np.zeros((pooled.n_contexts, pooled.n_actions), dtype=np.float32)
        if start and isinstance(begun := start.model, BoostedTrees) and len(begun.leaves) < count:
            trees = list(zip(begun.column, begun.threshold, begun.leaves, strict=True))
            outputs += np.asarray(start.parameters)
        rows = np.unique(pooled.context[pooled.weight > 0])
        size = min(-(-len(rows) // 2), _MAX_SPLIT_ROWS)
        loss, contexts = loss_of(pooled, link)[0], np.arange(len(outputs))
        competing = link.kind == "competing"
        ridge = 0.5 if competing else self._grain.ridge
        while len(trees) < count:
            check_time()
            slopes, curvature = outputs.copy(), np.empty_like(outputs)
            to_slopes(slopes, contexts, loss, curvature)
            sample = np.sort(self._rng.choice(rows, size, replace=False, shuffle=False))
            offered = self._rng.permutation(self._width)[: max(SPLIT_COLUMNS, self._width // 8)]
            tree = self._grower.grow(np.hstack([slopes, curvature]), sample, offered, ridge)
            step = _newton_step(tree.sums, ridge, not competing and pooled.n_actions > 1)
            values = (self._grain.rate * step).astype(np.float32)
            outputs += values.take(tree.leaf, axis=0)
            trees.append((tree.column, tree.threshold, values))
        columns, thresholds, leaves = map(np.array, zip(*trees, strict=True))
        return Fit(BoostedTrees(columns, thresholds, leaves, link), outputs)

    def means(self, fit: Fit, contexts: slice) -> np.ndarray:
        assert isinstance(fit.model, BoostedTrees)
        return fit.model.link.means(np.asarray(fit.parameters)[contexts])


def _newton_step(sums: np.ndarray, ridge: float, share: bool) -> np.ndarray:
    """With `share`, actions are shrunk to their leaf's mean, and not to 0."""
    slope, curvature = np.hsplit(sums, 2)
    own = 1 / (curvature + ridge)
    common = np.zeros((len(sums), 1))
    if share:
        common -= (slope * own).sum(1, keepdims=True) / ((curvature * own).sum(1)[:, None] + 0.5)
    return common - (slope + curvature * common) * own
