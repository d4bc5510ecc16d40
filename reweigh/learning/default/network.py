"""Reward models with two hidden layers that all actions share."""

from itertools import pairwise
from typing import Self

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.learning.default.losses import Loss, exponentiate, loss_of, to_slopes
from reweigh.learning.default.rounds import PooledRounds
from reweigh.learning.default.search import LONG_LOG, Family, Fit
from reweigh.learning.default.workers import check_time
from reweigh.models.basis import Basis
from reweigh.models.fitted import LayeredModel, Link

_BATCH = 128
_RATE = 0.008
_JITTER = 0.2  # the standard deviation of noise added to the inputs, which smooths the fit
_BALANCE = 0.1  # the strength of the prior in `_keep_in_play`
_NOISES = 2**16  # each batch's noise is a window on this many draws
_STEPS_AT_ONCE = 100
_EPOCHS, _WARM_EPOCHS = 6, 4  # at least

Layers = tuple[np.ndarray, np.ndarray, np.ndarray]  # a matrix each, with the bias as its last row


class NetworkFamily(Family):
    """Trained by Adam with a falling rate, for a number of steps that grows with the data."""

    hidden = 128, 64
    _begun: LayeredModel | None = None  # on a sample of its contexts

    def __init__(
        self, basis: Basis, variance: float, rng: np.random.Generator, pooled: PooledRounds
    ) -> None:
        """`variance` is what simpler models leave unexplained, and sets the penalty."""
        super().__init__(pooled)
        self.averaged = 1 if pooled.n_contexts >= LONG_LOG else 2  # else the seed matters much
        self._basis, self._variance, self._rng = basis, variance, rng
        self._inputs = basis.expand(pooled.features, np.float32)
        self._sizes = [basis.width, *self.hidden, pooled.n_actions]

    def penalties(self, link: Link) -> np.ndarray:
        return np.array([1.0 if link.kind == "competing" else 6 * self._variance])

    def fit(
        self, pooled: PooledRounds, link: Link, penalty: float, start: Fit | None = None
    ) -> Fit:
        size = sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(self._sizes))
        state = np.zeros((4, size), np.float32)  # parameters, gradient, and Adam's two averages
        layers, gradients = self._layers(state[0]), self._layers(state[1])
        for depth, layer in enumerate(layers):
            if self._begun:
                layer[:-1], layer[-1] = self._begun.weights[depth], self._begun.biases[depth]
            else:
                layer[:-1] = self._rng.normal(0, len(layer) ** -0.5, layer[:-1].shape)
        loss, weight = loss_of(pooled, link)
        # A context is drawn as often as it weighs, so its groups' weights need only be relative.
        if link.kind != "competing":
            relative = loss[3] / np.maximum(weight, 1e-12)[pooled.context]
            loss = (*loss[:3], relative, *loss[4:])
        batches = self._batches(weight, pooled.n_actions)
        noise = self._rng.standard_normal(_NOISES + batches.shape[1] * self._sizes[0], np.float32)
        noise *= _JITTER
        windows = self._rng.integers(_NOISES, size=len(batches))
        usage = np.ones(pooled.n_actions * (link.kind == "competing"), np.float32)
        for first in range(0, len(batches), _STEPS_AT_ONCE):
            check_time()
            _train(
                self._inputs,
                batches,
                noise,
                windows,
                first,
                loss,
                penalty / weight.sum(),
                usage,
                state,
                layers,
                gradients,
            )
        weights = [each[:-1].copy() for each in layers]
        biases = [each[-1].copy() for each in layers]
        return Fit(LayeredModel(self._basis, weights, biases, link))

    def take_over(self, sampled: Self, fit: Fit) -> Fit:
        assert isinstance(fit.model, LayeredModel)
        self._begun = fit.model
        return fit

    def _layers(self, flat: np.ndarray) -> Layers:
        shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise(self._sizes)]
        parts = np.split(flat, np.cumsum([rows * columns for rows, columns in shapes])[:-1])
        first, second, last = map(np.reshape, parts, shapes)
        return first, second, last

    def _batches(self, weight: np.ndarray, n_actions: int) -> np.ndarray:
        """Contexts drawn in proportion to their weight, a row for each step."""
        n = int(np.count_nonzero(weight))
        batch = int(np.clip(n // 200, _BATCH, 4 * _BATCH))
        epochs = _WARM_EPOCHS if self._begun else _EPOCHS
        steps = max(min(300 + n // 5, 1200 + 100 * n_actions), epochs * n // batch)
        total = np.cumsum(weight)
        evenly = (np.arange(steps * batch) + 0.5) * (total[-1] / (steps * batch))
        return self._rng.permutation(np.searchsorted(total, evenly)).reshape(steps, batch)


@compiled(nogil=True, fastmath=True, error_model="numpy")
def _train(
    inputs: np.ndarray,
    batches: np.ndarray,
    noise: np.ndarray,
    windows: np.ndarray,
    first: int,
    loss: Loss,
    decay: float,
    usage: np.ndarray,
    state: np.ndarray,
    layers: Layers,
    gradients: Layers,
) -> None:
    size, width = batches.shape[1], inputs.shape[1]
    values = (
        np.empty((size, width), np.float32),
        np.empty((size, layers[0].shape[1]), np.float32),
        np.empty((size, layers[1].shape[1]), np.float32),
        np.empty((size, layers[2].shape[1]), np.float32),
    )
    slopes = values[1].copy(), values[2].copy(), values[3].copy()
    none = np.empty((0, 0), np.float32)
    for step in range(first, min(first + _STEPS_AT_ONCE, len(batches))):
        _gather(inputs, batches[step], noise[windows[step] :], values[0])
        for depth in range(3):
            np.dot(values[depth], layers[depth][:-1], values[depth + 1])
            floor = np.float32(0 if depth < 2 else -1e30)
            _activate(values[depth + 1], layers[depth][-1], floor)
        slopes[2][:] = values[3]
        to_slopes(slopes[2], batches[step], loss, none)
        if len(usage):
            _keep_in_play(values[3], usage, slopes[2])
        for depth in range(2, -1, -1):
            floor = np.float32(0 if depth < 2 else -1e30)
            _pass_back(slopes[depth], values[depth + 1], floor, gradients[depth][-1])
            np.dot(values[depth].T, slopes[depth], gradients[depth][:-1])
            if depth:
                np.dot(slopes[depth], layers[depth][:-1].T, slopes[depth - 1])
        rate = _RATE * min(1 - step / len(batches), (step + 1) / 20)
        _adam(
            state, np.float32(decay * size), np.float32(rate), np.float32(max(0.01, 1 / (step + 1)))
        )


@compiled(fastmath=True)
def _gather(inputs: np.ndarray, rows: np.ndarray, noise: np.ndarray, values: np.ndarray) -> None:
    for at, row in enumerate(rows):
        for j in range(inputs.shape[1]):
            values[at, j] = inputs[row, j]
    flat = values.reshape(-1)
    for i in range(len(flat)):
        flat[i] += noise[i]


@compiled(fastmath=True)
def _activate(values: np.ndarray, bias: np.ndarray, floor: np.float32) -> None:
    for row in range(len(values)):
        for j in range(len(bias)):
            values[row, j] = max(values[row, j] + bias[j], floor)


@compiled(fastmath=True)
def _pass_back(slopes: np.ndarray, values: np.ndarray, floor: np.float32, bias: np.ndarray) -> None:
    bias.fill(0)
    for row in range(len(values)):
        for j in range(len(bias)):
            slope = slopes[row, j] if values[row, j] > floor else np.float32(0)
            slopes[row, j] = slope
            bias[j] += slope


@compiled(fastmath=True, error_model="numpy")
def _keep_in_play(outputs: np.ndarray, usage: np.ndarray, slopes: np.ndarray) -> None:
    """Add the slope of a weak prior that every action holds the prize about as often.

    An action that the logger gave up on has few wins to its name, and would else fade away, even
    from the contexts at which all the others fail. `usage` tracks its share, times the number of
    actions.
    """
    exponentiate(outputs)
    size, n_actions = outputs.shape
    price = np.empty(n_actions, np.float32)
    for k in range(n_actions):
        price[k] = _BALANCE * np.log(usage[k] + 0.1)
        usage[k] *= 0.9
    for row in range(size):
        total = paid = np.float32(0)
        for k in range(n_actions):
            total += outputs[row, k]
            paid += outputs[row, k] * price[k]
        for k in range(n_actions):
            share = outputs[row, k] / total
            slopes[row, k] += share * (price[k] - paid / total)
            usage[k] += share * np.float32(0.1 * n_actions / size)


@compiled(fastmath=True, error_model="numpy")
def _adam(state: np.ndarray, decay: np.float32, rate: np.float32, forget: np.float32) -> None:
    parameters, gradient, momentum, power = state[0], state[1], state[2], state[3]
    tiny = np.float32(1e-8)  # dead units would decay to denormal numbers, which are very slow
    for i in range(len(parameters)):
        slope = gradient[i] + decay * parameters[i]
        momentum[i] += np.float32(0.1) * (slope - momentum[i])
        power[i] += forget * (slope * slope + tiny - power[i])
        moved = parameters[i] - rate * momentum[i] / np.sqrt(power[i])
        parameters[i] = moved if abs(moved) > tiny else tiny
