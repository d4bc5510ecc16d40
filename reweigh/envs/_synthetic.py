"""What the built-in envs with continuous contexts share."""

from functools import cached_property

import numpy as np

from reweigh._support.validation import require_cells
from reweigh.envs._bandit_env import BanditEnv
from reweigh.envs._truth import Population, equally_likely

_LOG2_TRUTH_POINTS = 16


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
        require_cells(
            2**_LOG2_TRUTH_POINTS, self.n_features, "the sample for the env's true values"
        )
        points = qmc.Sobol(self.n_features, rng=self.problem_seed).random_base2(_LOG2_TRUTH_POINTS)
        return equally_likely(self._from_uniforms(points))


def coin_flips(means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """0/1 rewards with these means."""
    return (rng.random((len(means), 1)) < means).astype(np.float64)
