"""OffCEM (Saito, Ren and Joachims, 2023): weights for a group, and a model within it."""

import math
from dataclasses import replace

import numpy as np

from reweigh.evaluation.estimators._direct import DirectTally
from reweigh.evaluation.estimators._moments import Moments
from reweigh.evaluation.estimators._protocol import Interval, Question, WeightedRounds
from reweigh.evaluation.estimators.stabilized._tally import StabilizedTally
from reweigh.evaluation.weights._importance import ImportanceWeights, at_played

_ASSUMPTION = (
    "Method 'offcem' assumes that its reward model is right about the differences between actions "
    "in one group. Its interval leaves out any bias from that."
)
_REFUTED = (
    "There is no verdict: the log contradicts that assumption. Where the policy's own "
    "choices were played, they earned {:.2g} a round {} than the model says. Use more groups, a "
    "better `regressor`, or the default method."
)
_ALARM = 2.5  # standard errors


class GroupedTally:
    """It is shown policies that were spread over their groups, and judges those as usual.

    The model then adds what the true policies gain by their choice within each group.
    """

    def __init__(self, question: Question) -> None:
        self._between = StabilizedTally(question)
        self._within = DirectTally(replace(question, against="policy"))
        self._misfit = Moments(2)

    def add(self, rounds: WeightedRounds) -> None:
        self._between.add(rounds)
        block, spread = rounds.log, rounds.difference.matrix
        own = rounds.target.ungrouped
        assert own is not None
        if rounds.other and rounds.other.ungrouped is not None:
            own = own - rounds.other.ungrouped
        choice = ImportanceWeights.of(own - spread, block)
        residuals = block.rewards - at_played(self._within.count(block, choice), block)
        self._misfit.add(np.stack([np.ones(len(block)), choice.weights * residuals]), block)

    def interval(self, alpha: float) -> Interval:
        between, within = self._between.interval(alpha), self._within.interval(alpha)
        # The model's error within groups is all but independent of the rewards' between them.
        doubt = within.upper - within.value if within.value else 0.0
        value = between.value + within.value
        lower = value - math.hypot(between.value - between.lower, doubt)
        upper = value + math.hypot(between.upper - between.value, doubt)
        rounds, total = self._misfit.sums
        variance, _ = self._misfit.variance(np.array([-total / rounds, 1]))
        notes = [_ASSUMPTION]
        # The unbiased estimate is this one plus the misfit.
        if refuted := bool(total**2 > _ALARM**2 * variance > 0):
            notes.append(_REFUTED.format(abs(total) / rounds, "more" if total > 0 else "less"))
        return Interval(value, lower, upper, tuple(notes), valid=not refuted)
