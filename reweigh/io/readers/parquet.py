"""Any tool's Parquet file, or folder of them, as a table with a column for each nested field."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import cast
from urllib.parse import unquote

import duckdb
from duckdb.sqltypes import DuckDBPyType

from reweigh._support.labels import listed, name_key
from reweigh.io.duck import Workspace, literal_path
from reweigh.io.readers.parquet_files import LINE, SOURCE, WANTED, ParquetFiles
from reweigh.io.readers.source_table import ColumnType, SourceTable, require_width, tidy_name

_Column = tuple[str, str, ColumnType]  # with SQL for its value
_Field = tuple[str, DuckDBPyType]
_NUMBERS = {"float", "double", "decimal"} | {
    sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint")
}
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_TIME_NAME = re.compile(r"(?i)(^|_)(year|month|week|day|date|dt|ds|hour|time|timestamp)(_|$)")
_VERSIONED = ("_delta_log", ".hoodie", "metadata/*.metadata.json")


def is_parquet(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() in (".parquet", ".pq"):
        return True
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15"


def parquet_files(folder: Path) -> list[Path]:
    """A data set's files, with part-2 before part-10. Names that start with _ or . are no data."""
    if any(next(folder.glob(pattern), None) for pattern in _VERSIONED):
        raise ValueError(
            f"{folder} is a Delta, Hudi or Iceberg table, whose files include rows that were "
            "deleted or replaced. Export it as plain Parquet, or pass it as a data frame"
        )
    files = []
    for path in filter(Path.is_file, folder.rglob("*")):
        hidden = [p for p in path.relative_to(folder).parts if p[0] in "_." and "=" not in p]
        if not hidden:
            files.append(path)
        elif hidden == [path.name] and path.match("_*.parquet"):
            raise ValueError(
                f"{path} may be a part of the table, or may have been set aside by its leading "
                "underscore. Rename it, or move it out of the folder"
            )
    if not files or (others := [path.name for path in files if not is_parquet(path)]):
        found = f"also holds {listed(others, 3)}" if files else "is empty"
        raise ValueError(
            f"{folder} is a folder, and {found}. Only a folder of Parquet files is read as one "
            "table: name the files in it"
        )
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def parquet_table(
    space: Workspace, path: Path, expected: Collection[str] = (), root: Path | None = None
) -> SourceTable:
    """A folder such as `country=FR` is a column if it is below `root`, or named in `expected`."""
    files = parquet_files(path) if path.is_dir() else [path]
    parameters: dict[str, object] = {"files": [*map(literal_path, files)]}
    try:
        described = space.database.execute(f"FROM {SOURCE} LIMIT 0", parameters).description
        aliases = ", ".join(f"p{position}" for position in range(len(described)))
        source = f"{SOURCE} AS file({aliases})"
        categoricals, indexes = _pandas_hints(space.database, files[0])
        twins = _names_alike_but_for_case(space.database, path, parameters["files"])

        def leaves(name: str, value: str, kind: DuckDBPyType) -> Iterator[_Column]:
            if kind.id == "struct":
                for index, (key, child) in enumerate(_as_written(_children(kind), twins), start=1):
                    yield from leaves(
                        f"{name}.{key}", f"struct_extract_at({value}, {index})", child
                    )
            elif kind.id == "list":
                query = f"SELECT greatest(max(len({value})), 1) FROM {source}"
                [(longest,)] = space.database.execute(query, parameters).fetchall()
                require_width(str(path), longest)
                for index in range(longest):
                    yield from leaves(
                        f"{name}.{index}", f"{value}[{index + 1}]", _children(kind)[0][1]
                    )
            elif name in categoricals and kind.id in _NUMBERS:
                yield name, rf"regexp_replace({value}::VARCHAR, '\.0$', '')", "category"
            elif kind.id in _NUMBERS or kind.id == "boolean":
                yield name, value, "boolean" if kind.id == "boolean" else "number"
            else:
                yield name, f"{value}::VARCHAR", "category" if name in categoricals else "string"

        columns = [
            leaf
            for position, (name, kind) in enumerate(_as_written([d[:2] for d in described], twins))
            for leaf in leaves(name, f"p{position}", kind)
        ]
    except duckdb.Error as error:
        raise ValueError(f"{path} is not readable Parquet: {str(error).splitlines()[0]}") from error
    own = {name_key(name) for name, _, _ in columns}
    folders, by_file = _partitions(files, root or path, expected), {}
    for name, values in folders.items():
        if name_key(name) not in own:
            by_file[key := f"partition{len(columns)}"] = values
            value = f"(${key}::VARCHAR[])[file_index::BIGINT + 1]"
            columns.append((name, value, "category" if name in categoricals else "cell"))
    selected = "".join(f", {value} AS c{index}" for index, (_, value, _) in enumerate(columns))
    data = ParquetFiles(space.database, files, by_file)
    return SourceTable(
        str(path),
        # pandas saves an index without a name under such a one.
        ["" if name.startswith("__index_level_") else tidy_name(name) for name, _, _ in columns],
        [kind for _, _, kind in columns],
        f"SELECT {LINE} AS line, NULL::VARCHAR AS flaw{selected} FROM {source} WHERE {WANTED}",
        data.parameters(0, len(data)),
        unit="row",
        indexes=set(map(tidy_name, indexes)),
        locate=data.rows.locate,
        files=data,
        grouped_by=[name for name in folders if not _TIME_NAME.search(name)],
    )


def _names_alike_but_for_case(
    database: duckdb.DuckDBPyConnection, path: Path, files: object
) -> list[list[str]]:
    """The names of the table's columns, and of each struct's fields, where two are that alike."""
    query = (
        "SELECT DISTINCT list((name, coalesce(num_children, 0)) ORDER BY column_id) "
        "FROM parquet_schema(?) GROUP BY file_name"
    )
    schemas, found = database.execute(query, [files]).fetchall(), []

    def siblings(nodes: Iterator[tuple[str, int]], count: int) -> None:
        names = []
        for name, children in islice(nodes, count):
            names.append(name)
            siblings(nodes, children)
        if len({name.lower() for name in names}) < len(names):
            found.append(names)

    for (schema,) in schemas:
        siblings(iter(schema), 1)
    if found and len(schemas) > 1:
        keys = [name.lower() for name in found[0]]
        alike = [name for name in found[0] if keys.count(name.lower()) > 1]
        raise ValueError(
            f"{path}: the files differ in their columns, and in a folder {listed(alike)} cannot "
            "be told apart. Name the files in it"
        )
    return found


def _as_written(read: list[_Field], twins: list[list[str]]) -> list[_Field]:
    """DuckDB knows no case in names, and calls an `Age` that follows `age` by the name `Age_1`."""
    names, kinds = zip(*read, strict=True)
    fitting = (t for t in twins if len(t) == len(read) and all(map(str.startswith, names, t)))
    return [*zip(next(fitting, names), kinds, strict=True)]


def _partitions(
    files: list[Path], root: Path, expected: Collection[str]
) -> dict[str, list[str | None]]:
    """Each file's value of each column that folders' names hold."""
    wanted, depth = set(map(name_key, expected)), len(root.absolute().parts)
    columns: dict[str, list[str | None]] = {}
    for index, file in enumerate(files):
        for level, folder in enumerate(file.absolute().parent.parts):
            name, equals, value = map(unquote, folder.partition("="))
            if name and equals and (level >= depth or name_key(name) in wanted):
                values = columns.setdefault(name, [None] * len(files))
                values[index] = None if value == _NO_VALUE else value
    return columns


def _pandas_hints(database: duckdb.DuckDBPyConnection, file: Path) -> tuple[set[str], set[str]]:
    """The columns that were categoricals in the frame, and those that were its index."""
    query = "SELECT value FROM parquet_kv_metadata(?) WHERE key = 'pandas'"
    try:
        [(text,)] = database.execute(query, [literal_path(file)]).fetchall()
        frame = json.loads(text)
        return (
            {c["field_name"] for c in frame["columns"] if c["pandas_type"] == "categorical"},
            {name for name in frame["index_columns"] if isinstance(name, str)},
        )
    except (ValueError, LookupError, TypeError):  # the file is not from pandas
        return set(), set()


def _children(kind: DuckDBPyType) -> list[_Field]:
    return cast(list[_Field], kind.children)
