"""Weights h_t that favour the rounds in which the logger explored where the policy goes."""

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.data.log import BanditLog, rounds_of
from reweigh.evaluation.diagnostics._exploration import gammas

_MEMORY = 0.05  # share of the rounds so far over which the variance is averaged
_LEAST_MEMORY = 5.0
_FASTEST_DECAY = 0.7
_VISIBLE_WEIGHT = 1e4
_WINDOW = 500  # rounds, at most, on which the floor is read


def floor_decay(log: BanditLog) -> float:
    """β of the logger's least probability, taken to fall like t^-β from a tenth of the log on."""
    size = min(len(log) // 20, _WINDOW)
    if not size:
        return 0.0
    early, late = (
        np.median(gammas(rounds_of(log[stop - size : stop]), log.n_actions).clip(max=1e100))
        for stop in (len(log) // 10 + size // 2, len(log))
    )
    return float(np.clip(np.log10(late / early), 0, _FASTEST_DECAY))


class TimeWeights:
    """Given `decay`, each weight is fixed before its round, and Σ h²v comes to 1.

    v_t is the recent mean of E[w²]. A round spends the share of what is left of that budget which
    it would get if 1/v went on decaying as it has so far or, with the chance 1 - 1/v, as fast as
    the logger's floor does (`decay`). So a steady logger gives equal weights, and one that starves
    the policy gives h ∝ 1/v, which has the least variance. This is the two-point stick-breaking of
    Hadad et al. (2021). With no `horizon`, h²v is constant.
    """

    def __init__(self, horizon: int | None, decay: float = 0.0) -> None:
        self._horizon, self._decay = horizon or 0, decay
        self._state = np.array([0.0, 0.0, 0.0, 1.0, 0.0])

    def next(self, policy: np.ndarray, logger: np.ndarray, may_change: np.ndarray) -> np.ndarray:
        return _weights(self._state, policy, logger, may_change, self._horizon, self._decay)


@compiled(error_model="numpy")
def _weights(
    state: np.ndarray,
    policy: np.ndarray,
    logger: np.ndarray,
    may_change: np.ndarray,
    horizon: int,
    decay: float,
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
                share = _share(seen, horizon, power)
                if 1 - decay < power:
                    share = precision * share + (1 - precision) * _share(seen, horizon, 1 - decay)
                share *= budget
            weight = np.sqrt(share * precision)
        weights[t] = weight
        budget = max(budget - weight * weight / precision, 0.0)
        variance += (second_moment - variance) / max(_MEMORY * seen, _LEAST_MEMORY)
    state[0], state[1], state[2] = seen, variance, mean_precision
    state[3], state[4] = budget, weight
    return weights


@compiled(error_model="numpy")
def _share(t: float, horizon: int, power: float) -> float:
    """Round t's share of the sum of s^(power - 1) from t to the horizon."""
    return 1 / (1 + t * ((horizon / t) ** power - 1) / power)
