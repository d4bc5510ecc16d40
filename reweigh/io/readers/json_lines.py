"""JSON Lines, or one JSON array of objects, as a table with a column for each nested key."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

import numpy as np

from reweigh._support.labels import shown
from reweigh.io.duck import Workspace
from reweigh.io.readers.source_table import (
    ColumnType,
    Row,
    SourceTable,
    require_width,
    written_table,
)
from reweigh.io.readers.text import numbered_lines, numbered_pieces, opening_lines

_MAX_ARRAY_CHARACTERS = 200_000_000
# How a document starts: indented, as pandas writes it by default, or with its rows under a key.
_DOCUMENT = re.compile(r'\s*\{\s*($|"[^"]*":\s*(\{"0":|\[\s*\{)|"columns":\s*\[)')


class _Spelled(str):
    """A JSON number, kept as it was written."""


def json_table(space: Workspace, path: Path, encoding: str) -> SourceTable:
    decoder = json.JSONDecoder(parse_int=_Spelled, parse_float=_Spelled, parse_constant=_Spelled)
    if not (opening := opening_lines(path, encoding, 2)):
        raise ValueError(f"{path} is empty")
    if _DOCUMENT.match(opening[0]) and not any(line.startswith("{") for line in opening[1:]):
        raise ValueError(
            f"{path} is one JSON document, not JSON Lines. Write an object a line, one for each "
            "row, as pandas does with to_json(orient='records', lines=True)"
        )
    is_array = opening[0].startswith("[")
    lines = (entry for entry in numbered_lines(path, encoding) if entry[1].strip())
    records = (
        _array_records(path, encoding, decoder)
        if is_array
        else ((number, json_object(line, decoder)) for number, line in lines)
    )
    unit, broken = "record" if is_array else "line", ""
    positions: dict[str, int] = {}
    columns: dict[str, ColumnType] = {}

    def rows() -> Iterator[Row]:
        nonlocal broken
        for number, record in records:
            if isinstance(record, str):
                broken = broken or f"{path}, {unit} {number}: {record}"
                yield number, (), record
                continue
            cells: list[object] = [None] * len(positions)
            # An empty list has no items, but its column is not absent.
            empty = ((f"{key}.0", None) for key, value in record.items() if value == [])
            for name, value in chain(flattened(record), empty):
                if name not in positions:
                    positions[name], columns[name] = len(cells), "value"
                    cells.append(None)
                    require_width(f"{path}, by line {number},", len(cells))
                if type(value) is str:
                    columns[name] = "string"
                cells[positions[name]] = str(value).lower() if type(value) is bool else value
            yield number, cells, None

    table = written_table(space, str(path), rows(), columns, unit)
    if broken and not columns:
        raise ValueError(broken)
    return table


def json_object(line: str, decoder: json.JSONDecoder) -> dict[str, object] | str:
    """The object on a line, or else what is wrong with the line."""
    try:
        return _as_object(decoder.decode(line))
    except json.JSONDecodeError as error:
        return f"not valid JSON at character {min(error.pos + 1, len(line))} ({error.msg})"
    except (RecursionError, ValueError):
        return "the JSON is nested too deeply, or holds a number that is too long"


def flattened(record: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """`{"user": {"age": 3}, "x": [1, 2]}` has the columns `user.age`, `x.0` and `x.1`."""
    pending = [("", iter(record.items()))]
    while pending:
        prefix, items = pending[-1]
        for key, value in items:
            if isinstance(value, dict | list | tuple | np.ndarray):
                inner = value.items() if isinstance(value, dict) else enumerate(value)
                pending.append((f"{prefix}{key}.", iter(inner)))
                break
            if value is not None or not prefix:
                yield f"{prefix}{key}", value
        else:
            pending.pop()


def _as_object(value: object) -> dict[str, object] | str:
    if isinstance(value, dict):
        return value
    return f"a JSON object with a key for each column is needed, not {shown(str(value))}"


def _array_records(
    path: Path, encoding: str, decoder: json.JSONDecoder
) -> Iterator[tuple[int, dict[str, object] | str]]:
    pieces, size = [], 0
    for _, piece in numbered_pieces(path, encoding):
        pieces.append(piece)
        if (size := size + len(piece)) > _MAX_ARRAY_CHARACTERS:
            raise ValueError(
                f"{path} is one JSON array of more than {_MAX_ARRAY_CHARACTERS:,} characters. "
                "Write it with one object a line"
            )
    try:
        return enumerate(map(_as_object, decoder.decode("".join(pieces))), start=1)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {error.lineno}: not valid JSON at character {error.colno} ({error.msg})"
        ) from error
    except RecursionError as error:
        raise ValueError(f"{path}: the JSON is nested too deeply") from error
