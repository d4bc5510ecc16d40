"""Exploration as pure functions from values to a distribution, written into `out`."""

import numpy as np

from reweigh._support.compiling import jitable
from reweigh._support.validation import real_number


def floor_settings(floor: float, floor_decay: float) -> tuple[float, float]:
    return real_number("floor", floor, 0, 1), real_number("floor_decay", floor_decay, 0)


@jitable
def count_allowed(allowed: np.ndarray) -> int:
    count = 0
    for is_allowed in allowed:
        count += is_allowed
    return count


@jitable
def greedy_action(values: np.ndarray, allowed: np.ndarray) -> int:
    best = -1
    for action in range(len(allowed)):
        if allowed[action] and (best < 0 or values[action] > values[best]):
            best = action
    return best


@jitable
def epsilon_greedy(values: np.ndarray, allowed: np.ndarray, rate: float, out: np.ndarray) -> None:
    """1 - ε for the greedy action and equal shares of ε for the others, with ε ≤ (K-1)/K."""
    count = count_allowed(allowed)
    epsilon = min(rate, (count - 1) / count)
    best = greedy_action(values, allowed)
    share = epsilon / max(count - 1, 1)
    for action in range(len(allowed)):
        out[action] = share if allowed[action] else 0.0
    # Rounding must not leave the greedy action less likely than another.
    out[best] = max(1 - epsilon, share)


@jitable
def inverse_gaps(values: np.ndarray, allowed: np.ndarray, gamma: float, out: np.ndarray) -> None:
    """1 / (K + γ·gap) for each action but the greedy one, which gets the rest."""
    count = count_allowed(allowed)
    best = greedy_action(values, allowed)
    rest = 1.0
    for action in range(len(allowed)):
        explored = allowed[action] and action != best
        out[action] = 1 / (count + gamma * (values[best] - values[action])) if explored else 0.0
        rest -= out[action]
    out[best] = rest


@jitable
def mix_uniform(allowed: np.ndarray, weight: float, out: np.ndarray) -> None:
    """Move `weight` of the distribution in `out` to the uniform one over the allowed actions."""
    share = weight / count_allowed(allowed)
    for action in range(len(allowed)):
        out[action] = min((1 - weight) * out[action] + share, 1.0) if allowed[action] else 0.0
