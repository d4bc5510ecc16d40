"""Growing the small trees that boosting adds up, on binned features.

A tree that asks one question a level is cheap for many outputs, and runs in plain numpy. For a
single output, one that branches wherever it gains most finds finer interplay.
"""

from typing import NamedTuple

import numpy as np

from reweigh._support.compiling import compiled

DEPTH, _LEVEL_BINS = 5, 32
NODES, _BRANCH_BINS, _LEAST_LEAF = 61, 255, 10
_BRANCH_RATE, _RIDGE = 0.04, 5.0
_ROWS_AT_ONCE = 256


class _Grower:
    """For each of the columns, `count` thresholds, and how many of them each row exceeds."""

    def __init__(self, features: np.ndarray, columns: np.ndarray, count: int) -> None:
        self.columns = columns
        self._cuts = np.array([_cuts(features[:, column], count) for column in columns])
        self._bins = np.empty((len(columns), len(features)), dtype=np.uint8)
        for cuts, row, column in zip(self._cuts, self._bins, columns, strict=True):
            _count_below(cuts, features[:, column].astype(float), row)


class LevelTree(NamedTuple):
    column: np.ndarray  # for each level
    threshold: np.ndarray
    leaf: np.ndarray  # for each row
    sums: np.ndarray  # of the moments, for each leaf


class LevelGrower(_Grower):
    """Grows a tree of `fitted.LevelTrees`, but for the values of its leaves."""

    def __init__(self, features: np.ndarray, columns: np.ndarray) -> None:
        super().__init__(features, columns, _LEVEL_BINS)

    def grow(
        self, moments: np.ndarray, rows: np.ndarray, offered: np.ndarray, ridge: float
    ) -> LevelTree:
        """`moments` has each row's slopes in the outputs and then its curvatures, as float32.

        Only `rows` choose the splits, among the `offered` places in its columns.
        """
        bins = np.ascontiguousarray(self._bins[offered].take(rows, axis=1))
        chosen, cut = _levels(bins, moments.take(rows, axis=0), np.float32(ridge))
        own = offered[chosen]
        above = self._bins[own] > cut.astype(np.uint8)[:, None]
        leaf = np.bitwise_or.reduce(above * (1 << np.arange(DEPTH, dtype=np.uint8))[:, None])
        return LevelTree(self.columns[own], self._cuts[own, cut], leaf, _leaf_sums(leaf, moments))


class BranchGrower(_Grower):
    """Grows a tree of `fitted.BranchingTrees`."""

    def __init__(self, features: np.ndarray, columns: np.ndarray) -> None:
        super().__init__(features, columns, _BRANCH_BINS)

    def grow(
        self, rows: np.ndarray, residuals: np.ndarray, weights: np.ndarray, offered: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each node's column, threshold, child and value: a small step towards these residuals.

        `offered` marks the columns that each of the `NODES` may split on.
        """
        bins = self._bins.take(rows, axis=1)
        chosen, cut, child, value = _branches(bins, weights * residuals, weights, offered)
        return self.columns[chosen], self._cuts[chosen, cut], child, value


def _cuts(values: np.ndarray, count: int) -> np.ndarray:
    """Thresholds midway between distinct values, padded with one that nothing exceeds."""
    ordered = np.sort(values)
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    below = np.arange(len(distinct) - 1)
    if len(distinct) > count:
        shifted = ordered[(np.arange(1, count) / count * (len(ordered) - 1)).astype(int)]
        below = np.unique(np.searchsorted(distinct, shifted).clip(max=len(distinct) - 2))
    cuts = np.full(count, np.finfo(float).max)
    cuts[: len(below)] = distinct[below] / 2 + distinct[below + 1] / 2
    return cuts


@compiled(nogil=True)
def _count_below(cuts: np.ndarray, values: np.ndarray, counts: np.ndarray) -> None:
    """Comparing with every cut beats a binary search, whose branches are all guesses."""
    for row in range(len(values)):
        count = 0
        for cut in range(len(cuts)):
            count += cuts[cut] < values[row]
        counts[row] = count


@compiled(inline="always")
def _add(total: np.ndarray, part: np.ndarray) -> None:
    for k in range(len(part)):
        total[k] += part[k]


@compiled(nogil=True)
def _leaf_sums(leaf: np.ndarray, moments: np.ndarray) -> np.ndarray:
    sums = np.zeros((1 << DEPTH, moments.shape[1]))
    for row in range(len(leaf)):
        _add(sums[leaf[row]], moments[row])
    return sums


@compiled(nogil=True, fastmath=True, error_model="numpy")
def _levels(
    bins: np.ndarray, moments: np.ndarray, ridge: np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """One split for each level, shared by all its nodes."""
    width = moments.shape[1]
    outputs = width // 2
    columns, cuts = np.zeros(DEPTH, np.int64), np.zeros(DEPTH, np.int64)
    node = np.zeros(len(moments), np.uint8)
    for level in range(DEPTH):
        best = -1.0
        for column in range(len(bins)):
            below = np.zeros((_LEVEL_BINS, 1 << level, width), np.float32)
            top = 0
            for row in range(len(moments)):
                place, own = bins[column, row], node[row]
                top = max(top, place)
                if outputs == 1:  # a loop would cost more than its work
                    below[place, own, 0] += moments[row, 0]
                    below[place, own, 1] += moments[row, 1]
                else:
                    _add(below[place, own], moments[row])
            for cut in range(top):
                _add(below[cut + 1].ravel(), below[cut].ravel())
            for cut in range(top):
                gain = np.float32(0)
                for each in range(1 << level):
                    left, whole = below[cut, each], below[top, each]
                    for k in range(outputs):
                        bend, rest = left[outputs + k], whole[outputs + k] - left[outputs + k]
                        gain += left[k] ** 2 / (bend + ridge)
                        gain += (whole[k] - left[k]) ** 2 / (rest + ridge)
                if gain > best:
                    best, columns[level], cuts[level] = float(gain), column, cut
        for row in range(len(moments)):
            node[row] += (bins[columns[level], row] > cuts[level]) << level
    return columns, cuts


@compiled(nogil=True, error_model="numpy")
def _branches(
    bins: np.ndarray, slopes: np.ndarray, weights: np.ndarray, offered: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Split the leaf that gains most, until none gains. A node owns a run of `order`."""
    column, cut, child, start, stop = np.zeros((5, NODES), np.int64)
    value, gain = np.zeros(NODES), np.zeros(NODES)
    order, spare, sums = np.arange(len(slopes)), np.arange(len(slopes)), np.zeros((_BRANCH_BINS, 3))
    stop[0], judged, made = len(slopes), 0, 1
    while True:
        for node in range(judged, made):
            slope = weight = 0.0
            for at in range(start[node], stop[node]):
                slope, weight = slope + slopes[order[at]], weight + weights[order[at]]
            value[node] = _BRANCH_RATE * slope / (weight + _RIDGE)
            size = stop[node] - start[node]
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
        if made == NODES or gain[best] <= 0:
            return column, cut, child, value
        middle, above = start[best], 0
        for at in range(start[best], stop[best]):
            if bins[column[best], order[at]] > cut[best]:
                spare[above], above = order[at], above + 1
            else:
                order[middle], middle = order[at], middle + 1
        for at in range(above):
            order[middle + at] = spare[at]
        start[made], stop[made] = start[best], middle
        start[made + 1], stop[made + 1] = middle, stop[best]
        gain[best], child[best], made = 0, made, made + 2


@compiled(nogil=True)
def branching_sums(
    rows: np.ndarray,
    column: np.ndarray,
    threshold: np.ndarray,
    child: np.ndarray,
    value: np.ndarray,
) -> np.ndarray:
    """Each node in turn moves on those rows of a block that have reached it.

    That tests every row at every node, but in vector instructions, which is several times as fast
    as a walk from the root whose every branch is a guess.
    """
    totals, reached = np.zeros(len(rows)), np.empty(_ROWS_AT_ONCE, np.uint64)
    by_column, is_read = np.empty((rows.shape[1], _ROWS_AT_ONCE)), np.zeros(rows.shape[1], np.bool_)
    for read in column.ravel():
        is_read[read] = True
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        size = min(_ROWS_AT_ONCE, len(rows) - first)
        for read in np.flatnonzero(is_read):
            for row in range(size):
                by_column[read, row] = rows[first + row, read]
        for tree in range(len(column)):
            reached[:size] = 0
            for node in range(child.shape[1]):
                if not child[tree, node]:
                    continue
                values, cut = by_column[column[tree, node]], threshold[tree, node]
                here, stride = np.uint64(node), np.uint64(child[tree, node] - node)
                for row in range(size):
                    is_here = np.uint64(0) - np.uint64(reached[row] == here)  # all bits, or none
                    reached[row] += (stride + np.uint64(values[row] > cut)) & is_here
            for row in range(size):
                totals[first + row] += value[tree, reached[row]]
    return totals
