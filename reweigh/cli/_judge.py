"""`check`, `evaluate` and `compare`: commands that read a log and judge."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import reweigh
from reweigh import evaluation
from reweigh._core.log import BanditLog
from reweigh._core.overlap import OverlapError, first_fresh_row
from reweigh._support.labels import refuse_repeats
from reweigh.cli._common import Json, Output, Trust, command_line, require_outputs
from reweigh.cli._log_options import Logs, reads_log

Alpha = Annotated[float, typer.Option(help="One minus the interval's level.")]
Report = Annotated[Path | None, typer.Option(help="Also write an HTML report here.")]
Method = Annotated[str, typer.Option(help="stabilized, anytime, dr, ips, snips or dm.")]
Rows = Annotated[
    str | None, typer.Option(metavar="START:STOP", help="Use only these rows, counted from 0.")
]
RewardRange = Annotated[
    str | None, typer.Option(metavar="LOW,HIGH", help="The rewards' bounds; anytime needs them.")
]
AllowOverlap = Annotated[
    bool, typer.Option("--allow-overlap", help="Score a policy on rounds that it learned from.")
]


@reads_log()
def check(
    logs: Logs,
    *,
    reading: dict[str, Any],
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="Judge this policy's weights, not uniform's.")
    ] = None,
    report: Report = None,
    trust: Trust = None,
    as_json: Json = False,
) -> Output:
    """Say whether a log can be learned from, and what to do where it cannot."""
    require_outputs(logs, report)
    target = None if policy is None else _policy(policy, trust)
    log = reweigh.read_log(logs, **reading)
    diagnosis = evaluation.check(log, policy=target)
    if report is not None:
        from reweigh.studies.report._log_report import write_report

        write_report(report, log, command=command_line(), diagnosis=diagnosis)
    return Output(diagnosis.to_dict(), str(diagnosis))


@reads_log()
def evaluate(
    logs: Logs,
    *,
    reading: dict[str, Any],
    policy: Annotated[str, typer.Option(metavar="FILE|uniform", help="The policy to evaluate.")],
    method: Method = "stabilized",
    rows: Rows = None,
    alpha: Alpha = 0.05,
    reward_range: RewardRange = None,
    allow_overlap: AllowOverlap = False,
    trust: Trust = None,
    as_json: Json = False,
) -> Output:
    """Estimate what a policy would earn, with an interval."""
    target, options = _policy(policy, trust), _options(method, alpha, reward_range, allow_overlap)
    with _rows_of(reweigh.read_log(logs, **reading), rows, [target]) as log:
        estimate = evaluation.evaluate(target, log, **options)
    return Output(estimate.to_dict() | _about(log), str(estimate))


@reads_log()
def compare(
    log_file: Annotated[Path, typer.Argument(metavar="LOG", help="The log.")],
    policies: Annotated[
        list[str], typer.Argument(metavar="POLICY...", help="Policy files, or uniform.")
    ],
    *,
    reading: dict[str, Any],
    baseline: Annotated[
        str, typer.Option(help="logger, greedy, uniform or a policy file.")
    ] = "logger",
    method: Method = "stabilized",
    rows: Rows = None,
    alpha: Alpha = 0.05,
    reward_range: RewardRange = None,
    allow_overlap: AllowOverlap = False,
    trust: Trust = None,
    as_json: Json = False,
) -> Output:
    """Say whether each policy beats the logger or another baseline, with simultaneous intervals."""
    refuse_repeats("policy", policies)
    targets = {name: _policy(name, trust) for name in policies}
    other = baseline if baseline in ("logger", "greedy") else _policy(baseline, trust)
    options = _options(method, alpha, reward_range, allow_overlap)
    with _rows_of(reweigh.read_log(log_file, **reading), rows, [*targets.values(), other]) as log:
        found = evaluation.compare_many(targets, log, other, **options)
    each = {name: estimate.to_dict() for name, estimate in found.items()}
    only = each[policies[0]] if len(policies) == 1 else {}
    return Output(
        only | _about(log) | {"baseline": baseline, "policies": each},
        "\n\n".join(f"{name}: {estimate}" for name, estimate in found.items()),
    )


def _policy(name: str, trust: Sequence[str] | None) -> Any:
    return name if name == "uniform" else reweigh.load_policy(name, trusted=trust or ())


def _about(log: BanditLog) -> dict[str, Any]:
    return {"rounds": len(log), "n_actions": log.n_actions, "features": list(log.feature_names)}


def _options(
    method: str, alpha: float, reward_range: str | None, allow_overlap: bool
) -> dict[str, Any]:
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
    }


@contextmanager
def _rows_of(log: BanditLog, rows: str | None, policies: Sequence[Any]) -> Iterator[BanditLog]:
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
