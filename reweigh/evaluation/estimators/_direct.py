"""The direct method: the reward model's opinion of a policy."""

import numpy as np

from reweigh._core.log import columns_of
from reweigh.evaluation.estimators._moments import Moments, student
from reweigh.evaluation.estimators._protocol import Interval, Question, WeightedRounds
from reweigh.evaluation.models._ridge import RidgeModel
from reweigh.evaluation.weights._importance import at_played

_TRUSTS_MODEL = (
    "Method 'dm' trusts its reward model. Its interval leaves out that model's bias, and "
    "misses the truth if the model is wrong. Decide by method 'stabilized'."
)


class DirectTally:
    """The mean of Σ_a f·μ, for a model that is fitted to the whole log first."""

    def __init__(self, question: Question) -> None:
        self._question, self._recipe = question, question.recipe()
        self._model = self._recipe.new_model()
        for block in question.log.blocks():
            rows = self._recipe.rows(columns_of(block))
            self._model.add(rows, block.actions, block.rewards)
        self._model.refit()
        self._moments = Moments(4)  # 1, Σ_a f·μ, Y - μ, w
        self._directions = np.zeros((question.log.n_actions, rows.shape[1]))

    def add(self, rounds: WeightedRounds) -> None:
        block, policy, origin = rounds.log, rounds.difference, self._question.survey.origin
        rows = self._recipe.rows(columns_of(block))
        means = self._model.predict(rows) - origin
        values, predicted, weights = (
            policy.expectation(means),
            at_played(means, block),
            policy.weights,
        )
        matrix = policy.matrix
        self._directions += matrix.T @ (rows if len(matrix) > 1 else rows.sum(0, keepdims=True))
        if self._question.against == "logger":
            values, weights = values - predicted, weights - 1
            np.subtract.at(self._directions, block.actions, rows)
        residuals = block.rewards - origin - predicted
        self._moments.add(np.stack([np.ones(len(block)), values, residuals, weights]), block)

    def interval(self, alpha: float) -> Interval:
        survey, moments = self._question.survey, self._moments
        rounds, total = moments.sums[:2]
        value = total / rounds + survey.origin * (self._question.against == "nothing")
        spare = rounds - survey.played.sum() * self._directions.shape[1]
        if spare < 1 or survey.low == survey.high:
            return Interval(value, warnings=(_TRUSTS_MODEL,))
        if isinstance(self._model, RidgeModel):
            leverage = self._model.leverage(self._directions / rounds)
        else:  # that of a model which shares nothing between contexts
            leverage = moments.products[3, 3] / rounds**2
        variance, draws = moments.variance(np.array([-total / rounds, 1, 0, 0]) / rounds)
        variance += leverage * moments.variance(np.array([0, 0, 1, 0]))[0] / spare
        found = student(value, variance, min(spare + 1, draws), alpha)
        return found._replace(warnings=(_TRUSTS_MODEL,))
