"""Features that a policy should not be given: row ids, and what is only known afterwards."""

import re

import numpy as np

from reweigh._core.rounds import Header, Rounds
from reweigh.formats.ingest._numbers import dates_warning

_FEWEST_ROUNDS = 10
_EVIDENCE = 12.0  # nats: chance alone passes this less than once in 100,000 times
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|index))$|[a-z](Id|ID)$")


def leak_warnings(header: Header, sample: Rounds, said: list[str]) -> list[str]:
    """Judged from the log's first rounds. These are signs, and no proof either way."""
    warnings = [
        f"Column {name!r} is used as a feature. If it is not known before the action is chosen, "
        "leave it out with --ignore."
        for name in header.feature_names
        if name.lower() in ("action", "reward", "propensity", "regret")
    ]
    if sample.size < _FEWEST_ROUNDS:
        return warnings
    for name, values in zip(header.feature_names, sample.contexts.T, strict=True):
        is_category = name in header.categories
        values = np.nan_to_num(values, nan=np.nanmin(values, initial=0) - 1).clip(-1e100, 1e100)
        _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
        if len(counts) == 1:
            continue
        if _is_row_id(name, values, len(counts), is_category):
            if dates_warning(name) in said:
                continue
            fault = "looks like a row id, which says nothing about a new round"
        elif _gives_away_action(groups, sample):
            fault = "gives away the action, so it may not be known before the action is chosen"
        elif _gives_away_reward(None if is_category else values, groups, sample.rewards):
            fault = "gives away the reward, so it may not be known before the action is chosen"
        else:
            continue
        warnings.append(f"Column {name!r} {fault}. If so, leave it out with --ignore.")
    return warnings


def _is_row_id(name: str, values: np.ndarray, distinct: int, is_category: bool) -> bool:
    if distinct < 0.95 * len(values):
        return False
    if is_category:
        return True
    steps = np.diff(values)
    whole = bool((values == values.round()).all())
    counts_rows = np.ptp(values) < 1.05 * len(values) or (steps > 0).all() or (steps < 0).all()
    return whole and bool(counts_rows or _ID_NAME.search(name))


def _gives_away_action(groups: np.ndarray, sample: Rounds) -> bool:
    """Rounds with one value share their action, far more often than the logger would have them."""
    # Ties are scattered, since neighbours in a log that is sorted by action always share theirs.
    order = np.lexsort((np.arange(len(groups)) * np.sqrt(2) % 1, groups))
    paired = np.diff(groups[order]) == 0
    if paired.mean() < 0.5 or len(np.unique(sample.actions)) == 1:
        return False
    repeated = (np.diff(sample.actions[order]) == 0)[paired]
    propensities = sample.propensities[order][1:][paired]
    # A logger that follows this feature repeats itself too, but its rare choices never do.
    surprise = -np.log(propensities)
    return bool(
        surprise[repeated].sum() > max(0.95 * surprise.sum(), _EVIDENCE)
        and np.mean(1 / propensities[repeated]) > 1.5
    )


def _gives_away_reward(values: np.ndarray | None, groups: np.ndarray, rewards: np.ndarray) -> bool:
    scale = np.abs(rewards).max()
    rewards = rewards / scale if scale else rewards
    outcomes, counts = np.unique(rewards, return_counts=True)
    if -(counts * np.log(counts / len(rewards))).sum() < _EVIDENCE or rewards.var() < 1e-30:
        return False
    sizes = np.bincount(groups)
    if 2 * len(sizes) <= len(rewards):
        residuals = rewards - (np.bincount(groups, rewards) / sizes)[groups]
        # A value that occurs once explains its own round, and that proves nothing.
        shared = rewards[sizes[groups] > 1].var()
        if (residuals**2).sum() / (len(rewards) - len(sizes)) < 0.02 * shared:
            return True
    if values is None or values.std() == 0:
        return False
    if len(outcomes) == 2:
        low, high = (values[rewards == outcome] for outcome in outcomes)
        return bool(low.max() < high.min() or high.max() < low.min())
    return bool(abs(np.corrcoef(values, rewards)[0, 1]) > 0.99)
