"""A user's regressor as a reward model: one copy for each action."""

import math

import numpy as np

from reweigh._support.sampling import seeded_clone
from reweigh.protocols import RewardModel

_MIN_ROWS = 20  # of one action, before a regressor is asked to fit them


class PerActionModel:
    """It keeps the rounds that it is given. An action with few gets the mean of all rewards."""

    fitted_range = (-math.inf, math.inf)  # the regressor answers for its own extrapolation

    def __init__(self, regressor: RewardModel, n_actions: int, seed: int) -> None:
        self._regressor, self._n_actions, self._seed = regressor, n_actions, seed
        self._rounds: list[tuple[np.ndarray, ...]] = []
        self._fitted: dict[int, RewardModel] = {}
        self._mean = 0.0

    @property
    def parameters(self) -> int:
        """As for a linear model."""
        rows, actions, _ = self._rounds[0]
        return len(np.unique(actions)) * rows.shape[1]

    def add(self, rows: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        self._rounds.append((rows, actions, rewards))

    def refit(self) -> None:
        rows, actions, rewards = map(np.concatenate, zip(*self._rounds, strict=True))
        self._rounds, self._mean = [(rows, actions, rewards)], float(rewards.mean())
        for action in np.flatnonzero(np.bincount(actions) >= _MIN_ROWS).tolist():
            self._fitted[action] = seeded_clone(self._regressor, self._seed)
            self._fitted[action].fit(rows[actions == action], rewards[actions == action])

    def predict(self, rows: np.ndarray) -> np.ndarray:
        means = np.full((len(rows), self._n_actions), self._mean)
        for action, model in self._fitted.items():
            means[:, action] = np.ravel(model.predict(rows))
        if not np.isfinite(means).all():
            raise ValueError("the regressor's output is not finite")
        return means
