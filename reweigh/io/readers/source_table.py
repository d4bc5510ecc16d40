"""What every kind of source becomes: a query over named columns, whose rows know their place."""

import csv
import difflib
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path
from typing import Concatenate, Literal, ParamSpec, TextIO, TypeVar

import duckdb

from reweigh._support.files import scratch_folder
from reweigh._support.labels import Label, listed, name_key
from reweigh.data.candidates import Catalogue
from reweigh.io.duck import connect, literal_path

MAX_COLUMNS = 5_000
MAX_LINE = 16_000_000  # characters
CATALOGUE_ROWS = "(candidates)"  # a column that lists each round's rows of the table's `catalogue`
_P = ParamSpec("_P")
_Result = TypeVar("_Result")

# A "cell" is text that may spell anything, and a "string" is text that its source called text.
# A "value" is text that a program made of something else, so its decimal mark is a point.
ColumnType = Literal["cell", "string", "value", "category", "number", "boolean"]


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
    catalogue: Catalogue | None = None  # where the format itself has features of actions

    def __post_init__(self) -> None:
        require_width(self.origin, len(self.names))
        self._by_key: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            self._by_key.setdefault(name_key(name), []).append(position)

    def place(self, line: int, name: str | None = None) -> str:
        origin, number = self.locate(line) if self.locate else (self.origin, line)
        return f"{origin}, {self.unit} {number}" + (f", column {name!r}" if name else "")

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

    def with_columns(self, values: Mapping[str, str], kind: ColumnType) -> "SourceTable":
        """With further columns at the end, each given by its name and its SQL."""
        added = (f"{sql} AS c{at}" for at, sql in enumerate(values.values(), len(self.names)))
        return replace(
            self,
            names=[*self.names, *values],
            types=[*self.types, *[kind] * len(values)],
            query=f"SELECT *, {', '.join(added)} FROM ({self.query})",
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


class Workspace:
    """A database and a folder that last as long as one read."""

    def __init__(self, database: duckdb.DuckDBPyConnection, folder: Path, in_place: bool) -> None:
        self.database, self._folder, self._names = database, folder, 0
        self.reads_in_place = in_place  # whether DuckDB is given users' text files as they are

    def new_name(self) -> str:
        self._names += 1
        return f"source{self._names}"

    def new_rows(self) -> "RowFile":
        return RowFile(self._folder / f"{self.new_name()}.csv")


def in_workspace(read: Callable[Concatenate[Workspace, _P], _Result]) -> Callable[_P, _Result]:
    """Give `read` a workspace. If a file turns out to need tidying, `read` is run once more."""

    def run(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        with suppress(duckdb.Error), _workspace(in_place=True) as space:
            return read(space, *args, **kwargs)
        try:
            with _workspace(in_place=False) as space:
                return read(space, *args, **kwargs)
        except (duckdb.IOException, duckdb.InvalidInputException, duckdb.DataError) as error:
            raise ValueError(f"the table cannot be read: {str(error).splitlines()[0]}") from error
        except duckdb.OutOfMemoryException as error:
            raise ValueError(
                f"the table is too large to read: {str(error).splitlines()[0]}"
            ) from error

    return wraps(read)(run)


@contextmanager
def _workspace(in_place: bool) -> Iterator[Workspace]:
    """Past its memory limit, DuckDB moves what it holds to the folder."""
    with (
        scratch_folder() as folder,
        connect(temp_directory=str(folder), memory_limit="300MB", threads=1) as database,
    ):
        database.execute("SET TimeZone = 'UTC'")
        # Prefetching holds a whole row group, which pandas makes a million rows long.
        database.execute("SET disable_parquet_prefetching = true")
        yield Workspace(database, folder, in_place)


class RowFile:
    """A regular CSV file whose rows start with their line in the user's file, and their flaw."""

    file: TextIO

    def __init__(self, path: Path) -> None:
        self._path, self._delimiter = path, ","

    @contextmanager
    def writing(self, delimiter: str = ",") -> Iterator["RowFile"]:
        self._delimiter = delimiter
        with self._path.open("w", encoding="utf-8", errors="replace", newline="") as self.file:
            self._writer = csv.writer(self.file, delimiter=delimiter, lineterminator="\n")
            yield self

    def add(self, line: int, cells: Iterable[object] = (), flaw: str | None = None) -> None:
        # Whether the writer quotes a lone carriage return depends on Python's version.
        tidy = (cell.replace("\r", "\n") if type(cell) is str else cell for cell in cells)
        self._writer.writerow([line, flaw, *tidy])

    def table(
        self, origin: str, names: list[str], types: list[ColumnType], unit: str = "line"
    ) -> SourceTable:
        columns = "".join(
            f", c{position}: '{'DOUBLE' if kind == 'number' else 'VARCHAR'}'"
            for position, kind in enumerate(types)
        )
        query = (
            f"FROM read_csv($path, columns = {{line: 'BIGINT', flaw: 'VARCHAR'{columns}}}, "
            "delim = $delimiter, quote = '\"', escape = '\"', new_line = '\\n', header = false, "
            "auto_detect = false, null_padding = true, parallel = false, "
            f"hive_partitioning = false, max_line_size = {MAX_LINE}, buffer_size = {MAX_LINE + 64})"
        )
        parameters = {"path": literal_path(self._path), "delimiter": self._delimiter}
        return SourceTable(origin, names, types, query, parameters, unit)


def require_width(origin: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"{origin} has {columns:,} columns, past the limit of {MAX_COLUMNS:,}")


def tidy_name(name: object) -> str:
    return unicodedata.normalize("NFC", str(name)).replace("\ufeff", "").strip()
