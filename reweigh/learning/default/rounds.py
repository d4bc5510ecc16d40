"""What the reward models are fitted on: rounds, pooled by their context and their action."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from reweigh.models.basis import Basis
from reweigh.models.fitted import BLOCK
from reweigh.models.pairs import context_keys

# Rounding to this many steps a standard deviation removes the last-bit differences between
# shifted or rescaled copies of a log, which an optimiser would otherwise amplify.
_REWARD_STEPS = 2.0**18
_REGRESSED = 2**24  # numbers in the matrix of a regression


class StandardRewards(NamedTuple):
    """The rewards at mean 0 and variance 1, with the centre and scale that undo it."""

    values: np.ndarray
    centre: float
    scale: float


def standardise(rewards: np.ndarray) -> StandardRewards:
    if rewards.min() == rewards.max():
        return StandardRewards(np.zeros(len(rewards)), float(rewards[0]), 1.0)
    size = float(np.abs(rewards).max())  # squares of very large or small rewards do not exist
    centre, scale = float((rewards / size).mean()), float((rewards / size).std())
    standard = np.round((rewards / size - centre) / scale * _REWARD_STEPS) / _REWARD_STEPS
    return StandardRewards(standard, centre * size, scale * size)


class SingleRounds(NamedTuple):
    row: np.ndarray  # in the log
    group: np.ndarray
    reward: np.ndarray


@dataclass(frozen=True)
class PooledRounds:
    """A group holds the rounds that have one context and one action. Groups are sorted by context.

    Contexts are numbered by first appearance, so where none repeats they are the rounds. Given
    units, each unit's contexts are its own, and follow one another. A played pair of a context and
    a candidate counts here as a context that has a single action.
    """

    n_actions: int
    later: int  # the first of the contexts that are held out while models are compared
    # For each context:
    features: np.ndarray
    unit: np.ndarray  # a number that never falls; without units, its own
    starts: np.ndarray  # its first group, and after the last context the number of groups
    # For each group:
    context: np.ndarray
    action: np.ndarray
    count: np.ndarray
    reward: np.ndarray  # the mean
    scatter: np.ndarray  # the sum of squares around that mean
    importance: np.ndarray  # the mean of 1/g_t
    weight: np.ndarray
    rounds: SingleRounds

    @property
    def n_contexts(self) -> int:
        return len(self.features)

    def between(self, start: int, stop: int) -> slice:
        """The groups of the contexts from `start` up to `stop`."""
        return slice(*np.searchsorted(self.context, [start, stop]))

    def openers(self) -> np.ndarray:
        """Each context's first round."""
        row, group, _ = self.rounds
        return row[np.unique(self.context[group], return_index=True)[1]]

    def earlier(self) -> Self:
        """The same groups, with no weight on the later contexts."""
        return replace(self, weight=self.weight * (self.context < self.later))

    def sample(self, earlier: int, later: int) -> Self:
        """At most so many evenly spaced contexts from each side."""
        sides = _evenly(0, self.later, earlier), _evenly(self.later, self.n_contexts, later)
        return self.take(np.concatenate(sides))

    def take(self, contexts: np.ndarray) -> Self:
        """The groups of these contexts, which are in order."""
        if len(contexts) == self.n_contexts:
            return self
        number = np.full(self.n_contexts, -1)
        number[contexts] = np.arange(len(contexts))
        kept = number[self.context] >= 0
        context, (row, group, reward) = number[self.context[kept]], self.rounds
        own = kept[group]
        return replace(
            self,
            later=int(np.searchsorted(contexts, self.later)),
            features=self.features[contexts],
            unit=self.unit[contexts],
            starts=np.searchsorted(context, np.arange(len(contexts) + 1)),
            context=context,
            action=self.action[kept],
            count=self.count[kept],
            reward=self.reward[kept],
            scatter=self.scatter[kept],
            importance=self.importance[kept],
            weight=self.weight[kept],
            rounds=SingleRounds(row[own], np.cumsum(kept)[group[own]] - 1, reward[own]),
        )

    def repeat_variance(self) -> float | None:
        """The variance between rounds of one group, if any group has two."""
        repeats = self.count.sum() - len(self.count)
        return float(self.scatter.sum() / repeats) if repeats else None

    def discounting_repeats(self, residual_variance: float) -> Self:
        """Weigh each group by the number of independent rounds that it is worth.

        Repeats average away noise but share a model's error at their context, so a thousand
        noiseless ones say no more about other contexts than one does.
        """
        noise = min((self.repeat_variance() or 0.0) / max(residual_variance, 1e-12), 0.98)
        return replace(self, weight=1.0 / (1.0 - noise + noise / self.count))


def pool(
    features: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    propensities: np.ndarray,
    n_actions: int,
    units: np.ndarray | None = None,
) -> PooledRounds:
    """`units` are 64-bit hashes."""
    keys = context_keys(features) if units is None else context_keys(features) + units
    _, first, key = np.unique(keys, return_index=True, return_inverse=True)
    unit = first
    if units is not None:
        _, arrival, own = np.unique(units, return_index=True, return_inverse=True)
        unit = arrival[own[first]]
    order = np.lexsort((first, unit))
    context = np.argsort(order)[key]
    codes, group, count = np.unique(
        context * n_actions + actions, return_inverse=True, return_counts=True
    )
    mean = np.bincount(group, rewards) / count
    unmoved = np.array_equal(context, np.arange(len(features)))
    return PooledRounds(
        n_actions=n_actions,
        later=_first_later(unit[order]),
        features=features if unmoved else features[first[order]],
        unit=unit[order],
        starts=np.searchsorted(codes // n_actions, np.arange(len(first) + 1)),
        context=codes // n_actions,
        action=codes % n_actions,
        count=count,
        reward=mean,
        scatter=np.bincount(group, (rewards - mean[group]) ** 2),
        importance=np.bincount(group, 1.0 / propensities) / count,
        weight=count.astype(float),
        rounds=SingleRounds(np.arange(len(rewards)), group, rewards),
    )


def logger_chances(
    pooled: PooledRounds, basis: Basis, probabilities: np.ndarray | None
) -> np.ndarray:
    """How often the logger played each action at each context: the mean of its `probabilities`.

    Without them it is a ridge regression of the actions on `basis`. That serves only to tell the
    level of the reward from the effects of actions, and is never used as a propensity.
    """
    if probabilities is not None:
        context = pooled.context[pooled.rounds.group]
        shares = 1 / np.bincount(context)[context]
        shape = pooled.n_contexts, len(probabilities)
        averaging = csr_array((shares, (context, pooled.rounds.row)), shape)
        return (averaging @ probabilities).astype(np.float32)
    most = _REGRESSED // max(basis.width, pooled.n_actions)
    some = pooled.take(_evenly(0, pooled.n_contexts, most))
    played = np.zeros((some.n_contexts, pooled.n_actions), np.float32)
    played[some.context, some.action] = some.count
    played /= played.sum(axis=1, keepdims=True)
    design = basis.expand(some.features, np.float32)
    centre, usual = design.mean(axis=0), played.mean(axis=0)
    design -= centre
    # Every action has the same design, so one solve serves them all, where `Ridge` takes one each.
    gram = design.T @ design + (10 * basis.width + 0.01 * len(design)) * np.eye(basis.width)
    slopes = np.linalg.solve(gram, design.T @ played)
    chances = np.empty((pooled.n_contexts, pooled.n_actions), np.float32)
    for first in range(0, len(chances), BLOCK):
        inputs = basis.expand(pooled.features[first : first + BLOCK])
        chances[first : first + BLOCK] = np.maximum(usual + (inputs - centre) @ slopes, usual / 10)
    return chances / chances.sum(axis=1, keepdims=True)


def _first_later(unit: np.ndarray) -> int:
    """Where the last quarter of the contexts starts, moved so that it splits no unit."""
    wanted, firsts = len(unit) * 3 // 4, np.flatnonzero(np.diff(unit)) + 1
    return int(firsts[np.abs(firsts - wanted).argmin()]) if len(firsts) else wanted


def _evenly(start: int, stop: int, most: int) -> np.ndarray:
    """At most this many of the numbers from `start` up to `stop`, evenly spaced."""
    count = min(most, stop - start)
    return start + np.arange(count) * (stop - start) // max(count, 1)
