"""`check`: a log's figures, what is wrong with it, and whatever `learn` would refuse it for.

The refusals come from the very functions that raise them in `learn`, so that the two agree.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from reweigh._support.validation import real_number
from reweigh.data.log import BanditLog, by_place, header_of, require_log
from reweigh.evaluation._limits import require_learnable, require_workable
from reweigh.evaluation._splits import held_out
from reweigh.evaluation._weights import PolicyTally
from reweigh.evaluation.diagnostics._audit import ALPHA, Audit
from reweigh.evaluation.diagnostics._design import on_holes
from reweigh.evaluation.diagnostics._diagnosis import REFUSED, Diagnosis, Finding, labels_where
from reweigh.evaluation.diagnostics._drift import context_shifts, on_context_drift
from reweigh.evaluation.diagnostics._exploration import (
    ActionCounts,
    Exploration,
    on_decay,
    on_policy,
    on_support,
    on_weights,
)
from reweigh.evaluation.diagnostics._overlap import balance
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
    design = audit.recurrence, audit.is_sorted and audit.is_fixed
    with warnings.catch_warnings(action="ignore"):
        try:
            held_out(log[:_OPENING_ROUNDS], *design)
        except ValueError:
            held_out(log, *design)


def diagnose(
    log: BanditLog,
    policy: AnyPolicy | None = None,
    alpha: float = ALPHA,
    also: Iterable[Callable[[BanditLog], object]] = (),
    realised: Sequence[str] = (),
) -> tuple[Diagnosis, Audit]:
    """`also` and `realised` are as for an `Audit`."""
    n_actions, log = require_log(log).n_actions, by_place(log)
    exploration, counts = Exploration(log), ActionCounts(log)
    tally = PolicyTally(log, policy)
    also = [*also, exploration.add, counts.add, tally.add]
    audit = Audit(log, alpha, drift=True, dense=not tally.is_uniform, also=also, realised=realised)
    beta, shifts = exploration.decay(), context_shifts(audit.sample, log, alpha)
    shifts *= not audit.is_sorted
    found = [
        *audit.findings,
        *([on_context_drift(log, shifts)] if shifts else []),
        *(() if tally.is_uniform else on_policy(tally.support, counts)),
        *on_weights(tally.weights),
        *(() if audit.overlap else on_support(log, counts, exploration)),
        *on_holes(log, audit.holes),
        *(() if audit.overlap else on_decay(log, exploration)),
        *(Finding("reader", warning) for warning in header_of(log).concerns),
    ]
    diagnosis = Diagnosis(
        rounds=len(log),
        n_actions=n_actions,
        features=log.feature_names,
        action_features=catalogue.features.names if (catalogue := header_of(log).catalogue) else (),
        logged_value=audit.mean_reward,
        gamma_avg=exploration.average,
        gamma_max=exploration.largest,
        gamma_is_lower_bound=not log.has_probabilities,
        gamma_path=exploration.path(),
        beta=beta,
        rate_exponent=_rate_exponent(beta, exploration.largest),
        weights_for="uniform" if tally.is_uniform else "policy",
        ess=tally.weights.ess,
        heaviest=tally.weights.heaviest(),
        unsupported_actions=labels_where(log, counts.impossible > 0),
        unplayed_actions=labels_where(log, counts.unplayed),
        log_e_value=max(audit.evidence.log_e, 0.0),
        alpha=alpha,
        findings=tuple(sorted(found, key=lambda finding: not finding.serious)),
        notes=header_of(log).notes,
        overlap=audit.overlap.result() if audit.overlap else (),
        balance=balance(log) if audit.overlap else (),
    )
    return diagnosis, audit


def _rate_exponent(beta: float | None, gamma_max: float) -> float | None:
    """Excess risk falls like T^-(1-β)/2, and no faster where exploration grows."""
    if beta is None or beta >= 1 or math.isinf(gamma_max):
        return None
    return (max(beta, 0) - 1) / 2
