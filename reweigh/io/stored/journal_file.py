"""A Decider's journal as an SQLite file: its tables, its rows, and how damage is noticed."""

import json
import os
import sqlite3
import struct
import sys
import weakref
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reweigh._support.labels import Label, as_labels
from reweigh.data.amounts import Grid
from reweigh.io.stored.archive import FormatError, require_version

FORMAT_VERSION = 3
APPLICATION_ID = int.from_bytes(b"rwgh")
LIVE_RUN = "live"  # how the id of a Decider's run starts
DESCRIBED = "[{"  # how `candidates` starts where it is a table
NUMBER, TEXT = "number", "text"  # the kinds of features
DATES, NUMBERS = "dates", "numbers"  # the kinds of times

# docs/files.md says what the columns hold. One without a type keeps 7 and "007" as they came.
# Each table also has a last column `checksum`.
TABLES = {
    "settings": "name TEXT PRIMARY KEY, value",
    "features": "name TEXT PRIMARY KEY, kind TEXT NOT NULL",
    "versions": "number INTEGER PRIMARY KEY, name TEXT NOT NULL, action_labels TEXT NOT NULL, "
    "feature_names TEXT NOT NULL, digest TEXT",
    "snapshots": "version INTEGER PRIMARY KEY, learned INTEGER NOT NULL, state BLOB NOT NULL",
    "decisions": "number INTEGER PRIMARY KEY, id NOT NULL, version INTEGER NOT NULL, time, unit, "
    "context BLOB NOT NULL, texts TEXT, kept TEXT, mask BLOB, candidates TEXT, "
    "action INTEGER NOT NULL, probabilities BLOB NOT NULL, learned INTEGER, clock INTEGER",
    "rewards": "number INTEGER PRIMARY KEY, decision INTEGER NOT NULL UNIQUE, reward NOT NULL, "
    "time, clock INTEGER, metrics TEXT, follows INTEGER, late INTEGER",
    "settled": "number INTEGER PRIMARY KEY, decision INTEGER NOT NULL UNIQUE, reward NOT NULL",
}
_SCHEMA = (
    *(f"CREATE TABLE {name} ({own}, checksum INTEGER NOT NULL)" for name, own in TABLES.items()),
    "CREATE UNIQUE INDEX ids ON decisions (CAST(id AS TEXT))",
    # Only an index, of the decisions whose window is open.
    "CREATE TABLE waiting (time, decision INTEGER, PRIMARY KEY (time, decision)) WITHOUT ROWID",
)
TIME = "coalesce(decisions.time, decisions.clock)"  # `StoredDecision.moment`, in SQL
COUNTED = "decisions", "rewards"
_SLOT = struct.Struct("<QI")  # a count, and a checksum that ties it to its run

Key = int | str


class Version(NamedTuple):
    """An agent or a policy in service, and what the places in its decisions' arrays stand for."""

    name: str
    labels: tuple[Label, ...]
    features: tuple[str, ...]
    grid: Grid | None = None  # if it plays amounts; the labels then name its places

    @property
    def stored(self) -> tuple[str, str, str]:
        actions = self.grid.state() if self.grid else self.labels
        return self.name, json.dumps(actions), json.dumps(self.features)

    @classmethod
    def from_row(cls, row: tuple) -> "Version":
        actions, features = json.loads(row[2]), tuple(json.loads(row[3]))
        if isinstance(actions, dict):
            return cls(row[1], (grid := Grid.from_state(actions)).labels, features, grid)
        return cls(row[1], as_labels(actions), features)


class StoredDecision(NamedTuple):
    number: int
    id: Key
    version: int
    time: float | None  # if the caller gave one
    unit: Key | None
    context: bytes
    texts: str | None
    kept: str | None
    mask: bytes | None
    candidates: str | None
    action: float  # a place, or an amount; SQLite keeps any whole number as an integer
    probabilities: bytes
    learned: int | None
    clock: int | None  # microseconds since 1970

    @property
    def moment(self) -> float | None:
        return self.clock if self.time is None else self.time

    @property
    def has_table(self) -> bool:
        """Of candidates. The action and the probabilities then go by its rows."""
        return self.candidates is not None and self.candidates.startswith(DESCRIBED)

    def propensity(self, version: Version) -> float:
        """Or the amount's density."""
        chances = np.frombuffer(self.probabilities, "<f8")
        if version.grid is None:
            return float(chances[int(self.action)])
        return version.grid.densities(chances[None], self.action).item()


class StoredReward(NamedTuple):
    number: int
    decision: int
    reward: float
    time: float | None
    clock: int | None
    metrics: str | None
    follows: int | None  # the number of the latest decision when it was reported
    late: int | None  # for the window that the journal had then

    def moment(self, decision: StoredDecision, dated: bool) -> float | None:
        """A caller's dates need not be the clock's, but they pass at its pace."""
        start = decision.moment
        if self.time is None and dated and start is not None and self.clock and decision.clock:
            return start + self.clock - decision.clock
        return self.time


def reward_time_sql(dated: bool) -> str:
    """`StoredReward.moment`, for all the rows of a join with `decisions`."""
    paced = f"{TIME} + rewards.clock - decisions.clock"
    return f"coalesce(rewards.time, {paced})" if dated else "rewards.time"


def stored_window(settings: Mapping[str, object]) -> tuple[str | None, float | None]:
    """The journal's window and its missing reward."""
    window, missing_reward = json.loads(str(settings.get("waiting", "[null, null]")))
    return window, missing_reward


def create_tables(database: sqlite3.Connection, rows: Mapping[str, Iterable[tuple]]) -> None:
    for statement in _SCHEMA:
        database.execute(statement)
    database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    for table in rows:
        for row in rows[table]:
            database.execute(*insertion(table, row))


def insertion(table: str, row: Sequence[object], verb: str = "INSERT") -> tuple[str, tuple]:
    """The statement that stores a whole row with its checksum, and its values."""
    return f"{verb} INTO {table} VALUES ({'?, ' * len(row)}?)", (*row, _checksum(row))


def verified(table: str, row: tuple) -> tuple:
    """A whole row of that table, without its checksum."""
    if _checksum(cells := row[:-1]) != row[-1]:
        raise sqlite3.DatabaseError(f"row {row[0]!r:.40} of `{table}` does not match its checksum")
    return cells


def _checksum(row: Sequence[object]) -> int:
    """Part of the format. SQLite checks the shape of its pages, and never the values in them."""
    cells = [(zlib.crc32(cell),) if type(cell) is bytes else cell for cell in row]
    return zlib.crc32(ascii(cells).encode())


def is_outdated(database: sqlite3.Connection, name: object) -> bool:
    """Whether it needs an upgrade. Anything but a journal that this release opens is refused."""
    if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise FormatError(f"{name} is an SQLite database, but not a reweigh journal")
    version = database.execute("PRAGMA user_version").fetchone()[0]
    require_version(str(name), "journal", version, FORMAT_VERSION)
    found = {sql for (sql,) in database.execute("SELECT sql FROM sqlite_master")}
    if found.issuperset(_SCHEMA) != (version == FORMAT_VERSION):
        raise sqlite3.DatabaseError(f"its tables are not those of format version {version}")
    return version < FORMAT_VERSION


def require_undamaged(database: sqlite3.Connection, checksummed: Iterable[str] = TABLES) -> None:
    """Goes through the whole file."""
    if (fault := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(fault.splitlines()[-1])
    for table in checksummed:
        for row in database.execute(f"SELECT * FROM {table}"):
            verified(table, row)


class CountFile:
    """The file beside a journal that counts the calls which it has acknowledged.

    After a crash, SQLite takes any damage in its write-ahead log for the end of that log, and says
    nothing. Only a count that is kept elsewhere can show that calls are missing.
    """

    def __init__(self, journal: Path, run_id: str) -> None:
        flags = os.O_WRONLY | os.O_CREAT
        if sys.platform == "win32":
            flags |= os.O_BINARY
        self._file, self._run_id = os.open(counts_path(journal), flags, 0o666), run_id
        weakref.finalize(self, os.close, self._file)

    def write(self, table: str, count: int) -> None:
        """Call it after the commit, so that the count is never ahead of a sound journal."""
        os.lseek(self._file, COUNTED.index(table) * _SLOT.size, os.SEEK_SET)
        os.write(self._file, _slot(self._run_id, table, count))


def counts_path(journal: Path) -> Path:
    return Path(f"{journal}-count")


def read_counts(journal: Path) -> bytes | None:
    """Call it before the transaction that they are compared with."""
    try:
        return counts_path(journal).read_bytes()
    except (FileNotFoundError, PermissionError):
        return None


def lost_calls(database: sqlite3.Connection, counts: bytes | None) -> str | None:
    """In words, what was acknowledged and is not there. Another journal's counts say nothing."""
    [(run_id,)] = database.execute("SELECT value FROM settings WHERE name = 'run_id'")
    lost = []
    for place, table in enumerate(COUNTED):
        slot = (counts or b"")[place * _SLOT.size :][: _SLOT.size]
        count = int.from_bytes(slot[:8], "little")
        [(held,)] = database.execute(f"SELECT coalesce(max(number), 0) FROM {table}")
        if slot == _slot(run_id, table, count) and count > held:
            lost.append(f"the last {count - held:,} of {count:,} {table}")
    causes = "through a power cut, a damaged or missing -wal file, or a return to a backup"
    return f"lost {' and '.join(lost)}, {causes}" if lost else None


def _slot(run_id: str, table: str, count: int) -> bytes:
    return _SLOT.pack(count, zlib.crc32(f"{run_id} {table} {count}".encode()))
