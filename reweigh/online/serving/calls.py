"""What a caller passes to a Decider, checked and as a journal holds it."""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from datetime import UTC, date, datetime, timedelta
from itertools import chain
from numbers import Integral, Number, Real
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias, cast, runtime_checkable
from uuid import UUID

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.documents import Document
from reweigh._support.labels import (
    Label,
    as_labels,
    label_text,
    listed,
    name_key,
    refuse_repeats,
    shown,
)
from reweigh._support.validation import LARGEST, as_mask, real_number
from reweigh.data.columns import Columns, default_names, flat_entries, is_one_row, with_whole_lists
from reweigh.data.offers import GivenCandidates, OfferNames, is_table, with_offers
from reweigh.data.table import Frame
from reweigh.io.stored.journal_file import DATES, NUMBER, NUMBERS, TEXT, Key, StoredDecision

if TYPE_CHECKING:
    from narwhals.typing import IntoDataFrame

Context: TypeAlias = Mapping[str, object] | Frame | Sequence[object] | ArrayLike | None
Time = datetime | date | np.datetime64 | str | float
Cell = int | float | str | None

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNIX_SECONDS = 1e9, 1e10  # from 2001 to 2286
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", re.ASCII)
_CODE = re.compile(r"0\d")  # as "007"
_PLAIN = {float, int, str, type(None)}


def as_key(role: str, value: object) -> Key:
    """An id or a unit, exact to every digit."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value) if -(2**63) <= int(value) < 2**63 else str(value)
    if isinstance(value, str | UUID) and str(value).strip():
        return as_text(f"the {role}", str(value))
    raise ValueError(f"the {role} must be a whole number or text, not {value!r:.80}")


def as_text(what: str, text: str) -> str:
    """Python's text may hold half of a UTF-16 pair, as from a cut string, and no file's may."""
    try:
        return text if text.isascii() else text.encode().decode()
    except UnicodeEncodeError:
        raise ValueError(
            f"{what} must be valid Unicode, but {shown(text)} holds a lone surrogate"
        ) from None


def require_storable(what: str, cells: Iterable[object]) -> None:
    """Refuse a cell that would later stop an agent, or the reading of the log."""
    for cell in cells:
        if isinstance(cell, str):
            as_text(what, cell)
        elif isinstance(cell, float) and abs(cell) > LARGEST:
            raise ValueError(f"{what} must be finite and within ±{LARGEST:g}, not {cell!r}")


def as_outcome(name: str, value: object) -> float:
    """A reward or a metric."""
    if isinstance(value, Integral | np.bool_):
        value = float(str(int(value)))  # too large a whole number becomes infinite
    return real_number(name, value, -LARGEST, LARGEST)


def as_metrics(metrics: object) -> str | None:
    """As they are stored. One whose value is None was not measured."""
    if metrics is None:
        return None
    if not isinstance(metrics, Mapping) or not all(isinstance(n, str) and n for n in metrics):
        raise ValueError(f"metrics must be a dict of numbers by name, not {metrics!r:.80}")
    refuse_repeats("metric", map(name_key, metrics))
    measured = {
        as_text("a metric's name", name): as_outcome(f"the metric {name!r}", value)
        for name, value in metrics.items()
        if value is not None
    }
    return json.dumps(measured) if measured else None


def as_time(value: object, kind: str | None) -> tuple[float, str]:
    """A number or a date's microseconds since 1970, and which. Earlier times were of `kind`."""
    if isinstance(value, Real) and not isinstance(value, np.timedelta64):
        number = real_number("time", value, -LARGEST, LARGEST)
        if kind != DATES:
            exact = isinstance(value, Integral) and abs(number) < 2**63
            return int(value) if exact else number, NUMBERS  # type: ignore[call-overload]
        if _UNIX_SECONDS[0] <= number < _UNIX_SECONDS[1]:
            return round(number * 1e6), DATES
    elif kind != NUMBERS:
        return (_as_datetime(value) - _EPOCH) // timedelta(microseconds=1), DATES
    raise ValueError(f"the times so far are {kind}, so this one cannot be {value!r:.80}")


def allowed_actions(
    labels: Sequence[Label], mask: object, candidates: Iterable[Label] | None
) -> tuple[np.ndarray | None, list[Label] | None]:
    """A (1, K) mask of what is both allowed and on offer, and the offer as it was listed."""
    allowed = as_mask(mask, 1, len(labels))
    if candidates is None:
        return allowed, None
    if isinstance(candidates, str | Mapping | Frame) or not isinstance(candidates, Iterable):
        raise ValueError(
            "this agent or policy knows no features of actions, so candidates must be a list of "
            f"action labels, not {candidates!r:.80}"
        )
    offered, texts = as_labels(candidates), [*map(label_text, labels)]
    wanted = {*map(label_text, offered)}
    if unknown := wanted.difference(texts):
        raise ValueError(
            f"the candidate {shown(min(unknown))} is not one of the actions {listed(labels, 10)}"
        )
    on_offer = np.array([[text in wanted for text in texts]])
    return as_mask(on_offer if allowed is None else on_offer & allowed, 1, len(labels)), [*offered]


def described_offer(candidates: object, mask: object, names: OfferNames) -> list[Document] | None:
    """The allowed rows of a table of candidates, as they are stored. None if it is no table."""
    if not is_table(candidates):
        return None
    offers = with_offers(None, cast(GivenCandidates, candidates), names._replace(offered=None))[1]
    if offers is None or len(offers) != 1:
        raise ValueError("decide takes the candidates of one round")
    table = offers.within(as_mask(mask, *offers.shape)).to_dict()
    del table["round"]
    rows = [*zip(*(column.tolist() for column in table.values()), strict=True)]
    require_storable("the candidates", chain(table, *rows))
    return [
        {n: cell if cell == cell else None for n, cell in zip(table, row, strict=True)}
        for row in rows
    ]


def _as_datetime(value: object) -> datetime:
    """Without a zone it is in UTC, as in a table."""
    try:
        moment = (
            value.astype("datetime64[us]").item() if isinstance(value, np.datetime64) else value
        )
        if not isinstance(moment, datetime) or moment != moment:
            moment = datetime.fromisoformat(str(moment))
    except ValueError:
        raise ValueError(
            f"the time must be a datetime, ISO 8601 text or a number, not {value!r:.80}"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


@runtime_checkable
class _Keyed(Protocol):
    """Such as a pandas Series or a database's row, which are no Mappings."""

    def keys(self) -> Iterable[object]: ...

    def __getitem__(self, key: object, /) -> object: ...


class ContextRow(NamedTuple):
    numbers: np.ndarray  # for each feature; NaN where it is missing or is text
    texts: dict[str, str]

    @classmethod
    def of(cls, decision: StoredDecision) -> "ContextRow":
        texts = json.loads(decision.texts) if decision.texts else {}
        return cls(np.frombuffer(decision.context, "<f8"), texts)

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

    def __init__(self, context: Context, features: Collection[str]) -> None:
        """The `features` tell a list from several values, as far as they are known."""
        self._names: tuple[str, ...] | None = None
        if (table := _entries(context)) is not None:
            if not _PLAIN.issuperset(map(type, table.values())):
                table = with_whole_lists(table, features, is_one_row(table))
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


def _entries(context: Context) -> dict | None:
    """The cells by name, if it has names. The usual types come first, as protocols are slow."""
    if context is None or isinstance(context, np.ndarray | list | tuple):
        return None
    if isinstance(context, dict):
        return context
    if isinstance(context, Frame):
        return _frame_row(context)
    return dict(context) if isinstance(context, _Keyed) else None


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
