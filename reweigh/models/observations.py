"""A Gymnasium Dict observation as named columns, and as the vector that `flatten` makes of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from reweigh.data.columns import Columns, Contexts, default_names, part_names
from reweigh.data.rounds import Header, Rounds
from reweigh.models.featurizer import Featurizer

if TYPE_CHECKING:
    from gymnasium import Space

Categories = Mapping[str, Sequence[str] | None]


def named_after(header: Header, space: "Space") -> Header:
    """With a Dict's own names and categories, unless the env has stated others."""
    from gymnasium import spaces

    unnamed = header.feature_names == default_names(len(header.feature_names))
    if not (unnamed and isinstance(space, spaces.Dict)):
        return header
    names, levels = zip(*space_columns(space), strict=True)
    if len(set(names)) < len(names):
        return header
    categories = {name: own for name, own in zip(names, levels, strict=True) if own}
    return replace(
        header,
        feature_names=names,
        categories=categories,
        named_contexts=bool(categories),
        one_hot_by_position=bool(categories),
    )


def as_logged(header: Header, played: Rounds) -> Rounds:
    """Rounds whose contexts are flat vectors, with the columns of `header`."""
    if not header.one_hot_by_position:
        return played
    return played._replace(contexts=from_one_hot(played.contexts, header).matrix)


def from_one_hot(flat: np.ndarray, header: Header) -> Columns:
    matrix, start = np.empty((len(flat), len(header.feature_names))), 0
    for column, name in zip(matrix.T, header.feature_names, strict=True):
        if levels := header.categories.get(name):
            column[:] = flat[:, start : start + len(levels)].argmax(axis=1)
        else:
            column[:] = flat[:, start]
        start += len(levels or [name])
    return Columns(matrix, header.feature_names, header.categories)


def one_hot(contexts: Contexts, names: Sequence[str], categories: Categories) -> np.ndarray:
    return Featurizer.of({name: categories.get(name) for name in names}).transform(contexts)


def space_columns(space: "Space", name: str = "") -> Iterator[tuple[str, tuple[str, ...] | None]]:
    """Each column's name and its levels, which are None for a number and empty for a text."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from space_columns(part, f"{name}.{key}" if name else str(key))
    elif isinstance(space, spaces.Text | spaces.Sequence):
        yield name or ("text" if isinstance(space, spaces.Text) else "items"), ()
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        for own, start, count in zip(
            part_names(name, len(counts)), np.ravel(space.start), counts, strict=True
        ):
            yield own, tuple(map(str, range(start, start + count)))
    else:
        yield from ((own, None) for own in part_names(name, spaces.flatdim(space)))
