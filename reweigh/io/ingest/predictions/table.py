"""A policy's action for each row of a table, as CSV."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from reweigh._support.labels import Label, label_text, listed, matched
from reweigh._support.validation import rows_named
from reweigh.data.columns import Columns, Contexts, as_columns
from reweigh.data.offers import GivenCandidates, OfferNames, with_offers
from reweigh.io.duck import Workspace, in_workspace
from reweigh.io.ingest.candidate_table import candidates_to_predict
from reweigh.io.ingest.layout import per_action_suffix
from reweigh.io.ingest.predictions.writer import PredictionWriter
from reweigh.io.ingest.round_offers import with_list
from reweigh.io.ingest.typed_table import Field, TypedTable, mask_field
from reweigh.io.readers.parquet import is_parquet
from reweigh.io.readers.source_table import ColumnType, SourceTable, tidy_name
from reweigh.io.readers.sources import Source, as_sources, format_of, open_table
from reweigh.io.readers.vw_tables import vw_candidates, vw_contexts
from reweigh.io.stored.log_file import open_log
from reweigh.models.featurizer import CategoryFeature, Featurizer, NewValues
from reweigh.policy.learned import LearnedPolicy
from reweigh.protocols import PolicyLike


@dataclass(frozen=True)
class Asked:
    """What `reweigh predict` is asked beside its policy and its table."""

    probabilities: bool = False
    seed: int | None = None
    format: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    id: str | None = None
    candidates: Path | None = None
    offered: str | None = None
    top: int = 1
    values: bool = False
    verbatim: bool = False


def predictions_csv(policy: PolicyLike, table: Source, **options: Any) -> str:
    """A header, then a row for each row of `table`, in its order. The options are those of `Asked`.

    The actions are those of `policy.predict` with that seed. `allowed_<action>` columns are masks.
    """
    source, *others = as_sources(table)
    if others:
        raise ValueError("predictions are made for one table at a time")
    text, notes = _predicted(policy, source, Asked(**options))
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return text


@in_workspace
def _predicted(
    space: Workspace, policy: PolicyLike, table: Source, asked: Asked
) -> tuple[str, list[str]]:
    """And the warnings."""
    learned = policy if isinstance(policy, LearnedPolicy) else None
    encoding, known = asked.encoding or "utf-8", learned.offer_names if learned else OfferNames()
    format = format_of(table, asked.format, encoding)
    source, fields = _open(space, policy, table, format, encoding)
    known = known._replace(id=asked.id or known.id, offered=asked.offered or known.offered)
    source, keys = _key_columns(source, known, asked)
    names = [field.name for field in fields if field.name not in keys.values()]
    labels = getattr(policy, "action_labels", None)
    masks = _mask_columns(source, names, labels)
    fields = [field for field in fields if field.name in names]
    fields += [
        *map(mask_field, masks.values()),
        *(Field(n, False, verbatim=True) for n in keys.values()),
    ]
    cells = TypedTable(space, [source], fields, decimal=asked.decimal)
    cells.require_rows(cells.count())
    if labels is not None and len(masks) == len(labels) and (not learned or learned.by_label):
        _require_an_allowed_action(cells, list(masks.values()))
    categories = _as_the_policy_spells(policy, cells.categories(names))
    texts = {name: _texts(cells, column) for name, column in keys.items()}
    given = _candidates(policy, table, format, known, asked)
    notes = [*source.warnings, *cells.warnings]
    with rows_named(partial(_place, cells, 0)):
        _, offers = with_offers(
            texts or np.empty((cells.count(), 0)),
            given,
            known,
            learned.catalogue if learned else None,
        )
        if learned and not learned.by_label:
            notes += learned.on_new_values(offers.catalogue) if offers else []
            offers = learned.described(offers, cells.count())
    if known.offered and known.offered not in keys and given is None:
        notes.append(f"The table has no column {known.offered!r}, so every action is on offer.")
    output = PredictionWriter(
        policy, asked.probabilities, asked.seed, asked.top, asked.values, asked.verbatim
    )
    new = NewValues(
        policy.featurizer.contexts if isinstance(policy, LearnedPolicy) else Featurizer([])
    )
    slots, done = learned.page if learned else None, 0
    for chunk in cells.chunks():
        contexts: Contexts = Columns(cells.matrix(chunk, names), names, categories)
        rows = slice(done, done := done + len(chunk["line"]))
        allowed = dict(zip(masks, cells.matrix(chunk, [*masks.values()]).T > 0, strict=True))
        ids = {asked.id: texts[asked.id][rows]} if asked.id else {}
        with rows_named(partial(_place, cells, rows.start)):
            output.add(as_columns(contexts), allowed, offers and offers.take(rows), ids)
        new.add(slots.select(contexts) if slots else contexts)
    return output.text.getvalue(), notes + new.warnings() + output.warnings()


def _place(cells: TypedTable, start: int, row: int) -> str:
    query = "SELECT line FROM cells LIMIT 1 OFFSET ?"
    return cells.tables[0].place(cells.database.execute(query, [start + row]).fetchall()[0][0])


def _key_columns(
    table: SourceTable, known: OfferNames, asked: Asked
) -> tuple[SourceTable, dict[str, str]]:
    """The table's own names for the id and the offers. Those that the user named must be there."""
    table = with_list(table, known.offered) if known.offered else table
    id = (known.id or "id") if asked.id or asked.candidates else None
    wanted = {name: said for name, said in ((id, asked.id), (known.offered, asked.offered)) if name}
    found = [name for name, said in wanted.items() if said or table.find(name) is not None]
    return table, {name: table.names[table.require(name)] for name in found}


def _texts(cells: TypedTable, name: str) -> np.ndarray:
    query = f"SELECT coalesce({cells.slot(name)}, '') AS cell FROM cells"
    return np.asarray(cells.database.execute(query).fetchnumpy()["cell"], dtype=object)


def _candidates(
    policy: PolicyLike, table: Source, format: str, known: OfferNames, asked: Asked
) -> GivenCandidates | None:
    if asked.candidates is not None:
        return candidates_to_predict(
            asked.candidates, known, decimal=asked.decimal, encoding=asked.encoding
        )
    actions = policy.featurizer.actions if isinstance(policy, LearnedPolicy) else None
    if format != "table" and actions and isinstance(table, Path):
        types = _types(actions)
        return vw_candidates(table, format, asked.encoding or "utf-8", types)
    stored = (
        open_log(table)
        if isinstance(table, Path) and is_parquet(table) and table.is_file() and known.action
        else None
    )
    return stored.candidates if stored else None


def _types(encoder: Featurizer) -> dict[str, ColumnType]:
    return {
        each.name: "category" if isinstance(each, CategoryFeature) else "number"
        for each in encoder.features
    }


def _open(
    space: Workspace, policy: PolicyLike, source: Source, format: str, encoding: str
) -> tuple[SourceTable, list[Field]]:
    if not isinstance(policy, LearnedPolicy):
        if format != "table":
            raise ValueError(f"only a policy that `learn` returned can read {format} examples")
        opened = open_table(space, source, encoding, keep_empty_rows=True)
        named = [name for name in opened.names if name and not per_action_suffix(name, "allowed")]
        return opened, [Field(name) for name in getattr(policy, "feature_names", None) or named]
    types, slots = _types(policy.featurizer.contexts), policy.page
    if format == "table" or not isinstance(source, Path):
        opened = open_table(space, source, encoding, types, keep_empty_rows=True)
    else:
        opened = vw_contexts(space, source, format, encoding, types, policy.action_labels)
    if slots and opened.find(slots.name) is None:
        del types[slots.name]
    advice = f"The policy needs {listed(list(types), 20)}"
    if any("^" in name for name in types):
        advice += ". If these are Vowpal Wabbit's examples, pass --format vw or --format dsjson"
    read: dict[int, str] = {}
    for name in types:
        if (other := read.setdefault(opened.require(name, advice), name)) != name:
            raise ValueError(f"{opened.origin} has one column for {other!r} and {name!r}. {advice}")
    demand = "the policy learned this column as numbers, so a cell must be a finite number or empty"
    return opened, [
        Field(name, True, "NOT isinf({})", demand) if kind == "number" else Field(name, False)
        for name, kind in types.items()
    ]


def _mask_columns(
    table: SourceTable, features: Sequence[str], labels: Sequence[Label] | None
) -> dict[int, str]:
    """Column names by the index of their action."""
    taken = {table.require(name) for name in features}
    columns = {
        suffix: name
        for position, name in enumerate(table.names)
        if position not in taken and (suffix := per_action_suffix(name, "allowed"))
    }
    if columns and labels is None:
        raise ValueError(
            f"the policy has no action_labels to match {listed([*columns.values()])} with"
        )
    places = matched(columns, [label_text(label) for label in labels or ()])
    if unknown := [name for suffix, name in columns.items() if suffix not in places]:
        table.warnings.append(f"The policy has no action for {listed(unknown)}, which is not used.")
    return {place: columns[suffix] for suffix, place in places.items()}


def _require_an_allowed_action(cells: TypedTable, names: Sequence[str]) -> None:
    slots = ", ".join(map(cells.slot, names))
    query = f"SELECT line FROM cells WHERE greatest({slots}) = 0 LIMIT 1"
    for (line,) in cells.database.execute(query).fetchall():
        cells.reject(
            0, line, None, f"the columns {listed(names)} allow none of the policy's actions"
        )


def _as_the_policy_spells(
    policy: PolicyLike, categories: dict[str, tuple[str, ...]]
) -> dict[str, tuple[str, ...]]:
    """A policy learned from a frame may know 1.0 as "1", or a category with padding."""
    spelled = dict(categories)
    for feature in policy.featurizer.contexts.features if isinstance(policy, LearnedPolicy) else ():
        if isinstance(feature, CategoryFeature) and feature.name in categories:
            texts = categories[feature.name]
            known = matched(texts, [tidy_name(level) for level in feature.levels], any_case=False)
            spelled[feature.name] = tuple(
                feature.levels[known[text]] if text in known else text for text in texts
            )
    return spelled
