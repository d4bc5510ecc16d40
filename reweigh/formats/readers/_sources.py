"""From whatever the user hands over to tables."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeAlias, cast

import numpy as np

from reweigh._core.columns import Columns, Frame
from reweigh._core.log import BanditLog
from reweigh._support.files import PathLike
from reweigh.formats.readers._delimited import delimited_table
from reweigh.formats.readers._frames import is_obp, memory_table, obp_table
from reweigh.formats.readers._json_lines import json_table
from reweigh.formats.readers._parquet import parquet_table
from reweigh.formats.readers._source_table import SourceTable, Workspace
from reweigh.formats.readers._text import numbered_lines

Source: TypeAlias = (
    PathLike | BanditLog | Columns | Frame | Mapping[str, object] | Sequence[Mapping[str, object]]
)
"""One table: a file, a log, a frame, a dict of columns or a list of rows."""

FORMATS = ("table", "vw", "dsjson")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_ARCHIVES = (".zip", ".bz2", ".xz", ".zst", ".7z", ".tar", ".tgz")
_VW_LINE = re.compile(r"\s*(shared\b[^|,;]*|\d+:[^\s:|]+:[^\s:|]+[^|,;]*|)\|[^|](.*[^|])?$")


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
    if len(set(paths)) < len(paths):
        twice = next(path for path in paths if paths.count(path) > 1)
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
    if _suffix(source) in (".csv", ".tsv") or _is_parquet(source):
        return "table"
    head = _head(source, encoding)
    if any(line.startswith("{") and re.search(r'"(_label\w+|_multi)"\s*:', line) for line in head):
        return "dsjson"
    is_vw = _suffix(source) in (".vw", ".ldf") or 2 * sum(
        bool(_VW_LINE.match(line)) for line in head
    ) > len(head)
    return "vw" if is_vw else "table"


def open_table(
    space: Workspace,
    source: Source,
    encoding: str,
    expected: Collection[str] = (),
    *,
    origin: str = "the table",
    keep_empty_rows: bool = False,
) -> SourceTable:
    """`expected` names columns, to find a header by. `origin` is what messages call a frame."""
    if not isinstance(source, Path):
        if isinstance(source, Mapping) and is_obp(source):
            return obp_table(space, dict(source), origin)
        return memory_table(space, source, origin)
    if _is_parquet(source):
        return parquet_table(space, source)
    opens_as_json = any(
        re.match(r'\{\s*"|\[\s*(\{|$)', line) for line in _head(source, encoding)[:1]
    )
    if opens_as_json or _suffix(source) in (".json", ".jsonl", ".ndjson"):
        return json_table(space, source, encoding)
    return delimited_table(space, source, encoding, expected, keep_empty_rows)


def _require_file(path: Path) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder: name the files in it")
    if not path.exists():
        raise ValueError(f"there is no file {path}")
    if not path.is_file() or not os.access(path, os.R_OK):
        raise ValueError(f"{path} is not a regular file that can be read")
    if _suffix(path) in _SPREADSHEETS:
        raise ValueError(f"{path} is a workbook: save the sheet as CSV (UTF-8), and read that")
    if _suffix(path) in _ARCHIVES:
        raise ValueError(f"{path} is an archive: unpack it first. Only .gz is read as it is")
    if _suffix(path) in (".feather", ".arrow"):
        raise ValueError(f"{path} is an Arrow file: save it as Parquet, or pass it as a data frame")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15" or path.suffix.lower() in (".parquet", ".pq")


def _head(path: Path, encoding: str) -> list[str]:
    return list(
        islice(filter(None, (line.strip() for _, line in numbered_lines(path, encoding))), 20)
    )
