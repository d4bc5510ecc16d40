"""What a log's rewards and actions are like, whatever the policy."""

import math
from collections.abc import Sequence

import numpy as np

from reweigh._support.validation import real_number
from reweigh.data.log import BanditLog

Range = tuple[float, float]
UNBOUNDED: Range = (-math.inf, math.inf)

_CLICK_ROUNDS = 30  # so many rewards, all 0 or 1, are taken to be clicks


def as_range(reward_range: Sequence[float] | None) -> Range | None:
    if reward_range is None:
        return None
    if np.shape(reward_range) != (2,):
        raise ValueError(f"reward_range must be a pair (lowest, highest), not {reward_range!r}")
    low, high = (real_number("each end of reward_range", end) for end in reward_range)
    if low >= high:
        raise ValueError(f"reward_range must go from lower to higher, not {reward_range!r}")
    return low, high


class Survey:
    def __init__(self, log: BanditLog, reward_range: Range | None, is_metric: bool = False) -> None:
        self.stated_range, self._is_metric = reward_range, is_metric
        self.rounds = 0
        self.origin = float(log[:1].rewards[0])
        """Sums are taken from this reward, so that a large common offset costs no digits."""
        self.low, self.high = math.inf, -math.inf
        self.played = np.zeros(log.n_actions, dtype=bool)
        self._clicks = reward_range is None
        self._powers = np.zeros(4)

    def add(self, block: BanditLog) -> None:
        rewards = block.rewards
        self.low = min(float(rewards.min()), self.low)
        self.high = max(float(rewards.max()), self.high)
        self._clicks = self._clicks and bool(((rewards == 0) | (rewards == 1)).all())
        shifted = rewards - self.origin
        squares = shifted * shifted
        self._powers += shifted.sum(), shifted @ shifted, squares @ shifted, squares @ squares
        self.rounds += len(block)
        if not self.played.all():
            self.played[block.actions] = True

    @property
    def mean(self) -> float:
        return self.origin + float(self._powers[0]) / self.rounds

    @property
    def excess_kurtosis(self) -> float:
        """About 1/p for rewards that are rare events of chance p, and 0 for normal ones."""
        m1, m2, m3, m4 = self._powers / self.rounds
        variance = m2 - m1**2
        central = m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4
        return float(central / variance**2 - 3) if variance > 1e-100 else math.inf

    @property
    def range(self) -> Range:
        """Where any reward must lie."""
        is_unseen = self._is_metric and self.low == self.high
        clicks = self._clicks and self.rounds >= _CLICK_ROUNDS and not is_unseen
        return self.stated_range or ((0.0, 1.0) if clicks else UNBOUNDED)
