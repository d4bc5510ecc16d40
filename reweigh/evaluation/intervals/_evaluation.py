"""One pass over a log that answers several questions, a block at a time."""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from reweigh._core.columns import Columns
from reweigh._core.log import BanditLog
from reweigh._core.protocols import RewardModel
from reweigh._support.validation import refuse_rows
from reweigh.evaluation.diagnostics._exploration import StarvedRounds
from reweigh.evaluation.diagnostics._findings import on_weights
from reweigh.evaluation.estimators._methods import Method
from reweigh.evaluation.estimators._protocol import Against, Interval, Question, WeightedRounds
from reweigh.evaluation.estimators._survey import UNBOUNDED, Range, Survey
from reweigh.evaluation.intervals._estimate import Estimate
from reweigh.evaluation.intervals._support import MissingSupport
from reweigh.evaluation.weights._importance import Weigher
from reweigh.evaluation.weights._tally import WeightTally

if TYPE_CHECKING:
    from reweigh.evaluation.models._forward import ForwardModel, ModelRecipe

_LARGEST_REWARD, _LEAST_PROPENSITY = 1e50, 1e-100  # so that their powers stay finite
_ALIKE = (
    "The policy and the baseline choose alike in every one of these rounds. They may still differ "
    "on contexts that the log lacks."
)


class Contrast(NamedTuple):
    """A policy, and what it is measured against."""

    policy: Weigher
    against: Against = "nothing"
    baseline: Weigher | None = None


class Settings(NamedTuple):
    method: Method
    reward_range: Range | None = None
    contexts: Columns | None = None  # a sample of the features that the reward model may use
    regressor: RewardModel | None = None
    in_time_order: bool = True
    steady: bool = True
    growing: bool = False


class Evaluation:
    """Give it the log's blocks in order. Estimates can be read between any two of them."""

    def __init__(self, log: BanditLog, contrasts: Sequence[Contrast], settings: Settings) -> None:
        self._log, self._contrasts, self._settings = log, contrasts, settings
        self.survey, self._starved = Survey(log, settings.reward_range), StarvedRounds()
        facts = self.survey, lambda: self._recipe, settings.steady, settings.growing
        self.tallies = [
            settings.method.start(Question(log, each.against, settings.reward_range, *facts))
            for each in contrasts
        ]
        self._supports = [
            MissingSupport(log, self.survey, "comparison" if each.baseline else "policy")
            for each in contrasts
        ]
        self._weights = {
            weigh: WeightTally() for c in contrasts for weigh in (c.policy, c.baseline) if weigh
        }

    def add(self, block: BanditLog) -> None:
        self._refuse_impossible(block)
        self.survey.add(block)
        self._starved.add(block)
        predict: Callable[[], np.ndarray] = cache(partial(self._predict, block))
        # Baselines are few and shared. Policies may be many, so only one is held at a time.
        baselines = {each: each(block) for each in {c.baseline for c in self._contrasts} if each}
        for weigh, weights in self._weights.items():
            policy = baselines[weigh] if weigh in baselines else weigh(block)
            weights.add(block, policy.weights)
            for index, contrast in enumerate(self._contrasts):
                if contrast.policy is weigh:
                    other = baselines[contrast.baseline] if contrast.baseline else None
                    rounds = WeightedRounds(block, policy, other, predict)
                    self.tallies[index].add(rounds)
                    # Where two policies agree, nothing needs to be known.
                    self._supports[index].add(block, rounds.difference)

    def read(self) -> "Evaluation":
        for block in self._log.blocks():
            self.add(block)
        return self

    def estimates(self, alpha: float) -> list[Estimate]:
        common, found = self._warnings(), []
        for index, contrast in enumerate(self._contrasts):
            value, lower, upper, warnings = self._bounded(index, alpha)
            notes = [*on_weights(self._weights[contrast.policy], "The policy's")]
            if contrast.baseline and contrast.against == "policy":
                notes += on_weights(self._weights[contrast.baseline], "The baseline's")
            found.append(
                Estimate(
                    value=float(value),
                    lower=float(lower),
                    upper=float(upper),
                    ess=self._weights[contrast.policy].ess,
                    warnings=(*warnings, *map(str, notes), *common),
                    method=self._settings.method.name,
                    alpha=alpha,
                    rounds=self.survey.rounds,
                    logged_value=self.survey.mean,
                )
            )
        return found

    @cached_property
    def _recipe(self) -> "ModelRecipe":
        from reweigh.evaluation.models._forward import ModelRecipe  # it loads numba

        contexts = self._settings.contexts or Columns(np.empty((1, 0)), ())
        return ModelRecipe(contexts, self._log.n_actions, self._settings.regressor)

    @cached_property
    def _model(self) -> "ForwardModel":
        from reweigh.evaluation.models._forward import ForwardModel

        return ForwardModel(self._log, self._recipe)

    def _predict(self, block: BanditLog) -> np.ndarray:
        if self._settings.in_time_order:
            return self._model.predict(block)
        return np.full((len(block), block.n_actions), self.survey.origin)

    def _bounded(self, index: int, alpha: float) -> Interval:
        """Widened by what unsupported choices could earn, and cut to what is possible."""
        against, method, support = (
            self._contrasts[index].against,
            self._settings.method,
            self._supports[index],
        )
        differs = support.tally.shares.any() or support.tally.impossible
        if against in ("greedy", "policy") and method.name != "anytime" and not differs:
            return Interval(0.0, 0.0, 0.0, (_ALIKE,) * (against == "policy"))
        value, lower, upper, warnings = Interval(*self.tallies[index].interval(alpha))
        if not (lower <= upper and math.isfinite(value)):
            raise ValueError(f"method {method.name!r} gave {value} in ({lower}, {upper})")
        share, reasons = support.findings()
        low, high = self.survey.range
        if share and not method.holds_without_support:
            # Plain weighting takes an unsupported choice to earn 0, which may be out of range.
            reach = high - low if method.keeps_value_in_range else max(high, 0) - min(low, 0)
            lower, upper = lower - share * reach, upper + share * reach
        if against == "logger" and method.name != "anytime":
            low, high = low - self.survey.mean, high - self.survey.mean
        elif against != "nothing":
            low, high = low - high, high - low
        lower, upper = max(lower, low), min(upper, high)
        if lower >= upper or self.survey.rounds < 3 or (share >= 1 and against == "nothing"):
            lower, upper = low, high
        if method.keeps_value_in_range:
            value = min(max(value, lower), upper)
        if math.isinf(upper - lower) and not reasons:
            reasons = ["Too few rounds bear on this estimate to bound it."]
        return Interval(value, lower, upper, (*reasons, *warnings))

    def _warnings(self) -> list[str]:
        survey, found = self.survey, []
        if survey.low == survey.high and survey.stated_range is None and survey.range != UNBOUNDED:
            found.append(
                "The interval assumes that rewards are 0 or 1; reward_range would state it."
            )
        if self._starved.share > 0.01:
            found.append(
                "The logger seems to have no exploration floor, like plain Thompson sampling: in "
                f"{self._starved.share:.0%} of rounds some action had almost no chance. "
                "Intervals for policies that use such actions can be far too narrow, above all "
                "when only the chosen propensities are logged. Method 'anytime' holds regardless; "
                "for the next log, give the logger a floor."
            )
        return found

    def _refuse_impossible(self, block: BanditLog) -> None:
        rewards, stated = block.rewards, self._settings.reward_range
        least, most = stated or (-_LARGEST_REWARD, _LARGEST_REWARD)
        first_row = block.first_round - self._log.first_round
        limit = "reward_range" if stated else "the range that can be worked with,"
        refuse_rows(
            (rewards < least) | (rewards > most),
            lambda row: f"the reward {rewards[row]:g} is outside {limit} ({least:g}, {most:g})",
            first_row,
        )
        refuse_rows(
            block.propensities < _LEAST_PROPENSITY,
            lambda row: (
                f"an action of propensity {block.propensities[row]:g} cannot have been drawn"
            ),
            first_row,
        )
