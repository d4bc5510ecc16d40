"""Features that a policy gains nothing by: row ids, and a candidate's own reward."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from reweigh.data.log import BanditLog, header_of, rounds_of
from reweigh.evaluation.diagnostics._diagnosis import Finding

_FEWEST_ROUNDS = 10
_MOST_ROUNDS, _MOST_CELLS = 16_384, 500_000
_ADVICE = "If so, leave it out with --ignore."
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|index))$|[a-z](Id|ID)$")


def leak_findings(log: BanditLog, explained: Collection[str]) -> Iterator[Finding]:
    """Judged from the log's first rounds. These are signs, and no proof either way."""
    if len(log) < _FEWEST_ROUNDS:
        return
    rounds = rounds_of(log[: min(_MOST_ROUNDS, _MOST_CELLS // (len(log.feature_names) + 1) + 1000)])
    said = " ".join(log.warnings)
    for name, values in zip(log.feature_names, rounds.contexts.T, strict=True):
        is_new = name not in explained and f"Column {name!r} holds dates" not in said
        if is_new and _is_row_id(name, np.nan_to_num(values), name in header_of(log).categories):
            fault = "looks like a row id, which says nothing about a new round"
            yield Finding("row_id", f"Column {name!r} {fault}.", _ADVICE)
    if (catalogue := header_of(log).catalogue) is None or catalogue.is_fixed:
        return
    assert rounds.offers is not None
    table = catalogue.features
    played = table.matrix[rounds.offers[np.arange(rounds.size), rounds.actions]]
    for name, values in zip(table.names, np.nan_to_num(played).clip(-1e100, 1e100).T, strict=True):
        if name not in (*explained, *table.categories) and _gives_away(values, rounds.rewards):
            fault = "gives away the reward, so it may not be known before the action is chosen"
            yield Finding("reward_leak", f"The candidates' column {name!r} {fault}.", _ADVICE)


def _is_row_id(name: str, values: np.ndarray, is_category: bool) -> bool:
    if (values % 1 > 0).any() or len(np.unique(values)) < 0.95 * len(values):
        return False
    steps = np.diff(values)
    counts_rows = np.ptp(values) < 1.05 * len(values) or (steps > 0).all() or (steps < 0).all()
    return is_category or bool(counts_rows or _ID_NAME.search(name))


def _gives_away(values: np.ndarray, rewards: np.ndarray) -> bool:
    """Whether a threshold parts two rewards, or a line gives them all."""
    levels, counts = np.unique(rewards, return_counts=True)
    if len(rewards) - counts.max() < 3 or values.std() == 0:
        return False
    if len(levels) == 2:
        low, high = (values[rewards == level] for level in levels)
        return bool(low.max() < high.min() or high.max() < low.min())
    return bool(abs(np.corrcoef(values, rewards / np.abs(rewards).max())[0, 1]) > 0.99)
