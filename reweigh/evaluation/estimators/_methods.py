"""The built-in estimators, each with what it needs and what it promises.

The tallies that load numba are imported when they are started, since the others do without it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from reweigh.data.log import BanditLog, header_of
from reweigh.evaluation._weights import Weigher
from reweigh.evaluation.estimators._confidence_sequence import ConfidenceSequence, level_of_one_look
from reweigh.evaluation.estimators._moments import TextbookTally
from reweigh.evaluation.estimators._protocol import Estimator, Question, Range, Tally


@dataclass(frozen=True)
class Method:
    """An `Estimator`, with what its callers must know of it."""

    name: str
    start: Callable[[Question], Tally]
    uses_model: bool = True
    trusts_model: bool = False  # so that reads every feature that is not like an outcome
    weighs_time: bool = False  # so rewards are tested for drift
    is_exact: bool = False  # even for choices without support, given the rewards' range
    is_literal: bool = False  # weights are as they were logged, and no value is clipped
    is_watched: bool = False  # so an interval for one look must be widened to hold at all
    groups: str | None = None  # a column of the candidates, a number of groups, or "" for any

    @property
    def groups_actions(self) -> bool:
        """Whether the plays of one action support the others in its group."""
        return self.groups is not None

    @property
    def bears_estimates(self) -> bool:
        """Whether it holds with estimated propensities: it is doubly robust, and for one look."""
        return self.uses_model and not (self.trusts_model or self.is_watched)

    def given(self, log: BanditLog, reward_range: Range | None) -> "Method":
        """The exact form of "anytime" needs a range, and rounds that are drawn one by one."""
        can_be_exact = self.is_watched and reward_range and header_of(log).roles.unit is None
        return _EXACT_ANYTIME if can_be_exact else self

    def level(self, alpha: float, rounds: int) -> float:
        """What the tally is asked for, so that the interval misses with the chance `alpha`."""
        return level_of_one_look(alpha, rounds) if self.is_watched else alpha

    def weighing(self, log: BanditLog, features: tuple[str, ...]) -> Callable[[Weigher], Weigher]:
        """From a policy's own weights to those that it is shown. `features` are the actions'."""
        if self.groups is None:
            return lambda weigh: weigh
        from reweigh.evaluation.estimators._model_based import ActionGroups

        return ActionGroups(log, features, self.groups).weigher


def _stabilized(question: Question, growing: bool = False) -> Tally:
    from reweigh.evaluation.estimators._stabilized import StabilizedTally

    return StabilizedTally(question, growing)


def _model_based(question: Question, grouped: bool = False) -> Tally:
    from reweigh.evaluation.estimators._model_based import DirectTally, GroupedTally

    return GroupedTally(question) if grouped else DirectTally(question)


METHODS = {
    method.name: method
    for method in (
        Method("stabilized", _stabilized, weighs_time=True),
        Method("anytime", partial(_stabilized, growing=True), weighs_time=True, is_watched=True),
        Method("dr", partial(TextbookTally, "dr")),
        Method("dm", _model_based, trusts_model=True),
        Method("offcem", partial(_model_based, grouped=True), trusts_model=True, groups=""),
        Method("ips", partial(TextbookTally, "ips"), uses_model=False, is_literal=True),
        Method("snips", partial(TextbookTally, "snips"), uses_model=False, is_literal=True),
    )
}
_EXACT_ANYTIME = Method("anytime", ConfidenceSequence, uses_model=False, is_exact=True)


def as_method(method: str | Estimator) -> Method:
    if isinstance(method, Estimator) and not isinstance(method, type):
        return Method(str(method.name), method.start, is_literal=True)
    if isinstance(method, str) and method.startswith("offcem:"):
        return replace(METHODS["offcem"], groups=method.partition(":")[2].strip())
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(
            f"method must be one of {', '.join(METHODS)}, or an Estimator with `name` and `start`, "
            f"not {method!r}"
        )
    return METHODS[method]
