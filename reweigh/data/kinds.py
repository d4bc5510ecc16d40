"""What a column is taken for: a number, a category, a code, a text, a list or a date."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from reweigh._support.labels import as_names, listed, refuse_repeats, shown, tidy_text
from reweigh.data.columns import Columns
from reweigh.data.dates import (
    AMBIGUOUS,
    NO_DATE,
    ORDERS,
    date_fault,
    from_numbers,
    moments,
    readings,
)
from reweigh.data.offers import is_bracketed
from reweigh.data.words import LIST_MARKS, UNSPACED, items

NUMBER, CATEGORY, CODE, TEXT, LIST, DATE = "number", "category", "code", "text", "list", "date"
KINDS = NUMBER, CATEGORY, CODE, TEXT, LIST, DATE
BOTH = " or "  # between two kinds, where a column is read both ways
MAX_LEVELS = 100  # that get a column each
FEWEST_CODES, _FEWEST_TEXTS, _FEWEST_LISTS = 20, 12, 6
_SAMPLE, _MOSTLY, _MOST_SLIPS = 1000, 0.8, 10
_RECENT = (1e9, 2e9), (1e12, 2e12)  # from 2001 to 2033, in seconds and in milliseconds
_LETTERS, _DIGIT = re.compile(r"\S*[^\W\d]\S*"), re.compile(r"\d")

Kinds = Mapping[str, str]


def as_kinds(given: str | Kinds | None, categorical: Sequence[str] = ()) -> dict[str, str]:
    """From a dict, or from "query=text,zip=code". A date may have its order, as in "date:dmy"."""
    if isinstance(given, Mapping):
        pairs = [(str(name), kind) for name, kind in given.items()]
    else:
        pairs = [entry.rpartition("=")[::2] for entry in as_names(given)]
    allowed = [*KINDS, *(f"{DATE}:{order}" for order in ORDERS)]
    for name, kind in pairs:
        if not (name and isinstance(kind, str) and kind.strip() in allowed):
            raise ValueError(
                f'kinds takes a kind for each column, as in "query=text,zip=code", not '
                f"{shown(kind)}. The kinds are {listed(KINDS, 6)}"
            )
    refuse_repeats("column of kinds", (name.strip() for name, _ in pairs))
    return dict.fromkeys(categorical, CATEGORY) | {n.strip(): kind.strip() for n, kind in pairs}


def kinds_of(columns: Columns, stated: Kinds) -> dict[str, str]:
    """Each column's kind: the one that was stated, or else what its values look like."""
    return {
        name: stated.get(name)
        or (
            kind_of_texts(columns.categories[name])
            if name in columns.categories
            else kind_of_numbers(values)
        )
        for name, values in zip(columns.names, columns.matrix.T, strict=True)
    }


def kind_of_numbers(values: np.ndarray) -> str:
    """Always a number, since a revenue can look like a Unix time, and a price like a code."""
    if (values[:64] < 100).any() or not len(values := values[~np.isnan(values)]):
        return NUMBER
    least, most = values.min(), values.max()
    is_unix = any(start < least < most < stop for start, stop in _RECENT)
    if not is_unix and (least < 100 or (values % 1).any()):
        return NUMBER
    distinct = np.unique(values)
    if len(distinct) < FEWEST_CODES:
        return NUMBER
    if is_unix or (19e6 < least < most < 22e6 and np.isfinite(from_numbers(distinct)).all()):
        return NUMBER + BOTH + DATE
    return NUMBER + BOTH + CODE if len(distinct) <= len(values) / 3 else NUMBER


def kind_of_texts(levels: tuple[str, ...]) -> str:
    """From a column's distinct values. It is a date only if all but a few slips can be read so."""
    if not levels:
        return CATEGORY
    sample, is_many = _sample(levels), len(levels) > MAX_LEVELS
    if _look_like_dates(sample):
        return CATEGORY if _unread_date("", levels) else DATE
    if _look_like_lists(sample):
        return LIST
    # Unspaced scripts have a word in every two characters or so, and a path in each of its parts.
    length = np.mean(
        [
            len(_LETTERS.findall(cell.replace("/", " "))) + len(UNSPACED.findall(cell)) / 2
            for cell in sample
        ]
    )
    has_digits = np.mean([_DIGIT.search(cell) is not None for cell in sample]) > _MOSTLY
    if is_many:
        return TEXT if length >= (2.5 if has_digits else 1.5) else CODE
    if length >= 3 and len(levels) >= _FEWEST_TEXTS:
        return CATEGORY + BOTH + TEXT
    is_code = has_digits and len(levels) >= FEWEST_CODES and min(map(len, sample)) >= 3
    return CODE if is_code else CATEGORY


def is_plain(levels: tuple[str, ...]) -> bool:
    """Whether a 0/1 column for each of these says all that there is to say of them."""
    return len(levels) <= MAX_LEVELS and kind_of_texts(levels) in (CATEGORY, CODE)


def has_clocks(texts: Sequence[str]) -> bool:
    """Whether they look like dates with a time of day."""
    return any(":" in cell for cell in _sample(texts)) and _look_like_dates(_sample(texts))


def slips(levels: tuple[str, ...], order: str | None = None) -> list[str]:
    """The cells among dates that are none, such as "unknown", if there are only a few such."""
    found = np.flatnonzero(moments(levels, order).seconds == NO_DATE)
    is_few = len(found) <= min(_MOST_SLIPS, len(levels) / 2)
    return [tidy_text(levels[at]) for at in found] if is_few else []


def date_warnings(categories: Mapping[str, tuple[str, ...]], stated: Kinds) -> Iterator[str]:
    """Of the columns that are mostly dates, and cannot be read wholly as such."""
    for name, levels in categories.items():
        kind, _, order = stated.get(name, "").partition(":")
        if kind != DATE and (kind or not _look_like_dates(_sample(levels))):
            continue
        if not kind and (fault := _unread_date(name, levels)):
            yield f"Column {name!r} is taken for a category, since {fault}."
        elif cells := slips(levels, order or None):
            yield f"Column {name!r} holds dates, and these count as missing: {listed(cells)}."


def _unread_date(name: str, levels: tuple[str, ...]) -> str | None:
    """What to say of the first of these that is ambiguous, or is no date and no mere slip."""
    seconds = moments(levels, None).seconds
    unread = np.flatnonzero(seconds == AMBIGUOUS if slips(levels) else np.isinf(seconds))
    return next((date_fault(name, levels[at], seconds[at]) for at in unread), None)


def with_kinds(kinds: Kinds) -> list[str]:
    """The names, each with its kind unless that is a number."""
    return [name if kind == NUMBER else f"{name} ({kind})" for name, kind in kinds.items()]


def _sample(levels: Sequence[str]) -> list[str]:
    return [cell[:400] for cell in levels[:: len(levels) // _SAMPLE + 1]]


def _look_like_dates(sample: Sequence[str]) -> bool:
    written = (cell for cell in sample if not cell.replace(".", "", 1).isdecimal())
    return sum(min(readings(cell)) < np.inf for cell in written) > _MOSTLY * len(sample)


def _look_like_lists(sample: Sequence[str]) -> bool:
    """Without brackets, the items must be short and must recur, as a sentence's clauses do not."""
    if sum(is_bracketed(cell) and '":' not in cell for cell in sample) > _MOSTLY * len(sample):
        return len(sample) >= _FEWEST_LISTS or any(map({"'", '"'}.intersection, sample))
    marked = {mark: sum(mark in cell for cell in sample) for mark in LIST_MARKS}
    if len(sample) < _FEWEST_LISTS or max(marked.values()) < len(sample) / 4:
        return False
    counts = Counter(item for cell in sample for item in items(cell))
    length = sum(count * len(item.split()) for item, count in counts.items())
    once = sum(count == 1 for count in counts.values())
    is_barred = marked["|"] >= len(sample) / 4 and len(sample) > MAX_LEVELS
    return length <= 2.5 * counts.total() and (is_barred or once < counts.total() / 3)
