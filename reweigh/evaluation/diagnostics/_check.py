"""One pass over a log, to say whether it can be learned from."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from reweigh._core.log import BanditLog, require_log, rounds_of
from reweigh._core.rounds import Rounds
from reweigh._support.validation import real_number
from reweigh.evaluation.diagnostics import _findings as findings
from reweigh.evaluation.diagnostics._calibration import Calibration, Evidence
from reweigh.evaluation.diagnostics._diagnosis import Diagnosis, Finding
from reweigh.evaluation.diagnostics._drift import RewardDrift, context_shifts
from reweigh.evaluation.diagnostics._exploration import ActionCounts, Exploration
from reweigh.evaluation.diagnostics._order import OrderTest
from reweigh.evaluation.diagnostics._sampling import PARTS, Sample, Sampler, part_edges, stream
from reweigh.evaluation.diagnostics._weights import Weights


def check(log: BanditLog, *, policy: Any = None, alpha: float = 0.01) -> Diagnosis:
    """Diagnose a log: exploration, weights, support, the truth of its probabilities, and drift.

    Weights are those of `policy`, or of uniform play. `alpha` is the false-alarm rate of each of
    three tests: of the probabilities, which holds on adaptive data of any length, and of drift in
    contexts and in rewards, which are large-sample tests. Passing proves nothing: the tests can
    miss a small fault, above all in a short log or with only the chosen propensities.
    """
    alpha = real_number("alpha", alpha, 0, 1, strict=True)
    scan = _Scan(require_log(log), policy)
    sample = scan.sampler.sample()
    evidence = scan.calibration.evidence(sample)
    beta = scan.exploration.decay()
    found = [
        *findings.on_order(scan.order.finding()),
        *_tested(log, scan, sample, evidence, alpha),
        *findings.on_policy(log, scan.weights, scan.support),
        *findings.on_weights(log, scan.weights),
        *findings.on_support(log, scan.support, scan.exploration),
        *findings.on_decay(log, scan.exploration),
        *(Finding("reader", warning) for warning in log.warnings),
    ]
    return Diagnosis(
        rounds=len(log),
        n_actions=log.n_actions,
        features=log.feature_names,
        logged_value=scan.mean_reward,
        gamma_avg=scan.exploration.average,
        gamma_max=scan.exploration.largest,
        gamma_is_lower_bound=not log.has_probabilities,
        gamma_path=scan.exploration.path(),
        beta=beta,
        rate_exponent=_rate_exponent(beta, scan.exploration.largest),
        weights_for="uniform" if scan.weights.is_uniform else "policy",
        ess=scan.weights.ess,
        heaviest=scan.weights.heaviest(),
        unsupported_actions=findings.labels_where(log, scan.support.impossible > 0),
        unplayed_actions=findings.labels_where(log, scan.support.unplayed),
        log_e_value=max(evidence.log_e, 0.0),
        alpha=alpha,
        findings=tuple(sorted(found, key=lambda finding: not finding.serious)),
    )


def _rate_exponent(beta: float | None, gamma_max: float) -> float | None:
    """Excess risk falls like T^-(1-β)/2, and no faster where exploration grows."""
    if beta is None or beta >= 1 or math.isinf(gamma_max):
        return None
    return (max(beta, 0) - 1) / 2


class _Scan:
    """Everything that is summed over the log."""

    def __init__(self, log: BanditLog, policy: Any) -> None:
        self.exploration, self.support = Exploration(log), ActionCounts(log.n_actions)
        self.weights = Weights(log, policy)
        self.calibration, self.rewards = Calibration(log), RewardDrift(log)
        self.sampler, self.order = Sampler(log), OrderTest()
        self.mean_reward, self.lowest, self.highest = 0.0, math.inf, -math.inf
        self._last_batch = None
        edges = log.first_round + part_edges(len(log))
        for block in stream(log, dense=not self.weights.is_uniform):
            self.exploration.add(block)
            self.support.add(block)
            self.order.add(block)
            self.weights.add(block)
            self.mean_reward += float(block.rewards.sum()) / len(log)
            self.lowest = min(self.lowest, float(block.rewards.min()))
            self.highest = max(self.highest, float(block.rewards.max()))
            cuts = (edges - block.first_round).clip(0, len(block))
            for part in range(PARTS):
                rounds = rounds_of(block).cut(cuts[part], cuts[part + 1])
                if log.shared_draws and rounds.size:
                    rounds = self._batch_openers(rounds)
                if rounds.size:
                    self.calibration.add(rounds, part)
                    self.rewards.add(rounds, part)
                    self.sampler.add(rounds, part)

    def _batch_openers(self, rounds: Rounds) -> Rounds:
        """Rounds that share a coin are one draw to the tests, and the first stands for them."""
        opens = np.r_[rounds.batches[0] != self._last_batch, np.diff(rounds.batches) != 0]
        self._last_batch = rounds.batches[-1]
        return rounds.take(opens)


def _tested(
    log: BanditLog, scan: _Scan, sample: Sample, evidence: Evidence, alpha: float
) -> Iterator[Finding]:
    # Weights made from false probabilities would turn a logger's learning into reward drift.
    if evidence.log_e >= -math.log(alpha):
        yield findings.on_mismatch(log, evidence, scan.support)
    elif scan.calibration.shortfall() >= -math.log(alpha):
        yield findings.on_shortfall()
    elif shift := scan.rewards.shift(sample, alpha):
        yield findings.on_reward_drift(log, shift)
    if scan.lowest == scan.highest and len(log) > 1:
        yield findings.on_constant_reward(scan.lowest)
    if shifts := context_shifts(sample, log, alpha):
        yield findings.on_context_drift(log, shifts)
