"""Rows that were exported twice, told from rows that are alike by chance.

Either their times, features or rewards seldom recur, or a long stretch of rows comes again, or
every kind of row comes an even number of times.
"""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from reweigh.data.extras import key_hashes, mix
from reweigh.data.log import BanditLog, header_of, rounds_of
from reweigh.data.rounds import Rounds
from reweigh.evaluation.diagnostics._diagnosis import Finding

_SAMPLE_ROWS = 200_000
_MOST_COPIES = 5  # a value that is more common than this is taken to be an ordinary one
_FEWEST, _LEAST_SHARE, _SERIOUS_SHARE = 10, 0.01, 0.1
_ODD = mix(np.arange(1, 7, dtype=np.uint64)) | np.uint64(1)  # one for each doubling of a window
_WINDOW, _SAMPLE_WINDOWS, _MOST_KINDS = 2 ** len(_ODD), 20_000, 5000
_EVIDENCE = 14.0  # nats: chance alone passes this less than once in a million times


class CopyTest:
    """Groups rounds by their context and time, and again by their reward."""

    def __init__(self, log: BanditLog) -> None:
        roles = header_of(log).roles
        self._log, self._time = log, roles.time
        # One key in so many is kept, which bounds memory and keeps copies together.
        self._step = len(log) // _SAMPLE_ROWS + 1
        self._weight = 0.0
        self._by_context = [np.empty((4, 0), dtype=np.uint64)]
        self._by_reward: list[np.ndarray] = []
        # Rounds that share a coin, or a unit that keeps its action, are alike for good reason.
        self._applies = roles.time is not None or not (log.shared_draws or roles.unit)
        self._is_counted = header_of(log).count is not None
        self._recent = np.empty(0, dtype=np.uint64)
        self._windows: list[np.ndarray] = []  # sampled hashes of runs of rows, and their numbers
        self._window_step = len(log) // _SAMPLE_WINDOWS + 1
        self._kinds: Counter[int] | None = Counter() if self._step == 1 else None

    def add(self, block: BanditLog) -> None:
        if self._is_counted:
            return
        rounds = rounds_of(block)
        keys, paid = self._context_keys(rounds), _reward_keys(rounds.rewards)
        rows = mix(keys + paid + rounds.actions.view(np.uint64) * _ODD[0])
        self._add_rows(block, rows)
        if not self._applies:
            return
        if self._time is not None or self._log.feature_names:
            self._weight += float((1 / rounds.propensities.clip(1e-6, 1)).sum())
            self._by_context.append(self._kept(block, keys, rows))
        self._by_reward.append(self._kept(block, paid, rows))

    def _add_rows(self, block: BanditLog, rows: np.ndarray) -> None:
        if self._kinds is not None:
            kinds, counts = np.unique(rows, return_counts=True)
            self._kinds.update(
                dict(zip(kinds[:_MOST_KINDS].tolist(), counts.tolist(), strict=False))
            )
            self._kinds = self._kinds if len(self._kinds) < _MOST_KINDS else None
        self._recent = np.append(self._recent[1 - _WINDOW :], rows)
        windows = self._recent
        for level, factor in enumerate(_ODD):
            windows = windows[: -(2**level)] * factor + windows[2**level :]
        kept = np.flatnonzero(windows <= (2**64 - 1) // self._window_step)
        numbers = block.first_round + len(block) - len(windows) + kept
        self._windows.append(np.stack([windows[kept], numbers.astype(np.uint64)]))

    def _pasted(self) -> tuple[int, int]:
        """How many rows repeat earlier ones, though none is rare, and the first that does."""
        counts = np.array([*(self._kinds or {}).values()], dtype=int)
        is_uneven = len(np.unique(counts)) > 2  # unlike a grid that was filled in
        if is_uneven and len(counts) * math.log(times := np.gcd.reduce(counts)) > _EVIDENCE:
            return len(self._log) - len(self._log) // int(times), -1
        windows, numbers = np.concatenate(self._windows, axis=1)
        order = windows.argsort(kind="stable")
        _, starts, sizes = np.unique(windows[order], return_index=True, return_counts=True)
        starts = starts[(sizes > 1) & (sizes <= _MOST_COPIES)]
        again = numbers[order][starts + 1].astype(np.int64)
        shifts = again - numbers[order][starts].astype(np.int64)
        if not len(shifts):
            return 0, 0
        distinct, counts = np.unique(shifts, return_counts=True)
        rows, shift = int(counts.max()) * self._window_step, distinct[counts.argmax()]
        # Fewer may be those around a lone click, in rows that are all alike.
        if rows < 3 * _WINDOW or counts.max() < _FEWEST:
            return 0, 0
        return rows + _WINDOW - 1, int(again[shifts == shift].min()) - _WINDOW + 1

    def _context_keys(self, rounds: Rounds) -> np.ndarray:
        keys = (
            _hashes(rounds.contexts) if rounds.contexts.size else np.zeros(rounds.size, np.uint64)
        )
        if self._time is None:
            return keys
        times = rounds.extras[self._time]
        return mix(keys + (key_hashes(times) if times.dtype == object else times.view(np.uint64)))

    def _kept(self, block: BanditLog, keys: np.ndarray, wholes: np.ndarray) -> np.ndarray:
        """For the sampled keys' rounds: the key, a hash of the row, the propensity, the number."""
        rounds, rows = rounds_of(block), np.flatnonzero(keys <= (2**64 - 1) // self._step)
        # A key that is common is of no use, and keeping all its rounds would fill memory.
        rows = rows[np.argsort(keys[rows], kind="stable")]
        keys, first = keys[rows], np.ones(len(rows), dtype=bool)
        first[_MOST_COPIES + 1 :] = keys[_MOST_COPIES + 1 :] != keys[: -_MOST_COPIES - 1]
        rows = rows[first]
        numbers = (block.first_round + rows).astype(np.uint64)
        bits = rounds.propensities[rows].view(np.uint64)
        return np.stack([keys[first], wholes[rows] + bits, bits, numbers])

    def findings(self) -> Iterator[Finding]:
        copies, first = (0, 0) if self._is_counted else max(self._rare_copies(), self._pasted())
        if copies >= max(_FEWEST, _LEAST_SHARE * len(self._log)):
            where = f" (one is round {first:,})" * (first >= 0)
            yield Finding(
                "duplicate_rows",
                f"About {copies:,} rows are exact duplicates of others, more than chance "
                f"explains{where}.",
                "A round that counts twice makes intervals too narrow: remove the copies.",
                serious=copies >= _SERIOUS_SHARE * len(self._log),
            )

    def _rare_copies(self) -> tuple[int, int]:
        if not self._applies:
            return 0, 0
        excess = max(self._weight / len(self._log) / self._log.n_actions, 1)
        by_context, by_reward = _Groups(self._by_context), _Groups(self._by_reward)
        found = [by_context] * by_context.share_draws(excess)
        found += [by_reward] * by_reward.have_equal_sizes()
        return max([(each.copies * self._step, each.first_copy) for each in found], default=(0, 0))


class _Groups:
    """Rounds that share a key, where they are few."""

    def __init__(self, pieces: list[np.ndarray]) -> None:
        table = np.concatenate(pieces, axis=1)
        keys, wholes, chances, numbers = table[:, np.argsort(table[0], kind="stable")]
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))[: len(keys)]
        sizes = np.diff(starts, append=len(keys))
        same = np.minimum.reduceat(wholes, starts) == np.maximum.reduceat(wholes, starts)
        repeated = (sizes > 1) & (sizes <= _MOST_COPIES)
        self._sizes, self._same = np.bincount(sizes, minlength=_MOST_COPIES + 1), same[repeated]
        self._weights = 1 / np.maximum(chances[starts[repeated]].view(np.float64), 1e-6)
        self.copies = int((sizes[repeated & same] - 1).sum())
        self.first_copy = int(numbers[starts[repeated & same] + 1].min()) if self.copies else 0

    def share_draws(self, excess: float) -> bool:
        """Two rounds in one context share their action only as often as its propensity says.

        This bets on that, with a mean of at most 1. Propensities that are too small, by the
        factor `excess`, would pass for evidence.
        """
        winnings = 0.1 + 0.9 * self._same * self._weights / excess
        return bool(excess < 2 and np.log(winnings).sum() > _EVIDENCE)

    def have_equal_sizes(self) -> bool:
        """If f(k) keys occur k times each, then chance keeps k·f(k)² below (k+1)·f(k-1)·f(k+1)."""

        def bound(size: int, side: int) -> float:
            return max(math.sqrt(self._sizes[size]) + 2.5 * side, 0) ** 2

        return any(
            size * bound(size, -1) ** 2 > (size + 1) * bound(size - 1, 1) * bound(size + 1, 1)
            for size in range(2, _MOST_COPIES)
        )


def _reward_keys(rewards: np.ndarray) -> np.ndarray:
    """Multiplicative hashing. It mixes only the top bits well, and those pick the sample."""
    return ~(rewards + 0.0).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def _hashes(matrix: np.ndarray) -> np.ndarray:
    """64 bits for each row."""
    bits = matrix.view(np.uint64)
    factors = mix(np.arange(1, bits.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    # A small whole number's low bits are all 0, and a product would lose its high ones.
    return mix(bits @ factors + bits.byteswap() @ mix(factors))
