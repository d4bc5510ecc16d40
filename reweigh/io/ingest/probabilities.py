"""Logged probabilities that were rounded on their way into a file."""

from typing import NamedTuple

import numpy as np

from reweigh._support.validation import SUM_TOLERANCE

_MOST_ROUNDING = 0.05
_DIGITS = range(2, 10)  # 0.5 counts as 0.50: one decimal would excuse nearly anything


class Reconciled(NamedTuple):
    probabilities: np.ndarray  # rows that are not flagged sum to 1
    bad_sum: np.ndarray
    disagrees: np.ndarray  # with the propensity
    renormalised: np.ndarray


def reconcile(logged: np.ndarray, actions: np.ndarray, stated: np.ndarray | None) -> Reconciled:
    """Make rows sum to 1 and agree with the `stated` propensities, where rounding explains the gap.

    Where a propensity has more digits than its row, it is kept, and the other actions give way.
    """
    rows = np.arange(len(logged))
    totals, chosen = logged.sum(axis=1), logged[rows, actions]
    propensities = chosen if stated is None else stated
    off_sum = np.abs(totals - 1) > SUM_TOLERANCE
    gaps = np.abs(propensities - chosen)
    off_chosen = gaps > SUM_TOLERANCE * propensities
    suspect = np.flatnonzero(off_sum | off_chosen)
    errors, own_errors = np.zeros(logged.shape), np.zeros(len(logged))
    errors[suspect] = _rounding_errors(logged[suspect])
    own_errors[suspect] = _rounding_errors(propensities[suspect, None])[:, 0]
    chosen_errors = errors[rows, actions]
    slack = np.minimum(errors.sum(axis=1), _MOST_ROUNDING) + SUM_TOLERANCE
    bad_sum = np.abs(totals - 1) > slack
    disagrees = off_chosen & (gaps > np.maximum(chosen_errors, own_errors) * (1 + 1e-6))

    fixed = logged.copy()
    scaled = off_sum & ~bad_sum
    fixed[scaled] /= totals[scaled, None]
    finer = np.flatnonzero(off_chosen & (own_errors < chosen_errors) & (totals > chosen))
    fixed[finer] = logged[finer] * ((1 - propensities[finer]) / (totals - chosen)[finer])[:, None]
    fixed[finer, actions[finer]] = propensities[finer]
    scaled[finer] = True
    return Reconciled(np.minimum(fixed, 1), bad_sum, disagrees, scaled)


def _rounding_errors(values: np.ndarray) -> np.ndarray:
    """How far off each value may be, if its row was rounded by decimals or significant digits."""
    magnitudes = 10 ** np.ceil(np.log10(np.where(values > 1e-30, values, 1e-30)) + 1e-12)
    errors = np.zeros(values.shape)
    for digits in reversed(_DIGITS):
        for units in (np.full(values.shape, 10.0**-digits), np.minimum(magnitudes, 1) / 10**digits):
            steps = values / units
            # The margin lets through rounded values that were then stored as float32.
            cut = np.abs(steps - steps.round()) <= np.minimum(2e-7 * steps, 1e-3)
            errors = np.where(cut.all(axis=1, keepdims=True), np.maximum(errors, units / 2), errors)
    return errors
