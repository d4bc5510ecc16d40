"""The probability that each of several independent posteriors gives the largest draw."""

import math
from collections.abc import Callable

import numpy as np

from reweigh._support.compiling import jitable

# Rows of the work array. For each arm: where its mass starts and ends, a step that resolves its
# shape, where the walk has come to, and the parameters of its family.
WORK_ROWS = 8
_LOWER, _UPPER, _STEP, _LOG_CDF, _RISE = range(5)
_MEAN, _SHARPNESS = 5, 6
_A, _B, _OFFSET = 5, 6, 7  # the last is the centre if nearly normal, and else log B(a, b)

_REACH = 4.75  # standard deviations; a normal has 1e-6 beyond
_NORMAL_STEP, _BETA_STEP = 0.25, 0.2  # standard deviations
_NEARLY_NORMAL = 30  # from here Paulson's approximation is within 2e-4 of a Beta's cdf
_PER_UNIT, _TABLE_REACH = 64, 8
_NORMAL_LOG_CDF = np.log(
    [
        math.erfc(-index / _PER_UNIT / math.sqrt(2)) / 2
        for index in range(-_TABLE_REACH * _PER_UNIT, _TABLE_REACH * _PER_UNIT + 2)
    ]
)


@jitable
def _normal_log_cdf(z: float) -> float:
    position = (min(z, _TABLE_REACH) + _TABLE_REACH) * _PER_UNIT
    if not position > 0:
        return _NORMAL_LOG_CDF[0]
    index = int(position)
    below = _NORMAL_LOG_CDF[index]
    return below + (position - index) * (_NORMAL_LOG_CDF[index + 1] - below)


def _integrator(log_cdf: Callable[..., float]) -> Callable[..., None]:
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
                z = max(z, work[_LOWER, arm])
            else:
                work[_UPPER, arm] = -np.inf
        log_maximum = 0.0
        for arm in range(arms):
            out[arm] = 0.0
            if work[_UPPER, arm] > z:
                work[_LOG_CDF, arm] = log_cdf(work, arm, z)
                log_maximum += work[_LOG_CDF, arm]
        maximum, total = math.exp(log_maximum), 0.0
        while True:
            step, in_play, last = np.inf, 0, 0
            for arm in range(arms):
                if work[_UPPER, arm] > z:
                    step, in_play, last = min(step, work[_STEP, arm]), in_play + 1, arm
            if in_play == 1:
                out[last] += 1 - maximum
                total += 1 - maximum
            if in_play <= 1 or maximum > 1 - 1e-7 or not z + step > z:
                break
            rise = 0.0
            for arm in range(arms):
                work[_RISE, arm] = 0.0
                if work[_UPPER, arm] > z:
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


@jitable
def _gaussian_log_cdf(work: np.ndarray, arm: int, z: float) -> float:
    return _normal_log_cdf((z - work[_MEAN, arm]) * work[_SHARPNESS, arm])


@jitable
def _continued_fraction(a: float, b: float, x: float) -> float:
    """The incomplete beta function's, by Lentz's method; quick for x below the mean."""
    c, d = 1.0, 1 / (1 - (a + b) * x / (a + 1))
    value = d
    for m in range(1, 1000):
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        for term in (even, odd):
            c, d = 1 + term / c, 1 / (1 + term * d)
            value *= c * d
        if abs(c * d - 1) < 1e-8:
            break
    return value


@jitable
def _beta_log_cdf(work: np.ndarray, arm: int, log_odds: float) -> float:
    a, b = work[_A, arm], work[_B, arm]
    if min(a, b) >= _NEARLY_NORMAL:
        root = math.exp(min(log_odds - work[_OFFSET, arm], 100.0) / 3)
        shift_a, shift_b = 1 / (9 * a), 1 / (9 * b)
        spread = math.sqrt(shift_a + shift_b * root * root)
        return _normal_log_cdf(((1 - shift_b) * root - 1 + shift_a) / spread)
    log_x = min(log_odds, 0.0) - math.log1p(math.exp(-abs(log_odds)))
    log_rest = log_x - log_odds
    log_density = a * log_x + b * log_rest - work[_OFFSET, arm]
    if math.exp(log_x) < (a + 1) / (a + b + 2):
        return log_density + math.log(_continued_fraction(a, b, math.exp(log_x)) / a)
    return math.log1p(-math.exp(log_density) * _continued_fraction(b, a, math.exp(log_rest)) / b)


_integrate_normals, _integrate_betas = _integrator(_gaussian_log_cdf), _integrator(_beta_log_cdf)


@jitable
def greedy_action(values: np.ndarray, allowed: np.ndarray) -> int:
    best = -1
    for action in range(len(allowed)):
        if allowed[action] and (best < 0 or values[action] > values[best]):
            best = action
    return best


@jitable
def best_of_normals(
    means: np.ndarray, widths: np.ndarray, allowed: np.ndarray, out: np.ndarray, work: np.ndarray
) -> None:
    # Centring and a least width keep every step above rounding error.
    top, widest = means[greedy_action(means, allowed)], widths[greedy_action(widths, allowed)]
    for arm in range(len(allowed)):
        mean, width = means[arm] - top, max(widths[arm], 1e-9 * widest)
        work[_MEAN, arm], work[_SHARPNESS, arm] = mean, 1 / width
        work[_LOWER, arm], work[_UPPER, arm] = mean - _REACH * width, mean + _REACH * width
        work[_STEP, arm] = _NORMAL_STEP * width
    _integrate_normals(work, allowed, out)


@jitable
def best_of_betas(
    wins: np.ndarray, losses: np.ndarray, allowed: np.ndarray, out: np.ndarray, work: np.ndarray
) -> None:
    # On the log-odds scale every Beta is one smooth hump, with tails that fall as e^-a|z|, e^-b|z|.
    for arm in range(len(allowed)):
        a, b = wins[arm], losses[arm]
        centre, width = math.log(a / b), math.sqrt(1 / a + 1 / b)
        work[_LOWER, arm] = centre - _REACH * width - 9 / a
        work[_UPPER, arm] = centre + _REACH * width + 9 / b
        work[_STEP, arm] = _BETA_STEP * min(width, 1.0)
        work[_A, arm], work[_B, arm], work[_OFFSET, arm] = a, b, centre
        if min(a, b) < _NEARLY_NORMAL:
            work[_OFFSET, arm] = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    _integrate_betas(work, allowed, out)
