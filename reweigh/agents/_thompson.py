import numpy as np

from reweigh._support.compiling import jitable
from reweigh._support.validation import real_number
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
from reweigh.agents._compiled import learn_ridge, noise_variance, predict_all
from reweigh.agents._explorer import Explorer, ModelName
from reweigh.agents._strategies import floor_settings, greedy_action, mix_uniform
from reweigh.agents.models import _online_ridge as ridge
from reweigh.agents.models._model import Forecast
from reweigh.data.kernel import Arithmetic
from reweigh.protocols import RewardModel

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
def _explore(
    settings: np.ndarray,
    t: int,
    noise: float,
    allowed: np.ndarray,
    out: np.ndarray,
    work: np.ndarray,
) -> None:
    gaussian_best_chances(work, allowed, out)
    mix_uniform(allowed, settings[0] * t ** -settings[1], out)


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
    variance = settings[2] ** 2 if settings[2] > 0 else noise_variance(state)
    variance = variance if variance > 0 else 1.0
    predict_all(state, context, work[FIRST])
    for action in range(len(state)):
        spread = ridge.leverage(state[action], context, work[THIRD])
        work[SECOND, action] = np.sqrt(variance * spread)
    _explore(settings, t, 0.0, allowed, out, work)


class ThompsonSampling(Explorer):
    """Plays each action with its posterior probability of being best, under a Bayesian model.

    The probabilities are integrated, not simulated. With `floor=0` they can fall so fast that the
    log says nothing of the other actions.

    Args:
        n_actions: The number of actions, K.
        floor: With `floor_decay`, the share floor·t^-floor_decay of each round that is uniform.
        floor_decay: How fast that share falls.
        penalty: Coefficients have the prior N(0, σ²/penalty).
        noise: The noise scale σ of plain ridge. By default it is estimated from the residuals.
        model: "ridge"; "logistic", for rewards in [0, 1]; or "kernel", which takes raw features.
        discount: Each round multiplies the weights of earlier ones by this, such as 0.999.
        regressor: A scikit-learn regressor to use in place of `model`. Each action has a copy,
            which is refitted whenever its data has grown by a tenth. Its `predict` must take
            `return_std`.
        seed: Goes to a regressor that has no `random_state`.
    """

    _arithmetic = Arithmetic(_distribution, learn_ridge)
    _explore = staticmethod(_explore)
    _needs_deviations = True
    _shown_if_set = "model", "discount", "regressor", "seed"

    def __init__(
        self,
        n_actions: int,
        *,
        floor: float = 1.0,
        floor_decay: float = 0.5,
        penalty: float = 1.0,
        noise: float | None = None,
        model: ModelName = "ridge",
        discount: float = 1.0,
        regressor: RewardModel | None = None,
        seed: int = 0,
    ) -> None:
        self.floor, self.floor_decay = floor_settings(floor, floor_decay)
        self.noise = None if noise is None else real_number("noise", noise, 0, strict=True)
        super().__init__(n_actions, penalty, self.floor, self.floor_decay, self.noise or 0.0)
        self._use(model, discount, regressor, seed)
        if self.noise is not None and self._model is not None:
            raise ValueError("noise is a setting of plain ridge: the other models find their own")

    def _values(self, forecast: Forecast) -> tuple[np.ndarray, np.ndarray]:
        return forecast.centres, forecast.deviations
