"""Reward models for actions with features: one model of a context and a candidate, for all."""

import math

import numpy as np

from reweigh.data.candidates import Candidates, Catalogue
from reweigh.data.columns import Columns
from reweigh.models.action_ridge import DesignMatrix
from reweigh.models.featurizer import Featurizer
from reweigh.models.pairs import Pairs, spread_sample, used_rows
from reweigh.models.per_action import PerActionModel
from reweigh.protocols import RewardModel

_MOST_TERMS, _LEAST_ROOM = 400, 20
_MOST_NAMED = 16  # with no more actions than these, each also has terms of its own
_SCALING_ROWS, _ROWS_AT_ONCE = 4000, 2048
_NAME = "\0action"


class PairEncoding:
    """For the ridge model, each side is a constant and standardised features."""

    def __init__(self, contexts: Columns, catalogue: Catalogue, for_ridge: bool) -> None:
        self._is_named = len(catalogue.labels) <= _MOST_NAMED
        features = self._features(catalogue, spread_sample(catalogue, _SCALING_ROWS))
        self._sides: list[Featurizer | DesignMatrix] = [
            Featurizer.fit(contexts),
            Featurizer.fit(features),
        ]
        if for_ridge:
            room = max(_MOST_TERMS // DesignMatrix(contexts, _MOST_TERMS).width, _LEAST_ROOM)
            actions = DesignMatrix(features, room)
            self._sides = [DesignMatrix(contexts, _MOST_TERMS // actions.width), actions]

    def transform(self, contexts: Columns, candidates: Candidates) -> Pairs:
        used, rows = used_rows(candidates)
        sides = contexts, self._features(candidates.catalogue, used)
        left, right = (own.transform(side) for own, side in zip(self._sides, sides, strict=True))
        return Pairs(left, right, rows, np.full(len(used), -1))

    def _features(self, catalogue: Catalogue, rows: np.ndarray) -> Columns:
        own = catalogue.features[rows]
        if not self._is_named:
            return own
        levels = {_NAME: tuple(map(str, range(_MOST_NAMED)))}
        matrix = np.column_stack([own.matrix, catalogue.actions[rows]])
        return Columns(matrix, [*own.names, _NAME], own.categories | levels)


class PairRidge:
    """Ridge regression on every product of the two sides' columns."""

    def __init__(self) -> None:
        self._gram, self._targets = np.zeros((0, 0)), np.zeros(0)
        self._weights: np.ndarray = np.zeros((0, 0))
        self._origin, self._seen = 0.0, (math.inf, -math.inf)
        self.fitted_range = self._seen

    @property
    def parameters(self) -> int:
        return len(self._targets)

    def add(self, pairs: Pairs, places: np.ndarray, rewards: np.ndarray) -> None:
        if not self.parameters:
            self._start(pairs, float(rewards[0]))
        self._seen = min(self._seen[0], rewards.min()), max(self._seen[1], rewards.max())
        played = pairs.at(places)
        for start in range(0, len(pairs), _ROWS_AT_ONCE):
            own = slice(start, start + _ROWS_AT_ONCE)
            terms = pairs.contexts[own, :, None] * pairs.features[played[own], None]
            terms = terms.reshape(len(terms), -1)
            self._gram += terms.T @ terms
            self._targets += (rewards[own] - self._origin) @ terms

    def refit(self) -> None:
        self._weights = np.linalg.solve(self._gram, self._targets).reshape(self._weights.shape)
        self._weights[0, 0] += self._origin
        self.fitted_range = self._seen

    def predict(self, pairs: Pairs) -> np.ndarray:
        return pairs.products(pairs.contexts @ self._weights)

    def direction(self, pairs: Pairs, shares: np.ndarray) -> np.ndarray:
        """How the sum of these shares of the predictions turns on the coefficients."""
        return (pairs.contexts.T @ pairs.sums(shares)).ravel()

    def leverage(self, direction: np.ndarray) -> float:
        """The variance of direction · coefficients, for noise of variance 1."""
        return float(direction @ np.linalg.solve(self._gram, direction))

    def _start(self, pairs: Pairs, origin: float) -> None:
        """A term's penalty is the number of its kind, and the intercept has none."""
        left, right = pairs.contexts.shape[1], pairs.features.shape[1]
        penalties = np.full((left, right), float(left * right))
        penalties[0], penalties[:, 0], penalties[0, 0] = right, left, 0
        self._gram, self._targets = np.diag(penalties.ravel()), np.zeros(penalties.size)
        self._weights, self._origin = np.zeros(penalties.shape), origin


class PairRegressor:
    """A user's regressor, on the context and the candidate side by side."""

    fitted_range = PerActionModel.fitted_range

    def __init__(self, regressor: RewardModel, seed: int) -> None:
        self._model = PerActionModel(regressor, 1, seed)
        self.refit = self._model.refit

    @property
    def parameters(self) -> int:
        return self._model.parameters

    def add(self, pairs: Pairs, places: np.ndarray, rewards: np.ndarray) -> None:
        rows = np.hstack([pairs.contexts, pairs.features[pairs.at(places)]])
        self._model.add(rows, np.zeros(len(rows), dtype=int), rewards)

    def predict(self, pairs: Pairs) -> np.ndarray:
        sides = (np.hstack([pairs.contexts, pairs.features[rows]]) for rows in pairs.rows.T)
        return np.hstack([*map(self._model.predict, sides)])
