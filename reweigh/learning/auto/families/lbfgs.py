"""Limited-memory BFGS. On thousands of parameters, scipy's costs more a step than our losses do."""

from collections import deque
from collections.abc import Callable

import numpy as np

from reweigh.learning.auto.workers import check_time

_MEMORY = 6
_HALVINGS = 12


def minimise(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    steps: int,
    tolerance: float,
) -> np.ndarray:
    """Descend until a step gains less than `tolerance`. The curvature should be about 1."""
    point, (value, slope) = start, objective(start)
    history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_MEMORY)
    scale = 0.5
    for _ in range(steps):
        check_time()
        step, shares = -slope, []
        for moved, change, bend in reversed(history):
            shares.append(moved @ step / bend)
            step -= shares[-1] * change
        step *= scale
        for (moved, change, bend), share in zip(history, reversed(shares), strict=True):
            step += (share - change @ step / bend) * moved
        for _ in range(_HALVINGS):
            new_value, new_slope = objective(point + step)
            if new_value <= value + 1e-4 * (slope @ step):
                break
            step *= 0.3
        else:
            break
        change, gain = new_slope - slope, value - new_value
        if (bend := float(step @ change)) > 1e-12:
            history.append((step, change, bend))
            scale = bend / float(change @ change)
        point, value, slope = point + step, new_value, new_slope
        if gain < tolerance:
            break
    return point
