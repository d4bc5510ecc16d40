"""The plays that a log could have held and does not: their weights, and their worst rewards."""

import math

import numpy as np

from reweigh._core.log import BanditLog, rounds_of
from reweigh._support.compiling import compiled
from reweigh.evaluation.weights._importance import allowed_counts

_OCTAVES, _BINS_AN_OCTAVE = 32, 8  # each way from a weight of 1
_KEPT_RESIDUALS = 1000
_LARGER_SAMPLE = 5
_WIDEST_TAIL = 0.02


def logger_probabilities(block: BanditLog) -> np.ndarray:
    """All of g_t. Where only the played action's is logged, the others share the rest evenly.

    That stand-in sets time weights and widens the interval. No round is weighted by it.
    """
    if block.probabilities is not None:
        return block.probabilities
    others = np.maximum(allowed_counts(rounds_of(block), block.n_actions) - 1, 1)
    allowed = np.ones(block.n_actions) if block.masks is None else block.masks
    shared = ((1 - block.propensities) / others)[:, None] * allowed
    shared[np.arange(len(block)), block.actions] = block.propensities
    return shared


class PossiblePlays:
    """A histogram of a policy's choices by their weight h·f/g, whether or not they were drawn."""

    def __init__(self) -> None:
        # The plays that were to be expected, Σg, and their total weight, Σh·f.
        self._bins = np.zeros((2 * _OCTAVES * _BINS_AN_OCTAVE, 2))

    def add(
        self, policy: np.ndarray, logger: np.ndarray, time_weights: np.ndarray, block: BanditLog
    ) -> None:
        _add(self._bins, policy, logger, time_weights, block.actions, block.has_probabilities)

    def histogram(self) -> np.ndarray:
        """A row for each bin that holds any: the expected plays, and their total weight."""
        return self._bins[self._bins[:, 1] > 0]


class ResidualTails:
    """The largest errors of the reward model, downwards and upwards, over all actions."""

    def __init__(self) -> None:
        self._rounds = 0
        self._tails = [np.empty(0), np.empty(0)]  # sorted

    def add(self, residuals: np.ndarray) -> None:
        self._rounds += len(residuals)
        for side, errors in enumerate((-residuals, residuals)):
            kept = self._tails[side]
            if len(kept) == _KEPT_RESIDUALS:
                errors = errors[errors > kept[0]]
            if len(errors) > _KEPT_RESIDUALS:
                errors = np.partition(errors, -_KEPT_RESIDUALS)[-_KEPT_RESIDUALS:]
            self._tails[side] = np.sort(np.append(kept, errors))[-_KEPT_RESIDUALS:]

    def worst(self, ess: float) -> tuple[float, float]:
        """How far down and up a sample several times the policy's own would have reached."""
        share = min(1 / (_LARGER_SAMPLE * max(ess, 1)), _WIDEST_TAIL)
        count = math.ceil(share * self._rounds)
        margin = 1 + 3 / self._rounds  # a handful of rewards says little of their own range
        down, up = (margin * max(float(tail[-count:].mean()), 0) for tail in self._tails)
        return down, up


@compiled(error_model="numpy")
def _add(
    bins: np.ndarray,
    policy: np.ndarray,
    logger: np.ndarray,
    time_weights: np.ndarray,
    actions: np.ndarray,
    exact: bool,
) -> None:
    step = int(len(policy) > 1)
    for t in range(len(logger)):
        for action in range(logger.shape[1]):
            mass, chance = time_weights[t] * policy[t * step, action], logger[t, action]
            if mass and chance:
                # A float's leading bits are its logarithm, near enough.
                place = (np.float64(mass / chance).view(np.int64) >> 49) - 1023 * _BINS_AN_OCTAVE
                place = min(max(place + len(bins) // 2, 0), len(bins) - 1)
                # An even share hides uneven chances, so a play that was drawn counts in full.
                count = chance if exact or action != actions[t] else 1.0
                bins[place, 0] += count
                bins[place, 1] += count * mass / chance
