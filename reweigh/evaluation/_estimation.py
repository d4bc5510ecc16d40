"""One pass over a log, which turns policies' weights into estimates, a block at a time."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, Self

import numpy as np

from reweigh._support.spreading import is_on_cluster, say_done_here
from reweigh.data.log import BanditLog, header_of, is_long
from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation._lift import LiftTally, Precision, PrecisionTally
from reweigh.evaluation._limits import require_workable
from reweigh.evaluation._missing_support import MissingSupport
from reweigh.evaluation._passes import Mergeable, read_in_order, read_through
from reweigh.evaluation._predictor import RewardPredictor
from reweigh.evaluation._sensitivity import SensitivityTally
from reweigh.evaluation._weights import Weigher, WeightTally
from reweigh.evaluation.diagnostics._design import Holes
from reweigh.evaluation.diagnostics._exploration import StarvedRounds, on_weights
from reweigh.evaluation.estimators._methods import Method
from reweigh.evaluation.estimators._protocol import (
    UNBOUNDED,
    Against,
    Interval,
    Question,
    Range,
    RewardSummary,
    WeightedRounds,
)

_TAKEN_FOR_CLICKS = "The interval assumes that rewards are 0 or 1; reward_range would state it."
_UNSEEN = (
    "It never varies in these rounds, so the size of an event is unknown. A guardrail can state "
    "its range, as in 'left<=0.01 in 0..1'."
)
_TOO_FEW = "Too few rounds bear on this estimate to bound it."
_ALIKE = (
    "The policy and the baseline choose alike in every one of these rounds. They may still differ "
    "on contexts that the log lacks."
)


class Contrast(NamedTuple):
    """A policy, and what it is measured against."""

    policy: Weigher
    against: Against = "nothing"
    baseline: Weigher | None = None
    with_lift: bool = False  # and, for the reward, with what a plan needs
    # The share of each round in which the two differ. In the rest, both play the baseline.
    part: Callable[[BanditLog], np.ndarray] | None = None


class Estimation:
    """Give it the log's blocks in order. Estimates can be read between any two of them.

    Each contrast is estimated for the reward and for each of `metrics`, which holds the log with
    that metric as its reward, and any stated range. `steady` are the comparisons whose answer can
    be taken to be the same in every round. Only the reward was tested for that.

    Attributes:
        by_contrast: For each contrast, the tally of the reward and then those of the metrics.
        tallies: All that has been counted. They hold no rounds and no policies.
    """

    def __init__(
        self,
        log: BanditLog,
        contrasts: Sequence[Contrast],
        method: Method,
        reward_range: Range | None,
        predictor: RewardPredictor,
        steady: Collection[Against],
        holes: Holes | None = None,
        metrics: Mapping[str, tuple[BanditLog, Range | None]] | None = None,
    ) -> None:
        self._log, self._contrasts, self._metrics = log, contrasts, [*(metrics or {})]
        self._method, self._steady, self._holes = method, steady, holes
        outcomes = [(log, reward_range), *(metrics or {}).values()]
        self._origins = [(float(own[:1].rewards[0]), stated) for own, stated in outcomes]
        self._predictors = [predictor.on(own) for own, _ in outcomes]
        self._begin(0)

    def starting_at(self, row: int) -> Self:
        fresh = copy(self)
        fresh._begin(row)
        return fresh

    def _begin(self, start: int) -> None:
        method, ranged = self._method, bool(self._origins[0][1])
        self._rewards = [RewardSummary(*each, n > 0) for n, each in enumerate(self._origins)]
        self._start, self._models = start, dict[int, Callable[[BanditLog], np.ndarray]]()
        self._starved = StarvedRounds()
        sides = (weigh for c in self._contrasts for weigh in (c.policy, c.baseline) if weigh)
        self._weights = {weigh: WeightTally() for weigh in sides}
        self._supports: list[MissingSupport] = []
        self.by_contrast: list[list[EstimateTally]] = []
        for _, against, baseline, with_lift, _ in self._contrasts:
            subject = "comparison" if baseline else "policy"
            support = MissingSupport(
                self._log, subject, self._holes, grouped=method.groups_actions, ranged=ranged
            )
            self._supports.append(support)
            self.by_contrast.append([])
            for rewards, model in zip(self._rewards, self._predictors, strict=True):
                is_steady = against in self._steady and not rewards.is_metric
                asked = Question(
                    model.log, against, rewards.stated_range, rewards, model, is_steady, start
                )
                self.by_contrast[-1].append(EstimateTally(method, asked, support, with_lift))
        self.tallies: list[Mergeable] = [self._starved, *self._rewards, *self._weights.values()]
        self.tallies += [*self._supports, *(each for own in self.by_contrast for each in own)]

    def add(self, block: BanditLog) -> None:
        self._starved.add(block)
        blocks = [block, *map(block.with_reward, self._metrics)]
        for rewards, own in zip(self._rewards, blocks, strict=True):
            require_workable(own, rewards.stated_range)
            rewards.add(own)
        predictions = [cache(partial(self._predicted, n, own)) for n, own in enumerate(blocks)]
        # Baselines are few and shared. Policies may be many, so only one is held at a time.
        baselines = {each: each(block) for each in {c.baseline for c in self._contrasts} if each}
        for weigh, weights in self._weights.items():
            policy = baselines[weigh] if weigh in baselines else weigh(block)
            weights.add(block, policy.weights)
            for index, contrast in enumerate(self._contrasts):
                if contrast.policy is weigh:
                    other = baselines[contrast.baseline] if contrast.baseline else None
                    part = contrast.part(block) if contrast.part else None
                    for tally, own, predict in zip(
                        self.by_contrast[index], blocks, predictions, strict=True
                    ):
                        tally.add(rounds := WeightedRounds(own, policy, other, predict, part))
                    # Where two policies agree, nothing needs to be known.
                    self._supports[index].add(block, rounds.difference)

    def _predicted(self, outcome: int, block: BanditLog) -> np.ndarray:
        if outcome not in self._models:
            self._models[outcome] = self._predictors[outcome].starting_at(self._start)
        return self._models[outcome](block)

    def read(self) -> Self:
        """Count the whole log."""
        tallies = self.by_contrast[0]
        if not all(isinstance(each.own, Mergeable) for each in tallies):
            say_done_here("The estimate is made", "its method must see all the rounds in order")
            read_in_order(self._log, [self], BanditLog.blocks)
            return self
        for tally, predictor in zip(tallies, self._predictors, strict=True):
            if tally.method.uses_model and (is_long(self._log) or is_on_cluster()):
                _ = predictor.shared  # fitted once, before any worker needs it
        read_through(self._log, [self], BanditLog.blocks)
        return self

    def result(self, alpha: float) -> list[Estimate]:
        """An estimate for each contrast, with those of the metrics in it."""
        found, starving = [], self._starved.result()
        for contrast, tallies in zip(self._contrasts, self.by_contrast, strict=True):
            weights = self._weights[contrast.policy]
            estimate, *others = (each.result(alpha, weights.ess) for each in tallies)
            metrics = dict(zip(self._metrics, others, strict=True))
            findings = [*on_weights(weights, "The policy's")]
            if contrast.baseline and contrast.against == "policy":
                findings += on_weights(self._weights[contrast.baseline], "The baseline's")
            warnings = [*estimate.warnings, *map(str, findings), *starving]
            warnings += [
                f"For the metric {name!r}: {warning}"
                for name, each in metrics.items()
                for warning in each.warnings
                if not any(warning[:40] == other[:40] for other in estimate.warnings)
            ]
            found.append(replace(estimate, warnings=tuple(warnings), metrics=metrics))
        return found


class EstimateTally:
    """One contrast in the reward or in a metric: the method's own tally, and what completes it.

    The rewards' summary and the `support` are shared with others, and their owner counts them.
    """

    def __init__(
        self, method: Method, question: Question, support: MissingSupport, with_lift: bool
    ) -> None:
        self.method = method = method.given(question.log, question.reward_range)
        self._against, self._rewards, self._support = question.against, question.rewards, support
        self._outcome = header_of(question.log).reward_name
        self.own = method.start(question)
        self._lift = LiftTally(self._rewards) if with_lift else None
        self._sensitivity = SensitivityTally() if header_of(question.log).estimated else None
        self._precision = None
        if with_lift and not self._rewards.is_metric:
            self._precision = PrecisionTally(question.log, self._rewards, method.uses_model)

    def add(self, rounds: WeightedRounds) -> None:
        self.own.add(rounds)
        if self._lift:
            self._lift.add(rounds)
        if self._sensitivity:
            self._sensitivity.add(rounds)
        if self._precision:
            self._precision.add(rounds)

    def merge(self, later: Self) -> None:
        assert isinstance(self.own, Mergeable) and isinstance(later.own, Mergeable)
        self.own.merge(later.own)
        if self._lift and later._lift:
            self._lift.merge(later._lift)
        if self._sensitivity and later._sensitivity:
            self._sensitivity.merge(later._sensitivity)
        if self._precision and later._precision:
            self._precision.merge(later._precision)

    def result(self, alpha: float, ess: float) -> Estimate:
        rewards = self._rewards
        level = self.method.level(alpha, rewards.rounds)
        unsupported, reasons = self._support.result(rewards.range)
        found = self._interval(level, unsupported, reasons)
        is_assumed = rewards.is_constant and rewards.range not in (UNBOUNDED, rewards.stated_range)
        return Estimate(
            value=float(found.value),
            lower=float(found.lower),
            upper=float(found.upper),
            ess=ess,
            warnings=found.warnings + (_TAKEN_FOR_CLICKS,) * is_assumed,
            method=self.method.name,
            valid=found.valid,
            alpha=alpha,
            rounds=rewards.rounds,
            logged_value=rewards.mean,
            outcome=self._outcome,
            _bias=self._sensitivity.result() if self._sensitivity else None,
            baseline_value=self._lift.baseline_value if self._lift else None,
            lift=self._lift.result(found, level) if self._lift and not unsupported else None,
        )

    def precision(self, alpha: float) -> Precision | None:
        """What further rounds would give, if these can say."""
        if not (self._lift and self._precision) or self._support.result(self._rewards.range)[0]:
            return None
        level = self.method.level(alpha, self._rewards.rounds)
        return self._precision.result(self._interval(level, 0, []), level, self._lift.clustering())

    def _interval(self, alpha: float, unsupported: float, reasons: list[str]) -> Interval:
        """Widened by what the `unsupported` share could earn, and cut to what is possible."""
        against, method, rewards = self._against, self.method, self._rewards
        differs = self._support.tally.shares.any() or self._support.tally.impossible
        if against in ("greedy", "policy") and not (
            differs or method.is_exact or method.groups_actions
        ):
            return Interval(0.0, 0.0, 0.0, (_ALIKE,) * (against == "policy"))
        value, lower, upper, warnings, error, valid = Interval(*self.own.interval(alpha))
        if not (lower <= upper and math.isfinite(value)):
            raise ValueError(f"method {method.name!r} gave {value} in ({lower}, {upper})")
        low, high = rewards.range
        if unsupported and not method.is_exact:
            # Plain weighting takes an unsupported choice to earn 0, which may be out of range.
            reach = max(high, 0) - min(low, 0) if method.is_literal else high - low
            lower, upper = lower - unsupported * reach, upper + unsupported * reach
        if against == "logger" and not method.is_exact:
            low, high = low - rewards.mean, high - rewards.mean
        elif against != "nothing":
            low, high = low - high, high - low
        lower, upper = max(lower, low), min(upper, high)
        if lower >= upper or rewards.rounds < 3 or (unsupported >= 1 and against == "nothing"):
            lower, upper = low, high
        if not method.is_literal:
            value = min(max(value, lower), upper)
        if math.isinf(upper - lower) and not reasons:
            reasons = [_UNSEEN if rewards.is_metric and rewards.is_constant else _TOO_FEW]
        return Interval(value, lower, upper, (*reasons, *warnings), error, valid)
