"""What an agent is."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike

from reweigh.data.columns import Contexts
from reweigh.data.log import action_count


class Agent(ABC):
    """A learning rule for choosing actions. Any object with the two methods will do.

    An agent may add `get_state()` and `set_state(state)`, which exchange a dict of plain arrays.
    Without them, resuming a run replays its log through `update`.

    Args:
        n_actions: The number of actions, K.
    """

    def __init__(self, n_actions: int) -> None:
        self.n_actions = action_count(n_actions)

    @abstractmethod
    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        """Give the present g_t. Calling this changes nothing.

        Args:
            contexts: A row for each round.
            mask: Which actions each row allows, with shape (n, K) or (K,).

        Returns:
            An (n, K) matrix whose rows are distributions over the allowed actions.
        """

    @abstractmethod
    def update(
        self, contexts: Contexts, actions: ArrayLike, rewards: ArrayLike, propensities: ArrayLike
    ) -> None:
        """Learn from a batch of rounds.

        Args:
            contexts: A row for each round.
            actions: The index of each played action.
            rewards: What each round paid.
            propensities: The probability that each played action had.
        """
