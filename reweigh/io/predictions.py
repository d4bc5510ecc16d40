"""A saved policy's action for each row of a table, as `reweigh predict` gives it."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reweigh._support.labels import label_text, listed, matched, name_key
from reweigh._support.sampling import spawn_streams
from reweigh._support.validation import rows_named
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Columns
from reweigh.data.kinds import NUMBER
from reweigh.data.lineage import Lineage
from reweigh.data.offers import GivenCandidates, with_offers
from reweigh.io.duck import Workspace, in_workspace
from reweigh.io.ingest.candidate_table import candidates_to_predict
from reweigh.io.ingest.feature_tables import with_features_joined
from reweigh.io.ingest.layout import per_action_suffix
from reweigh.io.ingest.lists import with_lists_of_tags
from reweigh.io.ingest.round_offers import with_list
from reweigh.io.ingest.typed_table import Field, TypedTable, mask_field
from reweigh.io.readers.parquet import is_parquet
from reweigh.io.readers.source_table import ColumnType, SourceTable, tidy_name
from reweigh.io.readers.sources import format_of, open_table
from reweigh.io.readers.vw_tables import vw_candidates, vw_contexts
from reweigh.io.stored.log_file import open_log
from reweigh.models.features import NumberFeature
from reweigh.models.featurizer import Featurizer, NewValues
from reweigh.models.pairs import PairFeaturizer
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.policy import Policy, as_top, pick
from reweigh.policy.scorers import Rule

_MOST_PROBABILITIES = 5000
_CELLS_AT_ONCE = 2_000_000
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_FORMULA = re.compile(r"[\t\n]|\s*[-=+@＝＋－＠]")


class Predictions(NamedTuple):
    """The columns' names, and for each block of rows the matrices that stand side by side."""

    names: list[str]
    blocks: list[list[np.ndarray]]

    def to_csv(self) -> str:
        """With labels and ids that are safe to open in a spreadsheet."""
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow(map(_inert, self.names))
        for block in self.blocks:
            writer.writerows(zip(*_text_columns(block, _inert), strict=True))
        return text.getvalue()

    def to_json(self) -> dict[str, list[str]]:
        """The columns of the CSV, with labels and ids as they are."""
        columns: list[list[str]] = [[] for _ in self.names]
        for block in self.blocks:
            for column, cells in zip(columns, _text_columns(block, str), strict=True):
                column += cells
        return dict(zip(self.names, columns, strict=True))


@in_workspace
def predict_table(
    space: Workspace,
    saved: Policy,
    path: Path,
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
) -> Predictions:
    """The actions of `saved.predict` with that seed. `allowed_<action>` columns are masks."""
    encoding, top = encoding or "utf-8", as_top(top)
    format = format_of(path, format, encoding)
    policy = _as_learned(space, saved, path, format, encoding)
    known = policy.offer_names
    known = known._replace(id=id or known.id, offered=offered or known.offered)
    types = _types(policy.featurizer.contexts)
    if format == "table":
        expected = [*types, *filter(None, [unit, id])]
        table = open_table(space, path, encoding, expected, keep_empty_rows=True)
    else:
        table = vw_contexts(space, path, format, encoding, types, policy.action_labels)
    used, kinds = {*map(name_key, types)}, policy.featurizer.contexts.kinds
    (table,) = with_lists_of_tags(space, [table], kinds, [*filter(None, [known.offered])])
    (table,) = with_features_joined(
        space, [table], join or (), (unit, id), lambda name: name_key(name) in used, encoding, kinds
    )
    features = _feature_fields(policy, table)
    table = with_list(table, known.offered) if known.offered else table
    # The columns of the id and of the offers. Those that the user named must be there.
    keys = {
        name: table.spelled(name)
        for name in ((known.id or "id") if id or candidates else None, known.offered)
        if name and (name in (id, offered) or table.find(name) is not None)
    }
    features = [field for field in features if field.name not in keys.values()]
    names = [field.name for field in features]
    masks = _mask_columns(table, names, policy)
    key_fields = [Field(name, False, verbatim=True) for name in keys.values()]
    fields = [*features, *map(mask_field, masks.values()), *key_fields]
    cells = TypedTable(space, [table], fields, decimal=decimal)
    cells.require_rows(size := cells.count())
    if policy.by_label and len(masks) == len(policy.action_labels):
        _require_an_allowed_action(cells, [*masks.values()])
    categories = _as_the_policy_spells(policy, cells.categories(names))
    texts = {name: _texts(cells, column) for name, column in keys.items()}
    notes = [*table.warnings, *cells.warnings]

    given: GivenCandidates | None
    if candidates is not None:
        given = candidates_to_predict(candidates, known, decimal, encoding)
    else:
        given = _own_candidates(policy, path, format, encoding)
    with rows_named(partial(_place, cells, 0)):
        _, offers = with_offers(texts or np.empty((size, 0)), given, known, policy.catalogue)
        if not policy.by_label:
            notes += policy.on_new_values(offers.catalogue) if offers else []
            offers = policy.described(offers, size)
    if known.offered and known.offered not in keys and given is None:
        notes.append(f"The table has no column {known.offered!r}, so every action is on offer.")

    labels = offers.catalogue.labels if offers else policy.action_labels
    shown = labels if probabilities else ()
    if offers and len(shown) > _MOST_PROBABILITIES:
        raise ValueError(f"{len(shown):,} actions are too many for a column of probabilities each")
    step = max(_CELLS_AT_ONCE // max(offers.shape[1] if offers else len(labels), len(shown)), 1)
    rng = None if seed is None else spawn_streams(seed)[1]
    new, blocks, done = NewValues(policy.featurizer.contexts), [], 0
    for chunk in _pieces(cells, step):
        contexts = Columns(cells.matrix(chunk, names), names, categories)
        rows = slice(done, done := done + len(contexts))
        own = offers.take(rows) if offers else None
        mask = _mask(policy, [*masks], cells.matrix(chunk, [*masks.values()]), own)
        with rows_named(partial(_place, cells, rows.start)):
            picks = pick(policy, contexts, mask, own, rng, top, values)
        block = [picks.actions.astype(object), *[picks.values] * values]
        if shown:
            block.append(own.by_label(picks.probabilities) if own else picks.probabilities)
        blocks.append(block + ([texts[id][rows, None]] if id else []))
        new.add(policy.page.select(contexts) if policy.page else contexts)

    notes += new.warnings()
    if values and not any(np.isfinite(block[1]).any() for block in blocks):
        notes.append(
            "The values are empty: only a policy of the learner 'auto' holds expected rewards."
        )
    for note in notes:
        warnings.warn(note, stacklevel=3)
    ranks = ["", *(f"_{rank}" for rank in range(2, top + 1))]
    ranked = [kind + rank for kind in ["action", "value"][: 1 + values] for rank in ranks]
    header = [*ranked, *(f"prob_{label_text(label)}" for label in shown), *filter(None, [id])]
    return Predictions(header, blocks)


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
        Field(name, True, "NOT isinf({})", demand) if kind == "number" else Field(name, False)
        for name, kind in types.items()
    ]


def _types(featurizer: Featurizer) -> dict[str, ColumnType]:
    kinds = featurizer.kinds.items()
    return {name: "number" if kind.startswith(NUMBER) else "category" for name, kind in kinds}


def _own_candidates(
    policy: LearnedPolicy, path: Path, format: str, encoding: str
) -> Candidates | None:
    """Those that the file itself holds: Vowpal Wabbit's examples may, and so may our own log."""
    if format != "table" and policy.featurizer.actions:
        return vw_candidates(path, format, encoding, _types(policy.featurizer.actions))
    may_be_ours = policy.offer_names.action and path.is_file() and is_parquet(path)
    return log.candidates if may_be_ours and (log := open_log(path)) else None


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
    if unknown := [name for suffix, name in columns.items() if suffix not in places]:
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


def _pieces(cells: TypedTable, size: int) -> Iterator[Mapping[str, np.ndarray]]:
    """Each query has a fixed cost, so one serves several pieces."""
    for chunk in cells.chunks():
        for start in range(0, len(chunk["line"]), size):
            yield {key: column[start : start + size] for key, column in chunk.items()}


def _texts(cells: TypedTable, name: str) -> np.ndarray:
    query = f"SELECT coalesce({cells.slot(name)}, '') AS cell FROM cells"
    return np.asarray(cells.database.execute(query).fetchnumpy()["cell"], dtype=object)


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
