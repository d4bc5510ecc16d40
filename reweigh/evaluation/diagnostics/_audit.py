"""The tests that bear on every estimate. `check`, `learn` and `evaluate` all run them."""

import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Self

import numpy as np

from reweigh._support.labels import listed
from reweigh.data.candidates import Catalogue
from reweigh.data.columns import Columns, as_columns, select_columns
from reweigh.data.extras import CAUSE_CLUE, KEPT_SHARE, TIME_CLUE
from reweigh.data.kinds import DATE
from reweigh.data.log import BanditLog, changed_log, columns_of, each_stretch, header_of, held_log
from reweigh.data.places import by_bin, by_place
from reweigh.data.rounds import Rounds
from reweigh.data.units import Recurrence, find_recurrence, with_unit
from reweigh.data.views import sampled, without_features
from reweigh.evaluation._passes import LogPass, read_through
from reweigh.evaluation._predictor import RewardPredictor
from reweigh.evaluation.diagnostics import _calibration as calibration
from reweigh.evaluation.diagnostics import _features as features
from reweigh.evaluation.diagnostics import _overlap as overlap
from reweigh.evaluation.diagnostics._counts import ReturnTally, on_broken_split, on_totals
from reweigh.evaluation.diagnostics._dependence import (
    CopyTally,
    OrderTally,
    on_recurrence,
    on_slots,
    slots_interact,
)
from reweigh.evaluation.diagnostics._design import Holes, find_holes, is_fixed, shut_out_share
from reweigh.evaluation.diagnostics._diagnosis import Finding, number
from reweigh.evaluation.diagnostics._drift import DriftTally, on_reward_drift
from reweigh.evaluation.diagnostics._features import Dependent, feature_tests
from reweigh.evaluation.diagnostics._readings import (
    all_dependent_action_features,
    all_feature_tests,
)
from reweigh.evaluation.diagnostics._sampling import (
    DrawnRounds,
    IndependentDraws,
    Sample,
    SampleTally,
    stream,
)
from reweigh.io.ingest.assignment import own_shares

ALPHA = 0.01
_FEWEST_ROUNDS, _WORTH_SAYING = 100, 0.05
_HEAVY_TAIL = 0.55  # from 1/2 on, a power law has no variance
_FEWEST_IN_TAIL = 10


def as_drawn(log: BanditLog, found: Recurrence | None) -> BanditLog:
    """With those as its units, if each had one draw of the action."""
    return with_unit(log, found) if found and found.drawn_once else log


def unthinned(log: BanditLog) -> BanditLog:
    """With the logger's own propensities, where the reader took in the chance of being kept."""
    if KEPT_SHARE not in header_of(log).roles.keep:
        return log
    return changed_log(log, header_of(log), _unthinned)


def _unthinned(rounds: Rounds) -> Rounds:
    kept = np.nan_to_num(rounds.extras[KEPT_SHARE], nan=1)
    return rounds._replace(propensities=np.minimum(rounds.propensities / kept, 1))


def is_sorted_design(log: BanditLog, recurrence: Recurrence | None) -> bool:
    """Whether it is a fixed design with sorted rows. Most logs are cleared without an audit."""
    header, drawn = header_of(log), unthinned(as_drawn(by_bin(log), recurrence))
    reader = IndependentDraws(drawn)

    def counted(stretch: BanditLog) -> OrderTally:
        own, draws = OrderTally(drawn.n_actions), reader.starting_at(stretch.first_round - first)
        for each in (each for block in stream(stretch) for each in draws.of(block)):
            own.add(each)
        return own

    order, first = OrderTally(drawn.n_actions), drawn.first_round
    for later in each_stretch(drawn, counted):
        order.merge(later)
    return (order.is_sorted(header.estimated) or header.count is not None) and Audit(log).is_fixed


def like_outcomes(sample: Sample, n_actions: int, kept: Sequence[str]) -> list[str]:
    """Those of these kept columns that depend on the action, or give away the reward."""
    columns = {name: sample.rounds.extras[name] for name in kept}
    # Dates are tested by their order.
    columns = {n: c.astype(float) if c.dtype.kind == "M" else c for n, c in columns.items()}
    tests = feature_tests(sample._replace(contexts=as_columns(columns)), n_actions, ALPHA / 10)
    return [name for name in kept if name in [*tests.telling, *(d.name for d in tests.dependent)]]


class AuditTally:
    """All that an audit counts in its pass over a log."""

    def __init__(self, log: BanditLog, copies: CopyTally, draws: float, drift: bool) -> None:
        self.overlap = overlap.OverlapTally(log) if header_of(log).estimated else None
        self.calibration = calibration.CalibrationTally(log.n_actions)
        self.order, self.copies = OrderTally(log.n_actions), copies
        self.sample, self.returns = SampleTally(log, draws), ReturnTally(log)
        self.drift = DriftTally(log) if drift else None
        self.lowest, self.highest = math.inf, -math.inf
        self._rounds, self.mean = len(log), 0.0

    def add(self, block: BanditLog, independent: Iterable[DrawnRounds]) -> None:
        self.copies.add(block)
        self.returns.add(block)
        if self.overlap:
            self.overlap.add(block)
        self.lowest = min(self.lowest, float(block.rewards.min()))
        self.highest = max(self.highest, float(block.rewards.max()))
        with np.errstate(over="ignore"):  # rewards so large are refused by name elsewhere
            self.mean += float(block.rewards.sum()) / self._rounds
        for draws in independent:
            self.order.add(draws)
            self.calibration.add(draws)
            self.sample.add(draws)
            if self.drift:
                self.drift.add(draws)

    def merge(self, later: Self) -> None:
        self.sample.merge(later.sample)
        self.copies.merge(later.copies)
        self.returns.merge(later.returns)
        self.lowest, self.highest = min(self.lowest, later.lowest), max(self.highest, later.highest)
        self.mean += later.mean
        self.order.merge(later.order)
        self.calibration.merge(later.calibration)
        if self.overlap and later.overlap:
            self.overlap.merge(later.overlap)
        if self.drift and later.drift:
            self.drift.merge(later.drift)


class _AuditPass:
    def __init__(self, draws: IndependentDraws, tally: AuditTally) -> None:
        self.tallies, self._draws = [tally], draws
        self._empty = pickle.dumps(tally)  # a new one would read the log's first round again

    def add(self, block: BanditLog) -> None:
        block = by_bin(block)
        self.tallies[0].add(block, self._draws.of(block))

    def starting_at(self, row: int) -> Self:
        fresh = copy(self)
        fresh.tallies, fresh._draws = [pickle.loads(self._empty)], self._draws.starting_at(row)
        return fresh


class Audit:
    """One pass over a log. `also` are shown its blocks too, which go by place.

    `realised` are columns that are known to be from after the action, and so are no fault.

    Attributes:
        recurrence: What is like a unit, in a log that names none.
        findings: What is wrong with the log.
        is_fixed: Whether the logger did not learn, so that the order of the rows does not matter.
        is_sorted: Whether the rows go by their actions or rewards.
        in_time_order: Whether earlier rows can be taken for earlier rounds.
        outcomes: The features that behave like outcomes, and that no policy may read.
        plain_features: The others.
        model_catalogue: Likewise the candidates, if one model is to serve all actions.
        overlap: Where each action has support, if the propensities are estimates.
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
        also: Sequence[LogPass] = (),
        realised: Sequence[str] = (),
    ) -> None:
        self.log = given = by_place(log)
        self.recurrence = find_recurrence(given)
        drawn = unthinned(as_drawn(given, self.recurrence))
        self._log = log = by_bin(drawn)  # the tests need many plays of each action
        described = catalogue.features.names if (catalogue := header_of(log).catalogue) else ()
        self._alpha = alpha
        self._realised = [name for name in realised if name in (*log.feature_names, *described)]
        # Contexts that recur may be copies, and a unit made of them would hide that.
        copies = CopyTally(log if self.recurrence and self.recurrence.column else by_bin(given))
        draws = IndependentDraws(log)
        tally = AuditTally(log, copies, draws.most, drift)
        self.overlap = tally.overlap
        read_through(drawn, [*also, _AuditPass(draws, tally)], partial(stream, dense=dense))
        self._conclude(tally)

    def _conclude(self, tally: AuditTally) -> None:
        log, header, disorder = self._log, header_of(self._log), tally.order.result()
        self.sample, self.mean_reward = tally.sample.result(), tally.mean
        self.is_fixed = is_fixed(log, self.sample)
        self.is_sorted = tally.order.is_sorted(header.estimated) or header.count is not None
        self.in_time_order = not self.is_sorted and disorder is None
        self.evidence = tally.calibration.result(by_stretch=not self.is_sorted)
        dependent, telling = all_feature_tests(
            self.sample, log.n_actions, self._alpha, header.kinds, header.unvouched
        )
        dependent += [d for d in self._on_halves() if d.name not in [e.name for e in dependent]]
        dependent = [each for each in dependent if each.name not in self._realised]
        self.outcomes = tuple(
            name for name in telling if name in header.unvouched and name not in self._realised
        )
        suspects = [*self.outcomes, *(each.name for each in dependent if each.is_outcome)]
        suspects += self._realised
        self.holes = find_holes(self.log, self.sample, suspects, self.in_time_order)

        self.findings = [Finding("reader", fault, serious=True) for fault in header.faults.values()]
        if disorder and not self.is_fixed:
            self.findings.append(disorder)
        copied, recurring = [*tally.copies.result()], self.recurrence
        if recurring and not (copied or (header.count and recurring.drawn_once)):
            self.findings.append(on_recurrence(recurring))
        if self.overlap:
            self.findings += self.overlap.findings()
            self.findings += self._on_estimates(tally.calibration, dependent, telling)
        else:
            self.findings += self._on_draws(tally.calibration, dependent)
        self.outcomes = (*self.outcomes, *self._realised)
        self.findings += [*copied, *features.leak_findings(log, self.outcomes)]
        self.findings += [on_slots()] * slots_interact(log)
        self.findings += tally.returns.result(log, self._alpha)
        self.findings += on_totals(log, max(tally.highest, -tally.lowest), tally.mean)
        if tally.lowest == tally.highest and len(log) > 1:
            self.findings.append(_on_constant_reward(tally.lowest))
        self.findings += on_heavy_tail(self.sample.rounds.rewards)

        # Weights made from false probabilities would turn a logger's learning into drift.
        shift = None
        if tally.drift and self.in_time_order and not self.blocks_verdict:
            shift = tally.drift.result(self.sample, self.plain_features, self._alpha)
            self.findings += [on_reward_drift(log, shift)] if shift else []
        self.drifts = shift is not None
        self.may_drift = self.drifts or bool(tally.drift and tally.drift.trends())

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
        return header_of(without_features(self.log[:1], self.outcomes)).described_actions

    @property
    def columns(self) -> Columns:
        """The sample's contexts, with all else that a policy may ask for by name."""
        return columns_of(held_log(header_of(self._log), self.sample.rounds))

    def is_prior(self, name: str) -> bool:
        """Whether the log's time, if it is read as a date, is unlike an outcome."""
        sample = self.sample._replace(contexts=select_columns([name], self.columns))
        tests = all_feature_tests(sample, self._log.n_actions, self._alpha, {name: DATE})
        return not (tests.dependent or tests.telling)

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
        self.holes = Holes(
            self.holes.by_chance | whole.holes.by_chance,
            gaps,
            whole.holes.amounts or self.holes.amounts,
        )

    def _on_draws(
        self, bets: calibration.CalibrationTally, dependent: list[Dependent]
    ) -> Iterator[Finding]:
        """Each fault here would set off the later tests too, so the first one found is named."""
        log, bar = self._log, -math.log(self._alpha)
        mismatch, shortfall = self.evidence.log_e >= bar, bets.shortfall() >= bar
        if shortfall:  # actions that surely had no chance are bounded, and explain as much of it
            shut_out = shut_out_share(self.holes, sampled(log, 4096)[0])
            shortfall = bets.shortfall(shut_out) >= bar
        dates, guessed = self._dependent_dates(), self.outcomes
        suspect = mismatch or shortfall or dependent
        treated = calibration.treated_action(self.sample, log, self._alpha) if suspect else None
        if treated is not None:
            yield calibration.on_chance_of_treatment(log, treated)
        elif dates:
            yield features.on_changing_shares(log, dates[0])
        elif followed := self._followed_by_shares(dependent, mismatch):
            yield features.on_targeted_shares(followed)
        elif mismatch:
            yield calibration.on_mismatch(log, self.evidence, bets.plays)
        elif shortfall:
            yield calibration.on_shortfall(log)
        elif broken := on_broken_split(log, self.sample, bets.plays, self._alpha):
            yield broken
        elif dependent := dependent + self._dependent_action_features():
            guessed = tuple(name for name in guessed if name not in [d.name for d in dependent])
            self.outcomes = (*(each.name for each in dependent), *guessed)
            yield from features.on_dependent_features(log, dependent)
        yield from features.on_telling_features(guessed)

    def _on_estimates(
        self, bets: calibration.CalibrationTally, dependent: list[Dependent], telling: list[str]
    ) -> Iterator[Finding]:
        """The same tests, which can now only show that a model of the logger falls short."""
        bar, has_time = -math.log(self._alpha), header_of(self._log).roles.time is not None
        if telling:
            yield overlap.on_named_outcomes(telling)
        if bets.result(by_stretch=False).log_e >= bar:
            yield overlap.on_misfit()
        elif dates := self._dependent_dates():
            yield overlap.on_unnamed_time(f"the dates in {dates[0].name!r}", serious=True)
        elif self.evidence.log_e >= bar and has_time:
            yield overlap.on_misfit()
        elif self.evidence.log_e >= bar:
            serious = overlap.rewards_follow_order(self.sample)
            yield overlap.on_unnamed_time("the order of the rows", serious)
        elif dependent:
            yield overlap.on_imbalance([each.name for each in dependent])
        if causes := self._unnamed_causes():
            yield overlap.on_unnamed_columns(causes)

    def _followed_by_shares(self, dependent: list[Dependent], mismatch: bool) -> str | None:
        """Shares fit a rule's counts as well as a coin's. Only the features tell the two apart.

        So of the columns that go by the action, only one that gives away the reward is excused.
        """
        if own_shares(header_of(self._log).assignment) is None:
            return None
        names = [d.name for d in dependent if not (d.name in self.outcomes and d.is_loose)]
        names = names or features.followed_together(
            self.sample, self.plain_features, self._alpha / 10
        )
        names = names or self._unnamed_causes()
        return listed(names) if names else "the order of the rows" * mismatch

    def _unnamed_causes(self) -> list[str]:
        """The columns that `features` left out, and that go with both the action and the reward."""
        clues = header_of(self._log).roles.clues(CAUSE_CLUE)
        if not clues:
            return []
        columns = as_columns(
            {name: self.sample.rounds.extras[clue] for name, clue in clues.items()}
        )
        dependent, telling = feature_tests(
            self.sample._replace(contexts=columns), self._log.n_actions, self._alpha, clues
        )
        return [
            d.name for d in dependent if not (d.is_harmless or (d.name in telling and d.is_loose))
        ]

    def _on_halves(self) -> list[Dependent]:
        """A column that rises with the amount shows far better by halves than by bins."""
        header, rounds = header_of(self._log), self.sample.rounds
        if header.grid is None or rounds.amounts is None:
            return []
        half = 1 * (header.grid.centres > np.median(rounds.amounts))
        halves = rounds._replace(
            actions=half[rounds.actions],
            propensities=rounds.propensities * np.bincount(half)[half[rounds.actions]],
        )
        sample = self.sample._replace(rounds=halves)
        found = all_feature_tests(sample, 2, self._alpha, header.kinds, header.unvouched).dependent
        return [each._replace(action=int(np.argmax(half == each.action))) for each in found]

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
        found = all_dependent_action_features(
            self.sample.rounds, catalogue, self._alpha / 10, header_of(self._log).kinds
        )
        return [each for each in found if each.name not in self._realised]


def on_heavy_tail(rewards: np.ndarray) -> Iterator[Finding]:
    if index := _tail_index(rewards):
        yield Finding(
            "heavy_tails",
            f"The rewards have a heavy tail (index {index:.2f}, where 0.5 means no variance). "
            "Their mean rests on values too rare for this log, so intervals can be too narrow.",
            "Cap the reward at an amount that you can defend, or state reward_range.",
        )


def _tail_index(rewards: np.ndarray) -> float | None:
    """Hill's estimate of the tail index ξ, if it is a standard error past the limit."""
    ordered = np.sort(rewards)  # a partition is slow where many are equal
    sizes = np.abs(ordered - ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1].mean())
    if not sizes.any():
        return None
    sizes /= sizes.max()
    # Rare sales are no heavy tail, so at most the larger half of the events is looked at.
    events = sizes.sum() ** 2 / (sizes @ sizes)
    count = int(min(math.sqrt(len(sizes)), events / 2))
    if count < _FEWEST_IN_TAIL:
        count = _FEWEST_IN_TAIL
        if np.count_nonzero(sizes) < 10 * count or events >= 2 * count:
            return None
    largest = np.sort(sizes)[: -count - 2 : -1]
    # The spacings are exponential with mean ξ. The widest may be the gap below some events.
    spacings = np.sort(np.arange(1, count + 1) * -np.diff(np.log(largest)))
    index = float((spacings[:-1].sum() + spacings[-2]) / (count - 1))
    return index if index * (1 - 1 / math.sqrt(count)) > _HEAVY_TAIL else None


def _on_constant_reward(reward: float) -> Finding:
    return Finding(
        "constant_reward",
        f"Every reward is {number(reward)}, so no action can be told from another.",
        "Check the reward column, and that rounds with other outcomes were kept.",
        serious=True,
    )
