"""A policy beside its baseline: the baseline's own value, the lift over it, and how many rounds
would show a difference."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from reweigh._core.log import BanditLog, header_of
from reweigh.evaluation.estimators._moments import Moments, quantile
from reweigh.evaluation.estimators._protocol import Interval, WeightedRounds
from reweigh.evaluation.estimators._survey import Survey
from reweigh.evaluation.intervals._estimate import Lift, Plan
from reweigh.evaluation.weights._importance import logger_probabilities

_RECENT = 0.2  # the last share of a log, which stands for the present logger
_LEAST_CHANCE = 1e-6
ONE, REWARD, WEIGHT, EARNED, OTHER_WEIGHT, OTHER_EARNED = range(6)


class Precision(NamedTuple):
    """What N further rounds would give: a standard error of `spread`/√N, and an interval that
    reaches `allowance`/N further than that calls for."""

    spread: float
    allowance: float
    variances: tuple[float, float]  # of the policy's rewards, and of the baseline's
    height: float  # of the baseline's mean above the least reward
    clustering: float
    rounds_a_day: float | None

    def plan(self, lead: float, level: float, alpha: float, power: float) -> Plan:
        reach = quantile(math.inf, alpha) + float(ndtri(power))
        linear = reach * self.spread  # lead·N = linear·√N + allowance
        root = (linear + math.sqrt(linear**2 + 4 * lead * self.allowance)) / (2 * lead)
        rounds = [math.ceil(each**2) for each in (root, reach * self._split_spread(lead) / lead)]
        days = [self.rounds_a_day and each / self.rounds_a_day for each in rounds]
        percent = 100 * lead / abs(level) if level else None
        return Plan(lead, percent, power, rounds[0], days[0], rounds[1], days[1])

    def _split_spread(self, lead: float) -> float:
        """With half of the rounds on each side. More clicks or sales also mean more variance,
        however few of them the log showed for the policy."""
        seen, other = self.variances
        implied = (self.height + lead) * (other / self.height - lead) if self.height > 0 else 0.0
        return math.sqrt(2 * (max(seen, implied) + other) * self.clustering)


class Pairing:
    """Self-normalised sums of both sides. They are the same whichever method gives the lead."""

    def __init__(self, log: BanditLog, survey: Survey) -> None:
        self._log, self._survey = log, survey
        self._moments, self._squares = Moments(6), np.zeros(2)
        self._second_moments = np.zeros(2)  # of the difference in weights: all, and recent

    def add(self, rounds: WeightedRounds) -> None:
        block, rewards = rounds.log, rounds.log.rewards - self._survey.origin
        terms = np.ones((6, len(block)))
        terms[WEIGHT] = rounds.weights
        if rounds.other:
            terms[OTHER_WEIGHT] = rounds.other.weights
        terms[1::2] = terms[::2] * rewards
        self._moments.add(terms, block)
        self._squares += terms[[EARNED, OTHER_EARNED]] @ rewards
        logger = logger_probabilities(block)
        gaps = rounds.difference.matrix if rounds.other else rounds.target.matrix - logger
        second = np.einsum(
            "ta,ta->t", gaps * (logger > 0), gaps / np.maximum(logger, _LEAST_CHANCE)
        )
        early = max(self._recent_start - (block.first_round - self._log.first_round), 0)
        self._second_moments += second.sum(), second[early:].sum()

    @property
    def baseline_value(self) -> float | None:
        weight, earned = self._moments.sums[[OTHER_WEIGHT, OTHER_EARNED]]
        return float(self._survey.origin + earned / weight) if weight else None

    def lift(self, lead: Interval, alpha: float) -> Lift | None:
        """Fieller's interval for lead/|baseline|, from each end of the lead's own interval.

        It has 0 as an end just when the lead's has. A baseline that may be 0 has no lift.
        """
        level = self.baseline_value
        if not level or not self._moments.sums[WEIGHT]:
            return None
        other = self._influence(OTHER_WEIGHT) * np.sign(level)
        gap = self._influence(WEIGHT) - self._influence(OTHER_WEIGHT)
        (variance, draws), gap_variance = self._moments.variance(other), self._variance(gap)
        doubt = quantile(draws, alpha) * math.sqrt(variance) / abs(level) if variance else 0.0
        if doubt >= 1 or not math.isfinite(lead.upper - lead.lower):
            return None
        covariance = (self._variance(gap + other) - gap_variance - variance) / 2
        tie = np.clip(covariance / (math.sqrt(variance * gap_variance) or math.inf), -1, 1)
        value, ends = lead.value / abs(level), []
        for side, bound in ((-1, lead.lower), (1, lead.upper)):
            reach = (bound - lead.value) * side / abs(level)
            middle = value - tie * reach * doubt
            spread = math.sqrt(max(middle**2 - (1 - doubt**2) * (value**2 - reach**2), 0))
            ends.append(100 * float(middle + side * spread) / (1 - doubt**2))
        if self._survey.low >= 0:  # a policy cannot then earn less than nothing
            ends[0] = max(ends[0], min(-100.0, 100 * value))
        return Lift(100 * value, *ends)

    def precision(self, lead: Interval, alpha: float) -> Precision | None:
        """None if these rounds cannot say, as where the policy has no support."""
        sums, rounds, z = self._moments.sums, len(self._log), quantile(math.inf, alpha)
        error = lead.standard_error or (lead.upper - lead.lower) / 2 / z
        if not (0 < lead.upper - lead.lower < math.inf and sums[WEIGHT] and sums[OTHER_WEIGHT]):
            return None
        whole, recent = self._second_moments / [rounds, rounds - self._recent_start]
        change = recent / whole if whole else 1.0
        means = sums[[EARNED, OTHER_EARNED]] / sums[[WEIGHT, OTHER_WEIGHT]]
        variances = (self._squares / sums[[WEIGHT, OTHER_WEIGHT]] - means**2).clip(0)
        usual = self._influence(ONE)
        independent = float(usual @ self._moments.products @ usual)
        clustering = max(self._variance(usual) / independent, 1) if independent else 1.0
        return Precision(
            error * math.sqrt(rounds * change),
            max(max(lead.value - lead.lower, lead.upper - lead.value) - z * error, 0)
            * rounds
            * change,
            tuple(variances),
            float(self._survey.origin + means[1] - self._survey.low),
            clustering,
            _rounds_a_day(self._log),
        )

    @property
    def _recent_start(self) -> int:
        return int(len(self._log) * (1 - _RECENT))

    def _influence(self, row: int) -> np.ndarray:
        """On the terms, of the mean reward under the weights in this row."""
        weight, earned = self._moments.sums[row : row + 2]
        influence = np.zeros(6)
        influence[row : row + 2] = -earned / weight**2, 1 / weight
        return influence

    def _variance(self, influence: np.ndarray) -> float:
        return self._moments.variance(influence)[0]


def _rounds_a_day(log: BanditLog) -> float | None:
    span = dates_of(log)
    days = span and (span[1] - span[0]) / np.timedelta64(1, "D")
    if not span or not days:
        return None
    # Dates without a time of day stand for whole days.
    return len(log) / float(days + all(end == end.astype("datetime64[D]") for end in span))


def dates_of(log: BanditLog) -> tuple[np.datetime64, np.datetime64] | None:
    """The first round's time and the last one's, if the log's times are dates."""
    name = header_of(log).roles.time
    if name is None or (first := log[:1].extras[name][0]).dtype.kind != "M":
        return None
    return first, log[-1:].extras[name][0]
