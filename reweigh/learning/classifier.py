"""Any scikit-learn classifier as a policy class, by cost-sensitive classification."""

from dataclasses import KW_ONLY, dataclass
from itertools import combinations

import numpy as np
from sklearn.base import BaseEstimator, is_classifier

from reweigh._support.validation import require_cells, whole_number
from reweigh.learning.task import RuleLearner, overall_ranking
from reweigh.models.regressors import fit_weighted, weight_keyword
from reweigh.policy.scorers import ClassifierPolicy


@dataclass(frozen=True)
class ClassifierLearner(RuleLearner[ClassifierPolicy]):
    """Fits a copy of `estimator`, a scikit-learn classifier that takes sample weights.

    Each action of a row becomes an example, weighted by how far it beats the row's worst. The
    weighted error is then a constant less the total score, whatever the scores' signs.

    Under masks that would favour actions for being allowed often. So there, one copy is fitted for
    each pair of actions, on the rows that allow both, and the allowed actions are put to a vote.

    Most classifiers minimise a stand-in for the error, so the policy is the best of its class only
    as far as that stand-in serves.

    Args:
        estimator: The classifier, or a pipeline that ends in one. It is never fitted itself.
        seed: Fills any `random_state` that was left unset.

    Examples:
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> policy = ClassifierLearner(DecisionTreeClassifier()).fit([[0], [1]], [[1, 0], [0, 1]])
        >>> policy.predict([[0], [1]]).tolist()
        [0, 1]
    """

    estimator: BaseEstimator
    _: KW_ONLY
    seed: int = 0

    def __post_init__(self) -> None:
        weight_keyword(self.estimator)
        whole_number("seed", self.seed)
        if not is_classifier(self.estimator):
            raise ValueError(
                f"{type(self.estimator).__name__} is not a classifier; WeightedEstimator fits "
                "regressors"
            )

    def _fit(
        self, features: np.ndarray, scores: np.ndarray, allowed: np.ndarray | None
    ) -> ClassifierPolicy:
        ranking, width = overall_ranking(scores, allowed), features.shape[1]
        if allowed is None:
            fitted = self._fitted(features, scores)
            return ClassifierPolicy([] if fitted is None else [fitted], ranking, width)
        estimators, pairs = [], []
        for pair in map(list, combinations(range(scores.shape[1]), 2)):
            both = allowed[:, pair].all(axis=1)
            if (fitted := self._fitted(features[both], scores[:, pair][both])) is not None:
                estimators.append(fitted)
                pairs.append(pair)
        return ClassifierPolicy(estimators, ranking, width, np.array(pairs, int).reshape(-1, 2))

    def _fitted(self, features: np.ndarray, scores: np.ndarray) -> BaseEstimator | None:
        """A classifier whose classes are columns of `scores`, or None if they never differ."""
        gains = scores - scores.min(axis=1, keepdims=True)
        rows, actions = np.nonzero(gains)
        if not len(rows):
            return None
        require_cells(len(rows), features.shape[1], "the classifier's examples", "Use fewer rows.")
        # One unit of weight a row, so that the classifier's penalties keep their usual strength.
        weights = gains[rows, actions] * (len(np.unique(rows)) / gains.sum())
        return fit_weighted(self.estimator, features[rows], actions, weights, self.seed)
