"""Running sums and cross-products of per-round terms, from which every variance is read."""

import numpy as np

from reweigh._core.log import BanditLog


class DrawGroups:
    """Adds up the terms of rounds that were drawn with one coin, across the edges of blocks."""

    def __init__(self) -> None:
        self.open: np.ndarray | None = None  # (terms, 1): the last batch, which may yet go on
        self._batch = 0

    def close(self, terms: np.ndarray, batches: np.ndarray) -> np.ndarray:
        """The sums, a column each, of the batches that these rounds bring to an end."""
        starts = np.flatnonzero(np.diff(batches, prepend=batches[0] - 1))
        sums = np.add.reduceat(terms, starts, axis=1)
        if self.open is not None:
            if batches[0] == self._batch:
                sums[:, :1] += self.open
            else:
                sums = np.hstack([self.open, sums])
        self.open, self._batch = sums[:, -1:], batches[-1]
        return sums[:, :-1]


class Moments:
    """Terms come as an array with a row for each kind of term and a column for each round."""

    def __init__(self, kinds: int) -> None:
        self.sums = np.zeros(kinds)
        self.products = np.zeros((kinds, kinds))
        self._rounds = 0
        self._groups = DrawGroups()
        self._closed = 0
        self._closed_products = np.zeros((kinds, kinds))

    def add(self, terms: np.ndarray, block: BanditLog) -> None:
        self._rounds += len(block)
        self.sums += terms.sum(axis=1)
        self.products += terms @ terms.T
        if block.shared_draws:
            closed = self._groups.close(terms, block.batches)
            self._closed += closed.shape[1]
            self._closed_products += closed @ closed.T

    @property
    def draws(self) -> int:
        """The number of rounds, or of batches if their rounds share a coin."""
        return self._rounds if self._groups.open is None else self._closed + 1

    def square(self, coefficients: np.ndarray) -> float:
        """Σ over rounds of (coefficients · terms)²."""
        return max(float(coefficients @ self.products @ coefficients), 0.0)

    def draw_square(self, coefficients: np.ndarray) -> float:
        """As `square`, but rounds that share a coin are added up first."""
        if self._groups.open is None:
            return self.square(coefficients)
        products = self._closed_products + self._groups.open @ self._groups.open.T
        return max(float(coefficients @ products @ coefficients), 0.0)

    def variance(self, influence: np.ndarray) -> float:
        """Of an estimate whose error is the sum over rounds of influence · terms."""
        return self.draw_square(influence) * self.draws / max(self.draws - 1, 1)
