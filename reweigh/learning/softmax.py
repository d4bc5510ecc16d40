"""Policies that are linear in the features, fitted through a softmax."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from reweigh._support.validation import real_number, require_cells
from reweigh.learning.task import (
    Quota,
    RuleLearner,
    Task,
    TaskLearner,
    advantages,
    checked_scores,
    inverse,
    spreads_of,
)
from reweigh.models.pairs import Pairs, shared
from reweigh.policy.scorers import LinearPolicy, as_features

_SEARCH_COPIES = 25  # of the weights, in the workspace of L-BFGS-B
_MAX_STEPS = 300
_FINE = 50.0


@dataclass(frozen=True, kw_only=True)
class SoftmaxLearner(RuleLearner[LinearPolicy], TaskLearner):
    """Maximises the total score of a linear softmax policy, less `penalty` / 2 × Σ weights².

    Features and scores are standardised first, so their units and offsets do not matter.
    The objective is not concave: the result is the better of two local maxima, not a proven one.

    Args:
        penalty: The strength of the ridge penalty on the standardised weights.
        stochastic: Whether the policy draws from the softmax, or plays its likeliest action.

    Examples:
        >>> policy = SoftmaxLearner().fit([[-1], [1]], [[1, 0], [0, 1]])
        >>> policy.predict([[-2], [2]]).tolist()
        [0, 1]
    """

    penalty: float = 1.0
    stochastic: bool = False

    def __post_init__(self) -> None:
        real_number("penalty", self.penalty, 0)

    def _fit(
        self, features: np.ndarray, scores: np.ndarray, allowed: np.ndarray | None
    ) -> LinearPolicy:
        return self._learn(Task(features, scores, allowed))

    def _learn(self, task: Task) -> LinearPolicy:
        scores, allowed = checked_scores(task.scores, len(task.contexts), task.mask)
        if task.described is None:
            pairs, context_like = None, np.empty(0, dtype=int)
            contexts, action_scales = as_features(task.contexts), np.ones(scores.shape[1])
        else:
            context_like = np.flatnonzero(shared(task.described.pairs))
            pairs = task.described.pairs.widened(context_like, task.described.named)
            contexts, action_scales = pairs.contexts, inverse(spreads_of(pairs.features))
            action_scales[context_like] = 0
            # Centring moves all of a round's logits alike, so the policy need not repeat it.
            pairs = replace(
                pairs, features=(pairs.features - pairs.features.mean(axis=0)) * action_scales
            )
        centres, spreads = contexts.mean(axis=0), spreads_of(contexts)
        design = np.column_stack([(contexts - centres) * inverse(spreads), np.ones(len(contexts))])
        logits = _Logits(design, len(action_scales), pairs)
        fitted = _climb(logits, advantages(scores, allowed), allowed, self.penalty, task.quota)
        fitted = fitted.reshape(logits.shape).T * action_scales
        weights = fitted[:-1] * inverse(spreads)[:, None]
        intercepts = fitted[-1] - centres @ weights
        return LinearPolicy(weights, intercepts, bool(self.stochastic), spreads, context_like)


def _softmax(logits: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    """Down each column, overwriting the logits."""
    if allowed is not None:
        logits = np.where(allowed, logits, -np.inf)
    logits -= logits.max(axis=0)
    np.exp(logits, out=logits)
    logits /= logits.sum(axis=0)
    return logits


class _Logits:
    """The linear map from flat weights to an (S, n) matrix, and its transpose.

    The weights have a row for each feature of the candidates, or else for each fixed action.
    """

    def __init__(self, design: np.ndarray, width: int, candidates: Pairs | None) -> None:
        self._design, self._candidates, self.shape = design, candidates, (width, design.shape[1])
        require_cells(
            _SEARCH_COPIES,
            width * design.shape[1],
            "the search for the softmax's weights",
            "Use fewer features.",
        )

    def of(self, weights: np.ndarray) -> np.ndarray:
        matrix, pairs = weights.reshape(self.shape), self._candidates
        if pairs is None:
            return matrix @ self._design.T
        if self.shape[1] < self.shape[0]:  # the narrower side is the one that is gathered
            return replace(pairs, features=pairs.features @ matrix).products(self._design).T
        return pairs.products(self._design @ matrix.T).T

    def gradient(self, slopes: np.ndarray) -> np.ndarray:
        sums = slopes if self._candidates is None else self._candidates.sums(slopes.T).T
        return (sums @ self._design).ravel()


def _climb(
    logits: _Logits,
    gains: np.ndarray,
    allowed: np.ndarray | None,
    penalty: float,
    quota: Quota | None,
) -> np.ndarray:
    """The weights, as a flat vector."""
    from scipy.optimize import OptimizeResult, minimize

    zero = np.zeros(logits.shape).ravel()
    if not gains.any():
        return zero
    objective = _SoftmaxObjective(logits, gains, allowed, penalty, quota)

    def descend(
        loss: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, steps: int
    ) -> OptimizeResult:
        return minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": steps})

    # From zero, an action that is good on average can crowd out one that is best in a corner.
    # The convex stand-in has no such trap, and starts each action where it does well.
    starts = (zero, descend(objective.log_loss, zero, _MAX_STEPS // 6).x)
    fits = [descend(objective.loss, start, _MAX_STEPS) for start in starts]
    return min(fits, key=lambda fit: fit.fun).x


class _SoftmaxObjective:
    """Losses a row, with their gradients.

    Matrices have an action to a row, since numpy reduces a few long rows faster than many short.
    """

    def __init__(
        self,
        logits: _Logits,
        gains: np.ndarray,
        allowed: np.ndarray | None,
        penalty: float,
        quota: Quota | None,
    ) -> None:
        self._logits, self._penalty, self._quota = logits, penalty, quota
        self._allowed = None if allowed is None else np.ascontiguousarray(allowed.T)
        self._gains = np.ascontiguousarray(gains.T) / np.abs(gains).max()
        self._gains /= np.sqrt(np.mean(self._gains**2))

    def loss(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the softmax policy's gain."""
        shares = _softmax(self._logits.of(weights), self._allowed)
        gains, refund, rows = self._gains, 0.0, self._gains.shape[1]
        if self._quota is not None:  # a quadratic fine on the excess, whose slope is a price
            limits, columns = self._quota.limits, self._quota.columns.T
            used = np.bincount(columns.ravel() + 1, shares.ravel(), len(limits) + 1)[1:] / rows
            excess = np.maximum(used - limits, 0)
            gains = gains - _FINE * np.append(excess, 0)[columns]
            refund = rows * _FINE * excess @ (used - excess / 2)
        earned = np.einsum("at,at->t", shares, gains)
        shares *= earned - gains
        return self._penalised(weights, -earned.sum() - refund, shares)

    def log_loss(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """That of logistic regression, with each action weighted by its gain over the worst."""
        counts = self._gains - self._gains.min(axis=0)
        if self._allowed is not None:
            counts *= self._allowed
        shares = _softmax(self._logits.of(weights), self._allowed)
        total = -np.vdot(counts, np.log(shares + np.finfo(float).tiny))
        return self._penalised(weights, total, shares * counts.sum(axis=0) - counts)

    def _penalised(
        self, weights: np.ndarray, total: float, slopes: np.ndarray
    ) -> tuple[float, np.ndarray]:
        rows = self._gains.shape[1]
        gradient = self._logits.gradient(slopes) + self._penalty * weights
        return (total + self._penalty / 2 * (weights @ weights)) / rows, gradient / rows
