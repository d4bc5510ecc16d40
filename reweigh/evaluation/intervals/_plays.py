"""What a policy, or the difference between two, does on a block of a log."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from reweigh._core.log import BanditLog
from reweigh._core.matching import PolicyOnLog
from reweigh._core.policy import best_allowed

_MAX_WEIGHT = 1e100  # its square and cube stay finite


class Play(NamedTuple):
    """Probabilities f(a|x), or differences of them, and the weights w = f/g that follow."""

    matrix: np.ndarray  # (n, K), or (1, K) where every round has the same row
    chosen: np.ndarray  # (n,) its entries for the played actions
    weights: np.ndarray
    unknown: np.ndarray | float = 0.0  # mass on labels that the log lacks
    mass: np.ndarray | float = 1.0  # Σ|f|, the unknown included

    @classmethod
    def of(cls, matrix: np.ndarray, block: BanditLog, unknown: np.ndarray | None = None) -> "Play":
        if len(matrix) == 1 or matrix.strides[0] == 0:
            matrix = np.array(matrix[:1], order="C")
            chosen = matrix[0, block.actions]
        else:
            matrix = np.ascontiguousarray(matrix)
            chosen = matrix.ravel()[np.arange(0, matrix.size, block.n_actions) + block.actions]
        if block.propensities.min() * _MAX_WEIGHT < 1:
            row = int(block.propensities.argmin())
            raise ValueError(
                f"round {block.first_round + row}: an action of propensity "
                f"{block.propensities[row]:g} cannot have been drawn"
            )
        return cls(matrix, chosen, chosen / block.propensities, 0.0 if unknown is None else unknown)

    def minus(self, other: "Play") -> "Play":
        matrix = self.matrix - other.matrix
        unknown = self.unknown + other.unknown
        mass = np.abs(matrix) @ np.ones(matrix.shape[1]) + unknown
        return Play(matrix, self.chosen - other.chosen, self.weights - other.weights, unknown, mass)


Player = Callable[[BanditLog], Play]


def player(policy: Any, log: BanditLog) -> Player:
    """For anything that counts as a policy."""
    matched = PolicyOnLog(policy, log)

    def play(block: BanditLog) -> Play:
        matrix, unknown = matched.on(block)
        return Play.of(matrix, block, unknown)

    return play


def play_greedy(block: BanditLog) -> Play:
    assert block.probabilities is not None
    return Play.of(best_allowed(block.probabilities, None), block)


def play_arm(arm: int, block: BanditLog) -> Play:
    return Play.of(np.eye(1, block.n_actions, arm), block)
