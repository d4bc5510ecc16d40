import numpy as np

from reweigh._support.compiling import jitable
from reweigh._support.validation import real_number
from reweigh.agents._compiled import RidgeAgent, learn_ridge, predict_all
from reweigh.agents._strategies import epsilon_greedy, floor_settings, mix_uniform
from reweigh.agents.models import _online_ridge as ridge
from reweigh.data.kernel import Arithmetic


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
    alpha, floor, floor_decay = settings[0], settings[1], settings[2]
    bounds = work[0]
    predict_all(state, context, bounds)
    for action in range(len(state)):
        bounds[action] += alpha * np.sqrt(ridge.leverage(state[action], context, work[1]))
    epsilon_greedy(bounds, allowed, 0.0, out)
    mix_uniform(allowed, floor * t**-floor_decay, out)


class LinUCB(RidgeAgent):
    """Plays the highest ridge prediction plus `alpha` standard errors (Li et al., 2010).

    That rule is deterministic, so with `floor=0` the log says nothing of the other actions.

    Args:
        n_actions: The number of actions, K.
        alpha: How many standard errors to add, for noise of variance 1.
        floor: With `floor_decay`, the share floor·t^-floor_decay of each round that is uniform.
        floor_decay: How fast that share falls.
        penalty: The ridge penalty, on the intercept too.
    """

    _arithmetic = Arithmetic(_distribution, learn_ridge)

    def __init__(
        self,
        n_actions: int,
        *,
        alpha: float = 1.0,
        floor: float = 1.0,
        floor_decay: float = 1 / 3,
        penalty: float = 1.0,
    ) -> None:
        self.alpha = real_number("alpha", alpha, 0)
        self.floor, self.floor_decay = floor_settings(floor, floor_decay)
        super().__init__(n_actions, penalty, self.alpha, self.floor, self.floor_decay)
