"""A log that is ready to be learned from, and how a learner is run on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict, Unpack, cast

import numpy as np

from reweigh._support.labels import Label
from reweigh._support.strict_json import Document
from reweigh.data.columns import Columns
from reweigh.data.lineage import Lineage
from reweigh.data.log import BanditLog
from reweigh.data.offers import OfferNames
from reweigh.evaluation._costs import net_of_costs
from reweigh.evaluation.weights._importance import at_places
from reweigh.learning.auto.workers import Deadline
from reweigh.learning.nested import (
    NestedLearner,
    fit_learner,
    learner_name,
)
from reweigh.learning.scores import Scores, corrected
from reweigh.learning.softmax import SoftmaxLearner
from reweigh.learning.tree.learner import TreeLearner
from reweigh.models.featurizer import Featurizer
from reweigh.policy.policy import LearnedPolicy
from reweigh.policy.ranking import Slots
from reweigh.protocols import Learner, PolicyLike


class PolicyParts(TypedDict):
    encoder: Featurizer
    action_labels: Sequence[Label]
    lineage: Lineage
    selection: Document
    costs: Mapping[Label, float]
    names: OfferNames
    slots: Slots | None


@dataclass(frozen=True)
class LearningProblem:
    """For actions that are known by their labels."""

    log: BanditLog
    raw_contexts: Columns | None  # for a learner that takes those
    features: np.ndarray
    reference: np.ndarray | None
    costs: np.ndarray
    limits: np.ndarray | None
    seed: int
    report: Callable[[Document], None]
    deadline: Deadline

    def policy(self, rule: object, **parts: Unpack[PolicyParts]) -> LearnedPolicy:
        return LearnedPolicy(
            cast(PolicyLike, rule), raw_contexts=self.raw_contexts is not None, **parts
        )

    def policy_class(self) -> Learner:
        """What "auto" chooses among when the scores are given, and it cannot use reward models."""
        if self.limits is not None:
            return SoftmaxLearner()
        penalties = [SoftmaxLearner(penalty=penalty) for penalty in (100.0, 10.0, 1.0)]
        rows, width = self.features.shape
        deeper = [TreeLearner(2)] if rows * width**2 <= 10_000_000 else []  # a few seconds' search
        return NestedLearner([TreeLearner(1), *penalties, *deeper])

    def warnings(self, options: Scores | None) -> list[str]:
        log = self.log
        unplayed = np.flatnonzero(np.bincount(log.actions, minlength=log.n_actions) == 0)
        if not len(unplayed):
            return []
        labels = ", ".join(repr(log.action_labels[action]) for action in unplayed[:5])
        effect = "avoids them" if options is None else "may choose them on no evidence"
        return [
            f"{len(unplayed):,} action(s) were never played ({labels}"
            f"{', ...' * (len(unplayed) > 5)}). The policy {effect}."
        ]

    def auto(self) -> tuple[object, Document]:
        from reweigh.learning.auto.auto import AutoFit

        rewards, costs = self._targets()
        return AutoFit(
            self.log, self.features, rewards, costs, self.seed, self.report, self.deadline
        ).run()

    def _targets(self) -> tuple[np.ndarray, np.ndarray]:
        """The rewards to model, and the costs that are then left to take off."""
        log = self.log
        if self.reference is None:
            return log.rewards, self.costs
        # The mean of these rewards is the objective's own term.
        shares = log.n_actions * self.reference[np.arange(len(log)), log.actions]
        return shares * net_of_costs(log, self.costs).rewards, np.zeros_like(self.costs)

    def with_learner(self, learner: Learner, options: Scores | None) -> tuple[object, Document]:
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
        return rule, self._selection(name, reason, candidates)

    def _selection(self, name: str, reason: str, candidates: list[Document]) -> Document:
        overran = f"{name} cannot stop early, and ran past the time limit."
        late = [overran] if self.deadline.left < 0 else []
        return {"chosen": name, "reason": reason, "candidates": candidates, "warnings": late}

    def _scores(self, options: Scores | None) -> tuple[np.ndarray, str]:
        """What a learner is given, g* times the scores net of costs, and what to call them."""
        if options is None:
            scores, described = self._default_scores()
        else:
            scores = options._matrix(self.log, self.seed, at_places(self.costs, self.log))
            kind = "doubly robust" if options.kind == "dr" else "importance-weighted"
            clipped = f" with weights clipped at {options.clip:.3g}" if options.clip else ""
            described = f"{kind} scores{clipped}"
        scores *= 1 / self.log.n_actions if self.reference is None else self.reference
        return scores, described

    def _default_scores(self) -> tuple[np.ndarray, str]:
        """In standard deviations of the reward, so that its units cannot sway the learner."""
        from reweigh.learning.auto.auto import AutoFit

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
        return scores, modelled_scores(clip, selection)


def modelled_scores(clip: float, selection: Document) -> str:
    return (
        f"doubly robust scores with weights clipped at {clip:.3g}, "
        f"from the reward model {selection['chosen']}"
    )
