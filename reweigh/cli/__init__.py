"""The `reweigh` command: parse, call the library, print. Heavy imports wait until they are used."""

from typing import Annotated

import typer

import reweigh
from reweigh._support.command import drop_unwritable_output
from reweigh.cli import _judge, _learn, _simulate, _study
from reweigh.cli._common import guarded

_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (
    _simulate.run,
    _simulate.collect,
    _judge.check,
    _learn.learn,
    _judge.evaluate,
    _judge.compare,
    _judge.plan,
    _learn.predict,
    _learn.export,
    _study.study,
):
    _app.command()(guarded(_command))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"reweigh {reweigh.__version__}", flush=True)
        raise typer.Exit


@_app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Learn a policy from a bandit's log, and find out whether it beats the logger."""


def main() -> None:
    try:
        _app(prog_name="reweigh")
    finally:
        drop_unwritable_output()
