"""Rows of many lengths in a graph: sparse matrices, and the tokens that are made of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from reweigh.io.export.tensors import Size, Tensor, arange, concatenate, tensor

COLUMNS = 2**32  # more than any matrix has


def runs(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For runs of these lengths, laid end to end: each entry's run, and its place within that."""
    ends, total = lengths.cumsum(), lengths.sum(0)
    owners = tensor(1).broadcast(ends.size()).totals(ends, total + 1).cumsum()[:total]
    return owners, arange(total) - (ends - lengths)[owners]


def entries_of(lengths: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The entries of the `chosen` runs: which choice each is of, and where it lies among all."""
    owners, offsets = runs(lengths[chosen])
    return owners, (lengths.cumsum() - lengths)[chosen][owners] + offsets


@dataclass(frozen=True, eq=False)
class SparseTensor:
    """A matrix as its entries, of which several in one place add up."""

    row: Tensor
    column: Tensor
    value: Tensor
    height: Size

    @classmethod
    def listing(cls, row: Tensor, column: Tensor, height: Size) -> Self:
        """With a 1 for each of these entries, unless its column is negative."""
        return cls(row, column, tensor(1.0).broadcast(row.size()), height).where(column >= 0)

    @classmethod
    def one_a_row(cls, column: Tensor) -> Self:
        return cls.listing(arange(column.size()), column, column.size())

    @classmethod
    def of(cls, dense: Tensor) -> Self:
        at, width = (~dense.ravel().equals(0)).nonzero(), dense.size(1)
        return cls(at // width, at % width, dense.ravel()[at], dense.size())

    @classmethod
    def sum_of(cls, parts: Sequence[Self]) -> Self:
        """`take` needs its entries in the order of the rows, as they are once it is `merged`."""
        rows, columns, values = zip(*((p.row, p.column, p.value) for p in parts), strict=True)
        return cls(concatenate(rows), concatenate(columns), concatenate(values), parts[-1].height)

    def where(self, kept: Tensor) -> Self:
        return replace(self, row=self.row[kept], column=self.column[kept], value=self.value[kept])

    def weighted(self, factors: Tensor) -> Self:
        """With one factor for each entry."""
        return replace(self, value=self.value * factors)

    def signs(self) -> Self:
        return replace(self, value=self.value.apply("Sign"))

    def merged(self) -> Self:
        """With one entry in a place, in order."""
        places, _, inverse = (self.row * COLUMNS + self.column).unique()
        values = self.value.totals(inverse, places.size())
        return replace(self, row=places // COLUMNS, column=places % COLUMNS, value=values)

    def leading(self, most: int) -> Self:
        """Only each row's first entries."""
        return self.where(runs(self._lengths)[1] < most)

    def take(self, rows: Tensor) -> Self:
        owners, at = entries_of(self._lengths, rows)
        return type(self)(owners, self.column[at], self.value[at], rows.size())

    def only(self, columns: Sequence[int] | np.ndarray) -> Self:
        moved = self.column.lookup({int(column): at for at, column in enumerate(columns)})
        return replace(self, column=moved).where(moved >= 0)

    def row_sums(self) -> Tensor:
        return self.value.totals(self.row, self.height)

    def __matmul__(self, other: Self) -> Self:
        partners = other.take(self.column)
        products = replace(partners, row=self.row[partners.row], height=self.height)
        return products.weighted(self.value[partners.row])

    def dot(self, other: Self) -> Tensor:
        """Of each row with the same row of the other."""
        both = self.sum_of([self, other])
        ours, theirs = (
            replace(both, value=concatenate([self.value * own, other.value * (1 - own)])).merged()
            for own in (1, 0)
        )
        return ours.weighted(theirs.value).row_sums()

    def times(self, weights: Tensor) -> Tensor:
        terms = weights[self.column] * self.value[:, None]
        return terms.totals(self.row, self.height, weights.size(1))

    def dense(self, width: int) -> Tensor:
        flat = self.value.totals(self.row * width + self.column, self.height * width)
        return flat.reshape(self.height, width)

    def flags(self, columns: Sequence[int] | np.ndarray) -> Tensor:
        return self.only(columns).dense(len(columns)).apply("Sign")

    @cached_property
    def _lengths(self) -> Tensor:
        return tensor(1).broadcast(self.row.size()).totals(self.row, self.height)


@dataclass(frozen=True, eq=False)
class TokenTensors:
    """As `Tokens`, the matrix `rows @ parts`."""

    rows: SparseTensor
    parts: SparseTensor
    width: int

    def beside(self, other: Self) -> Self:
        ours, theirs, start = self.parts, other.parts, self.parts.height
        rows = replace(other.rows, column=other.rows.column + start)
        parts = SparseTensor(
            theirs.row + start, theirs.column + self.width, theirs.value, start + theirs.height
        )
        return type(self)(
            SparseTensor.sum_of([self.rows, rows]),
            SparseTensor.sum_of([ours, parts]),
            self.width + other.width,
        )

    def times(self, weights: Tensor) -> Tensor:
        return self.rows.times(self.parts.times(weights))

    def flags(self, columns: Sequence[int] | np.ndarray) -> Tensor:
        return (self.rows @ self.parts.only(columns)).dense(len(columns)).apply("Sign")

    def product(self) -> SparseTensor:
        return (self.rows @ self.parts).merged()
