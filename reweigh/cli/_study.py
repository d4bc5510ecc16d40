"""`study`: an experiment repeated over seeds and settings."""

from pathlib import Path
from typing import Annotated

import typer

from reweigh.cli._common import Json, Output, Wandb, command_line, followers
from reweigh.studies._run import BUILT_IN, conduct, find_study


def study(
    name: Annotated[
        str, typer.Argument(metavar="NAME|GRID.toml", help=f"{', '.join(BUILT_IN)}, or a grid.")
    ],
    *,
    folder: Annotated[
        Path,
        typer.Option("--out", help="The folder for the results. Cells finished there are reused."),
    ] = Path("reweigh-study"),
    seeds: Annotated[
        int | None, typer.Option(help="Runs for each setting; by default the study's own number.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The first seed; the others count up from it.")] = 0,
    large: Annotated[bool, typer.Option("--large", help="More seeds and longer runs.")] = False,
    keep_logs: Annotated[
        bool, typer.Option("--keep-logs", help="Also write each run's log, under logs/.")
    ] = False,
    jobs: Annotated[int | None, typer.Option(help="Processes; by default one a core.")] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    ] = None,
    wandb: Wandb = None,
    as_json: Json = False,
) -> Output:
    """Repeat an experiment over seeds and settings, and write a table, plots and a report."""
    plan = find_study(name, large, keep_logs)
    config = {"study": plan.name, "large": large, "seed": seed}
    with followers(as_json, wandb, "study", config, group=plan.name) as callbacks:
        result = conduct(plan, folder, seeds, seed, jobs, cluster, callbacks, command_line())
    reused, cells = result.summary["reused_cells"], result.summary["cells"]
    tables = ", ".join(f"{name}.parquet" for name in ("results", *result.tables))
    lines = [
        repr(result),
        f"Ran {cells - reused:,} cells, and reused {reused:,}.",
        f"Wrote {tables}, summary.json, report.html and the plots in {folder}",
    ]
    return Output(result.summary, "\n".join(lines))
