"""A CRC-32 of a whole Parquet file, kept in that file's own metadata."""

import os
import re
import zlib
from pathlib import Path
from typing import BinaryIO

BLANK = "reweigh crc32 00000000"
_DIGITS = 8
_ENTRY = re.compile(rb".*reweigh crc32 (.{8})", re.DOTALL)
_BYTES_AT_ONCE = 1 << 20


def seal(path: Path) -> None:
    """Write the checksum in place of `BLANK`."""
    with path.open("rb+") as file:
        place = _place(file)
        assert place is not None
        checksum = _checksum(file, place)
        file.seek(place)
        file.write(checksum)


def matches_checksum(path: Path) -> bool:
    """A file without a checksum passes."""
    with path.open("rb") as file:
        if (place := _place(file)) is None:
            return True
        checksum = _checksum(file, place)
        file.seek(place)
        return file.read(_DIGITS) == checksum


def _place(file: BinaryIO) -> int | None:
    """Where the digits are. A Parquet file ends with its metadata, their length, and PAR1."""
    end = file.seek(-8, os.SEEK_END)
    start = file.seek(max(end - int.from_bytes(file.read(4), "little"), 0))
    entry = _ENTRY.match(file.read())
    return None if entry is None else start + entry.start(1)


def _checksum(file: BinaryIO, place: int) -> bytes:
    """Of every byte but the digits."""
    total = file.seek(0)
    while block := file.read(min(_BYTES_AT_ONCE, place - file.tell())):
        total = zlib.crc32(block, total)
    return b"%08x" % zlib.crc32(file.read()[_DIGITS:], total)
