"""What the commands share: options, output, and how errors end them."""

import contextlib
import functools
import json
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from reweigh import Callback, ProgressBar
from reweigh._support.command import report_failure
from reweigh._support.files import WriteError
from reweigh._support.strict_json import Document, json_safe
from reweigh.cli._inputs import sparing_inputs
from reweigh.policy.overlap import OverlapError

if TYPE_CHECKING:
    from reweigh.integrations.wandb import WandbTracker

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Seed = Annotated[int, typer.Option(help="The seed of every random draw.")]
Wandb = Annotated[
    str | None, typer.Option(metavar="PROJECT", help="Track the work in Weights & Biases.")
]
Trust = Annotated[
    list[str] | None,
    typer.Option(metavar="TYPE", help="An estimator type that a policy file may hold; repeatable."),
]


class Output(NamedTuple):
    """What a command returns: `data` is printed with --json, and `text` without."""

    data: Mapping[str, object]
    text: str


def guarded(command: Callable[..., Output]) -> Callable[..., None]:
    """Print the command's Output. Bad input ends it with one message and exit status 2."""

    @functools.wraps(command)
    def run(**options: object) -> None:
        try:
            # Whatever users' code or a library prints must not get into the result.
            with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: _tell(
                    f"Warning: {_plain(message)}"
                )
                with sparing_inputs(options):
                    output = command(**options)
            _print(json.dumps(json_safe(output.data)) if options.get("as_json") else output.text)
        except OverlapError as error:
            remedy = f"--rows {error.first_fresh}:{error.rows}"
            remedy = remedy if error.first_fresh < error.rows else "a later log"
            _tell(f"Error: {error.reason} Use {remedy}, or insist with --allow-overlap.")
            raise typer.Exit(2) from None
        except (Exception, KeyboardInterrupt) as error:
            if status := report_failure(error):
                raise typer.Exit(status) from None
            raise

    return run


class Followers(list[Callback]):
    tracker: "WandbTracker | None" = None


@contextlib.contextmanager
def followers(
    quiet: bool,
    project: str | None,
    job_type: str,
    config: Mapping[str, object],
    group: str | None = None,
) -> Iterator[Followers]:
    """Callbacks: a tracker if asked for, and a progress bar unless `quiet` and off a terminal."""
    with contextlib.ExitStack() as stack:
        callbacks = Followers()
        if project is not None:
            from reweigh.integrations.wandb import _tracked

            tracker = _tracked(project, config=config, job_type=job_type, group=group)
            callbacks.tracker = stack.enter_context(tracker)
            callbacks.append(callbacks.tracker)
        if sys.stderr.isatty() or not quiet:
            callbacks.append(stack.enter_context(contextlib.closing(ProgressBar())))
        yield callbacks


def settings(pairs: Sequence[str] | None, flag: str) -> Document:
    """K=V pairs. V is JSON, a fraction such as 1/3, numbers with commas between, or else text."""
    parsed = {}
    for pair in pairs or ():
        key, equals, text = pair.partition("=")
        if not equals or not key.strip():
            raise ValueError(f"{flag} takes NAME=VALUE, not {pair!r}")
        parsed[key.strip().replace("-", "_")] = _value(text.strip())
    return parsed


def command_line() -> str:
    return shlex.join(["reweigh", *sys.argv[1:]])


def _value(text: str) -> object:
    if fraction := re.fullmatch(r"(\d+)/([1-9]\d*)", text):
        return int(fraction[1]) / int(fraction[2])
    spelled = {"true": "true", "false": "false", "none": "null"}.get(text.lower(), text)
    for candidate in (spelled, f"[{spelled}]"):
        with contextlib.suppress(ValueError):
            return json.loads(re.sub(r"(?<![^,\[ -])\.(?=\d)", "0.", candidate))
    return text


def _plain(warning: object) -> str:
    """Without the colour and the prefix that Gymnasium adds."""
    return re.sub(r"\x1b\[\d+m(WARN: )?", "", str(warning))


def _print(result: str) -> None:
    try:
        if result:
            print(result.removesuffix("\n"), flush=True)
    except BrokenPipeError:
        sys.exit(1)  # in silence, since a reader such as `head` has all that it wants
    except OSError as error:
        raise WriteError(error.errno, error.strerror, "the standard output") from error


def _tell(message: str) -> None:
    print(message, file=sys.stderr)
