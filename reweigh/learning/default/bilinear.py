"""A reward that is linear in the context, in the candidate, and in the products of the two."""

import math

import numpy as np

from reweigh.learning.default.rounds import PooledRounds
from reweigh.learning.default.search import Family, Fit
from reweigh.learning.default.workers import check_time
from reweigh.models.basis import Basis, with_plain_flags
from reweigh.models.fitted import BLOCK, BilinearModel, Link
from reweigh.models.ridge import Ridge

CONTEXT, FEATURE, IDENTITY, RELATIVE = range(4)
_MOST_PRODUCTS, _MOST_WORK = 1000, 2e11
_STEPS = 12


class BilinearFamily(Family):
    """Each kind of term has its own penalty, which maximises the marginal likelihood.

    So the products fade where nothing is personal, and an action's own terms take only what its
    features leave. `kinds` has one of the four for each of the basis's columns.
    """

    def __init__(self, basis: Basis, kinds: np.ndarray, pooled: PooledRounds) -> None:
        super().__init__(pooled)
        self._basis, self._kinds = with_plain_flags(basis, pooled.features), kinds
        self._left = np.flatnonzero(kinds == CONTEXT)
        self._right = np.flatnonzero((kinds == FEATURE) | (kinds == IDENTITY))
        count = pooled.n_contexts
        room = min(_MOST_PRODUCTS, int(math.sqrt(_MOST_WORK / count)), max(count // 2, 16))
        if len(self._left) * len(self._right) > room:
            self._keep_the_likeliest(pooled.earlier(), room)

    def fit(
        self, pooled: PooledRounds, link: Link, penalty: float, start: Fit | None = None
    ) -> Fit:
        left, right = self._left, self._right
        kinds = np.concatenate([self._kinds, 4 + np.tile(self._kinds[right], len(left))])
        ridge, used = Ridge(np.zeros(len(kinds) + 1)), np.flatnonzero(pooled.weight)
        for first in range(0, len(used), BLOCK):
            check_time()
            own = used[first : first + BLOCK]
            inputs = self._basis.expand(self._features[pooled.context[own]])
            products = inputs[:, left, None] * inputs[:, None, right]
            design = np.column_stack([inputs, products.reshape(len(own), -1), np.ones(len(own))])
            ridge.add(design, pooled.reward[own], weights=pooled.weight[own])
        linear, paired, (bias,) = np.split(_by_evidence(ridge, kinds), [len(self._kinds), -1])
        paired = paired.reshape(len(left), len(right))
        return Fit(BilinearModel(self._basis, float(bias), linear, left, right, paired))

    def _keep_the_likeliest(self, pooled: PooledRounds, room: int) -> None:
        """Drop the columns whose products say least of what the plain terms leave."""
        left, right = self._left, self._right
        self._left = self._right = left[:0]
        own = np.flatnonzero(pooled.weight)[-10 * BLOCK :]
        features = self._features[pooled.context[own]]
        residuals = pooled.reward[own] - self.fit(pooled, Link(), 0).model.means(features)[:, 0]
        inputs = self._basis.expand(features)
        inputs -= inputs.mean(axis=0)
        ours, theirs = inputs[:, left] * residuals[:, None], inputs[:, right]
        evidence = (ours.T @ theirs) ** 2 / ((ours**2).T @ theirs**2 + 1e-12)
        while len(left) * len(right) > room:
            # The longer side gives way, since its columns each cost least and add least.
            axis = int(len(right) > len(left))
            weakest = ((evidence - 1).clip(0) ** 2).sum(axis=1 - axis).argmin()
            evidence = np.delete(evidence, weakest, axis)
            left, right = (
                (left, np.delete(right, weakest)) if axis else (np.delete(left, weakest), right)
            )
        self._left, self._right = left, right


def _by_evidence(ridge: Ridge, kinds: np.ndarray) -> np.ndarray:
    """The coefficients, by MacKay's updates of each kind's penalty. The last column is a free 1."""
    count, kinds = ridge.grams[0, -1, -1], np.unique(kinds, return_inverse=True)[1]
    scatter = ridge.squares[0] - ridge.moments[0, -1] ** 2 / count
    penalties = 10.0 * np.bincount(kinds)
    for _ in range(_STEPS):
        check_time()
        fitted = ridge.penalise(np.append(penalties[kinds], 0)).solve().coefficients()[0]
        determined = np.bincount(kinds, 1 - penalties[kinds] * ridge.variances()[0, :-1])
        residual = max(ridge.residual_squares()[0], 1e-6 * scatter, 1e-12)
        noise = residual / max(count - determined.sum(), 1)
        wanted = noise * determined.clip(1e-9) / (np.bincount(kinds, fitted[:-1] ** 2) + 1e-300)
        wanted = wanted.clip(1e-3, 1e3 * count)
        if np.abs(np.log(wanted / penalties)).max() < 0.05:
            break
        penalties = wanted
    return fitted
