"""The built-in envs whose action is a number, and whose optimum has a formula."""

import math

import numpy as np

from reweigh.envs._synthetic import SyntheticEnv

_PRICES, _USUAL_WORTH, _WORTH_REACH, _DOUBT = (5.0, 50.0), 25.0, 10.0, 3.5
_DOSES, _USUAL_DOSE, _DOSE_REACH, _TOLERANCE = (0.0, 100.0), 50.0, 35.0, 20.0


class _AmountEnv(SyntheticEnv):
    """Features are uniform with variance 1. A score x·θ has a θ of length 1, drawn at random."""

    def __init__(self, n_features: int, noise: float, problem_seed: int) -> None:
        reach = math.sqrt(3)
        super().__init__(
            None, n_features, low=-reach, high=reach, noise=noise, problem_seed=problem_seed
        )
        drawn = np.random.default_rng([problem_seed, 0]).standard_normal((2, n_features))
        self.coefficients = drawn / np.linalg.norm(drawn, axis=1, keepdims=True)

    def _scores(self, contexts: np.ndarray) -> np.ndarray:
        # Not BLAS, whose rounding depends on how many rows it is given.
        return np.einsum("nd,kd->kn", contexts, self.coefficients)


class PricingEnv(_AmountEnv):
    """A price from 5 to 50, which is the reward if the customer buys.

    The item is worth 25 + 10·tanh(x·θ₁) to a customer, give or take a logistic error of scale 3.5.
    One to whom it is worth the price buys with the chance 0.6 + 0.3·tanh(x·θ₂).
    """

    action_range = _PRICES

    def __init__(self, n_features: int = 5, *, problem_seed: int = 0) -> None:
        super().__init__(n_features, 0.0, problem_seed)

    def mean_rewards(self, contexts: np.ndarray, amounts: np.ndarray) -> np.ndarray:  # type: ignore[override]
        worth, interest = np.tanh(self._scores(contexts))
        excess = (amounts - _USUAL_WORTH - _WORTH_REACH * worth) / _DOUBT
        return amounts * (0.6 + 0.3 * interest) / (1 + np.exp(excess))

    def sample_rewards(  # type: ignore[override]
        self, means: np.ndarray, rng: np.random.Generator, amounts: np.ndarray
    ) -> np.ndarray:
        return amounts * (rng.random(len(means)) * amounts < means)

    def best_amounts(self, contexts: np.ndarray) -> np.ndarray:
        from scipy.special import lambertw

        worth = _USUAL_WORTH + _WORTH_REACH * np.tanh(self._scores(contexts)[0])
        return _DOUBT * (1 + lambertw(np.exp(worth / _DOUBT - 1)).real)


class DoseEnv(_AmountEnv):
    """A dose from 0 to 100, of which a patient needs 50 + 35·tanh(x·θ₁).

    The mean reward is 0.3·x·θ₂ + exp(-(miss / 20)² / 2), and the noise is Gaussian.
    """

    action_range = _DOSES

    def __init__(self, n_features: int = 5, *, noise: float = 0.3, problem_seed: int = 0) -> None:
        super().__init__(n_features, noise, problem_seed)

    def mean_rewards(self, contexts: np.ndarray, amounts: np.ndarray) -> np.ndarray:  # type: ignore[override]
        miss = (amounts - self.best_amounts(contexts)) / _TOLERANCE
        return 0.3 * self._scores(contexts)[1] + np.exp(-(miss**2) / 2)

    def best_amounts(self, contexts: np.ndarray) -> np.ndarray:
        return _USUAL_DOSE + _DOSE_REACH * np.tanh(self._scores(contexts)[0])


PricingVector, DoseVector = PricingEnv.vector, DoseEnv.vector
