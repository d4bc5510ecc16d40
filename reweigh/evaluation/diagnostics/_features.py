"""Features that depend on the action, as an outcome does and as no true context can.

If a feature is known before the action, then over the rounds in any range of it the gains
1{A = a}/g(a) - 1 add up to at most 0 on average. That is tested for each range and each action.
"""

import math
from typing import NamedTuple

import numpy as np

from reweigh.evaluation.diagnostics._calibration import ROUNDING, best_log_wealth
from reweigh.evaluation.diagnostics._sampling import Ranges, Sample
from reweigh.evaluation.weights._importance import inverse

_ACTION_GROUPS = 128  # more actions than these are tested in groups
_TIED_TO_REWARD = 0.3  # a correlation, within actions
_FUNNEL_EVIDENCE = 14.0  # nats: chance alone passes this less than once in a million times
_FEWEST_ROUNDS = 20


class Dependent(NamedTuple):
    name: str
    action: int  # that it depends on most surely
    surprise: float
    # A logger that follows a feature, and logs probabilities that do not, leaves the same trace.
    # These two tell an outcome from that.
    set_by_action: bool
    tied_to_reward: bool

    @property
    def is_outcome(self) -> bool:
        return self.set_by_action or self.tied_to_reward


class FeatureTests(NamedTuple):
    dependent: list[Dependent]  # the surest first
    funnels: list[str]  # features, like a click, outside one range of which nothing is earned


def feature_tests(sample: Sample, n_actions: int, alpha: float) -> FeatureTests:
    """A funnel is tested at level `alpha`, and all the other features together at a tenth of it."""
    if not sample.contexts.names or sample.rounds.size < _FEWEST_ROUNDS:
        return FeatureTests([], [])
    plays = _Plays(sample, n_actions)
    dependent, funnels = [], []
    for name, values, ranges in sample.ranges():
        sets = np.vstack([ranges.members, 1 - ranges.members])
        counts = np.bincount(ranges.bins, minlength=sets.shape[1])
        sets = sets[(sets @ counts > 0) & (sets @ counts < len(values))]
        if not len(sets):
            continue
        level = alpha / 10 / len(sample.contexts.names) / len(sets)
        if funnel := plays.is_funnel(ranges, sets, counts):
            funnels.append(name)
            level = alpha
        surprise, action, tie = plays.dependence(ranges, sets, counts)
        if surprise > math.log(plays.groups / level):
            tied = funnel or plays.tie_to_reward(ranges) > max(_TIED_TO_REWARD, 2 * tie)
            dependent.append(Dependent(name, action, surprise, plays.sets(values), tied))
    return FeatureTests(sorted(dependent, key=lambda each: -each.surprise), funnels)


class _Plays:
    """The actions, weights and rewards of a sample, against which each feature is held."""

    def __init__(self, sample: Sample, n_actions: int) -> None:
        self._actions, self._n_actions = sample.rounds.actions, n_actions
        rewards = sample.rounds.rewards
        self._rewards = rewards / (np.abs(rewards).max() or 1)
        self.groups = min(n_actions, _ACTION_GROUPS)
        self._group = self._actions % self.groups
        sizes = np.bincount(np.arange(n_actions) % self.groups)
        self._weights = inverse(sample.rounds.propensities) / sizes[self._group] / ROUNDING
        self._squares = self._weights**2
        # The rounds that earned more than the least of their action, and less than the most.
        self._unusual = []
        for signed in (self._rewards, -self._rewards):
            least = np.full(n_actions, np.inf)
            np.minimum.at(least, self._actions, signed)
            unusual = np.flatnonzero(signed > least[self._actions])
            self._unusual += [unusual] * (len(unusual) < 0.8 * len(rewards))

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
        tie = 1.6 * gains[best] / math.sqrt(squares[best] * len(cells))
        return float(wealth[best]), int(best[1]), float(tie)

    def is_funnel(self, ranges: Ranges, sets: np.ndarray, counts: np.ndarray) -> bool:
        shares = sets @ counts / counts.sum()
        for unusual in self._unusual:
            holds_all = sets @ np.bincount(ranges.bins[unusual], None, len(counts)) == len(unusual)
            if (-len(unusual) * np.log(shares[holds_all]) > _FUNNEL_EVIDENCE).any():
                return True
        return False

    def tie_to_reward(self, ranges: Ranges) -> float:
        """The correlation ratio of the reward on the feature's bins, beyond the action."""
        finer = ranges.bins * self.groups + self._group
        before, after = (_variance_within(cells, self._rewards) for cells in (self._group, finer))
        return math.sqrt(max(1 - after / before, 0)) if before > 1e-20 else 0.0

    def sets(self, values: np.ndarray) -> bool:
        """Whether each action has one value of the feature, as with an offer's price."""
        usual = np.zeros(self._n_actions)
        usual[self._actions] = values
        return np.array_equal(usual[self._actions], values, equal_nan=True)


def _variance_within(cells: np.ndarray, values: np.ndarray) -> float:
    sizes = np.bincount(cells)
    residuals = values - (np.bincount(cells, values) / np.maximum(sizes, 1))[cells]
    return float(residuals @ residuals) / max(len(values) - int(np.count_nonzero(sizes)), 1)
