"""A journal's database, which any number of threads and processes may write at once."""

import os
import sqlite3
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from reweigh._support.files import PathLike, WriteError, require_writable
from reweigh.io.stored.archive import FormatError
from reweigh.io.stored.journal_access import PATIENCE, ForkSafeConnection, connect
from reweigh.io.stored.journal_counts import CountFile, last_number
from reweigh.io.stored.journal_file import checksum, verified
from reweigh.online.serving.records import StoredDecision, StoredReward

_ROWS_BETWEEN_SYNCS = 1000  # of decisions, and of rewards
_FAILED_WRITES = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
)


class JournalStore:
    """In a file, or without a `path` in memory. Hold `lock` around every use."""

    def __init__(self, path: PathLike | None) -> None:
        self.name = path
        self.path = None if path is None else require_writable(path).resolve()
        self._link = ForkSafeConnection(self.path, "rwc")
        self.lock = self._link.lock
        self._counts: dict[int, CountFile] = {}  # by process, as a fork would share its position
        weakref.finalize(self, self._link.discard)

    def close(self) -> None:
        """Let go of the files until they are next needed."""
        self._link.close()
        self._counts = {}

    @property
    def database(self) -> sqlite3.Connection:
        return self._link.database

    def rows(self, query: str, values: Sequence[object] = ()) -> list[tuple]:
        try:
            return self._link.database.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from error

    def select(self, table: str, clause: str = "", *values: object) -> list[tuple]:
        """Whole rows, each of which has been checked for damage."""
        try:
            found = self._link.database.execute(f"SELECT * FROM {table} {clause}", values)
            return [verified(table, row) for row in found.fetchall()]
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from error

    def find(self, id: str) -> StoredDecision | None:
        rows = self.select("decisions", "WHERE CAST(id AS TEXT) = ?", id)
        decision = StoredDecision._make(rows[0]) if rows else None
        self.require_sound(decision is None or str(decision.id) == id, "decisions")
        return decision

    def decision(self, number: int) -> StoredDecision:
        """One that another table refers to."""
        rows = self.select("decisions", "WHERE number = ?", number)
        self.require_sound(bool(rows), "decisions")
        return StoredDecision._make(rows[0])

    def reward_of(self, number: int) -> StoredReward | None:
        rows = self.select("rewards", "WHERE decision = ?", number)
        reward = StoredReward._make(rows[0]) if rows else None
        self.require_sound(reward is None or reward.decision == number, "rewards")
        return reward

    def require_sound(self, agrees: bool, table: str) -> None:
        """No checksum covers an index, so what it leads to is compared with what was asked."""
        if not agrees:
            raise self._explained(sqlite3.DatabaseError(f"`{table}` does not match an index of it"))

    def insert(self, table: str, row: Sequence[object], verb: str = "INSERT") -> None:
        self.rows(f"{verb} INTO {table} VALUES ({'?, ' * len(row)}?)", (*row, checksum(row)))

    def last_number(self, table: str) -> int:
        with self.errors():
            return last_number(self.database, table)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self.rows("BEGIN IMMEDIATE")
            yield
            self.rows("COMMIT")
        finally:
            if self._link.in_transaction:
                self.database.rollback()

    def acknowledge(self, run_id: str, table: str, number: int) -> None:
        """After the commit of that row. The call has succeeded, so this must not fail it."""
        if self.path is None:
            return
        try:
            self.write_count(run_id, table, number)
            if number % _ROWS_BETWEEN_SYNCS == 0:
                self._sync()
        except (OSError, sqlite3.OperationalError) as error:
            warnings.warn(f"{self.name} may not outlast a power cut: {error}", stacklevel=1)

    def write_count(self, run_id: str, table: str, count: int) -> None:
        assert self.path is not None
        if (process := os.getpid()) not in self._counts:
            self._counts = {process: CountFile(self.path, run_id)}
        self._counts[process].write(table, count)

    def _sync(self) -> None:
        """Put all commits on the disk, and move them from the -wal file into the main one."""
        # A checkpoint would sync them too, but not while a reader is open.
        with Path(f"{self.path}-wal").open("rb+") as wal:
            os.fsync(wal.fileno())
        # Before version 3.51.3, SQLite can lose a commit that is made as a checkpoint starts
        # (sqlite.org/wal.html, "The WAL-reset bug"). So the write lock is held meanwhile.
        with closing(connect(self.path)) as other, self.transaction():
            other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def use_write_ahead_log(self) -> None:
        deadline = time.monotonic() + PATIENCE
        while self.path is not None:
            try:
                self.database.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:  # SQLite does not wait for this lock
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from error

    def _explained(self, error: sqlite3.DatabaseError) -> Exception:
        if self.name is None:
            return ValueError(f"the decisions are damaged: {error}")
        if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _FAILED_WRITES:
            return FormatError(f"{self.name} is damaged, or is not a reweigh journal: {error}")
        cause = str(error)
        for file in (Path(f"{self.path}{suffix}") for suffix in ("-wal", "-shm")):
            if file.exists() and not os.access(file, os.W_OK):
                cause += f". {file.name} is another user's: give it to this one with chown"
        return WriteError(None, cause, os.fspath(self.name))
