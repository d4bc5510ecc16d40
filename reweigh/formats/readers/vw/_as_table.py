"""Vowpal Wabbit's examples as an ordinary table, so that one set of checks serves every format."""

import re
import unicodedata
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from reweigh._core.log import MAX_ACTIONS
from reweigh._support.labels import Label, label_text, name_key
from reweigh._support.validation import whole_number
from reweigh._support.wording import listed
from reweigh.formats.readers._source_table import (
    MAX_COLUMNS,
    ColumnType,
    SourceTable,
    Workspace,
    require_width,
    tidy_name,
)
from reweigh.formats.readers.vw._dsjson import dsjson_examples
from reweigh.formats.readers.vw._text_examples import Example, finite, vw_examples

Cell: TypeAlias = float | str | None

HASH_WIDTH = 256
_RESERVED = re.compile(
    r"(action|reward|propensity|time|timestamp|batch|regret|(prob|allowed|hash\d+)[_\s].*|)", re.I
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
            if self._width is not None:
                word = f"{name}={value}" if isinstance(value, str) else name
                digest = zlib.crc32(unicodedata.normalize("NFC", word).encode(errors="replace"))
                name = f"hash{self._width}_{digest % self._width}"
                value = 1.0 if isinstance(value, str) else value
            if (position := self._positions.get(name)) is None:
                continue
            if self.types[name] != "number":
                cells[position] = label_text(value)
            else:
                cells[position] = float(cells[position] or 0) + finite(f"feature {name!r}", value)
        return cells


def _named(example: Example) -> Iterator[tuple[str, float | str]]:
    """A feature's second category in one example, as in `tag=a tag=b`, is a column of its own."""
    filled = set()
    for name, value in example.features:
        name = tidy_name(name)
        if _RESERVED.fullmatch(name):
            name = f"^{name}"
        if isinstance(value, str) and name in filled:
            name, value = tidy_name(f"{name}={value}"), 1.0
        filled.add(name)
        yield name, value


@dataclass
class _FirstReading:
    """What a first pass over the rounds finds."""

    types: dict[str, ColumnType] = field(default_factory=dict)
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
        for name, value in _named(example) if len(self.types) <= HASH_WIDTH else ():
            if isinstance(value, str) or name not in self.types:
                self.types[name] = "category" if isinstance(value, str) else "number"
        self.n_actions = max(self.n_actions, example.action, *(example.offered or ()))
        self.fewest_offered = min(self.fewest_offered, len(example.offered or ()) or MAX_ACTIONS)
        self.all_probabilities &= example.probabilities is not None and example.kept_share == 1
        self.thinned |= example.kept_share < 1
        self.details |= example.details
        pairs = zip(self.action_features, example.action_features, strict=False)
        self.actions_move |= any(known != given for known, given in pairs)
        self.action_features += example.action_features[len(self.action_features) :]

    def warnings(self) -> list[str]:
        warnings = []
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
        return dsjson_examples(path, encoding)
    return vw_examples(path, encoding, n_actions)


def vw_tables(
    space: Workspace,
    paths: Sequence[Path],
    format: str,
    encoding: str,
    hash_width: int | None,
    wanted: Collection[str],
) -> list[SourceTable]:
    """`wanted` names columns. `Timestamp` and `EventId` are read only if they are among them."""
    if hash_width is not None and whole_number("hash_width", hash_width, 1) > 4096:
        raise ValueError(f"hash_width is {hash_width:,}, past the limit of 4,096")
    survey = _FirstReading()
    for path in paths:
        for example in _checked(examples_of(path, format, encoding)):
            survey.add(example)
    warnings, features = survey.warnings(), FeatureColumns(survey.types)
    if hash_width is not None or len(survey.types) > HASH_WIDTH:
        features = FeatureColumns.hashed(hash_width or HASH_WIDTH)
        warnings.append(
            f"The features were hashed into {len(features.types):,} columns. --hash-width sets "
            "another number."
        )
    actions = range(1, survey.n_actions + 1)
    logged = actions if survey.all_probabilities else range(0)
    masked = actions if survey.fewest_offered < survey.n_actions else range(0)
    details = [name for name in survey.details if name_key(name) in map(name_key, wanted)]
    require_width(str(paths[0]), 4 + len(logged) + len(masked) + len(features.types))
    columns: dict[str, ColumnType] = dict.fromkeys(["action", "reward", "propensity"], "number")
    columns |= {f"prob_{action}": "number" for action in logged}
    columns |= {f"allowed_{action}": "number" for action in masked}
    columns |= dict.fromkeys(details, "cell")
    columns |= features.types
    tables = []
    for path in paths:
        with space.new_rows().writing() as rows:
            for example in _checked(examples_of(path, format, encoding)):
                if example.flaw is not None:
                    rows.add(example.line, flaw=example.flaw)
                elif example.action is not None:
                    label = _label_cells(example, logged, masked)
                    about = map(example.details.get, details)
                    rows.add(example.line, [*label, *about, *features.cells(example)])
        table = rows.table(str(path), list(columns), list(columns.values()))
        table.actions, table.warnings = actions, warnings
        tables.append(table)
    return tables


def _checked(examples: Iterator[Example]) -> Iterator[Example]:
    for example in examples:
        if example.action is not None:
            if not 0 < example.propensity <= 1:
                flaw = f"the propensity must be above 0 and at most 1, not {example.propensity:g}"
            elif max(example.action, *(example.offered or [0])) > MAX_ACTIONS:
                flaw = f"an action is past the limit of {MAX_ACTIONS:,} actions"
            elif example.offered and example.action not in example.offered:
                flaw = f"action {example.action} was played, but is not among those offered"
            else:
                flaw = None
            example = example if flaw is None else Example(example.line, flaw=flaw)
        yield example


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
            try:
                cells = features.cells(example)
            except ValueError as error:
                rows.add(example.line, flaw=str(error))
                continue
            known = known or any(cells) or example.flaw is not None
            rows.add(example.line, cells + _mask_cells(example, masked), example.flaw)
    names = [*types, *(f"allowed_{label_text(label)}" for label in masked)]
    table = rows.table(str(path), names, [*types.values(), *["number"] * len(masked)])  # type: ignore[list-item]
    if types and not known:
        table.warnings.append(
            f"No example in {path} has any of the policy's features: {listed(list(types))}."
        )
    return table
