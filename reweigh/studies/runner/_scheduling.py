"""Running a study's cells: here, on every core, or on a cluster."""

import json
import os
import uuid
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import joblib

from reweigh._core.callbacks import Notifier
from reweigh.studies.runner._cells import Cell, code_digest, kept_cells, run_cell, setting_digest
from reweigh.studies.runner._results import Record, Results, Row
from reweigh.studies.runner._study import Study

if TYPE_CHECKING:
    from reweigh.integrations.dask import Cluster


class Measured(NamedTuple):
    table: Results
    cells: int
    reused: int
    warnings: list[str]


def measure_all(
    study: Study,
    seeds: range,
    store: Path | None,
    jobs: int | None,
    cluster: "Cluster | None",
    notifier: Notifier,
) -> Measured:
    """Run the cells that `store` lacks. The table's order is the plan's, whoever finishes first."""
    cells = _plan(study, seeds)
    with kept_cells(store) as kept:
        results = {key: found for key in cells if (found := kept.get(key)) is not None}
        reused = len(results)
        config = {"name": study.name, "seeds": len(seeds), "cells": len(cells), "reused": reused}
        waiting = [cell for key, cell in cells.items() if key not in results]
        notifier.on_start("study", len(cells), config)
        for key, found in results.items():
            notifier.on_step("study", _record(study, cells[key], found["rows"]))
        with closing(_finished(waiting, jobs, cluster)) as finished:
            for key, result in finished:
                kept.put(key, result)
                results[key] = json.loads(result)
                notifier.on_step("study", _record(study, cells[key], results[key]["rows"]))
    rows = [cell.columns() | row for key, cell in cells.items() for row in results[key]["rows"]]
    notes = Counter(note for key in cells for note in results[key]["warnings"])
    warnings = [f"In {n:,} of {len(cells):,} cells: {note}" for note, n in notes.most_common()]
    return Measured(Results.of(rows), len(cells), reused, warnings)


def _record(study: Study, cell: Cell, rows: Sequence[Row]) -> Record:
    """A cell for the callbacks, with each measured number under a name such as "regret/512"."""
    settings = cell.columns()
    record = {"seed": settings.pop("seed"), "settings": settings}
    for row in rows:
        place = [str(row[name]) for name in study.row_names if name in row]
        for name, value in row.items():
            if isinstance(value, float | bool) and "." not in name:
                record["/".join([name, *place])] = value
    return record


def _plan(study: Study, seeds: range) -> dict[str, Cell]:
    digests = [setting_digest(study.name, setting) for setting in study.settings]
    # Seed by seed, so that a setting which fails does so early.
    cells = (
        Cell(f"{digest}/{seed}", study.measure, setting, seed, code_digest())
        for seed in seeds
        for digest, setting in zip(digests, study.settings, strict=True)
    )
    return {cell.key: cell for cell in cells}


def _finished(
    cells: Sequence[Cell], jobs: int | None, cluster: "Cluster | None"
) -> Generator[tuple[str, str], None, None]:
    workers = min(jobs or joblib.cpu_count(), len(cells))
    if cluster is not None and cells:
        from reweigh.integrations.dask import _map_unordered

        yield from _map_unordered(run_cell, cells, cluster)
    elif workers <= 1:
        yield from map(run_cell, cells)
    else:
        # joblib reuses workers whose arguments match, and theirs may be an older user's module.
        fresh = {"initializer": os.fspath, "initargs": (uuid.uuid4().hex,)}
        with joblib.parallel_config("loky", inner_max_num_threads=1, **fresh):
            parallel = joblib.Parallel(workers, return_as="generator_unordered", max_nbytes=None)
            yield from parallel(map(joblib.delayed(run_cell), cells))
