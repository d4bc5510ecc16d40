"""Policies that are linear in the features, fitted through a softmax."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.labels import Label
from reweigh._support.strict_json import Document
from reweigh._support.validation import as_floats, as_mask, real_number, require_cells
from reweigh.data.columns import Contexts, default_names
from reweigh.learning.inputs import advantages, checked_scores, require_width
from reweigh.models.featurizer import Featurizer, NumberFeature
from reweigh.policy.policy import Rule, as_features

_SEARCH_COPIES = 25  # of the weights, in the workspace of L-BFGS-B
_MAX_STEPS = 300
_FINE = 50.0
_TERMS_SHOWN, _ACTIONS_SHOWN = 6, 30


class LinearPolicy(Rule):
    """Plays the allowed action with the highest `features @ weights + intercepts`.

    If `stochastic`, it draws from the softmax of those numbers instead.
    """

    def __init__(
        self,
        weights: np.ndarray,
        intercepts: np.ndarray,
        *,
        stochastic: bool = False,
        spreads: np.ndarray | None = None,
    ) -> None:
        self.weights = weights
        self.intercepts = intercepts
        self.stochastic = stochastic
        self._spreads = np.ones(len(weights)) if spreads is None else spreads  # to order the terms

    def preferences(self, features: np.ndarray) -> np.ndarray:
        require_width(features, len(self.weights))
        return features @ self.weights + self.intercepts

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        if not self.stochastic:
            return super().probabilities(contexts, mask)
        logits = self.preferences(self._features(contexts))
        allowed = as_mask(mask, *logits.shape)
        return _softmax(logits.T, None if allowed is None else allowed.T).T

    def describe(self, encoder: Featurizer, labels: Sequence[Label]) -> str:
        verb = (
            "Draw from the softmax of" if self.stochastic else "Play the action with the highest of"
        )
        lines = [f"{verb} these:"]
        for action, label in enumerate(labels[:_ACTIONS_SHOWN]):
            weights = self.weights[:, action]
            order = np.argsort(-np.abs(weights) * self._spreads, kind="stable")
            order = order[weights[order] != 0]
            terms = [
                f" {'-' if weights[j] < 0 else '+'} {abs(weights[j]):.3g} * {encoder.names[j]}"
                for j in order[:_TERMS_SHOWN]
            ]
            if len(order) > _TERMS_SHOWN:
                terms.append(f" + {len(order) - _TERMS_SHOWN:,} weaker terms")
            lines.append(f"  {label}: {self.intercepts[action]:.3g}{''.join(terms)}")
        if len(labels) > _ACTIONS_SHOWN:
            lines.append(f"  and {len(labels) - _ACTIONS_SHOWN:,} more actions")
        return "\n".join(lines)

    def __str__(self) -> str:
        encoder = Featurizer([NumberFeature(name) for name in default_names(len(self.weights))])
        return self.describe(encoder, range(len(self.intercepts)))

    def _state(self) -> Document:
        return {
            "weights": self.weights,
            "intercepts": self.intercepts,
            "stochastic": self.stochastic,
            "spreads": self._spreads,
        }

    @classmethod
    def _from_state(cls, state: Document) -> Self:
        weights, intercepts, spreads = (
            as_floats(name, state[name]) for name in ("weights", "intercepts", "spreads")
        )
        if weights.shape != spreads.shape + intercepts.shape or not np.isfinite(weights).all():
            raise ValueError("the linear policy's weights are not finite, or have the wrong shape")
        return cls(weights, intercepts, stochastic=bool(state["stochastic"]), spreads=spreads)


@dataclass(frozen=True, kw_only=True)
class SoftmaxLearner:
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

    def fit(
        self, contexts: Contexts, scores: ArrayLike, mask: ArrayLike | None = None
    ) -> LinearPolicy:
        """Climb to a linear policy with a high total score.

        Args:
            contexts: A finite matrix or frame, with a row for each round.
            scores: An (n, K) matrix of what each action is estimated to earn in each round.
            mask: Which actions each round allows, with shape (n, K) or (K,).

        Returns:
            The policy, with its `weights` and `intercepts` in the features' own units.
        """
        return self._fit(contexts, scores, mask, None)

    def _fit(
        self,
        contexts: Contexts,
        scores: ArrayLike,
        mask: ArrayLike | None,
        limits: np.ndarray | None,
    ) -> LinearPolicy:
        """`limits` are the shares of the rows that each action should about keep within."""
        features = as_features(contexts)
        scores, allowed = checked_scores(scores, len(features), mask)
        centres, spreads = features.mean(axis=0), spreads_of(features)
        scales = np.divide(1, spreads, out=np.zeros_like(spreads), where=spreads > 0)
        design = np.column_stack([(features - centres) * scales, np.ones(len(features))])
        logits = _LinearLogits(design, scores.shape[1])
        fitted = climb(logits, advantages(scores, allowed), allowed, self.penalty, limits)
        fitted = fitted.reshape(logits.shape).T
        weights = fitted[:-1] * scales[:, None]
        intercepts = fitted[-1] - centres @ weights
        rule = LinearPolicy(weights, intercepts, stochastic=bool(self.stochastic), spreads=spreads)
        return rule._named_after(contexts)


def spreads_of(features: np.ndarray) -> np.ndarray:
    """Standard deviations, but half the range of a two-valued column, lest a rare one blow up."""
    low, high = features.min(axis=0), features.max(axis=0)
    two_valued = ((features == low) | (features == high)).all(axis=0)
    return np.where(two_valued, (high - low) / 2, features.std(axis=0))


def _softmax(logits: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    """Down each column, overwriting the logits."""
    if allowed is not None:
        logits = np.where(allowed, logits, -np.inf)
    logits -= logits.max(axis=0)
    np.exp(logits, out=logits)
    logits /= logits.sum(axis=0)
    return logits


class Logits(Protocol):
    """A linear map from weights, of some `shape`, to a (K, n) matrix."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def of(self, weights: np.ndarray) -> np.ndarray: ...

    def gradient(self, slopes: np.ndarray) -> np.ndarray: ...


class _LinearLogits:
    def __init__(self, design: np.ndarray, n_actions: int) -> None:
        self._design, self.shape = design, (n_actions, design.shape[1])

    def of(self, weights: np.ndarray) -> np.ndarray:
        return weights.reshape(self.shape) @ self._design.T

    def gradient(self, slopes: np.ndarray) -> np.ndarray:
        return (slopes @ self._design).ravel()


def climb(
    logits: Logits,
    gains: np.ndarray,
    allowed: np.ndarray | None,
    penalty: float,
    limits: np.ndarray | None,
) -> np.ndarray:
    """The weights, as a flat vector."""
    from scipy.optimize import OptimizeResult, minimize

    zero = np.zeros(logits.shape).ravel()
    if not gains.any():
        return zero
    require_cells(
        _SEARCH_COPIES, zero.size, "the search for the softmax's weights", "Use fewer features."
    )
    objective = _SoftmaxObjective(logits, gains, allowed, penalty, limits)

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
        logits: Logits,
        gains: np.ndarray,
        allowed: np.ndarray | None,
        penalty: float,
        limits: np.ndarray | None,
    ) -> None:
        self._logits, self._penalty, self._limits = logits, penalty, limits
        self._allowed = None if allowed is None else np.ascontiguousarray(allowed.T)
        self._gains = np.ascontiguousarray(gains.T) / np.abs(gains).max()
        self._gains /= np.sqrt(np.mean(self._gains**2))

    def loss(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the softmax policy's gain."""
        shares = _softmax(self._logits.of(weights), self._allowed)
        gains, refund = self._gains, 0.0
        if self._limits is not None:  # a quadratic fine on the excess, whose slope is a price
            used = shares.mean(axis=1)
            excess = np.maximum(used - self._limits, 0)
            gains = gains - _FINE * excess[:, None]
            refund = self._gains.shape[1] * _FINE * excess @ (used - excess / 2)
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
