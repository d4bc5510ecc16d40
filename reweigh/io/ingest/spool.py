"""Rounds that are dear to make, and too many to hold: they wait in temporary files."""

import json
import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np

from reweigh._support.files import WriteError
from reweigh._support.spreading import spread
from reweigh.data.log import BanditLog, header_of, held_log, is_held, is_long, stored_log
from reweigh.data.rounds import Header, Rounds, join_rounds, pieces_between, read_blocks

_MOST_BYTES_HELD = 128_000_000
_TEXT_BYTES = 64  # about what a short string takes
_PIECE = 2**18  # rounds


class Spool:
    """Rounds gathered in memory while they are few, and in a file of this process once many."""

    def __init__(self) -> None:
        self._ends = [0]  # block i holds rounds _ends[i] to _ends[i + 1]
        self._blocks: list[Rounds | int] = []  # in memory, or at that place in the file
        self._bytes = 0
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    @classmethod
    def of(cls, blocks: Iterable[Rounds]) -> "Spool":
        (spool := cls()).extend(blocks)
        return spool

    def extend(self, blocks: Iterable[Rounds], most: int = 0) -> None:
        """If the `most` that there can be fit in memory, they are not held twice to be joined."""
        first = [*islice(blocks := iter(blocks), 1)]
        if not (first and first[0].size < most <= _MOST_BYTES_HELD / _round_bytes(first[0])):
            for rounds in chain(first, blocks):
                self.append(rounds)
            return
        room, size = first[0].map(lambda own: np.empty((most, *own.shape[1:]), own.dtype)), 0
        for rounds in chain(first, blocks):
            for target, array in zip(_arrays(room), _arrays(rounds), strict=True):
                target[size : size + rounds.size] = array
            size += rounds.size
        self.append(room.cut(0, size))

    @property
    def size(self) -> int:
        return self._ends[-1]

    def append(self, rounds: Rounds) -> None:
        self._empty = rounds.cut(0, 0).map(np.copy)
        self._ends.append(self.size + rounds.size)
        self._blocks.append(rounds)
        self._bytes += rounds.size * _round_bytes(rounds)
        if self._bytes > _MOST_BYTES_HELD:
            self._blocks = [b if isinstance(b, int) else self._write(b) for b in self._blocks]

    def read(self, start: int, stop: int, first: int = 0) -> Rounds:
        """`first` is the number of its first round."""
        if start >= stop:
            return self._empty
        return read_blocks(self._block, self._ends, start - first, stop - first)

    def log(self, header: Header, first: int = 0) -> BanditLog:
        if self._file is None:
            return held_log(header, self.read(0, self.size), first)
        return stored_log(header, partial(self.read, first=first), self.size, first)

    def __reduce__(self) -> tuple[type, tuple[()], None, Iterator[Rounds]]:
        """The file dies with this process, so a copy gets the rounds, and appends them."""
        return Spool, (), None, self.blocks()

    def blocks(self) -> Iterator[Rounds]:
        return map(self._block, range(len(self._blocks)))

    def _write(self, rounds: Rounds) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="reweigh-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        place = self._file.seek(0, os.SEEK_END)
        _write_rounds(self._file, rounds)
        return place

    def _block(self, number: int) -> Rounds:
        if not isinstance(block := self._blocks[number], int):
            return block
        assert self._file is not None
        with self._lock:
            self._file.seek(block)
            return _read_rounds(self._file)


def _arrays(rounds: Rounds) -> list[np.ndarray]:
    return [*rounds.arrays().values(), *rounds.extras.values()]


def _round_bytes(rounds: Rounds) -> int:
    return sum(
        math.prod(array.shape[1:]) * (array.itemsize + _TEXT_BYTES * (array.dtype == object))
        for array in _arrays(rounds)
    )


class _LatestPiece(threading.local):
    path: Path | None = None
    spool = Spool()


_latest = _LatestPiece()


class Shelf:
    """Numbered pieces of a log, in a folder that lasts as long as this object.

    A copy of it, in any process that can see the folder, shares the pieces. Anywhere else it makes
    each piece again, and keeps only the latest. So losing a worker loses nothing.
    """

    def __init__(self) -> None:
        from joblib.externals.loky.backend import resource_tracker

        self._folder = Path(folder := tempfile.mkdtemp(prefix="reweigh-"))
        resource_tracker.register(folder, "folder")  # which removes it if this process is killed
        weakref.finalize(self, resource_tracker.unregister, folder, "folder")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)

    def stock(self, name: str, blocks: Iterable[Rounds]) -> None:
        path = self._folder / name
        if not os.access(self._folder, os.W_OK):
            _latest.path, _latest.spool = None, Spool()
            _latest.path, _latest.spool = path, Spool.of(blocks)
            return
        scratch, size = Path(tempfile.mkdtemp(dir=self._folder)), 0
        for rounds in (each for each in blocks if each.size):
            try:
                with (scratch / str(size := size + rounds.size)).open("wb") as file:
                    _write_rounds(file, rounds)
            except OSError as error:
                cause = f"{error.strerror or error}. Set TMPDIR to a folder with room for the log"
                raise WriteError(error.errno, cause, str(self._folder)) from error
        with suppress(OSError):  # another process has made it meanwhile
            scratch.rename(path)

    def discard(self, name: str) -> None:
        shutil.rmtree(self._folder / name, ignore_errors=True)

    def read(
        self, name: str, make: Callable[[], Iterable[Rounds]], start: int, stop: int
    ) -> Rounds:
        """Those rows of a piece. `make` gives its blocks, the same each time."""
        path = self._folder / name
        if not (_latest.path == path or os.access(path, os.R_OK)):
            self.stock(name, make())
        if _latest.path == path:
            return _latest.spool.read(start, stop)
        ends = [0, *sorted(int(file.name) for file in path.iterdir())]

        def block(number: int) -> Rounds:
            with (path / str(ends[number + 1])).open("rb") as file:
                return _read_rounds(file)

        return read_blocks(block, ends, start, stop)


def made_once(log: BanditLog, make: Callable[[BanditLog], Rounds]) -> BanditLog:
    """The log of the rounds that `make` gives for each block, however often it is then read."""
    if not is_long(log):
        return Spool.of(map(make, log.blocks())).log(header_of(log), log.first_round)
    shelf, ends, empty = Shelf(), [*range(0, len(log), _PIECE), len(log)], make(log[:1]).cut(0, 0)

    def blocks(number: int) -> Iterator[Rounds]:
        return map(make, log[ends[number] : ends[number + 1]].blocks())

    def read(start: int, stop: int) -> Rounds:
        pieces = pieces_between(ends, start - log.first_round, stop - log.first_round)
        found = [shelf.read(str(n), partial(blocks, n), *rows) for n, *rows in pieces]
        return join_rounds(found or [empty])

    [*spread(lambda n: shelf.stock(str(n), blocks(n)), range(len(ends) - 1), not is_held(log))]
    return stored_log(header_of(log), read, len(log), log.first_round)


def _write_rounds(file: IO[bytes], rounds: Rounds) -> None:
    """A line of their names and of any text, and then the other arrays."""
    arrays = rounds.arrays()
    texts = {n: c.tolist() if c.dtype == object else None for n, c in rounds.extras.items()}
    file.write(json.dumps([[*arrays], texts]).encode() + b"\n")
    for array in (*arrays.values(), *(c for c in rounds.extras.values() if c.dtype != object)):
        np.lib.format.write_array(file, array, allow_pickle=False)


def _read_rounds(file: IO[bytes]) -> Rounds:
    fields, texts = json.loads(file.readline())
    read = partial(np.lib.format.read_array, file, allow_pickle=False)
    arrays = {name: read() for name in fields}
    extras = {n: read() if cells is None else np.array(cells, object) for n, cells in texts.items()}
    return Rounds(**arrays, extras=extras)
