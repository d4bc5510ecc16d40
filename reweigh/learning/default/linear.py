"""Reward models that are linear in a basis, under a ridge penalty and any link."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from reweigh.learning.default.losses import NO_CURVATURE, Loss, loss_of, to_slopes
from reweigh.learning.default.rounds import PooledRounds
from reweigh.learning.default.search import Family, Fit
from reweigh.learning.default.shrinkage import action_means
from reweigh.learning.default.workers import check_time
from reweigh.models.basis import Basis, matern, nystrom_penalty
from reweigh.models.fitted import BLOCK, LayeredModel, Link

_MAX_ROTATED = 1024  # columns; past this the eigenvectors cost more than they save
_ITERATIONS = 20
_CACHED = 2**16  # numbers of the design that are used twice before the next are read
_TOLERANCE = 0.05  # a fall in the loss, in log-likelihood units, that is not worth another step
_MEMORY, _HALVINGS = 6, 12
_MANY_GROUPS, _MAX_SUMMED = 25_000, 512  # groups, and columns

LossAt = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""For some coefficients, with a column for each action: the loss, and its slope in them."""


class RidgeFamily(Family):
    """Each action's coefficients are a part that all share plus a part of its own.

    The two have separate penalties, since contexts often move the reward far more than they
    move the differences between actions.
    """

    def __init__(self, basis: Basis, pooled: PooledRounds, strongest: float = np.inf) -> None:
        """Expand the contexts; the later ones choose the shared part's penalty."""
        self._basis, self._strongest = basis, strongest
        self._design, self._centre, self._rotation = _design(basis, pooled.features)
        self._variance = np.einsum("ij,ij->j", self._design, self._design) / len(self._design)
        self._shared_penalty = _shared_penalty(self._design, self._variance, pooled)
        self._squares: _SquaredError | None = None

    def penalties(self, link: Link) -> np.ndarray:
        penalties = 4.0 ** np.arange(1 if link.kind == "competing" else 5, -6, -1)
        return penalties[penalties <= self._strongest]

    def fit(
        self, pooled: PooledRounds, link: Link, penalty: float, start: Fit | None = None
    ) -> Fit:
        penalties, step = self._penalties_and_steps(pooled, link, penalty)
        loss = self._loss(pooled, link)

        def objective(scaled: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = scaled.reshape(step.shape) * step
            (total, pull), gradient = loss(with_shared(parameters)), penalties * parameters
            total += float(np.vdot(gradient, parameters)) / 2
            gradient[:, :-1] += pull
            gradient[:, -1] += pull.sum(axis=1)
            return total, (gradient * step).ravel()

        begun = np.zeros(step.size) if start is None else (start.parameters / step).ravel()
        steps = _ITERATIONS if start else 2 * _ITERATIONS
        tolerance = _TOLERANCE if link.kind == "direct" else _tolerance(pooled)
        parameters = minimise(objective, begun, steps, tolerance).reshape(step.shape) * step
        return Fit(self._model(with_shared(parameters), link), parameters)

    def take_over(self, sampled: Self, fit: Fit) -> Fit:
        parameters = np.asarray(fit.parameters)
        weights = np.dot(sampled._rotation, parameters[:-1])
        intercepts = parameters[-1] + (self._centre - sampled._centre) @ weights
        is_rotated = self._rotation.ndim > 0
        own = np.linalg.solve(self._rotation, weights) if is_rotated else weights / self._rotation
        return Fit(fit.model, np.vstack([own, intercepts]))

    def _loss(self, pooled: PooledRounds, link: Link) -> LossAt:
        """On a long log, a squared error is summed up once for all its steps and penalties."""
        width, groups = self._design.shape[1], np.count_nonzero(pooled.weight)
        is_long = groups >= max(_MANY_GROUPS, 4 * width * pooled.n_actions)
        if link.kind != "direct" or not is_long or width > _MAX_SUMMED:
            return partial(_row_by_row, self._design, pooled, loss_of(pooled, link)[0])
        if self._squares is None or self._squares.pooled is not pooled:
            self._squares = _SquaredError(self._design, pooled)
        return self._squares.at

    def means(self, fit: Fit, contexts: slice) -> np.ndarray:
        coefficients = with_shared(np.asarray(fit.parameters)).astype(np.float32)
        assert isinstance(fit.model, LayeredModel)
        return fit.model.link.means(self._design[contexts] @ coefficients)

    def _penalties_and_steps(
        self, pooled: PooledRounds, link: Link, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each parameter's penalty, and the scale on which the loss bends in it."""
        played = np.bincount(pooled.action, pooled.weight, pooled.n_actions)
        penalties = np.full((len(self._variance), pooled.n_actions + 1), penalty)
        if link.kind == "competing":
            curvature = np.full(pooled.n_actions + 1, 0.03 * played.sum())
        else:
            curvature = np.append(played, played.sum())
            penalties[:, -1] = self._shared_penalty
            penalties[-1, :-1] = min(penalty, action_means(pooled)[1])
            penalties[-1, -1] = 1e-3
        return penalties, 1 / np.sqrt(np.outer(self._variance, curvature) + penalties)

    def _model(self, coefficients: np.ndarray, link: Link) -> LayeredModel:
        weights = np.dot(self._rotation, coefficients[:-1]).astype(np.float32)
        return LayeredModel(
            self._basis, [weights], [coefficients[-1] - self._centre @ weights], link
        )


def _tolerance(pooled: PooledRounds) -> float:
    """On a long log, where each step is dear, it is the same for each round."""
    return _TOLERANCE * max(np.count_nonzero(pooled.weight) / _MANY_GROUPS, 1)


def _row_by_row(
    design: np.ndarray, pooled: PooledRounds, loss: Loss, coefficients: np.ndarray
) -> tuple[float, np.ndarray]:
    coefficients, size = coefficients.astype(np.float32), max(256, _CACHED // design.shape[1])
    total, pull = 0.0, np.zeros_like(coefficients)
    for first in range(0, len(design), size):
        block = design[first : first + size]
        if pooled.weight[pooled.starts[first] : pooled.starts[first + len(block)]].any():
            outputs = block @ coefficients
            total += to_slopes(outputs, np.arange(first, first + len(block)), loss, NO_CURVATURE)
            pull += block.T @ outputs
    return total, pull


class _SquaredError:
    """The direct link's loss, up to a constant, from each action's normal equations."""

    def __init__(self, design: np.ndarray, pooled: PooledRounds) -> None:
        self.pooled, width = pooled, design.shape[1]
        self._grams = np.zeros((pooled.n_actions, width, width))
        self._moments = np.zeros((width, pooled.n_actions))
        for action, gram in enumerate(self._grams):
            played = np.flatnonzero((pooled.action == action) & (pooled.weight > 0))
            for first in range(0, len(played), BLOCK):
                check_time()
                own = played[first : first + BLOCK]
                rows, roots = design[pooled.context[own]], np.sqrt(pooled.weight[own])
                rows *= roots.astype(np.float32)[:, None]
                gram += rows.T @ rows
                self._moments[:, action] += (roots * pooled.reward[own]).astype(np.float32) @ rows

    def at(self, coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        pull = (self._grams @ coefficients.T[:, :, None])[..., 0].T - self._moments
        return float(np.vdot(pull - self._moments, coefficients)) / 2, pull


def with_shared(parameters: np.ndarray) -> np.ndarray:
    """Each action's coefficients: its own column, plus the last, which all actions share."""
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


def _shared_penalty(design: np.ndarray, variance: np.ndarray, pooled: PooledRounds) -> float:
    """The best penalty for predicting later rewards from the context alone."""
    if design.shape[1] > _MAX_ROTATED + 1:
        return 4.0  # the columns are correlated, so the shortcut below does not hold
    later, weight = pooled.later, np.bincount(pooled.context, pooled.weight)
    reward = np.bincount(pooled.context, pooled.weight * pooled.reward) / weight
    reward -= np.average(reward[:later], weights=weight[:later])
    penalties = 4.0 ** np.arange(6, -4, -1)
    pull = reward[:later].astype(np.float32) @ design[:later]
    # The columns are nearly orthogonal, so each coefficient is solved by itself.
    coefficients = pull[:, None] / (later * variance[:, None] + penalties)
    errors = design[later:] @ coefficients.astype(np.float32) - reward[later:, None]
    return float(penalties[np.argmin((errors**2).sum(axis=0))] * weight.mean())


def minimise(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    steps: int,
    tolerance: float,
) -> np.ndarray:
    """Descend until a step gains less than `tolerance`. The curvature should be about 1.

    It is limited-memory BFGS. On thousands of parameters, scipy's costs more than our losses do.
    """
    point, (value, slope) = start, objective(start)
    history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_MEMORY)
    scale = 0.5
    for _ in range(steps):
        check_time()
        step, shares = -slope, []
        for moved, change, bend in reversed(history):
            shares.append(moved @ step / bend)
            step -= shares[-1] * change
        step *= scale
        for (moved, change, bend), share in zip(history, reversed(shares), strict=True):
            step += (share - change @ step / bend) * moved
        for _ in range(_HALVINGS):
            new_value, new_slope = objective(point + step)
            if new_value <= value + 1e-4 * (slope @ step):
                break
            step *= 0.3
        else:
            break
        change, gain = new_slope - slope, value - new_value
        if (bend := float(step @ change)) > 1e-12:
            history.append((step, change, bend))
            scale = bend / float(change @ change)
        point, value, slope = point + step, new_value, new_slope
        if gain < tolerance:
            break
    return point
