"""The risks that gradient steps minimise: plain ISWERM's, and two steadier ones."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from reweigh.learning.task import Logged

Gains = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From some rounds and the policy's chances in them, to how fast the risk falls with each chance.

It is times the number of rounds, so a batch's mean is an unbiased gradient of the whole risk.
"""


@dataclass(frozen=True)
class PlainRisk:
    """Minus the mean score. `chances` is the policy, with a row for each row of the scores."""

    scores: np.ndarray

    def of(self, chances: np.ndarray) -> float:
        return -float(np.vecdot(chances, self.scores).mean())

    def gains(self, chances: np.ndarray) -> Gains:
        """Any means over all the rounds are taken at this policy."""
        return lambda rounds, _: self.scores[rounds]


@dataclass(frozen=True)
class SelfNormalisedRisk(PlainRisk):
    """The weighted terms are divided by the mean of f/g_t, whose expectation is 1.

    What a model of the rewards or a cost adds to the scores has no weight, and is not divided.
    """

    logged: Logged

    def of(self, chances: np.ndarray) -> float:
        correction, weight = self._means(chances)
        return super().of(chances) + correction - correction / weight

    def gains(self, chances: np.ndarray) -> Gains:
        (correction, weight), (played, weights, corrections, _) = self._means(chances), self.logged
        change = (corrections - correction / weight * weights) / weight - corrections
        return lambda rounds, _: self.scores[rounds] + played[rounds] * change[rounds, None]

    def _means(self, chances: np.ndarray) -> tuple[float, float]:
        followed = np.vecdot(chances, self.logged.played) / len(chances)
        # A policy that follows no round has no corrections either.
        return followed @ self.logged.corrections, followed @ self.logged.weights or 1.0


@dataclass(frozen=True)
class PenalisedRisk(PlainRisk):
    """Plus `penalty` times the sample standard deviation of the rounds' terms."""

    penalty: float

    def of(self, chances: np.ndarray) -> float:
        return super().of(chances) + self.penalty * self._spread(chances)

    def gains(self, chances: np.ndarray) -> Gains:
        mean, spread, count = -super().of(chances), self._spread(chances), len(chances)
        slope = spread and self.penalty * count / (count - 1) / spread

        def gains(rounds: np.ndarray, chances: np.ndarray) -> np.ndarray:
            scores = self.scores[rounds]
            return scores * (1 - slope * (np.vecdot(chances, scores) - mean))[:, None]

        return gains

    def _spread(self, chances: np.ndarray) -> float:
        return float(np.vecdot(chances, self.scores).std(ddof=len(chances) > 1))
