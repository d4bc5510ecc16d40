"""The loop of `collect` for a built-in agent on a built-in env, compiled whole."""

from collections.abc import Callable
from functools import cache

import numpy as np

from reweigh._core.kernel import Arithmetic, Kernel
from reweigh._support.compiling import compile_for, jitable

_FLOPS_AT_ONCE = 2e8  # about a tenth of a second, so that Ctrl-C and checkpoints get their turn


def rounds_at_once(n_actions: int, n_features: int) -> int:
    return max(int(_FLOPS_AT_ONCE / (n_actions * (n_features**2 + 200))), 1)


def play_compiled(
    kernel: Kernel,
    contexts: np.ndarray,
    masks: np.ndarray | None,
    rewards: np.ndarray,
    uniforms: np.ndarray,
    batch_size: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Play whole batches, given every action's reward. Returns g_t and the actions."""
    features, state, rounds_before = kernel.advance(contexts)
    probabilities = np.empty(rewards.shape)
    actions = np.empty(len(rewards), dtype=np.int64)
    _loop(kernel.arithmetic)(
        state,
        kernel.settings,
        rounds_before,
        features,
        np.ones((1, rewards.shape[1]), dtype=bool) if masks is None else masks,
        rewards,
        uniforms,
        batch_size,
        probabilities,
        actions,
    )
    return probabilities, actions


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


@cache
def _loop(arithmetic: Arithmetic) -> Callable[..., None]:
    distribution, learn = arithmetic

    def play(
        state: np.ndarray,
        settings: np.ndarray,
        rounds_before: int,
        contexts: np.ndarray,
        masks: np.ndarray,
        rewards: np.ndarray,
        uniforms: np.ndarray,
        batch_size: int,
        probabilities: np.ndarray,
        actions: np.ndarray,
    ) -> None:
        work = np.empty((8, max(rewards.shape[1], contexts.shape[1] + 1)))
        paid = np.empty(batch_size)
        for start in range(0, len(actions), batch_size):
            stop, t = start + batch_size, rounds_before + start + 1
            for row in range(start, stop):
                given = probabilities[row]
                if row > start and _repeats_last_row(contexts, masks, row):
                    for action in range(len(given)):
                        given[action] = probabilities[row - 1, action]
                else:
                    allowed = masks[min(row, len(masks) - 1)]
                    distribution(state, settings, t, contexts[row], allowed, given, work)
                actions[row] = _draw_action(given, uniforms[row])
                paid[row - start] = rewards[row, actions[row]]
            learn(state, contexts[start:stop], actions[start:stop], paid)

    return compile_for(arithmetic.distribution, play)
