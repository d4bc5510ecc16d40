"""An agent as a way to explore over a reward model."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from reweigh._core.columns import Contexts
from reweigh._core.protocols import RewardModel
from reweigh._support.compiling import compile_for
from reweigh._support.validation import as_mask, real_number, whole_number
from reweigh.agents._best_chance import FIRST, SECOND
from reweigh.agents._compiled import RidgeAgent, find_fault
from reweigh.agents.models._model import Forecast, OnlineModel

ModelName: TypeAlias = Literal["ridge", "logistic", "kernel"]


class Explorer(RidgeAgent):
    """Over plain ridge it is compiled whole. Any other model's forecast is handed to `_explore`.

    That is a `jitable` function of (settings, t, noise, allowed, out, work), which fills `out` with
    g_t from the values in `work[FIRST]` and their deviations in `work[SECOND]`.
    """

    _explore: ClassVar[staticmethod]
    _needs_deviations = False
    _model: OnlineModel | None = None

    def _use(
        self, model: ModelName, discount: float, regressor: RewardModel | None, seed: int
    ) -> None:
        if model not in ("ridge", "logistic", "kernel"):
            raise ValueError(
                f"model must be 'ridge', 'logistic' or 'kernel', not {model!r}. "
                "A scikit-learn regressor goes in `regressor`"
            )
        if not real_number("discount", discount, 0, 1):
            raise ValueError("discount must be above 0, and is usually near 1, such as 0.999")
        self.model, self.discount = model, float(discount)
        self.regressor, self.seed = regressor, whole_number("seed", seed)
        self._model = self._new_model()
        self._runs_compiled = self._model is None
        if self._model is not None:
            self._reward_range = self._model.reward_range

    def _new_model(self) -> OnlineModel | None:
        plain = self.model == "ridge" and self.discount == 1
        if self.regressor is not None:
            from reweigh.agents.models._regressors import RegressorPerAction

            if not plain:
                raise ValueError("a regressor takes the place of `model`, and has no `discount`")
            return RegressorPerAction(
                self.regressor, self.n_actions, self.seed, self._needs_deviations
            )
        if plain:
            return None
        from reweigh.agents.models._kernel import KernelModel
        from reweigh.agents.models._linear import OnlineLogistic, OnlineRidge

        if self.model == "kernel":
            return KernelModel(self.n_actions, self.discount)
        kind = OnlineRidge if self.model == "ridge" else OnlineLogistic
        return kind(self.n_actions, self.discount, self.penalty)

    def _steady_for(self) -> int:
        # A subclass's own methods may change its choices at any update.
        return self._model.steady_for if self._model and "_explore" in vars(type(self)) else 1

    def _settings_for(self, forecast: Forecast) -> np.ndarray:
        return self._settings

    def _values(self, forecast: Forecast) -> tuple[np.ndarray, np.ndarray]:
        """What to explore by, and its deviations."""
        return forecast.means, forecast.deviations

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        if self._model is None:
            return super().probabilities(contexts, mask)
        rows = self._model.read(self._flat(contexts))
        self._require_sound(rows, np.zeros(len(rows)), np.zeros(len(rows)))
        forecast, allowed = self._model.forecast(rows), as_mask(mask, len(rows), self.n_actions)
        out = np.empty((len(rows), self.n_actions))
        _rows_kernel(self._explore)(
            self._settings_for(forecast),
            self._model.rounds + 1,
            forecast.noise,
            np.array(self._values(forecast)),
            self._all_allowed if allowed is None else allowed,
            out,
        )
        return out

    def update(
        self,
        contexts: Contexts,
        actions: ArrayLike,
        rewards: ArrayLike,
        propensities: ArrayLike | None = None,
    ) -> None:
        if self._model is None:
            super().update(contexts, actions, rewards)
            return
        contexts = self._flat(contexts)
        rows, played, paid = self._batch(self._model.read(contexts), actions, rewards)
        self._require_sound(rows, played, paid)
        self._model.name_features(contexts)
        self._model.add(rows, played.astype(int), paid)
        self._rounds += len(played)

    def get_state(self) -> dict[str, np.ndarray]:
        return super().get_state() | ({} if self._model is None else self._model.get_state())

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        if (model := self._new_model()) is not None:
            try:
                model.set_state(state)
                if model.get_state().keys() - state.keys() or "state" in state:
                    raise KeyError("state")
            except (KeyError, ValueError) as error:
                raise ValueError(f"this state does not belong to {self!r}") from error
        super().set_state(state)
        self._model = model

    def _require_sound(self, rows: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        assert self._model is not None
        checked = rows[:, :0].copy() if self._model.takes_gaps else rows
        fault, row = find_fault(self.n_actions, checked, actions, rewards, *self._reward_range)
        if fault:
            raise self._refusal(fault, row, (rows, actions, rewards)[fault - 1][row])


@cache
def _rows_kernel(explore: Callable[..., None]) -> Callable[..., None]:
    def explore_rows(
        settings: np.ndarray,
        t: int,
        noise: float,
        values: np.ndarray,
        masks: np.ndarray,
        out: np.ndarray,
    ) -> None:
        work = np.empty((8, out.shape[1]))
        for row in range(len(out)):
            for action in range(out.shape[1]):
                work[FIRST, action], work[SECOND, action] = (
                    values[0, row, action],
                    values[1, row, action],
                )
            explore(settings, t, noise, masks[min(row, len(masks) - 1)], out[row], work)

    return compile_for(explore, explore_rows)
