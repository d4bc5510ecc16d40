"""Columns of text with more values than features can have, as a long export's ids and times do.

Times are cut to the half hour, which keeps all that is read of a date. Any other such column is
left unused, and so may still turn out to be the unit.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from reweigh._support.labels import name_key
from reweigh.data.kinds import has_clocks
from reweigh.io.duck import Workspace
from reweigh.io.ingest.layout import TableLayout
from reweigh.io.ingest.typed_table import MAX_CATEGORIES
from reweigh.io.readers.source_table import SourceTable

_CROWD = 5  # a column is crowded if so many like it would pass the limit
_SAMPLE_ROWS = 500
_CLOCK = r"((?:^|[T\s,]|\d{{4}}:)\d\d?):[{}]\d(:\d\d([.,]\d+)?)?"
_ROUNDED, _UNUSED, _STAYS = "rounded", "unused", "stays"
_needed = ContextVar("needed", default=frozenset[str]())


class Crowded(Exception):
    """The table is to be read again, once these columns have made room."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names


@contextmanager
def kept_if_crowded(names: Iterable[str]) -> Iterator[None]:
    """Within this, such of these columns as can be no features are kept, for a policy to read."""
    token = _needed.set(frozenset(map(name_key, names)))
    try:
        yield
    finally:
        _needed.reset(token)


def may_be_crowded(rows: int) -> bool:
    return rows > MAX_CATEGORIES // _CROWD


def require_room(layout: TableLayout, levels: dict[str, int]) -> None:
    """`levels` counts each column's texts so far.

    Once a table is past the limit, all its crowded columns yield, whichever was noticed first.
    """
    own = {name: levels[name] for name in layout.features if name in levels}
    if layout.crowded or sum(own.values()) > MAX_CATEGORIES:
        yielding = (name for name in own if layout.crowded.get(name) != _STAYS)
        if names := [name for name in yielding if may_be_crowded(own[name])]:
            raise Crowded(names)


def with_room(
    space: Workspace, tables: Sequence[SourceTable], layout: TableLayout, names: Sequence[str]
) -> list[SourceTable]:
    """`layout` is changed to match. A feature that the user asked for stays one."""
    for name in names:
        if name not in layout.crowded and has_clocks(_first_texts(space, tables[0], name)):
            layout.crowded[name] = _ROUNDED
            tables = [_to_the_half_hour(table, name) for table in tables]
        elif name in layout.unvouched and name not in layout.kinds:
            layout.features.remove(name)
            layout.unvouched.remove(name)
            if name_key(name) in _needed.get():
                layout.roles = replace(layout.roles, keep=(*layout.roles.keep, name))
            else:
                layout.unused = [own for own in tables[0].names if own in (name, *layout.unused)]
            layout.crowded[name] = _UNUSED
        else:
            layout.crowded[name] = _STAYS
    return [*tables]


def crowded_warnings(layout: TableLayout) -> list[str]:
    return [
        f"Column {name!r} has over {MAX_CATEGORIES // _CROWD:,} different values, like an id, so "
        "it is no feature. If it names a round or a customer, say so in --id or --unit. With "
        "--keep (keep=), a policy that needs it can still read it."
        for name in layout.unused
        if name in layout.crowded
    ]


def _first_texts(space: Workspace, table: SourceTable, name: str) -> list[str]:
    cell = f"c{table.require(name)}::VARCHAR"
    rows = table.select(space, cell, f"WHERE {cell} != '' LIMIT {_SAMPLE_ROWS}").fetchall()
    return [text for (text,) in rows]


def _to_the_half_hour(table: SourceTable, name: str) -> SourceTable:
    """In its own spelling. Some zones are half an hour from UTC, so the hour would not do."""
    rounded = f"{(cell := f'c{table.require(name)}')}::VARCHAR"
    for tens, minutes in ("0-2", "00"), ("3-5", "30"):
        rounded = rf"regexp_replace({rounded}, '{_CLOCK.format(tens)}', '\1:{minutes}:00')"
    return replace(table, query=f"SELECT * REPLACE ({rounded} AS {cell}) FROM ({table.query})")
