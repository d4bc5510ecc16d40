"""The `reweigh` command, run in the test's own process. Importable from any test."""

import io
import json
import shlex
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from typer.main import get_command

from reweigh import cli

COMMAND = get_command(cli._app)


class Ending(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


def call(line):
    """`line` is what follows `reweigh`, as text or as a list of words. A bug is raised."""
    words = shlex.split(line) if isinstance(line, str) else line
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        return Ending(cli.call(*words), out.getvalue(), err.getvalue())


def answer(line):
    """What a command that must succeed prints with --json."""
    result = call(f"{line} --json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)
