"""Writing a journal, which any number of threads and processes may do at once."""

import json
import os
import sqlite3
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np

from reweigh._core.candidates import Candidates
from reweigh._core.offers import one_offer
from reweigh._serving.arguments import Key
from reweigh._serving.contexts import ContextRow
from reweigh._support.files import PathLike, WriteError, require_writable
from reweigh.formats.ingest.late_rewards._journal import Journalled, read_journal
from reweigh.formats.stored._archive import FormatError
from reweigh.formats.stored._journal_file import (
    DESCRIBED,
    LIVE_RUN,
    PATIENCE,
    SCHEMA,
    Version,
    require_journal,
    versions_of,
)

_PAGE_BYTES = 1024  # each commit writes whole pages, and a decision is far smaller than one
_PAGES_BETWEEN_SYNCS = 4000


class StoredDecision(NamedTuple):
    """A row of the table `decisions`, without its number and its clock."""

    id: Key
    version: int
    time: float | None
    unit: Key | None
    context: bytes
    texts: str | None
    kept: str | None
    mask: bytes | None
    candidates: str | None
    action: int
    probabilities: bytes
    learned: int | None

    @property
    def row(self) -> ContextRow:
        return ContextRow(
            np.frombuffer(self.context, "<f8"), json.loads(self.texts) if self.texts else {}
        )

    @property
    def offers(self) -> Candidates | None:
        """If the candidates were a table. The action and the probabilities then go by its rows."""
        if self.candidates is None or not self.candidates.startswith(DESCRIBED):
            return None
        return one_offer(json.loads(self.candidates))

    @property
    def propensity(self) -> float:
        return float(np.frombuffer(self.probabilities, "<f8")[self.action])


class JournalEntry(NamedTuple):
    """A decision, with its reward if it has one."""

    number: int
    reward_number: int | None
    reward: float | None
    reward_time: float | None
    decision: StoredDecision


_ENTRY = "SELECT decisions.number, rewards.number, reward, rewards.time, " + ", ".join(
    f"decisions.{name}" for name in StoredDecision._fields
)
_FIND = (
    f"{_ENTRY} FROM decisions LEFT JOIN rewards ON decision = decisions.number "
    "WHERE CAST(id AS TEXT) = ?"
)
_REWARDED = (
    f"{_ENTRY} FROM rewards JOIN decisions ON decision = decisions.number "
    "WHERE rewards.number > ? ORDER BY rewards.number LIMIT ?"
)
# Processes read the clock in one order and may write in another, but times never go back.
_ADD_DECISION = (
    f"INSERT INTO decisions ({', '.join(StoredDecision._fields)}, clock) "
    f"VALUES ({'?, ' * len(StoredDecision._fields)}"
    "max(?, coalesce((SELECT clock FROM decisions ORDER BY number DESC LIMIT 1), 0))) "
    "ON CONFLICT DO NOTHING"
)
_ADD_REWARD = "INSERT INTO rewards VALUES (NULL, ?, ?, ?, ?) ON CONFLICT DO NOTHING"


class Journal:
    """In a file, or without a `path` in memory. Hold `lock` around every use."""

    AT_ONCE = 1000

    def __init__(self, path: PathLike | None = None, image: bytes | None = None) -> None:
        """`image` is what another journal's method of that name returned."""
        self._connection: sqlite3.Connection | None = None
        self.lock, self._name = threading.RLock(), path
        self.path = None if path is None else require_writable(path).resolve()
        if self.path is not None:
            _on_disk.add(self)
        with self.lock, self._errors():
            if image is not None:
                self._database.deserialize(image)
            self._prepare()
            self.run_id = str(self.setting("run_id"))

    def close(self) -> None:
        """Let go of the file until it is next needed."""
        if self.path is not None and self._connection is not None:
            self._connection.close()
            self._connection = None

    def __del__(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def find(self, id: Key) -> JournalEntry | None:
        rows = self._rows(_FIND, (str(id),))
        return _entry(rows[0]) if rows else None

    def rewarded_after(self, reward_number: int) -> list[JournalEntry]:
        """Up to `AT_ONCE` of the next rewards, in the order of their reports."""
        return [*map(_entry, self._rows(_REWARDED, (reward_number, self.AT_ONCE)))]

    def pending(self) -> list[Key]:
        unrewarded = "number NOT IN (SELECT decision FROM rewards)"
        query = f"SELECT id FROM decisions WHERE {unrewarded} ORDER BY number"
        return [id for (id,) in self._rows(query)]

    def size(self) -> int:
        return self._rows("SELECT coalesce(max(number), 0) FROM decisions")[0][0]

    def has_tables_of_candidates(self) -> bool | None:
        """All of its decisions have, or none. None while it has no decision."""
        first = self._rows("SELECT candidates FROM decisions LIMIT 1")
        return (first[0][0] or "").startswith(DESCRIBED) if first else None

    def last_rewarded(self) -> int:
        """The number of the latest decision that has a reward, or 0."""
        return self._rows("SELECT coalesce(max(decision), 0) FROM rewards")[0][0]

    def add_decision(self, decision: StoredDecision) -> bool:
        """False if its id is taken."""
        return self._insert(_ADD_DECISION, (*decision, self._clock())) is not None

    def add_reward(self, decision: int, reward: float, time: float | None) -> int | None:
        """The reward's number, or None if the decision has one already."""
        return self._insert(_ADD_REWARD, (decision, reward, time, self._clock()))

    def setting(self, name: str) -> str | int | None:
        rows = self._rows("SELECT value FROM settings WHERE name = ?", (name,))
        return rows[0][0] if rows else None

    def put(self, name: str, value: str | int, *, replace: bool) -> None:
        verb = "REPLACE" if replace else "INSERT OR IGNORE"
        self._rows(f"{verb} INTO settings VALUES (?, ?)", (name, value))

    def claim(self, counter: str, count: int) -> int:
        """The first of `count` numbers that nobody else gets, even after a power cut."""
        self._rows("PRAGMA synchronous = FULL")
        try:
            with self.transaction():
                first = int(self.setting(counter) or 0)
                self.put(counter, first + count, replace=True)
        finally:
            self._rows("PRAGMA synchronous = NORMAL")
        return first

    def settle_kinds(self, proposed: Mapping[str, str]) -> dict[str, str]:
        """Every feature's kind. The first to be proposed for it stands."""
        with self.transaction():
            for pair in proposed.items():
                self._rows("INSERT OR IGNORE INTO features VALUES (?, ?)", pair)
            return dict(self._rows("SELECT * FROM features"))

    def versions(self) -> dict[int, Version]:
        with self._errors():
            return versions_of(self._database)

    def register(self, choose: Callable[[list[Version]], Version]) -> tuple[int, Version]:
        """Number the version that `choose` makes in view of the earlier ones."""
        with self.transaction():
            version = choose([*self.versions().values()])
            stored = version.name, json.dumps(version.labels), json.dumps(version.features)
            self._rows("INSERT OR IGNORE INTO versions VALUES (NULL, ?, ?, ?)", stored)
            same = "(name, action_labels, feature_names) = (?, ?, ?)"
            return self._rows(f"SELECT number FROM versions WHERE {same}", stored)[0][0], version

    def snapshot(self, version: int) -> tuple[int, bytes] | None:
        """How many rewards that version's agent had learned from, and its state then."""
        rows = self._rows("SELECT learned, state FROM snapshots WHERE version = ?", (version,))
        return rows[0] if rows else None

    def add_snapshot(self, version: int, learned: int, state: bytes) -> None:
        self._rows(
            "INSERT INTO snapshots VALUES (?1, ?2, ?3) "
            "ON CONFLICT (version) DO UPDATE SET learned = ?2, state = ?3 WHERE learned < ?2",
            (version, learned, state),
        )

    def read(self) -> Journalled | None:
        with self._errors():
            if self.path is None:
                with self.lock:
                    return read_journal(self._database)
            with closing(self._connect()) as own:  # so that decisions go on meanwhile
                return read_journal(own)

    def image(self) -> bytes:
        with self._errors():
            image = bytearray(self._database.serialize())
        image[18:20] = b"\1\1"  # SQLite's mark of a database without a write-ahead log
        return bytes(image)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._rows("BEGIN IMMEDIATE")
        try:
            yield
            self._rows("COMMIT")
        finally:
            self._database.rollback()

    @property
    def _database(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = self._connect()
        return self._connection

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(
            self.path or ":memory:", PATIENCE, isolation_level=None, check_same_thread=False
        )
        database.execute("PRAGMA trusted_schema = OFF")
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute(f"PRAGMA wal_autocheckpoint = {_PAGES_BETWEEN_SYNCS}")
        return database

    def _prepare(self) -> None:
        self._rows(f"PRAGMA page_size = {_PAGE_BYTES}")
        with self.transaction():
            if not self._rows("SELECT 1 FROM sqlite_master"):
                for statement in SCHEMA:
                    self._rows(statement)
                # No draw depends on this name, and two Deciders on one seed must not share it.
                self.put("run_id", LIVE_RUN + uuid.uuid4().hex, replace=True)
            require_journal(self._database, self._name)
        deadline = time.monotonic() + PATIENCE
        while self.path is not None:
            try:
                self._database.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:  # SQLite does not wait for this lock
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _clock(self) -> int | None:
        return None if self.path is None else time.time_ns() // 1000

    def _rows(self, query: str, values: Sequence[object] = ()) -> list[tuple]:
        try:
            return self._database.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from error

    def _insert(self, query: str, values: Sequence[object]) -> int | None:
        try:
            cursor = self._database.execute(query, values)
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from error
        return cursor.lastrowid if cursor.rowcount else None

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise self._explained(error) from error

    def _explained(self, error: sqlite3.DatabaseError) -> Exception:
        if self._name is None:
            return ValueError(f"the decisions are damaged: {error}")
        if isinstance(error, sqlite3.OperationalError):
            return WriteError(None, str(error), os.fspath(self._name))
        return FormatError(f"{self._name} is damaged, or is not a reweigh journal: {error}")


def _entry(row: tuple) -> JournalEntry:
    return JournalEntry(row[0], row[1], row[2], row[3], StoredDecision._make(row[4:]))


# A connection that crosses a fork corrupts its database, and web servers fork after they start.
_on_disk: weakref.WeakSet[Journal] = weakref.WeakSet()
_forking, _paused = threading.Lock(), list[Journal]()


def _pause() -> None:
    _forking.acquire()
    for journal in list(_on_disk):
        journal.lock.acquire()
        _paused.append(journal)
        journal.close()


def _go_on() -> None:
    while _paused:
        _paused.pop().lock.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_go_on, after_in_child=_go_on)
