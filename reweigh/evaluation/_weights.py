"""Importance weights, and what `check` and `evaluate` both count of them."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from reweigh._support.labels import Label
from reweigh.data.amounts import POINT_BAND
from reweigh.data.log import BanditLog, header_of, rounds_of
from reweigh.data.rounds import Rounds, as_written, played_actions
from reweigh.policy.matching import PolicyOnLog
from reweigh.policy.selectors import BestBand, best_allowed
from reweigh.policy.support import supported
from reweigh.protocols import AnyPolicy

_HEAVIEST = 5
_LONG_RUN = 32  # actions, on average
_LEAST = WeakKeyDictionary[BanditLog, float]()  # several tallies ask about each block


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
        weights = inverse(block.propensities, chosen)
        return cls(matrix, chosen, weights, 0.0 if unknown is None else unknown)

    def minus(self, other: "ImportanceWeights") -> "ImportanceWeights":
        matrix = self.matrix - other.matrix
        unknown = self.unknown + other.unknown
        mass = np.abs(matrix) @ np.ones(matrix.shape[1]) + unknown
        return ImportanceWeights(
            matrix, self.chosen - other.chosen, self.weights - other.weights, unknown, mass
        )

    def within(self, part: np.ndarray) -> "ImportanceWeights":
        """As if it played only this share of each round."""
        by_round = (each * part for each in (self.chosen, self.weights, self.unknown, self.mass))
        return ImportanceWeights(self.matrix * part[:, None], *by_round)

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
    if grid := header_of(block).grid:
        band = BestBand(grid, max(round(POINT_BAND * grid.cells), 1))
        return ImportanceWeights.of(band.best(block.probabilities), block)
    return ImportanceWeights.of(best_allowed(block.probabilities, None), block)


def weigh_arm(arm: int, block: BanditLog) -> ImportanceWeights:
    return ImportanceWeights.of(np.eye(1, block.n_actions, arm), block)


def inverse(propensities: np.ndarray, times: np.ndarray | float = 1.0) -> np.ndarray:
    """`times`/g, small enough to square. A chance under 1e-100 dominates any sum either way."""
    raised = propensities + 1e-100
    return np.divide(times, raised, out=raised)


def least_probability(block: BanditLog) -> float:
    if block not in _LEAST:
        assert block.probabilities is not None
        _LEAST[block] = float(block.probabilities.min())
    return _LEAST[block]


def allowed_counts(rounds: Rounds, n_actions: int) -> np.ndarray | int:
    return n_actions if rounds.masks is None else rounds.masks.sum(axis=1)


def left_over(rounds: Rounds) -> np.ndarray:
    """The chance of all the other actions. Beside an amount, that is taken to be all there is."""
    return 1 - rounds.propensities if rounds.amounts is None else np.ones(rounds.size)


def logger_probabilities(block: BanditLog) -> np.ndarray:
    """All of g_t. Where only the played action's is logged, the others share the rest evenly.

    That stand-in sets time weights and widens the interval. No round is weighted by it.
    """
    if block.probabilities is not None:
        return block.probabilities
    others = np.maximum(allowed_counts(rounds_of(block), block.n_actions) - 1, 1)
    allowed = np.ones(block.n_actions) if block.masks is None else block.masks
    shared = (left_over(rounds_of(block)) / others)[:, None] * allowed
    shared[np.arange(len(block)), block.actions] = block.propensities
    return shared


def as_played(logger: np.ndarray, block: BanditLog) -> np.ndarray:
    """The logger as a policy, whose weights are 1 and whose rows sum to 1.

    A density may give a place more than 1, and the other places then make up for it.
    """
    if block.has_probabilities or header_of(block).grid is None:
        return logger
    rows = logger * (1 - block.propensities[:, None])
    rows[np.arange(len(block)), block.actions] = block.propensities
    return rows


class Chances(NamedTuple):
    """What the policies and the logger give each action of a block.

    Among many actions, long runs may be alike to all of them. A column then stands for a run
    without the played action, which has the last column. So the work does not grow with K.
    """

    policy: np.ndarray
    baseline: np.ndarray | None
    difference: np.ndarray
    logger: np.ndarray
    played: np.ndarray  # each round's column
    starts: np.ndarray | None = None  # of the runs
    sizes: np.ndarray | None = None  # the actions that each cell stands for

    @classmethod
    def of(
        cls,
        block: BanditLog,
        policy: ImportanceWeights,
        baseline: ImportanceWeights | None,
        difference: ImportanceWeights,
    ) -> Self:
        ours, theirs, gaps = policy.matrix, baseline and baseline.matrix, difference.matrix
        count, actions = block.n_actions, block.actions
        if len(gaps) == 1 and not (block.has_probabilities or block.has_masks):
            starts = np.flatnonzero(np.r_[True, (np.diff(ours) != 0)[0] | (np.diff(gaps) != 0)[0]])
            if count >= _LONG_RUN * len(starts) and header_of(block).grid is None:
                lengths, own = np.diff(starts, append=count), starts.searchsorted(actions, "right")
                sizes = np.append(lengths, 1.0) - (np.arange(1, len(starts) + 2) == own[:, None])
                columns = np.column_stack([np.tile(starts, (len(block), 1)), actions])
                logger = np.outer(
                    left_over(rounds_of(block)) / (count - 1), np.ones(sizes.shape[1])
                )
                logger[:, -1], last = block.propensities, np.full(len(block), len(starts))
                theirs = None if theirs is None else theirs[0, columns]
                return cls(ours[0, columns], theirs, gaps[0, columns], logger, last, starts, sizes)
        return cls(ours, theirs, gaps, logger_probabilities(block), actions)

    def totals(self, matrix: np.ndarray, power: float = 1.0) -> np.ndarray:
        """From each action's value to that of all the actions of a cell."""
        return matrix if self.sizes is None else matrix * self.sizes**power

    def means(self, by_action: np.ndarray, block: BanditLog) -> np.ndarray:
        """From an (n, K) matrix to each cell's mean."""
        if self.starts is None or self.sizes is None:
            return by_action
        rows = by_action if by_action.strides[0] else by_action[:1]
        cells, own = np.empty(self.sizes.shape), at_played(by_action, block)
        cells[:, :-1], cells[:, -1] = np.add.reduceat(rows, self.starts, axis=1), own
        cells[np.arange(len(block)), self.starts.searchsorted(block.actions, "right") - 1] -= own
        return cells / np.maximum(self.sizes, 1)


def at_played(matrix: np.ndarray, block: BanditLog) -> np.ndarray:
    """Each round's entry of an (n, K) matrix for the action that was played."""
    if matrix.strides[0] == 0:  # one row for all rounds
        return matrix[0].take(block.actions)
    cells = np.arange(0, matrix.size, block.n_actions)
    cells += block.actions
    return matrix.take(cells)


def at_places(by_action: np.ndarray, block: BanditLog) -> np.ndarray:
    """A number for each true action, in a shape that broadcasts to the block's (n, K) matrices."""
    if header_of(block).offer_size is None or (offers := block.candidates) is None:
        return by_action
    return by_action[offers.catalogue.actions[offers.rows]]


def action_plays(block: BanditLog) -> np.ndarray:
    header = header_of(block)
    return np.bincount(played_actions(header, rounds_of(block)), None, len(header.true_labels))


def action_totals(matrix: np.ndarray, block: BanditLog) -> np.ndarray:
    """The sum over a block's rounds for each true action, of a matrix that goes by place."""
    header = header_of(block)
    if header.offer_size is None or (offers := block.candidates) is None:
        # Rows are added up side by side, since a product is slow on a narrow matrix.
        abreast = math.gcd(len(matrix), 64)
        wide = matrix.reshape(-1, abreast * matrix.shape[1])
        sums = np.full(len(wide), len(block) / len(matrix)) @ wide
        return np.ones(abreast) @ sums.reshape(abreast, -1)
    actions = offers.catalogue.actions[offers.rows]
    return np.bincount(actions.ravel(), (matrix * offers.mask).ravel(), len(header.true_labels))


class BatchStarts:
    """Marks the rounds that open a batch, across the edges of blocks."""

    def __init__(self) -> None:
        self._first: int | None = None
        self._last: int | None = None

    def of(self, batches: np.ndarray) -> np.ndarray:
        opens = np.append(batches[0] != self._last, np.diff(batches) != 0)
        self._first = int(batches[0]) if self._first is None else self._first
        self._last = int(batches[-1])
        return opens

    def merge(self, later: Self) -> None:
        if later._first is None:
            return
        if later._first == self._last:
            raise ValueError("tallies merge only where the log was cut between two batches")
        self._first = later._first if self._first is None else self._first
        self._last = later._last


@dataclass(frozen=True)
class HeavyRow:
    round: int  # counted from 0, in time order
    action: Label
    propensity: float
    reward: float
    weight: float
    share: float  # of all the weight


class WeightTally:
    """The sum, the effective sample size and the heaviest of a policy's weights."""

    def __init__(self) -> None:
        self.rounds = 0
        self._sum = self._squares = 0.0
        self._heaviest: list[tuple[float, int, Label, float, float]] = []

    def add(self, block: BanditLog, weights: np.ndarray) -> None:
        self.rounds += len(block)
        self._sum += float(weights.sum())
        self._squares += float(weights @ weights)
        bar = self._heaviest[-1][0] if len(self._heaviest) == _HEAVIEST else 0.0
        rows = np.flatnonzero(weights > bar)
        left, header = weights[rows], header_of(block)
        for _ in range(min(len(rows), _HEAVIEST)):
            row = int(rows[place := left.argmax()])
            left[place] = 0
            own = as_written(header, rounds_of(block[row : row + 1]))
            action, facts = own.actions.item(), (own.propensities.item(), own.rewards.item())
            label = float(f"{action:.6g}") if header.grid else header.true_labels[action]
            self._heaviest.append((float(weights[row]), block.first_round + row, label, *facts))
        self._keep_heaviest()

    def merge(self, later: Self) -> None:
        self.rounds += later.rounds
        self._sum += later._sum
        self._squares += later._squares
        self._heaviest += later._heaviest
        self._keep_heaviest()

    def _keep_heaviest(self) -> None:
        self._heaviest = sorted(self._heaviest, key=lambda row: -row[0])[:_HEAVIEST]

    @property
    def mean(self) -> float:
        return self._sum / self.rounds

    @property
    def ess(self) -> float:
        return self._sum**2 / self._squares if self._squares else 0.0

    def heaviest(self) -> tuple[HeavyRow, ...]:
        return tuple(
            HeavyRow(number, label, propensity, reward, weight, weight / self._sum)
            for weight, number, label, propensity, reward in self._heaviest
        )


class SupportTally:
    """Where the choices of a policy lie, or those in which two policies differ."""

    def __init__(self, log: BanditLog) -> None:
        self.rounds = 0
        self._by_action = np.zeros(len(header_of(log).true_labels))
        self._impossible = 0.0

    def add(
        self, block: BanditLog, policy: ImportanceWeights, closed: np.ndarray | None = None
    ) -> None:
        """`closed` marks further choices that had no chance, in a log that does not say."""
        self.rounds += len(block)
        matrix = policy.matrix if isinstance(policy.mass, float) else np.abs(policy.matrix)
        self._by_action += action_totals(matrix, block)
        self._impossible += float(np.sum(policy.unknown))
        if header_of(block).estimated:
            self._impossible += float((matrix * ~supported(block)).sum())
            return
        if block.probabilities is not None:
            if not least_probability(block):
                self._impossible += float(np.where(block.probabilities, 0, matrix).sum())
            return
        forced = left_over(rounds_of(block)) == 0
        if forced.any():
            others = policy.mass - policy.unknown - np.abs(policy.chosen)
            self._impossible += float(others.sum(where=forced & (others > 1e-9)))
        if closed is not None:
            self._impossible += float((closed * matrix)[~forced].sum())
        if block.masks is not None:
            self._impossible += float(np.where(block.masks | forced[:, None], 0, matrix).sum())

    def merge(self, later: Self) -> None:
        self.rounds += later.rounds
        self._by_action += later._by_action
        self._impossible += later._impossible

    @property
    def shares(self) -> np.ndarray:
        """Of the rounds, that each action is given."""
        return self._by_action / self.rounds

    @property
    def impossible(self) -> float:
        """The share of the choices that is known to have had no chance under the logger."""
        return self._impossible / self.rounds


class PolicyTally:
    """Both tallies for one policy. With none, it weighs uniform play, with no (n, K) matrix."""

    def __init__(self, log: BanditLog, policy: AnyPolicy | None) -> None:
        self.is_uniform = policy is None or (isinstance(policy, str) and policy == "uniform")
        self._weigh = None if policy is None or self.is_uniform else weigher(policy, log)
        self.weights, self.support = WeightTally(), SupportTally(log)

    def anew(self, log: BanditLog) -> Self:
        """Of the same policy, with nothing counted."""
        fresh = copy(self)
        fresh.weights, fresh.support = WeightTally(), SupportTally(log)
        return fresh

    def add(self, block: BanditLog) -> np.ndarray:
        """Count a block, and return its weights."""
        if self._weigh is None:
            allowed = allowed_counts(rounds_of(block), block.n_actions)
            weights = inverse(block.propensities) / allowed
        else:
            self.support.add(block, policy := self._weigh(block))
            weights = policy.weights
        self.weights.add(block, weights)
        return weights
