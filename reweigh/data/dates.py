"""A cell as a date, and a date as its parts. All is in UTC, as is a time that names no zone."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np

from reweigh._support.labels import MISSING, shown, tidy_text

HOUR, DAY = 3600, 86_400
UNIX_TIMES = 1e8, 7e9  # from 1973 to 2191. Other numbers of seconds are not taken for dates
UNIX_UNITS = 1, 1e3, 1e6, 1e9  # in a second
ORDERS = "dmy", "mdy", "ymd"  # in which 01/02/03 may be read
NO_DATE, AMBIGUOUS = math.inf, -math.inf  # in place of seconds. NaN is a missing date
MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July", "August", "September"),
    *("October", "November", "December"),
)
WEEKDAYS = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"
# Hours east of UTC. DuckDB takes BST for Bangladesh, and moves PST with the seasons. CST and IST
# are left out, since each stands for several zones that are widely used.
ABBREVIATIONS = {
    **{"UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3},
    **{"MSK": 3, "SAST": 2, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11},
    **{"NZST": 12, "NZDT": 13, "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6},
    **{"PST": -8, "PDT": -7, "AKST": -9, "AKDT": -8, "HST": -10},
}
_MONTH = {"sept": 9} | {
    spelling.lower(): number
    for number, name in enumerate(MONTHS, 1)
    for spelling in (name, name[:3])
}
_ISO = re.compile(r"\d{4}-\d\d-\d\d($|[T ])|\d{8}T")
_NUMBER = re.compile(r"\d+(\.\d*)?(e\+?\d+)?", re.ASCII)
_CLOCK = re.compile(
    r"(?P<day>.+?)(?:[t\s,]+(?:at )?|(?<=\d{4}):)(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?\s*(?P<half>[ap]m\b)?"
    r"\s*(?:z\b|(?:gmt|utc)?(?P<sign>[-+])(?P<east>[01]\d)(?::?(?P<more>[0-5]\d))?)?"
    r"\s*[\[(]?(?P<zone>[a-z][\w/+ -]*?)??[\])]?(?P<year> \d{4})?"
)
_ORNAMENT = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b")
_FIELD = re.compile(r"[^-/.,\s年月日]+")
_LONGEST = 80  # characters
_EPOCH, SERIAL_EPOCH = date(1970, 1, 1).toordinal(), 25_569


class ReadDates(NamedTuple):
    seconds: np.ndarray  # since 1970
    order: str | None  # in which they were read, if that mattered


def readings(cell: str) -> tuple[float, ...]:
    """Its seconds since 1970, in each of the `ORDERS`."""
    text = tidy_text(cell)
    if (lower := text.lower()) in (*MISSING, "nat"):
        return (math.nan,) * 3
    if _NUMBER.fullmatch(lower):
        return (from_number(float(lower)),) * 3
    if _ISO.match(text):
        with suppress(ValueError):
            moment = datetime.fromisoformat(text)
            return (moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(),) * 3
    return _written(lower) if len(lower) <= _LONGEST else (NO_DATE,) * 3


def from_number(number: float) -> float:
    """From 20250301, a spreadsheet's serial number, or a Unix time in any unit."""
    for unit in UNIX_UNITS:
        if UNIX_TIMES[0] <= number / unit < UNIX_TIMES[1]:
            return number / unit
    if 19_000_000 < number < 22_000_000 and number % 1 == 0:
        return _midnight(int(number) // 10_000, int(number) // 100 % 100, int(number) % 100)
    if 10_000 < number < 100_000:
        return float(round((number - SERIAL_EPOCH) * DAY))
    return number if math.isnan(number) else NO_DATE


def from_numbers(numbers: np.ndarray) -> np.ndarray:
    seconds = numbers.astype(float)
    others = ~((numbers >= UNIX_TIMES[0]) & (numbers < UNIX_TIMES[1]))
    distinct, inverse = np.unique(seconds[others], return_inverse=True)
    seconds[others] = np.fromiter(map(from_number, distinct.tolist()), float)[inverse]
    return seconds


@lru_cache(maxsize=8)
def moments(cells: tuple[str, ...], usual: str | None = None) -> ReadDates:
    """A column's cells, in the order that fits the most. The `usual` one settles a tie."""
    table = np.array([*map(readings, cells)]).reshape(-1, 3).T
    fits = np.isfinite(table).sum(axis=1)
    best = [at for at in range(3) if fits[at] == fits.max()]
    if usual is not None and ORDERS.index(usual) in best:
        best = [ORDERS.index(usual)]
    if best[1:] and best[-1] == 2 and _span(table[2]) >= _span(table[best[0]]):
        best.pop()  # 13/01/24 and 14/01/24 are a day apart, and not a year
    seconds = table[best[0]]
    differs = (table != seconds) & ~np.isnan(seconds)
    order = ORDERS[best[0]] if differs.any() and not best[1:] else None
    return ReadDates(np.where(differs[best].any(axis=0), AMBIGUOUS, seconds), order)


def date_fault(name: str, cell: object, seconds: float) -> str:
    """What to say of a cell that gave `NO_DATE` or `AMBIGUOUS`."""
    if seconds == AMBIGUOUS:
        return (
            f"the date {shown(cell)} in column {name!r} is ambiguous. Write the year first, or "
            f"read the log with --kinds {name}=date:dmy or {name}=date:mdy"
        )
    return (
        f"column {name!r} holds dates, and {shown(cell)} cannot be read as one. Correct or empty "
        "such cells"
    )


def hours(seconds: np.ndarray) -> np.ndarray:
    return seconds // HOUR % 24


def weekdays(seconds: np.ndarray) -> np.ndarray:
    """Monday is 0."""
    return (seconds // DAY + 3) % 7


def days_of_year(seconds: np.ndarray) -> np.ndarray:
    """From 0, as if every month had 31 days, so that a day has one number in every year."""
    days = np.nan_to_num(seconds // DAY).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    return months.astype(int) % 12 * 31 + (days - months).astype(int) + 0 * seconds


def _written(text: str) -> tuple[float, ...]:
    if (clock := _CLOCK.fullmatch(text)) is None:
        return _days(text)
    hour, second = int(clock["hour"]), float((clock["second"] or "0").replace(",", "."))
    if hour > (12 if clock["half"] else 23) or (zone := _zone(clock)) is None:
        return (NO_DATE,) * 3
    hour = hour % 12 + 12 * (clock["half"] == "pm") if clock["half"] else hour
    since = hour * HOUR + int(clock["minute"]) * 60 + second
    days = _days(clock["day"] + (clock["year"] or ""))
    return tuple(day if math.isinf(day) else _in_utc(day + since, zone) for day in days)


def _zone(clock: re.Match[str]) -> tzinfo | None:
    """An offset wins over a name."""
    if clock["sign"]:
        minutes = int(clock["east"]) * 60 + int(clock["more"] or 0)
        return timezone(timedelta(minutes=-minutes if clock["sign"] == "-" else minutes))
    if (name := (clock["zone"] or "utc").upper()) in ABBREVIATIONS:
        return timezone(timedelta(hours=ABBREVIATIONS[name]))
    return ZoneInfo(_zone_names()[name]) if name in _zone_names() else None


@cache
def _zone_names() -> dict[str, str]:
    return {name.upper(): name for name in available_timezones() if len(name) > 3}


def _in_utc(local: float, zone: tzinfo) -> float:
    naive = datetime(1970, 1, 1) + timedelta(seconds=local)
    return naive.replace(tzinfo=zone, fold=1).timestamp()


@lru_cache(maxsize=4096)
def _days(text: str) -> tuple[float, ...]:
    fields = _FIELD.findall(_ORNAMENT.sub("", text))
    if len(fields) != 3:
        return (NO_DATE,) * 3
    if len(fields[0]) == 4 and fields[0].isdecimal():
        return (_in_order(fields, "ymd"),) * 3
    if fields[0] in _MONTH or fields[1] in _MONTH:
        return (_in_order(fields, "mdy" if fields[0] in _MONTH else "dmy"),) * 3
    if "." in text[:3]:  # nobody writes the month first with points, and 1.2.10 is a version
        is_date = len(fields[2]) == 4 or len(fields[0] + fields[1]) == 4
        return (_in_order(fields, "dmy") if is_date else NO_DATE,) * 3
    return tuple(_in_order(fields, order) for order in ORDERS)


def _in_order(fields: Sequence[str], order: str) -> float:
    year, month, day = (fields[order.index(part)] for part in "ymd")
    month = str(_MONTH.get(month, month))
    if not (year + month + day).isdecimal() or len(year) not in (2, 4) or len(month + day) > 4:
        return NO_DATE
    century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
    return _midnight(century + int(year), int(month), int(day))


def _midnight(year: int, month: int, day: int) -> float:
    try:
        return float(date(year, month, day).toordinal() - _EPOCH) * DAY
    except ValueError:
        return NO_DATE


def _span(seconds: np.ndarray) -> float:
    known = seconds[np.isfinite(seconds)]
    return float(np.ptp(known)) if len(known) else 0.0
