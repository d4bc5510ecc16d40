"""Whether rewards were still arriving when they were exported, in numbers that matter."""

import numpy as np

from reweigh._core.log import BanditLog
from reweigh.formats.ingest.late_rewards._waiting import (
    EARLIEST_UNIX_TIME,
    as_window,
    surely_reached,
    ticks_per_second,
)

_MATTERS = 0.35  # standard errors: an interval that is off by less still covers 93%
_LEAST_SHARE = 0.1


def still_arriving(
    log: BanditLog,
    decided: np.ndarray,
    dated: bool,
    rows: np.ndarray,
    amounts: np.ndarray,
    times: np.ndarray,
) -> dict[str, str]:
    """A fault, if so. Each reward that came has its round, its amount and its time.

    A delay can show only in the rounds that are old enough, so each reward stands for some that
    the others have yet to get. Delays longer than the log cannot show at all. They are taken to
    bring as much again as its longest quarter did.
    """
    timed = np.isfinite(times)
    if not amounts[timed].any():
        return {}
    rows, sizes, times = rows[timed], np.abs(amounts[timed]), times[timed]
    delays, ages = (times - decided[rows]).clip(0), np.sort(surely_reached(times) - decided)
    old_enough = np.maximum(1 - ages.searchsorted(delays) / len(ages), _LEAST_SHARE)
    # A rare, large reward may as well come last by chance.
    usual = np.minimum(sizes, sizes.mean())
    lacking = usual * ((1 + (delays > 0.75 * ages[-1]) * (ages[-1] > 0)) / old_enough - 1)
    actions = np.concatenate([block.actions for block in log.blocks()])
    plays = np.maximum(np.bincount(actions), 1)
    totals = np.bincount(rows, amounts[timed], len(log))
    gaps = np.bincount(actions[rows], lacking - 3 * usual.mean() / len(rows), len(plays)) / plays
    errors = (totals.std() or abs(totals[0])) / np.sqrt(plays)
    if (gaps / errors).max() <= _MATTERS:
        return {}
    is_unix = decided.max() > EARLIEST_UNIX_TIME
    per_second = 1e6 if dated else ticks_per_second(decided.max()) if is_unix else None
    slow = as_window(np.quantile(delays, 0.9), per_second)
    return {
        "late rewards": "Rewards were still arriving when they were exported: one in ten came "
        f"more than {slow} after its action, and the latest rounds have not had so long. That is "
        "unfair to an action whose rewards are slow. Say how long a round waits, with --window."
    }
