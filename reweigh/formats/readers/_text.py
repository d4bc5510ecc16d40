"""The lines of a text file, numbered as an editor numbers them."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from reweigh.formats.readers._source_table import MAX_LINE

_UNDECODED = re.compile("[\udc80-\udcff]")


def numbered_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    advice = "Save it as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16"
    number = 0
    try:
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            while line := file.readline(MAX_LINE):
                number += 1
                if len(line) == MAX_LINE:
                    raise ValueError(
                        f"{path}, line {number}: past the limit of {MAX_LINE:,} characters a line"
                    )
                if not line.isascii():
                    line = line.removeprefix("\ufeff")
                    if bad := _UNDECODED.search(line):
                        raise ValueError(
                            f"{path}, line {number}, character {bad.end()}: this is not "
                            f"{encoding} text. {advice}"
                        )
                yield number, line
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text. {advice}") from error
    except LookupError as error:
        raise ValueError(f"there is no text encoding {encoding!r}") from error
    except (OSError, EOFError, zlib.error) as error:
        where = f" past line {number}" if number else ""
        raise ValueError(f"{path} cannot be read{where}: {error}") from error
