"""From whatever the user hands over to tables."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias, cast

import numpy as np

from reweigh._support.files import PathLike
from reweigh.data.columns import Columns
from reweigh.data.log import BanditLog
from reweigh.data.table import Frame
from reweigh.io.duck import Workspace
from reweigh.io.readers.delimited import delimited_table
from reweigh.io.readers.frames import dict_table, memory_table
from reweigh.io.readers.json_lines import json_table
from reweigh.io.readers.parquet import is_parquet, parquet_table
from reweigh.io.readers.source_table import SourceTable
from reweigh.io.readers.text import opening_lines
from reweigh.io.readers.vw_examples import is_vw_json, is_vw_text
from reweigh.io.readers.workbooks import DATA_SETS, WORKBOOKS, data_set_table, workbook_table

Source: TypeAlias = (
    PathLike | BanditLog | Columns | Frame | Mapping[str, object] | Sequence[Mapping[str, object]]
)
"""One table: a file or a folder, a log, a frame, a dict of columns or a list of rows."""

FORMATS = ("table", "vw", "dsjson")
_ARCHIVES = (".zip", ".bz2", ".xz", ".zst", ".7z", ".tar", ".tgz")


def as_sources(source: Source | Iterable[Source]) -> list[Source]:
    """Each source in turn, with paths as Path. A list of dicts is one table's rows."""
    several = isinstance(source, list | tuple | Iterator)
    sources = list(cast(Iterable[Source], source)) if several else [cast(Source, source)]
    if not sources:
        raise ValueError("no files were given")
    rows = [item for item in sources if isinstance(item, Mapping)]
    if several and len(rows) == len(sources) and not _holds_columns(rows[0]):
        return [rows]
    return [Path(item) if isinstance(item, str | os.PathLike) else item for item in sources]


def refuse_files_given_twice(sources: Sequence[Source]) -> None:
    paths = [source.resolve() for source in sources if isinstance(source, Path)]
    given = Counter(paths)
    for twice in (p for p in paths if given[p] > 1 or not given.keys().isdisjoint(p.parents)):
        raise ValueError(f"{twice} is given twice, which would count each of its rows twice")


def _holds_columns(item: Mapping[str, object]) -> bool:
    return "n_rounds" in item or all(np.asarray(value, object).ndim for value in item.values())


def format_of(source: Source, given: str | None, encoding: str) -> str:
    if given not in (None, *FORMATS):
        raise ValueError(f"the format must be one of {', '.join(FORMATS)}, not {given!r}")
    if not isinstance(source, Path):
        if given not in (None, "table"):
            raise ValueError(
                f"the format {given!r} is for files, not for a {type(source).__name__}"
            )
        return "table"
    _require_file(source)
    if given is not None:
        return given
    if _suffix(source) in (".csv", ".tsv", *WORKBOOKS, *DATA_SETS) or is_parquet(source):
        return "table"
    head = opening_lines(source, encoding, 20)
    if is_vw_json(head):
        return "dsjson"
    return "vw" if _suffix(source) in (".vw", ".ldf") or is_vw_text(head) else "table"


def open_table(
    space: Workspace,
    source: Source,
    encoding: str,
    expected: Collection[str] = (),
    *,
    origin: str = "the table",
    keep_empty_rows: bool = False,
    root: Path | None = None,
) -> SourceTable:
    """`expected` names columns, to find a header by. `origin` is what messages call a frame.

    `root` is the folder that holds all of a log's files. A further format needs one function, which
    hands a frame to `memory_table` or parsed rows to `written_table`.
    """
    if isinstance(source, Mapping):
        return dict_table(space, source, origin, expected)
    if not isinstance(source, Path):
        return memory_table(space, source, origin)
    _require_file(source)
    if is_parquet(source):
        return parquet_table(space, source, expected, root)
    if _suffix(source) in WORKBOOKS:
        return workbook_table(space, source, expected, keep_empty_rows)
    if _suffix(source) in DATA_SETS:
        return data_set_table(space, source)
    opening = "".join(opening_lines(source, encoding, 1))
    if re.match(r'\{\s*"|\[\s*(\{|$)', opening) or _suffix(source) in (
        ".json",
        ".jsonl",
        ".ndjson",
    ):
        return json_table(space, source, encoding)
    return delimited_table(space, source, encoding, expected, keep_empty_rows)


def _require_file(path: Path) -> None:
    if path.is_dir():
        return
    if not path.exists():
        raise ValueError(f"there is no file {path}")
    if not path.is_file() or not os.access(path, os.R_OK):
        raise ValueError(f"{path} is not a regular file that can be read")
    if _suffix(path) == ".numbers":
        raise ValueError(f"{path} is a workbook of Numbers: export it for Excel, and read that")
    if _suffix(path) in _ARCHIVES:
        raise ValueError(f"{path} is an archive: unpack it first. Only .gz is read as it is")
    if _suffix(path) in (".feather", ".arrow"):
        raise ValueError(f"{path} is an Arrow file: save it as Parquet, or pass it as a data frame")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
