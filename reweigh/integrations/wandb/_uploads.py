"""What takes time to send: tables, plots, artifacts, and the runs of a study's configurations."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path

import wandb
from matplotlib.figure import Figure

from reweigh._support.documents import Document
from reweigh._support.files import scratch_folder
from reweigh.callbacks import CellRecord
from reweigh.data.log import BanditLog
from reweigh.policy.learned import LearnedPolicy

_TABLE_ROWS = 10_000  # W&B cuts a longer table short
_INHERITED = (
    *("mode", "base_url", "api_key", "root_dir"),
    *("x_disable_stats", "x_disable_meta", "x_disable_machine_info"),
)
_OF_THE_TRIAL = ("WANDB_SWEEP", "WANDB_LAUNCH", "WANDB_RUN_ID", "WANDB_RESUME")
_APART = f"import json, sys, {__name__} as runs; runs.send(**json.load(sys.stdin))"


def log_table(run: wandb.Run, key: str, rows: Sequence[Mapping[str, object]]) -> None:
    """A long table goes on under `key`_2, `key`_3 and so on."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    for page, start in enumerate(range(0, len(rows), _TABLE_ROWS), 1):
        data = [[row.get(name) for name in columns] for row in rows[start : start + _TABLE_ROWS]]
        table = wandb.Table(columns=columns, data=data, allow_mixed_types=True)
        run.log({key if page == 1 else f"{key}_{page}": table})


def log_plot(run: wandb.Run, key: str, draw: Callable[[], Figure]) -> None:
    with scratch_folder() as folder:
        draw().savefig(folder / "plot.png", dpi=150)
        run.log({f"plots/{key}": wandb.Image(str(folder / "plot.png"))})


class Artifacts:
    """A run's logs and policies, with the edges between them in W&B's lineage graph."""

    def __init__(self) -> None:
        self._logs: dict[str, wandb.Artifact] = {}
        self._used: set[str] = set()

    def add_log(self, run: wandb.Run, log: BanditLog, collected_here: bool) -> None:
        metadata = {
            "log_id": log.run_id,
            "first_round": log.first_round,
            "rounds": len(log),
            "n_actions": log.n_actions,
            "n_features": len(log.feature_names),
        }
        name = f"log-{log.run_id}"
        artifact = _artifact(name, "log", "log.parquet", log.save, metadata)
        if collected_here or run.offline:  # where W&B cannot mark an input
            self._logs[name] = run.log_artifact(artifact)
        else:
            run.use_artifact(artifact)
            self._used.add(name)

    def add_policy(self, run: wandb.Run, policy: LearnedPolicy) -> None:
        lineage = policy.learned_from[0]
        metadata = {
            "chosen": policy.selection.get("chosen"),
            "lineage": {
                "log_id": lineage.run_id,
                "log_artifact": self._source_of(policy),
                "start": lineage.start,
                "stop": lineage.stop,
            },
        }
        name = f"policy-{lineage.run_id}"
        run.log_artifact(_artifact(name, "policy", "policy.rwp", policy.save, metadata))

    def use_log_of(self, run: wandb.Run, policy: LearnedPolicy) -> None:
        if run.offline or (name := self._source_of(policy)) in self._used:
            return
        self._used.add(name)
        if name in self._logs:
            run.use_artifact(self._logs[name].wait())
        else:
            with contextlib.suppress(wandb.errors.CommError):  # no run has uploaded that log
                run.use_artifact(f"{name}:latest", type="log")

    def _source_of(self, policy: LearnedPolicy) -> str:
        """Some rows of a run, such as those about some units, have its id with more after a dot."""
        name = f"log-{policy.learned_from[0].run_id}"
        return name if name in {*self._logs, *self._used} else name.partition(".")[0]


def _artifact(
    name: str, kind: str, file: str, save: Callable[[Path], None], metadata: Mapping[str, object]
) -> wandb.Artifact:
    artifact = wandb.Artifact(name, type=kind, metadata=dict(metadata))
    with scratch_folder() as folder:
        save(folder / file)
        artifact.add_file(str(folder / file))  # W&B takes its own copy
    return artifact


def log_configurations(parent: wandb.Run, group: str, cells: Sequence[Document]) -> None:
    """Each as a run of its own, with curves under common keys."""
    configurations: dict[str, list[Document]] = {}
    for cell in sorted(cells, key=lambda cell: cell.get("seed", 0)):
        for line in cell.lines() if isinstance(cell, CellRecord) else [cell]:
            configurations.setdefault(json.dumps(line.get("settings", {})), []).append(line)
    job: Document = {
        "place": {
            "project": parent.project or None,
            "entity": parent.entity or None,
            "group": group,
        },
        "settings": {name: value for name, value in parent.settings if name in _INHERITED},
        "runs": [_contents(lines) for lines in configurations.values()],
    }
    if not (parent.sweep_id or parent.settings.launch):
        send(**job)
        return
    # W&B gives every run of such a process the trial's id and config, whatever is asked for.
    variables = {key: x for key, x in os.environ.items() if not key.startswith(_OF_THE_TRIAL)}
    done = subprocess.run(
        [sys.executable, "-P", "-c", _APART],
        input=json.dumps(job),
        env=variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise wandb.Error(done.stderr.strip().rpartition("\n")[2])


def send(place: Document, settings: Document, runs: Sequence[Document]) -> None:
    for contents in runs:
        with wandb.init(
            **place,
            id=uuid.uuid4().hex,  # or a WANDB_RUN_ID meant for the parent would name them all
            name=contents["name"],
            job_type="configuration",
            config=contents["config"],
            reinit="create_new",
            settings=wandb.Settings(**settings, silent=True, console="off"),
        ) as run:
            run.define_metric("round")
            for keys in ("collect/*", "mean/*"):
                run.define_metric(keys, step_metric="round")
            for row in contents["history"]:
                run.log(row)
            log_table(run, "seeds", contents["seeds"])
            run.summary.update(_means("mean", contents["seeds"]))


def _contents(cells: Sequence[Document]) -> Document:
    """Of one configuration's run, from its cell under each seed."""
    setting = cells[0].get("settings", {})
    labels = [str(setting[kind]) for kind in ("env", "agent", "learner") if kind in setting]
    return {
        "name": ", ".join(labels or [f"{key}={x}" for key, x in setting.items()])[:128] or None,
        "config": {**setting, "seeds": [cell.get("seed") for cell in cells]},
        "seeds": [{key: cell[key] for key in cell if key != "settings"} for cell in cells],
        "history": _history([cell for cell in cells if isinstance(cell, CellRecord)]),
    }


def _history(cells: Sequence[CellRecord]) -> list[Document]:
    points: dict[int, dict[str, list[Mapping[str, object]]]] = {}
    for cell in cells:
        play = cell.play or {}
        for values in zip(*play.values(), strict=True):
            row = dict(zip(play, values, strict=True))
            points.setdefault(int(row.pop("round")), {}).setdefault("collect", []).append(row)
        for rounds, measured in cell.by_rounds().items():
            points.setdefault(rounds, {}).setdefault("mean", []).append(measured)
    return [
        {"round": at}
        | {key: x for prefix, rows in points[at].items() for key, x in _means(prefix, rows).items()}
        for at in sorted(points)
    ]


def _means(prefix: str, rows: Sequence[Mapping[str, object]]) -> dict[str, float]:
    """The mean over seeds of each number that every seed has."""
    columns = {
        name: [x for row in rows if isinstance(x := row.get(name), Real)] for name in rows[0]
    }
    return {
        f"{prefix}/{name}": sum(map(float, values)) / len(rows)
        for name, values in columns.items()
        if name != "seed" and len(values) == len(rows)
    }
