"""Rows on which to try a graph. A policy holds none, so they are made from what it tests for."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from functools import singledispatch

import numpy as np

from reweigh._support.labels import Label
from reweigh.data import dates
from reweigh.data.candidates import Candidates, Catalogue, feature_columns
from reweigh.data.columns import Columns
from reweigh.io.export.interface import Interface
from reweigh.models.basis import Basis
from reweigh.models.features import CategoryFeature, Feature, NumberFeature
from reweigh.models.featurizer import Featurizer
from reweigh.models.fitted import BranchingTrees, LevelTrees
from reweigh.models.token_features import CodeFeature, DateFeature, ListFeature, TextFeature
from reweigh.policy.scorers import LinearPolicy
from reweigh.policy.tree import Split

_MISSING, _RESPELLED, _PLACES, _MOST_TOKENS = 0.05, 0.2, 5, 12
_UNSEEN = "never seen", "Ünbekannt", "未知", "0", "-7", "q9"
_SPELLINGS = (
    *(str.upper, str.lower, str.title, " {}\t".format, "0{}".format, "{}.0".format),
    lambda text: unicodedata.normalize("NFD", text),
)


class Probes:
    """Known and unseen levels and tokens, numbers on and around each threshold, and blanks."""

    def __init__(self, interface: Interface, rng: np.random.Generator) -> None:
        self._interface, self._policy, self._rng = interface, interface.policy, rng
        self._landmarks = defaultdict[int, list[float]](list)
        for column, values in _landmarks([self._policy.rule, self._policy.support]):
            self._landmarks[column] += filter(np.isfinite, values)

    def contexts(self, count: int) -> Columns:
        columns = self._columns(self._policy.featurizer.contexts, 0, count)
        if page := self._policy.page:
            columns[page.name] = _chosen(page.levels, count, self._rng)
        return feature_columns(columns, count)

    def offers(self, count: int) -> Candidates | None:
        """Each round's own, of known and new actions, if the graph takes candidates."""
        interface, featurizer = self._interface, self._policy.featurizer
        if interface.candidates is None or featurizer.actions is None:
            return None
        new: Sequence[Label] = {"O": _UNSEEN, "b": ()}.get(interface.label_type.kind, range(-9, -3))
        own = [*featurizer.known[:100], *self._policy.action_labels[:100], *new]
        own = [x for x in own if interface.label_type.kind == "O" or not isinstance(x, str)]
        labels = tuple(dict.fromkeys(interface.typed(own).tolist()))
        actions = self._rng.random((count, len(labels))).argsort(axis=1)[:, :_PLACES]
        start = len(featurizer.contexts.names)
        features = feature_columns(
            self._columns(featurizer.actions, start, actions.size), actions.size
        )
        rows = np.arange(actions.size).reshape(actions.shape)
        return Candidates(Catalogue(labels, actions.ravel(), features), rows)

    def mask(self, count: int, size: int) -> np.ndarray:
        mask = self._rng.random((count, size)) < self._rng.random((count, 1)) ** 0.5
        mask[np.arange(count), self._rng.integers(size, size=count)] = True
        return mask

    def _columns(self, featurizer: Featurizer, start: int, count: int) -> dict[str, np.ndarray]:
        """`start` is where its columns are in the rows that the models take."""
        columns, rng = dict[str, np.ndarray](), self._rng
        places = {
            id(f): start + at for at, (f, test) in enumerate(featurizer.origins) if test is None
        }
        for feature in featurizer.features:
            if not feature.is_read or (isinstance(feature, DateFeature) and feature.is_doubtful):
                continue
            name, earlier = feature.name, columns.get(feature.name)
            cells = _cells(feature, self._landmarks[places.get(id(feature), -1)], count, rng)
            if earlier is not None and earlier.dtype == float:  # a number that is a code too
                cells = np.array([float(c) if c.isdecimal() else np.nan for c in cells])
                earlier = earlier.round(3)
            columns[name] = (
                cells if earlier is None else np.where(rng.random(count) < 0.6, cells, earlier)
            )
        for name, cells in columns.items():
            if name in self._policy.weighed_costs.names:
                columns[name] = np.nan_to_num(cells)
            else:
                cells[rng.random(count) < _MISSING] = None
        return columns


def _landmarks(part: object) -> Iterator[tuple[int, Sequence[float]]]:
    """The values at which any part of a policy starts to treat an encoded column otherwise."""
    if isinstance(part, Basis):
        yield from zip(part.column, zip(part.start, part.stop, strict=True), strict=True)
    elif isinstance(part, LevelTrees | BranchingTrees):
        splits = part.child > 0 if isinstance(part, BranchingTrees) else part.column >= 0
        yield from zip(part.column[splits], part.threshold[splits][:, None], strict=True)
    elif isinstance(part, LinearPolicy):
        yield from ((column, (-2 * size, 2 * size)) for column, size in enumerate(part.spreads))
    elif isinstance(part, Split):
        yield part.feature, [part.threshold]
    if is_dataclass(part) or isinstance(part, dict | list | tuple):
        inner = vars(part) if is_dataclass(part) else part
        for each in inner.values() if isinstance(inner, dict) else inner:
            yield from _landmarks(each)


def _chosen(texts: Sequence[str], count: int, rng: np.random.Generator) -> np.ndarray:
    """The first most often."""
    return np.array(texts, object)[(len(texts) * rng.random(count) ** 2).astype(int)]


def _respelled(cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    for row in np.flatnonzero(rng.random(len(cells)) < _RESPELLED):
        cells[row] = _SPELLINGS[rng.integers(len(_SPELLINGS))](cells[row])
    return cells


def _groups(tokens: Sequence[str], count: int, rng: np.random.Generator) -> list[list[str]]:
    cells = _respelled(_chosen([*tokens, *_UNSEEN], count * _MOST_TOKENS, rng), rng)
    rows = cells.reshape(count, _MOST_TOKENS).tolist()
    return [
        row[:size] for row, size in zip(rows, rng.integers(1, _MOST_TOKENS, count), strict=True)
    ]


@singledispatch
def _cells(
    feature: Feature, landmarks: Sequence[float], count: int, rng: np.random.Generator
) -> np.ndarray:
    raise NotImplementedError


@_cells.register
def _numbers(
    feature: NumberFeature, landmarks: Sequence[float], count: int, rng: np.random.Generator
) -> np.ndarray:
    on, other = rng.choice([*landmarks, feature.fill], (2, count))
    between = on + rng.random(count) * (other - on)
    around = feature.fill + rng.normal(size=count) * 10 ** rng.uniform(-2, 2, count)
    sides = on + np.outer([1, -1], 1e-4 + 1e-9 * np.abs(on))
    return np.choose(
        rng.integers(7, size=count), [on, *sides, between, between.round(), around, on.round()]
    )


@_cells.register
def _levels(
    feature: CategoryFeature, landmarks: Sequence[float], count: int, rng: np.random.Generator
) -> np.ndarray:
    # An empty string cannot be a level in a graph, where it stands for a missing value.
    return _respelled(_chosen([*filter(None, feature.levels), *_UNSEEN[:2]], count, rng), rng)


@_cells.register
def _codes(
    feature: CodeFeature, landmarks: Sequence[float], count: int, rng: np.random.Generator
) -> np.ndarray:
    cells = _chosen([*feature.vocabulary, *_UNSEEN], count, rng)
    return _respelled(cells + _chosen(["", "", "7", "31"], count, rng), rng)


@_cells.register
def _texts(
    feature: TextFeature, landmarks: Sequence[float], count: int, rng: np.random.Generator
) -> np.ndarray:
    marks = _chosen([" ", "", ", ", "-", "\n"], count, rng)
    groups = _groups(feature.vocabulary, count, rng)
    return np.array([mark.join(group) for mark, group in zip(marks, groups, strict=True)], object)


@_cells.register
def _lists(
    feature: ListFeature, landmarks: Sequence[float], count: int, rng: np.random.Generator
) -> np.ndarray:
    marks = _chosen(["", "|", ", ", ";", " "], count, rng)
    groups = _groups(feature.vocabulary, count, rng)
    cells = (
        mark.join(filter(str.isalnum, group)) if mark else json.dumps(group)
        for mark, group in zip(marks, groups, strict=True)
    )
    return np.fromiter(cells, object)


@_cells.register
def _dates(
    feature: DateFeature, landmarks: Sequence[float], count: int, rng: np.random.Generator
) -> np.ndarray:
    low, high = np.multiply(feature.bounds, feature.step)
    spare = np.where(rng.random(count) < 0.8, dates.DAY, 400 * dates.DAY)
    moments = np.datetime_as_string(rng.uniform(low - spare, high + spare).astype("datetime64[s]"))
    forms = _chosen(["{}", "{}Z", "{:.10}", "{}.250+05:30", "{:.16}-08:00"], count, rng)
    return np.fromiter(map(str.format, forms, moments), object)
