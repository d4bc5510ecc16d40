"""What every kind of source becomes: a query over named columns, whose rows know their place."""

import csv
import difflib
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import duckdb
import numpy as np

from reweigh._support.labels import Label, listed, name_key
from reweigh.data.candidates import Catalogue
from reweigh.io.duck import Workspace, literal_path
from reweigh.io.readers.parquet_files import ParquetFiles

MAX_COLUMNS = 5_000
MAX_LINE = 16_000_000  # characters

# A "cell" is text that may spell anything, and a "string" is text that its source called text.
# A "value" is text that a program made of something else, so its decimal mark is a point.
ColumnType = Literal["cell", "string", "value", "category", "number", "boolean"]
Row = tuple[int, Iterable[object], str | None]  # its line, its cells, and why it is unreadable


class Lists(NamedTuple):
    """Lists of a catalogue's rows, which lie end to end in `entries`."""

    starts: np.ndarray
    sizes: np.ndarray
    entries: np.ndarray

    @classmethod
    def of(cls, sizes: np.ndarray, entries: np.ndarray, keys: np.ndarray | None = None) -> "Lists":
        """They are numbered from 0, or by these rising `keys`, with empty lists between."""
        if keys is not None:
            sizes = np.bincount(keys, sizes, minlength=1).astype(np.int64)
        return cls(sizes.cumsum() - sizes, sizes, entries)

    def take(self, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sizes and the entries of these. The list -1 is empty."""
        sizes = np.where(lists >= 0, self.sizes[lists], 0)
        shifts = np.repeat(self.starts[lists] - sizes.cumsum() + sizes, sizes)
        return sizes, self.entries[np.arange(sizes.sum()) + shifts]


@dataclass
class SourceTable:
    """`query` gives `line`, `flaw` (why the row is unreadable, or NULL), and `c0`, `c1`, ...

    Users' names never reach SQL: a column is known there by its position alone.
    """

    origin: str
    names: list[str]
    types: list[ColumnType]
    query: str
    parameters: Mapping[str, object] = field(default_factory=dict)
    unit: str = "line"
    actions: Sequence[Label] | None = None  # where the format itself says what they are
    warnings: list[str] = field(default_factory=list)
    kept: Sequence[str] = ()  # columns that the format says are to be carried along
    indexes: Collection[str] = ()  # columns that are about the rows, and no features unless named
    locate: Callable[[int], tuple[str, int]] | None = None  # a `line` as a file and a place in it
    grouped_by: Sequence[str] = ()  # columns, other than of time, whose values order the rows
    false_numbers: bool = True  # whether a cell may be like 18_25, which DuckDB takes for 1825
    positional: bool = False  # whether the features came as one matrix, without names
    vouches: bool = False  # whether the format itself says that features came before the action
    assignment: str | None = None  # what was said in place of propensities, which are then 1
    catalogue: Catalogue | None = None  # where the format itself has features of actions
    offers: Lists | None = None  # by `line`, unless every round has the whole catalogue on offer
    slots: str | None = None  # the column of positions, where the format itself has pages
    page: str | None = None  # the column that names those
    joined: Mapping[str, str] = field(default_factory=dict)  # the origins of others' columns
    # For a column of labels, the numbers that they stand for.
    codes: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    files: ParquetFiles | None = None  # if any stretch of the rows can be read by itself
    # Once they are settled, the decimal mark and the currency of each column of numbers.
    styles: Mapping[int, tuple[str, str]] | None = None

    def __post_init__(self) -> None:
        require_width(self.origin, len(self.names))
        self._by_key: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            self._by_key.setdefault(name_key(name), []).append(position)

    def place(self, line: int, name: str | None = None) -> str:
        origin, number = self.locate(line) if self.locate else (self.origin, line)
        joined = f" (joined from {self.joined[name]})" if name and name in self.joined else ""
        return f"{origin}, {self.unit} {number}" + (f", column {name!r}{joined}" if name else "")

    def find(self, name: str) -> int | None:
        """The column of that name: spelled exactly so, or else in any case or padding."""
        alike = self._by_key.get(name_key(name), [])
        found = [position for position in alike if self.names[position] == name] or alike
        if len(found) > 1:
            raise ValueError(
                f"{self.origin}: columns {found[0] + 1} and {found[1] + 1} are both named {name!r}"
            )
        return found[0] if found else None

    def require(self, name: str, advice: str = "") -> int:
        position = self.find(name)
        if position is not None:
            return position
        named = [name for name in self.names if name]
        close = difflib.get_close_matches(name, named, n=1)
        raise ValueError(
            f"{self.origin} has no column {name!r}"
            + (f" (did you mean {close[0]!r}?)" if close else "")
            + f". Its columns are {listed(named, 20)}. {advice}".rstrip()
        )

    def spelled(self, name: str, advice: str = "") -> str:
        """That column's name as the table has it."""
        return self.names[self.require(name, advice)]

    def select(self, space: Workspace, what: str, rest: str = "") -> duckdb.DuckDBPyConnection:
        return space.database.execute(f"SELECT {what} FROM ({self.query}) {rest}", self.parameters)

    def with_columns(self, values: Mapping[str, str], kind: ColumnType) -> "SourceTable":
        """With further columns at the end, each given by its name and its SQL."""
        added = (f", {sql} AS c{at}" for at, sql in enumerate(values.values(), len(self.names)))
        return replace(
            self,
            names=[*self.names, *values],
            types=[*self.types, *[kind] * len(values)],
            query=f"SELECT *{''.join(added)} FROM ({self.query})",
        )

    def without(self, names: Sequence[str]) -> "SourceTable":
        left = [position for position, name in enumerate(self.names) if name not in names]
        selected = "".join(f", c{old} AS c{new}" for new, old in enumerate(left))
        return replace(
            self,
            names=[self.names[position] for position in left],
            types=[self.types[position] for position in left],
            query=f"SELECT line, flaw{selected} FROM ({self.query})",
        )


def written_table(
    space: Workspace,
    origin: str,
    rows: Iterable[Row],
    columns: Mapping[str, ColumnType],
    unit: str = "line",
) -> SourceTable:
    """Of rows that Python has parsed. `columns` may grow as they come, and a row may stop short."""
    path, longest = space.new_file(), 100_000
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for line, cells, flaw in rows:
            # Whether the writer quotes a lone carriage return depends on Python's version.
            tidy = (cell.replace("\r", "\n") if type(cell) is str else cell for cell in cells)
            longest = max(longest, writer.writerow([line, flaw, *tidy]))
    kinds = [*columns.values()]
    types = {f"c{at}": "DOUBLE" if kind == "number" else "VARCHAR" for at, kind in enumerate(kinds)}
    source, parameters = csv_sql(path, {"line": "BIGINT", "flaw": "VARCHAR"} | types, longest)
    return SourceTable(
        origin, [*map(tidy_name, columns)], kinds, f"FROM {source}", parameters, unit
    )


def csv_sql(
    path: Path,
    types: Mapping[str, str],
    longest: int,
    delimiter: str = ",",
    options: str = "nullstr = ''",
) -> tuple[str, dict[str, object]]:
    """SQL and its parameters for a file in UTF-8 with line feeds, in which nothing is guessed.

    No row has more than `longest` characters. Buffers are sized by that, and small ones are faster.
    """
    size = 4 * min(longest, MAX_LINE) + 1024
    source = f"""read_csv(
        $path, columns = {dict(types)}, delim = $delimiter, quote = '"', escape = '"', {options},
        new_line = '\\n', header = false, auto_detect = false, null_padding = true,
        parallel = false, hive_partitioning = false, compression = 'none',
        max_line_size = {size}, buffer_size = {size + 64}
    )"""
    return source, {"path": literal_path(path), "delimiter": delimiter}


def require_width(origin: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"{origin} has {columns:,} columns, past the limit of {MAX_COLUMNS:,}")


def tidy_name(name: object) -> str:
    return unicodedata.normalize("NFC", str(name)).replace("\ufeff", "").strip()
