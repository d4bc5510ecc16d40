"""Any scikit-learn classifier as a policy class, by cost-sensitive classification."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import combinations
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_classifier

from reweigh._support.labels import Label
from reweigh._support.strict_json import Document
from reweigh._support.validation import as_mask, require_cells, whole_number
from reweigh.data.columns import Contexts
from reweigh.learning.inputs import checked_scores, overall_ranking, require_width
from reweigh.models.featurizer import Featurizer
from reweigh.models.weighted_fit import fit_weighted, weight_keyword
from reweigh.policy.policy import Rule, as_features, best_allowed


class ClassifierPolicy(Rule):
    """Plays the allowed action that its classifiers favour. `ranking` settles what they cannot.

    There is one classifier over all the actions, or one for each of the `pairs` of actions.
    """

    def __init__(
        self,
        estimators: Sequence[BaseEstimator],
        ranking: np.ndarray,
        n_features: int,
        pairs: np.ndarray | None = None,
    ) -> None:
        self.estimators = tuple(estimators)
        self.ranking = ranking
        self.n_features = n_features
        self.pairs = pairs

    def preferences(self, features: np.ndarray) -> np.ndarray:
        return self._places(features, None)

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        features = self._features(contexts)
        allowed = as_mask(mask, len(features), len(self.ranking))
        return best_allowed(self._places(features, allowed), allowed)

    def _places(self, features: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """Minus each action's place in each row's order of preference."""
        require_width(features, self.n_features)
        support = np.zeros((len(features), len(self.ranking)))
        if len(features) and self.pairs is not None:
            rows = np.arange(len(features))
            for estimator, pair in zip(self.estimators, self.pairs, strict=True):
                counts = 1 if allowed is None else allowed[:, pair].all(axis=1)
                support[rows, pair[estimator.predict(features)]] += counts
        elif len(features) and self.estimators:
            support[:] = -np.inf
            support[:, self._classes] = _confidence(self.estimators[0], features)
        order = self.ranking[np.argsort(-support[:, self.ranking], axis=1, kind="stable")]
        return -np.argsort(order, axis=1).astype(np.float64)

    @property
    def _classes(self) -> np.ndarray:
        return np.asarray(self.estimators[0].classes_)

    def describe(self, encoder: Featurizer, labels: Sequence[Label]) -> str:
        return str(self) if self.estimators else f"Always play {labels[self.ranking[0]]}."

    def __str__(self) -> str:
        if not self.estimators:
            return f"Always play {self.ranking[0]}."
        if self.pairs is None:
            return f"Play the action that {self.estimators[0]!r} favours."
        names = " and ".join(dict.fromkeys(repr(estimator) for estimator in self.estimators))
        return f"Play the allowed action that wins most pairings, as judged by {names}."

    def _state(self) -> Document:
        return {
            "estimators": list(self.estimators),
            "ranking": self.ranking,
            "n_features": self.n_features,
            "pairs": self.pairs,
        }

    @classmethod
    def _from_state(cls, state: Document) -> Self:
        return cls(state["estimators"], state["ranking"], state["n_features"], state["pairs"])


def _confidence(estimator: BaseEstimator, features: np.ndarray) -> np.ndarray:
    """A column for each of the estimator's classes; the highest is its prediction."""
    if hasattr(estimator, "predict_proba"):
        return estimator.predict_proba(features)[:, : len(estimator.classes_)]
    # One-against-one margins are a column a pair, not a class.
    by_pair = "ovo" in (v for v in estimator.get_params().values() if isinstance(v, str))
    if hasattr(estimator, "decision_function") and not by_pair:
        margins = estimator.decision_function(features)
        return np.column_stack([-margins, margins]) if margins.ndim == 1 else margins
    return estimator.predict(features)[:, None] == estimator.classes_


@dataclass(frozen=True)
class ClassifierLearner:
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

    def fit(
        self, contexts: Contexts, scores: ArrayLike, mask: ArrayLike | None = None
    ) -> ClassifierPolicy:
        """Fit the classifier to the scores.

        Args:
            contexts: A finite matrix or frame, with a row for each round.
            scores: An (n, K) matrix of what each action is estimated to earn in each round.
            mask: Which actions each round allows, with shape (n, K) or (K,).

        Returns:
            A policy that plays the allowed action that the classifier favours.
        """
        features = as_features(contexts)
        scores, allowed = checked_scores(scores, len(features), mask)
        ranking, width = overall_ranking(scores, allowed), features.shape[1]
        if allowed is None:
            fitted = self._fitted(features, scores)
            rule = ClassifierPolicy([] if fitted is None else [fitted], ranking, width)
            return rule._named_after(contexts)
        estimators, pairs = [], []
        for pair in map(list, combinations(range(scores.shape[1]), 2)):
            both = allowed[:, pair].all(axis=1)
            if (fitted := self._fitted(features[both], scores[:, pair][both])) is not None:
                estimators.append(fitted)
                pairs.append(pair)
        rule = ClassifierPolicy(estimators, ranking, width, np.array(pairs, int).reshape(-1, 2))
        return rule._named_after(contexts)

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
