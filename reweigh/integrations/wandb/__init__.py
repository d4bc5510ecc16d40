"""Tracking in Weights & Biases."""

import contextlib
import netrc
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from reweigh.integrations._missing_extra import missing_extra

try:
    import wandb
    from wandb.sdk import wandb_setup  # a folder of runs, named wandb, imports as a package too
except ImportError as error:
    raise missing_extra("wandb", "wandb") from error

from reweigh.integrations.wandb._tracker import WandbTracker, only_warning

__all__ = ["WandbTracker"]


@contextlib.contextmanager
def _tracked(
    project: str, *, config: Mapping[str, Any], job_type: str, group: str | None = None
) -> Iterator[WandbTracker]:
    """A tracker on a run of its own, for a command. Nothing is printed on standard output."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            _require_key(wandb_setup.singleton().settings)
            run = wandb.init(
                project=project,
                config=dict(config),
                job_type=job_type,
                group=group,
                settings=wandb.Settings(console="off"),
            )
    except (wandb.Error, ValueError) as error:
        raise ValueError(f"cannot track in Weights & Biases: {error}") from error
    exit_code = 1
    try:
        yield WandbTracker(run)
        exit_code = 0
    finally:
        with contextlib.redirect_stdout(sys.stderr), only_warning("the end of the run"):
            run.finish(exit_code=exit_code)


def _require_key(settings: Any) -> None:
    """Looks only at this machine, where W&B itself would stop to ask, or call its server."""
    if settings.mode in ("offline", "dryrun", "disabled"):
        return
    if not (settings.api_key or settings.identity_token_file or _logged_in(settings.base_url)):
        raise ValueError(
            "there is no API key. Run `wandb login` or set WANDB_API_KEY; "
            "or set WANDB_MODE=offline to keep the run on this machine"
        )


def _logged_in(url: str) -> bool:
    for name in [os.environ["NETRC"]] if os.environ.get("NETRC") else ["~/.netrc", "~/_netrc"]:
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            if netrc.netrc(Path(name).expanduser()).authenticators(urlsplit(url).netloc):
                return True
    return False
