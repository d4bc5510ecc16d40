"""How the tests read a log: in eight parts, block by block, keeping an evenly spaced sample."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from reweigh._core.log import BanditLog
from reweigh._core.rounds import Rounds, join_rounds

PARTS = 8
_BLOCK_ROWS, _BLOCK_CELLS = 65_536, 2_000_000
_SAMPLE_ROWS, _SAMPLE_CELLS = 100_000, 4_000_000
_CUT_FEATURES = 16


def stream(log: BanditLog, *, dense: bool = False) -> Iterator[BanditLog]:
    """The log's blocks. They are long however many actions there are, unless (n, K) is needed."""
    if dense or log.has_probabilities or log.has_masks:
        return log.blocks()
    return log.blocks(min(_BLOCK_ROWS, _BLOCK_CELLS // (len(log.feature_names) + 1) + 1))


def part_edges(rounds: int) -> np.ndarray:
    return np.arange(PARTS + 1) * rounds // PARTS


def allowed_counts(rounds: Rounds, n_actions: int) -> np.ndarray | int:
    return n_actions if rounds.masks is None else rounds.masks.sum(axis=1)


def inverse(propensities: np.ndarray) -> np.ndarray:
    """1/g, kept small enough to square. A chance under 1e-100 dominates any sum either way."""
    return 1 / np.maximum(propensities, 1e-100)


class Sample(NamedTuple):
    rounds: Rounds  # without probabilities and masks
    parts: np.ndarray  # which part of the log each round is in

    def halves(self, log: BanditLog) -> Iterator[tuple[str, np.ndarray]]:
        """For the features that cut the rounds most evenly, the name and rows of each side."""
        cuts = []
        for name, values in zip(log.feature_names, self.rounds.contexts.T, strict=True):
            present = values[~np.isnan(values)]
            if len(present):
                middle = np.median(present)
                side = max(values > middle, values < middle, key=np.count_nonzero)
                cuts.append((name, side))
        cuts.sort(key=lambda cut: -np.count_nonzero(cut[1]))
        for name, side in cuts[:_CUT_FEATURES]:
            if side.any():
                yield name, side
                yield name, ~side


class Sampler:
    """Keeps every so many of the rounds that it is shown, whatever happened in them."""

    def __init__(self, log: BanditLog) -> None:
        room = min(_SAMPLE_ROWS, _SAMPLE_CELLS // (len(log.feature_names) + 1) + 1)
        self._step = -(-len(log) // room)
        self._seen = 0
        self._kept: list[Sample] = []

    def add(self, rounds: Rounds, part: int) -> None:
        rows = np.arange(-self._seen % self._step, rounds.size, self._step)
        self._seen += rounds.size
        slim = rounds._replace(probabilities=None, masks=None, regrets=None)
        self._kept.append(Sample(slim.take(rows), np.full(len(rows), part)))

    def sample(self) -> Sample:
        rounds, parts = zip(*self._kept, strict=True)
        return Sample(join_rounds(rounds), np.concatenate(parts))
