"""Ways to explore: from what a model expects of one round's actions to a distribution g_t.

A strategy is a named tuple of its settings, so that compiled code can take it. Its method fills
`out`, may use `work` as it likes, and runs alike for every model and in `collect`'s own loop.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numba.extending import overload

from reweigh._support.compiling import jitable
from reweigh.agents._best_chance import best_of_betas, best_of_normals, greedy_action
from reweigh.models.forecast import Forecast

AS_JITABLE = {
    "strict": False,
    "jit_options": {"error_model": "numpy", "_nrt": False, "forceinline": True},
}
_EVEN, _MOST_FLOORS = 4.0, 4.0


class Evenly(NamedTuple):
    def probabilities(
        self, _: object, t: int, allowed: np.ndarray, out: np.ndarray, work: np.ndarray
    ) -> None:
        share = 1 / _count(allowed)
        for action in range(len(allowed)):
            out[action] = share * allowed[action]


class DecayingEpsilon(NamedTuple):
    """The highest mean, but for a share epsilon·t^-decay."""

    epsilon: float
    decay: float

    def probabilities(
        self, forecast: Forecast, t: int, allowed: np.ndarray, out: np.ndarray, work: np.ndarray
    ) -> None:
        _epsilon_greedy(forecast.means, self.epsilon * t**-self.decay, allowed, out)


class UpperBound(NamedTuple):
    alpha: float
    floor: float
    floor_decay: float

    def probabilities(
        self, forecast: Forecast, t: int, allowed: np.ndarray, out: np.ndarray, work: np.ndarray
    ) -> None:
        _epsilon_greedy(_upper_bounds(forecast, self.alpha, work[0]), 0.0, allowed, out)
        _mix_uniform(self.floor * t**-self.floor_decay, allowed, out)


class InverseGaps(NamedTuple):
    gamma: float
    is_relative: bool  # whether gamma is in units of √K over the noise
    floor: float
    floor_decay: float

    def probabilities(
        self, forecast: Forecast, t: int, allowed: np.ndarray, out: np.ndarray, work: np.ndarray
    ) -> None:
        gamma = _over_noise(self.gamma, forecast, allowed) if self.is_relative else self.gamma
        _inverse_gaps(forecast.means, gamma * np.sqrt(t), allowed, out)
        _mix_uniform(self.floor * t**-self.floor_decay, allowed, out)


class OptimisticGaps(NamedTuple):
    """Inverse gaps between upper bounds, with a relative gamma."""

    gamma: float
    alpha: float
    floor: float
    floor_decay: float

    def probabilities(
        self, forecast: Forecast, t: int, allowed: np.ndarray, out: np.ndarray, work: np.ndarray
    ) -> None:
        bounds = _upper_bounds(forecast, self.alpha, work[0])
        _inverse_gaps(bounds, _over_noise(self.gamma, forecast, allowed) * np.sqrt(t), allowed, out)
        # Where rewards hardly vary, exploring is cheap, and nothing else would find a rare prize.
        floor = self.floor * min(max(forecast.evenness / _EVEN, 1.0), _MOST_FLOORS)
        _mix_uniform(min(floor * t**-self.floor_decay, 1.0), allowed, out)


class NormalSampling(NamedTuple):
    """Each action's chance of being the best, under the forecast's posterior."""

    floor: float
    floor_decay: float

    def probabilities(
        self, forecast: Forecast, t: int, allowed: np.ndarray, out: np.ndarray, work: np.ndarray
    ) -> None:
        best_of_normals(forecast.centres, forecast.deviations, allowed, out, work)
        _mix_uniform(self.floor * t**-self.floor_decay, allowed, out)


class BetaSampling(NamedTuple):
    """The same, given each action's successes and failures."""

    floor: float
    floor_decay: float

    def probabilities(
        self, counts: np.ndarray, t: int, allowed: np.ndarray, out: np.ndarray, work: np.ndarray
    ) -> None:
        best_of_betas(counts[:, 0], counts[:, 1], allowed, out, work)
        _mix_uniform(self.floor * t**-self.floor_decay, allowed, out)


Strategy: TypeAlias = (
    Evenly
    | DecayingEpsilon
    | UpperBound
    | InverseGaps
    | OptimisticGaps
    | NormalSampling
    | BetaSampling
)


def explore(strategy: Strategy, *arguments: object) -> None:
    """`strategy.probabilities(...)` in compiled code, which cannot call a tuple's methods."""
    raise NotImplementedError("only compiled code can call this")


overload(explore, **AS_JITABLE)(lambda strategy, *_: strategy.instance_class.probabilities)


@jitable
def _count(allowed: np.ndarray) -> int:
    count = 0
    for is_allowed in allowed:
        count += is_allowed
    return count


@jitable
def _upper_bounds(forecast: Forecast, alpha: float, bounds: np.ndarray) -> np.ndarray:
    for action in range(len(forecast.centres)):
        bounds[action] = forecast.centres[action] + alpha * forecast.deviations[action]
    return bounds


@jitable
def _over_noise(gamma: float, forecast: Forecast, allowed: np.ndarray) -> float:
    return gamma * np.sqrt(_count(allowed)) / forecast.noise if forecast.noise > 0 else 0.0


@jitable
def _epsilon_greedy(values: np.ndarray, rate: float, allowed: np.ndarray, out: np.ndarray) -> None:
    """1 - ε for the greedy action and equal shares of ε for the others, with ε ≤ (K-1)/K."""
    count = _count(allowed)
    epsilon = min(rate, (count - 1) / count)
    best = greedy_action(values, allowed)
    share = epsilon / max(count - 1, 1)
    for action in range(len(allowed)):
        out[action] = share if allowed[action] else 0.0
    # Rounding must not leave the greedy action less likely than another.
    out[best] = max(1 - epsilon, share)


@jitable
def _inverse_gaps(values: np.ndarray, gamma: float, allowed: np.ndarray, out: np.ndarray) -> None:
    """1 / (K + γ·gap) for each action but the greedy one, which gets the rest."""
    count = _count(allowed)
    best = greedy_action(values, allowed)
    rest = 1.0
    for action in range(len(allowed)):
        explored = allowed[action] and action != best
        out[action] = 1 / (count + gamma * (values[best] - values[action])) if explored else 0.0
        rest -= out[action]
    out[best] = rest


@jitable
def _mix_uniform(weight: float, allowed: np.ndarray, out: np.ndarray) -> None:
    """Move `weight` of the distribution in `out` to the uniform one over the allowed actions."""
    share = weight / _count(allowed)
    for action in range(len(allowed)):
        out[action] = min((1 - weight) * out[action] + share, 1.0) if allowed[action] else 0.0
