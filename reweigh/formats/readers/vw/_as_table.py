"""Vowpal Wabbit's examples as an ordinary table, so that one set of checks serves every format."""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from reweigh._core.log import MAX_ACTIONS
from reweigh._support.labels import Label, label_text, name_key
from reweigh._support.validation import whole_number
from reweigh._support.wording import listed, shown
from reweigh.formats.readers._source_table import (
    MAX_COLUMNS,
    ColumnType,
    SourceTable,
    Workspace,
    require_width,
    tidy_name,
)
from reweigh.formats.readers.vw._json_examples import json_examples
from reweigh.formats.readers.vw._text_examples import Example, TextValue, finite, vw_examples

Cell: TypeAlias = float | str | None

HASH_WIDTH = 256
EVAL_ACTION = "eval_action"
_RESERVED = re.compile(
    r"(action|reward|propensity|time|timestamp|batch|regret|eval_action|(prob|allowed|hash\d+)[_\s].*|)",
    re.I,
)


class FeatureColumns:
    """Puts an example's features in named columns, or in columns such as `hash256_17`."""

    def __init__(self, types: dict[str, ColumnType]) -> None:
        self.types = types
        self._positions = {name: position for position, name in enumerate(types)}
        hashed = re.fullmatch(r"hash(\d+)_\d+", next(iter(types), ""))
        self._width = int(hashed[1]) if hashed else None
        self._absent: list[Cell] = [0 if kind == "number" else None for kind in types.values()]

    @classmethod
    def hashed(cls, width: int) -> "FeatureColumns":
        return cls({f"hash{width}_{slot}": "number" for slot in range(width)})

    def cells(self, example: Example) -> list[Cell]:
        cells = self._absent.copy()
        for name, value in _named(example):
            position = self._positions.get(name)
            if self._width is not None:
                word = f"{name}={value}" if isinstance(value, str) else name
                digest = zlib.crc32(unicodedata.normalize("NFC", word).encode(errors="replace"))
                position, value = digest % self._width, 1.0 if isinstance(value, str) else value
            elif position is not None and self.types[name] != "number":
                if cells[position] is None:
                    cells[position] = label_text(value)
                    continue
                # A policy that learned one category here keeps the least, whatever their order.
                cells[position], value = sorted([label_text(value), str(cells[position])])
                position, value = self._positions.get(_one_of(name, value)), 1.0
            elif isinstance(value, str) and _one_of(name, value) in self._positions:
                position, value = self._positions[_one_of(name, value)], 1.0
            if position is not None:
                if isinstance(value, str):
                    value = finite(f"value of the numeric feature {shown(name)}", value)
                cells[position] = float(cells[position] or 0) + value
        return cells


def _named(example: Example) -> Iterator[tuple[str, float | str]]:
    for name, value in example.features:
        name = tidy_name(name)
        yield f"^{name}" if _RESERVED.fullmatch(name) else name, value


def _one_of(name: str, category: str) -> str:
    return tidy_name(f"{name}={category}")


@dataclass
class _Values:
    """What one feature has held."""

    numbers: int = 0
    words: int = 0  # text in a number's place
    categories: set[str] = field(default_factory=set)  # past HASH_WIDTH, only some of them
    is_text: bool = False
    is_set: bool = False  # whether an example has had it twice, as in `tag=a tag=b`

    def add(self, value: float | str, again: bool) -> None:
        self.is_set |= again
        if not isinstance(value, str):
            self.numbers += 1
            return
        self.words += isinstance(value, TextValue)
        self.is_text |= not isinstance(value, TextValue)
        if len(self.categories) <= HASH_WIDTH:
            self.categories.add(value)

    def columns(self, name: str, categorical: bool) -> dict[str, ColumnType]:
        """As in a table, stray text among numbers is refused. A set has a column a member."""
        if not (self.is_text or categorical or self.words > self.numbers):
            return {name: "number"}
        if not self.is_set:
            return {name: "category"}
        members = [_one_of(name, category) for category in sorted(self.categories)]
        return dict.fromkeys([name] * bool(self.numbers) + members, "number")


@dataclass
class _FirstReading:
    """What a first pass over the rounds finds."""

    features: dict[str, _Values] = field(default_factory=dict)
    remarks: Counter[str] = field(default_factory=Counter)
    has_eval_actions: bool = False
    n_actions: int = 0
    fewest_offered: int = MAX_ACTIONS
    unlabelled: int = 0
    all_probabilities: bool = True
    thinned: bool = False
    details: dict[str, str] = field(default_factory=dict)
    action_features: list[str] = field(default_factory=list)
    actions_move: bool = False

    def add(self, example: Example) -> None:
        if example.action is None:
            self.unlabelled += example.flaw is None
            return
        seen = set()
        for name, value in _named(example) if len(self.features) <= HASH_WIDTH else ():
            if name not in self.features:
                self.features[name] = _Values()
            self.features[name].add(value, name in seen)
            seen.add(name)
        self.remarks.update(example.remarks)
        self.has_eval_actions |= example.eval_action is not None
        self.n_actions = max(self.n_actions, example.highest_action)
        self.fewest_offered = min(self.fewest_offered, len(example.offered or ()) or MAX_ACTIONS)
        self.all_probabilities &= example.probabilities is not None and example.kept_share == 1
        self.thinned |= example.kept_share < 1
        self.details |= example.details
        pairs = zip(self.action_features, example.action_features, strict=False)
        self.actions_move |= any(known != given for known, given in pairs)
        self.action_features += example.action_features[len(self.action_features) :]

    def types(self, categorical: Collection[str]) -> dict[str, ColumnType]:
        keys, types = set(map(name_key, categorical)), dict[str, ColumnType]()
        for name, values in self.features.items():
            types |= values.columns(name, name_key(name) in keys and values.words > 0)
        return types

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
        if any(self.action_features):
            warnings.append(
                "Per-action features cannot be used: an action is its position in the example, "
                "from 1, and only shared features are context."
                + " The features at a position change between rounds, so a position may not stand "
                "for one item, and a learned policy may mean little." * self.actions_move
            )
        if self.thinned:
            warnings.append(
                "Some events were dropped when logged (pdrop), so propensities are multiplied by "
                "1 - pdrop. The dropped events are not counted as rounds, so weights average more "
                "than 1: use the method 'snips'. 'ips' is inflated, 'anytime' does not hold, and "
                "the others can be biased if pdrop depends on the context."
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
    survey = _FirstReading()
    for path in paths:
        for example in _checked(examples_of(path, format, encoding)):
            survey.add(example)
    warnings, features = survey.warnings(), FeatureColumns(survey.types(categorical))
    if hash_width is not None or len(features.types) > HASH_WIDTH:
        features = FeatureColumns.hashed(hash_width or HASH_WIDTH)
        warnings.append(
            f"The features were hashed into {len(features.types):,} columns. --hash-width sets "
            "another number."
        )
    actions = range(1, survey.n_actions + 1)
    logged = actions if survey.all_probabilities else range(0)
    masked = actions if survey.fewest_offered < survey.n_actions else range(0)
    details = [name for name in survey.details if name_key(name) in map(name_key, wanted)]
    kept = [EVAL_ACTION] * survey.has_eval_actions
    require_width(str(paths[0]), 4 + len(logged) + len(masked) + len(features.types))
    columns: dict[str, ColumnType] = dict.fromkeys(["action", "reward", "propensity"], "number")
    columns |= {f"prob_{action}": "number" for action in logged}
    columns |= {f"allowed_{action}": "number" for action in masked}
    columns |= dict.fromkeys(details + kept, "cell")
    columns |= features.types
    tables = []
    for path in paths:
        with space.new_rows().writing() as rows:
            for example in _checked(examples_of(path, format, encoding)):
                if example.action is not None or example.flaw is not None:
                    about = [*map(example.details.get, details), *[example.eval_action] * len(kept)]
                    label = _label_cells(example, logged, masked)
                    cells, flaw = _feature_cells(features, example)
                    rows.add(example.line, [*label, *about, *cells], flaw)
        table = rows.table(str(path), list(columns), list(columns.values()))
        table.actions, table.warnings, table.kept = actions, warnings, kept
        tables.append(table)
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


def _feature_cells(features: FeatureColumns, example: Example) -> tuple[list[Cell], str | None]:
    """And the example's flaw."""
    try:
        return features.cells(example), example.flaw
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
