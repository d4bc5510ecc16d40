"""Policies as the command line names them, and the options for judging them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import reweigh
from reweigh._support.labels import as_names, name_key
from reweigh._support.strict_json import Document
from reweigh.data.log import BanditLog
from reweigh.policy.matching import COLUMN

POLICY_FORMS = "A policy file, uniform, constant:LABEL, column:NAME or module:factory."

Alpha = Annotated[float, typer.Option(help="One minus the interval's level.")]
Report = Annotated[Path | None, typer.Option(help="Also write an HTML report here.")]
Baseline = Annotated[
    str, typer.Option(help="logger, greedy, or any policy: a file, constant:LABEL, column:NAME...")
]
ActionCosts = Annotated[
    str | None,
    typer.Option(metavar="A=1,B=2", help="What actions cost. Both sides are judged net of it."),
]
By = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="Also estimate for each level of this column.")
]
Guardrails = Annotated[
    list[str] | None,
    typer.Option(
        metavar="METRIC<=X", help="A limit on a metric's change, such as 0.01 or 5%; repeatable."
    ),
]


def read_for(
    logs: Sequence[Path], reading: Document, policies: Sequence[str], guardrails: Sequence[str] = ()
) -> BanditLog:
    """The log. A column that a policy or a guardrail names gets that role, unless it has one."""
    from reweigh.evaluation._judging import Guardrail

    implied = {
        "keep": [name.removeprefix(COLUMN) for name in policies if name.startswith(COLUMN)],
        "metrics": [Guardrail.parse(text).metric for text in guardrails],
    }
    named = [name for role in ("features", *implied) for name in as_names(reading[role])]
    taken = {name_key(name) for name in (*named, reading["action"] or "action")}
    for role, names in implied.items():
        if new := [name for name in dict.fromkeys(names) if name_key(name) not in taken]:
            reading = reading | {role: [*as_names(reading[role]), *new]}
    return reweigh.read_log(logs, **reading)
