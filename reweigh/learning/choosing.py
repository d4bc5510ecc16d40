"""Learners that choose: among a list of policies, or among other learners by later rounds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.labels import Label
from reweigh._support.validation import RowError, real_number, rows_from
from reweigh.data.columns import Columns
from reweigh.learning.task import Task, TaskLearner, checked_scores, fit_learner
from reweigh.policy.adapt import Chooser, adapt, adapt_learner
from reweigh.policy.scorers import Scorer
from reweigh.protocols import Learner, PolicyLike


class _ChoosingLearner(TaskLearner):
    """Its policies may be users' own, which go by labels and may read named columns."""

    def fit(
        self,
        contexts: np.ndarray | Columns,
        scores: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        action_labels: Sequence[Label] | None = None,
    ) -> PolicyLike:
        """Make the choice.

        Args:
            contexts: A matrix or named columns, with a row for each round.
            scores: An (n, K) matrix of what each action is estimated to earn in each round.
            mask: Which actions each round allows, with shape (n, K) or (K,).
            action_labels: What the columns of `scores` stand for, for policies that have labels.

        Returns:
            The chosen policy, or the chosen learner's, fitted on all the rows.
        """
        task = Task(contexts, *checked_scores(scores, len(contexts), mask), action_labels)
        return cast(PolicyLike, self._learn(task))


class FiniteLearner(_ChoosingLearner):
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
            if not Chooser(policy).has("probabilities"):
                raise ValueError(
                    f"policy {index} ({type(policy).__name__}) has no `probabilities` method"
                )

        self.takes_candidates = any(adapt(policy).takes_candidates for policy in self.policies)

    def __repr__(self) -> str:
        return f"FiniteLearner({len(self.policies):,} policies)"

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
                return self._totals(Task(*merged, labels))
        return self._totals(Task(contexts, scores, allowed, labels))

    def _learn(self, task: Task) -> PolicyLike:
        if task.described is None:
            totals = self.totals(task.contexts, task.scores, task.mask, action_labels=task.labels)
        else:
            totals = self._totals(task)
        return self.policies[int(totals.argmax())]

    def _totals(self, task: Task) -> np.ndarray:
        totals = np.empty(len(self.policies))
        for index, policy in enumerate(self.policies):
            try:
                given = task.played(policy)
            except ValueError as error:
                lead = f"policy {index} of the finite class: "
                if isinstance(error, RowError):
                    raise RowError(error.row, error.problem, lead + error.lead) from error
                raise ValueError(f"{lead}{error}") from error
            totals[index] = np.einsum("ta,ta->", given, task.scores)
        return totals

    def _labels(self, n_actions: int) -> tuple[Label, ...]:
        """What the columns of the scores stand for, when the caller has not said."""
        given = (adapt(policy).action_labels for policy in self.policies)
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


class NestedLearner(_ChoosingLearner):
    """Fits each learner on the earlier rows, keeps the best on the later ones, and refits it.

    The rows must be in time order. The winner's score on the later rows chose it, so it is
    optimistic: `evaluate` the policy on fresh rounds.

    Args:
        learners: A list, or a dict by name, with the simplest class first.
        holdout: The later rows' share.
        tolerance: The first learner within this many standard errors of the best is kept.

    Examples:
        >>> from reweigh.evaluation import TreeLearner
        >>> NestedLearner([TreeLearner(1), TreeLearner(2)])
        NestedLearner([TreeLearner(depth=1), TreeLearner(depth=2)])
    """

    def __init__(
        self,
        learners: Iterable[Learner] | Mapping[str, Learner],
        *,
        holdout: float = 0.25,
        tolerance: float = 1.0,
    ) -> None:
        if not isinstance(learners, Iterable):
            raise ValueError(f"learners must be a list or a dict of learners, not {learners!r}")
        self.learners = [*(learners.values() if isinstance(learners, Mapping) else learners)]
        if not self.learners:
            raise ValueError("NestedLearner needs at least one learner")
        traits = [*map(adapt_learner, self.learners)]
        named = isinstance(learners, Mapping)
        self.names = [*map(str, learners)] if named else [each.name for each in traits]
        self.takes_candidates = any(each.takes_candidates for each in traits)
        raw = {each.raw_contexts for each in traits}
        if len(raw) > 1:
            raise ValueError("learners that see raw contexts cannot be nested with the others")
        self.raw_contexts = raw.pop()
        self.holdout = real_number("holdout", holdout, 0.0, 1.0, strict=True)
        self.tolerance = real_number("tolerance", tolerance, 0.0)

    def _learn(self, task: Task) -> Scorer | PolicyLike:
        return fit_learner(self.learners[self._choose(task, lambda _: None)[0]], task)

    def _choose(self, task: Task, report: Callable[[dict[str, object]], None]) -> tuple[int, str]:
        """The index of the learner to refit, and why. `report` gets each one's mean later score."""
        scores = task.scores
        cut = len(scores) - round(self.holdout * len(scores))
        if cut < 1 or len(scores) - cut < 2:
            return 0, "There are too few rounds to compare classes, so the first was kept."
        gains = np.empty((len(self.learners), len(scores) - cut))
        for name, learner, gain in zip(self.names, self.learners, gains, strict=True):
            rule = fit_learner(learner, task[:cut])
            with rows_from(cut):
                gain[:] = (task[cut:].played(rule) * scores[cut:]).sum(axis=1)
            report({"name": name, "value": float(gain.mean())})
        best = int(gains.mean(axis=1).argmax())
        behind = gains[best] - gains
        errors = behind.std(axis=1, ddof=1) / np.sqrt(gains.shape[1])
        chosen = int(np.argmax(behind.mean(axis=1) <= self.tolerance * errors))
        verdict = (
            "had the least weighted risk"
            if chosen == best
            else f"was the first class within {self.tolerance:g} standard error(s) of the best"
        )
        return chosen, f"{self.names[chosen]} {verdict} on the last {gains.shape[1]:,} rounds."

    def __repr__(self) -> str:
        return f"NestedLearner([{', '.join(self.names)}])"
