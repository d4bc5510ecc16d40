"""Whether rewards were still arriving when they were exported, in numbers that matter."""

import numpy as np

from reweigh.data.log import BanditLog, header_of, rounds_of, with_header
from reweigh.io.ingest.clues import DATES
from reweigh.io.ingest.late_rewards.waiting import (
    EARLIEST_UNIX_TIME,
    LATE,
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
    step: float = 0.0,
) -> dict[str, str]:
    """A fault, if so. Each reward that came has its round, its amount and its time.

    A delay can show only in the rounds that are old enough, so each reward stands for some that
    the others have yet to get. Delays longer than the log cannot show at all. They are taken to
    bring as much again as its longest quarter did. `step` is how finely the times are given.
    """
    timed = np.isfinite(times)
    if not amounts[timed].any():
        return {}
    rows, sizes, times = rows[timed], np.abs(amounts[timed]), times[timed]
    delays, ages = (times - decided[rows]).clip(0), np.sort(surely_reached(times) + step - decided)
    old_enough = np.maximum(1 - ages.searchsorted(delays) / len(ages), _LEAST_SHARE)
    # A rare, large reward may as well come last by chance.
    usual = np.minimum(sizes, sizes.mean())
    lacking = usual * ((1 + (delays > 0.75 * ages[-1]) * (ages[-1] > 0)) / old_enough - 1)
    lacking[lacking.argmax()] = 0  # one straggler shows nothing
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
        LATE: "Rewards were still arriving when they were exported: one in ten came "
        f"more than {slow} after its action, and the latest rounds have not had so long. That is "
        "unfair to an action whose rewards are slow. Say how long a round waits, with --window."
    }


def with_own_delays(log: BanditLog) -> BanditLog:
    """For a table that has, beside each reward, a date which only the rewarded rounds have."""
    header = header_of(log)
    dates = [*header.roles.clues(DATES).values()]
    if len(names := [*filter(None, [header.roles.time]), *dates]) < 2:
        return log
    blocks = [(block.rewards, rounds_of(block).extras) for block in log.blocks()]
    rewards = np.concatenate([paid for paid, _ in blocks])
    decided, *others = (np.concatenate([extras[name] for _, extras in blocks]) for name in names)
    if decided.dtype.kind == "M":
        decided = decided.astype(float) / 1e6
    elif header.roles.time is not None or len(others) > 1:
        return log
    elif np.isnan(decided).any():  # of two columns, the action's time is the one that is whole
        decided, others = others[0], [decided]
    faults = {**header.faults}
    for times in others if np.isfinite(decided).all() else ():
        rows, step = np.flatnonzero(np.isfinite(times)), 86_400 * (not (times % 86_400 > 0).any())
        is_of_rewards = (
            0 < len(rows) < len(log) and np.mean(np.isfinite(times) == (rewards != 0)) > 0.99
        )
        if is_of_rewards and (times[rows] + step >= decided[rows]).all():
            faults |= still_arriving(log, decided, False, rows, rewards[rows], times[rows], step)
    return with_header(log, faults=faults)
