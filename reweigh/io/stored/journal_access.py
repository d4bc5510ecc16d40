"""Connections to a journal: none crosses a fork, and a reader's leaves nothing behind."""

import os
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from reweigh._support.files import scratch_folder
from reweigh.io.stored.archive import FormatError, blamed_on
from reweigh.io.stored.journal_counts import counts_path, lost_calls, read_counts
from reweigh.io.stored.journal_file import format_version, require_undamaged

PATIENCE = 60.0  # seconds to wait for another process's write
_MAGIC = b"SQLite format 3\0"
_PRAGMAS = (
    "trusted_schema = OFF",
    "synchronous = NORMAL",
    "wal_autocheckpoint = 0",  # the writer has its own, safer checkpoints
    "journal_size_limit = 16777216",  # so that a -wal file which a long read has swollen shrinks
)


def connect(path: Path | None, mode: str = "rw") -> sqlite3.Connection:
    """To memory without a `path`. Use it only under the lock of a `ForkSafeConnection`."""
    address = ":memory:" if path is None else f"{path.as_uri()}?mode={mode}"
    database = sqlite3.connect(
        address, timeout=PATIENCE, isolation_level=None, check_same_thread=False, uri=True
    )
    try:
        for pragma in _PRAGMAS:
            database.execute(f"PRAGMA {pragma}").fetchall()
    except BaseException:
        database.close()
        raise
    return database


class ForkSafeConnection:
    """Hold `lock` around every use. A fork waits for it, and closes the file until its next use.

    A child that inherits a connection believes that it holds its parent's locks, and loses
    commits. Web servers fork after they start. Never make one of these while holding another.
    """

    def __init__(self, path: Path | None, mode: str) -> None:
        self.lock, self.path, self._mode = threading.RLock(), path, mode
        self._database: sqlite3.Connection | None = None
        with _forking:
            _live.append(self)

    @property
    def database(self) -> sqlite3.Connection:
        if self._database is None:
            self._database = connect(self.path, self._mode)
        return self._database

    @property
    def in_transaction(self) -> bool:
        return self._database is not None and self._database.in_transaction

    def close(self) -> None:
        """Let go of the file until it is next needed."""
        if self._database is not None and self.path is not None:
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


class OpenJournal(NamedTuple):
    database: sqlite3.Connection  # in a transaction, so that it stays as it is
    version: int
    notes: list[str]


@contextmanager
def open_journal(name: Path) -> Iterator[OpenJournal | None]:
    """A journal that has been checked for damage, or None if the file is no database."""
    if not name.is_file() or not os.access(name, os.R_OK):
        yield None
        return
    path = name.resolve()
    with blamed_on(name, "journal"), ExitStack() as stack:
        wal = Path(f"{path}-wal")
        had_wal, counts = any(size for size, _ in _stamps(wal)), read_counts(path)
        link = ForkSafeConnection(_safe_to_open(path, stack), "rw")
        stack.callback(link.discard)
        stack.enter_context(link.lock)
        if not _is_database(link):
            yield None
            return
        database, notes = link.database, []
        version = format_version(database, name)
        require_undamaged(database, version)
        if lost := lost_calls(database, counts):
            raise FormatError(
                f"the journal {name} has {lost}. To go on with the rest, open it with a Decider, "
                f"or delete {counts_path(path).name}"
            )
        if version >= 3 and had_wal and counts is None:
            notes.append(
                f"{wal.name} came without {counts_path(path).name}, so if damage to it has lost "
                "the latest decisions, that cannot be noticed."
            )
        yield OpenJournal(database, version, notes)


def _is_database(link: ForkSafeConnection) -> bool:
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
    ours = not hasattr(os, "geteuid") or os.geteuid() in (0, path.stat().st_uid)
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


_live, _paused = list[ForkSafeConnection](), list[ForkSafeConnection]()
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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_go_on, after_in_child=_go_on)
