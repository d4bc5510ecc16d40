"""The sparse reward model, in one part or as "whether" times "how much"."""

from dataclasses import replace

import numpy as np

from reweigh.learning.auto.families.sparse.dictionary import Dictionary
from reweigh.learning.auto.families.sparse.regression import (
    Observations,
    SparseRegression,
    TermSum,
)
from reweigh.learning.auto.links import Link
from reweigh.learning.auto.model import FittedModel, HurdleModel, SparseModel
from reweigh.learning.auto.pooled_rounds import PooledRounds
from reweigh.models.basis import Basis

_USUAL = 0.3  # the share of rounds with one same reward, from which the others are modelled apart


class SparseFamily:
    """Its prior is learned within the fit, so it has no penalty to tune, and picks its own links.

    Where most rounds pay nothing, whether one pays is far less noisy than what it pays. Modelled
    apart, each is personalised as far as its own evidence goes.
    """

    def __init__(
        self, basis: Basis, chances: np.ndarray, rng: np.random.Generator, cells: PooledRounds
    ) -> None:
        """`basis` standardises the features. `chances` are the logger's, for each context."""
        self._basis, self._chances, self._rng, self._features = basis, chances, rng, cells.features
        self._dictionary = Dictionary(basis.expand(cells.features, np.float32).T.copy())

    def penalties(self, link: Link) -> np.ndarray:
        return np.zeros(1)

    def fit(
        self, cells: PooledRounds, link: Link, penalty: float, start: FittedModel | None = None
    ) -> FittedModel:
        earlier = start.parameters if start and isinstance(start.parameters, dict) else {}
        sums: dict[tuple[str, str], tuple[TermSum, TermSum]] = {}

        def part(name: str, link: Link, outcome: np.ndarray, weight: np.ndarray) -> SparseModel:
            seen = self._observations(cells, outcome, weight)
            regression = SparseRegression(self._dictionary, seen, link, self._rng)
            sums[name, link.kind] = regression.fit(earlier.get((name, link.kind)))
            return self._model(*sums[name, link.kind], link)

        usual = _usual_rewards(cells)
        if usual is None:
            return FittedModel(part("reward", Link(), cells.reward, cells.weight), sums)
        _, cell, reward = cells.rounds
        departures = reward - usual[cells.action[cell]]
        share = np.bincount(cell, departures != 0) / cells.count
        whether = part("whether", Link("logit"), share, cells.weight)
        amounts = (cells.reward - usual[cells.action]) / np.maximum(share, 1e-12)
        weight, seen = (
            cells.weight * share,
            departures[(departures != 0) & (cells.weight[cell] > 0)],
        )
        size = float(np.average(amounts, weights=weight))
        if np.ptp(seen) < 1e-3 * abs(size):
            zero = TermSum.zero(1), TermSum.zero(cells.n_actions)
            how_much = self._model(*zero, Link("log", 0.0, size))
        elif seen.min() * seen.max() > 0:
            how_much = part("how much", Link("log"), amounts / size, weight)
            how_much = replace(how_much, link=Link("log", 0.0, size))
        else:
            how_much = part("how much", Link(), amounts, weight)
        return FittedModel(HurdleModel(usual, whether, how_much), sums)

    def means(self, fit: FittedModel, start: int, stop: int) -> np.ndarray:
        return fit.model.means(self._features[start:stop])

    def _observations(
        self, cells: PooledRounds, outcome: np.ndarray, weight: np.ndarray
    ) -> Observations:
        kept = np.flatnonzero(weight)
        context, action = cells.context[kept], cells.action[kept]
        surprise = np.ascontiguousarray(-self._chances[context].T, np.float32)
        surprise[action, np.arange(len(kept))] += 1
        return Observations(
            context, action, outcome[kept], weight[kept], surprise, cells.unit[context]
        )

    def _model(self, level: TermSum, effects: TermSum, link: Link) -> SparseModel:
        """The two sums as one model of the features in their own units."""
        dictionary, basis = self._dictionary, self._basis
        both = np.hstack([level.terms[:2], effects.terms[:2]])
        pairs, term = np.unique(both, axis=1, return_inverse=True)
        shared, own = np.split(term.ravel(), [len(level.size)])
        weights = np.zeros((pairs.shape[1], effects.outputs))
        weights[own, effects.terms.output] = effects.size
        weights[shared] += level.size[:, None]
        centres = np.bincount(effects.terms.output, effects.size * effects.centre)
        weights[0] -= centres + level.size @ level.centre  # the first term is the constant
        factors, pairs = np.unique(pairs, return_inverse=True)
        column, real = dictionary.column[factors], factors > 0
        start, stop = (
            basis.start[column]
            + (basis.stop - basis.start)[column] * (end / basis.height[column] + 0.5)
            for end in (dictionary.start[factors], np.where(real, dictionary.stop[factors], 1))
        )
        stop = np.maximum(stop, np.nextafter(start, np.inf))
        ramps = Basis(basis.column[column], start, stop, 1.0 * real)
        shift = dictionary.shift[factors] + 0.5 * real
        return SparseModel(ramps, shift, pairs.reshape(2, -1), weights, link)


def _usual_rewards(cells: PooledRounds) -> np.ndarray | None:
    """What each action pays when nothing happens, if there is such a reward.

    It is the commonest of all, but for an action with its own: its cost may have been taken off.
    """
    _, cell, reward = cells.rounds
    seen = cells.weight[cell] > 0
    reward, action = reward[seen], cells.action[cell[seen]]
    usual = np.full(cells.n_actions, _commonest(reward)[0])
    for each in np.setdiff1d(action, action[reward == usual[0]]):
        value, count = _commonest(own := reward[action == each])
        if count >= max(10, _USUAL * len(own)):
            usual[each] = value
    return usual if _USUAL <= (reward == usual[action]).mean() < 1 else None


def _commonest(values: np.ndarray) -> tuple[float, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()], counts.max()
