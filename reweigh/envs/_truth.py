"""Averages over an env's contexts and rounds, from which its true values come."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import NamedTuple, TypeAlias

import numpy as np

_POINTS = 2**16  # pairs of a context and a round, at the least, unless fewer are all of them
_ROWS_AT_ONCE, _CELLS_AT_ONCE = 8192, 2**22

RoundNumbers: TypeAlias = int | Sequence[int] | np.ndarray


class Population(NamedTuple):
    """Contexts, and the share of all rounds that each stands for."""

    contexts: np.ndarray
    shares: np.ndarray
    means: np.ndarray | None = None  # only a table's are kept, as any other env's may change


def equally_likely(contexts: np.ndarray) -> Population:
    return Population(contexts, np.full(len(contexts), 1 / len(contexts)))


def as_round_numbers(rounds: RoundNumbers) -> range | np.ndarray:
    if isinstance(rounds, Integral):
        rounds = range(int(rounds), int(rounds) + 1)
    numbers = rounds if isinstance(rounds, range) else np.asarray(rounds)
    ends = np.array([*numbers[:1], *numbers[-1:]]) if isinstance(numbers, range) else numbers
    if ends.ndim != 1 or not ends.size or ends.dtype.kind not in "iu" or ends.min() < 0:
        raise ValueError(
            f"rounds must be a round's number from 0, or several, as in range(100), not {rounds!r}"
        )
    return numbers


def paired_with_rounds(
    n_contexts: int, rounds: range | np.ndarray, n_actions: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of rows of a population, each row with one of `rounds`, which are evenly covered."""
    points = n_contexts * min(len(rounds), -(-_POINTS // n_contexts))
    step = min(_ROWS_AT_ONCE, max(_CELLS_AT_ONCE // n_actions, 1))
    for start in range(0, points, step):
        point = np.arange(start, min(start + step, points))
        picks = ((point + 0.5) * (len(rounds) / points)).astype(np.int64)
        numbers = rounds.start + rounds.step * picks if isinstance(rounds, range) else rounds[picks]
        yield point % n_contexts, numbers
