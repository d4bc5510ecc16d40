"""Ridge regression from sums of squares: the one solver of agents, evaluators and learners."""

from itertools import pairwise
from typing import Self

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotri, dtrtri, dtrtrs

from reweigh._support.compiling import compiled
from reweigh._support.validation import require_cells

_LANES = 64  # rows solved side by side
_TILE = 208  # rows summed side by side. At a power of two, their columns would clash in the cache


class Ridge:
    """Bayesian linear models on one design, one for each group of rows, such as each action.

    `add` and `merge` change the sums, and `solve` brings all that is read from them up to date.
    With LL' the precision and r the moments, a row x has the mean (L⁻¹x)·(L⁻¹r). L is triangular,
    so the first k terms of that sum are the model on the first k columns alone.

    Args:
        penalty: The coefficients' prior precision for noise of variance 1, as a matrix or as its
            diagonal. A column whose penalty is 0, such as a constant, is free.
        groups: The number of models.
    """

    def __init__(self, penalty: np.ndarray, groups: int = 1) -> None:
        width = len(penalty)
        require_cells(2 * groups * width, width, "the reward models")
        self.grams, self.moments = np.zeros((groups, width, width)), np.zeros((groups, width))
        self.squares = np.zeros(groups)  # of the targets
        self._roots, self._rotated = np.zeros(self.grams.shape), np.zeros(self.moments.shape)
        self._prior = np.zeros(width)
        self.penalise(penalty)

    def penalise(self, penalty: np.ndarray) -> Self:
        """Keep the sums, and take another penalty."""
        self.penalty = np.diag(penalty) if penalty.ndim == 1 else penalty
        self._stale = np.ones(len(self.grams), dtype=bool)
        return self

    def add(
        self,
        design: np.ndarray,
        targets: np.ndarray,
        groups: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        discount: float = 1.0,
    ) -> Self:
        """Each row multiplies the weights of those before it by `discount`. The penalty stays."""
        if discount < 1:
            for sums in (self.grams, self.moments, self.squares):
                sums *= discount ** len(design)
            self._stale[:] = True
            decay = discount ** np.arange(len(design))[::-1]
            weights = decay if weights is None else weights * decay
        if weights is not None:
            roots = np.sqrt(weights)
            design, targets = design * roots[:, None], targets * roots
        for group, own in [(0, None)] if groups is None else _rows_by_group(groups):
            rows, values = (a if own is None else a.take(own, axis=0) for a in (design, targets))
            self.grams[group] += rows.T @ rows
            self.moments[group] += values @ rows
            self.squares[group] += values @ values
            self._stale[group] = True
        return self

    def add_narrow(self, design: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> Self:
        """As `add`, in a loop of our own. That is quicker for up to a few dozen columns."""
        _accumulate(design, targets, groups, self.grams, self.moments, self.squares, self._stale)
        return self

    def merge(self, other: "Ridge") -> Self:
        """Add the rows that another has seen."""
        self.grams += other.grams
        self.moments += other.moments
        self.squares += other.squares
        self._stale[:] = True
        return self

    def pooled(self, penalty: np.ndarray) -> "Ridge":
        """One model of the rows of all the groups."""
        pooled = Ridge(penalty)
        pooled.grams[0], pooled.moments[0] = self.grams.sum(axis=0), self.moments.sum(axis=0)
        pooled.squares[0] = self.squares.sum()
        return pooled

    def of_residuals(self, coefficients: np.ndarray, penalty: np.ndarray) -> "Ridge":
        """Models of what `coefficients` leave, on as many of the first columns as `penalty` has."""
        width, rest = len(penalty), Ridge(penalty, len(self.grams))
        rest.grams[:] = self.grams[:, :width, :width]
        rest.moments[:] = self.moments[:, :width] - self.grams[:, :width] @ coefficients
        rest.squares[:] = (
            self.squares - (2 * self.moments - coefficients @ self.grams) @ coefficients
        )
        return rest

    def solve(self, prior: np.ndarray | None = None) -> Self:
        """The coefficients shrink towards `prior`, and `forecast` is of departures from it."""
        moments = self.moments if prior is None else self.moments - self.grams @ prior
        if self._stale.all():  # as is usual, and then nothing need be copied
            _roots(np.add(self.grams, self.penalty, out=self._roots))
        elif self._stale.any():
            self._roots[self._stale] = _roots(
                np.add(self.grams[self._stale], self.penalty, order="C")
            )
        self._rotated, self._stale[:] = self._triangular(moments, transposed=False), False
        self._prior[:] = 0 if prior is None else prior
        return self

    def departures(self) -> np.ndarray:
        """The coefficients less the prior: shape (groups, width)."""
        return self._triangular(self._rotated, transposed=True)

    def coefficients(self) -> np.ndarray:
        return self._prior + self.departures()

    def forecast(self, design: np.ndarray, widths: list[int]) -> np.ndarray:
        """The means and the leverages of the models on so many of the first columns.

        The shape is (2, widths, rows, groups). A leverage is the mean's posterior variance for
        noise of variance 1. No digit of either depends on the other rows that are asked about.
        """
        out = np.empty((2, len(widths), len(design), len(self.grams)))
        _substitute(self._roots, self._rotated, design, np.array(widths), out)
        return out

    def own_means(self, design: np.ndarray, groups: np.ndarray, widths: list[int]) -> np.ndarray:
        """The means of `forecast` in each row's own group, at far less cost: (widths, rows)."""
        means = np.empty((len(widths), len(design)))
        kept = np.arange(len(self.penalty))[:, None] < widths
        for group, own in _rows_by_group(groups):
            coefficients = dtrtrs(self._roots[group].T, self._rotated[group, :, None] * kept)[0]
            means[:, own] = (design[own, : len(kept)] @ coefficients).T
        return means

    def leverage(self, directions: np.ndarray) -> float:
        """The variance of Σ directions[group] · coefficients[group], for noise of variance 1."""
        solved = self._triangular(directions, transposed=False)
        return float(np.vdot(solved, solved))

    def variances(self) -> np.ndarray:
        """Each coefficient's posterior variance, for noise of variance 1: (groups, width)."""
        return np.array([dpotri(root.T)[0].diagonal() for root in self._roots])

    def covariance_root(self) -> np.ndarray:
        """R, where RR' is the first group's posterior covariance for noise of variance 1."""
        return dtrtri(self._roots[0].T)[0]

    def residual_squares(self) -> np.ndarray:
        """Each group's weighted sum of squared residuals."""
        fitted = self.coefficients()
        explained = np.vecdot(fitted, 2 * self.moments - np.vecdot(self.grams, fitted[:, None]))
        return self.squares - explained

    def _triangular(self, vectors: np.ndarray, transposed: bool) -> np.ndarray:
        """L⁻¹ times each group's vector, or the transpose of that matrix times it."""
        if len(vectors) > 10 * len(self.penalty):  # a call for each would cost more than its work
            roots = self._roots.mT if transposed else self._roots
            return np.linalg.solve(roots, vectors[:, :, None])[:, :, 0]
        solved = np.zeros(vectors.shape)
        for group in np.nonzero(vectors.any(axis=1))[0].tolist():
            solved[group] = dtrtrs(self._roots[group].T, vectors[group], 0, not transposed)[0]
        return solved


def _rows_by_group(groups: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each group that has rows, with those in order."""
    counts = np.bincount(groups)
    # Narrow integers are sorted in linear time.
    order = groups.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")
    spans = enumerate(pairwise([0, *counts.cumsum().tolist()]))
    return [(group, order[start:stop]) for group, (start, stop) in spans if start < stop]


def _roots(precisions: np.ndarray) -> np.ndarray:
    """Their Cholesky factors, in their place."""
    # Rounding in large sums of collinear features could otherwise outweigh the penalty.
    np.einsum("gii->gi", precisions)[...] *= 1 + 1e-11
    for precision in precisions:
        if dpotrf(precision.T, overwrite_a=True)[1]:
            raise ValueError("the features are too large for a linear model: rescale them")
    return precisions


@compiled(fastmath={"reassoc", "contract"})
def _accumulate(
    design: np.ndarray,
    targets: np.ndarray,
    groups: np.ndarray,
    grams: np.ndarray,
    moments: np.ndarray,
    squares: np.ndarray,
    stale: np.ndarray,
) -> None:
    """A group's rows wait until they fill a tile, whose columns are then multiplied in pairs."""
    width = design.shape[1]
    waiting, counts = np.empty((len(grams), _TILE), np.uint32), np.zeros(len(grams), np.uint32)
    tile, products = np.empty((width + 1, _TILE)), np.empty((width + 1, width + 1))

    def add_waiting(group: np.intp) -> None:
        count, counts[group], stale[group] = int(counts[group]), 0, True
        for lane in range(count):
            row = waiting[group, lane]
            tile[width, lane] = targets[row]
            for i in range(width):
                tile[i, lane] = design[row, i]
        for i in range(width + 1):
            for j in range(0, i + 1, 2):  # two at a time share their loads
                k, first, second = min(j + 1, i), 0.0, 0.0
                for lane in range(count):
                    first += tile[i, lane] * tile[j, lane]
                    second += tile[i, lane] * tile[k, lane]
                products[i, j], products[i, k] = first, second
        squares[group] += products[width, width]
        for i in range(width):
            moments[group, i] += products[width, i]
            for j in range(width):
                grams[group, i, j] += products[max(i, j), min(i, j)]

    for row in range(len(design)):
        own = np.uint64(groups[row])
        waiting[own, counts[own]] = row
        counts[own] += 1
        if counts[own] == _TILE:
            add_waiting(groups[row])
    for group in np.flatnonzero(counts):
        add_waiting(group)


@compiled(fastmath={"contract"}, error_model="numpy")
def _substitute(
    roots: np.ndarray, rotated: np.ndarray, design: np.ndarray, widths: np.ndarray, out: np.ndarray
) -> None:
    """Forward substitution, in which every sum keeps its order however many rows there are."""
    for start in range(0, len(design), _LANES):
        columns = design[start : start + _LANES, : widths[-1]].T.copy()
        count = columns.shape[1]
        solved, rest = np.empty_like(columns), np.empty(count)
        for group in range(len(roots)):
            means, leverages, part = np.zeros(count), np.zeros(count), 0
            for i in range(widths[-1]):
                line = roots[group, i]
                for row in range(count):
                    rest[row] = columns[i, row]
                for j in range(0, i - 3, 4):
                    a, b, c, d = line[j], line[j + 1], line[j + 2], line[j + 3]
                    for row in range(count):
                        rest[row] = (
                            rest[row]
                            - a * solved[j, row]
                            - b * solved[j + 1, row]
                            - c * solved[j + 2, row]
                            - d * solved[j + 3, row]
                        )
                for j in range(i - i % 4, i):
                    for row in range(count):
                        rest[row] -= line[j] * solved[j, row]
                for row in range(count):
                    solved[i, row] = term = rest[row] / line[i]
                    means[row] += term * rotated[group, i]
                    leverages[row] += term * term
                while part < len(widths) and widths[part] == i + 1:
                    for row in range(count):
                        out[0, part, start + row, group] = means[row]
                        out[1, part, start + row, group] = leverages[row]
                    part += 1


def least_squares_blend(gram: np.ndarray) -> np.ndarray:
    """Minimise b·gram·b over distributions b, where `gram` holds the products of their errors.

    Adding 1 to every entry changes nothing there, and makes the solution proportional to that of
    a non-negative least squares problem.
    """
    from scipy.optimize import nnls

    gram = gram / max(gram.diagonal().min(), 1e-12)
    root = np.linalg.cholesky(gram + 1 + 1e-8 * np.diag(1 + gram.diagonal()))
    blend = nnls(root.T, np.linalg.solve(root, np.ones(len(gram))))[0]
    return blend / blend.sum()
