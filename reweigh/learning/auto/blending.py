"""Which candidates to keep, and with what weights."""

import numpy as np

from reweigh.learning.auto.holdout import Holdout, Tuned
from reweigh.learning.auto.stack import steady_blend

_SIMPLE = "constant", "linear", "sparse"
_CLEAR = 1.5  # standard errors; a blend always looks a little better on the rounds that chose it


def choose_blend(
    candidates: list[Tuned],
    holdout: Holdout,
    chances: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """A weight for each candidate. `chances` are the logger's, at the later contexts.

    Flexible models are kept only if they predict the rewards clearly better than the simple ones,
    and the differences between actions too. A better level alone would bring only noise.
    """
    means = np.array([each.means for each in candidates])
    simple = np.array([each.kind in _SIMPLE for each in candidates])

    def blend(means: np.ndarray, among: np.ndarray) -> np.ndarray:
        weights = np.zeros(len(means))
        errors = np.column_stack([holdout.errors(each) for each in means[among]])
        weights[among] = steady_blend(errors, holdout.weights, rng)
        return weights

    def ahead(means: np.ndarray, weights: np.ndarray, over: np.ndarray) -> bool:
        return holdout.lead(np.tensordot(weights, means, 1), np.tensordot(over, means, 1)) > _CLEAR

    everyone = np.ones_like(simple)
    full = blend(means, everyone)
    if chances is None:  # the actions compete, and there is no level
        return full
    plain = blend(means, simple)
    if not ahead(means, full, plain):
        return plain
    levels = (means * chances).sum(axis=2, keepdims=True)
    relevelled = means - levels + np.tensordot(full, levels, 1)
    sharp = blend(relevelled, everyone)
    return (full + sharp) / 2 if ahead(relevelled, sharp, plain) else plain
