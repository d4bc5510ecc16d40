"""Raw contexts with names and categories."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any, Protocol, TypeAlias, cast, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from reweigh._support.labels import label_text, name_key, refuse_repeats
from reweigh._support.validation import require_cells


@runtime_checkable
class Frame(Protocol):
    """A data frame of pandas, Polars or PyArrow."""

    @property
    def columns(self) -> object: ...

    def __len__(self) -> int: ...


class Columns:
    """A table of contexts, read like a frame (`contexts["age"]`) or an array (`contexts[:, 0]`).

    `matrix` holds a number as it is, a category as its index in `categories[name]`, and a
    missing value as NaN.
    """

    def __init__(
        self,
        matrix: np.ndarray,
        names: Sequence[str],
        categories: Mapping[str, tuple[str, ...]] | None = None,
    ) -> None:
        self.matrix = matrix
        self.names = tuple(names)
        self.categories = dict(categories or {})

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
        return Columns(self.matrix[key], self.names, self.categories)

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

    def _column(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise KeyError(f"no column {name!r}; the columns are {list(self.names)}")
        values = self.matrix[:, self.names.index(name)]
        if name not in self.categories:
            return values
        levels = np.array([*self.categories[name], None], dtype=object)
        return levels[np.nan_to_num(values, nan=-1).astype(int)]


Contexts: TypeAlias = (
    Columns | Frame | ArrayLike | Mapping[str, ArrayLike] | Sequence[Mapping[str, object]]
)
"""Contexts in any form that users have them."""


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
            table = _as_cells(value).reshape(rows, -1)
            yield from zip(part_names(f"{prefix}{key}", table.shape[1]), table.T, strict=True)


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
    if isinstance(contexts, Mapping):
        return _from_columns({str(name): _as_cells(cells) for name, cells in contexts.items()})
    if isinstance(contexts, Frame):
        return _from_frame(contexts)
    if isinstance(contexts, list) and contexts and isinstance(contexts[0], Mapping):
        return as_contexts(cast(Contexts, record_cells(contexts)))
    if hasattr(contexts, "toarray"):
        shape = np.shape(cast(np.ndarray, contexts))
        require_cells(shape[0], shape[-1], "the sparse contexts, made dense,")
        return _from_array(contexts.toarray())
    return _from_array(contexts)


def select_columns(wanted: Sequence[str], contexts: Contexts) -> Columns:
    """These columns, in this order: from a frame by name, and from an array by position."""
    wanted = tuple(wanted)
    if getattr(contexts, "shape", ())[:1] == (1,) and hasattr(contexts, "columns") and wanted:
        contexts = only_row(cast(Frame, contexts))
    if isinstance(contexts, Mapping):
        contexts = _unnested(contexts, wanted)
    raw = as_contexts(contexts)
    if isinstance(raw, Columns) and raw.names == wanted:
        return raw
    columns = as_columns(raw)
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
    if all(name in contexts and not getattr(contexts[name], "shape", ())[1:] for name in wanted):
        return contexts
    first = contexts
    while isinstance(first, Mapping | tuple) and first:
        first = next(iter(first.values() if isinstance(first, Mapping) else first))
    for rows in (1, *getattr(first, "shape", ())[:1]):
        with suppress(ValueError):
            if (columns := dict(flat_entries(contexts, rows))).keys() >= set(wanted):
                return columns
    return contexts


def record_cells(rows: Sequence[Mapping[str, object]]) -> dict[str, list[object]]:
    """A column for each key that any row has."""
    names = dict.fromkeys(name for row in rows for name in row)
    require_cells(len(rows), len(names), "the rows, with a column for each key,")
    return {str(name): [row.get(name) for row in rows] for name in names}


def _from_array(contexts: object) -> np.ndarray | Columns:
    table = _as_array(contexts)
    if table.ndim == 1:
        table = table[:, None]
    if table.ndim != 2:
        raise ValueError(f"contexts must have shape (rounds, features), not {table.shape}")
    if table.dtype.kind in "biuf":
        return table.astype(np.float64, copy=False)
    return _from_columns(dict(zip(default_names(table.shape[1]), table.T, strict=True)))


def _as_array(values: object) -> np.ndarray:
    array = np.asarray(values)
    # numpy turns the numbers of a mixed list into text.
    return np.asarray(values, dtype=object) if array.dtype.kind in "US" else array


def _as_cells(values: object) -> np.ndarray:
    cells = [values] if isinstance(values, str) else values
    if isinstance(cells, list) and cells and isinstance(cells[0], str):
        return np.array(cells, dtype=object)
    return np.atleast_1d(_as_array(cells))


def only_row(native: Frame) -> Columns:
    """A frame of one row, by its cells alone: asking for each column takes ten times as long."""
    import narwhals

    if hasattr(native, "iloc"):
        names, cells = native.columns, cast(Any, native).to_numpy(object, na_value=None)[0]
    else:
        frame = narwhals.from_native(cast(Any, native), eager_only=True)
        names, cells = frame.columns, frame.row(0)
    keys = [*map(str, np.asarray(names, dtype=object))]
    refuse_repeats("column", keys)
    row = np.fromiter(cells, dtype=object)
    return _from_columns(dict(zip(keys, row[:, None], strict=True)))


def _from_frame(native: Frame) -> Columns:
    import narwhals

    frame = narwhals.from_native(cast(Any, native), eager_only=True)
    columns = {}
    for series in frame.iter_columns():
        if series.dtype.is_numeric():
            cells = series.cast(narwhals.Float64).to_numpy()
        else:
            cells = np.array(series.to_list(), dtype=object)
            present = ~series.is_null().to_numpy()
            cells[~present] = None
            if series.dtype in (narwhals.Categorical, narwhals.Enum):
                cells[present] = [label_text(cell) for cell in cells[present]]
        columns[str(series.name)] = cells
    refuse_repeats("column", map(str, frame.columns))
    return _from_columns(columns) if columns else Columns(np.empty((len(frame), 0)), ())


def _from_columns(columns: Mapping[str, np.ndarray]) -> Columns:
    shapes = {cells.shape for cells in columns.values()}
    if len(shapes) != 1 or len(next(iter(shapes))) != 1:
        raise ValueError(f"context columns must be flat and of one length, not {sorted(shapes)}")
    matrix = np.empty((shapes.pop()[0], len(columns)))
    categories: dict[str, tuple[str, ...]] = {}
    for position, (name, cells) in enumerate(columns.items()):
        if len(cells) == 1 and type(only := cells[0]) is str:
            categories[name], matrix[0, position] = (only,), 0
        elif cells.dtype.kind in "biuf" or all(
            cell is None or isinstance(cell, Number | np.bool_) for cell in cells
        ):
            matrix[:, position] = cells.astype(np.float64)
        else:
            texts = [None if cell is None or cell != cell else label_text(cell) for cell in cells]
            categories[name] = tuple(sorted({text for text in texts if text is not None}))
            codes = {text: code for code, text in enumerate(categories[name])}
            matrix[:, position] = [np.nan if text is None else codes[text] for text in texts]
    return Columns(matrix, list(columns), categories)
