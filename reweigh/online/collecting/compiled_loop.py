"""The loop of `collect` for a built-in agent on a built-in env, compiled whole."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reweigh._support.compiling import compiled, jitable
from reweigh.agents._compiled import Arithmetic, distribution, learn, new_work
from reweigh.agents._strategies import Strategy
from reweigh.data.kernel import Kernel
from reweigh.data.rounds import Rounds

_FLOPS_AT_ONCE = 2e8  # about a tenth of a second, so that Ctrl-C and checkpoints get their turn


def rounds_at_once(n_actions: int, n_features: int) -> int:
    return max(int(_FLOPS_AT_ONCE / (n_actions * (n_features**2 + 200))), 1)


class Drawn(NamedTuple):
    """Rounds to be played: every action's reward, and the uniform that will pick among them."""

    contexts: np.ndarray
    masks: np.ndarray | None
    rewards: np.ndarray
    uniforms: np.ndarray


def play_compiled(
    kernel: Kernel, drawn: Drawn, earlier: Sequence[Rounds], batch_size: int, wait: int
) -> tuple[np.ndarray, np.ndarray]:
    """Play whole batches, and return g_t and the actions.

    After the first `wait` rounds, each round lets the agent learn from one more: first from the
    `earlier` ones, and then from these.
    """
    count, n_actions = drawn.rewards.shape
    contexts = np.concatenate([*(part.contexts for part in earlier), drawn.contexts])
    actions = np.concatenate([*(part.actions for part in earlier), np.empty(count, np.int64)])
    paid = np.concatenate([*(part.rewards for part in earlier), np.empty(count)])
    features, state, rounds_before = kernel.advance(contexts, max(count - wait, 0))
    probabilities = np.empty((count, n_actions))
    _play(
        kernel.model,
        state,
        kernel.strategy,
        rounds_before,
        features,
        np.ones((1, n_actions), dtype=bool) if drawn.masks is None else drawn.masks,
        drawn.rewards,
        drawn.uniforms,
        batch_size,
        wait,
        probabilities,
        actions,
        paid,
    )
    return probabilities, actions[-count:]


@jitable
def _draw_action(probabilities: np.ndarray, uniform: float) -> int:
    """`sampling.draw_actions` for one row."""
    total = 0.0
    for probability in probabilities:
        total += probability
    cumulative, action = 0.0, 0
    for probability in probabilities:
        cumulative += probability
        action += cumulative <= uniform * total
    return min(action, len(probabilities) - 1)


@jitable
def _repeats_last_row(contexts: np.ndarray, masks: np.ndarray, row: int) -> bool:
    for column in range(contexts.shape[1]):
        if contexts[row, column] != contexts[row - 1, column]:
            return False
    return len(masks) == 1


@compiled(error_model="numpy")
def _play(
    model: Arithmetic,
    state: np.ndarray,
    strategy: Strategy,
    rounds_before: int,
    contexts: np.ndarray,
    masks: np.ndarray,
    rewards: np.ndarray,
    uniforms: np.ndarray,
    batch_size: int,
    wait: int,
    probabilities: np.ndarray,
    actions: np.ndarray,
    paid: np.ndarray,
) -> None:
    work = new_work(rewards.shape[1], contexts.shape[1])
    earlier, learned = len(actions) - len(rewards), 0
    for start in range(0, len(rewards), batch_size):
        stop, t = start + batch_size, rounds_before + learned + 1
        for row in range(start, stop):
            given, at = probabilities[row], earlier + row
            if row > start and _repeats_last_row(contexts, masks, at):
                for action in range(len(given)):
                    given[action] = probabilities[row - 1, action]
            else:
                allowed = masks[min(row, len(masks) - 1)]
                distribution(model, state, strategy, t, contexts[at], allowed, given, work)
            actions[at] = _draw_action(given, uniforms[row])
            paid[at] = rewards[row, actions[at]]
        due = start + batch_size - wait
        if due > learned:
            learn(model, state, contexts[learned:due], actions[learned:due], paid[learned:due])
            learned = due
