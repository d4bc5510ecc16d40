"""Contexts and their offers as numbers. Fixed actions are an offer that has no features."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from reweigh._support.labels import Label
from reweigh._support.validation import require_cells, rows_named
from reweigh.data.candidates import NO_CANDIDATE, Candidates
from reweigh.data.columns import Columns
from reweigh.data.log import BanditLog, columns_of, header_of, rounds_of
from reweigh.data.rounds import played_actions
from reweigh.models.featurizer import Featurizer
from reweigh.models.token_features import Limits
from reweigh.models.tokens import Tokens

_MOST_NAMED, _FEWEST_PLAYS = 40, 20  # of the actions that get a column each
_SAMPLE, _ROWS_AT_ONCE, _MOST_WEIGHTS = 50_000, 4096, 1_000_000


@dataclass(frozen=True)
class Pairs:
    """A candidate's numbers are held once, in however many rounds it is on offer."""

    contexts: np.ndarray  # (n, p)
    features: np.ndarray  # (candidates, q)
    rows: np.ndarray  # (n, S): the row of `features` in each place, or -1
    identities: np.ndarray  # (candidates,): which of the known actions it is, or -1
    in_place: bool = False  # place i holds the known action i, or nothing
    tokens: Tokens | None = None  # the wide parts, of `contexts`
    action_tokens: Tokens | None = None  # and of `features`
    texts: np.ndarray | None = None  # for a model that finds its own tokens: each cell's, or None
    action_texts: np.ndarray | None = None

    @classmethod
    def fixed(
        cls,
        contexts: np.ndarray,
        n_actions: int,
        mask: np.ndarray | None,
        texts: np.ndarray | None = None,
    ) -> "Pairs":
        actions = np.arange(n_actions)
        shape = len(contexts), n_actions
        rows = actions[None] if len(contexts) == 1 else np.broadcast_to(actions, shape)
        rows = rows if mask is None else np.where(mask, rows, NO_CANDIDATE)
        return cls(contexts, np.empty((n_actions, 0)), rows, actions, in_place=True, texts=texts)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rounds: slice | np.ndarray) -> "Pairs":
        if isinstance(rounds, np.ndarray) and rounds.dtype != bool:
            contexts = self.contexts.take(rounds, axis=0)  # several times as fast as indexing
        else:
            contexts = self.contexts[rounds]
        tokens = None if self.tokens is None else self.tokens[rounds]
        shape = len(contexts), self.rows.shape[1]  # an offer that all rounds share is held once
        rows = self.rows[rounds] if self.rows.strides[0] else np.broadcast_to(self.rows[:1], shape)
        return replace(self, contexts=contexts, rows=rows, tokens=tokens)

    @property
    def mask(self) -> np.ndarray:
        return self.rows != NO_CANDIDATE

    @property
    def by_label(self) -> bool:
        """Whether its identity is all that tells an action apart."""
        return not self.features.shape[1]

    def within(self, mask: np.ndarray) -> "Pairs":
        """With the places that `mask` forbids left empty."""
        return replace(self, rows=np.where(mask, self.rows, NO_CANDIDATE))

    def to_places(self, by_action: np.ndarray, unknown: float) -> np.ndarray:
        """From a column for each known action to a column for each place."""
        if self.in_place:
            return by_action
        columns = np.append(self.identities, -1)[self.rows]
        return np.where(columns >= 0, np.take_along_axis(by_action, columns, axis=1), unknown)

    def allowed(self, n_actions: int) -> np.ndarray:
        """Which of the known actions each round has on offer."""
        if self.in_place:
            return self.mask
        allowed = np.zeros((len(self), n_actions + 1), dtype=bool)
        np.put_along_axis(allowed, np.append(self.identities, -1)[self.rows], True, axis=1)
        return allowed[:, :-1]

    def widened(self, context_like: np.ndarray, named: int) -> "Pairs":
        """With these of the candidates' columns in the context too, and a 0/1 column for each of
        the first `named` known actions."""
        firsts = self.at(self.mask.argmax(axis=1))
        return replace(
            self,
            contexts=np.hstack([self.contexts, self.features[:, context_like][firsts]]),
            features=np.hstack([self.features, self.identities[:, None] == np.arange(named)]),
        )

    def at(self, places: np.ndarray) -> np.ndarray:
        """The row of `features` in one place of each round."""
        return self.rows[np.arange(len(places)), places]

    def products(self, directions: np.ndarray) -> np.ndarray:
        """Each round's direction times the features in each of its places: shape (n, S)."""
        if len(self.features) <= 8 * self.rows.shape[1]:
            return np.take_along_axis(directions @ self.features.T, self.rows, axis=1)
        by_place = [np.vecdot(directions, self.features.take(rows, axis=0)) for rows in self.rows.T]
        return np.column_stack(by_place)

    def sums(self, weights: np.ndarray) -> np.ndarray:
        """Each round's features, summed over its places with these weights: shape (n, q)."""
        from scipy.sparse import csr_array

        count, size = self.rows.shape
        entries = (
            (weights * self.mask).ravel(),
            self.rows.clip(0).ravel(),
            np.arange(count + 1) * size,
        )
        return csr_array(entries, shape=(count, len(self.features))) @ self.features


class PairFeaturizer:
    """From raw contexts and offers to `Pairs`.

    `known` are the actions that are told apart by name. With no `actions` to encode their
    features, no other action can be scored.
    """

    def __init__(
        self, contexts: Featurizer, known: Sequence[Label], actions: Featurizer | None = None
    ) -> None:
        self.contexts, self.known, self.actions = contexts, tuple(known), actions

    @classmethod
    def fit(cls, log: BanditLog) -> "PairFeaturizer":
        """A candidate is known if it was played in several situations, the commonest first."""
        header, offers = header_of(log), log.candidates
        # A pair has a product for each two tokens, and fixed actions a weight for each token.
        most = min(Limits.most, _MOST_WEIGHTS // log.n_actions)
        limits = Limits(most) if offers is None else Limits(pieces=False)
        contexts = Featurizer.fit(columns_of(log), header.kinds, limits)
        if offers is None:
            return cls(contexts, header.true_labels)
        used = used_rows(offers)[0]
        sample = offers.catalogue.features[used[:: len(used) // _SAMPLE + 1]]
        actions = Featurizer.fit(sample, header.kinds, replace(limits, fewest=1))
        require_cells(
            len(used), len(actions.names), "the candidates' features", "Learn from a slice."
        )
        situations = situation_keys(log, contexts.marked(columns_of(log)))
        played = played_actions(header, rounds_of(log))
        firsts = np.unique(situations + played.astype(np.uint64), return_index=True)[1]
        counts = np.bincount(played[firsts] if len(np.unique(situations)) > 1 else played)
        recurring = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts > 1)]
        return cls(contexts, [header.true_labels[action] for action in recurring], actions)

    def knowing(self, labels: Iterable[Label]) -> "PairFeaturizer":
        """With these actions known too, after the others."""
        known = tuple(dict.fromkeys([*self.known, *labels]))
        return self if known == self.known else PairFeaturizer(self.contexts, known, self.actions)

    def with_contexts(self, contexts: Featurizer) -> "PairFeaturizer":
        return PairFeaturizer(contexts, self.known, self.actions)

    def changed(self, change: Callable[[Featurizer], Featurizer]) -> "PairFeaturizer":
        """With that change to both sides."""
        actions = None if self.actions is None else change(self.actions)
        return PairFeaturizer(change(self.contexts), self.known, actions)

    def pairs(self, contexts: Columns, offers: Candidates, wide: bool = False) -> Pairs:
        """With their tokens, if `wide`."""
        catalogue, encoded = offers.catalogue, self.contexts.transform(contexts)
        tokens = self.contexts.tokens(contexts) if wide else None
        if self.actions is None:
            in_place = offers.in_place and catalogue.labels is self.known and catalogue.is_fixed
            features, identities = np.empty((len(catalogue), 0)), catalogue.among(self.known)
            return Pairs(encoded, features, offers.rows, identities, in_place, tokens)
        used, rows = used_rows(offers)
        with rows_named(lambda row: catalogue.place(used[row])):
            own = action_columns(self.actions, catalogue.features[used])
            features = self.actions.transform(own)
            theirs = self.actions.tokens(own) if wide else None
        identities = catalogue.among(self.known)[used]
        return Pairs(encoded, features, rows, identities, False, tokens, theirs)


def action_columns(actions: Featurizer, features: Columns) -> Columns:
    """`actions.select`, whose errors speak of candidates."""
    try:
        return actions.select(features)
    except ValueError as error:
        raise ValueError(str(error).replace("the contexts", "the candidates")) from None


def situation_keys(log: BanditLog, contexts: np.ndarray) -> np.ndarray:
    """A hash of each round's encoded context and its offer."""
    keys = context_keys(contexts)
    if (offers := log.candidates) and (rounds_of(log).offers is not None or log.has_masks):
        keys += context_keys(offers.rows) * np.uint64(3)
    return keys


def context_keys(features: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row. Saved policies hold these keys, so it must never change."""
    salts = np.arange(1, features.shape[1] + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys = np.empty(len(features), dtype=np.uint64)
    for start in range(0, len(features), _ROWS_AT_ONCE):
        block = features[start : start + _ROWS_AT_ONCE].astype(np.float64) + 0.0  # -0.0 becomes 0.0
        bits = block.view(np.uint64) + salts
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            bits ^= bits >> np.uint64(32)
            bits *= np.uint64(factor)
        keys[start : start + _ROWS_AT_ONCE] = (bits ^ (bits >> np.uint64(32))).sum(axis=1)
    return keys


def named_count(pairs: Pairs, places: np.ndarray) -> int:
    """How many of the known actions were played often enough for a column of their own."""
    played = pairs.identities[pairs.at(places)]
    return min(int((np.bincount(played[played >= 0]) >= _FEWEST_PLAYS).sum()), _MOST_NAMED)


def shared(pairs: Pairs) -> np.ndarray:
    """Which of the candidates' columns are alike within every offer, and so are really context."""
    sample = pairs.rows[:: pairs.rows.size // _SAMPLE + 1]
    filled = sample >= 0
    firsts = np.repeat(sample[np.arange(len(sample)), filled.argmax(axis=1)], filled.sum(axis=1))
    others = sample[filled]
    return np.array([(column[firsts] == column[others]).all() for column in pairs.features.T])


def used_rows(candidates: Candidates) -> tuple[np.ndarray, np.ndarray]:
    """The catalogue's rows that are on offer, and each place's index among those."""
    rows, size = candidates.rows, len(candidates.catalogue)
    if size > 16 * rows.size:
        used = np.unique(rows[rows >= 0])
        return used, np.where(rows >= 0, used.searchsorted(rows), NO_CANDIDATE)
    seen = np.zeros(size + 1, dtype=bool)
    seen[rows] = True
    index = seen.cumsum(dtype=np.int32) - 1
    index[NO_CANDIDATE] = NO_CANDIDATE
    return np.flatnonzero(seen[:-1]), index[rows]
