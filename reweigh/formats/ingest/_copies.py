"""Rows that were exported twice, told from rows that are alike by chance."""

import math
from typing import NamedTuple

import numpy as np

from reweigh._core.rounds import Rounds
from reweigh.formats.ingest._layout import Layout
from reweigh.formats.ingest._typed_table import TypedTable

_SAMPLE_ROWS = 200_000
_MOST_COPIES = 5  # a value that is more common than this is taken to be an ordinary one
_FEWEST, _LEAST_SHARE = 10, 0.01
_EVIDENCE = 14.0  # nats: chance alone passes this less than once in a million times


class _Groups(NamedTuple):
    """The groups of one size, of rows that share a key."""

    number: int = 0
    copies: int = 0  # in groups whose rows are all the same
    evidence: float = 0.0
    example: tuple[int, int] | None = None  # a copy's part and line


def copy_warnings(cells: TypedTable, layout: Layout, n_actions: int) -> list[str]:
    """Needs times, features or rewards that seldom recur: other logs repeat themselves anyway."""
    rows = cells.count()
    step = rows // _SAMPLE_ROWS + 1
    context = [*layout.features, *filter(None, [layout.roles.time])]
    for key, is_beyond_chance in ((context, _same_draws), ([layout.outcome], _same_counts)):
        groups = _groups(cells, layout, n_actions, key, step) if key and rows > _FEWEST else {}
        copies = sum(group.copies for group in groups.values())
        if copies >= max(_FEWEST, _LEAST_SHARE * rows / step) and is_beyond_chance(groups):
            part, line = min(group.example for group in groups.values() if group.example)
            return [
                f"At least {copies:,} rows are exact duplicates of others, more than chance "
                f"explains (one is {cells.tables[part].place(line)}). A round that counts twice "
                "makes intervals too narrow: remove the copies."
            ]
    return []


def without_copies(rounds: Rounds) -> Rounds:
    """A copy shares its action and its reward, which would make any feature look like a leak."""
    rows = np.nan_to_num(np.column_stack([rounds.contexts, rounds.actions, rounds.rewards]))
    firsts = np.sort(np.unique(rows, axis=0, return_index=True)[1])
    return rounds.take(firsts)


def _same_draws(groups: dict[int, _Groups]) -> bool:
    """Two rounds in one context share their action only as often as its propensity says."""
    return sum(group.evidence for size, group in groups.items() if size > 1) > _EVIDENCE


def _same_counts(groups: dict[int, _Groups]) -> bool:
    """If f(k) rewards occur k times each, then chance keeps k·f(k)² below (k+1)·f(k-1)·f(k+1)."""

    def bound(size: int, side: int) -> float:
        return max(math.sqrt(groups.get(size, _Groups()).number) + 2.5 * side, 0) ** 2

    return any(
        size * bound(size, -1) ** 2 > (size + 1) * bound(size - 1, 1) * bound(size + 1, 1)
        for size in range(2, _MOST_COPIES)
    )


def _groups(
    cells: TypedTable, layout: Layout, n_actions: int, key: list[str], step: int
) -> dict[int, _Groups]:
    """By size. One key in `step` is looked at, which bounds memory and keeps copies together."""
    whole = ", ".join(
        cells.slot(field.name) for field in cells.fields if field.name != layout.roles.id
    )
    chances = [layout.propensity] if layout.propensity else layout.probabilities.values()
    chance = ", ".join(f"nullif({cells.slot(name)}, 'nan')" for name in chances)
    # The evidence is a bet on `same`, with mean at most 1. Propensities that are too small,
    # by the factor `excess`, would pass for evidence.
    query = f"""
        WITH keyed AS (
            SELECT count(*) AS size, min(hash({whole})) = max(hash({whole})) AS same,
                   avg(1 / greatest({chance}, 1e-6)) AS weight, max((part, line)) AS place
            FROM (SELECT *, hash({", ".join(map(cells.slot, key))}) AS key FROM cells)
            WHERE key % {step} = 0 GROUP BY key
        ), scale AS (
            SELECT greatest(sum(size * weight) / sum(size) / {n_actions}, 1) AS excess FROM keyed
        )
        SELECT size, count(*), sum(same::INT * (size - 1)),
               sum(ln(0.1 + 0.9 * (same AND excess < 2)::INT * weight / excess)),
               min(place) FILTER (same AND size > 1)
        FROM keyed, scale WHERE size <= {_MOST_COPIES} GROUP BY size
    """
    return {size: _Groups(*rest) for size, *rest in cells.database.execute(query).fetchall()}
