"""How one raw column is encoded: what every kind offers, and numbers and categories."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import label_text, tidy_text
from reweigh._support.validation import RowError, refuse_rows
from reweigh.data.kinds import CATEGORY, MAX_LEVELS, NUMBER
from reweigh.models.basis import median

UNKNOWN, _ABSENT = -1, -2  # in place of a level's index
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,15}(\.0)?")
Texts = Sequence[str] | None  # what a column's values are indices of, if they are not numbers
_Lookups = tuple[dict[str, int], dict[str | float, int]]


@dataclass(frozen=True, eq=False)
class Feature(ABC):
    """How one raw column is encoded. It may arrive as numbers or as text, whatever it was."""

    name: str

    flag_missing = False
    """Adds a last column, which is 1 where the value is missing."""

    @property
    @abstractmethod
    def kind(self) -> str: ...

    @property
    def is_read(self) -> bool:
        """Whether it needs its column. If not, it is given zeros."""
        return True

    @property
    @abstractmethod
    def tests(self) -> Sequence[str | None]:
        """What each of its columns but that flag tests for, or None for the number itself."""

    @abstractmethod
    def encode(self, values: np.ndarray, texts: Texts, out: np.ndarray) -> np.ndarray:
        """Fill those columns, which start as zeros, and say which values are missing."""

    def encode_one(self, value: float, texts: Texts, row: np.ndarray, start: int) -> bool:
        """As `encode`. Where numpy's calls would take most of a decision's time, it has none."""
        return bool(self.encode(np.array([value]), texts, row[None, start:])[0])

    def label(self, test: str | None) -> str:
        """What one of its columns is called."""
        return self.name if test is None else f"{self.name}={test}"

    def sides(self, test: str | None, threshold: float) -> tuple[str, str]:
        """In words, the rows in which that column is at or below a threshold, and the others."""
        return f"{self.name} is not {test}", f"{self.name} is {test}"

    def state(self) -> Document:
        """Policy files have the same fields for a number and for a category."""
        unused = {"name": "", "levels": None, "fill": 0.0, "flag_missing": False, "unmatched": None}
        return unused | {each.name: vars(self)[each.name] for each in fields(self)}


@dataclass(frozen=True)
class NumberFeature(Feature):
    """It stays unscaled, so that thresholds read naturally."""

    kind = NUMBER

    fill: float = 0.0  # stands in for a missing number
    flag_missing: bool = False

    @classmethod
    def fit(cls, name: str, values: np.ndarray, texts: Texts = None) -> Self:
        values = values.copy() if texts is None else cls(name)._numbers(values, texts)
        present = values[~np.isnan(values)]
        return cls(name, median(present) if len(present) else 0.0, len(present) < len(values))

    @property
    def tests(self) -> Sequence[str | None]:
        return [None]

    def encode(self, values: np.ndarray, texts: Texts, out: np.ndarray) -> np.ndarray:
        values = self._numbers(values, texts)
        out[:] = np.where(missing := np.isnan(values), self.fill, values)[:, None]
        return missing

    def encode_one(self, value: float, texts: Texts, row: np.ndarray, start: int) -> bool:
        if texts is not None or math.isinf(value):
            (value,) = self._numbers(np.array([value]), texts)
        missing = math.isnan(value)
        row[start] = self.fill if missing else value
        return missing

    def sides(self, test: str | None, threshold: float) -> tuple[str, str]:
        if test is not None:
            return super().sides(test, threshold)
        shown = repr(float(threshold)).removesuffix(".0")
        sides = [f"{self.name} <= {shown}", f"{self.name} > {shown}"]
        if self.flag_missing:
            sides[self.fill > threshold] += " or missing"
        return sides[0], sides[1]

    def _numbers(self, values: np.ndarray, texts: Texts) -> np.ndarray:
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

    kind = CATEGORY

    levels: Sequence[str]
    flag_missing: bool = False
    # The share of values like those learned from that will be none of the levels, if it is known.
    unmatched: float | None = None

    @classmethod
    def fit(cls, name: str, values: np.ndarray, texts: Sequence[str]) -> Self:
        """It keeps the `MAX_LEVELS` most frequent."""
        present = values[~np.isnan(values)]
        codes, counts = np.unique(present.astype(int), return_counts=True)
        kept = np.sort(codes[np.argsort(-counts, kind="stable")[:MAX_LEVELS]])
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

    def encode(self, values: np.ndarray, texts: Texts, out: np.ndarray) -> np.ndarray:
        level = self.indices(values, texts)
        known = np.flatnonzero(level >= 0)
        out[known, level[known]] = 1
        return level == _ABSENT

    def encode_one(self, value: float, texts: Texts, row: np.ndarray, start: int) -> bool:
        if (level := _level_index(self._lookups, value, texts)) >= 0:
            row[start + level] = 1
        return level == _ABSENT

    def indices(self, values: np.ndarray, texts: Texts) -> np.ndarray:
        """Each row's index in `levels`, or a negative number."""
        distinct, inverse = np.unique(values, return_inverse=True)
        found = [_level_index(self._lookups, value, texts) for value in distinct.tolist()]
        return np.array(found, dtype=int)[inverse]

    @cached_property
    def _lookups(self) -> _Lookups:
        return level_lookups(tuple(self.levels))


def as_levels(values: np.ndarray, texts: Texts) -> tuple[np.ndarray, Sequence[str]]:
    """A column as indices of texts, though it may have come as numbers."""
    if texts is not None:
        return values, texts
    distinct = np.unique(values[~np.isnan(values)])
    return distinct.searchsorted(values) + 0 * values, [*map(label_text, distinct.tolist())]


def level_key(level: str) -> str | float:
    """What spellings of a category share: "PARIS " is "paris", and "01234" is 1234."""
    text = level.replace("\xa0", " ").strip(" ").lower()
    return float(text) if _PLAIN_NUMBER.fullmatch(text) else text


def _level_index(lookups: _Lookups, value: float, texts: Texts) -> int:
    """Another spelling counts if it fits only one level. A blank is missing, as in a log."""
    if math.isnan(value):
        return _ABSENT
    (exact, loose), text = lookups, cell_text(value, texts)
    if text not in exact and not (text := tidy_text(text)):
        return _ABSENT
    if text in exact:
        return exact[text]
    key = level_key(text)
    if key not in loose and texts is None and value in (0, 1):  # a boolean arrives as a number
        key = "true" if value else "false"
    return loose.get(key, UNKNOWN)


def cell_text(value: float, texts: Texts) -> str:
    return label_text(value) if texts is None else texts[int(value)]


@lru_cache(maxsize=256)
def level_lookups(levels: tuple[str, ...]) -> _Lookups:
    """The levels' indices by their text, and by their key where no other level has it."""
    keys = [level_key(level) for level in levels]
    counts = Counter(keys)
    loose = {key: index for index, key in enumerate(keys) if counts[key] == 1}
    return {level: index for index, level in enumerate(levels)}, loose
