"""One page about a log, and about a policy judged on it, that leads with the decision."""

from collections.abc import Mapping, Sequence

from reweigh._support.files import PathLike, require_writable
from reweigh.data.log import BanditLog, require_log
from reweigh.evaluation._check import check
from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation.diagnostics._diagnosis import Diagnosis
from reweigh.protocols import AnyPolicy
from reweigh.report import html
from reweigh.report.decision import decision
from reweigh.report.findings import Findings
from reweigh.report.html import tag
from reweigh.report.statistics import statistics


def write_report(
    path: PathLike,
    log: BanditLog,
    *,
    command: str,
    diagnosis: Diagnosis | None = None,
    policy: AnyPolicy | None = None,
    estimate: Estimate | None = None,
    comparisons: Sequence[Estimate] = (),
    truth: Mapping[str, float | None] | None = None,
) -> None:
    """Write one self-contained HTML file.

    Args:
        path: The file.
        log: The whole log. The estimates are taken to be about its last rounds.
        command: Shown as it is, at the foot of the page.
        diagnosis: From `check`, which is run if this is left out.
        policy: Any policy. Without one, the page is about the log alone.
        estimate: From `evaluate`.
        comparisons: From `compare`. The first one is the decision.
        truth: Values known from a simulation: "true_value", "optimal_value" and "holdout_value".
    """
    require_log(log)
    require_writable(path)
    found = Findings(log, diagnosis or check(log), policy, estimate, comparisons, truth or {})
    write_findings(path, found, command)


def write_findings(path: PathLike, found: Findings, command: str) -> None:
    evidence = statistics(found)
    notes = [*found.diagnosis.notes, *(note for each in found.estimates for note in each.notes)]
    notes = [*dict.fromkeys(notes)]
    html.write_page(
        path,
        "reweigh report",
        decision(found),
        html.section("Warnings", html.bullets(found.warnings)) if found.warnings else None,
        html.section("Notes", html.bullets(notes)) if notes else None,
        tag("details", tag("summary", "The statistics"), evidence, css="fold")
        if found.estimates
        else evidence,
        html.section("Command", tag("pre", command)),
    )
