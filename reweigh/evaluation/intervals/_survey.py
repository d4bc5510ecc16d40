"""What a log is like, whatever the policy: its rewards, its actions and its exploration."""

import math
from typing import Any, NamedTuple

import numpy as np

from reweigh._core.log import BanditLog
from reweigh._support.validation import real_number, refuse_rows
from reweigh.evaluation.diagnostics._order import OrderTest

Range = tuple[float, float]
UNBOUNDED: Range = (-math.inf, math.inf)

_CLICK_ROUNDS = 30  # so many rewards, all 0 or 1, are taken to be clicks
_FLOOR_DECAY = 0.8
_FLOOR_EDGES = np.logspace(-12, -1, 111)


def as_range(reward_range: Any) -> Range | None:
    if reward_range is None:
        return None
    if np.shape(reward_range) != (2,):
        raise ValueError(f"reward_range must be a pair (lowest, highest), not {reward_range!r}")
    low, high = (real_number("each end of reward_range", end) for end in reward_range)
    if low >= high:
        raise ValueError(f"reward_range must go from lower to higher, not {reward_range!r}")
    return low, high


class Events(NamedTuple):
    """Rewards seen as a usual value and, now and then, a jump away from it."""

    usual: float
    jump: float  # negative for failures; E[jump²]/E[jump] if jumps differ in size
    two_valued: bool


class Survey:
    def __init__(self, log: BanditLog, reward_range: Range | None) -> None:
        self.stated_range = reward_range
        self.first_round = log.first_round
        self.rounds = 0
        self.origin = 0.0
        """The first reward. Sums are taken from here, so a large common offset costs no digits."""
        self.low, self.high = math.inf, -math.inf
        self.order = OrderTest()
        self.timeless = False
        """Whether the rounds are taken as one batch, because their order is not that of time."""
        self.played = np.zeros(log.n_actions, dtype=bool)
        self._log_warnings = log.warnings
        self._at_low = self._at_high = 0
        self._sum = self._squares = 0.0
        self._exploration = np.zeros(len(_FLOOR_EDGES) + 1, dtype=np.int64)

    def add(self, block: BanditLog) -> np.ndarray:
        """Returns the block's rewards less the origin."""
        rewards = block.rewards
        low, high = float(rewards.min()), float(rewards.max())
        self._refuse_outside(block, low, high)
        if not self.rounds:
            self.origin = float(rewards[0])
        if low <= self.low:
            self._at_low = self._at_low * (low == self.low) + int((rewards == low).sum())
        if high >= self.high:
            self._at_high = self._at_high * (high == self.high) + int((rewards == high).sum())
        self.low, self.high = min(low, self.low), max(high, self.high)
        shifted = rewards - self.origin
        self._sum += float(shifted.sum())
        self._squares += float(shifted @ shifted)
        self.rounds += len(block)
        if not self.played.all():
            self.played[block.actions] = True
        self._add_exploration(block)
        self.order.add(block)
        return shifted

    @property
    def mean(self) -> float:
        return self.origin + self._sum / self.rounds

    @property
    def variance(self) -> float:
        return max(self._squares / self.rounds - (self._sum / self.rounds) ** 2, 0.0)

    @property
    def range(self) -> Range:
        """Where any action's mean reward must lie."""
        if self.stated_range is not None:
            return self.stated_range
        return (0.0, 1.0) if self._clicks and self.rounds >= _CLICK_ROUNDS else UNBOUNDED

    def events(self) -> list[Events]:
        """Each way in which these rewards can be read as rare events."""
        if self._clicks and self.stated_range is None:
            low, high = self.range
        elif self.low == self.high:
            low, high = self.stated_range or UNBOUNDED
        elif self._at_low + self._at_high == self.rounds >= _CLICK_ROUNDS:
            low, high = self.low, self.high
        else:
            ends = ((self.low, self._at_low), (self.high, self._at_high))
            gaps = [end - self.mean for end, count in ends if count > max(self.rounds / 2, 1)]
            return [
                Events(self.mean + gap, -gap - self.variance / gap, False) for gap in gaps if gap
            ]
        if math.isinf(low):
            return []
        exact = {self.low, self.high} <= {low, high}
        return [Events(low, high - low, exact), Events(high, low - high, exact)]

    def warnings(self) -> list[str]:
        found = list(self._log_warnings)
        if disorder := self.order.finding():
            found.append(disorder + " This estimate does without the order." * self.timeless)
        if self.low == self.high and self.stated_range is None:
            assumed = (
                "The interval assumes that rewards are 0 or 1"
                if self.range != UNBOUNDED
                else "That says nothing of how much they can vary"
            )
            found.append(
                f"Every reward is {self.low + 0.0:g}. {assumed}; reward_range would state it."
            )
        floor = (self.first_round + self.rounds) ** -_FLOOR_DECAY
        starved = self._exploration[: _FLOOR_EDGES.searchsorted(floor, "right")].sum()
        if starved > 0.01 * self.rounds:
            found.append(
                f"The logger seems to have no exploration floor, like plain Thompson sampling: in "
                f"{starved / self.rounds:.0%} of rounds some action had almost no chance. "
                "Intervals for policies that use such actions can be far too narrow, above all "
                "when only the chosen propensities are logged. Method 'anytime' holds regardless; "
                "for the next log, give the logger a floor."
            )
        return found

    @property
    def _clicks(self) -> bool:
        two_valued = self._at_low + self._at_high >= self.rounds
        return two_valued and {self.low, self.high} <= {0.0, 1.0}

    def _refuse_outside(self, block: BanditLog, low: float, high: float) -> None:
        least, most = self.stated_range or (-1e50, 1e50)
        if low < least or high > most:
            limit = "reward_range" if self.stated_range else "the range that can be worked with,"
            refuse_rows(
                (block.rewards < least) | (block.rewards > most),
                lambda row: (
                    f"the reward {block.rewards[row]:g} is outside {limit} ({least:g}, {most:g})"
                ),
                block.first_round - self.first_round,
            )

    def _add_exploration(self, block: BanditLog) -> None:
        """Count rounds by K times their least probability, or by an upper bound on that."""
        floor = (block.first_round + len(block)) ** -_FLOOR_DECAY  # no later floor is higher
        allowed = block.n_actions if block.masks is None else block.masks.sum(axis=1)
        if block.probabilities is not None:
            if block.probabilities.min() * np.min(allowed) >= floor:
                return
            where = True if block.masks is None else block.masks
            least = block.probabilities.min(axis=1, where=where, initial=1)
        else:
            others = (1 - block.propensities) / np.maximum(allowed - 1, 1) + (allowed == 1)
            least = np.minimum(block.propensities, others)
        least *= allowed
        slots = _FLOOR_EDGES.searchsorted(least[least < floor], "right")
        self._exploration += np.bincount(slots, minlength=len(self._exploration))
