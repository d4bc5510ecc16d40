"""What evaluators and agents need from a model of the reward."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from reweigh._support.validation import LARGEST, as_floats
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Contexts
from reweigh.models.pairs import Pairs


class Forecast(NamedTuple):
    """Each array has a column for each place on offer. What it says of an empty one is not used."""

    means: np.ndarray  # in the rewards' own units
    # A normal posterior, on any scale that rises with the mean reward.
    centres: np.ndarray
    deviations: np.ndarray
    noise: float  # the deviation of a reward around its mean, or 0 while that is unknown
    evenness: float = 0.0  # the size of the mean reward over the rewards' deviation, if tracked

    @classmethod
    def of_means(cls, means: np.ndarray) -> "Forecast":
        """By a model that does not say how sure it is."""
        return cls(means, means, np.broadcast_to(np.nan, means.shape), 0.0)


class Forecaster(ABC):
    """A model of the reward, given a context and an action that is on offer in it."""

    @abstractmethod
    def add(self, pairs: Pairs, places: np.ndarray, rewards: np.ndarray) -> None:
        """Take in rounds, in each of which the action in one place was played."""

    @abstractmethod
    def refit(self) -> None:
        """Learn from the rounds that have been added."""

    @abstractmethod
    def forecast(self, pairs: Pairs) -> Forecast: ...


class OfflineModel(Forecaster):
    """A model of a log's rounds, which are encoded in advance."""

    fitted_range = (-np.inf, np.inf)  # where its forecasts can be trusted

    @property
    @abstractmethod
    def parameters(self) -> int:
        """The degrees of freedom that it takes from the rounds."""


class OnlineModel(Forecaster):
    """An agent's model. It has seen no contexts in advance, and `add` refits it when that is due.

    What it has learned depends on the rounds and their order, and not on how they were cut.
    """

    n_actions: int
    n_features: int | None = None  # once it has been given a round
    rounds = 0  # that the forecast draws on
    takes_gaps = False  # whether a feature may be missing
    takes_text = False  # whether it reads categories for itself
    reward_range = (-LARGEST, LARGEST)

    @property
    def steady_for(self) -> int:
        """The forecast stays as it is until so many more rounds have been added."""
        return 1

    def encode(self, contexts: Contexts, offers: Candidates | None) -> Pairs:
        """With no `offers`, each of its own actions is on offer."""
        return Pairs.fixed(as_rows(contexts, self.n_features), self.n_actions, None)

    def best_chances(self, pairs: Pairs) -> np.ndarray | None:
        """Each action's chance of being the best, if their posteriors are not independent."""
        return None

    def adopt_names(self, contexts: Contexts, offers: Candidates | None) -> None:
        """Sees the columns of each update, before its rounds are added."""
        return

    @abstractmethod
    def get_state(self) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Of a model that has been given no rounds."""


def as_rows(contexts: Contexts, n_features: int | None) -> np.ndarray:
    """Numeric contexts, for a model that has learned from so many features."""
    # A fresh array is always contiguous and writable, so one compiled version serves all.
    try:
        rows = as_floats("contexts", contexts).copy()
    except ValueError as error:
        raise ValueError(
            f"{error}. An agent reads text if its model is 'kernel', as AutoAgent's is, or if it "
            "has no regressor and its first contexts have text"
        ) from error
    if rows.ndim != 2:
        raise ValueError(f"contexts must have shape (rounds, features), not {rows.shape}")
    require_width(n_features, rows.shape[1])
    return rows


def require_width(learned: int | None, given: int) -> None:
    if learned is not None and learned != given:
        raise ValueError(
            f"the agent has learned from {learned} features, but these contexts have {given}"
        )
