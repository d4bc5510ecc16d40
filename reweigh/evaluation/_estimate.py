"""A value with its interval, and how it is told to a person."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from html import escape
from typing import NamedTuple

import numpy as np

from reweigh._support.labels import Label, aligned, label_text, listed

_BASELINES = {
    "logger": "the logger",
    "greedy": "the logger's greedy rule",
    "uniform": "the uniform policy",
}
_GUARDRAILS = {"holds": "holds", "broken": "is broken", "undecided": "is not shown to hold"}
POWER = 0.8
FACTORS = np.geomspace(1, 100, 200)  # by which a hidden cause may change the odds of an action


class HiddenBias(NamedTuple):
    """How far below and above an estimate the truth can lie, at each of the `FACTORS`."""

    down: np.ndarray
    up: np.ndarray
    of_guardrails: float = math.inf  # the largest factor that their statuses withstand

    def withstood(self, lower: float, upper: float, limit: float) -> float:
        """The largest factor that leaves an interval on its side of `limit`."""
        margin, bias = (lower - limit, self.down) if lower > limit else (limit - upper, self.up)
        return float(np.interp(margin, bias, FACTORS)) if margin > 0 else 1.0


class Lift(NamedTuple):
    """A lead, in percent of the size of the baseline's value."""

    value: float
    lower: float
    upper: float

    def __str__(self) -> str:
        digits = min(max(1 - math.floor(math.log10(self.upper - self.lower or 1)), 0), 6)
        return "{} ({} to {})".format(*(f"{each:+,.{digits}f}%" for each in self))


class GuardrailResult(NamedTuple):
    limit: str  # as it was written
    metric: str
    status: str  # "holds", "broken" or "undecided"

    def __str__(self) -> str:
        return f"{self.limit} {_GUARDRAILS[self.status]}"


class Plan(NamedTuple):
    """How many new rounds would show a lead. Days are None unless the log's times are dates."""

    lead: float
    lift: float | None  # the same, in percent of the baseline's value
    power: float
    rounds_needed: int  # under the present logger
    days_needed: float | None
    split_test_rounds: int  # in all, with half for the policy and half for the baseline
    split_test_days: float | None
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        logger, split = (
            f"{float(f'{rounds:.2g}'):,.0f} rounds"
            + (f" ({math.ceil(days):,} days)" if days else "")
            for rounds, days in (self[3:5], self[5:7])
        )
        size = f"{self.lead:.2g}" + ("" if self.lift is None else f" ({self.lift:.3g}%)")
        return (
            f"To detect a difference of {size} with {self.power:.0%} power would take about "
            f"{logger} under the present logger, or {split} in a split test."
        ).replace("(1 days)", "(1 day)")


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A policy's mean reward a round or, from `compare`, its lead over a baseline.

    Attributes:
        value: The estimate.
        lower: The interval's lower end. A bound that the log cannot give is infinite, never NaN.
        upper: Its upper end.
        ess: The effective sample size (Σw)²/Σw² of the policy's weights w = f/g.
        warnings: What the reader should know before acting on it.
        notes: What went as expected, and what could be stated to narrow the interval.
        method: The estimator's name.
        alpha: One minus the interval's level.
        rounds: How many rounds were used.
        logged_value: Their mean reward, net of any costs.
        verdict: From `compare`: "better", "worse" or "undecided". With guardrails, "ship" takes
            the place of "better", and "blocked" says that one is broken.
        baseline: From `compare`: the name that it was given by, or else "policy".
        simultaneous: How many intervals hold together with probability 1 - `alpha`.
        against_greedy: Beside a comparison with the logger, the one with its greedy rule, if
            every action's probability is logged.
        costs: What was taken off each action's reward, on both sides: a number or a column.
        valid: False if a fault, which the warnings name, makes the interval unfit to act on.
        outcome: The name of the column that was estimated.
        baseline_value: From `compare`: the baseline's own mean reward, self-normalised.
        lift: From `compare`: the lead in percent of that, with `value`, `lower` and `upper`. It is
            None if the baseline's value may be 0.
        metrics: The same estimate for each of the log's metrics. Each interval holds by itself.
        segments: With `by`, the same for each level of that column. These intervals hold at once.
        by: That column.
        small: Whether this is a segment of fewer than 100 effective rounds.
        guardrails: Each one's `limit`, `metric` and `status`: "holds", "broken" or "undecided".
        plan: For an undecided lead, what `plan` gives for a lead as large as the estimate.
        supported: With estimated propensities, the share of the rounds for which the log can
            speak. The estimate is about those.
    """

    value: float
    lower: float
    upper: float
    ess: float
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    method: str
    alpha: float
    rounds: int
    logged_value: float
    verdict: str | None = None
    baseline: str | None = None
    simultaneous: int = 1
    against_greedy: "Estimate | None" = None
    costs: Mapping[Label, float | str] = field(default_factory=dict, hash=False)
    valid: bool = True
    outcome: str = "reward"
    baseline_value: float | None = None
    lift: Lift | None = None
    metrics: "Mapping[str, Estimate]" = field(default_factory=dict, hash=False)
    segments: "Mapping[Label, Estimate]" = field(default_factory=dict, hash=False)
    by: str | None = None
    small: bool = False
    guardrails: tuple[GuardrailResult, ...] = ()
    plan: Plan | None = None
    supported: float | None = None
    _bias: HiddenBias | None = field(default=None, compare=False, repr=False)

    @property
    def sensitivity(self) -> float | None:
        """The largest factor by which a hidden cause could change the odds of an action.

        The verdict would still stand or, for a value, its interval still exclude the logger's. It
        is 1 if the log decides nothing, at most 100, and None unless propensities were estimated.
        """
        if self._bias is None:
            return None
        if not self.valid or self.verdict == "undecided":
            return 1.0
        if self.verdict == "blocked":
            return self._bias.of_guardrails
        limit = self.logged_value if self.baseline is None else 0.0
        return min(self._bias.withstood(self.lower, self.upper, limit), self._bias.of_guardrails)

    def to_dict(self) -> dict[str, object]:
        """Give the estimate as data.

        Returns:
            Its attributes as plain JSON values. An infinite bound becomes None.
        """
        plain = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        plain["sensitivity"] = self.sensitivity
        for bound in ("lower", "upper"):
            plain[bound] = plain[bound] if math.isfinite(plain[bound]) else None
        plain["warnings"], plain["notes"] = list(self.warnings), list(self.notes)
        plain["against_greedy"] = self.against_greedy and self.against_greedy.to_dict()
        plain["costs"] = {label_text(label): cost for label, cost in self.costs.items()}
        for name, parts in (("metrics", self.metrics), ("segments", self.segments)):
            plain[name] = {label_text(key): each.to_dict() for key, each in parts.items()}
        plain |= dict(
            zip(("lift", "lift_lower", "lift_upper"), self.lift or [None] * 3, strict=True)
        )
        plain["guardrails"] = [each._asdict() for each in self.guardrails]
        plain["plan"] = self.plan and self.plan._asdict() | {"warnings": []}
        plain["rounds_needed"] = self.plan and self.plan.rounds_needed
        return plain

    def sentence(self) -> str:
        """Put the finding in plain words.

        Returns:
            One sentence.
        """
        bounded = math.isfinite(self.lower) or math.isfinite(self.upper)
        about = f"about {self._number(self.value)} a round ({self._interval()})"
        net = ", net of action costs," * bool(self.costs)
        if self.baseline is None:
            if not bounded:
                return "This log cannot bound the policy's value."
            logger = f"the logger earned {self._number(self.logged_value)}"
            if not self.valid:
                return (
                    f"A fault that the warnings name makes this estimate{net} unreliable: {about}."
                )
            return f"The policy earns{net} {about}; {logger}{self._provisos()}."
        other, direction = self._baseline_name(), self._direction()
        if direction == "undecided":
            opening = f"This log cannot tell whether the policy is better or worse than {other}"
        else:
            opening = f"The policy is {direction} than {other}"
        if not bounded:
            return f"{opening}: it does not bound the difference."
        if not self.valid:
            return f"{opening}: a fault that the warnings name makes the estimate unreliable."
        lift = f", a lift of {self.lift}" if self.lift else ""
        return (
            f"{opening}: the difference in {self.outcome}{net} is {about}{lift}{self._provisos()}."
        )

    def _provisos(self) -> str:
        if (factor := self.sensitivity) is None:
            return ""
        share = math.floor(1000 * (self.supported or 1)) / 10
        where = f" is about the {share:g}% of rounds for which the log can speak, and" * (
            share < 100
        )
        strength = (
            f" (sensitivity {factor:.2f}: one that changed the odds of an action by a larger "
            "factor could overturn it)"
        )
        return f"; this{where} assumes no hidden cause{strength * (factor > 1)}"

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        first, *rest = map(escape, self._lines())
        return f"<p><strong>{first}</strong></p><pre>{chr(10).join(rest)}</pre>"

    def _lines(self) -> list[str]:
        return [
            self.sentence(),
            *([self.against_greedy.sentence()] if self.against_greedy else []),
            *self._details(),
            f"Method {self.method}, {self.rounds:,} rounds, effective sample size {self.ess:,.1f}.",
            *(f"Note: {note}" for note in self.notes),
            *(f"Warning: {warning}" for warning in self.warnings),
            *self._next_steps(),
        ]

    def _details(self) -> list[str]:
        costs = [
            f"{label!r} " + (f"the column {cost!r}" if isinstance(cost, str) else f"{cost:g}")
            for label, cost in self.costs.items()
        ]
        lines = [f"Costs taken off both sides: {listed(costs, 10, quote=False)}."] * bool(costs)
        for title, parts in (("Metric", self.metrics), (self.by or "", self.segments)):
            lines += aligned(self._table(title, parts)) if parts else []
        return lines

    def _table(
        self, title: str, parts: "Mapping[str, Estimate] | Mapping[Label, Estimate]"
    ) -> list[list[str]]:
        """The metrics or the segments, under a header."""
        titles = ["Policy", "Logger"] if self.baseline is None else ["Change", "Baseline", "Lift"]
        rows = [[title, "Rounds", titles[0], "Interval", *titles[1:]]]
        for name, each in parts.items():
            level = each.logged_value if self.baseline is None else each.baseline_value
            rows.append(
                [
                    f"{name}{' (small)' * each.small}",
                    f"{each.rounds:,}",
                    each._number(each.value),
                    f"{each._number(each.lower)} to {each._number(each.upper)}",
                    "unknown" if level is None else each._number(level).lstrip("+"),
                    *[str(each.lift or "unknown")] * (self.baseline is not None),
                ]
            )
        return rows

    def _next_steps(self) -> list[str]:
        limits = "; ".join(map(str, self.guardrails))
        decision = {"ship": "Ship it", "undecided": "Undecided"}.get(
            self.verdict or "", "Do not ship it"
        )
        lines = [f"{decision}. Guardrails: {limits}."] * bool(limits)
        return lines + [str(self.plan)] * bool(self.plan)

    def _direction(self) -> str:
        if not self.valid or self.lower <= 0 <= self.upper:
            return "undecided"
        return "better" if self.lower > 0 else "worse"

    def _baseline_name(self) -> str:
        kind, _, name = (self.baseline or "").partition(":")
        named = {"constant": f"always playing {name!r}", "column": f"the actions in {name!r}"}
        return (_BASELINES | named).get(kind, "the baseline")

    def _interval(self) -> str:
        kind = "simultaneous interval" if self.simultaneous > 1 else "interval"
        level = f"{100 * (1 - self.alpha):.10g}%"
        return f"{level} {kind} {self._number(self.lower)} to {self._number(self.upper)}"

    def _number(self, number: float) -> str:
        """With enough digits to tell the two bounds apart."""
        width = self.upper - self.lower
        sign = "" if self.baseline is None else "+"
        if not 1e-8 < width < 1e12:
            return f"{number:{sign}.6g}"
        # A click rate keeps two digits of its own, however wide its interval.
        scale = min(width / 3, max(abs(self.value), abs(self.logged_value), width / 1000))
        return f"{number:{sign},.{max(1 - math.floor(math.log10(scale)), 0)}f}"
