"""The reward, or one metric, on its way through an estimator to an `Estimate`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from reweigh.data.candidates import Catalogue
from reweigh.data.columns import Columns
from reweigh.data.log import BanditLog, header_of
from reweigh.evaluation.diagnostics._design import Holes
from reweigh.evaluation.estimators._confidence_sequence import level_of_one_look
from reweigh.evaluation.estimators._methods import Method
from reweigh.evaluation.estimators._protocol import Against, Interval, Question, WeightedRounds
from reweigh.evaluation.estimators._survey import UNBOUNDED, Range, Survey
from reweigh.evaluation.intervals._estimate import Estimate
from reweigh.evaluation.intervals._pairing import Pairing, Precision
from reweigh.evaluation.intervals._range import require_workable
from reweigh.evaluation.intervals._support import MissingSupport
from reweigh.evaluation.weights._importance import ImportanceWeights, Weigher
from reweigh.protocols import RewardModel

if TYPE_CHECKING:
    from reweigh.models.crossed import CrossFittedModel
    from reweigh.models.forward import ForwardModel, ModelRecipe

_TAKEN_FOR_CLICKS = "The interval assumes that rewards are 0 or 1; reward_range would state it."
_UNSEEN = (
    "It never varies in these rounds, so the size of an event is unknown. A guardrail can state "
    "its range, as in 'left<=0.01 in 0..1'."
)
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
    steady: tuple[Against, ...] = ("nothing", "policy")  # whose answer is the same in every round
    growing: bool = False
    catalogue: Catalogue | None = None  # with those features of actions that it may use
    is_fixed: bool = False  # whether the logger did not learn
    holes: Holes | None = None
    is_metric: bool = False
    rounds_a_day: float | None = None


Counter = Callable[[int, ImportanceWeights, ImportanceWeights | None], WeightedRounds]


class Measure:
    """A tally for each contrast, with the survey and the reward model that they share."""

    def __init__(self, log: BanditLog, contrasts: Sequence[Contrast], settings: Settings) -> None:
        self._log, self._contrasts, self._settings = log, contrasts, settings
        self.survey = Survey(log, settings.reward_range, settings.is_metric)
        facts = settings.reward_range, self.survey, lambda: self._recipe, settings.growing
        self.tallies = [
            settings.method.start(Question(log, against, *facts, against in settings.steady))
            for _, against, _ in contrasts
        ]
        self._pairings = {
            index: Pairing(log, self.survey, settings.method.uses_model, settings.rounds_a_day)
            for index, each in enumerate(contrasts)
            if each.against in ("logger", "policy") or (each.against == "greedy" and not index)
        }
        self.precisions: dict[int, Precision | None] = {}
        """For each lead that was estimated, what further rounds would give."""

    def open(self, block: BanditLog) -> Counter:
        """Take in a block. The result counts it for one contrast, given that one's weights."""
        require_workable(block, self._settings.reward_range)
        self.survey.add(block)
        predict: Callable[[], np.ndarray] = cache(partial(self._predict, block))

        def count(
            index: int, policy: ImportanceWeights, other: ImportanceWeights | None
        ) -> WeightedRounds:
            self.tallies[index].add(rounds := WeightedRounds(block, policy, other, predict))
            if index in self._pairings:
                self._pairings[index].add(rounds)
            return rounds

        return count

    def estimate(self, index: int, alpha: float, support: MissingSupport, ess: float) -> Estimate:
        survey, method = self.survey, self._settings.method
        level = level_of_one_look(alpha, survey.rounds) if method.is_watched else alpha
        found = self._bounded(index, level, support)
        assumed = survey.low == survey.high and survey.range not in (UNBOUNDED, survey.stated_range)
        estimate = Estimate(
            value=float(found.value),
            lower=float(found.lower),
            upper=float(found.upper),
            ess=ess,
            warnings=found.warnings + (_TAKEN_FOR_CLICKS,) * assumed,
            method=method.name,
            valid=found.valid,
            alpha=alpha,
            rounds=survey.rounds,
            logged_value=survey.mean,
            outcome=header_of(self._log).reward_name,
        )
        if not (pairing := self._pairings.get(index)):
            return estimate
        supported = not support.findings(survey.range)[0]
        self.precisions[index] = pairing.precision(found, level) if supported else None
        lift = pairing.lift(found, level) if supported else None
        return replace(estimate, baseline_value=pairing.baseline_value, lift=lift)

    @cached_property
    def _recipe(self) -> "ModelRecipe":
        from reweigh.models.forward import ModelRecipe  # it loads numba

        contexts = self._settings.contexts or Columns(np.empty((1, 0)), ())
        return ModelRecipe(
            contexts, self._log.n_actions, self._settings.regressor, 0, self._settings.catalogue
        )

    @cached_property
    def _model(self) -> "ForwardModel | CrossFittedModel | None":
        from reweigh.models.crossed import CrossFittedModel
        from reweigh.models.forward import ForwardModel

        recipe = replace(self._recipe, boosted=True)
        if self._settings.is_fixed and (recipe.sample.names or recipe.catalogue):
            return CrossFittedModel(self._log, recipe)
        return ForwardModel(self._log, recipe) if self._settings.in_time_order else None

    def _predict(self, block: BanditLog) -> np.ndarray:
        if self._model is not None:
            return self._model.predict(block)
        return np.full((len(block), block.n_actions), self.survey.origin)

    def _bounded(self, index: int, alpha: float, support: MissingSupport) -> Interval:
        """Widened by what unsupported choices could earn, and cut to what is possible."""
        against, method = self._contrasts[index].against, self._settings.method
        differs = support.tally.shares.any() or support.tally.impossible
        differs = differs or method.is_exact or method.grouped_by is not None
        if against in ("greedy", "policy") and not differs:
            return Interval(0.0, 0.0, 0.0, (_ALIKE,) * (against == "policy"))
        value, lower, upper, warnings, error, valid = Interval(*self.tallies[index].interval(alpha))
        if not (lower <= upper and math.isfinite(value)):
            raise ValueError(f"method {method.name!r} gave {value} in ({lower}, {upper})")
        low, high = self.survey.range
        share, reasons = support.findings((low, high))
        if share and not method.is_exact:
            # Plain weighting takes an unsupported choice to earn 0, which may be out of range.
            reach = high - low if method.keeps_value_in_range else max(high, 0) - min(low, 0)
            lower, upper = lower - share * reach, upper + share * reach
        if against == "logger" and not method.is_exact:
            low, high = low - self.survey.mean, high - self.survey.mean
        elif against != "nothing":
            low, high = low - high, high - low
        lower, upper = max(lower, low), min(upper, high)
        if lower >= upper or self.survey.rounds < 3 or (share >= 1 and against == "nothing"):
            lower, upper = low, high
        if method.keeps_value_in_range:
            value = min(max(value, lower), upper)
        if math.isinf(upper - lower) and not reasons:
            is_unseen = self._settings.is_metric and self.survey.low == self.survey.high
            reasons = [
                _UNSEEN if is_unseen else "Too few rounds bear on this estimate to bound it."
            ]
        return Interval(value, lower, upper, (*reasons, *warnings), error, valid)
