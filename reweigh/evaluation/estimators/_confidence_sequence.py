"""The confidence sequence of Waudby-Smith et al., "Anytime-valid off-policy inference for
contextual bandits": bounds that hold at every round at once, for bounded rewards."""

import math

import numpy as np
from scipy.special import gammainc, gammaln

from reweigh.evaluation.estimators._moments import BatchSums
from reweigh.evaluation.estimators._protocol import Interval, Question, WeightedRounds

# The running sums: rounds, draws, then ΣZ and V for the lower and for the upper bound.
ROUNDS, DRAWS, TOTALS, VARIANCES = 0, 1, slice(2, 4), slice(4, 6)
_TIGHTEST_NEAR = 100  # the normal boundary is at its best at about ten times this many rounds
_HOPELESS = 1e20  # a variance at which nothing is known, and digits run out


class ConfidenceSequence:
    """Bounds from below the means of two non-negative terms: the value, and 1 less the value.

    Choices without support add nothing to either term, so the bounds need no further allowance.
    Each draw's variance is taken about the mean of those before it in its stretch. Any centre that
    is known beforehand keeps the bounds exact.
    """

    def __init__(self, question: Question) -> None:
        self._against = question.against
        assert question.reward_range is not None
        self._low, high = question.reward_range
        self._span = high - self._low
        self._sums = np.zeros((6, 1))
        self._batches = BatchSums(3)
        self.steps = np.empty((6, 0))
        """The running sums after each draw that the latest block completed."""

    def add(self, rounds: WeightedRounds) -> None:
        block = rounds.log
        terms = self._terms((block.rewards - self._low) / self._span, rounds)
        if block.shared_draws:
            terms = self._batches.close(terms, block.batches)
        self.steps = self._advance(terms)
        if self.steps.size:
            self._sums = self.steps[:, -1:]

    def merge(self, later: "ConfidenceSequence") -> None:
        self._sums, self._batches = self.latest() + later.latest(), BatchSums(3)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"steps": np.empty((6, 0))}

    def latest(self) -> np.ndarray:
        """The running sums now, with the last batch taken to be complete."""
        return self._advance(self._batches.open) if self._batches.open.size else self._sums

    def interval(self, alpha: float) -> Interval:
        return Interval(*self.bounds(self.latest(), alpha)[:, 0].tolist())

    def bounds(self, sums: np.ndarray, alpha: float) -> np.ndarray:
        """The value and its two bounds, a row each, for columns of running sums."""
        totals = sums[TOTALS]
        ends = np.clip((totals - boundary(sums[VARIANCES], alpha / 2)) / sums[DRAWS], 0, 1)
        lower, upper = ends[0], 1 - ends[1]
        crossed = lower > upper  # an event of probability below alpha, or wrong propensities
        lower[crossed], upper[crossed] = 0, 1
        weight = totals.sum(axis=0)
        value = np.divide(totals[0], weight, out=np.full(len(weight), 0.5), where=weight > 0)
        shares = np.stack([value.clip(lower, upper), lower, upper])
        if self._against == "nothing":
            return self._low + self._span * shares
        return self._span * (2 * shares - 1)

    def _terms(self, rewards: np.ndarray, rounds: WeightedRounds) -> np.ndarray:
        """1, then the two terms. For a difference Δ their means are (1 + Δ)/2 and (1 - Δ)/2."""
        terms = np.empty((3, len(rewards)))
        ahead, behind, common = rounds.weights, rounds.target.mass, 1 - rounds.target.mass
        if rounds.other:
            # What both policies do cancels, and so need not add variance.
            difference = rounds.difference
            ahead, behind = np.maximum(difference.weights, 0), np.maximum(-difference.weights, 0)
            common = np.maximum(1 - difference.mass / 2, 0)
        terms[0], terms[1] = 1, ahead * rewards
        terms[2] = ahead - terms[1]
        if self._against != "nothing":
            terms[1] += behind * (1 - rewards) + common
            terms[2] += behind * rewards + common
            terms[1:] /= 2
        return terms

    def _advance(self, terms: np.ndarray) -> np.ndarray:
        """Rounds that share a coin count as one draw, of their mean term."""
        steps = np.empty((6, terms.shape[1]))
        means = terms[1:] / terms[0]
        np.cumsum(terms[0], out=steps[ROUNDS])
        steps[DRAWS] = np.arange(1, terms.shape[1] + 1)
        np.cumsum(means, axis=1, out=steps[TOTALS])
        steps[: TOTALS.stop] += self._sums[: TOTALS.stop]
        earlier = np.hstack([self._sums[TOTALS], steps[TOTALS]])[:, :-1]
        means -= np.minimum((earlier + 0.5) / steps[DRAWS], 1)
        np.cumsum(means * means, axis=1, out=steps[VARIANCES])
        steps[VARIANCES] += self._sums[VARIANCES]
        return steps


def level_of_one_look(alpha: float, rounds: int) -> float:
    """The two-sided normal tail beyond Robbins's mixture boundary, for an approximate interval.

    Time weights even out the rounds' variances, so the count of rounds serves as the clock.
    """
    clock = rounds / _TIGHTEST_NEAR
    squared = (1 + 1 / clock) * (math.log1p(clock) - 2 * math.log(alpha))
    return max(math.erfc(math.sqrt(squared / 2)), 1e-30)


def boundary(variance: np.ndarray, alpha: float) -> np.ndarray:
    """How far a sum may lie above its mean before the mixture martingale reaches 1/alpha."""
    shape = np.minimum(variance, _HOPELESS) + 1
    # ln(Γ(a) eᵃ/aᵃ). Stirling's series takes over where the direct form cancels.
    stirling = np.where(
        shape < 1e3,
        gammaln(shape) + shape - shape * np.log(shape),
        np.log(2 * np.pi / shape) / 2 + 1 / (12 * shape),
    )
    level = math.log(math.e - 1) - math.log(alpha) - stirling
    excess = level + np.sqrt(2 * shape * level)
    for _ in range(20):  # Newton's method, on a convex function
        growth = excess - shape * np.log1p(excess / shape)
        share = gammainc(shape, shape + excess)
        slope = (excess + np.exp(-growth - stirling) / share) / (shape + excess)
        step = (growth + np.log(share) - level) / slope
        excess -= step
        if (np.abs(step) <= 1e-6 * excess).all():
            break
    return np.where(variance < _HOPELESS, excess, np.inf)
