"""What an estimator is asked, what it is shown, and what it answers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from reweigh.data.log import BanditLog
from reweigh.evaluation._predictor import RewardPredictor
from reweigh.evaluation._weights import Chances, ImportanceWeights

Against = Literal["nothing", "logger", "greedy", "policy"]
Range = tuple[float, float]
UNBOUNDED: Range = (-math.inf, math.inf)

_CLICK_ROUNDS = 30  # so many rewards, all 0 or 1, are taken to be clicks


class RewardSummary:
    """The range and the moments of the rewards so far, whatever the policy."""

    def __init__(self, origin: float, reward_range: Range | None, is_metric: bool = False) -> None:
        self.stated_range, self.is_metric = reward_range, is_metric
        self.rounds = 0
        self.origin = origin
        """Sums are taken from this reward, so that a large common offset costs no digits."""
        self.low, self.high = math.inf, -math.inf
        self._clicks = reward_range is None
        self._powers = np.zeros(4)

    def add(self, block: BanditLog) -> None:
        rewards = block.rewards
        self.low = min(float(rewards.min()), self.low)
        self.high = max(float(rewards.max()), self.high)
        self._clicks = self._clicks and bool(((rewards == 0) | (rewards == 1)).all())
        shifted = rewards - self.origin
        squares = shifted * shifted
        self._powers += shifted.sum(), shifted @ shifted, squares @ shifted, squares @ squares
        self.rounds += len(block)

    def merge(self, later: Self) -> None:
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        self._clicks &= later._clicks
        self._powers += later._powers
        self.rounds += later.rounds

    @property
    def is_constant(self) -> bool:
        return self.low == self.high

    @property
    def mean(self) -> float:
        return self.origin + float(self._powers[0]) / self.rounds

    @property
    def excess_kurtosis(self) -> float:
        """About 1/p for rewards that are rare events of chance p, and 0 for normal ones."""
        m1, m2, m3, m4 = self._powers / self.rounds
        variance = m2 - m1**2
        central = m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4
        return float(central / variance**2 - 3) if variance > 1e-100 else math.inf

    @property
    def range(self) -> Range:
        """Where any reward must lie."""
        is_unseen = self.is_metric and self.is_constant
        clicks = self._clicks and self.rounds >= _CLICK_ROUNDS and not is_unseen
        return self.stated_range or ((0.0, 1.0) if clicks else UNBOUNDED)


@dataclass(frozen=True)
class Question:
    """What an `Estimator` is to estimate. Only the attributes listed here are public.

    Attributes:
        log: The rounds that will be shown, with their rewards net of any costs.
        against: "nothing" for the policy's value. Otherwise the answer is its lead over the
            "logger", over the logger's "greedy" rule, or over another "policy".
        reward_range: The lowest and the highest reward that can be, if the user stated them.
    """

    log: BanditLog
    against: Against
    reward_range: Range | None
    rewards: RewardSummary  # of the rounds shown so far
    predictor: RewardPredictor
    steady: bool  # whether the answer can be taken to be the same in every round
    start: int = 0  # the first row that will be shown, if this is a later stretch of the log


class WeightedRounds:
    """A block of a log, with what the policy and its baseline would have done there.

    Its constructor is not public.

    Attributes:
        log: The block, with its `rewards`, `actions`, `propensities`, `batches` and `extras`.
    """

    def __init__(
        self,
        log: BanditLog,
        target: ImportanceWeights,
        other: ImportanceWeights | None,
        predict: Callable[[], np.ndarray],
        part: np.ndarray | None = None,
    ) -> None:
        """Given a `part` of each round, both sides play only that, since the rest would cancel."""
        if part is not None:
            target, other = target.within(part), other and other.within(part)
        self.log, self.target, self.other, self._predict = log, target, other, predict

    @property
    def policy(self) -> np.ndarray:
        """The policy's probabilities f, with shape (n, K)."""
        return np.broadcast_to(self.target.matrix, (len(self.log), self.log.n_actions))

    @property
    def weights(self) -> np.ndarray:
        """The policy's weight f/g in each round."""
        return self.target.weights

    @property
    def baseline(self) -> np.ndarray | None:
        """The baseline's probabilities. None against "nothing" and against the "logger"."""
        return None if self.other is None else np.broadcast_to(self.other.matrix, self.policy.shape)

    @property
    def baseline_weights(self) -> np.ndarray | None:
        """The baseline's weights, where it has probabilities. The logger's are all 1."""
        return None if self.other is None else self.other.weights

    @property
    def predictions(self) -> np.ndarray:
        """Every action's mean reward, with shape (n, K), by a model of other rounds."""
        return self._predict()

    @cached_property
    def difference(self) -> ImportanceWeights:
        return self.target if self.other is None else self.target.minus(self.other)

    @cached_property
    def chances(self) -> Chances:
        return Chances.of(self.log, self.target, self.other, self.difference)


class Interval(NamedTuple):
    value: float
    lower: float = -math.inf
    upper: float = math.inf
    warnings: tuple[str, ...] = ()
    standard_error: float | None = None  # where the bounds are more than a multiple of it
    valid: bool = True  # False if the log contradicts what the method assumes


class Tally(Protocol):
    """The running sums with which an `Estimator` answers one question."""

    def add(self, rounds: WeightedRounds, /) -> None:
        """Count a block. Blocks come in time order, and each round comes once.

        Args:
            rounds: The block, with its weights.
        """
        ...

    def interval(self, alpha: float, /) -> tuple[float, float, float] | Interval:
        """Give the answer from the rounds so far.

        Args:
            alpha: One minus the level of the two-sided interval.

        Returns:
            The estimate, its lower bound and its upper bound. A bound may be infinite.
        """
        ...


@runtime_checkable
class Estimator(Protocol):
    """A method for `evaluate` and `compare`.

    They go on checking the log, refusing training rounds, and widening the interval by what the
    policy could earn where the log has no support.
    """

    @property
    def name(self) -> str:
        """What results call the method."""
        ...

    def start(self, question: Question, /) -> Tally:
        """Begin on a question. One estimator may be asked several at once.

        Args:
            question: What is to be estimated.

        Returns:
            A new, empty tally.
        """
        ...
