"""The direct method: the reward model's opinion of a policy."""

import numpy as np

from reweigh.data.log import BanditLog
from reweigh.evaluation.estimators._moments import Moments, student
from reweigh.evaluation.estimators._protocol import Interval, Question, WeightedRounds
from reweigh.evaluation.weights._importance import ImportanceWeights, at_played
from reweigh.models.action_ridge import RidgeModel
from reweigh.models.pair_ridge import PairRidge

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
            self._model.add(self._recipe.rows_of(block), block.actions, block.rewards)
        self._model.refit()
        self._moments = Moments(4)  # 1, Σ_a f·μ, Y - μ, w
        self._direction = np.zeros(())

    def add(self, rounds: WeightedRounds) -> None:
        block, policy = rounds.log, rounds.difference
        if self._question.against == "logger":
            played = 1.0 * (block.actions[:, None] == np.arange(block.n_actions))
            policy = policy._replace(matrix=policy.matrix - played, weights=policy.weights - 1)
        self.count(block, policy)

    def count(self, block: BanditLog, policy: ImportanceWeights) -> np.ndarray:
        """Add these shares of each action's prediction, and return the predictions."""
        rows = self._recipe.rows_of(block)
        means = self._model.predict(rows)
        if isinstance(self._model, RidgeModel | PairRidge):
            self._direction = self._direction + self._model.direction(rows, policy.matrix)  # type: ignore[arg-type]
        values = policy.expectation(means - self._question.survey.origin)
        residuals = block.rewards - at_played(means, block)
        self._moments.add(np.stack([np.ones(len(block)), values, residuals, policy.weights]), block)
        return means

    def interval(self, alpha: float) -> Interval:
        survey, moments = self._question.survey, self._moments
        rounds, total = moments.sums[:2]
        value = total / rounds + survey.origin * (self._question.against == "nothing")
        spare = rounds - self._model.parameters
        if spare < 1 or survey.low == survey.high:
            return Interval(value, warnings=(_TRUSTS_MODEL,))
        if isinstance(self._model, RidgeModel | PairRidge):
            leverage = self._model.leverage(self._direction / rounds)
        else:  # that of a model which shares nothing between contexts
            leverage = moments.products[3, 3] / rounds**2
        variance, draws = moments.variance(np.array([-total / rounds, 1, 0, 0]) / rounds)
        variance += leverage * moments.variance(np.array([0, 0, 1, 0]))[0] / spare
        found = student(value, variance, min(spare + 1, draws), alpha)
        return found._replace(warnings=(_TRUSTS_MODEL,))
