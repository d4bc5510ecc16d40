"""The three textbook estimators, each with Student's interval."""

from typing import Literal

import numpy as np

from reweigh.evaluation.estimators._moments import Moments, student
from reweigh.evaluation.estimators._protocol import Interval, Question, WeightedRounds
from reweigh.evaluation.weights._importance import at_played

_FEW_EVENTS = 30  # with fewer, a mean is far from normal
_TOO_RARE = (
    "The estimate rests on few events, and this method's interval is then often too narrow. "
    "Method 'stabilized' allows for that."
)


class TextbookTally:
    """ "ips" is ΣwY/n, "snips" is ΣwY/Σw, and "dr" is the mean of Σ_a f·μ + w(Y - μ)."""

    def __init__(self, kind: Literal["ips", "snips", "dr"], question: Question) -> None:
        self._kind, self._survey = kind, question.survey
        self._policies = 1 if question.against == "nothing" else 2
        self._moments = Moments(1 + 2 * self._policies)  # 1, then w and the score for each policy

    def add(self, rounds: WeightedRounds) -> None:
        block, origin = rounds.log, self._survey.origin
        terms = np.empty((len(self._moments.sums), len(block)))
        terms[0], terms[1] = 1, rounds.weights
        if self._policies == 2:
            terms[3] = rounds.other.weights if rounds.other else 1
        np.multiply(terms[1::2], block.rewards - origin, out=terms[2::2])
        if self._kind == "dr":
            means = rounds.predictions - origin
            for row, policy in ((2, rounds.target), (4, rounds.other)):
                if policy:
                    terms[row] += policy.expectation(means)
                    terms[row] -= policy.weights * at_played(means, block)
        self._moments.add(terms, block)

    def interval(self, alpha: float) -> Interval:
        value, influence, size = self._value(1)
        if self._policies == 2:
            other, other_influence, other_size = self._value(3)
            value, influence = value - other, influence - other_influence
            size = min(size, other_size)
        if size < 2 - 1e-9 or self._survey.low == self._survey.high:
            return Interval(value)
        variance, draws = self._moments.variance(influence)
        rare = not variance or size < _FEW_EVENTS * self._survey.excess_kurtosis
        return student(value, variance, draws, alpha)._replace(warnings=(_TOO_RARE,) * bool(rare))

    def _value(self, row: int) -> tuple[float, np.ndarray, float]:
        """One policy's estimate, its influence on the terms, and the effective sample size."""
        moments, origin = self._moments, self._survey.origin
        rounds, weight, score = moments.sums[[0, row, row + 1]]
        influence = np.zeros(len(moments.sums))
        if not moments.products[row, row]:
            return 0.0 if self._kind == "ips" else self._survey.mean, influence, 0.0
        if self._kind == "ips":
            value = (score + origin * weight) / rounds
            influence[[0, row, row + 1]] = -value / rounds, origin / rounds, 1 / rounds
        else:
            over, total = (row, weight) if self._kind == "snips" else (0, rounds)
            value = origin + score / total
            influence[[over, row + 1]] = -score / total / total, 1 / total
        return value, influence, weight**2 / moments.products[row, row]
