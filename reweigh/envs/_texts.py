"""Observations that hold text or lists, of which Gymnasium's `flatten` would make character codes.

Such an observation is a row of cells: a text, a list in JSON or a category's name as a `str`, a
number as a float, and a missing number as None.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from gymnasium import Space, spaces

from reweigh._support.labels import Label, label_text, refuse_repeats
from reweigh._support.validation import refuse_rows
from reweigh.data.columns import Columns, Contexts, list_text, select_columns
from reweigh.data.log import BanditLog, columns_of
from reweigh.envs._layout import Layout
from reweigh.models.observations import space_columns
from reweigh.policy.adapt import Chooser


def holds_text(space: Space) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return any(map(holds_text, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Text | spaces.Sequence)


def text_space(texts: Sequence[str]) -> spaces.Text:
    """The least one that has these, and the empty text."""
    characters = frozenset("".join(texts) or " ")
    return spaces.Text(max(map(len, [*texts, " "])), min_length=0, charset=characters)


class TextLayout(Layout):
    """Every agent is shown named columns. In the header, a text column has no levels yet."""

    def __init__(self, labels: Sequence[Label], space: Space) -> None:
        names, levels = zip(*space_columns(space), strict=True)
        refuse_repeats("observation's column", names)
        super().__init__(labels, names)
        categories = {name: own for name, own in zip(names, levels, strict=True) if own is not None}
        self.header = replace(self.header, categories=categories, named_contexts=True)
        self.space = space

    def row(self, space: Space, observation: object) -> np.ndarray:
        return np.fromiter(_cells(space, observation), object, len(self.names))

    def rows(self, contexts: Contexts) -> np.ndarray:
        """From its columns in any form."""
        rows = np.asarray(select_columns(self.names, contexts)).astype(object)
        rows[rows != rows] = None
        for name, cells in zip(self.names, rows.T, strict=True):
            if name in self.header.categories:
                cells[:] = ["" if cell is None else label_text(cell) for cell in cells]
        return rows

    def rows_of(self, log: BanditLog) -> np.ndarray:
        return self.rows(columns_of(log))

    def observation(self, row: np.ndarray) -> object:
        """The inverse of `row`."""
        return _observation(self.space, iter(row))

    def as_sampled(self, rows: np.ndarray) -> np.ndarray | dict[str, np.ndarray]:
        """The only column of a plain space, or else each by its name."""
        types = {name: int if own else object for name, own in self.header.categories.items()}
        pairs = zip(self.names, rows.T, strict=True)
        columns = {name: cells.astype(types.get(name, float)) for name, cells in pairs}
        is_plain = isinstance(self.space, spaces.Text | spaces.Sequence)
        return columns[self.names[0]] if is_plain else columns

    def named_for(self, chooser: Chooser, observations: np.ndarray) -> Columns:
        codes: dict[str, dict[str, int]] = {name: {} for name in self.header.categories}
        matrix = coded(observations, self.names, codes)
        refuse_rows(np.isinf(matrix).any(axis=1), lambda _: "the env showed an infinite context")
        return Columns(matrix, self.names, {name: tuple(own) for name, own in codes.items()})


def coded(rows: np.ndarray, names: Sequence[str], codes: dict[str, dict[str, int]]) -> np.ndarray:
    """As `Columns.matrix`. A new text is added to its column's `codes`."""
    matrix = np.empty(rows.shape)
    for name, cells, column in zip(names, rows.T, matrix.T, strict=True):
        own = codes.get(name)
        column[:] = cells if own is None else [own.setdefault(cell, len(own)) for cell in cells]
    return matrix


def _cells(space: Space, shown: object) -> Iterator[str | float | None]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _cells(part, shown[key])  # type: ignore[index]
    elif isinstance(space, spaces.Text):
        yield "" if shown is None else str(shown)
    elif isinstance(space, spaces.Sequence):
        yield list_text(shown)  # type: ignore[arg-type]
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        yield from map(label_text, np.ravel(shown).tolist())  # type: ignore[call-overload]
    else:
        numbers = np.ravel(np.array(shown, dtype=float)).tolist()
        yield from (number if number == number else None for number in numbers)


def _observation(space: Space, cells: Iterator[str | float | None]) -> object:
    if isinstance(space, spaces.Dict):
        return {key: _observation(part, cells) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_observation(part, cells) for part in space)
    if isinstance(space, spaces.Text):
        return next(cells)
    if isinstance(space, spaces.Sequence):
        items = json.loads(str(next(cells)) or "[]")
        return tuple(_observation(space.feature_space, iter([item])) for item in items)
    numbers = np.fromiter(cells, object, int(np.prod(space.shape or ()))).astype(float)
    return numbers.astype(space.dtype).reshape(space.shape or ())[()]
