"""The agents' model for candidates: one for all, of a context and a candidate's features."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from reweigh._support.labels import label_text
from reweigh._support.validation import rows_named
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Columns, Contexts, as_columns, select_columns
from reweigh.models.forecast import Forecast
from reweigh.models.online import Batch
from reweigh.models.online_kernel import KernelBasis, KernelModel, raw_rows, text_code
from reweigh.models.pairs import Pairs, used_rows

_OWN, _LABEL = "candidates.", "candidates.(action)"  # in the names of a pair's features
_MOST_PRODUCTS, _LEAST_SIDE = 256, 16
_MOST_NAMED = 16  # with no more actions than these, each also has terms of its own
_REMEMBERED = 2**13  # actions; one that falls on another's place takes it over
_USUAL_EFFECT, _PRIOR_PAIRS = 0.02, 200  # a share of the noise's variance, and its weight
_PAIRS_AT_ONCE = 4096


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


class PairModel(KernelModel):
    """The kernel model, with a pair as its context and one action.

    What an action earns beyond that is remembered by its label, and shrunk by empirical Bayes.
    """

    _basis_type = PairBasis

    def __init__(self, discount: float, curved: bool) -> None:
        super().__init__(1, discount, curved)
        self._own = np.zeros((_REMEMBERED, 3))  # a label's code, its plays and its residuals' sum
        self._alike = np.zeros(2)  # the sum and the number of products of one action's residuals

    def encode(self, contexts: Contexts, offers: Candidates | None) -> Pairs:
        """Both sides are raw rows, and an action's identity is the code of its label."""
        assert offers is not None
        catalogue, (used, rows) = offers.catalogue, used_rows(offers)
        shared, own = as_columns(contexts), _prefixed(catalogue.features[used])
        if self._added:
            shared = select_columns([n for n in self._names if not n.startswith(_OWN)], contexts)
            own = select_columns(self._names[len(shared.names) : -1], own)
        with rows_named(lambda row: catalogue.place(used[row])):
            features, own_texts = raw_rows(own, "a feature")
        labels = (label_text(catalogue.labels[at]) for at in catalogue.actions[used].tolist())
        codes = np.fromiter(map(text_code, labels), np.int64)
        raw, texts = raw_rows(shared)
        return Pairs(raw, features, rows, codes, texts=texts, action_texts=own_texts)

    def adopt_names(self, contexts: Contexts, offers: Candidates | None) -> None:
        assert offers is not None
        if not self._added:
            self._names = (*as_columns(contexts).names, *(_OWN + n for n in offers.names), _LABEL)

    def add(self, pairs: Pairs, places: np.ndarray, rewards: np.ndarray) -> None:
        rows, texts = _joined(pairs, np.arange(len(pairs)), places)
        super().add(Pairs.fixed(rows, 1, None, texts), np.zeros_like(places), rewards)

    def forecast(self, pairs: Pairs) -> Forecast:
        rounds, places = np.nonzero(pairs.mask)
        spread = np.ones((3, *pairs.rows.shape))
        for part in np.array_split(np.arange(len(rounds)), len(rounds) // _PAIRS_AT_ONCE + 1):
            found = self._with_own_effects(*_joined(pairs, rounds[part], places[part]))
            spread[:, rounds[part], places[part]] = np.array(found[:3])[..., 0]
        return found._replace(means=spread[0], centres=spread[1], deviations=spread[2])

    @property
    def _own_columns(self) -> int:
        return sum(not name.startswith(_OWN) for name in self._names)

    def _with_own_effects(self, rows: np.ndarray, texts: np.ndarray | None) -> Forecast:
        found = self._blended(rows, texts)
        if not found.noise:
            return found
        key, count, total = self._own[rows[:, -1].astype(np.int64) % _REMEMBERED].T
        count, total = (np.where(key == rows[:, -1], each, 0)[:, None] for each in (count, total))
        products, pairs = self._alike
        share = (products / self._noise**2 + _USUAL_EFFECT * _PRIOR_PAIRS) / (pairs + _PRIOR_PAIRS)
        plays = count + 1 / np.clip(share, 1e-4, 1)
        effects = self._unit * total / plays
        deviations = np.sqrt(found.deviations**2 + found.noise**2 / plays)
        return found._replace(
            means=found.means + effects, centres=found.centres + effects, deviations=deviations
        )

    def _score(self, batch: Batch) -> None:
        if self._unit:
            means = self._blended(batch.rows, batch.texts).centres[:, 0] / self._unit
            residuals = self._scaled(batch.rewards) - means
            self._own[:, 1:] *= self.discount ** len(means)
            for key, residual in zip(batch.rows[:, -1], residuals, strict=True):
                own = self._own[int(key) % _REMEMBERED]
                own *= own[0] == key
                # An action that is played very often must not speak for all.
                self._alike += np.array([residual * own[2], own[1]]) / max(own[1] / 10, 1)
                own[:] = key, own[1] + 1, own[2] + residual
        super()._score(batch)

    def _fitted_basis(self, rows: np.ndarray) -> KernelBasis:
        if len(np.unique(rows[:, -1])) > _MOST_NAMED:
            rows = np.column_stack([rows[:, :-1], np.zeros(len(rows))])
        basis = PairBasis.fit(rows)
        is_own = np.array([name.startswith(_OWN) for name in self._names * 2])[basis.cell]
        return replace(basis, left=np.flatnonzero(~is_own), right=np.flatnonzero(is_own))

    def _fitted_state(self) -> dict[str, np.ndarray]:
        return super()._fitted_state() | {"own": self._own, "alike": self._alike}

    def _restore(self, state: Mapping[str, np.ndarray]) -> None:
        super()._restore(state)
        self._own, self._alike = state["own"], state["alike"]


def _prefixed(features: Columns) -> Columns:
    levels = {_OWN + name: own for name, own in features.categories.items()}
    return Columns(features.matrix, [_OWN + name for name in features.names], levels)


def _joined(
    pairs: Pairs, rounds: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """A raw row for each of these places, whose last feature is the action's label; its texts."""
    own = pairs.rows[rounds, places]
    shared, features = pairs.contexts[rounds], pairs.features[own]
    p, q = shared.shape[1] // 2, features.shape[1] // 2
    numbers = shared[:, :p], features[:, :q], np.full(len(own), np.nan)
    rows = np.column_stack([*numbers, shared[:, p:], features[:, q:], pairs.identities[own]])
    if pairs.texts is None and pairs.action_texts is None:
        return rows, None
    texts = np.full((len(own), p + q + 1), None)
    if pairs.texts is not None:
        texts[:, :p] = pairs.texts[rounds]
    if pairs.action_texts is not None:
        texts[:, p:-1] = pairs.action_texts[own]
    return rows, texts
