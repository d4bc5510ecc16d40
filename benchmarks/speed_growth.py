"""Each step at ten times the rounds, actions and features: the rows that `speed.py` times."""

from functools import partial

import gymnasium as gym
import speed_trees
from timing import Work

import reweigh
from reweigh import evaluation

SIZES = {
    "T=100,000, K=5, d=10": (100_000, 5, 10),
    "10 × T": (1_000_000, 5, 10),
    "10 × K": (100_000, 50, 10),
    "10 × d": (100_000, 5, 100),
}


def collect(agent: str, rounds: int, n_actions: int, n_features: int):
    env = gym.make("reweigh/Linear-v0", n_actions=n_actions, n_features=n_features)
    agent_type = getattr(reweigh.agents, agent)
    return Work(lambda: reweigh.collect(env, agent_type(n_actions), rounds=rounds))


def on_log(step: str, *size: int):
    log = collect("EpsilonGreedy", *size).run()
    steps = {
        "check": lambda: evaluation.check(log),
        "evaluate": lambda: evaluation.evaluate("uniform", log),
        "learn": lambda: evaluation.learn(log, "softmax", scores="dr"),
    }
    return Work(steps[step])


ROWS = {
    work: [partial(prepare, name, *size) for size in SIZES.values()]
    for work, prepare, name in (
        ("`collect`, ε-greedy", collect, "EpsilonGreedy"),
        ("`collect`, Thompson", collect, "ThompsonSampling"),
        ("`check`", on_log, "check"),
        ("`evaluate`", on_log, "evaluate"),
        ("`learn`, softmax on `dr` scores", on_log, "learn"),
    )
}
ROWS["Exact depth-2 tree, on T/10 rows"] = [
    partial(speed_trees.ours, 2, rounds // 10, n_features, n_actions)
    for rounds, n_actions, n_features in SIZES.values()
]
