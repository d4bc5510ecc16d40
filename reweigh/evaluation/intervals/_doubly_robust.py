"""Doubly robust estimates, plain and stabilised."""

import math
from typing import Any, NamedTuple

import numpy as np

from reweigh._core.log import BanditLog
from reweigh.evaluation.intervals import _recursions
from reweigh.evaluation.intervals._bounds import (
    RARE,
    Interval,
    clopper_pearson,
    event_rate,
    quantile,
    student,
)
from reweigh.evaluation.intervals._moments import Moments
from reweigh.evaluation.intervals._plays import Play
from reweigh.evaluation.intervals._support import SeldomChoices
from reweigh.evaluation.intervals._survey import Events, Survey
from reweigh.evaluation.intervals._tallies import TOO_RARE, Against, Stretch, Tally

# A side's terms: h, hw, hwY, hΓ, and how hΓ changes with the first batch's constant prediction.
ONE, WEIGHT, EARNED, SCORE, UNMODELLED = range(5)
TERMS = 5


class Side:
    """The scores Γ = Σ_a f·μ + w(Y - μ) of one policy, or of a difference of two.

    The first batch has no earlier one to fit μ to. There μ is a constant, settled at the end as
    the weighted mean reward, which makes those rounds a self-normalised estimate.
    """

    def __init__(self, total: float) -> None:
        self._total = total  # Σ_a f: 1, or 0 for a difference
        self._calibration = _recursions.new_calibration()
        self._first_batch = np.zeros(3)  # Σh|w| times 1, Y, Y²
        self._later = np.zeros(3)  # Σh|w| times 1, Y, (Y - μ)²

    def fill(
        self, terms: np.ndarray, stretch: Stretch, play: Play, starts: np.ndarray, first: int
    ) -> None:
        """Write the other terms, given h in `terms[ONE]`. `first` rounds are the first batch's."""
        block, rewards, predictions = stretch
        assert predictions is not None
        predicted = predictions.ravel()[
            np.arange(0, predictions.size, block.n_actions) + block.actions
        ]
        intercepts, slopes = _recursions.calibrate(
            self._calibration, starts, predicted, rewards, play.chosen
        )
        residuals = rewards - intercepts - slopes * predicted
        direct = self._total * intercepts + slopes * _recursions.expectations(
            play.matrix, predictions
        )
        np.multiply(terms[ONE], play.weights, out=terms[WEIGHT])
        np.multiply(terms[WEIGHT], rewards, out=terms[EARNED])
        terms[SCORE] = terms[ONE] * direct + terms[WEIGHT] * residuals
        terms[UNMODELLED] = 0
        terms[UNMODELLED, :first] = self._total * terms[ONE, :first] - terms[WEIGHT, :first]
        sizes = np.abs(terms[WEIGHT])
        for sums, rows in ((self._first_batch, slice(first)), (self._later, slice(first, None))):
            sums += (
                sizes[rows].sum(),
                sizes[rows] @ rewards[rows],
                sizes[rows] @ residuals[rows] ** 2,
            )

    @property
    def weight(self) -> float:
        return self._first_batch[0] + self._later[0]

    def mean_reward(self, default: float) -> float:
        return (self._first_batch[1] + self._later[1]) / self.weight if self.weight else default

    def noise(self) -> float:
        """The variance of a reward about its prediction, where the policy goes."""
        weight, earned, squares = self._first_batch
        mean = self.mean_reward(0.0)
        first = max(squares - 2 * mean * earned + mean**2 * weight, 0.0)
        return (first + self._later[2]) / self.weight


class Fit(NamedTuple):
    """An estimate, with coefficients on the terms."""

    value: float
    influence: np.ndarray  # gives each round's part in the error
    exposure: np.ndarray  # gives how far each round's reward moves the estimate


class DoublyRobust(Tally):
    """Σ h·Γ / Σ h, where h is 1, or if `stabilised` evens out the variance of the rounds.

    The logger and its greedy rule change over time, so as baselines they keep equal weights:
    time weights would favour their early, poorer rounds and hand the policy false wins.
    """

    def __init__(self, survey: Survey, against: Against, *, stabilised: bool) -> None:
        super().__init__(survey, against)
        self._stabilised = stabilised
        self._side = Side(0.0 if against == "policy" else 1.0)
        self._greedy = Side(1.0)
        self._seldom = SeldomChoices()
        self._moments = Moments(TERMS * (2 if against in ("logger", "greedy") else 1))
        self._time_weights = _recursions.new_time_weights(len(survey.played))
        # Σ(hw)² and Σ|hw|³: as expected if all of g is known, and otherwise as drawn.
        self._expected_squares = self._expected_cubes = 0.0
        self._batches: tuple[int, int] | None = None  # the first, and the latest

    def add(self, stretch: Stretch, play: Play, baseline: Play | None) -> None:
        block, batches = stretch.block, stretch.block.batches
        first_batch, latest = self._batches or (batches[0], batches[0] - 1)
        self._batches = first_batch, batches[-1]
        starts = np.empty(len(block), dtype=bool)
        starts[0], starts[1:] = batches[0] != latest, batches[1:] != batches[:-1]
        first = int(batches.searchsorted(first_batch, "right"))
        contrast = self.contrast(play, baseline)
        terms = np.empty((len(self._moments.sums), len(block)))
        terms[ONE] = 1
        if self._stabilised:
            terms[ONE] = self._weigh_time(block, starts, contrast, play, baseline)
            self._seldom.add(block, contrast)
        self._side.fill(terms[:TERMS], stretch, contrast, starts, first)
        if baseline and self.against == "greedy":
            terms[TERMS + ONE] = 1
            self._greedy.fill(terms[TERMS:], stretch, baseline, starts, first)
        elif self.against == "logger":
            logger = terms[TERMS:]
            logger[[ONE, WEIGHT]] = 1
            logger[[EARNED, SCORE]] = stretch.rewards
            logger[UNMODELLED] = 0
        self._moments.add(terms, block)
        self.support.add(block, contrast, terms[ONE])

    def interval(self, alpha: float) -> Interval:
        survey, moments = self.survey, self._moments
        mean = self._side.mean_reward(survey.mean - survey.origin)
        fit = self._fit(mean)
        squares = moments.products[WEIGHT, WEIGHT]
        if squares < 1e-150:
            return Interval(fit.value)
        size = self._side.weight**2 / squares
        # Rounds that share a coin are explored together, so fewer draws stand behind the variance.
        draws = (
            min(self._side.weight**2 / moments.draw_square(self._unit(WEIGHT)), size)
            if (self.against != "policy")
            else size * moments.draws / survey.rounds
        )
        mean += survey.origin
        rare = min(survey.events(), key=lambda each: event_rate(mean, each), default=None)
        if rare and size * event_rate(mean, rare) >= RARE:
            rare = None
        variance = moments.variance(fit.influence)
        if not self._stabilised:
            if size < 2 - 1e-9 or (rare and size * event_rate(mean, rare) < 1e-6):
                return Interval(fit.value, warnings=(TOO_RARE,))
            found = student(fit.value, variance, moments.draws, alpha)
            return found._replace(warnings=(TOO_RARE,) if rare else ())
        # Heavy weights that were not drawn leave no mark on the observed variance.
        undrawn = max(self._expected_squares - squares, 0) / moments.sums[ONE] ** 2
        exposure = moments.square(fit.exposure) + undrawn
        variance = max(variance, self._side.noise() * exposure)
        if survey.low == survey.high and not rare:
            return Interval(fit.value)
        if not rare:
            found = student(fit.value, variance, draws, alpha)
        elif self.against == "nothing":
            found = self._rare_value(mean, size, draws, rare, alpha)
        else:
            found = self._rare_difference(fit.value, variance, exposure, draws, rare, alpha)
        if survey.events():
            loss = max(self._hidden_share(alpha), self.support.shortfall) * max(
                mean - survey.low, 0
            )
            gain = 0.0
        elif survey.stated_range is not None:
            (low, high), hidden = survey.stated_range, self._hidden_share(alpha)
            loss, gain = hidden * (mean - low), hidden * (high - mean)
        else:  # spread-out rewards show their variance on every play, unless there are hardly any
            return found._replace(warnings=self._seldom.warnings())
        if self.against == "policy":
            loss = gain = max(loss, gain)
        value, lower, upper, _ = found
        return Interval(
            value, value - math.hypot(value - lower, loss), value + math.hypot(upper - value, gain)
        )

    def _hidden_share(self, alpha: float) -> float:
        """How much of the policy could go unseen, on choices that the logger seldom makes.

        A logger shuns what it takes to be bad, so a good policy's few mistakes gather just there.
        With probability alpha/2, ln(2/alpha) expected plays of them all fail to come.
        """
        heavy_weight = self._expected_cubes / self._expected_squares
        heavy_mass = self._expected_squares / heavy_weight
        return float(min(math.log(2 / alpha) * heavy_weight, heavy_mass) / self._moments.sums[ONE])

    def _weigh_time(
        self, block: BanditLog, starts: np.ndarray, contrast: Play, play: Play, other: Play | None
    ) -> np.ndarray:
        seen = int(self._time_weights[0])

        def powers(of: Play) -> Any:
            if block.probabilities is None:
                squares = of.weights**2
                return squares, squares * np.abs(of.weights)
            return _recursions.weight_moments(of.matrix, block.probabilities, seen)

        squares, cubes = powers(contrast)
        steering = squares
        if other and self.against == "policy":
            # The difference's own variance is 0 for long spells, which would make h erratic.
            steering = (powers(play)[0] + powers(other)[0]) / 2
        by_batch = block.shared_draws or self.survey.timeless
        may_change = starts if by_batch else np.ones(len(block), dtype=bool)
        exact = block.probabilities is not None
        weights = _recursions.time_weights(self._time_weights, may_change, steering, exact)
        squared = weights**2
        self._expected_squares += float(squared @ squares)
        self._expected_cubes += float((squared * weights) @ cubes)
        return weights

    def _fit(self, mean: float) -> Fit:
        fit = self._side_fit(0, mean)
        if self.against == "nothing":
            return fit._replace(value=fit.value + self.survey.origin)
        if self.against == "policy":
            return fit
        other = self._side_fit(TERMS, self._greedy.mean_reward(mean))
        return Fit(
            fit.value - other.value, fit.influence - other.influence, fit.exposure - other.exposure
        )

    def _side_fit(self, at: int, mean: float) -> Fit:
        sums = self._moments.sums
        score = (self._unit(at + SCORE) + mean * self._unit(at + UNMODELLED)) / sums[at + ONE]
        value = float(score @ sums)
        influence = score - value * self._unit(at + ONE) / sums[at + ONE]
        return Fit(value, influence, self._unit(at + WEIGHT) / sums[at + ONE])

    def _rare_value(
        self, mean: float, size: float, draws: float, events: Events, alpha: float
    ) -> Interval:
        """The weighted share of events, as a binomial on its effective sample size."""
        moments, rate = self._moments, event_rate(mean, events)
        centred = self._unit(EARNED) - (mean - self.survey.origin) * self._unit(WEIGHT)
        variance = moments.draw_square(centred / self._side.weight)
        size = min(size, moments.sums[ONE] ** 2 / self._expected_squares)
        if 1e-9 < rate < 1 - 1e-9 and variance > 0:
            size = min(size, rate * (1 - rate) * events.jump**2 / variance)
        if moments.draws < self.survey.rounds:
            size *= (quantile(math.inf, alpha) / quantile(moments.draws, alpha)) ** 2
        lower, upper = clopper_pearson(mean, size, events, alpha)
        if not events.two_valued and self.survey.low < self.survey.high:
            normal = (
                student(mean, variance, draws, alpha) if rate > 1e-9 else Interval(0, mean, mean)
            )
            lower, upper = min(lower, normal.lower), max(upper, normal.upper)
        return Interval(mean, lower, upper)

    def _rare_difference(
        self,
        value: float,
        variance: float,
        exposure: float,
        draws: float,
        events: Events,
        alpha: float,
    ) -> Interval:
        """Each end allows for the variance that the events missing at that end would add."""
        z = quantile(draws, alpha)
        step = abs(events.jump) * exposure * self._moments.sums[ONE] / self._side.weight
        lean = z * z * step / 2
        reach = lean + math.sqrt(lean * lean + z * z * variance) if z < math.inf else z
        return Interval(value, value - reach, value + reach)

    def _unit(self, term: int) -> np.ndarray:
        unit = np.zeros(len(self._moments.sums))
        unit[term] = 1
        return unit
