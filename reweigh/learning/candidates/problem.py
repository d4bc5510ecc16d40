"""The same steps as for any log, where the actions are known by their features."""

from functools import cached_property
from typing import TYPE_CHECKING, Unpack

import numpy as np

from reweigh._support.strict_json import Document
from reweigh.data.log import header_of
from reweigh.evaluation.weights._importance import at_places
from reweigh.learning.auto.workers import Deadline
from reweigh.learning.candidates.encoding import encoded, named_count
from reweigh.learning.candidates.softmax import BilinearRule
from reweigh.learning.nested import learner_name
from reweigh.learning.problem import LearningProblem, PolicyParts, modelled_scores
from reweigh.learning.scores import Scores, corrected
from reweigh.learning.softmax import SoftmaxLearner
from reweigh.models.pairs import Pairs
from reweigh.policy.candidate_policy import ActionEncoder, CandidatePolicy, CandidateRule
from reweigh.policy.policy import LearnedPolicy
from reweigh.protocols import Learner

if TYPE_CHECKING:
    from reweigh.learning.candidates.default import PairFit


class CandidateProblem(LearningProblem):
    """Its log goes by place."""

    @cached_property
    def _encoded(self) -> tuple[ActionEncoder, Pairs, np.ndarray]:
        return encoded(self.log, self.features)

    def policy(self, rule: object, **parts: Unpack[PolicyParts]) -> LearnedPolicy:
        catalogue = header_of(self.log).catalogue
        assert isinstance(rule, CandidateRule) and catalogue is not None
        kept = catalogue if catalogue.is_fixed else None
        return CandidatePolicy(rule, actions=self._encoded[0], catalogue=kept, **parts)

    def policy_class(self) -> Learner:
        return SoftmaxLearner()

    def warnings(self, options: Scores | None) -> list[str]:
        return [*self._encoded[0].features.warnings]

    def auto(self) -> tuple[object, Document]:
        return self._fit(self._targets()[0], self.deadline).run()

    def with_learner(self, learner: Learner, options: Scores | None) -> tuple[object, Document]:
        assert isinstance(learner, SoftmaxLearner)
        (scores, described), pairs, name = (
            self._scores(options),
            self._encoded[1],
            learner_name(learner),
        )
        rule = BilinearRule.fit(learner, pairs, scores, named_count(pairs, self.log.actions))
        return rule, self._selection(name, f"{name} was fitted on {described}.", [])

    def _fit(self, rewards: np.ndarray, deadline: Deadline) -> "PairFit":
        from reweigh.learning.candidates.default import PairFit

        return PairFit(self.log, *self._encoded, rewards, self.seed, self.report, deadline)

    def _default_scores(self) -> tuple[np.ndarray, str]:
        fit, log = self._fit(self.log.rewards, self.deadline.share(0.5)), self.log
        ensemble, selection = fit.run()
        clip = len(log) ** 0.25
        scores = corrected(ensemble.standard_means(fit.pairs), log, fit.standard, clip)
        scores += (fit.centre - at_places(self.costs, log)) / fit.scale
        return scores, modelled_scores(clip, selection)
