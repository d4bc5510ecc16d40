"""A column that lists each round's offer, and the signs of one that the user did not name."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from reweigh._support.labels import label_text, name_key, plain_number
from reweigh.data.offers import LIST_MARK, split_offer
from reweigh.data.rounds import Header, Rounds, played_actions
from reweigh.io.ingest.numbers import text_sql
from reweigh.io.readers.source_table import SourceTable

_ITEM = re.compile(r"(.+)\.\d+")
_FEWEST_ROUNDS = 10


def with_list(table: SourceTable, name: str) -> SourceTable:
    """A list that the reader spread over `name.0`, `name.1` and so on, as one column of text."""
    items = _list_columns(table.names).get(name_key(name))
    if table.find(name) is not None or not items:
        if any(name_key(each).startswith(f"{name_key(name)}.0.") for each in table.names):
            raise ValueError(
                f"{table.origin}: column {name!r} must list the actions' labels, and it lists "
                "objects. Their features go in a table of their own, --candidates"
            )
        return table
    cells = (
        f"c{at}::VARCHAR" if table.types[at] == "number" else text_sql(f"c{at}::VARCHAR")
        for at in items
    )
    mark = f"chr({ord(LIST_MARK)})"
    joined = table.with_columns(
        {name: f"{mark} || concat_ws({mark}, {', '.join(cells)})"}, "string"
    )
    return joined.without([table.names[at] for at in items])


def unnamed_list_warnings(header: Header, sample: Rounds) -> list[str]:
    """For a list among the features that holds the played action in every round."""
    if sample.size < _FEWEST_ROUNDS or header.offered is not None:
        return []
    played = [
        plain_number(label_text(header.true_labels[a]))
        for a in played_actions(header, sample).tolist()
    ]
    return [
        f"Column {name!r} is a list that always holds the played action. If it lists the actions "
        "on offer, name it in --offered: as it is, it counts as features, and a policy may choose "
        "what is not on offer."
        for name, lists in _feature_lists(header, sample)
        if _are_offers(lists, played)
    ]


def _list_columns(names: Sequence[str]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        if item := _ITEM.fullmatch(name):
            found.setdefault(name_key(item[1]), []).append(position)
    return found


def _feature_lists(header: Header, sample: Rounds) -> Iterator[tuple[str, Iterator[list[str]]]]:
    names = header.feature_names

    def texts(row: np.ndarray, columns: list[int]) -> list[str]:
        cells = (
            (header.categories.get(names[at]), row[at]) for at in columns if row[at] == row[at]
        )
        return [label_text(cell) if levels is None else levels[int(cell)] for levels, cell in cells]

    for columns in _list_columns(names).values():
        yield names[columns[0]].rpartition(".")[0], (texts(row, columns) for row in sample.contexts)
    known = {*map(label_text, header.true_labels)}
    for name in header.categories:
        cells = (texts(row, [names.index(name)]) for row in sample.contexts)
        yield name, (split_offer(cell[0], known) if cell else [] for cell in cells)


def _are_offers(lists: Iterator[list[str]], played: list[str]) -> bool:
    longest = 0
    for items, action in zip(lists, played, strict=True):
        if action not in map(plain_number, items) or len({*items}) < len(items):
            return False
        longest = max(longest, len(items))
    return longest > 1
