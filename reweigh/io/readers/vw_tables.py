"""Vowpal Wabbit's examples as an ordinary table, so that one set of checks serves every format."""

import math
import re
import unicodedata
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from reweigh._support.labels import Label, label_text, listed, name_key, shown
from reweigh._support.validation import require_cells, whole_number
from reweigh.data.arrays import MAX_ACTIONS
from reweigh.data.candidates import Candidates, Catalogue, feature_columns, padded
from reweigh.data.extras import KEPT_SHARE
from reweigh.io.duck import Workspace
from reweigh.io.readers.source_table import (
    MAX_COLUMNS,
    ColumnType,
    Lists,
    Row,
    SourceTable,
    require_width,
    tidy_name,
    written_table,
)
from reweigh.io.readers.vw_examples import (
    Example,
    Features,
    TextValue,
    examples_of,
    finite,
)

EVAL_ACTION = "eval_action"
_POSITION, _PAGE = "position", "EventId"
Cell: TypeAlias = float | str | None

HASH_WIDTH = 256
_RESERVED = re.compile(
    r"(action|reward|propensity|time|timestamp|batch|regret|eval_action|(prob|allowed|hash\d+)[_\s].*|)",
    re.I,
)
_BASELINE = 1


def vw_tables(
    space: Workspace,
    paths: Sequence[Path],
    format: str,
    encoding: str,
    hash_width: int | None,
    wanted: Collection[str],
    categorical: Collection[str] = (),
    *,
    ranged: bool = False,
) -> list[SourceTable]:
    """`wanted` names columns. `Timestamp` and `EventId` are read only if they are among them."""
    if hash_width is not None and whole_number("hash_width", hash_width, 1) > 4096:
        raise ValueError(f"hash_width is {hash_width:,}, past the limit of 4,096")
    found, apprenticeship = _Contents(), Apprenticeship()
    for path in paths:
        for example in map(_checked, examples_of(path, format, encoding)):
            found.add(example)
            apprenticeship.add(example, path)
    if found.unlabelled and not found.n_actions and not found.flawed:
        raise ValueError(
            f"{paths[0]}: no example has a label, so there are no rounds. Such rows are for "
            "`reweigh predict`"
        )
    if found.continuous - {ranged}:
        raise ValueError(
            f"{paths[0]}: with --action-range, every label must be a continuous action (ca)"
            if ranged
            else f"{paths[0]} has continuous actions (ca), so give their range, Vowpal Wabbit's "
            "--min_value and --max_value, with --action-range LOW,HIGH (action_range= in Python)"
        )
    warnings = found.warnings() + apprenticeship.warnings()
    features = found.features.columns(categorical, hash_width, "The", warnings)
    described = None
    if found.action_features:
        own = found.action_features.columns(categorical, hash_width, "The actions'", warnings)
        described = ActionRows(own)
    actions = range(1, found.n_actions + 1)
    logged = actions if found.all_probabilities else range(0)
    masked = actions if found.fewest_offered < found.n_actions else range(0)
    require_width(str(paths[0]), 4 + len(logged) + len(masked) + len(features.types))
    slots = _slots_column(features.types) if found.has_slots else None
    page = _PAGE if slots and found.all_named else None
    wanted = [*wanted, *filter(None, [page])]
    details = [name for name in found.details if name_key(name) in map(name_key, wanted)]
    kept = [EVAL_ACTION] * found.has_eval_actions
    numbers = ["action", "reward", "propensity", *[KEPT_SHARE] * found.thinned]
    numbers += [*(f"prob_{a}" for a in logged), *(f"allowed_{a}" for a in masked)]
    columns: dict[str, ColumnType] = dict.fromkeys(numbers, "number")
    columns |= dict.fromkeys([*details, *kept, *filter(None, [slots])], "cell")

    def cells(example: Example) -> list[Cell]:
        chances = dict(zip(example.offered or (), example.probabilities or (), strict=False))
        row = [
            example.amount if ranged else example.action,
            *(0.0 - example.cost, example.propensity * example.kept_share),
            *[example.kept_share] * found.thinned,
            *(chances.get(action, 0) for action in logged),
            *_mask_cells(example, masked),
            *map(example.details.get, details),
            *[example.eval_action] * len(kept),
            *[example.position or 1] * bool(slots),
            *features.cells(example.features),
        ]
        if described:
            described.add(example, example.offered or actions)
        return row

    tables = []
    for path in paths:
        examples = map(_checked, map(apprenticeship.as_shown, examples_of(path, format, encoding)))
        rounds = (each for each in examples if each.action is not None or each.flaw is not None)
        table = _table(space, path, rounds, cells, columns | features.types)
        table.slots, table.page = slots, page
        table.actions, table.warnings, table.kept, table.vouches = actions, warnings, kept, True
        table.offers = described.pop_offers() if described else None
        tables.append(table)
    catalogue = described.catalogue(len(actions)) if described else None
    return [replace(table, catalogue=catalogue) for table in tables]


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
    slots = next((name for name in (f"_{_POSITION}", _POSITION) if name in types), None)
    known = False

    def cells(example: Example) -> list[Cell]:
        nonlocal known
        own = features.cells(example.features)
        known = known or any(own)
        if example.position and slots:
            own[[*types].index(slots)] = str(example.position)
        return [*own, *_mask_cells(example, masked)]

    masks: dict[str, ColumnType] = {f"allowed_{label_text(label)}": "number" for label in masked}
    examples = examples_of(path, format, encoding, len(labels))
    table = _table(space, path, examples, cells, types | masks)
    if types and not known:
        table.warnings.append(
            f"No example in {path} has any of the policy's features: {listed(list(types))}."
        )
    return table


def vw_candidates(
    path: Path, format: str, encoding: str, types: dict[str, ColumnType]
) -> Candidates | None:
    """Each example's actions, in the columns of a policy. None if they have no features."""
    described, any_features = ActionRows(FeatureColumns(types)), False
    for example in examples_of(path, format, encoding, MAX_COLUMNS):
        try:
            described.add(example, sorted(example.offered or ()))
        except ValueError as error:
            raise ValueError(f"{path}, line {example.line}: {error}") from None
        any_features = any_features or any(example.action_features)
    if not any_features:
        return None
    rows = padded(np.array(described.sizes), np.array(described.entries))
    return Candidates(described.catalogue(rows.shape[1]), rows)


def _table(
    space: Workspace,
    path: Path,
    examples: Iterable[Example],
    cells: Callable[[Example], list[Cell]],
    columns: dict[str, ColumnType],
) -> SourceTable:
    """Rows are numbered from 0, since the slots of an event share its line."""
    lines = array("q")

    def rows() -> Iterator[Row]:
        for row, example in enumerate(examples):
            lines.append(example.line)
            example.line = row
            try:
                yield row, () if example.flaw else cells(example), example.flaw
            except ValueError as error:
                yield row, (), str(error)

    table = written_table(space, str(path), rows(), columns)
    return replace(table, locate=lambda row: (str(path), lines[row]))


def _slots_column(features: Collection[str]) -> str:
    """No feature of an event starts with an underscore."""
    return "_" * (_POSITION in map(name_key, features)) + _POSITION


def _checked(example: Example) -> Example:
    if example.action is None or example.amount is not None:
        return example
    if not 0 < example.propensity <= 1:
        flaw = f"the propensity must be above 0 and at most 1, not {example.propensity:g}"
    elif example.highest_action > MAX_ACTIONS:
        flaw = f"an action is past the limit of {MAX_ACTIONS:,} actions"
    elif example.offered and example.action not in example.offered:
        flaw = f"action {example.action} was played, but is not among those offered"
    else:
        return example
    return Example(example.line, flaw=flaw)


def _mask_cells(example: Example, actions: Sequence[Label]) -> list[int]:
    offered = {str(action) for action in example.offered or ()}
    return [int(not offered or label_text(action) in offered) for action in actions]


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

    def cells(self, features: Features) -> list[Cell]:
        cells = self._absent.copy()
        for name, value in _named(features):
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


def _named(features: Features) -> Iterator[tuple[str, float | str]]:
    for name, value in features:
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


class FeatureTally:
    """What a first pass finds of the shared features, or of the actions'."""

    def __init__(self) -> None:
        self._values: dict[str, _Values] = {}

    def __bool__(self) -> bool:
        return bool(self._values)

    def add(self, features: Features) -> None:
        seen = set()
        for name, value in _named(features) if len(self._values) <= HASH_WIDTH else ():
            if name not in self._values:
                self._values[name] = _Values()
            self._values[name].add(value, name in seen)
            seen.add(name)

    def columns(
        self, categorical: Collection[str], hash_width: int | None, whose: str, warnings: list[str]
    ) -> FeatureColumns:
        keys, types = set(map(name_key, categorical)), dict[str, ColumnType]()
        for name, values in self._values.items():
            types |= values.columns(name, name_key(name) in keys and values.words > 0)
        if hash_width is None and len(types) <= HASH_WIDTH:
            return FeatureColumns(types)
        warnings.append(
            f"{whose} features were hashed into {hash_width or HASH_WIDTH:,} columns. --hash-width "
            "sets another number."
        )
        return FeatureColumns.hashed(hash_width or HASH_WIDTH)


@dataclass
class _Contents:
    """What a first pass over the rounds finds."""

    features: FeatureTally = field(default_factory=FeatureTally)
    remarks: Counter[str] = field(default_factory=Counter)
    has_eval_actions: bool = False
    continuous: set[bool] = field(default_factory=set)  # whether each label is
    has_slots: bool = False
    all_named: bool = True  # whether every event has its id
    n_actions: int = 0
    fewest_offered: int = MAX_ACTIONS
    unlabelled: int = 0
    flawed: int = 0
    all_probabilities: bool = True
    thinned: bool = False
    details: dict[str, str] = field(default_factory=dict)
    action_features: FeatureTally = field(default_factory=FeatureTally)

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
        self.continuous.add(example.amount is not None)
        self.has_slots |= example.position is not None
        self.all_named &= _PAGE in example.details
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


class ActionRows:
    """The distinct pairs of a position and the features that stood there, and the offers."""

    def __init__(self, columns: FeatureColumns) -> None:
        self._columns = columns
        self._rows: dict[tuple[Cell, ...], int] = {}
        self._lines, self.sizes, self.entries = array("q"), array("q"), array("i")

    def add(self, example: Example, offered: Sequence[int]) -> None:
        """Actions count from 1."""
        features = example.action_features
        described = (features[a - 1] if a <= len(features) else [] for a in offered)
        keys = [(a, *self._columns.cells(own)) for a, own in zip(offered, described, strict=True)]
        self._lines.append(example.line)
        self.sizes.append(len(keys))
        self.entries.extend(self._rows.setdefault(key, len(self._rows)) for key in keys)

    def pop_offers(self) -> Lists:
        """Those of one file, by their rows."""
        offers = Lists.of(*map(np.array, (self.sizes, self.entries, self._lines)))
        del self._lines[:], self.sizes[:], self.entries[:]
        return offers

    def catalogue(self, n_actions: int) -> Catalogue:
        names = self._columns.types
        require_cells(len(self._rows), len(names), "the actions' features", "Set --hash-width.")
        actions, *cells = zip(*self._rows, strict=True) if self._rows else [()] * (1 + len(names))
        columns = {
            name: np.array(own, dtype=float if kind == "number" else object)
            for (name, kind), own in zip(names.items(), cells, strict=True)
        }
        features = feature_columns(columns, len(actions))
        return Catalogue(tuple(range(1, n_actions + 1)), np.array(actions, int) - 1, features)


@dataclass
class Apprenticeship:
    """Settles the mode for a whole log.

    One event shows it only if its reward was not the default, so going event by event would sort
    them by their rewards.
    """

    first: str | None = None  # the first event that shows it
    _guess_costs: set[float] = field(default_factory=set)
    _plain_costs: dict[float, str] = field(default_factory=dict)  # with the first event of each

    def add(self, example: Example, path: Path) -> None:
        if example.action is None:
            return
        original, place = example.original_cost, f"{path}, line {example.line}"
        if original is not None and not math.isclose(original, example.cost, rel_tol=1e-5):
            self.first = self.first or place
            self._guess_costs.add(example.cost)
        elif example.action != _BASELINE and len(self._plain_costs) < 100:
            self._plain_costs.setdefault(example.cost, place)

    def warnings(self) -> list[str]:
        """Refuses a log in which some wrong guess earned a reward of its own."""
        if self.first is None:
            return []
        sign = f"{self.first}: '_label_cost' differs from '_original_label_cost'"
        for online in (p for cost, p in self._plain_costs.items() if cost not in self._guess_costs):
            raise ValueError(
                f"{sign}, as in apprentice mode, but {online} is from online mode. In the first, "
                "users are not shown the logged action. Read the events of one mode at a time"
            )
        return [
            f"{sign}, so the log is from apprentice mode, where the first only scores imitation. "
            "Users were always shown action 1, so every round is read as playing that, with "
            "propensity 1 and the original cost. To judge other actions takes online mode."
        ]

    def as_shown(self, example: Example) -> Example:
        if self.first is None or example.action is None:
            return example
        if example.original_cost is None:
            return Example(example.line, flaw="apprentice mode needs '_original_label_cost'")
        certain = example.probabilities and [1.0 * (a == _BASELINE) for a in example.offered or ()]
        cost = example.original_cost
        return replace(example, action=_BASELINE, cost=cost, propensity=1.0, probabilities=certain)
