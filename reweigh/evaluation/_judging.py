"""What a user asks of `evaluate` and `compare`: the options, and the guardrails among them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from reweigh._support.labels import listed, matched
from reweigh._support.validation import real_number
from reweigh.evaluation._costs import Costs
from reweigh.evaluation._estimate import Estimate, GuardrailResult
from reweigh.evaluation.estimators._protocol import Estimator, Range
from reweigh.protocols import AnyPolicy, RewardModel

_NUMBER = r"([-+]?(?:\d+(?:\.(?!\.)\d*)?|\.\d+)(?:[eE][-+]?\d+)?)"
_WRITTEN = re.compile(rf"(.+?)\s*([<>])=?\s*{_NUMBER}\s*(%?)(?:\s*in\s*{_NUMBER}\.\.{_NUMBER})?")


@dataclass(frozen=True)
class Judging:
    """The options of `compare`, which documents them. With no `baseline`, those of `evaluate`."""

    alpha: float = 0.05
    baseline: AnyPolicy | None = "logger"
    by: str | None = None
    guardrails: str | Sequence[str] = ()
    method: str | Estimator | None = None
    reward_range: tuple[float, float] | None = None
    allow_overlap: bool = False
    costs: Costs | None = None
    regressor: RewardModel | None = None

    @property
    def baseline_policy(self) -> AnyPolicy | None:
        """The baseline, unless it is the logger or its greedy rule, which the log itself gives."""
        name = self.baseline
        if not isinstance(name, str) or name == "uniform" or ":" in name:
            return name
        if name not in ("logger", "greedy"):
            raise ValueError(
                f"baseline must be 'logger', 'greedy', 'uniform' or a policy, not {name!r}"
            )
        return None


def require_baseline(baseline: AnyPolicy | None) -> None:
    if baseline is None:
        raise ValueError("baseline must be 'logger', 'greedy', 'uniform' or a policy, not None")


def as_alpha(alpha: float) -> float:
    return real_number("alpha", alpha, 0, 1, strict=True)


def as_range(reward_range: Sequence[float] | None) -> Range | None:
    if reward_range is None:
        return None
    if np.shape(reward_range) != (2,):
        raise ValueError(f"reward_range must be a pair (lowest, highest), not {reward_range!r}")
    low, high = (real_number("each end of reward_range", end) for end in reward_range)
    if low >= high:
        raise ValueError(f"reward_range must go from lower to higher, not {reward_range!r}")
    return low, high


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

    def sensitivity(self, change: Estimate) -> float:
        """The largest factor of a hidden cause that its status withstands."""
        assert change._bias is not None
        unit = abs(change.baseline_value or 0) / 100 if self.in_percent else 1
        return change._bias.withstood(change.lower, change.upper, self.limit * unit)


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
    if lead._bias is not None and verdict in ("ship", "blocked"):
        factors = [
            each.sensitivity(lead.metrics[each.metric])
            for each, result in zip(guardrails, results, strict=True)
            if verdict == "ship" or result.status == "broken"
        ]
        factor = min(factors) if verdict == "ship" else max(factors)
        lead = replace(lead, _bias=lead._bias._replace(of_guardrails=factor))
    return replace(lead, guardrails=results, verdict=verdict)
