"""How far a mean can move before the log becomes too unlikely: empirical likelihood."""

import math

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.evaluation.estimators._moments import quantile


def reach(errors: np.ndarray, unseen: np.ndarray, alpha: float) -> float:
    """How far below its estimate the truth may lie.

    `errors` are the groups' terms z, which sum to 0. Each row of `unseen` holds the expected
    count ν of some plays, and the loss L if all of them had the worst reward. The result is

        min over λ of [c - Σ ln(1 + λz) + Σ max(λL - ν, 0)] / λ
    """
    unseen = unseen[unseen[:, 1] > 0]
    scale = float(
        np.abs(errors).max() + (unseen[:, 1] / np.maximum(unseen[:, 0], 1)).max(initial=0)
    )
    if not scale:
        return 0.0
    errors, unseen = errors / scale, unseen / [1, scale]
    threshold = _threshold(errors, unseen, alpha)
    return scale * _least_bound(errors, unseen, threshold) if threshold < math.inf else math.inf


def _threshold(errors: np.ndarray, unseen: np.ndarray, alpha: float) -> float:
    """c goes from the normal limit's z²/2 to ln(2/α), which is exact when no event was seen."""
    sizes = unseen[:, 1] / np.maximum(unseen[:, 0], 1e-30)
    order = np.argsort(-sizes)
    expected = sizes[order][unseen[order, 0].cumsum() >= 1][:1]  # the worst play that is likely
    squares = errors * errors
    fourth = max(squares @ squares, (expected**4).sum())
    events = squares.sum() ** 2 / fourth if fourth else 0.0  # for clicks, their number
    normal = quantile(math.inf, alpha) ** 2 / 2
    threshold = normal + (math.log(2 / alpha) - normal) / (1 + events)
    return threshold * quantile(len(errors), alpha) ** 2 / 2 / normal


@compiled(error_model="numpy", fastmath={"reassoc"})
def _least_bound(errors: np.ndarray, unseen: np.ndarray, threshold: float) -> float:
    """By bisection of ln λ: the bound falls while the likelihood given up is below c."""
    low, high, least = -25.0, 25.0, np.inf
    if errors.min() < 0:
        high = min(high, -np.log(-errors.min()))
    for _ in range(22):
        stake = np.exp((low + high) / 2)
        curvature = given_up = 0.0
        for error in errors:
            x = stake * error
            small = abs(x) < 0.03
            gap = x * x * (1 / 2 - x * (1 / 3 - x / 4)) if small else x - np.log1p(x)
            curvature += gap
            given_up += x * x / (1 + x) - gap
        for row in range(len(unseen)):
            excess = stake * unseen[row, 1] - unseen[row, 0]
            if excess > 0:
                curvature += excess
                given_up += unseen[row, 0]
        least = min(least, (threshold + curvature) / stake)
        low, high = (np.log(stake), high) if given_up < threshold else (low, np.log(stake))
    return least
