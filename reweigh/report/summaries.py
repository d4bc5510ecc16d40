"""What the plots show: sums over a log's blocks, and estimates as rows."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from reweigh.data.log import BanditLog, header_of, sample_of
from reweigh.data.places import by_bin, by_place
from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation._weights import PolicyTally, action_plays, action_totals
from reweigh.evaluation.diagnostics._sampling import stream
from reweigh.policy.matching import uniform
from reweigh.protocols import AnyPolicy
from reweigh.report.rendering import BLUE, GREEN, GREY, INK, RED

_WINDOWS, _WINDOW_CELLS = 60, 2_000_000
_STEPS_A_DECADE, _DECADES = 20, (-7, 101)  # of the weights' histogram
_TRUTH_NAMES = {
    "true_value": "Policy, true value",
    "holdout_value": "Policy, on unseen rows",
    "optimal_value": "Best possible",
}


class Timeline:
    """Means over consecutive windows of rounds."""

    def __init__(self, log: BanditLog) -> None:
        self.log = log = by_bin(log)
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

    def shares_of(self, shown: np.ndarray) -> list[tuple[str, float, float]]:
        """The policy's and the logger's share of each of those actions, and then of the rest."""
        rows = [(str(self.labels[a]), self.shares[a], float(self.logged_shares[a])) for a in shown]
        if len(rest := np.setdiff1d(np.arange(len(self.labels)), shown)):
            name = f"{len(rest):,} other{'s' * (len(rest) > 1)}"
            rows.append((name, self.shares[rest].sum(), self.logged_shares[rest].sum()))
        return rows


class Mark(NamedTuple):
    name: str
    value: float
    colour: str
    estimate: Estimate | None = None  # None for a value that is known
    digits_of: Estimate | None = None  # whose interval says how many digits mean something

    def text(self, value: float) -> str:
        if not math.isfinite(value):
            return {math.inf: "∞", -math.inf: "−∞"}.get(value, "unknown")
        source = self.estimate or self.digits_of
        return f"{value:.6g}" if source is None else source._number(value)

    def interval(self) -> str:
        if self.estimate is None:
            return ""
        lower, upper = map(self.text, (self.estimate.lower, self.estimate.upper))
        return f"{lower} to {upper} ({100 * (1 - self.estimate.alpha):.10g}%)"


def value_marks(estimate: Estimate | None, truth: Mapping[str, float | None]) -> list[Mark]:
    marks = []
    if estimate is not None:
        marks.append(Mark("Policy, estimated", estimate.value, BLUE, estimate))
        marks.append(Mark("Logger, observed", estimate.logged_value, GREY, None, estimate))
    known = ((name, value) for name, value in truth.items() if value is not None)
    return marks + [Mark(_TRUTH_NAMES.get(n, n), value, INK, None, estimate) for n, value in known]


def difference_mark(comparison: Estimate) -> Mark:
    colour = {"better": GREEN, "worse": RED}.get(comparison._direction(), GREY)
    return Mark(f"vs {comparison._baseline_name()}", comparison.value, colour, comparison)
