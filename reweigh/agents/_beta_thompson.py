import math
from collections.abc import Sequence

import numpy as np

from reweigh._support.compiling import jitable
from reweigh._support.validation import as_vector, real_number
from reweigh.agents._best_chance import (
    FIRST,
    LOWER,
    REACH,
    SECOND,
    STEP,
    THIRD,
    UPPER,
    integrator,
    normal_log_cdf,
)
from reweigh.agents._compiled import CompiledAgent
from reweigh.agents._strategies import floor_settings, mix_uniform
from reweigh.data.kernel import Arithmetic

_STEP = 0.2  # standard deviations of the log-odds
_NEARLY_NORMAL = 30  # from here Paulson's approximation is within 2e-4 of the cdf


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
    a, b = work[FIRST, arm], work[SECOND, arm]
    if min(a, b) >= _NEARLY_NORMAL:
        root = math.exp(min(log_odds - work[THIRD, arm], 100.0) / 3)
        shift_a, shift_b = 1 / (9 * a), 1 / (9 * b)
        spread = math.sqrt(shift_a + shift_b * root * root)
        return normal_log_cdf(((1 - shift_b) * root - 1 + shift_a) / spread)
    log_x = min(log_odds, 0.0) - math.log1p(math.exp(-abs(log_odds)))
    log_rest = log_x - log_odds
    log_density = a * log_x + b * log_rest - work[THIRD, arm]
    if math.exp(log_x) < (a + 1) / (a + b + 2):
        return log_density + math.log(_continued_fraction(a, b, math.exp(log_x)) / a)
    return math.log1p(-math.exp(log_density) * _continued_fraction(b, a, math.exp(log_rest)) / b)


_integrate = integrator(_beta_log_cdf)


@jitable
def _distribution(
    state: np.ndarray,
    settings: np.ndarray,
    t: int,
    context: np.ndarray,
    allowed: np.ndarray,
    out: np.ndarray,
    work: np.ndarray,
) -> None:
    floor, floor_decay = settings[0], settings[1]
    # On the log-odds scale every Beta is one smooth hump, with tails that fall as e^-a|z|, e^-b|z|.
    for arm in range(len(state)):
        a, b = state[arm, 0, 0], state[arm, 0, 1]
        centre, width = math.log(a / b), math.sqrt(1 / a + 1 / b)
        work[LOWER, arm] = centre - REACH * width - 9 / a
        work[UPPER, arm] = centre + REACH * width + 9 / b
        work[STEP, arm] = _STEP * min(width, 1.0)
        work[FIRST, arm], work[SECOND, arm], work[THIRD, arm] = a, b, centre
        if min(a, b) < _NEARLY_NORMAL:
            work[THIRD, arm] = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    _integrate(work, allowed, out)
    mix_uniform(allowed, floor * t**-floor_decay, out)


@jitable
def _learn_counts(
    state: np.ndarray, contexts: np.ndarray, actions: np.ndarray, rewards: np.ndarray
) -> None:
    for row in range(len(actions)):
        state[int(actions[row]), 0, 0] += rewards[row]
        state[int(actions[row]), 0, 1] += 1 - rewards[row]


class BetaThompsonSampling(CompiledAgent):
    """Thompson sampling with a Beta posterior for each action. It ignores the context.

    Rewards must lie in [0, 1]; a fraction counts as that share of a success.

    Args:
        n_actions: The number of actions, K.
        prior: The successes and the failures that each action starts with.
        floor: With `floor_decay`, the share floor·t^-floor_decay of each round that is uniform.
        floor_decay: How fast that share falls.
    """

    _arithmetic = Arithmetic(_distribution, _learn_counts)
    _uses_contexts = False
    reward_range = (0.0, 1.0)

    def __init__(
        self,
        n_actions: int,
        *,
        prior: Sequence[float] = (1.0, 1.0),
        floor: float = 1.0,
        floor_decay: float = 0.5,
    ) -> None:
        counts = as_vector("prior", prior, 2).tolist()
        self.prior = tuple(real_number("each count of the prior", count, 1e-3) for count in counts)
        self.floor, self.floor_decay = floor_settings(floor, floor_decay)
        super().__init__(n_actions, self.floor, self.floor_decay)

    def _new_state(self, n_features: int) -> np.ndarray:
        return np.tile(self.prior, (self.n_actions, 1, 1))
