"""A log's rounds as the numbers that these learners are fitted on."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from reweigh._support.strict_json import Document
from reweigh._support.validation import require_cells
from reweigh.data.log import BanditLog, header_of, rounds_of
from reweigh.data.rounds import played_actions
from reweigh.learning.auto.pooled_rounds import context_keys
from reweigh.models.featurizer import Featurizer
from reweigh.models.pairs import Pairs, used_rows
from reweigh.policy.candidate_policy import ActionEncoder

_MOST_NAMED, _FEWEST_PLAYS = 40, 20  # of the actions that get a column each
_SAMPLE = 50_000


def encoded(log: BanditLog, contexts: np.ndarray) -> tuple[ActionEncoder, Pairs, np.ndarray]:
    """And a hash of each round's context and offer, which is alike where a situation recurs."""
    header, offers = header_of(log), log.candidates
    assert offers is not None
    used = used_rows(offers)[0]
    features = Featurizer.fit(offers.catalogue.features[used[:: len(used) // _SAMPLE + 1]])
    require_cells(len(used), len(features.names), "the candidates' features", "Learn from a slice.")
    # An action is known by name if it was played in several situations, the commonest first.
    situations = context_keys(contexts)
    if rounds_of(log).offers is not None or log.has_masks:
        situations += context_keys(offers.rows) * np.uint64(3)
    played = played_actions(header, rounds_of(log))
    firsts = np.unique(situations + played.astype(np.uint64), return_index=True)[1]
    counts = np.bincount(played[firsts] if len(np.unique(situations)) > 1 else played)
    recurring = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts > 1)]
    encoder = ActionEncoder(features, [header.true_labels[action] for action in recurring])
    return encoder, encoder.pairs(contexts, offers), situations


def named_count(pairs: Pairs, places: np.ndarray, most: int = _MOST_NAMED) -> int:
    """How many of the recurring actions were played often enough for a column of their own."""
    played = pairs.identities[pairs.at(places)]
    return min(int((np.bincount(played[played >= 0]) >= _FEWEST_PLAYS).sum()), most)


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


def shared(pairs: Pairs) -> np.ndarray:
    """Which of the candidates' columns are alike within every offer, and so are really context."""
    sample = pairs.rows[:: pairs.rows.size // _SAMPLE + 1]
    filled = sample >= 0
    firsts = np.repeat(sample[np.arange(len(sample)), filled.argmax(axis=1)], filled.sum(axis=1))
    others = sample[filled]
    return np.array([(column[firsts] == column[others]).all() for column in pairs.features.T])
