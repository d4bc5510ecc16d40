"""The reward model for a logger that did not learn, whose rounds may be taken in any order."""

import numpy as np

from reweigh._core.extras import mix
from reweigh._core.log import BanditLog
from reweigh._core.units import unit_hashes
from reweigh._core.views import sampled
from reweigh.evaluation.models._forward import ModelRecipe

_FOLDS, _MOST_ROWS = 5, 32_768


class CrossFittedModel:
    """Predicts each round from the other folds of the log. A unit lies in one fold."""

    def __init__(
        self, log: BanditLog, recipe: ModelRecipe, folds: int = _FOLDS, most: int = _MOST_ROWS
    ) -> None:
        self._recipe, self._first_round = recipe, log.first_round
        self._models = [recipe.new_model() for _ in range(folds)]
        sample, numbers = sampled(log, most)
        rows, own = recipe.rows_of(sample), self._folds(sample, numbers)
        self._mean = float(sample.rewards.mean())
        self._fitted = [fold for fold in range(folds) if (own != fold).any()]
        for fold in self._fitted:
            others = np.flatnonzero(own != fold)
            self._models[fold].add(rows[others], sample.actions[others], sample.rewards[others])
            self._models[fold].refit()

    def predict(self, block: BanditLog) -> np.ndarray:
        """An (n, K) matrix of mean rewards."""
        rows = self._recipe.rows_of(block)
        folds = self._folds(block, block.first_round - self._first_round + np.arange(len(block)))
        predictions = np.full((len(block), block.n_actions), self._mean)
        for fold in self._fitted:
            if len(own := np.flatnonzero(folds == fold)):
                model = self._models[fold]
                predictions[own] = model.predict(rows[own]).clip(*model.fitted_range)
        return predictions

    def _folds(self, block: BanditLog, numbers: np.ndarray) -> np.ndarray:
        units = unit_hashes(block)
        keys = mix(numbers.astype(np.uint64) + np.uint64(2**40)) if units is None else units
        return keys % np.uint64(len(self._models))
