"""Which actions each round of a table had on offer.

An offer is listed in a column, or found by the round's id in a table of candidates. Our own logs
and Vowpal Wabbit's come with a catalogue, and with each round's rows of it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain, count

import numpy as np

from reweigh._support.labels import (
    Label,
    label_text,
    listed,
    matched,
    name_key,
    plain_number,
    shown,
)
from reweigh.data.candidates import (
    Candidates,
    Catalogue,
    joined_catalogue,
    offer_size,
    padded,
    repeated_in_row,
)
from reweigh.data.log import BanditLog, header_of, sample_of
from reweigh.data.offers import LIST_MARK, split_offer
from reweigh.data.rounds import Header, Rounds, played_actions
from reweigh.io.ingest.candidate_table import CandidateTable
from reweigh.io.ingest.extra_columns import key_sql
from reweigh.io.ingest.layout import Request, TableLayout
from reweigh.io.ingest.lists import list_columns
from reweigh.io.ingest.numbers import text_sql
from reweigh.io.ingest.typed_table import TypedTable
from reweigh.io.readers.source_table import Lists, SourceTable

Chunk = dict[str, np.ndarray]
# Which rows have it, and for one of them the column and what is wrong.
Problem = tuple[np.ndarray, Callable[[int], tuple[str | None, str]]]
_UNKNOWN = -2
_FEWEST_ROUNDS = 10


def with_offers_settled(
    tables: Sequence[SourceTable],
    own: Mapping[int, BanditLog],
    request: Request,
    candidates: CandidateTable | None,
) -> tuple[list[SourceTable], Request]:
    """And the request, without the names that are the candidates' alone."""
    tables, ignored = [*tables], {*map(name_key, request.ignore)}
    columns = [*candidates.columns] if candidates else []
    for place, table in enumerate(tables):
        if place in own:
            catalogue, offers = header_of(own[place]).catalogue, _own_offers(own[place])
        else:
            catalogue, offers = table.catalogue, None if candidates else table.offers
        if candidates:  # they replace its features, so it only says what its offers' labels are
            catalogue = catalogue if offers else None
        elif catalogue is not None:
            columns += (names := catalogue.features.names)
            if len(left := [n for n in names if name_key(n) not in ignored]) < len(names):
                catalogue = catalogue.with_features(left)
        table = with_list(table, request.offered) if request.offered else table
        tables[place] = replace(table, catalogue=catalogue, offers=offers)
    if len({table.catalogue is None for table in tables}) > 1:
        advice = " Give the features of all their actions with --candidates" * (not candidates)
        raise ValueError(
            f"only some of these files say what was on offer, so they cannot form one log.{advice}"
        )
    positions = (request.position, *(header_of(log).position for log in own.values()))
    theirs = {*map(name_key, columns)} - {name_key(n) for table in tables for n in table.names}

    def ours(names: Sequence[str]) -> list[str]:
        return [name for name in names if name_key(name) not in theirs]

    return tables, replace(
        request,
        offered=None if any(table.offers for table in tables) else request.offered,
        position=next(filter(None, positions), None),
        ignore=ours(request.ignore),
        kinds={name: request.kinds[name] for name in ours([*request.kinds])},
        features=request.features and ours(request.features),
    )


def _own_offers(log: BanditLog) -> Lists | None:
    if (sample_of(log).offers is None and not log.has_masks) or not (offers := log.candidates):
        return None
    return Lists.of(offers.mask.sum(axis=1), offers.rows[offers.mask])


class OfferBuilder:
    """`given` is the user's table. Without one, the log's own tables may have catalogues."""

    def __init__(
        self,
        cells: TypedTable,
        layout: TableLayout,
        given: CandidateTable | None,
        played: Sequence[str],
    ) -> None:
        self._cells, self._layout, self._given = cells, layout, given
        catalogues = [*dict.fromkeys(table.catalogue for table in cells.tables if table.catalogue)]
        own = joined_catalogue(catalogues) if catalogues else None
        self._read = given.catalogue if given else own
        self.texts: list[str] = []
        """The labels that offers list. With none, the lists hold the catalogue's rows."""
        self._listed: Lists | None = None  # by the place in `cells`
        if layout.offered is not None:
            self._list(layout.offered, {*played, *(self._read.texts if self._read else ())})
        elif own and (any(table.offers for table in cells.tables) or _differ(catalogues, own)):
            self._listed = _gathered(cells, catalogues)
            if given:
                self._listed = self._listed._replace(entries=own.actions[self._listed.entries])
                self.texts = [*own.texts]
        self.selected: dict[str, str] = {}
        if given and given.ids is not None and layout.roles.id:
            self.selected["key"] = f"hash({key_sql(cells.slot(layout.roles.id))})"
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
        places = matched(self.texts, texts)
        self._meanings = np.array([places.get(text, _UNKNOWN) for text in self.texts], dtype=int)
        lists = self._listed or (self._given.offers if self._given else None)
        self._width = max(int(lists.sizes.max()), 1) if lists else len(labels)
        self.has_masks = bool(lists and lists.sizes.min() < len(labels))
        by_label = layout.probabilities or layout.masks
        self.size = None if by_label else offer_size(len(labels), self._width)
        self.width = (self.size or len(labels)) if lists else 1

    def of(self, chunk: Chunk, actions: np.ndarray) -> tuple[Candidates | None, list[Problem]]:
        """None where every round has the whole catalogue on offer."""
        problems: list[Problem] = []
        labels, column = self.catalogue.labels, self._layout.offered
        rows = self._by_id(chunk, problems) if "key" in chunk else None
        if self._listed is not None:
            sizes, entries = self._listed.take(chunk["place"])
            if self.texts:
                rows = self._by_label(sizes, entries, rows, problems)
            else:
                rows = padded(sizes, self._rows[entries], self._width)
        if rows is None:
            return None, problems
        offers = Candidates(self.catalogue, rows)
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
        self._listed = Lists.of(*map(np.concatenate, (sizes, entries, numbers)))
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


def _differ(catalogues: Sequence[Catalogue], joined: Catalogue) -> bool:
    """Whether to offer the whole of `joined` is not the same as to offer the whole of each."""
    return not joined.fixed() or any(len(c.labels) < len(joined.labels) for c in catalogues)


def _gathered(cells: TypedTable, catalogues: list[Catalogue]) -> Lists:
    """The tables' own offers by the place in `cells`, as rows of their catalogues end to end."""
    rows = cells.database.execute("SELECT rowid AS place, part, line FROM cells").fetchnumpy()
    starts, sizes = np.zeros((2, rows["place"].max() + 1), dtype=np.int64)
    first_rows, entries = [0, *accumulate(map(len, catalogues))], list[np.ndarray]()
    for part, table in enumerate(cells.tables):
        assert table.catalogue is not None
        places, lines = (rows[key][rows["part"] == part] for key in ("place", "line"))
        if (lists := table.offers) is None:
            whole = len(table.catalogue)
            lists, lines = Lists.of(np.array([whole]), np.arange(whole)), 0 * lines
        starts[places] = lists.starts[lines] + sum(map(len, entries))
        sizes[places] = lists.sizes[lines]
        entries.append(lists.entries + first_rows[catalogues.index(table.catalogue)])
    return Lists(starts, sizes, np.concatenate(entries))


def with_list(table: SourceTable, name: str) -> SourceTable:
    """A list that the reader spread over `name.0`, `name.1` and so on, as one column of text."""
    items = list_columns(table.names).get(name_key(name))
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
    actions = played_actions(header, sample).tolist()
    texts = {action: plain_number(label_text(header.true_labels[action])) for action in {*actions}}
    played = [texts[action] for action in actions]
    return [
        f"Column {name!r} is a list that always holds the played action. If it lists the actions "
        "on offer, name it in --offered: as it is, it counts as features, and a policy may choose "
        "what is not on offer."
        for name, lists in _feature_lists(header, sample)
        if _are_offers(lists, played)
    ]


def _feature_lists(header: Header, sample: Rounds) -> Iterator[tuple[str, Iterator[list[str]]]]:
    names = header.feature_names

    def texts(row: np.ndarray, columns: list[int]) -> list[str]:
        cells = (
            (header.categories.get(names[at]), row[at]) for at in columns if row[at] == row[at]
        )
        return [label_text(cell) if levels is None else levels[int(cell)] for levels, cell in cells]

    for columns in list_columns(names).values():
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
