"""CSV and TSV as spreadsheets save them: find the header, and number and check the rows."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from reweigh._support.labels import name_key
from reweigh._support.wording import shown
from reweigh.formats.readers._source_table import SourceTable, Workspace, require_width, tidy_name
from reweigh.formats.readers._text import numbered_lines

_DELIMITERS = "\t;,|"  # in order of preference, since commas also occur inside numbers
_HEAD_LINES = 200


def delimited_table(
    space: Workspace, path: Path, encoding: str, expected: Collection[str], keep_empty_rows: bool
) -> SourceTable:
    """`expected` holds column names, by which the header is told from a title above it."""
    lines = numbered_lines(path, encoding)
    head = list(islice((entry for entry in lines if entry[1].strip()), _HEAD_LINES))
    if not head:
        raise ValueError(f"{path} is empty")
    delimiter, start = _find_header([line for _, line in head], expected)
    lines = numbered_lines(path, encoding)
    number, line = next(islice(lines, head[start][0] - 1, None))
    header = [tidy_name(cell) for cell in _record(path, number, line, lines, delimiter)]
    require_width(str(path), len(header))
    named = max((position + 1 for position, name in enumerate(header) if name), default=0)
    padding = f'{delimiter}" \t\n\xa0'
    with space.new_rows().writing(delimiter) as rows:
        write, header_line, widest = rows.file.write, line, 0
        for number, line in lines:
            if not line.strip(padding):
                separators = line.count(delimiter)
                if (
                    keep_empty_rows
                    and separators == len(header) - 1
                    and (separators or '"' in line)
                ):
                    rows.add(number)
            elif line == header_line:  # files joined end to end repeat it
                continue
            elif '"' not in line and line.count(delimiter) == named - 1:
                write(f"{number}{delimiter}{delimiter}{line.rstrip(chr(10))}\n")
                widest = widest or len(header)
            else:
                cells = _record(path, number, line, lines, delimiter)
                # Some programs end every row, but not the header, with a separator.
                widest = widest or max(len(cells), len(header))
                rows.add(number, cells[:named], _misfit(cells, header[:named], widest, delimiter))
    return rows.table(str(path), header[:named], ["cell"] * named)


def _record(
    path: Path, number: int, line: str, rest: Iterator[tuple[int, str]], delimiter: str
) -> list[str]:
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
    """The delimiter, and the first line that names the most of `expected`."""
    keys = {name_key(name) for name in expected}
    candidates = []
    for delimiter in _DELIMITERS:
        rows = [_split(line[: csv.field_size_limit()], delimiter) for line in lines]
        widths = Counter(len(row) for row in rows)
        usual = max(widths, key=lambda width: (widths[width], width))
        hits = [len(keys.intersection(map(name_key, row))) if keys else 0 for row in rows]
        start = hits.index(max(hits)) if max(hits) else _first_full_row(rows, usual)
        fitting = widths[len(rows[start])] if len(rows[start]) > 1 else 0
        if delimiter == "," and not max(hits) and re.fullmatch(r"-?\d+,\d+\s*", lines[start]):
            fitting = 0  # no header, but a single column with decimal commas
        candidates.append(((max(hits), fitting), delimiter, start))
    _, delimiter, start = max(candidates, key=lambda candidate: candidate[0])
    return delimiter, start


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
