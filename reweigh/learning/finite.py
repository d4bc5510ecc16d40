"""The best of a given list of policies."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.labels import Label
from reweigh._support.validation import RowError
from reweigh.data.columns import Columns
from reweigh.learning.inputs import checked_scores
from reweigh.policy.adapt import adapt
from reweigh.protocols import PolicyLike


class FiniteLearner:
    """Returns the member of `policies` with the highest total score; the first, if several tie.

    Args:
        policies: Any objects with `probabilities`. Each sees raw contexts, and its answer for a
            row must depend on that row alone: rows that repeat are asked about once.

    Examples:
        >>> class Always:
        ...     def __init__(self, action):
        ...         self.action = action
        ...
        ...     def probabilities(self, contexts):
        ...         return np.eye(2)[[self.action] * len(contexts)]
        >>> learner = FiniteLearner([Always(0), Always(1)])
        >>> learner.totals(np.zeros((2, 1)), [[1, 0], [0, 3]]).tolist()
        [1.0, 3.0]
    """

    raw_contexts = True

    def __init__(self, policies: Iterable[PolicyLike]) -> None:
        self.policies = tuple(policies)
        if not self.policies:
            raise ValueError("FiniteLearner needs at least one policy")
        for index, policy in enumerate(self.policies):
            if not callable(getattr(policy, "probabilities", None)):
                raise ValueError(
                    f"policy {index} ({type(policy).__name__}) has no `probabilities` method"
                )

    def __repr__(self) -> str:
        return f"FiniteLearner({len(self.policies):,} policies)"

    def fit(
        self,
        contexts: np.ndarray | Columns,
        scores: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        action_labels: Sequence[Label] | None = None,
    ) -> PolicyLike:
        """Choose among the policies.

        Args:
            contexts: A matrix or named columns, with a row for each round.
            scores: An (n, K) matrix of what each action is estimated to earn in each round.
            mask: Which actions each round allows, with shape (n, K) or (K,).
            action_labels: What the columns of `scores` stand for, for policies that have labels.

        Returns:
            The policy with the highest total score.
        """
        totals = self.totals(contexts, scores, mask, action_labels=action_labels)
        return self.policies[int(totals.argmax())]

    def totals(
        self,
        contexts: np.ndarray | Columns,
        scores: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        action_labels: Sequence[Label] | None = None,
    ) -> np.ndarray:
        """Score every policy.

        Args:
            contexts: A matrix or named columns, with a row for each round.
            scores: An (n, K) matrix of what each action is estimated to earn in each round.
            mask: Which actions each round allows, with shape (n, K) or (K,).
            action_labels: What the columns of `scores` stand for, for policies that have labels.

        Returns:
            Each policy's total score, in their order.
        """
        scores, allowed = checked_scores(scores, len(contexts), mask)
        labels = self._labels(scores.shape[1]) if action_labels is None else tuple(action_labels)
        if len(labels) != scores.shape[1]:
            raise ValueError(f"{len(labels)} action labels for {scores.shape[1]} columns of scores")
        if merged := _without_repeats(contexts, scores, allowed):
            # A member's fault is met again below, where it is reported by the caller's own rows.
            with suppress(ValueError):
                return self._totals(*merged, labels)
        return self._totals(contexts, scores, allowed, labels)

    def _totals(
        self,
        contexts: np.ndarray | Columns,
        scores: np.ndarray,
        mask: np.ndarray | None,
        labels: Sequence[Label],
    ) -> np.ndarray:
        totals = np.empty(len(self.policies))
        for index, policy in enumerate(self.policies):
            try:
                given = adapt(policy).by_label(contexts, mask, labels)
            except ValueError as error:
                lead = f"policy {index} of the finite class: "
                if isinstance(error, RowError):
                    raise RowError(error.row, error.problem, lead + error.lead) from error
                raise ValueError(f"{lead}{error}") from error
            totals[index] = np.einsum("ta,ta->", given, scores)
        return totals

    def _labels(self, n_actions: int) -> tuple[Label, ...]:
        """What the columns of the scores stand for, when the caller has not said."""
        given = (getattr(policy, "action_labels", None) for policy in self.policies)
        own = {tuple(labels) for labels in given if labels is not None}
        if all(set(labels) <= set(range(n_actions)) for labels in own):
            return tuple(range(n_actions))
        if len(own) > 1:
            raise ValueError(
                "the policies list their actions differently, so action_labels must say which "
                "action each column of the scores is"
            )
        return own.pop()


def _without_repeats(
    contexts: np.ndarray | Columns, scores: np.ndarray, allowed: np.ndarray | None
) -> tuple[np.ndarray | Columns, np.ndarray, np.ndarray | None] | None:
    """Each distinct context and mask once, with its rows' scores added up, if that saves work."""
    matrix = contexts.matrix if isinstance(contexts, Columns) else contexts
    if not isinstance(matrix, np.ndarray) or matrix.dtype.kind not in "biuf":
        return None
    rows = np.column_stack([matrix] if allowed is None else [matrix, allowed])
    # Sorting one key a row is far quicker than sorting rows. The groups are checked below.
    with np.errstate(all="ignore"):
        keys = np.nan_to_num(rows, nan=np.e) @ np.cos(np.arange(1, rows.shape[1] + 1) ** 2)
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    if 2 * len(first) > len(rows) or not np.array_equal(rows[first[group]], rows, equal_nan=True):
        return None
    summed = np.column_stack([np.bincount(group, column) for column in scores.T])
    return contexts[first], summed, None if allowed is None else allowed[first]
