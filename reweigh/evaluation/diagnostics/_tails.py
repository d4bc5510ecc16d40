"""Rewards whose mean rests on values so rare that a log has probably not seen the largest."""

import math

import numpy as np

_HEAVY = 0.55  # from 1/2 on, a power law has no variance
_FEWEST = 10


def heavy_tail(rewards: np.ndarray) -> float | None:
    """Hill's estimate of the tail index ξ, if it is a standard error past the limit."""
    sizes = np.abs(rewards - np.median(rewards))
    if not sizes.any():
        return None
    sizes /= sizes.max()
    # Rare sales are no heavy tail, so at most the larger half of the events is looked at.
    events = sizes.sum() ** 2 / (sizes @ sizes)
    count = int(min(math.sqrt(len(sizes)), events / 2))
    if count < _FEWEST:
        count = _FEWEST if np.count_nonzero(sizes) >= 10 * _FEWEST and events < 2 * _FEWEST else 0
    if not count:
        return None
    largest = np.sort(np.partition(sizes, -count - 1)[-count - 1 :])[::-1]
    # The spacings are exponential with mean ξ. The widest may be the gap below some events.
    spacings = np.sort(np.arange(1, count + 1) * -np.diff(np.log(largest)))
    index = float((spacings[:-1].sum() + spacings[-2]) / (count - 1))
    return index if index * (1 - 1 / math.sqrt(count)) > _HEAVY else None
