"""Dates and times as people write them, and putting rows in their order."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import duckdb

from reweigh._support.labels import listed, shown
from reweigh.data.dates import ABBREVIATIONS
from reweigh.data.extras import EXACT_BELOW
from reweigh.io.ingest.typed_table import Field, TypedTable

# The groups are the clock, any offset, the name, and the year that `date` prints last.
_ZONED = (
    r"(?i)((?:^|[T\s,])\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:[\s\x{202f}\x{a0}]?[AP]M)?)"
    r"(Z|\s*(?:GMT|UTC)?[-+]\d\d:?\d\d)??"
    r"(?:\s*[\[(]|\s+)([a-z]{3}[\w/+ -]*?)[\])]?( \d{4})?$"
)
_CLOCK = r"(?:^|[T\s,]+)(?:at )?(\d\d?:\d\d.*)$"
_CLOCKS = [
    hours + rest + suffix + zone
    for zone in ("", "%z")
    for hours, suffix in (("%H", ""), ("%I", "%p"))
    for rest in (":%M:%S", ":%M", ":%M:%S.%n")
]
_WORDED = [
    pattern.replace("MONTH", month)
    for month in ("%b", "%B")
    for pattern in ("%d MONTH %y", "%d MONTH %Y", "MONTH %d %y", "MONTH %d %Y")
]
# Each way to read a date such as 01/02/24, by the format that a user would pass for it.
_READINGS = {
    "%d/%m/%Y": ["%d %m %y", "%d %m %Y"],
    "%m/%d/%Y": ["%m %d %y", "%m %d %Y"],
    "%y/%m/%d": ["%y %m %d"],
}
_LIKE_A_DATE = re.compile(r"\d[-/.年]\d\d?[-/.月]\d|[A-Za-z]{3}.*\d{4}|\d[- ][A-Za-z]{3}[- ]\d\d")
_NEARLY_ALL = 0.95
_DEMAND = "the time must be a number or a date, like the column's others"
_ADVICE = (
    "Give an unusual spelling with --time-format. If this is not the order of the rounds, name the "
    "column in --features or --ignore"
)
_ZONE_ADVICE = (
    "No one time zone is called {}: write a name such as America/Chicago, or an offset such as "
    "-06:00. A word that is part of --time-format is passed over, which leaves the times in UTC"
)


class Zones(NamedTuple):
    """SQL about a column of times."""

    local: str  # its text without the zone's name
    zone: str | None = None  # NULL for a name that is not known. None if no cell has a name
    unknown: tuple[str, ...] = ()

    @classmethod
    def of(cls, database: duckdb.DuckDBPyConnection, slot: str) -> "Zones":
        parts = f"regexp_extract({slot}, '{_ZONED}', ['clock', 'shift', 'name'])"
        name = f"CASE WHEN {parts}.shift = '' THEN upper({parts}.name) ELSE 'UTC' END"
        named = rf"regexp_matches({slot}, ':\d\d.*[A-Za-z]{{3}}')"
        query = f"SELECT DISTINCT {name} FROM cells WHERE {named} ORDER BY 1"
        if not (names := [each for (each,) in database.execute(query).fetchall() if each]):
            return cls(slot)
        query = "SELECT upper(name), name FROM pg_timezone_names() WHERE length(name) > 3"
        known = dict(database.execute(query).fetchall())
        known |= {short: f"Etc/GMT{-hours:+d}" for short, hours in ABBREVIATIONS.items()}
        cases = "".join(f" WHEN '{each}' THEN '{known[each]}'" for each in names if each in known)
        return cls(
            rf"regexp_replace({slot}, '{_ZONED}', '\1\2\4')",
            f"CASE {name} WHEN '' THEN 'UTC'{cases} END",
            tuple(each for each in names if each not in known),
        )

    def in_utc(self, seconds: str) -> str:
        """From the seconds since 1970 that `local` spells, by the zone's offset on that date."""
        if self.zone is None:
            return seconds
        local = f"make_timestamp(try_cast(1e6 * ({seconds}) AS BIGINT))"
        return f"epoch(timezone({self.zone}, {local}))"


class TimeOrder(NamedTuple):
    moment: str | None = None  # SQL for the seconds since 1970, of dates that are beyond doubt
    sorted: bool = False  # if so, `cells` has gained `source_row`


def order_by_time(
    cells: TypedTable, name: str, time_format: str | None, batch: str | None
) -> TimeOrder:
    """Sort `cells` by that column, keeping the order of ties."""
    database, slot = cells.database, cells.slot(name)
    finer, iso = "0", f"{cells.iso_slot(name)} / 1e6"
    zones = Zones(slot)
    if cells.is_numeric(name):
        moment, is_date = slot, False
        # Times in nanoseconds have more digits than a float.
        digits = f"try_cast({cells.text_slot(name)} AS BIGINT)"
        finer = f"CASE WHEN abs({slot}) > {EXACT_BELOW} THEN {digits} END"
    elif time_format is not None:
        zones = Zones.of(database, slot)
        formatted = _formatted_sql(database, slot, zones, time_format)
        # A journal's times, or another file's, may be in ISO 8601 all the same.
        moment, is_date = f"coalesce({formatted}, {iso})", True
    elif cells.always(f"{iso} IS NOT NULL"):
        moment, is_date = iso, True
    else:
        zones = Zones.of(database, slot)
        moment, is_date = _best_reading(cells, name, zones, iso)
    selected = f"rowid AS id, {moment} AS moment, {finer} AS finer"
    kept_as = "VIEW" if moment == iso else "TABLE"  # any other is too dear to work out again
    database.execute(f"CREATE {kept_as} moments AS SELECT {selected} FROM cells")
    untimed = "FROM moments WHERE isfinite(moment) IS NOT TRUE"
    if moment != iso and database.execute(f"SELECT 1 {untimed} LIMIT 1").fetchall():
        advice = _ZONE_ADVICE.format(listed(zones.unknown, 3)) if zones.unknown else _ADVICE
        field = Field(name, demand=_DEMAND, advice=advice)
        cells.reject_where([(f"rowid IN (SELECT id {untimed})", field)])
        database.execute(f"DELETE {untimed}")
    steps = (
        "SELECT moment < lag(moment) OVER () "
        "OR (moment = lag(moment) OVER () AND finer < lag(finer) OVER ()) AS back FROM moments"
    )
    query = f"SELECT bool_or(back) FROM ({steps})"
    order = TimeOrder(moment if is_date else None, bool(database.execute(query).fetchall()[0][0]))
    if order.sorted:
        ties = f"{cells.slot(batch)}, " if batch else ""
        database.execute(
            "CREATE OR REPLACE TABLE cells AS SELECT cells.*, id AS source_row FROM cells "
            f"JOIN moments ON cells.rowid = id ORDER BY moment, finer, {ties}id"
        )
    return order


def _formatted_sql(
    database: duckdb.DuckDBPyConnection, slot: str, zones: Zones, time_format: str
) -> str:
    try:
        database.execute("SELECT try_strptime('', ?)", [time_format])
    except duckdb.Error as error:
        raise ValueError(f"the time format {time_format!r} is not valid: {error}") from error
    database.execute("SET VARIABLE time_format = ?", [re.sub(r" *[\[(]?%Z[\])]?", "", time_format)])
    pattern, local = "getvariable('time_format')", zones.local
    # A format for the date alone also serves dates that have a time of day.
    seconds = (
        f"coalesce(epoch(try_strptime({local}, {pattern})), "
        f"epoch(try_strptime({_day_sql(local)}, {pattern})) + {_clock_sql(local)})"
    )
    return f"coalesce(epoch(try_strptime({slot}, {pattern})), {zones.in_utc(seconds)})"


def _best_reading(cells: TypedTable, name: str, zones: Zones, iso: str) -> tuple[str, bool]:
    """SQL for the reading that fits the most cells, and whether it is the only one.

    A tie is an error only if the orders differ.
    """
    database, slot = cells.database, cells.slot(name)
    short = rf"regexp_matches({slot}, '^\D*\d\d?[-/. ]+\d\d?[-/. ]+\d\d')"
    query = f"SELECT part, line, {slot} FROM cells WHERE {short} LIMIT 1"
    if (example := database.execute(query).fetchone()) is None:
        return _moment_sql(zones, iso, []), True
    readings = {hint: _moment_sql(zones, iso, formats) for hint, formats in _READINGS.items()}
    columns = ", ".join(f"{sql} AS r{index}" for index, sql in enumerate(readings.values()))
    database.execute(f"CREATE TABLE readings AS SELECT rowid AS id, {columns} FROM cells")
    fits = [
        database.execute(f"SELECT count(r{i}), max(r{i}) - min(r{i}) FROM readings").fetchall()[0]
        for i in range(len(readings))
    ]
    best = [index for index, fit in enumerate(fits) if fit[0] == max(n for n, _ in fits)]
    if len(best) > 1 and best[-1] == 2 and (fits[2][1] or 0) >= (fits[best[0]][1] or 0):
        best.pop()  # 13/01/24 and 14/01/24 are a day apart, and not a year
    if len(best) > 1 and best[0] == 0 and "." in example[2][:3]:
        best = [0]  # nobody writes the month first with points
    hints = [list(readings)[index] for index in best]
    if any(_orders_differ(database, best[0], other) for other in best[1:]):
        part, line, text = example
        raise ValueError(
            f"{cells.tables[part].place(line, name)}: the date {shown(text)} is ambiguous, and the "
            "order of the rows depends on it. Pass --time-format "
            + " or ".join(_as_written(hint, text) for hint in hints)
        )
    return readings[hints[0]], len(hints) == 1


def _as_written(hint: str, example: str) -> str:
    """The format with the example's separator, and its length of year."""
    separator = re.findall(r"\d([-/. ]+)", example)[0]
    return (hint if re.search(r"\d{4}", example) else hint.lower()).replace("/", separator)


def _orders_differ(database: duckdb.DuckDBPyConnection, first: int, second: int) -> bool:
    query = (
        f"SELECT bool_or(back) FROM (SELECT r{second} < lag(r{second}) "
        f"OVER (ORDER BY r{first}, id) AS back FROM readings)"
    )
    return bool(database.execute(query).fetchall()[0][0])


def _moment_sql(zones: Zones, iso: str, short_formats: Sequence[str]) -> str:
    """Seconds since 1970, or NULL. A time without a zone counts as UTC."""
    slot = zones.local
    words = rf"regexp_replace(lower({_day_sql(slot)}), '^(mon|tue|wed|thu|fri|sat|sun)[a-z]*', '')"
    words = rf"regexp_replace(replace({words}, 'sept ', 'sep '), '(\d)(st|nd|rd|th)\b', '\1')"
    words = rf"trim(regexp_replace({words}, '[-/.,\s年月日]+', ' ', 'g'))"
    day = (
        rf"CASE WHEN regexp_matches({slot}, '^\d{{4}}') "
        f"THEN try_strptime({words}, ['%Y %m %d', '%Y%m%d', '%Y %b %d', '%Y %B %d']) "
        f"ELSE try_strptime({words}, {[*short_formats, *_WORDED]}) END"
    )
    seconds = (
        f"coalesce(epoch({day}) + {_clock_sql(slot)}, "
        f"epoch(try_strptime({slot}, ['%a %b %d %H:%M:%S %Y', '%a %b %d %H:%M:%S %z %Y', "
        "'%d/%b/%Y:%H:%M:%S %z', '%Y%m%dT%H%M%S', '%Y%m%dT%H%M%SZ'])))"
    )
    return f"coalesce({iso}, {zones.in_utc(seconds)})"


def _day_sql(slot: str) -> str:
    return f"regexp_replace({slot}, '{_CLOCK}', '')"


def _clock_sql(slot: str) -> str:
    clock = f"upper(regexp_extract({slot}, '{_CLOCK}', 1))"
    clock = rf"regexp_replace({clock}, '[\s\x{{202f}}\x{{a0}}]|UTC|GMT|Z$', '', 'g')"
    clock = f"coalesce(nullif(replace({clock}, ',', '.'), ''), '0:00')"
    return f"(epoch(try_strptime({clock}, {_CLOCKS})) - epoch(DATE '1900-01-01'))"


def dates_sql(
    database: duckdb.DuckDBPyConnection, sample: Sequence[object], cell: str
) -> str | None:
    """SQL for a column's seconds since 1970, if nearly all of this sample of it is dates."""
    texts = [text for text in sample if isinstance(text, str) and _LIKE_A_DATE.search(text)]
    if len(texts) <= _NEARLY_ALL * len(sample):
        return None
    iso = f"CASE WHEN ({cell})[5] = '-' THEN epoch(try_cast({cell} AS TIMESTAMPTZ)) END"
    readings = [iso, *(_moment_sql(Zones(cell), iso, each) for each in _READINGS.values())]
    for tried in (readings[:1], readings[1:]):
        counts = ", ".join(f"count({sql})".replace(cell, "text") for sql in tried)
        [fits] = database.execute(f"SELECT {counts} FROM unnest(?) AS t(text)", [texts]).fetchall()
        if max(fits) > _NEARLY_ALL * len(sample):
            return tried[fits.index(max(fits))]
    return None
