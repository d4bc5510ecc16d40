"""One context, in whatever form it comes, as a row whose features have settled types."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from itertools import chain
from numbers import Integral, Number
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.labels import label_text, refuse_repeats, shown
from reweigh._support.validation import LARGEST
from reweigh.data.columns import Columns, default_names, flat_entries
from reweigh.data.table import Frame
from reweigh.online.serving.arguments import as_text

if TYPE_CHECKING:
    from narwhals.typing import IntoDataFrame

Context: TypeAlias = Mapping[str, object] | Frame | Sequence[object] | ArrayLike | None
Cell = int | float | str | None

NUMBER, TEXT = "number", "text"
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", re.ASCII)
_CODE = re.compile(r"0\d")  # as "007"
_PLAIN = {float, int, str, type(None)}


class ContextRow(NamedTuple):
    numbers: np.ndarray  # for each feature; NaN where it is missing or is text
    texts: dict[str, str]

    def shown(self, names: tuple[str, ...], by_name: bool) -> np.ndarray | Columns:
        """As an agent is given it, in a copy that it may change."""
        matrix = self.numbers[None].copy()
        if not self.texts and not by_name:
            return matrix
        for name in self.texts:
            matrix[0, names.index(name)] = 0
        return Columns(matrix, names, {name: (text,) for name, text in self.texts.items()})

    def by_name(self, names: Sequence[str]) -> dict[str, Cell]:
        """Without the missing ones."""
        pairs = zip(names, self.numbers.tolist(), strict=True)
        return {name: number for name, number in pairs if number == number} | self.texts


class GivenContext:
    """A context's cells, by name or by position."""

    def __init__(self, context: Context) -> None:
        self._names: tuple[str, ...] | None = None
        if hasattr(context, "columns"):
            context = _frame_row(cast(Frame, context))
        if hasattr(context, "keys"):
            table = dict(cast(Mapping[object, object], context))
            if not _PLAIN.issuperset(map(type, table.values())):
                table = dict(chain.from_iterable(map(_observed_cells, table.items())))
            self._names, cells = tuple(map(str, table)), [*table.values()]
        else:
            array = np.asarray([0.0] if context is None else context, dtype=object)
            if array.ndim > 2 or (array.ndim == 2 and len(array) != 1):
                raise ValueError(f"decide takes one context, not shape {array.shape}")
            cells = array.ravel().tolist()
        plain = [cell if type(cell) in _PLAIN else _as_cell(cell) for cell in cells]
        self._cells = cast("list[Cell]", plain)
        for cell in chain(self._names or (), plain):
            if type(cell) is str and not cell.isascii():
                as_text("a context's text", cell)

    @property
    def names(self) -> tuple[str, ...]:
        return default_names(len(self._cells)) if self._names is None else self._names

    def split(
        self, features: tuple[str, ...], needed: Collection[str]
    ) -> tuple[Sequence[Cell], dict[str, Cell]]:
        """The cells of those features, and the others by name."""
        if self._names in (None, features):
            if len(self._cells) != len(features):
                raise ValueError(
                    f"decide takes one context of {len(features)} features, "
                    f"not shape {(1, len(self._cells))}"
                )
            return self._cells, {}
        others = dict(zip(self.names, self._cells, strict=True))
        if absent := [name for name in needed if name not in others]:
            raise ValueError(f"the context lacks the feature {absent[0]!r}")
        cells = [others.pop(name, None) for name in features]
        return cells, {
            name: str(cell) if not isinstance(cell, str) and abs(cell) >= 2**63 else cell
            for name, cell in others.items()
            if cell is not None and cell == cell
        }


def typed_row(
    cells: Sequence[Cell], features: Sequence[str], kinds: Mapping[str, str]
) -> tuple[ContextRow, dict[str, str]]:
    """The row, and the kinds that it would settle. Text such as "41" could be either kind."""
    numbers, texts, settles = [math.nan] * len(cells), {}, {}
    for place, (name, cell) in enumerate(zip(features, cells, strict=True)):
        kind = kinds.get(name)
        if cell is None or cell != cell:
            continue
        if kind == TEXT:
            texts[name] = label_text(cell)
        elif not isinstance(cell, str):
            numbers[place] = _finite(name, cell)
            if kind is None:
                settles[name] = NUMBER
        elif kind is None:
            texts[name] = cell
            if not _NUMBER.fullmatch(cell) or _CODE.match(cell) or abs(float(cell)) > LARGEST:
                settles[name] = TEXT
        elif _NUMBER.fullmatch(cell):
            numbers[place] = _finite(name, cell)
        elif cell.strip():
            raise ValueError(
                f"the feature {name!r} holds numbers, so it cannot be {shown(cell)}. "
                "A missing value is None"
            )
    return ContextRow(np.array(numbers, dtype="<f8"), texts), settles


def _finite(name: str, cell: float | str) -> float:
    try:
        if abs(number := float(cell)) <= LARGEST:
            return number
    except OverflowError:
        pass
    raise ValueError(
        f"a context must be finite and within ±{LARGEST:g}, but {name!r} is {cell!r:.60}"
    )


def _observed_cells(entry: tuple[object, object]) -> Iterable[tuple[object, object]]:
    """The arrays and dicts in an env's own observation have a cell for each number."""
    nested = isinstance(entry[1], np.ndarray | Mapping | tuple)
    return flat_entries(dict([entry]), 1) if nested else [entry]


def _as_cell(value: object) -> Cell:
    if isinstance(value, Sized) and not isinstance(value, str | bytes | Mapping):
        items = np.asarray(value, dtype=object)
        if items.size != 1:
            raise ValueError(
                f"decide takes one context, with a value for each name, not {value!r:.60}"
            )
        value = items.item()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Integral | np.bool_):
        return int(value)
    return float(cast(float, value)) if isinstance(value, Number) else label_text(value)


def _frame_row(native: Frame) -> dict[str, object]:
    import narwhals

    frame = narwhals.from_native(cast("IntoDataFrame", native), eager_only=True)
    if len(frame) != 1:
        raise ValueError(f"decide takes one context, not shape {frame.shape}")
    refuse_repeats("column", map(str, frame.columns))
    row = {}
    for series in frame.iter_columns():
        (cell,) = series.to_list()
        is_level = series.dtype in (narwhals.Categorical, narwhals.Enum) and not series.null_count()
        row[str(series.name)] = label_text(cell) if is_level else cell
    return row
