"""What the estimators have in common, and the two textbook ones.

A tally answers one question about a log: a policy's value, or its lead over a baseline.
"""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import numpy as np

from reweigh._core.log import BanditLog
from reweigh.evaluation.intervals._bounds import (
    RARE,
    Interval,
    clopper_pearson,
    event_rate,
    student,
)
from reweigh.evaluation.intervals._moments import Moments
from reweigh.evaluation.intervals._plays import Play
from reweigh.evaluation.intervals._support import Support
from reweigh.evaluation.intervals._survey import Survey

Against = Literal["nothing", "logger", "greedy", "policy"]


class Stretch(NamedTuple):
    """A block, with what all tallies share."""

    block: BanditLog
    rewards: np.ndarray  # less the survey's origin
    predictions: np.ndarray | None = None  # (n, K), likewise


class Tally(ABC):
    unsupported_earns_zero = False
    bounds_hold_without_support = False

    def __init__(self, survey: Survey, against: Against) -> None:
        self.survey, self.against = survey, against
        self.support = Support(survey, "comparison" if against == "policy" else "policy")

    @abstractmethod
    def add(self, stretch: Stretch, play: Play, baseline: Play | None) -> None:
        """`baseline` is None against nothing and against the logger."""

    @abstractmethod
    def interval(self, alpha: float) -> Interval:
        """Before any allowance for missing support."""

    def contrast(self, play: Play, baseline: Play | None) -> Play:
        """What needs support: where two fixed policies agree, nothing needs to be known."""
        return play.minus(baseline) if baseline and self.against == "policy" else play


class WeightedMean(Tally):
    """ΣwY/n, or ΣwY/Σw if `normalised`, with Student's interval."""

    def __init__(self, survey: Survey, against: Against, *, normalised: bool) -> None:
        super().__init__(survey, against)
        self._normalised = normalised
        self.unsupported_earns_zero = not normalised
        self._sides = 1 if against == "nothing" else 2
        self._moments = Moments(1 + 2 * self._sides)  # 1, then w and wY for each side

    def add(self, stretch: Stretch, play: Play, baseline: Play | None) -> None:
        terms = np.empty((1 + 2 * self._sides, len(stretch.block)))
        terms[0], terms[1] = 1, play.weights
        if self._sides == 2:
            terms[3] = baseline.weights if baseline else 1
        np.multiply(terms[1::2], stretch.rewards, out=terms[2::2])
        self._moments.add(terms, stretch.block)
        self.support.add(stretch.block, self.contrast(play, baseline))

    def interval(self, alpha: float) -> Interval:
        value, influence, size = self._side(1)
        if self._sides == 2:
            other, other_influence, other_size = self._side(3)
            value, influence = value - other, influence - other_influence
            size = min(size, other_size)
        if size < 2 - 1e-9:
            return Interval(value)
        _, weight, earned = self._moments.sums[:3]
        mean = self.survey.origin + earned / weight
        rare = [each for each in self.survey.events() if size * event_rate(mean, each) < RARE]
        if rare and self._sides == 1 and size * event_rate(mean, rare[0]) < 1e-6:
            lower, upper = clopper_pearson(mean, size, rare[0], alpha)
            return Interval(value, min(lower, value), max(upper, value))
        if self.survey.low == self.survey.high:
            return Interval(value)
        found = student(value, self._moments.variance(influence), self._moments.draws, alpha)
        return found._replace(warnings=(TOO_RARE,) if rare else ())

    def _side(self, at: int) -> tuple[float, np.ndarray, float]:
        """The estimate, its influence on the terms, and the effective sample size."""
        moments, origin = self._moments, self.survey.origin
        rounds, weight, earned = moments.sums[[0, at, at + 1]]
        influence = np.zeros(len(moments.sums))
        if not moments.products[at, at]:
            return self.survey.mean if self._normalised else 0.0, influence, 0.0
        if self._normalised:
            value = origin + earned / weight
            influence[[at, at + 1]] = -earned / weight / weight, 1 / weight
        else:
            value = (earned + origin * weight) / rounds
            influence[[0, at, at + 1]] = -value / rounds, origin / rounds, 1 / rounds
        return value, influence, weight**2 / moments.products[at, at]


TOO_RARE = (
    "The estimate rests on few events, and this method's interval is then often too narrow. "
    "Method 'stabilized' allows for that."
)
