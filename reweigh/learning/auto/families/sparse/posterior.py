"""Posterior means of regression coefficients that are mostly zero, by Gibbs sampling.

A coefficient is zero, or normal at one of several scales. How often each is the case is learned
for each kind of term, so a log with no sign of a kind shrinks all of its terms to nearly nothing.
"""

from typing import NamedTuple

import numpy as np

from reweigh._support.compiling import compiled

# Of a term's contribution, in standard deviations of the noise, in log odds or in log ratios.
_SCALES = np.array([0.03, 0.08, 0.2, 0.6, 3.0])
_SCALE_COUNTS = np.array([0.3, 0.4, 0.25, 0.04, 0.01])  # their prior: one term of a kind in all
_BURN_IN = 0.15


class NormalEquations(NamedTuple):
    """A quadratic log-likelihood, `pull·β - β·gram·β / 2`, for terms of variance 1."""

    gram: np.ndarray
    pull: np.ndarray
    doubt: np.ndarray  # how many times as variable each pull is as the gram says


def posterior_means(
    evidence: NormalEquations,
    start: np.ndarray,
    kinds: np.ndarray,
    totals: np.ndarray,
    sweeps: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """`totals` counts each kind's terms, with those that were screened out and so are zero.

    A kind whose total is 0 has no coefficient that is exactly zero.
    """
    gram, pull, doubt = evidence
    precision = (gram.diagonal() / doubt)[:, None] + _SCALES**-2
    occam = 1 / (_SCALES * np.sqrt(precision))
    state, means = start.copy(), np.zeros(len(pull))
    rest = pull - gram @ state
    counts = np.zeros((len(totals), len(_SCALES)))
    draws = rng.random((sweeps, len(pull))), rng.standard_normal((sweeps, len(pull)))
    for sweep, (uniform, normal) in enumerate(zip(*draws, strict=True)):
        # The zeros' count is large, so its gamma draw is close to its mean.
        zeros = np.maximum(1.5 * totals - counts.sum(axis=1), 1e-100)
        odds = (rng.standard_gamma(counts + _SCALE_COUNTS) + 0.1 * _SCALE_COUNTS) / zeros[:, None]
        if sweep <= _BURN_IN * sweeps:
            means[:], kept = 0.0, sweeps - sweep
        _sweep(
            gram, doubt, precision, occam, kinds, odds, uniform, normal, state, rest, counts, means
        )
    return means / kept


@compiled(nogil=True, fastmath=True, error_model="numpy")
def _sweep(
    gram: np.ndarray,
    doubt: np.ndarray,
    precision: np.ndarray,
    occam: np.ndarray,
    kinds: np.ndarray,
    odds: np.ndarray,
    uniform: np.ndarray,
    normal: np.ndarray,
    state: np.ndarray,
    rest: np.ndarray,
    counts: np.ndarray,
    means: np.ndarray,
) -> None:
    """Draw each coefficient given the others, and add its conditional mean to `means`."""
    scales = odds.shape[1]
    chance = np.empty(scales)
    counts.fill(0)
    for j in range(len(state)):
        pull = (rest[j] + gram[j, j] * state[j]) / doubt[j]
        largest = pull * pull / precision[j, scales - 1] / 2
        total, mean = np.exp(-min(largest, 600.0)), 0.0
        for s in range(scales):
            gain = max(pull * pull / precision[j, s] / 2 - largest, -600.0)
            chance[s] = odds[kinds[j], s] * occam[j, s] * np.exp(gain)
            total += chance[s]
            mean += chance[s] * pull / precision[j, s]
        means[j] += mean / total
        left, drawn = uniform[j] * total, 0.0
        for s in range(scales):
            left -= chance[s]
            if left < 0:
                drawn = pull / precision[j, s] + normal[j] / np.sqrt(precision[j, s])
                counts[kinds[j], s] += 1
                break
        step = drawn - state[j]
        if step != 0:
            state[j] = drawn
            for i in range(len(rest)):
                rest[i] -= gram[j, i] * step
