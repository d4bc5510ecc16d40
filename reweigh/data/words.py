"""One cell as its tokens: a text's words and their pieces, a list's items, a code's prefixes.

Saved policies hold these tokens, so the rules must never change.
"""

import re
import unicodedata

from reweigh._support.labels import plain_number, spelling_key, tidy_text
from reweigh.data.offers import is_bracketed, split_offer

LONGEST_TEXT, LONGEST_WORD, LONGEST_PREFIX = 2048, 48, 8  # characters
SPACED_GRAMS, UNSPACED_GRAMS = (3, 4, 5), (1, 2, 3)
# Thai and Lao, Tibetan, Burmese, Khmer, symbols, kana, Chinese, Hangul and emoji. In these a run of
# characters is several words, or one character says as much as several letters.
UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2600-\u27bf\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\uf900-\ufaff\U0001f300-\U0001faff\U00020000-\U0003ffff]"
)
LIST_MARKS = "|;,"
_WORD = re.compile(f"[^ ]{{1,{LONGEST_WORD}}}")
_NO_ITEM = {"", "null", "none", "nan"}


def folded(character: str) -> str:
    """The one character that stands for it in a word, or a space if it parts words."""
    if len(plain := unicodedata.normalize("NFKC", character)) == 1:
        character = plain
    category = unicodedata.category(character)
    if category[0] not in "LMN" and category not in ("Sc", "So"):
        return " "
    return character.lower()[0].replace("ς", "σ")


class _Folding(dict[int, str]):
    def __missing__(self, point: int) -> str:
        return self.setdefault(point, folded(chr(point)))


_FOLDING = _Folding()


def words(text: str) -> list[str]:
    """In lower case. A word that is too long is cut into several."""
    return _WORD.findall(unicodedata.normalize("NFC", text)[:LONGEST_TEXT].translate(_FOLDING))


def word_tokens(word: str) -> list[str]:
    """The word between two spaces, and then the shorter pieces of that."""
    padded = f" {word} "
    pieces = [
        padded[start : start + size]
        for size in SPACED_GRAMS
        if size < len(padded)
        for start in range(len(padded) - size + 1)
    ]
    if word.isascii() or not UNSPACED.search(word):
        return [padded, *pieces]
    short = (word[at : at + size] for size in UNSPACED_GRAMS for at in range(len(word) - size + 1))
    return [padded, *(p for p in pieces if not UNSPACED.search(p)), *filter(UNSPACED.search, short)]


def is_whole(token: str) -> bool:
    """Whether one of the `word_tokens` means something to a reader."""
    return token[0] == " " == token[-1] or UNSPACED.search(token) is not None


def items(cell: str, spaced: bool = False) -> list[str]:
    """Each of a list's items once, in lower case. With `spaced`, `a b` is two items."""
    cell = tidy_text(cell)
    is_several = spaced or is_bracketed(cell) or any(mark in cell for mark in LIST_MARKS)
    try:
        found = split_offer(cell, ()) if is_several else [cell]
    except ValueError:  # it only looks like JSON
        found = [cell]
    keys = (plain_number(spelling_key(tidy_text(item))) for item in found)
    return [key for key in dict.fromkeys(keys) if key not in _NO_ITEM]


def prefixes(code: str, digits: int = 0) -> list[str]:
    """In upper case, the shortest first. A code of digits alone is padded to so many `digits`."""
    code = plain_number(tidy_text(code))
    if digits and code.isdecimal():
        code = code.lstrip("0").zfill(digits)
    start = "".join(character.upper()[0] for character in code[:LONGEST_PREFIX])
    return [start[:length] for length in range(1, len(start) + 1)]
