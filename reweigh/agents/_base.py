"""What an agent is."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from reweigh._support.validation import whole_number


class Agent(ABC):
    """A learning rule for choosing actions. Any object with the two methods will do.

    An agent may add `get_state()` and `set_state(state)`, which exchange a dict of plain arrays.
    Without them, resuming a run replays its log through `update`.
    """

    def __init__(self, n_actions: int) -> None:
        self.n_actions = whole_number("n_actions", n_actions, 1)

    @abstractmethod
    def probabilities(self, contexts: Any, mask: Any = None) -> np.ndarray:
        """g_t for each context, with shape (n, K). Calling this changes nothing."""

    @abstractmethod
    def update(self, contexts: Any, actions: Any, rewards: Any, propensities: Any) -> None:
        """Learn from a batch of rounds."""
