"""Contexts and their candidates as numbers, for models of a pair of the two."""

from collections.abc import Sized
from dataclasses import dataclass, replace

import numpy as np

from reweigh.data.candidates import NO_CANDIDATE, Candidates


@dataclass(frozen=True)
class Pairs:
    """A candidate's numbers are held once, in however many rounds it is on offer."""

    contexts: np.ndarray  # (n, p)
    features: np.ndarray  # (candidates, q)
    rows: np.ndarray  # (n, S): the row of `features` in each place, or -1
    identities: np.ndarray  # (candidates,): which of the recurring actions it is, or -1

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rounds: slice | np.ndarray) -> "Pairs":
        return replace(self, contexts=self.contexts[rounds], rows=self.rows[rounds])

    @property
    def mask(self) -> np.ndarray:
        return self.rows != NO_CANDIDATE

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


def spread_sample(table: Sized, most: int) -> np.ndarray:
    """Evenly spaced rows."""
    return np.linspace(0, len(table) - 1, min(len(table), most)).astype(int)
