"""Candidates' features that depend on which was played, as a flag for "shown" or "clicked" does.

If a feature is known before the action, and m of a round's candidates lie in some range of it,
then 1{the played one lies there} / (m·g) has a mean of at most 1. That is bet against.
"""

import math

import numpy as np

from reweigh.data.candidates import Catalogue
from reweigh.data.rounds import Rounds
from reweigh.evaluation._weights import inverse
from reweigh.evaluation.diagnostics._calibration import ROUNDING
from reweigh.evaluation.diagnostics._features import Dependent
from reweigh.evaluation.diagnostics._sampling import Ranges

_STAKES = np.array([0.02, 0.2, 0.9])
_MOST_CELLS = 10_000_000


def dependent_action_features(
    rounds: Rounds, catalogue: Catalogue, alpha: float
) -> list[Dependent]:
    """Features that never change cannot know what was played."""
    table = catalogue.features
    if rounds.offers is None or catalogue.is_fixed or not table.names:
        return []
    rounds = rounds.take(
        slice(None, None, rounds.offers.size * len(table.names) // _MOST_CELLS + 1)
    )
    assert rounds.offers is not None
    round_of, place = np.nonzero(rounds.offers >= 0)
    entries, is_played = rounds.offers[round_of, place], place == rounds.actions[round_of]
    weights, found = inverse(rounds.propensities)[:, None] / ROUNDING, []
    for name, column in zip(table.names, table.matrix.T, strict=True):
        ranges = Ranges.of(column[entries], table.categories.get(name))
        sets, bins = np.vstack([ranges.members, 1 - ranges.members]).T, ranges.members.shape[1]
        cells = np.bincount(round_of * bins + ranges.bins, minlength=rounds.size * bins)
        inside = cells.reshape(-1, bins) @ sets
        gains = (sets[ranges.bins[is_played]] * weights / np.maximum(inside, 1) - 1) * (inside > 0)
        # A range that holds the whole offer tests the propensities alone.
        gains[inside == cells.reshape(-1, bins).sum(axis=1, keepdims=True)] = 0
        wealth = max(float(np.log1p(stake * gains).sum(axis=0).max()) for stake in _STAKES)
        if wealth > math.log(len(_STAKES) * sets.shape[1] * len(table.names) / alpha):
            found.append(Dependent(name, 0, wealth, True))
    return found
