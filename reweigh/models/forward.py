"""The one reward model of `learn`'s scores, `evaluate` and `check`, fitted forward in time."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeVar

import numpy as np

from reweigh.data.candidates import Candidates, Catalogue
from reweigh.data.columns import Columns
from reweigh.data.log import BanditLog, columns_of
from reweigh.data.units import unit_hashes
from reweigh.models.action_ridge import DesignMatrix, RidgeModel, ridge_width
from reweigh.models.boosting import BoostedRidge
from reweigh.models.featurizer import Featurizer
from reweigh.models.pair_ridge import PairEncoding, PairRegressor, PairRidge
from reweigh.models.pairs import Pairs, spread_sample
from reweigh.models.per_action import PerActionModel
from reweigh.protocols import RewardModel

_GROWTH = 1.5  # between refits, so that all of them together see at most 3T rows
_OPENING_ROWS = 2000
_SCALING_ROWS = 4000


Rows = TypeVar("Rows", np.ndarray, Pairs, contravariant=True)


class BlockModel(Protocol[Rows]):
    """A reward model over encoded rounds. Its predictions have a column for each place."""

    @property
    def fitted_range(self) -> tuple[float, float]: ...

    @property
    def parameters(self) -> int: ...

    def add(self, rows: Rows, actions: np.ndarray, rewards: np.ndarray, /) -> None: ...

    def refit(self) -> None: ...

    def predict(self, rows: Rows, /) -> np.ndarray: ...


@dataclass(frozen=True)
class ModelRecipe:
    """Ridge, or a user's regressor, on the columns of `sample`, which also set their encoding.

    Given a `catalogue`, there is one model for all actions, which also reads that one's columns.
    """

    sample: Columns
    n_actions: int
    regressor: RewardModel | None = None
    seed: int = 0
    catalogue: Catalogue | None = None
    boosted: bool = False  # whether trees may add to the ridge model

    @cached_property
    def _encoding(self) -> DesignMatrix | Featurizer | PairEncoding:
        rows = spread_sample(self.sample, _SCALING_ROWS)
        if self.catalogue is not None:
            return PairEncoding(self.sample[rows], self.catalogue, self.regressor is None)
        if self.regressor is not None:
            return Featurizer.fit(self.sample)
        return DesignMatrix(self.sample[rows], ridge_width(self.n_actions))

    def rows(self, contexts: Columns, candidates: Candidates | None = None) -> np.ndarray | Pairs:
        if not isinstance(self._encoding, PairEncoding):
            return self._encoding.transform(contexts)
        assert candidates is not None
        return self._encoding.transform(contexts, candidates)

    def rows_of(self, block: BanditLog) -> np.ndarray | Pairs:
        return self.rows(columns_of(block), None if self.catalogue is None else block.candidates)

    def new_model(self) -> BlockModel:
        if self.catalogue is not None:
            return (
                PairRidge() if self.regressor is None else PairRegressor(self.regressor, self.seed)
            )
        if self.regressor is not None:
            return PerActionModel(self.regressor, self.n_actions, self.seed)
        assert isinstance(self._encoding, DesignMatrix)
        return (BoostedRidge if self.boosted else RidgeModel)(self._encoding.width, self.n_actions)


class ForwardModel:
    """Predicts each round's rewards from earlier batches only. Give it a log's blocks in order.

    Refits come at the first new batch after the data has grown by half, so their cost is linear
    in the log's length and their places do not depend on the blocks. Units fall into two halves,
    each predicted from the other, so that the model cannot know a customer by heart.
    """

    def __init__(self, log: BanditLog, recipe: ModelRecipe) -> None:
        self._recipe, self._first_round = recipe, log.first_round
        opening = log[:_OPENING_ROWS]
        self._opening = opening.rewards[opening.batches == opening.batches[0]]
        halves = 1 if unit_hashes(opening) is None else 2
        self._models = [recipe.new_model() for _ in range(halves)]
        self._given, self._fitted = np.zeros((2, halves), dtype=bool)
        self._rounds, self._next_refit, self._batch = 0, 1, 0

    def predict(self, block: BanditLog) -> np.ndarray:
        """An (n, K) matrix of mean rewards. The block is then learned from."""
        rows, batches = self._recipe.rows_of(block), block.batches
        units = unit_hashes(block)
        predictions = np.empty((len(block), block.n_actions))
        start = 0
        while start < len(block):
            if self._rounds >= self._next_refit and batches[start] != self._batch:
                self._refit()
            due = min(start + max(self._next_refit - self._rounds, 1), len(block))
            self._batch = batches[due - 1]
            stop = int(batches.searchsorted(self._batch, "right"))
            halves: list[slice | np.ndarray] = [slice(start, stop)]
            if units is not None:
                halves = [start + np.flatnonzero(units[start:stop] >> 63 == h) for h in (0, 1)]
            for half, own in enumerate(halves):
                if len(own_rows := rows[own]):
                    predictions[own] = self._predicted(half, own_rows, block, own)
                    learner = len(halves) - 1 - half
                    self._models[learner].add(own_rows, block.actions[own], block.rewards[own])
                    self._given[learner] = True
            self._rounds += stop - start
            start = stop
        return predictions

    def _refit(self) -> None:
        for half in np.flatnonzero(self._given):
            self._models[half].refit()
        self._fitted[:] = self._given
        self._next_refit = math.ceil(self._rounds * _GROWTH)

    def _predicted(
        self, half: int, rows: np.ndarray | Pairs, block: BanditLog, own: slice | np.ndarray
    ) -> np.ndarray:
        if self._fitted[half]:  # a line fitted to a few rounds can extrapolate wildly
            model = self._models[half]
            return model.predict(rows).clip(*model.fitted_range)
        # The first batch has no earlier one. Its rounds do not depend on one another, so each
        # takes the others' mean: zero would make scores depend on where the rewards' zero lies.
        opening = self._opening
        others = (opening.sum() - opening) / (len(opening) - 1) if len(opening) > 1 else opening
        places = block.first_round - self._first_round + np.arange(len(block))[own]
        return np.append(others, opening.mean())[places.clip(max=len(opening)), None]
