"""Estimates and known values, as rows of a plot or of a table."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from reweigh.evaluation._estimate import Estimate
from reweigh.report.plots.style import BLUE, GREEN, GREY, INK, RED, literal, new_figure

_TRUTH_NAMES = {
    "true_value": "Policy, true value",
    "holdout_value": "Policy, on unseen rows",
    "optimal_value": "Best possible",
}


class Mark(NamedTuple):
    name: str
    value: float
    colour: str
    estimate: Estimate | None = None  # None for a value that is known
    digits_of: Estimate | None = None  # whose interval says how many digits mean something

    def text(self, value: float) -> str:
        if not math.isfinite(value):
            return {math.inf: "∞", -math.inf: "−∞"}.get(value, "unknown")
        source = self.estimate or self.digits_of
        return f"{value:.6g}" if source is None else source._number(value)

    def interval(self) -> str:
        if self.estimate is None:
            return ""
        lower, upper = map(self.text, (self.estimate.lower, self.estimate.upper))
        return f"{lower} to {upper} ({100 * (1 - self.estimate.alpha):.10g}%)"


def value_marks(estimate: Estimate | None, truth: Mapping[str, float | None]) -> list[Mark]:
    marks = []
    if estimate is not None:
        marks.append(Mark("Policy, estimated", estimate.value, BLUE, estimate))
        marks.append(Mark("Logger, observed", estimate.logged_value, GREY, None, estimate))
    known = ((name, value) for name, value in truth.items() if value is not None)
    return marks + [Mark(_TRUTH_NAMES.get(n, n), value, INK, None, estimate) for n, value in known]


def difference_mark(comparison: Estimate) -> Mark:
    colour = {"better": GREEN, "worse": RED}.get(comparison._direction(), GREY)
    return Mark(f"vs {comparison._baseline_name()}", comparison.value, colour, comparison)


def plot_marks(marks: Sequence[Mark], *, differences: bool = False) -> Figure:
    """An infinite end is an arrow to the edge, never a short bar."""
    figure, (axes,) = new_figure(height=0.9 + 0.4 * len(marks))
    limits = _limits(marks, differences)
    for row, mark in enumerate(marks):
        text = mark.text(mark.value)
        if mark.estimate is not None:
            bounds = mark.estimate.lower, mark.estimate.upper
            ends = np.clip(bounds, *limits)
            axes.plot(ends, [row, row], color=mark.colour, lw=2.5, solid_capstyle="butt")
            for end, bound, arrow in zip(ends, bounds, "<>", strict=True):
                marker = arrow if math.isinf(bound) else "|"
                axes.plot(end, row, marker=marker, ms=9, mew=2, color=mark.colour, clip_on=False)
            text += "" if np.isfinite(bounds).all() else " (unbounded)"
        axes.plot(mark.value, row, "o", color=mark.colour)
        place = mark.value if math.isfinite(mark.value) else sum(limits) / 2
        axes.text(place, row - 0.2, text, ha="center", va="bottom", size=9, color=INK)
    if differences:
        axes.axvline(0, color=INK, lw=1, ls=":")
    axes.set_yticks(range(len(marks)), [literal(mark.name) for mark in marks])
    axes.set(xlim=limits, ylim=(len(marks) - 0.5, -0.75))
    axes.set_xlabel("Difference in mean reward" if differences else "Mean reward")
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.grid(axis="y", visible=False)
    return figure


def _limits(marks: Sequence[Mark], with_zero: bool) -> tuple[float, float]:
    numbers = [mark.value for mark in marks] + [0.0] * with_zero
    numbers += [end for m in marks if m.estimate for end in (m.estimate.lower, m.estimate.upper)]
    finite = [number for number in numbers if math.isfinite(number)] or [0.0]
    low, high = min(finite), max(finite)
    margin = 0.15 * (max(high - low, 1e-9 * abs(low)) if high > low else abs(low) or 1)
    return low - margin, high + margin
