"""Exact policy trees beside pystreed's tree on 32 thresholds: the rows that `speed.py` times."""

import math
from functools import partial

import numpy as np
from timing import Row, Work

THRESHOLDS = 32


def problem(rows: int, features: int, actions: int = 5, truth: str = "depth 2") -> tuple:
    """Unit noise, plus 1 for the action that the true tree plays, if there is one."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, features))
    left, right = np.where(X[:, 1] <= 0.5, 0, 1), np.where(X[:, 2] <= -0.5, 2, 3)
    best = np.where(X[:, 0] <= 0, left, right) * (truth == "depth 2")
    return X, np.eye(actions)[best] * (truth != "noise") + rng.normal(size=(rows, actions))


def ours(depth: int, *size):
    from reweigh.evaluation import TreeLearner

    return Work(partial(TreeLearner(depth, threads=1, time_limit=math.inf).fit, *problem(*size)))


def pystreed(depth: int, *size):
    from pystreed import STreeDInstanceCostSensitiveClassifier as Peer

    X, scores = problem(*size)
    costs = scores.max(axis=1, keepdims=True) - scores
    return Work(partial(Peer(max_depth=depth, n_thresholds=THRESHOLDS).fit, X, costs), once=True)


ROWS = [
    Row(
        f"tree-{depth}-{n}" + "-noise" * (truth == "noise"),
        f"Exact depth-{depth} tree, n={n:,}, p={p}, K=5"
        + (f", {truth}" if truth == "noise" else ""),
        partial(ours, depth, n, p, 5, truth),
        "pystreed",
        partial(pystreed, depth, n, p, 5, truth),
    )
    for depth, n, p, truth in (
        (2, 10_000, 10, "depth 2"),
        (2, 100_000, 10, "depth 2"),
        (3, 500, 5, "depth 2"),
        (2, 10_000, 10, "noise"),
    )
]
