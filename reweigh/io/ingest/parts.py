"""A long Parquet table as a log, of which each worker reads its own parts.

Three steps give just what one reading of the whole table gives. The columns' roles and types come
from the first rows, as always. A survey of all parts then counts the actions and the categories.
Last, each part is built into rounds. Parts that turn out to need one another, as where their times
overlap, are built again as one.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate, pairwise

import numpy as np

from reweigh._support.spreading import is_on_cluster, say_done_here, spread
from reweigh.data.log import BanditLog, first_repeated_id, stored_log
from reweigh.data.rounds import Numbering, Rounds, join_rounds, pieces_between
from reweigh.io.duck import Workspace, in_workspace
from reweigh.io.ingest.crowded import require_room
from reweigh.io.ingest.extra_columns import repeated_id_error
from reweigh.io.ingest.layout import Request, TableLayout
from reweigh.io.ingest.log_builder import Built, Keeper, batch_steps, build, header_from
from reweigh.io.ingest.spool import Shelf, Spool
from reweigh.io.ingest.times import order_by_time
from reweigh.io.ingest.totals import marks_sql
from reweigh.io.ingest.typed_table import MAX_CATEGORIES, Field, TypedTable, text_of
from reweigh.io.readers.parquet_parts import TablePart, cut_tables, file_rows, parts_of
from reweigh.io.readers.source_table import SourceTable

Counts = dict[str, Counter[str]]
_AS_ONE = (
    "Some parts of the table need one another, as where their times overlap, so one worker reads "
    "up to {:,} rows together. An export that is sorted by time is read faster."
)


def log_by_parts(
    space: Workspace,
    tables: Sequence[SourceTable],
    layout: TableLayout,
    request: Request,
    said: list[str],
) -> BanditLog | None:
    """None if the tables are to be read as a whole. `said` are the warnings so far."""
    if not (parts := parts_of(tables, len(layout.fields()))):
        say_done_here("The table is read", "only Parquet files are read in parts")
        return None
    settled = TypedTable(space, tables, layout.fields(), decimal=request.decimal, load=False)
    table = _PartedTable(settled.tables, settled.fields, layout, request)
    if (counts := table.surveyed(parts)) is None:
        say_done_here("The table is read", "it has words for totals, which may mark rows of sums")
        return None
    parts = parts_of(tables, len(layout.fields()), sum(map(len, counts.values())))
    return replace(table, counts=counts).log(parts, [*said, *settled.warnings])


@dataclass(frozen=True)
class _PartedTable:
    """All that a worker needs to read any part."""

    tables: Sequence[SourceTable]
    fields: Sequence[Field]
    layout: TableLayout
    request: Request
    counts: Counts = field(default_factory=dict)
    shelf: Shelf = field(default_factory=Shelf)

    def surveyed(self, parts: Sequence[TablePart]) -> Counts | None:
        """How often each text is in each column of texts. None if a row may hold totals."""
        whole: Counts = {}
        for counts in spread(partial(_survey, self), parts, is_long=True):
            if counts is None:
                return None
            for name, texts in counts.items():
                whole.setdefault(name, Counter()).update(texts)
            require_room(self.layout, {name: len(texts) for name, texts in whole.items()})
            if (
                max(map(len, whole.values()), default=0) > MAX_CATEGORIES
            ):  # enough for every part to refuse
                break
        return whole

    def log(self, parts: Sequence[TablePart], said: list[str]) -> BanditLog:
        found, planned = dict[TablePart, Built](), len(parts)
        while waiting := [part for part in parts if part not in found]:
            found |= zip(waiting, spread(self._stocked, waiting, is_long=True), strict=True)
            before, parts = parts, self._regrouped(parts, found)
            for part in {*before} - {*parts}:
                self.shelf.discard(str(part))
        if len(parts) < planned and is_on_cluster():
            warnings.warn(_AS_ONE.format(max(stop - start for start, stop in parts)), stacklevel=2)
        built = [found[part] for part in parts]
        whole = reduce(Built.followed_by, built)
        reader, files = _PartsReader(self, parts, built, whole.is_sorted), file_rows(self.tables)
        header = header_from(whole, reader.read, self.tables, self.layout, said)
        rows = reader if whole.skips and not whole.is_sorted else None
        header = replace(header, numbering=Numbering(header.run_id, 0, rows, files))
        log = stored_log(header, reader.read, whole.size)
        if len(parts) > 1 and (repeat := first_repeated_id(log)):
            first, second = map(
                files.place, sorted(reader[np.array([row])][0] for row in repeat[1:])
            )
            raise repeated_id_error(str(self.layout.roles.id), repeat[0], first, second)
        return log

    def rounds(self, part: TablePart) -> Iterator[Rounds]:
        """Made again, for a worker that cannot see the shelf."""
        _build(self, part, (spool := Spool()).extend)
        return spool.blocks()

    def _stocked(self, part: TablePart) -> Built:
        built = _build(self, part, partial(self.shelf.stock, str(part)))
        # Every part has the same labels and levels, which may be many.
        return built if part.start == 0 else replace(built, header=None)

    def _regrouped(
        self, parts: Sequence[TablePart], found: dict[TablePart, Built]
    ) -> list[TablePart]:
        """With the parts that need one another as one."""
        full = [part for part in parts if found[part].size] or parts[:1]
        built = [found[part] for part in full]
        apart = np.ones(len(built) - 1, dtype=bool)
        time, batch = self.layout.roles.time, self.layout.batch
        types = {(b.moment, *(c.dtype for e in b.ends for c in e.extras.values())) for b in built}
        if len(types) > 1:
            apart[:] = False
        elif time and len(built) > 1:
            firsts, lasts = np.array([np.hstack([e.extras[time] for e in b.ends]) for b in built]).T
            latest, earliest = np.maximum.accumulate(lasts), np.minimum.accumulate(firsts[::-1])
            apart = (latest[:-1] <= earliest[-2::-1]) & (firsts.dtype != object)
            if batch and (not apart.all() or any(each.is_sorted for each in built)):
                apart[:] = False  # ties then go by their batches
        tables = {*accumulate(len(table.files or ()) for table in self.tables)}
        for at, (earlier, later) in enumerate(pairwise(built) if batch else ()):
            before, after = earlier.batch_cells[1], later.batch_cells[0]
            if isinstance(before, float) and float(after) < before:  # refused within one table
                apart[at] &= full[at + 1].start in tables
        edges = [0, *(part.start for part, own in zip(full[1:], apart, strict=True) if own)]
        return [TablePart(*ends) for ends in pairwise([*edges, parts[-1].stop])]


@in_workspace
def _survey(space: Workspace, table: _PartedTable, part: TablePart) -> Counts | None:
    layout, request, tables = table.layout, table.request, cut_tables(table.tables, part)
    for each in tables:
        for own, action in (each, None), (_tallied(each, layout.action), layout.action):
            marked = replace(own, query=f"SELECT {marks_sql(own, action, True)} FROM ({own.query})")
            if marked.select(space, "1", "WHERE total NOTNULL LIMIT 1").fetchall():
                return None
    coded = {layout.action, *layout.features}
    names = [each.name for each in table.fields if each.name in coded and not each.numeric]
    if not request.skip_invalid:
        return {name: _texts(space, tables, name) for name in names}
    # Rows that are skipped do not count, and any cell may be the cause.
    cells = TypedTable(space, tables, table.fields, skip_invalid=True)
    if layout.roles.time:
        order_by_time(cells, layout.roles.time, request.time_format, layout.batch)
    return {name: cells.texts(name) for name in names}


def _tallied(table: SourceTable, name: str) -> SourceTable:
    """That column's different cells, each with its count `n`. They are few, and soon tidied."""
    at = table.require(name)
    query = f"SELECT NULL AS flaw, c{at} AS c0, count(*) AS n FROM ({table.query}) GROUP BY ALL"
    return replace(table, names=[name], types=[table.types[at]], query=query)


def _texts(space: Workspace, tables: Sequence[SourceTable], name: str) -> Counter[str]:
    counts = Counter[str]()
    for own in (_tallied(table, name) for table in tables):
        what = f"{text_of('c0', own.types[0])} AS text, sum(n)"
        counts.update(dict(own.select(space, what, "WHERE text NOTNULL GROUP BY 1").fetchall()))
    return counts


@in_workspace
def _build(space: Workspace, table: _PartedTable, part: TablePart, keep: Keeper) -> Built:
    tables, skip = cut_tables(table.tables, part), table.request.skip_invalid
    cells = TypedTable(space, tables, table.fields, skip_invalid=skip, whole=table.counts)
    has_others = part.stop - part.start < file_rows(table.tables).starts[-1]
    layout, request = table.layout, table.request
    return build(cells, layout, request, None, keep, is_part=True, may_be_empty=has_others)


class _PartsReader:
    """Gives the log's rounds, and as an array the row of the table that each is from."""

    def __init__(
        self,
        table: _PartedTable,
        parts: Sequence[TablePart],
        built: Sequence[Built],
        is_sorted: bool,
    ) -> None:
        self._table, self._parts, self._is_sorted = table, parts, is_sorted
        self._ends = [0, *accumulate(each.size for each in built)]
        self._empty, self._shifts = built[0].ends[0].cut(0, 0), [0]
        for earlier, later in pairwise(built):
            cells = np.array([*earlier.batch_cells[1:], *later.batch_cells[:1]])
            step = batch_steps(cells[:1], cells[1:])[0] if len(cells) else 1
            gap = earlier.ends[1].batches[0] + step - later.ends[0].batches[0]
            self._shifts.append(self._shifts[-1] + int(gap))

    def read(self, start: int, stop: int) -> Rounds:
        rounds = self._numbered(start, stop)
        return rounds if self._is_sorted else rounds._replace(source_rows=None)

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        rows = self._numbered(start := int(places.min()), int(places.max()) + 1).source_rows
        return np.asarray(rows)[places - start]

    def _numbered(self, start: int, stop: int) -> Rounds:
        pieces = []
        for number, *rows in pieces_between(self._ends, start, stop):
            part = self._parts[number]
            own = self._table.shelf.read(str(part), partial(self._table.rounds, part), *rows)
            assert own.source_rows is not None
            batches = own.batches + self._shifts[number]
            pieces.append(own._replace(batches=batches, source_rows=own.source_rows + part.start))
        return join_rounds(pieces or [self._empty])
