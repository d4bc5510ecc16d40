"""`learn`: from a log to a policy that can be served and judged."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from reweigh._support.labels import Label, listed
from reweigh._support.validation import real_number, whole_number
from reweigh.callbacks import Notifier
from reweigh.data.lineage import Lineage
from reweigh.data.log import (
    BanditLog,
    by_label,
    by_place,
    columns_of,
    header_of,
    naming_rows,
    require_log,
)
from reweigh.data.offers import OfferNames
from reweigh.data.views import without_features
from reweigh.evaluation._costs import Costs, as_costs, costs_by_label
from reweigh.evaluation._limits import require_learnable
from reweigh.evaluation.diagnostics._audit import Audit, as_drawn
from reweigh.learning.auto.workers import Deadline
from reweigh.learning.budget import BudgetedPolicy, as_limits
from reweigh.learning.candidates.problem import CandidateProblem
from reweigh.learning.nested import (
    learner_name,
    require_learner,
)
from reweigh.learning.problem import LearningProblem
from reweigh.learning.risk import Reference
from reweigh.learning.scores import Scores
from reweigh.learning.softmax import SoftmaxLearner
from reweigh.learning.tree.learner import TreeLearner
from reweigh.models.featurizer import Featurizer
from reweigh.policy.policy import LearnedPolicy, Rule
from reweigh.policy.ranking import Slots
from reweigh.protocols import AnyPolicy, Learner

_BY_LABEL = (
    "This policy knows the actions by their labels, and not by their features, so it cannot play "
    "a new one. The learners 'auto' and 'softmax' use the features, unless max_share is given."
)


def learn(
    log: BanditLog,
    learner: str | Learner = "auto",
    *,
    scores: str | Scores = "auto",
    reference: AnyPolicy | None = None,
    costs: Costs | None = None,
    max_share: Mapping[Label, float] | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    callbacks: Iterable[object] = (),
) -> LearnedPolicy:
    """Learn a policy from every round of a log.

    The bound on excess risk covers "is" scores with a learner that finds its class's optimum.
    The defaults usually do better and have no such bound. To know what any policy is worth,
    `evaluate` it on later rounds. A column that is like an outcome is left out, with a warning.

    If the log has `candidates`, "auto" and "softmax" fit one model to the contexts and the actions'
    features together, and the policy can play actions that it has never seen.

    Args:
        log: The rounds, in time order.
        learner: "auto" blends reward models and plays their best action. Otherwise "tree",
            "softmax", or any `Learner`.
        scores: What that learner is given: "is" (ISWERM exactly), "dr", a `Scores`, or "auto".
        reference: g*, a policy. The objective is E Σ_a g*(a|X) f(a|X) Y(a), so any g* but the
            default 1/K changes which action is best.
        costs: Taken off each action's reward: a dict by label, or a number for each action. The
            policy keeps them, and is judged net of them.
        max_share: The largest share of rounds that an action may get, by label. The default
            learner and "softmax" can keep to it, and any other is refused.
        time_limit: Seconds, after which the default learner returns the best that it has found.
            Another learner runs to its end, and a warning says if that took longer.
        seed: The seed of every random draw.
        callbacks: Told of the start, of each candidate and of the end.

    Returns:
        The policy. Its `selection` says what was chosen, and why.

    Examples:
        >>> import reweigh
        >>> ages, actions = [20, 20, 60, 60] * 25, [0, 1] * 50
        >>> log = reweigh.BanditLog({"age": ages}, actions, [1, 0, 0, 1] * 25, [[0.5, 0.5]] * 100)
        >>> learn(log, "tree", scores="is").predict({"age": [25, 55]}).tolist()
        [0, 1]
    """
    recipe = PolicyRecipe(learner, scores, reference, costs, max_share, seed, time_limit)
    deadline = recipe.deadline()
    return recipe.fit(log, Audit(require_log(log)), callbacks, deadline)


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

    def deadline(self) -> Deadline:
        """Start the clock."""
        if self.time_limit is None:
            return Deadline()
        return Deadline.after(real_number("time_limit", self.time_limit, 0, strict=True))

    def fit(
        self,
        whole: BanditLog,
        audit: Audit,
        callbacks: Iterable[object],
        deadline: Deadline,
    ) -> LearnedPolicy:
        """`audit` is of this log, or of one that it is a part of."""
        whole, outcomes = as_drawn(whole, audit.recurrence), audit.outcomes
        learner, options = _as_learner(self.learner), _as_scores(self.scores)
        header = header_of(whole)
        by_features = isinstance(learner, SoftmaxLearner | None) and not self.max_share
        unused = (
            header.described_actions and not by_features and header.described_actions.features.names
        )
        whole = by_place(whole) if header.described_actions and by_features else by_label(whole)
        require_learnable(whole, outcomes)
        notifier, log = Notifier(callbacks), without_features(whole, outcomes)
        # The members of a finite class are the user's own, and read whichever columns they like.
        raw_contexts = getattr(learner, "raw_contexts", False)
        encoder, slots = Featurizer.fit(columns_of(log)), _slots(log, learner, self.max_share)
        costs = as_costs(self.costs, log)
        task = (CandidateProblem if header_of(log).catalogue else LearningProblem)(
            log,
            columns_of(whole) if raw_contexts else None,
            encoder.transform(columns_of(log)),
            None if self.reference is None else Reference(self.reference, whole).on(whole),
            costs,
            as_limits(self.max_share, log) if self.max_share else None,
            whole_number("seed", self.seed),
            lambda record: notifier.on_step("learn", record),
            deadline,
        )
        if learner is None and options is not None:
            learner = task.policy_class()
        if self.max_share and not isinstance(learner, SoftmaxLearner | None):
            raise ValueError(
                f"{learner_name(learner)} cannot keep to max_share: use the learner 'auto' or "
                "'softmax'"
            )
        name = "auto" if learner is None else learner_name(learner)
        config = {"learner": name, "scores": str(self.scores), "rounds": len(log)}
        notifier.on_start("learn", None, config | {"seed": task.seed})
        with naming_rows(log):
            rule, selection = (
                task.auto() if learner is None else task.with_learner(learner, options)
            )
        if task.limits is not None:
            assert isinstance(rule, Rule)
            rule = BudgetedPolicy.fit(rule, task.limits, task.features, log.masks)
        selection["warnings"] += [
            *_left_out(outcomes, raw_contexts),
            *encoder.warnings,
            *task.warnings(options),
            *[_BY_LABEL] * bool(unused),
        ]
        if raw_contexts or not header.named_contexts:
            encoder, log = encoder.padded(whole.feature_names), whole
        policy = task.policy(
            rule,
            encoder=encoder,
            action_labels=header.true_labels,
            lineage=Lineage.of(log),
            selection=selection,
            costs=costs_by_label(costs, log),
            names=OfferNames(header.roles.id, header.offered, header.action_name),
            slots=slots,
        )
        notifier.on_end("learn", policy)
        return policy


def _as_learner(learner: str | Learner) -> Learner | None:
    """A learner object, or None for "auto"."""
    if not isinstance(learner, str):
        require_learner(learner)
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


def _left_out(features: Sequence[str], raw_contexts: bool) -> list[str]:
    if not features:
        return []
    fate = "No policy of the class may read" if raw_contexts else "The policy leaves out"
    return [f"{fate} {listed(features, 20)}: such a column behaves like an outcome."]


def _slots(log: BanditLog, learner: Learner | None, max_share: object) -> Slots | None:
    if (name := header_of(log).position) is None:
        return None
    if max_share or getattr(learner, "stochastic", False):
        raise ValueError(
            "a policy that fills slots without repeats can be neither stochastic nor held to "
            "max_share. Read the log without `position` for those"
        )
    return Slots(name, tuple(sorted(log.categories[name], key=lambda level: level.zfill(20))))
