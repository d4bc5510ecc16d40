"""The reward model for a logger that did not learn, whose rounds may be taken in any order."""

from dataclasses import replace

import numpy as np

from reweigh.data.extras import mix
from reweigh.data.log import BanditLog
from reweigh.data.units import unit_hashes
from reweigh.data.views import sampled
from reweigh.models.boosting import BoostedRidge
from reweigh.models.forward import BlockModel, ModelRecipe

_FOLDS, _MOST_ROWS = 5, 32_768


class CrossFittedModel:
    """Predicts each round from the other folds of the log. A unit lies in one fold."""

    def __init__(
        self, log: BanditLog, recipe: ModelRecipe, folds: int = _FOLDS, most: int = _MOST_ROWS
    ) -> None:
        self._recipe, self._first_round = recipe, log.first_round
        self._count, self._models = folds, dict[int, BlockModel]()
        sample, numbers = sampled(log, most)
        rows, own = recipe.rows_of(sample), self._folds(sample, numbers)
        self._mean = float(sample.rewards.mean())
        for fold in range(folds):
            if len(others := np.flatnonzero(own != fold)):
                model = self._models[fold] = recipe.new_model()
                model.add(rows[others], sample.actions[others], sample.rewards[others])
                model.refit()
                if isinstance(model, BoostedRidge) and not model.has_trees:  # once is enough to try
                    recipe = replace(recipe, boosted=False)

    def predict(self, block: BanditLog) -> np.ndarray:
        """An (n, K) matrix of mean rewards."""
        rows = self._recipe.rows_of(block)
        folds = self._folds(block, block.first_round - self._first_round + np.arange(len(block)))
        predictions = np.full((len(block), block.n_actions), self._mean)
        for fold, model in self._models.items():
            if len(own := np.flatnonzero(folds == fold)):
                predictions[own] = model.predict(rows[own]).clip(*model.fitted_range)
        return predictions

    def _folds(self, block: BanditLog, numbers: np.ndarray) -> np.ndarray:
        units = unit_hashes(block)
        keys = mix(numbers.astype(np.uint64) + np.uint64(2**40)) if units is None else units
        return keys % np.uint64(self._count)
