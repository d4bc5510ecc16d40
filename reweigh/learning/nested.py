"""A class that grows with the data: the choice among learners by later rounds."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.labels import Label
from reweigh._support.validation import real_number, rows_from
from reweigh.data.columns import Columns
from reweigh.learning.finite import FiniteLearner
from reweigh.learning.inputs import checked_scores
from reweigh.policy.adapt import adapt
from reweigh.protocols import Learner, PolicyLike


class NestedLearner:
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
        if isinstance(learners, Mapping):
            self.names, self.learners = [str(name) for name in learners], [*learners.values()]
        else:
            self.learners = list(learners)
            self.names = [learner_name(learner) for learner in self.learners]
        if not self.learners:
            raise ValueError("NestedLearner needs at least one learner")
        for learner in self.learners:
            require_learner(learner)
        raw = {bool(getattr(learner, "raw_contexts", False)) for learner in self.learners}
        if len(raw) > 1:
            raise ValueError("learners that see raw contexts cannot be nested with the others")
        self.raw_contexts = raw.pop()
        self.holdout = real_number("holdout", holdout, 0.0, 1.0, strict=True)
        self.tolerance = real_number("tolerance", tolerance, 0.0)

    def fit(
        self,
        contexts: np.ndarray | Columns,
        scores: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        action_labels: Sequence[Label] | None = None,
    ) -> PolicyLike:
        """Choose a learner, and fit it on all the rows.

        Args:
            contexts: A matrix or named columns, with a row for each round.
            scores: An (n, K) matrix of what each action is estimated to earn in each round.
            mask: Which actions each round allows, with shape (n, K) or (K,).
            action_labels: What the columns of `scores` stand for, for policies that have labels.

        Returns:
            The chosen learner's policy.
        """
        scores, allowed = checked_scores(scores, len(contexts), mask)
        chosen, _ = self._choose(contexts, scores, allowed, action_labels, lambda _: None)
        return fit_learner(self.learners[chosen], contexts, scores, allowed, action_labels)

    def _choose(
        self,
        contexts: np.ndarray | Columns,
        scores: np.ndarray,
        mask: np.ndarray | None,
        labels: Sequence[Label] | None,
        report: Callable[[dict[str, object]], None],
    ) -> tuple[int, str]:
        """The index of the learner to refit, and why. `report` gets each one's mean later score."""
        cut = len(scores) - round(self.holdout * len(scores))
        if cut < 1 or len(scores) - cut < 2:
            return 0, "There are too few rounds to compare classes, so the first was kept."
        earlier, later = (None, None) if mask is None else (mask[:cut], mask[cut:])
        gains = np.empty((len(self.learners), len(scores) - cut))
        for name, learner, gain in zip(self.names, self.learners, gains, strict=True):
            rule = fit_learner(learner, contexts[:cut], scores[:cut], earlier, labels)
            with rows_from(cut):
                played = adapt(rule).by_label(
                    contexts[cut:], later, labels or range(scores.shape[1])
                )
            gain[:] = (played * scores[cut:]).sum(axis=1)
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


def require_learner(learner: object) -> None:
    if isinstance(learner, type) or not callable(getattr(learner, "fit", None)):
        raise ValueError(
            "a learner is an object with fit(contexts, scores), such as TreeLearner(2), "
            f"not {learner!r}"
        )
    if hasattr(learner, "__sklearn_tags__"):
        raise ValueError(
            f"{type(learner).__name__} is a scikit-learn estimator, not a learner: wrap a "
            "classifier in ClassifierLearner, or pass a regressor as Scores(regressor=...)"
        )


def learner_name(learner: object) -> str:
    return type(learner).__name__ if type(learner).__repr__ is object.__repr__ else repr(learner)


def fit_learner(
    learner: Learner,
    contexts: np.ndarray | Columns,
    scores: np.ndarray,
    mask: np.ndarray | None,
    labels: Sequence[Label] | None,
) -> PolicyLike:
    """Fit any learner; one that knows nothing of masks is given none where there is none."""
    if isinstance(learner, FiniteLearner | NestedLearner):  # their members meet the scores by label
        return learner.fit(contexts, scores, mask, action_labels=labels)
    rule = learner.fit(contexts, scores, *(() if mask is None else (mask,)))
    if not hasattr(rule, "probabilities"):
        raise ValueError(
            f"{type(learner).__name__}.fit must return a policy, an object with "
            f"probabilities(contexts), not {type(rule).__name__}"
        )
    return rule
