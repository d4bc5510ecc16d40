"""What the checks need to know of columns that are no features, or that hold dates.

Customers recur, and a test is ramped up, whether or not the user names the column that shows it.
Such columns are read along as hidden numbers. In the end the log keeps only a hash of the one that
is like a unit, and which stretch of each column of dates a round is in.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from reweigh._core.extras import CLUE, EXACT_BELOW, TIME_CLUE, UNIT_CLUE
from reweigh._core.log import BanditLog, header_of, rounds_of
from reweigh._core.rounds import Rounds
from reweigh._core.units import find_recurrence
from reweigh._core.views import sampled, with_kept
from reweigh.formats.ingest._layout import Layout
from reweigh.formats.ingest._times import dates_sql
from reweigh.formats.readers._source_table import MAX_COLUMNS, SourceTable, Workspace

# Until the clues are settled.
UNUSED, DATES, LIKE_DATES = (f"{CLUE}{kind}:" for kind in ("unused", "dates", "numbers"))
_SAMPLE_ROWS, _MOST_CLUES, _STRETCHES = 1000, 20, 32
_FRACTION = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?")
_NUMERIC_DATE = re.compile(
    r"(1\d{9}(\d{3})?|4\d{4}|20\d{6})(\.\d+)?"
)  # Unix, spreadsheet, 20250301


def tables_with_clues(
    space: Workspace, tables: Sequence[SourceTable], layout: Layout
) -> list[SourceTable]:
    """With a hidden column for each that may bear on the checks, which `layout` then keeps."""
    first = tables[0]
    others = [] if layout.roles.time else [*layout.features, *layout.roles.keep]
    names = [
        name
        for name in dict.fromkeys([*layout.unused, *others])
        if not name.startswith(CLUE) and all(table.names.count(name) == 1 for table in tables)
        if name in layout.unused or first.types[first.require(name)] not in ("number", "boolean")
    ]
    if not names:
        return [*tables]
    cells = ", ".join(f"left(c{first.require(name)}::VARCHAR, 64)" for name in names)
    query = f"SELECT {cells} FROM ({first.query}) WHERE flaw IS NULL LIMIT {_SAMPLE_ROWS}"
    rows = space.database.execute(query, first.parameters).fetchall()
    samples = dict(zip(names, zip(*rows, strict=True), strict=False))
    clues: dict[str, tuple[str, str]] = {}  # the column, and SQL for its cell `CELL`
    for name in sorted(samples, key=lambda name: -len({*samples[name]})):
        texts = [text.strip() for text in samples[name] if text]
        if not layout.roles.time and (seconds := dates_sql(space.database, samples[name], "CELL")):
            clues[DATES + name] = name, seconds
        elif name in layout.unused:
            number = "try_cast(CELL AS DOUBLE)"
            if not layout.roles.time and texts and all(map(_NUMERIC_DATE.fullmatch, texts)):
                clues[LIKE_DATES + name] = name, number
            key = f"CASE WHEN abs({number}) < {EXACT_BELOW} THEN {number} ELSE hash(CELL) >> 12 END"
            if not any(map(_FRACTION.fullmatch, texts)):
                clues[UNUSED + name] = name, f"CASE WHEN CELL != '' THEN {key} END"
    room = min(_MOST_CLUES, MAX_COLUMNS - max(len(table.names) for table in tables))
    clues = dict([*clues.items()][:room])
    layout.roles = replace(layout.roles, keep=(*layout.roles.keep, *clues))

    def added(table: SourceTable) -> dict[str, str]:
        return {
            clue: f"({sql})::DOUBLE".replace("CELL", f"trim(c{table.require(name)}::VARCHAR)")
            for clue, (name, sql) in clues.items()
        }

    return [table.with_columns(added(table), "number") if clues else table for table in tables]


def with_clues_settled(log: BanditLog) -> BanditLog:
    roles = header_of(log).roles
    unused, dates = roles.clues(UNUSED), roles.clues(DATES) | roles.clues(LIKE_DATES)
    stretches = {}
    for name, clue in dates.items():
        times = rounds_of(sampled(log)[0]).extras[clue]
        if np.isfinite(times).mean() > 0.98:  # a date that many rounds lack is of an outcome
            edges = np.nanquantile(times, np.arange(1, _STRETCHES) / _STRETCHES, method="lower")
            stretches[TIME_CLUE + name] = partial(_stretches, clue, np.unique(edges))
    log = with_unit_clue(log, [*unused.values()])
    return with_kept(log, stretches, [*unused.values(), *dates.values()])


def with_unit_clue(log: BanditLog, leaving: Collection[str]) -> BanditLog:
    """With a hash of that one of these columns which is like a unit, if any is."""
    if not leaving or (found := find_recurrence(log, leaving)) is None:
        return log
    return with_kept(log, {UNIT_CLUE + str(found.column).removeprefix(UNUSED): found.keys})


def clues_of(log: BanditLog) -> dict[str, np.ndarray]:
    """The columns that `to_dict` leaves out."""
    return {name: cells for name, cells in rounds_of(log).extras.items() if name.startswith(CLUE)}


def _stretches(clue: str, edges: np.ndarray, rounds: Rounds) -> np.ndarray:
    return edges.searchsorted(rounds.extras[clue]).astype(float)
