"""From the wide part of the features to a few numbers, which the dense reward models read."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from reweigh.models.basis import Basis
from reweigh.models.pairs import Pairs
from reweigh.models.tokens import Tokens, Vocabulary, one_a_row

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MOST_ENTRIES, _MOST_CROSSES, _FEWEST_ROUNDS = 16_000_000, 200_000, 3
_SAMPLE = 500
_SHIFT = 32  # bits


class _Entries(NamedTuple):
    row: np.ndarray
    key: np.ndarray  # the context's term, shifted, plus the candidate's
    value: np.ndarray


@dataclass(frozen=True)
class Crossing:
    """The tokens of a pair: each is a term of the context times a term of the candidate.

    A side's terms are 1, its columns of `basis`, and its tokens. Every product has a token in it,
    but for the first: how much of their words the two sides have in common.
    """

    basis: Basis  # of a pair's dense row
    left: np.ndarray
    right: np.ndarray
    twins: np.ndarray  # (2, m): tokens of the two sides that are spelled alike
    reach: int = 16  # how many of a side's terms are multiplied by the other's tokens
    keys: np.ndarray | None = None  # sorted

    @classmethod
    def fit(
        cls,
        basis: Basis,
        left: np.ndarray,
        right: np.ndarray,
        pairs: Pairs,
        places: np.ndarray,
        rows: np.ndarray,
    ) -> tuple[Self, Tokens]:
        """With the products that recur among the played pairs, and those pairs' tokens."""
        crossing, rounds = cls(basis, left, right, _twins(pairs)), np.arange(len(rows))
        some = rounds[:: (step := len(rows) // _SAMPLE + 1)]
        sample = pairs, some, places[some], rows[some]
        while crossing.reach > 1 and step * len(crossing._entries(*sample).row) > _MOST_ENTRIES:
            crossing = replace(crossing, reach=crossing.reach // 2)
        entries = crossing._entries(pairs, rounds, places, rows)
        keys, counts = np.unique(entries.key, return_counts=True)
        kept = min((counts >= _FEWEST_ROUNDS).sum(), _MOST_CROSSES)
        often = np.argsort(-counts, kind="stable")[:kept]
        crossing = replace(crossing, keys=np.union1d(keys[often], [0]))
        return crossing, crossing._tokens(entries, len(rows), crossing._vocabulary(pairs))

    def tokens(
        self, pairs: Pairs, rounds: np.ndarray, places: np.ndarray, rows: np.ndarray
    ) -> Tokens:
        """`rows` are those pairs' dense ones."""
        nothing = Vocabulary(np.empty(0, dtype=int), np.empty(0, dtype=bool))
        return self._tokens(self._entries(pairs, rounds, places, rows), len(rows), nothing)

    def _tokens(self, entries: _Entries, count: int, vocabulary: Vocabulary) -> Tokens:
        from scipy.sparse import csr_array

        assert self.keys is not None
        width = len(self.keys)
        columns = self.keys.searchsorted(entries.key).clip(max=width - 1)
        known = self.keys[columns] == entries.key
        rows = csr_array(
            (entries.value[known], (entries.row[known], columns[known])), (count, width)
        )
        return Tokens(rows, one_a_row(np.arange(width), width), vocabulary)

    def _entries(
        self, pairs: Pairs, rounds: np.ndarray, places: np.ndarray, rows: np.ndarray
    ) -> _Entries:
        from scipy.sparse import csr_array

        inputs, reach = self.basis.expand(rows), self.reach
        left, right = (
            _leading(csr_array(np.column_stack([np.ones(len(rows)), inputs[:, side]])), reach + 1)
            for side in (self.left, self.right)
        )
        ours, theirs = (
            csr_array((len(rows), 0)) if tokens is None else tokens.rows[own] @ tokens.parts
            for tokens, own in (
                (pairs.tokens, rounds),
                (pairs.action_tokens, pairs.rows[rounds, places]),
            )
        )
        alike = (ours[:, self.twins[0]] * theirs[:, self.twins[1]]).sum(axis=1)
        ours, theirs, starts = ours.sign(), theirs.sign(), (left.shape[1], right.shape[1])
        parts = [
            _Entries(np.arange(len(rows)), np.zeros(len(rows), dtype=np.int64), alike),
            _products(_leading(ours, 8 * reach), right, starts[0], 0),
            _products(left, _leading(theirs, 8 * reach), 0, starts[1]),
            _products(_leading(ours, reach), _leading(theirs, reach), *starts),
        ]
        return _Entries(*map(np.concatenate, zip(*parts, strict=True)))

    def _vocabulary(self, pairs: Pairs) -> Vocabulary:
        """A product's owner is the pair of its terms' owners. A side's dense columns have one."""
        assert self.keys is not None
        ours, theirs = (
            np.r_[
                0, np.ones(len(dense), int), [] if tokens is None else 2 + tokens.vocabulary.owners
            ]
            for dense, tokens in ((self.left, pairs.tokens), (self.right, pairs.action_tokens))
        )
        both = ours[self.keys >> _SHIFT] * (theirs.max() + 1) + theirs[self.keys % 2**_SHIFT]
        return Vocabulary(np.unique(both, return_inverse=True)[1], self.keys > 0)


@dataclass(frozen=True)
class TokenLayer:
    """The signs of a few tokens, and then weighted sums of them all."""

    weights: np.ndarray  # (tokens, sums)
    shown: np.ndarray
    crossing: Crossing | None = None  # for candidates

    def columns(self, tokens: Tokens) -> np.ndarray:
        # Rounded, so that a row is the same to the last bit in whatever order its sums were taken.
        sums = tokens.times(self._weights).astype(np.float32)
        return np.hstack([tokens.flags(self.shown).toarray(), sums]) if len(self.shown) else sums

    def pair_columns(
        self, pairs: Pairs, rounds: np.ndarray, places: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """`rows` are those pairs' dense ones."""
        assert self.crossing is not None
        return self.columns(self.crossing.tokens(pairs, rounds, places, rows))

    @cached_property
    def _weights(self) -> np.ndarray:
        return self.weights.astype(float)


def _twins(pairs: Pairs) -> np.ndarray:
    places: dict[str, list[int]] = {}
    ours, theirs = (
        [] if tokens is None else [each.strip().lower() for each in tokens.vocabulary.spellings]
        for tokens in (pairs.tokens, pairs.action_tokens)
    )
    for place, spelling in enumerate(ours):
        places.setdefault(spelling, []).append(place)
    found = [(i, j) for j, spelling in enumerate(theirs) for i in places.get(spelling, ())]
    return np.array(found, dtype=int).reshape(-1, 2).T


def _leading(matrix: "csr_array", most: int) -> "csr_array":
    """Only each row's first entries. Of a feature's tokens, those are the commonest."""
    matrix = matrix.sorted_indices()
    ranks = np.arange(matrix.nnz) - np.repeat(matrix.indptr[:-1], np.diff(matrix.indptr))
    matrix.data[ranks >= most] = 0
    matrix.eliminate_zeros()
    return matrix


def _products(left: "csr_array", right: "csr_array", first: int, second: int) -> _Entries:
    """Of each entry of a row of `left` with each of `right`, whose terms count from these."""
    rows = np.repeat(np.arange(left.shape[0]), np.diff(left.indptr))
    partners = right[rows]
    counts = np.diff(partners.indptr)
    keys = np.repeat((left.indices.astype(np.int64) + first) << _SHIFT, counts)
    values = np.repeat(left.data, counts) * partners.data
    return _Entries(np.repeat(rows, counts), keys + partners.indices + second, values)
