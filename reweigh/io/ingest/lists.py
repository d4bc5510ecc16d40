"""Readers spread a list over the columns `x.0`, `x.1` and so on. A list of tags is one column."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from reweigh._support.labels import name_key
from reweigh.data.kinds import LIST, Kinds
from reweigh.io.duck import Workspace
from reweigh.io.readers.source_table import SourceTable

_ITEM = re.compile(r"(.+)\.\d+")
_WHOLE = re.compile(r"\d+(\.0)?")
_SAMPLE_ROWS = 500


def list_columns(names: Sequence[str]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        if item := _ITEM.fullmatch(name):
            found.setdefault(name_key(item[1]), []).append(position)
    return found


def with_lists_of_tags(
    space: Workspace, tables: Sequence[SourceTable], kinds: Kinds, named: Iterable[str]
) -> list[SourceTable]:
    """With each such list as JSON text, unless one of its parts is `named` or has a kind."""
    lists = {name_key(name) for name, kind in kinds.items() if kind == LIST}
    apart = {*map(name_key, [*kinds, *named])}
    for table in tables:
        for key, parts in _spread(table).items():
            is_free = apart.isdisjoint(name_key(table.names[at]) for at in parts)
            if is_free and key not in lists and _are_tags(space, table, parts):
                lists.add(key)
    return [_gathered(table, lists) for table in tables]


def _spread(table: SourceTable) -> Mapping[str, list[int]]:
    return {
        key: parts
        for key, parts in list_columns(table.names).items()
        if table.names[parts[0]].endswith(".0") and table.find(key) is None
    }


def _are_tags(space: Workspace, table: SourceTable, parts: list[int]) -> bool:
    """Texts are, and so are whole numbers in lists of several lengths. Others make a vector."""
    types = {table.types[at] for at in parts}
    if not types <= {"string", "value", "number"}:
        return False
    if "string" in types:
        return types != {"string", "number"}
    cells = ", ".join(f"c{at}::VARCHAR" for at in parts)
    rows = table.select(space, cells, f"LIMIT {_SAMPLE_ROWS}").fetchall()
    lists = [[cell for cell in row if cell is not None] for row in rows]
    return len({*map(len, lists)} - {0}) > 1 and all(
        row[: len(items)] == tuple(items) and all(map(_WHOLE.fullmatch, items))
        for row, items in zip(rows, lists, strict=True)
    )


def _gathered(table: SourceTable, lists: set[str]) -> SourceTable:
    """Each list takes the place of its first item."""
    found = [parts for key, parts in _spread(table).items() if key in lists]
    columns = {at: (name, table.types[at], f"c{at}") for at, name in enumerate(table.names)}
    for first, *others in found:
        items = ", ".join(f"to_json(c{at}::VARCHAR)::VARCHAR" for at in (first, *others))
        name = table.names[first].removesuffix(".0")
        columns[first] = name, "string", f"'[' || concat_ws(',', {items}) || ']'"
        for at in others:
            del columns[at]
    if not found:
        return table
    names, types, values = zip(*columns.values(), strict=True)
    selected = "".join(f", {value} AS c{at}" for at, value in enumerate(values))
    query = f"SELECT line, flaw{selected} FROM ({table.query})"
    return replace(table, names=[*names], types=[*types], query=query)
