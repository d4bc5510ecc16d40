"""The reward model of `learn`'s scores, `evaluate` and `check`, which never sees its own rounds.

It is fitted forward in time, or across folds where the logger did not learn.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from reweigh._support.sampling import spread_sample
from reweigh.data.candidates import Candidates, Catalogue
from reweigh.data.columns import Columns, select_columns
from reweigh.data.extras import mix
from reweigh.data.kinds import NUMBER, Kinds, kinds_of
from reweigh.data.log import BanditLog, batch_start, columns_of, header_of
from reweigh.data.places import offers_of
from reweigh.data.units import unit_hashes
from reweigh.data.views import sampled
from reweigh.models.boosting import BoostedRidge
from reweigh.models.featurizer import Featurizer
from reweigh.models.forecast import OfflineModel
from reweigh.models.linear import ActionRidge, DesignMatrix, PairRidge
from reweigh.models.pairs import PairFeaturizer, Pairs, used_rows
from reweigh.models.regressors import ActionRegressors, PairRegressor
from reweigh.models.token_features import Limits
from reweigh.models.token_model import WithTokens
from reweigh.protocols import RewardModel

_GROWTH = 1.5  # between refits, so that all of them together see at most 3T rows
_OPENING_ROWS, _SCALING_ROWS = 2000, 4000
_FOLDS, _MOST_ROWS = 5, 32_768
_LEAD_IN = 2**17  # rounds
_MOST_GRAM_CELLS, _MOST_WIDTH = 2_000_000, 256  # of the models of fixed actions
_MOST_TERMS, _LEAST_ROOM = 400, 20  # of the model of pairs, and of its candidates' side
_MOST_NAMED = 16  # with no more candidates than these, each also has terms of its own
_NAME = "\0action"

_Part = tuple[slice | np.ndarray, np.ndarray | float]  # some rows of a block, and their means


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
    kinds: Kinds = field(default_factory=dict)  # as the user stated them
    # Whether the model of fixed actions may add all the tokens. If not, it has the commonest.
    wide: bool = False

    def pairs(self, contexts: Columns, offers: Candidates | None = None) -> Pairs:
        if self.catalogue is None:
            pairs = Pairs.fixed(self._featurizer.contexts.transform(contexts), self.n_actions, None)
            return replace(pairs, tokens=self._words.tokens(contexts)) if self._words else pairs
        assert offers is not None
        if len(self.catalogue.labels) <= _MOST_NAMED:
            used, rows = used_rows(offers)
            offers = Candidates(_with_names(offers.catalogue, used), rows)
        return self._featurizer.pairs(contexts, offers)

    def pairs_of(self, block: BanditLog) -> Pairs:
        return self.pairs(columns_of(block), None if self.catalogue is None else offers_of(block))

    def new_model(self) -> OfflineModel:
        if self.regressor is not None:
            if self.catalogue is not None:
                return PairRegressor(self.regressor, self.seed)
            return ActionRegressors(self.regressor, self.n_actions, self.seed)
        contexts, actions = self._featurizer.contexts, self._featurizer.actions
        assert isinstance(contexts, DesignMatrix)
        if isinstance(actions, DesignMatrix):
            return PairRidge(contexts.width, actions.width)
        ridge = (BoostedRidge if self.boosted else ActionRidge)(contexts.width, self.n_actions)
        return WithTokens(ridge, self.n_actions) if self._words else ridge

    @cached_property
    def _words(self) -> Featurizer | None:
        """For the wide part, if the model has one."""
        if not self.wide or self.regressor is not None or self.catalogue is not None:
            return None
        kinds = kinds_of(self.sample, self.kinds)
        names = [name for name, kind in kinds.items() if kind != NUMBER]
        limits = Limits(min(Limits.most, _MOST_GRAM_CELLS // self.n_actions), pieces=False)
        found = Featurizer.fit(select_columns(names, self.sample), kinds, limits)
        return found if found.has_tokens else None

    def _plain(self, sample: Columns) -> Featurizer:
        numbers = {name: NUMBER for name in sample.names if name not in sample.categories}
        found = Featurizer.fit(sample, numbers | {**self.kinds}, Limits(pieces=False))
        return found.showing(() if self._words else found.commonest()).narrowed()

    @cached_property
    def _featurizer(self) -> PairFeaturizer:
        contexts, catalogue = self.sample[spread_sample(self.sample, _SCALING_ROWS)], self.catalogue
        if catalogue is None:
            if self.regressor is not None:
                return PairFeaturizer(self._plain(self.sample), ())
            width = min(math.isqrt(_MOST_GRAM_CELLS // self.n_actions), _MOST_WIDTH)
            return PairFeaturizer(DesignMatrix(self._plain(contexts), contexts, width), ())
        rows, labels = spread_sample(catalogue, _SCALING_ROWS), catalogue.labels
        is_named = len(labels) <= _MOST_NAMED
        features = _with_names(catalogue, rows).features if is_named else catalogue.features[rows]
        ours, theirs = self._plain(contexts), self._plain(features)
        if self.regressor is not None:
            return PairFeaturizer(ours, labels, theirs)
        room = max(_MOST_TERMS // DesignMatrix(ours, contexts, _MOST_TERMS).width, _LEAST_ROOM)
        actions = DesignMatrix(theirs, features, room)
        return PairFeaturizer(
            DesignMatrix(ours, contexts, _MOST_TERMS // actions.width), labels, actions
        )


def _with_names(catalogue: Catalogue, rows: np.ndarray) -> Catalogue:
    """These of its rows, with which action each is as one more feature."""
    own, actions = catalogue.features[rows], catalogue.actions[rows]
    levels = own.categories | {_NAME: tuple(map(str, range(_MOST_NAMED)))}
    features = Columns(np.column_stack([own.matrix, actions]), [*own.names, _NAME], levels)
    return Catalogue(catalogue.labels, actions, features)


class ForwardModel:
    """Predicts each round's rewards from earlier batches only. Give it a log's blocks in order.

    Refits come at the first new batch after the data has grown by half, so their cost is linear
    in the log's length and their places do not depend on the blocks. Units fall into two halves,
    each predicted from the other, so that the model cannot know a customer by heart.

    Blocks begin at the row `start`. The model is first fitted on the rounds just before its batch.
    With `growing`, more rounds may follow the log's.
    """

    def __init__(
        self, log: BanditLog, recipe: ModelRecipe, start: int = 0, growing: bool = False
    ) -> None:
        self._recipe, self._first_round = recipe, log.first_round
        halves = 1 if header_of(log).roles.unit is None else 2
        self._models = [recipe.new_model() for _ in range(halves)]
        self._given, self._fitted = np.zeros((2, halves), dtype=bool)
        self._rounds, self._next_refit, self._batch = 0, 1, 0
        stop = batch_start(log, start)
        opening = log[max(stop - _LEAD_IN, 0) :][:_OPENING_ROWS]
        self._opening = opening.rewards[opening.batches == opening.batches[0]]
        if stop:
            for block in log[max(stop - _LEAD_IN, 0) : stop].blocks():
                pairs = recipe.pairs_of(block)
                for half, own in enumerate(_halves(block, 0, len(block))):
                    self._learn(half, pairs[own], block, own)
                self._rounds += len(block)
            self._refit()
        self._all_rounds = math.inf if growing else self._rounds + len(log) - start

    def predict(self, block: BanditLog) -> np.ndarray:
        """An (n, K) matrix of mean rewards. The block is then learned from."""
        pairs, batches = self._recipe.pairs_of(block), block.batches
        parts, start = [], 0
        while start < len(block):
            if self._rounds >= self._next_refit and batches[start] != self._batch:
                self._refit()
            due = min(start + max(self._next_refit - self._rounds, 1), len(block))
            self._batch = batches[due - 1]
            stop = int(batches.searchsorted(self._batch, "right"))
            for half, own in enumerate(_halves(block, start, stop)):
                if len(own_pairs := pairs[own]):
                    parts.append((own, self._predicted(half, own_pairs, block, own)))
                    if self._next_refit < self._all_rounds:  # or else no refit would use them
                        self._learn(half, own_pairs, block, own)
            self._rounds += stop - start
            start = stop
        return _gathered(parts, block)

    def _learn(self, half: int, pairs: Pairs, block: BanditLog, own: slice | np.ndarray) -> None:
        if len(pairs):
            learner = len(self._models) - 1 - half
            self._models[learner].add(pairs, block.actions[own], block.rewards[own])
            self._given[learner] = True

    def _refit(self) -> None:
        for half in np.flatnonzero(self._given):
            self._models[half].refit()
        self._fitted[:] = self._given
        self._next_refit = math.ceil(self._rounds * _GROWTH)

    def _predicted(
        self, half: int, pairs: Pairs, block: BanditLog, own: slice | np.ndarray
    ) -> np.ndarray:
        if self._fitted[half]:
            return _trusted_means(self._models[half], pairs)
        # The first batch has no earlier one. Its rounds do not depend on one another, so each
        # takes the others' mean: zero would make scores depend on where the rewards' zero lies.
        opening = self._opening
        others = (opening.sum() - opening) / (len(opening) - 1) if len(opening) > 1 else opening
        places = block.first_round - self._first_round + np.arange(len(block))[own]
        return np.append(others, opening.mean())[places.clip(max=len(opening)), None]


def _halves(block: BanditLog, start: int, stop: int) -> list[slice | np.ndarray]:
    """Those rows, by the half of the units that they are about."""
    if (units := unit_hashes(block)) is None:
        return [slice(start, stop)]
    return [start + np.flatnonzero(units[start:stop] >> 63 == half) for half in (0, 1)]


class CrossFittedModel:
    """Predicts each round from the other folds of the log. A unit lies in one fold."""

    def __init__(
        self, log: BanditLog, recipe: ModelRecipe, folds: int = _FOLDS, most: int = _MOST_ROWS
    ) -> None:
        self._recipe, self._first_round = recipe, log.first_round
        self._count, self._models = folds, dict[int, OfflineModel]()
        sample, numbers = sampled(log, most)
        pairs, own = recipe.pairs_of(sample), self._folds(sample, numbers)
        self._mean = float(sample.rewards.mean())
        for fold in range(folds):
            if len(others := np.flatnonzero(own != fold)):
                model = self._models[fold] = recipe.new_model()
                model.add(pairs[others], sample.actions[others], sample.rewards[others])
                model.refit()
                if isinstance(model, BoostedRidge) and not model.has_trees:  # once is enough to try
                    recipe = replace(recipe, boosted=False)

    def predict(self, block: BanditLog) -> np.ndarray:
        """An (n, K) matrix of mean rewards."""
        pairs = self._recipe.pairs_of(block)
        folds = self._folds(block, block.first_round - self._first_round + np.arange(len(block)))
        parts = []
        for fold in range(self._count):
            if len(own := np.flatnonzero(folds == fold)):
                model = self._models.get(fold)
                parts.append((own, _trusted_means(model, pairs[own]) if model else self._mean))
        return _gathered(parts, block)

    def _folds(self, block: BanditLog, numbers: np.ndarray) -> np.ndarray:
        units = unit_hashes(block)
        keys = mix(numbers.astype(np.uint64) + np.uint64(2**40)) if units is None else units
        return keys % np.uint64(self._count)


def _gathered(parts: Sequence[_Part], block: BanditLog) -> np.ndarray:
    """One (n, K) matrix. With many actions, a copy of it costs as much as the forecast."""
    shape, (_, first) = (len(block), block.n_actions), parts[0]
    if isinstance(first, np.ndarray) and first.shape == shape:
        return first
    predictions = np.empty(shape)
    for rows, means in parts:
        predictions[rows] = means
    return predictions


def _trusted_means(model: OfflineModel, pairs: Pairs) -> np.ndarray:
    """A line that is fitted to a few rounds can extrapolate wildly."""
    # Where a model reads only a constant, one round's forecast serves for all.
    is_constant = isinstance(model, ActionRidge) and pairs.contexts.shape[1] == 1
    means = model.forecast(pairs[:1] if is_constant else pairs).means
    means.clip(*model.fitted_range, out=means)
    return np.broadcast_to(means, pairs.rows.shape) if is_constant else means
