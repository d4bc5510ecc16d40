"""The files of one Parquet table, and the SQL that reads any stretch of their rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import duckdb

from reweigh._support.files import file_stamp
from reweigh.data.rounds import FileRows
from reweigh.io.duck import literal_path

SOURCE = "read_parquet($files, hive_partitioning = false, union_by_name = true)"
LINE = "($starts::BIGINT[])[file_index::BIGINT + 1] + file_row_number"
WANTED = (
    "file_index >= $unread AND file_row_number >= $low AND file_row_number < $high "
    "AND line >= $start AND line < $stop"
)
_SCHEMAS = """
    SELECT file_name, hash(list(own ORDER BY own.column_id)) FROM (
        SELECT file_name, struct_pack(*COLUMNS(* EXCLUDE (file_name))) AS own FROM parquet_schema(?)
    ) GROUP BY file_name
"""


class ParquetFiles:
    """Its length is that of the table. `by_file` are further parameters, with a value a file."""

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        files: Sequence[Path],
        by_file: Mapping[str, Sequence[str | None]],
    ) -> None:
        self._paths, self._by_file = [path.absolute() for path in files], by_file
        self._stamps, names = [*map(file_stamp, files)], [[*map(literal_path, files)]]
        sizes = database.execute("SELECT num_rows FROM parquet_file_metadata(?)", names).fetchall()
        self.rows = FileRows([*map(str, files)], [0, *accumulate(size for (size,) in sizes)])
        schemas = dict(database.execute(_SCHEMAS, names).fetchall() if files[1:] else ())
        firsts: dict[int | None, int] = {}
        for index, path in enumerate(self._paths):
            firsts.setdefault(schemas.get(str(path), index), index)
        # Listed before a stretch's own files, these give it the whole table's columns and types.
        self._models = [*firsts.values()]

    def __len__(self) -> int:
        return self.rows.starts[-1]

    def parameters(self, start: int, stop: int) -> dict[str, object]:
        """For a query of `SOURCE` that gives those rows."""
        starts = self.rows.starts
        own = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
        listed = [*self._models, *own]
        for index in listed:
            if file_stamp(self._paths[index]) != self._stamps[index]:
                raise ValueError(f"{self.rows.names[index]} has changed since it was first read")
        low, high = (row - starts[own[0]] for row in (start, stop)) if len(own) == 1 else (0, stop)
        return {
            "files": [literal_path(self._paths[index]) for index in listed],
            "starts": [starts[index] for index in listed],
            **{"unread": len(self._models), "low": low, "high": high, "start": start, "stop": stop},
            **{key: [values[index] for index in listed] for key, values in self._by_file.items()},
        }
