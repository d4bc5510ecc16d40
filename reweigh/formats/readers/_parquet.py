"""Any tool's Parquet file as a table, with a column for each nested field."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast

import duckdb
from duckdb.sqltypes import DuckDBPyType

from reweigh.formats._duck import literal_path
from reweigh.formats.readers._source_table import (
    ColumnType,
    SourceTable,
    Workspace,
    require_width,
    tidy_name,
)

_SOURCE = "read_parquet($path, hive_partitioning = false)"
_NUMBERS = {"float", "double", "decimal"} | {
    sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint")
}


def parquet_table(space: Workspace, path: Path) -> SourceTable:
    parameters = {"path": literal_path(path)}
    try:
        described = space.database.execute(f"FROM {_SOURCE} LIMIT 0", parameters).description
        aliases = ", ".join(f"p{position}" for position in range(len(described)))
        source = f"{_SOURCE} AS file({aliases})"

        def leaves(
            name: str, value: str, kind: DuckDBPyType
        ) -> Iterator[tuple[str, str, ColumnType]]:
            if kind.id == "struct":
                for index, (key, child) in enumerate(_children(kind), start=1):
                    yield from leaves(
                        f"{name}.{key}", f"struct_extract_at({value}, {index})", child
                    )
            elif kind.id == "list":
                query = f"SELECT coalesce(max(len({value})), 0) FROM {source}"
                [(longest,)] = space.database.execute(query, parameters).fetchall()
                require_width(str(path), longest)
                for index in range(longest):
                    yield from leaves(
                        f"{name}.{index}", f"{value}[{index + 1}]", _children(kind)[0][1]
                    )
            elif kind.id in _NUMBERS or kind.id == "boolean":
                yield name, value, "boolean" if kind.id == "boolean" else "number"
            else:
                yield name, f"{value}::VARCHAR", "string"

        columns = [
            leaf
            for position, (name, kind, *_) in enumerate(described)
            for leaf in leaves(name, f"p{position}", kind)
        ]
    except duckdb.Error as error:
        raise ValueError(f"{path} is not readable Parquet: {str(error).splitlines()[0]}") from error
    selected = "".join(f", {value} AS c{index}" for index, (_, value, _) in enumerate(columns))
    return SourceTable(
        str(path),
        # pandas saves its index under such a name.
        ["" if name.startswith("__index_level_") else tidy_name(name) for name, _, _ in columns],
        [kind for _, _, kind in columns],
        f"SELECT row_number() OVER () - 1 AS line, NULL::VARCHAR AS flaw{selected} FROM {source}",
        parameters,
        unit="row",
    )


def _children(kind: DuckDBPyType) -> list[tuple[str, DuckDBPyType]]:
    return cast(list[tuple[str, DuckDBPyType]], kind.children)
