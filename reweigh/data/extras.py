"""A log's columns that are neither features nor the bandit's own: their roles and their types."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.labels import label_text, refuse_repeats, shown
from reweigh._support.validation import as_vector, refuse_rows
from reweigh.data.table import as_cells, as_table

Extras = Mapping[str, np.ndarray]

# Text is held as objects, with None where it is missing. Times are in UTC.
DTYPES: dict[str, np.dtype] = {
    "integer": np.dtype(np.int64),
    "number": np.dtype(np.float64),
    "time": np.dtype("datetime64[us]"),
    "text": np.dtype(object),
}
INTEGER_TEXT = r"0|-?[1-9][0-9]{0,18}"  # as Python prints it, so "007" is not one
_is_integer = re.compile(INTEGER_TEXT).fullmatch
LOST_DIGITS = "it has lost digits on its way through a float, so export it as text"
EXACT_BELOW = 2**53
# Kept columns that are ours, and that users are not shown: what the checks need to know of a
# column that is no feature, and the share of such rounds that the logger kept.
CLUE = "reweigh:"
UNIT_CLUE, TIME_CLUE, KEPT_SHARE = f"{CLUE}unit:", f"{CLUE}time:", f"{CLUE}kept"
CAUSE_CLUE = f"{CLUE}cause:"  # a column without a role, which the actions may have followed
# Extras that have no role, and are never stored: a policy's probabilities, and a round's stage.
CHOICES, STAGE = f"{CLUE}choices", f"{CLUE}stage"
ROW = f"{CLUE}row"  # the unit of rounds that share one row's mean


@dataclass(frozen=True)
class Roles:
    """Which of the extra columns is what, by name."""

    id: str | None = None
    time: str | None = None
    unit: str | None = None
    metrics: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()

    @property
    def single(self) -> dict[str, str]:
        """Those of the id, the time and the unit that are there, by their role."""
        names = {"id": self.id, "time": self.time, "unit": self.unit}
        return {role: name for role, name in names.items() if name is not None}

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.single.values(), *self.metrics, *self.keep)

    @property
    def shown(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if not name.startswith(CLUE))

    def clues(self, kind: str) -> dict[str, str]:
        """The clues of one kind, by the columns that they were taken from."""
        return {name.removeprefix(kind): name for name in self.keep if name.startswith(kind)}


def type_of(column: np.ndarray) -> str:
    return next(name for name, dtype in DTYPES.items() if dtype == column.dtype)


def validated_extras(
    rows: int,
    id: ArrayLike | None,
    time: ArrayLike | None,
    unit: ArrayLike | None,
    metrics: Mapping[str, ArrayLike] | None,
    keep: Mapping[str, ArrayLike] | None,
) -> tuple[Roles, Extras]:
    """Typed copies of a caller's columns. The first three are named after their roles."""
    extras: list[tuple[str, np.ndarray]] = []
    for role, values, typed in (("id", id, _keys), ("time", time, _times), ("unit", unit, _keys)):
        if values is not None:
            extras.append((role, typed(role, _typed(role, values, rows))))
    single = {role: role for role, _ in extras}
    measured = [(name, _metric(name, cells, rows)) for name, cells in _named("metrics", metrics)]
    kept = [(name, _typed(name, cells, rows)) for name, cells in _named("keep", keep)]
    names = [tuple(name for name, _ in group) for group in (measured, kept)]
    roles = Roles(single.get("id"), single.get("time"), single.get("unit"), *names)
    refuse_repeats("column", roles.names)
    return roles, dict(extras + measured + kept)


def key_hashes(keys: np.ndarray) -> np.ndarray:
    """64 bits for each id or unit, alike for 7 and "7". Policy files store them."""
    if keys.dtype != object:
        return mix(keys.astype(np.uint64))
    codes = {key: _text_code(key) for key in set(keys.tolist())}
    return mix(np.array([codes[key] for key in keys.tolist()], dtype=np.uint64))


def mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser, which maps no two numbers to one."""
    values = values ^ (values >> np.uint64(30))
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def fixed_lots(count: int) -> np.ndarray:
    """So many numbers of 64 bits, which look random and are always the same."""
    return mix(np.arange(1, count + 1, dtype=np.uint64))


def _text_code(text: str) -> int:
    if _is_integer(text) and -(2**63) <= int(text) < 2**63:
        return int(text) % 2**64
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


def _named(role: str, columns: object) -> Iterable[tuple[str, np.ndarray]]:
    if (table := {} if columns is None else as_table(columns)) is None:
        raise ValueError(f"{role} must be a dict of columns by name, not {columns!r:.60}")
    return table.items()


def _typed(name: str, values: ArrayLike, rows: int) -> np.ndarray:
    """The narrowest of `DTYPES` that loses nothing."""
    cells = np.asarray(as_cells(values))
    if cells.shape != (rows,):
        raise ValueError(f"{name} must have shape ({rows},), not shape {cells.shape}")
    kind = cells.dtype.kind
    if kind in "bi" or (kind == "u" and cells.max() < 2**63):
        return cells.astype(np.int64)
    if kind in "fM":
        return cells.astype(DTYPES["number" if kind == "f" else "time"])
    items = cells.tolist()
    present = [item for item in items if item is not None]
    whole = [int(item) for item in present if isinstance(item, Integral | np.bool_)]
    if len(whole) == rows and min(whole) >= -(2**63) and max(whole) < 2**63:
        return np.array(whole, dtype=np.int64)
    exact = all(abs(number) < EXACT_BELOW for number in whole)
    if exact and all(isinstance(item, Real | np.bool_) for item in present):
        return np.array(items, dtype=np.float64)
    if all(isinstance(item, date | np.datetime64) for item in present):
        return np.array([_in_utc(item) for item in items], dtype=DTYPES["time"])
    return np.array([item if item is None else label_text(item) for item in items], dtype=object)


def _in_utc(moment: object) -> object:
    if isinstance(moment, datetime) and moment.tzinfo is not None:
        return moment.astimezone(UTC).replace(tzinfo=None)
    return moment


def _keys(role: str, keys: np.ndarray) -> np.ndarray:
    absent = np.array([key is None for key in keys]) if keys.dtype == object else keys != keys
    refuse_rows(absent, lambda _: f"every round needs its {role}")
    if keys.dtype.kind in "iO":
        return keys
    if keys.dtype.kind == "f":
        refuse_rows(
            np.abs(keys) >= EXACT_BELOW, lambda row: f"the {role} is {keys[row]}: {LOST_DIGITS}"
        )
        if (keys == keys.round()).all():
            return keys.astype(np.int64)
    return np.array([label_text(key) for key in keys], dtype=object)


def _times(role: str, times: np.ndarray) -> np.ndarray:
    if times.dtype == object:
        raise ValueError(
            f"{role} must hold numbers or datetimes, not {shown(times[0])}; "
            "reweigh.read_log reads times from text"
        )
    refuse_rows(~np.isfinite(times), lambda _: "every round needs its time")
    refuse_rows(
        times[1:] < times[:-1],
        lambda row: f"the time {times[row + 1]} follows {times[row]}, but a log is in time order",
        1,
    )
    return times


def _metric(name: str, values: ArrayLike, rows: int) -> np.ndarray:
    column = as_vector(f"the metric {name!r}", values, rows).copy()
    refuse_rows(np.isinf(column), lambda _: f"the metric {name!r} is infinite")
    return column
