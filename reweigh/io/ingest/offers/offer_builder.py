"""Each round's offer as rows of the catalogue, and the faults that a round can have with it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, count

import numpy as np

from reweigh._support.labels import Label, listed, matched, shown
from reweigh.data.candidates import (
    Candidates,
    Catalogue,
    joined_catalogue,
    offer_size,
    padded,
    repeated_in_row,
)
from reweigh.data.offers import split_offer
from reweigh.io.ingest.layout import Layout
from reweigh.io.ingest.offers.candidate_table import CandidateTable, Lists, id_hash
from reweigh.io.ingest.typed_table import TypedTable
from reweigh.io.readers.source_table import CATALOGUE_ROWS

Chunk = dict[str, np.ndarray]
# Which rows have it, and for one of them the column and what is wrong.
Problem = tuple[np.ndarray, Callable[[int], tuple[str | None, str]]]
_UNKNOWN = -2


class OfferBuilder:
    """`given` is the user's table. Without one, the log's own tables may have catalogues."""

    def __init__(
        self, cells: TypedTable, layout: Layout, given: CandidateTable | None, played: Sequence[str]
    ) -> None:
        self._cells, self._layout, self._given = cells, layout, given
        own = [] if given else [table.catalogue for table in cells.tables if table.catalogue]
        distinct = [*{id(each): each for each in own}.values()]
        self._read = given.catalogue if given else joined_catalogue(distinct) if own else None
        self._listed: Lists | None = None
        self.texts: list[str] = []
        """What the column of offers lists."""
        if layout.offered == CATALOGUE_ROWS:
            firsts = np.cumsum([0, *map(len, distinct)])
            self._offsets = firsts[[distinct.index(each) for each in own]]
        if layout.offered is not None:
            self._list(layout.offered, {*played, *(self._read.texts if self._read else ())})
        self.selected = {"number": "rowid"}
        if given and given.ids is not None and layout.roles.id:
            self.selected["key"] = id_hash(cells.slot(layout.roles.id))
            self._met = np.zeros(len(given.ids), dtype=bool)

    @property
    def labels(self) -> tuple[Label, ...] | None:
        """The actions, where a catalogue says what they are."""
        return None if self._read is None else self._read.labels

    def settle(self, labels: tuple[Label, ...], texts: Sequence[str]) -> None:
        """Now that the actions are known, by these labels and as these texts."""
        read, layout = self._read or Catalogue.of(labels), self._layout
        self.catalogue = read.fixed() or read
        self._rows = read.actions if self.catalogue.is_fixed else np.arange(len(read))
        if layout.offered == CATALOGUE_ROWS:
            self._meanings = np.array(self.texts, dtype=np.int64)
        else:
            places = matched(self.texts, texts)
            self._meanings = np.array(
                [places.get(text, _UNKNOWN) for text in self.texts], dtype=int
            )
        lists = self._listed or (self._given.offers if self._given else None)
        self._width = max(int(lists.sizes.max()), 1) if lists else len(labels)
        self.has_masks = bool(lists and lists.sizes.min() < len(labels))
        by_label = layout.probabilities or layout.masks
        self.size = None if by_label else offer_size(len(labels), self._width)
        self.width = (self.size or len(labels)) if lists else 1

    def of(self, chunk: Chunk, actions: np.ndarray) -> tuple[Candidates | None, list[Problem]]:
        """None where every round has the whole catalogue on offer."""
        problems: list[Problem] = []
        labels, name = self.catalogue.labels, self._layout.offered
        if self._listed is None and "key" not in chunk:
            return None, problems
        rows = self._by_id(chunk, problems) if "key" in chunk else None
        if self._listed is not None:
            sizes, entries = self._listed.take(chunk["number"])
            if name == CATALOGUE_ROWS:
                numbers = self._meanings[entries] + self._offsets[chunk["part"]].repeat(sizes)
                rows = padded(sizes, self._rows[numbers], self._width)
            else:
                rows = self._by_label(sizes, entries, rows, problems)
        assert rows is not None
        offers, column = Candidates(self.catalogue, rows), None if name == CATALOGUE_ROWS else name
        offered = offers.columns_in(labels)
        twice = repeated_in_row(offered)

        def absent(row: int) -> tuple[str | None, str]:
            others = listed([labels[action] for action in offered[row] if action >= 0])
            return column, f"{shown(labels[actions[row]])} was played, but the offer is {others}"

        problems += [
            (twice >= 0, lambda row: (column, f"{shown(labels[twice[row]])} is on offer twice")),
            ((offered != actions[:, None]).all(axis=1), absent),
        ]
        return offers, problems

    def warnings(self) -> list[str]:
        found = [*self._given.warnings] if self._given else []
        if "key" in self.selected and (unmet := int((~self._met).sum())):
            found.append(
                f"The candidates of {unmet:,} ids are not used, as the log has no such round."
            )
        return found

    def _list(self, name: str, known: set[str]) -> None:
        codes: dict[str, int] = defaultdict(count().__next__)
        numbers, sizes, entries = [], [], []
        for chunk in self._cells.chunks(
            {"number": "rowid", "list": f"coalesce({self._cells.slot(name)}, '')"}, 20_480
        ):
            lists = [split_offer(cell, known) for cell in chunk["list"].tolist()]
            numbers.append(chunk["number"])
            sizes.append(np.array([*map(len, lists)]))
            entries.append(
                np.fromiter(map(codes.__getitem__, chain.from_iterable(lists)), np.int32)
            )
        by_number = np.zeros(numbers[-1][-1] + 1, dtype=np.int64)
        by_number[np.concatenate(numbers)] = np.concatenate(sizes)
        self._listed = Lists(by_number.cumsum() - by_number, by_number, np.concatenate(entries))
        self.texts = [*codes]

    def _by_id(self, chunk: Chunk, problems: list[Problem]) -> np.ndarray:
        assert self._given and self._given.ids is not None and self._given.offers
        ids, name = self._given.ids, self._layout.roles.id
        found = ids.searchsorted(chunk["key"]).clip(max=len(ids) - 1)
        found[ids[found] != chunk["key"]] = -1
        self._met[found[found >= 0]] = True
        problems.append((found < 0, lambda _: (name, "the candidates have no row with this id")))
        sizes, entries = self._given.offers.take(found)
        return padded(sizes, self._rows[entries], None if self._listed else self._width)

    def _by_label(
        self,
        sizes: np.ndarray,
        entries: np.ndarray,
        own: np.ndarray | None,
        problems: list[Problem],
    ) -> np.ndarray:
        """`own` are each round's candidates, if the table has such."""
        codes, rows = (
            padded(sizes, each, self._width) for each in (entries, self._meanings[entries])
        )
        if own is not None:
            offered = Candidates(self.catalogue, own).columns_in(self.catalogue.labels)
            for wanted in rows.T:
                same = (offered == wanted[:, None]) & (own >= 0)
                found = own[np.arange(len(own)), same.argmax(axis=1)]
                wanted[:] = np.where(wanted == -1, -1, np.where(same.any(axis=1), found, _UNKNOWN))
        unknown = rows == _UNKNOWN
        why = "is not one of the actions" if self._read is None else "has no row in the candidates"

        def describe(row: int) -> tuple[str | None, str]:
            text = self.texts[codes[row, unknown[row].argmax()]]
            return self._layout.offered, f"{shown(text)} is on offer, but {why}"

        problems.append((unknown.any(axis=1), describe))
        return rows.clip(min=-1)
