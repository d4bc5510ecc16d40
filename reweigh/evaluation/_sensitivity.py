"""How strong a hidden cause would have to be to overturn a result.

In the marginal sensitivity model, something unrecorded multiplies the odds of an action by between
1/Λ and Λ. A play of chance g stands for (1 - g)/g rounds that did not have it, and so for between
1/Λ and Λ times as many. The total stays, so the worst case gives the most to the share 1/(1 + Λ)
of the plays with the lowest residuals, and the least to all the others. Ranking the residuals over
all contexts at once can only make that worse.
"""

from typing import Self

import numpy as np

from reweigh.evaluation._estimate import FACTORS, HiddenBias
from reweigh.evaluation._weights import at_played
from reweigh.evaluation.estimators._protocol import WeightedRounds


class SensitivityTally:
    """The residuals of the plays that an estimate rests on. The logger's own value needs none."""

    def __init__(self) -> None:
        self._plays: list[np.ndarray] = []  # the residual, and the signed weight of the unplayed
        self._rounds = 0

    def add(self, rounds: WeightedRounds) -> None:
        block = rounds.log
        weights = rounds.difference.weights * (1 - block.propensities)
        residuals = block.rewards - at_played(rounds.predictions, block)
        self._plays.append(np.stack([residuals, weights])[:, weights != 0])
        self._rounds += len(block)

    def merge(self, later: Self) -> None:
        self._plays += later._plays
        self._rounds += later._rounds

    def result(self) -> HiddenBias:
        residuals, weights = np.hstack(self._plays)
        signed, sides = residuals * np.sign(weights), (weights > 0, weights < 0)
        down, up = (
            np.sum([_loss(way * signed[side], np.abs(weights[side])) for side in sides], axis=0)
            for way in (1, -1)
        )
        return HiddenBias(down / self._rounds, up / self._rounds)


def _loss(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """At each of the factors, how far their weighted sum can fall."""
    if not len(order := residuals.argsort()):
        return np.zeros(len(FACTORS))
    gaps = np.average(residuals, weights=weights) - residuals
    mass, losses = (np.append(0, each[order].cumsum()) for each in (weights, weights * gaps))
    return (FACTORS - 1 / FACTORS) * np.interp(mass[-1] / (1 + FACTORS), mass, losses)
