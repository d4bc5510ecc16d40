"""`check`: a log's diagnosis, and whatever `learn` would refuse it for.

The refusals come from the very functions that raise them in `learn`, so that the two agree.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from reweigh._support.validation import real_number
from reweigh.data.log import BanditLog
from reweigh.evaluation._limits import require_learnable
from reweigh.evaluation.diagnostics._audit import ALPHA, Audit
from reweigh.evaluation.diagnostics._check import diagnose
from reweigh.evaluation.diagnostics._diagnosis import REFUSED, Diagnosis, Finding
from reweigh.evaluation.intervals._holdout import held_out
from reweigh.evaluation.intervals._range import require_workable
from reweigh.protocols import AnyPolicy

_OPENING_ROUNDS = 250_000


def check(log: BanditLog, *, policy: AnyPolicy | None = None, alpha: float = ALPHA) -> Diagnosis:
    """Say whether a log can be learned from, and what to do where it cannot.

    It looks at exploration, weights and support, the truth of the logged probabilities, features
    that depend on the action, customers who recur, heavy tails and drift. It also says what
    `learn` would refuse. Passing proves nothing: the tests can miss a small fault, above all in a
    short log or with only the chosen propensities.

    Args:
        log: The rounds, in time order.
        policy: Whose weights and support to look at. By default they are those of uniform play.
        alpha: The most that each test's rate of false alarms may be.

    Returns:
        The log's figures, with a `verdict` and the `findings` behind it.

    Examples:
        >>> import numpy as np, reweigh
        >>> rng = np.random.default_rng(0)
        >>> log = reweigh.BanditLog(
        ...     None, rng.integers(2, size=500), rng.random(500), propensities=[0.5] * 500
        ... )
        >>> check(log).verdict
        'sound'
    """
    refusals: dict[str, Finding] = {}

    @contextmanager
    def noting(what: str, advice: str, serious: bool = True) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            message = f"`learn` refuses {what}: {str(error).removesuffix('.')}."
            refusals.setdefault(what, Finding(REFUSED, message, advice, serious))

    def add(block: BanditLog) -> None:
        with noting("a number in this log", "Correct it, or leave its row out."):
            require_workable(block)

    diagnosis, audit = diagnose(log, policy, real_number("alpha", alpha, 0, 1, strict=True), [add])
    advice = "Collect more, or learn without an interval, with --holdout 0."
    with noting("to judge a policy on this log", advice, serious=len(log) > 1):
        _require_a_holdout(log, audit)
    with noting("a log of this size", "`evaluate` can still judge a policy on it.", serious=False):
        require_learnable(log, audit.outcomes)
    found = sorted([*refusals.values(), *diagnosis.findings], key=lambda each: not each.serious)
    return replace(diagnosis, findings=tuple(found))


def _require_a_holdout(log: BanditLog, audit: Audit) -> None:
    """Splitting takes memory for every round, so a long log is split only if its opening fails."""
    with warnings.catch_warnings(action="ignore"):
        try:
            held_out(log[:_OPENING_ROUNDS], audit)
        except ValueError:
            held_out(log, audit)
