import numpy as np

from reweigh._support.compiling import jitable
from reweigh._support.validation import real_number
from reweigh.agents._best_chance import FIRST
from reweigh.agents._compiled import learn_ridge, predict_all
from reweigh.agents._explorer import Explorer, ModelName
from reweigh.agents._strategies import epsilon_greedy
from reweigh.data.kernel import Arithmetic
from reweigh.protocols import RewardModel


@jitable
def _explore(
    settings: np.ndarray,
    t: int,
    noise: float,
    allowed: np.ndarray,
    out: np.ndarray,
    work: np.ndarray,
) -> None:
    epsilon_greedy(work[FIRST], allowed, settings[1] * t ** -settings[0], out)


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
    _explore(settings, t, 0.0, allowed, out, work)


class EpsilonGreedy(Explorer):
    """Plays the action with the highest predicted reward, except with probability ε_t.

    ε_t = min(t^-β, (K-1)/K), where t is 1 plus the rounds learned from and K counts the allowed
    actions. Each other action gets ε_t/(K-1). Ties go to the lowest index.

    Args:
        n_actions: The number of actions, K.
        beta: How fast exploration decays.
        epsilon: A constant to use in place of t^-β.
        penalty: The penalty of a linear model, on the intercept too.
        model: "ridge"; "logistic", for rewards in [0, 1]; or "kernel", which takes raw features.
        discount: Each round multiplies the weights of earlier ones by this, such as 0.999.
        regressor: A scikit-learn regressor to use in place of `model`. Each action has a copy,
            which is refitted whenever its data has grown by a tenth.
        seed: Goes to a regressor that has no `random_state`.

    Examples:
        >>> agent = EpsilonGreedy(2)
        >>> agent.update([[1.0]] * 7, [1] * 7, [1.0] * 7)
        >>> agent.update([[1.0]] * 56, [0] * 56, [0.0] * 56)
        >>> agent.probabilities([[1.0]]).round(2).tolist()
        [[0.25, 0.75]]
    """

    _arithmetic = Arithmetic(_distribution, learn_ridge)
    _explore = staticmethod(_explore)
    _shown_if_set = "epsilon", "model", "discount"

    def __init__(
        self,
        n_actions: int,
        *,
        beta: float = 1 / 3,
        epsilon: float | None = None,
        penalty: float = 1.0,
        model: ModelName = "ridge",
        discount: float = 1.0,
        regressor: RewardModel | None = None,
        seed: int = 0,
    ) -> None:
        self.beta = real_number("beta", beta, 0)
        self.epsilon = None if epsilon is None else real_number("epsilon", epsilon, 0, 1)
        schedule = (self.beta, 1.0) if self.epsilon is None else (0.0, self.epsilon)
        super().__init__(n_actions, penalty, *schedule)
        self._use(model, discount, regressor, seed)
