"""Logs of a system that recorded no propensities. Each function takes a NumPy Generator.

`effect` is the true mean gain of playing action 1 for everyone over playing action 0 for everyone.
"""

from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    columns: dict
    features: list
    effect: float


def _sigmoid(z):
    return 1 / (1 + np.exp(-z))


def _case(x, actions, rewards, effect, **more):
    features = {f"x{j}": column for j, column in enumerate(x.T)}
    return Case(
        features | more | {"action": 1 * actions, "reward": rewards}, list(features), effect
    )


def targeted(rng, n=4000):
    """Action 1 goes to those who earn more anyway, and in truth it does nothing."""
    x = rng.normal(size=(n, 6))
    keen = x[:, 0] + 0.5 * x[:, 1]
    return _case(x, rng.random(n) < _sigmoid(0.8 * keen), keen + rng.normal(size=n), 0)


def bent(rng, n=8000):
    """Neither the logger nor the reward is linear, and the raw difference has the wrong sign."""
    x = rng.normal(size=(n, 6))
    risk = np.tanh(x[:, 0] * x[:, 1]) + (x[:, 2] > 0.5)
    actions = rng.random(n) < _sigmoid(1.2 * risk - 0.5)
    return _case(x, actions, 0.2 * actions - risk + rng.normal(size=n), 0.2)


def rolled_out(rng, n=10_000):
    """Action 1 spreads from 10% to 70% of the rounds while the season lifts every click rate."""
    x, day = rng.normal(size=(n, 3)), np.sort(rng.uniform(0, 60, n))
    rewards = 1.0 * (rng.random(n) < 0.1 + day / 400)
    return _case(x, rng.random(n) < 0.1 + day / 100, rewards, 0, time=day)


def rule_with_holdout(rng, n=20_000):
    """A threshold decides, except in a tenth of the rounds, which toss a coin."""
    x = rng.normal(size=(n, 3))
    actions = np.where(rng.random(n) < 0.1, rng.random(n) < 0.5, x[:, 0] > 0.3)
    return _case(x, actions, np.sin(x[:, 0]) + 0.3 * actions + rng.normal(size=n), 0.3)


def rule_alone(rng, n=5000):
    """A threshold decides every round, so the log cannot tell. No verdict is the right answer."""
    x = rng.normal(size=(n, 3))
    actions = x[:, 0] > 0.3
    return _case(x, actions, np.tanh(4 * (x[:, 0] - 0.3)) + rng.normal(size=n), 0)


def hidden_cause(rng, n=8000):
    """The logger saw something that the log lacks. It doubles or halves the odds of action 1."""
    x, hidden = rng.normal(size=(n, 3)), rng.choice([-1, 1], n)
    actions = rng.random(n) < _sigmoid(0.5 * x[:, 0] + np.log(2) * hidden)
    return _case(x, actions, x[:, 0] + 0.4 * hidden + rng.normal(size=n), 0)


def short(rng, n=300):
    """A few hundred rows, with a reward that grows exponentially under one action only."""
    x = rng.normal(size=(n, 8))
    actions = rng.random(n) < _sigmoid(0.6 * x[:, 0] - 0.4 * x[:, 1] - 0.5)
    means = np.where(actions, 2 + x[:, 0], np.exp(0.7 * x[:, 0])) + x[:, 1]
    return _case(x, actions, means + rng.normal(size=n), 2 - np.exp(0.245))


def rare(rng, n=10_000):
    """One round in fifty gets action 1."""
    x = rng.normal(size=(n, 4))
    actions = rng.random(n) < _sigmoid(0.6 * x[:, 0] - 4)
    return _case(x, actions, x[:, 0] + 0.5 * actions + rng.normal(size=n), 0.5)


def shops(rng, n=4000):
    """Each of 30 shops has its own taste for action 1, and earns more the more it has."""
    x, shop, taste = rng.normal(size=(n, 2)), rng.integers(30, size=n), rng.normal(size=30)
    actions = rng.random(n) < _sigmoid(0.8 * taste[shop])
    rewards = taste[shop] + 0.2 * actions + rng.normal(size=n)
    case = _case(x, actions, rewards, 0.2, shop=np.array([f"shop {s}" for s in shop]))
    return case._replace(features=[*case.features, "shop"])


def five_actions(rng, n=4000):
    """Each action goes to its own kind of customer."""
    x = rng.normal(size=(n, 5))
    actions = (0.6 * x + rng.gumbel(size=x.shape)).argmax(axis=1)
    return _case(x, actions, x[:, 1] - x[:, 0] + 0.3 * (actions == 1) + rng.normal(size=n), 0.3)


def score_alone(rng, n=3000):
    """A threshold on a score of all the features decides every round."""
    x = rng.normal(size=(n, 6))
    score = x[:, :4].sum(axis=1) + x[:, 4] * x[:, 5]
    return _case(x, score > 0, np.tanh(2 * score) + rng.normal(size=n), 0)


def large(rng, n=100_000):
    """As `bent`, among 20 features."""
    case = bent(rng, n)
    more = {f"x{j}": rng.normal(size=n) for j in range(6, 20)}
    return Case(case.columns | more, [*case.features, *more], case.effect)
