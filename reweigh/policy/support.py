"""Which actions a policy may play in a context, if it learned from estimated propensities."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from reweigh._support.documents import Document
from reweigh.data.log import BanditLog
from reweigh.data.support import supported
from reweigh.models.fitted import BranchingTrees

_TREES, _STRIDE, _MOST_ROWS = 12, 12, 50_000
DOUBT = 0.3  # an action is barred well before it is more likely than not to lack support
_FEWEST_ROUNDS, _LEAST_SHARE = 100, 0.01  # a hole that is under both is a thin tail, or noise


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
