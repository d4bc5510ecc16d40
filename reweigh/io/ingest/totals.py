"""Telling a spreadsheet's totals rows from rounds whose action or category is called "Total"."""

import re
from collections.abc import Collection, Mapping, Sequence

import duckdb

from reweigh.io.readers.source_table import SourceTable

_TOTAL = r"(?i)^\s*(totals?|totale|totaal|sum|summe|gesamt|average|avg|mean)\s*(\(.*\))?(:.*)?\s*$"
_SUBTOTAL = r"(?i)^\s*(grand |sub[- ]?)total\s*(\(.*\))?:?\s*$"
_OF_GROUP = r"(?i)\S\s+total\s*$"  # "Paris Total", but also a product's name
_ANY_WORD = "(?i)tota|sum|gesamt|average|avg|mean"
_FLAW = "this is a totals row, not a round. Remove it"


def may_mark_totals(text: str) -> bool:
    return bool(re.search(_ANY_WORD, text))


def marks_sql(
    table: SourceTable, action: str | None, search: bool, ordinary: Mapping[int, str] = {}
) -> str:
    """The columns `flaw` and `total`: a word for a total in the action column, or in the first.

    `ordinary` has SQL, by a column's position, for cells that are known to hold no such word.
    """
    places = {table.require(action): "action"} if action else {}
    cells = {
        role: position
        for position, role in (places | {0: places.get(0, "first")}).items()
        if search and table.types[position] in ("cell", "string", "category")
    }
    words = ""
    for role, position in cells.items():
        cell = f"c{position}::VARCHAR"
        # These tests are quick, and pass over numbers, dates and nearly all other text.
        worded = f"{cell} >= ':' OR {cell} < '-' OR contains({cell}, 'l') OR contains({cell}, 'L')"
        found = f"CASE WHEN {worded} THEN regexp_matches({cell}, '{_ANY_WORD}') END"
        words += (
            f"CASE WHEN {ordinary.get(position, 'false')} THEN NULL "
            f"WHEN ({found}) IS NOT TRUE THEN NULL "
            f"WHEN regexp_matches({cell}, '{_SUBTOTAL}') THEN 'subtotal' "
            f"WHEN regexp_matches({cell}, '{_TOTAL}') "
            f"THEN '{role} ' || lower(regexp_extract({cell}, '{_TOTAL}', 1)) "
            f"WHEN regexp_matches({cell}, '{_OF_GROUP}') THEN 'group:' || trim({cell}) END, "
        )
    known = " AND ".join(ordinary.get(position, "false") for position in cells.values()) or "true"
    return f"CASE WHEN {known} THEN NULL ELSE coalesce({words}NULL::VARCHAR) END AS total, flaw"


def flag_totals(
    database: duckdb.DuckDBPyConnection, missing: Sequence[str], actions: Collection[str]
) -> None:
    """Give totals rows their flaw. `missing` is SQL for each cell, and `actions` surely exist.

    A word is a real label if it recurs among the rounds, in rows as full as the others.
    """
    if not database.execute("SELECT 1 FROM cells WHERE total IS NOT NULL LIMIT 1").fetchall():
        return
    database.execute(f"UPDATE cells SET flaw = '{_FLAW}' WHERE total = 'subtotal'")
    query = f"""
        WITH counted AS NOT MATERIALIZED (
            SELECT rowid AS id, part, line, total, list_sum([{", ".join(missing)}]::INT[]) AS gaps
            FROM cells WHERE flaw IS NULL
        ), plain AS (
            SELECT part, min(line) AS top, max(line) AS bottom, max(gaps) AS most
            FROM counted WHERE total IS NULL GROUP BY part
        ), marked AS (
            SELECT id, part, total, line NOT BETWEEN top AND bottom AS outside,
                   gaps > most AS emptier
            FROM counted JOIN plain USING (part) WHERE total IS NOT NULL
        ), unreal AS (
            SELECT total FROM marked WHERE NOT list_contains($real::VARCHAR[], total) GROUP BY total
            HAVING bool_and(emptier)
                OR (bool_and(outside) AND count(*) <= 3 * count(DISTINCT part)
                    AND total NOT LIKE 'group%')
                OR (count(*) = 1 AND regexp_matches(total, '^action|^first tota'))
        )
        UPDATE cells SET flaw = '{_FLAW}' || CASE WHEN total LIKE 'action%'
            THEN ', or if it is an action, list the actions with --actions' ELSE '' END
        WHERE rowid IN (
            SELECT id FROM marked WHERE total IN (FROM unreal)
                OR (outside AND emptier AND NOT list_contains($real::VARCHAR[], total))
        )
    """
    words = (re.match(_TOTAL, action) for action in actions)
    real = [f"action {word[1].lower()}" for word in words if word]
    real += [f"group:{action}" for action in actions if re.search(_OF_GROUP, action)]
    database.execute(query, {"real": real})
