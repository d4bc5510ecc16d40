"""Signs that a table's actions are amounts, and that its propensities are not their densities."""

import numpy as np

from reweigh.data.amounts import WHAT_A_DENSITY_IS, Grid
from reweigh.data.columns import Columns
from reweigh.data.rounds import Header, Rounds
from reweigh.models.featurizer import Featurizer
from reweigh.policy.amount_support import UsualAmount, showing_placement

GIVE_THE_RANGE = (
    "If the action is a number on a continuous scale, such as a price, give its range with "
    "--action-range LOW,HIGH (action_range= in Python), and its density as the propensity"
)
_NEARLY_ALL, _FEWEST_ROWS, _MANY_LEVELS, _FEWEST_LEVELS = 0.9, 20, 50, 5
_OVERSTATED, _FEWEST_TESTED = 3, 100


def unranged_warnings(header: Header, sample: Rounds, plays: np.ndarray) -> list[str]:
    """Of a log whose actions were read as labels. Whole numbers may be ids, and so only warn."""
    rows, distinct = int(plays.sum()), int(np.count_nonzero(plays))
    # With true probabilities, the mean of 1/g is the number of actions.
    implied = (
        _MANY_LEVELS * 10 if header.assignment else np.mean(1 / sample.propensities.clip(1e-9))
    )
    all_differ = rows >= _FEWEST_ROWS and distinct >= _NEARLY_ALL * rows
    too_many = distinct > 3 * implied and distinct >= min(_MANY_LEVELS, max(rows, _FEWEST_LEVELS))
    if not (all_differ or too_many):
        return []
    try:
        numbers = np.array(header.action_labels, dtype=float)
    except ValueError:
        return []
    found = (
        f"{rows:,} rounds have {distinct:,} different numbers as their actions. {GIVE_THE_RANGE}"
    )
    if (numbers != numbers.round()).mean() > 0.5:
        raise ValueError(f"{found}. If they are labels, list them in --actions")
    return [f"{found}."] * all_differ


def require_densities(grid: Grid, header: Header, sample: Rounds) -> None:
    """The mean of 1/density is the length of the stretch that the logger draws from.

    That can be far less than the amounts' spread only if the features or the time say where it is.
    """
    assert sample.amounts is not None and sample.densities is not None
    grid.require_densities(sample.amounts, sample.densities)
    sample = sample.take(np.flatnonzero(sample.actions < grid.cells))
    assert sample.amounts is not None and sample.densities is not None
    if sample.size < _FEWEST_TESTED:
        return
    claimed, shares = np.mean(1 / sample.densities.clip(1e-100)), grid.shares_of(sample.amounts)
    if _OVERSTATED * claimed >= _spread(shares) * grid.length:
        return
    columns = Columns(sample.contexts, header.feature_names, header.categories)
    featurizer = showing_placement(columns, sample, Featurizer.fit(columns, header.kinds))
    features = np.column_stack([featurizer.transform(columns), np.arange(sample.size)])
    spread = _spread(shares - UsualAmount.fit(features, shares).of(features)) * grid.length
    if _OVERSTATED * claimed < spread:
        raise ValueError(
            f"the propensities are too large to be densities on the range {grid}. They say that "
            f"each amount was drawn from a stretch of length {claimed:.3g}, but in like contexts "
            f"the amounts spread over about {spread:.3g}. {WHAT_A_DENSITY_IS}. If the logger kept "
            "to a narrow band, the features must include what placed it"
        )


def _spread(values: np.ndarray) -> float:
    """The length of the shortest stretch that holds a quarter of them, times 4."""
    ordered, count = np.sort(values), len(values) // 4
    return 4 * float((ordered[count:] - ordered[:-count]).min())
