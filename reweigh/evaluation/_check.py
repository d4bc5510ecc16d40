"""`check`: a log's figures, what is wrong with it, and whatever `learn` would refuse it for.

The refusals come from the very functions that raise them in `learn`, so that the two agree.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Self

from reweigh._support.spreading import Cluster, spreading
from reweigh._support.validation import real_number
from reweigh.data.kinds import kinds_of
from reweigh.data.log import BanditLog, header_of
from reweigh.data.places import by_place
from reweigh.evaluation._limits import (
    most_rounds_learned,
    on_unread_dates,
    require_learnable,
    require_workable,
)
from reweigh.evaluation._passes import Mergeable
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


def check(
    log: BanditLog,
    *,
    policy: AnyPolicy | None = None,
    alpha: float = ALPHA,
    cluster: Cluster | None = None,
) -> Diagnosis:
    """Say whether a log can be learned from, and what to do where it cannot.

    It looks at exploration, weights and support, the truth of the logged probabilities, features
    that depend on the action, customers who recur, heavy tails and drift. It also says what
    `learn` would refuse. Passing proves nothing: the tests can miss a small fault, above all in a
    short log or with only the chosen propensities.

    Args:
        log: The rounds, in time order.
        policy: Whose weights and support to look at. By default they are those of uniform play.
        alpha: The most that each test's rate of false alarms may be.
        cluster: As for `evaluate`.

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
    refusals: list[Finding] = []

    @contextmanager
    def noting(what: str, advice: str, serious: bool = True) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            message = f"`learn` refuses {what}: {str(error).removesuffix('.')}."
            refusals.append(Finding(REFUSED, message, advice, serious))

    with spreading(cluster):
        figures = _Figures(by_place(log), policy)
        diagnosis, audit = _diagnosed(log, figures, real_number("alpha", alpha, 0, 1, strict=True))
        with noting("a number in this log", "Correct it, or leave its row out."):
            if figures.unworkable.error:
                raise figures.unworkable.error
        advice = "Collect more, or learn without an interval, with --holdout 0."
        with noting("to judge a policy on this log", advice, serious=len(log) > 1):
            _require_a_holdout(log, audit)
        advice = "`evaluate` can still judge a policy on it."
        with noting("a log of this size", advice, serious=False):
            require_learnable(log[: most_rounds_learned(log)], audit.outcomes)
    dates = [Finding("unread_date", message) for message in on_unread_dates(log, audit.outcomes)]
    found = sorted([*refusals, *diagnosis.findings, *dates], key=lambda each: not each.serious)
    return replace(diagnosis, findings=tuple(found))


def _require_a_holdout(log: BanditLog, audit: Audit) -> None:
    """Splitting takes memory for every round, so a long log is split only if its opening fails."""
    design = audit.recurrence, audit.is_sorted and audit.is_fixed
    with warnings.catch_warnings(action="ignore"):
        try:
            held_out(log[:_OPENING_ROUNDS], *design)
        except ValueError:
            held_out(log, *design)


class _Unworkable:
    """The first number that cannot be worked with."""

    error: ValueError | None = None

    def add(self, block: BanditLog) -> None:
        try:
            require_workable(block)
        except ValueError as error:
            self.error = self.error or error

    def merge(self, later: Self) -> None:
        self.error = self.error or later.error


class _Figures:
    """What `check` counts beside the audit."""

    def __init__(self, log: BanditLog, policy: AnyPolicy | None) -> None:
        self._log, self.policy = log, PolicyTally(log, policy)
        self._begin(0)

    def starting_at(self, row: int) -> Self:
        fresh = copy(self)
        fresh.policy = self.policy.anew(self._log)
        fresh._begin(row)
        return fresh

    def add(self, block: BanditLog) -> None:
        for tally in (self.unworkable, self.exploration, self.counts, self.policy):
            tally.add(block)

    def _begin(self, row: int) -> None:
        self.exploration, self.counts = Exploration(self._log, row), ActionCounts(self._log)
        self.unworkable = _Unworkable()
        self.tallies: list[Mergeable] = [self.unworkable, self.exploration, self.counts]
        self.tallies += [self.policy.weights, self.policy.support]


def diagnose(log: BanditLog, realised: Sequence[str] = ()) -> tuple[Diagnosis, Audit]:
    """`realised` is as for an `Audit`."""
    return _diagnosed(log, _Figures(by_place(log), None), ALPHA, realised)


def _diagnosed(
    log: BanditLog, figures: _Figures, alpha: float, realised: Sequence[str] = ()
) -> tuple[Diagnosis, Audit]:
    n_actions, log = log.n_actions, by_place(log)
    exploration, counts, tally = figures.exploration, figures.counts, figures.policy
    dense = not tally.is_uniform
    audit = Audit(log, alpha, drift=True, dense=dense, also=[figures], realised=realised)
    beta, shifts = exploration.decay(), context_shifts(audit.sample, log, alpha)
    shifts *= not audit.is_sorted
    found = [
        *audit.findings,
        *([on_context_drift(log, shifts)] if shifts else []),
        *(() if tally.is_uniform else on_policy(tally.support, counts)),
        *on_weights(tally.weights),
        *(() if audit.overlap else on_support(log, counts, exploration)),
        *on_holes(log, audit.holes, audit.sample),
        *(() if audit.overlap else on_decay(log, exploration)),
        *(Finding("reader", warning) for warning in header_of(log).concerns),
    ]
    diagnosis = Diagnosis(
        rounds=len(log),
        n_actions=n_actions,
        action_range=log.action_range,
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
        kinds=kinds_of(audit.sample.contexts, header_of(log).kinds),
        action_kinds=kinds_of(catalogue.features, header_of(log).kinds) if catalogue else {},
    )
    return diagnosis, audit


def _rate_exponent(beta: float | None, gamma_max: float) -> float | None:
    """Excess risk falls like T^-(1-β)/2, and no faster where exploration grows."""
    if beta is None or beta >= 1 or math.isinf(gamma_max):
        return None
    return (max(beta, 0) - 1) / 2
