"""The best stump on each side of every cut of one root feature, in n log n time.

A stump that plays a below its cut and b above costs b's total plus a prefix sum of a's cost less
b's. Rows join a side one at a time, and a segment tree over the stump's feature keeps the least
such prefix. A lane holds one pair (a, b).
"""

import math

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.learning.tree.lanes import (
    LANES,
    Index,
    Lanes,
    add,
    load,
    minimum,
    multiply,
    new_slots,
    repeat,
    store,
)
from reweigh.learning.tree.sorted_rows import SortedRows

BYTES_A_ROW = 700  # at most, for each thread that sweeps


@compiled(nogil=True)
def sweep_price(table: SortedRows) -> float:
    """How many root cuts `scan` could try in the time of one sweep."""
    rows, actions = table.cost.shape
    scanned, swept = 1.0 * rows, 0.0
    for feature in range(len(table.order)):
        scanned += table.starts[feature, table.distinct[feature] - 1]
        swept += rows * (math.log2(table.distinct[feature]) + 3)
    passes = (actions * (actions - 1) + LANES - 1) // LANES
    # The factor is measured.
    return 2.7 * LANES * passes * swept / (actions * scanned)


@compiled(nogil=True)
def sweep(
    table: SortedRows, root: int, first: Index, step: Index, min_leaf: int, stop: np.ndarray
) -> np.ndarray:
    """Costs by (cut of `root`, side), splitting on the features `first::step` only."""
    rows, actions = table.cost.shape
    cuts, pairs = table.distinct[root], actions * (actions - 1)
    costs = np.empty((cuts, 2))
    for cut in range(cuts):
        costs[cut, 0] = costs[cut, 1] = np.inf
    gaps, least, nodes = new_slots(rows), new_slots(cuts), new_slots(8 * rows)
    for side in range(2):
        joining, completed = _arrivals(table, root, side)
        for start in range(0, pairs, LANES):
            if stop[0]:
                return costs
            for lane in range(LANES):
                a, b = _pair(start + lane, actions)
                for i in range(rows):
                    gaps[i * LANES + lane] = table.cost[joining[i], a] - table.cost[joining[i], b]
            for cut in range(cuts):
                store(least, cut, repeat(np.inf))
            for feature in range(first, len(table.order), step):
                ranks, distinct = table.rank[feature], table.distinct[feature]
                if distinct > 1 and not stop[0]:
                    _grow_side(ranks, distinct, joining, completed, gaps, min_leaf, nodes, least)
            for lane in range(LANES):
                b = _pair(start + lane, actions)[1]
                total = 0.0
                for i in range(rows):
                    total += table.cost[joining[i], b]
                    stump = min(0.0, least[completed[i] * LANES + lane] + table.split_cost)
                    costs[completed[i], side] = min(costs[completed[i], side], total + stump)
    return costs


@compiled(nogil=True)
def _pair(index: int, actions: int) -> tuple[int, int]:
    """Every ordered pair of different actions in turn. Spare lanes start over, harmlessly."""
    return (index + 1 + index // actions) % actions, index % actions


@compiled(nogil=True)
def _arrivals(table: SortedRows, root: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows in the order that they join a side, and the cut that each completes, or 0."""
    rows = len(table.cost)
    joining, completed = np.empty(rows, np.int32), np.empty(rows, np.int32)
    for i in range(rows):
        place = rows - 1 - i if side else i
        joining[i] = table.order[root, place]
        cut = table.rank[root, joining[i]] + 1 - side
        complete = table.starts[root, cut] == place + 1 - side and cut < table.distinct[root]
        completed[i] = cut if complete else 0
    return joining, completed


@compiled(nogil=True)
def _grow_side(
    ranks: np.ndarray,
    distinct: int,
    joining: np.ndarray,
    completed: np.ndarray,
    gaps: np.ndarray,
    min_leaf: int,
    nodes: np.ndarray,
    least: np.ndarray,
) -> None:
    """Node i has its sum in slot 2i and its least prefix in slot 2i + 1; node 1 is the top."""
    leaves = 1
    while leaves < distinct:
        leaves *= 2
    for node in range(2 * leaves):
        store(nodes, 2 * node, repeat(0.0))
        store(nodes, 2 * node + 1, repeat(np.inf))
    counts = np.empty(distinct + 1, np.int32)
    for rank in range(distinct + 1):
        counts[rank] = 0
    # Cuts just above the ranks low..high leave enough rows in both leaves. The range only widens.
    low, high, up_to_low, above_high = np.int64(distinct), -1, 0, 0
    for i in range(len(joining)):
        rank = ranks[joining[i]]
        counts[rank] += 1
        up_to_low += rank <= low
        above_high += rank > high
        while up_to_low - counts[low] >= min_leaf:
            up_to_low -= counts[low]
            low -= 1
            if counts[low]:
                _update(nodes, leaves + low, repeat(0.0), low <= high)
        while above_high - counts[high + 1] >= min_leaf:
            high += 1
            above_high -= counts[high]
            if counts[high]:
                _update(nodes, leaves + high, repeat(0.0), low <= high)
        _update(nodes, leaves + rank, load(gaps, i), low <= rank <= high)
        store(least, completed[i], minimum(load(least, completed[i]), load(nodes, 3)))


@compiled(nogil=True)
def _update(nodes: np.ndarray, node: Index, gap: Lanes, may_cut: bool | np.bool) -> None:
    total = add(load(nodes, 2 * node), gap)
    least = add(total, repeat(0.0 if may_cut else np.inf))
    while node:
        store(nodes, 2 * node, total)
        store(nodes, 2 * node + 1, least)
        # Whichever sibling comes second starts from the other's sum. Node 0 is an empty sibling.
        other_total, other_least = load(nodes, 2 * (node ^ 1)), load(nodes, 2 * (node ^ 1) + 1)
        least = minimum(
            add(least, multiply(other_total, repeat(node & 1))),
            add(other_least, multiply(total, repeat(~node & 1))),
        )
        total = add(total, other_total)
        node >>= 1
