"""A policy beside its baseline: the baseline's own value, the lift over it, and how many rounds
would show a difference."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from reweigh.data.log import BanditLog, header_of
from reweigh.evaluation.estimators._moments import Moments, quantile
from reweigh.evaluation.estimators._protocol import Interval, WeightedRounds
from reweigh.evaluation.estimators._survey import Survey
from reweigh.evaluation.intervals._estimate import Lift, Plan
from reweigh.evaluation.weights._importance import at_played, logger_probabilities

_RECENT = 0.2  # the last share of a log, which stands for the present logger
_LEAST_CHANCE = 1e-6
ONE, REWARD, WEIGHT, EARNED, OTHER_WEIGHT, OTHER_EARNED = range(6)


class Precision(NamedTuple):
    """What N further rounds would give: a standard error of `spread`/√N, and an interval that
    reaches `allowance`/N further than that calls for."""

    spread: float
    allowance: float
    # In a split test, for the choices that only the policy makes and those that only the baseline
    # does: the mean of (f - b)²/g, and the variance that the reward model leaves.
    shares: tuple[float, float]
    variances: tuple[float, float]
    differing: float  # the share of the choices in which the two differ
    height: float  # of the baseline's mean above the least reward
    clustering: float
    rounds_a_day: float | None

    def plan(self, lead: float, level: float, alpha: float, power: float) -> Plan:
        reach, rounds = quantile(math.inf, alpha) + float(ndtri(power)), []
        for spread, allowance in (self[:2], (self._split_spread(lead), 0.0)):
            linear = reach * spread  # lead·N = linear·√N + allowance
            root = (linear + math.sqrt(linear**2 + 4 * lead * allowance)) / (2 * lead)
            rounds.append(math.ceil(root**2))
        days = [self.rounds_a_day and each / self.rounds_a_day for each in rounds]
        percent = 100 * lead / abs(level) if level else None
        return Plan(lead, percent, power, rounds[0], days[0], rounds[1], days[1])

    def _split_spread(self, lead: float) -> float:
        """With half of the rounds on each side. More clicks or sales also mean more variance,
        however few of them the log showed for the policy."""
        (seen, other), local = self.variances, lead / self.differing
        implied = (self.height + local) * (other / self.height - local) if self.height > 0 else 0.0
        return math.sqrt(np.dot(self.shares, [max(seen, implied), other]) * self.clustering)


class Pairing:
    """Self-normalised sums of both sides. They are the same whichever method gives the lead."""

    def __init__(
        self, log: BanditLog, survey: Survey, has_model: bool, rounds_a_day: float | None
    ) -> None:
        self._log, self._survey, self._has_model = log, survey, has_model
        self._moments, self._rounds_a_day = Moments(6), rounds_a_day
        self._sides = np.zeros((2, 7))  # Σ of (f - b)²/g and f - b, Σw times 1, Y, Y², e and e²
        self._second_moments = np.zeros(2)  # of the difference in weights: all, and recent

    def add(self, rounds: WeightedRounds) -> None:
        block, rewards = rounds.log, rounds.log.rewards - self._survey.origin
        terms = np.ones((6, len(block)))
        terms[WEIGHT] = rounds.weights
        if rounds.other:
            terms[OTHER_WEIGHT] = rounds.other.weights
        terms[1::2] = terms[::2] * rewards
        self._moments.add(terms, block)
        logger = logger_probabilities(block)
        gaps = rounds.difference.matrix if rounds.other else rounds.target.matrix - logger
        second = np.einsum(
            "ta,ta->t", gaps * (logger > 0), gaps / np.maximum(logger, _LEAST_CHANCE)
        )
        residuals = (
            block.rewards - at_played(rounds.predictions, block) if self._has_model else rewards
        )
        baseline = rounds.other.matrix if rounds.other else logger
        split = np.maximum(rounds.target.matrix + baseline, _LEAST_CHANCE) / 2
        for side, sign in zip(self._sides, (1, -1), strict=True):
            own, weights = np.maximum(sign * gaps, 0), np.maximum(sign * (terms[2] - terms[4]), 0)
            side[:2] += np.array([(own * own / split).sum(), own.sum()]) * len(block) / len(own)
            side[2:] += np.stack([terms[0], rewards, rewards**2, residuals, residuals**2]) @ weights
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
        if not self._sides[:, 2].all():
            return None
        raw, raw_squares, left, left_squares = (self._sides[:, 3:] / self._sides[:, 2:3]).T
        variances = np.minimum(raw_squares - raw**2, left_squares - left**2).clip(0)
        shares = self._sides[:, 0] / rounds
        gap = self._influence(WEIGHT) - self._influence(OTHER_WEIGHT)
        independent = float(gap @ self._moments.products @ gap)
        clustering = max(self._variance(gap) / independent, 1) if independent else 1.0
        return Precision(
            error * math.sqrt(rounds * change),
            max(max(lead.value - lead.lower, lead.upper - lead.value) - z * error, 0)
            * rounds
            * change,
            tuple(shares),
            tuple(variances),
            float(self._sides[0, 1] / rounds),
            float(self._survey.origin + raw[1] - self._survey.low),
            clustering,
            self._rounds_a_day,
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


def traffic(log: BanditLog) -> float | None:
    """The rounds of a day, if the log's times are dates."""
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
