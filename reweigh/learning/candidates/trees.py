"""Boosted trees for one output, each grown where it gains most.

They find finer interplay than trees whose levels each ask one question, which suit many outputs.
"""

from dataclasses import dataclass

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.learning.auto.links import Link
from reweigh.learning.auto.model import FittedModel
from reweigh.learning.auto.pooled_rounds import PooledRounds
from reweigh.learning.auto.workers import check_time
from reweigh.models.boosting import binned

_NODES, _BINS, _RATE = 61, 255, 0.04
_LEAST_LEAF, _RIDGE = 10, 5.0
_ROW_SHARE, _MOST_ROWS, _COLUMN_SHARE, _FEWEST_COLUMNS = 0.8, 20_000, 0.6, 4


@dataclass(frozen=True)
class GrownTrees:
    """A row a tree. A node's children are `child` and the next, and a leaf's `child` is 0."""

    column: np.ndarray
    threshold: np.ndarray
    child: np.ndarray
    value: np.ndarray

    def __post_init__(self) -> None:
        # Compiled code does not check its indices, and these may come from a file.
        nodes = np.arange(self.child.shape[1])
        forward = (self.child == 0) | ((self.child > nodes) & (self.child < nodes[-1]))
        alike = self.column.shape == self.threshold.shape == self.value.shape == self.child.shape
        if not (alike and forward.all() and self.column.min() >= 0):
            raise ValueError("the trees' nodes do not fit together")

    def means(self, features: np.ndarray) -> np.ndarray:
        if self.column.max() >= features.shape[1]:
            raise ValueError("the trees read more columns than there are")
        rows = np.ascontiguousarray(features, dtype=np.float64)
        return _sums(rows, self.column, self.threshold, self.child, self.value)[:, None]


class GrownFamily:
    """Its penalty is one over the number of trees."""

    def __init__(
        self, columns: np.ndarray, rng: np.random.Generator, cells: PooledRounds, later: int
    ) -> None:
        self._columns, self._features, self._rng = columns, cells.features, rng
        self._cuts, self._bins = binned(cells.features, columns, _BINS)

    def penalties(self, link: Link) -> np.ndarray:
        return 1 / np.array([25, 50, 100, 170, 300, 500])

    def fit(
        self, cells: PooledRounds, link: Link, penalty: float, start: FittedModel | None = None
    ) -> FittedModel:
        count, trees, outputs = round(1 / penalty), [], np.zeros(len(cells.features))
        if start and isinstance(begun := start.model, GrownTrees) and len(begun.value) < count:
            trees = [*zip(begun.column, begun.threshold, begun.child, begun.value, strict=True)]
            outputs += np.asarray(start.parameters)
        used = np.flatnonzero(cells.weight)
        size = min(int(_ROW_SHARE * len(used)), _MOST_ROWS)
        share = max(_COLUMN_SHARE, _FEWEST_COLUMNS / len(self._columns))
        while len(trees) < count:
            check_time()
            own = np.sort(self._rng.choice(used, size, replace=False, shuffle=False))
            rows, weights = cells.context[own], cells.weight[own]
            offered = self._rng.random((_NODES, len(self._columns))) < share
            slopes = weights * (cells.reward[own] - outputs[rows])
            column, cut, child, value = _grow(
                self._bins.take(rows, axis=1), slopes, weights, offered
            )
            trees.append((self._columns[column], self._cuts[column, cut], child, value))
            outputs += _sums(self._features, *(part[None] for part in trees[-1]))
        return FittedModel(GrownTrees(*map(np.array, zip(*trees, strict=True))), outputs)

    def means(self, fit: FittedModel, start: int, stop: int) -> np.ndarray:
        return np.asarray(fit.parameters)[start:stop, None]


@compiled(nogil=True)
def _sums(
    rows: np.ndarray,
    column: np.ndarray,
    threshold: np.ndarray,
    child: np.ndarray,
    value: np.ndarray,
) -> np.ndarray:
    totals = np.zeros(len(rows))
    for first in range(0, len(rows), 256):
        for tree in range(len(column)):
            for row in range(first, min(first + 256, len(rows))):
                node = 0
                while child[tree, node]:
                    node = child[tree, node] + (
                        rows[row, column[tree, node]] > threshold[tree, node]
                    )
                totals[row] += value[tree, node]
    return totals


@compiled(nogil=True, error_model="numpy")
def _grow(
    bins: np.ndarray, slopes: np.ndarray, weights: np.ndarray, offered: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each node may split on the columns that `offered` marks for it."""
    column, cut, child, start, stop = np.zeros((5, _NODES), np.int64)
    value, gain = np.zeros(_NODES), np.zeros(_NODES)
    order, spare, sums = np.arange(len(slopes)), np.arange(len(slopes)), np.zeros((_BINS, 3))
    stop[0], judged, made = len(slopes), 0, 1
    while True:
        for node in range(judged, made):
            slope = weight = 0.0
            for at in range(start[node], stop[node]):
                slope, weight = slope + slopes[order[at]], weight + weights[order[at]]
            value[node], size = _RATE * slope / (weight + _RIDGE), stop[node] - start[node]
            for tried in range(len(bins) * (size >= 2 * _LEAST_LEAF)):
                if not offered[node, tried]:
                    continue
                top = 0
                for at in range(start[node], stop[node]):
                    row = order[at]
                    place = int(bins[tried, row])
                    top = max(top, place)
                    sums[place, 0] += slopes[row]
                    sums[place, 1] += weights[row]
                    sums[place, 2] += 1
                low = low_weight = count = 0.0
                for place in range(top + 1):
                    if not sums[place, 2]:
                        continue
                    low, low_weight = low + sums[place, 0], low_weight + sums[place, 1]
                    count += sums[place, 2]
                    sums[place, 0] = sums[place, 1] = sums[place, 2] = 0
                    found = low**2 / (low_weight + _RIDGE) - slope**2 / (weight + _RIDGE)
                    found += (slope - low) ** 2 / (weight - low_weight + _RIDGE)
                    if _LEAST_LEAF <= count <= size - _LEAST_LEAF and found > gain[node]:
                        gain[node], column[node], cut[node] = found, tried, place
        best, judged = int(gain.argmax()), made
        if made == _NODES or gain[best] <= 0:
            return column, cut, child, value
        middle, above = start[best], 0
        for at in range(start[best], stop[best]):
            if bins[column[best], order[at]] > cut[best]:
                spare[above], above = order[at], above + 1
            else:
                order[middle], middle = order[at], middle + 1
        for at in range(above):
            order[middle + at] = spare[at]
        start[made], stop[made], start[made + 1], stop[made + 1] = (
            start[best],
            middle,
            middle,
            stop[best],
        )
        gain[best], child[best], made = 0, made, made + 2
