"""Where a study's finished cells are kept, so that it can be resumed."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reweigh.studies.runner._cells import Cell, FinishedCell
from reweigh.studies.runner._results import FORMAT_VERSION, Record

CELLS_FILE = "cells.sqlite"
_DAMAGED = ("SQLITE_NOTADB", "SQLITE_CORRUPT")


class KeptCells:
    """Finished cells, each written whole or not at all. With no folder, only in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._path = folder or Path(), folder and folder / CELLS_FILE
        with self._explaining():
            self._database = sqlite3.connect(self._path or ":memory:", isolation_level=None)
        try:
            with self._explaining():
                self._prepare()
        except BaseException:
            self.close()
            raise

    def get(self, cell: Cell) -> Record | None:
        with self._explaining():
            query = "SELECT result FROM cells WHERE key = ?"
            found = self._database.execute(query, [cell.key]).fetchone()
        lacks_log = cell.keep_log and not (self._folder / cell.log_name()).is_file()
        return None if found is None or lacks_log else json.loads(found[0])

    def put(self, cell: Cell, done: FinishedCell) -> None:
        if done.log is not None:
            done.log.save(self._folder / cell.log_name())
        with self._explaining():
            self._database.execute("INSERT OR REPLACE INTO cells VALUES (?, ?)", done[:2])

    def close(self) -> None:
        self._database.close()

    def _prepare(self) -> None:
        # No wait for the disk after each cell, and no shared memory, which network disks lack.
        self._database.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; "
            "PRAGMA synchronous = NORMAL"
        )
        (found,) = self._database.execute("PRAGMA user_version").fetchone()
        if found not in (0, FORMAT_VERSION):
            raise ValueError(
                f"{self._path} has format version {found}, and this reweigh reads version "
                f"{FORMAT_VERSION}: upgrade reweigh, or choose another folder"
            )
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS cells (key TEXT PRIMARY KEY, result TEXT)"
        )
        self._database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if error.sqlite_errorname.startswith(_DAMAGED):
                raise ValueError(
                    f"{self._path} is damaged ({error}): delete the file to start afresh"
                ) from error
            raise OSError(f"cannot write {self._path}: {error}") from error
