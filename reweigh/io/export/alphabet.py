"""The characters that a graph tells apart, and how it gets them out of a string.

ONNX cannot index a string, and its change of case depends on the machine's locale. But it can test
a regular expression. So a word is copied once for each of its bytes, behind a prefix that
says how far to skip, and one expression for each bit gives the number of the character there.
"""

import sys
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from reweigh._support.labels import PADDING
from reweigh.data.words import folded
from reweigh.io.export.sparse import entries_of, runs
from reweigh.io.export.tensors import Tensor, arange, concatenate, tensor, where

END, CUT = 0, 1  # follow each cell, and stand for the rest of a word that is too long
_BLOCK, _LONG_WORD, _BREAKS = 64, 64, ",|;/\n0，。、"
# Bytes without a space or a break. The states of a longer expression would not fit in RE2's cache.
LONGEST_RUN = 33 * _BLOCK
_RUNGS = np.array([*(2 ** np.arange(3, 11)), LONGEST_RUN])  # which tell a word's rough length
_LAST_SPACE, _HANGUL = 0x3000, range(0xAC00, 0xD7A4)
_LIKE_ASCII = "\u037e\u1fef\u212a"  # which normalisation turns into it


class Alphabet:
    """A number for each character that could bear on matching these texts.

    All others share a few numbers, whose `letters` are one of their kind. If it `is_plain`, no
    accent can bear on a match.
    """

    def __init__(self, texts: Iterable[str], in_parts: bool) -> None:
        """`in_parts` says that the texts are sought within cells, and not only as whole ones."""
        known = {*"".join(texts)}
        self.is_plain = not in_parts and all(map(str.isascii, known))
        spaces = filter(str.isspace, map(chr, range(_LAST_SPACE + 1)))
        own = {*map(chr, range(128)), *spaces, *PADDING, *_LIKE_ASCII, *known}
        kinds = np.zeros(sys.maxunicode + 1, dtype=int)
        if not self.is_plain:
            kinds, forms, accented = _unicode()
            known.discard(" ")
            own |= accented | {c for c, others in forms.items() if not known.isdisjoint(others)}
        points = np.sort([*map(ord, own)])
        keys = kinds.copy()
        keys[points] = kinds.max() + 1 + points
        firsts = np.unique(keys, return_index=True)[1]
        numbers = np.zeros(keys.max() + 1, dtype=int)
        numbers[keys[firsts]] = CUT + 1 + np.arange(len(firsts))
        self.letters, self._numbers = ["", "", *map(chr, firsts)], numbers[keys]

    def numbers(self, text: str) -> list[int]:
        return self._numbers[np.fromiter(map(ord, text), int)].tolist()

    def table(self, function: Callable[[str], int]) -> Tensor:
        """For each number. `END` and `CUT` get 0."""
        return tensor(np.array([(letter and function(letter)) or 0 for letter in self.letters]))

    def of_points(self, points: Tensor) -> Tensor:
        """The numbers of characters that are given as code points."""
        starts = np.flatnonzero(np.diff(self._numbers, prepend=-1))
        return tensor(self._numbers[starts])[(points[:, None] >= starts).sum(1) - 1]

    def compositions(self) -> tuple[Tensor, Tensor, Tensor]:
        """A flat table of what two characters join into, or 0. The others give a first character's
        offset in it, and a second one's."""
        pairs = _pairs()
        firsts, seconds = (
            {c: place for place, c in enumerate(sorted({*side}), 1)}
            for side in zip(*pairs, strict=True)
        )
        table = np.zeros((len(firsts) + 1, len(seconds) + 1), dtype=int)
        for (first, second), joined in pairs.items():
            table[firsts[first], seconds[second]] = self._numbers[ord(joined)]
        rows = self.table(lambda letter: firsts.get(letter, 0) * table.shape[1])
        return tensor(table.ravel()), rows, self.table(lambda letter: seconds.get(letter, 0))

    def read(self, cells: Tensor) -> Tensor:
        """The numbers of all the cells' characters, with `END` after each cell."""
        pieces, counts = (cells + " ").several("StringSplit", [object, int], delimiter=" ")
        owners, places = runs(counts - 1)
        words, _, inverse = pieces.ravel()[owners * pieces.size(1) + places].unique()
        pieces, word_of_piece = _broken_up(words)
        piece, numbers = self._spelled(pieces)
        lengths = tensor(1).broadcast(piece.size()).totals(word_of_piece[piece], words.size())
        word, at = entries_of(lengths, inverse)
        cell = owners[word]
        return where(cell.equals(concatenate([cell[1:], [-1]])), numbers[at], END)

    def _spelled(self, pieces: Tensor) -> tuple[Tensor, Tensor]:
        """For all their characters, the piece that each is in, and its number."""
        selectors = tensor(["1" * blocks + "0" for blocks in range(LONGEST_RUN // _BLOCK + 1)])
        fillers = tensor(["0" * (_BLOCK - rest) for rest in range(_BLOCK)])

        def prefixes(offsets: Tensor) -> Tensor:
            return selectors[offsets // _BLOCK] + fillers[offsets % _BLOCK]

        rungs = (prefixes(tensor(_RUNGS))[None] + pieces[:, None]).matches(_skipping(r"\C")).sum(1)
        piece, offset = runs(tensor(np.append(_RUNGS, LONGEST_RUN + 1))[rungs])
        copies, is_cut = prefixes(offset) + pieces[piece], offset.equals(LONGEST_RUN)
        opens = copies.matches(_skipping(".")) | is_cut  # where a character starts
        copies, bits = copies[opens], (len(self.letters) - 1).bit_length()
        answers = (copies.matches(_skipping(self._having(bit)))[:, None] for bit in range(bits))
        numbers = (concatenate(answers, 1) * 2 ** np.arange(bits)).sum(1)
        return piece[opens], where(is_cut[opens], CUT, numbers)

    def _having(self, bit: int) -> str:
        turns = np.flatnonzero(np.diff(self._numbers & (1 << bit) > 0, prepend=False, append=False))
        ranges = (dict.fromkeys([start, stop - 1]) for start, stop in turns.reshape(-1, 2))
        written = "".join("-".join(map(literal, map(chr, ends))) for ends in ranges)
        return f"[{written}]" if written else r"[^\x00-\x{10ffff}]"


def literal(text: str) -> str:
    """In a regular expression."""
    return "".join(each if each.isalnum() else rf"\x{{{ord(each):x}}}" for each in text)


def _broken_up(words: Tensor) -> tuple[Tensor, Tensor]:
    """Pieces that spell each word and then a space, and the word that each is of.

    The work grows with the square of a piece's length, so a long word is broken at any `_BREAKS`.
    """
    is_long = words.matches(rf"\C{{{_LONG_WORD}}}\C*")
    long, short = is_long.nonzero(), (~is_long).nonzero()
    pieces, owners = words[long], long
    for mark in _BREAKS:
        parts, counts = pieces.several("StringSplit", [object, int], delimiter=mark)
        places, counts = arange(parts.size(1)), counts[:, None]
        kept = (places < counts).ravel()
        pieces = (parts + where(places < counts - 1, mark, "")).ravel()[kept]
        owners = owners[:, None].apply("Expand", parts.shape).ravel()[kept]
    owners, order = concatenate([short, owners, long]).sorted(0)
    return concatenate([words[short] + " ", pieces, tensor(" ").broadcast(long.size())])[
        order
    ], owners


def _skipping(then: str) -> str:
    """It skips a block of bytes for each 1 that opens the text, and one more."""
    skip, block = "0", rf"\C{{{_BLOCK}}}"
    for _ in range(LONGEST_RUN // _BLOCK):
        skip = f"(?:1{skip}{block}|0)"
    return rf"(?s){skip}{block}{then}\C*"


def is_cased(letter: str) -> bool:
    return f"{letter}Σ".lower()[-1] == "ς"


def is_passed_over(letter: str) -> bool:
    """In deciding whether a sigma ends a word."""
    return f"A{letter}Σ".lower()[-1] == "ς" and not is_cased(letter)


@cache
def _unicode() -> tuple[np.ndarray, dict[str, str], set[str]]:
    """Each code point's kind, the other forms that some have, and all that accents touch."""
    kinds, forms = np.zeros(sys.maxunicode + 1, dtype=int), {}
    accented = {each for pair in _pairs() for each in pair}
    for letter in map(chr, range(sys.maxunicode + 1)):
        if unicodedata.category(letter) in ("Cn", "Co", "Cs"):
            continue
        plain, case = folded(letter), is_cased(letter) + 2 * is_passed_over(letter)
        kinds[ord(letter)] = (plain != " ") + 2 * letter.isdecimal() + 4 * case
        if (others := plain + letter.lower() + letter.upper()) != 3 * letter:
            forms[letter] = others
        parts = unicodedata.normalize("NFD", letter)
        if unicodedata.combining(letter) or (parts != letter and ord(letter) not in _HANGUL):
            accented |= {letter, *parts}
    return kinds, forms, accented


@cache
def _pairs() -> dict[tuple[str, str], str]:
    """The pairs of characters that normalisation joins."""
    pairs = {}
    for letter in map(chr, range(2**17)):
        parts = unicodedata.normalize("NFD", letter)
        if parts[1:] and unicodedata.is_normalized("NFC", letter):
            pairs[unicodedata.normalize("NFC", parts[:-1]), parts[-1]] = letter
    return pairs
