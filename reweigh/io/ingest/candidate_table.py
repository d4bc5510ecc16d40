"""A table of candidates: one catalogue for all rounds, or a row for each round and action."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from reweigh._support.files import PathLike
from reweigh._support.labels import (
    label_array,
    label_text,
    listed,
    matched,
    name_key,
    plain_number,
    shown,
)
from reweigh._support.validation import require_cells
from reweigh.data.arrays import MAX_ACTIONS
from reweigh.data.candidates import Catalogue
from reweigh.data.columns import Columns
from reweigh.data.extras import mix
from reweigh.data.offers import OfferNames
from reweigh.io.duck import Workspace, in_workspace
from reweigh.io.ingest.extra_columns import key_field, key_sql
from reweigh.io.ingest.layout import Request, typed_labels
from reweigh.io.ingest.lists import with_lists_of_tags
from reweigh.io.ingest.typed_table import Field, TypedTable, feature_field, read_columns
from reweigh.io.readers.source_table import Lists, SourceTable
from reweigh.io.readers.sources import Source, as_sources, open_table


@dataclass(frozen=True)
class CandidateTable:
    catalogue: Catalogue
    columns: Sequence[str]  # all that the table has
    warnings: Sequence[str] = ()
    ids: np.ndarray | None = None  # sorted hashes, with a list of `offers` for each
    offers: Lists | None = None


def candidates_to_predict(path: PathLike, names: OfferNames) -> dict[str, np.ndarray]:
    return as_written_in(read_columns(path, as_text=names_as_written(names)), names)


def names_as_written(names: OfferNames) -> list[str]:
    """The columns that may hold the actions, and last that of the ids."""
    return [name for name in ("action", names.action, names.id or "id") if name]


def as_written_in(table: Columns, names: OfferNames) -> dict[str, np.ndarray]:
    """The table, with its ids and its actions as they were written."""
    wanted = names_as_written(names)
    columns = table.to_dict()
    for name, levels in table.categories.items():
        if name_key(name) in map(name_key, wanted[:-1]) and None not in columns[name]:
            codes = table.matrix[:, table.names.index(name)].astype(int)
            columns[name] = label_array(tuple(typed_labels([*levels], set())))[codes]
    return columns


@in_workspace
def candidate_table(
    space: Workspace, sources: Source | Iterable[Source], request: Request
) -> CandidateTable:
    expected = [request.header_names[0], "action", *filter(None, [request.roles.id])]
    tables = [
        open_table(space, source, request.encoding, expected, origin="the candidates")
        for source in as_sources(sources)
    ]
    tables = with_lists_of_tags(space, tables, request.kinds, request.named)
    action, id, features, warnings = _roles(tables[0], request)
    stated = {name_key(name): kind for name, kind in request.kinds.items()}
    fields = [Field(action, False, "{} IS NOT NULL", "every candidate needs its action")]
    fields += [key_field(id, "id", "candidate")] if id else []
    fields += [feature_field(name, stated.get(name_key(name))) for name in features]
    cells = TypedTable(space, tables, fields, decimal=request.decimal, totals=True, action=action)
    cells.require_rows(cells.count())
    if not id and (repeat := cells.first_repeat(cells.slot(action))):
        label, first, second = repeat
        raise ValueError(
            f"{second}: the action {shown(label)} appears twice, first at {first}. If the table "
            "has a row for each round and action, name the column that both tables have in --id"
        )
    texts = cells.distinct(action, MAX_ACTIONS, "actions", f"The limit is {MAX_ACTIONS:,}")
    merged = [*{plain_number(text): text for text in reversed(texts)}.values()]
    labels = sorted(typed_labels(merged, {*cells.types(action)}))
    places = matched(texts, [*map(label_text, labels)])
    of_text = np.array([places[text] for text in texts])
    categories, rows = cells.categories(features, merge=True), _Rows(len(labels), len(features))
    keys, starts, entries, count = [], [], [], 0
    for chunk in cells.chunks({"key": f"hash({key_sql(cells.slot(id))})"} if id else {}):
        actions = of_text[chunk[cells.slot(action)].astype(np.int64)]
        entries.append(rows.add(actions, cells.matrix(chunk, features)))
        if id:
            opens = np.flatnonzero(np.append(True, chunk["key"][1:] != chunk["key"][:-1]))
            keys.append(chunk["key"][opens])
            starts.append(count + opens)
        count += len(actions)
    matrix = np.concatenate(rows.features)
    catalogue = Catalogue(
        tuple(labels), np.concatenate(rows.actions), Columns(matrix, features, categories)
    )
    found = catalogue, tables[0].names, [*warnings, *cells.warnings]
    if not id:
        return CandidateTable(*found)
    return CandidateTable(*found, *_by_id(*map(np.concatenate, (keys, starts, entries))))


def _roles(table: SourceTable, request: Request) -> tuple[str, str | None, list[str], list[str]]:
    """The columns of the action and of the id, the features, and warnings."""
    logged = request.header_names
    name = logged[0] if table.find(logged[0]) is not None else "action"
    action = table.spelled(name, "A table of candidates has a row for each action")
    found = None if request.roles.id is None else table.find(request.roles.id)
    id = None if found is None else table.names[found]
    ignored, chosen = {*map(name_key, request.ignore)}, {*map(name_key, request.features or ())}
    free = [n for n in table.names if n and n not in (action, id, *table.indexes)]
    free = [name for name in free if name_key(name) not in ignored]
    if named := [name for name in free if name_key(name) in chosen]:
        return action, id, named, []
    roles = {*map(name_key, (*logged[1:], *request.roles.names, request.position or ""))}
    taken = [name for name in free if name_key(name) in roles]
    note = (
        f"The candidates' columns that are named like the log's outcomes or keys are no features, "
        f"and are left out: {listed(taken)}."
    )
    return action, id, [name for name in free if name not in taken], [note] * bool(taken)


class _Rows:
    """Distinct candidates. One that is like its action's latest is not kept again."""

    def __init__(self, n_actions: int, width: int) -> None:
        self.actions: list[np.ndarray] = []
        self.features: list[np.ndarray] = []
        self._latest, self._keys = np.full(n_actions, -1), np.zeros(n_actions, dtype=np.uint64)
        self._count = 0

    def add(self, actions: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """The catalogue's row for each of these."""
        keys = mix(actions.astype(np.uint64))
        for column in matrix.T:
            keys = mix(keys + (column + 0.0).view(np.uint64))
        keys, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        own = actions[firsts]
        rows = np.where(self._keys[own] == keys, self._latest[own], -1)
        new = np.flatnonzero(rows < 0)
        rows[new], self._count = self._count + np.arange(len(new)), self._count + len(new)
        require_cells(
            self._count, matrix.shape[1], "the candidates' features", "Use fewer columns."
        )
        self._latest[own], self._keys[own] = rows, keys
        self.actions.append(own[new])
        self.features.append(matrix[firsts[new]])
        return rows[inverse].astype(np.int32)


def _by_id(keys: np.ndarray, starts: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, Lists]:
    """From runs of rows that share an id. One id's runs need not follow one another."""
    runs = Lists.of(np.diff(starts, append=len(entries)), entries)
    order = np.argsort(keys, kind="stable")
    pieces = np.array_split(order, len(entries) // 1_000_000 + 1)
    entries = np.concatenate([runs.take(piece)[1] for piece in pieces])
    ids, firsts = np.unique(keys[order], return_index=True)
    sizes = np.add.reduceat(runs.sizes[order], firsts)
    return ids, Lists.of(sizes, entries)
