"""Finding the hashes that occur twice, among more of them than memory holds."""

from collections.abc import Iterable

import numpy as np

from reweigh._support.files import scratch_folder

_HELD = 2**23  # hashes at once
_MOST_FOUND = 1000


def repeated_hashes(pieces: Iterable[np.ndarray], count: int) -> np.ndarray:
    """Some of those that do, or all if they are few. The pieces are sorted, and hold `count`."""
    if count <= _HELD:
        return _repeated(np.concatenate([np.empty(0, np.uint64), *pieces]))
    ranges = count // _HELD + 1
    edges = np.arange(1, ranges, dtype=np.uint64) * np.uint64(2**64 // ranges)
    with scratch_folder() as folder:
        files = [folder / str(number) for number in range(ranges)]
        for hashes in pieces:
            for path, own in zip(files, np.split(hashes, hashes.searchsorted(edges)), strict=True):
                with path.open("ab") as file:
                    own.tofile(file)
        found = [_repeated(np.fromfile(path, np.uint64)) for path in files]
    return np.concatenate(found)[:_MOST_FOUND]


def _repeated(hashes: np.ndarray) -> np.ndarray:
    hashes.sort()
    return np.unique(hashes[1:][hashes[1:] == hashes[:-1]])[:_MOST_FOUND].copy()
