"""The `reweigh` command. Heavy imports wait until they are used, so that `--help` is quick."""

from reweigh._support.command import drop_unwritable_output
from reweigh.cli._commands import app as _app


def main() -> None:
    try:
        _app(prog_name="reweigh")
    finally:
        drop_unwritable_output()
