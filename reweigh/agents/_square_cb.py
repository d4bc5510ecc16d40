import numpy as np

from reweigh._core.kernel import Arithmetic
from reweigh._support.compiling import jitable
from reweigh._support.validation import real_number
from reweigh.agents._compiled import RidgeAgent, learn_ridge, predict_all
from reweigh.agents._strategies import floor_settings, inverse_gaps, mix_uniform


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
    gamma, floor, floor_decay = settings[0], settings[1], settings[2]
    predict_all(state, context, work[0])
    inverse_gaps(work[0], allowed, gamma * np.sqrt(t), out)
    mix_uniform(allowed, floor * t**-floor_decay, out)


class SquareCB(RidgeAgent):
    """Inverse gap weighting (Foster and Rakhlin, 2020) over online ridge.

    Args:
        n_actions: The number of actions, K.
        gamma: An action predicted to pay Δ less than the best gets 1 / (K + gamma·√t·Δ), so this
            is in units of one over the reward.
        floor: With `floor_decay`, the share floor·t^-floor_decay of each round that is uniform.
        floor_decay: How fast that share falls.
        penalty: The ridge penalty, on the intercept too.
    """

    _arithmetic = Arithmetic(_distribution, learn_ridge)

    def __init__(
        self,
        n_actions: int,
        *,
        gamma: float = 1.0,
        floor: float = 0.0,
        floor_decay: float = 0.5,
        penalty: float = 1.0,
    ) -> None:
        self.gamma = real_number("gamma", gamma, 0)
        self.floor, self.floor_decay = floor_settings(floor, floor_decay)
        super().__init__(n_actions, penalty, self.gamma, self.floor, self.floor_decay)
