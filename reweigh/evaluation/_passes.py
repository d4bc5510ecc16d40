"""A pass over a log: each stretch is counted apart, wherever that runs, and merged in order."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol, Self, runtime_checkable

from reweigh._support.spreading import is_on_cluster, run_here
from reweigh.data.log import BanditLog, each_stretch, is_long

Blocks = Callable[[BanditLog], Iterable[BanditLog]]


@runtime_checkable
class Mergeable(Protocol):
    """A tally whose stretches of a log can be counted apart. Each starts from the whole log."""

    def merge(self, later: Self, /) -> None:
        """Take in the tally of the stretch that follows, as if its blocks had been added here."""
        ...


class LogPass(Protocol):
    """It is sent to the workers with all that it holds, and only its `tallies` come back."""

    @property
    def tallies(self) -> Sequence[Mergeable]: ...

    def add(self, block: BanditLog, /) -> None: ...

    def starting_at(self, row: int, /) -> Self:
        """One with empty tallies, for the stretch from that row of the log on."""
        ...


def read_through(log: BanditLog, passes: Sequence[LogPass], blocks: Blocks) -> None:
    """Count the whole log into these, which have yet to be given a block."""
    if not (is_long(log) or is_on_cluster()):
        return read_in_order(log, passes, blocks)

    def counted(stretch: BanditLog) -> list[Mergeable]:
        fresh = [each.starting_at(stretch.first_round - log.first_round) for each in passes]
        _add(fresh, blocks, stretch)
        return [tally for each in fresh for tally in each.tallies]

    own = [tally for each in passes for tally in each.tallies]
    for tallies in each_stretch(log, counted):
        for tally, later in zip(own, tallies, strict=True):
            tally.merge(later)
    return None


def read_in_order(log: BanditLog, passes: Sequence[LogPass], blocks: Blocks) -> None:
    """As one stretch, in this process."""
    run_here(partial(_add, passes, blocks), log)


def _add(passes: Sequence[LogPass], blocks: Blocks, stretch: BanditLog) -> None:
    for block in blocks(stretch):
        for each in passes:
            each.add(block)
