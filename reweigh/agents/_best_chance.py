"""The probability that each of several independent posteriors gives the largest draw."""

import math
from collections.abc import Callable

import numpy as np

from reweigh._support.compiling import jitable

# Rows of the work array. For each arm: where its mass starts and ends, a step that resolves its
# shape, and three parameters for `log_cdf`.
LOWER, UPPER, STEP, FIRST, SECOND, THIRD = range(6)
_LOG_CDF, _RISE = 6, 7

REACH = 4.75  # standard deviations; a normal has 1e-6 beyond
_PER_UNIT, _TABLE_REACH = 64, 8
_NORMAL_LOG_CDF = np.log(
    [
        math.erfc(-index / _PER_UNIT / math.sqrt(2)) / 2
        for index in range(-_TABLE_REACH * _PER_UNIT, _TABLE_REACH * _PER_UNIT + 2)
    ]
)


@jitable
def normal_log_cdf(z: float) -> float:
    position = (min(z, _TABLE_REACH) + _TABLE_REACH) * _PER_UNIT
    if not position > 0:
        return _NORMAL_LOG_CDF[0]
    index = int(position)
    below = _NORMAL_LOG_CDF[index]
    return below + (position - index) * (_NORMAL_LOG_CDF[index + 1] - below)


def integrator(log_cdf: Callable[..., float]) -> Callable[..., None]:
    """Make `best_chances(work, allowed, out)` for a family's `log_cdf(work, arm, z)`.

    It walks up the cdf of the maximum, M = ΠF_a. Since dM = M·Σ d(log F_a), each rise of M is
    shared among the arms in proportion to the rise of their log F. Each step is the finest that
    any arm still in play needs, so very unequal widths cost no accuracy, and the work is linear
    in the number of arms.
    """

    @jitable
    def best_chances(work: np.ndarray, allowed: np.ndarray, out: np.ndarray) -> None:
        arms = len(allowed)
        z = -np.inf
        for arm in range(arms):
            if allowed[arm]:
                z = max(z, work[LOWER, arm])
            else:
                work[UPPER, arm] = -np.inf
        log_maximum = 0.0
        for arm in range(arms):
            out[arm] = 0.0
            if work[UPPER, arm] > z:
                work[_LOG_CDF, arm] = log_cdf(work, arm, z)
                log_maximum += work[_LOG_CDF, arm]
        maximum, total = math.exp(log_maximum), 0.0
        while True:
            step, in_play, last = np.inf, 0, 0
            for arm in range(arms):
                if work[UPPER, arm] > z:
                    step, in_play, last = min(step, work[STEP, arm]), in_play + 1, arm
            if in_play == 1:
                out[last] += 1 - maximum
                total += 1 - maximum
            if in_play <= 1 or maximum > 1 - 1e-7 or not z + step > z:
                break
            rise = 0.0
            for arm in range(arms):
                work[_RISE, arm] = 0.0
                if work[UPPER, arm] > z:
                    work[_RISE, arm] = max(log_cdf(work, arm, z + step) - work[_LOG_CDF, arm], 0.0)
                    work[_LOG_CDF, arm] += work[_RISE, arm]
                    rise += work[_RISE, arm]
            z += step
            if rise > 0:
                log_maximum += rise
                gain = math.exp(log_maximum) - maximum
                maximum += gain
                total += gain
                for arm in range(arms):
                    out[arm] += gain / rise * work[_RISE, arm]
        for arm in range(arms):
            out[arm] = max(out[arm], 0.0) / total

    # numba links compiled functions by name, and each family needs its own.
    best_chances.__qualname__ += log_cdf.__name__
    return best_chances
