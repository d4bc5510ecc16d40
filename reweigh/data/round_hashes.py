"""Hashes that know a round in another file, whatever its column order or number format.

Policy files store them, so they must never change.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from reweigh._support.labels import label_text
from reweigh.data.columns import Columns, select_columns
from reweigh.data.extras import mix
from reweigh.data.log import (
    BanditLog,
    columns_of,
    header_of,
    rounds_of,
)
from reweigh.data.rounds import as_written, played_actions

_DROPPED_BITS = np.uint64(44)  # leaves two or three digits, which survive rounding in an export


def all_hashed(log: BanditLog, features: Sequence[str]) -> np.ndarray:
    """A row for the outcomes, and one for the whole rounds."""
    hashed = [np.stack(hashes) for _, *hashes in hashed_blocks(log, features)]
    return np.hstack([np.empty((2, 0), dtype=np.uint64), *hashed])


def hashed_blocks(
    log: BanditLog, features: Sequence[str]
) -> Iterator[tuple[BanditLog, np.ndarray, np.ndarray]]:
    """Each block, with the hashes of its outcomes and of its whole rounds."""
    # A model without feature names takes as many columns under any names.
    by_position = len(features) == len(log.feature_names) and not {*features} & {*log.feature_names}
    for block in log.blocks():
        columns = columns_of(block)
        outcomes = _outcome_hashes(
            block, columns if by_position else select_columns(features, columns)
        )
        yield block, outcomes, _row_hashes(block, outcomes)


def _outcome_hashes(block: BanditLog, contexts: Columns) -> np.ndarray:
    """Of what the world gave in each round: its context and its reward."""
    total = mix(_number_hashes(block.rewards))
    for name, values in zip(contexts.names, contexts.matrix.T, strict=True):
        if name in contexts.categories:
            codes, inverse = np.unique(np.nan_to_num(values, nan=-1), return_inverse=True)
            levels = contexts.categories[name]
            total += _text_hashes("nan" if c < 0 else levels[int(c)] for c in codes)[inverse]
        else:
            total += _number_hashes(values)
    return total


def _row_hashes(block: BanditLog, outcomes: np.ndarray) -> np.ndarray:
    """Of each whole round: its outcome, its action and its propensity, if that was logged.

    One that was worked out from the log would differ in a longer export of it.
    """
    even = np.array([1 / block.n_actions])
    header = header_of(block)
    chances = even if header.assignment else as_written(header, rounds_of(block)).propensities
    return mix(mix(outcomes ^ action_hashes(block)) ^ _number_hashes(chances))


def action_hashes(block: BanditLog) -> np.ndarray:
    """Of each played action's label or amount, in 32 bits."""
    header = header_of(block)
    if (amounts := rounds_of(block).amounts) is not None:
        return _number_hashes(amounts).astype(np.uint32)
    played, inverse = np.unique(played_actions(header, rounds_of(block)), return_inverse=True)
    texts = (label_text(header.true_labels[action]).encode() for action in played)
    return np.array([zlib.crc32(text) for text in texts], dtype=np.uint32)[inverse]


def window_hashes(rows: np.ndarray, window: int) -> np.ndarray:
    """Of each run of `window` rows, built by joining ever longer runs."""
    width = 1
    while width < window:
        step = min(width, window - width)
        rows = mix(rows[:-step]) ^ rows[step:]
        width += step
    return rows


def _number_hashes(values: np.ndarray) -> np.ndarray:
    bits = np.where(np.isnan(values), np.inf, values + 0.0).view(np.uint64)
    # Bins are offset by a third, so that no round decimal or binary number lies on an edge.
    offset = (np.uint64(1) << _DROPPED_BITS) // np.uint64(3)
    return mix(((bits + offset) >> _DROPPED_BITS) + np.uint64(1))


def _text_hashes(texts: Iterable[str]) -> np.ndarray:
    """Text that is a number hashes as that number, since another reading may take it as one."""
    numbers, checksums = [], []
    for text in texts:
        try:
            numbers.append(float(text))
            checksums.append(0)
        except ValueError:
            numbers.append(0.0)
            checksums.append(zlib.crc32(text.encode()))
    return _number_hashes(np.array(numbers)) ^ mix(np.array(checksums, dtype=np.uint64))
