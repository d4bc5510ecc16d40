"""Agents' models that learn a batch at a time, and the two that are linear in the features."""

import json
from abc import abstractmethod
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import expit
from threadpoolctl import ThreadpoolController

from reweigh.data.extras import mix
from reweigh.models.forecast import Forecast, OnlineModel
from reweigh.models.pairs import Pairs
from reweigh.models.ridge import Ridge

WINDOW = 4096  # the latest rounds, which are kept
_NEWTON_STEPS, _LEAST_CURVATURE = 8, 1e-3


class Batch(NamedTuple):
    rows: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    texts: np.ndarray | None  # of each feature, where it is text


def memory_of(discount: float) -> float:
    """About how many of the latest rounds still count."""
    return 1 / max(1 - discount, 1e-9)


class BatchedModel(OnlineModel):
    """Rounds wait until they are a 16th of those that it remembers, or 256.

    Whenever their number has doubled, up to the window's, it starts afresh on all of them. After
    that it only adds to its sums, so its memory does not grow.
    """

    _cells_a_feature = 1

    def __init__(self, n_actions: int, discount: float) -> None:
        self.n_actions, self.discount = n_actions, discount
        self._window = np.empty((0, 0))  # a ring of rows, each with its action and its reward
        self._texts: np.ndarray | None = None  # a ring beside it, once a row has had some
        self._added = 0

    @abstractmethod
    def _score(self, batch: Batch) -> None:
        """Note its errors on a batch that it has not yet learned from."""

    @abstractmethod
    def _restart(self, window: Batch) -> None:
        """Forget all but these rounds."""

    @abstractmethod
    def _absorb(self, batch: Batch) -> None: ...

    @abstractmethod
    def _fitted_state(self) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def _restore(self, state: Mapping[str, np.ndarray]) -> None: ...

    def _review(self, window: Batch) -> None:
        """Sees the rounds whenever it might restart on them."""
        return

    def _is_outdated(self, window: Batch) -> bool:
        """Whether to restart on these rounds, which fill the window."""
        return False

    @property
    def _lag(self) -> tuple[float, int]:
        """The share of the rounds that may wait, and their greatest number."""
        return 1 / 16, 256

    @property
    def _error_discount(self) -> float:
        """Early errors fade, since they were those of a model that knew less."""
        return min(self.discount, 1 - 2 / (self.rounds + 20))

    @property
    def steady_for(self) -> int:
        memory = min(self.rounds, memory_of(self.discount))
        share, most = self._lag
        batch = min(max(int(memory * share), 1), most)
        stage = min(2 ** self.rounds.bit_length(), (self.rounds // WINDOW + 1) * WINDOW)
        return min(self.rounds + batch, stage) - self._added

    def add(self, pairs: Pairs, places: np.ndarray, rewards: np.ndarray) -> None:
        table, texts = np.column_stack([pairs.contexts, places, rewards]), pairs.texts
        while len(table):
            if not self._added:
                self._open_window(table[:0])
            room, start = self.steady_for, self._added % WINDOW
            part, table = table[:room], table[room:]
            span = slice(start, start + len(part))
            self._window[span] = part
            if texts is not None:
                self._open_texts()[span], texts = texts[:room], texts[room:]
            elif self._texts is not None:
                self._texts[span] = None
            self._added += len(part)
            if len(part) == room:
                self.refit()

    def refit(self) -> None:
        if self._added == self.rounds:
            return
        stop = (self._added - 1) % WINDOW + 1
        batch = self._rounds_at(slice(self.rounds % WINDOW, stop))
        doubled = self._added <= WINDOW and self._added.bit_count() == 1
        with _blas().limit(limits=1):  # threads would slow it, and change its last digits
            if self.rounds:
                self._score(batch)
            if window := (doubled or stop == WINDOW) and self._rounds_at(slice(stop)):
                self._review(window)
            if window and (doubled or self._is_outdated(window)):
                self._restart(window)
            else:
                self._absorb(batch)
        self.rounds = self._added

    def get_state(self) -> dict[str, np.ndarray]:
        if not self._added:
            return {}
        counts, window = np.array([self.rounds, self._added]), self._window[: self._added]
        state = {"counts": counts, "window": window} | self._fitted_state()
        if self._texts is not None:
            stored = json.dumps(self._texts[: self._added].tolist())
            state["texts"] = np.frombuffer(stored.encode(), np.uint8)
        return {name: np.array(array) for name, array in state.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.rounds, self._added = map(int, state.get("counts", (0, 0)))
        if self._added:
            self._open_window(state["window"])
            if "texts" in state:
                self._open_texts()[: self._added] = json.loads(state["texts"].tobytes())
            with _blas().limit(limits=1):
                self._restore({name: np.array(array) for name, array in state.items()})

    def _open_window(self, table: np.ndarray) -> None:
        self._window = np.pad(table, [(0, WINDOW - len(table)), (0, 0)])
        self.n_features = (table.shape[1] - 2) // self._cells_a_feature

    def _open_texts(self) -> np.ndarray:
        if self._texts is None:
            self._texts = np.full((WINDOW, self.n_features or 0), None)
        return self._texts

    def _rounds_at(self, places: slice | np.ndarray) -> Batch:
        table, texts = self._window[places], None if self._texts is None else self._texts[places]
        return Batch(table[:, :-2].copy(), table[:, -2].astype(int), table[:, -1].copy(), texts)

    def _revisited(self, times: int) -> Batch:
        """So many earlier rounds for each that waits, scattered over those that still count."""
        turns = np.arange(times * self.rounds, times * self._added, dtype=np.uint64)
        reach = int(min(self._added, WINDOW, memory_of(self.discount)))
        ages = (mix(turns) % np.uint64(reach)).astype(int)
        return self._rounds_at((self._added - 1 - ages) % WINDOW)


class OnlineRidge(BatchedModel):
    """A line for each action, which may forget."""

    def __init__(self, n_actions: int, discount: float, penalty: float) -> None:
        super().__init__(n_actions, discount)
        self._penalty = penalty
        self._errors = np.zeros(2)  # the discounted sum of squared errors, and their number

    def forecast(self, pairs: Pairs) -> Forecast:
        centres, spread = self._lines(pairs.contexts)
        noise = float(np.sqrt(self._errors[0] / max(self._errors[1], 1)))
        return Forecast(self._means(centres), centres, self._unit(noise) * spread, noise)

    def _means(self, centres: np.ndarray) -> np.ndarray:
        return centres

    def _unit(self, noise: float) -> float:
        """Of the lines' deviations."""
        return noise or 1

    def _lines(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their heights, and their posterior deviations for noise of variance 1."""
        if not self.rounds:
            return np.zeros((len(rows), self.n_actions)), np.ones((len(rows), self.n_actions))
        (centres,), (leverages,) = self._ridge.forecast(_design(rows), [rows.shape[1] + 1])
        return centres, np.sqrt(leverages)

    def _score(self, batch: Batch) -> None:
        self._errors *= self._error_discount ** len(batch.rewards)
        means = self._means(self._lines(batch.rows)[0])[np.arange(len(batch.rows)), batch.actions]
        self._errors += ((batch.rewards - means) ** 2).sum(), len(means)

    def _restart(self, window: Batch) -> None:
        self._ridge = self._empty()
        self._absorb(window)

    def _absorb(self, batch: Batch) -> None:
        design = _design(batch.rows)
        self._ridge.add(design, batch.rewards, batch.actions, discount=self.discount).solve()

    def _empty(self) -> Ridge:
        assert self.n_features is not None
        return Ridge(np.full(self.n_features + 1, self._penalty), self.n_actions)

    def _fitted_state(self) -> dict[str, np.ndarray]:
        return {"grams": self._ridge.grams, "moments": self._ridge.moments, "errors": self._errors}

    def _restore(self, state: Mapping[str, np.ndarray]) -> None:
        self._ridge, self._errors = self._empty(), state["errors"]
        self._ridge.grams[:], self._ridge.moments[:] = state["grams"], state["moments"]
        self._ridge.solve()


class OnlineLogistic(OnlineRidge):
    """Lines in the log-odds, by Laplace's approximation. A batch is one Newton step."""

    reward_range = (0.0, 1.0)

    def _means(self, centres: np.ndarray) -> np.ndarray:
        return expit(centres)

    def _unit(self, noise: float) -> float:
        return 1.0

    def _restart(self, window: Batch) -> None:
        coefficients = np.zeros((self.n_actions, window.rows.shape[1] + 1))
        for _ in range(_NEWTON_STEPS):
            self._ridge = self._empty()
            self._step(window, coefficients)
            coefficients = self._ridge.coefficients()

    def _absorb(self, batch: Batch) -> None:
        self._step(batch, self._ridge.coefficients())

    def _step(self, batch: Batch, coefficients: np.ndarray) -> None:
        design = _design(batch.rows)
        log_odds = (design * coefficients[batch.actions]).sum(axis=1)
        chances = expit(log_odds)
        curvature = np.maximum(chances * (1 - chances), _LEAST_CURVATURE)
        targets = log_odds + (batch.rewards - chances) / curvature
        self._ridge.add(design, targets, batch.actions, curvature, self.discount).solve()


def _design(rows: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(rows)), rows])


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
