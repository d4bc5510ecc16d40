"""The model that needs no tuning: several, from a constant to a curve, blended by their errors."""

from collections.abc import Mapping
from dataclasses import asdict, fields

import numpy as np

from reweigh._support.blending import least_squares_blend
from reweigh._support.validation import LARGEST, refuse_rows
from reweigh.agents.models._basis import KernelBasis, raw_rows
from reweigh.agents.models._model import Forecast
from reweigh.agents.models._posterior import Posteriors
from reweigh.agents.models._staged import Experience, StagedModel
from reweigh.data.columns import Columns, Contexts, as_columns, as_contexts, select_columns

_MODELS = 6
_RECENT, _LATEST = 500, 1000  # the rounds that the last model remembers, and that it is judged on
_CHANGE = 8.0  # nats, by which it must improve the blend to be let in
_FIRMNESS = 10.0  # of the penalties on the shared level, and on the lines around it
_FEWEST_TO_FOCUS = 64  # rounds
_NEW_LEVELS = 0.2  # the rise in a feature's share of unknown texts at which it starts afresh


class KernelModel(StagedModel):
    """Three models for each action: a constant, a line, and a line with bumps. Two more add a
    constant or a line to a level that all actions share, which suits small effects. The last is a
    line through recent rounds, for when rewards drift.

    Each batch is predicted before it is learned from, and those errors set the weights. Rewards are
    held less the first one and over the first difference, so their units change nothing.
    """

    takes_gaps = True
    _basis_type: type[KernelBasis] = KernelBasis

    def __init__(self, n_actions: int, discount: float) -> None:
        super().__init__(n_actions, discount)
        self._names: tuple[str, ...] = ()
        self._forget()

    def read(self, contexts: Contexts) -> np.ndarray:
        raw = as_contexts(contexts)
        if self._names and isinstance(raw, Columns):
            raw = select_columns(self._names, raw)
        columns = as_columns(raw)
        self._require_width(len(columns.names), 2)
        refuse_rows(np.isinf(columns.matrix).any(axis=1), lambda _: "a context is infinite")
        return raw_rows(columns)

    def name_features(self, contexts: Contexts) -> None:
        """From the first rounds on, a frame's columns are found by name."""
        if not self._added and isinstance(raw := as_contexts(contexts), Columns):
            self._names = raw.names

    def forecast(self, rows: np.ndarray) -> Forecast:
        origin, unit = self._units
        if not unit:
            nothing = np.zeros((len(rows), self.n_actions))
            return Forecast(nothing, nothing + 1, nothing + origin, 0.0)
        each = self._forecasts(rows)
        each[1] **= 0.5
        centres, spreads = (each * self._weights[:, None, None]).sum(axis=1)
        means, noise = origin + unit * centres, float(unit * self._noise)
        return Forecast(unit * centres, noise * spreads, means, noise, self._evenness)

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._forget()
        self._names = tuple(map(str, state.get("names", ())))
        super().set_state(state)

    def _forget(self) -> None:
        self._units = np.zeros(2)  # a reward, and a difference between two
        # Products of the models' errors and of 1: over all rounds, and over the latest.
        self._errors = np.zeros((2, _MODELS + 1, _MODELS + 1))
        self._totals = np.zeros(3)  # of 1, the reward and its square

    def _parts(self, design: np.ndarray) -> list[tuple[Posteriors, list[int], np.ndarray | float]]:
        """The models, as posteriors cut to some widths, with the level that they depart from."""
        widths = self._basis.widths
        return [
            (self._lasting, widths, self._priors[0][0]),
            (self._effects, widths[:2], (design * self._level).sum(axis=1)),
            (self._recent, widths[1:2], self._priors[1][0]),
        ]

    def _forecasts(self, rows: np.ndarray) -> np.ndarray:
        """Each model's means and leverages, with shape (2, models, rows, K)."""
        design, each = self._basis.design(rows), []
        for posteriors, widths, level in self._parts(design):
            each.append(posteriors.forecast(design, widths))
            each[-1][0] += np.reshape(level, (-1, 1))
        return np.concatenate(each, axis=1)

    def _judge(self, rounds: Experience) -> None:
        design = self._basis.design(rounds.rows)
        played = np.vstack(
            [
                posteriors.played_means(design, rounds.actions, widths) + level
                for posteriors, widths, level in self._parts(design)
            ]
        )
        terms = np.vstack([played - self._scaled(rounds.rewards), np.ones(len(rounds.rows))])
        memory = min(2 * self.rounds + 20, 1 / max(1 - self.discount, 1e-9))
        self._errors[0] *= np.exp(-len(rounds.rows) / memory)
        self._errors[1] *= np.exp(-len(rounds.rows) / min(memory, _LATEST))
        self._errors += terms @ terms.T

    def _is_outdated(self, rounds: Experience) -> bool:
        return bool((self._basis.unknown_share(rounds.rows) > self._unknown + _NEW_LEVELS).any())

    def _refit(self, rounds: Experience) -> None:
        if not self.rounds:
            self._units[0] = rounds.rewards[0]
        self._start(self._fitted_basis(rounds.rows))
        self._absorb(rounds)
        if len(rounds.rows) >= _FEWEST_TO_FOCUS:
            self._start(self._basis.focused(self._lasting.coefficients()))
            self._absorb(rounds)
        self._unknown = self._basis.unknown_share(rounds.rows)

    def _fitted_basis(self, rows: np.ndarray) -> KernelBasis:
        return KernelBasis.fit(rows)

    def _start(self, basis: KernelBasis) -> None:
        self._basis, penalty, linear = basis, basis.penalty(), basis.widths[1]
        self._lasting = Posteriors(self.n_actions, penalty)
        self._recent = Posteriors(self.n_actions, penalty[:linear, :linear])
        self._totals = np.zeros(3)

    def _absorb(self, rounds: Experience) -> None:
        design, rewards = self._basis.design(rounds.rows), self._scaled(rounds.rewards)
        self._lasting.add(design, rounds.actions, rewards, self.discount)
        forgetting = min(self.discount, 1 - 1 / _RECENT)
        self._recent.add(design[:, : self._basis.widths[1]], rounds.actions, rewards, forgetting)
        self._totals += len(rewards), rewards.sum(), rewards @ rewards
        self._solve()

    def _solve(self) -> None:
        self._priors = [_overall_mean(each) for each in (self._lasting, self._recent)]
        self._level = self._lasting.pooled(self._priors[0], _FIRMNESS)
        self._effects = self._lasting.narrowed(self._basis.widths[1], self._level, _FIRMNESS)
        for posteriors, prior in zip((self._lasting, self._recent), self._priors, strict=True):
            posteriors.solve(prior)
        count, total, squares = self._totals
        variance = max(squares / count - (total / count) ** 2, 1e-12)
        origin, unit = self._units
        self._evenness = abs(origin / (unit or 1) + total / count) / np.sqrt(variance)
        lasting, everyone = np.arange(_MODELS) < _MODELS - 1, np.ones(_MODELS, dtype=bool)
        self._weights, noise = _blend(self._errors[0], lasting, variance)
        before = _blend(self._errors[1], lasting, variance)[1]
        weights, after = _blend(self._errors[1], everyone, variance)
        if self._errors[1, -1, -1] * np.log(before / after) > _CHANGE:
            self._weights, noise = weights, after
        self._noise = noise

    def _scaled(self, rewards: np.ndarray) -> np.ndarray:
        departures = rewards - self._units[0]
        if not self._units[1] and departures.any():
            # In a smaller unit, the squares of later rewards could overflow.
            self._units[1] = max(abs(departures[departures != 0][0]), 1 / LARGEST)
        return departures / (self._units[1] or 1)

    def _fitted_state(self) -> dict[str, np.ndarray]:
        state = asdict(self._basis) | {"names": np.array(self._names, dtype=str)}
        for name, sums in (("lasting", self._lasting), ("recent", self._recent)):
            state |= {f"{name}_grams": sums.grams, f"{name}_moments": sums.moments}
        rest = self._units, self._errors, self._totals, self._unknown
        return state | dict(zip(("units", "errors", "totals", "unknown"), rest, strict=True))

    def _restore(self, state: Mapping[str, np.ndarray]) -> None:
        self._start(self._basis_type(*(state[field.name] for field in fields(self._basis_type))))
        for name, sums in (("lasting", self._lasting), ("recent", self._recent)):
            sums.grams[:], sums.moments[:] = state[f"{name}_grams"], state[f"{name}_moments"]
        self._units, self._errors, self._totals, self._unknown = (
            state[name] for name in ("units", "errors", "totals", "unknown")
        )
        self._solve()


def _overall_mean(posteriors: Posteriors) -> np.ndarray:
    """As coefficients. Where an action has not been tried, it is expected to pay this."""
    coefficients = np.zeros(posteriors.moments.shape[1])
    coefficients[0] = posteriors.moments[:, 0].sum() / posteriors.grams[:, 0, 0].sum()
    return coefficients


def _blend(errors: np.ndarray, among: np.ndarray, variance: float) -> tuple[np.ndarray, float]:
    """The best weights, and the deviation of the errors that they leave."""
    products, weights = errors[:-1, :-1][among][:, among], np.zeros(len(among))
    weights[among] = least_squares_blend(products + variance * np.eye(len(products)))
    squared = weights[among] @ products @ weights[among]
    return weights, float(np.sqrt((squared + variance) / (errors[-1, -1] + 1)))
