"""A policy's action for each row of a table, as CSV."""

import csv
import io
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reweigh._core.columns import Columns
from reweigh._core.encoder import Encoder, NewValues
from reweigh._core.matching import probabilities_by_label
from reweigh._core.policy import LearnedPolicy, encoder_of
from reweigh._core.protocols import PolicyLike
from reweigh._core.sampling import draw_actions, spawn_streams
from reweigh._support.labels import Label, label_text, matched
from reweigh._support.wording import listed
from reweigh.formats.ingest._layout import per_action_suffix
from reweigh.formats.ingest._typed_table import Field, TypedTable, mask_field
from reweigh.formats.readers._source_table import (
    ColumnType,
    SourceTable,
    Workspace,
    in_workspace,
    tidy_name,
)
from reweigh.formats.readers._sources import Source, as_sources, format_of, open_table
from reweigh.formats.readers.vw._as_table import vw_contexts

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_CELLS_AT_ONCE = 2_000_000


def predictions_csv(
    policy: PolicyLike,
    table: Source,
    *,
    probabilities: bool = False,
    seed: int | None = None,
    format: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> str:
    """A header, then a row for each row of `table`, in its order.

    The actions are those of `policy.predict` with that seed. `allowed_<action>` columns are masks.
    """
    source, *others = as_sources(table)
    if others:
        raise ValueError("predictions are made for one table at a time")
    text, notes = _predicted(
        policy, source, probabilities, seed, format, decimal, encoding or "utf-8"
    )
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return text


@in_workspace
def _predicted(
    space: Workspace,
    policy: PolicyLike,
    table: Source,
    probabilities: bool,
    seed: int | None,
    format: str | None,
    decimal: str | None,
    encoding: str,
) -> tuple[str, list[str]]:
    """And the warnings."""
    source, fields = _open(space, policy, table, format, encoding)
    names = [field.name for field in fields]
    labels = getattr(policy, "action_labels", None)
    masks = _mask_columns(source, names, labels)
    cells = TypedTable(
        space, [source], [*fields, *map(mask_field, masks.values())], decimal=decimal
    )
    cells.require_rows(cells.count())
    if labels is not None and len(masks) == len(labels):
        _require_an_allowed_action(cells, list(masks.values()))
    categories = cells.categories(names)
    categories = _as_the_policy_spells(policy, categories)
    output = _PredictionWriter(policy, probabilities, seed)
    new = NewValues(encoder_of(policy) if isinstance(policy, LearnedPolicy) else Encoder([]))
    for chunk in cells.chunks():
        contexts = Columns(cells.matrix(chunk, names), names, categories)
        output.add(contexts, list(masks), cells.matrix(chunk, list(masks.values())))
        new.add(contexts)
    return output.text.getvalue(), source.warnings + cells.warnings + new.warnings()


def _open(
    space: Workspace, policy: PolicyLike, source: Source, format: str | None, encoding: str
) -> tuple[SourceTable, list[Field]]:
    format = format_of(source, format, encoding)
    if not isinstance(policy, LearnedPolicy):
        if format != "table":
            raise ValueError(f"only a policy that `learn` returned can read {format} examples")
        opened = open_table(space, source, encoding, keep_empty_rows=True)
        named = [name for name in opened.names if name and not per_action_suffix(name, "allowed")]
        return opened, [Field(name) for name in getattr(policy, "feature_names", None) or named]
    types: dict[str, ColumnType] = {
        feature.name: "number" if feature.levels is None else "category"
        for feature in encoder_of(policy).features
    }
    if format == "table" or not isinstance(source, Path):
        opened = open_table(space, source, encoding, types, keep_empty_rows=True)
    else:
        opened = vw_contexts(space, source, format, encoding, types, policy.action_labels)
    for name in types:
        opened.require(name, f"The policy needs {listed(list(types), 20)}")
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
    for feature in encoder_of(policy).features if isinstance(policy, LearnedPolicy) else ():
        if feature.levels is not None:
            texts = categories[feature.name]
            known = matched(texts, [tidy_name(level) for level in feature.levels], any_case=False)
            spelled[feature.name] = tuple(
                feature.levels[known[text]] if text in known else text for text in texts
            )
    return spelled


class _PredictionWriter:
    def __init__(self, policy: PolicyLike, with_probabilities: bool, seed: int | None) -> None:
        self.text = io.StringIO()
        self._writer = csv.writer(self.text, lineterminator="\n")
        self._policy, self._with_probabilities = policy, with_probabilities
        self._labels = getattr(policy, "action_labels", None)
        self._rng = None if seed is None else spawn_streams(seed)[1]

    def add(self, contexts: Columns, masked: list[int], allowed: np.ndarray) -> None:
        if self._labels is None:
            self._labels = range(np.shape(self._policy.probabilities(contexts[:1]))[1])
        if not self.text.tell():
            names = [f"prob_{label_text(label)}" for label in self._labels]
            self._writer.writerow(["action", *names * self._with_probabilities])
        cells = [_inert(label) for label in self._labels]
        step = max(_CELLS_AT_ONCE // len(cells), 1)
        for start in range(0, len(contexts), step):
            rows, mask = slice(start, start + step), None
            if masked:
                mask = np.ones((len(allowed[rows]), len(cells)), dtype=bool)
                mask[:, masked] = allowed[rows]
            given = probabilities_by_label(self._policy, contexts[rows], mask, self._labels)
            extras = given.tolist() if self._with_probabilities else [[]] * len(given)
            self._writer.writerows(
                [cells[action], *extra]
                for action, extra in zip(self._draw(given), extras, strict=True)
            )

    def _draw(self, given: np.ndarray) -> np.ndarray:
        if self._rng is not None:
            return draw_actions(given, self._rng.random(len(given)))
        if (np.count_nonzero(given, axis=1) > 1).any():
            raise ValueError(
                "this policy is stochastic, so drawing its actions needs a seed (--seed)"
            )
        return given.argmax(axis=1)


def _inert(label: Label) -> str:
    """The label, behind an apostrophe if a spreadsheet would run it as a formula."""
    text = str(label).replace("\r", "\n")
    runs = text.lstrip().startswith(("=", "+", "-", "@", "＝", "＋", "－", "＠")) or text[:1] in (
        "\t",
        "\n",
    )
    return f"'{text}" if runs and not _NUMBER.fullmatch(text) else text
