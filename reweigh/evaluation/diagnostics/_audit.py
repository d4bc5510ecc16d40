"""The tests that bear on every estimate. `check`, `learn` and `evaluate` all run them."""

import math
from collections.abc import Callable, Iterable, Iterator

from reweigh._core.candidates import Catalogue
from reweigh._core.log import BanditLog, by_place, header_of
from reweigh._core.views import without_features
from reweigh.evaluation.diagnostics import _findings as findings
from reweigh.evaluation.diagnostics._action_features import dependent_action_features
from reweigh.evaluation.diagnostics._calibration import Calibration, treated_action
from reweigh.evaluation.diagnostics._copies import CopyTest
from reweigh.evaluation.diagnostics._diagnosis import Finding
from reweigh.evaluation.diagnostics._drift import RewardDrift
from reweigh.evaluation.diagnostics._features import Dependent, feature_tests
from reweigh.evaluation.diagnostics._leaks import leak_findings
from reweigh.evaluation.diagnostics._order import OrderTest
from reweigh.evaluation.diagnostics._sampling import IndependentDraws, Sampler, stream
from reweigh.evaluation.diagnostics._tails import heavy_tail
from reweigh.evaluation.diagnostics._units import recurrence

ALPHA = 0.01


class Audit:
    """One pass over a log. `also` are shown each of its `blocks` too, which go by place.

    Attributes:
        findings: What is wrong with the log.
        in_time_order: Whether earlier rows can be taken for earlier rounds.
        after_action: The features that depend on the action.
        model_features: Those that a reward model may use without biasing an estimate.
        model_catalogue: Likewise the candidates, if one model is to serve all actions.
        drifts: Whether rewards surely drift. False unless `drift` was asked for.
        may_drift: Whether they so much as hint at it.
    """

    def __init__(
        self,
        log: BanditLog,
        alpha: float = ALPHA,
        *,
        drift: bool = False,
        blocks: Iterable[BanditLog] | None = None,
        also: Iterable[Callable[[BanditLog], object]] = (),
    ) -> None:
        log = by_place(log)
        self._log, self._alpha = log, alpha
        self._calibration, self._order = Calibration(log), OrderTest(log.n_actions)
        self._drift = RewardDrift(log) if drift else None
        self._lowest, self._highest = math.inf, -math.inf
        draws, sampler, copies = IndependentDraws(log), Sampler(log), CopyTest(log)
        for block in stream(log) if blocks is None else blocks:
            for observe in (*also, copies.add):
                observe(block)
            self._lowest = min(self._lowest, float(block.rewards.min()))
            self._highest = max(self._highest, float(block.rewards.max()))
            for part, rounds in draws.of(block):
                self._order.add(rounds)
                self._calibration.add(rounds, part)
                sampler.add(rounds, part)
                if self._drift:
                    self._drift.add(rounds, part)
        self.sample, self.evidence = sampler.sample(), self._calibration.evidence()
        self.in_time_order = self._order.finding() is None
        self.after_action: tuple[str, ...] = ()
        self.model_features = log.feature_names
        self.drifts = False
        self.findings = [*findings.on_order(self._order.finding()), *self._on_draws()]
        copied = [*copies.findings()]
        self.findings += [*copied, *leak_findings(log, self.after_action, bool(copied))]
        self.findings += self._on_rewards()
        self.may_drift = self.drifts or bool(self._drift and self._drift.trends())

    @property
    def blocks_verdict(self) -> bool:
        return any(findings.blocks_verdict(finding) for finding in self.findings)

    @property
    def model_catalogue(self) -> Catalogue | None:
        return header_of(without_features(self._log[:1], self.after_action)).described_actions

    def inherit(self, whole: "Audit") -> None:
        """Take on what a longer log shows, and this part of it may be too short to."""
        codes = {finding.code for finding in whole.findings}
        self.findings = [*whole.findings, *(f for f in self.findings if f.code not in codes)]
        self.after_action = tuple(dict.fromkeys(whole.after_action + self.after_action))
        self.model_features = tuple(f for f in self.model_features if f in whole.model_features)

    def _on_draws(self) -> Iterator[Finding]:
        """Each fault here would set off the later tests too, so the first one found is named."""
        log, bar = self._log, -math.log(self._alpha)
        dependent, funnels = feature_tests(self.sample, log.n_actions, self._alpha)
        self.model_features = tuple(name for name in log.feature_names if name not in funnels)
        roles = header_of(log).roles
        if roles.unit is None and self.in_time_order:
            outcomes = [each.name for each in dependent if each.set_by_action] + funnels
            if recurring := recurrence(self.sample, roles.keep, outcomes, self._alpha / 10):
                yield findings.on_recurrence(recurring)
                if recurring.keeps_action:
                    return
        mismatch, shortfall = self.evidence.log_e >= bar, self._calibration.shortfall() >= bar
        suspect = mismatch or shortfall or dependent
        treated = treated_action(self.sample, log, self._alpha) if suspect else None
        if treated is not None:
            yield findings.on_chance_of_treatment(log, treated)
        elif mismatch:
            yield findings.on_mismatch(log, self.evidence, self._calibration.plays)
        elif shortfall:
            yield findings.on_shortfall(log)
        elif dependent := dependent + self._dependent_action_features():
            self.after_action = tuple(each.name for each in dependent)
            self.model_features = tuple(
                name for name in self.model_features if name not in self.after_action
            )
            yield from findings.on_dependent_features(log, dependent)

    def _dependent_action_features(self) -> list[Dependent]:
        if (catalogue := header_of(self._log).catalogue) is None:
            return []
        return dependent_action_features(self.sample.rounds, catalogue, self._alpha / 10)

    def _on_rewards(self) -> Iterator[Finding]:
        if self._lowest == self._highest and len(self._log) > 1:
            yield findings.on_constant_reward(self._lowest)
        if index := heavy_tail(self.sample.rounds.rewards):
            yield findings.on_heavy_tail(index)
        # Weights made from false probabilities would turn a logger's learning into drift.
        if self._drift and self.in_time_order and not self.blocks_verdict:
            shift = self._drift.shift(self.sample, self.model_features, self._alpha)
            self.drifts = shift is not None
            if shift:
                yield findings.on_reward_drift(self._log, shift)
