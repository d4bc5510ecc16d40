"""`run_study`: from a study's name or a grid to its table, plots and report."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from reweigh._support.documents import json_safe
from reweigh._support.files import PathLike, atomic_path, read_only, require_writable, sole_writer
from reweigh._support.spreading import Cluster
from reweigh._support.validation import whole_number
from reweigh.callbacks import Callback, Notifier
from reweigh.report.rendering import write_page
from reweigh.studies._results import FORMAT_VERSION, Results, Row
from reweigh.studies._scheduling import CELLS_FILE, Measured, measure_all
from reweigh.studies._study import Conclusion, Study
from reweigh.studies.built_in import BUILT_IN
from reweigh.studies.grid._reading import grid_study, read_grid

_OUTPUTS = ("results.parquet", "summary.json", "report.html")
_MOST_WARNINGS = 10
_MOST_CELLS = 1_000_000


@dataclass(frozen=True, repr=False, eq=False)
class StudyResult:
    """What a study found. Printing it gives the findings.

    Attributes:
        summary: What `--json` prints: the headline, the findings, the warnings and the tables.
        table: The results by column, fit for any data frame's constructor.
        figures: The plots, by name.
        tables: A grid's further tables, "curves" and "estimates", in the form of `table`.
    """

    summary: dict[str, Any]
    table: dict[str, np.ndarray]
    figures: dict[str, Figure]
    tables: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"- {finding}" for finding in self.summary["findings"]]
        lines += [f"Warning: {note}" for note in self.summary["warnings"]]
        return "\n".join([self.summary["headline"], *lines])


def run_study(
    study: PathLike | Mapping[str, object],
    *,
    out: PathLike | None = None,
    seeds: int | None = None,
    seed: int = 0,
    large: bool = False,
    keep_logs: bool = False,
    jobs: int | None = None,
    cluster: Cluster | None = None,
    callbacks: Iterable[Callback] = (),
) -> StudyResult:
    """Repeat an experiment over seeds and settings.

    Args:
        study: The name of a built-in study, or a grid as a TOML file or a dict of the same keys.
        out: A folder for the table, the plots and the report. Finished cells are kept there, and
            are not run again. Without it nothing is written.
        seeds: How many seeds each setting is run under. By default the study says.
        seed: The first of them.
        large: Whether a built-in study takes more seeds and longer runs.
        keep_logs: Whether each cell's log is written to `out`, under `logs`.
        jobs: The number of processes, by default one a core. It does not change the results.
        cluster: A Dask scheduler's address or a Client, in place of `jobs`.
        callbacks: These are told of each finished cell.

    Returns:
        The findings, the table and the plots.

    Examples:
        >>> grid = {"envs": "margin", "agents": "uniform", "learners": "softmax", "rounds": 50}
        >>> run_study(grid, seeds=2, jobs=1).table["seed"].tolist()
        [0, 1]
    """
    plan = find_study(study, large, keep_logs)
    command = f"run_study({plan.name!r}, seeds={seeds}, seed={seed}, large={large})"
    return conduct(plan, out, seeds, seed, jobs, cluster, callbacks, command)


def find_study(
    study: PathLike | Mapping[str, object], large: bool, keep_logs: bool = False
) -> Study:
    found = _study_named(study, large)
    if keep_logs and found.keep_logs is None:
        raise ValueError(f"the study {found.name} cannot keep its logs; a grid can")
    return replace(found, keep_logs=True) if keep_logs else found


def _study_named(study: PathLike | Mapping[str, object], large: bool) -> Study:
    if isinstance(study, str) and study in BUILT_IN:
        return BUILT_IN[study](large)
    is_file = isinstance(study, str | os.PathLike) and Path(study).is_file()
    if not (is_file or isinstance(study, Mapping)):
        raise ValueError(
            f"{str(study)!r} is neither a grid file nor one of the studies {', '.join(BUILT_IN)}"
        )
    if large:
        raise ValueError("only a built-in study has a large setting; a grid sets its own size")
    return grid_study(study) if isinstance(study, Mapping) else read_grid(Path(study))


def conduct(
    study: Study,
    out: PathLike | None,
    seeds: int | None,
    seed: int,
    jobs: int | None,
    cluster: Cluster | None,
    callbacks: Iterable[Callback],
    command: str,
) -> StudyResult:
    span = _seed_range(study, seeds, seed)
    jobs = None if jobs in (None, -1) else whole_number("jobs", jobs, 1)
    if jobs is not None and cluster is not None:
        raise ValueError("give jobs or a cluster, not both: a cluster brings its own workers")
    if study.keep_logs and out is None:
        raise ValueError("keep_logs needs `out`, the folder that the logs are written to")
    notifier = Notifier(callbacks)
    with read_only(study.inputs), _claimed(out, bool(study.keep_logs)) as folder:
        measured = measure_all(study, span, folder, jobs, cluster, notifier)
        conclusion = study.conclude(measured.table)
        result = StudyResult(
            _summary(study, span, measured, conclusion),
            measured.table.columns,
            {name: figure for name, (figure, _) in conclusion.figures.items()},
            {name: table.columns for name, table in measured.table.beside.items()},
        )
        if folder is not None:
            _write_results(folder, result)
            _write_report(folder / "report.html", study, conclusion, result.summary, command)
    notifier.on_end("study", result.summary)
    return result


@contextmanager
def _claimed(out: PathLike | None, keep_logs: bool) -> Iterator[Path | None]:
    """The folder, once it is known that this run, and no other, can write there."""
    if out is None:
        yield None
        return
    with sole_writer(Path(out, CELLS_FILE), out):
        for name in (*_OUTPUTS, *["logs/log.parquet"] * keep_logs):
            require_writable(Path(out, name))
        try:
            yield Path(out)
        except OSError as error:
            error.add_note(f"The finished cells are kept in {out}, and are not run again.")
            raise


def _write_results(folder: Path, result: StudyResult) -> None:
    for name, columns in {"results": result.table, **result.tables}.items():
        Results(columns).write(folder / f"{name}.parquet")
    with atomic_path(folder / "summary.json") as scratch:
        scratch.write_text(json.dumps(result.summary, indent=1), encoding="utf-8")
    for name, figure in result.figures.items():
        with atomic_path(folder / f"{name}.png") as scratch:
            figure.savefig(scratch, format="png", dpi=150)


def _seed_range(study: Study, seeds: int | None, first: int) -> range:
    count = whole_number("seeds", study.seeds if seeds is None else seeds, 1)
    if (cells := count * len(study.settings)) > _MOST_CELLS:
        raise ValueError(f"the study has {cells:,} cells, past the limit of {_MOST_CELLS:,}")
    if whole_number("seed", first) + count > 2**31:  # some agents take no larger seed
        raise ValueError(f"seeds must stay under {2**31:,}, and these start at {first:,}")
    return range(first, first + count)


def _summary(
    study: Study, span: range, measured: Measured, conclusion: Conclusion
) -> dict[str, object]:
    tables = {name: json_safe(list(rows)) for name, rows in conclusion.tables.items()}
    summary = {
        "format_version": FORMAT_VERSION,
        "study": study.name,
        "seeds": len(span),
        "first_seed": span.start,
        "cells": measured.cells,
        "reused_cells": measured.reused,
        "headline": conclusion.headline,
        "as_hoped": None if conclusion.as_hoped is None else bool(conclusion.as_hoped),
        "findings": list(conclusion.findings),
        "warnings": _warnings(study, len(span), measured.warnings),
    }
    return dict(**summary, **tables)  # which refuses a table named like another key


def _warnings(study: Study, seeds: int, met: list[str]) -> list[str]:
    notes = met[:_MOST_WARNINGS]
    if len(met) > _MOST_WARNINGS:
        notes.append(f"{len(met) - _MOST_WARNINGS:,} rarer warnings are not shown.")
    if seeds < max(study.seeds // 2, 5):
        notes.insert(0, f"With only {seeds:,} seed(s), the findings and their intervals are rough.")
    return notes


def _write_report(
    path: Path, study: Study, conclusion: Conclusion, summary: Row, command: str
) -> None:
    tables = []
    for name in conclusion.tables:
        if columns := list(dict.fromkeys(key for row in summary[name] for key in row)):
            tables.append((name, columns, [[*map(row.get, columns)] for row in summary[name]]))
    write_page(
        path,
        "study.html",
        name=study.name,
        headline=conclusion.headline,
        lines=[f"{summary['cells']:,} runs; seeds for each setting: {summary['seeds']:,}."],
        tone={True: "good", False: "caution", None: ""}[conclusion.as_hoped],
        findings=conclusion.findings,
        warnings=summary["warnings"],
        figures=conclusion.figures.values(),
        tables=tables,
        about=study.about,
        command=command,
    )
