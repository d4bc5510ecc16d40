"""Parts of a log: the rounds that are held out, those of a test's period, and segments."""

import warnings
from collections.abc import Sequence

import numpy as np

from reweigh._support.labels import Label, label_text
from reweigh._support.validation import real_number, whole_number
from reweigh.data.extras import TIME_CLUE
from reweigh.data.log import BanditLog, by_place, columns_of, header_of
from reweigh.data.units import Recurrence, find_recurrence, unit_hashes
from reweigh.data.views import only_rows, sampled
from reweigh.evaluation.diagnostics._audit import Audit, as_drawn, is_sorted_design, like_outcomes
from reweigh.evaluation.diagnostics._sampling import Ranges
from reweigh.policy.matching import column_name, column_of

MISSING, OTHERS = "(missing)", "(others)"
_MOST_LEVELS, _MOST_NUMBERS, _BANDS = 50, 20, 5
_ALARM = 4.5  # standard errors
_FEWEST_ROUNDS = 30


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
    recurrence = find_recurrence(by_place(log))
    later = held_out(log, recurrence, is_sorted_design(log, recurrence), holdout, seed)
    return only_rows(log, ~later), only_rows(log, later)


def held_out(
    log: BanditLog,
    recurrence: Recurrence | None,
    is_sorted: bool,
    holdout: float = 0.25,
    seed: int = 0,
) -> np.ndarray:
    cuts = [rounds_to_learn(len(log), holdout)]
    return stages(as_drawn(log, recurrence), cuts, seed, is_sorted) == 1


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


def segments(log: BanditLog, by: str, audit: Audit) -> dict[Label, np.ndarray]:
    """Which rounds each level has. Many numbers are cut into bands, and rare levels pooled."""
    name = segment_column(log, by, audit)
    values = np.concatenate([column_of(block, name) for block in log.blocks()])
    missing = np.equal(values, np.array(None)) | (values != values)
    levels, codes, counts = np.unique(values[~missing], return_inverse=True, return_counts=True)
    names = [_plain(level) for level in levels[: _MOST_NUMBERS + 1]]
    if values.dtype == object:
        kept = np.sort(np.argsort(-counts, kind="stable")[:_MOST_LEVELS])
        names = [*levels[kept], *[OTHERS] * (len(kept) < len(levels))]
        codes = np.where(np.isin(codes, kept), kept.searchsorted(codes), len(kept))
    elif len(levels) > _MOST_NUMBERS:
        ends = np.unique(
            counts.cumsum().searchsorted(np.arange(1, _BANDS + 1) * len(codes) / _BANDS)
        )
        starts = np.append(0, ends[:-1] + 1)
        names = [
            f"{_plain(levels[a])} to {_plain(levels[b])}" for a, b in zip(starts, ends, strict=True)
        ]
        codes = ends.searchsorted(codes)
    level = np.full(len(log), len(names))
    level[~missing] = codes
    return {
        each: level == code for code, each in enumerate([*names, *[MISSING] * int(missing.any())])
    }


def segment_column(log: BanditLog, by: str, audit: Audit) -> str:
    return prior_column(log, by, audit, "for segments")


def prior_column(log: BanditLog, name: str, audit: Audit, use: str) -> str:
    """The log's spelling of a column that picks out rounds, and so must not follow the action."""
    roles, reward = header_of(log).roles, header_of(log).reward_name
    is_reward = name == reward and name not in (*roles.names, *log.feature_names)
    name = name if is_reward else column_name(log, str(name), use)
    is_outcome = is_reward or name in (*roles.metrics, *audit.outcomes)
    if name in roles.keep and not audit.blocks_verdict:
        is_outcome = bool(like_outcomes(audit.sample, audit.log.n_actions, [name]))
    if is_outcome:
        raise ValueError(
            f"column {name!r} depends on the action or gives away the reward, so it would bias "
            f"the estimates if used {use}. Choose a column that was known beforehand, and name it "
            "in --features"
        )
    return name


def _plain(level: object) -> Label:
    if isinstance(level, np.datetime64):
        return str(np.datetime_as_string(level, "auto"))
    if isinstance(level, np.number):
        return int(level) if level == int(level) else float(f"{level:.10g}")
    return label_text(level)
