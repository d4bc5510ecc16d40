"""The best stump on each side of given root cuts: one pass over the rows serves eight cuts."""

import numpy as np
from numba import njit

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
    prefetch,
    repeat,
    store,
    subtract,
)
from reweigh.learning.tree.sorted_rows import SortedRows

# A span is a row of these: a run of untried root cuts, LOW and HIGH excluded, the CUT in it to try
# next, and the least that each side can cost anywhere in it.
COLUMNS = 6
FEATURE, CUT, LOW, HIGH, BOUND_0, BOUND_1 = range(COLUMNS)
RELAXED, TRUE = 0, 1  # a subtree's cost under `relaxed_leaves`, and under the minimum leaf size

# Slot b holds the bits of the byte b, one to a lane.
_BITS = ((np.arange(256)[:, None] >> np.arange(LANES)) & 1).astype(np.float64).ravel()
_FORBIDDEN = 2.0**60
_ROWS_AHEAD = 16


@compiled(nogil=True)
def relaxed_leaves(table: SortedRows, spans: np.ndarray, min_leaf: int) -> np.ndarray:
    """By (span, side), the leaf size at CUT that could still grow to `min_leaf` within the span."""
    sizes = np.empty((len(spans), 2), np.int64)
    for i in range(len(spans)):
        feature, cut = spans[i, FEATURE], spans[i, CUT]
        above = table.starts[feature, spans[i, HIGH] - 1] - table.starts[feature, cut]
        below = table.starts[feature, cut] - table.starts[feature, spans[i, LOW] + 1]
        sizes[i, 0], sizes[i, 1] = max(1, min_leaf - above), max(1, min_leaf - below)
    return sizes


@compiled(nogil=True)
def scan(
    table: SortedRows, spans: np.ndarray, first: Index, step: Index, min_leaf: int, stop: np.ndarray
) -> np.ndarray:
    """Costs by (span, RELAXED or TRUE, side), splitting on the features `first::step` only."""
    rows, actions = table.cost.shape
    costs = np.empty((len(spans), 2, 2))
    sides = np.empty(rows, np.uint8)  # bit i: is the row on side 0 of the batch's cut i?
    # Slot 2a + side is about action a. One more pair of slots counts the rows.
    totals, below = new_slots(2 * actions + 2), new_slots(2 * actions + 2)
    best, sizes = new_slots(4), new_slots(2)
    relaxed = relaxed_leaves(table, spans, min_leaf)
    for start in range(0, len(spans), LANES):
        batch = spans[start : start + LANES]
        for lane in range(LANES):
            i = min(start + lane, len(spans) - 1)
            sizes[lane], sizes[LANES + lane] = relaxed[i, 0], relaxed[i, 1]
        _mark_sides(table.rank, batch, sides)
        _start_from_leaves(table, sides, totals, best)
        for feature in range(first, len(table.order), step):
            if not stop[0]:
                _scan_feature(table, feature, sides, totals, below, min_leaf, sizes, best)
        for lane in range(len(batch)):
            for side in range(2):
                true = best[(2 * (min_leaf > 1) + side) * LANES + lane]
                costs[start + lane, RELAXED, side] = best[side * LANES + lane]
                costs[start + lane, TRUE, side] = true
    return costs


@compiled(nogil=True)
def _mark_sides(rank: np.ndarray, batch: np.ndarray, sides: np.ndarray) -> None:
    for row in range(len(sides)):
        sides[row] = 0
    for lane in range(len(batch)):
        ranks, cut, bit = rank[batch[lane, FEATURE]], batch[lane, CUT], np.uint8(1 << lane)
        for row in range(len(sides)):
            sides[row] |= bit if ranks[row] < cut else np.uint8(0)


@compiled(nogil=True)
def _start_from_leaves(
    table: SortedRows, sides: np.ndarray, totals: np.ndarray, best: np.ndarray
) -> None:
    cost = table.cost
    rows, actions = cost.shape
    for action in range(actions):
        store(totals, 2 * action, repeat(0.0))
    count = repeat(0.0)
    for row in range(rows):
        inside = load(_BITS, sides[row])
        count = add(count, inside)
        for action in range(actions):
            share = multiply(inside, repeat(cost[row, action]))
            store(totals, 2 * action, add(load(totals, 2 * action), share))
    store(totals, 2 * actions, count)
    for action in range(actions + 1):
        both = table.totals[action] if action < actions else rows
        store(totals, 2 * action + 1, subtract(repeat(both), load(totals, 2 * action)))
    for slot in range(4):
        leaf = repeat(np.inf)
        for action in range(actions):
            leaf = minimum(leaf, load(totals, 2 * action + slot % 2))
        store(best, slot, leaf)


@compiled(nogil=True)
def _scan_feature(
    table: SortedRows,
    feature: int,
    sides: np.ndarray,
    totals: np.ndarray,
    below: np.ndarray,
    min_leaf: int,
    relaxed_sizes: np.ndarray,
    best: np.ndarray,
) -> None:
    cost, order, starts = table.cost, table.order[feature], table.starts[feature]
    actions = cost.shape[1]
    for slot in range(2 * actions):
        store(below, slot, repeat(0.0))
    count0 = count1 = repeat(0.0)
    relaxed0 = relaxed1 = true0 = true1 = repeat(np.inf)
    cut = 1
    for place in range(starts[table.distinct[feature] - 1]):
        row = np.uint32(order[np.uint32(place)])  # unsigned, to skip the check for negatives
        if place + _ROWS_AHEAD < len(order):  # a large table is read at random, from memory
            coming = np.int64(order[place + _ROWS_AHEAD])
            prefetch(sides, coming)
            prefetch(cost, coming * actions)
            prefetch(cost, coming * actions + actions - 1)
        inside = load(_BITS, sides[row])
        outside = subtract(repeat(1.0), inside)
        count0, count1 = add(count0, inside), add(count1, outside)
        low0 = low1 = high0 = high1 = repeat(np.inf)
        for action in range(actions):
            amount = repeat(cost[row, action])
            sum0 = add(load(below, 2 * action), multiply(inside, amount))
            sum1 = add(load(below, 2 * action + 1), multiply(outside, amount))
            store(below, 2 * action, sum0)
            store(below, 2 * action + 1, sum1)
            low0, low1 = minimum(low0, sum0), minimum(low1, sum1)
            high0 = minimum(high0, subtract(load(totals, 2 * action), sum0))
            high1 = minimum(high1, subtract(load(totals, 2 * action + 1), sum1))
        if place + 1 < starts[cut]:
            continue  # equal values stay together
        cut += 1
        stump0, stump1 = add(low0, high0), add(low1, high1)
        if min_leaf > 1:
            smaller0 = minimum(count0, subtract(load(totals, 2 * actions), count0))
            smaller1 = minimum(count1, subtract(load(totals, 2 * actions + 1), count1))
            true0 = minimum(true0, _if_large(stump0, smaller0, repeat(min_leaf)))
            true1 = minimum(true1, _if_large(stump1, smaller1, repeat(min_leaf)))
            stump0 = _if_large(stump0, smaller0, load(relaxed_sizes, 0))
            stump1 = _if_large(stump1, smaller1, load(relaxed_sizes, 1))
        relaxed0, relaxed1 = minimum(relaxed0, stump0), minimum(relaxed1, stump1)
    for slot, stump in enumerate((relaxed0, relaxed1, true0, true1)):
        store(best, slot, minimum(load(best, slot), add(stump, repeat(table.split_cost))))


@njit(inline="always")
def _if_large(cost: Lanes, rows: Lanes, needed: Lanes) -> Lanes:
    """The cost where the rows are enough, and elsewhere more than any tree costs."""
    lacking = minimum(subtract(rows, needed), repeat(0.0))
    return add(cost, multiply(lacking, repeat(-_FORBIDDEN)))
