"""`learn`: from a log to a policy that can be served and judged."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from reweigh._core.callbacks import Notifier
from reweigh._core.encoder import Encoder
from reweigh._core.lineage import Lineage
from reweigh._core.log import (
    BanditLog,
    columns_of,
    require_log,
)
from reweigh._core.policy import LearnedPolicy
from reweigh._support.labels import label_text
from reweigh._support.validation import as_floats, require_cells, whole_number
from reweigh.evaluation.learners._nested import (
    NestedLearner,
    fit_learner,
    learner_name,
    require_learner,
)
from reweigh.evaluation.learners._softmax import SoftmaxLearner
from reweigh.evaluation.learners.tree._learner import TreeLearner
from reweigh.evaluation.scores._risk import Reference
from reweigh.evaluation.scores._scores import Scores, corrected, require_scorable


def learn(
    log: BanditLog,
    learner: Any = "auto",
    *,
    scores: str | Scores = "auto",
    reference: Any = None,
    costs: Any = None,
    seed: int = 0,
    callbacks: Iterable[Any] = (),
) -> LearnedPolicy:
    """Learn a policy from every round of `log`. Its `selection` says what was chosen, and why.

    learner    "auto" blends reward models and plays their best action. Otherwise "tree",
               "softmax", or any object with `fit(contexts, scores, mask=None)`.
    scores     what that learner is given: "is" (ISWERM exactly), "dr", a `Scores`, or "auto".
    reference  g*, a policy. The objective is E Σ_a g*(a|X) f(a|X) Y(a), so any g* but the
               default 1/K changes which action is best.
    costs      taken off each action's reward: a number an action, or a dict by label.

    The bound on excess risk covers "is" scores with a learner that finds its class's optimum.
    The defaults usually do better and have no such bound. To know what any policy is worth,
    `evaluate` it on later rounds.
    """
    require_scorable(require_log(log))
    require_cells(len(log), len(log.feature_names), "the contexts", "Learn from a slice.")
    learner, options = _as_learner(learner), _as_scores(scores)
    notifier = Notifier(callbacks)
    encoder = Encoder.fit(columns_of(log))
    task = _LearningProblem(
        log,
        encoder.transform(columns_of(log)),
        None if reference is None else Reference(reference, log).on(log),
        _as_costs(costs, log),
        whole_number("seed", seed),
        lambda record: notifier.on_step("learn", record),
    )
    if learner is None and options is not None:
        learner = _policy_classes(*task.features.shape)
    name = "auto" if learner is None else learner_name(learner)
    config = {"learner": name, "scores": str(scores), "rounds": len(log), "seed": task.seed}
    notifier.on_start("learn", None, config)
    rule, selection = task.auto() if learner is None else task.with_learner(learner, options)
    selection["warnings"] += [*encoder.warnings, *_unplayed(log, options)]
    policy = LearnedPolicy(
        rule,
        encoder=encoder,
        action_labels=log.action_labels,
        lineage=Lineage.of(log),
        selection=selection,
        raw_contexts=getattr(learner, "raw_contexts", False),
    )
    notifier.on_end("learn", policy)
    return policy


@dataclass(frozen=True)
class _LearningProblem:
    log: BanditLog
    features: np.ndarray
    reference: np.ndarray | None
    costs: np.ndarray
    seed: int
    report: Callable[[dict[str, Any]], None]

    def auto(self) -> tuple[Any, dict[str, Any]]:
        from reweigh.evaluation.learners.auto._auto import AutoFit

        log, rewards, costs = self.log, self.log.rewards, self.costs
        if self.reference is not None:  # the mean of these rewards is the objective's own term
            shares = log.n_actions * self.reference[np.arange(len(log)), log.actions]
            rewards, costs = shares * (rewards - costs[log.actions]), np.zeros_like(costs)
        return AutoFit(log, self.features, rewards, costs, self.seed, self.report).run()

    def with_learner(self, learner: Any, options: Scores | None) -> tuple[Any, dict[str, Any]]:
        log, name = self.log, learner_name(learner)
        contexts = columns_of(log) if getattr(learner, "raw_contexts", False) else self.features
        scores, described = self._scores(options)
        candidates: list[dict[str, Any]] = []

        def record(candidate: dict[str, Any]) -> None:
            candidates.append(candidate | {"value": candidate["value"] * log.n_actions})
            self.report(candidates[-1])

        reason = f"{name} was fitted on {described}."
        if isinstance(learner, NestedLearner):
            # The default scores draw on all rounds, and the later ones must be fresh.
            fresh = scores if options else self._scores(Scores(clip=len(log) ** (1 / 3)))[0]
            chosen, why = learner._choose(contexts, fresh, log.masks, log.action_labels, record)
            learner, name = learner.learners[chosen], learner.names[chosen]
            reason = f"{why} It was then fitted on all rounds, with {described}."
        rule = fit_learner(learner, contexts, scores, log.masks, log.action_labels)
        return rule, {"chosen": name, "reason": reason, "candidates": candidates, "warnings": []}

    def _scores(self, options: Scores | None) -> tuple[np.ndarray, str]:
        """What a learner is given, g* times the scores net of costs, and what to call them."""
        if options is None:
            scores, described = self._default_scores()
        else:
            scores = options._matrix(self.log, self.features, self.seed, self.costs)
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
            log, self.features, log.rewards, self.costs, self.seed, self.report, thorough=False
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


def _as_learner(learner: Any) -> Any:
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


def _as_scores(scores: Any) -> Scores | None:
    if isinstance(scores, Scores):
        return scores
    if not isinstance(scores, str) or scores not in ("auto", "is", "dr"):
        raise ValueError(f"scores must be 'auto', 'is', 'dr' or a Scores, not {scores!r}")
    return None if scores == "auto" else Scores(scores)


def _as_costs(costs: Any, log: BanditLog) -> np.ndarray:
    if costs is None:
        return np.zeros(log.n_actions)
    if isinstance(costs, Mapping):
        by_text = {label_text(label): cost for label, cost in costs.items()}
        costs = [by_text.pop(label_text(label), 0.0) for label in log.action_labels]
        if by_text:
            raise ValueError(
                f"costs name the action {next(iter(by_text))!r}, but the log's actions are "
                f"{list(log.action_labels[:10])}"
            )
    vector = as_floats("costs", costs)
    if vector.shape != (log.n_actions,) or not np.isfinite(vector).all():
        raise ValueError(f"costs must be {log.n_actions} finite numbers, one for each action")
    return vector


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
