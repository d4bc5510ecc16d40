"""Reward models with two hidden layers that all actions share."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from reweigh.evaluation.learners.auto._bases import Basis
from reweigh.evaluation.learners.auto._links import Link
from reweigh.evaluation.learners.auto._model import FittedModel, LayeredModel
from reweigh.evaluation.learners.auto._pooled_rounds import PooledRounds

_HIDDEN = 128
_RATE = 0.015


class NetworkFamily:
    """Trained by Adam with a falling rate, for a number of steps linear in the data.

    `jitter` is the standard deviation of noise added to the inputs, which smooths the fit.
    """

    def __init__(
        self, basis: Basis, jitter: float, rng: np.random.Generator, cells: PooledRounds, later: int
    ) -> None:
        self._jitter = jitter
        self._basis, self._features, self._rng = basis, cells.features, rng
        self._inputs = basis.expand(cells.features, np.float32)
        self._sizes = [basis.width, _HIDDEN, _HIDDEN, cells.n_actions]

    def penalties(self, link: Link) -> np.ndarray:
        return np.array([0.15 / self._jitter] if link.kind == "competing" else [16.0, 4.0, 1.0])

    def fit(
        self, cells: PooledRounds, link: Link, penalty: float, start: FittedModel | None = None
    ) -> FittedModel:
        size = sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(self._sizes))
        parameters, gradient, momentum, power = np.zeros((4, size), dtype=np.float32)
        layers, gradients = self._layers(parameters), self._layers(gradient)
        for layer in layers:
            layer[:-1] = self._rng.normal(0, len(layer) ** -0.5, layer[:-1].shape)
        batches = self._batches(cells)
        decay = float(penalty / cells.weight.sum())
        for step, batch in enumerate(batches):
            self._backpropagate(layers, gradients, cells, batch, link)
            gradient += decay * parameters
            momentum += 0.1 * (gradient - momentum)
            power += max(0.01, 1 / (step + 1)) * (gradient * gradient + 1e-20 - power)
            parameters -= _RATE * (1 - step / len(batches)) * momentum / (np.sqrt(power) + 1e-6)
            if step % 50 == 0:  # dead units decay to denormal numbers, which are very slow
                parameters[np.abs(parameters) < 1e-8] = 1e-8
        weights, biases = [each[:-1] for each in layers], [each[-1] for each in layers]
        return FittedModel(LayeredModel(self._basis, weights, biases, link))

    def means(self, fit: FittedModel, start: int, stop: int) -> np.ndarray:
        return fit.model.means(self._features[start:stop])

    def _layers(self, flat: np.ndarray) -> list[np.ndarray]:
        """Views of `flat`, a layer each, with the bias as the last row."""
        shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise(self._sizes)]
        parts = np.split(flat, np.cumsum([rows * columns for rows, columns in shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def _batches(self, cells: PooledRounds) -> np.ndarray:
        """Cells drawn in proportion to their weight, a row for each step."""
        n = int(np.count_nonzero(cells.weight))
        batch = int(np.clip(n // 200, 128, 512))
        steps = max(min(1000, 200 + n // 3), min(20 * n // batch, 2000), 8 * n // batch)
        total = np.cumsum(cells.weight)
        evenly = (np.arange(steps * batch) + 0.5) * (total[-1] / (steps * batch))
        return self._rng.permutation(np.searchsorted(total, evenly)).reshape(steps, batch)

    def _backpropagate(
        self,
        layers: list[np.ndarray],
        gradients: list[np.ndarray],
        cells: PooledRounds,
        batch: np.ndarray,
        link: Link,
    ) -> None:
        inputs = self._inputs[cells.context[batch]]
        values = [inputs + self._jitter * self._rng.standard_normal(inputs.shape, dtype=np.float32)]
        for layer in layers[:-1]:
            values.append(np.maximum(values[-1] @ layer[:-1] + layer[-1], 0))
        outputs = values[-1] @ layers[-1][:-1] + layers[-1][-1]
        rows, weights = np.arange(len(batch)), np.full(len(batch), 1 / len(batch))
        _, slopes = link.loss(outputs, rows, cells.action[batch], cells.reward[batch], weights)
        for depth in reversed(range(len(layers))):
            np.matmul(values[depth].T, slopes, out=gradients[depth][:-1])
            gradients[depth][-1] = slopes.sum(axis=0)
            if depth:
                slopes = (slopes @ layers[depth][:-1].T) * (values[depth] > 0)
