"""What a way of exploring needs from a reward model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from reweigh._support.validation import LARGEST, as_floats
from reweigh.data.columns import Contexts


class Forecast(NamedTuple):
    """A normal posterior for each row and action, on any scale that rises with the mean reward."""

    centres: np.ndarray
    deviations: np.ndarray
    means: np.ndarray  # in the rewards' own units
    noise: float  # the deviation of a reward around its mean, or 0 while that is unknown
    evenness: float = 0.0  # the size of the mean reward over the rewards' deviation, if tracked


class OnlineModel(ABC):
    """What it has learned depends on the rounds and their order, and not on how they were cut."""

    rounds = 0  # that the forecast draws on
    takes_gaps = False  # whether a feature may be missing
    reward_range = (-LARGEST, LARGEST)

    @property
    def steady_for(self) -> int:
        """The forecast stays as it is until so many more rounds have been added."""
        return 1

    def read(self, contexts: Contexts) -> np.ndarray:
        """Contexts as the rows that the other methods take."""
        return as_rows(contexts)

    def name_features(self, contexts: Contexts) -> None:
        """Sees the contexts of each update, before its rounds are added."""
        return

    @abstractmethod
    def forecast(self, rows: np.ndarray) -> Forecast: ...

    @abstractmethod
    def add(self, rows: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None: ...

    @abstractmethod
    def get_state(self) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def set_state(self, state: Mapping[str, np.ndarray]) -> None: ...


def as_rows(contexts: Contexts) -> np.ndarray:
    # A fresh array is always contiguous and writable, so one compiled version serves all.
    rows = np.array(as_floats("contexts", contexts), order="C")
    if rows.ndim != 2:
        raise ValueError(f"contexts must have shape (rounds, features), not {rows.shape}")
    return rows


def require_width(learned: int, given: int) -> None:
    if learned != given:
        raise ValueError(
            f"the agent has learned from {learned} features, but these contexts have {given}"
        )
