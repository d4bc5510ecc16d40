"""The options that say how to read a log, shared by every command that reads one."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from reweigh.cli._common import Output

Logs = Annotated[
    list[Path], typer.Argument(metavar="LOG...", help="A log, or several files that form one.")
]


def _text(metavar: str, help: str) -> object:
    return Annotated[str | None, typer.Option(metavar=metavar, help=help)]


_OPTIONS = {
    "action": _text("COLUMN", "The action column."),
    "reward": _text("COLUMN", "The reward column."),
    "cost": _text("COLUMN", "A column of costs, in place of rewards."),
    "propensity": _text(
        "COLUMN", "The column of the played action's probability, or a fixed one such as 1/3."
    ),
    "time": _text("COLUMN", "The column to order the rows by."),
    "id": _text("COLUMN", "The column that names each round; none may appear twice."),
    "unit": _text("COLUMN", "The column that says who a round was about, such as a customer."),
    "count": _text("COLUMN", "The column that says how many rounds a row stands for."),
    "metrics": _text("A,B", "Columns of further outcomes, which are not features."),
    "keep": _text("A,B", "Other columns to carry along, which are not features."),
    "rewards": Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A table of rewards to join on --id; repeatable."),
    ],
    "window": _text("7d", "How long a round waits for rewards. Open rounds are left out."),
    "missing_reward": Annotated[
        float | None, typer.Option(help="The reward of a round that has none, such as 0.")
    ],
    "reward_time": _text("COLUMN", "The times in --rewards, if not named as in the log."),
    "candidates": Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A table of `action` and its features; with --id, by round."
        ),
    ],
    "offered": _text("COLUMN", "The column that lists the actions on offer in each round."),
    "position": _text(
        "COLUMN", "The column of the slot that a round filled, on a page of several."
    ),
    "features": _text("A,B", "The columns known before the action; naming them narrows intervals."),
    "ignore": _text("A,B", "Columns that are not features."),
    "categorical": _text("A,B", "Features whose numbers are categories."),
    "actions": _text("A,B", "Every action, if some were never played."),
    "format": _text("table|vw|dsjson", "The file's format, if its name does not say."),
    "decimal": _text(".|,", "The decimal mark, where it is ambiguous."),
    "time_format": _text("PATTERN", "How times are written, such as %d/%m/%Y."),
    "encoding": _text("NAME", "The text encoding, if not UTF-8."),
    "hash_width": Annotated[int | None, typer.Option(help="Columns to hash sparse features to.")],
    "skip_invalid": Annotated[
        bool, typer.Option("--skip-invalid", help="Skip and count bad rows instead of stopping.")
    ],
}


def reads_log(*only: str) -> Callable[[Callable[..., Output]], Callable[..., Output]]:
    """Put these options, or all of them, in place of a command's `reading` dict."""
    names = only or tuple(_OPTIONS)

    def decorate(command: Callable[..., Output]) -> Callable[..., Output]:
        @functools.wraps(command)
        def gather(**options: object) -> Output:
            reading = {name: options.pop(name) for name in names}
            return command(reading=reading, **options)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "reading"]
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=False if name == "skip_invalid" else None,
                annotation=_OPTIONS[name],
            )
            for name in names
        ]
        vars(gather)["__signature__"] = inspect.Signature([*own, *added])
        gather.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return gather

    return decorate
