"""The `reweigh` command. Heavy imports wait until they are used, so that `--help` is quick."""

from functools import cache

from typer.main import get_command

from reweigh._support.command import drop_unwritable_output
from reweigh._support.files import PathLike
from reweigh.cli._commands import app as _app
from reweigh.cli._invocation import ARGUMENTS

__all__ = ["call"]

_built = cache(get_command)  # which takes longer than many a command


def main() -> None:
    try:
        _app(prog_name="reweigh")
    finally:
        drop_unwritable_output()


def call(*arguments: PathLike) -> int:
    """Run a command in this process, which saves starting Python. It prints as it usually does.

    Args:
        arguments: The words that follow `reweigh`.

    Returns:
        The exit status: 0, 1 if `--require` is not met, or 2 for bad input.
    """
    given = ARGUMENTS.set(words := [*map(str, arguments)])
    try:
        _built(_app).main(words, prog_name="reweigh")
    except SystemExit as ending:
        return int(ending.code or 0)
    finally:
        ARGUMENTS.reset(given)
    return 0
