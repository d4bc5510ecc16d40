"""Weights h_t that favour the rounds in which the logger explored where the policy goes."""

import numpy as np

from reweigh._support.compiling import compiled

_MEMORY = 0.05  # share of the rounds so far over which the variance is averaged
_LEAST_MEMORY = 5.0
_FASTEST_DECAY = 0.7
_VISIBLE_WEIGHT = 1e4


class TimeWeights:
    """Each weight is fixed before its round, and Σ h²v comes to 1 whatever the logger does.

    v_t is the recent mean of E[w²]. A round spends the share of what is left of that budget
    which it would get if 1/v went on decaying as it has so far. So a steady logger gives equal
    weights, and one that starves the policy gives h ∝ 1/v, which has the least variance. This is
    the stick-breaking of Hadad et al. (2021), with the decay estimated. With no `horizon`, h²v is
    constant.
    """

    def __init__(self, horizon: int | None) -> None:
        self._horizon = horizon or 0
        self._state = np.array([0.0, 0.0, 0.0, 1.0, 0.0])

    def next(self, policy: np.ndarray, logger: np.ndarray, may_change: np.ndarray) -> np.ndarray:
        return _weights(self._state, policy, logger, may_change, self._horizon)


@compiled(error_model="numpy")
def _weights(
    state: np.ndarray, policy: np.ndarray, logger: np.ndarray, may_change: np.ndarray, horizon: int
) -> np.ndarray:
    weights = np.empty(len(logger))
    seen, variance, mean_precision = state[0], state[1], state[2]
    budget, weight = state[3], state[4]
    step = int(len(policy) > 1)
    for t in range(len(weights)):
        # An action too rare ever to be drawn harms an estimate by its absence, not by its weight.
        floor, second_moment = 1 / (_VISIBLE_WEIGHT + seen), 0.0
        for action in range(logger.shape[1]):
            second_moment += policy[t * step, action] ** 2 / max(logger[t, action], floor)
        # Looking at round t's own context would bias the estimate, so only the first does.
        variance = variance if seen else second_moment
        seen += 1
        precision = 1 / max(variance, 1.0)
        mean_precision += (precision - mean_precision) / seen
        if may_change[t]:
            share = 1.0
            if horizon:
                # If 1/v falls like t^-β, it stands at 1 - β times its mean so far.
                power = min(max(precision / mean_precision, 1 - _FASTEST_DECAY), 1.0)
                share = budget / (1 + seen * ((horizon / seen) ** power - 1) / power)
            weight = np.sqrt(share * precision)
        weights[t] = weight
        budget = max(budget - weight * weight / precision, 0.0)
        variance += (second_moment - variance) / max(_MEMORY * seen, _LEAST_MEMORY)
    state[0], state[1], state[2] = seen, variance, mean_precision
    state[3], state[4] = budget, weight
    return weights
