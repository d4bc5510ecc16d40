"""The policy that a team already has: a column, one action, a list of actions, or a classifier."""

from collections.abc import Sequence

import numpy as np

from reweigh._support.labels import Label, label_text, listed, matched
from reweigh._support.validation import refuse_rows
from reweigh.data.log import BanditLog, columns_of, header_of, sample_of

COLUMN, CONSTANT = "column:", "constant:"


def column_name(log: BanditLog, name: str, use: str) -> str:
    """The log's own spelling of the name of a feature or an extra column."""
    names = [*header_of(log).roles.shown, *log.feature_names]
    if name not in (places := matched([name], names)):
        raise ValueError(
            f"the log has no column {name!r} {use}; it has {listed(names, 20)}. "
            "Name the column in `keep` (--keep) when the log is read"
        )
    return names[places[name]]


def column_of(block: BanditLog, name: str) -> np.ndarray:
    return block.extras[name] if name in sample_of(block).extras else columns_of(block)[name]


def action_indices(named: np.ndarray, labels: Sequence[Label], opening: bool = True) -> np.ndarray:
    """Where each of these actions is among `labels`, or -1. A log's `opening` must have some."""
    cells = named.tolist()
    absent = np.array(
        [cell is None or type(cell).__name__ == "NAType" or cell != cell for cell in cells]
    )
    refuse_rows(absent, lambda _: "the policy names no action")
    texts = {cell: label_text(cell) for cell in set(cells)}
    places = matched(texts.values(), [label_text(label) for label in labels])
    if not places and opening:
        raise ValueError(
            f"the policy's actions {listed(sorted(texts.values()), 10)} and the log's "
            f"{listed(labels, 10)} have no label in common"
        )
    return np.array([places.get(texts[cell], -1) for cell in cells])
