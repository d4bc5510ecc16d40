"""A Decider's journal as an SQLite file: its tables, and how damage to them is noticed."""

import json
import sqlite3
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from reweigh._support.labels import Label, as_labels
from reweigh.io.stored.archive import FormatError, require_version

FORMAT_VERSION = 3
DESCRIBED = "[{"  # how `candidates` starts where it is a table, which version 1 never holds
APPLICATION_ID = int.from_bytes(b"rwgh")
LIVE_RUN = "live"  # how the id of a Decider's run starts

# docs/files.md says what the columns hold. One without a type keeps 7 and "007" as they came.
# Each table also has a last column `checksum`. Before version 3 none had, there was no table
# `settled`, and `versions` and `rewards` ended before `digest` and `metrics`.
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
SCHEMA = (
    *(f"CREATE TABLE {name} ({own}, checksum INTEGER NOT NULL)" for name, own in TABLES.items()),
    "CREATE UNIQUE INDEX ids ON decisions (CAST(id AS TEXT))",
    # Only an index, of the decisions whose window is open.
    "CREATE TABLE waiting (time, decision INTEGER, PRIMARY KEY (time, decision)) WITHOUT ROWID",
)


class Version(NamedTuple):
    """An agent or a policy in service, and what the places in its decisions' arrays stand for."""

    name: str
    labels: tuple[Label, ...]
    features: tuple[str, ...]


def versions_of(database: sqlite3.Connection) -> dict[int, Version]:
    """By number, oldest first."""
    rows = database.execute("SELECT number, name, action_labels, feature_names FROM versions")
    return {number: as_version(*stored) for number, *stored in sorted(rows)}


def as_version(name: str, labels: str, features: str) -> Version:
    return Version(name, as_labels(json.loads(labels)), tuple(json.loads(features)))


def checksum(row: Sequence[object]) -> int:
    """Part of the format. SQLite checks the shape of its pages, and never the values in them."""
    cells = [(zlib.crc32(cell),) if type(cell) is bytes else cell for cell in row]
    return zlib.crc32(ascii(cells).encode())


def verified(table: str, row: tuple) -> tuple:
    """A whole row of that table, without its checksum."""
    if checksum(cells := row[:-1]) != row[-1]:
        raise sqlite3.DatabaseError(f"row {row[0]!r:.40} of `{table}` does not match its checksum")
    return cells


def format_version(database: sqlite3.Connection, path: object) -> int:
    """Anything but a journal that this release can read is refused."""
    if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise FormatError(f"{path} is an SQLite database, but not a reweigh journal")
    version = database.execute("PRAGMA user_version").fetchone()[0]
    require_version(str(path), "journal", version, FORMAT_VERSION)
    found = {sql for (sql,) in database.execute("SELECT sql FROM sqlite_master")}
    if found.issuperset(SCHEMA) != (version == FORMAT_VERSION):
        raise sqlite3.DatabaseError(f"its tables are not those of format version {version}")
    return version


def require_undamaged(database: sqlite3.Connection, version: int) -> None:
    """Goes through the whole file."""
    if (fault := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(fault.splitlines()[-1])
    for table in TABLES if version >= 3 else ():
        for row in database.execute(f"SELECT * FROM {table}"):
            verified(table, row)


def create_tables(database: sqlite3.Connection) -> None:
    for statement in SCHEMA:
        database.execute(statement)
    database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def upgrade_tables(database: sqlite3.Connection, version: int) -> None:
    """From version 1 or 2, within the caller's transaction. It leaves `settled` empty."""
    require_undamaged(database, version)
    old = [table for table in TABLES if table != "settled"]
    database.execute("DROP INDEX ids")
    for table in old:
        database.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    create_tables(database)
    for table in old:
        width = len(database.execute(f"SELECT * FROM {table}").description) - 1
        rows = (
            (*row, *[None] * width)[:width]
            for row in database.execute(f"SELECT * FROM old_{table}")
        )
        database.executemany(
            f"INSERT INTO {table} VALUES ({'?, ' * width}?)",
            ((*row, checksum(row)) for row in rows),
        )
        database.execute(f"DROP TABLE old_{table}")
