"""A reward that is linear in the context, in the candidate, and in the products of the two."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.linalg.lapack import dpotri

from reweigh.learning.auto.links import Link
from reweigh.learning.auto.model import FittedModel
from reweigh.learning.auto.pooled_rounds import BLOCK, PooledRounds
from reweigh.learning.auto.workers import check_time
from reweigh.models.basis import Basis

CONTEXT, FEATURE, IDENTITY, RELATIVE = range(4)
_MOST_PRODUCTS, _MOST_WORK = 1000, 2e11
_STEPS = 12


@dataclass(frozen=True)
class BilinearModel:
    """A line in a basis, plus every product of a `left` and a `right` column."""

    basis: Basis
    bias: float
    linear: np.ndarray
    left: np.ndarray
    right: np.ndarray
    paired: np.ndarray  # (left, right)

    def means(self, features: np.ndarray) -> np.ndarray:
        inputs = self.basis.expand(features)
        products = np.vecdot(inputs[:, self.left] @ self.paired, inputs[:, self.right])
        return (self.bias + np.vecdot(inputs, self.linear) + products)[:, None]


class BilinearFamily:
    """Each kind of term has its own penalty, which maximises the marginal likelihood.

    So the products fade where nothing is personal, and an action's own terms take only what its
    features leave. `kinds` has one of the four for each of the basis's columns.
    """

    def __init__(self, basis: Basis, kinds: np.ndarray, cells: PooledRounds, later: int) -> None:
        two_valued = _two_valued(cells.features, basis.column)
        low, high = (end(cells.features[:, basis.column], axis=0) for end in (np.min, np.max))
        # A rare flag is left at 0 and 1: standardised, it would escape the penalty.
        self._basis = replace(
            basis,
            start=np.where(two_valued, 2 * low - high, basis.start),
            stop=np.where(two_valued, high, basis.stop),
            height=np.where(two_valued, 2.0, basis.height),
        )
        self._features, self._kinds = cells.features, kinds
        self._left = np.flatnonzero(kinds == CONTEXT)
        self._right = np.flatnonzero((kinds == FEATURE) | (kinds == IDENTITY))
        room = min(
            _MOST_PRODUCTS, int(math.sqrt(_MOST_WORK / len(cells))), max(len(cells) // 2, 16)
        )
        if len(self._left) * len(self._right) > room:
            self._keep_the_likeliest(cells.without(later, len(cells.features)), room)

    def penalties(self, link: Link) -> np.ndarray:
        return np.zeros(1)

    def fit(
        self, cells: PooledRounds, link: Link, penalty: float, start: FittedModel | None = None
    ) -> FittedModel:
        products = 4 + np.tile(self._kinds[self._right], len(self._left))
        groups = np.concatenate([self._kinds, products])
        weights, bias = _evidence_ridge(self._sums(cells, len(groups)), groups)
        linear, paired = np.split(weights, [len(self._kinds)])
        paired = paired.reshape(len(self._left), len(self._right))
        return FittedModel(
            BilinearModel(self._basis, bias, linear, self._left, self._right, paired)
        )

    def means(self, fit: FittedModel, start: int, stop: int) -> np.ndarray:
        return fit.model.means(self._features[start:stop])

    def _sums(self, cells: PooledRounds, width: int) -> np.ndarray:
        """The weighted products of the terms, the reward and 1."""
        sums, used = np.zeros((width + 2, width + 2)), np.flatnonzero(cells.weight)
        for first in range(0, len(used), BLOCK):
            check_time()
            own = used[first : first + BLOCK]
            inputs = self._basis.expand(self._features[cells.context[own]])
            products = inputs[:, self._left, None] * inputs[:, None, self._right]
            terms = [inputs, products.reshape(len(own), -1), cells.reward[own], np.ones(len(own))]
            rows = np.column_stack(terms) * np.sqrt(cells.weight[own, None])
            sums += rows.T @ rows
        return sums

    def _keep_the_likeliest(self, cells: PooledRounds, room: int) -> None:
        """Drop the columns whose products say least of what the plain terms leave."""
        left, right = self._left, self._right
        self._left = self._right = left[:0]
        own = np.flatnonzero(cells.weight)[-10 * BLOCK :]
        features = self._features[cells.context[own]]
        residuals = cells.reward[own] - self.fit(cells, Link(), 0).model.means(features)[:, 0]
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


def _two_valued(features: np.ndarray, columns: Sequence[int] | np.ndarray) -> np.ndarray:
    each = (features[:, column] for column in columns)
    return np.array([((v == v.min()) | (v == v.max())).all() for v in each], dtype=bool)


def _evidence_ridge(sums: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, float]:
    """The coefficients and the free intercept, by MacKay's updates of each group's penalty."""
    count, means = sums[-1, -1], sums[-1, :-1] / sums[-1, -1]
    centred = sums[:-1, :-1] - count * np.outer(means, means)
    gram, moments, squares = centred[:-1, :-1], centred[:-1, -1], centred[-1, -1]
    groups = np.unique(groups, return_inverse=True)[1]
    penalties = 10.0 * np.bincount(groups)
    for _ in range(_STEPS):
        check_time()
        root = cho_factor(gram + np.diag(penalties[groups]), check_finite=False)
        weights = cho_solve(root, moments, check_finite=False)
        determined = np.bincount(groups, 1 - penalties[groups] * dpotri(root[0])[0].diagonal())
        residual = squares - weights @ (2 * moments - gram @ weights)
        noise = max(residual, 1e-6 * squares, 1e-12) / max(count - determined.sum(), 1)
        wanted = noise * determined.clip(1e-9) / (np.bincount(groups, weights**2) + 1e-300)
        wanted = wanted.clip(1e-3, 1e3 * count)
        if np.abs(np.log(wanted / penalties)).max() < 0.05:
            break
        penalties = wanted
    return weights, float(means[-1] - means[:-1] @ weights)
