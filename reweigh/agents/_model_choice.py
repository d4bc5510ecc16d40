"""Which model an agent has. That follows from its settings, and from what its first rounds show."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from reweigh.agents._compiled import Arithmetic, CompiledModel, Lines
from reweigh.models.forecast import OnlineModel
from reweigh.protocols import RewardModel

Model: TypeAlias = CompiledModel | OnlineModel
ModelName: TypeAlias = Literal["ridge", "logistic", "kernel"]
Purpose: TypeAlias = Literal["actions", "amounts", "text", "candidates"]
"""What a model is for. An agent starts with one of the first two."""


@dataclass(frozen=True)
class ModelChoice:
    """With `Lines`, the other settings may ask for another model than that compiled one."""

    arithmetic: Arithmetic
    name: ModelName = "ridge"
    discount: float = 1.0
    regressor: RewardModel | None = None
    seed: int = 0

    def later_purposes(self) -> set[Purpose]:
        """Those for which a model of actions that has learned nothing gives way to another."""
        if self.regressor is not None or not isinstance(self.arithmetic, Lines):
            return set()
        by_name: dict[ModelName, set[Purpose]] = {
            "ridge": {"text", "candidates"},
            "logistic": {"text"},
            "kernel": {"candidates"},
        }
        return by_name[self.name]

    def new(self, purpose: Purpose, n_actions: int) -> Model:
        # All but the compiled model load libraries that take a moment to import.
        lines, discount, curved = self.arithmetic, self.discount, self.name == "kernel"
        if not isinstance(lines, Lines):
            return CompiledModel(lines, n_actions)
        if self.regressor is not None:
            from reweigh.models.regressors import OnlineRegressors

            return OnlineRegressors(self.regressor, n_actions, self.seed, lines.with_deviations)
        if (purpose, self.name, discount) == ("actions", "ridge", 1):
            return CompiledModel(lines, n_actions)
        if purpose == "amounts":
            from reweigh.models.online_curves import CurveModel

            return CurveModel(discount, curved)
        from reweigh.models.online import OnlineLogistic, OnlineRidge
        from reweigh.models.online_kernel import KernelModel
        from reweigh.models.online_pairs import PairModel

        if purpose == "candidates":
            return PairModel(discount, curved)
        if purpose == "text" or curved:
            return KernelModel(n_actions, discount, curved)
        linear = OnlineRidge if self.name == "ridge" else OnlineLogistic
        return linear(n_actions, discount, lines.penalty)
