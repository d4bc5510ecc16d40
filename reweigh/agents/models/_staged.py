"""Models that learn a batch at a time, and that start afresh while the log is young."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from reweigh.agents.models._model import OnlineModel, require_width

WINDOW = 4096  # the latest rounds, which are kept
_LAG, _LARGEST_BATCH = 1 / 16, 256


class Experience(NamedTuple):
    rows: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray


class StagedModel(OnlineModel):
    """Rounds wait until they are a 16th of those that it remembers, or 256.

    Whenever their number has doubled, up to the window's, it is refitted on all of them. After
    that it only adds to its sums, so its memory does not grow.
    """

    def __init__(self, n_actions: int, discount: float) -> None:
        self.n_actions, self.discount = n_actions, discount
        self._window = np.empty((0, 0))  # a ring of rows, each with its action and its reward
        self._added = 0

    @abstractmethod
    def _refit(self, rounds: Experience) -> None: ...

    @abstractmethod
    def _absorb(self, rounds: Experience) -> None: ...

    @abstractmethod
    def _fitted_state(self) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def _restore(self, state: Mapping[str, np.ndarray]) -> None: ...

    def _judge(self, rounds: Experience) -> None:
        """Sees each batch before it is learned from."""

    def _is_outdated(self, rounds: Experience) -> bool:
        """Whether to forget all but these rounds, which fill the window."""
        return False

    @property
    def steady_for(self) -> int:
        memory = min(self.rounds, 1 / max(1 - self.discount, 1e-9))
        batch = min(max(int(memory * _LAG), 1), _LARGEST_BATCH)
        stage = min(2 ** self.rounds.bit_length(), (self.rounds // WINDOW + 1) * WINDOW)
        return min(self.rounds + batch, stage) - self._added

    def add(self, rows: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        table = np.column_stack([rows, actions, rewards])
        while len(table):
            if not self._added:
                self._window = np.zeros((WINDOW, table.shape[1]))
            part, table = table[: self.steady_for], table[self.steady_for :]
            start = self._added % WINDOW
            self._window[start : start + len(part)] = part
            self._added += len(part)
            if not self.steady_for:
                with _blas().limit(limits=1):  # threads would slow it, and change its last digits
                    self._learn(start + len(part))

    def get_state(self) -> dict[str, np.ndarray]:
        if not self._added:
            return {}
        counts, window = np.array([self.rounds, self._added]), self._window[: self._added]
        state = {"counts": counts, "window": window} | self._fitted_state()
        return {name: np.array(array) for name, array in state.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.rounds, self._added = map(int, state.get("counts", (0, 0)))
        if self._added:
            self._window = np.pad(state["window"], [(0, WINDOW - len(state["window"])), (0, 0)])
            with _blas().limit(limits=1):
                self._restore({name: np.array(array) for name, array in state.items()})

    def _require_width(self, width: int, cells_a_feature: int = 1) -> None:
        if self._added:
            require_width((self._window.shape[1] - 2) // cells_a_feature, width)

    def _learn(self, stop: int) -> None:
        batch = self._between(stop - (self._added - self.rounds), stop)
        if self.rounds:
            self._judge(batch)
        doubled = self._added <= WINDOW and self._added.bit_count() == 1
        if doubled or (stop == WINDOW and self._is_outdated(self._between(0, stop))):
            self._refit(self._between(0, stop))
        else:
            self._absorb(batch)
        self.rounds = self._added

    def _between(self, start: int, stop: int) -> Experience:
        table = self._window[start:stop]
        return Experience(table[:, :-2].copy(), table[:, -2].astype(int), table[:, -1].copy())


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
