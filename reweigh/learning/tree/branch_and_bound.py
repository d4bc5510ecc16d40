"""Branch and bound over the root's cuts.

Costs are not negative, so the best subtree costs no less when it is given more rows. Between two
cuts that were tried, no root can therefore cost less than side 0 of the lower plus side 1 of the
higher. A minimum leaf size breaks that, since more rows can make a small leaf legal. So bounds come
from the RELAXED costs, which admit every leaf that could become so.

Open spans of cuts are kept with the lowest bound first.
"""

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.learning.tree.lanes import LANES
from reweigh.learning.tree.scan import (
    BOUND_0,
    BOUND_1,
    COLUMNS,
    CUT,
    FEATURE,
    HIGH,
    LOW,
    RELAXED,
    TRUE,
    scan,
)
from reweigh.learning.tree.sorted_rows import SortedRows, side_of
from reweigh.learning.tree.sweep import sweep, sweep_price

Root = tuple[float, int, int]  # cost, feature (-1 for a leaf) and cut


@compiled(nogil=True)
def first_spans(table: SortedRows, min_leaf: int) -> tuple[np.ndarray, Root]:
    """One span a feature, and the single leaf as the tree to beat."""
    rows, leaf = len(table.cost), np.inf
    for total in table.totals:
        leaf = min(leaf, total)
    spans = np.empty((len(table.order) if rows >= 2 * min_leaf else 0, COLUMNS), np.int64)
    for feature in range(len(spans)):
        spans[feature, FEATURE] = feature
        spans[feature, LOW] = table.rank[feature, table.order[feature, min_leaf - 1]]
        spans[feature, HIGH] = table.rank[feature, table.order[feature, rows - min_leaf]] + 1
        spans[feature, BOUND_0] = spans[feature, BOUND_1] = 0
    return _still_open(table, spans, leaf), (leaf, -1, 0)


@compiled(nogil=True)
def next_round(spans: np.ndarray) -> np.ndarray:
    """The spans to try now. The rest wait, since a better tree may yet close them untried."""
    return spans[: LANES * (1 + len(spans) // (4 * LANES))]


@compiled(nogil=True)
def halve(
    table: SortedRows, spans: np.ndarray, costs: np.ndarray, best: Root
) -> tuple[np.ndarray, Root]:
    """Take in the costs at the cuts of the leading spans, and divide those spans there."""
    parts = np.empty((len(spans) + len(costs), COLUMNS), np.int64)
    for i in range(len(parts)):
        for column in range(COLUMNS):
            parts[i, column] = spans[i % len(spans), column]
    for i in range(len(costs)):
        cut, upper = spans[i, CUT], len(spans) + i
        # No bound needs to be higher than the best cost, and an infinite one is not an integer.
        parts[i, HIGH], parts[i, BOUND_1] = cut, min(costs[i, RELAXED, 1], best[0])
        parts[upper, LOW], parts[upper, BOUND_0] = cut, min(costs[i, RELAXED, 0], best[0])
        cost = costs[i, TRUE, 0] + costs[i, TRUE, 1] + table.split_cost
        if cost < best[0]:
            best = (cost, spans[i, FEATURE], cut)
    return _one_by_one(_still_open(table, parts, best[0])), best


@compiled(nogil=True)
def _one_by_one(spans: np.ndarray) -> np.ndarray:
    """A span for each cut if one round can try them all, which saves the last few halvings."""
    singles = np.empty((LANES, COLUMNS), np.int64)
    count = 0
    for i in range(len(spans)):
        for cut in range(spans[i, LOW] + 1, spans[i, HIGH]):
            if count == LANES:
                return spans
            for column in range(COLUMNS):
                singles[count, column] = spans[i, column]
            singles[count, LOW], singles[count, CUT], singles[count, HIGH] = cut - 1, cut, cut + 1
            count += 1
    return singles[:count]


@compiled(nogil=True)
def crowded_feature(table: SortedRows, spans: np.ndarray, price: float) -> int:
    """A feature on which the bound prunes so little that a sweep is cheaper, or -1."""
    tally = np.empty((len(table.order), 2), np.int64)
    for feature in range(len(tally)):
        tally[feature, 0] = tally[feature, 1] = 0
    for i in range(len(spans)):
        feature = spans[i, FEATURE]
        tally[feature, 0] += 1
        tally[feature, 1] += spans[i, HIGH] - spans[i, LOW] - 1
        if 3 * tally[feature, 0] > price and tally[feature, 1] > price:
            return feature
    return -1


@compiled(nogil=True)
def settle(
    table: SortedRows, spans: np.ndarray, feature: int, costs: np.ndarray, best: Root
) -> tuple[np.ndarray, Root]:
    """Take in a sweep's costs, which close all of that feature's spans."""
    for i in range(len(spans)):
        if spans[i, FEATURE] == feature:
            for cut in range(spans[i, LOW] + 1, spans[i, HIGH]):
                cost = costs[cut, 0] + costs[cut, 1] + table.split_cost
                if cost < best[0]:
                    best = (cost, feature, cut)
            spans[i, HIGH] = spans[i, LOW]
    return _still_open(table, spans, best[0]), best


@compiled(nogil=True)
def _still_open(table: SortedRows, spans: np.ndarray, to_beat: float) -> np.ndarray:
    """The spans that could hold a better root, in order, each aimed at its middle row."""
    kept = np.empty((len(spans), 2), np.int64)  # bound and index
    count = 0
    for i in range(len(spans)):
        bound = spans[i, BOUND_0] + spans[i, BOUND_1]
        if spans[i, HIGH] - spans[i, LOW] > 1 and bound + table.split_cost < to_beat:
            place = count  # an insertion sort: most are in order, and numba's is slow to compile
            while place and kept[place - 1, 0] > bound:
                kept[place, 0], kept[place, 1] = kept[place - 1, 0], kept[place - 1, 1]
                place -= 1
            kept[place, 0], kept[place, 1] = bound, i
            count += 1
    ordered = np.empty((count, COLUMNS), np.int64)
    for i in range(count):
        for column in range(COLUMNS):
            ordered[i, column] = spans[kept[i, 1], column]
        feature, low, high = ordered[i, FEATURE], ordered[i, LOW], ordered[i, HIGH]
        middle = (table.starts[feature, low] + table.starts[feature, high]) // 2
        cut = table.rank[feature, table.order[feature, middle]]
        ordered[i, CUT] = min(max(cut, low + 1), high - 1)
    return ordered


@compiled(nogil=True)
def best_subtree(
    whole: SortedRows,
    root: int,
    cut: int,
    side: int,
    min_leaf: int,
    enough: float,
    stop: np.ndarray,
) -> Root:
    """The depth-2 search on one side of a cut, on one thread.

    The cost given is at most `enough`: past that, the caller has no use for the exact figure.
    """
    if stop[0]:
        return np.inf, -1, 0
    table = side_of(whole, root, cut, side)
    spans, best = first_spans(table, min_leaf)
    best = (min(best[0], enough), best[1], best[2])
    price = sweep_price(table)
    first, step = np.int64(0), np.int64(1)  # as literals, they would compile each kernel again
    while len(spans) and not stop[0]:
        feature = crowded_feature(table, spans, price)
        if feature >= 0:
            costs = sweep(table, feature, first, step, min_leaf, stop)
            spans, best = settle(table, spans, feature, costs, best)
        else:
            tried = scan(table, next_round(spans), first, step, min_leaf, stop)
            spans, best = halve(table, spans, tried, best)
    return best
