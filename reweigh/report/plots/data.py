"""What the plots show, summed over a log block by block."""

import numpy as np

from reweigh.data.log import (
    BanditLog,
    by_place,
    header_of,
    sample_of,
)
from reweigh.evaluation._weights import PolicyTally, action_plays, action_totals
from reweigh.evaluation.diagnostics._sampling import stream
from reweigh.policy.matching import uniform
from reweigh.protocols import AnyPolicy

_WINDOWS, _WINDOW_CELLS = 60, 2_000_000
_STEPS_A_DECADE, _DECADES = 20, (-7, 101)  # of the weights' histogram


class Timeline:
    """Means over consecutive windows of rounds."""

    def __init__(self, log: BanditLog) -> None:
        self.log = log = by_place(log)
        self.labels = header_of(log).true_labels
        count = min(
            _WINDOWS, len(log), max(len(log) // 25, 10), _WINDOW_CELLS // len(self.labels) or 1
        )
        self.edges = log.first_round + np.arange(count + 1) * len(log) // count
        self.rewards = np.zeros(count)
        self.regrets = None if sample_of(log).regrets is None else np.zeros(count)
        self.shares = np.zeros((count, len(self.labels)))  # mean g_t, or else the share of plays
        for block in stream(log):
            cuts = (self.edges - block.first_round).clip(0, len(block)).tolist()
            for window in np.flatnonzero(np.diff(cuts)).tolist():
                size = self.edges[window + 1] - self.edges[window]
                self._add(window, block[cuts[window] : cuts[window + 1]], size)

    def _add(self, window: int, block: BanditLog, size: int) -> None:
        self.rewards[window] += block.rewards.sum() / size
        if self.regrets is not None and block.regrets is not None:
            self.regrets[window] += block.regrets.sum()
        if block.probabilities is None:
            self.shares[window] += action_plays(block) / size
        else:
            self.shares[window] += action_totals(block.probabilities, block) / size


class PolicyProfile:
    """A policy on a log: the histogram of its weights, and its share of each action."""

    def __init__(self, log: BanditLog, policy: AnyPolicy | None = None) -> None:
        self.log = log = by_place(log)
        self.labels = header_of(log).true_labels
        self.tally = PolicyTally(log, policy)
        bins = (_DECADES[1] - _DECADES[0]) * _STEPS_A_DECADE
        self.counts, self.totals = np.zeros((2, bins))
        self.smallest = np.full(bins, np.inf)
        self.logged_shares, self.uniform_shares = np.zeros((2, len(self.labels)))
        for block in stream(log, dense=not self.tally.is_uniform):
            weights = self.tally.add(block)
            weights = weights[weights > 0]
            steps = ((np.log10(weights) - _DECADES[0]) * _STEPS_A_DECADE).clip(0, bins - 1)
            steps = steps.astype(int)
            self.counts += np.bincount(steps, minlength=bins)
            self.totals += np.bincount(steps, weights, bins)
            np.minimum.at(self.smallest, steps, weights)
            self.logged_shares += action_plays(block) / len(log)
            if block.masks is None:
                self.uniform_shares += len(block) / len(log) / log.n_actions
            elif self.tally.is_uniform:
                self.uniform_shares += action_totals(
                    uniform(len(block), block.n_actions, block.masks), block
                ) / len(log)

    @property
    def shares(self) -> np.ndarray:
        return self.uniform_shares if self.tally.is_uniform else self.tally.support.shares
