"""Weights for a blend of reward models, from their held-out errors: a column for each model."""

from __future__ import annotations

import numpy as np
from scipy.optimize import nnls

_MIN_WEIGHT = 0.04  # a member below this costs more to store and run than it adds
_CHUNKS, _RESAMPLES = 64, 40


def best_blend(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The convex combination with the least weighted squared error."""
    return _pruned(_on_simplex(_gram(errors, weights)))


def steady_blend(errors: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The best blend averaged over resamples, so that models in a near tie share the weight."""
    chunks = np.array_split(np.arange(len(errors)), min(_CHUNKS, len(errors)))
    grams = np.array([_gram(errors[chunk], weights[chunk]) for chunk in chunks])
    resampled = np.tensordot(rng.gamma(1 / 3, size=(_RESAMPLES, len(grams))), grams, 1)
    return _pruned(np.mean([_on_simplex(gram) for gram in resampled], axis=0))


def standard_gain(old: np.ndarray, new: np.ndarray, weights: np.ndarray) -> float:
    """How far the weighted squared error falls from `old` to `new`, in standard errors."""
    gains = old**2 - new**2
    seen = np.linalg.norm(weights * (gains - np.average(gains, weights=weights)))
    # With rare rewards, the rounds that would show the variance may not have come.
    expected = 2 * np.linalg.norm(weights * (old - new)) * np.sqrt(np.mean(new**2))
    return float(weights @ gains / max(seen, expected, 1e-12))


def _gram(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return errors.T @ (errors * weights[:, None])


def _on_simplex(gram: np.ndarray) -> np.ndarray:
    """Minimise b·gram·b over distributions b.

    Adding 1 to every entry changes nothing there, and makes the solution proportional to that of
    a non-negative least squares problem.
    """
    gram = gram / max(gram.diagonal().min(), 1e-12)
    root = np.linalg.cholesky(gram + 1 + 1e-8 * np.diag(1 + gram.diagonal()))
    blend = nnls(root.T, np.linalg.solve(root, np.ones(len(gram))))[0]
    return blend / blend.sum()


def _pruned(blend: np.ndarray) -> np.ndarray:
    kept = np.where(blend < _MIN_WEIGHT, 0.0, blend)
    return kept / kept.sum()
