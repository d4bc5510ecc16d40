"""Which rounds of a log are learned from, and which are kept for judging."""

import warnings
from collections.abc import Sequence

import numpy as np

from reweigh._support.validation import real_number, whole_number
from reweigh.data.log import BanditLog, header_of, require_log
from reweigh.data.units import unit_hashes
from reweigh.data.views import only_rows
from reweigh.evaluation.diagnostics._audit import Audit, as_drawn


def split_log(
    log: BanditLog, holdout: float = 0.25, *, seed: int = 0
) -> tuple[BanditLog, BanditLog]:
    """Cut a log into rounds to learn from and later rounds to judge on, as `reweigh learn` does.

    The cut falls between batches. If the log has units, each goes whole to one side: that of one
    of its rounds, drawn at random. So frequent customers are as likely to be held out as others.
    A fixed design whose rows are sorted by action is cut at random.

    Args:
        log: The rounds, in time order.
        holdout: About what share of them to keep for judging.
        seed: The seed of those draws.

    Returns:
        The two logs.

    Examples:
        >>> log = BanditLog(None, [0, 1] * 50, [0.0, 1.0] * 50, propensities=[0.5] * 100)
        >>> [len(part) for part in split_log(log)]
        [75, 25]
    """
    real_number("holdout", holdout, 0, 1, strict=True)
    later = held_out(log, Audit(require_log(log)), holdout, seed)
    return only_rows(log, ~later), only_rows(log, later)


def held_out(log: BanditLog, audit: Audit, holdout: float = 0.25, seed: int = 0) -> np.ndarray:
    cuts, is_sorted = [rounds_to_learn(len(log), holdout)], audit.is_sorted and audit.is_fixed
    return stages(as_drawn(log, audit.recurrence), cuts, seed, is_sorted) == 1


def rounds_to_learn(rounds: int, holdout: float) -> int:
    if real_number("holdout", holdout, 0, 1) == 0:
        return rounds
    if holdout == 1 or rounds < 2:
        raise ValueError(
            f"a holdout of {holdout} leaves none of {rounds:,} round(s) to learn from; "
            "a holdout of 0 learns from all, and gives no interval"
        )
    return min(max(round(rounds * (1 - holdout)), 1), rounds - 1)


def stages(log: BanditLog, cuts: Sequence[int], seed: int, is_sorted: bool) -> np.ndarray:
    """Each round's stage, counted from 0, where the log is cut near these rows. None is empty.

    Rows that are sorted by their actions or rewards are taken in random order, within each time.
    """
    places, rng = np.arange(len(log)), np.random.default_rng(whole_number("seed", seed))
    if is_sorted:
        name = header_of(log).roles.time
        times = [np.unique(log.extras[name], return_inverse=True)[1]] if name else []
        places[np.lexsort([rng.permutation(len(log)), *times])] = np.arange(len(log))
    if unit_hashes(log[:1]) is not None:
        units = np.concatenate([np.asarray(unit_hashes(block)) for block in log.blocks()])
        order = rng.permutation(len(log))
        _, drawn, unit = np.unique(units[order], return_index=True, return_inverse=True)
        places[order] = places[order[drawn]][unit]
    stage = np.searchsorted(cuts if is_sorted else _between_batches(log, cuts), places, "right")
    used, stage = np.unique(stage, return_inverse=True)
    if len(used) < 2:
        raise ValueError("the log has too few units for some to be held out")
    return stage


def _between_batches(log: BanditLog, wanted: Sequence[int]) -> list[int]:
    starts = np.flatnonzero(np.diff(np.concatenate([block.batches for block in log.blocks()]))) + 1
    if len(starts):
        return [int(starts[np.abs(starts - row).argmin()]) for row in wanted]
    if log.shared_draws:
        raise ValueError("the log is one batch of dependent rounds, so none can be held out")
    warnings.warn(
        f"The log is a single batch, so it is cut within it, at {wanted[-1]:,}.", stacklevel=2
    )
    return list(wanted)
