from typing import Literal

import numpy as np

from reweigh._support.compiling import jitable
from reweigh._support.validation import real_number
from reweigh.agents._best_chance import FIRST
from reweigh.agents._compiled import learn_ridge, noise_variance, predict_all
from reweigh.agents._explorer import Explorer, ModelName
from reweigh.agents._strategies import count_allowed, floor_settings, inverse_gaps, mix_uniform
from reweigh.data.kernel import Arithmetic
from reweigh.protocols import RewardModel

_AUTO_RATE = 4.0


@jitable
def explore_by_gaps(
    settings: np.ndarray,
    t: int,
    noise: float,
    allowed: np.ndarray,
    out: np.ndarray,
    work: np.ndarray,
) -> None:
    gamma, floor, floor_decay, scales_itself = settings[0], settings[1], settings[2], settings[3]
    if scales_itself:
        gamma = gamma * np.sqrt(count_allowed(allowed)) / noise if noise > 0 else 0.0
    inverse_gaps(work[FIRST], allowed, gamma * np.sqrt(t), out)
    mix_uniform(allowed, min(floor * t**-floor_decay, 1.0), out)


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
    predict_all(state, context, work[FIRST])
    noise = np.sqrt(noise_variance(state)) if settings[3] else 0.0
    explore_by_gaps(settings, t, noise, allowed, out, work)


class SquareCB(Explorer):
    """Inverse gap weighting (Foster and Rakhlin, 2020) over a reward model.

    Args:
        n_actions: The number of actions, K.
        gamma: An action predicted to pay Δ less than the best gets 1 / (K + gamma·√t·Δ), so this
            is in units of one over the reward. "auto" is 4·√K over the residuals' deviation.
        floor: With `floor_decay`, the share floor·t^-floor_decay of each round that is uniform.
        floor_decay: How fast that share falls.
        penalty: The penalty of a linear model, on the intercept too.
        model: "ridge"; "logistic", for rewards in [0, 1]; or "kernel", which takes raw features.
        discount: Each round multiplies the weights of earlier ones by this, such as 0.999.
        regressor: A scikit-learn regressor to use in place of `model`. Each action has a copy,
            which is refitted whenever its data has grown by a tenth.
        seed: Goes to a regressor that has no `random_state`.
    """

    _arithmetic = Arithmetic(_distribution, learn_ridge)
    _explore = staticmethod(explore_by_gaps)
    _shown_if_set = "model", "discount", "regressor", "seed"

    def __init__(
        self,
        n_actions: int,
        *,
        gamma: float | Literal["auto"] = 1.0,
        floor: float = 0.0,
        floor_decay: float = 0.5,
        penalty: float = 1.0,
        model: ModelName = "ridge",
        discount: float = 1.0,
        regressor: RewardModel | None = None,
        seed: int = 0,
    ) -> None:
        rate = _AUTO_RATE if gamma == "auto" else real_number("gamma, unless 'auto',", gamma, 0)
        self.gamma = gamma if gamma == "auto" else rate
        self.floor, self.floor_decay = floor_settings(floor, floor_decay)
        super().__init__(n_actions, penalty, rate, self.floor, self.floor_decay, gamma == "auto")
        self._use(model, discount, regressor, seed)
