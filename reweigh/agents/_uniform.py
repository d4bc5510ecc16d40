import numpy as np

from reweigh._support.compiling import jitable
from reweigh.agents._compiled import CompiledAgent
from reweigh.agents._strategies import count_allowed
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
    share = 1 / count_allowed(allowed)
    for action in range(len(allowed)):
        out[action] = share * allowed[action]


@jitable
def _learn_nothing(
    state: np.ndarray, contexts: np.ndarray, actions: np.ndarray, rewards: np.ndarray
) -> None:
    pass


class Uniform(CompiledAgent):
    """Plays each allowed action equally often, as in an A/B test.

    Args:
        n_actions: The number of actions, K.

    Examples:
        >>> Uniform(3).probabilities([[0.0]], mask=[True, False, True]).tolist()
        [[0.5, 0.0, 0.5]]
    """

    _arithmetic = Arithmetic(_distribution, _learn_nothing)
    _uses_contexts = False
    _learns = False  # so it may be judged on its own log

    def __init__(self, n_actions: int) -> None:
        super().__init__(n_actions)
