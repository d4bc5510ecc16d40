"""Bases: fixed expansions of the encoded features, which the reward models are built on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

_CACHED = 2**16  # numbers that are expanded at a time
_REACH = 5.0  # standard deviations past which a linear feature is held constant
_PIECES = 6  # of an additive model's curve in one feature
_JITTER = 1e-4  # keeps a kernel's matrix invertible where centres nearly coincide


def centre_and_spread(features: np.ndarray, least: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation, which is 0 below `least` of its largest value.

    Missing values are passed over, and no square overflows.
    """
    present = np.isfinite(features)
    count, values = np.maximum(present.sum(axis=0), 1), np.where(present, features, 0)
    size = np.abs(values).max(axis=0)
    size = np.where(size > 0, size, 1)
    values /= size
    centre = values.sum(axis=0) / count
    spread = np.sqrt((np.where(present, values - centre, 0) ** 2).sum(axis=0) / count)
    return centre * size, np.where(spread > least, spread, 0) * size


def median(values: np.ndarray) -> float:
    """Of numbers with no gaps. numpy's own selects three of them, which is several times slower."""
    ranked = np.partition(values, half := len(values) // 2)
    return float(ranked[half] if len(values) % 2 else (ranked[:half].max() + ranked[half]) / 2)


class Scaling(NamedTuple):
    """Standard scores of the columns that vary. One wild value is held at `reach`."""

    column: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    reach: float = _REACH

    @classmethod
    def fit(cls, features: np.ndarray, reach: float = _REACH) -> "Scaling":
        centre, spread = centre_and_spread(features, 1e-12)  # less than that is rounding
        varying = np.flatnonzero(spread)
        return cls(varying, centre[varying], spread[varying], reach)

    def scores(self, features: np.ndarray) -> np.ndarray:
        """A missing value stays missing."""
        scores = features.take(self.column, axis=1)
        with np.errstate(over="ignore"):
            scores -= self.centre
            scores /= self.scale
        return scores.clip(-self.reach, self.reach, out=scores)


def nystrom_penalty(kernel: np.ndarray) -> np.ndarray:
    """Given a kernel between its centres, the ridge penalty that is that kernel's own norm."""
    return kernel + _JITTER * np.eye(len(kernel))


@dataclass(frozen=True)
class Basis:
    """Ramps in single features and, given `centres`, a Matérn 3/2 kernel on those ramps.

    Ramp i climbs from `-height[i] / 2` to `height[i] / 2` as feature `column[i]` goes from
    `start[i]` to `stop[i]`.
    """

    column: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    height: np.ndarray
    centres: np.ndarray | None = None

    @property
    def width(self) -> int:
        return len(self.column if self.centres is None else self.centres)

    def expand(self, features: np.ndarray, dtype: type = np.float64) -> np.ndarray:
        expanded: np.ndarray = np.empty((len(features), self.width), dtype=dtype)
        size = max(64, _CACHED // max(self.width, len(self.column), 1))
        for first in range(0, len(features), size):
            ramps = (
                features[first : first + size].take(self.column, axis=1).astype(float, copy=False)
            )
            np.minimum(np.maximum(ramps, self.start, out=ramps), self.stop, out=ramps)
            ramps -= self.start
            ramps /= self.stop - self.start
            ramps -= 0.5
            ramps *= self.height
            if self.centres is not None:
                ramps = _matern(ramps.astype(dtype, copy=False), *self._kernel[dtype])
            expanded[first : first + size] = ramps
        return expanded

    @cached_property
    def _kernel(self) -> dict[type, tuple[np.ndarray, np.ndarray]]:
        """What each row needs of the centres, in each precision."""
        return {
            dtype: _prepared(np.asarray(self.centres, dtype)) for dtype in (np.float32, np.float64)
        }


NO_RAMPS = Basis(np.empty(0, dtype=np.int64), np.empty(0), np.empty(0), np.empty(0))


def side_by_side(*parts: Basis) -> Basis:
    columns = zip(*((p.column, p.start, p.stop, p.height) for p in parts), strict=True)
    return Basis(*map(np.concatenate, columns))


@dataclass(frozen=True)
class Joined:
    """A matrix as tables side by side, each with the row of it that every row of the matrix has."""

    parts: list[tuple[np.ndarray, np.ndarray]]

    def __len__(self) -> int:
        return len(self.parts[0][1])

    @cached_property
    def whole(self) -> np.ndarray:
        return np.hstack([table.take(rows, axis=0) for table, rows in self.parts])

    def take(self, kept: np.ndarray) -> np.ndarray:
        return Joined([(table, rows[kept]) for table, rows in self.parts]).whole

    def times(self, ramps: Basis, weights: np.ndarray) -> np.ndarray:
        """`ramps.expand(self.whole) @ weights`, with each table's rows expanded only once."""
        total, column = np.zeros((len(self), weights.shape[1])), ramps.column
        for table, rows in self.parts:
            if (own := (column >= 0) & (column < table.shape[1]) & weights.any(axis=1)).any():
                some = Basis(column[own], ramps.start[own], ramps.stop[own], ramps.height[own])
                total += (some.expand(table) @ weights[own]).take(rows, axis=0)
            column = column - table.shape[1]
        return total


def matern(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return _matern(points, *_prepared(centres))


def _prepared(centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return -2 * centres.T, (centres**2).sum(axis=1)


def _matern(points: np.ndarray, doubled: np.ndarray, squares: np.ndarray) -> np.ndarray:
    distance = points @ doubled
    distance += (points**2).sum(axis=1)[:, None]
    distance += squares
    np.sqrt(distance.clip(0.0, 900.0, out=distance), out=distance)
    decay = np.negative(distance)
    distance += 1
    return np.multiply(distance, np.exp(decay, out=decay), out=distance)


def varying_columns(features: np.ndarray) -> np.ndarray:
    """The columns that are not constant, those that most often leave their median first."""
    columns = map(np.ascontiguousarray, features.T)
    departures = np.array([np.count_nonzero(values != median(values)) for values in columns])
    return np.argsort(-departures, kind="stable")[: np.count_nonzero(departures)]


def linear_basis(features: np.ndarray, columns: np.ndarray) -> Basis:
    """The standardised features."""
    start, stop = np.array([_central_range(features[:, j].copy()) for j in columns]).T
    return Basis(columns, start, stop, np.full(len(columns), 2 * _REACH))


def with_plain_flags(linear: Basis, features: np.ndarray) -> Basis:
    """Leave two-valued columns at 0 and 1. Standardised, a rare flag would escape a penalty."""
    flag = two_valued(features)[linear.column]
    low, high = features.min(axis=0)[linear.column], features.max(axis=0)[linear.column]
    return replace(
        linear,
        start=np.where(flag, 2 * low - high, linear.start),
        stop=np.where(flag, high, linear.stop),
        height=np.where(flag, 2.0, linear.height),
    )


def two_valued(features: np.ndarray) -> np.ndarray:
    """Which columns hold nothing between their least and their greatest values."""
    return ((features == features.min(axis=0)) | (features == features.max(axis=0))).all(axis=0)


def _central_range(values: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(np.sort(values), [0.001, 0.999], method="nearest")
    if low < high:  # one wild value would otherwise flatten all the rest
        values = np.clip(values, low, high)
    centre, spread = map(float, centre_and_spread(values))
    return centre - _REACH * spread, max(centre + _REACH * spread, np.nextafter(centre, np.inf))


def additive_basis(features: np.ndarray, columns: np.ndarray, max_width: int) -> Basis:
    """A piecewise linear curve in each feature, bent at its quantiles."""
    knots = [np.empty(0)]
    for pieces in range(_PIECES, 0, -1):
        knots = [_knots(features[:, j], pieces) for j in columns]
        if sum(len(each) - 1 for each in knots) <= max_width:
            break
    column = np.repeat(columns, [len(each) - 1 for each in knots])
    start = np.concatenate([each[:-1] for each in knots])
    stop = np.concatenate([each[1:] for each in knots])
    return Basis(column, start, stop, np.ones(len(column)))


def _knots(values: np.ndarray, pieces: int) -> np.ndarray:
    distinct = np.unique(values := np.sort(values))  # quantiles are then found sooner too
    if len(distinct) <= pieces + 1:
        return distinct
    knots = np.unique(np.quantile(values, np.linspace(0, 1, pieces + 1)))
    if len(knots) <= pieces // 2:  # one value fills most rows: spread the knots over the others
        knots = np.unique(np.quantile(distinct, np.linspace(0, 1, pieces // 2 + 1)))
    return knots


def relevance(additive: Basis, coefficients: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """For each column, the standard deviation of its curves in a fitted additive model."""
    ramps = additive.expand(sample)
    ramps -= ramps.mean(axis=0)
    firsts = np.flatnonzero(np.diff(additive.column, prepend=-1))
    curves = zip(np.split(ramps, firsts[1:], 1), np.split(coefficients, firsts[1:]), strict=True)
    return np.array([np.linalg.norm(own @ weights) for own, weights in curves]) + 1e-9


def stretched(basis: Basis, spreads: np.ndarray, sample: np.ndarray) -> Basis:
    """Rescale each column's ramps to a standard deviation in proportion to `spreads`.

    A column that hardly varies in `sample` is given less, or its rare values would swamp the rest.
    """
    _, own = np.unique(basis.column, return_inverse=True)
    variance = np.bincount(own, basis.expand(sample).var(axis=0))
    floor = 0.05 * np.median(variance) + 1e-12
    scale = spreads / np.sqrt(np.mean(spreads**2) * np.maximum(variance, floor))
    return replace(basis, height=basis.height * scale[own])


def kernel_basis(ramps: Basis, sample: np.ndarray) -> Basis:
    """A kernel centred on the rows of `sample`, about as wide as they are apart."""
    points = ramps.expand(sample)
    shrink = np.sqrt(3 / max(points.var(axis=0).sum(), 1e-24))
    centres = (points * shrink).astype(np.float32)
    return replace(ramps, height=ramps.height * shrink, centres=centres)
