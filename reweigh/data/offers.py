"""Offers as users hand them over: a table of candidates, lists of labels, or an array."""

import json
import os
import re
from collections.abc import Container, Iterable, Mapping, Sequence, Sized
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from reweigh._support.files import PathLike
from reweigh._support.labels import (
    Label,
    as_labels,
    label_text,
    listed,
    name_key,
    plain_number,
    shown,
)
from reweigh._support.validation import RowError, refuse_rows, rows_named
from reweigh.data.candidates import (
    NO_CANDIDATE,
    Candidates,
    Catalogue,
    ContextsOnOffer,
    feature_columns,
    padded,
    repeated_in_row,
    whole_catalogue,
)
from reweigh.data.columns import Columns, Contexts, as_columns, as_contexts
from reweigh.data.table import Frame, as_table

GivenCandidates: TypeAlias = Candidates | PathLike | Contexts | Sequence[Label | Sequence[Label]]
"""A table of `action` and its features; labels, for all rounds or for each; an (n, S, q) array."""

LIST_MARK = "\x1f"  # goes before each item of a list that a reader has turned into one text
_ITEM = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,]+)""")
_Table = Mapping[str, Sequence[object] | np.ndarray]


class OfferNames(NamedTuple):
    """What a log called the columns that tie rounds to their candidates."""

    id: str | None = None
    offered: str | None = None
    action: str | None = None


def is_bracketed(cell: str) -> bool:
    return cell[:1] + cell[-1:] in ("[]", "{}", "()")


def split_offer(cell: str, known: Container[str]) -> list[str]:
    """The labels in a text such as `a|b`, `a, b`, `1 2 3` or `["a", "b"]`."""
    if cell[:1] == LIST_MARK:
        return cell[1:].split(LIST_MARK) if cell[1:] else []
    if cell in known:
        return [cell]
    if is_bracketed(cell):
        if '"' in cell or "'" in cell:
            return [_unquoted(*found) for found in _ITEM.findall(_tight(cell[1:-1]))]
        if (cell := cell[1:-1].strip()) in known:
            return [cell]
    mark = "|" if "|" in cell else ";" if ";" in cell else "," if "," in cell else None
    return [*filter(None, map(str.strip, cell.split(mark)))]


def _tight(items: str) -> str:
    """With a comma, and no space, before each item. NumPy prints none."""
    return re.sub(r"""\s*,?\s*('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\s*""", r",\1", items)


def _unquoted(single: str, double: str, bare: str) -> str:
    return (
        json.loads(f'"{double}"', strict=False)
        if double
        else single.replace("\\'", "'") or bare.strip()
    )


def with_offers(
    contexts: Contexts | None,
    given: GivenCandidates | None,
    names: OfferNames,
    known: Catalogue | None = None,
    labels: Sequence[Label] = (),
) -> tuple[Contexts, Candidates | None]:
    """The contexts, and what each has on offer. A label alone has the features of `known`.

    A cell that is one of the `labels`, such as "free delivery", is no list.
    """
    if given is None and isinstance(contexts, ContextsOnOffer):
        given = contexts.candidates
    if given is None and names.offered is None:
        return cast(Contexts, contexts), None
    table = as_table(contexts)
    ids, lists = (_column(table, name) for name in (names.id or "id", names.offered))
    if table is not None and lists is not None:
        contexts = feature_columns(
            {n: cast(np.ndarray, c) for n, c in table.items() if c is not lists}, len(lists)
        )
        whole = {*labels} if known is None else set()
        lists = [[cell] if isinstance(cell, str) and cell in whole else cell for cell in lists]
    contexts = None if contexts is None else as_contexts(contexts)
    if given is None and lists is None:
        return cast(Contexts, contexts), None
    offers = _offers(given, contexts, ids, lists, names, known)
    if contexts is None:
        contexts = np.empty((len(offers), 0))
    if len(offers) != len(contexts):
        raise ValueError(
            f"there are {len(contexts):,} contexts, and candidates for {len(offers):,}"
        )
    # Not by the mask, which would spell out an offer that all the rounds share.
    empty = offers.rows.max(axis=1, initial=NO_CANDIDATE) == NO_CANDIDATE
    refuse_rows(empty, lambda _: "there is no candidate on offer")
    return contexts, offers


def one_offer(rows: Sequence[Mapping[str, object]]) -> Candidates:
    """A single round's candidates, from a dict for each."""
    return whole_catalogue(catalogue_of_rows(rows), 1)


def catalogue_of_rows(rows: Sequence[Mapping[str, object]]) -> Catalogue:
    return _catalogue(as_table(rows) or {}, OfferNames(), None)


def _offers(
    given: GivenCandidates | None,
    contexts: np.ndarray | Columns | None,
    ids: Sequence[object] | np.ndarray | None,
    lists: Sequence[object] | np.ndarray | None,
    names: OfferNames,
    known: Catalogue | None,
) -> Candidates:
    rounds = 1 if contexts is None else len(contexts)
    if isinstance(given, Candidates):
        return given
    if isinstance(given, np.ndarray) and given.ndim == 3:
        count, size, width = given.shape
        features = as_columns(given.reshape(count * size, width))
        catalogue = Catalogue(tuple(range(size)), np.tile(np.arange(size), count), features)
        return Candidates(catalogue, np.arange(count * size).reshape(count, size))
    if isinstance(given, str | os.PathLike):
        from reweigh.io.ingest.candidate_table import candidates_to_predict

        given = candidates_to_predict(given, names)
    if given is None or (table := as_table(given)) is None:
        items = [*cast(Iterable[object], lists if given is None else given)]
        if given is None or any(
            isinstance(item, Sized) and not isinstance(item, str) for item in items
        ):
            return _listed(items, known)
        once = _listed([items], known)
        return Candidates(once.catalogue, np.broadcast_to(once.rows, (rounds, once.shape[1])))
    own_ids = _column(table, names.id or "id")
    catalogue = _catalogue(table, names, own_ids)
    if own_ids is None:
        if len(catalogue) > len(catalogue.labels):
            raise ValueError(
                f"the candidates have several rows for one action, but no column "
                f"{names.id or 'id'!r} to say which round each is on offer in (--id)"
            )
        return whole_catalogue(catalogue, rounds) if lists is None else _listed(lists, catalogue)
    if ids is None and contexts is not None and contexts.shape[1] and rounds > 1:
        raise ValueError(
            f"the candidates have the column {names.id or 'id'!r}, so the contexts need it too"
        )
    return _by_id(catalogue, own_ids, ids)


def _catalogue(table: _Table, names: OfferNames, ids: object) -> Catalogue:
    played = _column(table, "action")
    played = _column(table, names.action) if played is None else played
    if played is None:
        raise ValueError(f"the candidates need a column 'action', and have {listed([*table], 20)}")
    cells = _cells(played)
    with rows_named("the candidates, row {}".format):
        absent = np.array([c is None or c != c for c in cells])
        refuse_rows(absent, lambda _: "a candidate has no action")
    places = {cell: place for place, cell in enumerate(dict.fromkeys(cells))}
    others = {n: cast(np.ndarray, c) for n, c in table.items() if c is not played and c is not ids}
    actions = np.array([places[cell] for cell in cells], dtype=np.int64)
    return Catalogue(as_labels(places), actions, feature_columns(others, len(cells)))


def _by_id(
    catalogue: Catalogue,
    own: Sequence[object] | np.ndarray,
    ids: Sequence[object] | np.ndarray | None,
) -> Candidates:
    rows: dict[str, list[int]] = {}
    for row, id in enumerate(_cells(own)):
        rows.setdefault(plain_number(label_text(id)), []).append(row)
    keys = [*rows] if ids is None else [plain_number(label_text(id)) for id in _cells(ids)]
    offers = [rows.get(key, []) for key in keys]
    sizes = np.array([*map(len, offers)])
    refuse_rows(sizes == 0, lambda row: f"no candidate has the id {shown(keys[row])}")
    return checked_offers(catalogue, sizes, np.array([row for offer in offers for row in offer]))


def _listed(lists: Iterable[object], known: Catalogue | None) -> Candidates:
    texts = {} if known is None else known.texts
    offers = [
        split_offer(cell, texts)
        if isinstance(cell, str)
        else _cells(np.ravel(np.array(cell, object)))
        for cell in lists
    ]
    offers = [[item for item in offer if item is not None and item == item] for offer in offers]
    sizes, items = np.array([*map(len, offers)]), [item for offer in offers for item in offer]
    catalogue = Catalogue.of(as_labels(dict.fromkeys(items))) if known is None else known
    rows = catalogue.rows_of(items)
    for entry in np.flatnonzero(rows < 0)[:1]:
        raise RowError(
            int(sizes.cumsum().searchsorted(entry, "right")),
            f"{shown(items[entry])} is on offer, but its features are not known. Give a table of "
            "candidates that has it",
        )
    return checked_offers(catalogue, sizes, rows)


def checked_offers(catalogue: Catalogue, sizes: np.ndarray, rows: np.ndarray) -> Candidates:
    offers = Candidates(catalogue, padded(sizes, rows))
    twice = repeated_in_row(offers.columns_in(catalogue.labels))
    refuse_rows(twice >= 0, lambda row: f"{shown(catalogue.labels[twice[row]])} is on offer twice")
    return offers


def is_table(source: object) -> bool:
    if isinstance(source, list | tuple):
        return bool(source) and isinstance(source[0], Mapping)
    return isinstance(source, Columns | Mapping | Frame)


def _column(table: _Table | None, name: str | None) -> Sequence[object] | np.ndarray | None:
    if table is None or name is None:
        return None
    alike = (cells for own, cells in table.items() if name_key(own) == name_key(name))
    return table[name] if name in table else next(alike, None)


def _cells(column: Sequence[object] | np.ndarray) -> list[object]:
    return column.tolist() if isinstance(column, np.ndarray) else [*column]
