"""An agent as a way to explore over a reward model."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.compiling import compile_for
from reweigh._support.validation import (
    LARGEST,
    as_mask,
    real_number,
    refuse_rows,
    require_probabilities,
    whole_number,
)
from reweigh.agents._best_chance import FIRST, SECOND
from reweigh.agents._compiled import RidgeAgent, find_fault
from reweigh.agents.models._model import Forecast, OnlineModel
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Contexts
from reweigh.data.kernel import Kernel
from reweigh.data.offers import GivenCandidates, OfferNames, with_offers
from reweigh.protocols import RewardModel

if TYPE_CHECKING:
    from reweigh.agents.models._candidates import CandidateModel

_PAIRS_AT_ONCE = 4096
ModelName: TypeAlias = Literal["ridge", "logistic", "kernel"]


class Explorer(RidgeAgent):
    """Over plain ridge it is compiled whole. Any other model's forecast is handed to `_explore`.

    That is a `jitable` function of (settings, t, noise, allowed, out, work), which fills `out` with
    g_t from the values in `work[FIRST]` and their deviations in `work[SECOND]`.
    """

    _explore: ClassVar[staticmethod]
    _needs_deviations = False
    _model: OnlineModel | None = None
    _paired: "CandidateModel | None" = None  # in its place, once it has learned from candidates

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
            self.reward_range = self._model.reward_range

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

    @property
    def takes_candidates(self) -> bool:
        """Whether it may be given candidates: it has learned from those, or from nothing yet."""
        fresh = not self._rounds and self.regressor is None and self.model != "logistic"
        return fresh or self._paired is not None

    def _candidate_model(self) -> "CandidateModel":
        """The model so far, or an empty one that is not yet kept."""
        if not self.takes_candidates:
            raise ValueError(
                f"{self!r} has a model for each action, so it cannot take candidates. That needs a "
                "new agent, whose model is 'ridge' or 'kernel'"
            )
        return self._paired or self._new_candidate_model()

    def _new_candidate_model(self) -> "CandidateModel":
        from reweigh.agents.models._candidates import CandidateModel

        return CandidateModel(self.discount, self.model == "kernel")

    def _kernel(self) -> Kernel | None:
        return None if self._paired else super()._kernel()

    def _steady_for(self) -> int:
        model = self._paired or self._model
        # A subclass's own methods may change its choices at any update.
        return model.steady_for if model and "_explore" in vars(type(self)) else 1

    def _settings_for(self, forecast: Forecast) -> np.ndarray:
        return self._settings

    def _values(self, forecast: Forecast) -> tuple[np.ndarray, np.ndarray]:
        """What to explore by, and its deviations."""
        return forecast.means, forecast.deviations

    def probabilities(
        self,
        contexts: Contexts,
        mask: ArrayLike | None = None,
        candidates: GivenCandidates | None = None,
    ) -> np.ndarray:
        """Give the present g_t. Calling this changes nothing.

        Args:
            contexts: A row for each round.
            mask: Which actions each row allows, with shape (n, K) or (K,).
            candidates: The actions on offer, in any form that `Policy.predict` takes. One model
                then serves them all, and they may be any number, whatever `n_actions` is.

        Returns:
            An (n, K) matrix of distributions, or one with a column for each candidate.
        """
        if candidates is not None or self._paired:
            return self._among(*self._offers(contexts, candidates), mask)
        if self._model is None:
            return super().probabilities(contexts, mask)
        rows = self._model.read(self._flat(contexts))
        self._require_sound(rows, np.zeros(len(rows)), np.zeros(len(rows)))
        require_probabilities(len(rows), self.n_actions)
        forecast, allowed = self._model.forecast(rows), as_mask(mask, len(rows), self.n_actions)
        return self._explored(
            forecast, self._model.rounds, self._all_allowed if allowed is None else allowed
        )

    def update(
        self,
        contexts: Contexts,
        actions: ArrayLike,
        rewards: ArrayLike,
        propensities: ArrayLike | None = None,
        candidates: GivenCandidates | None = None,
    ) -> None:
        """Learn from a batch of rounds.

        Args:
            contexts: A row for each round.
            actions: The index of each played action, or its place among the candidates.
            rewards: What each round paid.
            propensities: Not used.
            candidates: Those that `probabilities` was given.
        """
        if candidates is not None or self._paired:
            self._learn_among(*self._offers(contexts, candidates), actions, rewards)
            return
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
        model = self._paired or self._model
        return super().get_state() | ({} if model is None else model.get_state())

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        paired = self._new_candidate_model() if "alike" in state else None
        if (model := paired or self._new_model()) is not None:
            try:
                model.set_state(state)
                if model.get_state().keys() - state.keys() or "state" in state:
                    raise KeyError("state")
            except (KeyError, ValueError) as error:
                raise ValueError(f"this state does not belong to {self!r}") from error
        super().set_state(state)
        self._model, self._paired = self._new_model() if paired else model, paired

    def _explored(self, forecast: Forecast, rounds: int, allowed: np.ndarray) -> np.ndarray:
        out, values = np.empty(forecast.means.shape), np.array(self._values(forecast))
        settings = self._settings_for(forecast)
        _rows_kernel(self._explore)(settings, rounds + 1, forecast.noise, values, allowed, out)
        return out

    def _offers(
        self, contexts: Contexts, given: GivenCandidates | None
    ) -> tuple[Contexts, Candidates]:
        contexts, offers = with_offers(contexts, given, OfferNames())
        if offers is None:
            raise ValueError(f"{self!r} has learned from candidates, so it must be given some")
        return contexts, offers

    def _among(self, contexts: Contexts, offers: Candidates, mask: ArrayLike | None) -> np.ndarray:
        model, offers = self._candidate_model(), offers.within(as_mask(mask, *offers.shape))
        rounds, places = np.nonzero(offers.mask)
        spread, forecast = np.ones((3, *offers.shape)), None
        for own in np.array_split(np.arange(len(rounds)), len(rounds) // _PAIRS_AT_ONCE + 1):
            forecast = model.forecast(
                model.read(model.pairs(contexts, offers, rounds[own], places[own]))
            )
            spread[:, rounds[own], places[own]] = np.array(forecast[:3])[..., 0]
        assert forecast is not None
        forecast = forecast._replace(centres=spread[0], deviations=spread[1], means=spread[2])
        return self._explored(forecast, model.rounds, offers.mask)

    def _learn_among(
        self, contexts: Contexts, offers: Candidates, actions: ArrayLike, rewards: ArrayLike
    ) -> None:
        model, (_, places, paid) = (
            self._candidate_model(),
            self._batch(offers.rows, actions, rewards),
        )
        offered = (places[:, None] == np.arange(offers.shape[1])) & offers.mask
        refuse_rows(~offered.any(axis=1), lambda row: f"no candidate is in place {places[row]:g}")
        refuse_rows(
            ~(np.abs(paid) <= LARGEST),
            lambda row: f"the reward {paid[row]} is not finite, or is beyond ±{LARGEST:g}",
        )
        pairs = model.pairs(contexts, offers, np.arange(len(offers)), places.astype(int))
        rows = model.read(pairs)
        model.name_features(pairs)
        model.add(rows, np.zeros(len(rows), dtype=int), paid)
        self._paired, self._rounds = model, self._rounds + len(rows)

    def _require_sound(self, rows: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        assert self._model is not None
        checked = rows[:, :0].copy() if self._model.takes_gaps else rows
        fault, row = find_fault(self.n_actions, checked, actions, rewards, *self.reward_range)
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
