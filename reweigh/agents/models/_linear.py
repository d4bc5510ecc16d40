"""Linear models of the features as they are: ridge that forgets, and logistic regression."""

from collections.abc import Mapping

import numpy as np
from scipy.special import expit

from reweigh.agents.models._model import Forecast, as_rows
from reweigh.agents.models._posterior import Posteriors
from reweigh.agents.models._staged import Experience, StagedModel
from reweigh.data.columns import Contexts

_NEWTON_STEPS = 8
_LEAST_CURVATURE = 1e-3


class OnlineRidge(StagedModel):
    def __init__(self, n_actions: int, discount: float, penalty: float) -> None:
        super().__init__(n_actions, discount)
        self._penalty = penalty
        self._errors = np.zeros(2)  # the discounted sum of squared errors, and their number

    def read(self, contexts: Contexts) -> np.ndarray:
        rows = as_rows(contexts)
        self._require_width(rows.shape[1])
        return rows

    def forecast(self, rows: np.ndarray) -> Forecast:
        noise = float(np.sqrt(self._errors[0] / max(self._errors[1], 1))) if self.rounds else 0.0
        centres, spread = self._outputs(rows)
        return Forecast(centres, (noise or 1) * spread, centres, noise)

    def _outputs(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The linear part, and its posterior deviation for noise of variance 1."""
        if not self.rounds:
            return np.zeros((len(rows), self.n_actions)), np.ones((len(rows), self.n_actions))
        (centres,), (leverages,) = self._posteriors.forecast(_design(rows), [rows.shape[1] + 1])
        return centres, np.sqrt(leverages)

    def _judge(self, rounds: Experience) -> None:
        self._errors *= min(self.discount, 1 - 2 / (self.rounds + 20)) ** len(rounds.rewards)
        means = self.forecast(rounds.rows).means[np.arange(len(rounds.rows)), rounds.actions]
        self._errors += ((rounds.rewards - means) ** 2).sum(), len(means)

    def _refit(self, rounds: Experience) -> None:
        self._posteriors = self._empty(rounds.rows.shape[1] + 1)
        self._absorb(rounds)

    def _absorb(self, rounds: Experience) -> None:
        self._posteriors.add(_design(rounds.rows), rounds.actions, rounds.rewards, self.discount)
        self._posteriors.solve()

    def _empty(self, width: int) -> Posteriors:
        return Posteriors(self.n_actions, self._penalty * np.eye(width))

    def _fitted_state(self) -> dict[str, np.ndarray]:
        sums = self._posteriors
        return {"grams": sums.grams, "moments": sums.moments, "errors": self._errors}

    def _restore(self, state: Mapping[str, np.ndarray]) -> None:
        sums = self._posteriors = self._empty(state["moments"].shape[1])
        sums.grams[:], sums.moments[:], self._errors = (
            state[name] for name in ("grams", "moments", "errors")
        )
        sums.solve()


class OnlineLogistic(OnlineRidge):
    """Laplace's approximation: a batch is one Newton step, and a refit is several."""

    reward_range = (0.0, 1.0)

    def forecast(self, rows: np.ndarray) -> Forecast:
        centres, deviations = self._outputs(rows)
        return Forecast(centres, deviations, expit(centres), super().forecast(rows[:0]).noise)

    def _refit(self, rounds: Experience) -> None:
        design = _design(rounds.rows)
        coefficients = np.zeros((self.n_actions, design.shape[1]))
        for _ in range(_NEWTON_STEPS):
            self._posteriors = self._empty(design.shape[1])
            self._step(rounds, coefficients)
            coefficients = self._posteriors.coefficients()

    def _absorb(self, rounds: Experience) -> None:
        self._step(rounds, self._posteriors.coefficients())

    def _step(self, rounds: Experience, coefficients: np.ndarray) -> None:
        design = _design(rounds.rows)
        log_odds = (design * coefficients[rounds.actions]).sum(axis=1)
        chances = expit(log_odds)
        curvature = np.maximum(chances * (1 - chances), _LEAST_CURVATURE)
        targets = log_odds + (rounds.rewards - chances) / curvature
        self._posteriors.add(design, rounds.actions, targets, self.discount, curvature)
        self._posteriors.solve()


def _design(rows: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(rows)), rows])
