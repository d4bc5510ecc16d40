"""`check`, `evaluate`, `compare` and `plan`: commands that read a log and judge."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Annotated
from zipfile import is_zipfile

import typer

from reweigh import evaluation
from reweigh._support.labels import refuse_repeats
from reweigh._support.strict_json import Document
from reweigh.cli._common import Json, Output, Trust, command_line
from reweigh.cli._log_options import Logs, reads_log
from reweigh.cli._policies import (
    POLICY_FORMS,
    ActionCosts,
    Alpha,
    Baseline,
    By,
    Guardrails,
    Report,
    read_for,
)
from reweigh.data.log import BanditLog
from reweigh.policy.overlap import OverlapError, first_fresh_row
from reweigh.protocols import AnyPolicy
from reweigh.studies.experiment._written import baseline_named, by_label, policy_named

Method = Annotated[
    str | None,
    typer.Option(
        help="stabilized (the default), anytime (the default for a journal), dr, ips, snips, dm "
        "or offcem[:GROUPS]."
    ),
]
Rows = Annotated[
    str | None, typer.Option(metavar="START:STOP", help="Use only these rows, counted from 0.")
]
RewardRange = Annotated[
    str | None,
    typer.Option(metavar="LOW,HIGH", help="The rewards' bounds; they make anytime exact."),
]
AllowOverlap = Annotated[
    bool, typer.Option("--allow-overlap", help="Score a policy on rounds that it learned from.")
]


@reads_log()
def check(
    logs: Logs,
    *,
    reading: Document,
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="Judge this policy's weights, not uniform's.")
    ] = None,
    report: Report = None,
    trust: Trust = None,
    as_json: Json = False,
) -> Output:
    """Say whether a log can be learned from, and what to do where it cannot."""
    target = None if policy is None else policy_named(policy, trust)
    log = read_for(logs, reading, [policy or ""])
    diagnosis = evaluation.check(log, policy=target)
    if report is not None:
        from reweigh.report.log_report import write_report

        write_report(report, log, command=command_line(), diagnosis=diagnosis)
    return Output(diagnosis.to_dict(), str(diagnosis))


@reads_log()
def evaluate(
    logs: Logs,
    *,
    reading: Document,
    policy: Annotated[str, typer.Option(help=POLICY_FORMS)],
    method: Method = None,
    rows: Rows = None,
    alpha: Alpha = 0.05,
    reward_range: RewardRange = None,
    allow_overlap: AllowOverlap = False,
    action_costs: ActionCosts = None,
    by: By = None,
    trust: Trust = None,
    as_json: Json = False,
) -> Output:
    """Estimate what a policy would earn, with an interval."""
    target, options = (
        policy_named(policy, trust),
        _options(method, alpha, reward_range, allow_overlap, action_costs, by),
    )
    with _rows_of(read_for(logs, reading, [policy]), rows, [target]) as log:
        estimate = evaluation.evaluate(target, log, **options)
    return Output(estimate.to_dict() | _about(log), str(estimate))


@reads_log()
def compare(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="LOG... POLICY...", help=f"The log's files, then each policy. {POLICY_FORMS}"
        ),
    ],
    *,
    reading: Document,
    baseline: Baseline = "logger",
    guardrail: Guardrails = None,
    report: Report = None,
    method: Method = None,
    rows: Rows = None,
    alpha: Alpha = 0.05,
    reward_range: RewardRange = None,
    allow_overlap: AllowOverlap = False,
    action_costs: ActionCosts = None,
    by: By = None,
    trust: Trust = None,
    as_json: Json = False,
) -> Output:
    """Say whether each policy beats the logger or another baseline, with simultaneous intervals."""
    logs, policies = _logs_and_policies(arguments)
    refuse_repeats("policy", policies)
    if report is not None and len(policies) > 1:
        raise ValueError("a report is about one policy: compare them one at a time for that")
    targets = {name: policy_named(name, trust) for name in policies}
    other = baseline_named(baseline, trust)
    options = _options(method, alpha, reward_range, allow_overlap, action_costs, by)
    whole = read_for(logs, reading, [*policies, baseline], guardrail or ())
    with _rows_of(whole, rows, [*targets.values(), other]) as log:
        found = evaluation.compare_many(targets, log, other, guardrails=guardrail or (), **options)
    if report is not None:
        from reweigh.report.log_report import write_report

        (policy,), leads = targets.values(), [*found.values()]
        options["costs"] = leads[0].costs
        value = evaluation.evaluate(policy, log, **options)
        write_report(
            report, log, command=command_line(), policy=policy, estimate=value, comparisons=leads
        )
    each = {name: estimate.to_dict() for name, estimate in found.items()}
    only = each[policies[0]] if len(policies) == 1 else {}
    return Output(
        only | _about(log) | {"baseline": baseline, "policies": each},
        "\n\n".join(f"{name}: {estimate}" for name, estimate in found.items()),
    )


@reads_log()
def plan(
    logs: Logs,
    *,
    reading: Document,
    policy: Annotated[str, typer.Option(help=POLICY_FORMS)],
    lift: Annotated[
        str, typer.Option(help="The lead to detect: a share of the baseline, or an amount.")
    ] = "5%",
    baseline: Baseline = "logger",
    alpha: Alpha = 0.05,
    power: Annotated[float, typer.Option(help="The chance of detecting it.")] = 0.8,
    action_costs: ActionCosts = None,
    trust: Trust = None,
    as_json: Json = False,
) -> Output:
    """Say how many rounds and days it takes to detect a lift, as now or in a split test."""
    target, other = policy_named(policy, trust), baseline_named(baseline, trust)
    log, costs = (
        read_for(logs, reading, [policy, baseline]),
        by_label(action_costs, "--action-costs"),
    )
    found = evaluation.plan(
        target, log, lift, baseline=other, alpha=alpha, power=power, costs=costs
    )
    lines = [*(f"Warning: {warning}" for warning in found.warnings), str(found)]
    return Output(found._asdict() | _about(log), "\n".join(lines))


def _logs_and_policies(arguments: list[str]) -> tuple[list[Path], list[str]]:
    """Logs come first. A policy file is a zip archive, and no log is."""

    def is_log(path: Path) -> bool:
        return path.exists() and not is_zipfile(path) and path.suffix != ".rwp"

    if len(arguments) < 2:
        raise ValueError("compare needs a log, and then at least one policy")
    count = 1 + len([*takewhile(is_log, map(Path, arguments[1:-1]))])
    return [*map(Path, arguments[:count])], arguments[count:]


def _about(log: BanditLog) -> Document:
    return {"rounds": len(log), "n_actions": log.n_actions, "features": list(log.feature_names)}


def _options(
    method: str | None,
    alpha: float,
    reward_range: str | None,
    allow_overlap: bool,
    costs: str | None,
    by: str | None,
) -> Document:
    bounds = None
    if reward_range is not None:
        try:
            low, high = map(float, re.split("[,:]", reward_range))
        except ValueError:
            raise ValueError(f"--reward-range takes LOW,HIGH, not {reward_range!r}") from None
        bounds = (low, high)
    return {
        "method": method,
        "alpha": alpha,
        "reward_range": bounds,
        "allow_overlap": allow_overlap,
        "costs": by_label(costs, "--action-costs"),
        "by": by,
    }


@contextmanager
def _rows_of(
    log: BanditLog, rows: str | None, policies: Sequence[AnyPolicy]
) -> Iterator[BanditLog]:
    """The chosen rows. A refusal of them is put in terms of the whole log and of every policy."""
    match = re.fullmatch(r"(-?\d+)?:(-?\d+)?", rows or ":")
    if match is None:
        raise ValueError(f"--rows takes START:STOP, such as 1000:2000 or 1000:, not {rows!r}")
    start, stop = (None if text is None else int(text) for text in match.groups())
    if max(abs(start or 0), abs(stop or 0)) > len(log) or not len(log[start:stop]):
        raise ValueError(f"--rows {rows} is not a stretch of the log's {len(log):,} rows")
    try:
        yield log[start:stop]
    except OverlapError as error:
        fresh = max(first_fresh_row(policy, log) for policy in policies)
        raise OverlapError(error.reason, fresh, len(log)) from None
