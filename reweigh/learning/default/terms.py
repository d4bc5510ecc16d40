"""The terms that a sparse model may use, and the screening that finds the promising ones.

A factor is a ramp in one feature: a slope, or a step up or down. A term is the product of two
factors, of which one may be the constant 1. So there are lines, steps, bumps, segments in two
features, and slopes that depend on another feature.
"""

from collections.abc import Iterator
from copy import copy
from functools import reduce
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from reweigh._support.compiling import compiled
from reweigh._support.sampling import spread_sample
from reweigh.learning.default.workers import check_time

ONE, LINE, SLOPE, STEP, BEND = range(5)  # the shapes of factors; lines and bends are never paired
CONSTANT, LINEAR, CURVE, SEGMENT, PRODUCT, MIXED = range(6)  # the kinds of terms
KINDS = 6
ROWS_AT_ONCE = 1024

_SAMPLE = 2048  # rows that give the terms' means and variances
_STEP_EDGES = np.arange(1, 16, 2) / 16
_BENDS = [(0, 1 / 16), (15 / 16, 1), (0, 0.25), (0.75, 1), (0, 0.5), (0.5, 1), (0.25, 0.75)]
_MAX_FACTORS = 12_000
_MAX_PAIRED = 128  # ramps
_PAIRING_WORK = 8 * _MAX_PAIRED**2  # outputs times pairs of ramps
_PER_PAIR = 3  # terms that one output may get on one pair of features, from one screening


class Terms(NamedTuple):
    """For each term, its two factors and the output that it adds to."""

    first: np.ndarray
    second: np.ndarray
    output: np.ndarray

    def take(self, kept: np.ndarray) -> "Terms":
        return Terms(*(part[kept] for part in self))


class Dictionary:
    """Factor i is `clip(gain[i] * input + offset[i], 0, 1) + shift[i]` on input `column[i]`.

    Factor 0 is the constant. A step down is the step up less 1, and is no factor of its own until
    it is paired.
    """

    def __init__(self, inputs: np.ndarray) -> None:
        """`inputs` has a row for each standardised feature, and a column for each context."""
        self.inputs = inputs
        plenty = len(inputs) * (len(_STEP_EDGES) + len(_BENDS)) <= _MAX_FACTORS
        spaced = inputs[:, :: -(-inputs.shape[1] // (8 * _SAMPLE))]
        ramps = [(0, 0.0, np.inf, ONE)]
        for column, (values, some) in enumerate(zip(inputs, spaced, strict=True)):
            ramps += [(column, *ramp) for ramp in _ramps(values, some, plenty)]
        columns, start, stop, shape = map(np.array, zip(*ramps, strict=True))
        self.ups = len(ramps)
        steps = np.flatnonzero(shape == STEP)
        self.ramp = np.r_[np.arange(self.ups), steps]
        self.column, self.shape = columns[self.ramp], shape[self.ramp]
        self.start, self.stop = start[self.ramp], stop[self.ramp]
        self.shift = np.r_[
            np.select([shape == ONE, shape == SLOPE], [1, -0.5]), -np.ones(len(steps))
        ]
        gain = 1 / (self.stop - self.start)
        self._factors = np.c_[gain, -self.start * gain, self.shift].astype(np.float32)
        self._probed = spread_sample(inputs.T, _SAMPLE)

    def on(self, other: Self) -> Self:
        """With the same factors, for the other's contexts."""
        moved = copy(self)
        moved.inputs, moved._probed = other.inputs, other._probed
        return moved

    def blocks(
        self,
        terms: Terms,
        contexts: np.ndarray,
        centre: np.ndarray | None = None,
        scales: np.ndarray | None = None,
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """The terms less `centre`, times their outputs' rows of `scales`, for runs of contexts."""
        centre = np.zeros(len(terms.first)) if centre is None else centre
        output = np.zeros_like(terms.output) if scales is None else terms.output
        for first in range(0, len(contexts), ROWS_AT_ONCE):
            check_time()
            rows = slice(first, first + ROWS_AT_ONCE)
            inputs = self.inputs.take(contexts[rows], axis=1)
            by = np.ones((1, inputs.shape[1])) if scales is None else scales[:, rows]
            values = np.empty((len(centre), inputs.shape[1]), np.float32)
            factors = self.column, self._factors, terms.first, terms.second
            _expand(inputs, *factors, centre, np.ascontiguousarray(by, np.float32), output, values)
            yield rows, values

    def moments(self, terms: Terms) -> tuple[np.ndarray, np.ndarray]:
        """Each term's mean and standard deviation; 0 and 1 for the constant."""
        values = self._sampled(terms)
        constant = terms.first == 0
        return values.mean(axis=1, dtype=float) * ~constant, np.where(
            constant, 1, _spread(values.var(axis=1))
        )

    def kinds(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        one, other = self.shape[first], self.shape[second]
        alone = (other == ONE) | (self.column[first] == self.column[second])
        tests = [one == ONE, one == LINE, alone, one != other, one == STEP]
        return np.select(tests, [CONSTANT, LINEAR, CURVE, MIXED, SEGMENT], PRODUCT)

    def screen(
        self, contexts: np.ndarray, pulls: np.ndarray, noise: np.ndarray, count: int
    ) -> tuple[Terms, np.ndarray]:
        """The terms most likely to matter, and how many terms of each kind they were picked from.

        `pulls` is the log-likelihood's slope in each output, for each of `contexts`, and `noise`
        the variance of each output's total.
        """
        pulls = ((pulls - pulls.mean(axis=1, keepdims=True)) / np.sqrt(noise)[:, None]).astype(
            np.float32
        )
        single = _alone(np.arange(self.ups))
        sums = reduce(
            np.add, (pulls[:, rows] @ values.T for rows, values in self.blocks(single, contexts))
        )
        squares = (sums / self.moments(single)[1]) ** 2
        paired = self._worth_pairing(squares)
        first, second, pair_squares = self._pairs(paired, contexts, pulls, sums)
        first, second = np.r_[single.first, first], np.r_[single.second, second]
        kinds = self.kinds(first, second)
        totals = np.bincount(kinds, minlength=KINDS) * len(pulls)
        odds = np.hstack([squares, pair_squares]) / 2 - np.float32(np.log(totals[kinds]))
        odds[:, 0] = -np.inf
        # A strong term drags up every pair that holds it, so single factors have their own places.
        found = [
            self._best(odds[:, part], first[part], second[part], count // 2, limit)
            for part, limit in (
                (slice(self.ups), 3 * _PER_PAIR),
                (slice(self.ups, None), _PER_PAIR),
            )
        ]
        totals[CONSTANT] = 0
        return Terms(*map(np.concatenate, zip(*found, strict=True))), totals

    def _worth_pairing(self, squares: np.ndarray) -> np.ndarray:
        """The slopes and steps of as many features as there is time for, the most telling first."""
        strength = np.zeros(len(self.inputs))
        np.maximum.at(strength, self.column[1 : self.ups], squares.max(axis=0)[1:])
        usable = np.isin(self.shape, (SLOPE, STEP))
        order = np.argsort(-strength, kind="stable")
        sizes = np.bincount(self.column[: self.ups], usable[: self.ups], len(order))[order]
        room = min(_MAX_PAIRED, np.sqrt(_PAIRING_WORK / len(squares)))
        return np.flatnonzero(usable & np.isin(self.column, order[np.cumsum(sizes) <= room]))

    def _pairs(
        self, paired: np.ndarray, contexts: np.ndarray, pulls: np.ndarray, sums: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every pair of these factors, and its squared z-score for each output."""
        ups, own = np.unique(self.ramp[paired], return_inverse=True)
        cross = np.zeros((len(pulls), len(ups), len(ups)), np.float32)
        for rows, values in self.blocks(_alone(ups), contexts):
            weighted = (values * pulls[:, None, rows]).reshape(-1, values.shape[1])
            cross += (weighted @ values.T).reshape(cross.shape)
        down = (paired >= self.ups).astype(np.float32)
        sums = sums[:, ups[own]]
        cross = cross[:, own][:, :, own] - down[:, None] * sums[:, None] - down * sums[:, :, None]
        values = self._sampled(_alone(paired))
        squared = values * values
        variance = (
            squared @ squared.T / values.shape[1] - (values @ values.T / values.shape[1]) ** 2
        )
        column, shape, start = self.column[paired], self.shape[paired], self.start[paired]
        bump = (shape == STEP) & (down > 0) & ((shape == STEP) & (down == 0))[:, None]
        bump &= start[:, None] < start
        bump |= np.diag(shape == SLOPE)
        i, j = np.nonzero((column[:, None] < column) | ((column[:, None] == column) & bump))
        return paired[i], paired[j], (cross[:, i, j] / _spread(variance[i, j])) ** 2

    def _best(
        self, odds: np.ndarray, first: np.ndarray, second: np.ndarray, count: int, limit: int
    ) -> Terms:
        """The `count` terms with the best odds, of which at most `limit` share their features."""
        flat = -odds.ravel()
        top = (
            np.argpartition(flat, 40 * count)[: 40 * count]
            if len(flat) > 40 * count
            else np.arange(len(flat))
        )
        top = top[np.argsort(flat[top], kind="stable")]
        output, term = np.divmod(top[np.isfinite(flat[top])], max(len(first), 1))
        found = Terms(first[term], second[term], output)
        width = len(self.inputs)
        group = (output * width + self.column[found.first]) * width + self.column[found.second]
        order = np.argsort(group, kind="stable")
        rank = np.arange(len(order)) - np.searchsorted(group[order], group[order])
        return found.take(np.sort(order[rank < limit])[:count])

    def _sampled(self, terms: Terms) -> np.ndarray:
        return np.hstack([values for _, values in self.blocks(terms, self._probed)])


def _alone(factors: np.ndarray) -> Terms:
    return Terms(factors, np.zeros_like(factors), np.zeros_like(factors))


def _spread(variance: np.ndarray) -> np.ndarray:
    """A term that is seldom on counts as more common, so that it must show a larger effect."""
    return np.sqrt(np.maximum(variance, 0) + 2e-3)


def _ramps(values: np.ndarray, some: np.ndarray, plenty: bool) -> list[tuple[float, float, int]]:
    """Where each ramp in one feature starts and stops, and its shape. `some` sets the quantiles."""
    low, high = float(values.min()), float(values.max())
    if low == high:
        return []
    if ((some == low) | (some == high)).all():
        return [(low, high, STEP), (low, high, LINE)]
    ranked = np.sort(some)

    def at(share: float) -> float:
        return float(ranked[round(share * (len(ranked) - 1))])

    edges = np.unique([*map(at, _STEP_EDGES)])
    ramps = [(low, high, LINE), (at(0.1), at(0.9), SLOPE)]
    if plenty:
        ramps += [(start, stop, STEP) for start, stop in pairwise(edges)]
        ramps += [(at(start), at(stop), BEND) for start, stop in _BENDS]
    return [ramp for ramp in dict.fromkeys(ramps) if ramp[1] - ramp[0] > 1e-5]


@compiled(nogil=True, fastmath=True)
def _expand(
    inputs: np.ndarray,
    column: np.ndarray,
    factors: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    centre: np.ndarray,
    scales: np.ndarray,
    output: np.ndarray,
    values: np.ndarray,
) -> None:
    zero, one = np.float32(0), np.float32(1)
    for term in range(len(first)):
        i, j, mean = first[term], second[term], np.float32(centre[term])
        gain, offset, shift = factors[i, 0], factors[i, 1], factors[i, 2]
        gain2, offset2, shift2 = factors[j, 0], factors[j, 1], factors[j, 2]
        x, x2, scale, out = inputs[column[i]], inputs[column[j]], scales[output[term]], values[term]
        for row in range(len(out)):
            factor = min(max(gain * x[row] + offset, zero), one) + shift
            factor2 = min(max(gain2 * x2[row] + offset2, zero), one) + shift2
            out[row] = (factor * factor2 - mean) * scale[row]
