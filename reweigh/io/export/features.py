"""The featurizer in a graph: from raw columns to the dense matrix and the tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce, singledispatch

import numpy as np

from reweigh.data import dates, words
from reweigh.data.kinds import NUMBER
from reweigh.io.export.alphabet import Alphabet
from reweigh.io.export.cells import (
    SpelledColumn,
    as_text,
    days_of_year,
    seconds_from_numbers,
    text_columns,
)
from reweigh.io.export.characters import prefix_keys
from reweigh.io.export.sparse import SparseTensor, TokenTensors
from reweigh.io.export.tensors import Tensor, arange, concatenate, tensor, where
from reweigh.models import token_features as parts_of
from reweigh.models.features import CategoryFeature, Feature, NumberFeature, level_key
from reweigh.models.featurizer import Featurizer
from reweigh.models.token_features import (
    CodeFeature,
    DateFeature,
    ListFeature,
    TextFeature,
    TokenFeature,
)
from reweigh.models.tokens import marking

_LONGEST_GRAM = max(*words.SPACED_GRAMS, *words.UNSPACED_GRAMS)


def column_types(featurizer: Featurizer) -> dict[str, np.dtype]:
    """Numbers or text. A category with no levels only holds a place in an array of numbers."""
    unused = {f.name for f in featurizer.features if _is_placeholder(f)}
    return {
        name: np.dtype(float if kind.startswith(NUMBER) or name in unused else object)
        for name, kind in featurizer.kinds.items()
    }


def _is_placeholder(feature: Feature) -> bool:
    return isinstance(feature, CategoryFeature) and not (feature.levels or feature.flag_missing)


class EncodedColumns:
    """What a featurizer makes of these raw columns, which have so many rows."""

    def __init__(self, featurizer: Featurizer, raw: Mapping[str, Tensor], count: Tensor) -> None:
        self.featurizer, self.raw, self.count = featurizer, raw, count

    @cached_property
    def texts(self) -> dict[str, SpelledColumn]:
        features = [
            f
            for f in self._others
            if f.is_read and not (isinstance(f, DateFeature) and f.is_doubtful)
        ]
        columns = {f.name: self.raw[f.name] for f in features}
        columns |= {n: as_text(c, n) for n, c in columns.items() if c.dtype != object}
        in_parts = any(isinstance(f, TextFeature) or f.kind == parts_of.CODE for f in features)
        alphabet = Alphabet((text for f in features for text in _sought(f)), in_parts)
        return text_columns(columns, alphabet)

    @cached_property
    def dense(self) -> Tensor:
        """As `Featurizer.transform`. The numbers are encoded together, which takes fewer steps."""
        numbers = [f for f in self.featurizer.features if isinstance(f, NumberFeature)]
        blocks = [tensor(0.0).broadcast(self.count, 1)]
        places: dict[int, Sequence[int]] = {}  # of each feature's columns and its flag, in those
        if numbers:
            values = concatenate([self.raw[f.name][:, None] for f in numbers], 1)
            values = values.unless(values.apply("IsInf", dtype=bool), "a number is infinite")
            fills = np.array([f.fill for f in numbers])
            blocks += [where(values.is_nan(), fills, values), values.is_nan()]
            for at, number in enumerate(numbers, 1):
                places[id(number)] = [at] * len(number.tests) + [at + len(numbers)]
        start = 1 + 2 * len(numbers)
        for feature in self._others:
            if width := len(feature.tests) + feature.flag_missing:
                blocks += _columns(feature, self)
                blocks += [_missing(feature, self)[:, None]] if feature.flag_missing else []
                places[id(feature)] = range(start, start := start + width)
        order = [
            place
            for f in self.featurizer.features
            for place in places.get(id(f), ())[: len(f.tests) + f.flag_missing]
        ]
        return concatenate(blocks, 1)[:, order or [0]]

    @cached_property
    def tokens(self) -> TokenTensors | None:
        wide = [f for f in self._others if isinstance(f, TokenFeature) and f.vocabulary]
        return reduce(TokenTensors.beside, [_tokens(f, self) for f in wide]) if wide else None

    @property
    def marked(self) -> Tensor:
        if self.tokens is None:
            return self.dense
        marks = self.tokens.times(tensor(marking(self.tokens.width))).astype(np.float32)
        return concatenate([self.dense, marks], 1)

    @property
    def _others(self) -> list[Feature]:
        features = self.featurizer.features
        return [f for f in features if not (isinstance(f, NumberFeature) or _is_placeholder(f))]


def _sought(feature: Feature) -> list[str]:
    """The texts that its cells are compared with."""
    own = feature.levels if isinstance(feature, CategoryFeature) else ()
    own = feature.vocabulary if isinstance(feature, TokenFeature) else own
    return [*own, *map(str, map(level_key, own))]


@singledispatch
def _columns(feature: Feature, table: EncodedColumns) -> list[Tensor]:
    """Its dense columns but the flag, in any number of blocks."""
    raise ValueError(f"column {feature.name!r} is of the kind {feature.kind}, which ONNX lacks")


@_columns.register
def _category_columns(feature: CategoryFeature, table: EncodedColumns) -> list[Tensor]:
    column = table.texts[feature.name]
    level, _ = column.levels(feature.levels)
    return [level[column.rows][:, None].equals(np.arange(len(feature.levels)))]


@_columns.register
def _shown_columns(feature: TokenFeature, table: EncodedColumns) -> list[Tensor]:
    return [_tokens(feature, table).flags(feature.shown)] if feature.shown else []


@_columns.register
def _date_columns(feature: DateFeature, table: EncodedColumns) -> list[Tensor]:
    numbers, missing = _date_part(feature, table)
    own = [] if feature.part == parts_of.MISSING else [where(missing, feature.fill, numbers)]
    return [*_shown_columns(feature, table), *(each[:, None] for each in own)]


def _missing(feature: Feature, table: EncodedColumns) -> Tensor:
    if isinstance(feature, DateFeature):
        return _date_part(feature, table)[1]
    column = table.texts[feature.name]
    if isinstance(feature, CategoryFeature):
        return column.levels(feature.levels)[1][column.rows]
    return column.is_blank[column.rows]


@singledispatch
def _tokens(feature: TokenFeature, table: EncodedColumns) -> TokenTensors:
    """As its `factors`."""
    raise ValueError(f"column {feature.name!r} is of the kind {feature.kind}, which ONNX lacks")


@_tokens.register
def _text_tokens(feature: TextFeature, table: EncodedColumns) -> TokenTensors:
    """A stretch of a word between its spaces is a token of it, if it is any word's token."""
    column = table.texts[feature.name]
    found, cells = column.words()
    _, firsts, inverse = found.keys.astype(int).unique()
    own, steps = found.take(firsts), np.arange(_LONGEST_GRAM)
    ahead = own.numbers[(own.index[:, None] + steps).at_most(own.index.size() - 1)]
    long = (own.lengths > _LONGEST_GRAM).nonzero()
    keys = concatenate([prefix_keys(ahead, _LONGEST_GRAM).ravel(), own.keys[long]])
    word = concatenate([own.cell[:, None].broadcast(1, _LONGEST_GRAM).ravel(), long])
    tokens = own.places(keys, _numbered(feature.vocabulary))
    parts = SparseTensor.listing(word, tokens, firsts.size())
    weights = tensor(feature.weights.astype(float))
    squares = parts.weighted(weights[parts.column] * weights[parts.column]).row_sums()
    rows = SparseTensor.listing(cells, inverse, column.own.size())
    norms = rows.weighted(squares[rows.column]).row_sums().apply("Sqrt").at_least(1e-9)
    rows, parts = replace(rows, value=rows.value / norms[rows.row]), parts.merged()
    return TokenTensors(
        rows.take(column.rows), parts.weighted(weights[parts.column]), len(feature.vocabulary)
    )


@_tokens.register
def _list_tokens(feature: ListFeature, table: EncodedColumns) -> TokenTensors:
    column = table.texts[feature.name]
    cells, items = column.items(_numbered(feature.vocabulary), feature.spaced)
    parts = SparseTensor.listing(cells, items, column.own.size()).merged().signs()
    return TokenTensors(SparseTensor.one_a_row(column.rows), parts, len(feature.vocabulary))


@_tokens.register
def _code_tokens(feature: CodeFeature, table: EncodedColumns) -> TokenTensors:
    column, count = table.texts[feature.name], feature.n_levels
    parts = SparseTensor.one_a_row(column.levels(feature.category.levels)[0])
    if feature.digits is not None:
        keys = prefix_keys(column.prefixes(feature.digits), words.LONGEST_PREFIX).ravel()
        found = column.cells.tidy.places(keys, _numbered(feature.vocabulary[count:], count))
        cells = arange(keys.size()) // words.LONGEST_PREFIX
        prefixes = SparseTensor.listing(cells, found, parts.height)
        prefixes = replace(prefixes, value=prefixes.value * parts_of.PREFIX_WEIGHT)
        parts = SparseTensor.sum_of([parts, prefixes]).merged()
    return TokenTensors(SparseTensor.one_a_row(column.rows), parts, len(feature.vocabulary))


@_tokens.register
def _date_tokens(feature: DateFeature, table: EncodedColumns) -> TokenTensors:
    (numbers, missing), width = _date_part(feature, table), len(feature.vocabulary)
    levels = numbers.astype(int) // (31 if feature.part == parts_of.DAY_OF_YEAR else 1)
    rows = SparseTensor.one_a_row(where(missing, -1, levels))
    return TokenTensors(rows, SparseTensor.one_a_row(arange(width)), width)


def _date_part(feature: DateFeature, table: EncodedColumns) -> tuple[Tensor, Tensor]:
    """As its `numbers`, and which rows are missing."""
    if feature.is_doubtful:
        seconds, missing = seconds_from_numbers(table.raw[feature.name])
    elif feature.held is None:
        column = table.texts[feature.name]
        seconds, missing = (each[column.rows] for each in column.seconds(feature.slips))
    else:
        seconds, missing = (tensor(x).broadcast(table.count) for x in (int(feature.held), False))
    numbers = {
        parts_of.HOUR: seconds // dates.HOUR % 24,
        parts_of.WEEKDAY: (seconds // dates.DAY + 3) % 7,
        parts_of.DAY_OF_YEAR: days_of_year(seconds),
    }.get(feature.part, (seconds // feature.step).astype(float).clip(*feature.bounds))
    return numbers.astype(float), missing


def _numbered(tokens: Sequence[str], start: int = 0) -> dict[str, int]:
    return {token: place for place, token in enumerate(tokens, start)}
