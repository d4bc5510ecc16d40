"""The decision tree with the highest total score."""

import math
import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.validation import real_number, whole_number
from reweigh.data.columns import Contexts
from reweigh.learning.task import RuleLearner, checked_scores
from reweigh.learning.tree.grower import TreeGrower
from reweigh.policy.scorers import as_features
from reweigh.policy.tree import TreePolicy

_MAX_DEPTH = {"exact": 3, "hybrid": 8}
_WARN_SECONDS, _REFUSE_SECONDS = 60, 3600


@dataclass(frozen=True)
class TreeLearner(RuleLearner[TreePolicy]):
    """Finds the tree of at most `depth` levels with the highest total score, over all thresholds.

    Of equally good trees it returns one with the fewest leaves. Optimal means on these scores:
    with noisy scores a deep tree fits the noise too. The tree's `proven_optimal` tells whether an
    exact search finished.

    Args:
        depth: The most levels: up to 3, or up to 8 with hybrid search.
        min_leaf: The fewest rows in a leaf.
        time_limit: The seconds after which the best tree so far is returned; `math.inf` waits for
            as long as it takes. Without one, a search that could take over a minute warns first,
            and one that could take over an hour is refused.
        search: "exact", or "hybrid", which takes each split from the best tree that is up to two
            levels deep, and shallower than `depth`.
        threads: By default, NUMBA_NUM_THREADS or all cores. The tree does not depend on it.

    Examples:
        >>> tree = TreeLearner(1).fit([[1], [2], [3]], [[1, 0], [1, 0], [0, 1]])
        >>> tree.predict([[0], [9]]).tolist(), tree.proven_optimal
        ([0, 1], True)
    """

    depth: int = 2
    _: KW_ONLY
    min_leaf: int = 1
    time_limit: float | None = None
    search: Literal["exact", "hybrid"] = "exact"
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.search not in _MAX_DEPTH:
            raise ValueError(f"search must be 'exact' or 'hybrid', not {self.search!r}")
        if whole_number("depth", self.depth, 1) > _MAX_DEPTH[self.search]:
            raise ValueError(
                f"depth {self.depth} is too deep: exact search goes to depth "
                f"{_MAX_DEPTH['exact']}, and search='hybrid' to {_MAX_DEPTH['hybrid']}"
            )
        whole_number("min_leaf", self.min_leaf, 1)
        if self.time_limit not in (None, math.inf):
            real_number("time_limit", self.time_limit, 0, strict=True)
        if self.threads is not None:
            whole_number("threads", self.threads, 1)

    def __repr__(self) -> str:
        plain = vars(TreeLearner(self.depth if self.search == "exact" else 1)) | {"depth": None}
        changed = [
            f"{name}={value!r}" for name, value in vars(self).items() if value != plain[name]
        ]
        return f"TreeLearner({', '.join(changed)})"

    def _fit(
        self, features: np.ndarray, scores: np.ndarray, allowed: np.ndarray | None
    ) -> TreePolicy:
        grower = TreeGrower(features, scores, allowed, self.min_leaf)
        if self.time_limit is None:
            self._announce(grower.seconds(self.depth, self._lookahead))
        limit = math.inf if self.time_limit is None else self.time_limit
        root, finished = grower.grow(self.depth, self._lookahead, limit, self.threads)
        proven = finished and self._lookahead == self.depth
        note = self._note(finished, grower.choices.free_places)
        return TreePolicy(root, features.shape[1], proven, note)

    def estimated_seconds(
        self, contexts: Contexts, scores: ArrayLike, mask: ArrayLike | None = None
    ) -> float:
        """Say roughly how long `fit` would take if its bounds prune little.

        Where the scores clearly favour one tree it is often ten times quicker or more.

        Args:
            contexts: A finite matrix or frame, with a row for each round.
            scores: An (n, K) matrix of what each action is estimated to earn in each round.
            mask: Which actions each round allows, with shape (n, K) or (K,).

        Returns:
            The seconds on one core.
        """
        features = as_features(contexts)
        grower = TreeGrower(features, *checked_scores(scores, len(features), mask), self.min_leaf)
        return grower.seconds(self.depth, self._lookahead)

    @property
    def _lookahead(self) -> int:
        return self.depth if self.search == "exact" else int(np.clip(self.depth - 1, 1, 2))

    def _announce(self, seconds: float) -> None:
        if seconds <= _WARN_SECONDS:
            return
        long = f"{seconds / 60:.1f} minutes" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"
        quicker = "search='hybrid'" if self.search == "exact" else "fewer rows or features"
        message = (
            f"{self.search} search for a tree of depth {self.depth} could take too long: about "
            f"{long} on one core. Give TreeLearner a time_limit in seconds to get the best tree "
            f"found by then (math.inf to wait), or use {quicker}."
        )
        if seconds > _REFUSE_SECONDS:
            raise ValueError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _note(self, finished: bool, free_places: int | None) -> str:
        if not finished:
            return f"Not proven optimal: the search was stopped after {self.time_limit:g} s."
        if self._lookahead < self.depth:
            return "Not proven optimal: found by hybrid search."
        note = f"Proven optimal on the training scores among trees of depth {self.depth}"
        if self.min_leaf > 1:
            note += f" with {self.min_leaf:,} or more rows a leaf"
        if free_places is not None:
            note += f", whose leaves share one order of fallbacks after choice {free_places}"
        return note + "."
