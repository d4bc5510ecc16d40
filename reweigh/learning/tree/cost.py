"""How long a tree search takes on one core, from the table's shape alone."""

import numpy as np

from reweigh.learning.tree.lanes import LANES
from reweigh.learning.tree.sorted_rows import SortedRows
from reweigh.learning.tree.sweep import sweep_price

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
