"""The built-in estimators, each with what it needs and what it promises.

The tallies that load numba are imported when they are started, since the others do without it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Literal

from reweigh.data.log import BanditLog, header_of
from reweigh.evaluation._weights import Weigher
from reweigh.evaluation.estimators._confidence_sequence import ConfidenceSequence, level_of_one_look
from reweigh.evaluation.estimators._moments import TextbookTally
from reweigh.evaluation.estimators._protocol import Estimator, Question, Range, Tally


class Method(ABC):
    """An `Estimator` whose type declares what its callers must know of it."""

    name: str
    uses_model: ClassVar[bool] = True
    trusts_model: ClassVar[bool] = False  # so that reads every feature that is not like an outcome
    weighs_time: ClassVar[bool] = False  # so rewards are tested for drift
    groups_actions: ClassVar[bool] = False  # so the plays of one support the others in its group
    is_exact: ClassVar[bool] = False  # even for choices without support, given the rewards' range
    is_literal: ClassVar[bool] = False  # weights are as they were logged, and no value is clipped

    @abstractmethod
    def start(self, question: Question, /) -> Tally: ...

    def given(self, log: BanditLog, reward_range: Range | None) -> "Method":
        """Its best form for this log, and for what is known of the rewards."""
        return self

    def level(self, alpha: float, rounds: int) -> float:
        """What the tally is asked for, so that the interval misses with the chance `alpha`."""
        return alpha

    def weighing(self, log: BanditLog, features: tuple[str, ...]) -> Callable[[Weigher], Weigher]:
        """From a policy's own weights to those that it is shown. `features` are the actions'."""
        return lambda weigh: weigh


class Stabilized(Method):
    name = "stabilized"
    weighs_time = True

    def start(self, question: Question, /) -> Tally:
        from reweigh.evaluation.estimators._stabilized import StabilizedTally

        return StabilizedTally(question)


class Anytime(Method):
    """The default interval, at a level that holds at every look."""

    name = "anytime"
    weighs_time = True

    def start(self, question: Question, /) -> Tally:
        from reweigh.evaluation.estimators._stabilized import StabilizedTally

        return StabilizedTally(question, growing=True)

    def given(self, log: BanditLog, reward_range: Range | None) -> Method:
        """The exact form needs a range, and rounds that are drawn one by one."""
        return ExactAnytime() if reward_range and header_of(log).roles.unit is None else self

    def level(self, alpha: float, rounds: int) -> float:
        return level_of_one_look(alpha, rounds)


class ExactAnytime(Method):
    name = "anytime"
    uses_model, is_exact = False, True

    def start(self, question: Question, /) -> Tally:
        return ConfidenceSequence(question)


class DoublyRobust(Method):
    name = "dr"

    def start(self, question: Question, /) -> Tally:
        return TextbookTally("dr", question)


class PlainWeighting(Method):
    name: Literal["ips", "snips"]
    uses_model, is_literal = False, True

    def __init__(self, name: Literal["ips", "snips"]) -> None:
        self.name = name

    def start(self, question: Question, /) -> Tally:
        return TextbookTally(self.name, question)


class DirectMethod(Method):
    name = "dm"
    trusts_model = True

    def start(self, question: Question, /) -> Tally:
        from reweigh.evaluation.estimators._model_based import DirectTally

        return DirectTally(question)


class Offcem(Method):
    name = "offcem"
    trusts_model = groups_actions = True

    def __init__(self, by: str = "") -> None:
        self._by = by  # a column of the candidates, or a number of groups

    def start(self, question: Question, /) -> Tally:
        from reweigh.evaluation.estimators._model_based import GroupedTally

        return GroupedTally(question)

    def weighing(self, log: BanditLog, features: tuple[str, ...]) -> Callable[[Weigher], Weigher]:
        from reweigh.evaluation.estimators._model_based import ActionGroups

        return ActionGroups(log, features, self._by).weigher


class OwnMethod(Method):
    """A user's `Estimator`."""

    is_literal = True

    def __init__(self, estimator: Estimator) -> None:
        self.name, self._estimator = str(estimator.name), estimator

    def start(self, question: Question, /) -> Tally:
        return self._estimator.start(question)


METHODS = {
    method.name: method
    for method in (
        Stabilized(),
        Anytime(),
        DoublyRobust(),
        DirectMethod(),
        Offcem(),
        PlainWeighting("ips"),
        PlainWeighting("snips"),
    )
}


def as_method(method: str | Estimator) -> Method:
    if isinstance(method, Estimator) and not isinstance(method, type):
        return OwnMethod(method)
    if isinstance(method, str) and method.startswith("offcem:"):
        return Offcem(method.partition(":")[2].strip())
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(
            f"method must be one of {', '.join(METHODS)}, or an Estimator with `name` and `start`, "
            f"not {method!r}"
        )
    return METHODS[method]
