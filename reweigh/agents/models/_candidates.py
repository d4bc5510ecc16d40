"""One model for all the actions, of a context and a candidate's features together."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from reweigh._support.labels import label_text
from reweigh.agents.models._basis import KernelBasis
from reweigh.agents.models._kernel import KernelModel
from reweigh.agents.models._model import Forecast
from reweigh.agents.models._staged import Experience
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Columns, Contexts, as_columns, select_columns

_OWN, _LABEL = "candidates.", "candidates.(action)"
_MOST_PRODUCTS, _LEAST_SIDE = 256, 16
_MOST_NAMED = 16  # with no more actions than these, each also has terms of its own
_REMEMBERED = 2**13  # actions; one that falls on another's place takes it over
_USUAL_EFFECT, _PRIOR_PAIRS = 0.02, 200  # a share of the noise's variance, and its weight


def _no_inputs() -> np.ndarray:
    return np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class PairBasis(KernelBasis):
    """Its line also has the products of the context's inputs and the candidate's."""

    left: np.ndarray = field(default_factory=_no_inputs)
    right: np.ndarray = field(default_factory=_no_inputs)

    @property
    def widths(self) -> list[int]:
        linear = 1 + len(self.cell) + int(np.prod(self._sides))
        return [1, linear, linear + len(self.points)]

    @property
    def _sides(self) -> tuple[int, int]:
        """Where there would be too many products, neighbouring inputs are added up."""
        right = min(len(self.right), max(_MOST_PRODUCTS // max(len(self.left), 1), _LEAST_SIDE))
        return min(len(self.left), _MOST_PRODUCTS // max(right, 1)), right

    def focused(self, coefficients: np.ndarray) -> Self:
        return self

    def _line(self, inputs: np.ndarray) -> np.ndarray:
        if not all(self._sides):
            return super()._line(inputs)
        left, right = (
            np.add.reduceat(inputs[:, own], np.arange(count) * len(own) // count, axis=1)
            for own, count in zip((self.left, self.right), self._sides, strict=True)
        )
        products = (left[:, :, None] * right[:, None]).reshape(
            len(inputs), left.shape[1] * right.shape[1]
        )
        return np.hstack(
            [super()._line(inputs), products / np.sqrt(len(self.left) * len(self.right))]
        )


class CandidateModel(KernelModel):
    """The kernel model, with a pair as its context and one action. Only if `curved` has it bumps.

    What an action earns beyond that is remembered by its label, and shrunk by empirical Bayes.
    """

    _basis_type = PairBasis

    def __init__(self, discount: float, curved: bool) -> None:
        super().__init__(1, discount)
        self._curved = curved

    def pairs(
        self, contexts: Contexts, candidates: Candidates, rounds: np.ndarray, places: np.ndarray
    ) -> Columns:
        """A row for each of these places, which ends with the action's label."""
        known = [name for name in self._names if not name.startswith(_OWN)]
        table = select_columns(known, contexts) if self._added else as_columns(contexts)
        shared, catalogue = table[rounds], candidates.catalogue
        rows = candidates.rows[rounds, places]
        own, (actions, codes) = (
            catalogue.features[rows],
            np.unique(catalogue.actions[rows], return_inverse=True),
        )
        levels = {_OWN + name: each for name, each in own.categories.items()}
        levels[_LABEL] = tuple(label_text(catalogue.labels[action]) for action in actions.tolist())
        names = [*shared.names, *(_OWN + name for name in own.names), _LABEL]
        return Columns(
            np.column_stack([shared.matrix, own.matrix, codes]), names, shared.categories | levels
        )

    def forecast(self, rows: np.ndarray) -> Forecast:
        found = super().forecast(rows)
        if not found.noise:
            return found
        key, count, total = self._own[rows[:, -1].astype(np.int64) % _REMEMBERED].T
        count, total = (np.where(key == rows[:, -1], each, 0)[:, None] for each in (count, total))
        products, pairs = self._alike
        share = (products / self._noise**2 + _USUAL_EFFECT * _PRIOR_PAIRS) / (pairs + _PRIOR_PAIRS)
        plays = count + 1 / np.clip(share, 1e-4, 1)
        effects = self._units[1] * total / plays
        deviations = np.sqrt(found.deviations**2 + found.noise**2 / plays)
        return found._replace(
            centres=found.centres + effects, deviations=deviations, means=found.means + effects
        )

    def _forget(self) -> None:
        super()._forget()
        self._own = np.zeros(
            (_REMEMBERED, 3)
        )  # a label's code, its plays, and their residuals' sum
        self._alike = np.zeros(
            2
        )  # the sum of products of two residuals of one action, and their number

    def _judge(self, rounds: Experience) -> None:
        if self._units[1]:
            means = super().forecast(rounds.rows).centres[:, 0] / self._units[1]
            self._own[:, 1:] *= self.discount ** len(means)
            for key, residual in zip(
                rounds.rows[:, -1], self._scaled(rounds.rewards) - means, strict=True
            ):
                own = self._own[int(key) % _REMEMBERED]
                own *= own[0] == key
                # An action that is played very often must not speak for all.
                self._alike += np.array([residual * own[2], own[1]]) / max(own[1] / 10, 1)
                own[:] = key, own[1] + 1, own[2] + residual
        super()._judge(rounds)

    def _fitted_basis(self, rows: np.ndarray) -> KernelBasis:
        if len(np.unique(rows[:, -1])) > _MOST_NAMED:
            rows = np.column_stack([rows[:, :-1], np.zeros(len(rows))])
        basis = PairBasis.fit(rows)
        is_own = np.array([name.startswith(_OWN) for name in self._names * 2])[basis.cell]
        points = basis.points if self._curved else basis.points[:0]
        return replace(
            basis, points=points, left=np.flatnonzero(~is_own), right=np.flatnonzero(is_own)
        )

    def _fitted_state(self) -> dict[str, np.ndarray]:
        return super()._fitted_state() | {"own": self._own, "alike": self._alike}

    def _restore(self, state: Mapping[str, np.ndarray]) -> None:
        super()._restore(state)
        self._own, self._alike = state["own"], state["alike"]
