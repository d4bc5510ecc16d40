"""Limits on how far a policy may move a metric, and the verdict that they lead to."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from reweigh._support.labels import matched
from reweigh._support.wording import listed
from reweigh.evaluation.intervals._estimate import Estimate, GuardrailResult

_WRITTEN = re.compile(r"(.+?)\s*([<>])=?\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(%?)")


class Guardrail(NamedTuple):
    text: str
    metric: str
    sign: int  # 1 for an upper limit
    limit: float
    in_percent: bool

    @classmethod
    def parse(cls, text: str) -> "Guardrail":
        if not isinstance(text, str) or not (found := _WRITTEN.fullmatch(text.strip())):
            raise ValueError(
                "a guardrail limits a metric's change from the baseline, as in "
                f"'unsubscribed<=0.001' or 'visits>=-2%', not {text!r}"
            )
        metric, side, limit, percent = found.groups()
        return cls(text.strip(), metric, 1 if side == "<" else -1, float(limit), bool(percent))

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
