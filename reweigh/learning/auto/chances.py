"""How often the logger played each action at each context."""

import numpy as np
from scipy.sparse import csr_array

from reweigh.learning.auto.pooled_rounds import BLOCK, PooledRounds, evenly
from reweigh.models.basis import Basis

_SAMPLE = 2**24  # numbers in the matrix of a regression


def logger_chances(
    cells: PooledRounds, basis: Basis, probabilities: np.ndarray | None
) -> np.ndarray:
    """The mean of the log's `probabilities` at each context.

    Without them it is a ridge regression of the actions on `basis`. That serves only to tell the
    level of the reward from the effects of actions, and is never used as a propensity.
    """
    if probabilities is not None:
        row, cell, _ = cells.rounds
        context = cells.context[cell]
        shares = 1 / np.bincount(context)[context]
        shape = len(cells.features), len(probabilities)
        return (csr_array((shares, (context, row)), shape) @ probabilities).astype(np.float32)
    some = cells.take(evenly(0, len(cells.features), _SAMPLE // max(basis.width, cells.n_actions)))
    played = np.zeros((len(some.features), cells.n_actions), np.float32)
    played[some.context, some.action] = some.count
    played /= played.sum(axis=1, keepdims=True)
    design = basis.expand(some.features, np.float32)
    centre, usual = design.mean(axis=0), played.mean(axis=0)
    design -= centre
    gram = design.T @ design + (10 * basis.width + 0.01 * len(design)) * np.eye(basis.width)
    slopes = np.linalg.solve(gram, design.T @ played)
    chances = np.empty((len(cells.features), cells.n_actions), np.float32)
    for first in range(0, len(chances), BLOCK):
        inputs = basis.expand(cells.features[first : first + BLOCK])
        chances[first : first + BLOCK] = np.maximum(usual + (inputs - centre) @ slopes, usual / 10)
    return chances / chances.sum(axis=1, keepdims=True)
