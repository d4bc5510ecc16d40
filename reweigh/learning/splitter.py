"""Cross-validation that never trains on the future."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import BaseCrossValidator

from reweigh._support.validation import as_vector, refuse_rows, whole_number
from reweigh.data.log import BanditLog


class ForwardSplit(BaseCrossValidator):
    """Cuts the rounds into `n_splits + 1` stretches, and tests each on a fit to all before it.

    Shuffled folds leak on a bandit's log, since later propensities depend on earlier rewards.
    Cuts fall between batches: a log's own, or for plain arrays those given as `groups`.

    Args:
        n_splits: How many stretches are tested.

    Examples:
        >>> [(len(train), len(test)) for train, test in ForwardSplit(2).split(np.zeros((9, 1)))]
        [(3, 3), (6, 3)]
    """

    # Under scikit-learn's metadata routing, this asks for `groups` to be passed on.
    __metadata_request__split = {"groups": True}  # noqa: RUF012

    def __init__(self, n_splits: int = 3) -> None:
        self.n_splits = whole_number("n_splits", n_splits, 1)

    def get_n_splits(self, X: object = None, y: object = None, groups: object = None) -> int:
        """Count the splits.

        Args:
            X: Not used.
            y: Not used.
            groups: Not used.

        Returns:
            `n_splits`.
        """
        return self.n_splits

    def split(
        self, X: BanditLog | np.ndarray, y: object = None, groups: ArrayLike | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Make the splits.

        Args:
            X: A log, or rows in time order.
            y: Not used.
            groups: Each row's batch. By default they are the log's, or else every row is one.

        Yields:
            The numbers of the rows to train on, and of those to test on.
        """
        rows = X.shape[0] if hasattr(X, "shape") else len(X)
        if groups is None:
            groups = X.batches if isinstance(X, BanditLog) else np.arange(rows)
        cuts = [*self._cuts(as_vector("groups", groups, rows)), rows]
        for start, stop in pairwise(cuts):
            yield np.arange(start), np.arange(start, stop)

    def _cuts(self, batches: np.ndarray) -> Iterator[int]:
        steps = np.diff(batches, prepend=batches[:1])
        refuse_rows(~(steps >= 0), lambda _: "the batches in `groups` must be in time order")
        starts = np.flatnonzero(steps)
        if len(starts) < self.n_splits:
            raise ValueError(
                f"{self.n_splits} splits need {self.n_splits + 1} batches, but there are only "
                f"{len(starts) + bool(len(batches))}. If the logger did not learn within them, "
                "pass groups=range(len(log)) to cut anywhere"
            )
        cut = 0
        for stretches in range(self.n_splits + 1, 1, -1):
            even = cut + (len(batches) - cut) / stretches
            spare = len(starts) - (stretches - 2)  # the later cuts need a batch each
            nearest = int(np.abs(starts[:spare] - even).argmin())
            cut, starts = int(starts[nearest]), starts[nearest + 1 :]
            yield cut
