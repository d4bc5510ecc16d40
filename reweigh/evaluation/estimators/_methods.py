"""The built-in estimators, by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from reweigh.evaluation.estimators._confidence_sequence import ConfidenceSequence
from reweigh.evaluation.estimators._protocol import Estimator, Question, Tally
from reweigh.evaluation.estimators._textbook import TextbookTally


@dataclass(frozen=True)
class Method:
    """An estimator, with what its callers must know of it. A user's own has the defaults."""

    name: str
    start: Callable[[Question], Tally]
    uses_model: bool = True
    weighs_time: bool = False
    trusts_model: bool = False  # if so, it is given every feature that is not like an outcome
    is_exact: bool = False  # even for choices without support, given the rewards' range
    is_watched: bool = False  # whether the level is made stricter, to hold at every look
    keeps_value_in_range: bool = True  # otherwise the textbook's figure is reported as it is
    grouped_by: str | None = None  # if set, it is shown policies spread over groups of actions


# These load numba, which the other methods do without.
def _stabilized(question: Question) -> Tally:
    from reweigh.evaluation.estimators.stabilized._tally import StabilizedTally

    return StabilizedTally(question)


def _direct(question: Question) -> Tally:
    from reweigh.evaluation.estimators._direct import DirectTally

    return DirectTally(question)


def _grouped(question: Question) -> Tally:
    from reweigh.evaluation.estimators._grouped import GroupedTally

    return GroupedTally(question)


METHODS = {
    method.name: method
    for method in (
        Method("stabilized", _stabilized, weighs_time=True),
        Method("anytime", _stabilized, weighs_time=True, is_watched=True),
        Method("dr", partial(TextbookTally, "dr")),
        Method("dm", _direct, trusts_model=True),
        Method("offcem", _grouped, trusts_model=True, grouped_by=""),
        Method("ips", partial(TextbookTally, "ips"), uses_model=False, keeps_value_in_range=False),
        Method(
            "snips", partial(TextbookTally, "snips"), uses_model=False, keeps_value_in_range=False
        ),
    )
}
EXACT_ANYTIME = Method("anytime", ConfidenceSequence, uses_model=False, is_exact=True)


def as_method(method: str | Estimator) -> Method:
    if isinstance(method, Estimator) and not isinstance(method, type):
        return Method(str(method.name), method.start, keeps_value_in_range=False)
    if isinstance(method, str) and method.startswith("offcem:"):
        return replace(METHODS["offcem"], grouped_by=method.partition(":")[2].strip())
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(
            f"method must be one of {', '.join(METHODS)}, or an Estimator with `name` and `start`, "
            f"not {method!r}"
        )
    return METHODS[method]
