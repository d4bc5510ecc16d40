"""Vowpal Wabbit's features, which are sparse and named, as the columns of a table."""

import re
import unicodedata
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from reweigh._support.labels import label_text, name_key, shown
from reweigh._support.validation import require_cells
from reweigh.data.candidates import Catalogue, feature_columns
from reweigh.io.readers.source_table import (
    ColumnType,
    tidy_name,
)
from reweigh.io.readers.vw.text_examples import Features, TextValue, finite

Cell: TypeAlias = float | str | None

HASH_WIDTH = 256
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


class FeatureSurvey:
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


class ActionRows:
    """The distinct pairs of a position and the features that stood there."""

    def __init__(self, columns: FeatureColumns) -> None:
        self._columns = columns
        self._rows: dict[tuple[Cell, ...], int] = {}

    def of(self, offered: Sequence[int], features: Sequence[Features]) -> list[int]:
        """The catalogue's rows for these actions, which count from 1."""
        described = (features[a - 1] if a <= len(features) else [] for a in offered)
        keys = [(a, *self._columns.cells(own)) for a, own in zip(offered, described, strict=True)]
        return [self._rows.setdefault(key, len(self._rows)) for key in keys]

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
