"""A log's rounds as the numbers that these learners are fitted on."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from reweigh._support.strict_json import Document
from reweigh.models.pairs import Pairs, named_count, shared


@dataclass(frozen=True)
class PairLayout:
    """A pair as one row: the context, the candidate, which action it is, and how it stands out.

    The last part is some of its features less their means over the round's offer.
    """

    named: int
    relative: np.ndarray

    def rows(self, pairs: Pairs, rounds: np.ndarray, places: np.ndarray) -> np.ndarray:
        own = pairs.rows[rounds, places]
        features = pairs.features[own]
        parts = [
            pairs.contexts[rounds],
            features,
            pairs.identities[own, None] == np.arange(self.named),
        ]
        if len(self.relative):
            means = pairs.sums(pairs.mask / pairs.mask.sum(axis=1, keepdims=True))
            # Rounding would otherwise leave a trace of a feature that the whole offer shares.
            usual = means[:, self.relative][rounds]
            gaps = features[:, self.relative] - usual
            parts.append(np.where(np.abs(gaps) > 1e-12 * np.abs(usual), gaps, 0))
        return np.hstack(parts)

    def width(self, pairs: Pairs) -> int:
        return pairs.contexts.shape[1] + pairs.features.shape[1] + self.named + len(self.relative)

    def state(self) -> Document:
        return {"named": self.named, "relative": self.relative}

    @classmethod
    def of(cls, pairs: Pairs, places: np.ndarray) -> Self:
        offers_change = (pairs.rows != pairs.rows[:1]).any()
        return cls(named_count(pairs, places), np.flatnonzero(~shared(pairs) & offers_change))
