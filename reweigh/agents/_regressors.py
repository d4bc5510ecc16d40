"""Reward models from any scikit-learn regressor."""

from collections.abc import Mapping

import numpy as np

from reweigh._core.protocols import RewardModel, require_reward_model
from reweigh._support.estimators import seeded_clone

_GROWTH = 1.1  # refitting at geometric sizes keeps the total cost linear in the rounds
_FEWEST_ROWS = 10  # many regressors refuse fewer, so until then the mean reward stands in


class RegressorPerAction:
    def __init__(self, regressor: RewardModel, n_actions: int, seed: int) -> None:
        self._template, self._seed = require_reward_model(regressor), seed
        self._rows: list[list[np.ndarray]] = [[] for _ in range(n_actions)]  # reward comes last
        self._fitted_rows = np.zeros(n_actions, dtype=np.int64)
        self._models: list[RewardModel | None] = [None] * n_actions

    def predict(self, contexts: np.ndarray) -> np.ndarray:
        values = np.zeros((len(contexts), len(self._rows)))
        for action, (model, rows) in enumerate(zip(self._models, self._rows, strict=True)):
            if model is not None:
                values[:, action] = np.ravel(model.predict(contexts))
            elif rows:
                values[:, action] = np.mean([row[-1] for row in rows])
        return values

    def add(self, contexts: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        for action, row in zip(actions, np.column_stack([contexts, rewards]), strict=True):
            self._rows[action].append(row)
        for action in np.unique(actions):
            count = len(self._rows[action])
            if count >= max(_FEWEST_ROWS, _GROWTH * self._fitted_rows[action]):
                self._fit(action, count)

    def get_state(self) -> dict[str, np.ndarray]:
        history = {f"rows_{action}": np.array(rows) for action, rows in enumerate(self._rows)}
        return {"fitted_rows": self._fitted_rows.copy(), **history}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._rows = [list(state[f"rows_{action}"]) for action in range(len(self._rows))]
        for action, count in enumerate(state["fitted_rows"]):
            self._fit(action, count)

    def _fit(self, action: int, count: int) -> None:
        model = None
        if count:
            model = seeded_clone(self._template, self._seed)
            rows = np.array(self._rows[action][:count])
            model.fit(rows[:, :-1], rows[:, -1])
        self._models[action], self._fitted_rows[action] = model, count
