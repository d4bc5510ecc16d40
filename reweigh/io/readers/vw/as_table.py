"""Vowpal Wabbit's examples as an ordinary table, so that one set of checks serves every format."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from reweigh._support.labels import Label, label_text, listed, name_key
from reweigh._support.validation import whole_number
from reweigh.data.candidates import Candidates, padded
from reweigh.data.extras import KEPT_SHARE
from reweigh.data.log import MAX_ACTIONS
from reweigh.io.readers.source_table import (
    CATALOGUE_ROWS,
    MAX_COLUMNS,
    ColumnType,
    SourceTable,
    Workspace,
    require_width,
)
from reweigh.io.readers.vw.apprentice import Apprenticeship
from reweigh.io.readers.vw.features import ActionRows, Cell, FeatureColumns, FeatureSurvey
from reweigh.io.readers.vw.json_examples import json_examples
from reweigh.io.readers.vw.text_examples import Example, vw_examples

EVAL_ACTION = "eval_action"


@dataclass
class _FirstReading:
    """What a first pass over the rounds finds."""

    features: FeatureSurvey = field(default_factory=FeatureSurvey)
    remarks: Counter[str] = field(default_factory=Counter)
    has_eval_actions: bool = False
    n_actions: int = 0
    fewest_offered: int = MAX_ACTIONS
    unlabelled: int = 0
    flawed: int = 0
    all_probabilities: bool = True
    thinned: bool = False
    details: dict[str, str] = field(default_factory=dict)
    action_features: FeatureSurvey = field(default_factory=FeatureSurvey)

    def add(self, example: Example) -> None:
        if example.action is None:
            self.unlabelled += example.flaw is None
            self.flawed += example.flaw is not None
            return
        self.features.add(example.features)
        for features in example.action_features:
            self.action_features.add(features)
        self.remarks.update(example.remarks)
        self.has_eval_actions |= example.eval_action is not None
        self.n_actions = max(self.n_actions, example.highest_action)
        self.fewest_offered = min(self.fewest_offered, len(example.offered or ()) or MAX_ACTIONS)
        self.all_probabilities &= example.probabilities is not None and example.kept_share == 1
        self.thinned |= example.kept_share < 1
        self.details |= example.details

    def warnings(self) -> list[str]:
        warnings = [
            remark.format(f"{count:,} example{'s' * (count > 1)}")
            for remark, count in self.remarks.items()
        ]
        if self.has_eval_actions:
            warnings.append(
                "The action before each label is read as a candidate policy's, as under --eval. "
                f"Judge that policy as column:{EVAL_ACTION}."
            )
        if self.unlabelled:
            warnings.append(
                f"Left out {self.unlabelled:,} example{'s' * (self.unlabelled > 1)} without a "
                "label, or marked _skipLearn: those are not rounds."
            )
        if self.thinned:
            warnings.append(
                "Some events were dropped when logged (pdrop), so propensities are multiplied by "
                "1 - pdrop, and weights average more than 1. The default method and 'snips' allow "
                "for that, but 'ips' is inflated."
            )
        return warnings


def examples_of(
    path: Path, format: str, encoding: str, n_actions: int | None = None
) -> Iterator[Example]:
    if format == "dsjson":
        return json_examples(path, encoding)
    return vw_examples(path, encoding, n_actions)


def vw_tables(
    space: Workspace,
    paths: Sequence[Path],
    format: str,
    encoding: str,
    hash_width: int | None,
    wanted: Collection[str],
    categorical: Collection[str] = (),
) -> list[SourceTable]:
    """`wanted` names columns. `Timestamp` and `EventId` are read only if they are among them."""
    if hash_width is not None and whole_number("hash_width", hash_width, 1) > 4096:
        raise ValueError(f"hash_width is {hash_width:,}, past the limit of 4,096")
    survey, apprenticeship = _FirstReading(), Apprenticeship()
    for path in paths:
        for example in _checked(examples_of(path, format, encoding)):
            survey.add(example)
            apprenticeship.add(example, path)
    if survey.unlabelled and not survey.n_actions and not survey.flawed:
        raise ValueError(
            f"{paths[0]}: no example has a label, so there are no rounds. Such rows are for "
            "`reweigh predict`"
        )
    warnings = survey.warnings() + apprenticeship.warnings()
    features = survey.features.columns(categorical, hash_width, "The", warnings)
    described = None
    if survey.action_features:
        own = survey.action_features.columns(categorical, hash_width, "The actions'", warnings)
        described = ActionRows(own)
    actions = range(1, survey.n_actions + 1)
    logged = actions if survey.all_probabilities else range(0)
    masked = actions if survey.fewest_offered < survey.n_actions else range(0)
    details = [name for name in survey.details if name_key(name) in map(name_key, wanted)]
    kept = [EVAL_ACTION] * survey.has_eval_actions
    require_width(str(paths[0]), 4 + len(logged) + len(masked) + len(features.types))
    columns: dict[str, ColumnType] = dict.fromkeys(["action", "reward", "propensity"], "number")
    columns |= dict.fromkeys([KEPT_SHARE] * survey.thinned, "number")
    columns |= {f"prob_{action}": "number" for action in logged}
    columns |= {f"allowed_{action}": "number" for action in masked}
    columns |= dict.fromkeys(details + kept, "cell")
    columns |= features.types
    if described:
        columns[CATALOGUE_ROWS] = "string"
    tables = []
    for path in paths:
        examples = map(apprenticeship.as_shown, examples_of(path, format, encoding))
        with space.new_rows().writing() as rows:
            for example in _checked(examples):
                if example.action is not None or example.flaw is not None:
                    about = [*map(example.details.get, details), *[example.eval_action] * len(kept)]
                    label = _label_cells(example, logged, masked)
                    label[3:3] = [example.kept_share] * survey.thinned
                    cells, flaw = _feature_cells(features, example, described, actions)
                    rows.add(example.line, [*label, *about, *cells], flaw)
        table = rows.table(str(path), list(columns), list(columns.values()))
        table.actions, table.warnings, table.kept = actions, warnings, kept
        table.vouches = True
        tables.append(table)
    catalogue = described.catalogue(len(actions)) if described else None
    for table in tables:
        table.catalogue = catalogue
    return tables


def _checked(examples: Iterator[Example]) -> Iterator[Example]:
    for example in examples:
        if example.action is not None:
            if not 0 < example.propensity <= 1:
                flaw = f"the propensity must be above 0 and at most 1, not {example.propensity:g}"
            elif example.highest_action > MAX_ACTIONS:
                flaw = f"an action is past the limit of {MAX_ACTIONS:,} actions"
            elif example.offered and example.action not in example.offered:
                flaw = f"action {example.action} was played, but is not among those offered"
            else:
                flaw = None
            example = example if flaw is None else Example(example.line, flaw=flaw)
        yield example


def _feature_cells(
    features: FeatureColumns,
    example: Example,
    described: ActionRows | None = None,
    actions: Sequence[int] = (),
) -> tuple[list[Cell], str | None]:
    """With the rows of its candidates, if those are `described`; and the example's flaw."""
    try:
        cells = features.cells(example.features)
        if described and example.flaw is None:
            rows = described.of(example.offered or actions, example.action_features)
            cells.append("|".join(map(str, rows)))
        return cells, example.flaw
    except ValueError as error:
        return [], str(error)


def _label_cells(example: Example, logged: range, masked: range) -> list[Cell]:
    probabilities = dict(zip(example.offered or (), example.probabilities or (), strict=False))
    return [
        example.action,
        0.0 - example.cost,
        example.propensity * example.kept_share,
        *(probabilities.get(action, 0) for action in logged),
        *_mask_cells(example, masked),
    ]


def _mask_cells(example: Example, actions: Sequence[Label]) -> list[int]:
    offered = {str(action) for action in example.offered or ()}
    return [int(not offered or label_text(action) in offered) for action in actions]


def vw_contexts(
    space: Workspace,
    path: Path,
    format: str,
    encoding: str,
    types: dict[str, ColumnType],
    labels: Sequence[Label],
) -> SourceTable:
    """Every example, labelled or not, in the columns of a policy learned from such a log."""
    features = FeatureColumns(types)
    masked = labels if len(labels) + len(types) <= MAX_COLUMNS else ()
    known = False
    with space.new_rows().writing() as rows:
        for example in examples_of(path, format, encoding, len(labels)):
            cells, flaw = _feature_cells(features, example)
            known = known or any(cells) or flaw is not None
            rows.add(example.line, cells + _mask_cells(example, masked), flaw)
    names = [*types, *(f"allowed_{label_text(label)}" for label in masked)]
    table = rows.table(str(path), names, [*types.values(), *["number"] * len(masked)])  # type: ignore[list-item]
    if types and not known:
        table.warnings.append(
            f"No example in {path} has any of the policy's features: {listed(list(types))}."
        )
    return table


def vw_candidates(
    path: Path, format: str, encoding: str, types: dict[str, ColumnType]
) -> Candidates | None:
    """Each example's actions, in the columns of a policy. None if they have no features."""
    described, offers, any_features = ActionRows(FeatureColumns(types)), [], False
    for example in examples_of(path, format, encoding, MAX_COLUMNS):
        try:
            offers.append(described.of(sorted(example.offered or ()), example.action_features))
        except ValueError as error:
            raise ValueError(f"{path}, line {example.line}: {error}") from None
        any_features = any_features or any(example.action_features)
    if not any_features:
        return None
    rows = padded(np.array([*map(len, offers)]), np.concatenate(offers))
    return Candidates(described.catalogue(rows.shape[1]), rows)
