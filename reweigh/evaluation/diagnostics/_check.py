"""One pass over a log, for its figures and what is wrong with it."""

import math
from collections.abc import Callable, Iterable

from reweigh.data.log import BanditLog, by_place, header_of, require_log
from reweigh.evaluation.diagnostics import _findings as findings
from reweigh.evaluation.diagnostics._audit import ALPHA, Audit
from reweigh.evaluation.diagnostics._diagnosis import Diagnosis, Finding
from reweigh.evaluation.diagnostics._drift import context_shifts
from reweigh.evaluation.diagnostics._exploration import ActionCounts, Exploration
from reweigh.evaluation.weights._tally import PolicyTally
from reweigh.protocols import AnyPolicy


def diagnose(
    log: BanditLog,
    policy: AnyPolicy | None = None,
    alpha: float = ALPHA,
    also: Iterable[Callable[[BanditLog], object]] = (),
) -> tuple[Diagnosis, Audit]:
    """`also` are shown each block."""
    n_actions, log = require_log(log).n_actions, by_place(log)
    exploration, counts = Exploration(log), ActionCounts(log)
    tally, shares_of_mean = PolicyTally(log, policy), []
    audit = Audit(
        log,
        alpha,
        drift=True,
        dense=not tally.is_uniform,
        also=[
            *also,
            exploration.add,
            counts.add,
            tally.add,
            lambda block: shares_of_mean.append(float(block.rewards.sum()) / len(log)),
        ],
    )
    beta, shifts = exploration.decay(), context_shifts(audit.sample, log, alpha)
    shifts *= not audit.is_sorted
    found = [
        *audit.findings,
        *([findings.on_context_drift(log, shifts)] if shifts else []),
        *(() if tally.is_uniform else findings.on_policy(tally.support, counts)),
        *findings.on_weights(tally.weights),
        *findings.on_support(log, counts, exploration),
        *findings.on_holes(log, audit.holes),
        *findings.on_decay(log, exploration),
        *(Finding("reader", warning) for warning in header_of(log).concerns),
    ]
    diagnosis = Diagnosis(
        rounds=len(log),
        n_actions=n_actions,
        features=log.feature_names,
        action_features=catalogue.features.names if (catalogue := header_of(log).catalogue) else (),
        logged_value=sum(shares_of_mean),
        gamma_avg=exploration.average,
        gamma_max=exploration.largest,
        gamma_is_lower_bound=not log.has_probabilities,
        gamma_path=exploration.path(),
        beta=beta,
        rate_exponent=_rate_exponent(beta, exploration.largest),
        weights_for="uniform" if tally.is_uniform else "policy",
        ess=tally.weights.ess,
        heaviest=tally.weights.heaviest(),
        unsupported_actions=findings.labels_where(log, counts.impossible > 0),
        unplayed_actions=findings.labels_where(log, counts.unplayed),
        log_e_value=max(audit.evidence.log_e, 0.0),
        alpha=alpha,
        findings=tuple(sorted(found, key=lambda finding: not finding.serious)),
        notes=header_of(log).notes,
    )
    return diagnosis, audit


def _rate_exponent(beta: float | None, gamma_max: float) -> float | None:
    """Excess risk falls like T^-(1-β)/2, and no faster where exploration grows."""
    if beta is None or beta >= 1 or math.isinf(gamma_max):
        return None
    return (max(beta, 0) - 1) / 2
