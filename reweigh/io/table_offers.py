"""What the rows of a table have on offer, a few rows at a time, as `reweigh predict` needs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reweigh._support.labels import Label, name_key, shown
from reweigh._support.validation import refuse_rows, rows_named
from reweigh.data.candidates import Candidates, Catalogue, whole_catalogue
from reweigh.data.columns import Columns
from reweigh.data.log import BanditLog
from reweigh.data.offers import OfferNames, checked_offers, with_offers
from reweigh.io.duck import Workspace
from reweigh.io.ingest.candidate_table import as_written_in, names_as_written
from reweigh.io.ingest.extra_columns import key_sql
from reweigh.io.ingest.layout import typed_labels
from reweigh.io.ingest.typed_table import TypedTable, every_column

_FIRST_CANDIDATES = 100_000


class OfferReader(NamedTuple):
    read: Callable[[int, int], Candidates | None]  # for the rows between two of some cells'
    width: int = 1  # the most numbers or texts that it holds for a row


@dataclass(frozen=True)
class TableOffers:
    """The whole catalogue in every row. Without one, the policy goes by its own actions."""

    catalogue: Catalogue | None = None

    def reader(self, cells: TypedTable, first_row: int) -> OfferReader:
        """`cells` are the table's rows from that one on."""
        return OfferReader(self._whole)

    def _whole(self, start: int, stop: int) -> Candidates | None:
        return None if self.catalogue is None else whole_catalogue(self.catalogue, stop - start)


@dataclass(frozen=True, kw_only=True)
class ListedOffers(TableOffers):
    """A column lists labels. Without a catalogue, each piece has one of its own labels."""

    column: str
    labels: Sequence[Label] = ()  # that a cell may be, if there is no catalogue to say

    def reader(self, cells: TypedTable, first_row: int) -> OfferReader:
        text, names = f"coalesce({cells.slot(self.column)}, '')", OfferNames(offered=self.column)
        [(longest,)] = cells.database.execute(f"SELECT max(strlen({text})) FROM cells").fetchall()

        def read(start: int, stop: int) -> Candidates | None:
            query = f"SELECT {text} AS list FROM cells WHERE rowid >= {start} AND rowid < {stop}"
            lists = np.asarray(cells.database.sql(query).fetchnumpy()["list"], dtype=object)
            return with_offers({self.column: lists}, None, names, self.catalogue, self.labels)[1]

        return OfferReader(read, 2 * longest)  # a label in Python takes the room of many numbers


@dataclass(frozen=True, kw_only=True)
class OwnOffers(TableOffers):
    """The file itself holds them."""

    source: BanditLog | Candidates

    def reader(self, cells: TypedTable, first_row: int) -> OfferReader:
        def read(start: int, stop: int) -> Candidates | None:
            rows, own = slice(first_row + start, first_row + stop), self.source
            given = own[rows].candidates if isinstance(own, BanditLog) else own.take(rows)
            return with_offers(np.empty((stop - start, 0)), given, OfferNames())[1]

        return OfferReader(read)


@dataclass(frozen=True, kw_only=True)
class JoinedOffers(TableOffers):
    """The database's table `candidates` has a row for each id and action, and may lie on disk.

    `catalogue` has all the labels, and the first rows. With no `column` of ids, the table's rows
    go with the candidates' ids in turn.
    """

    catalogue: Catalogue
    column: str | None

    def reader(self, cells: TypedTable, first_row: int) -> OfferReader:
        database, features = cells.database, self.catalogue.features
        if self.column is None:
            rounds = "SELECT key, rank() OVER (ORDER BY min(rowid)) - 1 AS round FROM candidates"
            rounds += " GROUP BY key"
            [(count,)] = database.execute(f"SELECT count(*) FROM ({rounds})").fetchall()
            if count != (size := cells.count()):
                raise ValueError(f"there are {size:,} contexts, and candidates for {count:,}")
        else:
            id = key_sql(f"coalesce({cells.slot(self.column)}, '')")
            rounds = f"SELECT {id} AS id, hash({id}) AS key, rowid AS round FROM cells"
        database.execute(
            "CREATE TABLE offers AS SELECT round, candidates.* EXCLUDE (key) "
            f"FROM candidates JOIN ({rounds}) USING (key) ORDER BY round, candidates.rowid;"
            "DROP TABLE candidates"
        )
        query = "SELECT coalesce(max(n), 1) FROM (SELECT count(*) AS n FROM offers GROUP BY round)"
        [(widest,)] = database.execute(query).fetchall()

        def read(start: int, stop: int) -> Candidates:
            query = f"FROM offers WHERE round >= {start} AND round < {stop}"
            own = database.sql(query).fetchnumpy()
            sizes = np.bincount(own["round"] - start, minlength=stop - start)
            refuse_rows(sizes == 0, partial(lacking, start))
            catalogue = _catalogue(own, self.catalogue.labels, features)
            return checked_offers(catalogue, sizes, np.arange(len(catalogue)))

        def lacking(start: int, row: int) -> str:
            query = f"SELECT id FROM ({rounds}) WHERE round = {start + row}"
            return f"no candidate has the id {shown(database.execute(query).fetchall()[0][0])}"

        return OfferReader(read, widest * (2 * len(features.names) + 4))


def offers_in_file(
    space: Workspace,
    path: Path,
    names: OfferNames,
    columns: OfferNames,
    decimal: str | None,
    encoding: str,
) -> TableOffers:
    """From a table of candidates. `columns` are those of `names` that the rounds' table has."""
    cells = every_column(space, path, names_as_written(names), decimal, encoding, names.id or "id")
    spelled = {name_key(field.name): field.name for field in reversed(cells.fields)}
    id, *actions = (
        spelled.get(name_key(n or "")) for n in (names.id or "id", "action", names.action)
    )
    if id and (action := next(filter(None, actions), None)):
        return JoinedOffers(catalogue=_stored(cells, id, action), column=columns.id)
    _, offers = with_offers(None, as_written_in(cells.columns(), names), names)
    assert offers is not None
    if columns.offered:
        return ListedOffers(offers.catalogue, column=columns.offered)
    return TableOffers(offers.catalogue)


def _stored(cells: TypedTable, id: str, action: str) -> Catalogue:
    """Make the table `candidates`, with a hash of each id as its key, and give its first rows."""
    database, places, done = cells.database, dict[int, int](), 0
    names = [field.name for field in cells.fields if field.name not in (id, action)]
    categories = cells.categories([action, *names])
    texts = categories.pop(action)
    for chunk in cells.chunks({"key": f"hash({key_sql(cells.slot(id))})"}):
        codes = chunk[cells.slot(action)]
        with rows_named("the candidates, row {}".format):
            refuse_rows(np.isnan(codes), lambda _: "a candidate has no action", done)
        actions = [places.setdefault(code, len(places)) for code in codes.astype(int).tolist()]
        rows = {f"f{at}": chunk[cells.slot(name)] for at, name in enumerate(names)}
        database.register("piece", {"key": chunk["key"], "action": np.array(actions)} | rows)
        making = "INSERT INTO candidates" if done else "CREATE TABLE candidates AS"
        database.execute(f"{making} FROM piece")
        done += len(codes)
    database.unregister("piece")
    labels = tuple(typed_labels([texts[code] for code in places], set()))
    features = Columns(np.empty((0, len(names))), names, categories)
    query = f"SELECT * EXCLUDE (key) FROM candidates LIMIT {_FIRST_CANDIDATES}"
    return _catalogue(database.sql(query).fetchnumpy(), labels, features)


def _catalogue(
    rows: Mapping[str, np.ndarray], labels: tuple[Label, ...], like: Columns
) -> Catalogue:
    matrix = np.empty((len(rows["action"]), len(like.names)))
    for at in range(len(like.names)):
        matrix[:, at] = np.ma.filled(rows[f"f{at}"], np.nan)
    return Catalogue(labels, rows["action"], Columns(matrix, like.names, like.categories))
