"""The policy that the default learner returns."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Self

import numpy as np

from reweigh._support.labels import Label
from reweigh._support.strict_json import Document
from reweigh.learning.auto.means import ContextCorrections
from reweigh.learning.auto.model import BlendMember, blended_means, members_from_state
from reweigh.learning.inputs import require_width
from reweigh.models.featurizer import Featurizer
from reweigh.policy.policy import Rule

BARRED = -1e9  # the offset of an action that was never played


class EnsemblePolicy(Rule):
    """Plays the action with the highest mean reward under a blend of reward models.

    `offsets`, in standardised rewards like the means, hold costs and bar unplayed actions.
    """

    def __init__(
        self,
        members: Sequence[BlendMember],
        memory: ContextCorrections,
        offsets: np.ndarray,
        n_features: int,
        units: Sequence[float] | None = None,
    ) -> None:
        self._units = units  # the rewards' centre and scale, which older files lack
        self._members, self._memory = list(members), memory
        self._offsets, self._n_features = offsets, n_features

    def preferences(self, features: np.ndarray) -> np.ndarray:
        require_width(features, self._n_features)
        return self._means(features) + self._offsets

    def expected_rewards(self, features: np.ndarray) -> np.ndarray | None:
        if self._units is None:
            return None
        means = self._units[0] + self._units[1] * self.preferences(features)
        return np.where(self._offsets > BARRED / 2, means, np.nan)

    def describe(self, encoder: Featurizer, labels: Sequence[Label]) -> str:
        lines = [f"  {member.weight:4.0%}  {member.name}" for member in self._members]
        if remembered := len(np.unique(self._memory.key)):
            lines.append(f"corrected by the rewards seen at {remembered:,} repeated context(s)")
        return "\n".join(["Play the action with the best reward as predicted by", *lines])

    def _means(self, features: np.ndarray) -> np.ndarray:
        means = blended_means(self._members, features)
        self._memory.correct(features, means)
        return means

    def _state(self) -> Document:
        return {
            "members": [asdict(member) for member in self._members],
            "memory": asdict(self._memory),
            "offsets": self._offsets,
            "n_features": self._n_features,
            "units": self._units,
        }

    @classmethod
    def _from_state(cls, state: Document) -> Self:
        members, memory = (
            members_from_state(state["members"]),
            ContextCorrections(**state["memory"]),
        )
        rule = cls(members, memory, state["offsets"], state["n_features"], state.get("units"))
        # Arrays that do not fit together fail here, not when the policy is being served.
        if not np.isfinite(rule.preferences(np.zeros((1, rule._n_features)))).all():
            raise ValueError("the reward models hold numbers that are not finite")
        return rule
