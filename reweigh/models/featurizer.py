"""From raw contexts to what learners work on: a narrow, finite matrix, and wide, sparse tokens.

A column is encoded by one `Feature`, or by several, as a date is by one for each of its parts. A
new kind is a subclass, which `Featurizer.fit` and `Featurizer.from_state` choose.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import listed
from reweigh._support.validation import require_cells
from reweigh.data.columns import Columns, Contexts, is_one_row, select_columns, with_whole_lists
from reweigh.data.kinds import (
    BOTH,
    CATEGORY,
    CODE,
    DATE,
    LIST,
    MAX_LEVELS,
    NUMBER,
    TEXT,
    Kinds,
    kinds_of,
)
from reweigh.models.features import (
    UNKNOWN,
    CategoryFeature,
    Feature,
    NumberFeature,
    Texts,
    as_levels,
    cell_text,
)
from reweigh.models.token_features import (
    TREND,
    TYPES,
    CodeFeature,
    DateFeature,
    Limits,
    ListFeature,
    TextFeature,
    TokenFeature,
)
from reweigh.models.tokens import Tokens, Vocabulary, with_marks

_FEWEST_NEW, _NEW_SHARE = 3, 0.05
_USUAL_LIMITS = Limits()


class Featurizer:
    """The columns of its features, side by side."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self.features = tuple(features)
        self.feature_names = tuple(dict.fromkeys(each.name for each in features if each.is_read))
        self._places = {name: place for place, name in enumerate(self.feature_names)}
        # For each encoded column: its feature, and what it tests for (None for a number).
        self.origins: list[tuple[Feature, str | None]] = []
        self._spans: list[tuple[Feature, int, int]] = []  # its columns, which any flag follows
        for feature in features:
            start, tests = len(self.origins), feature.tests
            self._spans.append((feature, start, start + len(tests)))
            self.origins += [(feature, t) for t in [*tests, *["missing"] * feature.flag_missing]]
        self.names = tuple(feature.label(test) for feature, test in self.origins) or ("constant",)
        self._keeps_numbers = bool(features) and all(
            isinstance(each, NumberFeature) and not each.flag_missing for each in features
        )
        self._wide = [
            each for each in features if isinstance(each, TokenFeature) and each.vocabulary
        ]
        self._has_lists = any(isinstance(each, ListFeature) for each in features)

    @classmethod
    def fit(
        cls, columns: Columns, stated: Kinds | None = None, limits: Limits = _USUAL_LIMITS
    ) -> Self:
        """Each column is of its `stated` kind, or else of the one that it looks like.

        With None there are no tokens: each column is a number or a category, as it is held.
        """
        features: list[Feature] = []
        kinds = {} if stated is None else kinds_of(columns, stated)
        for name, values in zip(columns.names, columns.matrix.T, strict=True):
            texts = columns.categories.get(name)
            if name in kinds:
                first, _, second = kinds[name].partition(BOTH)
                features += _fitted(name, first, values, texts, limits)
                features += _besides(name, second, values, texts, limits) if second else ()
            elif texts is None:
                features.append(NumberFeature.fit(name, values))
            else:
                features.append(CategoryFeature.fit(name, values, texts))
        return cls(features)

    @classmethod
    def of(cls, levels: Mapping[str, Sequence[str] | None]) -> Self:
        """For columns whose levels are stated. With None it is a number, which may be NaN."""
        return cls(
            [
                NumberFeature(name, math.nan) if own is None else CategoryFeature(name, own)
                for name, own in levels.items()
            ]
        )

    def padded(self, names: Sequence[str]) -> "Featurizer":
        """One that takes an array with all these columns, and encodes the new ones as nothing."""
        places = {name: place for place, name in enumerate(names)}
        blanks = [CategoryFeature(name, ()) for name in names if name not in self._places]
        features = sorted([*self.features, *blanks], key=lambda f: places.get(f.name, len(names)))
        return Featurizer(features)

    def showing(self, tokens: Sequence[int] | np.ndarray) -> "Featurizer":
        """With a 0/1 column for each of these tokens, by their places in the wide part."""
        features, start = [*self.features], 0
        for place, feature in enumerate(features):
            if isinstance(feature, TokenFeature):
                stop = start + len(feature.vocabulary)
                own = sorted(int(token) - start for token in tokens if start <= token < stop)
                features[place], start = replace(feature, shown=own), stop
        return Featurizer(features)

    def commonest(self, most: int = MAX_LEVELS) -> np.ndarray:
        """So many of each feature's tokens, for where no rewards may choose them.

        A column that is read both ways has its dense columns already.
        """
        owners, is_whole, _ = self.vocabulary
        kinds = self.kinds
        is_single = np.array([BOTH not in kinds.get(f.name, "") for f in self.features], dtype=bool)
        whole = np.flatnonzero(is_whole & is_single[owners])
        return whole[np.arange(len(whole)) - owners[whole].searchsorted(owners[whole]) < most]

    def narrowed(self) -> "Featurizer":
        """With the same dense part, and without the words that are not in that."""
        return Featurizer(
            [f.narrowed() if isinstance(f, TokenFeature) else f for f in self.features]
        )

    @property
    def kinds(self) -> dict[str, str]:
        """What each of its raw columns is taken for."""
        kinds: dict[str, dict[str, None]] = {name: {} for name in self.feature_names}
        for feature in self.features:
            kinds.get(feature.name, {})[feature.kind] = None
        return {name: BOTH.join(own) for name, own in kinds.items()}

    @property
    def used(self) -> set[str]:
        """The raw columns that it makes anything of."""
        return {feature.name for feature, _ in self.origins} | {each.name for each in self._wide}

    @property
    def times(self) -> set[str]:
        """The log's own time, if it has that, which is none of the log's features."""
        return {f.name for f in self.features if isinstance(f, DateFeature) and f.is_own}

    @property
    def categories(self) -> dict[str, CategoryFeature]:
        """With the levels of its codes, but for those that are numbers too."""
        numbers = {each.name for each in self.features if isinstance(each, NumberFeature)}
        plain = (f.category if isinstance(f, CodeFeature) else f for f in self.features)
        return {
            f.name: f for f in plain if isinstance(f, CategoryFeature) and f.name not in numbers
        }

    @property
    def shown(self) -> list[int]:
        """The places in the wide part of the tokens that have a dense column."""
        starts = accumulate((len(each.vocabulary) for each in self._wide), initial=0)
        return [start + at for start, f in zip(starts, self._wide, strict=False) for at in f.shown]

    @property
    def has_tokens(self) -> bool:
        return bool(self._wide)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """A token's owner is its feature's place in `features`."""
        owners = [self.features.index(each) for each in self._wide]
        return Vocabulary(
            np.repeat(owners, [len(each.vocabulary) for each in self._wide]).astype(int),
            np.concatenate([np.empty(0, bool), *(each.is_whole for each in self._wide)]),
            [token for each in self._wide for token in each.vocabulary],
        )

    def select(self, contexts: Contexts) -> Columns:
        """Its raw columns, in its order: from a frame by name, and from an array by position."""
        if self._has_lists and isinstance(contexts, Mapping) and is_one_row(contexts):
            contexts = with_whole_lists(contexts, self._places, is_sure=True)
        return select_columns(self.feature_names, contexts)

    def transform(self, contexts: Contexts) -> np.ndarray:
        columns = self.select(contexts)
        matrix, texts = columns.matrix, columns.categories
        if self._keeps_numbers and not texts and np.isfinite(matrix).all():
            return matrix
        require_cells(len(matrix), len(self.names), "the encoded contexts", "Use fewer features.")
        encoded = np.zeros((len(matrix), len(self.names)))
        if len(matrix) == 1:
            row, cells = encoded[0], dict(zip(self.feature_names, matrix[0].tolist(), strict=True))
            for feature, start, stop in self._spans:
                name = feature.name
                absent = feature.encode_one(cells.get(name, 0.0), texts.get(name), row, start)
                if feature.flag_missing:
                    row[stop] = absent
            return encoded
        for feature, start, stop in self._spans:
            missing = feature.encode(*self._column(feature, columns), encoded[:, start:stop])
            if feature.flag_missing:
                encoded[:, stop] = missing
        return encoded

    def tokens(self, contexts: Contexts) -> Tokens | None:
        """The wide part, if there is one."""
        if not self._wide:
            return None
        from scipy.sparse import block_diag, hstack

        columns = self.select(contexts)
        rows, parts = zip(*(f.factors(*self._column(f, columns)) for f in self._wide), strict=True)
        if len(rows) == 1:
            return Tokens(rows[0], parts[0], self.vocabulary)
        return Tokens(hstack(rows, "csr"), block_diag(parts, "csr"), self.vocabulary)

    def marked(self, contexts: Contexts) -> np.ndarray:
        """The dense part, with columns that differ where the wide part does."""
        return with_marks(self.transform(contexts), self.tokens(contexts))

    def describe_split(self, column: int, threshold: float) -> tuple[str, str]:
        """In the user's terms, the rows with `encoded[:, column] <= threshold`, and the others."""
        feature, test = self.origins[column]
        return feature.sides(test, threshold)

    def state(self) -> list[Document]:
        return [feature.state() for feature in self.features]

    @classmethod
    def from_state(cls, state: Sequence[Document]) -> Self:
        return cls([*map(_restored, state)])

    def _column(self, feature: Feature, columns: Columns) -> tuple[np.ndarray, Texts]:
        if not feature.is_read:
            return np.zeros(len(columns)), None
        return columns.matrix[:, self._places[feature.name]], columns.categories.get(feature.name)


def _fitted(
    name: str, kind: str, values: np.ndarray, texts: Texts, limits: Limits
) -> Iterator[Feature]:
    if kind == NUMBER:
        yield NumberFeature.fit(name, values, texts)
    elif kind == CATEGORY and len(np.unique(values[~np.isnan(values)])) <= MAX_LEVELS:
        yield CategoryFeature.fit(name, *as_levels(values, texts))
    elif kind in (CATEGORY, CODE):
        yield CodeFeature.fit(name, values, texts, limits, prefixed=kind == CODE)
    elif kind in (TEXT, LIST):
        yield (TextFeature if kind == TEXT else ListFeature).fit(name, values, texts, limits)
    else:
        yield from DateFeature.fit(name, values, texts, kind.partition(":")[2] or None)


def _besides(
    name: str, kind: str, values: np.ndarray, texts: Texts, limits: Limits
) -> Iterator[Feature]:
    """A column's second reading. The first has the flag, and a number is its own trend."""
    if kind == DATE:
        parts = DateFeature.fit(name, values, texts, None)
        yield from (
            replace(p, flag_missing=False, is_doubtful=True) for p in parts if p.part != TREND
        )
    else:
        wide = (CodeFeature if kind == CODE else TextFeature).fit(name, values, texts, limits)
        yield replace(wide, flag_missing=False)


def _restored(state: Document) -> Feature:
    plain = NumberFeature if state["levels"] is None else CategoryFeature
    own = TYPES[state["type"]] if "type" in state else plain
    return own(**{each.name: state[each.name] for each in fields(own) if each.name in state})


class NewValues:
    """Counts the categories that a featurizer does not know, to warn when they are many."""

    def __init__(self, featurizer: Featurizer) -> None:
        self._featurizer = Featurizer(
            [each for each in featurizer.features if each.name not in featurizer.times]
        )
        self._features = [each for each in featurizer.categories.values() if each.levels]
        self._present, self._new = Counter[str](), Counter[str]()
        self._examples: dict[str, list[str]] = {}

    def add(self, contexts: Contexts) -> Self:
        columns = self._featurizer.select(contexts)
        for feature in self._features:
            name, texts = feature.name, columns.categories.get(feature.name)
            values = columns.matrix[:, columns.names.index(name)]
            present = values[~np.isnan(values)]
            new = present[feature.indices(present, texts) == UNKNOWN]
            self._present[name] += len(present)
            self._new[name] += len(new)
            if not self._examples.get(name):
                self._examples[name] = [cell_text(value, texts) for value in np.unique(new)[:3]]
        return self

    def merge(self, later: Self) -> None:
        self._present.update(later._present)
        self._new.update(later._new)
        self._examples = later._examples | {name: e for name, e in self._examples.items() if e}

    def warnings(self, subject: str = "policy") -> list[str]:
        """Where they are clearly more than the rounds that were learned from led one to expect."""
        found = []
        for feature in self._features:
            new, present = self._new[feature.name], self._present[feature.name]
            usual = feature.unmatched
            if usual is None:  # with the most levels, any number of rarer ones may have been seen
                usual = 0.9 * (len(feature.levels) >= MAX_LEVELS)
            chance = 3 * math.sqrt(present * usual * (1 - usual))
            if new >= max(_FEWEST_NEW, (usual + _NEW_SHARE) * present + chance):
                found.append(
                    f"{new / present:.0%} of the values in column {feature.name!r} are new to the "
                    f"{subject}, such as {listed(self._examples[feature.name])}. It knows "
                    f"{listed(feature.levels, 3)}, and treats all others alike. Check that "
                    "they are spelled as in the log that it learned from, or learn it again."
                )
        return found
