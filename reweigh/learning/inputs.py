"""What every learner asks of its scores, and what it does where they say nothing."""

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.validation import as_floats, as_mask, refuse_rows


def checked_scores(
    scores: ArrayLike, rows: int, mask: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Scores with 0 for forbidden actions, and the mask, or None if it forbids nothing."""
    matrix = as_floats("scores", scores)
    if matrix.ndim != 2 or len(matrix) != rows or not matrix.shape[1]:
        raise ValueError(
            f"scores must have shape ({rows}, K), a row a context and a column an action, "
            f"not {matrix.shape}"
        )
    if not rows:
        raise ValueError("there are no rows to learn from")
    allowed = as_mask(mask, *matrix.shape)
    if allowed is None or allowed.all():
        allowed = None
    else:
        matrix = np.where(allowed, matrix, 0.0)
    if not (finite := np.isfinite(matrix)).all():
        refuse_rows(
            ~finite.all(axis=1),
            lambda row: f"the score in column {finite[row].argmin()} is not a finite number",
        )
    return matrix, allowed


def advantages(scores: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    """Each allowed action's score above its row's mean, and 0 for the others.

    A shift of a row moves every policy's total alike, so it changes no learner's problem.
    """
    if allowed is None:
        allowed = np.ones(scores.shape, bool)
    # From the row's best first, so that equal scores give exact zeros.
    losses = (scores - np.where(allowed, scores, -np.inf).max(axis=1, keepdims=True)) * allowed
    return (
        losses - losses.sum(axis=1, keepdims=True) / allowed.sum(axis=1, keepdims=True)
    ) * allowed


def overall_ranking(scores: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    """Actions from best to worst by mean advantage where allowed; those never allowed come last."""
    if allowed is None:
        return np.argsort(-scores.sum(axis=0), kind="stable")
    rows = allowed.sum(axis=0)
    means = advantages(scores, allowed).sum(axis=0) / np.maximum(rows, 1)
    return np.argsort(np.where(rows > 0, -means, np.inf), kind="stable")


def require_width(features: np.ndarray, width: int) -> None:
    if features.shape[1] != width:
        raise ValueError(
            f"the policy takes {width} features a row, but the contexts have shape {features.shape}"
        )
