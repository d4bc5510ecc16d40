"""What the checks need to know of columns that are no features, or that hold dates.

Customers recur, a test is ramped up, and a split differs by country, whether or not the user names
the column that shows it. Such columns are read along as hidden numbers. In the end the log keeps
only a hash of the one that is like a unit, and which stretch of each other one a round is in.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from reweigh.data.extras import CAUSE_CLUE, CLUE, EXACT_BELOW, TIME_CLUE, UNIT_CLUE, mix
from reweigh.data.log import BanditLog, header_of, rounds_of
from reweigh.data.rounds import Rounds
from reweigh.data.units import find_recurrence
from reweigh.data.views import sampled, with_kept
from reweigh.io.duck import Workspace
from reweigh.io.ingest.assignment import Estimated, OwnShares, assignment_of
from reweigh.io.ingest.layout import TableLayout
from reweigh.io.ingest.times import dates_sql
from reweigh.io.readers.source_table import MAX_COLUMNS, SourceTable

# Until the clues are settled.
UNUSED, DATES, LIKE_DATES = (f"{CLUE}{kind}:" for kind in ("unused", "dates", "numbers"))
_UNNAMED = f"{CLUE}unnamed:"
_SAMPLE_ROWS, _MOST_LOOKED_AT, _MOST_CLUES, _STRETCHES = 500, 100, 20, 32
_MOSTLY_THERE = 0.8
_FRACTION = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?")
# A Unix time, a spreadsheet's serial number, or 20250301.
_NUMERIC_DATE = re.compile(r"(1\d{9}(\d{3})?|4\d{4}|20\d{6})(\.\d+)?")


def tables_with_clues(
    space: Workspace, tables: Sequence[SourceTable], layout: TableLayout
) -> list[SourceTable]:
    """With a hidden column for each that may bear on the checks, which `layout` then keeps."""
    first = tables[0]
    names = [
        name
        for name in dict.fromkeys([*layout.unused, *layout.roles.keep, *layout.features])
        if not name.startswith(CLUE) and all(table.names.count(name) == 1 for table in tables)
    ][:_MOST_LOOKED_AT]
    if not names:
        return [*tables]
    cells = ", ".join(f"left(c{first.require(name)}::VARCHAR, 64)" for name in names)
    rows = first.select(space, cells, f"WHERE flaw IS NULL LIMIT {_SAMPLE_ROWS}").fetchall()
    samples = dict(zip(names, zip(*rows, strict=True), strict=False))
    clues: dict[str, tuple[str, str]] = {}  # the column, and SQL for its cell `CELL`
    causes: dict[str, tuple[str, str]] = {}
    is_inferred = isinstance(assignment_of(first.assignment or ""), OwnShares | Estimated)
    for name in sorted(samples, key=lambda name: -len({*samples[name]})):
        texts = [text.strip() for text in samples[name] if text]
        number = "try_cast(CELL AS DOUBLE)"
        if seconds := dates_sql(space.database, texts, "CELL"):
            clues[DATES + name] = name, seconds
            continue
        if not layout.roles.time and texts and all(map(_NUMERIC_DATE.fullmatch, texts)):
            clues[LIKE_DATES + name] = name, number
        key = f"CASE WHEN abs({number}) < {EXACT_BELOW} THEN {number} ELSE hash(CELL) >> 12 END"
        key, is_whole = (
            f"CASE WHEN CELL != '' THEN {key} END",
            not any(map(_FRACTION.fullmatch, texts)),
        )
        if name in layout.unused and is_whole:
            clues[UNUSED + name] = name, key
        is_id = is_whole and len({*texts}) == len(texts)
        if is_inferred and name in layout.unnamed and not is_id:
            causes[_UNNAMED + name] = name, key
    room = MAX_COLUMNS - max(len(table.names) for table in tables)
    clues = dict([*[*clues.items()][:_MOST_CLUES], *[*causes.items()][-_MOST_CLUES:]][:room])
    layout.roles = replace(layout.roles, keep=(*layout.roles.keep, *clues))

    def added(table: SourceTable) -> dict[str, str]:
        return {
            clue: f"({sql})::DOUBLE".replace("CELL", f"trim(c{table.require(name)}::VARCHAR)")
            for clue, (name, sql) in clues.items()
        }

    return [table.with_columns(added(table), "number") for table in tables]


def with_clues_settled(log: BanditLog) -> BanditLog:
    roles = header_of(log).roles
    unused, dates = roles.clues(UNUSED), roles.clues(DATES) | roles.clues(LIKE_DATES)
    causes = {CAUSE_CLUE + name: clue for name, clue in roles.clues(_UNNAMED).items()}
    times = {TIME_CLUE + name: clue for name, clue in dates.items() if roles.time is None}
    sample = rounds_of(sampled(log)[0]).extras if times or causes else {}
    shares = np.arange(_STRETCHES) / _STRETCHES
    stretches = {
        kept: partial(_stretches, clue, np.nanquantile(sample[clue], shares, method="lower"))
        for kept, clue in (times | causes).items()
        # A column that many rounds lack is an outcome.
        if np.isfinite(sample[clue]).mean() > _MOSTLY_THERE
    }
    log = with_unit_clue(log, [*unused.values()])
    return with_kept(log, stretches, [*unused.values(), *dates.values(), *causes.values()])


def with_unit_clue(log: BanditLog, leaving: Collection[str]) -> BanditLog:
    """With a hash of that one of these columns which is like a unit, if any is."""
    if not leaving or (found := find_recurrence(log, leaving)) is None:
        return log
    return with_kept(
        log, {UNIT_CLUE + (found.column or "context").removeprefix(UNUSED): found.keys}
    )


def _stretches(clue: str, starts: np.ndarray, rounds: Rounds) -> np.ndarray:
    """A round without a value is dealt to any stretch, so that its absence shows nothing."""
    dealt = starts[mix(rounds.batches.astype(np.uint64)) % np.uint64(len(starts))]
    times = rounds.extras[clue]
    return 1.0 * starts.searchsorted(np.where(np.isnan(times), dealt, times), "right")
