"""Labels, categories and column names: when two are the same, and how messages show them."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import TypeVar

import numpy as np

Entry = TypeVar("Entry")
Label = str | int | float | bool
_LONGEST_FIXED = 100


def label_text(value: object) -> str:
    """What labels are compared by, so that 1, 1.0 and "1" from different files are one label."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def name_key(name: str) -> str:
    """What column names are compared by: "Item Id " and "item_id" are one name."""
    return "_".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").casefold().split())


def spelling_key(text: str) -> str:
    """What actions and categories are compared by: case and spacing make no difference."""
    return " ".join(text.lower().split())


def as_labels(values: Iterable[object]) -> tuple[Label, ...]:
    labels = []
    for value in values:
        label = value.item() if isinstance(value, np.generic) else value
        if not isinstance(label, Label) or label != label:
            raise ValueError(f"an action label must be text or a number, not {label!r}")
        labels.append(label)
    refuse_repeats("action label", map(label_text, labels))
    return tuple(labels)


def refuse_repeats(what: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"the {what} {name!r} appears {count} times")


def label_array(labels: tuple[Label, ...]) -> np.ndarray:
    """Labels as an array that gives each back as it was written, even if their types are mixed."""
    mixed = len({type(label) for label in labels}) > 1
    # In an array of text, every cell takes the room of the longest.
    long = any(isinstance(label, str) and len(label) > _LONGEST_FIXED for label in labels)
    return np.array(labels, dtype=object if mixed or long else None)


def matched(
    texts: Iterable[str], targets: Sequence[str], *, any_case: bool = True
) -> dict[str, int]:
    """Where each text is in `targets`: as written, as a number (1.0 is 1), or in another case."""
    exact = {target: index for index, target in enumerate(targets)}
    found = {text: exact.get(text, -1) for text in texts}
    others = [text for text, position in found.items() if position < 0]
    by_number = {plain_number(target): index for target, index in exact.items()} if others else {}
    by_key: dict[str, int] = {}
    for target, index in exact.items() if any_case and others else ():
        by_key[name_key(target)] = -1 if name_key(target) in by_key else index
    for text in others:
        found[text] = by_number.get(plain_number(text), by_key.get(name_key(text), -1))
    return {text: position for text, position in found.items() if position >= 0}


def plain_number(text: str) -> str:
    """A whole number that went through a float on its way here, without the point."""
    return text[:-2] if re.fullmatch(r"-?\d+\.0", text) else text


def as_names(names: str | Iterable[Label] | None) -> list[str]:
    return [] if names is None else [str(name) for name in split_names(names)]


def split_names(items: str | Iterable[Label]) -> list[Label]:
    if isinstance(items, str):
        try:
            cells = next(csv.reader([items.strip()], skipinitialspace=True))
        except csv.Error as error:
            raise ValueError(f"{shown(items)} is not one line of names between commas") from error
        return [cell.strip() for cell in cells if cell.strip()]
    if not isinstance(items, Iterable):
        raise ValueError(f"a list of names is needed, not {items!r}")
    return list(items)


def as_amounts(text: str, flag: str) -> dict[str, float]:
    return _entries(text, flag, as_amount)


def as_amounts_or_columns(text: str, flag: str) -> dict[str, float | str]:
    def read(entry: str) -> float | str:
        with suppress(ValueError):
            return as_amount(entry)
        return entry.strip()

    return _entries(text, flag, read)


def _entries(text: str, flag: str, read: Callable[[str], Entry]) -> dict[str, Entry]:
    """ "a=1,b=20%", quoted as in CSV where a label has a comma."""
    pairs = [pair.rpartition("=") for pair in as_names(text)]
    refuse_repeats(f"action in {flag},", (label.strip() for label, _, _ in pairs))
    with suppress(ValueError, ZeroDivisionError):
        if all(label and entry for label, _, entry in pairs):
            return {label.strip(): read(entry) for label, _, entry in pairs}
    raise ValueError(f'{flag} takes a number for each action, as in "a=0.2,b=0.1", not {text!r}')


def as_amount(text: str) -> float:
    return float(Fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1))


PADDING = " \t\n\0\xa0\u200b\u202f\u3000\ufeff"
# How a missing number is written, in lower case. Exported SQL reads these too.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "--", "—", "?", ".")
NUMBER_WORDS = dict.fromkeys((*MISSING, "-nan", "+nan"), float("nan")) | {"true": 1.0, "false": 0.0}
YES_NO = {"yes": 1.0, "no": 0.0}


def tidy_text(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip(PADDING))


def shown(value: object) -> str:
    """Quoted, escaped and short."""
    return repr(value[:60] + "..." if isinstance(value, str) and len(value) > 63 else value)


def listed(items: Sequence[object], limit: int = 5, *, quote: bool = True) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(shown if quote else str, items[:limit])) + more if items else "none"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table as indented lines. Control codes in a cell would steer the terminal."""
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
