"""The loop of `collect` for a built-in agent on a built-in env, compiled whole."""

import numpy as np

from reweigh._support.compiling import compiled, jitable
from reweigh.agents._compiled import Arithmetic, distribution, learn, new_work
from reweigh.agents._strategies import Strategy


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
def play_batches(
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
    """`contexts`, `actions` and `paid` start with the earlier rounds that still wait."""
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
