"""What an estimator is asked, what it is shown, and what it answers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from reweigh.data.log import BanditLog
from reweigh.evaluation.estimators._survey import Range, Survey
from reweigh.evaluation.weights._importance import ImportanceWeights

if TYPE_CHECKING:
    from reweigh.models.forward import ModelRecipe

Against = Literal["nothing", "logger", "greedy", "policy"]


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
    survey: Survey  # of the rounds shown so far
    recipe: "Callable[[], ModelRecipe]"
    growing: bool  # whether more rounds may follow those of `log`
    steady: bool  # whether the answer can be taken to be the same in every round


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
    ) -> None:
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
