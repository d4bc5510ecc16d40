"""Columns that behave like outcomes: they depend on the action, or they all but give the reward.

If a feature is known before the action, then over the rounds in any range of it the gains
1{A = a}/g(a) - 1 add up to at most 0 on average. That is tested for each range and each action.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from reweigh.data.units import best_log_wealth, set_by_action
from reweigh.evaluation._weights import inverse
from reweigh.evaluation.diagnostics._calibration import ROUNDING
from reweigh.evaluation.diagnostics._sampling import Ranges, Sample

_ACTION_GROUPS = 128  # more actions than these are tested in groups
_TIED_TO_REWARD = 0.3  # a correlation, within actions
_TOLD, _COPY = 0.75, 0.98  # correlations with the reward: of a side of a column, and of the whole
_TOLD_OF_NOTHING = 0.6
_TWO_HUMPS, _QUIET = 0.2, 0.25  # ratios of variances. Half of a uniform column has 0.25
_SETTLED, _WIDE_FUNNEL = 0.02, 0.2
_FUNNEL_EVIDENCE = 14.0  # nats: chance alone passes this less than once in a million times
_HARMLESS = 0.5  # standard errors
_FEWEST_ROUNDS = 20


class Dependent(NamedTuple):
    name: str
    action: int  # that it depends on most surely
    surprise: float
    # A logger that follows a feature, and logs probabilities that do not, leaves the same trace.
    # This is set if the column is plainly an outcome, or if such a logger would bias nothing.
    is_outcome: bool


class FeatureTests(NamedTuple):
    dependent: list[Dependent]  # the surest first
    telling: list[str]  # columns that all but give the reward, whichever action was played


def feature_tests(
    sample: Sample, n_actions: int, alpha: float, unvouched: Collection[str] = ()
) -> FeatureTests:
    """A telling column is tested at level `alpha`, and all the others together at a tenth of it."""
    if not sample.contexts.names or sample.rounds.size < _FEWEST_ROUNDS:
        return FeatureTests([], [])
    plays = _Plays(sample, n_actions)
    dependent, telling = [], []
    for name, values, ranges in sample.ranges():
        sets = np.vstack([ranges.members, 1 - ranges.members])
        counts = np.bincount(ranges.bins, minlength=sets.shape[1])
        sets = sets[(sets @ counts > 0) & (sets @ counts < len(values))]
        if not len(sets):
            continue
        level = alpha / 10 / len(sample.contexts.names) / len(sets)
        tells = plays.is_told_by(values, ranges, name in sample.contexts.categories)
        if tells := tells or plays.is_funnel(values, ranges, sets):
            telling.append(name)
            level = alpha
        surprise, action, pull = plays.dependence(ranges, sets, counts)
        if is_set := set_by_action(values, sample.rounds.actions):
            # A nearly greedy logger would hide this from the bet for long.
            again = ranges.bins != counts.argmax()
            again[np.unique(sample.rounds.actions, return_index=True)[1]] = False
            surprise = max(surprise, -np.log(sample.rounds.propensities[again]).sum() / 2)
        if surprise > math.log(plays.groups / level):
            tie = plays.tie_to_reward(ranges)
            harmless = name in unvouched and pull * tie * math.sqrt(len(values)) < _HARMLESS
            is_plain = tells or tie > max(_TIED_TO_REWARD, 2 * pull)
            is_outcome = is_plain or harmless or is_set
            dependent.append(Dependent(name, action, surprise, is_outcome))
    return FeatureTests(sorted(dependent, key=lambda each: -each.surprise), telling)


class _Plays:
    """The actions, weights and rewards of a sample, against which each feature is held."""

    def __init__(self, sample: Sample, n_actions: int) -> None:
        actions, rewards = sample.rounds.actions, sample.rounds.rewards
        self._rewards = rewards / (np.abs(rewards).max() or 1)
        self.groups = min(n_actions, _ACTION_GROUPS)
        self._group = actions % self.groups
        sizes = np.bincount(np.arange(n_actions) % self.groups)
        self._weights = inverse(sample.rounds.propensities) / sizes[self._group] / ROUNDING
        self._squares = self._weights**2
        # As under uniform play: a logger earns more in the contexts that it knows well.
        self._even = self._weights / self._weights.sum()
        self._ess = 1 / (self._even @ self._even)
        self._score = self._standardised(self._rewards)
        # The rounds that earned more than the least of their action, and less than the most.
        self._unusual = []
        for signed in (self._rewards, -self._rewards):
            least = np.full(n_actions, np.inf)
            np.minimum.at(least, actions, signed)
            if (unusual := signed > least[actions]).mean() < 1 - _FEWEST_ROUNDS / len(rewards):
                self._unusual.append(unusual * self._even)

    def dependence(
        self, ranges: Ranges, sets: np.ndarray, counts: np.ndarray
    ) -> tuple[float, int, float]:
        """The best bet's log wealth, its action, and about what correlation it stands for."""
        cells, size = ranges.bins * self.groups + self._group, len(counts) * self.groups
        total, squares = (
            sets @ np.bincount(cells, term, size).reshape(len(counts), -1)
            for term in (self._weights, self._squares)
        )
        offers = (sets @ counts)[:, None]
        gains, squares = total - offers, np.maximum(squares - 2 * total + offers, 1e-9)
        wealth = best_log_wealth(gains, squares)
        best = np.unravel_index(wealth.argmax(), wealth.shape)
        pull = 1.6 * gains[best] / math.sqrt(squares[best] * len(cells))
        return float(wealth[best]), int(best[1]), float(pull)

    def is_told_by(self, values: np.ndarray, ranges: Ranges, is_category: bool) -> bool:
        """Whether the column is the reward again, or a flag for whether there was any.

        A good predictor is neither: it varies by degrees, and leaves as much noise on each side.
        """
        even, score = self._even, self._score
        sizes, sums = (np.bincount(ranges.bins, even * each) for each in (1, score))
        means = sums / np.maximum(sizes, 1e-12)
        if means @ sums < _TOLD_OF_NOTHING**2 / 2:  # its coarse bins tell too little
            return False
        least = np.fmin.reduce(values)
        keys = (
            means[ranges.bins] if is_category else np.nan_to_num(values, nan=least - abs(least) - 1)
        )
        own = self._standardised(keys / np.abs(keys).max())
        if abs(even @ (own * score)) > _COPY + 1 / self._ess and not is_category:
            return True
        levels = np.unique(keys, return_inverse=True)[1]
        shares, totals = (np.bincount(levels, even * each).cumsum()[:-1] for each in (1, score))
        cuts = np.abs(totals) / np.sqrt((shares - shares**2).clip(1e-9))
        if (told := cuts.max(initial=0) - 1 / math.sqrt(self._ess)) < _TOLD_OF_NOTHING:
            return False
        sides = [levels <= cuts.argmax(), levels > cuts.argmax()]
        (quiet, loud), within = (
            sorted(float(np.cov(each[side], aweights=even[side], ddof=0)) for side in sides)
            for each in (score, own)
        )
        is_flag = within[0] < 1e-12 or within[1] < _TWO_HUMPS
        if told > _TOLD and is_flag and (quiet < _QUIET * loud or len(np.unique(score)) == 2):
            return True
        # By degrees, as with pages viewed: on one side nearly all earn nothing, and amounts vary.
        nothing = max(np.mean(self._rewards[side] == 0) for side in sides)
        return bool(nothing > 0.9 and len(np.unique(score)) > 2)

    def is_funnel(self, values: np.ndarray, ranges: Ranges, sets: np.ndarray) -> bool:
        """Whether one value of the column settles the reward, as no click means no sale."""
        shares = self._sums(ranges, sets, self._even)
        for unusual in self._unusual:
            inside, overall = self._sums(ranges, sets, unusual), unusual.sum()
            rest = (overall - inside) / np.maximum(1 - shares, 1e-9)
            evidence = -self._ess * shares * np.log1p(-overall * (1 - 1e-9))
            settled = (inside <= np.minimum(_SETTLED * shares * rest, overall / 10)) & (
                evidence > _FUNNEL_EVIDENCE
            )
            # A small group that never buys is no sign of anything. One that always does is.
            for members in sets[settled & ((shares > _WIDE_FUNNEL) | (overall > 0.5))]:
                is_in = members[ranges.bins] > 0
                if any(len(np.unique(values[side])) == 1 for side in (is_in, ~is_in)):
                    return True
        return False

    def tie_to_reward(self, ranges: Ranges) -> float:
        """The correlation ratio of the reward on the feature's bins, beyond the action."""
        finer = ranges.bins * self.groups + self._group
        before, after = (_variance_within(cells, self._rewards) for cells in (self._group, finer))
        return math.sqrt(max(1 - after / before, 0)) if before > 1e-20 else 0.0

    def _sums(self, ranges: Ranges, sets: np.ndarray, terms: np.ndarray) -> np.ndarray:
        return sets @ np.bincount(ranges.bins, terms, sets.shape[1])

    def _standardised(self, values: np.ndarray) -> np.ndarray:
        centred = values - self._even @ values
        spread = math.sqrt(self._even @ centred**2)
        return centred / spread if spread > 1e-10 else 0 * centred


def _variance_within(cells: np.ndarray, values: np.ndarray) -> float:
    sizes = np.bincount(cells)
    residuals = values - (np.bincount(cells, values) / np.maximum(sizes, 1))[cells]
    return float(residuals @ residuals) / max(len(values) - int(np.count_nonzero(sizes)), 1)
