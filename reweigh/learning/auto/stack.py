"""Weights for a blend of reward models, from their held-out errors: a column for each model."""

from __future__ import annotations

import numpy as np

from reweigh._support.blending import least_squares_blend

_MIN_WEIGHT = 0.04  # a member below this costs more to store and run than it adds
_CHUNKS, _RESAMPLES = 64, 40


def best_blend(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The convex combination with the least weighted squared error."""
    return _pruned(least_squares_blend(_gram(errors, weights)))


def steady_blend(errors: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The best blend averaged over resamples, so that models in a near tie share the weight."""
    chunks = np.array_split(np.arange(len(errors)), min(_CHUNKS, len(errors)))
    grams = np.array([_gram(errors[chunk], weights[chunk]) for chunk in chunks])
    resampled = np.tensordot(rng.gamma(1 / 3, size=(_RESAMPLES, len(grams))), grams, 1)
    return _pruned(np.mean([least_squares_blend(gram) for gram in resampled], axis=0))


def standard_gain(
    old: np.ndarray, new: np.ndarray, weights: np.ndarray, units: np.ndarray
) -> float:
    """How far the weighted squared error falls from `old` to `new`, in standard errors."""
    gains = old**2 - new**2
    departures = weights * (gains - np.average(gains, weights=weights))
    seen = np.linalg.norm(np.bincount(units - units.min(), departures))
    # With rare rewards, the rounds that would show the variance may not have come.
    expected = 2 * np.linalg.norm(weights * (old - new)) * np.sqrt(np.mean(new**2))
    return float(weights @ gains / max(seen, expected, 1e-12))


def _gram(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return errors.T @ (errors * weights[:, None])


def _pruned(blend: np.ndarray) -> np.ndarray:
    kept = np.where(blend < _MIN_WEIGHT, 0.0, blend)
    return kept / kept.sum()
