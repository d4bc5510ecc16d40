"""The kinds of column that have tokens: texts, lists, codes and dates.

Tokens make the wide part of the features. Those that are `shown` also get a 0/1 column each in the
dense part, for the learners that read only that.
"""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import tidy_text
from reweigh._support.validation import RowError, refuse_rows
from reweigh.data import dates, words
from reweigh.data.kinds import CATEGORY, CODE, DATE, LIST, TEXT, slips
from reweigh.models.features import CategoryFeature, Feature, Texts, as_levels, cell_text
from reweigh.models.tokens import one_a_row, sparse_rows

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Factors = tuple["csr_array", "csr_array"]  # the `rows` and the `parts` of `Tokens`
MISSING, TREND, HOUR, WEEKDAY, DAY_OF_YEAR = "missing", "trend", "hour", "weekday", "day of year"
_WORD_WEIGHT, PREFIX_WEIGHT = 2.0, 0.3  # beside that of an n-gram, and that of a level
_SPANS = {HOUR: 0, WEEKDAY: 8 * dates.DAY, DAY_OF_YEAR: 450 * dates.DAY}  # to tell from the trend
_LEVELS = {HOUR: [*map(str, range(24))], WEEKDAY: dates.WEEKDAYS, DAY_OF_YEAR: dates.MONTHS}
_CYCLES = {HOUR: dates.hours, WEEKDAY: dates.weekdays, DAY_OF_YEAR: dates.days_of_year}


@dataclass(frozen=True)
class Limits:
    """Of a column's vocabulary."""

    most: int = 32_768
    fewest: int = 2  # times that a token must occur
    pieces: bool = True  # whether n-grams count in scripts that have spaces


@dataclass(frozen=True, eq=False)
class TokenFeature(Feature):
    vocabulary: Sequence[str] = ()  # the commonest first
    flag_missing: bool = False
    shown: Sequence[int] = ()

    def __post_init__(self) -> None:
        if not all(0 <= index < len(self.vocabulary) for index in self.shown):
            raise ValueError(f"column {self.name!r} shows tokens that it does not have")

    @abstractmethod
    def factors(self, values: np.ndarray, texts: Texts) -> Factors: ...

    @property
    def is_whole(self) -> np.ndarray:
        return np.ones(len(self.vocabulary), dtype=bool)

    @property
    def tests(self) -> Sequence[str | None]:
        return [self._test(index) for index in self.shown]

    def encode(self, values: np.ndarray, texts: Texts, out: np.ndarray) -> np.ndarray:
        if self.shown:
            rows, parts = self.factors(values, texts)
            out[:, : len(self.shown)] = (rows @ parts[:, self.shown]).toarray() > 0
        return _blank(values, texts) if self.flag_missing else np.isnan(values)

    def label(self, test: str | None) -> str:
        return super().label(test) if test in (None, MISSING) else self.sides(test, 0)[1]

    def narrowed(self) -> Self:
        """Without what only a model of the wide part would need."""
        return self

    def state(self) -> Document:
        return super().state() | {"type": _NAMES[type(self)]}

    def _test(self, index: int) -> str:
        return self.vocabulary[index]

    @cached_property
    def _index(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.vocabulary)}

    def _known(self, tokens: Iterable[str]) -> list[int]:
        return [index for index in map(self._index.get, tokens) if index is not None]


@dataclass(frozen=True, eq=False)
class TextFeature(TokenFeature):
    """Each word and n-gram adds its weight, over the root of the sum of those weights' squares."""

    kind = TEXT

    weights: np.ndarray = field(default_factory=lambda: np.empty(0))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights.shape != (len(self.vocabulary),) or not (self.weights > 0).all():
            raise ValueError(f"column {self.name!r} needs a positive weight for each token")

    @classmethod
    def fit(cls, name: str, values: np.ndarray, texts: Texts, limits: Limits) -> Self:
        rows, distinct = _split(values, texts, words.words)
        counts = Counter[str]()
        for word, count in zip(distinct, rows.sum(axis=0).tolist(), strict=True):
            tokens = words.word_tokens(word)
            for token in tokens if limits.pieces else filter(words.is_whole, tokens):
                counts[token] += count
        vocabulary = _commonest(counts, limits)
        rarity = np.log1p(len(values) / np.array([counts[token] for token in vocabulary]))
        is_word = np.array([token[0] == " " == token[-1] for token in vocabulary], dtype=bool)
        weights = (rarity * np.where(is_word, _WORD_WEIGHT, 1)).astype(np.float32)
        return cls(name, vocabulary, bool(_blank(values, texts).any()), (), weights)

    def factors(self, values: np.ndarray, texts: Texts) -> Factors:
        rows, distinct = _split(values, texts, words.words)
        known = [self._known(words.word_tokens(word)) for word in distinct]
        parts = sparse_rows(known, len(self.vocabulary))
        parts.data = self.weights[parts.indices].astype(float) ** 2
        norms = np.sqrt(rows @ (parts @ np.ones(len(self.vocabulary))))
        parts.data **= 0.5
        rows.data /= np.repeat(np.maximum(norms, 1e-9), np.diff(rows.indptr))
        return rows, parts

    @property
    def is_whole(self) -> np.ndarray:
        return np.fromiter(map(words.is_whole, self.vocabulary), bool)

    def sides(self, test: str | None, threshold: float) -> tuple[str, str]:
        if test is None or test == MISSING:
            return super().sides(test, threshold)
        word = repr(test.strip())
        return f"{self.name} does not contain {word}", f"{self.name} contains {word}"

    def narrowed(self) -> Self:
        vocabulary, weights = [self.vocabulary[at] for at in self.shown], np.ones(len(self.shown))
        return replace(self, vocabulary=vocabulary, shown=[*range(len(weights))], weights=weights)


@dataclass(frozen=True, eq=False)
class ListFeature(TokenFeature):
    """A 1 for each item. A list that is missing is empty."""

    kind = LIST

    spaced: bool = False  # whether nothing but spaces parts the items

    @classmethod
    def fit(cls, name: str, values: np.ndarray, texts: Texts, limits: Limits) -> Self:
        marks = {*words.LIST_MARKS, *"[{("}
        spaced = all(map(marks.isdisjoint, texts or ()))
        rows, distinct = _split(values, texts, partial(words.items, spaced=spaced))
        counts = Counter(dict(zip(distinct, rows.sum(axis=0).tolist(), strict=True)))
        return cls(name, _commonest(counts, limits), spaced=spaced)

    def factors(self, values: np.ndarray, texts: Texts) -> Factors:
        rows, distinct = _split(values, texts, self._items)
        return rows, sparse_rows([self._known([item]) for item in distinct], len(self.vocabulary))

    def sides(self, test: str | None, threshold: float) -> tuple[str, str]:
        return f"{self.name} does not have {test}", f"{self.name} has {test}"

    def _test(self, index: int) -> str:
        return repr(self.vocabulary[index])

    def _items(self, cell: str) -> list[str]:
        """An item may hold a comma, and then it is not to be split when it stands alone."""
        whole = tidy_text(cell).lower()
        return [whole] if whole in self._index else words.items(cell, self.spaced)


@dataclass(frozen=True, eq=False)
class CodeFeature(TokenFeature):
    """Its first `n_levels` tokens are levels, and the others prefixes, which pool the rare ones."""

    n_levels: int = 0
    digits: int | None = 0  # to which a code of digits is padded. With None there are no prefixes
    unmatched: float | None = None  # as a category's

    @classmethod
    def fit(
        cls, name: str, values: np.ndarray, texts: Texts, limits: Limits, prefixed: bool = True
    ) -> Self:
        codes, texts = as_levels(values, texts)
        seen = np.bincount(codes[~np.isnan(codes)].astype(int), minlength=len(texts)).tolist()
        counts = Counter({t: n for t, n in zip(texts, seen, strict=True) if n and tidy_text(t)})
        levels, digits = _commonest(counts, limits), _digits([*counts]) if prefixed else None
        shared = () if digits is None else _commonest(_shared_prefixes(counts, digits), limits)
        # By Good and Turing, a level that was seen too seldom comes as often as these did.
        rare = counts.total() - sum(counts[t] for t in levels if counts[t] > limits.fewest)
        unmatched = min((rare + 2 * math.sqrt(2 * rare)) / max(counts.total(), 1), 1.0)
        is_missing = counts.total() < len(values)
        return cls(name, [*levels, *shared], is_missing, (), len(levels), digits, unmatched)

    @property
    def kind(self) -> str:
        return CATEGORY if self.digits is None else CODE

    @cached_property
    def category(self) -> CategoryFeature:
        return CategoryFeature(self.name, self.vocabulary[: self.n_levels], False, self.unmatched)

    def factors(self, values: np.ndarray, texts: Texts) -> Factors:
        distinct, inverse = np.unique(values, return_inverse=True)
        levels = self.category.indices(distinct, texts).tolist()
        known = [
            [level] * (level >= 0) + self._prefixes(value, texts)
            for value, level in zip(distinct.tolist(), levels, strict=True)
        ]
        parts = sparse_rows(known, len(self.vocabulary))
        parts.data[parts.indices >= self.n_levels] = PREFIX_WEIGHT
        return one_a_row(inverse, len(distinct)), parts

    def sides(self, test: str | None, threshold: float) -> tuple[str, str]:
        if test == MISSING or test in self.category.levels:
            return super().sides(test, threshold)
        return f"{self.name} does not start with {test}", f"{self.name} starts with {test}"

    def _test(self, index: int) -> str:
        return self.vocabulary[index] if index < self.n_levels else repr(self.vocabulary[index])

    @cached_property
    def _index(self) -> dict[str, int]:
        return {token: at for at, token in enumerate(self.vocabulary) if at >= self.n_levels}

    def _prefixes(self, value: float, texts: Texts) -> list[int]:
        if self.digits is None or math.isnan(value):
            return []
        return self._known(words.prefixes(cell_text(value, texts), self.digits))


@dataclass(frozen=True, eq=False)
class DateFeature(TokenFeature):
    """One part of a date. A cycle is a number, and has a token for each hour, weekday or month.

    The trend counts `step`s since 1970, and stays within the `bounds` of the dates that it learned.
    """

    kind = DATE

    part: str = MISSING  # which has only the flag
    order: str | None = None  # of the log's own dates, for one such as 01/02/2024
    fill: float = 0.0
    step: int = dates.DAY
    bounds: Sequence[float] = (0.0, 0.0)
    is_own: bool = False  # whether it is the time of the round, and not one of the log's features
    held: float | None = None  # a moment that stands in for the column
    slips: Sequence[str] = ()  # cells of the log that were no dates, and count as missing
    is_doubtful: bool = False  # whether the column holds numbers, any of which may be no date

    @classmethod
    def fit(cls, name: str, values: np.ndarray, texts: Texts, order: str | None) -> Iterator[Self]:
        """A feature for each part that these dates can show."""
        found = None if texts is None else dates.moments(tuple(texts), order).order
        if order and found not in (order, None):
            raise ValueError(f"the dates in column {name!r} are in the order {found}, not {order}")
        order = order or found
        plain = cls(name, order=order, slips=slips(tuple(texts), order) if texts else ())
        try:
            seconds = plain.seconds(values, texts)
        except RowError as error:  # the rows may be a sample
            raise ValueError(error.problem) from None
        seconds = seconds[~np.isnan(seconds)]
        yield replace(plain, flag_missing=len(seconds) < len(values) or bool(plain.slips))
        if not len(seconds):
            return
        span = np.ptp(np.quantile(seconds, [0.01, 0.99]))
        step = dates.DAY if span > 60 * dates.DAY or not (seconds % dates.DAY).any() else dates.HOUR
        bounds = float(seconds.min() // step), float(seconds.max() // step)
        parts = [TREND, *(part for part, least in _SPANS.items() if span > least)]
        for part in parts:
            feature = replace(
                plain, vocabulary=_LEVELS.get(part, ()), part=part, step=step, bounds=bounds
            )
            if np.ptp(numbers := feature.numbers(seconds)):
                yield replace(feature, fill=float(np.median(numbers)))

    @property
    def is_read(self) -> bool:
        return self.held is None

    @property
    def tests(self) -> Sequence[str | None]:
        return [*super().tests, *[None] * (self.part != MISSING)]

    def seconds(self, values: np.ndarray, texts: Texts) -> np.ndarray:
        if self.held is not None:
            return np.full(len(values), self.held)
        if texts is None:
            seconds = dates.from_numbers(values)
        else:
            table = np.append(dates.moments(tuple(texts), self.order).seconds, np.nan)
            for at in np.flatnonzero(table == dates.NO_DATE).tolist():
                table[at] = np.nan if tidy_text(texts[at]) in self.slips else dates.NO_DATE
            seconds = table[np.nan_to_num(values, nan=-1).astype(int)]
        if self.is_doubtful:
            return np.where(np.isinf(seconds), np.nan, seconds)
        refuse_rows(
            np.isinf(seconds),
            lambda row: dates.date_fault(self.name, cell_text(values[row], texts), seconds[row]),
        )
        return seconds

    def numbers(self, seconds: np.ndarray) -> np.ndarray:
        if self.part in _CYCLES:
            return _CYCLES[self.part](seconds)
        return (seconds // self.step).clip(*self.bounds)

    def factors(self, values: np.ndarray, texts: Texts) -> Factors:
        numbers, count = self.numbers(self.seconds(values, texts)), len(self.vocabulary)
        levels = np.nan_to_num(numbers // (31 if self.part == DAY_OF_YEAR else 1), nan=-1)
        return one_a_row(levels.astype(int), count), one_a_row(np.arange(count), count)

    def encode(self, values: np.ndarray, texts: Texts, out: np.ndarray) -> np.ndarray:
        if self.shown:
            super().encode(values, texts, out)
        seconds = self.seconds(values, texts)
        if self.part != MISSING:
            out[:, len(self.shown)] = np.nan_to_num(self.numbers(seconds), nan=self.fill)
        return np.isnan(seconds)

    def label(self, test: str | None) -> str:
        return self._subject if test is None else super().label(test)

    def sides(self, test: str | None, threshold: float) -> tuple[str, str]:
        if test is not None:
            subject = f"month of {self.name}" if self.part == DAY_OF_YEAR else self._subject
            return f"{subject} is not {test}", f"{subject} is {test}"
        first = self._spelled(math.floor(threshold) + 1)
        return f"{self._subject} is before {first}", f"{self._subject} is {first} or later"

    @property
    def _subject(self) -> str:
        return f"{self.part} of {self.name}" if self.part in _CYCLES else self.name

    def _spelled(self, number: int) -> str:
        if self.part == DAY_OF_YEAR:
            return f"{number % 31 + 1} {dates.MONTHS[number // 31]}"
        if self.part in _CYCLES:
            return _LEVELS[self.part][number]
        moment = str(np.datetime64(number * self.step, "s"))
        return moment[:10] if self.step == dates.DAY else moment[:16].replace("T", " ")


TYPES: dict[str, type[TokenFeature]] = {
    "text": TextFeature,
    "list": ListFeature,
    "code": CodeFeature,
    "date": DateFeature,
}
_NAMES = {each: name for name, each in TYPES.items()}


def _split(
    values: np.ndarray, texts: Texts, split: Callable[[str], list[str]]
) -> tuple["csr_array", list[str]]:
    """Which words or items each row has, and what those are. Each distinct cell is split once."""
    distinct, inverse = np.unique(values, return_inverse=True)
    index: dict[str, int] = {}
    cells = ("" if math.isnan(value) else cell_text(value, texts) for value in distinct.tolist())
    lists = [[index.setdefault(each, len(index)) for each in split(cell)] for cell in cells]
    rows = sparse_rows(lists, len(index))
    return rows if len(values) == 1 else rows[inverse], [*index]


def _blank(values: np.ndarray, texts: Texts) -> np.ndarray:
    distinct, inverse = np.unique(values, return_inverse=True)
    blank = [math.isnan(v) or not tidy_text(cell_text(v, texts)) for v in distinct.tolist()]
    return np.array(blank, dtype=bool)[inverse]


def _commonest(counts: Counter[str], limits: Limits) -> list[str]:
    often = [token for token, count in counts.items() if count >= limits.fewest]
    return sorted(often, key=lambda token: (-counts[token], token))[: limits.most]


def _digits(codes: Sequence[str]) -> int:
    """The length of codes of digits, if most have the same, and so the others have lost zeros."""
    lengths = [len(code) for code in codes if code.isdecimal()]
    return max(lengths) if lengths and lengths.count(max(lengths)) > len(lengths) / 2 else 0


def _shared_prefixes(levels: Counter[str], digits: int) -> Counter[str]:
    """The rounds of each that several levels have, unless a shorter one has just the same."""
    rounds, sharers = Counter[str](), Counter({"": len(levels)})
    for level, count in levels.items():
        for prefix in words.prefixes(level, digits):
            rounds[prefix] += count
            sharers[prefix] += 1
    return Counter({p: n for p, n in rounds.items() if 1 < sharers[p] < sharers[p[:-1]]})
