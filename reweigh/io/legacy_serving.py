"""Journals before version 3 and saved Deciders of version 1, in the present formats."""

import json
import sqlite3
import uuid
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

import numpy as np

from reweigh._support.documents import Document, fingerprint
from reweigh.data.columns import Columns

# The tables of a journal before version 3, and how many values a row of each has in version 3.
_JOURNAL_WIDTHS = {
    "settings": 2,
    "features": 2,
    "versions": 5,
    "snapshots": 3,
    "decisions": 14,
    "rewards": 8,
}


@contextmanager
def old_journal_rows(
    database: sqlite3.Connection, all_learned: bool
) -> Iterator[dict[str, Iterable[tuple]]]:
    """Moves the old tables aside, gives the rows of version 3 by table, and then drops them.

    Agents used to learn from every reward as it came, so all count as settled. But where they may
    be the successes alone, agents start afresh, unless they have `all_learned` beyond recall.
    """
    database.execute("DROP INDEX IF EXISTS ids")
    for table in _JOURNAL_WIDTHS:
        database.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    rows: dict[str, Iterable[tuple]] = {name: _padded(database, name) for name in _JOURNAL_WIDTHS}
    [(count, last, low, high)] = database.execute(
        "SELECT count(*), max(decision), min(reward), max(reward) FROM old_rewards"
    )
    if all_learned or count < 32 or low <= 0 <= high or count >= 0.9 * last:
        rows["settled"] = (row[:3] for row in _padded(database, "rewards"))
        rows["settings"] = [*rows["settings"], *[("varied", 1)] * (low != high)]
    else:
        del rows["snapshots"]
        warnings.warn(
            f"Only {count:,} of {last:,} decisions have a reward, and none is 0, so agents "
            "start afresh and leave those out. A window and a missing_reward settle them all.",
            stacklevel=1,
        )
    yield rows
    for table in _JOURNAL_WIDTHS:
        database.execute(f"DROP TABLE old_{table}")


def _padded(database: sqlite3.Connection, table: str) -> Iterator[tuple]:
    for row in database.execute(f"SELECT * FROM old_{table} ORDER BY 1"):
        yield (*row, *[None] * (_JOURNAL_WIDTHS[table] - len(row)))


def upgraded_decider(content: Document) -> Document:
    """Version 1 holds plain arrays. They become a version 2 journal, which is upgraded in turn."""
    if content["format_version"] > 1:
        return content
    rows = _tables_of_decider(content)
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        database.execute(f"PRAGMA application_id = {int.from_bytes(b'rwgh')}")
        database.execute("PRAGMA user_version = 2")
        for table, width in _JOURNAL_WIDTHS.items():
            names = ["number", "decision", "reward", *(f"c{place}" for place in range(3, width))]
            database.execute(f"CREATE TABLE {table} ({', '.join(names[:width])})")
            insert = f"INSERT INTO {table} VALUES ({', '.join('?' * width)})"
            database.executemany(insert, ((*row, *[None] * width)[:width] for row in rows[table]))
        image = np.frombuffer(database.serialize(), np.uint8)
    return content | {"journal": image, "learned": len(content["rewards"]), "version": None}


def _tables_of_decider(content: Document) -> dict[str, list[tuple]]:
    rows: dict[str, list[tuple]] = {table: [] for table in _JOURNAL_WIDTHS}
    if (stored := content["decisions"]) is None:
        return rows | {"settings": [("run_id", f"live{uuid.uuid4().hex}")]}
    labels, names, levels = content["action_labels"], content["feature_names"], stored["categories"]
    contexts = Columns(stored["contexts"], names, levels)
    is_text = np.array([name in contexts.categories for name in names], dtype=bool)
    # These files have no run id. All that one Decider saved share its seed and its first context.
    run = fingerprint(content["rng"]["state"]["inc"], np.asarray(contexts)[0].tolist())
    rows["settings"] = [("run_id", f"live{run}")]
    rows["versions"] = [(1, content["agent"], json.dumps(labels), json.dumps(names))]
    for name, text, column in zip(names, is_text, contexts.matrix.T, strict=True):
        rows["features"] += [(name, "text" if text else "number")] * (not np.isnan(column).all())
    for id, cells in enumerate(np.asarray(contexts).tolist()):
        texts = {name: cell for name, cell in zip(names, cells, strict=True) if type(cell) is str}
        context = np.where(is_text, np.nan, contexts.matrix[id]).astype("<f8").tobytes()
        mask = None if stored["masks"] is None else stored["masks"][id].tobytes()
        given = context, json.dumps(texts) if texts else None, None, mask, None
        drawn = int(stored["actions"][id]), stored["probabilities"][id].astype("<f8").tobytes()
        learned = int(stored["reports_before"][id])
        rows["decisions"].append((id + 1, id, 1, None, None, *given, *drawn, learned))
    reports = zip((content["reported"] + 1).tolist(), content["rewards"].tolist(), strict=True)
    rows["rewards"] = [(number, *report) for number, report in enumerate(reports, start=1)]
    return rows
