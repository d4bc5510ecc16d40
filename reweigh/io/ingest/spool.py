"""Rounds gathered in memory while they are few, and in a temporary file once they are many."""

import json
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import IO

import numpy as np

from reweigh.data.log import BanditLog, held_log, stored_log
from reweigh.data.rounds import Header, Rounds, read_blocks

_MOST_BYTES_HELD = 128_000_000
_TEXT_BYTES = 64  # about what a short string takes


class Spool:
    def __init__(self) -> None:
        self._ends = [0]  # block i holds rounds _ends[i] to _ends[i + 1]
        self._blocks: list[Rounds | int] = []  # in memory, or at that place in the file
        self._bytes = 0
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return self._ends[-1]

    def append(self, rounds: Rounds) -> None:
        self._empty = rounds.cut(0, 0).map(np.copy)
        self._ends.append(self.size + rounds.size)
        self._blocks.append(rounds)
        for array in (*rounds.arrays().values(), *rounds.extras.values()):
            self._bytes += array.nbytes + _TEXT_BYTES * array.size * (array.dtype == object)
        if self._bytes > _MOST_BYTES_HELD:
            self._blocks = [b if isinstance(b, int) else self._write(b) for b in self._blocks]

    def read(self, start: int, stop: int) -> Rounds:
        return read_blocks(self._block, self._ends, start, stop) if start < stop else self._empty

    def log(self, header: Header) -> BanditLog:
        if self._file is None:
            return held_log(header, self.read(0, self.size))
        return stored_log(header, self.read, self.size)

    def __reduce__(self) -> tuple[type, tuple[()], None, Iterator[Rounds]]:
        """The file dies with this process, so a copy gets the rounds, and appends them."""
        return Spool, (), None, map(self._block, range(len(self._blocks)))

    def _write(self, rounds: Rounds) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="reweigh-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        place = self._file.seek(0, os.SEEK_END)
        rounds.map(self._write_array)
        return place

    def _block(self, number: int) -> Rounds:
        if not isinstance(block := self._blocks[number], int):
            return block
        assert self._file is not None
        with self._lock:
            self._file.seek(block)
            return self._empty.map(self._read_array)

    def _write_array(self, array: np.ndarray) -> np.ndarray:
        assert self._file is not None
        if array.dtype == object:
            array = np.frombuffer(json.dumps(array.tolist()).encode(), np.uint8)
        np.lib.format.write_array(self._file, array, allow_pickle=False)
        return array

    def _read_array(self, like: np.ndarray) -> np.ndarray:
        assert self._file is not None
        array = np.lib.format.read_array(self._file, allow_pickle=False)
        return (
            np.array(json.loads(array.tobytes()), dtype=object) if like.dtype == object else array
        )
