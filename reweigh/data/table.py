"""Any table in memory as named columns of cells: a frame, a dict of columns or a list of rows.

A column is an array. It holds numbers or booleans if that loses nothing. Otherwise it holds the
cells as they were given, so that an id keeps its digits and a list its items, with None for each
that is missing. Lists of one length are the rows of a matrix.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import singledispatch
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, cast, runtime_checkable

import numpy as np

from reweigh._support.labels import refuse_repeats
from reweigh._support.validation import require_cells

if TYPE_CHECKING:
    import narwhals

Table: TypeAlias = dict[str, np.ndarray]
_EXACT_TYPES = (
    ({float, np.float64}, np.float64),
    ({int, np.int64, np.int32}, np.int64),
    ({bool, np.bool_}, np.bool_),
)
_PANDAS_MISSING = ("NAType", "NaTType")


@runtime_checkable
class Frame(Protocol):
    """A data frame of pandas, Polars or PyArrow."""

    @property
    def columns(self) -> object: ...

    def __len__(self) -> int: ...


@runtime_checkable
class _ArrowArray(Protocol):
    def to_pylist(self) -> list[object]: ...


@runtime_checkable
class _ArrayLike(Protocol):
    def __array__(self) -> np.ndarray: ...


class Categorical(np.ndarray):
    """A column that its source calls categorical, though its cells may be numbers."""


@singledispatch
def as_table(source: object) -> Table | None:
    """The columns by name, or None if `source` is no table. A matrix is none: it has no names."""
    import narwhals

    frame = narwhals.from_native(source, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, narwhals.DataFrame):
        return None
    refuse_repeats("column", map(str, frame.columns))
    return {str(series.name): _series_cells(series) for series in frame.iter_columns()}


@as_table.register
def _no_table(source: np.ndarray | None) -> None:
    return None


@as_table.register(Mapping)
def _dict_table(source: Mapping[object, object]) -> Table:
    return {str(name): as_cells(values) for name, values in source.items()}


@as_table.register(list)
@as_table.register(tuple)
def _row_table(rows: Sequence[Mapping[object, object]]) -> Table | None:
    """A column for each key that any row has."""
    if not rows or not isinstance(rows[0], Mapping):
        return None
    names = dict.fromkeys(name for row in rows for name in row)
    require_cells(len(rows), len(names), "the rows, with a column for each key,")
    return {str(name): _list_cells([row.get(name) for row in rows]) for name in names}


def only_row(native: Frame) -> Table:
    """`as_table` for a frame of one row, where asking for each column takes ten times as long."""
    import narwhals

    if narwhals.dependencies.is_pandas_dataframe(native):
        names, cells = native.columns.tolist(), native.to_numpy(object, na_value=None)[0]
    else:
        frame = narwhals.from_native(cast(Any, native), eager_only=True)
        names, cells = frame.columns, frame.row(0)
    refuse_repeats("column", map(str, names))
    return dict(zip(map(str, names), np.fromiter(cells, dtype=object)[:, None], strict=True))


def as_cells(values: object) -> np.ndarray:
    """One column, from an array, a series or a list. Any other value is a column of one cell."""
    if isinstance(values, list):
        return _list_cells(values)
    if isinstance(values, np.ndarray):
        return _array_cells(values if values.ndim else values[None])
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        return _list_cells([values])
    if not isinstance(values, _ArrayLike):
        return _list_cells([*values])
    import narwhals

    series = narwhals.from_native(cast(Any, values), allow_series=True, pass_through=True)
    if isinstance(series, narwhals.Series):
        return series.to_numpy() if series.dtype == narwhals.Datetime else _series_cells(series)
    return as_cells(values.to_pylist() if isinstance(values, _ArrowArray) else np.asarray(values))


def _array_cells(array: np.ndarray) -> np.ndarray:
    if isinstance(array, np.ma.MaskedArray):
        return _list_cells(array.tolist())
    if array.dtype.kind in "OUST" and not isinstance(array, Categorical):
        return _list_cells(array.tolist()) if array.ndim == 1 else array.astype(object)
    return array


def _list_cells(items: list[Any]) -> np.ndarray:
    kinds = set(map(type, items))
    for exact, dtype in _EXACT_TYPES:
        if kinds <= exact:
            try:
                return np.array(items, dtype=dtype)
            except OverflowError:
                break
    if kinds <= {list, tuple, np.ndarray} and len(lengths := set(map(len, items))) == 1:
        cells = (cell for item in items for cell in item)
        return np.fromiter(cells, dtype=object).reshape(len(items), lengths.pop())
    gaps = {k for k in kinds if issubclass(k, float | np.floating) or k.__name__ in _PANDAS_MISSING}
    if gaps:  # pandas' NA will not say whether it equals itself
        items = [None if type(c) in gaps and str(c) in ("nan", "<NA>", "NaT") else c for c in items]
    return np.fromiter(items, dtype=object, count=len(items))


def _series_cells(series: "narwhals.Series[Any]") -> np.ndarray:
    import narwhals

    kind, absent = series.dtype, series.is_null().to_numpy()
    if not absent.any() and (kind.is_integer() or kind.is_float() or kind == narwhals.Boolean):
        return series.to_numpy()
    if kind.is_float():
        return series.cast(narwhals.Float64).to_numpy()
    items = series.to_list()
    for row in np.flatnonzero(absent).tolist():
        items[row] = None
    cells = _list_cells(items)
    return cells.view(Categorical) if kind in (narwhals.Categorical, narwhals.Enum) else cells
