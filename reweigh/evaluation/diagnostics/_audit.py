"""The tests that bear on every estimate. `check`, `learn` and `evaluate` all run them."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np

from reweigh._support.labels import listed
from reweigh.data.candidates import Catalogue
from reweigh.data.columns import Columns, select_columns
from reweigh.data.extras import KEPT_SHARE, TIME_CLUE
from reweigh.data.log import BanditLog, by_place, changed_log, header_of
from reweigh.data.rounds import Rounds
from reweigh.data.units import Recurrence, find_recurrence, with_unit
from reweigh.data.views import sampled, without_features
from reweigh.evaluation._predictor import RewardPredictor
from reweigh.evaluation.diagnostics import _findings as findings
from reweigh.evaluation.diagnostics._action_features import dependent_action_features
from reweigh.evaluation.diagnostics._calibration import Calibration, treated_action
from reweigh.evaluation.diagnostics._copies import CopyTest
from reweigh.evaluation.diagnostics._design import Holes, find_holes, is_fixed, shut_out_share
from reweigh.evaluation.diagnostics._diagnosis import Finding
from reweigh.evaluation.diagnostics._drift import RewardDrift
from reweigh.evaluation.diagnostics._features import Dependent, feature_tests
from reweigh.evaluation.diagnostics._leaks import leak_findings
from reweigh.evaluation.diagnostics._order import OrderTest
from reweigh.evaluation.diagnostics._sampling import IndependentDraws, Sampler, stream
from reweigh.evaluation.diagnostics._slots import slots_interact
from reweigh.evaluation.diagnostics._tails import heavy_tail

ALPHA = 0.01
_FEWEST_ROUNDS, _WORTH_SAYING = 100, 0.05


def as_drawn(log: BanditLog, found: Recurrence | None) -> BanditLog:
    """With those as its units, if each had one draw of the action."""
    return with_unit(log, found) if found and found.drawn_once else log


def unthinned(log: BanditLog) -> BanditLog:
    """With the logger's own propensities, where the reader took in the chance of being kept."""
    if KEPT_SHARE not in header_of(log).roles.keep:
        return log
    return changed_log(log, header_of(log), _unthinned)


class Audit:
    """One pass over a log. `also` are shown each of its `blocks` too, which go by place.

    Attributes:
        recurrence: What is like a unit, in a log that names none.
        findings: What is wrong with the log.
        is_fixed: Whether the logger did not learn, so that the order of the rows does not matter.
        is_sorted: Whether the rows go by their actions or rewards.
        in_time_order: Whether earlier rows can be taken for earlier rounds.
        outcomes: The features that behave like outcomes, and that no policy may read.
        plain_features: The others.
        model_catalogue: Likewise the candidates, if one model is to serve all actions.
        holes: Where actions had no chance, although the log does not say so.
        drifts: Whether rewards surely drift. False unless `drift` was asked for.
        may_drift: Whether they so much as hint at it.
    """

    def __init__(
        self,
        log: BanditLog,
        alpha: float = ALPHA,
        *,
        drift: bool = False,
        dense: bool = False,
        also: Iterable[Callable[[BanditLog], object]] = (),
    ) -> None:
        self.log = given = by_place(log)
        self.recurrence = find_recurrence(given)
        self._log = log = unthinned(as_drawn(given, self.recurrence))
        self._alpha = alpha
        self._calibration, order = Calibration(log), OrderTest(log.n_actions)
        self._drift = RewardDrift(log) if drift else None
        self._lowest, self._highest = math.inf, -math.inf
        draws, sampler = IndependentDraws(log), Sampler(log)
        copies = CopyTest(log if self.recurrence and self.recurrence.column else given)
        for block in stream(log, dense=dense):
            for observe in (*also, copies.add):
                observe(block)
            self._lowest = min(self._lowest, float(block.rewards.min()))
            self._highest = max(self._highest, float(block.rewards.max()))
            for part, rounds, numbers in draws.of(block):
                order.add(rounds)
                self._calibration.add(rounds, part)
                sampler.add(rounds, part, numbers)
                if self._drift:
                    self._drift.add(rounds, part)
        self.sample = sampler.sample()
        self.is_fixed = is_fixed(log, self.sample)
        self.is_sorted = order.is_sorted() or header_of(log).count is not None
        self.in_time_order = not self.is_sorted and order.finding() is None
        self.evidence = self._calibration.evidence(by_stretch=not self.is_sorted)
        self.findings = [
            Finding("reader", fault, serious=True) for fault in header_of(log).faults.values()
        ]
        self.findings += findings.on_order(None if self.is_fixed else order.finding())
        dependent, telling = feature_tests(
            self.sample, log.n_actions, alpha, header_of(log).unvouched
        )
        self.outcomes = tuple(name for name in telling if name in header_of(log).unvouched)
        suspects = [*self.outcomes, *(each.name for each in dependent if each.is_outcome)]
        self.holes = find_holes(log, self.sample, suspects, self.in_time_order)
        copied = [*copies.findings()]
        is_by_row = header_of(log).count and self.recurrence and self.recurrence.drawn_once
        if self.recurrence and not (copied or is_by_row):
            self.findings.append(findings.on_recurrence(self.recurrence))
        self.findings += self._on_draws(dependent)
        self.findings += [*copied, *leak_findings(log, self.outcomes)]
        self.findings += [findings.on_slots()] * slots_interact(log)
        self.drifts = False
        self.findings += self._on_rewards()
        self.may_drift = self.drifts or bool(self._drift and self._drift.trends())

    @property
    def blocks_verdict(self) -> bool:
        return any(finding.blocks_verdict for finding in self.findings)

    @property
    def plain_features(self) -> tuple[str, ...]:
        return tuple(name for name in self._log.feature_names if name not in self.outcomes)

    @property
    def vouched_features(self) -> tuple[str, ...]:
        unvouched = header_of(self._log).unvouched
        return tuple(name for name in self.plain_features if name not in unvouched)

    @cached_property
    def vouching_notes(self) -> list[str]:
        """How much narrower an interval would be if the user vouched for the other columns."""
        unused = [name for name in self.plain_features if name not in self.vouched_features]
        if not unused or len(self.log) < _FEWEST_ROUNDS:
            return []
        log = with_unit(self._log, self.recurrence) if self.recurrence else self._log
        now, then = (
            RewardPredictor(
                log, select_columns(names, self.sample.contexts), self.model_catalogue
            ).unexplained_spread()
            for names in (self.vouched_features, self.plain_features)
        )
        if not then < (1 - _WORTH_SAYING) * now:
            return []
        return [
            f"The interval does not lean on {listed(unused, 10)}, since any of them may have been "
            "recorded after the action. Naming those that were known before it, in --features, "
            f"would make it up to about {1 - then / now:.0%} narrower."
        ]

    @property
    def model_catalogue(self) -> Catalogue | None:
        return header_of(without_features(self._log[:1], self.outcomes)).described_actions

    def inherit(self, whole: "Audit") -> None:
        """Take on what a longer log shows, and this part of it may be too short to."""
        codes = {finding.code for finding in whole.findings}
        codes |= {"reward_leak"} if {*self.outcomes} <= {*whole.outcomes} else set()
        self.findings = [*whole.findings, *(f for f in self.findings if f.code not in codes)]
        self.outcomes = tuple(dict.fromkeys(whole.outcomes + self.outcomes))
        self.recurrence = whole.recurrence or self.recurrence
        self.is_fixed |= whole.is_fixed
        # A part's rounds may be numbered anew, so it keeps its own gaps among those.
        gaps = (*(gap for gap in whole.holes.gaps if gap.feature), *self.holes.gaps)
        self.holes = Holes(self.holes.by_chance | whole.holes.by_chance, gaps)

    def _on_draws(self, dependent: list[Dependent]) -> Iterator[Finding]:
        """Each fault here would set off the later tests too, so the first one found is named."""
        log, bar = self._log, -math.log(self._alpha)
        mismatch, shortfall = self.evidence.log_e >= bar, self._calibration.shortfall() >= bar
        if shortfall:  # actions that surely had no chance are bounded, and explain as much of it
            shut_out = shut_out_share(self.holes, sampled(log, 4096)[0])
            shortfall = self._calibration.shortfall(shut_out) >= bar
        dates, guessed = self._dependent_dates(), self.outcomes
        suspect = mismatch or shortfall or dependent
        treated = treated_action(self.sample, log, self._alpha) if suspect else None
        if treated is not None:
            yield findings.on_chance_of_treatment(log, treated)
        elif dates:
            yield findings.on_changing_shares(log, dates[0])
        elif mismatch:
            yield findings.on_mismatch(log, self.evidence, self._calibration.plays)
        elif shortfall:
            yield findings.on_shortfall(log)
        elif dependent := dependent + self._dependent_action_features():
            guessed = tuple(name for name in guessed if name not in [d.name for d in dependent])
            self.outcomes = (*(each.name for each in dependent), *guessed)
            yield from findings.on_dependent_features(log, dependent)
        yield from findings.on_telling_features(guessed)

    def _dependent_dates(self) -> list[Dependent]:
        """Any column of dates may be the time. The log's own is tested if row order cannot be."""
        roles, extras = header_of(self._log).roles, self.sample.rounds.extras
        dates = {name: extras[clue] for name, clue in roles.clues(TIME_CLUE).items()}
        if roles.time is not None:
            ranks = np.unique(extras[roles.time], return_inverse=True)[1]
            dates = {roles.time: ranks} if self.is_sorted else {}
        if not dates:
            return []
        times = Columns(np.column_stack([*dates.values()]).astype(float), [*dates])
        tests = feature_tests(
            self.sample._replace(contexts=times), self._log.n_actions, self._alpha
        )
        return [each for each in tests.dependent if roles.time or each.name not in tests.telling]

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
            shift = self._drift.shift(self.sample, self.plain_features, self._alpha)
            self.drifts = shift is not None
            if shift:
                yield findings.on_reward_drift(self._log, shift)


def _unthinned(rounds: Rounds) -> Rounds:
    kept = np.nan_to_num(rounds.extras[KEPT_SHARE], nan=1)
    return rounds._replace(propensities=np.minimum(rounds.propensities / kept, 1))
