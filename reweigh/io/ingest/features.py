"""A plain table as named columns, with no column set apart as action or reward."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from reweigh._support.validation import require_cells
from reweigh.data.columns import Columns
from reweigh.io.ingest.typed_table import Field, TypedTable
from reweigh.io.readers.source_table import Workspace, in_workspace
from reweigh.io.readers.sources import Source, as_sources, format_of, open_table


def read_columns(
    source: Source | Iterable[Source],
    *,
    categorical: Sequence[str] = (),
    text_if_present: Sequence[str] = (),
    decimal: str | None = None,
    encoding: str | None = None,
) -> Columns:
    """Every named column of a table file or a frame. Those in `categorical` keep their text."""
    return _columns(as_sources(source), categorical, text_if_present, decimal, encoding or "utf-8")


@in_workspace
def _columns(
    space: Workspace,
    sources: Sequence[Source],
    categorical: Sequence[str],
    text_if_present: Sequence[str],
    decimal: str | None,
    encoding: str,
) -> Columns:
    tables = []
    for item in sources:
        format_of(item, "table", encoding)
        tables.append(open_table(space, item, encoding, [*categorical, *text_if_present]))
    first = tables[0]
    present = [name for name in text_if_present if first.find(name) is not None]
    as_text = {first.names[first.require(name)] for name in (*categorical, *present)}
    names = [name for name in first.names if name and name not in {*first.indexes} - as_text]
    if not names:
        raise ValueError(f"{first.origin} has no header")
    fields = [Field(name, False if name in as_text else None) for name in names]
    cells = TypedTable(space, tables, fields, decimal=decimal, totals=True)
    for warning in cells.warnings:
        warnings.warn(warning, stacklevel=2)
    rows = cells.count()
    cells.require_rows(rows)
    require_cells(rows, len(names), first.origin)
    categories = cells.categories(names)
    matrix = np.concatenate([cells.matrix(chunk, names) for chunk in cells.chunks()])
    return Columns(matrix, names, categories)
