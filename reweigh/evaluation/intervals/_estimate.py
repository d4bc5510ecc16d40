"""A value with its interval, and how it is told to a person."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from html import escape

from reweigh._support.labels import Label, label_text
from reweigh._support.validation import real_number
from reweigh._support.wording import listed

_BASELINES = {
    "logger": "the logger",
    "greedy": "the logger's greedy rule",
    "uniform": "the uniform policy",
}


def as_alpha(alpha: float) -> float:
    return real_number("alpha", alpha, 0, 1, strict=True)


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A policy's mean reward a round or, from `compare`, its lead over a baseline.

    Attributes:
        value: The estimate.
        lower: The interval's lower end. A bound that the log cannot give is infinite, never NaN.
        upper: Its upper end.
        ess: The effective sample size (Σw)²/Σw² of the policy's weights w = f/g.
        warnings: What the reader should know before acting on it.
        method: The estimator's name.
        alpha: One minus the interval's level.
        rounds: How many rounds were used.
        logged_value: Their mean reward, net of any costs.
        verdict: From `compare`: "better", "worse" or "undecided".
        baseline: From `compare`: "logger", "greedy", "uniform", or "policy" for any other.
        simultaneous: How many intervals hold together with probability 1 - `alpha`.
        against_greedy: Beside a comparison with the logger, the one with its greedy rule, if
            every action's probability is logged.
        costs: What was taken off each action's reward, on both sides.
        valid: False if a fault, which the warnings name, makes the interval unfit to act on.
    """

    value: float
    lower: float
    upper: float
    ess: float
    warnings: tuple[str, ...] = ()
    method: str
    alpha: float
    rounds: int
    logged_value: float
    verdict: str | None = None
    baseline: str | None = None
    simultaneous: int = 1
    against_greedy: "Estimate | None" = None
    costs: Mapping[Label, float] = field(default_factory=dict, hash=False)
    valid: bool = True

    def to_dict(self) -> dict[str, object]:
        """Give the estimate as data.

        Returns:
            Its attributes as plain JSON values. An infinite bound becomes None.
        """
        plain = {each.name: getattr(self, each.name) for each in fields(self)}
        for bound in ("lower", "upper"):
            plain[bound] = plain[bound] if math.isfinite(plain[bound]) else None
        plain["warnings"] = list(self.warnings)
        plain["against_greedy"] = self.against_greedy and self.against_greedy.to_dict()
        plain["costs"] = {label_text(label): cost for label, cost in self.costs.items()}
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
            return f"The policy earns{net} {about}; {logger}."
        other = _BASELINES.get(self.baseline, "the baseline")
        if self.verdict == "undecided":
            opening = f"This log cannot tell whether the policy is better or worse than {other}"
        else:
            opening = f"The policy is {self.verdict} than {other}"
        if not bounded:
            return f"{opening}: it does not bound the difference."
        if not self.valid:
            return f"{opening}: a fault that the warnings name makes the estimate unreliable."
        return f"{opening}: the difference in reward{net} is {about}."

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        first, *rest = map(escape, self._lines())
        return f"<p><strong>{first}</strong></p>" + "".join(f"<p>{line}</p>" for line in rest)

    def _lines(self) -> list[str]:
        costs = [f"{label!r} {cost:g}" for label, cost in self.costs.items()]
        return [
            self.sentence(),
            *([self.against_greedy.sentence()] if self.against_greedy else []),
            *([f"Costs taken off both sides: {listed(costs, 10, quote=False)}."] if costs else []),
            f"Method {self.method}, {self.rounds:,} rounds, effective sample size {self.ess:,.1f}.",
            *(f"Warning: {warning}" for warning in self.warnings),
        ]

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
        scale = min(width, max(abs(self.value), abs(self.logged_value), width / 1000))
        return f"{number:{sign},.{max(1 - math.floor(math.log10(scale)), 0)}f}"
