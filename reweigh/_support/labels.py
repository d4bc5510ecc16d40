"""Action labels, categories and column names, and when two of them are the same."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np

Label = str | int | float | bool


def label_text(value: object) -> str:
    """What labels are compared by, so that 1, 1.0 and "1" from different files are one label."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def name_key(name: str) -> str:
    """What column names are compared by: "Item Id " and "item_id" are one name."""
    return "_".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").casefold().split())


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
    return np.array(labels, dtype=object if mixed else None)
