"""Every text that counts as one category, as patterns that any database matches alike.

No database's `LOWER` is Python's: SQLite's knows only ASCII, and others follow a locale.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from reweigh._support.labels import matched, tidy_text
from reweigh.models.featurizer import level_key, level_lookups

_MOST_DIGITS = 15
_LAST_CASED = 0x1F000


class Pattern(NamedTuple):
    """The same texts as a regular expression, and as SQLite's globs."""

    regex: str
    globs: Sequence[str]


def exactly(*texts: str) -> Pattern:
    return _pattern(texts)


def spellings(level: str, levels: Sequence[str]) -> Pattern:
    """Without their padding."""
    text, tidied = tidy_text(level), [*map(tidy_text, levels)]
    key = level_key(text)
    alone = level_lookups(tuple(levels))[1].get(key) == levels.index(level)
    if not alone:  # another level differs from it only in case or in zeros
        near = matched([text, f"{text}.0", text.removesuffix(".0")], tidied, any_case=False)
        return exactly(*_forms(*(each for each in near if tidied[near[each]] == text)))
    if isinstance(key, float):
        return _number(int(key))
    return _pattern([*map(_in_any_case, _forms(text, key, key.replace("i\u0307", "İ")))])


def _forms(*texts: str) -> list[str]:
    """With their accents joined to the letters, and apart."""
    return [unicodedata.normalize(form, text) for text in texts for form in ("NFC", "NFD")]


def _number(number: int) -> Pattern:
    digits = str(abs(number))
    zeros = _MOST_DIGITS - len(digits)
    signs = {-1: ["-"], 0: ["", "-"], 1: [""]}[(number > 0) - (number < 0)]
    return Pattern(
        "|".join(f"{sign}0{{0,{zeros}}}{digits}([.]0)?" for sign in signs),
        [
            f"{sign}{'0' * count}{digits}{end}"
            for sign in signs
            for count in range(zeros + 1)
            for end in ("", ".0")
        ],
    )


def _in_any_case(text: str) -> list[str]:
    """The characters that may stand at each place. For a sigma, that depends on the place."""
    return [
        " \xa0"
        if character in " \xa0"
        else "".join(
            other
            for other in _by_case().get(character.casefold(), character)
            if (text[:place] + other + text[place + 1 :]).lower() == text.lower()
        )
        for place, character in enumerate(text)
    ]


@cache
def _by_case() -> dict[str, str]:
    alike: dict[str, str] = {}
    for character in map(chr, range(_LAST_CASED)):
        alike[character.casefold()] = alike.get(character.casefold(), "") + character
    return alike


def _pattern(texts: Sequence[Sequence[str]]) -> Pattern:
    """Each text lists the characters that may stand at each of its places."""
    distinct = dict.fromkeys(map(tuple, texts))

    def written(special: str, escaped: str) -> list[str]:
        return [
            "".join(f"[{one}]" if one[1:] else re.sub(special, escaped, one) for one in text)
            for text in distinct
        ]

    regex = "|".join(written(r"[][\\^$.|?*+(){}]", r"\\\g<0>"))
    return Pattern(regex, written(r"[*?[]", r"[\g<0>]"))
