"""Tracking in Weights & Biases."""

import contextlib
import sys
from collections.abc import Iterator, Mapping

from reweigh._support.validation import missing_extra

try:
    import wandb
    from wandb import Settings  # a folder of runs, named wandb, imports as a package too
except ImportError as error:
    raise missing_extra("wandb", "wandb") from error

from reweigh.integrations.wandb._tracker import WandbTracker, only_warning

__all__ = ["WandbTracker"]


@contextlib.contextmanager
def _tracked(
    project: str, *, config: Mapping[str, object], job_type: str, group: str | None = None
) -> Iterator[WandbTracker]:
    """A tracker on a run of its own, for a command. Nothing is printed on standard output."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            run = wandb.init(
                project=project,
                config=dict(config),
                job_type=job_type,
                group=group,
                settings=Settings(console="off"),
            )
    except (wandb.Error, ValueError) as error:
        hint = " Or set WANDB_API_KEY; WANDB_MODE=offline needs no key." * ("API key" in str(error))
        raise ValueError(f"cannot track in Weights & Biases: {error}{hint}") from error
    exit_code = 1
    try:
        yield WandbTracker(run)
        exit_code = 0
    finally:
        with contextlib.redirect_stdout(sys.stderr), only_warning("the end of the run"):
            run.finish(exit_code=exit_code)
