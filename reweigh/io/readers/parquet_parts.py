"""Cutting tables of Parquet files into parts, which any process can read by itself."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from reweigh._support.spreading import is_on_cluster
from reweigh.data.rounds import FileRows
from reweigh.io.readers.source_table import SourceTable

_MOST_ROWS, _MOST_CELLS = 2**19, 8_000_000  # of a part
_FEWEST_PARTS = 4  # that are worth starting processes for
_ON_A_CLUSTER, _FEWEST_ROWS = 16, 1000


class TablePart(NamedTuple):
    """Rows of some tables, which are numbered end to end."""

    start: int
    stop: int


def parts_of(tables: Sequence[SourceTable], columns: int, texts: int = 0) -> list[TablePart]:
    """Whole files where they are short. None at all, if the tables are better read as they are.

    If each part must go through so many `texts` of the whole table, shorter parts would not pay.
    """
    if not all(table.files and "files" in table.parameters for table in tables):
        return []
    ends, most = file_rows(tables).starts, min(_MOST_ROWS, _MOST_CELLS // columns)
    if is_on_cluster():
        most = min(most, max(ends[-1] // _ON_A_CLUSTER, _FEWEST_ROWS, texts))
    elif ends[-1] <= _FEWEST_PARTS * _MOST_ROWS:
        return []
    edges = [0]
    for start, stop in pairwise(ends):
        if stop - edges[-1] > most:
            count = -(-(stop - start) // most)
            edges += [start + (stop - start) * n // count for n in range(count)]
            edges += [stop] * (count > 1)
    return [TablePart(*each) for each in pairwise(sorted({*edges, ends[-1]}))]


def cut_tables(tables: Sequence[SourceTable], part: TablePart) -> list[SourceTable]:
    """With only those rows, which keep their places."""
    cut, first = [], 0
    for table in tables:
        assert table.files is not None
        start, stop = max(part.start - first, 0), min(part.stop - first, len(table.files))
        if start < stop:
            own = table.files.parameters(start, stop)
            cut.append(replace(table, parameters={**table.parameters, **own}))
        first += len(table.files)
    return cut


def file_rows(tables: Sequence[SourceTable]) -> FileRows:
    """Of tables that are all of Parquet files."""
    own = [table.files.rows for table in tables if table.files is not None]
    sizes = (stop - start for each in own for start, stop in pairwise(each.starts))
    return FileRows([name for each in own for name in each.names], [0, *accumulate(sizes)])
