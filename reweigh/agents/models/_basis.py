"""From raw contexts to a constant, standardised features, and Gaussian bumps on past contexts.

A raw row has two cells a feature: its number, or NaN; and a code, which is 0 beside a number, -1
for a missing value, and a hash for text. So a row means the same whenever it was read.
"""

import zlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import block_diag

from reweigh._support.compiling import compiled
from reweigh.data.columns import Columns
from reweigh.models.featurizer import level_key

_LEVELS, _CENTRES = 128, 128  # at most; the first is over all features
_CLIP = 5.0  # standard deviations
_BANDWIDTH = 0.7  # of the mean squared distance between two contexts
_PENALTIES = 0.3, 1.0, 0.2  # the noise's variance over that of the constant, the line and the curve
_JITTER = 1e-4


def raw_rows(columns: Columns) -> np.ndarray:
    numbers = np.array(columns.matrix, dtype=np.float64)
    codes = -1.0 * np.isnan(numbers)
    for name, levels in columns.categories.items():
        at = columns.names.index(name)
        present = np.flatnonzero(codes[:, at] == 0)
        used, inverse = np.unique(numbers[present, at].astype(int), return_inverse=True)
        keys = (str(level_key(levels[level])).encode(errors="replace") for level in used)
        codes[present, at] = np.array([1 + zlib.crc32(key) for key in keys])[inverse]
        numbers[:, at] = np.nan
    return np.hstack([numbers, codes])


@dataclass(frozen=True)
class KernelBasis:
    """Input i is raw cell `cell[i]`, or where `code[i]` is not 0, whether that cell holds it."""

    cell: np.ndarray
    code: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    stretch: np.ndarray  # of each input, within the kernel
    points: np.ndarray  # the bumps' centres, as standardised inputs

    @classmethod
    def fit(cls, rows: np.ndarray) -> Self:
        width = rows.shape[1] // 2
        cell, code = np.arange(width), np.zeros(width)
        if (coded := np.nonzero(rows[:, width:]))[0].size:
            # A code has 33 bits at most, so this number names the pair exactly.
            keys = coded[1] * 2.0**34 + rows[:, width:][coded] + 1
            keys, counts = np.unique(keys, return_counts=True)
            common = np.argsort(-counts, kind="stable")[: min(_LEVELS, (counts > 1).sum())]
            feature, level = np.divmod(keys[np.sort(common)], 2.0**34)
            cell, code = np.r_[cell, width + feature.astype(int)], np.r_[code, level - 1]
        inputs = np.ma.masked_invalid(_inputs(rows, cell, code))
        size = np.abs(inputs).max(axis=0).filled(1)  # so that no square overflows
        inputs = inputs / np.where(size > 0, size, 1)
        spread = inputs.std(axis=0).filled(0)
        kept = spread > 1e-12
        centre, scale = (inputs.mean(axis=0).filled(0) * size)[kept], (spread * size)[kept]
        basis = cls(cell[kept], code[kept], centre, scale, np.empty(0), np.empty((0, 0)))
        spaced = rows[np.linspace(0, len(rows) - 1, min(len(rows), 8 * _CENTRES)).astype(int)]
        points = basis._standardised(spaced)
        firsts = np.sort(np.unique(points, axis=0, return_index=True)[1])
        firsts = firsts if kept.any() else firsts[:0]
        chosen = np.linspace(0, len(firsts) - 1, min(len(firsts), _CENTRES)).astype(int)
        points = points[firsts[chosen]]
        return replace(basis, points=points)._stretched(np.ones(len(scale)))

    @property
    def widths(self) -> list[int]:
        """The columns of the constant, the linear and the whole model."""
        return [1, 1 + len(self.cell), 1 + len(self.cell) + len(self.points)]

    def design(self, rows: np.ndarray) -> np.ndarray:
        return self._expanded(self._standardised(rows))

    def penalty(self) -> np.ndarray:
        """That of a Gaussian process, as far as the bumps can express it (Nyström's method)."""
        bumps = self._expanded(self.points)[:, self.widths[1] :]
        parts = np.eye(1), np.eye(self.widths[1] - 1), bumps + _JITTER * np.eye(len(bumps))
        return block_diag(*(each * part for each, part in zip(_PENALTIES, parts, strict=True)))

    def focused(self, coefficients: np.ndarray) -> Self:
        """With each input stretched by how much the differences between actions turn on it."""
        if not len(self.points):
            return self
        _, linear, _ = self.widths
        weighted = self._expanded(self.points)[:, None, linear:] * coefficients[:, linear:]
        pulls = weighted @ self.points - weighted.sum(axis=2)[..., None] * self.points[:, None]
        slopes = 2 * pulls * self.stretch**2 + coefficients[:, 1:linear] / np.sqrt(linear - 1)
        relevance = np.sqrt(slopes.var(axis=1).mean(axis=0))
        return self._stretched(np.sqrt(relevance / max(relevance.mean(), 1e-9) + 0.05))

    def unknown_share(self, rows: np.ndarray) -> np.ndarray:
        """For each feature, the share of rows with a text that no input stands for."""
        width = rows.shape[1] // 2
        unknown = rows[:, width:] > 0
        for cell, code in zip(self.cell[self.code > 0], self.code[self.code > 0], strict=True):
            unknown[:, cell - width] &= rows[:, cell] != code
        return unknown.mean(axis=0)

    def _stretched(self, weights: np.ndarray) -> Self:
        return replace(self, stretch=weights / np.sqrt(2 * _BANDWIDTH * (weights @ weights) or 1))

    def _standardised(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            inputs = (_inputs(rows, self.cell, self.code) - self.centre) / self.scale
        return np.where(np.isnan(inputs), 0, inputs.clip(-_CLIP, _CLIP))

    def _line(self, inputs: np.ndarray) -> np.ndarray:
        return inputs / np.sqrt(len(self.cell) or 1)

    def _expanded(self, inputs: np.ndarray) -> np.ndarray:
        design = np.ones((len(inputs), self.widths[2]))
        design[:, 1 : self.widths[1]] = self._line(inputs)
        near = _nearness(inputs * self.stretch, (self.points * self.stretch).T.copy())
        design[:, self.widths[1] :] = np.exp(near, out=near)
        return design


def _inputs(rows: np.ndarray, cell: np.ndarray, code: np.ndarray) -> np.ndarray:
    cells = rows[:, cell]
    return np.where(code == 0, cells, cells == code)


@compiled()
def _nearness(inputs: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Minus the squared distance from each row of `inputs` to each column of `points`."""
    out = np.zeros((len(inputs), points.shape[1]))
    for row in range(len(inputs)):
        for column in range(len(points)):
            value = inputs[row, column]
            for point in range(points.shape[1]):
                out[row, point] -= (value - points[column, point]) ** 2
    return out
