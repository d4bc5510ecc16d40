"""Rounds merged into one cell for each pair of context and action."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from reweigh.models.pairs import context_keys

BLOCK = 4096  # rows that are expanded at a time, so that temporaries stay in the cache

# Rounding to this many steps a standard deviation removes the last-bit differences between
# shifted or rescaled copies of a log, which an optimiser would otherwise amplify.
_REWARD_STEPS = 2.0**18


def standardise(rewards: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Return the rewards at mean 0 and variance 1, with the centre and scale that undo it."""
    if rewards.min() == rewards.max():
        return np.zeros(len(rewards)), float(rewards[0]), 1.0
    size = float(np.abs(rewards).max())  # squares of very large or small rewards do not exist
    centre, scale = float((rewards / size).mean()), float((rewards / size).std())
    standard = np.round((rewards / size - centre) / scale * _REWARD_STEPS) / _REWARD_STEPS
    return standard, centre * size, scale * size


class CellRounds(NamedTuple):
    """The rounds behind some cells."""

    row: np.ndarray  # in the log
    cell: np.ndarray
    reward: np.ndarray


@dataclass(frozen=True)
class PooledRounds:
    """What the reward models are fitted on. Cells are sorted by context.

    Contexts are numbered by first appearance, so where none repeats they are the rounds. Given
    units, each unit's contexts are its own, and follow one another.
    """

    features: np.ndarray  # a row for each distinct context
    n_actions: int
    context: np.ndarray
    action: np.ndarray
    count: np.ndarray
    reward: np.ndarray  # the mean over the cell's rounds
    scatter: np.ndarray  # the sum of squares around that mean
    importance: np.ndarray  # the mean of 1/g_t
    weight: np.ndarray
    starts: np.ndarray  # each context's first cell, and then the number of cells
    unit: np.ndarray  # for each context, a number that never falls; without units, its own
    rounds: CellRounds

    def __len__(self) -> int:
        return len(self.context)

    def between(self, start: int, stop: int) -> slice:
        """The cells of the contexts from `start` up to `stop`."""
        return slice(*np.searchsorted(self.context, [start, stop]))

    def without(self, start: int, stop: int) -> PooledRounds:
        """The same cells, with no weight on the contexts from `start` up to `stop`."""
        weight = self.weight.copy()
        weight[self.between(start, stop)] = 0.0
        return replace(self, weight=weight)

    def take(self, contexts: np.ndarray) -> PooledRounds:
        """The cells of these contexts, which are in order."""
        if len(contexts) == len(self.features):
            return self
        number = np.full(len(self.features), -1)
        number[contexts] = np.arange(len(contexts))
        kept = number[self.context] >= 0
        context, (row, cell, reward) = number[self.context[kept]], self.rounds
        parts = self.action, self.count, self.reward, self.scatter, self.importance, self.weight
        action, count, mean, scatter, importance, weight = (part[kept] for part in parts)
        starts, own = np.searchsorted(context, np.arange(len(contexts) + 1)), kept[cell]
        rounds = CellRounds(row[own], np.cumsum(kept)[cell[own]] - 1, reward[own])
        return PooledRounds(
            self.features[contexts],
            self.n_actions,
            context,
            action,
            count,
            mean,
            scatter,
            importance,
            weight,
            starts,
            self.unit[contexts],
            rounds,
        )

    def repeat_variance(self) -> float | None:
        """The variance between rounds of one cell, if any cell has two."""
        repeats = self.count.sum() - len(self)
        return float(self.scatter.sum() / repeats) if repeats else None

    def discounting_repeats(self, residual_variance: float) -> PooledRounds:
        """Weigh each cell by the number of independent rounds that it is worth.

        Repeats average away noise but share a model's error at their context, so a thousand
        noiseless ones say no more about other contexts than one does.
        """
        noise = min((self.repeat_variance() or 0.0) / max(residual_variance, 1e-12), 0.98)
        return replace(self, weight=1.0 / (1.0 - noise + noise / self.count))


def merge(
    features: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    propensities: np.ndarray,
    n_actions: int,
    units: np.ndarray | None = None,
) -> PooledRounds:
    """Pool the rounds. `units` are 64-bit hashes."""
    keys = context_keys(features) if units is None else context_keys(features) + units
    _, first, key = np.unique(keys, return_index=True, return_inverse=True)
    unit = first
    if units is not None:
        _, arrival, own = np.unique(units, return_index=True, return_inverse=True)
        unit = arrival[own[first]]
    order = np.lexsort((first, unit))
    context = np.argsort(order)[key]
    pairs, cell, count = np.unique(
        context * n_actions + actions, return_inverse=True, return_counts=True
    )
    mean = np.bincount(cell, rewards) / count
    unmoved = np.array_equal(context, np.arange(len(features)))
    return PooledRounds(
        features=features if unmoved else features[first[order]],
        n_actions=n_actions,
        context=pairs // n_actions,
        action=pairs % n_actions,
        count=count,
        reward=mean,
        scatter=np.bincount(cell, (rewards - mean[cell]) ** 2),
        importance=np.bincount(cell, 1.0 / propensities) / count,
        weight=count.astype(float),
        starts=np.searchsorted(pairs // n_actions, np.arange(len(first) + 1)),
        unit=unit[order],
        rounds=CellRounds(np.arange(len(rewards)), cell, rewards),
    )


def evenly(start: int, stop: int, most: int) -> np.ndarray:
    """At most this many of the numbers from `start` up to `stop`, evenly spaced."""
    count = min(most, stop - start)
    return start + np.arange(count) * (stop - start) // max(count, 1)
