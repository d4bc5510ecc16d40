"""Raw columns in a graph, and how their cells are read: as levels, words, items and dates."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from reweigh._support.labels import MISSING, PADDING
from reweigh.data import dates, words
from reweigh.io.export.alphabet import CUT, END, LONGEST_RUN, Alphabet, literal
from reweigh.io.export.characters import NOTHING, Characters
from reweigh.io.export.tensors import Tensor, arange, concatenate, tensor, where
from reweigh.models.features import level_lookups

ISO_DATE = (
    r"\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d([.,]\d+)?)?"
    r"(Z| UTC| ?[-+][01]\d(:?[0-5]\d)?)?)?|(19|2[01])\d{6}(\.0)?"
)
_UNIX_TIME = r"[1-6]\d{9}(\d{3}){0,3}(\.\d*)?"
_ESCAPES = {letter: json.loads(f'"\\{letter}"') for letter in '"\\/bfnrt'}
_SIXTEENS = 16 ** np.arange(4)[::-1]
_STRINGS = r'"([^"\\]|\\["\\/bfnrt]|\\u[[:xdigit:]]{4})*"', r"'[^'\\]*'"
_QUOTED_LIST = "|".join(
    rf"[\[({{]\s*(({string}\s*,?|(null|None)\s*,)\s*)*(null|None)?\s*[\])}}]" for string in _STRINGS
)
# The calendar repeats itself every 400 years.
_MONTHS = np.arange("0000-01", "0400-02", dtype="datetime64[M]").astype("datetime64[D]").astype(int)
_FIRST_DAY, _MONTH_STARTS = int(_MONTHS[0]), _MONTHS - _MONTHS[0]
_CYCLE_MONTHS, _CYCLE_DAYS = len(_MONTHS) - 1, int(_MONTH_STARTS[-1])


class SpelledCells:
    """The distinct cells of all the columns of text, which are read in one go."""

    def __init__(self, texts: Tensor, alphabet: Alphabet) -> None:
        self.texts = texts
        self.characters = Characters(alphabet.read(texts), alphabet).normalized()
        self.tidy = self.characters.strip()
        self.lowered = self.tidy.putting(" ", self.tidy.among("\xa0")).lower()

    @cached_property
    def numbers(self) -> Tensor:
        """Of the cells that are whole numbers, as `level_key` has them, and NaN for the others."""
        is_number, tidy = self.texts.matches(_padded(r"-?[0-9]{1,15}(\.0)?")), self.tidy
        digits = tidy.where(tidy.test(str.isdecimal) & ~tidy.follows(tidy.among(".")))
        size = (_digits(digits, digits.lengths[:, None] - np.arange(1, 16)) * _tens(15)).sum(1)
        return where(is_number, where(tidy.has(tidy.among("-")), -size, size), np.nan)


@dataclass(frozen=True, eq=False)
class SpelledColumn:
    """Its methods answer for each distinct cell, and `rows` says which of those each row has."""

    name: str
    cells: SpelledCells
    own: Tensor  # its distinct cells, among those
    rows: Tensor

    @property
    def texts(self) -> Tensor:
        return self.cells.texts[self.own]

    @property
    def is_blank(self) -> Tensor:
        return self.cells.tidy.lengths[self.own].equals(0)

    def levels(self, levels: Sequence[str]) -> tuple[Tensor, Tensor]:
        """As `CategoryFeature.indices`: each one's level or -1, and whether it is missing."""
        (exact, loose), cells, own = level_lookups(tuple(levels)), self.cells, self.own
        exact = {text: level for text, level in exact.items() if text}
        texts = {key: level for key, level in loose.items() if isinstance(key, str)}
        numbers = {int(key): level for key, level in loose.items() if isinstance(key, float)}
        number = cells.numbers[own]
        by_number = where(number.is_nan(), 2**60, number).astype(int).lookup(numbers)
        found = by_number.at_least(cells.lowered.places(cells.lowered.keys[own], texts))
        found = where(self.is_blank, -1, found)
        for closer in cells.tidy.places(cells.tidy.keys[own], exact), self.texts.lookup(exact):
            found = where(closer >= 0, closer, found)
        return found, self.is_blank & (found < 0)

    def prefixes(self, digits: int) -> Tensor:
        """As `words.prefixes`, but only the longest, as a row of characters."""
        code = self.cells.tidy.take(self.own).plain_number()
        code = code.translated(lambda letter: letter.upper()[0])
        positions = np.arange(words.LONGEST_PREFIX)
        if not digits:
            return code.at(positions)
        is_padded = ~code.has(~code.test(str.isdecimal) & ~code.is_end) & (code.lengths > 0)
        zeros = (code.next(~code.among("0"))[code.starts] - code.starts) * is_padded
        added = ((digits - code.lengths + zeros).at_least(0) * is_padded)[:, None]
        (zero,) = code.alphabet.numbers("0")
        return where(added > positions, zero, code.at(zeros[:, None] - added + positions))

    def words(self) -> tuple[Characters, Tensor]:
        """As `words.words`, each between two spaces, and which cell each is from."""
        text = self.cells.characters.take(self.own)
        text = self._whole(text.where(text.position < words.LONGEST_TEXT)).translated(words.folded)
        is_letter = ~(text.among(" ") | text.is_end)
        place = text.streak(is_letter) % words.LONGEST_WORD
        is_last = is_letter & (place.equals(words.LONGEST_WORD - 1) | ~text.shifted(is_letter, 1))
        (space,) = text.alphabet.numbers(" ")
        found = text.replaced(
            where(is_letter & place.equals(0), space, NOTHING),
            where(is_letter, text.numbers, NOTHING),
            where(is_last, space, NOTHING),
            where(is_last | text.is_end, END, NOTHING),  # so that there is always one, if empty
        )
        return found, text.cell[is_last | text.is_end]

    def items(self, known: Mapping[str, int], spaced: bool) -> tuple[Tensor, Tensor]:
        """As `ListFeature` splits them: which cell each is from, and which of the `known` it is."""
        text = self._whole(self.cells.tidy.take(self.own))
        alone = text.lower().lookup(known)
        is_bracketed = self.texts.matches(_padded(r"(?s:\[.*\]|\(.*\)|\{.*\})"))
        is_quoted = is_bracketed & text.has(text.among("\"'")) & (alone < 0)
        quoted, delimited = is_quoted.nonzero(), (~is_quoted & (alone < 0)).nonzero()
        problem = f"a list in column {self.name!r} is neither JSON strings nor delimited text"
        quoted = quoted.unless(~self.texts[quoted].matches(_padded(_QUOTED_LIST)), problem)
        owners, found = [arange(alone.size())], [alone]
        for cells, (items, owner) in (
            (quoted, _unquoted(text.take(quoted))),
            (delimited, _delimited(text.take(delimited), is_bracketed[delimited], spaced)),
        ):
            items = items.strip().lower().strip(str.isspace)
            is_space = items.test(str.isspace)
            items = items.putting(" ", is_space).where(~is_space | ~items.shifted(is_space, -1))
            owners.append(cells[owner])
            found.append(items.plain_number().lookup(known))
        return concatenate(owners), concatenate(found)

    def seconds(self, slips: Sequence[str] = ()) -> tuple[Tensor, Tensor]:
        """Since 1970, without any that are part of a minute, and which are missing."""
        text, texts = self.cells.tidy.take(self.own), self.texts
        missing = texts.matches(
            _padded(f"(?i:{'|'.join(map(literal, (*MISSING, 'nat', *slips)))})")
        )
        is_iso, is_unix = texts.matches(_padded(ISO_DATE)), texts.matches(_padded(_UNIX_TIME))
        is_digit, is_sign = text.test(str.isdecimal), text.among("+-") & (text.position > 10)
        clock = _digits(text.where(is_digit & ~text.follows(is_sign)), np.arange(12))
        zone = _digits(text.where(is_digit & text.follows(is_sign)), np.arange(4))
        year, month, day, hour, minute = (
            (clock[:, start:stop] * _tens(stop - start)[::-1]).sum(1)
            for start, stop in ((0, 4), (4, 6), (6, 8), (8, 10), (10, 12))
        )
        east = (zone * np.array([600, 60, 10, 1])).sum(1)
        east = where(text.has(is_sign & text.among("-")), -east, east)
        days, is_day = _days(year, month, day)
        is_iso &= is_day
        unix = (clock[:, :10] * _tens(10)[::-1]).sum(1)
        seconds = where(is_unix, unix, days * dates.DAY + (hour * 60 + minute - east) * 60)
        problem = f"a date in column {self.name!r} is not written as 2025-03-31T14:00:00Z"
        return seconds.unless(~(missing | is_iso | is_unix), problem), missing

    def _whole(self, text: Characters) -> Characters:
        problem = f"column {self.name!r} has over {LONGEST_RUN} bytes with no space or punctuation"
        return replace(text, numbers=text.numbers.unless(text.numbers.equals(CUT), problem))


def text_columns(columns: Mapping[str, Tensor], alphabet: Alphabet) -> dict[str, SpelledColumn]:
    distinct = {name: column.unique() for name, column in columns.items()}
    cells = SpelledCells(concatenate(texts for texts, _, _ in distinct.values()), alphabet)
    found, start = {}, tensor(0)
    for name, (texts, _, rows) in distinct.items():
        found[name] = SpelledColumn(name, cells, arange(texts.size()) + start, rows)
        start += texts.size()
    return found


def as_text(numbers: Tensor, name: str) -> Tensor:
    """As `label_text`, but any fraction is written .5, which is no more of a known code."""
    size = where(numbers.is_nan(), 0, numbers.apply("Abs"))
    has_exponent = (size > 2.0**62) | ((size > 0) & (size < 1e-4))
    size = size.unless(
        has_exponent, f"a number in column {name!r} is too large or small for a code"
    )
    whole = size.astype(int)
    text = where(numbers < 0, "-", "") + whole.astype(object) + where(size > whole, ".5", "")
    return where(numbers.is_nan(), "", text)


def seconds_from_numbers(numbers: Tensor) -> tuple[Tensor, Tensor]:
    """As `dates.from_number`, in whole seconds, and which are missing or no date."""
    numbers = where(numbers.is_nan(), 0, numbers).clip(0, 1e19)
    whole, (first, last) = numbers.at_most(1e8).astype(int), dates.UNIX_TIMES
    days, is_day = _days(whole // 10_000, whole // 100 % 100, whole % 100)
    is_day &= (whole > 19_000_000) & (whole < 22_000_000) & numbers.equals(whole.astype(float))
    serial = ((numbers - dates.SERIAL_EPOCH) * dates.DAY).apply("Round")
    is_serial = (numbers > 10_000) & (numbers < 100_000)
    seconds, is_date = (
        where(is_serial, serial, (days * dates.DAY).astype(float)),
        is_day | is_serial,
    )
    for unit in dates.UNIX_UNITS:
        is_unix = (numbers / unit >= first) & (numbers / unit < last)
        seconds, is_date = where(is_unix, numbers / unit, seconds), is_date | is_unix
    return seconds.astype(int), ~is_date


def days_of_year(seconds: Tensor) -> Tensor:
    """As `dates.days_of_year`."""
    day, starts = (seconds // dates.DAY - _FIRST_DAY) % _CYCLE_DAYS, tensor(_MONTH_STARTS)
    month = day * _CYCLE_MONTHS // _CYCLE_DAYS  # give or take one
    month += (day >= starts[month + 1]).astype(int) - (day < starts[month])
    return month % 12 * 31 + day - starts[month]


def _days(year: Tensor, month: Tensor, day: Tensor) -> tuple[Tensor, Tensor]:
    """Since 1970, and whether there is such a day."""
    months, starts = year * 12 + month - 1, tensor(_MONTH_STARTS)
    start, stop = starts[months % _CYCLE_MONTHS], starts[months % _CYCLE_MONTHS + 1]
    days = months // _CYCLE_MONTHS * _CYCLE_DAYS + _FIRST_DAY + start + day - 1
    return days, (year > 0) & (month > 0) & (month <= 12) & (day > 0) & (day <= stop - start)


def _padded(pattern: str) -> str:
    return f"[{literal(PADDING)}]*(?:{pattern})[{literal(PADDING)}]*"


def _tens(count: int) -> np.ndarray:
    return 10 ** np.arange(count)


def _digits(text: Characters, positions: Tensor | np.ndarray) -> Tensor:
    """With 0 for each that a cell lacks."""
    return text.alphabet.table(_digit_value)[text.at(positions)]


def _digit_value(letter: str) -> int:
    return max("0123456789abcdef".find(letter.lower()), 0)


def _split(text: Characters, marks: Tensor, kept: Tensor) -> tuple[Characters, Tensor]:
    """Each mark ends an item. Also which cell each item is from."""
    numbers = where(marks | text.is_end, END, where(kept, text.numbers, NOTHING))
    return text.replaced(numbers), text.cell[marks | text.is_end]


def _delimited(text: Characters, is_bracketed: Tensor, spaced: bool) -> tuple[Characters, Tensor]:
    is_outer = text.position.equals(0) | text.shifted(text.is_end, 1)
    marks = text.test(str.isspace) & (is_bracketed | spaced)[text.cell]
    for mark in reversed(words.LIST_MARKS):
        marks = text.among(mark) | (marks & ~text.has(text.among(mark))[text.cell])
    items, owners = _split(text, marks, ~(is_outer & is_bracketed[text.cell]))
    return items.strip(str.isspace), owners


def _unquoted(text: Characters) -> tuple[Characters, Tensor]:
    """Of lists that are known to be well formed."""
    is_slash, alphabet = text.among("\\"), text.alphabet
    is_escaped = (text.streak(is_slash) % 2).equals(1)
    quote = text.numbers[text.next(text.among("\"'"))[text.starts]]
    is_quote = text.numbers.equals(quote[text.cell]) & ~is_escaped
    is_inside = (is_quote.cumsum() % 2).equals(1)
    # \u is followed by four digits, and two such halves make one of the later characters.
    is_point, digit = is_escaped & text.among("u"), text.each(_digit_value)
    point = (
        digit[(text.index[:, None] + np.arange(1, 5)).at_most(digit.size() - 1)] * _SIXTEENS
    ).sum(1)
    is_half = is_point & (point // 0x400).equals(0xD800 // 0x400)
    is_half &= text.shifted(is_point & (point // 0x400).equals(0xDC00 // 0x400), 6)
    point = where(is_half, point % 0x400 * 0x400 + text.shifted(point, 6) % 0x400 + 0x10000, point)
    meant = where(is_escaped, text.translated(lambda c: _ESCAPES.get(c, c)).numbers, text.numbers)
    decoded = alphabet.of_points(point[is_point]).totals(is_point.nonzero(), text.index.size())
    is_digit = text.follows(is_point) & (text.index - text.previous(is_point) <= 4)
    is_spent = is_quote | (is_slash & ~is_escaped) | is_digit | text.shifted(is_half, -6)
    read = Characters(where(is_point, decoded, meant), alphabet)
    items, owners = _split(read, is_quote & ~is_inside, is_inside & ~is_spent)
    return items.normalized(), owners
