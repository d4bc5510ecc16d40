"""Models of the outcome by ISWERM, and cross-validation that never trains on the future."""

import warnings
from collections.abc import Iterator
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted

from reweigh._support.validation import as_vector, refuse_rows, require_cells, whole_number
from reweigh.data.candidates import label_places
from reweigh.data.columns import Contexts
from reweigh.data.log import BanditLog, columns_of, header_of
from reweigh.data.places import by_label
from reweigh.learning.scores import Reference
from reweigh.models.featurizer import Featurizer
from reweigh.models.regressors import fit_weighted, weight_keyword
from reweigh.policy.matching import order_doubt
from reweigh.protocols import AnyPolicy

_POWERS = {"iswerm": 1.0, "sqrt": 0.5, "floor": 1.0, "sqrt-floor": 0.5, "none": 0.0}
_LEAST_PROBABILITY = 1e-15  # keeps the log loss finite


def _gives_probabilities(model: "WeightedEstimator") -> bool:
    return hasattr(model.estimator, "predict_proba")


class WeightedEstimator(BaseEstimator):
    """Fits `estimator` to a log's outcomes, as if `reference` had chosen the actions.

    The `weighting` of a round is

    - "iswerm": g*/g_t of the played action. Even a wrong model tends to its best fit under g*.
    - "sqrt": the square root of that.
    - "floor": the largest g*/g_t over the round's actions, whichever was played.
    - "sqrt-floor": the square root of that.
    - "none": 1.

    All but "iswerm" vary less, and are biased towards the logger's habits unless the model is
    right. No weighting says anything of an action in contexts where the logger never plays it.

    Args:
        estimator: A scikit-learn regressor, classifier or pipeline that takes `sample_weight`.
        weighting: One of the above.
        reference: g*, any policy. By default it is uniform.
        per_action: Whether each action gets its own copy of the estimator. Otherwise a single copy
            sees the action as one-hot columns after the features.
        seed: Fills any unset `random_state`.

    Examples:
        >>> from sklearn.linear_model import LinearRegression
        >>> log = BanditLog({"x": [1, 2, 1, 2]}, [0, 0, 1, 1], [1, 2, 5, 3], [[0.5, 0.5]] * 4)
        >>> WeightedEstimator(LinearRegression()).fit(log).predict({"x": [3]}).round(6).tolist()
        [[3.0, 1.0]]
    """

    def __init__(
        self,
        estimator: BaseEstimator,
        *,
        weighting: str = "iswerm",
        reference: AnyPolicy | None = None,
        per_action: bool = True,
        seed: int = 0,
    ) -> None:
        self.estimator = estimator
        self.weighting = weighting
        self.reference = reference
        self.per_action = per_action
        self.seed = seed

    def weights(self, log: BanditLog) -> np.ndarray:
        """Weigh a log's rounds.

        Args:
            log: The rounds.

        Returns:
            Their weights. `fit` scales these to a mean of 1, so that penalties keep their sense.
        """
        return _weights(by_label(log), self.weighting, self.reference)

    def fit(self, log: BanditLog, y: ArrayLike | None = None) -> Self:
        """Fit copies of the estimator.

        Args:
            log: The rounds.
            y: An outcome for each round, where that is not the reward.

        Returns:
            This model.
        """
        weight_keyword(self.estimator)
        whole_number("seed", self.seed)
        weights, outcomes = self.weights(log), self._outcomes(log, y)
        used = weights > 0
        weights = weights[used] / weights[used].mean()
        outcomes, actions = outcomes[used], log.actions[used]
        encoder = Featurizer.fit(columns_of(log), header_of(log).kinds)
        self._encoder = encoder.showing(encoder.commonest()).narrowed()
        self.action_labels_ = log.action_labels
        self.feature_names_ = self._encoder.names
        if is_classifier(self.estimator):
            self.classes_ = np.unique(outcomes)
        features = self._encoder.transform(columns_of(log))[used]
        self._warn_of_gaps(actions)
        if self.per_action:
            self.estimators_ = self._fit_each(features, actions, outcomes, weights)
        else:
            design = self._with_actions(features, actions)
            self.estimators_ = [fit_weighted(self.estimator, design, outcomes, weights, self.seed)]
        return self

    def predict(self, contexts: Contexts, actions: ArrayLike | None = None) -> np.ndarray:
        """Predict outcomes.

        Args:
            contexts: Rows with the log's features.
            actions: One label for all rows, or one for each.

        Returns:
            The outcome of each row's action or, with no `actions`, of every action as (n, K).
        """
        return self._ask("predict", contexts, actions)

    @available_if(_gives_probabilities)
    def predict_proba(self, contexts: Contexts, actions: ArrayLike | None = None) -> np.ndarray:
        """Predict the chance of each class.

        Args:
            contexts: As for `predict`.
            actions: As for `predict`.

        Returns:
            What `predict` gives, with one more axis for `classes_`.
        """
        return self._ask("predict_proba", contexts, actions)

    def score(self, log: BanditLog, y: ArrayLike | None = None) -> float:
        """Judge the fit. It always weights by g*/g_t, so that every `weighting` can be compared.

        Args:
            log: Rounds that it was not fitted to.
            y: As for `fit`.

        Returns:
            Minus the mean loss under g*: squared error, log loss or, failing that, error rate.
        """
        weights = _weights(by_label(log), "iswerm", self.reference)
        outcomes = self._outcomes(log, y)
        played = np.array(log.action_labels, dtype=object)[log.actions]
        if not is_classifier(self.estimator):
            losses = (self.predict(columns_of(log), played) - outcomes) ** 2
        elif _gives_probabilities(self):
            given = self.predict_proba(columns_of(log), played)
            right = (given * (outcomes[:, None] == self.classes_)).sum(axis=1)
            losses = -np.log(np.maximum(right, _LEAST_PROBABILITY))
        else:
            losses = self.predict(columns_of(log), played) != outcomes
        return -float(np.average(losses, weights=weights))

    def _outcomes(self, log: BanditLog, y: ArrayLike | None) -> np.ndarray:
        outcomes = log.rewards if y is None else np.asarray(y)
        if outcomes.shape != (len(log),):
            raise ValueError(f"y must have shape ({len(log)},), not {outcomes.shape}")
        if y is not None and (doubt := order_doubt("y", y, outcomes, log)):
            raise ValueError(doubt)
        if not is_classifier(self.estimator):
            outcomes = as_vector("y", outcomes)
        if outcomes.dtype.kind == "f":
            refuse_rows(~np.isfinite(outcomes), lambda _: "y is not a finite number")
        if is_classifier(self.estimator) and type_of_target(outcomes) == "continuous":
            raise ValueError("the outcomes are not classes, so the estimator must be a regressor")
        return outcomes

    def _warn_of_gaps(self, actions: np.ndarray) -> None:
        unseen = np.flatnonzero(np.bincount(actions, minlength=len(self.action_labels_)) == 0)
        if len(unseen):
            warnings.warn(
                f"No round with any weight played {[self.action_labels_[a] for a in unseen[:10]]}"
                f"{' and others' * (len(unseen) > 10)}, so predictions for them are only borrowed "
                "from the other actions.",
                RuntimeWarning,
                stacklevel=3,
            )

    def _fit_each(
        self, features: np.ndarray, actions: np.ndarray, outcomes: np.ndarray, weights: np.ndarray
    ) -> list[BaseEstimator]:
        constant = DummyClassifier() if is_classifier(self.estimator) else DummyRegressor()
        pooled = fit_weighted(constant, features, outcomes, weights, self.seed)
        models = [pooled] * len(self.action_labels_)
        for action in np.unique(actions):
            rows = actions == action
            try:
                models[action] = fit_weighted(
                    self.estimator, features[rows], outcomes[rows], weights[rows], self.seed
                )
            except ValueError as error:
                label = self.action_labels_[action]
                raise ValueError(
                    f"action {label!r}, with {rows.sum():,} rounds: {error}"
                ) from error
        return models

    def _with_actions(self, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        n_actions = len(self.action_labels_)
        require_cells(len(features), features.shape[1] + n_actions, "the features and actions")
        return np.column_stack([features, actions[:, None] == np.arange(n_actions)])

    def _ask(self, method: str, contexts: Contexts, labels: ArrayLike | None) -> np.ndarray:
        check_is_fitted(self, "estimators_")
        features = self._encoder.transform(contexts)
        rows, n_actions = len(features), len(self.action_labels_)
        if labels is not None:
            return self._answers(method, features, self._indices(labels, rows))
        require_cells(rows, n_actions, "the predictions", "Name the actions to predict for.")
        columns = [self._answers(method, features, np.full(rows, a)) for a in range(n_actions)]
        return np.stack(columns, axis=1)

    def _answers(self, method: str, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        answers: np.ndarray = np.empty(len(features))
        if method == "predict_proba":
            answers = np.zeros((len(features), len(self.classes_)))
        elif is_classifier(self.estimator):
            answers = np.empty(len(features), self.classes_.dtype)
        for action in np.unique(actions):
            rows = np.flatnonzero(actions == action)
            model, design = self.estimators_[action if self.per_action else 0], features[rows]
            if not self.per_action:
                design = self._with_actions(design, actions[rows])
            if method == "predict_proba":  # an action may not have met every class
                known = np.searchsorted(self.classes_, model.classes_)
                answers[np.ix_(rows, known)] = model.predict_proba(design)
            else:
                answers[rows] = model.predict(design)
        return answers

    def _indices(self, labels: ArrayLike, rows: int) -> np.ndarray:
        given = np.asarray(labels, dtype=object)
        if given.shape not in ((), (rows,)):
            raise ValueError(f"actions must be one label or {rows}, not shape {given.shape}")
        given = np.broadcast_to(given, rows)
        actions = label_places(given.tolist(), self.action_labels_)
        known = list(self.action_labels_[:10])
        refuse_rows(actions < 0, lambda row: f"the action {given[row]!r} is not one of {known}")
        return actions


def _weights(log: BanditLog, weighting: str, reference: AnyPolicy | None) -> np.ndarray:
    if weighting not in _POWERS:
        raise ValueError(f"weighting must be one of {list(_POWERS)}, not {weighting!r}")
    if weighting == "none":
        return np.ones(len(log))
    by_floor = weighting.endswith("floor")
    if by_floor and not log.has_probabilities:
        raise ValueError(
            f"weighting={weighting!r} needs the probability of every action, and this log has "
            "only the played action's"
        )
    mechanism, ratios = Reference(reference, log), []
    for block in log.blocks():
        target = mechanism.on(block)
        if by_floor and (logged := block.probabilities) is not None:
            ratios.append((target / np.where(logged > 0, logged, np.inf)).max(axis=1))
        else:
            ratios.append(target[np.arange(len(block)), block.actions] / block.propensities)
    weights = np.concatenate(ratios) ** _POWERS[weighting]
    if not weights.any():
        raise ValueError("the reference gives no probability to any action that the log played")
    return weights


class ForwardSplit(BaseCrossValidator):
    """Cuts the rounds into `n_splits + 1` stretches, and tests each on a fit to all before it.

    Shuffled folds leak on a bandit's log, since later propensities depend on earlier rewards.
    Cuts fall between batches: a log's own, or for plain arrays those given as `groups`.

    Args:
        n_splits: How many stretches are tested.

    Examples:
        >>> [(len(train), len(test)) for train, test in ForwardSplit(2).split(np.zeros((9, 1)))]
        [(3, 3), (6, 3)]
    """

    # Under scikit-learn's metadata routing, this asks for `groups` to be passed on.
    __metadata_request__split = {"groups": True}  # noqa: RUF012

    def __init__(self, n_splits: int = 3) -> None:
        self.n_splits = whole_number("n_splits", n_splits, 1)

    def get_n_splits(self, X: object = None, y: object = None, groups: object = None) -> int:
        """Count the splits.

        Args:
            X: Not used.
            y: Not used.
            groups: Not used.

        Returns:
            `n_splits`.
        """
        return self.n_splits

    def split(
        self, X: BanditLog | np.ndarray, y: object = None, groups: ArrayLike | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Make the splits.

        Args:
            X: A log, or rows in time order.
            y: Not used.
            groups: Each row's batch. By default they are the log's, or else every row is one.

        Yields:
            The numbers of the rows to train on, and of those to test on.
        """
        rows = len(X) if isinstance(X, BanditLog) else np.shape(X)[0]
        if groups is None:
            groups = X.batches if isinstance(X, BanditLog) else np.arange(rows)
        cuts = [*self._cuts(as_vector("groups", groups, rows)), rows]
        for start, stop in pairwise(cuts):
            yield np.arange(start), np.arange(start, stop)

    def _cuts(self, batches: np.ndarray) -> Iterator[int]:
        steps = np.diff(batches, prepend=batches[:1])
        refuse_rows(~(steps >= 0), lambda _: "the batches in `groups` must be in time order")
        starts = np.flatnonzero(steps)
        if len(starts) < self.n_splits:
            raise ValueError(
                f"{self.n_splits} splits need {self.n_splits + 1} batches, but there are only "
                f"{len(starts) + bool(len(batches))}. If the logger did not learn within them, "
                "pass groups=range(len(log)) to cut anywhere"
            )
        cut = 0
        for stretches in range(self.n_splits + 1, 1, -1):
            even = cut + (len(batches) - cut) / stretches
            spare = len(starts) - (stretches - 2)  # the later cuts need a batch each
            nearest = int(np.abs(starts[:spare] - even).argmin())
            cut, starts = int(starts[nearest]), starts[nearest + 1 :]
            yield cut
