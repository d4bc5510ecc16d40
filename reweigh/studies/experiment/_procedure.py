"""All that `reweigh learn` can be asked beside its learner, for `run`, sweeps and grids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, cast

from reweigh._support.labels import Label
from reweigh._support.strict_json import Document
from reweigh.data.log import BanditLog
from reweigh.protocols import AnyPolicy, Learner
from reweigh.studies.experiment._catalog import build, import_factory
from reweigh.studies.experiment._written import baseline_named, by_label, dotted, policy_named

if TYPE_CHECKING:
    from reweigh.evaluation import Scores
    from reweigh.learning.learn import PolicyRecipe
    from reweigh.studies.experiment._verdict import HeldOutJudging

Amounts = str | Mapping[Label, float]

JUDGING_KEYS = ("holdout", "baseline", "guardrail", "by", "alpha")
_PYTHON_NAMES = {"costs": "action_costs", "guardrails": "guardrail"}


@dataclass(frozen=True)
class Procedure:
    """How a policy is learned from a log, and judged on it. Each field is named after its flag."""

    scores: "str | Scores" = "auto"
    reference: AnyPolicy | None = None
    action_costs: Amounts | None = None
    max_share: Amounts | None = None
    time_limit: float | None = None
    holdout: float | str = 0.25
    baseline: AnyPolicy = "logger"
    guardrail: str | Sequence[str] = ()
    by: str | None = None
    alpha: float = 0.05
    trust: str | Sequence[str] = ()
    scores_settings: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def keys(cls) -> list[str]:
        return [each.name for each in fields(cls) if each.name != "scores_settings"]

    @classmethod
    def takes(cls, key: str) -> bool:
        return key in (*cls.keys(), *_PYTHON_NAMES) or key.startswith("scores.")

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> "Procedure":
        given: Document = {"scores_settings": {}}
        for key, value in dotted(config, ["scores"]).items():
            if key.startswith("scores."):
                given["scores_settings"][key.removeprefix("scores.")] = value
            elif value is not None:
                given[_PYTHON_NAMES.get(key, key)] = value
        return cls(**given)

    def config(self) -> Document:
        """The inverse of `from_config`."""
        settings = {f"scores.{key}": value for key, value in self.scores_settings.items()}
        return {key: getattr(self, key) for key in self.keys()} | settings

    def recipe(self, learner: Learner | str, seed: int) -> "PolicyRecipe":
        from reweigh.learning.learn import PolicyRecipe

        return PolicyRecipe(
            learner,
            self._scores(),
            self._policy(self.reference),
            _amounts(self.action_costs, "--action-costs"),
            _amounts(self.max_share, "--max-share"),
            seed,
            self.time_limit,
        )

    def judging(self, *, budget_curve: bool = False) -> "HeldOutJudging":
        from reweigh.studies.experiment._verdict import HeldOutJudging

        baseline = self.baseline
        if isinstance(baseline, str):
            baseline = baseline_named(baseline, _listed(self.trust))
        return HeldOutJudging(
            self.alpha, baseline, self.by, _listed(self.guardrail), budget_curve=budget_curve
        )

    def metrics(self) -> list[str]:
        """Those that the guardrails are about."""
        from reweigh.evaluation._judging import Guardrail

        return [Guardrail.parse(text).metric for text in _listed(self.guardrail)]

    def require_fits(self, labels: Sequence[Label], rounds: int) -> None:
        """Find what slips can be found before any round is played."""
        from reweigh.evaluation._costs import as_costs
        from reweigh.evaluation._judging import as_alpha
        from reweigh.learning.learn import as_limits
        from reweigh.studies.experiment._experiment import cuts_of

        recipe = self.recipe("auto", 0)
        sample = BanditLog(None, [0], [0.0], propensities=[1.0], action_labels=labels)
        recipe.deadline()
        as_costs(recipe.costs, sample)
        as_limits(recipe.max_share or {}, sample)
        as_alpha(self.judging().alpha)
        cuts_of(rounds, self.holdout)
        self.metrics()

    def _policy(self, given: AnyPolicy | None) -> AnyPolicy | None:
        return policy_named(given, _listed(self.trust)) if isinstance(given, str) else given

    def _scores(self) -> "str | Scores":
        from reweigh.evaluation import Scores
        from reweigh.learning.learn import _as_scores

        named = _as_scores(self.scores)
        if not self.scores_settings:
            return self.scores
        settings = (vars(named) if named else {}) | dict(self.scores_settings)
        if isinstance(regressor := settings.get("regressor"), str):
            settings["regressor"] = build(regressor, import_factory(regressor))
        return build("scores", Scores, **settings)


def _amounts(given: Amounts | None, flag: str) -> Mapping[Label, float] | None:
    return by_label(given, flag) if isinstance(given, str) else given


def _listed(given: str | Sequence[str]) -> Sequence[str]:
    return given if isinstance(given, list | tuple) else [cast(str, given)]
