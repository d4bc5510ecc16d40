"""Parts of a log: the rounds that are held out, those of a test's period, and segments."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from reweigh._support.labels import Label, label_text
from reweigh._support.sampling import spread_sample
from reweigh._support.validation import real_number, whole_number
from reweigh.data.extras import TIME_CLUE, mix
from reweigh.data.log import (
    BanditLog,
    batch_start,
    columns_of,
    each_block,
    first_row_of,
    header_of,
    is_long,
)
from reweigh.data.places import by_place
from reweigh.data.units import Recurrence, find_recurrence, unit_hashes
from reweigh.data.views import Marker, only_rows, rows_in, sampled
from reweigh.evaluation.diagnostics._audit import Audit, as_drawn, is_sorted_design, like_outcomes
from reweigh.evaluation.diagnostics._sampling import Ranges
from reweigh.policy.matching import column_name, column_of

MISSING, OTHERS = "(missing)", "(others)"
_MOST_LEVELS, _MOST_NUMBERS, _BANDS = 50, 20, 5
_ALARM = 4.5  # standard errors
_FEWEST_ROUNDS, _LEVELLED_ROUNDS = 30, 2**20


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
    return only_rows(log, lambda block: ~later(block)), only_rows(log, later)


def held_out(
    log: BanditLog,
    recurrence: Recurrence | None,
    is_sorted: bool,
    holdout: float = 0.25,
    seed: int = 0,
) -> Marker:
    cuts = [rounds_to_learn(len(log), holdout)]
    stage_of, _ = stages(as_drawn(log, recurrence), cuts, seed, is_sorted)
    return lambda block: stage_of(as_drawn(block, recurrence)) == 1


def rounds_to_learn(rounds: int, holdout: float) -> int:
    if real_number("holdout", holdout, 0, 1) == 0:
        return rounds
    if holdout == 1 or rounds < 2:
        raise ValueError(
            f"a holdout of {holdout} leaves none of {rounds:,} round(s) to learn from; "
            "a holdout of 0 learns from all, and gives no interval"
        )
    return min(max(round(rounds * (1 - holdout)), 1), rounds - 1)


def stages(
    log: BanditLog, cuts: Sequence[int], seed: int, is_sorted: bool
) -> tuple[Callable[[BanditLog], np.ndarray], int]:
    """Gives each round's stage, counted from 0, where the log is cut near these rows; and how many
    there are. None is empty.
    """
    place_of = _places(log, whole_number("seed", seed), is_sorted)
    edges = cuts if is_sorted else _between_batches(log, cuts)

    def rough(block: BanditLog) -> np.ndarray:
        return np.searchsorted(edges, place_of(block), "right")

    sizes = each_block(log, lambda block: np.bincount(rough(block), minlength=len(cuts) + 1))
    if len(used := np.flatnonzero(np.sum(sizes, axis=0))) < 2:
        raise ValueError("the log has too few units for some to be held out")
    return lambda block: used.searchsorted(rough(block)), len(used)


def _places(log: BanditLog, seed: int, is_sorted: bool) -> Callable[[BanditLog], np.ndarray]:
    """Gives the row that each round is taken to be in. All of a unit's rounds have the same.

    Rows that are sorted by their actions or rewards are taken in random order, within each time.
    """
    has_units, rng = header_of(log).roles.unit is not None, np.random.default_rng(seed)
    if not (is_sorted or has_units):
        return partial(rows_in, log)
    if is_long(log):  # a draw that needs no memory for each round or unit
        salt, count = rng.integers(2**63, dtype=np.uint64), np.uint64(len(log))

        def drawn_rows(block: BanditLog) -> np.ndarray:
            if (keys := unit_hashes(block)) is None:
                keys = mix(rows_in(log, block).astype(np.uint64))
            return (mix(keys + salt) % count).astype(np.int64)

        return drawn_rows
    places = np.arange(len(log))
    if is_sorted:
        name = header_of(log).roles.time
        times = [np.unique(log.extras[name], return_inverse=True)[1]] if name else []
        places[np.lexsort([rng.permutation(len(log)), *times])] = np.arange(len(log))
    if has_units:
        units = np.concatenate([np.asarray(unit_hashes(block)) for block in log.blocks()])
        order = rng.permutation(len(log))
        _, drawn, unit = np.unique(units[order], return_index=True, return_inverse=True)
        places[order] = places[order[drawn]][unit]
    return lambda block: places[rows_in(log, block)]


def _between_batches(log: BanditLog, wanted: Sequence[int]) -> list[int]:
    def nearest(row: int) -> int:
        if (start := batch_start(log, row)) == row > 0:
            return row
        following = first_row_of(log, int(log[row : row + 1].batches[0]) + 1, len(log))
        inside = [edge for edge in (start, following) if 0 < edge < len(log)]
        return min(inside, key=lambda edge: abs(edge - row))

    if log[:1].batches[0] != log[-1:].batches[0]:
        return [*map(nearest, wanted)]
    if log.shared_draws:
        raise ValueError("the log is one batch of dependent rounds, so none can be held out")
    warnings.warn(
        f"The log is a single batch, so it is cut within it, at {wanted[-1]:,}.", stacklevel=2
    )
    return list(wanted)


def randomised_stretch(log: BanditLog) -> tuple[BanditLog, str] | None:
    """Its rounds, and what to say of leaving out the others.

    Those say nothing of any other action, but they are about the same kind of people. That is not
    so if a rule picked them by their contexts, and then there is no such stretch.
    """
    if header_of(log).grid:  # a density of 1 leaves other amounts a chance
        return None
    if log.has_masks or max(log[:1].propensities[0], log[-1:].propensities[0]) < 1:
        return None
    drawn = only_rows(log, lambda block: block.propensities < 1)
    if len(drawn) < _FEWEST_ROUNDS or drawn.run_id != log.run_id:  # too few, or not all in a row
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
        f"In {len(log) - len(drawn):,} of {len(log):,} rounds, before or after the test, the "
        "propensity is 1. They say nothing of other actions, and are left out: the estimate is "
        "about the rounds that were randomised."
    )


def segments(log: BanditLog, by: str, audit: Audit) -> dict[Label, Marker]:
    """Which rounds each level has, if any. Many numbers are cut into bands, and rare levels pooled.

    A long log's levels are those of a sample.
    """
    name, step = segment_column(log, by, audit), -(-len(log) // _LEVELLED_ROUNDS)

    def present(block: BanditLog) -> tuple[np.ndarray, np.ndarray]:
        values = column_of(block, name)
        rows = np.flatnonzero(~(np.equal(values, np.array(None)) | (values != values)))
        return rows, values[rows]

    def some(block: BanditLog) -> np.ndarray:
        values = present(block)[1]
        values = values if values.dtype == object else np.sort(values)  # so with both ends
        return values[spread_sample(values, max(len(values) // step, 2))]

    levels, counts = np.unique(np.concatenate(each_block(log, some)), return_counts=True)
    if levels.dtype == object:
        levels = levels[np.sort(np.argsort(-counts, kind="stable")[:_MOST_LEVELS])]
    lows = highs = levels
    if levels.dtype != object and len(levels) > _MOST_NUMBERS:
        shares = np.arange(1, _BANDS + 1) * counts.sum() / _BANDS
        ends = np.unique(counts.cumsum().searchsorted(shares))
        lows, highs = levels[np.append(0, ends[:-1] + 1)], levels[ends]
    is_banded = lows is not highs
    names = [
        f"{_plain(low)} to {_plain(high)}" if is_banded else _plain(low)
        for low, high in zip(lows, highs, strict=True)
    ]

    def is_in(code: int, block: BanditLog) -> np.ndarray:
        rows, values = present(block)
        codes = np.full(len(block), len(names) + 1)
        codes[rows] = places = highs.searchsorted(values)
        if not is_banded and len(names):
            codes[rows[highs[places.clip(max=len(names) - 1)] != values]] = len(names)
        return codes == code

    return {each: partial(is_in, code) for code, each in enumerate([*names, OTHERS, MISSING])}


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
