"""The built-in envs whose rewards follow a formula."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
from gymnasium import spaces

from reweigh._support.validation import as_vector, real_number, require_cells, whole_number
from reweigh.envs._bandit_env import BanditEnv
from reweigh.envs._truth import Population, equally_likely

_LOG2_TRUTH_POINTS, _LOG2_FOR_AMOUNTS = 16, 14
_SAFE, _ORDINARY, _JACKPOT = 1.2, 1.0, 50.0  # what the wheel's arms pay


class SyntheticEnv(BanditEnv):
    """Contexts are a function of uniform draws, by default uniform between `low` and `high`.

    So n rounds drawn at once equal n drawn singly, and the truth can be integrated on Sobol
    points, which is far more precise than a random sample of the same size.
    """

    def sample_contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self._from_uniforms(rng.random((n, self.n_features)))

    def _from_uniforms(self, uniforms: np.ndarray) -> np.ndarray:
        return self.low + (self.high - self.low) * uniforms

    @cached_property
    def _population(self) -> Population:
        from scipy.stats import qmc

        if type(self).sample_contexts is not SyntheticEnv.sample_contexts:
            return super()._population
        power = _LOG2_FOR_AMOUNTS if self.action_range else _LOG2_TRUTH_POINTS
        require_cells(2**power, self.n_features, "the sample for the env's true values")
        points = qmc.Sobol(self.n_features, rng=self.problem_seed).random_base2(power)
        return equally_likely(self._from_uniforms(points))


def coin_flips(means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """0/1 rewards with these means."""
    return (rng.random((len(means), 1)) < means).astype(np.float64)


class LinearEnv(SyntheticEnv):
    """Mean rewards x·θ_a with Gaussian noise.

    Features are independent and uniform with variance 1, and θ_a is N(0, I / n_features).
    """

    def __init__(
        self, n_actions: int = 5, n_features: int = 10, *, noise: float = 1.0, problem_seed: int = 0
    ) -> None:
        reach = math.sqrt(3)
        super().__init__(
            n_actions, n_features, low=-reach, high=reach, noise=noise, problem_seed=problem_seed
        )
        require_cells(n_actions, n_features, "the env's coefficients")
        rng = np.random.default_rng([problem_seed, 0])
        self.coefficients = rng.standard_normal((n_actions, n_features)) / math.sqrt(n_features)

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        # Not BLAS, whose rounding depends on how many rows it is given.
        return np.einsum("nd,kd->nk", contexts, self.coefficients)


class LogisticEnv(LinearEnv):
    """0/1 rewards whose log-odds are `intercept` plus Linear-v0's means. -4.4 gives 2% ones."""

    def __init__(
        self,
        n_actions: int = 5,
        n_features: int = 10,
        *,
        intercept: float = 0.0,
        problem_seed: int = 0,
    ) -> None:
        super().__init__(n_actions, n_features, noise=0.0, problem_seed=problem_seed)
        self.intercept = real_number("intercept", intercept, -100, 100)

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-self.intercept - super().mean_rewards(contexts)))

    def sample_rewards(self, means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return coin_flips(means, rng)


class DriftEnv(LinearEnv):
    """Linear-v0, whose coefficients are drawn afresh for every `period` rounds.

    With `change="switch"` the new ones take over at once. With "slide" each period turns the old
    ones into the new along a quarter circle, so that the means keep their spread.
    """

    def __init__(
        self,
        n_actions: int = 5,
        n_features: int = 10,
        *,
        change: Literal["switch", "slide"] = "switch",
        period: int = 5000,
        noise: float = 1.0,
        problem_seed: int = 0,
    ) -> None:
        super().__init__(n_actions, n_features, noise=noise, problem_seed=problem_seed)
        if change not in ("switch", "slide"):
            raise ValueError(f"change must be 'switch' or 'slide', not {change!r}")
        self.change, self.period = change, whole_number("period", period, 1)

    def mean_rewards(self, contexts: np.ndarray, rounds: np.ndarray | int = 0) -> np.ndarray:
        contexts = np.asarray(contexts)
        periods, into = np.divmod(np.broadcast_to(rounds, len(contexts)), self.period)
        means = np.empty((len(contexts), self.n_actions))
        for period in np.unique(periods).tolist():
            rows = periods == period
            means[rows] = self._means_in(period, contexts[rows])
            if self.change == "slide":
                angle = into[rows, None] * (math.pi / 2 / self.period)
                coming = self._means_in(period + 1, contexts[rows])
                means[rows] = np.cos(angle) * means[rows] + np.sin(angle) * coming
        return means

    def _means_in(self, period: int, contexts: np.ndarray) -> np.ndarray:
        if period == 0:
            return super().mean_rewards(contexts)
        rng = np.random.default_rng([self.problem_seed, 2, period])
        coefficients = rng.standard_normal(self.coefficients.shape) / math.sqrt(self.n_features)
        return np.einsum("nd,kd->nk", contexts, coefficients)


class QuadraticEnv(SyntheticEnv):
    """X is uniform on [-2, 2]³, and the arms' means are x₁² and 2 - x₁², which no line fits."""

    def __init__(self, *, noise: float = 1.0, problem_seed: int = 0) -> None:
        super().__init__(2, 3, low=-2.0, high=2.0, noise=noise, problem_seed=problem_seed)

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        square = np.asarray(contexts)[:, 0] ** 2
        return np.column_stack([square, 2 - square])


class MarginEnv(SyntheticEnv):
    """Two arms whose gap |x₁|^(1/ν) has P(gap ≤ s) = s^ν. Arm 1 is the better where x₁ > 0.

    X is uniform on [-1, 1] in each feature. A larger `nu` leaves fewer close calls.
    """

    def __init__(
        self, *, nu: float = 1.0, n_features: int = 1, noise: float = 1.0, problem_seed: int = 0
    ) -> None:
        super().__init__(2, n_features, low=-1.0, high=1.0, noise=noise, problem_seed=problem_seed)
        self.nu = real_number("nu", nu, 0, strict=True)

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        first = np.asarray(contexts)[:, 0]
        half_gap = np.sign(first) * np.abs(first) ** (1 / self.nu) / 2
        return np.column_stack([-half_gap, half_gap])


class WheelEnv(SyntheticEnv):
    """The wheel bandit of Riquelme, Tucker and Snoek (2018).

    Contexts are uniform on the unit disc. Arm 0 pays 1.2 and the other four pay 1, except beyond
    radius `delta`, where the arm of the context's quadrant pays 50.
    """

    def __init__(self, *, delta: float = 0.95, noise: float = 0.01, problem_seed: int = 0) -> None:
        super().__init__(5, 2, low=-1.0, high=1.0, noise=noise, problem_seed=problem_seed)
        self.delta = real_number("delta", delta, 0, 1)

    def _from_uniforms(self, uniforms: np.ndarray) -> np.ndarray:
        radius, angle = np.sqrt(uniforms[:, 0]), 2 * np.pi * uniforms[:, 1]
        return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        x, y = np.asarray(contexts).T
        means = np.full((len(x), 5), _ORDINARY)
        means[:, 0] = _SAFE
        rim = np.flatnonzero(np.hypot(x, y) > self.delta)
        means[rim, 1 + 2 * (x[rim] < 0) + (y[rim] < 0)] = _JACKPOT
        return means


class MultiArmedEnv(BanditEnv):
    """Arms with no context. Rewards are 0/1, or Gaussian if `noise` is given.

    Without `means`, they are drawn uniformly from [0.1, 0.9], for five arms by default.
    """

    def __init__(
        self,
        n_actions: int | None = None,
        *,
        means: Sequence[float] | None = None,
        noise: float | None = None,
        problem_seed: int = 0,
    ) -> None:
        given = None if means is None else as_vector("means", means, n_actions)
        if n_actions is None:
            n_actions = 5 if given is None else len(given)
        super().__init__(n_actions, 1, noise=noise, problem_seed=problem_seed)
        self.observation_space = spaces.Box(0, 1, (1,))
        drawn = np.random.default_rng([problem_seed, 0]).uniform(0.1, 0.9, n_actions)
        self.means = drawn if given is None else given
        self._binary = noise is None
        if not np.isfinite(self.means).all():
            raise ValueError(f"means must be finite, not {means}")
        if self._binary and not ((self.means >= 0) & (self.means <= 1)).all():
            raise ValueError(f"0/1 rewards need means in [0, 1], not {means}; or else set noise")

    def sample_contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return np.zeros((n, 1))

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        return np.tile(self.means, (len(contexts), 1))

    def sample_rewards(self, means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return coin_flips(means, rng) if self._binary else super().sample_rewards(means, rng)

    @cached_property
    def _population(self) -> Population:
        return equally_likely(np.zeros((1, 1)))


# An entry point in text can name only a module's own attribute.
LinearVector = LinearEnv.vector
LogisticVector = LogisticEnv.vector
DriftVector = DriftEnv.vector
QuadraticVector = QuadraticEnv.vector
MarginVector = MarginEnv.vector
WheelVector = WheelEnv.vector
MultiArmedVector = MultiArmedEnv.vector
