"""Rows that stand for many rounds, as in a table that was grouped or thinned."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from reweigh._support.documents import fingerprint
from reweigh._support.labels import name_key
from reweigh._support.validation import refuse_rows
from reweigh.data.extras import ROW
from reweigh.data.log import BanditLog, header_of, held_log, rounds_of, stored_log, with_header
from reweigh.data.rounds import Rounds
from reweigh.data.units import centred
from reweigh.data.views import sampled
from reweigh.io.ingest.clues import UNUSED
from reweigh.policy.matching import column_name

_COUNT_NAME = re.compile(
    r"((n|num|number_of|total)_?)?"
    r"(rows|rounds|obs|observations|samples|impressions|trials|users|visitors|recipients)"
    r"|((row|round|sample|sampling|case|survey|freq|frequency|event|impression|user)_?)?"
    r"(counts?|cnt|weights?|wt)(_star\(\)|\(.*\))?|n|freq"
)
_EVIDENCE = 14.0  # nats: chance alone passes this less than once in a million times
_FEW, _SAMPLE_ROWS, _MOST_HELD, _MOST_ROUNDS = 10, 4096, 10**6, 10**9
_FEWEST_MEANS = 8  # effective rows of an action, from which the spread of means can be told


def counted(log: BanditLog, count: str, whole: BanditLog) -> BanditLog:
    """With as many rounds for each row as that kept column says.

    A mean of 0s and 1s is spread back into those. Other means say nothing of the spread within a
    row, so a row's rounds are then one unit. They are numbered as in `whole`, which ends in them.
    """
    header, name = header_of(log), column_name(log, count, "of counts")
    if header.count == name:  # it was saved after that was done
        return log
    rows, roles, all_counts = rounds_of(log), header.roles, row_counts(whole, count)
    counts, first = all_counts[-len(log) :], int(all_counts[: -len(log)].sum())
    outcomes = {"": rows.rewards} | {metric: rows.extras[metric] for metric in roles.metrics}
    means = {key: y for key, y in outcomes.items() if not _is_a_key(y, rows, counts, roles.time)}
    rates = [key for key, y in means.items() if _is_rate(y, counts)]
    roles = replace(roles, id=None, keep=(*roles.keep, *filter(None, [roles.id])))
    faults, note = {**header.faults}, f"Each row is read as so many rounds as {name!r} says."
    if len(rates) < len(means):
        roles = replace(roles, unit=roles.unit or ROW)
        sizes, squares = (np.bincount(rows.actions, 1.0 * counts**power) for power in (1, 2))
        if (sizes**2 < _FEWEST_MEANS * squares).any():
            faults["means"] = (
                "The rows hold means, and some action has too few rows to show how its rewards "
                "vary. Export more rows, or a rate of 0s and 1s with all its digits."
            )
        if any(_are_totals(y, counts) for y in means.values()):
            faults["means"] = (
                f"The rewards or a metric look like totals, but a row must hold the mean of its "
                f"rounds. Divide them by {name!r}."
            )
    elif rates:
        note += " A rate is taken for the share of them that had 1, where the others had 0."
    header = replace(
        header,
        run_id=fingerprint(header.run_id, all_counts),
        roles=roles,
        count=name,
        notes=(*header.notes, note),
        faults=faults,
    )
    starts, by_row = first + np.append(0, counts.cumsum()), roles.unit == ROW
    read = partial(_read_counted, rows, starts, rates, len(whole) - len(log) if by_row else None)
    log = stored_log(header, read, int(counts.sum()), first)
    return log if len(log) > _MOST_HELD else held_log(header, rounds_of(log), first)


def row_counts(log: BanditLog, count: str) -> np.ndarray:
    """How many rounds each row stands for, by that kept column."""
    counts = rounds_of(log).extras[name := column_name(log, count, "of counts")]
    if counts.dtype.kind not in "if":
        raise ValueError(f"column {name!r} holds counts, so it must have a number in every row")
    refuse_rows(
        ~((counts >= 0) & (counts == counts.round())),
        lambda row: f"the count in column {name!r} must be a whole number, not {counts[row]}",
    )
    if not 0 < counts.sum(dtype=float) <= _MOST_ROUNDS:
        raise ValueError(f"the counts in {name!r} must add up to from 1 to {_MOST_ROUNDS:,} rounds")
    return counts.astype(np.int64)


def with_count_faults(log: BanditLog, ignored: Collection[str]) -> BanditLog:
    """A column that looks like a count must be given a role, or else there is no verdict."""
    header = header_of(log)
    unused = header.roles.clues(UNUSED)
    if header.count or not (header.unvouched or unused):
        return log
    sample = rounds_of(sampled(log, _SAMPLE_ROWS)[0])
    columns = dict(zip(log.feature_names, np.ascontiguousarray(sample.contexts.T), strict=True))
    columns |= {name: 1.0 * sample.extras[clue] for name, clue in unused.items()}
    is_discrete = len(columns) <= _FEW and not any(
        (each % 1 > 0).any() for each in columns.values()
    )
    faults = {
        name: f"Column {name!r} may say how many rounds each row stands for. Say what it is: name "
        "it in --count, --features or --ignore."
        for name in (*header.unvouched, *unused)
        if name not in header.categories and name_key(name) not in map(name_key, ignored)
        if _is_count(name, columns, sample, is_discrete)
    }
    return with_header(log, faults={**header.faults, **faults})


def _is_count(name: str, columns: dict[str, np.ndarray], sample: Rounds, is_discrete: bool) -> bool:
    """Judged by its name, by rewards that are like means of so many, or by rows that are groups."""
    values = columns[name]
    if (
        not 0 <= values.min() <= values.max() < 1e12
        or (values <= 1).all() & (values % 1 == 0).all()
    ):
        return False
    named = bool(_COUNT_NAME.fullmatch(re.sub(r"[\s-]+", "_", name.lower())))
    if named and values.min() > 0 and not _is_measurement(values):
        return True
    if (values % 1 > 0).any():
        return False
    if _are_means(sample, values):
        return True
    if not (named or (is_discrete and _varies_freely(values))):
        return False
    others = [*(each for other, each in columns.items() if other != name), sample.actions]
    return _is_grouped_by(others) or _is_grouped_by([*others, sample.rewards])


def _is_a_key(outcomes: np.ndarray, rows: Rounds, counts: np.ndarray, time: str | None) -> bool:
    """Whether all the rounds of a row had its outcome, as where the table was grouped by that."""
    if np.isin(np.nan_to_num(outcomes[counts > 1]), (0, 1)).all():
        return True
    times = [np.unique(rows.extras[time], return_inverse=True)[1]] if time else []
    keys = np.nan_to_num(np.column_stack([rows.contexts, rows.actions, *times, outcomes]))
    cells, groups, levels = (len(np.unique(k, axis=0)) for k in (keys[:, :-1], keys, keys[:, -1]))
    return groups == len(keys) >= 2 * max(cells, levels)


def _are_totals(outcomes: np.ndarray, counts: np.ndarray) -> bool:
    """A mean does not grow with its count, and is seldom whole."""
    if (outcomes % 1 > 0).any() or not (np.ptp(outcomes) and np.ptp(counts)):
        return False
    return bool(np.corrcoef(outcomes, counts)[0, 1] > 0.5)


def _is_rate(means: np.ndarray, counts: np.ndarray) -> bool:
    is_exact = (np.abs(means * counts - (means * counts).round()) < 0.01).all()
    return bool(
        0 <= means.min() <= means.max() <= 1 and (is_exact or _are_made_whole(means, counts))
    )


def _are_made_whole(means: np.ndarray, counts: np.ndarray) -> bool:
    """Whether each is a whole number over its count, to the last digit, and beyond chance."""
    digits = next((d for d in range(1, 7) if np.abs(means - means.round(d)).max() < 1e-9), 7)
    slack, totals = 0.51 * 10.0**-digits * counts, means * counts
    if (np.abs(totals - totals.round()) > slack).any():
        return False
    return bool(-np.log(np.clip(2 * slack, 0.1, 1))[means % 1 > 0].sum() > _EVIDENCE)


def _are_means(sample: Rounds, counts: np.ndarray) -> bool:
    """Whether they make the rewards whole, or the rewards' spread falls with their root."""
    rewards = sample.rewards
    if len(np.unique(rewards)) < min(_FEW, len(rewards) / 2) or counts.min() == counts.max():
        return False
    if counts.min() > 0 and any(_are_made_whole(rewards / each, counts) for each in (1, 100)):
        return True
    small, large = counts <= np.quantile(counts, 0.3), counts >= np.quantile(counts, 0.7)
    if min(small.sum(), large.sum()) < _FEW or counts[large].mean() < 3 * counts[small].mean():
        return False
    rewards = rewards / np.abs(rewards).max()
    spreads = [np.abs(centred(sample.actions[own], rewards[own])).mean() for own in (small, large)]
    levels = [abs(rewards[own].mean()) for own in (small, large)]
    doubt = 4 * np.sqrt(0.6 / small.sum() + 0.6 / large.sum())
    # An amount that falls with a feature varies less as well.
    fall = np.clip(levels[0] / max(levels[1], 1e-12), 1, None) if rewards.min() >= 0 else 1
    return bool(spreads[0] > spreads[1] * fall * max(np.exp(doubt), 1.5))


def _is_measurement(values: np.ndarray) -> bool:
    """As a body's weight is: many values, close around a large mean."""
    return bool(
        len(np.unique(values)) > _FEW and values.min() > 2 and values.std() < values.mean() / 2
    )


def _varies_freely(values: np.ndarray) -> bool:
    """Unlike a row's number, or a code that the other columns settle."""
    return bool(np.ptp(values) > _FEW < len(np.unique(np.diff(values))))


def _is_grouped_by(columns: list[np.ndarray]) -> bool:
    """Whether no two rows agree in these, although many would if rows were single rounds."""
    rows = len(columns[0])
    pairs, groups = rows * (rows - 1) / 2, np.zeros(rows, dtype=np.int64)
    for values in columns:
        _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        pairs *= int(counts @ (counts - 1)) / max(rows * (rows - 1), 1)
        if pairs < _EVIDENCE:
            return False
        groups = np.unique(groups * len(counts) + codes, return_inverse=True)[1]
    return bool(groups.max() == rows - 1)


def _read_counted(
    table: Rounds,
    starts: np.ndarray,
    rates: list[str],
    first_unit: int | None,
    start: int,
    stop: int,
) -> Rounds:
    """`first_unit` is the number of the table's first row, if each row is a unit."""
    numbers = np.arange(start, stop)
    rows = starts.searchsorted(numbers, "right") - 1
    rounds, within = table.take(rows), numbers - starts[rows]
    units = {} if first_unit is None else {ROW: first_unit + rows}
    outcomes = {"": rounds.rewards, **rounds.extras, **units}
    for key in rates:  # the 1s are spread evenly, so that any stretch of the row has its share
        size = starts[rows + 1] - starts[rows]
        ones = (outcomes[key] * size).round().astype(np.int64)
        outcomes[key] = 1.0 * ((within + 1) * ones // size - within * ones // size)
    return rounds._replace(rewards=outcomes.pop(""), source_rows=None, extras=outcomes)
