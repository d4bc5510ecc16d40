"""What a policy, or the difference between two, does on a block of a log."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from reweigh.data.log import BanditLog, header_of, rounds_of
from reweigh.data.rounds import Rounds
from reweigh.policy.matching import PolicyOnLog
from reweigh.policy.selectors import best_allowed
from reweigh.protocols import AnyPolicy


class ImportanceWeights(NamedTuple):
    """Probabilities f(a|x), or differences of them, and the weights w = f/g that follow."""

    matrix: np.ndarray  # (n, K), or (1, K) where every round has the same row
    chosen: np.ndarray  # (n,) its entries for the played actions
    weights: np.ndarray
    unknown: np.ndarray | float = 0.0  # mass on labels that the log lacks
    mass: np.ndarray | float = 1.0  # Σ|f|, the unknown included
    ungrouped: np.ndarray | None = None  # the policy itself, if `matrix` spreads it over groups

    @classmethod
    def of(
        cls, matrix: np.ndarray, block: BanditLog, unknown: np.ndarray | None = None
    ) -> "ImportanceWeights":
        if len(matrix) == 1 or matrix.strides[0] == 0:
            matrix = np.array(matrix[:1], order="C")
            chosen = matrix[0].take(block.actions)
        else:
            matrix = np.ascontiguousarray(matrix)
            chosen = at_played(matrix, block)
        weights = chosen * inverse(block.propensities)
        return cls(matrix, chosen, weights, 0.0 if unknown is None else unknown)

    def minus(self, other: "ImportanceWeights") -> "ImportanceWeights":
        matrix = self.matrix - other.matrix
        unknown = self.unknown + other.unknown
        mass = np.abs(matrix) @ np.ones(matrix.shape[1]) + unknown
        return ImportanceWeights(
            matrix, self.chosen - other.chosen, self.weights - other.weights, unknown, mass
        )

    def expectation(self, values: np.ndarray) -> np.ndarray:
        """Σ_a f·value for each round."""
        if len(self.matrix) == 1:
            return values @ self.matrix[0]
        return np.einsum("ta,ta->t", self.matrix, values)


Weigher = Callable[[BanditLog], ImportanceWeights]


def weigher(policy: AnyPolicy, log: BanditLog) -> Weigher:
    matched = PolicyOnLog(policy, log)

    def weigh(block: BanditLog) -> ImportanceWeights:
        matrix, unknown = matched.on(block)
        return ImportanceWeights.of(matrix, block, unknown)

    return weigh


def weigh_greedy(block: BanditLog) -> ImportanceWeights:
    assert block.probabilities is not None
    return ImportanceWeights.of(best_allowed(block.probabilities, None), block)


def weigh_arm(arm: int, block: BanditLog) -> ImportanceWeights:
    return ImportanceWeights.of(np.eye(1, block.n_actions, arm), block)


def at_played(matrix: np.ndarray, block: BanditLog) -> np.ndarray:
    """Each round's entry of an (n, K) matrix for the action that was played."""
    return matrix.take(np.arange(0, matrix.size, block.n_actions) + block.actions)


def at_places(by_action: np.ndarray, block: BanditLog) -> np.ndarray:
    """A number for each true action, in a shape that broadcasts to the block's (n, K) matrices."""
    if header_of(block).offer_size is None or (offers := block.candidates) is None:
        return by_action
    return by_action[offers.catalogue.actions[offers.rows]]


def allowed_counts(rounds: Rounds, n_actions: int) -> np.ndarray | int:
    return n_actions if rounds.masks is None else rounds.masks.sum(axis=1)


def logger_probabilities(block: BanditLog) -> np.ndarray:
    """All of g_t. Where only the played action's is logged, the others share the rest evenly.

    That stand-in sets time weights and widens the interval. No round is weighted by it.
    """
    if block.probabilities is not None:
        return block.probabilities
    others = np.maximum(allowed_counts(rounds_of(block), block.n_actions) - 1, 1)
    allowed = np.ones(block.n_actions) if block.masks is None else block.masks
    shared = ((1 - block.propensities) / others)[:, None] * allowed
    shared[np.arange(len(block)), block.actions] = block.propensities
    return shared


def inverse(propensities: np.ndarray) -> np.ndarray:
    """1/g, kept small enough to square. A chance under 1e-100 dominates any sum either way."""
    return 1 / (propensities + 1e-100)
