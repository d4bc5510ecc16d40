"""Each configuration of a study as a run of its own, with curves under common keys."""

import json
import os
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from numbers import Real

import wandb

from reweigh._support.cell_record import CellRecord
from reweigh._support.strict_json import Document
from reweigh.integrations.wandb._uploads import log_table

_INHERITED = (
    *("mode", "base_url", "api_key", "root_dir"),
    *("x_disable_stats", "x_disable_meta", "x_disable_machine_info"),
)
_OF_THE_TRIAL = ("WANDB_SWEEP", "WANDB_LAUNCH", "WANDB_RUN_ID", "WANDB_RESUME")
_APART = f"import json, sys, {__name__} as runs; runs.send(**json.load(sys.stdin))"


def log_configurations(parent: wandb.Run, group: str, cells: Sequence[Document]) -> None:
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
        "settings": {name: getattr(parent.settings, name) for name in _INHERITED},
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
