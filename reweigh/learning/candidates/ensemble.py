"""The policy that the default learner returns for actions with features."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from reweigh._support.strict_json import Document
from reweigh.learning.auto.model import (
    BlendMember,
    Model,
    blended_means,
    members_from_state,
    model_from_state,
)
from reweigh.learning.candidates import bilinear as _bilinear
from reweigh.learning.candidates.encoding import PairLayout
from reweigh.learning.candidates.trees import GrownTrees
from reweigh.models import basis as _bases
from reweigh.models.pairs import PairFeaturizer, Pairs
from reweigh.policy.scorers import Scorer
from reweigh.policy.selectors import Scored

CELLS_AT_ONCE = 2_000_000


@dataclass(eq=False)
class PairEnsemble(Scorer):
    """Plays the candidate with the highest mean reward: a blend's, plus its action's own effect."""

    kind = "pair_ensemble"

    layout: PairLayout
    members: list[BlendMember]
    level: list[BlendMember]  # of the context alone, which moves all of a round's candidates alike
    effects: np.ndarray  # for each recurring action, and last a 0 for any other
    centre: float
    scale: float
    reward_range: Sequence[float] | None  # None if these are not the log's own rewards

    def score(self, pairs: Pairs) -> Scored:
        scores = self.standard_means(pairs)
        if self.reward_range is None:
            return Scored(scores)
        return Scored(scores, (self.centre + self.scale * scores).clip(*self.reward_range))

    @property
    def gross_unit(self) -> float | None:
        return None if self.reward_range is None else self.scale

    def standard_means(self, pairs: Pairs) -> np.ndarray:
        means = self.effects[pairs.identities][pairs.rows]
        step = CELLS_AT_ONCE // self.layout.width(pairs) // means.shape[1] + 1
        for start in range(0, len(pairs), step):
            part = pairs[start : start + step]
            rounds, places = np.nonzero(part.mask)
            blend = blended_means(self.members, self.layout.rows(part, rounds, places))
            means[start + rounds, places] += blend[:, 0]
            if self.level:
                firsts = self.layout.rows(part, np.arange(len(part)), part.mask.argmax(axis=1))
                means[start : start + step] += blended_means(self.level, firsts)
        return means

    def describe(self, featurizer: PairFeaturizer) -> str:
        lines = [f"  {member.weight:4.0%}  {member.name}" for member in self.members]
        if known := np.count_nonzero(self.effects):
            lines.append(f"corrected by the rewards of {known:,} recurring action(s)")
        return "\n".join(["Play the candidate with the best reward as predicted by", *lines])

    def state(self) -> Document:
        blends = {name: [*map(asdict, getattr(self, name))] for name in ("members", "level")}
        return vars(self) | blends | {"layout": self.layout.state()}

    @classmethod
    def from_state(cls, state: Document) -> Self:
        blends = {name: members_from_state(state[name], _model) for name in ("members", "level")}
        parts: Document = state | blends | {"layout": PairLayout(**state["layout"])}
        return cls(**parts)


def _model(state: Document) -> Model:
    if "paired" in state:
        parts: Document = state | {"basis": _bases.Basis(**state["basis"])}
        return _bilinear.BilinearModel(**parts)
    return GrownTrees(**state) if "child" in state else model_from_state(state)
