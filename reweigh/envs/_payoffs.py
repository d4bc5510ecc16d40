"""From a table with a target, or with payoffs, to its features and what each action pays."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.files import PathLike
from reweigh._support.labels import Label, as_names, label_text, name_key
from reweigh._support.validation import (
    as_floats,
    refuse_rows,
    require_cells,
)
from reweigh.data.amounts import Grid
from reweigh.data.columns import Columns, Contexts, as_columns

LabelledData: TypeAlias = PathLike | Contexts | tuple[Contexts, ArrayLike]
ByClass: TypeAlias = Mapping[Label, Mapping[Label, float | Sequence[float]]]
Payoffs: TypeAlias = str | Sequence[str] | ArrayLike | ByClass
AmountRange: TypeAlias = tuple[float, float] | Literal["target"]

_MOST_FRACTIONS = 20  # among classes


class PayoffTable(NamedTuple):
    """Action a pays one of the equally likely `outcomes[kinds[row], a]`.

    For amounts in an `action_range`, the only outcome is the target.
    """

    features: Columns
    actions: Sequence[Label]
    kinds: np.ndarray
    outcomes: np.ndarray
    action_range: tuple[float, float] | None = None


def payoff_table(
    data: LabelledData | None,
    target: str | ArrayLike,
    payoffs: Payoffs | None,
    action_range: AmountRange | None,
) -> PayoffTable:
    if data is None:
        raise ValueError(
            "Table-v0 needs `data`, a file, a frame or an array, and `target`, its label column"
        )
    if isinstance(data, tuple):
        data, target = cast(tuple[Contexts, ArrayLike], data)
    table = read_table(data)
    if payoffs is not None and action_range is not None:
        raise ValueError("amounts in an action_range are paid by the target, and take no payoffs")
    if payoffs is not None and not isinstance(payoffs, Mapping):
        return _by_row(table, payoffs)
    table, classes, kinds = _split_target(table, target)
    if payoffs is not None:
        actions, kinds, outcomes = _by_class(classes, kinds, payoffs)
        require_cells(len(table), len(actions), "the table's rewards")
        return PayoffTable(table, actions, kinds, outcomes)
    if action_range is not None or sum(type(each) is float for each in classes) > _MOST_FRACTIONS:
        targets = as_floats("the target of amounts", classes)
        refuse_rows(np.isinf(targets[kinds]), lambda _: "the target is infinite")
        is_own = action_range is None or (
            isinstance(action_range, str) and action_range == "target"
        )
        ends = (targets.min(), targets.max()) if is_own else cast(Sequence[float], action_range)
        return PayoffTable(table, (), kinds, targets[:, None, None], Grid.over(ends).ends)
    advice = 'If the target is an amount, give action_range="target".'
    require_cells(len(table), len(classes), "the table's rewards", advice)
    return PayoffTable(table, classes, kinds, np.eye(len(classes))[..., None])


def _by_row(table: Columns, payoffs: str | Sequence[str] | ArrayLike) -> PayoffTable:
    actions: Sequence[Label] = ()
    if np.asarray(payoffs).dtype.kind == "U":
        actions, columns = as_names(cast(Sequence[str], payoffs)), []
        for name in actions:
            table, column = take_column(table, name, "payoffs")
            columns.append(column)
        payoffs = np.column_stack(columns)
    paid = as_floats("payoffs", payoffs)
    if paid.ndim != 2 or len(paid) != len(table):
        raise ValueError(f"payoffs must have shape ({len(table)}, actions), not {paid.shape}")
    refuse_rows(~np.isfinite(paid).all(axis=1), lambda _: "a payoff is missing or infinite")
    return PayoffTable(
        table, actions or range(paid.shape[1]), np.arange(len(paid)), paid[..., None]
    )


def _by_class(
    classes: list[Label], kinds: np.ndarray, payoffs: ByClass
) -> tuple[list[Label], np.ndarray, np.ndarray]:
    stated = {label_text(label): row for label, row in payoffs.items()}
    rows = [stated.get(label_text(label)) for label in classes]
    actions = list(rows[0]) if isinstance(rows[0], Mapping) else []
    cells = []
    for label, row in zip(classes, rows, strict=True):
        if not isinstance(row, Mapping) or not row or row.keys() != set(actions):
            raise ValueError(
                f"payoffs must map every class to the same actions' payoffs, as in {{class: "
                f"{{action: payoff}}}}, but the class {label!r} has {row!r}"
            )
        cells += [as_floats("payoffs", row[action]).ravel() for action in actions]
    if not all(cell.size and np.isfinite(cell).all() for cell in cells):
        raise ValueError("a payoff must be a finite number, or a list of equally likely ones")
    length = math.lcm(*map(len, cells))
    require_cells(len(cells), length, "the lists of payoffs, made equally long,")
    outcomes = np.reshape([np.resize(cell, length) for cell in cells], (len(classes), -1, length))
    return actions, kinds, outcomes


def _split_target(
    table: Columns, target: str | ArrayLike
) -> tuple[Columns, list[Label], np.ndarray]:
    """The features, the distinct labels, and each row's index among them."""
    if isinstance(target, str):
        table, target = take_column(table, target, "target")
    labels, indices = distinct_labels(target, "target")
    if len(indices) != len(table):
        raise ValueError(f"the table has {len(table)} rows, but the target has {len(indices)}")
    if len(labels) < 2:
        raise ValueError(f"the target needs at least two labels, and has {labels}")
    return table, labels, indices


def distinct_labels(cells: ArrayLike, name: str) -> tuple[list[Label], np.ndarray]:
    """And each cell's index among them."""
    column = as_columns({name: cells})
    refuse_rows(np.isnan(column.matrix[:, 0]), lambda _: f"the {name} is missing")
    distinct, indices = np.unique(column[name], return_inverse=True)
    return [
        int(v) if isinstance(v, float) and v.is_integer() else v for v in distinct.tolist()
    ], indices


def take_column(table: Columns, wanted: str, setting: str) -> tuple[Columns, np.ndarray]:
    alike = [name for name in table.names if name_key(name) == name_key(wanted)]
    if wanted not in alike and len(alike) != 1:
        raise ValueError(
            f"the table has no column {wanted!r}: set {setting} to one of {table.names}"
        )
    name = wanted if wanted in alike else alike[0]
    rest = Columns(
        np.delete(table.matrix, table.names.index(name), axis=1),
        [other for other in table.names if other != name],
        {other: levels for other, levels in table.categories.items() if other != name},
    )
    return rest, table[name]


def read_table(data: LabelledData, text_columns: Sequence[str] = ()) -> Columns:
    if not isinstance(data, str | os.PathLike):
        return as_columns(cast(Contexts, data))
    from reweigh.io.ingest.typed_table import read_columns  # it loads DuckDB

    return as_columns(read_columns(data, as_text=text_columns))
