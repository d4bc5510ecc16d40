"""A check of the agent contract that anyone's agent can run."""

import copy
from collections.abc import Mapping
from typing import Protocol, cast

import numpy as np

from reweigh._support.sampling import draw_actions
from reweigh._support.validation import as_distributions
from reweigh.policy.adapt import Chooser
from reweigh.protocols import AgentLike, Stateful

_BATCH_SIZES = (1, 1, 7, 32, 64)


class StatefulAgent(AgentLike, Stateful, Protocol): ...


def check_agent(
    agent: AgentLike, n_actions: int | None = None, n_features: int | None = None, *, seed: int = 0
) -> None:
    """Test an agent against the contract, by letting a copy play random rounds of 0/1 rewards.

    Args:
        agent: The agent, which is left as it is.
        n_actions: K. By default it is the agent's `n_actions`, or the width of its answer.
        n_features: The length of a context. By default it is the agent's `n_features`, or 3.
        seed: The seed of the rounds.

    Raises:
        ValueError: It names the first rule that the agent breaks.

    Examples:
        >>> from reweigh.agents import LinUCB
        >>> check_agent(LinUCB(3))
    """
    name, own = type(agent).__name__, Chooser(agent)
    for method in ("probabilities", "update"):
        if not own.has(method):
            raise ValueError(f"{name} is not an agent: it has no `{method}` method")
    if own.has("get_state") != own.has("set_state"):
        raise ValueError(f"{name} must have both get_state and set_state, or neither")
    rng = np.random.default_rng(seed)
    n_features = n_features or own.n_features or len(own.feature_names or range(3))
    n_actions = len(own.grid.widths) if own.grid else n_actions or own.n_actions
    player = copy.deepcopy(agent)
    for size in _BATCH_SIZES:
        contexts = rng.standard_normal((size, n_features))
        n_actions = n_actions or int(np.shape(player.probabilities(contexts.copy()))[-1])
        given = _check_probabilities(player, contexts, n_actions)
        if own.grid is None:
            _check_mask(player, contexts, n_actions, rng)
            actions = draw_actions(given, rng.random(size))
            propensities = given[np.arange(size), actions]
        else:
            actions = own.grid.draw(given, rng.random(size))
            propensities = own.grid.densities(given, actions)
        player.update(contexts, actions, rng.integers(2, size=size).astype(float), propensities)
    if isinstance(agent, Stateful):
        _check_state(cast(StatefulAgent, player), copy.deepcopy(agent), contexts)


def _check_probabilities(agent: AgentLike, contexts: np.ndarray, n_actions: int) -> np.ndarray:
    name, shown = type(agent).__name__, contexts.copy()
    given = as_distributions(name, agent.probabilities(shown), len(shown), n_actions).copy()
    if not np.array_equal(shown, contexts):
        raise ValueError(f"{name}.probabilities must not write to the contexts that it is given")
    if not np.array_equal(agent.probabilities(shown), given):
        raise ValueError(
            f"{name}.probabilities gave two answers for the same contexts: it must change "
            "nothing, and return the distribution and not a sample from it"
        )
    singly = np.vstack([np.array(agent.probabilities(context[None])) for context in shown])
    if not np.allclose(singly, given, atol=1e-5):
        raise ValueError(f"{name}.probabilities for a row must not depend on the other rows")
    return given


def _check_mask(
    agent: AgentLike, contexts: np.ndarray, n_actions: int, rng: np.random.Generator
) -> None:
    if not (own := Chooser(agent)).takes_mask:  # it is still right for envs that have none
        return
    mask = rng.random((len(contexts), n_actions)) < 0.5
    mask[np.arange(len(mask)), rng.integers(n_actions, size=len(mask))] = True
    given = own.stated(contexts.copy(), mask.copy())
    as_distributions(type(agent).__name__, given, len(mask), n_actions, mask)


def _check_state(trained: StatefulAgent, fresh: StatefulAgent, contexts: np.ndarray) -> None:
    name, state = type(trained).__name__, trained.get_state()
    if not isinstance(state, Mapping) or any(np.asarray(v).dtype == object for v in state.values()):
        raise ValueError(f"{name}.get_state must return a dict of plain arrays")
    fresh.set_state({key: np.array(value) for key, value in state.items()})
    if not np.array_equal(fresh.probabilities(contexts), trained.probabilities(contexts)):
        raise ValueError(f"{name}.set_state does not restore the probabilities of get_state")
