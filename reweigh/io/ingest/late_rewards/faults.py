"""Signs that some action lacks more of its rewards than another, so that no verdict is fair.

Each function gives a fault under its subject, or nothing.
"""

import numpy as np

from reweigh.data.log import BanditLog, header_of, is_long, rounds_of
from reweigh.data.places import by_bin
from reweigh.data.views import sampled
from reweigh.io.ingest.clues import DATES
from reweigh.io.ingest.late_rewards.since import Since
from reweigh.io.ingest.late_rewards.window import Clock, Rewards, Settlement, latest_believed
from reweigh.io.ingest.log_builder import uneven_skips

LATE = "late rewards"
_MATTERS = 0.35  # standard errors: an interval that is off by less still covers 93%
_LEAST_SHARE = 0.1
_SURE_TO_SEE = 15  # so many rewards fail to come by chance less than once in a million times


def uneven_by_action(
    log: BanditLog, rows: np.ndarray, what: str, advice: str, among: np.ndarray | None = None
) -> dict[str, str]:
    """Whether some actions have more than their share of those rows, among all or the marked."""
    if not len(rows):
        return {}
    actions = _actions(log := by_bin(log) if log.action_range else log)
    parts = actions[np.unique(rows)], actions if among is None else actions[among]
    affected, rounds = (np.bincount(each, minlength=log.n_actions) for each in parts)
    return uneven_skips(affected, rounds, log.action_labels, what, advice)


def still_arriving(
    log: BanditLog,
    decided: np.ndarray,
    clock: Clock,
    came: Rewards,
    first: int,
    step: float = 0.0,
    what: str = "Rewards",
) -> dict[str, str]:
    """Whether rewards were still arriving when they were exported, in numbers that matter.

    A delay can show only in the rounds that are old enough, so each reward stands for some that
    the others have yet to get. Delays longer than the log cannot show at all. They are taken to
    bring as much again as its longest quarter did. `step` is how finely the times are given.

    Only the rounds from the row `first` on will be used. All that are still waiting may be there.
    """
    rows, amounts, times = came.only(np.isfinite(came.times))
    if not amounts.any():
        return {}
    delays, ages = (times - decided[rows]).clip(0), np.sort(latest_believed(times) + step - decided)
    old_enough = np.maximum(1 - ages.searchsorted(delays) / len(ages), _LEAST_SHARE)
    # A rare, large reward may as well come last by chance.
    usual = np.minimum(np.abs(amounts), np.abs(amounts).mean())
    too_young = np.minimum((1 - old_enough) * len(log) / (len(log) - first), 1)
    lacking = usual * (too_young + (delays > 0.75 * ages[-1]) * (ages[-1] > 0)) / old_enough
    lacking[lacking.argmax()] = 0  # one straggler shows nothing
    actions = _actions(log)
    plays = np.maximum(np.bincount(actions), 1)
    totals = np.bincount(rows, amounts, len(log))
    gaps = np.bincount(actions[rows], lacking - 3 * usual.mean() / len(rows), len(plays)) / plays
    used = np.maximum(np.bincount(actions[first:], minlength=len(plays)), 1)
    errors = (totals.std() or abs(totals[0])) / np.sqrt(used)
    if (gaps / errors).max() <= _MATTERS:
        return {}
    slow = clock.shown_length(np.quantile(delays, 0.9))
    return {
        LATE: f"{what} were still arriving when they were exported: one in ten came "
        f"more than {slow} after its action, and the latest rounds have not had so long. That is "
        "unfair to an action whose rewards are slow. Say how long a round waits, with --window."
    }


def still_arriving_by_own_dates(log: BanditLog, since: Since) -> dict[str, str]:
    """For a table that has, beside each reward, a date which only the rewarded rounds have."""
    roles = header_of(log).roles
    if len(names := [*filter(None, [roles.time]), *roles.clues(DATES).values()]) < 2:
        return {}
    if is_long(log):  # what follows takes memory for every round, and a sample clears most logs
        some = rounds_of(sampled(log)[0])
        if all(np.mean(np.isfinite(some.extras[n]) == (some.rewards != 0)) < 0.95 for n in names):
            return {}
    blocks = [(b.rewards, {n: rounds_of(b).extras[n] for n in names}) for b in log.blocks()]
    rewards = np.concatenate([paid for paid, _ in blocks])
    decided, *others = (np.concatenate([extras[name] for _, extras in blocks]) for name in names)
    if decided.dtype.kind == "M":
        decided = decided.astype(float) / 1e6
    elif roles.time is not None or len(others) > 1:
        return {}
    elif np.isnan(decided).any():  # of two columns, the action's time is the one that is whole
        decided, others = others[0], [decided]
    faults: dict[str, str] = {}
    for times in others if np.isfinite(decided).all() else ():
        rows, step = np.flatnonzero(np.isfinite(times)), 86_400 * (not (times % 86_400 > 0).any())
        is_of_rewards = (
            0 < len(rows) < len(log) and np.mean(np.isfinite(times) == (rewards != 0)) > 0.99
        )
        if is_of_rewards and (times[rows] + step >= decided[rows]).all():
            came = Rewards(rows, rewards[rows], times[rows])
            clock = Clock.of(False, decided.max())
            faults |= still_arriving(log, decided, clock, came, since.first_row(log), step)
    return faults


def stale_export(settled: Settlement, end: float, now: float) -> dict[str, str]:
    """Rewards that `end` well before the decisions make closed rounds look unrewarded."""
    times, window = settled.times, settled.window
    after = (times > end) & (times <= now)
    if settled.rewarded[~after].sum() * after.sum() <= _SURE_TO_SEE * len(times):
        return {}
    unfinished = int((settled.closed & ~window.has_closed(times, end)).sum())
    fault = (
        f"The rewards end at {window.clock.shown(end)}, but the decisions go on to "
        f"{window.clock.shown(times[-1])}. If the rewards were exported earlier, "
        f"{unfinished:,} rounds may lack theirs: export both up to the same time."
    )
    return {"end of rewards": fault} if unfinished else {}


def _actions(log: BanditLog) -> np.ndarray:
    log = by_bin(log) if log.action_range else log
    return np.concatenate([block.actions for block in log.blocks()])
