"""The file beside a journal that counts the calls which it has acknowledged.

After a crash, SQLite takes any damage in its write-ahead log for the end of that log, and says
nothing. Only a count that is kept elsewhere can show that calls are missing.
"""

import os
import sqlite3
import struct
import weakref
import zlib
from pathlib import Path

COUNTED = "decisions", "rewards"
_SLOT = struct.Struct("<QI")  # a count, and a checksum that ties it to its run


def counts_path(journal: Path) -> Path:
    return Path(f"{journal}-count")


class CountFile:
    def __init__(self, journal: Path, run_id: str) -> None:
        flags = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
        self._file, self._run_id = os.open(counts_path(journal), flags, 0o666), run_id
        weakref.finalize(self, os.close, self._file)

    def write(self, table: str, count: int) -> None:
        """Call it after the commit, so that the count is never ahead of a sound journal."""
        os.lseek(self._file, COUNTED.index(table) * _SLOT.size, os.SEEK_SET)
        os.write(self._file, _slot(self._run_id, table, count))


def read_counts(journal: Path) -> bytes | None:
    """Call it before the transaction that they are compared with."""
    try:
        return counts_path(journal).read_bytes()
    except (FileNotFoundError, PermissionError):
        return None


def last_number(database: sqlite3.Connection, table: str) -> int:
    return database.execute(f"SELECT coalesce(max(number), 0) FROM {table}").fetchone()[0]


def lost_calls(database: sqlite3.Connection, counts: bytes | None) -> str | None:
    """In words, what was acknowledged and is not there. Another journal's counts say nothing."""
    [(run_id,)] = database.execute("SELECT value FROM settings WHERE name = 'run_id'")
    lost = []
    for place, table in enumerate(COUNTED):
        slot = (counts or b"")[place * _SLOT.size :][: _SLOT.size]
        count, held = int.from_bytes(slot[:8], "little"), last_number(database, table)
        if slot == _slot(run_id, table, count) and count > held:
            lost.append(f"the last {count - held:,} of {count:,} {table}")
    causes = "through a power cut, a damaged or missing -wal file, or a return to a backup"
    return f"lost {' and '.join(lost)}, {causes}" if lost else None


def _slot(run_id: str, table: str, count: int) -> bytes:
    return _SLOT.pack(count, zlib.crc32(f"{run_id} {table} {count}".encode()))
