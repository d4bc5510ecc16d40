"""Where an action had a real chance, in a log whose propensities were estimated.

An estimated chance is never quite 0, so each action has a least one that counts. A policy that
learns from such a log keeps to where its actions had that.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import label_text
from reweigh.data.log import BanditLog, header_of
from reweigh.models.fitted import BranchingTrees

_FEWEST_PLAYS = 5
_OF_USUAL = 0.1  # of an action's overall share, so that a rare action can have support
_UNKNOWN = 0.01  # for an action that only another part of a joined log had
_TREES, _STRIDE, _MOST_ROWS = 12, 12, 50_000
DOUBT = 0.3  # an action is barred well before it is more likely than not to lack support
_FEWEST_ROUNDS, _LEAST_SHARE = 100, 0.01  # a hole that is under both is a thin tail, or noise


def least_chances(log: BanditLog) -> dict[str, float]:
    """By the actions' texts. With more rounds, one of a smaller chance can be borne."""
    borne = 5 / math.sqrt(len(log)) / math.log(len(log) + 1)
    plays = np.bincount(log.actions, minlength=log.n_actions)
    offers = len(log) if log.masks is None else np.maximum(log.masks.sum(axis=0), 1)
    least = np.where(plays < _FEWEST_PLAYS, 1.0, np.minimum(borne, _OF_USUAL * plays / offers))
    return dict(zip(map(label_text, log.action_labels), least.tolist(), strict=True))


def supported(block: BanditLog) -> np.ndarray:
    """An (n, K) matrix of whether the log can speak for each action in each round."""
    if block.probabilities is None:
        raise ValueError(
            "a log with estimated propensities cannot be joined with one that has only the played "
            "action's. Read the original tables together, with --propensity estimate"
        )
    least = header_of(block).least_chances
    return block.probabilities >= [least.get(label_text(a), _UNKNOWN) for a in block.action_labels]


@dataclass(frozen=True)
class Support:
    """For some actions, trees that tell from the features and the time where they lack support.

    A policy is for rounds to come, so they are asked about the log's last moment.
    """

    holes: dict[int, BranchingTrees]
    n_actions: int

    @classmethod
    def fit(cls, log: BanditLog, features: np.ndarray) -> Self | None:
        """None if no action need be barred."""
        from reweigh.models.nuisance import time_ranks  # these load numba
        from reweigh.models.trees import NODES, BranchGrower

        lacking = ~supported(log)
        columns, holes = np.column_stack([features, time_ranks(log)]), {}
        grower = BranchGrower(columns, np.arange(columns.shape[1]))
        offered = np.ones((NODES, columns.shape[1]), dtype=bool)
        for action, lacks in enumerate(lacking.T):
            rows = np.arange(len(log)) if log.masks is None else log.masks[:, action].nonzero()[0]
            if lacks[rows].sum() <= min(_FEWEST_ROUNDS, _LEAST_SHARE * len(rows)):
                continue
            rows = rows[:: len(rows) // _MOST_ROWS + 1]
            left, trees = 1.0 * lacks[rows], []
            for _ in range(_TREES):
                *splits, value = grower.grow(rows, left, np.ones(len(rows)), offered)
                trees.append([*splits, _STRIDE * value])
                left -= BranchingTrees.of(trees[-1]).means(columns[rows])[:, 0]
            holes[action] = BranchingTrees.of(*trees)
        found = cls(holes, log.n_actions)
        return None if found.allowed(features).all() else found

    def allowed(self, features: np.ndarray) -> np.ndarray:
        """An (n, K) matrix, for encoded contexts."""
        columns = np.column_stack([features, np.ones(len(features))])
        allowed = np.ones((len(features), self.n_actions), dtype=bool)
        for action, trees in self.holes.items():
            allowed[:, action] = trees.means(columns)[:, 0] < DOUBT
        return allowed

    def state(self) -> Document:
        return {"holes": [(a, vars(t)) for a, t in self.holes.items()], "n_actions": self.n_actions}

    @classmethod
    def from_state(cls, state: Document) -> Self:
        return cls({a: BranchingTrees(**trees) for a, trees in state["holes"]}, state["n_actions"])
