"""Reward models that are sums of small trees, fitted by boosting."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import cycle
from typing import ClassVar, NamedTuple

import numpy as np

from reweigh.learning.default.losses import loss_of, to_slopes
from reweigh.learning.default.rounds import PooledRounds
from reweigh.learning.default.search import Family, Fit
from reweigh.learning.default.workers import check_time
from reweigh.models.fitted import BranchingTrees, LevelTrees, Link, Model
from reweigh.models.trees import NODES, BranchGrower, LevelGrower, leaf_sums

Tree = tuple[np.ndarray, ...]


class _TreesSoFar(NamedTuple):
    trees: list[Tree]
    outputs: np.ndarray  # their sum, for each context
    link: Link


class _Boosting(Family):
    """Its penalty is one over the number of trees, so a weaker one goes on from a stronger."""

    counts: ClassVar[tuple[int, ...]]  # of trees, to try
    precision: ClassVar[type]

    @abstractmethod
    def _grow(self, pooled: PooledRounds, link: Link, outputs: np.ndarray) -> Iterator[Tree]:
        """Tree after tree, each of which it has added to `outputs`."""

    @abstractmethod
    def _model(self, parts: list[np.ndarray], link: Link) -> Model: ...

    def penalties(self, link: Link) -> np.ndarray:
        return 1 / np.array(self.counts)

    def fit(
        self, pooled: PooledRounds, link: Link, penalty: float, start: Fit | None = None
    ) -> Fit:
        count, trees = round(1 / penalty), []
        outputs: np.ndarray = np.zeros((pooled.n_contexts, pooled.n_actions), self.precision)
        if (
            start
            and isinstance(begun := start.parameters, _TreesSoFar)
            and len(begun.trees) < count
        ):
            trees, outputs = begun.trees.copy(), begun.outputs.copy()
        growing = self._grow(pooled, link, outputs)
        while len(trees) < count:
            check_time()
            trees.append(next(growing))
        model = self._model([*map(np.array, zip(*trees, strict=True))], link)
        return Fit(model, _TreesSoFar(trees, outputs, link))

    def means(self, fit: Fit, contexts: slice) -> np.ndarray:
        assert isinstance(fit.parameters, _TreesSoFar)
        return fit.parameters.link.means(fit.parameters.outputs[contexts])


class LevelTreeFamily(_Boosting):
    """Newton boosting under any link, with one value an action in every leaf."""

    counts, precision = (8, 14, 24, 40, 70, 120, 200), np.float32
    _RATE, _FEWEST_COLUMNS = 0.2, 32
    _MOST_ROWS, _LOT = 10_000, 100_000  # that choose a tree's splits, and that set its leaves

    def __init__(self, columns: np.ndarray, rng: np.random.Generator, pooled: PooledRounds) -> None:
        self._grower, self._rng = LevelGrower(pooled.features, columns), rng

    def _grow(self, pooled: PooledRounds, link: Link, outputs: np.ndarray) -> Iterator[Tree]:
        used = np.flatnonzero(np.bincount(pooled.context, pooled.weight))
        size, width = min(-(-len(used) // 2), self._MOST_ROWS), len(self._grower.columns)
        loss, ridge = loss_of(pooled, link)[0], 0.5 if link.kind == "competing" else 10.0
        lots = [used]
        if len(used) > self._LOT:
            lots = np.array_split(self._rng.permutation(used), -(-len(used) // self._LOT))
        for rows in cycle(map(np.sort, lots)):
            slopes = outputs.take(rows, axis=0)
            to_slopes(slopes, rows, loss, curvature := np.empty_like(slopes))
            some = np.sort(self._rng.choice(len(rows), size, replace=False, shuffle=False))
            offered = self._rng.permutation(width)[: max(self._FEWEST_COLUMNS, width // 8)]
            moments = np.hstack([slopes.take(some, axis=0), curvature.take(some, axis=0)])
            tree = self._grower.grow(moments, rows[some], offered, ridge)
            leaf = tree.leaf[rows]
            sums = leaf_sums(leaf, slopes), leaf_sums(leaf, curvature)
            step = _newton_step(*sums, ridge, share=link.kind != "competing")
            values = (self._RATE * step).astype(np.float32)
            outputs += values.take(tree.leaf, axis=0)
            yield tree.column, tree.threshold, values

    def _model(self, parts: list[np.ndarray], link: Link) -> Model:
        column, threshold, leaves = parts
        return LevelTrees(column, threshold, leaves, link)


def _newton_step(slope: np.ndarray, curvature: np.ndarray, ridge: float, share: bool) -> np.ndarray:
    """With `share`, actions are shrunk to their leaf's mean, and not to 0."""
    own = 1 / (curvature + ridge)
    common = np.zeros((len(slope), 1))
    if share:
        common -= (slope * own).sum(1, keepdims=True) / ((curvature * own).sum(1)[:, None] + 0.5)
    return common - (slope + curvature * common) * own


class BranchingTreeFamily(_Boosting):
    """Least squares on one output, in small steps."""

    counts: ClassVar[tuple[int, ...]] = 25, 50, 100, 170, 300, 500
    precision = np.float64
    _ROW_SHARE, _MOST_ROWS, _COLUMN_SHARE, _FEWEST_COLUMNS = 0.8, 20_000, 0.6, 4

    def __init__(self, columns: np.ndarray, rng: np.random.Generator, pooled: PooledRounds) -> None:
        self._grower, self._rng = BranchGrower(pooled.features, columns), rng

    def _grow(self, pooled: PooledRounds, link: Link, outputs: np.ndarray) -> Iterator[Tree]:
        used, width = np.flatnonzero(pooled.weight), len(self._grower.columns)
        size = min(int(self._ROW_SHARE * len(used)), self._MOST_ROWS)
        share = max(self._COLUMN_SHARE, self._FEWEST_COLUMNS / width)
        while True:
            own = np.sort(self._rng.choice(used, size, replace=False, shuffle=False))
            rows, offered = pooled.context[own], self._rng.random((NODES, width)) < share
            residuals = pooled.reward[own] - outputs[rows, 0]
            tree = self._grower.grow(rows, residuals, pooled.weight[own], offered)
            outputs += self._model([part[None] for part in tree], link).means(pooled.features)
            yield tree

    def _model(self, parts: list[np.ndarray], link: Link) -> Model:
        return BranchingTrees(*parts)
