"""CSV and TSV. DuckDB reads a regular file where it lies, and any other once it is tidied."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from reweigh._support.labels import name_key, shown
from reweigh.io.duck import literal_path
from reweigh.io.readers.source_table import (
    ColumnType,
    SourceTable,
    Workspace,
    require_width,
    tidy_name,
)
from reweigh.io.readers.text import byte_blocks, numbered_lines

_DELIMITERS = "\t;,|"  # in order of preference, since commas also occur inside numbers
_HEAD_LINES = 200
_PADDING = '" \t\n\r\xa0'
_KEY_COLUMNS = 8
_Lines = Iterator[tuple[int, str]]


def delimited_table(
    space: Workspace, path: Path, encoding: str, expected: Collection[str], keep_empty_rows: bool
) -> SourceTable:
    """`expected` holds column names, by which the header is told from a title above it."""
    file = _DelimitedFile.of(path, encoding, expected)
    if space.reads_in_place and file.names and codecs.lookup(encoding).name.startswith("utf-8"):
        untidy, false_numbers = _survey(path)
        if not untidy:
            return replace(file.in_place(expected), false_numbers=false_numbers)
    return file.tidied(space, keep_empty_rows)


@dataclass
class _DelimitedFile:
    path: Path
    encoding: str
    delimiter: str
    start: int  # the lines above the header
    header: list[str]  # as written

    @classmethod
    def of(cls, path: Path, encoding: str, expected: Collection[str]) -> "_DelimitedFile":
        head, filled = [], 0
        for _, line in numbered_lines(path, encoding):
            head.append(line)
            if (filled := filled + bool(line.strip())) == _HEAD_LINES:
                break
        if not filled:
            raise ValueError(f"{path} is empty")
        delimiter, start = _find_header(head, expected)
        lines = islice(numbered_lines(path, encoding), start, None)
        header = _record(path, *next(lines), lines, delimiter)
        require_width(str(path), len(header))
        return cls(path, encoding, delimiter, start, header)

    @property
    def names(self) -> list[str]:
        """Up to the last column that has one."""
        names = [*map(tidy_name, self.header)]
        return names[: max((at + 1 for at, name in enumerate(names) if name), default=0)]

    def in_place(self, expected: Collection[str]) -> SourceTable:
        """The query fails at any row that needs tidying. Its `line` counts rows, until located."""
        names, width, wanted = self.names, len(self.header), set(map(name_key, expected))
        later = sorted(range(1, len(names)), key=lambda at: name_key(names[at]) not in wanted)
        keys = [0, *later[:_KEY_COLUMNS]]
        is_header = " AND ".join(f"c{at} = $header{at}" for at in keys)
        padding = [0, *map(ord, self.delimiter + _PADDING)]
        looks_empty = " AND ".join(f"unicode(c{at}) IN {(-1, *padding)}" for at in keys)
        # Only the padding of a short row is NULL, and only a long row reaches the spare column.
        misfit = f"c{width - 1} IS NULL OR c{width} IS NOT NULL"
        misfit += "".join(f" OR c{at} != ''" for at in range(len(names), width))
        columns = ", ".join(f"c{at}: 'VARCHAR'" for at in range(width + 1))
        query = f"""
            SELECT line, NULL::VARCHAR AS flaw, {", ".join(f"c{at}" for at in range(len(names)))}
            FROM (
                SELECT row_number() OVER () - 1 AS line, * FROM read_csv(
                    $path, columns = {{{columns}}}, delim = $delimiter, quote = '"', escape = '"',
                    skip = {self.start}, header = false, auto_detect = false, parallel = false,
                    null_padding = true, nullstr = chr(10), allow_quoted_nulls = false,
                    hive_partitioning = false, compression = $compression,
                    max_line_size = 1000000, buffer_size = 4000000
                )
            )
            WHERE CASE WHEN line = 0 THEN CASE WHEN {is_header} THEN false ELSE error('') END
                WHEN {misfit} OR ({is_header}) OR ({looks_empty}) THEN error('') ELSE true END
        """
        parameters = {f"header{at}": self.header[at] for at in keys} | {
            "path": literal_path(self.path),
            "delimiter": self.delimiter,
            "compression": "gzip" if self.path.suffix.lower() == ".gz" else "none",
        }
        types: list[ColumnType] = ["cell"] * len(names)
        return SourceTable(str(self.path), names, types, query, parameters, locate=self._locate)

    def tidied(self, space: Workspace, keep_empty_rows: bool) -> SourceTable:
        """Without empty rows and repeated headers, and with a flaw for a row of the wrong width."""
        names, delimiter, lines = self.names, self.delimiter, self._lines()
        number, header_line = next(lines)
        _record(self.path, number, header_line, lines, delimiter)
        with space.new_rows().writing(delimiter) as rows:
            write, padding, widest = rows.file.write, delimiter + _PADDING, 0
            for number, line in lines:
                separators = line.count(delimiter)
                if not line.strip(padding):
                    is_row = separators == len(self.header) - 1 and (separators or '"' in line)
                    if keep_empty_rows and is_row:
                        rows.add(number)
                elif '"' not in line and separators == len(names) - 1:
                    if line != header_line:  # files joined end to end repeat it
                        write(f"{number}{delimiter}{delimiter}{line.rstrip(chr(10))}\n")
                        widest = widest or len(self.header)
                elif (cells := _record(self.path, number, line, lines, delimiter)) != self.header:
                    # Some programs end every row, but not the header, with a separator.
                    widest = widest or max(len(cells), len(self.header))
                    rows.add(number, cells[: len(names)], _misfit(cells, names, widest, delimiter))
        return rows.table(str(self.path), names, ["cell"] * len(names))

    def _lines(self) -> _Lines:
        return islice(numbered_lines(self.path, self.encoding), self.start, None)

    def _locate(self, row: int) -> tuple[str, int]:
        lines = self._lines()
        for before, (number, line) in enumerate(entry for entry in lines if entry[1] != "\n"):
            if before == row:
                break
            if '"' in line:
                _record(self.path, number, line, lines, self.delimiter)
        return str(self.path), number


def _survey(path: Path) -> tuple[bool, bool]:
    """Whether the file has what DuckDB would split wrongly, and what it would take for numbers.

    The first are spaces before a quote and inner byte-order marks, the second 18_25 and +-1.
    """
    false_numbers = False
    for number, block in enumerate(byte_blocks(path)):
        # Looking for one byte is ten times as fast as looking for a pattern.
        if b'"' in block and re.search(rb'"(?<=[ "] ")', block):
            return True, True
        if not block.isascii() and block.find(codecs.BOM_UTF8, not number) >= 0:
            return True, True
        false_numbers = false_numbers or bool(
            (b"_" in block and re.search(rb"_(?<=[0-9.]_)", block))
            or (b"+" in block and re.search(rb"\+-", block))
        )
    return False, false_numbers


def _record(path: Path, number: int, line: str, rest: _Lines, delimiter: str) -> list[str]:
    """The cells of the row that starts with `line`. A quoted line break takes lines from `rest`."""
    try:
        if line.count('"') % 2 == 0:
            cells = _split(line, delimiter)
            if not cells[-1].endswith("\n"):
                return cells
        following = chain([line], (text for _, text in rest))
        return next(csv.reader(following, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {number}: a quote is opened and not properly closed, or a cell is "
            f"too long ({error})"
        ) from error


def _split(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.rstrip("\n").split(delimiter)
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _misfit(cells: list[str], names: list[str], widest: int, delimiter: str) -> str | None:
    counts = f"the row has {len(cells)} cells, but the header has {len(names)}"
    if len(cells) < len(names):
        return (
            f"{counts}, so column {names[len(cells)]!r} is missing: {shown(delimiter.join(cells))}"
        )
    if len(cells) > widest or any(cell.strip() for cell in cells[len(names) :]):
        return (
            f"{counts}, so there is more after column {names[-1]!r}. A cell that holds "
            f"{delimiter!r} must be in quotes"
        )
    return None


def _find_header(lines: Sequence[str], expected: Collection[str]) -> tuple[str, int]:
    """The delimiter, and the first row that names the most of `expected`, by its line from 0."""
    keys = {name_key(name) for name in expected}
    candidates = []
    for delimiter in _DELIMITERS:
        starts, rows = zip(*_opening_rows(lines, delimiter), strict=True)
        widths = Counter(len(row) for row in rows)
        usual = max(widths, key=lambda width: (widths[width], width))
        hits = [len(keys.intersection(map(name_key, row))) if keys else 0 for row in rows]
        start = hits.index(max(hits)) if max(hits) else _first_full_row(rows, usual)
        fitting = widths[len(rows[start])] if len(rows[start]) > 1 else 0
        if (
            delimiter == ","
            and not max(hits)
            and re.fullmatch(r"-?\d+,\d+\s*", lines[starts[start]])
        ):
            fitting = 0  # no header, but a single column with decimal commas
        candidates.append(((max(hits), fitting), delimiter, starts[start]))
    _, delimiter, start = max(candidates, key=lambda candidate: candidate[0])
    return delimiter, start


def _opening_rows(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its first line. A title's quote need not be closed."""
    start = 0
    while start < len(lines):
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells, length = next(reader), reader.line_num
        except csv.Error:
            cells, length = _split(lines[start][: csv.field_size_limit()], delimiter), 1
        if lines[start].strip():
            yield start, cells
        start += length


def _first_full_row(rows: Sequence[list[str]], usual: int) -> int:
    """Titles, even if padded with separators, fill fewer cells than a header does."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    most = max(count for row, count in zip(rows, filled, strict=True) if len(row) == usual)
    # A row index has no name.
    return next(
        index
        for index, row in enumerate(rows)
        if filled[index] + (filled[index] > 1 and not row[0].strip()) >= most
    )
