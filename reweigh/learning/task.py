"""What a learner is given, and how any learner is run on fixed actions or on candidates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.documents import Document
from reweigh._support.labels import Label
from reweigh._support.validation import as_floats, as_mask, refuse_rows
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Columns, Contexts
from reweigh.learning.default.workers import Deadline
from reweigh.models.basis import two_valued
from reweigh.models.pairs import Pairs, shared
from reweigh.policy.adapt import Chooser, adapt, adapt_learner
from reweigh.policy.scorers import Criteria, Rule, Scorer, as_features
from reweigh.protocols import Learner, PolicyLike

_MOST_CRITERIA = 12  # of the candidates' features, and of the actions by name
_OFTEN = 0.1  # the share of the offers that an action must be in, to be one of those
_TIE_BREAK = 1e-9

R = TypeVar("R", bound=Rule)


class Quota(NamedTuple):
    limits: np.ndarray  # the largest share of the rounds, for each limited action
    columns: np.ndarray  # (n, S): which of those each place holds, or -1


class Described(NamedTuple):
    """Offers whose actions go by their features."""

    offers: Candidates
    pairs: Pairs
    named: int  # how many of the known actions were played enough for a column of their own


class Logged(NamedTuple):
    """What the scores do not show of each round."""

    played: np.ndarray  # (n, S): whether the place holds the action that was played
    weights: np.ndarray  # 1/g_t, clipped as in the scores
    corrections: np.ndarray  # the term of the played action's score that has that weight
    units: np.ndarray | None  # hashes

    def take(self, rounds: slice | np.ndarray) -> "Logged":
        units = None if self.units is None else self.units[rounds]
        return Logged(self.played[rounds], self.weights[rounds], self.corrections[rounds], units)


@dataclass(frozen=True)
class Fitting:
    """What `learn` lends to a learner that works in steps, and what that has to say afterwards."""

    seed: int = 0
    deadline: Deadline = field(default_factory=Deadline)
    report: Callable[[Document], None] = lambda record: None
    reasons: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Task:
    contexts: np.ndarray | Columns  # encoded, unless the learner takes raw ones
    scores: np.ndarray  # (n, S)
    mask: np.ndarray | None
    labels: Sequence[Label] | None = None  # of fixed actions
    described: Described | None = None
    quota: Quota | None = None
    logged: Logged | None = None  # unless the scores were handed to a bare `fit`
    fitting: Fitting = field(default_factory=Fitting)

    def __getitem__(self, rounds: slice) -> "Task":
        own = self.described
        return Task(
            self.contexts[rounds],
            self.scores[rounds],
            None if self.mask is None else self.mask[rounds],
            self.labels,
            own and Described(own.offers.take(rounds), own.pairs[rounds], own.named),
            logged=self.logged and self.logged.take(rounds),
            fitting=replace(self.fitting, reasons=[], warnings=[]),  # a part's fit is only a trial
        )

    def played(self, rule: Scorer | PolicyLike) -> np.ndarray:
        """The chance that `rule` gives each place."""
        if self.described is None:
            labels = self.labels or range(self.scores.shape[1])
            return adapt(rule).by_label(self.contexts, self.mask, labels)
        if isinstance(rule, Scorer) and not isinstance(self.contexts, Columns):
            return rule.play(self.described.pairs)
        return adapt(rule).on_offer(self.contexts, self.described.offers)


class RuleLearner(ABC, Generic[R]):
    """A built-in learner whose policy is a rule on a finite matrix."""

    def fit(self, contexts: Contexts, scores: ArrayLike, mask: ArrayLike | None = None) -> R:
        """Find a policy of this class with a high total score.

        Args:
            contexts: A finite matrix or frame, with a row for each round.
            scores: An (n, K) matrix of what each action is estimated to earn in each round.
            mask: Which actions each round allows, with shape (n, K) or (K,).

        Returns:
            The policy, which takes the features in their own units.
        """
        features = as_features(contexts)
        rule = self._fit(features, *checked_scores(scores, len(features), mask))
        return rule.named_after(contexts)

    @abstractmethod
    def _fit(self, features: np.ndarray, scores: np.ndarray, allowed: np.ndarray | None) -> R: ...


class TaskLearner(ABC):
    """A built-in learner that needs more of the task than `fit` is given."""

    stochastic = False

    @abstractmethod
    def _learn(self, task: Task) -> Scorer | PolicyLike: ...


def fit_learner(learner: Learner, task: Task) -> Scorer | PolicyLike:
    """One that knows nothing of masks is given none where there is none."""
    if isinstance(learner, TaskLearner):
        return learner._learn(task)
    traits, name = adapt_learner(learner), type(learner).__name__
    masks = () if task.mask is None else (task.mask,)
    if task.described is None:
        rule = learner.fit(task.contexts, task.scores, *masks)
    elif traits.takes_candidates:
        options: dict[str, object] = {"candidates": task.described.offers}
        if masks and traits.takes_mask:
            options["mask"] = task.mask
        rule = learner.fit(task.contexts, task.scores, **options)
        if (own := Chooser(rule)).has("probabilities") and not own.takes_candidates:
            raise ValueError(f"{name}.fit takes candidates, so its policy's `probabilities` must")
    else:
        return fit_criteria(learner, task, task.described)
    if not Chooser(rule).has("probabilities"):
        raise ValueError(
            f"{name}.fit must return a policy, an object with probabilities(contexts), not "
            f"{type(rule).__name__}"
        )
    return rule


def fit_criteria(learner: Learner, task: Task, described: Described) -> Criteria:
    """A criterion's score is that of the candidate it picks, so the objective is unchanged."""
    pairs, context_like = described.pairs, np.flatnonzero(shared(described.pairs))
    scores, logged, own = task.scores, task.logged, pairs.features.shape[1]
    wide = pairs.widened(context_like, min(described.named, _MOST_CRITERIA))
    spreads = spreads_of(wide.features)
    spreads[context_like] = 0
    scales = inverse(spreads)
    standard = replace(wide, features=(wide.features - wide.features.mean(axis=0)) * scales)

    # A round's advantages add up to 0, so this is how its scores lean along each feature.
    leanings = standard.sums(advantages(scores, pairs.mask))[:, :own]
    gram = standard.features[:, :own].T @ standard.features[:, :own] / len(standard.features)
    overall = np.zeros(len(scales))
    overall[:own] = np.linalg.solve(gram + 0.1 * np.eye(own), leanings.mean(axis=0))
    overall *= scales / (np.abs(overall).max() or 1.0)

    # A feature may matter only in some contexts, and then in opposite ways.
    contexts = (wide.contexts - wide.contexts.mean(axis=0)) * inverse(wide.contexts.std(axis=0))
    weight = np.abs(np.vstack([contexts.T @ leanings, leanings.sum(axis=0)])).max(axis=0)
    telling = np.argsort(-weight, kind="stable")[:_MOST_CRITERIA]
    telling = telling[scales[telling] > 0]
    names = own + np.flatnonzero(wide.sums(1.0 * pairs.mask)[:, own:].mean(axis=0) >= _OFTEN)
    columns = np.concatenate([telling, telling, names])
    signs = np.repeat([1, -1, 1], [len(telling), len(telling), len(names)])
    directions = np.tile(_TIE_BREAK * overall, (1 + len(columns), 1))
    directions[0] = overall
    directions[1 + np.arange(len(columns)), columns] = signs * np.where(
        columns < own, scales[columns], 1
    )

    mask, picks = pairs.mask, np.empty((len(scores), len(directions)), dtype=int)
    for best, direction in zip(picks.T, directions, strict=True):
        best[:] = np.where(mask, (wide.features @ direction)[wide.rows], -np.inf).argmax(axis=1)
    logged = logged and logged._replace(played=np.take_along_axis(logged.played, picks, axis=1))
    earned = np.take_along_axis(scores, picks, axis=1)
    among = Task(wide.contexts, earned, None, logged=logged, fitting=task.fitting)
    policy = cast(PolicyLike, fit_learner(learner, among))
    return Criteria(policy, directions, columns, context_like, spreads)


def checked_scores(
    scores: ArrayLike, rows: int, mask: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Scores with 0 for forbidden actions, and the mask, or None if it forbids nothing."""
    matrix = as_floats("scores", scores)
    if matrix.ndim != 2 or len(matrix) != rows or not matrix.shape[1]:
        raise ValueError(
            f"scores must have shape ({rows}, K), a row a context and a column an action, "
            f"not {matrix.shape}"
        )
    if not rows:
        raise ValueError("there are no rows to learn from")
    allowed = as_mask(mask, *matrix.shape)
    if allowed is None or allowed.all():
        allowed = None
    else:
        matrix = np.where(allowed, matrix, 0.0)
    if not (finite := np.isfinite(matrix)).all():
        refuse_rows(
            ~finite.all(axis=1),
            lambda row: f"the score in column {finite[row].argmin()} is not a finite number",
        )
    return matrix, allowed


def advantages(scores: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    """Each allowed action's score above its row's mean, and 0 for the others.

    A shift of a row moves every policy's total alike, so it changes no learner's problem.
    """
    if allowed is None:
        allowed = np.ones(scores.shape, bool)
    # From the row's best first, so that equal scores give exact zeros.
    losses = (scores - np.where(allowed, scores, -np.inf).max(axis=1, keepdims=True)) * allowed
    return (
        losses - losses.sum(axis=1, keepdims=True) / allowed.sum(axis=1, keepdims=True)
    ) * allowed


def overall_ranking(scores: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    """Actions from best to worst by mean advantage where allowed; those never allowed come last."""
    if allowed is None:
        return np.argsort(-scores.sum(axis=0), kind="stable")
    rows = allowed.sum(axis=0)
    means = advantages(scores, allowed).sum(axis=0) / np.maximum(rows, 1)
    return np.argsort(np.where(rows > 0, -means, np.inf), kind="stable")


def spreads_of(features: np.ndarray) -> np.ndarray:
    """Standard deviations, but half the range of a two-valued column, lest a rare one blow up."""
    return np.where(two_valued(features), np.ptp(features, axis=0) / 2, features.std(axis=0))


def inverse(spreads: np.ndarray) -> np.ndarray:
    """With 0 for a column that never varies."""
    return np.divide(1, spreads, out=np.zeros_like(spreads), where=spreads > 0)
