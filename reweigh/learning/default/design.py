"""A basis, expanded at every context, and the passes over it that a ridge model's fit makes."""

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from reweigh._support.compiling import compiled
from reweigh.learning.default.losses import COMPETING, NO_CURVATURE, Loss, to_slopes
from reweigh.learning.default.workers import check_time
from reweigh.models.basis import Basis, matern, nystrom_penalty
from reweigh.models.fitted import BLOCK

MAX_ROTATED = 1024  # columns; past this the eigenvectors cost more than they save
_CACHED = 2**16  # numbers of the design that are used twice before the next are read
_LANES = 32  # numbers that a compiled loop takes at a time. It is slow on any that are left over


class Design:
    """The centred, decorrelated basis, with a last column of ones."""

    def __init__(self, basis: Basis, features: np.ndarray) -> None:
        sample = basis.expand(features[:: -(-len(features) // BLOCK)], np.float32)
        self.centre = sample.mean(axis=0, dtype=np.float64)
        self.rotation = _rotation(basis, sample - self.centre)
        self._matrix = np.zeros((len(features), self._held(basis.width + 1)), dtype=np.float32)
        for first in range(0, len(features), BLOCK):
            check_time()
            whole, rows = len(sample) == len(features), slice(first, first + BLOCK)
            block = sample if whole else basis.expand(features[rows], np.float32)
            block -= self.centre.astype(np.float32)
            self._matrix[rows, : basis.width] = self._stored(block)
            self._matrix[rows, basis.width] = 1

    def _held(self, width: int) -> int:
        return width

    def _stored(self, centred: np.ndarray) -> np.ndarray:
        return np.dot(centred, self.rotation.astype(np.float32))

    def variances(self) -> np.ndarray:
        return _mean_squares(self._matrix)

    def times(self, coefficients: np.ndarray, contexts: slice) -> np.ndarray:
        return self._matrix[contexts] @ coefficients.astype(np.float32)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Of each column times the `values`, which are for the first contexts."""
        return values.astype(np.float32) @ self._matrix[: len(values)]

    def loss(self, loss: Loss, count: int, coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        """That of the first `count` contexts, and its slope. Each action has a column of both."""
        coefficients, size = coefficients.astype(np.float32), max(256, _CACHED // len(coefficients))
        total, pull = 0.0, np.zeros_like(coefficients)
        for first in range(0, count, size):
            block = self._matrix[first : first + size]
            outputs = block @ coefficients
            total += to_slopes(outputs, np.arange(first, first + len(block)), loss, NO_CURVATURE)
            pull += block.T @ outputs
        return total, pull


class LongDesign(Design):
    """To rotate many rows costs more than a fit does, so this rotates coefficients and slopes."""

    def _held(self, width: int) -> int:
        return width + -width % _LANES

    def _stored(self, centred: np.ndarray) -> np.ndarray:
        return centred

    def variances(self) -> np.ndarray:
        """Those of a sample, plus what that misses of any column that is seldom on."""
        matrix = self._matrix[:, : len(self.centre)]
        sample = matrix[len(matrix) // BLOCK // 2 :: len(matrix) // BLOCK]
        missed = np.maximum(_mean_squares(matrix) - 2 * _mean_squares(sample), 0)
        seen = _mean_squares(super()._stored(sample))
        return np.append(seen + np.dot(missed, self.rotation**2), 1)

    def times(self, coefficients: np.ndarray, contexts: slice) -> np.ndarray:
        return super().times(self._for_matrix(coefficients), contexts)

    def sums(self, values: np.ndarray) -> np.ndarray:
        return self._rotated(super().sums(values))

    def loss(self, loss: Loss, count: int, coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        weights = np.ascontiguousarray(self._for_matrix(coefficients).T, np.float32)
        total, pull = _loss_and_slopes(self._matrix[:count], weights, loss)
        return total, self._rotated(pull.T)

    def _for_matrix(self, coefficients: np.ndarray) -> np.ndarray:
        padding = np.zeros((self._matrix.shape[1] - len(coefficients), coefficients.shape[1]))
        return np.vstack([np.dot(self.rotation, coefficients[:-1]), coefficients[-1], padding])

    def _rotated(self, sums: np.ndarray) -> np.ndarray:
        width = len(self.centre)
        return np.concatenate([np.dot(self.rotation.T, sums[:width]), sums[width : width + 1]])


def _mean_squares(matrix: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", matrix, matrix) / len(matrix)


def _rotation(basis: Basis, centred: np.ndarray) -> np.ndarray:
    """A matrix, or for a wide basis a number, that leaves rows of mean square length 1."""
    if basis.width > MAX_ROTATED:
        return np.asarray(1 / np.sqrt(max(centred.var(axis=0).sum(), 1e-12)))
    whiten = np.eye(basis.width)
    if basis.centres is not None:  # Nyström: the ridge penalty becomes the kernel's own norm
        centres = basis.centres.astype(float)
        root = cholesky(nystrom_penalty(matern(centres, centres)), lower=True)
        whiten = solve_triangular(root, whiten, lower=True).T
    variances, axes = np.linalg.eigh(whiten.T @ (centred.T @ centred / len(centred)) @ whiten)
    return whiten @ axes / np.sqrt(max(variances.sum(), 1e-12))


@compiled(nogil=True, fastmath=True)
def _loss_and_slopes(
    matrix: np.ndarray, weights: np.ndarray, loss: Loss
) -> tuple[float, np.ndarray]:
    """`weights` and the slopes have a row for each action. BLAS is slow on so few, since it first
    copies the matrix, and unless the actions compete only those that were played need an output."""
    starts, actions, competing = loss[0], loss[1], loss[4] == COMPETING
    total, pull, width = 0.0, np.zeros(weights.shape), matrix.shape[1]
    none = np.empty((0, 0), np.float32)
    size = max(_CACHED // 8 // width, len(weights), 4) * 4
    for first in range(0, len(matrix), size):
        block = matrix[first : first + size]
        outputs, sums = np.zeros((len(block), len(weights)), np.float32), np.zeros_like(weights)
        tiled = len(block) // 4 * 4 * competing  # four rows at a time share their loads
        for row in range(0, tiled, 4):
            for k in range(len(weights)):
                a = b = c = d = np.float32(0)
                for j in range(width):
                    a += block[row, j] * weights[k, j]
                    b += block[row + 1, j] * weights[k, j]
                    c += block[row + 2, j] * weights[k, j]
                    d += block[row + 3, j] * weights[k, j]
                outputs[row, k], outputs[row + 1, k] = a, b
                outputs[row + 2, k], outputs[row + 3, k] = c, d
        for row in range(tiled, len(block)):
            own = starts[first + row]
            for i in range(len(weights) if competing else starts[first + row + 1] - own):
                k, a = i if competing else actions[own + i], np.float32(0)
                for j in range(width):
                    a += block[row, j] * weights[k, j]
                outputs[row, k] = a
        total += to_slopes(outputs, np.arange(first, first + len(block)), loss, none)
        for row in range(0, tiled, 4):
            for k in range(len(weights)):
                a, b = outputs[row, k], outputs[row + 1, k]
                c, d = outputs[row + 2, k], outputs[row + 3, k]
                for j in range(width):
                    pair = a * block[row, j] + b * block[row + 1, j]
                    sums[k, j] += pair + c * block[row + 2, j] + d * block[row + 3, j]
        for row in range(tiled, len(block)):
            own = starts[first + row]
            for i in range(len(weights) if competing else starts[first + row + 1] - own):
                k = i if competing else actions[own + i]
                a = outputs[row, k]
                for j in range(width):
                    sums[k, j] += a * block[row, j]
        pull += sums
    return total, pull
