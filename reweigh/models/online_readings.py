"""How an agent reads its columns as tokens. It has no vocabulary, so a token is its hash."""

import math
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from reweigh._support.labels import label_text
from reweigh.data import dates, words
from reweigh.data.kinds import (
    CODE,
    DATE,
    LIST,
    NUMBER,
    TEXT,
    is_plain,
    kind_of_numbers,
    kind_of_texts,
)
from reweigh.models.features import level_key
from reweigh.models.token_features import DAY_OF_YEAR, HOUR, TREND, WEEKDAY

# Each part of a date has a token for the stretch that it is in, at each of these lengths.
_DATE_PARTS = {
    TREND: (lambda seconds: seconds // dates.DAY, (16, 64, 256, 1024)),
    HOUR: (dates.hours, (1, 3, 6, 12)),
    WEEKDAY: (dates.weekdays, (1, 5)),
    DAY_OF_YEAR: (dates.days_of_year, (31, 93, 186)),
}


class Reading(NamedTuple):
    column: int
    part: str  # the kind of the column, or one of the parts of a date
    order: int = 0  # of a date's fields
    is_doubtful: bool = False  # whether the column holds numbers, which may be no more than that

    def tokens(self, rows: np.ndarray, texts: np.ndarray | None) -> list[bytes]:
        """For each raw row, as 32-bit numbers: how many of its tokens are whole, and then all."""
        numbers = rows[:, self.column].tolist()
        cells = [None] * len(rows) if texts is None else texts[:, self.column].tolist()
        return [
            _tokens(self.part, self.order, cell or (label_text(number) if number == number else ""))
            for cell, number in zip(cells, numbers, strict=True)
        ]


def readings_of(rows: np.ndarray, texts: np.ndarray | None) -> Iterator[Reading]:
    """By what these raw rows look like. Plain numbers and categories have none."""
    for column, numbers in enumerate(rows.T[: rows.shape[1] // 2]):
        if levels := levels_in(texts, column):
            if is_plain(levels):
                continue
            kind = kind_of_texts(levels)
        elif (kind := kind_of_numbers(numbers)) == NUMBER:
            continue
        if kind.endswith(DATE):
            order = dates.ORDERS.index(dates.moments(levels, None).order or dates.ORDERS[0])
            yield from (Reading(column, part, order, not levels) for part in _DATE_PARTS)
        else:
            part = TEXT if kind.endswith(TEXT) else LIST if kind == LIST else CODE
            yield Reading(column, part, 0, not levels)


def levels_in(texts: np.ndarray | None, column: int) -> tuple[str, ...]:
    return () if texts is None else tuple(sorted({*texts[:, column]} - {None}))


@lru_cache(maxsize=8192)  # more than the rounds that an agent keeps
def _tokens(part: str, order: int, cell: str) -> bytes:
    whole: Iterable[int] = ()
    pieces: Iterable[int] = ()
    if part == TEXT:
        each = [*map(_word_hashes, found := words.words(cell))]
        whole = chain.from_iterable(own for own, _ in each)
        neighbours = _hashes(map(" ".join, pairwise(["^", *found])))
        pieces = chain(*(own for _, own in each), neighbours)
    elif part == LIST:
        whole = _hashes(f" {item} " for item in words.items(cell))  # as a word is spelled
    elif part == CODE:
        whole, pieces = _hashes([f" {level_key(cell)} "]), _hashes(words.prefixes(cell))
    elif math.isfinite(seconds := dates.readings(cell)[order]):
        number, lengths = _DATE_PARTS[part]
        place = int(number(np.array([seconds]))[0])
        whole = _hashes(f"{place // length} of {length}" for length in lengths)
    first = dict.fromkeys(whole)
    return array("I", [len(first), *first, *dict.fromkeys(pieces)]).tobytes()


@lru_cache(maxsize=16_384)
def _word_hashes(word: str) -> tuple[Sequence[int], Sequence[int]]:
    """Its whole tokens, and its pieces."""
    tokens = words.word_tokens(word)
    pieces = (token for token in tokens if not words.is_whole(token))
    return _hashes(filter(words.is_whole, tokens)), _hashes(pieces)


def _hashes(tokens: Iterable[str]) -> Sequence[int]:
    return array("I", [zlib.crc32(token.encode(errors="replace")) for token in tokens])
