"""Running a study's cells here, on every core or on a cluster, and keeping the finished ones."""

import json
import os
import sqlite3
import uuid
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import joblib
from joblib.externals.loky.process_executor import TerminatedWorkerError

from reweigh._support.spreading import Cluster
from reweigh.callbacks import CellRecord, Notifier
from reweigh.studies._results import FORMAT_VERSION, Record, Results, Row
from reweigh.studies._study import (
    CURVES,
    Cell,
    FinishedCell,
    Study,
    code_digest,
    run_cell,
    setting_digest,
)

_SAFE_PATH = "PYTHONSAFEPATH"
CELLS_FILE = "cells.sqlite"
_DAMAGED = ("SQLITE_NOTADB", "SQLITE_CORRUPT")


class Measured(NamedTuple):
    table: Results
    cells: int
    reused: int
    warnings: list[str]


def measure_all(
    study: Study,
    seeds: range,
    folder: Path | None,
    jobs: int | None,
    cluster: Cluster | None,
    notifier: Notifier,
) -> Measured:
    """Run the cells that `folder` lacks. The table is in the plan's order, whoever ends first."""
    cells = _plan(study, seeds)
    with closing(_KeptCells(folder)) as kept:
        results = {key: found for key in cells if (found := kept.get(cells[key])) is not None}
        reused = len(results)
        config = {"name": study.name, "seeds": len(seeds), "cells": len(cells), "reused": reused}
        waiting = [cell for key, cell in cells.items() if key not in results]
        notifier.on_start("study", len(cells), config)
        for key, found in results.items():
            notifier.on_step("study", _record(study, cells[key], found))
        with closing(_finished(waiting, jobs, cluster)) as finished:
            for done in finished:
                kept.put(cells[done.key], done)
                results[done.key] = json.loads(done.result)
                notifier.on_step("study", _record(study, cells[done.key], results[done.key]))
    notes = Counter(note for key in cells for note in results[key]["warnings"])
    warnings = [f"In {n:,} of {len(cells):,} cells: {note}" for note, n in notes.most_common()]
    return Measured(_table(cells, results), len(cells), reused, warnings)


def _table(cells: dict[str, Cell], results: dict[str, Record]) -> Results:
    rows: list[Row] = []
    beside: dict[str, list[Row]] = {}
    for key, cell in cells.items():
        place, log = cell.columns(), {"log": cell.log_name()} if cell.keep_log else {}
        rows += [place | row | log for row in results[key]["rows"]]
        for name, columns in results[key]["beside"]:
            beside.setdefault(name, []).append(place | columns)
    table = Results.of(rows)
    table.beside = {name: Results.of(listed) for name, listed in beside.items()}
    return table


def _record(study: Study, cell: Cell, result: Record) -> CellRecord:
    settings, play = cell.columns(), dict(result["beside"]).get(CURVES)
    return CellRecord(settings.pop("seed"), settings, result["rows"], study.row_names, play)


def _plan(study: Study, seeds: range) -> dict[str, Cell]:
    digests = [setting_digest(study.name, setting) for setting in study.settings]
    # Seed by seed, so that a setting which fails does so early.
    cells = (
        Cell(f"{digest}/{seed}", study.measure, setting, seed, code_digest(), bool(study.keep_logs))
        for seed in seeds
        for digest, setting in zip(digests, study.settings, strict=True)
    )
    return {cell.key: cell for cell in cells}


def _finished(
    cells: Sequence[Cell], jobs: int | None, cluster: Cluster | None
) -> Generator[FinishedCell, None, None]:
    workers = min(jobs or joblib.cpu_count(), len(cells))
    if cluster is not None and cells:
        from reweigh.integrations.dask import _map_unordered

        yield from _map_unordered(run_cell, cells, cluster)
    elif workers <= 1:
        yield from map(run_cell, cells)
    else:
        with _fresh_workers():
            parallel = joblib.Parallel(workers, return_as="generator_unordered", max_nbytes=None)
            try:
                yield from parallel(map(joblib.delayed(run_cell), cells))
            except TerminatedWorkerError as error:
                raise OSError(
                    "a worker was killed, perhaps for lack of memory: try fewer jobs."
                ) from error


@contextmanager
def _fresh_workers() -> Iterator[None]:
    # joblib starts them with `python -m`, which would search the working folder first.
    before = os.environ.get(_SAFE_PATH, "")
    # It reuses workers whose arguments match, and theirs may be an older user's module.
    fresh = {"initializer": _set_safe_path, "initargs": (before, uuid.uuid4().hex)}
    _set_safe_path("1")
    try:
        with joblib.parallel_config("loky", inner_max_num_threads=1, **fresh):
            yield
    finally:
        _set_safe_path(before)


def _set_safe_path(value: str, *_: str) -> None:
    os.environ[_SAFE_PATH] = value  # Python takes an empty one as unset


class _KeptCells:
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
