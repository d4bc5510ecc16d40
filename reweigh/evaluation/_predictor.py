"""The reward model that an estimate leans on.

The models load numba, which some methods do without, so each is imported where it is first used.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from reweigh.data.candidates import Catalogue
from reweigh.data.columns import Columns
from reweigh.data.log import BanditLog, header_of
from reweigh.data.views import sampled, with_features
from reweigh.evaluation._weights import at_played
from reweigh.protocols import RewardModel

if TYPE_CHECKING:
    from reweigh.models.forecast import OfflineModel
    from reweigh.models.held_out import CrossFittedModel, ForwardModel, ModelRecipe

_PROBED_ROUNDS = 4096


@dataclass(frozen=True)
class RewardPredictor:
    """Predicts the rewards of `log`. Nothing is fitted until it is asked for."""

    log: BanditLog
    contexts: Columns | None = None  # a sample of the features that it may read
    catalogue: Catalogue | None = None  # with those features of actions that it may read
    regressor: RewardModel | None = None
    is_fixed: bool = False  # whether the logger did not learn
    in_time_order: bool = True

    def on(self, log: BanditLog) -> Self:
        """The same kind of model, for a new pass over these rounds or over others."""
        # Cross-fitting is dear, and leaves nothing behind from one pass to the next.
        return self if log is self.log and self._is_cross_fitted else replace(self, log=log)

    def predict(self, block: BanditLog) -> np.ndarray:
        """An (n, K) matrix of mean rewards, from other rounds. Blocks must come in order."""
        if header_of(self.log).estimated:
            start = block.first_round - self.log.first_round
            return self._adjusted[start : start + len(block)]
        if self._held_out is None:
            return np.full((len(block), block.n_actions), self.log[:1].rewards[0])
        return self._held_out.predict(block)

    def unexplained_spread(self) -> float:
        """The standard deviation of the rewards that the model leaves, in a sample of the log."""
        from reweigh.models.held_out import CrossFittedModel

        sample = sampled(self.log, _PROBED_ROUNDS)[0]
        means = CrossFittedModel(sample, replace(self.recipe, boosted=True), 2).predict(sample)
        return float(np.std(sample.rewards - at_played(means, sample)))

    @cached_property
    def recipe(self) -> "ModelRecipe":
        from reweigh.models.held_out import ModelRecipe

        contexts = self.contexts or Columns(np.empty((1, 0)), ())
        return ModelRecipe(contexts, self.log.n_actions, self.regressor, 0, self.catalogue)

    @cached_property
    def fitted(self) -> "OfflineModel":
        """A model of the whole log, for the methods that rest on it."""
        model = self.recipe.new_model()
        for block in self.log.blocks():
            model.add(self.recipe.pairs_of(block), block.actions, block.rewards)
        model.refit()
        return model

    @cached_property
    def _adjusted(self) -> np.ndarray:
        from reweigh.models.nuisance import fitted_rewards

        return fitted_rewards(with_features(self.log, self.recipe.sample.names), self.regressor)

    @property
    def _is_cross_fitted(self) -> bool:
        has_features = bool((self.contexts and self.contexts.names) or self.catalogue)
        return header_of(self.log).estimated or (self.is_fixed and has_features)

    @cached_property
    def _held_out(self) -> "ForwardModel | CrossFittedModel | None":
        from reweigh.models.held_out import CrossFittedModel, ForwardModel

        recipe = replace(self.recipe, boosted=True)
        if self._is_cross_fitted:
            return CrossFittedModel(self.log, recipe)
        return ForwardModel(self.log, recipe) if self.in_time_order else None
