"""A Decider's journal as an SQLite file: its tables, and how it is recognised and opened."""

import json
import os
import sqlite3
from pathlib import Path
from typing import NamedTuple

from reweigh._support.labels import Label, as_labels
from reweigh.formats.stored._archive import FormatError, require_version

FORMAT_VERSION = 2
DESCRIBED = "[{"  # how `candidates` starts where it is a table, which version 1 never holds
APPLICATION_ID = int.from_bytes(b"rwgh")
LIVE_RUN = "live"  # how the id of a Decider's run starts
PATIENCE = 60.0  # seconds to wait for another process's write

# docs/files.md says what the columns hold. One without a type keeps 7 and "007" as they came.
SCHEMA = (
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value) WITHOUT ROWID",
    "CREATE TABLE features (name TEXT PRIMARY KEY, kind TEXT NOT NULL) WITHOUT ROWID",
    """CREATE TABLE versions (
        number INTEGER PRIMARY KEY, name TEXT NOT NULL, action_labels TEXT NOT NULL,
        feature_names TEXT NOT NULL, UNIQUE (name, action_labels, feature_names))""",
    """CREATE TABLE snapshots (
        version INTEGER PRIMARY KEY, learned INTEGER NOT NULL, state BLOB NOT NULL)""",
    """CREATE TABLE decisions (
        number INTEGER PRIMARY KEY, id NOT NULL, version INTEGER NOT NULL, time, unit,
        context BLOB NOT NULL, texts TEXT, kept TEXT, mask BLOB, candidates TEXT,
        action INTEGER NOT NULL, probabilities BLOB NOT NULL, learned INTEGER, clock INTEGER)""",
    "CREATE UNIQUE INDEX ids ON decisions (CAST(id AS TEXT))",
    """CREATE TABLE rewards (
        number INTEGER PRIMARY KEY, decision INTEGER NOT NULL UNIQUE, reward REAL NOT NULL,
        time, clock INTEGER)""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class Version(NamedTuple):
    """An agent or a policy in service, and what the places in its decisions' arrays stand for."""

    name: str
    labels: tuple[Label, ...]
    features: tuple[str, ...]


def versions_of(database: sqlite3.Connection) -> dict[int, Version]:
    """By number, oldest first."""
    return {
        number: Version(name, as_labels(json.loads(labels)), tuple(json.loads(features)))
        for number, name, labels, features in database.execute("SELECT * FROM versions ORDER BY 1")
    }


def require_journal(database: sqlite3.Connection, path: object) -> None:
    if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise FormatError(f"{path} is an SQLite database, but not a reweigh journal")
    version = database.execute("PRAGMA user_version").fetchone()[0]
    require_version(str(path), "journal", version, FORMAT_VERSION)


def open_journal(path: Path) -> sqlite3.Connection | None:
    """A connection for reading, or None if `path` is no database.

    Only SQLite may look into the file: a process that opens and closes it in any other way loses
    the locks of its own Deciders.
    """
    if not path.is_file() or not os.access(path, os.R_OK):
        return None
    path = path.resolve()
    # In a read-only folder SQLite cannot make the index of its write-ahead log.
    frozen = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    address = f"{path.as_uri()}?{'immutable=1' if frozen else 'mode=rw'}"
    database = sqlite3.connect(address, uri=True, timeout=PATIENCE, isolation_level=None)
    try:
        if database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            require_journal(database, path)
            return database
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
            database.close()
            raise FormatError(f"{path} is damaged, or cannot be opened: {error}") from error
    except FormatError:
        database.close()
        raise
    database.close()
    return None
