"""Limits on how far a policy may move a metric, and the verdict that they lead to."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from reweigh._support.labels import listed, matched
from reweigh.evaluation.estimators._survey import Range, as_range
from reweigh.evaluation.intervals._estimate import Estimate, GuardrailResult

_NUMBER = r"([-+]?(?:\d+(?:\.(?!\.)\d*)?|\.\d+)(?:[eE][-+]?\d+)?)"
_WRITTEN = re.compile(rf"(.+?)\s*([<>])=?\s*{_NUMBER}\s*(%?)(?:\s*in\s*{_NUMBER}\.\.{_NUMBER})?")


class Guardrail(NamedTuple):
    text: str
    metric: str
    sign: int  # 1 for an upper limit
    limit: float
    in_percent: bool
    range: Range | None  # of the metric's values, if it is stated

    @classmethod
    def parse(cls, text: str) -> "Guardrail":
        if not isinstance(text, str) or not (found := _WRITTEN.fullmatch(text.strip())):
            raise ValueError(
                "a guardrail limits a metric's change from the baseline, as in "
                f"'unsubscribed<=0.001' or 'visits>=-2%', not {text!r}"
            )
        metric, side, limit, percent, low, high = found.groups()
        sign, stated = 1 if side == "<" else -1, low and (float(low), float(high))
        return cls(
            text.strip(), metric, sign, float(limit), bool(percent), as_range(stated or None)
        )

    def judged(self, change: Estimate) -> GuardrailResult:
        interval, status = change.lift if self.in_percent else change, "undecided"
        if interval and change.valid:
            least, most = sorted(
                self.sign * (e - self.limit) for e in (interval.lower, interval.upper)
            )
            status = "holds" if most <= 0 else "broken" if least > 0 else status
        return GuardrailResult(self.text, self.metric, status)


def as_guardrails(texts: str | Sequence[str], metrics: Sequence[str]) -> list[Guardrail]:
    guardrails = [*map(Guardrail.parse, [texts] if isinstance(texts, str) else texts)]
    places = matched([each.metric for each in guardrails], metrics)
    for each in guardrails:
        if each.metric not in places:
            raise ValueError(
                f"the guardrail {each.text!r} is about no metric of the log, which has "
                f"{listed(metrics, 20)}. Name the column in `metrics` when the log is read"
            )
    return [each._replace(metric=metrics[places[each.metric]]) for each in guardrails]


def guarded(lead: Estimate, guardrails: Sequence[Guardrail]) -> Estimate:
    """ "ship" needs every test to pass, so it keeps their error rate without a correction."""
    if not guardrails:
        return lead
    results = tuple(each.judged(lead.metrics[each.metric]) for each in guardrails)
    statuses, verdict = {each.status for each in results}, lead.verdict
    if verdict != "worse" and "broken" in statuses:
        verdict = "blocked"
    elif verdict == "better":
        verdict = "ship" if statuses == {"holds"} else "undecided"
    return replace(lead, guardrails=results, verdict=verdict)
