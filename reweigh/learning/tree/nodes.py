"""What a tree is made of."""

from collections.abc import Sequence
from dataclasses import dataclass

from reweigh._support.labels import Label


@dataclass(frozen=True)
class Leaf:
    ranking: tuple[int, ...]  # it plays the first allowed
    rows: int
    fallbacks: int  # how far down the ranking its training rows went

    def text(self, labels: Sequence[Label]) -> str:
        return ", else ".join(str(labels[a]) for a in self.ranking[: self.fallbacks + 1])


@dataclass(frozen=True)
class Split:
    feature: int
    threshold: float
    low: "Node"  # at or below the threshold
    high: "Node"


Node = Leaf | Split
