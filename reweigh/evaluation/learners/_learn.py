"""`learn`: from a log to a policy that can be served and judged."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from reweigh._core.callbacks import Notifier
from reweigh._core.columns import Columns
from reweigh._core.encoder import Encoder
from reweigh._core.lineage import Lineage
from reweigh._core.log import BanditLog, columns_of, header_of, require_log
from reweigh._core.policy import LearnedPolicy, Rule
from reweigh._core.protocols import AnyPolicy, Learner, PolicyLike
from reweigh._core.views import with_features
from reweigh._support.labels import Label
from reweigh._support.strict_json import Document
from reweigh._support.validation import real_number, require_cells, whole_number
from reweigh._support.wording import listed
from reweigh.evaluation.diagnostics._audit import Audit
from reweigh.evaluation.learners._budget import BudgetedPolicy, as_limits
from reweigh.evaluation.learners._nested import (
    NestedLearner,
    fit_learner,
    learner_name,
    require_learner,
)
from reweigh.evaluation.learners._softmax import SoftmaxLearner
from reweigh.evaluation.learners.auto._workers import Deadline
from reweigh.evaluation.learners.tree._learner import TreeLearner
from reweigh.evaluation.scores._costs import Costs, as_costs, costs_by_label
from reweigh.evaluation.scores._risk import Reference
from reweigh.evaluation.scores._scores import Scores, corrected, require_scorable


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
    `evaluate` it on later rounds. A feature that depends on the action is left out, with a warning.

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
    return recipe.fit(log, Audit(require_log(log)).after_action, callbacks, deadline)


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
        after_action: Sequence[str],
        callbacks: Iterable[object],
        deadline: Deadline,
    ) -> LearnedPolicy:
        require_scorable(whole)
        require_cells(len(whole), len(whole.feature_names), "the contexts", "Learn from a slice.")
        learner, options = _as_learner(self.learner), _as_scores(self.scores)
        notifier, log = Notifier(callbacks), whole
        if after_action:
            log = with_features(whole, [f for f in whole.feature_names if f not in after_action])
        # The members of a finite class are the user's own, and read whichever columns they like.
        raw_contexts = getattr(learner, "raw_contexts", False)
        encoder = Encoder.fit(columns_of(log))
        task = _LearningProblem(
            log,
            columns_of(whole) if raw_contexts else None,
            encoder.transform(columns_of(log)),
            None if self.reference is None else Reference(self.reference, whole).on(whole),
            as_costs(self.costs, log),
            as_limits(self.max_share, log) if self.max_share else None,
            whole_number("seed", self.seed),
            lambda record: notifier.on_step("learn", record),
            deadline,
        )
        if learner is None and options is not None:
            learner = SoftmaxLearner() if self.max_share else _policy_classes(*task.features.shape)
        if self.max_share and not isinstance(learner, SoftmaxLearner | None):
            raise ValueError(
                f"{learner_name(learner)} cannot keep to max_share: use the learner 'auto' or "
                "'softmax'"
            )
        name = "auto" if learner is None else learner_name(learner)
        config = {"learner": name, "scores": str(self.scores), "rounds": len(log)}
        notifier.on_start("learn", None, config | {"seed": task.seed})
        rule, selection = task.auto() if learner is None else task.with_learner(learner, options)
        if task.limits is not None:
            assert isinstance(rule, Rule)
            rule = BudgetedPolicy.fit(rule, task.limits, task.features, log.masks)
        selection["warnings"] += [
            *_left_out(after_action, raw_contexts),
            *encoder.warnings,
            *_unplayed(log, options),
        ]
        if raw_contexts or not header_of(whole).named_contexts:
            encoder, log = encoder.padded(whole.feature_names), whole
        policy = LearnedPolicy(
            rule,
            encoder=encoder,
            action_labels=log.action_labels,
            lineage=Lineage.of(log),
            selection=selection,
            raw_contexts=raw_contexts,
            costs=costs_by_label(task.costs, log),
        )
        notifier.on_end("learn", policy)
        return policy


@dataclass(frozen=True)
class _LearningProblem:
    log: BanditLog
    raw_contexts: Columns | None  # for a learner that takes those
    features: np.ndarray
    reference: np.ndarray | None
    costs: np.ndarray
    limits: np.ndarray | None
    seed: int
    report: Callable[[Document], None]
    deadline: Deadline

    def auto(self) -> tuple[PolicyLike, Document]:
        from reweigh.evaluation.learners.auto._auto import AutoFit

        log, rewards, costs = self.log, self.log.rewards, self.costs
        if self.reference is not None:  # the mean of these rewards is the objective's own term
            shares = log.n_actions * self.reference[np.arange(len(log)), log.actions]
            rewards, costs = shares * (rewards - costs[log.actions]), np.zeros_like(costs)
        return AutoFit(
            log, self.features, rewards, costs, self.seed, self.report, self.deadline
        ).run()

    def with_learner(self, learner: Learner, options: Scores | None) -> tuple[PolicyLike, Document]:
        log, name = self.log, learner_name(learner)
        contexts = self.features if self.raw_contexts is None else self.raw_contexts
        scores, described = self._scores(options)
        candidates: list[Document] = []

        def record(candidate: Document) -> None:
            candidates.append(candidate | {"value": candidate["value"] * log.n_actions})
            self.report(candidates[-1])

        reason = f"{name} was fitted on {described}."
        if isinstance(learner, NestedLearner):
            # The default scores draw on all rounds, and the later ones must be fresh.
            fresh = scores if options else self._scores(Scores(clip=len(log) ** (1 / 3)))[0]
            chosen, why = learner._choose(contexts, fresh, log.masks, log.action_labels, record)
            learner, name = learner.learners[chosen], learner.names[chosen]
            reason = f"{why} It was then fitted on all rounds, with {described}."
        if isinstance(learner, SoftmaxLearner) and self.limits is not None:
            rule: PolicyLike = learner._fit(contexts, scores, log.masks, self.limits)
        else:
            rule = fit_learner(learner, contexts, scores, log.masks, log.action_labels)
        overran = f"{name} cannot stop early, and ran past the time limit."
        late = [overran] if self.deadline.left < 0 else []
        return rule, {"chosen": name, "reason": reason, "candidates": candidates, "warnings": late}

    def _scores(self, options: Scores | None) -> tuple[np.ndarray, str]:
        """What a learner is given, g* times the scores net of costs, and what to call them."""
        if options is None:
            scores, described = self._default_scores()
        else:
            scores = options._matrix(self.log, self.seed, self.costs)
            kind = "doubly robust" if options.kind == "dr" else "importance-weighted"
            clipped = f" with weights clipped at {options.clip:.3g}" if options.clip else ""
            described = f"{kind} scores{clipped}"
        scores *= 1 / self.log.n_actions if self.reference is None else self.reference
        return scores, described

    def _default_scores(self) -> tuple[np.ndarray, str]:
        """In standard deviations of the reward, so that its units cannot sway the learner."""
        from reweigh.evaluation.learners.auto._auto import AutoFit

        log = self.log
        fit = AutoFit(
            log,
            self.features,
            log.rewards,
            self.costs,
            self.seed,
            self.report,
            self.deadline.share(0.5),
            thorough=False,
        )
        ensemble, selection = fit.run()
        clip = len(log) ** 0.25  # it grows, so the model's bias fades as the log lengthens
        scores = corrected(ensemble._means(self.features), log, fit.standard, clip)
        scores -= self.costs / fit.scale
        scores[:, ~fit.played] = scores.min(axis=1, keepdims=True) - 1
        if self.reference is not None:  # only then does the rewards' zero matter
            scores += fit.centre / fit.scale
        return scores, (
            f"doubly robust scores with weights clipped at {clip:.3g}, "
            f"from the reward model {selection['chosen']}"
        )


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


def _policy_classes(rows: int, width: int) -> NestedLearner:
    """What "auto" chooses among when the scores are given, and it cannot use reward models."""
    penalties = [SoftmaxLearner(penalty=penalty) for penalty in (100.0, 10.0, 1.0)]
    deeper = [TreeLearner(2)] if rows * width**2 <= 10_000_000 else []  # a few seconds' search
    return NestedLearner([TreeLearner(1), *penalties, *deeper])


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
    return [f"{fate} {listed(features, 20)}: such a feature depends on the action."]


def _unplayed(log: BanditLog, options: Scores | None) -> list[str]:
    unplayed = np.flatnonzero(np.bincount(log.actions, minlength=log.n_actions) == 0)
    if not len(unplayed):
        return []
    labels = ", ".join(repr(log.action_labels[action]) for action in unplayed[:5])
    effect = "avoids them" if options is None else "may choose them on no evidence"
    return [
        f"{len(unplayed):,} action(s) were never played ({labels}{', ...' * (len(unplayed) > 5)})."
        f" The policy {effect}."
    ]
