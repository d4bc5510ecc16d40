"""From a `Trial` to finished estimates, with their verdicts, metrics, segments and plans."""

from collections.abc import Sequence
from dataclasses import replace

from reweigh.data.log import header_of
from reweigh.evaluation.intervals._estimate import POWER, Estimate, Plan, as_alpha
from reweigh.evaluation.intervals._evaluation import Evaluation
from reweigh.evaluation.intervals._guardrails import as_guardrails, guarded
from reweigh.evaluation.intervals._measure import Contrast
from reweigh.evaluation.intervals._pairing import Precision
from reweigh.evaluation.intervals._segments import segments
from reweigh.evaluation.intervals._trial import Trial
from reweigh.protocols import AnyPolicy

_SMALL = 100  # effective rounds
_FINEST_LEAD = 1 / 15  # of the interval's width: showing less would take 100 times the rounds


def judge(
    trial: Trial,
    names: Sequence[str],
    baseline: AnyPolicy | None,
    alpha: float,
    by: str | None = None,
    guardrails: str | Sequence[str] = (),
) -> list[Estimate]:
    """Each policy's value, or its lead over a `baseline`. The intervals hold at once."""
    alpha, count = as_alpha(alpha), len(names)
    limits = as_guardrails(guardrails, header_of(trial.log).roles.metrics)
    metrics = trial.metrics(limits)
    parts = {} if by is None else segments(trial.log, by, trial.audit)
    contrasts = trial.contrasts(names, baseline)
    if contrasts[0].against == "logger" and trial.log.has_probabilities:
        contrasts += [Contrast(each.policy, "greedy", trial.greedy) for each in contrasts]
    evaluation = Evaluation(trial.log, contrasts, trial.settings, metrics).read()
    found = evaluation.estimates(alpha / count)
    by_level = {}
    for level, rows in parts.items():
        part = trial.only(rows)
        within = Evaluation(part.log, part.contrasts(names, baseline), part.settings).read()
        by_level[level] = [*map(_marked_if_small, within.estimates(alpha / count / len(parts)))]

    def finished(index: int, against: AnyPolicy | None) -> Estimate:
        estimate = trial.reported(found[index], names[index % count])
        shared = against, alpha, estimate.valid
        estimate = replace(
            _decided(estimate, count, *shared),
            metrics={
                name: _decided(each, count, *shared) for name, each in estimate.metrics.items()
            },
            against_greedy=finished(index + count, "greedy")
            if index + count < len(found)
            else None,
        )
        if index >= count:
            return estimate
        levels = {
            level: replace(_decided(each[index], count * len(parts), *shared), costs=estimate.costs)
            for level, each in by_level.items()
        }
        plan = _plan(estimate, evaluation.reward.precisions.get(index))
        return guarded(replace(estimate, segments=levels, by=by, plan=plan), limits)

    return [finished(index, baseline) for index in range(count)]


def _decided(
    estimate: Estimate, together: int, baseline: AnyPolicy | None, alpha: float, valid: bool
) -> Estimate:
    estimate = replace(estimate, alpha=alpha, simultaneous=together, valid=valid and estimate.valid)
    if baseline is None:
        return estimate
    name = baseline if isinstance(baseline, str) else "policy"
    return replace(estimate, baseline=name, verdict=estimate._direction())


def _marked_if_small(estimate: Estimate) -> Estimate:
    if estimate.ess >= _SMALL:
        return estimate
    note = f"This is a small segment: its estimate rests on {estimate.ess:,.0f} effective rounds."
    return replace(estimate, warnings=(note, *estimate.warnings), small=True)


def _plan(lead: Estimate, precision: Precision | None) -> Plan | None:
    """For an undecided lead, what it would take to show one as large as was estimated."""
    if lead.verdict != "undecided" or not lead.valid or precision is None:
        return None
    size = max(abs(lead.value), _FINEST_LEAD * (lead.upper - lead.lower))
    return precision.plan(size, lead.baseline_value or 0, lead.alpha / lead.simultaneous, POWER)
