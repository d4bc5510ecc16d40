"""Cells of text in a graph, with those of the methods of `str` that the featurizer needs."""

import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from reweigh._support.labels import PADDING
from reweigh.data.extras import mix
from reweigh.io.export.alphabet import END, Alphabet, is_cased, is_passed_over
from reweigh.io.export.hashes import key_places, mixed
from reweigh.io.export.sparse import entries_of
from reweigh.io.export.tensors import Operand, Tensor, arange, concatenate, tensor, where

NOTHING = -1  # in place of a character
_A_POSITION = 2**32  # in what is hashed of a character
_MOST_ACCENTS = 3  # that join one letter


@dataclass(frozen=True, eq=False)
class Characters:
    """The cells lie end to end, as numbers of the alphabet, with `END` after each."""

    numbers: Tensor
    alphabet: Alphabet

    # These have an entry for each character.

    @cached_property
    def is_end(self) -> Tensor:
        return self.numbers.equals(END)

    @cached_property
    def cell(self) -> Tensor:
        return self.is_end.cumsum() - self.is_end

    @cached_property
    def index(self) -> Tensor:
        return arange(self.numbers.size())

    @cached_property
    def position(self) -> Tensor:
        """Within its cell."""
        return self.index - self.starts[self.cell]

    def each(self, function: Callable[[str], int]) -> Tensor:
        return self.alphabet.table(function)[self.numbers]

    def test(self, predicate: Callable[[str], bool]) -> Tensor:
        return self.each(predicate) > 0

    def among(self, letters: str) -> Tensor:
        return self.test(letters.__contains__)

    def shifted(self, values: Tensor, steps: int) -> Tensor:
        """The values that are so many characters on. The last one comes before the first."""
        return values[(self.index + steps) % self.index.size().at_least(1)]

    def previous(self, marked: Tensor) -> Tensor:
        """The index of the nearest earlier character that is marked, or is an end."""
        marked |= self.is_end
        return concatenate([[-1], marked.nonzero()])[marked.cumsum() - marked]

    def next(self, marked: Tensor) -> Tensor:
        """Likewise from this character on."""
        marked |= self.is_end
        return marked.nonzero()[marked.cumsum() - marked]

    def streak(self, marked: Tensor) -> Tensor:
        """How many marked characters there are in a row just before it."""
        return self.index - self.previous(~marked) - 1

    def follows(self, marked: Tensor) -> Tensor:
        """Whether an earlier character of its cell is marked."""
        return ~self.is_end[self.previous(marked)]

    # These have an entry for each cell.

    @cached_property
    def ends(self) -> Tensor:
        return self.is_end.nonzero()

    @cached_property
    def starts(self) -> Tensor:
        return concatenate([[0], self.ends + 1])[:-1]

    @cached_property
    def lengths(self) -> Tensor:
        return self.ends - self.starts

    @cached_property
    def keys(self) -> Tensor:
        """A 64-bit hash, which is a sum over the characters."""
        return self.sums(_terms(self.numbers, self.position) * (~self.is_end))

    def sums(self, values: Tensor) -> Tensor:
        return values.totals(self.cell, self.ends.size())

    def has(self, marked: Tensor) -> Tensor:
        return self.sums(marked) > 0

    def at(self, positions: Operand) -> Tensor:
        """A row of characters for each cell, with `END` for any that it lacks."""
        wanted, ends = self.starts[:, None] + positions, self.ends[:, None]
        return self.numbers[where(wanted < self.starts[:, None], ends, wanted.at_most(ends))]

    def places(self, keys: Tensor, texts: Mapping[str, int]) -> Tensor:
        """What each of these hashes has in `texts`, or -1."""
        lengths = np.fromiter(map(len, texts), int)
        owners = np.repeat(np.arange(len(texts)), lengths)
        positions = np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners]
        terms = np.array(self.alphabet.numbers("".join(texts)), int) + positions * _A_POSITION
        np.add.at(known := np.zeros(len(texts), np.uint64), owners, mix(terms.astype(np.uint64)))
        return tensor([*texts.values(), -1])[key_places(keys, known)]

    def lookup(self, texts: Mapping[str, int]) -> Tensor:
        return self.places(self.keys, texts)

    # These give other cells.

    def replaced(self, *numbers: Tensor) -> "Characters":
        """With several characters in place of each, of which any may be `NOTHING`."""
        flat = concatenate([each[:, None] for each in numbers], 1).ravel()
        return Characters(flat[flat > NOTHING], self.alphabet)

    def where(self, kept: Tensor) -> "Characters":
        return Characters(self.numbers[kept | self.is_end], self.alphabet)

    def take(self, cells: Tensor) -> "Characters":
        return Characters(self.numbers[entries_of(self.lengths + 1, cells)[1]], self.alphabet)

    def putting(self, letter: str, marked: Tensor) -> "Characters":
        (number,) = self.alphabet.numbers(letter)
        return Characters(where(marked, number, self.numbers), self.alphabet)

    def translated(self, function: Callable[[str], str]) -> "Characters":
        letters = enumerate(self.alphabet.letters)
        forms = [self.alphabet.numbers(function(c)) if c else [number] for number, c in letters]
        width = max(map(len, forms))
        table = np.array([[*form, *[NOTHING] * (width - len(form))] for form in forms])
        return self.replaced(*(tensor(column)[self.numbers] for column in table.T))

    def strip(self, is_padding: Callable[[str], bool] = PADDING.__contains__) -> "Characters":
        solid = ~self.test(is_padding)
        return self.where((solid | self.follows(solid)) & ~self.is_end[self.next(solid)])

    def lower(self) -> "Characters":
        if self.alphabet.is_plain:
            return self.translated(str.lower)
        counts, cased = ~self.test(is_passed_over), self.test(is_cased)
        goes_on = self.shifted(cased[self.next(counts)], 1)
        is_final = self.among("Σ") & cased[self.previous(counts)] & ~goes_on
        return self.putting("ς", is_final).translated(str.lower)

    def plain_number(self) -> "Characters":
        is_digit, count = self.test(str.isdecimal), self.lengths[self.cell]
        is_sign = self.among("-") & self.position.equals(0)
        is_point = self.among(".") & self.position.equals(count - 2) & self.shifted(is_digit, -1)
        is_point &= self.shifted(self.among("0"), 1)
        is_number = ~self.has(~(is_digit | is_sign | is_point | self.is_end)) & self.has(is_point)
        return self.where(~is_number[self.cell] | (self.position < count - 2))

    def normalized(self) -> "Characters":
        """In the form NFC: accents are taken off, put in order, and joined again."""
        text = self.translated(partial(unicodedata.normalize, "NFD"))
        if self.alphabet.is_plain:
            return text
        rank = text.each(unicodedata.combining)
        _, order = (rank.equals(0).cumsum() * 256 + rank).sorted(0)
        text = Characters(text.numbers[order], self.alphabet)
        table, rows, columns = self.alphabet.compositions()
        for _ in range(_MOST_ACCENTS):
            rank = text.each(unicodedata.combining)
            base, before = text.previous(rank.equals(0)), text.shifted(rank, -1)
            joined = table[rows[text.numbers[base]] + columns[text.numbers]]
            joins = (joined > 0) & (before.equals(0) | (before < rank))
            joins &= text.previous(joins) < base  # one accent a letter at a time
            changes = (joined - text.numbers[base])[joins].totals(base[joins], text.index.size())
            text = Characters((text.numbers + changes)[~joins], self.alphabet)
        return text


def prefix_keys(rows: Tensor, width: int) -> Tensor:
    """For rows of characters, the `keys` of the first one, of the first two, and so on."""
    return _terms(rows, np.arange(width)) @ np.triu(np.ones((width, width), np.uint64))


def _terms(numbers: Tensor, positions: Tensor | np.ndarray) -> Tensor:
    return mixed((numbers + positions * _A_POSITION).astype(np.uint64))
