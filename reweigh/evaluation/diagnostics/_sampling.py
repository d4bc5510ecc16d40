"""How the tests read a log: in eight parts, one round a draw, keeping an evenly spread sample."""

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from reweigh.data.columns import Columns
from reweigh.data.extras import ROW
from reweigh.data.log import BanditLog, each_stretch, header_of, is_long, rounds_of
from reweigh.data.rounds import Rounds, join_rounds
from reweigh.data.units import unit_hashes
from reweigh.data.views import sampled
from reweigh.evaluation._weights import (
    BatchStarts,
    inverse,
)
from reweigh.io.ingest.assignment import own_shares

PARTS = 8
_BLOCK_ROWS, _BLOCK_CELLS = 65_536, 2_000_000
_SAMPLE_ROWS, _SAMPLE_CELLS = 65_536, 4_000_000
_RUN = 32  # rounds are sampled in runs, so that a customer's neighbouring visits stay together
_MOST_UNITS = 2**19  # that the tests see, of a long log
_LEVELS = 20
_FEW_ACTIONS = 12  # are counted sooner one by one
_GOLDEN = (5**0.5 - 1) / 2
_QUANTILES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])


def stream(log: BanditLog, *, dense: bool = False) -> Iterator[BanditLog]:
    """The log's blocks. They are long however many actions there are, unless (n, K) is needed."""
    if dense or log.has_probabilities or log.has_masks:
        return log.blocks()
    return log.blocks(min(_BLOCK_ROWS, _BLOCK_CELLS // (len(log.feature_names) + 1) + 1))


def part_edges(rounds: int) -> np.ndarray:
    return np.arange(PARTS + 1) * rounds // PARTS


def rounds_in(log: BanditLog, parts: tuple[int, int]) -> str:
    """These parts of the log, in words."""
    start, stop = log.first_round + part_edges(len(log))[list(parts)]
    return f"rounds {start:,} to {stop - 1:,}"


@dataclass
class DrawnRounds:
    """Consecutive independent rounds, from one part of a log."""

    part: int
    rounds: Rounds
    numbers: np.ndarray  # of the rounds, in their run
    earlier: int  # how many draws come before them; of shared coins, those in their stretch
    n_actions: int

    @cached_property
    def weights(self) -> np.ndarray:
        return inverse(self.rounds.propensities)

    @cached_property
    def plays(self) -> np.ndarray:
        if self.n_actions > _FEW_ACTIONS:
            return np.bincount(self.rounds.actions, minlength=self.n_actions)
        actions = self.rounds.actions.astype(np.uint8)
        return np.array([np.count_nonzero(actions == each) for each in range(self.n_actions)])


def _row_size(log: BanditLog) -> float | None:
    """The count of a round's own row, on average, if the log is made from rows of means."""
    if header_of(log).roles.unit != ROW:
        return None
    rows = rounds_of(sampled(log)[0]).extras[ROW]
    sizes = np.unique(rows, return_counts=True)[1]
    return len(log) * float(sizes @ sizes) / len(rows) ** 2


class IndependentDraws:
    """Rounds that share a coin or a unit are one draw to the tests. The first stands for them.

    Rows of means get draws in proportion to their counts, about one each on average. The tests
    then hold whether a row's rounds were assigned singly or together.

    It may be begun at any stretch of the log.
    """

    def __init__(self, log: BanditLog) -> None:
        self._edges = log.first_round + part_edges(len(log))
        self._coins, self._count = BatchStarts(), 0
        self._row_size = _row_size(log)
        has_units = header_of(log).roles.unit is not None and not self._row_size
        self._openings = _opening_rounds(log) if has_units else None
        self.most = len(log) / (self._row_size or 1)
        """There are no more draws than about so many."""
        if self._openings is not None and is_long(log):
            self.most = len(self._openings)

    def starting_at(self, row: int) -> Self:
        fresh, number = copy(self), self._edges[0] + row
        fresh._coins = BatchStarts()
        fresh._count = 0 if self._openings is None else int(self._openings.searchsorted(number))
        return fresh

    def of(self, block: BanditLog) -> Iterator[DrawnRounds]:
        firsts, width = self._firsts(block), block.n_actions
        cuts = (self._edges - block.first_round).clip(0, len(block))
        for part in np.flatnonzero(np.diff(cuts)).tolist():
            rows = slice(cuts[part], cuts[part + 1])
            rounds = rounds_of(block).take(rows)
            numbers = np.arange(block.first_round + rows.start, block.first_round + rows.stop)
            if firsts is None:
                yield DrawnRounds(part, rounds, numbers, int(numbers[0] - self._edges[0]), width)
            elif (kept := firsts[rows]).any():
                yield DrawnRounds(part, rounds.take(kept), numbers[kept], self._count, width)
                self._count += int(kept.sum())

    def _firsts(self, block: BanditLog) -> np.ndarray | None:
        firsts = self._coins.of(block.batches) if block.shared_draws else None
        if self._row_size:  # by the golden ratio, which no rhythm of the rows falls in with
            numbers = block.first_round - self._edges[0] + np.arange(len(block))
            return numbers * _GOLDEN % 1 < 1 / self._row_size
        if self._openings is not None:
            inside = self._openings.searchsorted(block.first_round + np.array([0, len(block)]))
            opens = np.zeros(len(block), dtype=bool)
            opens[self._openings[slice(*inside)] - block.first_round] = True
            firsts = opens if firsts is None else firsts & opens
        return firsts


def _opening_rounds(log: BanditLog) -> np.ndarray:
    """The number of each unit's first round, in order. Of too many, those of the lowest hashes."""

    def of(stretch: BanditLog) -> tuple[np.ndarray, np.ndarray]:
        hashes = np.concatenate([np.asarray(unit_hashes(block)) for block in stream(stretch)])
        ordered = hashes[order := hashes.argsort()]  # a stable sort would take twice as long
        starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
        return ordered[starts[:most]], stretch.first_round + np.minimum.reduceat(order, starts)[
            :most
        ]

    most = _MOST_UNITS if is_long(log) else len(log)
    hashes, numbers = np.empty(0, dtype=np.uint64), np.empty(0, dtype=np.int64)
    for theirs, own in each_stretch(log, of):
        count = theirs.searchsorted(hashes[-1]) if len(hashes) == most else None
        hashes, firsts = np.unique(np.append(hashes, theirs[:count]), return_index=True)
        hashes, numbers = hashes[:most], np.append(numbers, own[:count])[firsts[:most]]
    return np.sort(numbers)


class Ranges(NamedTuple):
    """A feature, cut into a few bins, and the sets of bins that the tests look at."""

    bins: np.ndarray  # for each round
    members: np.ndarray  # (sets, bins), of 0 and 1
    names: list[str]  # of the sets

    @classmethod
    def of(cls, values: np.ndarray, levels: tuple[str, ...] | None) -> "Ranges":
        """Missing; and at most each of five quantiles, or each of the common categories."""
        missing = np.isnan(values)
        present = values[~missing]
        if levels is None:
            spaced = np.sort(present[:: len(present) // 2048 + 1])
            places = (_QUANTILES * (len(spaced) - 1)).astype(int)
            cuts = np.unique(spaced[places]) if len(spaced) else spaced
            bins = np.ones(len(values), dtype=np.int8)
            for cut in cuts:
                bins += values > cut
            names = [f"at most {cut:.6g}" for cut in cuts]
            members = np.tri(len(cuts) + 1, len(cuts) + 2)
            members[1:, 0] = 0
        else:
            counts = np.bincount(present.astype(int), minlength=len(levels) + 1)
            common = np.argsort(-counts, kind="stable")[: min(_LEVELS, np.count_nonzero(counts))]
            bin_of = np.full(len(counts), len(common) + 1, dtype=np.int8)
            bin_of[common] = np.arange(1, len(common) + 1)
            bins = bin_of[np.where(missing, 0, values).astype(int)]
            names = [repr(levels[code]) for code in common]
            members = np.eye(len(common) + 1, len(common) + 2)
        bins[missing] = 0
        return cls(bins.astype(np.intp), members, ["missing", *names])


class Sample(NamedTuple):
    rounds: Rounds  # without masks, and without probabilities unless they are the log's own shares
    parts: np.ndarray  # which part of the log each round is in
    contexts: Columns
    numbers: np.ndarray  # of the rounds, in their run

    def ranges(self) -> Iterator[tuple[str, np.ndarray, Ranges]]:
        """Each feature's name, values and ranges."""
        for name, column in zip(self.contexts.names, self.contexts.matrix.T, strict=True):
            values = np.ascontiguousarray(column)
            yield name, values, Ranges.of(values, self.contexts.categories.get(name))


class SampleTally:
    """Keeps every so many runs of a log's draws, whatever happened in them."""

    def __init__(self, log: BanditLog, draws: float) -> None:
        self._of_shares = own_shares(header_of(log).assignment) is not None
        width = len(log.feature_names) + 1 + log.n_actions * self._of_shares
        room = min(_SAMPLE_ROWS, _SAMPLE_CELLS // width + 1)
        self._period = math.ceil(draws / room) * _RUN
        self._names, self._categories = log.feature_names, log.categories
        self._kept: list[tuple[int, Rounds, np.ndarray]] = []

    def add(self, draws: DrawnRounds) -> None:
        starts = np.arange(-(draws.earlier % self._period), draws.rounds.size, self._period)
        rows = (starts[:, None] + np.arange(_RUN)).ravel()
        rows = rows[(rows >= 0) & (rows < draws.rounds.size)]
        slim = draws.rounds.without_choices()._replace(masks=None, regrets=None, source_rows=None)
        slim = slim if self._of_shares else slim._replace(probabilities=None)
        self._kept.append((draws.part, slim.take(rows), draws.numbers[rows]))

    def merge(self, later: Self) -> None:
        self._kept += later._kept

    def result(self) -> Sample:
        parts, pieces, numbers = zip(*self._kept, strict=True)
        rounds = join_rounds(pieces)
        contexts = Columns(rounds.contexts, self._names, self._categories)
        sizes = [each.size for each in pieces]
        return Sample(rounds, np.repeat(parts, sizes), contexts, np.concatenate(numbers))
