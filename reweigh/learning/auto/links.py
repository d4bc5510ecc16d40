"""Links: how a model's outputs, one for each action, become mean rewards.

direct     the output is the mean
bounded    each mean is squeezed by itself between the least and the greatest reward
competing  a softmax says which action holds the one prize, so every round informs all of them
logit      the output is the log odds of an event
log        the output is the logarithm of an amount

None assumes anything of the rewards. Each is a guess that held-out rounds accept or reject.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MAX_LOGIT = 20.0  # beyond this float32 gradients turn denormal, and arithmetic slow


@dataclass(frozen=True)
class Link:
    """A link on standardised rewards: the mean is `low + span * share`, but for "direct"."""

    kind: str = "direct"
    low: float = 0.0
    span: float = 1.0
    noise: float = 0.0  # the part of a reward's variance, in spans, that ignores the share
    edges: Sequence[float] = ()  # "competing" cuts the rewards into bins here,
    log_odds: Sequence[float] = ()  # and each bin says this much for its action having the prize

    def means(self, outputs: np.ndarray) -> np.ndarray:
        if self.kind == "direct":
            return outputs
        if self.kind == "competing":
            return self.low + self.span * _softmax(outputs)
        if self.kind == "bounded":
            steepness, intercept = self.sigmoid_scale
            outputs = outputs / steepness + intercept
        outputs = np.minimum(np.maximum(outputs, -MAX_LOGIT), MAX_LOGIT)
        shares = np.exp(outputs) if self.kind == "log" else 1 / (1 + np.exp(-outputs))
        return self.low + self.span * shares

    @property
    def sigmoid_scale(self) -> tuple[float, float]:
        """The divisor and the intercept that make a bounded link the direct one near 0."""
        high = self.low + self.span
        return -self.low * high / self.span, float(np.log(-self.low / high))


def _softmax(outputs: np.ndarray) -> np.ndarray:
    shares = outputs.T.copy()  # reductions along short rows are slow
    shares -= shares.max(axis=0)
    np.exp(np.maximum(shares, -MAX_LOGIT, out=shares), out=shares)
    shares /= shares.sum(axis=0)
    return shares.T


def bounded_link(rewards: np.ndarray) -> Link:
    """The bounded link over the range of `rewards`, which are standardised and not constant."""
    low, span = float(rewards.min()), float(np.ptp(rewards))
    binomial = -low * (low + span) / span**2
    return Link("bounded", low, span, max(1 / span**2 - binomial, 0.0) + 0.2 * binomial + 2e-3)
