"""Seeds, random streams, and the one way that an action is drawn from a distribution."""

from collections.abc import Sized
from typing import TypeVar

import numpy as np

from reweigh._support.validation import whole_number


def spawn_streams(seed: int) -> tuple[int, np.random.Generator]:
    """A seed for the env, and an unrelated generator for the action draws.

    Gymnasium's `reset(seed=s)` is the stream of `default_rng(s)`, so drawing actions from that
    would tie them to the contexts and bias every estimate.
    """
    env, actions = np.random.SeedSequence(whole_number("seed", seed)).spawn(2)
    return int(env.generate_state(1)[0] >> 1), np.random.default_rng(actions)


def draw_action(probabilities: np.ndarray, uniform: float) -> int:
    """`draw_actions` for a single distribution, in fewer NumPy calls."""
    cumulative = probabilities.cumsum()
    return int(cumulative.searchsorted(uniform * cumulative[-1], "right"))


def draw_actions(probabilities: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Invert each row's cdf at a uniform in [0, 1). An action of probability 0 is never drawn."""
    cumulative = probabilities.cumsum(axis=1)
    return (cumulative <= (uniforms * cumulative[:, -1])[:, None]).sum(axis=1)


def spread_sample(table: Sized, most: int) -> np.ndarray:
    """Evenly spaced rows, with both ends."""
    return np.linspace(0, len(table) - 1, min(len(table), most)).astype(int)


Estimator = TypeVar("Estimator")


def seeded_clone(estimator: Estimator, seed: int) -> Estimator:
    """An unfitted copy, with `seed` in each `random_state` that the user left unset."""
    from sklearn.base import clone

    model = clone(estimator)
    settings = model.get_params()
    unset = [name for name in settings if name.endswith("random_state") and settings[name] is None]
    model.set_params(**dict.fromkeys(unset, seed % 2**31))
    return model
