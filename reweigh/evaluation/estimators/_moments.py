"""Running sums and cross-products of per-round terms, from which a variance is read."""

import math

import numpy as np
from scipy.special import stdtrit

from reweigh.data.log import BanditLog
from reweigh.data.units import unit_hashes
from reweigh.evaluation.estimators._protocol import Interval

GROUPS = 8191  # a prime, so that no cycle in a log falls in step with it


class BatchSums:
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


def unit_groups(block: BanditLog) -> np.ndarray | None:
    """A group for each round. A unit stays whole, and memory does not grow with the units."""
    units = unit_hashes(block)
    return None if units is None else (units % np.uint64(GROUPS)).astype(np.int64)


class Moments:
    """Terms come as an array with a row for each kind of term and a column for each round."""

    def __init__(self, kinds: int) -> None:
        self.sums = np.zeros(kinds)
        self.products = np.zeros((kinds, kinds))
        self._rounds = 0
        self._batches, self._closed_batches = BatchSums(), 0
        self._closed_products = np.zeros((kinds, kinds))
        self._by_unit: np.ndarray | None = None

    def add(self, terms: np.ndarray, block: BanditLog) -> None:
        self._rounds += len(block)
        self.sums += terms.sum(axis=1)
        self.products += np.vecdot(terms[:, None], terms)  # faster than a thin matrix product
        if block.shared_draws:
            closed = self._batches.close(terms, block.batches)
            self._closed_batches += closed.shape[1]
            self._closed_products += closed @ closed.T
        if (groups := unit_groups(block)) is not None:
            sums = np.array([np.bincount(groups, kind, GROUPS) for kind in terms])
            self._by_unit = sums if self._by_unit is None else self._by_unit + sums

    def variance(self, influence: np.ndarray) -> tuple[float, int]:
        """Of an estimate whose error is Σ influence · terms, and the independent draws behind it.

        Rounds of one unit, or of one batch with a shared coin, are added up first. In a log that
        has both, the larger variance holds.
        """
        clusterings = []
        if (last := self._batches.open) is not None:
            clusterings.append((self._closed_products + last @ last.T, self._closed_batches + 1))
        if (units := self._by_unit) is not None:
            clusterings.append((units @ units.T, int(units.any(axis=0).sum())))
        found = []
        for products, draws in clusterings or [(self.products, self._rounds)]:
            square = float(influence @ products @ influence)
            if square < 1e-13 * float(influence**2 @ products.diagonal()):
                square = 0.0  # what is left is rounding
            found.append((square * draws / max(draws - 1, 1), draws))
        return max(variance for variance, _ in found), min(draws for _, draws in found)


def quantile(draws: float, alpha: float) -> float:
    """Student's two-sided quantile for a mean of so many draws."""
    return -float(stdtrit(draws - 1, alpha / 2)) if draws >= 2 else math.inf


def student(value: float, variance: float, draws: float, alpha: float) -> Interval:
    reach = quantile(draws, alpha) * math.sqrt(variance) if variance > 0 else math.inf
    return Interval(value, value - reach, value + reach)
