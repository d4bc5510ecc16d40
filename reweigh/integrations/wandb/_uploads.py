"""What takes time to send to a run: tables, plots, artifacts, and a study's runs."""

import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import wandb

from reweigh._core.log import (
    BanditLog,
)
from reweigh._support.registry import lookup

_TABLE_ROWS = 10_000  # W&B cuts a longer table short
_INHERITED = (
    *("mode", "base_url", "api_key", "root_dir"),
    *("x_disable_stats", "x_disable_meta", "x_disable_machine_info"),
)

Row = Mapping[str, Any]


def log_table(run: Any, key: str, rows: Sequence[Row]) -> None:
    """A long table goes on under `key`_2, `key`_3 and so on."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    for page, start in enumerate(range(0, len(rows), _TABLE_ROWS), 1):
        data = [[row.get(name) for name in columns] for row in rows[start : start + _TABLE_ROWS]]
        table = wandb.Table(columns=columns, data=data, allow_mixed_types=True)
        run.log({key if page == 1 else f"{key}_{page}": table})


def log_plot(run: Any, key: str, plot: str, *arguments: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plot.png")
        getattr(lookup("plots"), plot)(*arguments).savefig(path, dpi=150)
        run.log({f"plots/{key}": wandb.Image(str(path))})


def log_artifact_name(log_run_id: str) -> str:
    return f"log-{log_run_id}"


def upload_log(run: Any, log: BanditLog) -> None:
    metadata = {
        "log_id": log.run_id,
        "first_round": log.first_round,
        "rounds": len(log),
        "n_actions": log.n_actions,
        "n_features": len(log.feature_names),
    }
    _upload(run, log_artifact_name(log.run_id), "log", "log.parquet", log.save, metadata)


def upload_policy(run: Any, policy: Any) -> None:
    lineage = policy.learned_from[0]
    metadata = {
        "chosen": policy.selection.get("chosen"),
        "lineage": {
            "log_id": lineage.run_id,
            "log_artifact": log_artifact_name(lineage.run_id),
            "start": lineage.start,
            "stop": lineage.stop,
        },
    }
    _upload(run, f"policy-{lineage.run_id}", "policy", "policy.rwp", policy.save, metadata)


def _upload(
    run: Any, name: str, kind: str, file: str, save: Callable[[Path], None], metadata: Row
) -> None:
    artifact = wandb.Artifact(name, type=kind, metadata=dict(metadata))
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder, file))
        artifact.add_file(str(Path(folder, file)))  # W&B takes its own copy
    run.log_artifact(artifact)


def log_configuration(parent: Any, group: str, setting: Row, cells: Sequence[Row]) -> None:
    """One configuration of a study, with all its seeds, as a run of its own in `group`."""
    inherited = {name: getattr(parent.settings, name) for name in _INHERITED}
    run = wandb.init(
        project=parent.project or None,
        entity=parent.entity or None,
        id=uuid.uuid4().hex,  # or a WANDB_RUN_ID meant for the parent would name them all
        name=", ".join(f"{name}={value}" for name, value in setting.items())[:128] or None,
        group=group,
        job_type="configuration",
        config={**setting, "seeds": [cell.get("seed") for cell in cells]},
        reinit="create_new",
        settings=wandb.Settings(**inherited, silent=True, console="off"),
    )
    try:
        rows = [{key: cell[key] for key in cell if key != "settings"} for cell in cells]
        log_table(run, "seeds", rows)
        run.summary.update(_means(rows))
    finally:
        run.finish()


def _means(rows: Sequence[Row]) -> dict[str, float]:
    """The mean over seeds of each number that every seed has."""
    columns: dict[str, list[Any]] = {name: [row.get(name) for row in rows] for name in rows[0]}
    return {
        f"mean/{name}": sum(values) / len(values)
        for name, values in columns.items()
        if name != "seed" and all(isinstance(value, Real) for value in values)
    }
