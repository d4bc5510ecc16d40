"""Running moments, from which a variance is read, and the textbook estimators that need no more."""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import Literal, Self

import numpy as np
from scipy.special import stdtrit

from reweigh.data.log import BanditLog
from reweigh.data.units import unit_hashes
from reweigh.evaluation._weights import BatchStarts, ImportanceWeights, at_played
from reweigh.evaluation.estimators._protocol import Interval, Question, WeightedRounds

GROUPS = 8191  # a prime, so that no cycle in a log falls in step with it
_FEW_EVENTS = 30  # with fewer, a mean is far from normal
_TOO_RARE = (
    "The estimate rests on few events, and this method's interval is then often too narrow. "
    "Method 'stabilized' allows for that."
)


class BatchSums:
    """Adds up the terms of rounds that were drawn with one coin, across the edges of blocks."""

    def __init__(self, kinds: int) -> None:
        self.open = np.empty((kinds, 0))  # a column for the last batch, which may yet go on
        self._starts = BatchStarts()

    def close(self, terms: np.ndarray, batches: np.ndarray) -> np.ndarray:
        """The sums, a column each, of the batches that these rounds bring to an end."""
        opens = np.append(np.ones(self.open.shape[1], dtype=bool), self._starts.of(batches))
        sums = np.add.reduceat(np.hstack([self.open, terms]), np.flatnonzero(opens), axis=1)
        self.open = sums[:, -1:]
        return sums[:, :-1]

    def merge(self, later: Self) -> np.ndarray:
        """Gives the sums of the batch that the later stretch brings to an end."""
        self._starts.merge(later._starts)
        sums = np.hstack([self.open, later.open])
        self.open = sums[:, -1:]
        return sums[:, :-1]


def unit_groups(block: BanditLog) -> np.ndarray | None:
    """A group for each round. A unit stays whole, and memory does not grow with the units."""
    units = unit_hashes(block)
    return None if units is None else (units % np.uint64(GROUPS)).astype(np.int64)


class Moments:
    """Of some kinds of term. The first is 1 in every round, and is not given."""

    def __init__(self, kinds: int) -> None:
        self.products = np.zeros((kinds, kinds))
        self._batches, self._closed_batches = BatchSums(kinds), 0
        self._closed_products = np.zeros((kinds, kinds))
        self._by_unit: np.ndarray | None = None

    @property
    def sums(self) -> np.ndarray:
        return self.products[0]

    def add(self, terms: Sequence[np.ndarray], block: BanditLog) -> None:
        products = np.empty_like(self.products)
        products[0] = products[:, 0] = [len(block), *(term.sum() for term in terms)]
        for (i, one), (j, other) in combinations_with_replacement(enumerate(terms, 1), 2):
            products[i, j] = products[j, i] = one @ other
        self.products += products
        if block.shared_draws:
            stacked = np.vstack([np.ones(len(block)), *terms])
            self._add_batches(self._batches.close(stacked, block.batches))
        if (groups := unit_groups(block)) is not None:
            self._add_units(np.array([np.bincount(groups, t, GROUPS) for t in (None, *terms)]))

    def merge(self, later: Self) -> None:
        self.products += later.products
        self._add_batches(self._batches.merge(later._batches))
        self._closed_batches += later._closed_batches
        self._closed_products += later._closed_products
        if later._by_unit is not None:
            self._add_units(later._by_unit)

    def variance(self, influence: np.ndarray) -> tuple[float, int]:
        """Of an estimate whose error is Σ influence · terms, and the independent draws behind it.

        Rounds of one unit, or of one batch with a shared coin, are added up first. In a log that
        has both, the larger variance holds.
        """
        clusterings = []
        if (last := self._batches.open).size:
            clusterings.append((self._closed_products + last @ last.T, self._closed_batches + 1))
        if (units := self._by_unit) is not None:
            clusterings.append((units @ units.T, int(units.any(axis=0).sum())))
        found = []
        for products, draws in clusterings or [(self.products, int(self.sums[0]))]:
            square = float(influence @ products @ influence)
            if square < 1e-13 * float(influence**2 @ products.diagonal()):
                square = 0.0  # what is left is rounding
            found.append((square * draws / max(draws - 1, 1), draws))
        return max(variance for variance, _ in found), min(draws for _, draws in found)

    def _add_batches(self, sums: np.ndarray) -> None:
        self._closed_batches += sums.shape[1]
        self._closed_products += sums @ sums.T

    def _add_units(self, sums: np.ndarray) -> None:
        self._by_unit = sums if self._by_unit is None else self._by_unit + sums


def side_terms(
    rounds: WeightedRounds, side: ImportanceWeights | None, origin: float, with_model: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each round's w, and its wY or doubly robust score. With no `side`, those of the logger."""
    scores = rounds.log.rewards - origin
    if side is None:
        return np.ones(len(scores)), scores
    scores *= side.weights
    if with_model:
        means = rounds.predictions - origin
        scores += side.expectation(means)
        scores -= side.weights * at_played(means, rounds.log)
    return side.weights, scores


def quantile(draws: float, alpha: float) -> float:
    """Student's two-sided quantile for a mean of so many draws."""
    return -float(stdtrit(draws - 1, alpha / 2)) if draws >= 2 else math.inf


def student(value: float, variance: float, draws: float, alpha: float) -> Interval:
    reach = quantile(draws, alpha) * math.sqrt(variance) if variance > 0 else math.inf
    return Interval(value, value - reach, value + reach)


class TextbookTally:
    """ "ips" is ΣwY/n, "snips" is ΣwY/Σw, and "dr" is the mean of Σ_a f·μ + w(Y - μ)."""

    def __init__(self, kind: Literal["ips", "snips", "dr"], question: Question) -> None:
        self._kind, self._rewards = kind, question.rewards
        self._policies = 1 if question.against == "nothing" else 2
        self._moments = Moments(1 + 2 * self._policies)  # 1, then w and the score for each policy

    def add(self, rounds: WeightedRounds) -> None:
        terms: list[np.ndarray] = []
        for side in (rounds.target, rounds.other)[: self._policies]:
            terms += side_terms(rounds, side, self._rewards.origin, self._kind == "dr")
        self._moments.add(terms, rounds.log)

    def merge(self, later: Self) -> None:
        self._moments.merge(later._moments)

    def interval(self, alpha: float) -> Interval:
        value, influence, size = self._value(1)
        if self._policies == 2:
            other, other_influence, other_size = self._value(3)
            value, influence = value - other, influence - other_influence
            size = min(size, other_size)
        if size < 2 - 1e-9 or self._rewards.is_constant:
            return Interval(value)
        variance, draws = self._moments.variance(influence)
        rare = not variance or size < _FEW_EVENTS * self._rewards.excess_kurtosis
        return student(value, variance, draws, alpha)._replace(warnings=(_TOO_RARE,) * bool(rare))

    def _value(self, row: int) -> tuple[float, np.ndarray, float]:
        """One policy's estimate, its influence on the terms, and the effective sample size."""
        moments, origin = self._moments, self._rewards.origin
        rounds, weight, score = moments.sums[[0, row, row + 1]]
        influence = np.zeros(len(moments.sums))
        if not moments.products[row, row]:
            return 0.0 if self._kind == "ips" else self._rewards.mean, influence, 0.0
        if self._kind == "ips":
            value = (score + origin * weight) / rounds
            influence[[0, row, row + 1]] = -value / rounds, origin / rounds, 1 / rounds
        else:
            over, total = (row, weight) if self._kind == "snips" else (0, rounds)
            value = origin + score / total
            influence[[over, row + 1]] = -score / total / total, 1 / total
        return value, influence, weight**2 / moments.products[row, row]
