"""`learn`: from a log to a policy that can be served and judged."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import Label
from reweigh._support.spreading import spreading
from reweigh._support.validation import real_number, whole_number
from reweigh.callbacks import Notifier
from reweigh.data.log import BanditLog, columns_of, header_of, naming_rows, require_log
from reweigh.data.places import by_place
from reweigh.data.views import random_rounds
from reweigh.evaluation._costs import Costs, by_action, with_known_costs
from reweigh.evaluation._limits import most_rounds_learned
from reweigh.evaluation.diagnostics._audit import Audit, as_drawn
from reweigh.learning.default.workers import Deadline
from reweigh.learning.problem import LearningProblem
from reweigh.learning.scores import Reference, Scores
from reweigh.learning.softmax import SoftmaxLearner
from reweigh.learning.task import TaskLearner
from reweigh.learning.training import TrainingRounds
from reweigh.learning.tree.learner import TreeLearner
from reweigh.policy.adapt import adapt_learner
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.matching import ready
from reweigh.policy.scorers import Scorer
from reweigh.policy.selectors import Page
from reweigh.protocols import AnyPolicy, Learner, PolicyLike


@spreading()
def learn(
    log: BanditLog,
    learner: str | Learner = "auto",
    *,
    scores: str | Scores = "auto",
    reference: AnyPolicy | None = None,
    costs: Costs | None = None,
    max_share: Mapping[Label, float] | None = None,
    time_limit: float | None = None,
    max_rounds: int | None = None,
    seed: int = 0,
    callbacks: Iterable[object] = (),
) -> LearnedPolicy:
    """Learn a policy from the rounds of a log.

    The bound on excess risk covers "is" scores with a learner that finds its class's optimum.
    The defaults usually do better and have no such bound. To know what any policy is worth,
    `evaluate` it on later rounds. A column that is like an outcome is left out, with a warning.

    If the log has `candidates`, the policy goes by the actions' features, and can play actions that
    it has never seen. If its actions are amounts, the policy draws one from a narrow band.

    Args:
        log: The rounds, in time order.
        learner: "auto" blends reward models and plays their best action. Otherwise "tree",
            "softmax", or any `Learner`.
        scores: What that learner is given: "is" (ISWERM exactly), "dr", a `Scores`, or "auto".
        reference: g*, a policy. The objective is E Σ_a g*(a|X) f(a|X) Y(a), so any g* but the
            default 1/K changes which action is best.
        costs: Taken off each action's reward: a dict by label, of numbers or names of columns; a
            number for each action; or one column for all. The policy keeps them, and is judged net
            of them. It needs such a column to act, unless that is known only after the action.
        max_share: The largest share of rounds that an action may get, by label. The default
            learner and "softmax" can keep to it, and any other is refused.
        time_limit: Seconds, after which the default learner or a `TorchLearner` returns the best
            that it has found. Another runs to its end, and a warning says if that took longer.
        max_rounds: Of a longer log, it learns from a random sample of so many, with a warning, and
            the whole log counts as seen. By default 500,000, or from 300,000 if they are wide.
        seed: The seed of every random draw.
        callbacks: Told of the start, of each candidate or epoch, and of the end.

    Returns:
        The policy. Its `selection` says what was chosen, and why.

    Examples:
        >>> import reweigh
        >>> ages, actions = [20, 20, 60, 60] * 25, [0, 1] * 50
        >>> log = reweigh.BanditLog({"age": ages}, actions, [1, 0, 0, 1] * 25, [[0.5, 0.5]] * 100)
        >>> learn(log, "tree", scores="is").predict({"age": [25, 55]}).tolist()
        [0, 1]
    """
    recipe = PolicyRecipe(
        learner, scores, reference, costs, max_share, seed, time_limit, max_rounds
    )
    deadline = recipe.deadline()
    log, realised = with_known_costs(require_log(log), costs)
    return recipe.fit(log, Audit(log, realised=realised), callbacks, deadline)


@dataclass(frozen=True)
class PolicyRecipe:
    """The choices of `learn`, which can be applied to several parts of a log."""

    learner: str | Learner = "auto"
    scores: str | Scores = "auto"
    reference: AnyPolicy | None = None
    costs: Costs | None = None
    max_share: Mapping[Label, float] | None = None
    seed: int = 0
    time_limit: float | None = None
    max_rounds: int | None = None

    def deadline(self) -> Deadline:
        """Start the clock."""
        if self.time_limit is None:
            return Deadline()
        return Deadline.after(real_number("time_limit", self.time_limit, 0, strict=True))

    def fit(
        self, log: BanditLog, audit: Audit, callbacks: Iterable[object], deadline: Deadline
    ) -> LearnedPolicy:
        """`audit` is of this log, or of one that it is a part of."""
        span, notifier = as_drawn(log, audit.recurrence), Notifier(callbacks)
        sample, reference = self._sample(span)
        learner, options = _as_learner(self.learner), _as_scores(self.scores)
        training = TrainingRounds(sample, span, audit, self.costs, learner, options)
        page = _page(training.log, learner, self.max_share)
        problem = self._problem(training, reference, notifier, deadline)
        if learner is None and options is not None:
            learner = problem.policy_class()
        rule, selection = self._solved(problem, learner, options, notifier)
        policy = training.policy(rule, selection, page, problem.limits)
        notifier.on_end("learn", policy)
        return policy

    def rounds_learned(self, log: BanditLog) -> int:
        """The most that it takes of a log like this one."""
        if self.max_rounds is None:
            return most_rounds_learned(log)
        return whole_number("max_rounds", self.max_rounds, 1)

    def _sample(self, log: BanditLog) -> tuple[BanditLog, AnyPolicy | None]:
        """The rounds to learn from, and the reference for those."""
        if len(log) <= (count := self.rounds_learned(log)):
            return log, self.reference
        sample, rows = random_rounds(log, count, whole_number("seed", self.seed))
        reference = None if self.reference is None else ready(self.reference, by_place(log))
        return sample, reference[rows] if isinstance(reference, np.ndarray) else reference

    def _problem(
        self,
        training: TrainingRounds,
        reference: AnyPolicy | None,
        notifier: Notifier,
        deadline: Deadline,
    ) -> LearningProblem:
        whole = training.whole
        return LearningProblem(
            training.for_learner(),
            training.featurizer,
            # The members of a finite class are the user's own, and read any columns that they like.
            columns_of(whole) if training.raw_contexts else None,
            None if reference is None else Reference(reference, whole).on(whole),
            training.fixed_costs,
            training.weighed_costs(),
            as_limits(self.max_share, training.log) if self.max_share else {},
            whole_number("seed", self.seed),
            partial(notifier.on_step, "learn"),
            deadline,
        )

    def _solved(
        self,
        problem: LearningProblem,
        learner: Learner | None,
        options: Scores | None,
        notifier: Notifier,
    ) -> tuple[Scorer | PolicyLike, Document]:
        """The rule, and the account of how it was chosen."""
        name = "auto" if learner is None else adapt_learner(learner).name
        if self.max_share and not isinstance(learner, SoftmaxLearner | None):
            raise ValueError(
                f"{name} cannot keep to max_share: use the learner 'auto' or 'softmax'"
            )
        config = {"learner": name, "scores": str(self.scores), "rounds": len(problem.log)}
        notifier.on_start("learn", None, config | {"seed": problem.seed})
        with naming_rows(problem.log):
            return problem.auto() if learner is None else problem.fit(learner, options)


def as_limits(max_share: Mapping[Label, float], log: BanditLog) -> dict[Label, float]:
    """The limits that can bind, by the log's own labels."""
    if not isinstance(max_share, Mapping):
        raise ValueError(f"max_share must be a dict from actions to shares, not {max_share!r}")
    given, labels = by_action("max_share names", max_share, log), header_of(log).true_labels
    shares = [real_number("each max_share", given.get(a, 1.0), 0, 1) for a in range(len(labels))]
    if sum(shares) < 1 - 1e-9:
        raise ValueError(f"every round needs an action, but max_share adds up to {sum(shares):g}")
    pairs = zip(labels, shares, strict=True)
    return {label: share for label, share in pairs if share < 1}


def _as_learner(learner: str | Learner) -> Learner | None:
    """A learner object, or None for "auto"."""
    if not isinstance(learner, str):
        return learner
    if learner not in ("auto", "tree", "softmax"):
        raise ValueError(
            f"learner must be 'auto', 'tree', 'softmax' or a learner object, not {learner!r}"
        )
    if learner == "auto":
        return None
    return TreeLearner() if learner == "tree" else SoftmaxLearner()


def _as_scores(scores: str | Scores) -> Scores | None:
    if isinstance(scores, Scores):
        return scores
    if not isinstance(scores, str) or scores not in ("auto", "is", "dr"):
        raise ValueError(f"scores must be 'auto', 'is', 'dr' or a Scores, not {scores!r}")
    return None if scores == "auto" else Scores(scores)


def _page(log: BanditLog, learner: Learner | None, max_share: object) -> Page | None:
    if (name := header_of(log).position) is None:
        return None
    if max_share or (isinstance(learner, TaskLearner) and learner.stochastic):
        raise ValueError(
            "a policy that fills slots without repeats can be neither stochastic nor held to "
            "max_share. Read the log without `position` for those"
        )
    return Page(name, tuple(sorted(log.categories[name], key=lambda level: level.zfill(20))))
