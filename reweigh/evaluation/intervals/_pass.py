"""One pass over a log that answers several questions, a block at a time."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from reweigh._core.log import BanditLog, header_of, held_log, require_log, rounds_of
from reweigh._support.validation import real_number
from reweigh.evaluation.intervals._bounds import Interval
from reweigh.evaluation.intervals._estimate import Estimate
from reweigh.evaluation.intervals._plays import Player
from reweigh.evaluation.intervals._sequence import Sequence as ConfidenceSequence
from reweigh.evaluation.intervals._support import WeightTail
from reweigh.evaluation.intervals._survey import Range, Survey, as_range
from reweigh.evaluation.intervals._tallies import Against, Stretch, Tally, WeightedMean

if TYPE_CHECKING:
    from reweigh.evaluation.models._ridge import RidgeModel

METHODS = ("stabilized", "anytime", "dr", "dm", "ips", "snips")
_ALIKE = (
    "The policy and the baseline choose alike in every one of these rounds. They may still differ "
    "on contexts that the log lacks."
)


class Question(NamedTuple):
    policy: Player
    against: Against = "nothing"
    baseline: Player | None = None


def as_alpha(alpha: Any) -> float:
    return real_number("alpha", alpha, 0, 1, strict=True)


class Pass:
    """Give it the log's blocks in order. Estimates can be read between any two of them."""

    def __init__(
        self,
        log: BanditLog,
        questions: Sequence[Question],
        method: str,
        reward_range: Any,
        *,
        contextual: bool = True,
    ) -> None:
        if method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
        self._questions, self._method, self._contextual = questions, method, contextual
        self._start(require_log(log), as_range(reward_range))

    def _start(self, log: BanditLog, reward_range: Range | None) -> None:
        self.survey = Survey(log, reward_range)
        self._model = _reward_model(log, self._method, self._contextual)
        self.tallies = [self._tally(question.against) for question in self._questions]
        self._tails = {
            play: WeightTail() for q in self._questions for play in (q.policy, q.baseline) if play
        }

    def add(self, block: BanditLog) -> None:
        stretch = Stretch(block, self.survey.add(block))
        if self._model and self._method != "dm":
            stretch = stretch._replace(predictions=self._model.forecast(block, stretch.rewards))
        # Baselines are few and shared. Policies may be many, so only one is held at a time.
        baselines = {play: play(block) for play in {q.baseline for q in self._questions} if play}
        for player, tail in self._tails.items():
            play = baselines[player] if player in baselines else player(block)
            tail.add(play.weights)
            for question, tally in zip(self._questions, self.tallies, strict=True):
                if question.policy is player:
                    tally.add(stretch, play, question.baseline and baselines[question.baseline])

    def read(self, log: BanditLog) -> "Pass":
        for block in log.blocks():
            self.add(block)
        if self._method in ("stabilized", "dr") and self.survey.order.finding():
            # Their reward model and time weights lean on earlier rows, and one batch has none.
            self._start(log, self.survey.stated_range)
            self.survey.timeless = True
            for block in log.blocks():
                rounds = rounds_of(block)._replace(batches=np.zeros_like(block.batches))
                self.add(held_log(header_of(block), rounds, block.first_round))
        return self

    def estimates(self, alpha: float) -> list[Estimate]:
        common = self.survey.warnings()
        found = []
        for question, tally in zip(self._questions, self.tallies, strict=True):
            value, lower, upper, warnings = self._bounded(tally, alpha)
            tail = self._tails[question.policy]
            warnings += tuple(tail.warnings())
            if question.baseline and question.against == "policy":
                warnings += tuple(self._tails[question.baseline].warnings("baseline"))
            found.append(
                Estimate(
                    value=float(value),
                    lower=float(lower),
                    upper=float(upper),
                    ess=tail.ess,
                    warnings=(*warnings, *common),
                    method=self._method,
                    alpha=alpha,
                    rounds=self.survey.rounds,
                    logged_value=self.survey.mean,
                )
            )
        return found

    def _bounded(self, tally: Tally, alpha: float) -> Interval:
        """Widened by what unsupported choices could earn, and cut to what is possible."""
        if tally.against == "policy" and self._method != "anytime" and not tally.support.any_mass:
            return Interval(0.0, 0.0, 0.0, (_ALIKE,))
        value, lower, upper, warnings = tally.interval(alpha)
        share, reasons = tally.support.findings()
        low, high = self.survey.range
        if share and not tally.bounds_hold_without_support:
            reach = high - low
            if tally.unsupported_earns_zero:
                reach = max(reach, abs(low), abs(high))
            lower, upper = lower - share * reach, upper + share * reach
        if tally.against != "nothing":
            low, high = low - high, high - low
        lower, upper = max(lower, low), min(upper, high)
        uninformed = self.survey.rounds < 3 or (share >= 1 and tally.against == "nothing")
        if lower >= upper or uninformed:
            lower, upper = low, high
        if self._method not in ("ips", "snips"):
            value = min(max(value, lower), upper)
        if math.isinf(upper - lower) and not reasons:
            reasons = ["Too few rounds bear on this estimate to bound it."]
        return Interval(value, lower, upper, (*reasons, *warnings))

    def _tally(self, against: Against) -> Tally:
        if self._method == "anytime":
            return ConfidenceSequence(self.survey, against)
        if self._model is None:
            return WeightedMean(self.survey, against, normalised=self._method == "snips")
        # These load numba, which the other methods do without.
        from reweigh.evaluation.intervals._direct import Direct
        from reweigh.evaluation.intervals._doubly_robust import DoublyRobust

        if self._method == "dm":
            return Direct(self.survey, against, self._model)
        return DoublyRobust(self.survey, against, stabilised=self._method == "stabilized")


def _reward_model(log: BanditLog, method: str, contextual: bool) -> "RidgeModel | None":
    if method not in ("stabilized", "dr", "dm"):
        return None
    from reweigh.evaluation.models._ridge import Design, RidgeModel

    model = RidgeModel(Design(log, contextual=contextual), log.n_actions)
    if method == "dm":
        origin = log[:1].rewards[0]
        for block in log.blocks():
            model.add(model.design.of(block), block.actions, block.rewards - origin)
        model.refit()
    return model
