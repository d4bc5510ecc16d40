"""The reward model that an estimate leans on.

The models load numba, which some methods do without, so each is imported where it is first used.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import TYPE_CHECKING, Self

import numpy as np

from reweigh._support.spreading import say_done_here
from reweigh.data.candidates import Catalogue
from reweigh.data.columns import Columns
from reweigh.data.log import BanditLog, each_stretch, header_of
from reweigh.data.views import sampled, with_features
from reweigh.evaluation._weights import at_played
from reweigh.protocols import RewardModel

if TYPE_CHECKING:
    from reweigh.models.forecast import OfflineModel
    from reweigh.models.held_out import ModelRecipe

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
    growing: bool = False  # whether it will be asked about rounds that follow the log's

    def on(self, log: BanditLog) -> Self:
        """The same kind of model, for these rounds or for others."""
        return self if log is self.log else replace(self, log=log)

    def starting_at(self, row: int) -> Callable[[BanditLog], np.ndarray]:
        """For the blocks from that row on, in order: (n, K) mean rewards, from other rounds."""
        from reweigh.models.held_out import ForwardModel

        if self.shared is not None:
            return self.shared
        recipe = replace(self.recipe, boosted=True, wide=True)
        return ForwardModel(self.log, recipe, row, self.growing).predict

    @cached_property
    def shared(self) -> Callable[[BanditLog], np.ndarray] | None:
        """The model that serves every stretch, unless it must be fitted forward in time."""
        from reweigh.models.held_out import CrossFittedModel

        log, recipe = self.log, self.recipe
        if header_of(log).estimated:
            from reweigh.models.nuisance import fitted_rewards

            means = fitted_rewards(with_features(log, recipe.sample.names), self.regressor)
            return lambda block: means[block.first_round - log.first_round :][: len(block)]
        if self.is_fixed and (recipe.sample.names or self.catalogue):
            return CrossFittedModel(log, replace(recipe, boosted=True, wide=True)).predict
        return None if self.in_time_order else partial(_constant, log[:1].rewards[0])

    def unexplained_spread(self) -> float:
        """The standard deviation of the rewards that the model leaves, in a sample of the log."""
        from reweigh.models.held_out import CrossFittedModel

        sample = sampled(self.log, _PROBED_ROUNDS)[0]
        model = CrossFittedModel(sample, replace(self.recipe, boosted=True, wide=True), 2)
        means = [at_played(model.predict(block), block) for block in sample.blocks()]
        return float(np.std(sample.rewards - np.concatenate(means)))

    @cached_property
    def recipe(self) -> "ModelRecipe":
        from reweigh.models.held_out import ModelRecipe

        contexts = self.contexts or Columns(np.empty((1, 0)), ())
        log, kinds = self.log, header_of(self.log).kinds
        return ModelRecipe(contexts, log.n_actions, self.regressor, 0, self.catalogue, kinds=kinds)

    @cached_property
    def fitted(self) -> "OfflineModel":
        """A model of the whole log, for the methods that rest on it."""
        from reweigh.models.linear import LinearModel

        recipe = self.recipe

        def given(stretch: BanditLog) -> "OfflineModel":
            model = recipe.new_model()
            for block in stretch.blocks():
                model.add(recipe.pairs_of(block), block.actions, block.rewards)
            return model

        if self.regressor is None:
            model = reduce(LinearModel.merge, each_stretch(self.log, given))  # type: ignore[arg-type]
        else:
            say_done_here("The regressor is fitted", "it needs all the rounds at once")
            model = given(self.log)
        model.refit()
        return model


def _constant(reward: float, block: BanditLog) -> np.ndarray:
    return np.broadcast_to(reward, (len(block), block.n_actions))
