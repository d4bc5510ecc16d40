"""Reward models that are linear in a basis, under a ridge penalty and any link."""

from collections import deque
from collections.abc import Callable
from typing import Self

import numpy as np

from reweigh.learning.default.design import MAX_ROTATED, Design, LongDesign
from reweigh.learning.default.losses import loss_of
from reweigh.learning.default.rounds import PooledRounds
from reweigh.learning.default.search import Family, Fit
from reweigh.learning.default.shrinkage import action_means
from reweigh.learning.default.workers import check_time
from reweigh.models.basis import Basis
from reweigh.models.fitted import LayeredModel, Link

_ITERATIONS = 20
_TOLERANCE = 0.05  # a fall in the loss, in log-likelihood units, that is not worth another step
_MEMORY, _HALVINGS = 6, 12
_LONG = 32_000  # contexts


class RidgeFamily(Family):
    """Each action's coefficients are a part that all share plus a part of its own.

    The two have separate penalties, since contexts often move the reward far more than they
    move the differences between actions.
    """

    def __init__(self, basis: Basis, pooled: PooledRounds, strongest: float = np.inf) -> None:
        """Expand the contexts; the later ones choose the shared part's penalty."""
        self._basis, self._strongest = basis, strongest
        self._design = (LongDesign if pooled.n_contexts > _LONG else Design)(basis, pooled.features)
        self._variance = self._design.variances()
        self._shared_penalty = _shared_penalty(self._design, self._variance, pooled)

    def penalties(self, link: Link) -> np.ndarray:
        penalties = 4.0 ** np.arange(1 if link.kind == "competing" else 5, -6, -1)
        return penalties[penalties <= self._strongest]

    def fit(
        self, pooled: PooledRounds, link: Link, penalty: float, start: Fit | None = None
    ) -> Fit:
        penalties, step = self._penalties_and_steps(pooled, link, penalty)
        loss = loss_of(pooled, link)[0]
        count = pooled.context.max(where=pooled.weight > 0, initial=-1) + 1

        def objective(scaled: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = scaled.reshape(step.shape) * step
            total, pull = self._design.loss(loss, count, with_shared(parameters))
            gradient = penalties * parameters
            total += float(np.vdot(gradient, parameters)) / 2
            gradient[:, :-1] += pull
            gradient[:, -1] += pull.sum(axis=1)
            return total, (gradient * step).ravel()

        begun = np.zeros(step.size) if start is None else (start.parameters / step).ravel()
        steps = _ITERATIONS if start else 2 * _ITERATIONS
        tolerance = _TOLERANCE
        if pooled.n_contexts > _LONG:
            # A wide model's steps are dear, and its noise is far more than the last of them gain.
            work, is_trial = len(step) * max(pooled.n_actions, 6), count < pooled.n_contexts
            tolerance *= np.clip((work / 200) ** 2, 1, 50 if is_trial else 12)
        parameters = minimise(objective, begun, steps, tolerance).reshape(step.shape) * step
        return Fit(self._model(with_shared(parameters), link), parameters)

    def take_over(self, sampled: Self, fit: Fit) -> Fit:
        parameters, ours, theirs = np.asarray(fit.parameters), self._design, sampled._design
        weights = np.dot(theirs.rotation, parameters[:-1])
        intercepts = parameters[-1] + (ours.centre - theirs.centre) @ weights
        is_rotated = ours.rotation.ndim > 0
        own = np.linalg.solve(ours.rotation, weights) if is_rotated else weights / ours.rotation
        return Fit(fit.model, np.vstack([own, intercepts]))

    def means(self, fit: Fit, contexts: slice) -> np.ndarray:
        coefficients = with_shared(np.asarray(fit.parameters))
        assert isinstance(fit.model, LayeredModel)
        return fit.model.link.means(self._design.times(coefficients, contexts))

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
        weights = np.dot(self._design.rotation, coefficients[:-1]).astype(np.float32)
        return LayeredModel(
            self._basis, [weights], [coefficients[-1] - self._design.centre @ weights], link
        )


def with_shared(parameters: np.ndarray) -> np.ndarray:
    """Each action's coefficients: its own column, plus the last, which all actions share."""
    return parameters[:, :-1] + parameters[:, -1:]


def _shared_penalty(design: Design, variance: np.ndarray, pooled: PooledRounds) -> float:
    """The best penalty for predicting later rewards from the context alone."""
    if len(variance) > MAX_ROTATED + 1:
        return 4.0  # the columns are correlated, so the shortcut below does not hold
    later, weight = pooled.later, np.bincount(pooled.context, pooled.weight)
    reward = np.bincount(pooled.context, pooled.weight * pooled.reward) / weight
    reward -= np.average(reward[:later], weights=weight[:later])
    penalties = 4.0 ** np.arange(6, -4, -1)
    pull = design.sums(reward[:later])
    # The columns are nearly orthogonal, so each coefficient is solved by itself.
    coefficients = pull[:, None] / (later * variance[:, None] + penalties)
    errors = design.times(coefficients, slice(later, None)) - reward[later:, None]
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
