"""Reward models from any scikit-learn regressor."""

import inspect
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np

from reweigh._support.sampling import seeded_clone
from reweigh.agents.models._model import Forecast, OnlineModel
from reweigh.protocols import RewardModel, require_reward_model

_GROWTH = 1.1  # refitting at geometric sizes keeps the total cost linear in the rounds
_FEWEST_ROWS = 10  # many regressors refuse fewer, so until then the mean reward stands in


class RegressorPerAction(OnlineModel):
    takes_gaps = True  # that is the regressor's to say

    def __init__(
        self, regressor: RewardModel, n_actions: int, seed: int, needs_deviations: bool
    ) -> None:
        self._template, self._seed = require_reward_model(regressor), seed
        final = getattr(regressor, "steps", [("", regressor)])[-1][1]
        if needs_deviations and "return_std" not in inspect.signature(final.predict).parameters:
            raise ValueError(
                f"{regressor!r} does not say how sure it is, which Thompson sampling needs. Use "
                "one whose predict takes return_std, such as GaussianProcessRegressor, or SquareCB"
            )
        self._needs_deviations = needs_deviations
        self._rows: list[list[np.ndarray]] = [[] for _ in range(n_actions)]  # reward comes last
        self._fitted_rows = np.zeros(n_actions, dtype=np.int64)
        self._models: list[RewardModel | None] = [None] * n_actions
        self._spreads = np.zeros(n_actions)  # of the rewards that each was fitted on
        self._least_variances = np.zeros(n_actions)  # that each predicts on its own rows

    def forecast(self, rows: np.ndarray) -> Forecast:
        means, deviations = np.zeros((2, len(rows), len(self._rows)))
        # A flexible regressor's own residuals would be too small, so the rewards' spread stands in.
        noise = float(
            np.sqrt(self._spreads**2 @ self._fitted_rows / max(self._fitted_rows.sum(), 1))
        )
        for action, (model, seen) in enumerate(zip(self._models, self._rows, strict=True)):
            if model is None:
                means[:, action] = np.mean([row[-1] for row in seen]) if seen else 0.0
                deviations[:, action] = 3 * noise or 1
            elif self._needs_deviations:
                # Many regressors count the noise in their deviation, and that would never shrink.
                means[:, action], variances = _with_variances(model, rows)
                least, count = self._least_variances[action], self._fitted_rows[action]
                deviations[:, action] = np.sqrt(np.maximum(variances - least, 0) + least / count)
            else:
                means[:, action] = np.ravel(model.predict(rows))
        return Forecast(means, deviations, means, noise)

    def add(self, rows: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        for action, row in zip(actions, np.column_stack([rows, rewards]), strict=True):
            self._rows[action].append(row)
        for action in np.unique(actions):
            count = len(self._rows[action])
            if count >= max(_FEWEST_ROWS, _GROWTH * self._fitted_rows[action]):
                self._fit(action, count)
        self.rounds += len(actions)

    def get_state(self) -> dict[str, np.ndarray]:
        history = {f"rows_{action}": np.array(rows) for action, rows in enumerate(self._rows)}
        return {"fitted_rows": self._fitted_rows.copy(), **history}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._rows = [list(state[f"rows_{action}"]) for action in range(len(self._rows))]
        self.rounds = sum(map(len, self._rows))
        for action, count in enumerate(state["fitted_rows"]):
            self._fit(action, count)

    def _fit(self, action: int, count: int) -> None:
        model = None
        if count:
            model = seeded_clone(self._template, self._seed)
            rows = np.array(self._rows[action][:count])
            model.fit(rows[:, :-1], rows[:, -1])
            self._spreads[action] = rows[:, -1].std()
            if self._needs_deviations:
                self._least_variances[action] = _with_variances(model, rows[:, :-1])[1].min()
        self._models[action], self._fitted_rows[action] = model, count


def _with_variances(model: RewardModel, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    means, deviations = cast(Callable[..., np.ndarray], model.predict)(rows, return_std=True)
    return means, deviations**2
