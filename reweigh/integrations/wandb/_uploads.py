"""What takes time to send to a run: tables, plots and artifacts."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import wandb

from reweigh._support.files import scratch_folder
from reweigh.data.log import BanditLog
from reweigh.policy.learned import LearnedPolicy

_TABLE_ROWS = 10_000  # W&B cuts a longer table short


def log_table(run: wandb.Run, key: str, rows: Sequence[Mapping[str, object]]) -> None:
    """A long table goes on under `key`_2, `key`_3 and so on."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    for page, start in enumerate(range(0, len(rows), _TABLE_ROWS), 1):
        data = [[row.get(name) for name in columns] for row in rows[start : start + _TABLE_ROWS]]
        table = wandb.Table(columns=columns, data=data, allow_mixed_types=True)
        run.log({key if page == 1 else f"{key}_{page}": table})


def log_plot(run: wandb.Run, key: str, plot: str, *arguments: object) -> None:
    from reweigh.report import figures

    with scratch_folder() as folder:
        getattr(figures, plot)(*arguments).savefig(folder / "plot.png", dpi=150)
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
        name = _name("log", log.run_id)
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
        name = _name("policy", lineage.run_id)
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
        name = _name("log", policy.learned_from[0].run_id)
        return name if name in {*self._logs, *self._used} else name.partition(".")[0]


def _name(kind: str, run_id: str) -> str:
    return f"{kind}-{run_id}"


def _artifact(
    name: str, kind: str, file: str, save: Callable[[Path], None], metadata: Mapping[str, object]
) -> wandb.Artifact:
    artifact = wandb.Artifact(name, type=kind, metadata=dict(metadata))
    with scratch_folder() as folder:
        save(folder / file)
        artifact.add_file(str(folder / file))  # W&B takes its own copy
    return artifact
