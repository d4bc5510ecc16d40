"""CSV and TSV. Python finds the header and checks the text, and DuckDB reads the rows."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from reweigh._support.labels import name_key
from reweigh.io.duck import Workspace
from reweigh.io.readers.source_table import SourceTable, csv_sql, require_width, tidy_name
from reweigh.io.readers.text import numbered_lines, text_blocks

_DELIMITERS = "\t;,|"  # in order of preference, since commas also occur inside numbers
_HEAD_LINES, _SPARE_COLUMNS = 200, 8
_PADDING = '" \t\n\xa0'
_LONGEST_QUOTED = 131_072  # as in the csv module
# DuckDB's messages and row numbers know nothing of lines, and it lets a stray quote swallow rows.
# So this must match all of the text. A quote opens a cell only at its start, or after one space.
_QUOTING = """[^"]*+(?:(?:
    "(?:(?<=[{0}]")|(?<=[{0}][ ]")) [^"]*+(?:""[^"]*+)*+ "[ ]*+(?=[{0}]|\\Z)
    | (?<![{0}])(?<![{0}][ ])"
)[^"]*+)*+"""


def delimited_table(
    space: Workspace, path: Path, encoding: str, expected: Collection[str], keep_empty_rows: bool
) -> SourceTable:
    """`expected` holds column names, by which the header is told from a title above it."""
    file = _DelimitedFile(path, encoding, expected)
    readable = path
    is_plain = codecs.lookup(encoding).name == "utf-8" and path.suffix.lower() != ".gz"
    if not (is_plain and not file.start and file.scan(copy=None)):
        readable = space.new_file()
        with readable.open("w", encoding="utf-8", newline="") as copy:
            file.scan(copy)
    query, parameters = file.query(readable, expected, keep_empty_rows)
    return SourceTable(
        str(path),
        file.names,
        ["cell"] * len(file.names),
        query,
        parameters,
        locate=file.locate,
        false_numbers=file.false_numbers,
    )


class _DelimitedFile:
    def __init__(self, path: Path, encoding: str, expected: Collection[str]) -> None:
        self._path, self._encoding = path, encoding
        head, filled = [], 0
        for _, line in numbered_lines(path, encoding):
            head.append(line)
            if (filled := filled + bool(line.strip())) == _HEAD_LINES:
                break
        if not filled:
            raise ValueError(f"{path} is empty")
        self._delimiter, self.start = _find_header(head, expected)
        rows = (cells for _, cells in _opening_rows(head[self.start :], self._delimiter))
        self._header = next(rows)
        names = [*map(tidy_name, self._header)]
        self.names = names[: max((at + 1 for at, name in enumerate(names) if name), default=0)]
        # Some programs end every row, but not the header, with a separator.
        first = next((row for row in rows if "".join(row).strip() and row != self._header), [])
        ends_empty = not "".join(first[len(self.names) :]).strip()
        self._width = max(len(self._header), len(first) * ends_empty)
        require_width(str(path), self._width)
        self._quoting = re.compile(_QUOTING.format(re.escape(self._delimiter) + r"\n"), re.VERBOSE)
        self.false_numbers, self._longest = False, 0

    def scan(self, copy: TextIO | None) -> bool:
        """Check the text from the header on, and write it to `copy` as DuckDB needs it.

        With no `copy`, stop and give False as soon as one is needed.
        """
        unclosed, done, row_start = "", 0, 0
        for written in text_blocks(self._path, self._encoding, self.start):
            block = self._tidy(written)
            if copy is not None:
                copy.write(block)
            elif block != written:
                return False
            # Looking for one character is ten times as fast as looking for a pattern.
            self.false_numbers = self.false_numbers or bool(
                ("_" in block and re.search(r"_(?<=[0-9.]_)", block))
                or ("+" in block and "+-" in block)
            )
            if unclosed or ('"' in block and not self._is_plainly_quoted(block)):
                unclosed = self._from_open_quote(unclosed + block)
            done += len(block)
            self._longest = max(self._longest, done - row_start)
            row_start = row_start if unclosed else done
            if len(unclosed) > _LONGEST_QUOTED:
                break
        if unclosed:
            raise ValueError(
                f"{self._path}, line {self._line_at(done - len(unclosed))}: a quote is opened and "
                'not properly closed, or a cell is too long. Inside quotes, a quote is written ""'
            )
        return True

    def query(
        self, readable: Path, expected: Collection[str], keep_empty_rows: bool
    ) -> tuple[str, dict[str, object]]:
        """Without empty rows and headers, and with a flaw for a row of the wrong width."""
        size, width = len(self.names), self._width
        # No cell is a carriage return, so only the padding of a short row is NULL. Only a long row
        # reaches the spare columns, and DuckDB cuts off what lies past those.
        cells = [f"c{at}" for at in range(width + _SPARE_COLUMNS)]
        types, options = dict.fromkeys(cells, "VARCHAR"), "nullstr = chr(13), strict_mode = false"
        source, parameters = csv_sql(readable, types, self._longest, self._delimiter, options)
        count = f"list_count([{', '.join(cells)}])"
        is_cut = f"{cells[-1]} IS NOT NULL"
        counts = f"""'the row has ' || {count} || if({is_cut}, ' or more', '')
            || ' cells, but the header has {size}, so '"""
        unnamed = "".join(f" OR trim({cell}) != ''" for cell in cells[size:width])
        flaw = f"""CASE
            WHEN c{max(size - 1, 0)} IS NULL THEN {counts} || $short[{count} + 1]
            WHEN c{width} IS NOT NULL{unnamed} THEN {counts} || $long END"""
        # One cell shows that nearly every row is neither empty nor a header.
        wanted = {*map(name_key, expected)}
        ranks = [(name_key(name) in wanted, bool(name)) for name in self.names or [""]]
        key = ranks.index(max(ranks))
        padding = (-1, *map(ord, self._delimiter + _PADDING))
        is_ordinary = f"unicode(c{key}) NOT IN {padding} AND NOT starts_with(c{key}, $key)"
        joined = f"concat_ws($delimiter, {', '.join(cells)})"
        content = f"rtrim(regexp_replace({joined}, $padding, '', 'g'), $delimiter)"
        padding_pattern = f"[{_PADDING.replace(self._delimiter, '')}]"
        header = re.sub(padding_pattern, "", self._delimiter.join(self._header))
        is_whole = f"{count} = {len(self._header)} AND ({count} > 1 OR c0 = '')"
        query = f"""
            SELECT line, {flaw} AS flaw{"".join(f", {cell}" for cell in cells[:size])}
            FROM (SELECT row_number() OVER () - 1 AS line, * FROM {source})
            WHERE CASE WHEN line = 0 THEN false
                WHEN ({is_ordinary}) OR {is_cut} THEN true
                WHEN {content} = '' THEN {keep_empty_rows} AND {is_whole}
                ELSE {content} != $header END
        """
        return query, parameters | {
            "key": self._header[key].strip(),
            "padding": padding_pattern,
            # A row may well equal a header such as 0,1,2.
            "header": header.rstrip(self._delimiter) * any(map(str.isalpha, header)),
            "short": [f"column {name!r} is missing" for name in self.names or [""]],
            "long": f"there is more after column {''.join(self.names[-1:])!r}. A cell that holds "
            f"{self._delimiter!r} must be in quotes",
        }

    def locate(self, row: int) -> tuple[str, int]:
        """The line on which that row starts. The header is row 0, and a bare line end is no row."""
        lines = self._lines()
        for before, (number, line) in enumerate(entry for entry in lines if entry[1] != "\n"):  # noqa: B007
            if before == row:
                break
            while '"' in line and (line := self._from_open_quote(line)):
                line += next(lines)[1]
        return str(self._path), number

    def _tidy(self, text: str) -> str:
        """With one kind of line end, no byte-order marks, and at most a space before a quote."""
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        if "\ufeff" in text:  # files that were joined end to end have several
            text = re.sub("(?m)^\ufeff", "", text)
        if '"' in text and " " in text and '  "' in text:
            text = re.sub(f'(?<![^{self._delimiter}\n])  +"', ' "', text)
        return text

    def _is_plainly_quoted(self, text: str) -> bool:
        """Whether its quotes pair up at the edges of cells, which is far quicker to test."""
        codes = np.frombuffer(f"\n{text}\n".encode(), np.uint8)
        quotes = np.flatnonzero(codes == ord('"'))
        outside = np.append(codes[quotes[::2] - 1], codes[quotes[1::2] + 1]).tobytes()
        return len(quotes) % 2 == 0 and not outside.translate(
            None, f'{self._delimiter}\n"'.encode()
        )

    def _from_open_quote(self, text: str) -> str:
        """What is left of some whole lines, from the first cell whose quotes are not closed."""
        checked = self._quoting.match(text := "\n" + text)
        assert checked is not None
        return text[checked.end() :]

    def _lines(self) -> Iterator[tuple[int, str]]:
        lines = islice(numbered_lines(self._path, self._encoding), self.start, None)
        return ((number, self._tidy(line)) for number, line in lines)

    def _line_at(self, offset: int) -> int:
        for number, line in self._lines():  # noqa: B007
            if (offset := offset - len(line)) < 0:
                break
        return number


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
            line = lines[start][:_LONGEST_QUOTED].rstrip("\n")
            cells, length = next(csv.reader([line], reader.dialect, strict=False)), 1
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
