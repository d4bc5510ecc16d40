import numpy as np

from reweigh._core.kernel import Arithmetic
from reweigh._support.compiling import jitable
from reweigh._support.validation import real_number
from reweigh.agents import _online_ridge as ridge
from reweigh.agents._best_chance import (
    FIRST,
    LOWER,
    REACH,
    SECOND,
    STEP,
    THIRD,
    UPPER,
    integrator,
    normal_log_cdf,
)
from reweigh.agents._compiled import RidgeAgent, learn_ridge, predict_all
from reweigh.agents._strategies import floor_settings, greedy_action, mix_uniform

_STEP = 0.25  # standard deviations


@jitable
def _gaussian_log_cdf(work: np.ndarray, arm: int, z: float) -> float:
    return normal_log_cdf((z - work[FIRST, arm]) * work[SECOND, arm])


_integrate = integrator(_gaussian_log_cdf)


@jitable
def gaussian_best_chances(work: np.ndarray, allowed: np.ndarray, out: np.ndarray) -> None:
    """For means in `work[FIRST]` and standard deviations in `work[SECOND]`."""
    # Centring and a least width keep every step above rounding error.
    top = work[FIRST, greedy_action(work[FIRST], allowed)]
    widest = work[SECOND, greedy_action(work[SECOND], allowed)]
    for arm in range(len(allowed)):
        mean, width = work[FIRST, arm] - top, max(work[SECOND, arm], 1e-9 * widest)
        work[FIRST, arm], work[SECOND, arm] = mean, 1 / width
        work[LOWER, arm], work[UPPER, arm] = mean - REACH * width, mean + REACH * width
        work[STEP, arm] = _STEP * width
    _integrate(work, allowed, out)


@jitable
def _noise_variance(models: np.ndarray) -> float:
    """Pooled over the actions. The prior is one residual the size of a typical reward."""
    last = models.shape[2] - 1
    residual, explained, rows = 0.0, 0.0, 0.0
    for action in range(len(models)):
        residual += models[action, last, last]
        rows += models[action, last + 1, last]
        for term in range(last):
            explained += models[action, last, term] * models[action, term, last] ** 2
    return (residual + (residual + explained) / rows) / (rows + 1) if residual > 0 else 1.0


@jitable
def _distribution(
    state: np.ndarray,
    settings: np.ndarray,
    t: int,
    context: np.ndarray,
    allowed: np.ndarray,
    out: np.ndarray,
    work: np.ndarray,
) -> None:
    floor, floor_decay, noise = settings[0], settings[1], settings[2]
    variance = noise**2 if noise > 0 else _noise_variance(state)
    predict_all(state, context, work[FIRST])
    for action in range(len(state)):
        spread = ridge.leverage(state[action], context, work[THIRD])
        work[SECOND, action] = np.sqrt(variance * spread)
    gaussian_best_chances(work, allowed, out)
    mix_uniform(allowed, floor * t**-floor_decay, out)


class ThompsonSampling(RidgeAgent):
    """Plays each action with its posterior probability of being best, under Bayesian linear models.

    The probabilities are integrated, not simulated. With `floor=0` they can fall so fast that the
    log says nothing of the other actions.

    Args:
        n_actions: The number of actions, K.
        floor: With `floor_decay`, the share floor·t^-floor_decay of each round that is uniform.
        floor_decay: How fast that share falls.
        penalty: Coefficients have the prior N(0, σ²/penalty).
        noise: The noise scale σ. By default it is estimated from the residuals.
    """

    _arithmetic = Arithmetic(_distribution, learn_ridge)

    def __init__(
        self,
        n_actions: int,
        *,
        floor: float = 1.0,
        floor_decay: float = 0.5,
        penalty: float = 1.0,
        noise: float | None = None,
    ) -> None:
        self.floor, self.floor_decay = floor_settings(floor, floor_decay)
        self.noise = None if noise is None else real_number("noise", noise, 0, strict=True)
        super().__init__(n_actions, penalty, self.floor, self.floor_decay, self.noise or 0.0)
