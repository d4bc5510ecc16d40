"""Intervals on a million rounds: the rows that `speed.py` times."""

from functools import partial
from importlib import import_module

import gymnasium as gym
import numpy as np
from timing import Row, Work

import reweigh

ROUNDS, ACTIONS = 1_000_000, 5


def log_and_policy() -> tuple[reweigh.BanditLog, np.ndarray]:
    rng = np.random.default_rng(0)
    logged = np.array([0.6, 0.1, 0.1, 0.1, 0.1])
    actions = rng.choice(ACTIONS, ROUNDS, p=logged)
    log = reweigh.BanditLog(None, actions, rng.random(ROUNDS) < 0.3, np.tile(logged, (ROUNDS, 1)))
    return log, rng.dirichlet(np.ones(ACTIONS), ROUNDS)


def default() -> Work:
    log = reweigh.collect(
        gym.make("reweigh/Linear-v0"), reweigh.agents.EpsilonGreedy(5), rounds=ROUNDS
    )
    return Work(partial(reweigh.evaluation.evaluate, "uniform", log))


def ours(method: str):
    log, policy = log_and_policy()
    evaluate = reweigh.evaluation.evaluate
    return Work(partial(evaluate, policy, log, method=method, reward_range=(0, 1)), ROUNDS)


def vw_estimators(module: str):
    """The peer gets plain floats, made outside its time."""
    log, policy = log_and_policy()
    targets = policy[range(ROUNDS), log.actions]
    rows = np.column_stack([log.propensities, log.rewards, targets]).tolist()

    def work() -> None:
        interval = import_module(f"estimators.bandits.{module}").Interval()
        for logged, reward, target in rows:
            interval.add_example(logged, reward, target)
        interval.get()

    return Work(work, ROUNDS, once=module == "cs")


ROWS = [Row("evaluate", "`evaluate`, a million rounds in memory", default)] + [
    Row(
        method,
        f"`{method}` interval, a million rounds",
        partial(ours, method),
        "vw-estimators",
        partial(vw_estimators, module),
    )
    for method, module in (("ips", "gaussian"), ("anytime", "cs"))
]
