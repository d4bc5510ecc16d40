"""Reward models that are linear in a basis, under a ridge penalty."""

from __future__ import annotations

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from reweigh.learning.auto.families.lbfgs import minimise
from reweigh.learning.auto.families.losses import NO_CURVATURE, loss_of, to_slopes
from reweigh.learning.auto.links import Link
from reweigh.learning.auto.means import action_means
from reweigh.learning.auto.model import FittedModel, LayeredModel
from reweigh.learning.auto.pooled_rounds import BLOCK, PooledRounds
from reweigh.learning.auto.workers import check_time
from reweigh.models.basis import Basis, matern, nystrom_penalty

_MAX_ROTATED = 1024  # columns; past this the eigenvectors cost more than they save
_ITERATIONS = 20
_CACHED = 2**16  # numbers of the design that are used twice before the next are read
_TOLERANCE = 0.05  # a fall in the loss, in log-likelihood units, that is not worth another step


class RidgeFamily:
    """Each action's coefficients are a part that all share plus a part of its own.

    The two have separate penalties, since contexts often move the reward far more than they
    move the differences between actions.
    """

    def __init__(
        self, basis: Basis, cells: PooledRounds, later: int, strongest: float = np.inf
    ) -> None:
        """Expand the contexts; those from `later` on choose the shared part's penalty."""
        self._basis, self._strongest = basis, strongest
        self._design, self._centre, self._rotation = _design(basis, cells.features)
        self._variance = np.einsum("ij,ij->j", self._design, self._design) / len(self._design)
        self._shared_penalty = _shared_penalty(self._design, self._variance, cells, later)

    def penalties(self, link: Link) -> np.ndarray:
        penalties = 4.0 ** np.arange(1 if link.kind == "competing" else 5, -6, -1)
        return penalties[penalties <= self._strongest]

    def fit(
        self, cells: PooledRounds, link: Link, penalty: float, start: FittedModel | None = None
    ) -> FittedModel:
        penalties, step = self._penalties_and_steps(cells, link, penalty)
        loss, contexts = loss_of(cells, link)[0], np.arange(len(self._design))
        size = max(256, _CACHED // self._design.shape[1])
        blocks = [
            (self._design[first : first + size], contexts[first : first + size])
            for first in range(0, len(self._design), size)
            if cells.weight[cells.between(first, first + size)].any()
        ]

        def objective(scaled: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = scaled.reshape(step.shape) * step
            coefficients = _coefficients(parameters).astype(np.float32)
            gradient = penalties * parameters
            total, pull = float(np.vdot(gradient, parameters)) / 2, np.zeros_like(coefficients)
            for design, rows in blocks:
                outputs = design @ coefficients
                total += to_slopes(outputs, rows, loss, NO_CURVATURE)
                pull += design.T @ outputs
            gradient[:, :-1] += pull
            gradient[:, -1] += pull.sum(axis=1)
            return total, (gradient * step).ravel()

        begun = np.zeros(step.size) if start is None else (start.parameters / step).ravel()
        steps = _ITERATIONS if start else 2 * _ITERATIONS
        parameters = minimise(objective, begun, steps, _TOLERANCE).reshape(step.shape) * step
        return FittedModel(self._model(_coefficients(parameters), link), parameters)

    def means(self, fit: FittedModel, start: int, stop: int) -> np.ndarray:
        coefficients = _coefficients(np.asarray(fit.parameters)).astype(np.float32)
        assert isinstance(fit.model, LayeredModel)
        return fit.model.link.means(self._design[start:stop] @ coefficients)

    def _penalties_and_steps(
        self, cells: PooledRounds, link: Link, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each parameter's penalty, and the scale on which the loss bends in it."""
        played = np.bincount(cells.action, cells.weight, cells.n_actions)
        penalties = np.full((len(self._variance), cells.n_actions + 1), penalty)
        if link.kind == "competing":
            curvature = np.full(cells.n_actions + 1, 0.03 * played.sum())
        else:
            curvature = np.append(played, played.sum())
            penalties[:, -1] = self._shared_penalty
            penalties[-1, :-1] = min(penalty, action_means(cells)[1])
            penalties[-1, -1] = 1e-3
        return penalties, 1 / np.sqrt(np.outer(self._variance, curvature) + penalties)

    def _model(self, coefficients: np.ndarray, link: Link) -> LayeredModel:
        weights = np.dot(self._rotation, coefficients[:-1]).astype(np.float32)
        return LayeredModel(
            self._basis, [weights], [coefficients[-1] - self._centre @ weights], link
        )


def _coefficients(parameters: np.ndarray) -> np.ndarray:
    return parameters[:, :-1] + parameters[:, -1:]


def _design(basis: Basis, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centred, decorrelated basis with a column of ones, and the map that made it."""
    sample = basis.expand(features[:: -(-len(features) // BLOCK)], np.float32)
    centre = sample.mean(axis=0, dtype=np.float64)
    rotation = _rotation(basis, sample - centre)
    design = np.ones((len(features), basis.width + 1), dtype=np.float32)
    for first in range(0, len(features), BLOCK):
        check_time()
        whole = len(sample) == len(features)
        block = sample if whole else basis.expand(features[first : first + BLOCK], np.float32)
        block -= centre.astype(np.float32)
        design[first : first + BLOCK, :-1] = np.dot(block, rotation.astype(np.float32))
    return design, centre, rotation


def _rotation(basis: Basis, centred: np.ndarray) -> np.ndarray:
    """A matrix, or for a wide basis a number, that leaves rows of mean square length 1."""
    if basis.width > _MAX_ROTATED:
        return np.asarray(1 / np.sqrt(max(centred.var(axis=0).sum(), 1e-12)))
    whiten = np.eye(basis.width)
    if basis.centres is not None:  # Nyström: the ridge penalty becomes the kernel's own norm
        centres = basis.centres.astype(float)
        root = cholesky(nystrom_penalty(matern(centres, centres)), lower=True)
        whiten = solve_triangular(root, whiten, lower=True).T
    variances, axes = np.linalg.eigh(whiten.T @ (centred.T @ centred / len(centred)) @ whiten)
    return whiten @ axes / np.sqrt(max(variances.sum(), 1e-12))


def _shared_penalty(
    design: np.ndarray, variance: np.ndarray, cells: PooledRounds, later: int
) -> float:
    """The best penalty for predicting later rewards from the context alone."""
    if design.shape[1] > _MAX_ROTATED + 1:
        return 4.0  # the columns are correlated, so the shortcut below does not hold
    weight = np.bincount(cells.context, cells.weight)
    reward = np.bincount(cells.context, cells.weight * cells.reward) / weight
    reward -= np.average(reward[:later], weights=weight[:later])
    penalties = 4.0 ** np.arange(6, -4, -1)
    pull = reward[:later].astype(np.float32) @ design[:later]
    # The columns are nearly orthogonal, so each coefficient is solved by itself.
    coefficients = pull[:, None] / (later * variance[:, None] + penalties)
    errors = design[later:] @ coefficients.astype(np.float32) - reward[later:, None]
    return float(penalties[np.argmin((errors**2).sum(axis=0))] * weight.mean())
