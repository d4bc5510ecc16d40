"""The plays that a log could have held and does not: their weights, and their worst rewards."""

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.data.log import BanditLog

_OCTAVES, _BINS_AN_OCTAVE = 32, 8  # each way from a weight of 1
_KEPT_RESIDUALS = 1000
_LARGER_SAMPLE = 3
_WIDEST_TAIL = 0.1


class PossiblePlays:
    """A histogram of a policy's choices by their weight h·f/g, whether or not they were drawn."""

    def __init__(self) -> None:
        # The plays that were to be expected, Σg, their weight, Σh·f, and that times predictions.
        # The second of each pair is for plays that are known of only because they were drawn.
        self._bins = np.zeros((2 * _OCTAVES * _BINS_AN_OCTAVE, 2, 3))

    def add(
        self,
        policy: np.ndarray,
        logger: np.ndarray,
        predictions: np.ndarray,
        time_weights: np.ndarray,
        block: BanditLog,
    ) -> None:
        _add(
            self._bins,
            policy,
            logger,
            predictions,
            time_weights,
            block.actions,
            block.has_probabilities,
        )

    def histogram(self) -> tuple[np.ndarray, np.ndarray]:
        """A row for each bin that holds any, from the lightest, and which are of drawn plays."""
        places, drawn = np.nonzero(self._bins[..., 1] > 0)
        return self._bins[places, drawn], drawn > 0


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

    def worst(self, plays: np.ndarray) -> np.ndarray:
        """How far down and up samples would reach that were a few times as large as `plays`."""
        shares = 1 / np.maximum(_LARGER_SAMPLE * plays, 1 / _WIDEST_TAIL)
        tails = np.array(self._tails)[:, ::-1]
        counts = np.ceil(shares * self._rounds).astype(int).clip(max=tails.shape[1])
        margin = 1 + 3 / self._rounds  # a handful of rewards says little of their own range
        return margin * (tails.cumsum(axis=1)[:, counts - 1] / counts).clip(0)


@compiled(error_model="numpy")
def _add(
    bins: np.ndarray,
    policy: np.ndarray,
    logger: np.ndarray,
    predictions: np.ndarray,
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
                place = int(np.float64(mass / chance).view(np.int64) >> 49) - 1023 * _BINS_AN_OCTAVE
                place = min(max(place + len(bins) // 2, 0), len(bins) - 1)
                # An even share hides uneven chances, so a play that was drawn counts in full.
                drawn = int(not exact and action == actions[t])
                count = 1.0 if drawn else chance
                bins[place, drawn, 0] += count
                bins[place, drawn, 1] += count * mass / chance
                bins[place, drawn, 2] += count * mass / chance * predictions[t, action]
