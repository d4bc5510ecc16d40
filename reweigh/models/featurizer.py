"""From raw contexts to the finite matrix that learners work on."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache

import numpy as np

from reweigh._support.labels import label_text, listed, tidy_text
from reweigh._support.strict_json import Document
from reweigh._support.validation import RowError, refuse_rows, require_cells
from reweigh.data.columns import (
    Columns,
    Contexts,
    select_columns,
)

MAX_LEVELS = 100
_FEWEST_NEW, _NEW_SHARE = 3, 0.05
_UNKNOWN, _ABSENT = -1, -2  # in place of a level's index
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,15}(\.0)?")
_Lookups = tuple[dict[str, int], dict[str | float, int]]


@dataclass(frozen=True)
class Feature:
    """How one raw column is encoded."""

    name: str
    levels: Sequence[str] | None = None  # a 0/1 column each; None for a number
    fill: float = 0.0  # stands in for a missing number
    flag_missing: bool = False  # adds a 0/1 column
    # The share of values like those learned from that will be none of the levels, if it is known.
    unmatched: float | None = None


class Featurizer:
    """Keeps numbers unscaled, so that thresholds read naturally, and makes categories one-hot.

    A missing number becomes the training median. A category that is new, or not among its
    column's `MAX_LEVELS` most frequent, switches no column on.
    """

    def __init__(self, features: Sequence[Feature], warnings: Sequence[str] = ()) -> None:
        self.features = tuple(features)
        self.warnings = tuple(warnings)
        self.feature_names = tuple(feature.name for feature in features)
        # For each encoded column: its feature, and what it tests for (None for the number itself).
        self.origins: list[tuple[Feature, str | None]] = []
        for feature in features:
            tests: list[str | None] = [None] if feature.levels is None else [*feature.levels]
            self.origins += [(feature, test) for test in tests + ["missing"] * feature.flag_missing]
        self.names = tuple(
            feature.name if test is None else f"{feature.name}={test}"
            for feature, test in self.origins
        ) or ("constant",)

    @classmethod
    def fit(cls, columns: Columns) -> "Featurizer":
        features, warnings = [], []
        for name, values in zip(columns.names, columns.matrix.T, strict=True):
            present = values[~np.isnan(values)]
            missing = len(present) < len(values)
            if name not in columns.categories:
                fill = float(np.median(present)) if len(present) else 0.0
                features.append(Feature(name, None, fill, missing))
                continue
            codes, counts = np.unique(present.astype(int), return_counts=True)
            kept = np.sort(codes[np.argsort(-counts, kind="stable")[:MAX_LEVELS]])
            if len(kept) < len(codes):
                warnings.append(
                    f"Column {name!r} has {len(codes):,} categories. The {MAX_LEVELS} most "
                    "frequent are told apart, and the rest count as one."
                )
            levels = [columns.categories[name][code] for code in kept]
            # By Good and Turing, new categories come about as often as those seen just once did.
            # Two standard errors are added.
            ranked = np.sort(counts)
            once = int((ranked[-MAX_LEVELS:] == 1).sum())
            unmatched = ranked[:-MAX_LEVELS].sum() + once + 2 * math.sqrt(2 * once)
            share = min(float(unmatched) / max(len(present), 1), 1.0)
            features.append(Feature(name, levels, 0.0, missing, share))
        return cls(features, warnings)

    def padded(self, names: Sequence[str]) -> "Featurizer":
        """One that takes an array with all these columns, and encodes the new ones as nothing."""
        own = dict(zip(self.feature_names, self.features, strict=True))
        return Featurizer([own.get(name, Feature(name, ())) for name in names], self.warnings)

    def select(self, contexts: Contexts) -> Columns:
        """This encoder's raw columns, in its order: from a frame by name, an array by position."""
        return select_columns(self.feature_names, contexts)

    def transform(self, contexts: Contexts) -> np.ndarray:
        columns = self.select(contexts)
        plain = all(f.levels is None and not f.flag_missing for f in self.features)
        if plain and self.features and not columns.categories and np.isfinite(columns.matrix).all():
            return columns.matrix
        require_cells(len(columns), len(self.names), "the encoded contexts", "Use fewer features.")
        if len(columns) == 1:
            return self._row(columns)
        encoded = np.zeros((len(columns), len(self.names)))
        start = 0
        for feature, values in zip(self.features, columns.matrix.T, strict=True):
            texts = columns.categories.get(feature.name)
            if feature.levels is None:
                values = _numbers(feature.name, values, texts)
                encoded[:, start] = np.where(missing := np.isnan(values), feature.fill, values)
                start += 1
            else:
                level = _level_indices(feature.levels, values, texts)
                known, missing = np.flatnonzero(level >= 0), level == _ABSENT
                encoded[known, start + level[known]] = 1
                start += len(feature.levels)
            if feature.flag_missing:
                encoded[:, start] = missing
                start += 1
        return encoded

    def _row(self, columns: Columns) -> np.ndarray:
        """As `transform`, without the numpy calls that would take most of a decision's time."""
        encoded, start = np.zeros((1, len(self.names))), 0
        for feature, value in zip(self.features, columns.matrix[0].tolist(), strict=True):
            texts = columns.categories.get(feature.name)
            if feature.levels is None:
                if texts is not None or math.isinf(value):
                    (value,) = _numbers(feature.name, np.array([value]), texts)
                encoded[0, start] = feature.fill if (absent := math.isnan(value)) else value
                start += 1
            else:
                if (level := _level_index(level_lookups(tuple(feature.levels)), value, texts)) >= 0:
                    encoded[0, start + level] = 1
                absent = level == _ABSENT
                start += len(feature.levels)
            if feature.flag_missing:
                encoded[0, start] = absent
                start += 1
        return encoded

    def describe_split(self, column: int, threshold: float) -> tuple[str, str]:
        """In the user's terms, the rows with `encoded[:, column] <= threshold`, and the others."""
        feature, test = self.origins[column]
        if test is not None:
            return f"{feature.name} is not {test}", f"{feature.name} is {test}"
        shown = repr(float(threshold)).removesuffix(".0")
        sides = [f"{feature.name} <= {shown}", f"{feature.name} > {shown}"]
        if feature.flag_missing:
            sides[feature.fill > threshold] += " or missing"
        return sides[0], sides[1]

    def state(self) -> list[Document]:
        return [asdict(feature) for feature in self.features]

    @classmethod
    def from_state(cls, state: Sequence[Document]) -> "Featurizer":
        return cls([Feature(**feature) for feature in state])


class NewValues:
    """Counts the categories that an encoder does not know, to warn when they are many."""

    def __init__(self, encoder: Featurizer) -> None:
        self._encoder = encoder
        self._present, self._new = Counter[str](), Counter[str]()
        self._examples: dict[str, list[str]] = {}

    def add(self, contexts: Contexts) -> "NewValues":
        columns = self._encoder.select(contexts)
        for feature, values in zip(self._encoder.features, columns.matrix.T, strict=True):
            if feature.levels:
                name, texts = feature.name, columns.categories.get(feature.name)
                present = values[~np.isnan(values)]
                new = present[_level_indices(feature.levels, present, texts) == _UNKNOWN]
                self._present[name] += len(present)
                self._new[name] += len(new)
                if not self._examples.get(name):
                    self._examples[name] = [_text(value, texts) for value in np.unique(new)[:3]]
        return self

    def warnings(self, subject: str = "policy") -> list[str]:
        """Where they are clearly more than the rounds that were learned from led one to expect."""
        found = []
        for feature in self._encoder.features:
            new, present = self._new[feature.name], self._present[feature.name]
            usual = feature.unmatched
            if usual is None:  # a version 1 policy, whose rarer categories are not recorded
                usual = 0.9 * (len(feature.levels or ()) >= MAX_LEVELS)
            chance = 3 * math.sqrt(present * usual * (1 - usual))
            if new >= max(_FEWEST_NEW, (usual + _NEW_SHARE) * present + chance):
                found.append(
                    f"{new / present:.0%} of the values in column {feature.name!r} are new to the "
                    f"{subject}, such as {listed(self._examples[feature.name])}. It knows "
                    f"{listed(feature.levels or (), 3)}, and treats all others alike. Check that "
                    "they are spelled as in the log that it learned from, or learn it again."
                )
        return found


def _numbers(name: str, values: np.ndarray, texts: Sequence[str] | None) -> np.ndarray:
    """A numeric feature's values, also where they arrive as text."""
    if texts is not None:
        values = values.copy()
        for code in np.unique(codes := np.nan_to_num(values, nan=-1).astype(int)):
            try:
                values[codes == code] = np.nan if code < 0 else float(texts[code])
            except ValueError:
                problem = f"column {name!r} must be a number, not {texts[code]!r}"
                raise RowError(int((codes == code).argmax()), problem) from None
    refuse_rows(np.isinf(values), lambda _: f"column {name!r} is infinite")
    return values


def level_key(level: str) -> str | float:
    """What spellings of a category share: "PARIS " is "paris", and "01234" is 1234."""
    text = level.replace("\xa0", " ").strip(" ").lower()
    return float(text) if _PLAIN_NUMBER.fullmatch(text) else text


def _level_indices(
    levels: Sequence[str], values: np.ndarray, texts: Sequence[str] | None
) -> np.ndarray:
    """Each row's index in `levels`, or a negative number."""
    distinct, inverse = np.unique(values, return_inverse=True)
    lookups = level_lookups(tuple(levels))
    found = [_level_index(lookups, value, texts) for value in distinct.tolist()]
    return np.array(found, dtype=int)[inverse]


def _level_index(lookups: _Lookups, value: float, texts: Sequence[str] | None) -> int:
    """Another spelling counts if it fits only one level. A blank is missing, as it is in a log."""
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


def _text(value: float, texts: Sequence[str] | None) -> str:
    return label_text(value) if texts is None else texts[int(value)]


@lru_cache(maxsize=4096)
def level_lookups(levels: tuple[str, ...]) -> _Lookups:
    """The levels' indices by their text, and by their key where no other level has it."""
    keys = [level_key(level) for level in levels]
    counts = Counter(keys)
    loose = {key: index for index, key in enumerate(keys) if counts[key] == 1}
    return {level: index for index, level in enumerate(levels)}, loose
