"""The direct method: the reward model's opinion of a policy."""

import numpy as np

from reweigh.evaluation.intervals._bounds import Interval, student
from reweigh.evaluation.intervals._moments import Moments
from reweigh.evaluation.intervals._plays import Play
from reweigh.evaluation.intervals._recursions import expectations
from reweigh.evaluation.intervals._survey import Survey
from reweigh.evaluation.intervals._tallies import Against, Stretch, Tally
from reweigh.evaluation.models._ridge import RidgeModel

_TRUSTS_MODEL = (
    "Method 'dm' trusts a linear reward model. Its interval leaves out that model's bias, and "
    "misses the truth if the model is wrong. Decide by method 'stabilized'."
)


class Direct(Tally):
    """The mean of Σ_a f·μ, for a model that is already fitted to the whole log."""

    def __init__(self, survey: Survey, against: Against, model: RidgeModel) -> None:
        super().__init__(survey, against)
        self._model = model
        self._moments = Moments(3)  # 1, Σ_a f·μ, Y - μ
        self._directions = np.zeros(model.coefficients.shape)

    def add(self, stretch: Stretch, play: Play, baseline: Play | None) -> None:
        block, model = stretch.block, self._model
        rows = model.design.of(block)
        predictions = rows @ model.coefficients.T
        matrix = play.matrix - baseline.matrix if baseline else play.matrix
        predicted = predictions[np.arange(len(block)), block.actions]
        values = expectations(matrix, predictions)
        self._directions += matrix.T @ (rows if len(matrix) > 1 else rows.sum(0, keepdims=True))
        if self.against == "logger":
            values -= predicted
            np.subtract.at(self._directions, block.actions, rows)
        self._moments.add(np.stack([rows[:, 0], values, stretch.rewards - predicted]), block)
        self.support.add(block, self.contrast(play, baseline))

    def interval(self, alpha: float) -> Interval:
        rounds, total, _ = self._moments.sums
        value = total / rounds + self.survey.origin * (self.against == "nothing")
        spare = rounds - self.survey.played.sum() * self._model.design.width
        if spare < 1 or self.survey.low == self.survey.high:
            return Interval(value, warnings=(_TRUSTS_MODEL,))
        noise = self._moments.products[2, 2] / spare
        variance = self._moments.variance(np.array([-total / rounds, 1, 0]) / rounds)
        variance += noise * self._model.leverage(self._directions / rounds)
        return student(value, variance, spare + 1, alpha)._replace(warnings=(_TRUSTS_MODEL,))
