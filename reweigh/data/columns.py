"""Raw contexts with names and categories, and how a policy finds its own among them."""

import json
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from datetime import date
from numbers import Number
from typing import Any, Protocol, TypeAlias, TypeGuard, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from reweigh._support.labels import label_text, name_key
from reweigh._support.validation import require_cells
from reweigh.data.table import Categorical, Frame, Table, as_cells, as_table, only_row

_NUMBERS = float, int, type(None), Number, np.bool_
_SINGLE = str, Number, date, np.generic, type(None)
_LISTS = list, tuple, set, frozenset, np.ndarray


class Columns:
    """A table of contexts, read like a frame (`contexts["age"]`) or an array (`contexts[:, 0]`).

    `matrix` holds a number as it is, a category as its index in `categories[name]`, and a
    missing value as NaN. A log's contexts have its time and its kept texts as `extras`, for a
    policy that asks for one by name.
    """

    def __init__(
        self,
        matrix: np.ndarray,
        names: Sequence[str],
        categories: Mapping[str, tuple[str, ...]] | None = None,
        extras: Mapping[str, np.ndarray] = {},
    ) -> None:
        self.matrix = matrix
        self.names = tuple(names)
        self.categories = dict(categories or {})
        self.extras = extras

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    def __len__(self) -> int:
        return len(self.matrix)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(np.asarray(self))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._column(key)
        if isinstance(key, tuple | int | np.integer):
            rows, *columns = key if isinstance(key, tuple) else (key,)
            chosen = self.matrix[rows]
            table = np.asarray(Columns(np.atleast_2d(chosen), self.names, self.categories))
            return table[(slice(None) if chosen.ndim == 2 else 0, *columns)]
        extras = {name: cells[key] for name, cells in self.extras.items()}
        return Columns(self.matrix[key], self.names, self.categories, extras)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if not self.categories:
            return np.array(self.matrix, dtype=dtype, copy=copy)
        table = np.empty(self.shape, dtype=object)
        for position, name in enumerate(self.names):
            table[:, position] = self._column(name)
        return np.asarray(table, dtype=dtype)

    def __repr__(self) -> str:
        return f"Columns({len(self):,} rows: {', '.join(self.names)})"

    def to_dict(self) -> dict[str, np.ndarray]:
        """Each column by name, ready for any data frame's constructor."""
        return {name: self._column(name) for name in self.names}

    def with_extra(self, name: str) -> "Columns":
        """With that one as its last column. A date is in seconds since 1970."""
        if (cells := self.extras[name]).dtype.kind == "M":
            cells = (cells - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        own = _from_table({name: cells})
        matrix, categories = np.hstack([self.matrix, own.matrix]), self.categories | own.categories
        return Columns(matrix, [*self.names, name], categories, self.extras)

    def _column(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise KeyError(f"no column {name!r}; the columns are {list(self.names)}")
        values = self.matrix[:, self.names.index(name)]
        return as_texts(values, self.categories[name]) if name in self.categories else values


Contexts: TypeAlias = (
    Columns | Frame | ArrayLike | Mapping[str, ArrayLike] | Sequence[Mapping[str, object]]
)
"""Contexts in any form that users have them."""


as_table.register(Columns, Columns.to_dict)


@runtime_checkable
class _Sparse(Protocol):
    shape: tuple[int, ...]

    def toarray(self) -> np.ndarray: ...


def as_texts(codes: np.ndarray, levels: Sequence[str], missing: str | None = None) -> np.ndarray:
    """The cells of a category, from its column of a matrix."""
    return np.array([*levels, missing], dtype=object)[np.nan_to_num(codes, nan=-1).astype(int)]


def default_names(count: int) -> tuple[str, ...]:
    return tuple(f"x{position}" for position in range(count))


def part_names(name: str, count: int) -> list[str]:
    """The columns for a value that holds so many numbers, named as in a JSON log."""
    return [name] if count == 1 else [f"{name}.{at}" for at in range(count)]


def flat_entries(nested: Mapping, rows: int, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The columns of a dict of arrays, dicts and tuples, as Gymnasium shows that many rounds."""
    for key, value in nested.items():
        if isinstance(value, Mapping | tuple):
            parts = value if isinstance(value, Mapping) else dict(enumerate(value))
            yield from flat_entries(parts, rows, f"{prefix}{key}.")
        else:
            table = _as_array(value).reshape(rows, -1)
            yield from zip(part_names(f"{prefix}{key}", table.shape[1]), table.T, strict=True)


def is_one_row(cells: Mapping) -> bool:
    """Whether it has a single value, beside which a list is no column."""
    return any(
        is_one_row(cell) if isinstance(cell, Mapping) else isinstance(cell, _SINGLE)
        for cell in cells.values()
    )


def with_whole_lists(row: Mapping, names: Container[str], is_sure: bool, prefix: str = "") -> dict:
    """One row with each list in JSON, given the `names` of its columns as far as they are known.

    Unless it `is_sure` to be one row, a list may be a column, and only texts count as its items.
    """

    def whole(name: str, cell: object) -> object:
        if isinstance(cell, Mapping):
            return with_whole_lists(cell, names, is_sure, f"{name}.")
        if not isinstance(cell, _LISTS) or f"{name}.0" in names or _shape(cell)[1:]:
            return cell
        items = np.atleast_1d(cell).tolist() if isinstance(cell, np.ndarray) else [*cell]
        is_list = all(isinstance(item, str) for item in items)
        if not is_list and all(isinstance(item, str | int | np.integer) for item in items):
            # Gymnasium shows several numbers in a tuple or an array.
            is_list = is_sure if isinstance(cell, list) else isinstance(cell, Set) or name in names
        is_value = len(items) == 1 and isinstance(
            cell, np.ndarray if is_sure else list | np.ndarray
        )
        return list_text(cell) if is_list and not is_value else cell

    return {key: whole(f"{prefix}{key}", cell) for key, cell in row.items()}


def as_columns(contexts: Contexts) -> Columns:
    """An array's columns are named x0, x1 and so on."""
    raw = as_contexts(contexts)
    return raw if isinstance(raw, Columns) else Columns(raw, default_names(raw.shape[1]))


def as_contexts(contexts: Contexts) -> np.ndarray | Columns:
    """A numeric array as a float matrix; a frame, a dict or an array with text as Columns."""
    if isinstance(contexts, Columns):
        return contexts
    if isinstance(contexts, np.ndarray):
        return _from_array(contexts)
    if table := as_table(contexts):
        return _from_table(table)
    if table is not None:
        if not _is_frame(contexts):
            raise ValueError("the contexts have no columns, so their number is not known")
        return Columns(np.empty((len(contexts), 0)), ())
    if not isinstance(contexts, list | tuple) and isinstance(contexts, _Sparse):
        require_cells(contexts.shape[0], contexts.shape[-1], "the sparse contexts, made dense,")
        return _from_array(contexts.toarray())
    return _from_array(contexts)


def select_columns(wanted: Sequence[str], contexts: Contexts) -> Columns:
    """These columns, in this order: from a frame by name, and from an array by position."""
    wanted = tuple(wanted)
    if isinstance(contexts, Mapping):
        contexts = _unnested(contexts, wanted)
    elif wanted and _is_frame(contexts) and len(contexts) == 1:
        contexts = _from_table(only_row(contexts))
    raw = as_contexts(contexts)
    if isinstance(raw, Columns) and raw.names == wanted:
        return raw
    columns = as_columns(raw)
    for name in columns.extras:
        if name in wanted and name not in columns.names:
            columns = columns.with_extra(name)
    position = {name: index for index, name in enumerate(columns.names)}
    if columns.names == default_names(len(position)) and len(position) == len(wanted):
        by_position = isinstance(raw, np.ndarray) or set(wanted) != set(position)
        if by_position:
            position = {name: index for index, name in enumerate(wanted)}
    elif isinstance(raw, np.ndarray) and wanted:
        raise ValueError(
            f"the policy takes contexts of shape (rows, {len(wanted)}), even for one row, "
            f"not {np.shape(np.asarray(contexts))}"
        )
    for name in set(wanted) - set(position):
        alike = [other for other in columns.names if name_key(other) == name_key(name)]
        if len(alike) == 1 and alike[0] not in wanted:
            position[name] = position[alike[0]]
    if absent := [name for name in wanted if name not in position]:
        raise ValueError(
            f"the policy needs the column {absent[0]!r}"
            + (f" and {len(absent) - 1} more" if absent[1:] else "")
            + f", but the contexts have {list(columns.names[:20])}"
        )
    order = [position[name] for name in wanted]
    categories = {
        name: columns.categories[columns.names[index]]
        for name, index in zip(wanted, order, strict=True)
        if columns.names[index] in columns.categories
    }
    in_place = order == list(range(len(columns.names)))
    return Columns(columns.matrix if in_place else columns.matrix[:, order], wanted, categories)


def _unnested(contexts: Mapping, wanted: Sequence[str]) -> Contexts:
    """One observation of a Dict space, or a vector env's batch of them, if that has `wanted`."""
    if all(name in contexts and len(_shape(contexts[name])) < 2 for name in wanted):
        return contexts
    first = contexts
    while isinstance(first, Mapping | tuple) and first:
        first = next(iter(first.values() if isinstance(first, Mapping) else first))
    for rows in (1, *_shape(first)[:1]):
        with suppress(ValueError):
            if (columns := dict(flat_entries(contexts, rows))).keys() >= set(wanted):
                return columns
    return contexts


def _from_array(contexts: object) -> np.ndarray | Columns:
    table = _as_array(contexts)
    if table.ndim == 1:
        table = table[:, None]
    if table.ndim != 2:
        raise ValueError(f"contexts must have shape (rounds, features), not {table.shape}")
    if table.dtype.kind in "biuf":
        return table.astype(np.float64, copy=False)
    return _from_table(
        dict(zip(default_names(table.shape[1]), map(as_cells, table.T), strict=True))
    )


def _as_array(values: object) -> np.ndarray:
    array = np.asarray(values)
    # numpy turns the numbers of a mixed list into text.
    return np.asarray(values, dtype=object) if array.dtype.kind in "US" else array


def _is_frame(contexts: object) -> TypeGuard[Frame]:
    # The test of a protocol is slow beside a single decision.
    return not isinstance(contexts, np.ndarray | Columns | list) and isinstance(contexts, Frame)


def _shape(value: object) -> tuple[int, ...]:
    return value.shape if isinstance(value, np.ndarray) else ()


def _from_table(table: Table) -> Columns:
    table = {name: _with_lists_as_text(cells) for name, cells in table.items()}
    shapes = {cells.shape for cells in table.values()}
    if len(shapes) != 1 or len(next(iter(shapes))) != 1:
        raise ValueError(f"context columns must be flat and of one length, not {sorted(shapes)}")
    matrix = np.empty((shapes.pop()[0], len(table)))
    categories: dict[str, tuple[str, ...]] = {}
    for position, (name, cells) in enumerate(table.items()):
        if len(cells) == 1 and type(only := cells[0]) is str:
            categories[name], matrix[0, position] = (only,), 0
        elif _holds_numbers(cells):
            matrix[:, position] = cells.astype(np.float64)
        else:
            texts = [None if cell is None or cell != cell else label_text(cell) for cell in cells]
            categories[name] = tuple(sorted({text for text in texts if text is not None}))
            codes = {text: code for code, text in enumerate(categories[name])}
            matrix[:, position] = [np.nan if text is None else codes[text] for text in texts]
    return Columns(matrix, list(table), categories)


def _with_lists_as_text(cells: np.ndarray) -> np.ndarray:
    """In JSON. Lists of one length that hold fractions are no tags, and are left as they are."""
    if cells.dtype != object:
        return cells
    kinds = set(map(type, cells.flat))
    if cells.ndim == 2 and not any(issubclass(kind, float | np.floating) for kind in kinds):
        return np.fromiter(map(list_text, cells), dtype=object)
    if cells.ndim > 1 or not any(issubclass(kind, _LISTS) for kind in kinds):
        return cells
    return np.fromiter((list_text(c) if isinstance(c, _LISTS) else c for c in cells), dtype=object)


def list_text(cell: Iterable[object]) -> str:
    texts = [label_text(item) for item in cell if item is not None]
    ordered = sorted(texts) if isinstance(cell, Set) else texts
    return json.dumps(ordered, ensure_ascii=False, separators=(",", ":"))


def _holds_numbers(cells: np.ndarray) -> bool:
    if isinstance(cells, Categorical):
        return all(cell is None for cell in cells)
    return cells.dtype.kind in "biuf" or all(
        issubclass(kind, _NUMBERS) for kind in set(map(type, cells))
    )
