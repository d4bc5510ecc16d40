"""Columns that say how many rounds a row stands for, as in a table that was grouped or thinned."""

import re

import numpy as np

from reweigh._core.rounds import Header, Rounds

_COUNT_NAME = re.compile(
    r"((n|num|number_of|total)_?)?(rows|rounds|obs|observations|samples|impressions|trials)"
    r"|((row|round|sample|sampling|case|survey|freq|frequency|event|impression)_?)?"
    r"(counts?|cnt|weights?|wt)(_star\(\)|\(.*\))?|n|freq"
)
_EVIDENCE = 14.0  # nats: chance alone passes this less than once in a million times
_FEW = 10


def count_warnings(header: Header, sample: Rounds) -> list[str]:
    """Judged by a column's name and values, or by rows that are distinct beyond chance."""
    columns = np.ascontiguousarray(sample.contexts.T)
    whole = (columns == columns.round()) | np.isnan(columns)
    is_discrete = len(columns) <= _FEW and whole.all()
    found = []
    for at, (name, values) in enumerate(zip(header.feature_names, columns, strict=True)):
        if name in header.categories or not values.min() >= 0 or (values == 1).all():
            continue
        named = bool(_COUNT_NAME.fullmatch(re.sub(r"[\s-]+", "_", name.lower())))
        if named and values.min() > 0 and not _is_measurement(values):
            found.append(name)
        elif whole[at].all() and (named or is_discrete):
            others = [*np.delete(columns, at, axis=0), sample.actions]
            keys = [others, [*others, sample.rewards]]  # a row's reward may be its group's mean
            if (named or _varies_freely(values)) and any(map(_is_grouped_by, keys)):
                found.append(name)
    return [
        f"Column {name!r} may say how many rounds each row stands for. Every row counts as one "
        "round, so if it does, all means and intervals are wrong: export a row for each round. "
        "If it is a feature, name it otherwise."
        for name in found
    ]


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
