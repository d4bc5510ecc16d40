"""From rounds that are ready to a fitted rule: by the default learner, or by another on scores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import Label
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Columns
from reweigh.data.log import BanditLog, columns_of, header_of
from reweigh.data.places import offers_of
from reweigh.learning.choosing import NestedLearner
from reweigh.learning.default.rounds import standardise
from reweigh.learning.default.workers import Deadline
from reweigh.learning.scores import Scores, corrected, rescale
from reweigh.learning.softmax import SoftmaxLearner
from reweigh.learning.task import Described, Fitting, Logged, Quota, Task, fit_learner
from reweigh.learning.tree.learner import TreeLearner
from reweigh.models.pairs import PairFeaturizer, Pairs, named_count
from reweigh.policy.adapt import adapt_learner
from reweigh.policy.ensemble import Ensemble
from reweigh.policy.scorers import Scorer
from reweigh.protocols import Learner, PolicyLike

if TYPE_CHECKING:
    from reweigh.learning.default.layouts import RowLayout


@dataclass(frozen=True)
class LearningProblem:
    """A log that is ready to be learned from. If it has candidates, it goes by place."""

    log: BanditLog
    featurizer: PairFeaturizer
    raw_contexts: Columns | None  # for a learner that takes those
    reference: np.ndarray | None
    fixed_costs: Mapping[Label, float]
    costs: np.ndarray  # of each place, with those in the columns that the policy reads
    limits: Mapping[Label, float]
    seed: int
    report: Callable[[Document], None]
    deadline: Deadline

    @cached_property
    def _offers(self) -> Candidates:
        return offers_of(self.log)

    @cached_property
    def _pairs(self) -> Pairs:
        return self.featurizer.pairs(columns_of(self.log), self._offers)

    def policy_class(self) -> Learner:
        """What "auto" chooses among when the scores are given, and it cannot use reward models."""
        if self.limits or not self._pairs.by_label:
            return SoftmaxLearner()
        penalties = [SoftmaxLearner(penalty=penalty) for penalty in (100.0, 10.0, 1.0)]
        rows, width = self._pairs.contexts.shape
        deeper = [TreeLearner(2)] if rows * width**2 <= 10_000_000 else []  # a few seconds' search
        return NestedLearner([TreeLearner(1), *penalties, *deeper])

    def auto(self) -> tuple[Scorer, Document]:
        log, rewards = self.log, self.log.rewards
        if self.reference is not None:  # the mean of these rewards is the objective's own term
            played = np.arange(len(log)), log.actions
            paid = np.broadcast_to(self.costs, self.reference.shape)[played]
            rewards = log.n_actions * self.reference[played] * (rewards - paid)
        layout = self._layout(self.featurizer, rewards, self.reference is not None, thorough=True)
        return self._default(layout, self.deadline)

    def fit(self, learner: Learner, options: Scores | None) -> tuple[Scorer | PolicyLike, Document]:
        log, name = self.log, adapt_learner(learner).name
        task, account = self._task(options)
        candidates: list[Document] = []

        def record(candidate: Document) -> None:
            candidates.append(candidate | {"value": candidate["value"] * log.n_actions})
            self.report(candidates[-1])

        reason = f"{name} was fitted on {account}."
        if isinstance(learner, NestedLearner):
            # The default scores draw on all rounds, and the later ones must be fresh.
            fresh = task if options else self._task(Scores(clip=len(log) ** (1 / 3)))[0]
            chosen, why = learner._choose(fresh, record)
            learner, name = learner.learners[chosen], learner.names[chosen]
            reason = f"{why} It was then fitted on all rounds, with {account}."
        rule = fit_learner(learner, task)
        overran = f"{name} cannot stop early, and ran past the time limit."
        late = task.fitting.warnings or [overran] * (self.deadline.left < 0)
        reason = " ".join([reason, *task.fitting.reasons])
        return rule, {"chosen": name, "reason": reason, "candidates": candidates, "warnings": late}

    def _task(self, options: Scores | None) -> tuple[Task, str]:
        """And what to call its scores."""
        log, pairs, described, quota = self.log, self._pairs, None, None
        scores, logged, account = self._scores(options)
        if not pairs.by_label:
            described = Described(self._offers, pairs, named_count(pairs, log.actions))
            scores = np.where(pairs.mask, scores, 0.0)
        if self.limits:
            limits = np.array([*self.limits.values()])
            quota = Quota(limits, self._offers.columns_in(tuple(self.limits)))
        contexts = pairs.contexts if self.raw_contexts is None else self.raw_contexts
        labels, fitting = log.action_labels, Fitting(self.seed, self.deadline, self.report)
        return Task(contexts, scores, log.masks, labels, described, quota, logged, fitting), account

    def _default(self, layout: "RowLayout", deadline: Deadline) -> tuple[Ensemble, Document]:
        from reweigh.learning.default.learner import DefaultLearner  # slow to import

        return DefaultLearner(layout, self.seed, self.report, deadline).fit()

    def _layout(
        self, featurizer: PairFeaturizer, rewards: np.ndarray, net: bool, thorough: bool
    ) -> "RowLayout":
        """`net` says that the costs have been taken off the rewards already."""
        from reweigh.learning.default.amounts import ByAmount
        from reweigh.learning.default.layouts import ByContext, ByPair

        log, named = self.log, self.fixed_costs
        pairs = featurizer.pairs(columns_of(log), self._offers, wide=True)
        if grid := header_of(log).grid:
            return ByAmount(log, grid, pairs, rewards, thorough, self.deadline)
        known = self.featurizer.knowing(named).known
        costs = np.array([0.0 if net else named.get(label, 0.0) for label in known])
        return (
            ByContext(log, pairs, rewards, costs, np.zeros(1) if net else self.costs, thorough)
            if pairs.by_label
            else ByPair(log, pairs, rewards, costs, log.actions)
        )

    def _scores(self, options: Scores | None) -> tuple[np.ndarray, Logged, str]:
        """What a learner is given, g* times the scores net of costs, and what to call them."""
        if options is None:
            scores, logged, account = self._default_scores()
        else:
            scores, logged = options._matrix(self.log, self.seed, self.costs)
            kind = "doubly robust" if options.kind == "dr" else "importance-weighted"
            clipped = f" with weights clipped at {options.clip:.3g}" if options.clip else ""
            account = f"{kind} scores{clipped}"
        rescale(
            scores, logged, 1 / self.log.n_actions if self.reference is None else self.reference
        )
        return scores, logged, account

    def _default_scores(self) -> tuple[np.ndarray, Logged, str]:
        """In standard deviations of the reward, so that its units cannot sway the learner."""
        log, (rewards, centre, scale) = self.log, standardise(self.log.rewards)
        # The reward model finds its own tokens. Those that are shown were chosen on all rounds.
        unshown = self.featurizer.changed(lambda side: side.showing(()))
        layout = self._layout(unshown, log.rewards, False, thorough=False)
        ensemble, selection = self._default(layout, self.deadline.share(0.5))
        clip = len(log) ** 0.25  # it grows, so the model's bias fades as the log lengthens
        scores, logged = corrected(layout.fresh_means(ensemble), log, rewards, clip)
        scores -= self.costs / scale
        if self._pairs.by_label:
            unplayed = np.bincount(log.actions, minlength=log.n_actions) == 0
            scores[:, unplayed] = scores.min(axis=1, keepdims=True) - 1
        if self.reference is not None:  # only then does the rewards' zero matter
            scores += centre / scale
        account = f"doubly robust scores with weights clipped at {clip:.3g}"
        return scores, logged, f"{account}, from the reward model {selection['chosen']}"
