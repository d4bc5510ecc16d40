"""Finds the root of the best tree: what that will cost, and how threads share the work."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple, Self, TypeVar

import numpy as np

from reweigh.learning.tree.branch_and_bound import (
    best_subtree,
    crowded_feature,
    first_spans,
    halve,
    next_round,
    settle,
)
from reweigh.learning.tree.lanes import LANES
from reweigh.learning.tree.scan import (
    BOUND_0,
    BOUND_1,
    CUT,
    FEATURE,
    RELAXED,
    TRUE,
    relaxed_leaves,
    scan,
)
from reweigh.learning.tree.sorted_rows import (
    SortedRows,
    best_stump,
    make_table,
    side_of,
)
from reweigh.learning.tree.sweep import BYTES_A_ROW, sweep, sweep_price

_SECONDS_A_STEP = 4e-9  # one row, feature and action of a scan, on a 2.6 GHz AMD EPYC
_ROWS_A_PROBE = 16  # at depth 3, how finely noise makes the search halve the root's spans
_MIN_LEAF_SLOWDOWN = 3  # at depth 3, from its looser bounds


def scan_seconds(table: SortedRows, roots: int) -> float:
    rows, actions = table.cost.shape
    visited = table.starts[np.arange(len(table.distinct)), table.distinct - 1].sum()
    return float(_SECONDS_A_STEP * -(-roots // LANES) * actions * (2 * rows + visited))


def search_seconds(table: SortedRows, depth: int, min_leaf: int) -> float:
    """The time when bounds prune least: when a shallower tree would do as well."""
    if depth == 1:
        return scan_seconds(table, 1)
    cuts = table.distinct - 1
    depth_two = scan_seconds(table, int(np.minimum(cuts, 1.5 * sweep_price(table)).sum()))
    if depth == 2:
        return depth_two
    roots = np.minimum(cuts, len(table.cost) / _ROWS_A_PROBE + 2).sum()
    return float(depth_two * roots * (_MIN_LEAF_SLOWDOWN if min_leaf > 1 else 1))


T = TypeVar("T")

_WORTH_A_THREAD = 0.0005  # seconds of work
_UNNOTICED = 0.05


class SearchThreads:
    """Runs kernels that release the GIL and look at `stop` as they go.

    Long work never runs on the calling thread, which stays free to take a KeyboardInterrupt.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.stop = np.zeros(1, np.uint8)
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="reweigh-tree")
        self._timer: threading.Timer | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop.fill(1)
        if self._timer:
            self._timer.cancel()
        self._pool.shutdown(cancel_futures=True)

    @property
    def stopped(self) -> bool:
        return bool(self.stop[0])

    def stop_after(self, seconds: float) -> None:
        self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self.stop.fill, [1])
        self._timer.start()

    def shares(self, seconds: float) -> int:
        """Into how many parts work of this length is worth dividing."""
        return max(1, min(self.threads, int(seconds / _WORTH_A_THREAD)))

    def map(
        self, kernel: Callable[..., T], tasks: Sequence[Sequence[object]], seconds: float
    ) -> list[T]:
        """`kernel(*task, stop)` for each task, which all together should take about `seconds`."""
        if self.shares(seconds) == 1 and seconds < _UNNOTICED:
            return [kernel(*task, self.stop) for task in tasks]
        results: dict[int, T] = {}
        waiting = enumerate(tasks)  # shared: a future for each task would cost more than some do

        def work() -> None:
            for index, task in waiting:
                results[index] = kernel(*task, self.stop)

        futures = [self._pool.submit(work) for _ in range(min(self.threads, len(tasks)))]
        while wait(futures, _UNNOTICED).not_done:
            pass  # on Windows, a wait without a timeout is deaf to Ctrl-C
        for future in futures:
            future.result()
        return [results[index] for index in range(len(tasks))]


_SWEEP_MEMORY = 2**30  # past this, fewer threads sweep at once


class RootSplit(NamedTuple):
    """A root, and the roots of its two subtrees where the search has come by them."""

    feature: int  # -1 for a leaf
    cut: int
    below: "tuple[RootSplit, RootSplit] | tuple[None, None]" = (None, None)


class RootSearch:
    def __init__(self, workers: SearchThreads, min_leaf: int) -> None:
        self.workers = workers
        self.min_leaf = min_leaf

    def root(self, table: SortedRows, depth: int) -> RootSplit:
        """The root of the best tree of depth 1, 2 or 3; once stopped, the best found."""
        if depth > 1 and not self.workers.stopped:
            plan = self._depth_two(table) if depth == 2 else self._depth_three(table)
            if plan.feature >= 0 or not self.workers.stopped:
                return plan
        return RootSplit(*best_stump(table, self.min_leaf)[1:])

    def _depth_two(self, table: SortedRows) -> RootSplit:
        spans, best = first_spans(table, self.min_leaf)
        price, batch_seconds = sweep_price(table), scan_seconds(table, LANES)
        while len(spans) and not self.workers.stopped:
            feature = crowded_feature(table, spans, price)
            if feature >= 0:
                costs = self._sweep(table, feature, batch_seconds * price / LANES)
                spans, best = settle(table, spans, feature, costs, best)
            else:
                costs = self._scan(table, next_round(spans), batch_seconds)
                spans, best = halve(table, spans, costs, best)
        return RootSplit(best[1], best[2])

    def _scan(self, table: SortedRows, spans: np.ndarray, batch_seconds: float) -> np.ndarray:
        """Threads share out the batches of cuts, and where those are few, the features too."""
        batches = -(-len(spans) // LANES)
        shares = self.workers.shares(batches * batch_seconds)
        step = min(len(table.order), shares if batches < 4 * shares else 1)
        size = LANES * -(-batches // -(-shares // step))
        tasks = [
            (table, spans[start : start + size], first, step, self.min_leaf)
            for start in range(0, len(spans), size)
            for first in range(step)
        ]
        costs = self.workers.map(scan, tasks, batches * batch_seconds)
        return np.min([np.concatenate(costs[first::step]) for first in range(step)], axis=0)

    def _sweep(self, table: SortedRows, feature: int, seconds: float) -> np.ndarray:
        room = max(1, _SWEEP_MEMORY // (BYTES_A_ROW * len(table.cost)))
        step = min(len(table.order), self.workers.shares(seconds), room)
        tasks = [(table, feature, first, step, self.min_leaf) for first in range(step)]
        return np.min(self.workers.map(sweep, tasks, seconds), axis=0)

    def _depth_three(self, table: SortedRows) -> RootSplit:
        spans, best = first_spans(table, self.min_leaf)
        plan = RootSplit(best[1], best[2])
        while len(spans) and not self.workers.stopped:
            # A side that costs this much closes its half of the span, and rules out the cut too.
            budget, tried = best[0] - table.split_cost, next_round(spans)
            sizes = relaxed_leaves(table, tried, self.min_leaf)
            roots = self._subtrees(table, tried, sizes, budget - tried[:, [BOUND_1, BOUND_0]])
            costs = np.repeat(roots[:, None, :, 0], 2, axis=1)
            if self.min_leaf > 1:
                hopeful = costs[:, RELAXED].sum(axis=1) < budget
                enough = budget - costs[hopeful, RELAXED, ::-1]
                sizes = np.full(enough.shape, self.min_leaf)
                roots[hopeful] = self._subtrees(table, tried[hopeful], sizes, enough)
                costs[:, TRUE] = roots[:, :, 0]
            spans, improved = halve(table, spans, costs, best)
            if improved != best:
                best = improved
                low, high = roots[costs[:, TRUE].sum(axis=1).argmin(), :, 1:].astype(int).tolist()
                plan = RootSplit(best[1], best[2], (RootSplit(*low), RootSplit(*high)))
        return plan

    def _subtrees(
        self, table: SortedRows, spans: np.ndarray, min_leaves: np.ndarray, enough: np.ndarray
    ) -> np.ndarray:
        """The best depth-2 root on each side of each span's cut, as (spans, side, Root)."""
        tasks = [
            (table, span[FEATURE], span[CUT], side, min_leaves[i, side], enough[i, side])
            for i, span in enumerate(spans.tolist())
            for side in range(2)
        ]
        roots = self.workers.map(best_subtree, tasks, len(spans) * search_seconds(table, 2, 1))
        return np.array(roots, dtype=np.float64).reshape(len(spans), 2, 3)


def load_kernels(depth: int) -> None:
    """Compile now whatever a search will call, so that a time limit is spent on searching."""
    table = make_table(np.arange(4.0)[:, None], np.eye(2)[[0, 1, 0, 1]])
    with SearchThreads(1) as workers:
        search = RootSearch(workers, 1)
        for levels in range(1, depth + 1):
            search.root(table, levels)
        side_of(table, 0, 1, 0)
        if depth > 1:
            spans, best = first_spans(table, 1)
            settle(table, spans, 0, sweep(table, 0, 0, 1, 1, workers.stop), best)
