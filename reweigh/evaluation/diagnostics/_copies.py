"""Rows that were exported twice, told from rows that are alike by chance.

That takes times, features or rewards that seldom recur: other logs repeat themselves anyway.
"""

import math
from collections.abc import Iterator

import numpy as np

from reweigh._core.extras import key_hashes, mix
from reweigh._core.log import BanditLog, header_of, rounds_of
from reweigh._core.rounds import Rounds
from reweigh.evaluation.diagnostics._diagnosis import Finding

_SAMPLE_ROWS = 200_000
_MOST_COPIES = 5  # a value that is more common than this is taken to be an ordinary one
_FEWEST, _LEAST_SHARE, _SERIOUS_SHARE = 10, 0.01, 0.1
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

    def add(self, block: BanditLog) -> None:
        if not self._applies:
            return
        rounds = rounds_of(block)
        if self._time is not None or self._log.feature_names:
            self._weight += float((1 / rounds.propensities.clip(1e-6, 1)).sum())
            self._by_context.append(self._kept(block, self._context_keys(rounds, slice(None))))
        self._by_reward.append(self._kept(block, _reward_keys(rounds.rewards)))

    def _context_keys(self, rounds: Rounds, rows: np.ndarray | slice) -> np.ndarray:
        keys = _hashes(rounds.contexts[rows])
        if self._time is None:
            return keys
        times = rounds.extras[self._time][rows]
        return mix(keys + (key_hashes(times) if times.dtype == object else times.view(np.uint64)))

    def _kept(self, block: BanditLog, keys: np.ndarray) -> np.ndarray:
        """For the sampled keys' rounds: the key, a hash of the row, the propensity, the number."""
        rounds, rows = rounds_of(block), np.flatnonzero(keys <= (2**64 - 1) // self._step)
        # A key that is common is of no use, and keeping all its rounds would fill memory.
        rows = rows[np.argsort(keys[rows], kind="stable")]
        keys, first = keys[rows], np.ones(len(rows), dtype=bool)
        first[_MOST_COPIES + 1 :] = keys[_MOST_COPIES + 1 :] != keys[: -_MOST_COPIES - 1]
        rows = rows[first]
        chances, actions = rounds.propensities[rows], rounds.actions[rows].astype(np.uint64)
        whole = mix(self._context_keys(rounds, rows) + actions) + _reward_keys(rounds.rewards[rows])
        numbers = (block.first_round + rows).astype(np.uint64)
        bits = chances.view(np.uint64)
        return np.stack([keys[first], mix(whole) + bits, bits, numbers])

    def findings(self) -> Iterator[Finding]:
        if not self._applies:
            return
        log, excess = self._log, max(self._weight / len(self._log) / self._log.n_actions, 1)
        by_context, by_reward = _Groups(self._by_context), _Groups(self._by_reward)
        for groups, beyond_chance in (
            (by_context, by_context.share_draws(excess)),
            (by_reward, by_reward.have_equal_sizes()),
        ):
            share = groups.copies * self._step / len(log)
            if beyond_chance and groups.copies >= _FEWEST and share >= _LEAST_SHARE:
                yield Finding(
                    "duplicate_rows",
                    f"At least {groups.copies:,} rows are exact duplicates of others, more than "
                    f"chance explains (one is round {groups.first_copy:,}).",
                    "A round that counts twice makes intervals too narrow: remove the copies.",
                    serious=share >= _SERIOUS_SHARE,
                )
                return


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
