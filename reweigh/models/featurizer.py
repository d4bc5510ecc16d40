"""From raw contexts to the finite matrix that learners work on.

Each kind of column is a `Feature`. A new kind is a subclass, which `Featurizer.fit` and
`Featurizer.from_state` choose.
"""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import label_text, listed, tidy_text
from reweigh._support.validation import RowError, refuse_rows, require_cells
from reweigh.data.columns import Columns, Contexts, select_columns

MAX_LEVELS = 100
_FEWEST_NEW, _NEW_SHARE = 3, 0.05
_UNKNOWN, _ABSENT = -1, -2  # in place of a level's index
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,15}(\.0)?")
_Texts = Sequence[str] | None  # what a column's values are indices of, if they are not numbers
_Lookups = tuple[dict[str, int], dict[str | float, int]]


class Feature(ABC):
    """How one raw column is encoded. It may arrive as numbers or as text, whatever it was."""

    name: str
    flag_missing: bool  # adds a last column, which is 1 where the value is missing

    @property
    @abstractmethod
    def tests(self) -> Sequence[str | None]:
        """What each of its columns but that flag tests for, or None for the number itself."""

    @abstractmethod
    def encode(self, values: np.ndarray, texts: _Texts, out: np.ndarray) -> np.ndarray:
        """Fill those columns, which start as zeros, and say which values are missing."""

    @abstractmethod
    def encode_one(self, value: float, texts: _Texts, row: np.ndarray, start: int) -> bool:
        """As `encode`, without the numpy calls that would take most of a decision's time."""

    def state(self) -> Document:
        """Policy files have the same fields for a number and for a category."""
        unused = {"name": "", "levels": None, "fill": 0.0, "flag_missing": False, "unmatched": None}
        return unused | vars(self)


@dataclass(frozen=True)
class NumberFeature(Feature):
    """It stays unscaled, so that thresholds read naturally."""

    name: str
    fill: float = 0.0  # stands in for a missing number
    flag_missing: bool = False

    @classmethod
    def fit(cls, name: str, values: np.ndarray) -> Self:
        present = values[~np.isnan(values)]
        median = float(np.median(present)) if len(present) else 0.0
        return cls(name, median, len(present) < len(values))

    @property
    def tests(self) -> Sequence[str | None]:
        return [None]

    def encode(self, values: np.ndarray, texts: _Texts, out: np.ndarray) -> np.ndarray:
        values = self._numbers(values, texts)
        out[:, 0] = np.where(missing := np.isnan(values), self.fill, values)
        return missing

    def encode_one(self, value: float, texts: _Texts, row: np.ndarray, start: int) -> bool:
        if texts is not None or math.isinf(value):
            (value,) = self._numbers(np.array([value]), texts)
        row[start] = self.fill if (missing := math.isnan(value)) else value
        return missing

    def sides(self, threshold: float) -> tuple[str, str]:
        """In words, the rows at or below a threshold, and the others."""
        shown = repr(float(threshold)).removesuffix(".0")
        sides = [f"{self.name} <= {shown}", f"{self.name} > {shown}"]
        if self.flag_missing:
            sides[self.fill > threshold] += " or missing"
        return sides[0], sides[1]

    def _numbers(self, values: np.ndarray, texts: _Texts) -> np.ndarray:
        if texts is not None:
            values = values.copy()
            for code in np.unique(codes := np.nan_to_num(values, nan=-1).astype(int)):
                try:
                    values[codes == code] = np.nan if code < 0 else float(texts[code])
                except ValueError:
                    problem = f"column {self.name!r} must be a number, not {texts[code]!r}"
                    raise RowError(int((codes == code).argmax()), problem) from None
        refuse_rows(np.isinf(values), lambda _: f"column {self.name!r} is infinite")
        return values


@dataclass(frozen=True)
class CategoryFeature(Feature):
    """A 0/1 column for each level. Any other value switches none of them on."""

    name: str
    levels: Sequence[str]
    flag_missing: bool = False
    # The share of values like those learned from that will be none of the levels, if it is known.
    unmatched: float | None = None

    @classmethod
    def fit(cls, name: str, values: np.ndarray, texts: Sequence[str], warnings: list[str]) -> Self:
        """It keeps the `MAX_LEVELS` most frequent, and adds to `warnings` if there are more."""
        present = values[~np.isnan(values)]
        codes, counts = np.unique(present.astype(int), return_counts=True)
        kept = np.sort(codes[np.argsort(-counts, kind="stable")[:MAX_LEVELS]])
        if len(kept) < len(codes):
            warnings.append(
                f"Column {name!r} has {len(codes):,} categories. The {MAX_LEVELS} most "
                "frequent are told apart, and the rest count as one."
            )
        # By Good and Turing, new categories come about as often as those seen just once did.
        # Two standard errors are added.
        ranked = np.sort(counts)
        once = int((ranked[-MAX_LEVELS:] == 1).sum())
        unmatched = ranked[:-MAX_LEVELS].sum() + once + 2 * math.sqrt(2 * once)
        share = min(float(unmatched) / max(len(present), 1), 1.0)
        return cls(name, [texts[code] for code in kept], len(present) < len(values), share)

    @property
    def tests(self) -> Sequence[str | None]:
        return self.levels

    def encode(self, values: np.ndarray, texts: _Texts, out: np.ndarray) -> np.ndarray:
        level = self.indices(values, texts)
        known = np.flatnonzero(level >= 0)
        out[known, level[known]] = 1
        return level == _ABSENT

    def encode_one(self, value: float, texts: _Texts, row: np.ndarray, start: int) -> bool:
        if (level := _level_index(level_lookups(tuple(self.levels)), value, texts)) >= 0:
            row[start + level] = 1
        return level == _ABSENT

    def indices(self, values: np.ndarray, texts: _Texts) -> np.ndarray:
        """Each row's index in `levels`, or a negative number."""
        distinct, inverse = np.unique(values, return_inverse=True)
        lookups = level_lookups(tuple(self.levels))
        found = [_level_index(lookups, value, texts) for value in distinct.tolist()]
        return np.array(found, dtype=int)[inverse]


class Featurizer:
    """The columns of its features, side by side."""

    def __init__(self, features: Sequence[Feature], warnings: Sequence[str] = ()) -> None:
        self.features = tuple(features)
        self.warnings = tuple(warnings)
        self.feature_names = tuple(feature.name for feature in features)
        # For each encoded column: its feature, and what it tests for (None for the number itself).
        self.origins: list[tuple[Feature, str | None]] = []
        self._spans: list[tuple[Feature, int, int]] = []  # its columns, which any flag follows
        for feature in features:
            start, tests = len(self.origins), feature.tests
            self._spans.append((feature, start, start + len(tests)))
            self.origins += [(feature, t) for t in [*tests, *["missing"] * feature.flag_missing]]
        self.names = tuple(
            feature.name if test is None else f"{feature.name}={test}"
            for feature, test in self.origins
        ) or ("constant",)
        self._keeps_numbers = {test for _, test in self.origins} == {None} and not self.categories

    @classmethod
    def fit(cls, columns: Columns) -> Self:
        warnings: list[str] = []
        features = [
            CategoryFeature.fit(name, values, columns.categories[name], warnings)
            if name in columns.categories
            else NumberFeature.fit(name, values)
            for name, values in zip(columns.names, columns.matrix.T, strict=True)
        ]
        return cls(features, warnings)

    @classmethod
    def of(cls, levels: Mapping[str, Sequence[str] | None]) -> Self:
        """For columns whose levels are stated. With None it is a number, which may be NaN."""
        return cls(
            [
                NumberFeature(name, math.nan) if own is None else CategoryFeature(name, own)
                for name, own in levels.items()
            ]
        )

    def padded(self, names: Sequence[str]) -> "Featurizer":
        """One that takes an array with all these columns, and encodes the new ones as nothing."""
        own = dict(zip(self.feature_names, self.features, strict=True))
        features = [own.get(name, CategoryFeature(name, ())) for name in names]
        return Featurizer(features, self.warnings)

    @property
    def categories(self) -> dict[str, CategoryFeature]:
        return {each.name: each for each in self.features if isinstance(each, CategoryFeature)}

    def select(self, contexts: Contexts) -> Columns:
        """Its raw columns, in its order: from a frame by name, and from an array by position."""
        return select_columns(self.feature_names, contexts)

    def transform(self, contexts: Contexts) -> np.ndarray:
        columns = self.select(contexts)
        matrix, texts = columns.matrix, columns.categories
        if self._keeps_numbers and not texts and np.isfinite(matrix).all():
            return matrix
        require_cells(len(matrix), len(self.names), "the encoded contexts", "Use fewer features.")
        encoded = np.zeros((len(matrix), len(self.names)))
        if len(matrix) == 1:
            row = encoded[0]
            for (feature, start, stop), value in zip(self._spans, matrix[0].tolist(), strict=True):
                absent = feature.encode_one(value, texts.get(feature.name), row, start)
                if feature.flag_missing:
                    row[stop] = absent
            return encoded
        for (feature, start, stop), values in zip(self._spans, matrix.T, strict=True):
            missing = feature.encode(values, texts.get(feature.name), encoded[:, start:stop])
            if feature.flag_missing:
                encoded[:, stop] = missing
        return encoded

    def describe_split(self, column: int, threshold: float) -> tuple[str, str]:
        """In the user's terms, the rows with `encoded[:, column] <= threshold`, and the others."""
        feature, test = self.origins[column]
        if isinstance(feature, NumberFeature) and test is None:
            return feature.sides(threshold)
        return f"{feature.name} is not {test}", f"{feature.name} is {test}"

    def state(self) -> list[Document]:
        return [feature.state() for feature in self.features]

    @classmethod
    def from_state(cls, state: Sequence[Document]) -> Self:
        return cls(
            [
                NumberFeature(own["name"], own["fill"], own["flag_missing"])
                if own["levels"] is None
                else CategoryFeature(
                    own["name"], own["levels"], own["flag_missing"], own.get("unmatched")
                )
                for own in state
            ]
        )


class NewValues:
    """Counts the categories that a featurizer does not know, to warn when they are many."""

    def __init__(self, featurizer: Featurizer) -> None:
        self._featurizer = featurizer
        self._features = [each for each in featurizer.categories.values() if each.levels]
        self._present, self._new = Counter[str](), Counter[str]()
        self._examples: dict[str, list[str]] = {}

    def add(self, contexts: Contexts) -> Self:
        columns = self._featurizer.select(contexts)
        for feature in self._features:
            name, texts = feature.name, columns.categories.get(feature.name)
            values = columns.matrix[:, columns.names.index(name)]
            present = values[~np.isnan(values)]
            new = present[feature.indices(present, texts) == _UNKNOWN]
            self._present[name] += len(present)
            self._new[name] += len(new)
            if not self._examples.get(name):
                self._examples[name] = [_text(value, texts) for value in np.unique(new)[:3]]
        return self

    def warnings(self, subject: str = "policy") -> list[str]:
        """Where they are clearly more than the rounds that were learned from led one to expect."""
        found = []
        for feature in self._features:
            new, present = self._new[feature.name], self._present[feature.name]
            usual = feature.unmatched
            if usual is None:  # with the most levels, any number of rarer ones may have been seen
                usual = 0.9 * (len(feature.levels) >= MAX_LEVELS)
            chance = 3 * math.sqrt(present * usual * (1 - usual))
            if new >= max(_FEWEST_NEW, (usual + _NEW_SHARE) * present + chance):
                found.append(
                    f"{new / present:.0%} of the values in column {feature.name!r} are new to the "
                    f"{subject}, such as {listed(self._examples[feature.name])}. It knows "
                    f"{listed(feature.levels, 3)}, and treats all others alike. Check that "
                    "they are spelled as in the log that it learned from, or learn it again."
                )
        return found


def level_key(level: str) -> str | float:
    """What spellings of a category share: "PARIS " is "paris", and "01234" is 1234."""
    text = level.replace("\xa0", " ").strip(" ").lower()
    return float(text) if _PLAIN_NUMBER.fullmatch(text) else text


def _level_index(lookups: _Lookups, value: float, texts: _Texts) -> int:
    """Another spelling counts if it fits only one level. A blank is missing, as in a log."""
    if math.isnan(value):
        return _ABSENT
    (exact, loose), text = lookups, _text(value, texts)
    if text not in exact and not (text := tidy_text(text)):
        return _ABSENT
    if text in exact:
        return exact[text]
    key = level_key(text)
    if key not in loose and texts is None and value in (0, 1):  # a boolean arrives as a number
        key = "true" if value else "false"
    return loose.get(key, _UNKNOWN)


def _text(value: float, texts: _Texts) -> str:
    return label_text(value) if texts is None else texts[int(value)]


@lru_cache(maxsize=4096)
def level_lookups(levels: tuple[str, ...]) -> _Lookups:
    """The levels' indices by their text, and by their key where no other level has it."""
    keys = [level_key(level) for level in levels]
    counts = Counter(keys)
    loose = {key: index for index, key in enumerate(keys) if counts[key] == 1}
    return {level: index for index, level in enumerate(levels)}, loose
