"""The rows as the tree search sees them: whole-number costs, and each feature as a sorted order."""

from typing import NamedTuple

import numpy as np

from reweigh._support.compiling import compiled

# Sums of whole numbers below 2**53 are exact in float64, in any order. So ties are true ties,
# bounds need no tolerance, and the answer cannot depend on how the work was shared out.
_TOTAL_BITS = 51


class SortedRows(NamedTuple):
    """Cut `c` of a feature sends the rows of rank below `c` to side 0, and the rest to side 1."""

    cost: np.ndarray  # (n, K), what each action loses against the row's best
    totals: np.ndarray  # (K,), the cost's column sums
    order: np.ndarray  # (p, n), the rows sorted by each feature
    rank: np.ndarray  # (p, n), each row's place among the feature's distinct values
    starts: np.ndarray  # (p, n + 1), where each rank begins in `order`
    distinct: np.ndarray  # (p,), the number of ranks
    split_cost: float  # just above all rounding, so of two equal trees the smaller wins


def row_losses(scores: np.ndarray) -> np.ndarray:
    """What each action loses against its row's best, in units that cannot overflow."""
    scores = np.asfortranarray(scores)  # much the quicker layout for a maximum along short rows
    scores = np.ldexp(scores, -np.frexp(np.abs(scores).max())[1])
    return scores.max(axis=1, keepdims=True) - scores


def make_table(features: np.ndarray, losses: np.ndarray) -> SortedRows:
    columns = np.array(features.T, dtype=np.float64, order="C")
    # A scan never visits the last rank, so put the commoner end there: a one-hot column's zeros.
    lowest = (columns == columns.min(axis=1, keepdims=True)).sum(axis=1)
    highest = (columns == columns.max(axis=1, keepdims=True)).sum(axis=1)
    columns[lowest > highest] *= -1
    order = np.argsort(columns, axis=1).astype(np.int32)
    rows = len(losses)
    return _tabulate(_whole(losses), order, columns, np.ones(rows, bool), rows + 16.0)


def _whole(losses: np.ndarray) -> np.ndarray:
    exponent = np.frexp(losses.max(axis=1).sum())[1]
    return np.ascontiguousarray(np.rint(np.ldexp(losses, _TOTAL_BITS - exponent)))


@compiled(nogil=True)
def side_of(table: SortedRows, feature: int, cut: int, side: int) -> SortedRows:
    """The rows on one side of a cut, in their old order."""
    keep = np.empty(len(table.cost), np.bool_)
    for row in range(len(keep)):
        keep[row] = (table.rank[feature, row] >= cut) == side
    return _tabulate(table.cost, table.order, table.rank, keep, table.split_cost)


@compiled(nogil=True)
def _tabulate(
    cost: np.ndarray, order: np.ndarray, keys: np.ndarray, keep: np.ndarray, split_cost: float
) -> SortedRows:
    renumbered = np.empty(len(keep), np.int32)
    rows = 0
    for row in range(len(keep)):
        renumbered[row] = rows
        rows += keep[row]
    kept = np.empty(len(keep) + 1, np.int32)
    table = SortedRows(
        np.empty((rows, cost.shape[1])),
        np.empty(cost.shape[1]),
        np.empty((len(order), rows), np.int32),
        np.empty((len(order), rows), np.int32),
        np.empty((len(order), rows + 1), np.int32),
        np.empty(len(order), np.int32),
        split_cost,
    )
    for action in range(cost.shape[1]):
        table.totals[action] = 0.0
    for row in range(len(keep)):
        if keep[row]:
            for action in range(cost.shape[1]):
                table.cost[renumbered[row], action] = cost[row, action]
                table.totals[action] += cost[row, action]
    for feature in range(len(order)):
        filled = 0
        for place in range(len(keep)):  # without a branch, which would be mispredicted
            kept[filled] = order[feature, place]
            filled += keep[order[feature, place]]
        rank = -1
        for place in range(rows):
            row = kept[place]
            if place == 0 or keys[feature, row] != keys[feature, kept[place - 1]]:
                rank += 1
                table.starts[feature, rank] = place
            table.order[feature, place] = renumbered[row]
            table.rank[feature, renumbered[row]] = rank
        table.starts[feature, rank + 1] = rows
        table.distinct[feature] = rank + 1
    return table


@compiled(nogil=True)
def best_stump(table: SortedRows, min_leaf: int) -> tuple[float, int, int]:
    """Cost, feature and cut of the best tree of depth at most 1. A leaf has feature -1."""
    rows, actions = table.cost.shape
    totals = table.totals
    below = np.empty(actions)
    best, best_feature, best_cut = np.inf, -1, 0
    for action in range(actions):
        best = min(best, totals[action])
    for feature in range(len(table.order)):
        for action in range(actions):
            below[action] = 0.0
        for cut in range(1, table.distinct[feature]):
            end = table.starts[feature, cut]
            for place in range(table.starts[feature, cut - 1], end):
                row = table.order[feature, place]
                for action in range(actions):
                    below[action] += table.cost[row, action]
            low = high = np.inf
            for action in range(actions):
                low = min(low, below[action])
                high = min(high, totals[action] - below[action])
            if low + high + table.split_cost < best and min_leaf <= end <= rows - min_leaf:
                best, best_feature, best_cut = low + high + table.split_cost, feature, cut
    return best, best_feature, best_cut
