"""The hashes that policies hold, bit for bit, and the random draws of a graph."""

import numpy as np

from reweigh.io.export.tensors import Tensor, arange, tensor

_FACTORS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_FRACTION, _LEAST_EXPONENT = 2**52, -1022


def mixed(values: Tensor) -> Tensor:
    """As `mix`."""
    for bits, factor in zip((30, 27), _FACTORS, strict=True):
        values = (values ^ (values >> bits)) * factor
    return values ^ (values >> 31)


def row_keys(features: Tensor) -> Tensor:
    """As `context_keys`."""
    width = features.size(1)
    bits = _bits(features) + (arange(width) + 1).astype(np.uint64) * 0x9E3779B97F4A7C15
    for factor in _FACTORS:
        bits = (bits ^ (bits >> 32)) * factor
    # A product of matrices wraps round, and ONNX Runtime has no sum of this type.
    return ((bits ^ (bits >> 32)) @ tensor(np.uint64(1)).broadcast(width, 1))[:, 0]


def key_places(keys: Tensor, known: np.ndarray) -> Tensor:
    """Where each is among these distinct keys, or -1."""
    signed = known.astype(np.uint64).view(np.int64).tolist()
    return keys.astype(int).lookup({key: place for place, key in enumerate(signed)})


def as_uniforms(keys: Tensor) -> Tensor:
    return (mixed(keys) >> 11) / 2**53


def fresh_uniforms(contexts: Tensor) -> Tensor:
    """One a row, from three sources, since none is enough in ONNX Runtime.

    RandomUniform repeats itself in each session of a process. Dropout does not, but it repeats
    itself in processes that were forked from one. Those differ in the contexts that they are given.
    """
    keys = row_keys(contexts)
    draws = keys.astype(float).apply("RandomUniformLike")
    _, coins = draws.sum(0).broadcast(1, 64).several("Dropout", [float, bool], 0.5, True)
    call = coins.astype(np.uint64) @ (np.uint64(1) << np.arange(64, dtype=np.uint64))[:, None]
    return as_uniforms(mixed((draws * 2**53).astype(np.uint64) + call[0]) + keys)


def _bits(numbers: Tensor) -> Tensor:
    """Of finite doubles, by exact arithmetic, since ONNX cannot reinterpret them."""
    size, powers = numbers.apply("Abs"), tensor(2.0 ** np.arange(_LEAST_EXPONENT, 1024))
    logarithm = size.at_least(2.0**_LEAST_EXPONENT).apply("Log") / np.log(2)
    exponent = (logarithm - _LEAST_EXPONENT).clip(0, 1023 - _LEAST_EXPONENT).astype(int)
    ratio = size / powers[exponent]  # the logarithm's rounding may have put it one off
    exponent = (exponent + (ratio >= 2) - (ratio < 1)).at_least(0)
    # The leading 1, which tiny numbers lack, carries into the exponent.
    unsigned = exponent * _FRACTION + (size / powers[exponent] * _FRACTION).astype(int)
    return unsigned.astype(np.uint64) + (numbers < 0).astype(np.uint64) * 2**63
