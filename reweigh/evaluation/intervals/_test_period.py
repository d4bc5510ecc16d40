"""The stretch of a log in which a test ran, where all got one action before it or after."""

import numpy as np

from reweigh.data.extras import TIME_CLUE
from reweigh.data.log import BanditLog, columns_of, header_of
from reweigh.data.views import sampled
from reweigh.evaluation.diagnostics._sampling import Ranges

_ALARM = 4.5  # standard errors
_FEWEST_ROUNDS = 30


def randomised_stretch(log: BanditLog) -> tuple[np.ndarray, str] | None:
    """Its rounds, and what to say of leaving out the others.

    Those say nothing of any other action, but they are about the same kind of people. That is not
    so if a rule picked them by their contexts, and then there is no such stretch.
    """
    if log.has_masks or max(log[:1].propensities[0], log[-1:].propensities[0]) < 1:
        return None
    drawn = np.concatenate([block.propensities < 1 for block in log.blocks()])
    rows = np.flatnonzero(drawn)
    if len(rows) < _FEWEST_ROUNDS or rows[-1] - rows[0] >= len(rows):
        return None
    header, sample = header_of(log), sampled(log)[0]
    inside = sample.propensities < 1
    for name, values in zip(log.feature_names, columns_of(sample).matrix.T, strict=True):
        if header.roles.time is None and name not in header.roles.clues(TIME_CLUE):
            ranges = Ranges.of(values, header.categories.get(name))
            members = ranges.members[:, ranges.bins]
            gaps = members @ (inside - inside.mean())
            if (
                gaps**2 > _ALARM**2 * len(inside) * inside.var() * members.var(axis=1) + 1e-9
            ).any():
                return None
    return drawn, (
        f"In {len(log) - len(rows):,} of {len(log):,} rounds, before or after the test, the "
        "propensity is 1. They say nothing of other actions, and are left out: the estimate is "
        "about the rounds that were randomised."
    )
