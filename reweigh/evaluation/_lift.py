"""A policy beside its baseline: the baseline's own value, the lift over it, and how many rounds
would show a difference. These are the same whichever method gives the lead."""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from reweigh.data.log import BanditLog, header_of
from reweigh.evaluation._estimate import Lift, Plan
from reweigh.evaluation._weights import at_played
from reweigh.evaluation.estimators._moments import Moments, quantile, side_terms
from reweigh.evaluation.estimators._protocol import Interval, RewardSummary, WeightedRounds

_RECENT = 0.2  # the last share of a log, which stands for the present logger
_LEAST_CHANCE = 1e-6
WEIGHT, EARNED, OTHER_WEIGHT, OTHER_EARNED = range(1, 5)


class LiftTally:
    """The self-normalised mean rewards of both sides."""

    def __init__(self, rewards: RewardSummary) -> None:
        self._rewards, self._moments = rewards, Moments(5)

    def add(self, rounds: WeightedRounds) -> None:
        # Estimated weights alone would leave a bias.
        is_estimated = bool(header_of(rounds.log).estimated)
        terms: list[np.ndarray] = []
        for side in (rounds.target, rounds.other):
            weights, scores = side_terms(rounds, side, self._rewards.origin, is_estimated)
            terms += np.ones(len(scores)) if is_estimated else weights, scores
        self._moments.add(terms, rounds.log)

    def merge(self, later: Self) -> None:
        self._moments.merge(later._moments)

    @property
    def baseline_value(self) -> float | None:
        weight, earned = self._moments.sums[[OTHER_WEIGHT, OTHER_EARNED]]
        return float(self._rewards.origin + earned / weight) if weight else None

    def result(self, lead: Interval, alpha: float) -> Lift | None:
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
        if self._rewards.low >= 0:  # a policy cannot then earn less than nothing
            ends[0] = max(ends[0], min(-100.0, 100 * value))
        return Lift(100 * value, *ends)

    def clustering(self) -> float | None:
        """By what factor dependent rounds raise the lead's variance, if both sides were played."""
        if not self._moments.sums[[WEIGHT, OTHER_WEIGHT]].all():
            return None
        gap = self._influence(WEIGHT) - self._influence(OTHER_WEIGHT)
        independent = float(gap @ self._moments.products @ gap)
        return max(self._variance(gap) / independent, 1) if independent else 1.0

    def _influence(self, row: int) -> np.ndarray:
        """On the terms, of the mean reward under the weights in this row."""
        weight, earned = self._moments.sums[row : row + 2]
        influence = np.zeros(5)
        influence[row : row + 2] = -earned / weight**2, 1 / weight
        return influence

    def _variance(self, influence: np.ndarray) -> float:
        return self._moments.variance(influence)[0]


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

    def plan(
        self, lead: float, level: float, alpha: float, power: float, rounds_a_day: float | None
    ) -> Plan:
        """For a `lead` over a baseline whose value is `level`."""
        reach, rounds = quantile(math.inf, alpha) + float(ndtri(power)), []
        for spread, allowance in (self[:2], (self._split_spread(lead), 0.0)):
            linear = reach * spread  # lead·N = linear·√N + allowance
            root = (linear + math.sqrt(linear**2 + 4 * lead * allowance)) / (2 * lead)
            rounds.append(math.ceil(root**2))
        days = [rounds_a_day and each / rounds_a_day for each in rounds]
        percent = 100 * lead / abs(level) if level else None
        return Plan(lead, percent, power, rounds[0], days[0], rounds[1], days[1])

    def _split_spread(self, lead: float) -> float:
        """With half of the rounds on each side. More clicks or sales also mean more variance,
        however few of them the log showed for the policy."""
        (seen, other), local = self.variances, lead / self.differing
        implied = (self.height + local) * (other / self.height - local) if self.height > 0 else 0.0
        return math.sqrt(np.dot(self.shares, [max(seen, implied), other]) * self.clustering)


class PrecisionTally:
    """The noise in the choices on which a policy and its baseline differ."""

    def __init__(self, log: BanditLog, rewards: RewardSummary, has_model: bool) -> None:
        self._rewards, self._has_model = rewards, has_model
        early = int(len(log) * (1 - _RECENT))
        self._recent_start, self._recent_rounds = log.first_round + early, len(log) - early
        self._sides = np.zeros((2, 7))  # Σ of (f - b)²/g and f - b, Σw times 1, Y, Y², e and e²
        self._second_moments = np.zeros(2)  # of the difference in weights: all, and recent

    def add(self, rounds: WeightedRounds) -> None:
        block, chances = rounds.log, rounds.chances
        policy, baseline, gaps, logger = chances[:4]
        if baseline is None:
            baseline, gaps = logger, policy - logger
        totals = chances.totals(gaps)
        # In place, since a new (n, K) array costs more than the arithmetic on it.
        second = np.maximum(logger, _LEAST_CHANCE)
        np.divide(gaps, second, out=second)
        second *= totals
        second *= logger > 0
        early = max(self._recent_start - block.first_round, 0)
        self._second_moments += second.sum(), second[early:].sum()
        rewards = residuals = block.rewards - self._rewards.origin
        if self._has_model:
            residuals = block.rewards - at_played(rounds.predictions, block)
        powers = np.stack([np.ones(len(block)), rewards, rewards**2, residuals, residuals**2])
        weights = rounds.difference.weights if rounds.other else rounds.weights - 1
        split = policy + baseline  # twice the chances in a split test
        np.divide(gaps, np.maximum(split, _LEAST_CHANCE, out=split), out=split)
        for side, part in zip(self._sides, (np.maximum, np.minimum), strict=True):
            own = part(totals, 0)
            side[:2] += np.abs([2 * np.vdot(own, split), own.sum()]) * len(block) / len(own)
            side[2:] += powers @ np.abs(part(weights, 0))

    def merge(self, later: Self) -> None:
        self._sides += later._sides
        self._second_moments += later._second_moments

    def result(self, lead: Interval, alpha: float, clustering: float | None) -> Precision | None:
        """None if these rounds cannot say, as where one side was never played."""
        width, rounds = lead.upper - lead.lower, self._rewards.rounds
        if clustering is None or not (0 < width < math.inf and self._sides[:, 2].all()):
            return None
        z = quantile(math.inf, alpha)
        error = lead.standard_error or width / 2 / z
        beyond = max(max(lead.value - lead.lower, lead.upper - lead.value) - z * error, 0)
        whole, recent = self._second_moments / [rounds, self._recent_rounds]
        change = recent / whole if whole else 1.0
        raw, raw_squares, left, left_squares = (self._sides[:, 3:] / self._sides[:, 2:3]).T
        return Precision(
            spread=error * math.sqrt(rounds * change),
            allowance=beyond * rounds * change,
            shares=tuple(self._sides[:, 0] / rounds),
            variances=tuple(np.minimum(raw_squares - raw**2, left_squares - left**2).clip(0)),
            differing=float(self._sides[0, 1] / rounds),
            height=float(self._rewards.origin + raw[1] - self._rewards.low),
            clustering=clustering,
        )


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
