"""What a built-in agent tells those that play it, beyond the contract of all agents."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from reweigh.data.rounds import Header, Rounds


class Drawn(NamedTuple):
    """Rounds to be played: every action's reward, and the uniform that will pick among them."""

    contexts: np.ndarray
    masks: np.ndarray | None
    rewards: np.ndarray
    uniforms: np.ndarray


class Kernel(Protocol):
    def __call__(
        self, drawn: Drawn, earlier: Sequence[Rounds], batch_size: int, wait: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Play whole batches in compiled code, and return g_t and the actions.

        After the first `wait` rounds, each round lets the agent learn from one more: first from the
        `earlier` ones, and then from these.
        """


class HasKernel(ABC):
    _warm_starts = 0

    @abstractmethod
    def _kernel(self) -> Kernel | None: ...

    @abstractmethod
    def _overrides_methods(self) -> bool: ...

    @abstractmethod
    def _steady_for(self) -> int: ...

    @abstractmethod
    def _learn_layout(self, header: Header) -> None: ...

    @abstractmethod
    def _goes_by_place(self, header: Header, place: str) -> bool: ...


def kernel_of(agent: object) -> Kernel | None:
    """None for an agent that must be played through its own methods."""
    return agent._kernel() if isinstance(agent, HasKernel) else None


def is_built_in(agent: object) -> bool:
    """Whether its answers are those of our own methods."""
    return isinstance(agent, HasKernel) and not agent._overrides_methods()


def steady_for(agent: object) -> int:
    """The agent's g stays as it is until it has been updated on so many more rounds."""
    return agent._steady_for() if isinstance(agent, HasKernel) else 1


def warm_starts(agent: object) -> int:
    """From how many logs it was warm-started, each of which may have named its places."""
    return agent._warm_starts if isinstance(agent, HasKernel) else 0


def learn_layout(agent: object, header: Header) -> None:
    """Tell a built-in agent what its flat vectors stand for, so that it also takes the columns."""
    if isinstance(agent, HasKernel):
        agent._learn_layout(header)


def goes_by_place(agent: object, header: Header, place: str) -> bool:
    """False if a warm start has left it with these actions and columns in another order.

    If they are not even the same, that is refused.
    """
    return agent._goes_by_place(header, place) if isinstance(agent, HasKernel) else True
