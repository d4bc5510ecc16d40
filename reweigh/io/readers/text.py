"""The lines of a text file, numbered as an editor numbers them."""

import gzip
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, cast

from reweigh.io.readers.source_table import MAX_LINE

_UNDECODED = re.compile("[\udc80-\udcff]")
_UNREADABLE = OSError, EOFError, zlib.error
_CHARACTERS_AT_ONCE = 100_000


def text_blocks(path: Path, encoding: str, skipped: int) -> Iterator[str]:
    """Whole lines with their own ends, many at a time, after the first few."""
    try:
        with _opener(path)(path, "rt", encoding=encoding, newline="") as file:
            for _ in range(skipped):
                file.readline()
            while block := file.read(_CHARACTERS_AT_ONCE):
                if len(end := file.readline(MAX_LINE)) == MAX_LINE:
                    raise OSError(f"a line is past the limit of {MAX_LINE:,} characters")
                yield block + end
    except (UnicodeError, *_UNREADABLE) as error:
        deque(numbered_lines(path, encoding), 0)  # which names the line
        raise ValueError(f"{path} cannot be read: {error}") from error


def numbered_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    for number, line in numbered_pieces(path, encoding):
        if len(line) >= MAX_LINE - 1:  # it may have lost a byte-order mark
            raise ValueError(
                f"{path}, line {number}: past the limit of {MAX_LINE:,} characters a line"
            )
        yield number, line


def opening_lines(path: Path, encoding: str, count: int) -> list[str]:
    """The first that are not blank, stripped. They end with the start of any that is too long."""
    lines: list[str] = []
    for _, piece in numbered_pieces(path, encoding):
        lines += filter(None, [piece.strip()])
        if len(lines) == count or not piece.endswith("\n"):
            break
    return lines


def numbered_pieces(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """The lines, of which one that is too long comes in several pieces."""
    advice = "Save it as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16"
    number, column = 0, 0
    try:
        with _opener(path)(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            while line := file.readline(MAX_LINE):
                number += not column
                if not line.isascii():
                    line = line.removeprefix("\ufeff")
                    if bad := _UNDECODED.search(line):
                        raise ValueError(
                            f"{path}, line {number}, character {column + bad.end()}: this is "
                            f"not {encoding} text. {advice}"
                        )
                column = 0 if line.endswith("\n") else column + len(line)
                yield number, line
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text. {advice}") from error
    except LookupError as error:
        raise ValueError(f"there is no text encoding {encoding!r}") from error
    except _UNREADABLE as error:
        where = f" past line {number}" if number else ""
        raise ValueError(f"{path} cannot be read{where}: {error}") from error


def _opener(path: Path) -> Callable[..., IO]:
    return cast(Callable[..., IO], gzip.open if path.suffix.lower() == ".gz" else open)
