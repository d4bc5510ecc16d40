"""Growing the small trees that boosting adds up, on binned features.

A tree that asks one question a level is cheap for many outputs, and runs in plain numpy. For a
single output, one that branches wherever it gains most finds finer interplay.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from reweigh._support.compiling import compiled

DEPTH, _LEVEL_BINS = 5, 32
NODES, _BRANCH_BINS, _LEAST_LEAF = 61, 255, 10
_BRANCH_RATE, _RIDGE = 0.04, 5.0
_ROWS_AT_ONCE, _LANES = 256, 8


class _Grower:
    """For each of the columns, `count` thresholds, and how many of them each row exceeds."""

    def __init__(self, features: np.ndarray, columns: np.ndarray, count: int) -> None:
        self.columns = columns
        self._cuts = np.empty((len(columns), count))
        self._bins = np.empty((len(columns), len(features)), dtype=np.uint8)
        for cuts, row, column in zip(self._cuts, self._bins, columns, strict=True):
            cuts[:] = _cuts(values := features[:, column].astype(float), count)
            _count_below(cuts, values, row)


class LevelTree(NamedTuple):
    column: np.ndarray  # for each level
    threshold: np.ndarray
    leaf: np.ndarray  # for each row


class LevelGrower(_Grower):
    """Grows a tree of `fitted.LevelTrees`, but for the values of its leaves."""

    def __init__(self, features: np.ndarray, columns: np.ndarray) -> None:
        super().__init__(features, columns, _LEVEL_BINS)

    def grow(
        self, moments: np.ndarray, rows: np.ndarray, offered: np.ndarray, ridge: float
    ) -> LevelTree:
        """`moments` has the slopes in the outputs and then the curvatures of `rows`, as float32.

        Those choose the splits, among the `offered` places in its columns.
        """
        bins, width = self._bins[offered].take(rows, axis=1), moments.shape[1]
        padded = np.zeros((len(rows), width + -width % _LANES), np.float32)
        padded[:, :width] = moments
        chosen, cut = _levels(bins, padded, width // 2, np.float32(ridge))
        own = offered[chosen]
        above = self._bins[own] > cut.astype(np.uint8)[:, None]
        leaf = np.bitwise_or.reduce(above * (1 << np.arange(DEPTH, dtype=np.uint8))[:, None])
        return LevelTree(self.columns[own], self._cuts[own, cut], leaf)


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


@compiled(nogil=True)
def leaf_sums(leaf: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums = np.zeros((1 << DEPTH, values.shape[1]))
    for row in range(len(leaf)):
        for k in range(values.shape[1]):
            sums[leaf[row], k] += values[row, k]
    return sums


@intrinsic
def _add_lanes(
    typing: object, total: types.Array, at: types.Integer, part: types.Array, start: types.Integer
) -> tuple[Signature, Callable[..., None]]:
    """`total.flat[at:][:8] += part.flat[start:][:8]` in one instruction, for float32.

    numba would not use vector units on so short a loop.
    """

    def emit(
        context: BaseContext, code: ir.IRBuilder, signature: Signature, given: Sequence[ir.Value]
    ) -> None:
        def lanes(place: int) -> ir.Value:
            array = context.make_array(signature.args[place])(context, code, given[place])
            vector = ir.VectorType(ir.FloatType(), _LANES)
            return code.bitcast(code.gep(array.data, [given[place + 1]]), vector.as_pointer())

        added = code.fadd(code.load(lanes(0), align=4), code.load(lanes(2), align=4))
        code.store(added, lanes(0), align=4)

    return types.void(total, types.intp, part, types.intp), emit


@compiled(nogil=True, fastmath=True, error_model="numpy")
def _levels(
    bins: np.ndarray, moments: np.ndarray, outputs: int, ridge: np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """One split for each level, shared by all its nodes."""
    width = moments.shape[1]
    columns, cuts = np.zeros(DEPTH, np.int64), np.zeros(DEPTH, np.int64)
    node, tops = np.zeros(len(moments), np.uint8), np.zeros(len(bins), np.uint8)
    for column in range(len(bins)):
        for row in range(len(moments)):
            tops[column] = max(tops[column], bins[column, row])
    for level in range(DEPTH):
        best = -1.0
        for column in range(len(bins)):
            below = np.zeros((_LEVEL_BINS, 1 << level, width), np.float32)
            top, step = tops[column], width << level
            if width <= 2 * _LANES:  # an inner loop would cost more than its work
                for lane in range(0, width, _LANES):
                    for row in range(len(moments)):
                        at = bins[column, row] * step + node[row] * width
                        _add_lanes(below, at + lane, moments, row * width + lane)
            else:
                for row in range(len(moments)):
                    at = bins[column, row] * step + node[row] * width
                    for lane in range(0, width, _LANES):
                        _add_lanes(below, at + lane, moments, row * width + lane)
            for at in range(0, top * step, _LANES):
                _add_lanes(below, at + step, below, at)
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
