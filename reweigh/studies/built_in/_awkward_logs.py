"""Logs shaped like real ones, each with a policy whose value and lead over the logger are known."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from reweigh.agents import ThompsonSampling
from reweigh.data.log import BanditLog
from reweigh.envs._synthetic import WheelEnv
from reweigh.online.collecting.run import collect
from reweigh.policy.selectors import best_allowed


class KnownCase(NamedTuple):
    log: BanditLog
    policy: np.ndarray
    value: float  # over these rounds or, where the log has customers, for new ones
    lead: float
    reward_range: tuple[float, float] | None = None


def rising_trend(rng: Generator, n: int = 5000, rise: float = 0.5) -> KnownCase:
    """All actions pay the same, and that rises while exploration anneals."""
    time = np.arange(n) / n
    plays = _plays(rng, np.maximum(1 - 2 * time, 0.05), n)
    rewards = rise * time + rng.normal(size=n)
    return _case(plays, rewards, 0, rise * time.mean(), 0, x=rng.normal(size=n))


def falling_trend(rng: Generator, n: int = 5000, fall: float = 0.5) -> KnownCase:
    """All actions pay the same, and that falls after a uniform launch."""
    time = np.arange(n) / n
    plays = _plays(rng, np.where(time < 0.2, 1, 0.1), n)
    rewards = rng.normal(size=n) - fall * time
    return _case(plays, rewards, 1, -fall * time.mean(), 0, x=rng.normal(size=n))


def improving_logger(rng: Generator, n: int = 5000) -> KnownCase:
    """The logger leaves a bad action for a good one. On average it earns what the policy does."""
    time, means = np.arange(n) / (n - 1), np.array([-1.0, 0, 1])
    middle = 0.02 + 0.3 * (1 - time) ** 2
    tilt = 0.5 * (time - 0.5)
    logged = np.column_stack([(1 - middle) / 2 - tilt, middle, (1 - middle) / 2 + tilt])
    actions = (rng.random((n, 1)) > logged.cumsum(axis=1)[:, :2]).sum(axis=1)
    rewards = means[actions] + 0.5 * time + rng.normal(size=n)
    return _case(_Draws(actions, logged[np.arange(n), actions], 3), rewards, 1, 0.25, 0)


def clicks_less_a_cost(rng: Generator, n: int = 1000, rate: float = 0.004) -> KnownCase:
    """Rare clicks, but no two rewards are equal."""
    plays = _plays(rng, 1.0, n, 2)
    rewards = (rng.random(n) < rate) - rng.uniform(0, 0.002, n)
    return _case(plays, rewards, 1, rate - 0.001, 0, x=rng.normal(size=n))


def skewed_costs(rng: Generator, n: int = 3000, sigma: float = 1.0) -> KnownCase:
    """Lognormal costs, the same for every action."""
    plays, rewards = _plays(rng, 0.15, n), -rng.lognormal(0, sigma, n)
    return _case(plays, rewards, 1, -np.exp(sigma**2 / 2), 0, x=rng.normal(size=n))


def rare_winner(rng: Generator, n: int = 10_000, n_actions: int = 34) -> KnownCase:
    """One item of many has four times the others' click rate of 0.5%."""
    plays, rates = _plays(rng, 1.0, n, n_actions), np.where(np.arange(n_actions) == 1, 0.02, 0.005)
    rewards = rng.random(n) < rates[plays.actions]
    return _case(plays, rewards, 1, rates[1], rates[1] - rates.mean(), x=rng.normal(size=n))


def second_outcome(rng: Generator, n: int = 20_000) -> KnownCase:
    """The export has `converted` beside the profit, although it comes after the action."""
    plays = _plays(rng, 1.0, n, 2)
    converted = 1.0 * (rng.random(n) < np.where(plays.actions, 0.10, 0.05))
    profit = converted * rng.gamma(2, 10, n) - 0.5 * plays.actions
    return _case(plays, profit, 1, 1.5, 0.25, age=rng.integers(18, 80, n), converted=converted)


def returning_customers(
    rng: Generator,
    n: int = 3000,
    customers: int = 300,
    assigned_once: bool = False,
    named: bool = True,
) -> KnownCase:
    """Customers differ and come back, and no action is better. Ids are the unit, if `named`."""
    who = rng.integers(customers, size=n)
    plays = _plays(rng, 0.5, customers if assigned_once else n)
    if assigned_once:
        plays = _Draws(plays.actions[who], plays.propensities[who], plays.n_actions)
    tastes = 0.7 * rng.normal(size=(customers, 1)) + 0.3 * rng.normal(size=(customers, 3))
    rewards = tastes[who, plays.actions] + 0.7 * rng.normal(size=n)
    age, income = rng.integers(18, 80, customers), rng.normal(50, 10, customers).round(1)
    ids = {"unit" if named else "customer": np.char.add("c", who.astype(str))}
    return _case(plays, rewards, 1, 0, 0, **ids, age=age[who], income=income[who])


def wheel(rng: Generator) -> KnownCase:
    """The optimal policy earns its lead on a thin rim, where the logger seldom follows it."""
    env, seed = WheelEnv(delta=0.99), int(rng.integers(2**31))
    log = collect(env, ThompsonSampling(5), rounds=20_000, batch_size=100, seed=seed)[15_000:]
    means, value = env.mean_rewards(log.contexts), 1.2 + (1 - 0.99**2) * (50 - 1.2)
    assert log.probabilities is not None
    lead = means.max(axis=1).mean() - np.vdot(log.probabilities, means) / len(log)
    return KnownCase(log, best_allowed(means, None), value, float(lead), (0, 51))


CASES: dict[str, Callable[[Generator], KnownCase]] = {
    "rising trend": rising_trend,
    "falling trend": falling_trend,
    "improving logger": improving_logger,
    "second outcome": second_outcome,
    "returning customers": returning_customers,
    "customers assigned once": partial(returning_customers, assigned_once=True),
    "clicks less a cost": clicks_less_a_cost,
    "skewed costs, σ=1": skewed_costs,
    "skewed costs, σ=2": partial(skewed_costs, sigma=2),
    "rare winner": rare_winner,
    "wheel": wheel,
}


class _Draws(NamedTuple):
    actions: np.ndarray
    propensities: np.ndarray
    n_actions: int


def _plays(rng: Generator, epsilon: float | np.ndarray, n: int, n_actions: int = 3) -> _Draws:
    """Action 0, but uniform with probability epsilon."""
    actions = np.where(rng.random(n) < epsilon, rng.integers(n_actions, size=n), 0)
    return _Draws(actions, epsilon / n_actions + (1 - epsilon) * (actions == 0), n_actions)


def _case(
    plays: _Draws,
    rewards: np.ndarray,
    always: int,
    value: float,
    lead: float,
    **columns: np.ndarray,
) -> KnownCase:
    actions, propensities, n_actions = plays
    unit = columns.pop("unit", None)
    log = BanditLog(columns or None, actions, rewards, None, propensities, n_actions, unit=unit)
    policy = np.broadcast_to(np.eye(n_actions)[always], (len(log), n_actions))
    return KnownCase(log, policy, float(value), float(lead))
