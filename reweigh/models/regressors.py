"""Users' scikit-learn estimators: as reward models, and fitted with weights.

scikit-learn is slow to import, so that waits until there is an estimator.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol, cast, runtime_checkable

import numpy as np

from reweigh._support.sampling import seeded_clone
from reweigh.models.forecast import Forecast, Forecaster, OfflineModel, OnlineModel
from reweigh.models.pairs import Pairs
from reweigh.protocols import RewardModel, require_reward_model

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

# Many regressors refuse few rows, so until an action has these a mean reward stands in.
_FEWEST_ROWS, _FEWEST_ONLINE = 20, 10
_GROWTH = 1.1  # refitting at geometric sizes keeps the total cost linear in the rounds


class _CopyPerAction(Forecaster):
    """Keeps each action's rounds, and a copy of the regressor that was fitted to them."""

    def __init__(self, regressor: RewardModel, n_actions: int, seed: int) -> None:
        self.n_actions, self._regressor, self._seed = n_actions, regressor, seed
        self._tables: list[list[np.ndarray]] = [[] for _ in range(n_actions)]  # reward comes last
        self._counts = np.zeros(n_actions, dtype=np.int64)
        self._copies: dict[int, RewardModel] = {}

    def add(self, pairs: Pairs, places: np.ndarray, rewards: np.ndarray) -> None:
        table = np.column_stack([pairs.contexts, rewards])
        for action in np.unique(places):
            self._tables[action].append(table[places == action])
        self._counts += np.bincount(places, minlength=self.n_actions)

    def _table(self, action: int) -> np.ndarray:
        """Of an action that was played."""
        self._tables[action] = [np.concatenate(self._tables[action])]
        return self._tables[action][0]

    def _fit(self, action: int, table: np.ndarray) -> None:
        copy = seeded_clone(self._regressor, self._seed)
        own = table.copy()  # a regressor may write to its input
        copy.fit(own[:, :-1], own[:, -1])
        self._copies[action] = copy


class ActionRegressors(_CopyPerAction, OfflineModel):
    """An action with few rounds gets the mean of all rewards."""

    _mean, _width = 0.0, 0

    @property
    def parameters(self) -> int:
        """As for a linear model."""
        return int(np.count_nonzero(self._counts)) * self._width

    def refit(self) -> None:
        total = 0.0
        for action in np.flatnonzero(self._counts).tolist():
            table = self._table(action)
            total, self._width = total + table[:, -1].sum(), table.shape[1] - 1
            if len(table) >= _FEWEST_ROWS:
                self._fit(action, table)
        self._mean = total / self._counts.sum()

    def forecast(self, pairs: Pairs) -> Forecast:
        return Forecast.of_means(self._means(pairs.contexts))

    def _means(self, rows: np.ndarray) -> np.ndarray:
        means = np.full((len(rows), self.n_actions), self._mean)
        for action, copy in self._copies.items():
            means[:, action] = np.ravel(copy.predict(rows))
        if not np.isfinite(means).all():
            raise ValueError("the regressor's output is not finite")
        return means


class PairRegressor(ActionRegressors):
    """One copy for all candidates, on the context and the candidate side by side."""

    def __init__(self, regressor: RewardModel, seed: int) -> None:
        super().__init__(regressor, 1, seed)

    def add(self, pairs: Pairs, places: np.ndarray, rewards: np.ndarray) -> None:
        rows = np.hstack([pairs.contexts, pairs.features[pairs.at(places)]])
        super().add(Pairs.fixed(rows, 1, None), np.zeros_like(places), rewards)

    def forecast(self, pairs: Pairs) -> Forecast:
        by_place = (np.hstack([pairs.contexts, pairs.features[rows]]) for rows in pairs.rows.T)
        return Forecast.of_means(np.hstack([*map(self._means, by_place)]))


class OnlineRegressors(_CopyPerAction, OnlineModel):
    """An action's copy is refitted whenever its rounds have grown by a tenth."""

    takes_gaps = True  # that is the regressor's to say

    def __init__(
        self, regressor: RewardModel, n_actions: int, seed: int, with_deviations: bool
    ) -> None:
        from sklearn.pipeline import Pipeline

        super().__init__(require_reward_model(regressor), n_actions, seed)
        final = regressor[-1] if isinstance(regressor, Pipeline) else regressor
        if with_deviations and "return_std" not in inspect.signature(final.predict).parameters:
            raise ValueError(
                f"{regressor!r} does not say how sure it is, which Thompson sampling needs. Use "
                "one whose predict takes return_std, such as GaussianProcessRegressor, or SquareCB"
            )
        self._with_deviations = with_deviations
        self._fitted_rows = np.zeros(n_actions, dtype=np.int64)
        self._spreads = np.zeros(n_actions)  # of the rewards that each was fitted on
        self._least_variances = np.zeros(n_actions)  # that each predicts on its own rows

    def add(self, pairs: Pairs, places: np.ndarray, rewards: np.ndarray) -> None:
        super().add(pairs, places, rewards)
        if len(places):
            self.n_features = pairs.contexts.shape[1]
        self.rounds += len(places)
        self.refit()

    def refit(self) -> None:
        is_due = self._counts >= np.maximum(_FEWEST_ONLINE, _GROWTH * self._fitted_rows)
        for action in np.flatnonzero(is_due).tolist():
            self._fit(action, self._table(action))

    def forecast(self, pairs: Pairs) -> Forecast:
        rows, counts = pairs.contexts, self._fitted_rows
        means, deviations = np.zeros((2, len(rows), self.n_actions))
        # A flexible regressor's own residuals would be too small, so the rewards' spread stands in.
        noise = float(np.sqrt(self._spreads**2 @ counts / max(counts.sum(), 1)))
        for action in range(self.n_actions):
            if action not in self._copies:
                means[:, action] = self._table(action)[:, -1].mean() if self._counts[action] else 0
                deviations[:, action] = 3 * noise or 1
            elif self._with_deviations:
                # Many regressors count the noise in their deviation, and that would never shrink.
                means[:, action], variances = self._with_variances(action, rows)
                least = self._least_variances[action]
                excess = np.maximum(variances - least, 0)
                deviations[:, action] = np.sqrt(excess + least / counts[action])
            else:
                means[:, action] = np.ravel(self._copies[action].predict(rows))
        return Forecast(means, means, deviations, noise)

    def get_state(self) -> dict[str, np.ndarray]:
        state: dict[str, np.ndarray] = {"fitted_rows": self._fitted_rows.copy()}
        for action, count in enumerate(self._counts):
            state[f"rows_{action}"] = self._table(action).copy() if count else np.empty(0)
        return state

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for action, fitted in zip(range(self.n_actions), state["fitted_rows"], strict=True):
            if len(table := np.array(state[f"rows_{action}"])):
                self._tables[action], self._counts[action] = [table], len(table)
                self.n_features = table.shape[1] - 1
            if fitted:
                self._fit(action, table[:fitted])
        self.rounds = int(self._counts.sum())

    def _fit(self, action: int, table: np.ndarray) -> None:
        super()._fit(action, table)
        self._fitted_rows[action], self._spreads[action] = len(table), table[:, -1].std()
        if self._with_deviations:
            self._least_variances[action] = self._with_variances(action, table[:, :-1])[1].min()

    def _with_variances(self, action: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        predict = cast(Callable[..., np.ndarray], self._copies[action].predict)
        means, deviations = predict(rows, return_std=True)
        return means, deviations**2


@runtime_checkable
class _Tagged(Protocol):
    def __sklearn_tags__(self) -> object: ...

    def fit(self, features: np.ndarray, targets: np.ndarray, /) -> object: ...


def weight_keyword(estimator: "BaseEstimator") -> str:
    """The name under which the estimator's `fit` takes sample weights."""
    from sklearn import get_config
    from sklearn.pipeline import Pipeline

    if isinstance(estimator, type) or not isinstance(estimator, _Tagged):
        raise ValueError(f"an instance of a scikit-learn estimator is needed, not {estimator!r}")
    if isinstance(estimator, Pipeline) and not get_config()["enable_metadata_routing"]:
        name, last = estimator.steps[-1]
        return f"{name}__{weight_keyword(last)}"
    parameters = inspect.signature(estimator.fit).parameters.values()
    if not any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in parameters):
        raise ValueError(f"{type(estimator).__name__}.fit takes no sample_weight, which is needed")
    return "sample_weight"


def fit_weighted(
    estimator: "BaseEstimator",
    features: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    seed: int,
) -> "BaseEstimator":
    """A fitted copy, in which `seed` stands in for every `random_state` that was left unset."""
    from sklearn.base import is_classifier
    from sklearn.dummy import DummyClassifier

    if is_classifier(estimator) and (targets == targets[0]).all():
        estimator = DummyClassifier()  # many classifiers refuse a single class
    model = seeded_clone(estimator, seed)
    model.fit(features, targets, **{weight_keyword(model): weights})
    return model
