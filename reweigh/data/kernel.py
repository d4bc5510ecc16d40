"""What a built-in agent tells those that play it, beyond the contract of all agents."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from reweigh.data.rounds import Header


class Kernel(NamedTuple):
    """What a compiled loop needs to play an agent, as `reweigh.agents._compiled` takes it."""

    model: Any  # these two are named tuples of a layer above
    strategy: Any
    reward_range: tuple[float, float]
    advance: Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray, int]]
    """Counts so many rounds as learned. Gives the features, the live state, and the old count."""


class HasKernel(ABC):
    @abstractmethod
    def _kernel(self) -> Kernel | None: ...

    @abstractmethod
    def _steady_for(self) -> int: ...

    @abstractmethod
    def _learn_layout(self, header: Header) -> None: ...


def kernel_of(agent: object) -> Kernel | None:
    """None for an agent that must be played through its own methods."""
    return agent._kernel() if isinstance(agent, HasKernel) else None


def steady_for(agent: object) -> int:
    """The agent's g stays as it is until it has been updated on so many more rounds."""
    return agent._steady_for() if isinstance(agent, HasKernel) else 1


def learn_layout(agent: object, header: Header) -> None:
    """Tell a built-in agent what its flat vectors stand for, so that it also takes the columns."""
    if isinstance(agent, HasKernel):
        agent._learn_layout(header)
