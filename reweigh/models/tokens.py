"""The wide part of the features, which is never made dense, and ridge regression on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from reweigh.data.extras import fixed_lots

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Vocabulary(NamedTuple):
    """An entry for each token."""

    owners: np.ndarray  # a number for the feature that it belongs to
    is_whole: np.ndarray  # whether a reader could make sense of it, as of a word and not a piece
    spellings: Sequence[str] = ()


@dataclass(frozen=True)
class Tokens:
    """A matrix with a row for each round and a column for each token, as `rows @ parts`.

    A text has few words, and a word many n-grams. So the two factors are about a tenth of the size
    of their product, and take a tenth of the time.
    """

    rows: "csr_array"  # by the distinct words, items and levels
    parts: "csr_array"
    vocabulary: Vocabulary

    def __len__(self) -> int:
        return self.rows.shape[0]

    def __getitem__(self, rounds: slice | np.ndarray) -> Self:
        return replace(self, rows=self.rows[rounds])

    @property
    def width(self) -> int:
        return self.parts.shape[1]

    def times(self, weights: np.ndarray) -> np.ndarray:
        return self.rows @ (self.parts @ weights)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Its transpose, times a matrix with a row for each round."""
        return self.parts.T @ (self.rows.T @ values)

    def squares(self) -> np.ndarray:
        """About each token's mean square."""
        return self.parts.power(2).T @ self.rows.power(2).mean(axis=0)

    def flags(self, columns: np.ndarray | slice = slice(None)) -> "csr_array":
        """The signs of these tokens, which is 1 where a round has one."""
        return (self.rows @ self.parts[:, columns]).sign()

    def only(self, columns: np.ndarray) -> Self:
        owners, is_whole, _ = self.vocabulary
        vocabulary = Vocabulary(owners[columns], is_whole[columns])
        return replace(self, parts=self.parts[:, columns], vocabulary=vocabulary)

    def by_owner(self) -> Iterator[tuple[np.ndarray, Self]]:
        """Each feature's columns, and those alone."""
        for owner in np.unique(owners := self.vocabulary.owners):
            yield (columns := np.flatnonzero(owners == owner)), self.only(columns)

    def in_single_precision(self) -> Self:
        return replace(self, rows=self.rows.astype("f4"), parts=self.parts.astype("f4"))


def marking(width: int) -> np.ndarray:
    """Weights that give different sums for rounds with different tokens."""
    return (fixed_lots(2 * width) / 2**64).reshape(width, 2)


def with_marks(dense: np.ndarray, tokens: Tokens | None) -> np.ndarray:
    """With columns that tell rounds apart by their tokens."""
    if tokens is None:
        return dense
    return np.hstack([dense, tokens.times(marking(tokens.width)).astype(np.float32)])


def sparse_rows(lists: Sequence[Sequence[int]], width: int) -> "csr_array":
    """With a 1 for each entry of each list."""
    from scipy.sparse import csr_array

    ends = np.cumsum([0, *map(len, lists)])
    columns = np.fromiter(chain.from_iterable(lists), np.int64, ends[-1])
    return csr_array((np.ones(len(columns)), columns, ends), shape=(len(lists), width))


def one_a_row(columns: np.ndarray, width: int) -> "csr_array":
    """With a 1 in each row's column, unless that is negative."""
    from scipy.sparse import csr_array

    ends = np.append(0, np.cumsum(columns >= 0))
    return csr_array((np.ones(ends[-1]), columns[columns >= 0], ends), shape=(len(columns), width))


def token_ridge(
    tokens: Tokens, targets: np.ndarray, weights: np.ndarray, penalty: float, steps: int = 15
) -> np.ndarray:
    """A ridge regression for each column of `targets`, by conjugate gradients.

    `weights` are the rounds', in one column or in one for each regression.
    """
    scale = 1 / (tokens.squares()[:, None] * weights.sum(axis=0) + penalty)
    left = tokens.sums(weights * targets)
    fitted, direction, size = np.zeros(left.shape), scale * left, (scale * left**2).sum(axis=0)
    for _ in range(steps):
        bent = tokens.sums(weights * tokens.times(direction)) + penalty * direction
        step = size / ((direction * bent).sum(axis=0) + 1e-300)
        fitted += step * direction
        left -= step * bent
        last, size = size, (scale * left**2).sum(axis=0)
        direction = scale * left + size / (last + 1e-300) * direction
    return fitted
