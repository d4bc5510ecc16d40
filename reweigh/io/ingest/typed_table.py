"""The wanted columns of one or more tables, typed, with bad rows refused or counted."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from reweigh._support.labels import shown, spelling_key
from reweigh._support.validation import require_cells
from reweigh.data.columns import Columns
from reweigh.data.kinds import NUMBER
from reweigh.io.duck import Workspace, in_workspace
from reweigh.io.ingest.lists import with_lists_of_tags
from reweigh.io.ingest.numbers import (
    Profile,
    holds_numbers,
    number_sql,
    number_styles,
    plain_sql,
    profiles_of,
    spelled_numbers,
    text_sql,
)
from reweigh.io.ingest.text_codes import TextColumn, common_texts
from reweigh.io.ingest.totals import flag_totals, marks_sql
from reweigh.io.readers.source_table import ColumnType, SourceTable
from reweigh.io.readers.sources import Source, as_sources, open_table
from reweigh.io.readers.workbooks import coding

MAX_CATEGORIES = 1_000_000  # over all of a table's columns
SLAB_ROWS = 245_760  # two of DuckDB's row groups
_CELLS_AT_ONCE = 2_000_000
_ROWS_AT_ONCE = 61_440  # half of one of DuckDB's row groups
_ROWS_IN_CACHE = 4096
_ISO_TIME = r"\d{4}-\d\d-\d\d([T ][\d:.+Z-]+)?"
_SKIPPABLE_SHARE = 0.05
_NUMBERS_ONLY = "this column holds numbers, so a cell must be a number or empty"


@dataclass
class Field:
    """A column to read. `valid` is an SQL condition on its value, `{}`."""

    name: str
    numeric: bool | None = None  # None leaves it to the cells
    valid: str | None = None
    demand: str = ""  # completes "..., not 'the cell'"
    advice: str = ""
    advice_if: str = "true"  # an SQL condition on the refused value
    yes_no: bool = False
    with_text: bool = False  # whether the cell is also kept as it was written
    verbatim: bool = False  # whether a float keeps its ".0" as text
    coded: bool = False  # whether texts are wanted only as codes, and so may not be in its slot
    common: Sequence[str] = ()  # if so, these are not


class TypedTable:
    """Holds the table `cells`, with `part` (which table), `line`, and `v0`, `v1`, ... a field."""

    def __init__(
        self,
        space: Workspace,
        tables: Sequence[SourceTable],
        fields: Sequence[Field],
        *,
        decimal: str | None = None,
        skip_invalid: bool | None = None,
        totals: bool = False,
        action: str | None = None,
        known_actions: Collection[str] = (),
        load: bool = True,
        whole: Mapping[str, Counter[str]] | None = None,
    ) -> None:
        """`skip_invalid` is None where skipping is not on offer.

        `totals` refuses totals rows, by their label in the first column or the column `action`.
        Without `load`, it only settles the types in `fields` and the styles in its `tables`. If
        these are a part of a table, `whole` has the `texts` of all of it, which give the codes.
        """
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
        self.database, self.tables, self.fields = space.database, tables, fields
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self.skipped: Counter[str | None] = Counter()
        """The skipped rows, by their text in the first field."""
        self._skip_invalid, self.skips, self.first_skip = skip_invalid, 0, ""
        self._slots = {field.name: f"v{index}" for index, field in enumerate(fields)}
        self._positions = [[table.require(field.name) for field in fields] for table in tables]
        if len(fields) > 200:  # DuckDB holds a block of each column at once
            self.database.execute(f"SET memory_limit = '{100 + len(fields)}MB'")
        if any(table.styles is None for table in tables):
            self._settle(space, decimal)
        self._whole = whole or {}
        self._slab: range | None = None
        self._numbers = ["part", "line", *(self.slot(each.name) for each in fields if each.numeric)]
        if not load:
            return
        self._texts = {
            field.name: TextColumn(self.database, self.slot(field.name), field.common)
            for field in fields
            if not field.numeric
        }
        self._coded: dict[str, TextColumn] = {}  # those whose codes are settled
        with spelled_numbers(self.database):
            for part in range(len(tables)):
                self._load(part, action, totals)
        self._check_rows(known_actions)

    def slot(self, name: str) -> str:
        return self._slots[name]

    def text_slot(self, name: str) -> str:
        return "text_" * self.is_numeric(name) + self._slots[name]

    def iso_slot(self, name: str) -> str:
        """For text that is kept `with_text`: its microseconds since 1970, if it is in ISO 8601."""
        return f"iso_{self._slots[name]}"

    def always(self, condition: str) -> bool:
        query = f"SELECT 1 FROM cells WHERE NOT ({condition}) LIMIT 1"
        return not self.database.execute(query).fetchall()

    def types(self, name: str) -> set[ColumnType]:
        """What the sources call that column."""
        return {table.types[table.require(name)] for table in self.tables}

    def is_numeric(self, name: str) -> bool:
        return any(field.numeric for field in self.fields if field.name == name)

    def count(self) -> int:
        return int(self.database.execute("SELECT count(*) FROM cells").fetchall()[0][0])

    def texts(self, name: str) -> Counter[str]:
        return self._whole.get(name) or self._texts[name].counts(self._rows())

    def levels(self, name: str) -> int:
        """How many different texts that column has."""
        return self._texts[name].count()

    def distinct(self, name: str, limit: int, what: str, advice: str) -> list[str]:
        """A column's texts in order. From now on, `chunks` gives each as its place among them."""
        # The estimate is cheap, and refuses a column of millions of ids without holding them.
        estimate = f"SELECT approx_count_distinct({self.slot(name)}) FROM {self._rows()}"
        if (
            self.count() <= 2 * limit
            or self.database.execute(estimate).fetchall()[0][0] <= 2 * limit + 100
        ):
            own = self._texts[name].distinct(self._rows())
            if len(texts := sorted(self._whole.get(name, own))) <= limit:
                self._assign(name, {text: code for code, text in enumerate(texts)})
                return texts
        raise ValueError(f"column {name!r} has too many {what}. {advice}")

    def merged(
        self, name: str, limit: int, what: str, advice: str, apart: Collection[str] = ()
    ) -> list[str]:
        """As `distinct`, with the commonest spelling for texts that differ in case or spacing.

        Those in `apart` stay as they are.
        """
        texts = self.distinct(name, limit, what, advice)
        loose = [text for text in texts if text not in apart]
        if len({*map(spelling_key, loose)}) == len(loose):
            return texts
        counts, usual = self.texts(name), dict[str, str]()
        changes = {
            text: meant
            for text in sorted(loose, key=lambda text: (counts[text], text), reverse=True)
            if (meant := usual.setdefault(spelling_key(text), text)) != text
        }
        codes = {text: code for code, text in enumerate(t for t in texts if t not in changes)}
        self._assign(name, codes | {typed: codes[meant] for typed, meant in changes.items()})
        typed, meant = next(iter(changes.items()))
        self.notes.append(
            f"In column {name!r}, spellings that differ only in case or spacing count as one, so "
            f"{shown(typed)} is read as {shown(meant)}."
        )
        return [*codes]

    def categories(self, names: Sequence[str], merge: bool = False) -> dict[str, tuple[str, ...]]:
        """Spellings are not to be merged for a policy, which may tell them apart."""
        found: dict[str, tuple[str, ...]] = {}
        levels = self.merged if merge else self.distinct
        advice = (
            f"The limit is {MAX_CATEGORIES:,} a table: leave it out of --features, or --ignore it"
        )
        for field in self.fields:
            if not field.numeric and field.name in names:
                left = MAX_CATEGORIES - sum(map(len, found.values()))
                found[field.name] = tuple(levels(field.name, left, "categories", advice))
        return found

    def slabs(self, names: Sequence[str]) -> Iterator[dict[str, tuple[str, ...]]]:
        """The categories of a stretch of rows at a time, to which `chunks` meanwhile keeps.

        So the whole table may have any number of them.
        """
        texts = [name for name in names if not self.is_numeric(name)]
        for start in range(0, self._end(), SLAB_ROWS):
            self._slab = range(start, start + SLAB_ROWS)
            yield {name: tuple(self.distinct(name, SLAB_ROWS, "categories", "")) for name in texts}
        self._slab = None

    def chunks(
        self, also: Mapping[str, str] = {}, most: int = _ROWS_AT_ONCE
    ) -> Iterator[dict[str, np.ndarray]]:
        """The rows in order, a few at a time: `part`, `line`, the numbers and the codes by slot.

        `also` has SQL for further columns.
        """
        codes = {key: sql for each in self._coded.values() for key, sql in each.selected.items()}
        columns = {**{slot: slot for slot in self._numbers}, **codes, **also}
        selected = ", ".join(f"{sql} AS {key}" for key, sql in columns.items())
        wanted = self._slab or range(self._end())
        step = min(_CELLS_AT_ONCE // (len(self.fields) + 2), _ROWS_AT_ONCE, most)
        for start in wanted[::step]:
            rows = f"rowid >= {start} AND rowid < {min(start + step, wanted.stop)}"
            # `sql` gives its rows twice as fast as `execute`, which streams them.
            chunk = self.database.sql(f"SELECT {selected} FROM cells WHERE {rows}").fetchnumpy()
            if len(chunk["line"]):
                for each in self._coded.values():
                    each.encode(chunk)
                yield chunk

    def matrix(self, chunk: Mapping[str, np.ndarray], names: Sequence[str]) -> np.ndarray:
        """Those columns as `Columns.matrix` holds them."""
        matrix = np.empty((len(chunk["line"]), len(names)))
        for start in range(0, len(matrix), _ROWS_IN_CACHE):
            rows = slice(start, start + _ROWS_IN_CACHE)
            for index, name in enumerate(names):
                matrix[rows, index] = chunk[self.slot(name)][rows]
        return matrix

    def columns(self) -> Columns:
        """All of it, in memory."""
        names = [field.name for field in self.fields]
        require_cells(self.count(), len(names), self.tables[0].origin)
        categories = self.categories(names)
        matrix = np.concatenate([self.matrix(chunk, names) for chunk in self.chunks()])
        return Columns(matrix, names, categories)

    def reject(
        self, part: int, line: int, name: str | None, problem: str, rows: int = 1, among: int = 1
    ) -> None:
        """Refuse the table for this row, or count it as skipped. `rows` of `among` are bad."""
        self.skips += rows
        if self.first_skip:  # finding a line can take a pass over the file
            return
        table = self.tables[part]
        written = None if name is None else table.spelled(name)
        message = f"{table.place(line, written)}: {problem}"
        if not self._skip_invalid:
            if rows > max(_SKIPPABLE_SHARE * among, 3):
                message += f". {rows:,} of the {among:,} rows checked are invalid"
            elif self._skip_invalid is not None:
                message += ". --skip-invalid leaves out such rows"
            raise ValueError(message)
        self.first_skip = message

    def reject_where(self, problems: Sequence[tuple[str, Field | None]]) -> None:
        """Reject each row that meets one of the SQL conditions, each about its field."""
        cases = " ".join(f"WHEN {test} THEN {index}" for index, (test, _) in enumerate(problems))
        which = f"CASE {cases} END"
        query = (
            f"SELECT count(*), min((part, line, which, flaw)) "
            f"FROM (SELECT part, line, flaw, {which} AS which FROM cells) WHERE which IS NOT NULL"
        )
        [(rows, first)] = self.database.execute(query).fetchall()
        if not rows:
            return
        part, line, index, flaw = first
        if (field := problems[index][1]) is None:
            self.reject(part, line, None, flaw, rows, self.count())
        else:
            cell = self.written(part, line, field.name)
            found = "but it is missing" if cell is None else f"not {shown(cell)}"
            applies = field.advice_if.format(self._value(field))
            query = f"SELECT 1 FROM cells WHERE part = {part} AND line = {line} AND ({applies})"
            advice = field.advice if self.database.execute(query).fetchall() else ""
            problem = f"{field.demand}, {found}. {advice}".removesuffix(". ")
            self.reject(part, line, field.name, problem, rows, self.count())
        bad, first = f"FROM cells WHERE {which} IS NOT NULL", self._value(self.fields[0])
        counts = self.database.execute(f"SELECT {first}::VARCHAR, count(*) {bad} GROUP BY 1")
        self.skipped.update(dict(counts.fetchall()))
        self.database.execute(f"DELETE {bad}")

    def first_repeat(self, value: str) -> tuple[object, str, str] | None:
        """The first value of this SQL that two rows have, and the places of those."""
        # Hashes are compared first, since millions of ids would not fit in memory as text.
        query = f"""
            SELECT {value}, min((part, line), 2) AS places FROM cells
            WHERE hash({value}) IN (
                SELECT hash({value}) FROM cells
                GROUP BY ALL HAVING count(*) > 1 ORDER BY min(rowid) LIMIT 1000
            )
            GROUP BY ALL HAVING count(*) > 1 ORDER BY places LIMIT 1
        """
        for repeated, places in self.database.execute(query).fetchall():
            first, second = (self.tables[part].place(line) for part, line in places)
            return repeated, first, second
        return None

    def written(self, part: int, line: int, name: str) -> str | None:
        table = self.tables[part]
        cell = text_sql(f"c{table.require(name)}::VARCHAR")
        query = f"SELECT {cell} FROM ({table.query}) WHERE line = {line} LIMIT 1"
        return self.database.execute(query, table.parameters).fetchall()[0][0]

    def require_rows(self, rows: int) -> None:
        if rows:
            return
        if self.skips:
            raise ValueError(f"all {self.skips:,} rows are invalid. {self.first_skip}")
        raise ValueError(
            f"{', '.join(table.origin for table in self.tables[:3])}: there are no rows"
        )

    def _end(self) -> int:
        query = "SELECT coalesce(max(rowid) + 1, 0) FROM cells"
        return int(self.database.execute(query).fetchall()[0][0])

    def _rows(self) -> str:
        if slab := self._slab:
            return f"(FROM cells WHERE rowid >= {slab.start} AND rowid < {slab.stop})"
        return "cells"

    def _value(self, field: Field) -> str:
        return self._texts[field.name].text if field.common else self.slot(field.name)

    def _assign(self, name: str, codes: Mapping[str, int]) -> None:
        self._coded[name] = self._texts[name]
        self._coded[name].assign(codes)

    def _settle(self, space: Workspace, decimal: str | None) -> None:
        typed = [at for at, field in enumerate(self.fields) if field.numeric is not False]
        coded = [
            at for at, field in zip(self._positions[0], self.fields, strict=True) if field.coded
        ]
        profiles = [
            profiles_of(
                space, table, [self._positions[part][at] for at in typed], coded * (not part)
            )
            for part, table in enumerate(self.tables)
        ]
        self._settle_kinds(profiles)
        tables = []
        for table, positions, own in zip(self.tables, self._positions, profiles, strict=True):
            numeric = [
                at for field, at in zip(self.fields, positions, strict=True) if field.numeric
            ]
            styles = number_styles(table, {at: own[at] for at in numeric}, decimal, self.warnings)
            tables.append(replace(table, styles=styles))
        self.tables = tables

    def _settle_kinds(self, profiles: Sequence[dict[int, Profile]]) -> None:
        for index, field in enumerate(self.fields):
            places = [positions[index] for positions in self._positions]
            types = {table.types[place] for table, place in zip(self.tables, places, strict=True)}
            if field.numeric is None:
                seen = [found[place] for found, place in zip(profiles, places, strict=True)]
                field.numeric = "category" not in types and (
                    bool(types & {"number", "boolean"})
                    or holds_numbers(field.name, seen, [] if field.valid else self.warnings)
                )
                if field.numeric and field.valid is None:
                    field.valid = "NOT isinf({})"
                    field.demand = _NUMBERS_ONLY
                    field.advice = (
                        "If it holds categories, name it in --categorical, or see --kinds"
                    )
            if field.coded and not field.numeric:
                field.common = common_texts(profiles[0][places[0]].cells)

    def _load(self, part: int, action: str | None, totals: bool) -> None:
        table, positions = self.tables[part], self._positions[part]
        styles, values = table.styles or {}, []
        parameters, found, ordinary = {**table.parameters}, [], {}
        for field, position in zip(self.fields, positions, strict=True):
            cell, kind, slot = f"c{position}", table.types[position], self.slot(field.name)
            if not field.numeric:
                value, column = text_of(cell, kind, field.verbatim), self._texts[field.name]
                if field.common:
                    found.append(f", {column.found_in(f'{cell}::VARCHAR')}")
                    values.append(f", {column.place}")
                    ordinary[position] = f"{column.place} NOTNULL"
                    value = f"CASE WHEN {column.place} ISNULL THEN {value} END"
            elif codes := table.codes.get(table.names[position]):
                parameters |= {f"{slot}_labels": [*codes], f"{slot}_codes": [*codes.values()]}
                code = f"(${slot}_codes::DOUBLE[])[list_position(${slot}_labels, {cell})]"
                value = f"coalesce({code}, 'nan'::DOUBLE)"
                self.warnings.append(
                    f"Column {field.name!r} is read by its codes: {coding(codes)}."
                )
            elif kind == "number":
                value = f"coalesce({cell}::DOUBLE, 'nan'::DOUBLE)"
            else:
                text, (decimal, currency) = f"{cell}::VARCHAR", styles[position]
                found.append(f", {plain_sql(text, decimal, table.false_numbers)} AS plain_{slot}")
                value = number_sql(text, f"plain_{slot}", decimal, currency, field.yes_no)
            values.append(f", {value} AS {slot}")
            if field.with_text and field.numeric:
                values.append(f", {text_of(cell, kind)} AS {self.text_slot(field.name)}")
            elif field.with_text:
                iso = self.iso_slot(field.name)
                found.append(f", {_iso_sql(f'{cell}::VARCHAR', value)} AS {iso}")
                values.append(f", {iso}")
                ordinary[position] = f"{iso} NOTNULL"
        self.database.execute(
            f"{'INSERT INTO cells' if part else 'CREATE OR REPLACE TABLE cells AS'} "
            f"SELECT {part} AS part, line, {marks_sql(table, action, totals, ordinary)}"
            f"{''.join(values)} FROM (SELECT *{''.join(found)} FROM ({table.query}))",
            parameters,
        )

    def _check_rows(self, known_actions: Collection[str]) -> None:
        missing = [
            ("isnan({})" if field.numeric else "{} IS NULL").format(self._value(field))
            for field in self.fields
        ]
        flag_totals(self.database, missing, known_actions)
        checks = [
            (f"({field.valid.format(self._value(field))}) IS NOT TRUE", field)
            for field in self.fields
            if field.valid
        ]
        self.reject_where([("flaw IS NOT NULL", None), *checks])


def skip_warnings(skips: int, example: str, kept: int) -> list[str]:
    return [
        f"Skipped {skips:,} invalid row{'s' * (skips > 1)} of {kept + skips:,}. Estimates are "
        f"about the other rows. For example, {example}."
    ] * bool(skips)


def text_of(cell: str, kind: ColumnType, verbatim: bool = False) -> str:
    if kind == "number":
        text = f"nullif({cell}::VARCHAR, 'nan')"
        return text if verbatim else rf"regexp_replace({text}, '\.0*$', '')"
    return text_sql(f"{cell}::VARCHAR")


def _iso_sql(cell: str, text: str) -> str:
    """`text` is the tidied cell. The first case is much faster, but would pass over an offset."""
    return f"""CASE
        WHEN {cell} LIKE '____-__-_____:__:__' THEN epoch_us(try_cast({cell} AS TIMESTAMP))
        WHEN regexp_full_match({text}, '{_ISO_TIME}') THEN epoch_us(try_cast({text} AS TIMESTAMPTZ))
    END"""


def feature_field(name: str, kind: str | None) -> Field:
    """Of the kind that the user stated, if any. All but numbers are kept as they were written."""
    if kind == NUMBER:
        return Field(name, True, "NOT isinf({})", _NUMBERS_ONLY)
    return Field(name, None if kind is None else False, coded=True)


def mask_field(name: str) -> Field:
    return Field(name, True, "{} IN (0, 1)", "a mask must be 1 or 0, or true or false", yes_no=True)


@in_workspace
def read_columns(
    space: Workspace,
    source: Source | Iterable[Source],
    *,
    as_text: Sequence[str] = (),
    decimal: str | None = None,
    encoding: str | None = None,
) -> Columns:
    """Every named column of a table file or a frame. Those in `as_text` keep their text."""
    return every_column(space, source, as_text, decimal, encoding).columns()


def every_column(
    space: Workspace,
    source: Source | Iterable[Source],
    as_text: Sequence[str],
    decimal: str | None,
    encoding: str | None,
    id: str | None = None,
) -> TypedTable:
    """If it has the column `id`, that is held in its slot just as it was written."""
    tables = [open_table(space, each, encoding or "utf-8", as_text) for each in as_sources(source)]
    tables = with_lists_of_tags(space, tables, {}, as_text)
    first = tables[0]
    texts = {first.spelled(name) for name in as_text if first.find(name) is not None}
    names = [name for name in first.names if name and name not in {*first.indexes} - texts]
    if not names:
        raise ValueError(f"{first.origin} has no header")
    fields = [Field(name, False if name in texts else None, coded=True) for name in names]
    if id and first.find(id) is not None:
        fields[names.index(id := first.spelled(id))] = Field(id, False, verbatim=True)
    cells = TypedTable(space, tables, fields, decimal=decimal, totals=True)
    for warning in cells.warnings:
        warnings.warn(warning, stacklevel=2)
    cells.require_rows(cells.count())
    return cells
