"""Rows that were left out, and whether they can be taken to be missing at random."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import chdtrc, xlogy

from reweigh._support.labels import Label

_FILL = "Fill them in or, if no reward means 0, say so with --missing-reward 0."
_ALPHA = 0.01
_HARMLESS = 0.25  # a gap in the shares, times the root of the rounds


def uneven_skips(
    skipped: np.ndarray, rounds: np.ndarray, labels: Sequence[Label], what: str, advice: str = _FILL
) -> dict[str, str]:
    """A fault, if the share of each action's rounds that was skipped differs beyond chance."""
    played = np.flatnonzero(rounds)
    if not skipped.any() or len(played) < 2:
        return {}
    cells = np.stack([np.minimum(skipped, rounds), np.maximum(rounds - skipped, 0)])[:, played]
    expected = np.outer(cells.sum(axis=1), cells.sum(axis=0)) / cells.sum()
    deviance = 2 * xlogy(cells, cells / np.maximum(expected, 1e-300)).sum()
    shares = cells[0] / rounds[played]
    gap = np.ptp(shares) * math.sqrt(rounds.sum())
    if chdtrc(len(played) - 1, deviance) > _ALPHA or gap < _HARMLESS:
        return {}
    most, least = (
        f"{shares[place]:.1%} for {labels[played[place]]!r}"
        for place in (shares.argmax(), shares.argmin())
    )
    return {
        what: f"The share of {what} differs by action: {most}, and {least}. So the actions cannot "
        f"be compared. {advice}"
    }
