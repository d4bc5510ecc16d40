from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from reweigh._core.columns import Contexts
from reweigh._core.kernel import Arithmetic
from reweigh._core.protocols import (
    RewardModel,
)
from reweigh._support.compiling import jitable
from reweigh._support.validation import as_mask, real_number, whole_number
from reweigh.agents._compiled import RidgeAgent, find_fault, learn_ridge, predict_all
from reweigh.agents._regressors import RegressorPerAction
from reweigh.agents._strategies import epsilon_greedy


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
    predict_all(state, context, work[0])
    epsilon_greedy(work[0], allowed, t ** -settings[0], out)


class EpsilonGreedy(RidgeAgent):
    """Plays the action with the highest predicted reward, except with probability ε_t.

    ε_t = min(t^-β, (K-1)/K), where t is 1 plus the rounds learned from and K counts the allowed
    actions. Each other action gets ε_t/(K-1). Ties go to the lowest index.

    Args:
        n_actions: The number of actions, K.
        beta: How fast exploration decays.
        penalty: The ridge penalty, on the intercept too.
        regressor: A scikit-learn regressor to use in place of online ridge. Each action has a
            copy, which is refitted whenever its data has grown by a tenth.
        seed: Goes to a regressor that has no `random_state`.

    Examples:
        >>> agent = EpsilonGreedy(2)
        >>> agent.update([[1.0]] * 7, [1] * 7, [1.0] * 7)
        >>> agent.update([[1.0]] * 56, [0] * 56, [0.0] * 56)
        >>> agent.probabilities([[1.0]]).round(2).tolist()
        [[0.25, 0.75]]
    """

    _arithmetic = Arithmetic(_distribution, learn_ridge)

    def __init__(
        self,
        n_actions: int,
        *,
        beta: float = 1 / 3,
        penalty: float = 1.0,
        regressor: RewardModel | None = None,
        seed: int = 0,
    ) -> None:
        self.beta = real_number("beta", beta, 0)
        super().__init__(n_actions, penalty, self.beta)
        self.regressor, self.seed = regressor, whole_number("seed", seed)
        self._models = None if regressor is None else RegressorPerAction(regressor, n_actions, seed)
        self._runs_compiled = regressor is None

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        if self._models is None:
            return super().probabilities(contexts, mask)
        values = self._models.predict(self._features(contexts))
        masks = as_mask(self._all_allowed[0] if mask is None else mask, *values.shape)
        assert masks is not None
        out = np.empty(values.shape)
        for row, allowed in enumerate(masks):
            epsilon_greedy(values[row], allowed, (self._rounds + 1) ** -self.beta, out[row])
        return out

    def update(
        self,
        contexts: Contexts,
        actions: ArrayLike,
        rewards: ArrayLike,
        propensities: ArrayLike | None = None,
    ) -> None:
        if self._models is None:
            super().update(contexts, actions, rewards)
            return
        features, played, paid = self._batch(contexts, actions, rewards)
        # Whether a context may have missing values is the regressor's to say.
        fault, row = find_fault(self.n_actions, features[:, :0], played, paid, *self._reward_range)
        if fault:
            raise self._refusal(fault, row, (features, played, paid)[fault - 1][row])
        self._models.add(features, played.astype(int), paid)
        self._rounds += len(played)

    def get_state(self) -> dict[str, np.ndarray]:
        return super().get_state() | ({} if self._models is None else self._models.get_state())

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        if self._models is not None:
            self._models.set_state(state)
