"""The scorer that the default learner returns: a blend of reward models, and its corrections."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.documents import Document
from reweigh.data.columns import Contexts
from reweigh.models.basis import Joined
from reweigh.models.fitted import Blend, model_from_state, model_state
from reweigh.models.pairs import PairFeaturizer, Pairs, context_keys
from reweigh.models.token_layer import TokenLayer
from reweigh.policy.scorers import Rule
from reweigh.policy.selectors import Scored

BARRED = -1e9  # the offset of an action that was never played
_NUMBERS_AT_ONCE, _CROSSES_A_PAIR = 2_000_000, 200


@dataclass(frozen=True)
class PairColumns:
    """A pair as one row: the context, the candidate, which action it is, and how it stands out.

    The last part is its `relative` features less their means over the round's offer.
    """

    named: int  # of the known actions, which get a 0/1 column each
    relative: np.ndarray

    def width(self, pairs: Pairs) -> int:
        return pairs.contexts.shape[1] + pairs.features.shape[1] + self.named + len(self.relative)

    def rows(
        self, pairs: Pairs, rounds: np.ndarray, places: np.ndarray, layer: TokenLayer | None = None
    ) -> Joined:
        own, each = pairs.rows[rounds, places], np.arange(len(rounds))
        features, identities = pairs.features, pairs.identities
        if len(features) > len(own):
            features, identities, own = features[own], identities[own], each
        named = 1.0 * (identities[:, None] == np.arange(self.named))
        parts = [(pairs.contexts, rounds), (np.hstack([features, named]), own)]
        if len(self.relative):
            means = pairs.sums(pairs.mask / pairs.mask.sum(axis=1, keepdims=True))[:, self.relative]
            features, usual = features[:, self.relative], means[:1]
            if (means != usual).any():
                features, usual, own = features.take(own, axis=0), means.take(rounds, axis=0), each
            # Rounding would otherwise leave a trace of a feature that the whole offer shares.
            gaps = features - usual
            parts.append((np.where(np.abs(gaps) > 1e-12 * np.abs(usual), gaps, 0), own))
        if layer is not None:
            parts.append((layer.pair_columns(pairs, rounds, places, Joined(parts).whole), each))
        return Joined(parts)

    def blocks(self, pairs: Pairs, layer: TokenLayer | None = None) -> Iterator[slice]:
        """Runs of rounds, all of whose rows can be held at once."""
        width = self.width(pairs) + (0 if layer is None else _CROSSES_A_PAIR)
        step = _NUMBERS_AT_ONCE // width // pairs.rows.shape[1] + 1
        return (slice(start, start + step) for start in range(0, len(pairs), step))


@dataclass(frozen=True)
class ContextCorrections:
    """Corrections to the models' means at contexts that the log holds many times.

    The models are chosen for contexts they have not met; this restores what repeats have shown.
    """

    key: np.ndarray  # sorted, with the `context_keys` of a context once for each of its actions
    action: np.ndarray
    correction: np.ndarray

    def correct(self, contexts: np.ndarray, means: np.ndarray) -> None:
        keys = context_keys(contexts)
        first = np.searchsorted(self.key, keys)
        found = np.searchsorted(self.key, keys, side="right") - first
        rows = np.repeat(np.arange(len(keys)), found)
        entries = np.arange(len(rows)) + np.repeat(first - (np.cumsum(found) - found), found)
        means[rows, self.action[entries]] += self.correction[entries]


@dataclass(eq=False, repr=False)
class Ensemble(Rule):
    """Scores each place by its mean reward, standardised and net of costs.

    The models take a context and have an output for each action or, given `columns`, take a pair
    and have one output. `offsets` and `effects` have an entry for each known action, and a last
    one for any other.
    """

    kind = "ensemble"

    blend: Blend
    width: int  # of the rows that the models take
    offsets: np.ndarray  # they take off the costs, and bar actions
    units: Sequence[float] | None  # the rewards' centre and scale, if they are the log's own
    reward_range: Sequence[float] | None = None  # within which the expected rewards are held
    corrections: ContextCorrections | None = None
    columns: PairColumns | None = None
    level: Blend | None = None  # of the context alone, which moves a round's candidates alike
    effects: np.ndarray = field(default_factory=lambda: np.zeros(1))  # beyond the features'
    tokens: TokenLayer | None = None  # its columns end the rows that the models take

    @property
    def reads_tokens(self) -> bool:
        return self.tokens is not None

    @property
    def shape(self) -> tuple[int, int]:
        return self.width, len(self.offsets) - 1

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        if self.columns is not None or self.tokens is not None:
            raise ValueError(
                "this rule reads more than a matrix: ask the policy that `learn` returned"
            )
        return super().probabilities(contexts, mask)

    def score(self, pairs: Pairs) -> Scored:
        means, offsets = self.standard_means(pairs), _at_places(self.offsets, pairs)
        if self.units is None:
            return Scored(means + offsets)
        centre, scale = self.units
        gross = centre + scale * means
        if self.reward_range is not None:
            gross = gross.clip(*self.reward_range)
        return Scored(
            means + offsets, gross + scale * np.where(offsets > BARRED / 2, offsets, np.nan)
        )

    def standard_means(self, pairs: Pairs) -> np.ndarray:
        """Before costs."""
        if self.columns is None:
            rows = pairs.contexts
            if self.tokens and pairs.tokens is not None:
                rows = np.hstack([rows, self.tokens.columns(pairs.tokens)])
            means = self.blend.means(rows)
            if self.corrections:
                self.corrections.correct(rows, means)
            if self.level:
                means += self.level.means(rows)
            return pairs.to_places(means, 0.0)
        means = self.effects[pairs.identities][pairs.rows]
        for block in self.columns.blocks(pairs, self.tokens):
            part = pairs[block]
            rounds, places = np.nonzero(part.mask)
            joined = self.columns.rows(part, rounds, places, self.tokens)
            means[block][rounds, places] += self.blend.means(joined)[:, 0]
            if self.level:
                firsts = np.flatnonzero(np.diff(rounds, prepend=-1))
                means[block][rounds[firsts]] += self.level.means(joined.take(firsts))
        return means

    def describe(self, featurizer: PairFeaturizer) -> str:
        what = "action" if self.columns is None else "candidate"
        lines = [f"Play the {what} with the best reward as predicted by"]
        lines += [f"  {member.weight:4.0%}  {member.name}" for member in self.blend.members]
        if self.corrections:
            count = len(np.unique(self.corrections.key))
            lines.append(f"corrected by the rewards seen at {count:,} repeated context(s)")
        if recurring := np.count_nonzero(self.effects):
            lines.append(f"corrected by the rewards of {recurring:,} recurring action(s)")
        return "\n".join(lines)

    def state(self) -> Document:
        return super().state() | {
            "blend": model_state(self.blend),
            "level": model_state(self.level),
            "tokens": model_state(self.tokens),
            "corrections": self.corrections and asdict(self.corrections),
            "columns": self.columns and asdict(self.columns),
        }

    @classmethod
    def from_state(cls, state: Document) -> Self:
        parts: Document = {
            "blend": model_from_state(state["blend"]),
            "level": model_from_state(state["level"]),
            "tokens": model_from_state(state.get("tokens")),
            "corrections": state["corrections"] and ContextCorrections(**state["corrections"]),
            "columns": state["columns"] and PairColumns(**state["columns"]),
        }
        ensemble = cls(**state | parts)
        # Arrays that do not fit together fail here, not when the policy is being served.
        row = np.zeros((1, ensemble.width))
        for blend in filter(None, (ensemble.blend, ensemble.level)):
            means = blend.means(row)
            if not (np.isfinite(means).all() and np.isfinite(means + ensemble.offsets[:-1]).all()):
                raise ValueError("the reward models hold numbers that are not finite")
        return ensemble


def _at_places(by_action: np.ndarray, pairs: Pairs) -> np.ndarray:
    return by_action[:-1] if pairs.in_place else by_action[pairs.identities][pairs.rows]
