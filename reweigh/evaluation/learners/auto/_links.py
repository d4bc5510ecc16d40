"""Links: how a model's outputs, one for each action, become mean rewards.

direct     the output is the mean
bounded    each mean is squeezed by itself between the least and the greatest reward
competing  a softmax shares one prize among the actions, so every round informs all of them

None assumes anything of the rewards. Each is a guess that held-out rounds accept or reject.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from reweigh.evaluation.learners.auto._pooled_rounds import PooledRounds

_MAX_LOGIT = 20.0  # beyond this float32 gradients turn denormal, and arithmetic slow
_RANGE_DOUBT = 0.07  # the prior standard deviation of a step in the range, in spans


@dataclass(frozen=True)
class Link:
    """A link on standardised rewards: the mean is `low + span * share`, but for "direct"."""

    kind: str = "direct"
    low: float = 0.0
    span: float = 1.0
    noise: float = 0.0  # the part of a reward's variance, in spans, that ignores the share

    def means(self, outputs: np.ndarray) -> np.ndarray:
        if self.kind == "direct":
            return outputs
        shares = _softmax(outputs) if self.kind == "competing" else self._sigmoid(outputs)
        return self.low + self.span * shares

    def loss(
        self,
        outputs: np.ndarray,
        rows: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        weights: np.ndarray,
    ) -> tuple[float, np.ndarray]:
        """The weighted loss of the observed entries, and its gradient in `outputs`."""
        if self.kind == "competing":
            gradient = _softmax(outputs)
            shares = gradient[rows, actions].astype(float)
            losses, slopes = self._deviance(shares, rewards)
            pull = weights * slopes * shares
            gradient *= -np.bincount(rows, pull, len(outputs)).astype(outputs.dtype)[:, None]
            gradient[rows, actions] += pull
            return float(weights @ losses), gradient
        observed = outputs[rows, actions].astype(float)
        if self.kind == "direct":
            slopes = observed - rewards
            losses = slopes**2 / 2
        else:
            shares = self._sigmoid(observed)
            losses, slopes = self._deviance(shares, rewards)
            # In these units the loss is the direct one near the mean, so penalties carry over.
            unit = self.span**2 * (self._steepness / self.span + self.noise)
            losses, slopes = unit * losses, unit * slopes * shares * (1 - shares) / self._steepness
        gradient = np.zeros_like(outputs)
        gradient[rows, actions] = weights * slopes
        return float(weights @ losses), gradient

    def curvature(self, outputs: np.ndarray, cells: PooledRounds) -> np.ndarray:
        """The expected second derivative of the loss in each output. Not for "bounded"."""
        rows, actions = cells.context, cells.action
        if self.kind == "direct":
            curvature = np.zeros_like(outputs)
            curvature[rows, actions] = cells.weight
            return curvature
        curvature = _softmax(outputs)
        shares = curvature[rows, actions]
        information = cells.weight * shares**2 / (shares * (1 - shares) + self.noise)
        curvature *= curvature * np.bincount(rows, information).astype(outputs.dtype)[:, None]
        curvature[rows, actions] += information * (1 - 2 * shares)
        return curvature

    @property
    def _steepness(self) -> float:
        """The slope of an unscaled sigmoid link where the mean reward is 0."""
        return -self.low * (self.low + self.span) / self.span

    def _sigmoid(self, outputs: np.ndarray) -> np.ndarray:
        logits = outputs / self._steepness + float(np.log(-self.low / (self.low + self.span)))
        return 1 / (1 + np.exp(-np.clip(logits, -_MAX_LOGIT, _MAX_LOGIT)))

    def _deviance(self, shares: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The quasi-likelihood for the variance `p(1-p) + noise`, and its slope in p.

        It is the cross-entropy without noise and tends to the squared error with much.
        """
        margin = np.sqrt(self.noise + 0.25) - 0.5
        target = (rewards - self.low) / self.span
        above, below = shares + margin, 1 + margin - shares
        likelihood = (target + margin) * np.log(above) + (1 + margin - target) * np.log(below)
        return -likelihood / (1 + 2 * margin), (shares - target) / (above * below)


def _softmax(outputs: np.ndarray) -> np.ndarray:
    shares = outputs.T.copy()  # reductions along short rows are slow
    shares -= shares.max(axis=0)
    np.exp(np.maximum(shares, -_MAX_LOGIT, out=shares), out=shares)
    shares /= shares.sum(axis=0)
    return shares.T


def bounded_link(rewards: np.ndarray) -> Link:
    """The bounded link over the range of `rewards`, which are standardised and not constant."""
    link = Link("bounded", float(rewards.min()), float(np.ptp(rewards)))
    return _with_noise(link, np.zeros(1), 1.0)


def competing_link(predicted: np.ndarray, observed: np.ndarray, variance: float) -> Link:
    """A first guess at the competing link, from what another model's extremes really paid."""
    ranked = observed[np.argsort(predicted, kind="stable")]
    tenth = max(1, len(ranked) // 10)
    low, high = float(ranked[:tenth].mean()), float(ranked[-tenth:].mean())
    return _with_noise(Link("competing", low, max(high - low, 0.1)), predicted, variance)


def recalibrated(
    link: Link, predicted: np.ndarray, observed: np.ndarray, weights: np.ndarray, variance: float
) -> Link:
    """Move a competing link's range to where held-out rewards say that it lies."""
    shares = (predicted - link.low) / link.span
    root = np.sqrt(weights)
    design = np.column_stack([root, root * shares])
    ridge = variance / (_RANGE_DOUBT * link.span) ** 2 + 1e-6
    step = np.linalg.solve(
        design.T @ design + ridge * np.eye(2), design.T @ (root * (observed - predicted))
    )
    moved = replace(link, low=link.low + float(step[0]), span=max(link.span + float(step[1]), 0.1))
    return _with_noise(moved, moved.low + moved.span * shares, variance)


def _with_noise(link: Link, predicted: np.ndarray, variance: float) -> Link:
    shares = np.clip((predicted - link.low) / link.span, 0.0, 1.0)
    binomial = float((shares * (1 - shares)).mean())
    return replace(link, noise=max(variance / link.span**2 - binomial, 0.0) + 0.2 * binomial + 2e-3)
