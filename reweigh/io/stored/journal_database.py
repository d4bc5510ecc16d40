"""Connections to a journal, which any number of threads and processes may write at once.

No connection crosses a fork, no acknowledged call is lost, and a reader leaves nothing behind.
"""

import os
import shutil
import sqlite3
import sys
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from reweigh._support.files import PathLike, WriteError, require_writable, scratch_folder
from reweigh.io.legacy import old_journal_rows
from reweigh.io.stored.archive import FormatError, blamed_on
from reweigh.io.stored.journal_file import (
    COUNTED,
    LIVE_RUN,
    CountFile,
    counts_path,
    create_tables,
    insertion,
    is_outdated,
    lost_calls,
    read_counts,
    require_undamaged,
    verified,
)

_PATIENCE = 60.0  # seconds to wait for another process's write
_PAGE_BYTES = 1024  # each commit writes whole pages, and a decision is far smaller than one
_ROWS_BETWEEN_SYNCS = 1000  # of decisions, and of rewards
_MAGIC = b"SQLite format 3\0"
_PRAGMAS = (
    "trusted_schema = OFF",
    "synchronous = NORMAL",
    "wal_autocheckpoint = 0",  # the writer has its own, safer checkpoints
    "journal_size_limit = 16777216",  # so that a -wal file which a long read has swollen shrinks
)
_FAILED_WRITES = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
)

# A connection in a transaction, so that the journal stays as it is, and warnings about it.
OpenJournal = tuple[sqlite3.Connection, list[str]]


class JournalDatabase:
    """For writing: in a file, or without a `path` in memory. Hold `lock` around every use."""

    def __init__(self, path: PathLike | None, image: np.ndarray | None = None) -> None:
        """It makes, upgrades or goes on from the file. In memory it may start from an `image`."""
        self.name = path
        self.path = None if path is None else require_writable(path).resolve()
        self._link = _ForkSafeConnection(self.path, "rwc")
        self.lock = self._link.lock
        self._counts: dict[int, CountFile] = {}  # by process, as a fork would share its position
        weakref.finalize(self, self._link.discard)
        with self.lock, self._errors():
            if image is not None:
                with scratch_folder() as folder:
                    image.tofile(copy := folder / "journal.db")
                    with closing(_connect(copy)) as source:
                        source.backup(self._link.database)
            self.rows(f"PRAGMA page_size = {_PAGE_BYTES}")
            with self.transaction():
                self._prepare(self._link.database)
                self.run_id = str(self.setting("run_id"))
                if self.path is not None:
                    self._note_losses(self.path)
            self._use_write_ahead_log()

    def close(self) -> None:
        """Let go of the files until they are next needed."""
        self._link.close()
        self._counts = {}

    def rows(self, query: str, values: Sequence[object] = ()) -> list[tuple]:
        try:
            return self._link.database.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from error

    def select(self, table: str, clause: str = "", *values: object) -> list[tuple]:
        """Whole rows, each of which has been checked for damage."""
        found = self.rows(f"SELECT * FROM {table} {clause}", values)
        try:
            return [verified(table, row) for row in found]
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from error

    def insert(self, table: str, row: Sequence[object], verb: str = "INSERT") -> None:
        self.rows(*insertion(table, row, verb))

    def setting(self, name: str) -> str | int | None:
        return dict(self.select("settings", "WHERE name = ?", name)).get(name)

    def last_number(self, table: str) -> int:
        return self.rows(f"SELECT coalesce(max(number), 0) FROM {table}")[0][0]

    def require_sound(self, agrees: bool, table: str) -> None:
        """No checksum covers an index, so what it leads to is compared with what was asked."""
        if not agrees:
            raise self._explained(sqlite3.DatabaseError(f"`{table}` does not match an index of it"))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self.rows("BEGIN IMMEDIATE")
            yield
            self.rows("COMMIT")
        finally:
            self._link.roll_back()

    def claim(self, counter: str, count: int) -> int:
        """The first of `count` numbers that nobody else gets, even after a power cut."""
        self.rows("PRAGMA synchronous = FULL")
        try:
            with self.transaction():
                first = int(self.setting(counter) or 0)
                self.insert("settings", (counter, first + count), "REPLACE")
        finally:
            self.rows("PRAGMA synchronous = NORMAL")
        return first

    def acknowledge(self, table: str, number: int) -> None:
        """After the commit of that row. The call has succeeded, so this must not fail it."""
        if self.path is None:
            return
        try:
            self._count_file(self.path).write(table, number)
            if number % _ROWS_BETWEEN_SYNCS == 0:
                self._sync()
        except (OSError, sqlite3.OperationalError) as error:
            warnings.warn(f"{self.name} may not outlast a power cut: {error}", stacklevel=1)

    def image(self) -> np.ndarray:
        """Through a file: SQLite serialises at most 2 GiB, and what it deserialises stops at 1."""
        with scratch_folder() as folder:
            self.rows("VACUUM INTO ?", (str(copy := folder / "journal.db"),))
            return np.fromfile(copy, np.uint8)

    @contextmanager
    def reading(self) -> Iterator[OpenJournal]:
        """Do not hold `lock`: a file is read on another connection, while decisions go on."""
        if self.path is None:
            with self.lock, self._errors():
                yield self._link.database, []
            return
        with open_journal(self.path) as opened:
            if opened is None:
                raise ValueError(f"the journal {self.path} has been moved or replaced")
            yield opened

    def _prepare(self, database: sqlite3.Connection) -> None:
        if not self.rows("SELECT 1 FROM sqlite_master"):
            # No draw depends on this name, and two Deciders on one seed must not share it.
            create_tables(database, {"settings": [("run_id", LIVE_RUN + uuid.uuid4().hex)]})
        elif is_outdated(database, self.name):
            # A saved agent's state is opened whole, and it has learned from every reward.
            _upgrade(database, all_learned=self.path is None)

    def _note_losses(self, path: Path) -> None:
        """A service must start again after a power cut, so its logs say what it lost."""
        if lost := lost_calls(self._link.database, read_counts(path)):
            warnings.warn(f"The journal {path} has {lost}. It goes on without them.", stacklevel=5)
            losses = f"{self.setting('losses') or ''}The journal once {lost}.\n"
            self.insert("settings", ("losses", losses), "REPLACE")
        for table in COUNTED:
            self._count_file(path).write(table, self.last_number(table))

    def _count_file(self, path: Path) -> CountFile:
        if (process := os.getpid()) not in self._counts:
            self._counts = {process: CountFile(path, self.run_id)}
        return self._counts[process]

    def _sync(self) -> None:
        """Put all commits on the disk, and move them from the -wal file into the main one."""
        # A checkpoint would sync them too, but not while a reader is open.
        with Path(f"{self.path}-wal").open("rb+") as wal:
            os.fsync(wal.fileno())
        # Before version 3.51.3, SQLite can lose a commit that is made as a checkpoint starts
        # (sqlite.org/wal.html, "The WAL-reset bug"). So the write lock is held meanwhile.
        with closing(_connect(self.path)) as other, self.transaction():
            other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _use_write_ahead_log(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self.path is not None:
            try:
                self._link.database.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:  # SQLite does not wait for this lock
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from error

    def _explained(self, error: sqlite3.DatabaseError) -> Exception:
        if self.name is None:
            return ValueError(f"the decisions are damaged: {error}")
        # Only an error that SQLite itself has raised carries a code.
        if vars(error).get("sqlite_errorcode", 0) & 0xFF not in _FAILED_WRITES:
            return FormatError(f"{self.name} is damaged, or is not a reweigh journal: {error}")
        cause = str(error)
        for file in (Path(f"{self.path}{suffix}") for suffix in ("-wal", "-shm")):
            if file.exists() and not os.access(file, os.W_OK):
                cause += f". {file.name} is another user's: give it to this one with chown"
        return WriteError(None, cause, os.fspath(self.name))


@contextmanager
def open_journal(name: Path) -> Iterator[OpenJournal | None]:
    """For reading: a journal that has been checked for damage, or None if it is no database."""
    if not name.is_file() or not os.access(name, os.R_OK):
        yield None
        return
    path = name.resolve()
    with blamed_on(name, "journal"), ExitStack() as stack:
        wal = Path(f"{path}-wal")
        had_wal, counts = any(size for size, _ in _stamps(wal)), read_counts(path)
        link = _ForkSafeConnection(_safe_to_open(path, stack), "rw")
        stack.callback(link.discard)
        stack.enter_context(link.lock)
        if not _is_database(link):
            yield None
            return
        database, notes = link.database, []
        if is_outdated(database, name):  # the file stays as it is
            copy = stack.enter_context(scratch_folder()) / "upgraded.db"
            link.database.backup(database := stack.enter_context(closing(_connect(copy, "rwc"))))
            database.execute("BEGIN")
            _upgrade(database, all_learned=True)
        else:
            require_undamaged(database)
            if had_wal and counts is None:
                notes.append(
                    f"{wal.name} came without {counts_path(path).name}, so if damage to it has "
                    "lost the latest decisions, that cannot be noticed."
                )
        if lost := lost_calls(database, counts):
            raise FormatError(
                f"the journal {name} has {lost}. To go on with the rest, open it with a Decider, "
                f"or delete {counts_path(path).name}"
            )
        yield database, notes


def _upgrade(database: sqlite3.Connection, all_learned: bool) -> None:
    """Within the caller's transaction."""
    require_undamaged(database, checksummed=())
    with old_journal_rows(database, all_learned) as rows:
        create_tables(database, rows)


def _connect(path: Path | None, mode: str = "rw") -> sqlite3.Connection:
    """To memory without a `path`. Use it only under the lock of a `_ForkSafeConnection`."""
    address = ":memory:" if path is None else f"{path.as_uri()}?mode={mode}"
    database = sqlite3.connect(
        address, timeout=_PATIENCE, isolation_level=None, check_same_thread=False, uri=True
    )
    try:
        for pragma in _PRAGMAS:
            database.execute(f"PRAGMA {pragma}").fetchall()
    except BaseException:
        database.close()
        raise
    return database


class _ForkSafeConnection:
    """Hold `lock` around every use. A fork waits for it, and closes the file until its next use.

    A child that inherits a connection believes that it holds its parent's locks, and loses
    commits. Web servers fork after they start. Never make one of these while holding another.
    """

    def __init__(self, path: Path | None, mode: str) -> None:
        self.lock, self._path, self._mode = threading.RLock(), path, mode
        self._database: sqlite3.Connection | None = None
        with _forking:
            _live.append(self)

    @property
    def database(self) -> sqlite3.Connection:
        if self._database is None:
            self._database = _connect(self._path, self._mode)
        return self._database

    def roll_back(self) -> None:
        if self._database is not None and self._database.in_transaction:
            self._database.rollback()

    def close(self) -> None:
        """Let go of the file until it is next needed."""
        if self._database is not None and self._path is not None:
            self._database.close()
            self._database = None

    def discard(self) -> None:
        """After the last use. Only a fork can then hold the lock, and that closes the file."""
        if self.lock.acquire(blocking=False):
            if self._database is not None:
                self._database.close()
                self._database = None
            self.lock.release()
        _live.remove(self)


def _is_database(link: _ForkSafeConnection) -> bool:
    """Only SQLite may look: opening and closing the file loses the locks of our own Deciders."""
    try:
        link.database.execute("BEGIN")
        return bool(link.database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0])
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
            raise
        return False


def _safe_to_open(path: Path, stack: ExitStack) -> Path | None:
    """The file, or else a copy that lasts as long as `stack`. None if it is no database.

    SQLite makes the -wal and -shm files where they are absent. Another user's would stay, and
    the journal's owner could not write to them. Those that root makes are given to the owner.
    """
    ours = sys.platform == "win32" or os.geteuid() in (0, path.stat().st_uid)
    if ours and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
        return path
    files = path, Path(f"{path}-wal")
    while not Path(f"{path}-shm").exists():  # so nobody has it open
        before = _stamps(*files)
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                return None
        folder = stack.enter_context(scratch_folder())
        for each in filter(Path.exists, files):
            shutil.copyfile(each, folder / each.name)
        if _stamps(*files) == before:
            return folder / path.name
    return path


def _stamps(*files: Path) -> list[tuple[int, int]]:
    """The size and the time of the last change of those that exist."""
    found = []
    for file in files:
        with suppress(FileNotFoundError):
            found.append(((status := file.stat()).st_size, status.st_mtime_ns))
    return found


_live, _paused = list[_ForkSafeConnection](), list[_ForkSafeConnection]()
_forking = threading.Lock()


def _pause() -> None:
    _forking.acquire()
    for link in _live[::-1]:  # readers are the newest, and decisions go on while they finish
        link.lock.acquire()
        _paused.append(link)
        link.close()


def _go_on() -> None:
    while _paused:
        _paused.pop().lock.release()
    _forking.release()


if sys.platform != "win32":
    os.register_at_fork(before=_pause, after_in_parent=_go_on, after_in_child=_go_on)
