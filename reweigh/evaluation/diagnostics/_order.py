"""Noticing a log that was sorted by its actions or rewards, and so is not in time order."""

import math

import numpy as np

from reweigh.data.rounds import Rounds
from reweigh.evaluation._weights import inverse

_ALARM = 6.0  # standard errors
_HEAVIEST = 100.0
_LOG_CHANCE = -20.0
_SORTED = 0.1  # of the changes of action that a shuffled log would have


class OrderTest:
    """Takes a log's independent draws, a block at a time."""

    def __init__(self, n_actions: int) -> None:
        self._n_actions, self._plays = n_actions, np.zeros(n_actions)
        self._rounds = self._repeated_rounds = 0
        self._repeats = self._repeat_squares = self._expected = 0.0
        self._rises = self._falls = self._first_change = self._last_change = 0
        self._last: tuple[int, float] | None = None

    def add(self, block: Rounds) -> None:
        action, reward = self._last or (-1, block.rewards[0])
        self._last = block.actions[-1], block.rewards[-1]
        # In time order, 1{A_t = A_t-1} / g_t has mean at most 1, however the logger adapts.
        repeated = np.append(block.actions[0] == action, block.actions[1:] == block.actions[:-1])
        self._repeated_rounds += int(np.count_nonzero(repeated))
        self._plays += np.bincount(block.actions, minlength=self._n_actions)
        weights = inverse(block.propensities)
        # This has mean 1 too, and grows with the repeats if all propensities are too small.
        self._expected += float(weights.sum()) / self._n_actions
        weights = weights.clip(0, _HEAVIEST) * repeated
        self._repeats += float(weights.sum())
        self._repeat_squares += float(weights @ weights)
        if not (self._rises and self._falls):
            steps = np.diff(block.rewards, prepend=reward)
            if len(changes := np.flatnonzero(steps)):
                self._first_change = self._first_change or self._rounds + int(changes[0])
                self._last_change = self._rounds + int(changes[-1])
            self._rises += int((steps > 0).sum())
            self._falls += int((steps < 0).sum())
        self._rounds += block.size

    def is_sorted(self) -> bool:
        """Whether by reward, or by action so strictly that no change of the shares explains it."""
        expected = self._rounds - float(self._plays @ self._plays) / self._rounds
        changes = self._rounds - self._repeated_rounds
        return self._sorted_by_reward() or (
            changes < _SORTED * expected and self._grouped_by_action()
        )

    def finding(self) -> str | None:
        """What is wrong with the order, if anything is."""
        if self._sorted_by_reward():
            cause = "sorted by reward"
        elif self._grouped_by_action():
            cause = "grouped by action, or else their propensities are wrong"
        else:
            return None
        return f"The rows are {cause}. A log must be in time order: sort it, or give --time."

    def _grouped_by_action(self) -> bool:
        if self._repeated_rounds < self._rounds / 2:  # live systems are often a little sticky
            return False
        excess = self._repeats - max(self._rounds, self._expected)
        # Squares about 1, not about the mean, which is what the martingale bound needs.
        squares = self._repeat_squares - 2 * self._repeats + self._rounds
        return excess > max(_ALARM * math.sqrt(max(squares, 0)), 0.2 * self._repeats)

    def _sorted_by_reward(self) -> bool:
        if bool(self._rises) == bool(self._falls):
            return False
        # By chance, the rewards on one side of a change all come first once in this many orders.
        rounds, middle = self._rounds, (self._first_change + self._last_change) // 2
        orders = (
            math.lgamma(rounds + 1) - math.lgamma(middle + 1) - math.lgamma(rounds - middle + 1)
        )
        return -orders < _LOG_CHANCE and min(middle, rounds - middle) >= 10
