"""A saved policy's action for each row of a table, as `reweigh predict` gives it."""

import csv
import io
import json
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple, TypeVar, cast

import numpy as np

from reweigh._support.labels import Label, label_text, listed, matched, name_key
from reweigh._support.sampling import spawn_streams
from reweigh._support.spreading import say_done_here, spread
from reweigh._support.validation import rows_named
from reweigh.data.candidates import Candidates, Catalogue
from reweigh.data.columns import Columns
from reweigh.data.extras import CLUE
from reweigh.data.kinds import NUMBER
from reweigh.data.lineage import Lineage
from reweigh.data.offers import OfferNames
from reweigh.io.duck import Workspace, in_workspace
from reweigh.io.ingest.feature_tables import with_features_joined
from reweigh.io.ingest.late_rewards.since import Since, Start
from reweigh.io.ingest.layout import per_action_suffix
from reweigh.io.ingest.lists import with_lists_of_tags
from reweigh.io.ingest.round_offers import with_list
from reweigh.io.ingest.typed_table import Field, TypedTable, mask_field
from reweigh.io.readers.parquet import is_parquet
from reweigh.io.readers.parquet_parts import TablePart, cut_tables, parts_of
from reweigh.io.readers.source_table import ColumnType, SourceTable, tidy_name
from reweigh.io.readers.sources import format_of, open_table
from reweigh.io.readers.vw_tables import vw_candidates, vw_contexts
from reweigh.io.stored.log_file import open_log
from reweigh.io.table_offers import (
    JoinedOffers,
    ListedOffers,
    OwnOffers,
    TableOffers,
    offers_in_file,
)
from reweigh.models.features import NumberFeature
from reweigh.models.featurizer import Featurizer, NewValues
from reweigh.models.pairs import PairFeaturizer
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.policy import Policy, as_top, pick
from reweigh.policy.scorers import Rule

Found = TypeVar("Found")

_MOST_PROBABILITIES = 5000
_CELLS_AT_ONCE = 2_000_000
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_PLACE = re.compile(r"place_\d+")
_FORMULA = re.compile(r"[\t\n]|\s*[-=+@＝＋－＠]")


class _Answers(NamedTuple):
    """For some rows."""

    names: list[str]
    csv: str  # with labels and ids that are safe to open in a spreadsheet
    json: list[str]  # the items of each column, with those as they are
    new: NewValues
    has_values: bool


@in_workspace
def predict_table(
    space: Workspace,
    saved: Policy,
    path: Path,
    as_csv: IO[str] | None,
    as_json: IO[str] | None,
    *,
    probabilities: bool = False,
    values: bool = False,
    top: int = 1,
    seed: int | None = None,
    id: str | None = None,
    unit: str | None = None,
    join: Sequence[Path] | None = None,
    candidates: Path | None = None,
    offered: str | None = None,
    format: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    since: Start | None = None,
    time: str | None = None,
    time_format: str | None = None,
) -> None:
    """Write the actions of `saved.predict` with that seed to those files, a few rows at a time.

    `allowed_<action>` columns are masks. The JSON is an object with a list for each column.
    """
    encoding, top = encoding or "utf-8", as_top(top)
    format = format_of(path, format, encoding)
    policy = _as_learned(space, saved, path, format, encoding)
    known = policy.offer_names
    known = known._replace(id=id or known.id, offered=offered or known.offered)
    types = _types(policy.featurizer.contexts)
    if format == "table":
        expected = [*types, *filter(None, [unit, id, time])]
        table = open_table(space, path, encoding, expected, keep_empty_rows=True)
    else:
        table = vw_contexts(space, path, format, encoding, types, policy.action_labels)
    table = Since.of(since, time_format).rows_of(space, table, time, time_format)
    used, kinds = {*map(name_key, types)}, policy.featurizer.contexts.kinds
    (table,) = with_lists_of_tags(space, [table], kinds, [*types, known.offered or ""])
    (table,) = with_features_joined(
        space, [table], join or (), (unit, id), lambda name: name_key(name) in used, encoding, kinds
    )
    features = _feature_fields(policy, table)
    table = with_list(table, known.offered) if known.offered else table
    # The columns of the id and of the offers. Those that the user named must be there.
    keys = {
        name: f"{CLUE}{name}"
        for name in ((known.id or "id") if id or candidates else None, known.offered)
        if name and (name in (id, offered) or table.find(name) is not None)
    }
    for name, copy in keys.items():  # since the policy may also read them, and as numbers
        at = table.require(name)
        table = table.with_columns({copy: f"c{at}"}, table.types[at])
    names = [field.name for field in features]
    masks = _mask_columns(table, names, policy)
    key_fields = [Field(name, False, verbatim=True) for name in keys.values()]
    fields = [*features, *map(mask_field, masks.values()), *key_fields]
    settled = TypedTable(space, [table], fields, decimal=decimal, load=False)
    notes = [*table.warnings, *settled.warnings]
    columns = OfferNames(keys.get(known.id or "id"), keys.get(known.offered or ""))
    if candidates is not None:
        offers = offers_in_file(space, candidates, known, columns, decimal, encoding)
    elif own := _own_offers(policy, path, format, encoding):
        if since is not None:
            raise ValueError("since cannot cut a file that holds its own candidates: leave it out")
        offers = own
    elif columns.offered:
        offers = ListedOffers(policy.catalogue, column=columns.offered, labels=policy.action_labels)
    else:
        offers = TableOffers()
        if known.offered:
            notes.append(f"The table has no column {known.offered!r}, so every action is on offer.")
    notes += policy.on_new_values(offers.catalogue)
    shown = probabilities, values, top, (id, keys[id]) if id else None, bool(as_csv), bool(as_json)
    asked = _Asked(policy, settled.tables, fields, names, masks, offers, seed, *shown)
    asked, parts = _planned(space, asked)

    new, has_values = NewValues(policy.featurizer.contexts), False
    with closing(_JsonColumns()) as lists:
        for number, each in enumerate(_through(space, asked, parts, _Asked.answers)):
            if as_csv:
                as_csv.write(each.csv if number else _csv([map(_inert, each.names)]) + each.csv)
            if as_json:
                lists.add(each.json)
            new.merge(each.new)
            has_values |= each.has_values
        if as_json:
            as_json.writelines(lists.text(dict.fromkeys(each.names)))
    notes += new.warnings()
    if values and not has_values:
        notes.append(
            "The values are empty: only a policy of the learner 'auto' holds expected rewards."
        )
    for note in notes:
        warnings.warn(note, stacklevel=3)


@in_workspace
def read_contexts(space: Workspace, policy: LearnedPolicy, path: Path) -> Columns:
    """All the rows of a table, in the columns that the policy reads."""
    kinds = policy.featurizer.contexts.kinds
    table = open_table(space, path, "utf-8", [*kinds], keep_empty_rows=True)
    (table,) = with_lists_of_tags(space, [table], kinds, [])
    cells = TypedTable(space, [table], _feature_fields(policy, table))
    cells.require_rows(cells.count())
    names = [field.name for field in cells.fields]
    categories = cells.categories(names)
    matrix = np.vstack([cells.matrix(chunk, names) for chunk in cells.chunks({})])
    return Columns(matrix, names, categories)


@dataclass(frozen=True)
class _Asked:
    """All that it takes to answer any rows of a table."""

    policy: LearnedPolicy
    tables: Sequence[SourceTable]
    fields: Sequence[Field]
    features: Sequence[str]
    masks: Mapping[int, str]
    offers: TableOffers
    seed: int | None
    probabilities: bool
    values: bool
    top: int
    id: tuple[str, str] | None  # as the user named it, and as the table does
    as_csv: bool
    as_json: bool
    labels: tuple[Label, ...] = ()  # all that the table lists, if no catalogue has them

    def answers(
        self, space: Workspace, tables: Sequence[SourceTable], first_row: int
    ) -> Iterator[_Answers]:
        policy, names, masks = self.policy, self.features, self.masks
        cells = TypedTable(space, tables, self.fields)
        cells.require_rows(cells.count())
        if policy.by_label and len(masks) == len(policy.action_labels):
            _require_an_allowed_action(cells, [*masks.values()])
        reader = self.offers.reader(cells, first_row)
        with rows_named(partial(_place, cells, 0)):
            first = self._described(reader.read(0, 1), 1)
        labels = first.catalogue.labels if first else policy.action_labels
        shown = labels if self.probabilities else ()
        if first and len(shown) > _MOST_PROBABILITIES:
            raise ValueError(
                f"{len(shown):,} actions are too many for a column of probabilities each"
            )
        places = first.shape[1] if first else len(labels)
        step = max(_CELLS_AT_ONCE // max(places, reader.width, len(shown)), 1)
        header, done = self._names(shown), 0
        rng = None if self.seed is None else spawn_streams(self.seed)[1]
        if rng:
            cast(np.random.PCG64, rng.bit_generator).advance(first_row)  # each row has one draw
        ids = {"id": f"coalesce({cells.slot(self.id[1])}, '')"} if self.id else {}
        for chunk, categories in self._pieces(cells, ids, step):
            contexts = Columns(cells.matrix(chunk, names), names, categories)
            start, done = done, done + len(contexts)
            with rows_named(partial(_place, cells, start)):
                own = self._described(reader.read(start, done), len(contexts))
                mask = _mask(policy, [*masks], cells.matrix(chunk, [*masks.values()]), own)
                picks = pick(policy, contexts, mask, own, rng, self.top, self.values)
            block = [picks.actions.astype(object), *[picks.values] * self.values]
            if shown:
                block.append(own.by_label(picks.probabilities) if own else picks.probabilities)
            block += [np.asarray(chunk[key], dtype=object)[:, None] for key in ids]
            new = NewValues(policy.featurizer.contexts)
            yield _Answers(
                header,
                _csv(zip(*_text_columns(block, _inert), strict=True)) if self.as_csv else "",
                _json_items(header, block) if self.as_json else [],
                new.add(policy.page.select(contexts) if policy.page else contexts),
                bool(np.isfinite(picks.values).any()),
            )

    def listed(
        self, space: Workspace, tables: Sequence[SourceTable], first_row: int
    ) -> Iterator[tuple[Label, ...]]:
        """The labels on offer in a few rows at a time."""
        cells = TypedTable(space, tables, self.fields)
        cells.require_rows(size := cells.count())
        reader = self.offers.reader(cells, first_row)
        for start in range(0, size, step := _CELLS_AT_ONCE // (reader.width + 1) + 1):
            with rows_named(partial(_place, cells, start)):
                offers = reader.read(start, min(start + step, size))
            yield offers.catalogue.labels if offers else ()

    def _pieces(
        self, cells: TypedTable, also: Mapping[str, str], size: int
    ) -> Iterator[tuple[Mapping[str, np.ndarray], Mapping[str, tuple[str, ...]]]]:
        """Each with its categories. A query has a fixed cost, so one serves several pieces."""
        for written in cells.slabs(self.features):
            categories = _as_the_policy_spells(self.policy, written)
            for chunk in cells.chunks(also):
                for start in range(0, len(chunk["line"]), size):
                    yield {key: own[start : start + size] for key, own in chunk.items()}, categories

    def _described(self, offers: Candidates | None, rounds: int) -> Candidates | None:
        if offers and self.labels:
            offers = Candidates(Catalogue.of(self.labels), offers.columns_in(self.labels))
        return offers if self.policy.by_label else self.policy.described(offers, rounds)

    def _names(self, shown: Sequence[Label]) -> list[str]:
        ranks = ["", *(f"_{rank}" for rank in range(2, self.top + 1))]
        ranked = [kind + rank for kind in ["action", "value"][: 1 + self.values] for rank in ranks]
        return [*ranked, *(f"prob_{label_text(a)}" for a in shown), *(self.id or ())[:1]]


_Work = Callable[[_Asked, Workspace, Sequence[SourceTable], int], Iterator[Found]]


def _planned(space: Workspace, asked: _Asked) -> tuple[_Asked, list[TablePart]]:
    """With the labels that the header needs, and the parts that workers can answer, if any."""
    offers, parts = asked.offers, []
    count = len(offers.catalogue.labels if offers.catalogue else asked.policy.action_labels)
    width = len(asked.fields) + 2 * asked.top + count * asked.probabilities
    if isinstance(offers, JoinedOffers):
        say_done_here("The table is read", "its ids are matched with all the candidates")
    elif not (parts := parts_of(asked.tables, width)):
        say_done_here("The table is read", "only plain Parquet files are read in parts")
    if asked.probabilities and isinstance(offers, ListedOffers) and offers.catalogue is None:
        labels = chain.from_iterable(_through(space, asked, parts, _Asked.listed))
        asked = replace(asked, labels=tuple(dict.fromkeys(labels)))
    return asked, parts


def _through(
    space: Workspace, asked: _Asked, parts: Sequence[TablePart], work: _Work[Found]
) -> Iterable[Found]:
    if not parts:
        return work(asked, space, asked.tables, 0)
    return chain.from_iterable(spread(partial(_of_part, asked, work), parts, is_long=True))


@in_workspace
def _of_part(space: Workspace, asked: _Asked, work: _Work[Found], part: TablePart) -> list[Found]:
    return [*work(asked, space, cut_tables(asked.tables, part), part.start)]


class _JsonColumns:
    """Rows come a few at a time, and JSON has them column by column. So they wait in a file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: list[int] = []  # of each piece's next line, which is its next column

    def add(self, columns: Iterable[str]) -> None:
        self._places.append(self._file.tell())
        self._file.writelines(f"{items}\n".encode() for items in columns)

    def text(self, names: Iterable[str]) -> Iterator[str]:
        for column, name in enumerate(names):
            yield ("], " if column else "{") + f"{json.dumps(name)}: ["
            for piece, place in enumerate(self._places):
                self._file.seek(place)
                yield ", " * bool(piece) + self._file.readline()[:-1].decode()
                self._places[piece] = self._file.tell()
        yield "]}\n"

    def close(self) -> None:
        self._file.close()


def _json_items(names: Sequence[str], block: list[np.ndarray]) -> list[str]:
    """Of two columns with one name, an object can hold only the last."""
    items = (json.dumps(cells)[1:-1] for cells in _text_columns(block, str))
    return [*dict(zip(names, items, strict=True)).values()]


def _csv(rows: Iterable[Iterable[str]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()


def _as_learned(
    space: Workspace, policy: Policy, path: Path, format: str, encoding: str
) -> LearnedPolicy:
    """The rule of a bare `fit` reads the columns that it was fitted on, or else all of them."""
    if isinstance(policy, LearnedPolicy):
        return policy
    if format != "table":
        raise ValueError(f"only a policy that `learn` returned can read {format} examples")
    assert isinstance(policy, Rule)  # a file holds nothing else
    names = policy.feature_names or [
        name
        for name in open_table(space, path, encoding).names
        if name and not per_action_suffix(name, "allowed")
    ]
    labels = tuple(range(policy.shape[1]))
    featurizer = PairFeaturizer(Featurizer([*map(NumberFeature, names)]), labels)
    return LearnedPolicy(policy, featurizer, labels, Lineage("", 0, 0), raw_contexts=True)


def _feature_fields(policy: LearnedPolicy, table: SourceTable) -> list[Field]:
    types = _types(policy.featurizer.contexts)
    if policy.page and table.find(policy.page.name) is None:
        del types[policy.page.name]
    advice = f"The policy needs {listed(list(types), 20)}. --join brings in other tables' columns"
    if any("^" in name for name in types):
        advice += ". If these are Vowpal Wabbit's examples, pass --format vw or --format dsjson"
    read: dict[int, str] = {}
    for name in types:
        if (other := read.setdefault(table.require(name, advice), name)) != name:
            raise ValueError(f"{table.origin} has one column for {other!r} and {name!r}. {advice}")
    demand = "the policy learned this column as numbers, so a cell must be a finite number or empty"
    return [
        Field(name, True, "NOT isinf({})", demand)
        if kind == "number"
        else Field(name, False, coded=True)
        for name, kind in types.items()
    ]


def _types(featurizer: Featurizer) -> dict[str, ColumnType]:
    kinds = featurizer.kinds.items()
    return {name: "number" if kind.startswith(NUMBER) else "category" for name, kind in kinds}


def _own_offers(policy: LearnedPolicy, path: Path, format: str, encoding: str) -> OwnOffers | None:
    """Those that the file itself holds: Vowpal Wabbit's examples may, and so may our own log."""
    if format != "table" and policy.featurizer.actions:
        found = vw_candidates(path, format, encoding, _types(policy.featurizer.actions))
        return OwnOffers(found.catalogue, source=found) if found else None
    may_be_ours = policy.offer_names.action and path.is_file() and is_parquet(path)
    if may_be_ours and (log := open_log(path)) and (found := log[:1].candidates):
        return OwnOffers(found.catalogue, source=log)
    return None


def _as_the_policy_spells(
    policy: LearnedPolicy, categories: dict[str, tuple[str, ...]]
) -> dict[str, tuple[str, ...]]:
    """A policy learned from a frame may know 1.0 as "1", or a category with padding."""
    spelled = dict(categories)
    for feature in policy.featurizer.contexts.categories.values():
        if feature.name in categories:
            texts = categories[feature.name]
            known = matched(texts, [tidy_name(level) for level in feature.levels], any_case=False)
            spelled[feature.name] = tuple(
                feature.levels[known[text]] if text in known else text for text in texts
            )
    return spelled


def _mask_columns(
    table: SourceTable, features: Sequence[str], policy: LearnedPolicy
) -> dict[int, str]:
    """Column names by the index of their action."""
    taken = {table.require(name) for name in features}
    columns = {
        suffix: name
        for position, name in enumerate(table.names)
        if position not in taken and (suffix := per_action_suffix(name, "allowed"))
    }
    places = matched(columns, [*map(label_text, policy.action_labels)])
    # A log of ours has masks by place, which its own offers account for.
    if unknown := [n for s, n in columns.items() if not (s in places or _PLACE.fullmatch(s))]:
        table.warnings.append(f"The policy has no action for {listed(unknown)}, which is not used.")
    return {place: columns[suffix] for suffix, place in places.items()}


def _mask(
    policy: LearnedPolicy, actions: list[int], allowed: np.ndarray, offers: Candidates | None
) -> np.ndarray | None:
    """From a column for some of the policy's actions to one for each, or for each place."""
    if not actions:
        return None
    # The last column is for candidates that the policy has never seen.
    mask = np.ones((len(allowed), len(policy.action_labels) + 1), dtype=bool)
    mask[:, actions] = allowed
    if offers is None:
        return mask[:, :-1]
    return np.take_along_axis(mask, offers.columns_in(policy.action_labels), axis=1)


def _require_an_allowed_action(cells: TypedTable, names: Sequence[str]) -> None:
    slots = ", ".join(map(cells.slot, names))
    query = f"SELECT line FROM cells WHERE greatest({slots}) = 0 LIMIT 1"
    for (line,) in cells.database.execute(query).fetchall():
        problem = f"the columns {listed(names)} allow none of the policy's actions"
        cells.reject(0, line, None, problem)


def _place(cells: TypedTable, start: int, row: int) -> str:
    query = "SELECT line FROM cells LIMIT 1 OFFSET ?"
    return cells.tables[0].place(cells.database.execute(query, [start + row]).fetchall()[0][0])


def _text_columns(block: list[np.ndarray], spell: Callable[[object], str]) -> Iterator[list[str]]:
    for cells in (column for matrix in block for column in matrix.T):
        if cells.dtype == object:
            texts = {cell: "" if cell is None else spell(cell) for cell in set(cells)}
            yield [texts[cell] for cell in cells]
        else:
            yield [str(number) if number == number else "" for number in cells.tolist()]


def _inert(label: object) -> str:
    """The label, behind an apostrophe if a spreadsheet would run it as a formula."""
    text = str(label).replace("\r", "\n")
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
