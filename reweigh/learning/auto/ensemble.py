"""The policy that the default learner returns."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Self

import numpy as np

from reweigh._support.strict_json import Document
from reweigh.learning.auto.means import ContextCorrections
from reweigh.learning.auto.model import BlendMember, blended_means, members_from_state
from reweigh.models.pairs import PairFeaturizer, Pairs
from reweigh.policy.scorers import Scorer
from reweigh.policy.selectors import Scored

BARRED = -1e9  # the offset of an action that was never played


class EnsemblePolicy(Scorer):
    """Plays the action with the highest mean reward under a blend of reward models.

    `offsets`, in standardised rewards like the means, hold costs and bar unplayed actions.
    """

    kind = "ensemble"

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

    def score(self, pairs: Pairs) -> Scored:
        scores = self.standard_means(pairs) + self._offsets
        if self._units is None:
            return Scored(pairs.to_places(scores, -np.inf))
        means = self._units[0] + self._units[1] * scores
        means[:, self._offsets < BARRED / 2] = np.nan
        return Scored(pairs.to_places(scores, -np.inf), pairs.to_places(means, np.nan))

    def describe(self, featurizer: PairFeaturizer) -> str:
        lines = [f"  {member.weight:4.0%}  {member.name}" for member in self._members]
        if remembered := len(np.unique(self._memory.key)):
            lines.append(f"corrected by the rewards seen at {remembered:,} repeated context(s)")
        return "\n".join(["Play the action with the best reward as predicted by", *lines])

    def standard_means(self, pairs: Pairs) -> np.ndarray:
        means = blended_means(self._members, pairs.contexts)
        self._memory.correct(pairs.contexts, means)
        return means

    def state(self) -> Document:
        return {
            "members": [asdict(member) for member in self._members],
            "memory": asdict(self._memory),
            "offsets": self._offsets,
            "n_features": self._n_features,
            "units": self._units,
        }

    @classmethod
    def from_state(cls, state: Document) -> Self:
        members, memory = (
            members_from_state(state["members"]),
            ContextCorrections(**state["memory"]),
        )
        rule = cls(members, memory, state["offsets"], state["n_features"], state.get("units"))
        # Arrays that do not fit together fail here, not when the policy is being served.
        if not np.isfinite(
            rule.score(
                Pairs.fixed(np.zeros((1, rule._n_features)), len(rule._offsets), None)
            ).scores
        ).all():
            raise ValueError("the reward models hold numbers that are not finite")
        return rule
