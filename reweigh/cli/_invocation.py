"""What surrounds every command: its shared flags, the guard on its inputs, and how it ends."""

import contextlib
import functools
import inspect
import json
import os
import re
import shlex
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from reweigh import Callback, ProgressBar
from reweigh._support.command import report_failure
from reweigh._support.documents import Document, json_safe
from reweigh._support.files import WriteError, read_only, require_writable
from reweigh._support.spreading import spreading
from reweigh.pipeline.catalog import is_champion
from reweigh.pipeline.options import OPTIONS, Option, Options, Step, options_of
from reweigh.policy.overlap import OverlapError

if TYPE_CHECKING:
    from reweigh.integrations.wandb import WandbTracker

ARGUMENTS: ContextVar[Sequence[str]] = ContextVar("arguments")  # where they are not the process's
_OUTPUT_FILES, _OUTPUT_FOLDER = ("out", "report"), "folder"
# These take a file or a name. A folder of that name, as in `study rates --out rates`, is no input.
_FILES_OR_NAMES = ("policy", "name", *(name for name in OPTIONS if OPTIONS[name].may_be_file))


class Output(NamedTuple):
    """What a command returns: `data` is printed with --json, and `text` without."""

    data: Mapping[str, object] | None  # None if the text is in whichever form was asked for
    text: str | IO[str]  # a long one waits in a temporary file
    status: int = 0


def as_command(function: Callable[..., Output], steps: Step) -> Callable[..., None]:
    """For Typer, with a flag for each option of those steps. `function` gets them as `options`."""
    own = inspect.signature(function).parameters

    @functools.wraps(function)
    def command(**given: Any) -> None:
        with _ending_plainly():
            # Whatever users' code or a library prints must not get into the result.
            with _only_to_stderr(), _sparing_inputs(given):
                arguments = given | {"options": (options := _options(steps, given))}
                with spreading(options.get("cluster")):
                    output = function(**{name: arguments[name] for name in own})
            data = output.data if given["as_json"] else None
            _print(output.text if data is None else json.dumps(json_safe(data)))
        if output.status:
            raise typer.Exit(output.status)

    flags = {name: each for name, each in own.items() if name != "options"}
    for name, option in options_of(steps).items():
        flags.setdefault(name, _flag(name, option))
        if option.settings:
            about = f"A setting of the {name}, such as {option.settings}; repeatable."
            flags[f"{name}_arg"] = _flag(f"{name}_arg", Option(steps, about, "K=V", repeats=True))
    about = "Print one JSON object and nothing else."
    flags["as_json"] = _flag("as_json", Option(steps, about, default=False, kind=bool), "--json")
    vars(command)["__signature__"] = inspect.Signature([*flags.values()])
    command.__annotations__ = {name: each.annotation for name, each in flags.items()}
    return command


def _flag(name: str, option: Option, spelling: str | None = None) -> inspect.Parameter:
    kind: Any = option.kind if isinstance(option.kind, type) else str
    declared = typer.Option(
        spelling or "--" + name.replace("_", "-"),
        help=option.help,
        metavar=option.metavar,
        parser=None if kind is option.kind else option.kind,
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if option.repeats else option.default,
        annotation=Annotated[(list[kind] if option.repeats else kind) | None, declared],
    )


def _options(steps: Step, given: Document) -> Options:
    config = {}
    for name in options_of(steps):
        config[name] = given[name]
        for pair in given.get(f"{name}_arg") or ():
            key, equals, text = (part.strip() for part in pair.partition("="))
            if not (equals and key):
                raise ValueError(f"--{name}-arg takes NAME=VALUE, not {pair!r}")
            config[f"{name}.{key.replace('-', '_')}"] = _value(text)
    return Options(steps, config)


def _value(text: str) -> object:
    """JSON, a fraction such as 1/3, numbers with commas between, or else text."""
    if fraction := re.fullmatch(r"(\d+)/([1-9]\d*)", text):
        return int(fraction[1]) / int(fraction[2])
    spelled = {"true": "true", "false": "false", "none": "null"}.get(text.lower(), text)
    for candidate in (spelled, f"[{spelled}]"):
        with contextlib.suppress(ValueError):
            return json.loads(re.sub(r"(?<![^,\[ -])\.(?=\d)", "0.", candidate))
    return text


@contextlib.contextmanager
def _sparing_inputs(given: Document) -> Iterator[None]:
    """Refuse any write to an input. The output files are tried at once, before any long work.

    The one exception is a baseline that is to be replaced only by a policy that passes a gate.
    """
    if given.get("require") and is_champion(given["baseline"], given["out"]):
        given = given | {"baseline": None}
    inputs = [
        path
        for name, values in given.items()
        if name not in (*_OUTPUT_FILES, _OUTPUT_FOLDER)
        for value in (values if isinstance(values, list | tuple) else [values])
        if (path := _input(name, value))
    ]
    with read_only(inputs):
        outputs = [each for each in map(given.get, _OUTPUT_FILES) if isinstance(each, Path)]
        if len({require_writable(path).resolve() for path in outputs}) < len(outputs):
            raise ValueError(f"{outputs[0]} is named for two outputs; one would be overwritten")
        yield


def _input(name: str, value: object) -> str | Path | None:
    if not isinstance(value, str):
        return value if isinstance(value, Path) else None
    if name.endswith("_arg"):
        name, _, value = (part.strip() for part in value.partition("="))
    elif name not in ("arguments", *_FILES_OR_NAMES):
        return None
    # The logs of `compare`, and a table env's data, may be folders.
    return value if name in ("arguments", "data") or os.path.isfile(value) else None  # noqa: PTH113


@contextlib.contextmanager
def _ending_plainly() -> Iterator[None]:
    """Bad input ends a command with one message and exit status 2."""
    try:
        yield
    except OverlapError as error:
        remedy = f"--rows {error.first_fresh}:{error.rows}"
        remedy = remedy if error.first_fresh < error.rows else "a later log"
        _tell(f"Error: {error.reason} Use {remedy}, or insist with --allow-overlap.")
        raise typer.Exit(2) from None
    except (Exception, KeyboardInterrupt) as error:
        if status := report_failure(error):
            raise typer.Exit(status) from None
        raise


@contextlib.contextmanager
def _only_to_stderr() -> Iterator[None]:
    def show(message: object, *_: object, **__: object) -> None:
        plain = re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message))  # Gymnasium colours its own
        _tell(f"Warning: {plain}")

    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.showwarning = show
        yield


def _print(result: str | IO[str]) -> None:
    try:
        if not isinstance(result, str):
            with result:
                result.seek(0)
                shutil.copyfileobj(result, sys.stdout)
            sys.stdout.flush()
        elif result:
            print(result.removesuffix("\n"), flush=True)
    except BrokenPipeError:
        sys.exit(1)  # in silence, since a reader such as `head` has all that it wants
    except OSError as error:
        raise WriteError(error.errno, error.strerror, "the standard output") from error


def _tell(message: str) -> None:
    print(message, file=sys.stderr)


@contextlib.contextmanager
def following(
    job_type: str,
    config: Mapping[str, object],
    project: str | None,
    quiet: bool,
    group: str | None = None,
) -> Iterator[tuple[Sequence[Callback], "WandbTracker | None"]]:
    """The callbacks, and the tracker among them. A bar shows unless `quiet` and off a terminal."""
    with contextlib.ExitStack() as stack:
        callbacks: list[Callback] = []
        tracker = None
        if project is not None:
            from reweigh.integrations.wandb import _tracked

            tracking = _tracked(project, config=config, job_type=job_type, group=group)
            callbacks.append(tracker := stack.enter_context(tracking))
        if sys.stderr.isatty() or not quiet:
            callbacks.append(stack.enter_context(contextlib.closing(ProgressBar())))
        yield callbacks, tracker


def command_line() -> str:
    return shlex.join(["reweigh", *ARGUMENTS.get(sys.argv[1:])])
