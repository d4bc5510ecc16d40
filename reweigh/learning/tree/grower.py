"""Turns the search's choices of roots into a whole tree, whose leaves rank the actions."""

import math
from typing import NamedTuple

import numba
import numpy as np

from reweigh._support.validation import require_cells
from reweigh.learning.task import overall_ranking
from reweigh.learning.tree.search import (
    RootSearch,
    RootSplit,
    SearchThreads,
    load_kernels,
    search_seconds,
)
from reweigh.learning.tree.sorted_rows import (
    SortedRows,
    make_table,
    row_losses,
    side_of,
)
from reweigh.policy.tree import Leaf, Node, Split

_MAX_RANKINGS = 32  # or twice the actions, if that is more


class LeafChoices(NamedTuple):
    scores: np.ndarray  # (n, choices)
    rankings: np.ndarray | None  # (choices, K); None without masks, where a choice is an action
    free_places: int | None  # how much of its ranking a leaf chooses; None if all that matters

    def best_ranking(self, costs: np.ndarray) -> np.ndarray:
        """The ranking for a leaf, given what each choice costs on its rows."""
        if self.rankings is None:
            return np.argsort(costs, kind="stable")
        return self.rankings[costs.argmin()]


def leaf_choices(scores: np.ndarray, allowed: np.ndarray | None) -> LeafChoices:
    """Every ranking that the masks tell apart or, where those are too many, every opening.

    There are up to K! rankings, and to find the best for even one leaf is NP-hard. So past a
    limit a leaf chooses its first places only, and all leaves share one order for the rest.
    """
    if allowed is None:
        return LeafChoices(scores, None, None)
    shared = overall_ranking(scores, allowed).tolist()
    openings, free_places = _openings(allowed, shared)
    require_cells(len(scores), len(openings), "the scores of a leaf's rankings", "Use fewer rows.")
    rankings = np.array([head + [a for a in shared if a not in head] for head in openings])
    rows = np.arange(len(scores))
    earned = [scores[rows, ranking[allowed[:, ranking].argmax(axis=1)]] for ranking in rankings]
    return LeafChoices(np.column_stack(earned), rankings, free_places)


def _openings(allowed: np.ndarray, actions: list[int]) -> tuple[list[list[int]], int | None]:
    limit = max(_MAX_RANKINGS, 2 * len(actions))
    openings: list[list[int]] = [[]]
    for places in range(len(actions)):
        longer = []
        for head in openings:
            # What follows matters only to rows that are still unserved, and have a choice.
            open_rows = allowed[~allowed[:, head].any(axis=1)]
            matters = open_rows[open_rows.sum(axis=1) > 1].any(axis=0)
            longer += [[*head, action] for action in actions if matters[action]] or [head]
            if len(longer) > limit:
                return openings, places
        if longer == openings:
            break
        openings = longer
    return openings, None


_RESOLUTION = 1e9  # a cost this many times the rounding is sharp enough


class TreeGrower:
    def __init__(
        self, features: np.ndarray, scores: np.ndarray, allowed: np.ndarray | None, min_leaf: int
    ) -> None:
        self.features = features
        self.choices = leaf_choices(scores, allowed)
        self._allowed = allowed
        self._min_leaf = min(int(min_leaf), len(features))
        self._losses = row_losses(self.choices.scores)
        self._table = make_table(features, self._losses)

    def seconds(self, depth: int, lookahead: int) -> float:
        return (depth - lookahead + 1) * search_seconds(self._table, lookahead, self._min_leaf)

    def grow(
        self, depth: int, lookahead: int, time_limit: float, threads: int | None
    ) -> tuple[Node, bool]:
        """The tree whose every split is best `lookahead` levels ahead, and if time sufficed."""
        with SearchThreads(threads or numba.config.NUMBA_NUM_THREADS) as workers:
            search = RootSearch(workers, self._min_leaf)
            if math.isfinite(time_limit):
                load_kernels(lookahead)
                workers.stop_after(time_limit)
            # Under a limit, quicker searches go first, so that there is a good tree at any time.
            aheads = range(1 if math.isfinite(time_limit) else lookahead, lookahead + 1)
            cost, tree = self._best(search, depth, aheads)
            while not workers.stopped and self._cap_losses(cost):
                cost, sharper = self._best(search, depth, aheads)
                tree = tree if workers.stopped else sharper
            return tree, not workers.stopped

    def _best(self, search: RootSearch, depth: int, aheads: range) -> tuple[float, Node]:
        rows, trees = np.arange(len(self.features)), []
        for ahead in aheads:
            trees.append(self._subtree(search, self._table, rows, depth, ahead))
            if search.workers.stopped:
                return min(trees, key=lambda tree: tree[0])
        return trees[-1]

    def _cap_losses(self, cost: float) -> bool:
        """Ready another search if huge losses, such as a score of -1e18, drowned the rest.

        A loss above a known tree's whole cost is no part of the best tree, so it can be capped.
        """
        if cost > _RESOLUTION * self._table.split_cost or not self._losses.any():
            return False
        share = 2 * (cost + self._table.split_cost) / self._table.cost.max()
        cap = share * self._losses.max()
        if share > 1 / 2 or self._losses[self._losses > 0].min() >= cap:
            return False
        self._losses = np.minimum(self._losses, cap)
        self._table = make_table(self.features, self._losses)
        return True

    def _subtree(
        self,
        search: RootSearch,
        table: SortedRows,
        rows: np.ndarray,
        depth: int,
        ahead: int,
        plan: RootSplit | None = None,
    ) -> tuple[float, Node]:
        if depth and plan is None:
            plan = search.root(table, min(depth, ahead))
        if plan is None or plan.feature < 0:
            return table.totals.min(), self._leaf(rows, table.totals)
        sides = table.rank[plan.feature] >= plan.cut
        cost, children = table.split_cost, []
        for side, below in enumerate(plan.below):
            part = side_of(table, plan.feature, plan.cut, side)
            subtree = self._subtree(search, part, rows[sides == side], depth - 1, ahead, below)
            cost += subtree[0]
            children.append((self.features[rows[sides == side], plan.feature], subtree[1]))
        # The table may hold the feature reversed.
        (lower, low), (higher, high) = sorted(children, key=lambda child: child[0][0])
        return cost, Split(plan.feature, _between(lower.max(), higher.min()), low, high)

    def _leaf(self, rows: np.ndarray, costs: np.ndarray) -> Leaf:
        ranking = self.choices.best_ranking(costs)
        fallbacks = 0
        if self._allowed is not None:
            fallbacks = int(self._allowed[rows][:, ranking].argmax(axis=1).max())
        return Leaf(tuple(ranking.tolist()), len(rows), fallbacks)


def _between(low: float, high: float) -> float:
    """The shortest decimal near the middle of a gap, so that the printed rule is the served one."""
    middle, reach = low / 2 + high / 2, high / 8 - low / 8
    for threshold in (0.0, *(float(f"{middle:.{digits}g}") for digits in range(1, 18))):
        if low <= threshold < high and middle - reach <= threshold <= middle + reach:
            return threshold
    return float(low)  # neighbouring floats
