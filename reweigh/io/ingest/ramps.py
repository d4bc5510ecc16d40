"""When the split of a randomised test changed, as it does when the test is ramped up.

The cuts are found by binary segmentation of the actions' likelihood. A needless cut costs next to
nothing. One that is missed biases an estimate by about z·ρ standard errors, where z is how far the
shares differ across it and ρ is its correlation with the reward. So where rewards change too, less
evidence is asked of the shares.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, chdtri, ndtri, xlogy

from reweigh.data.units import centred

_GROUPS = 32  # more actions than these are counted in groups
_GRID = 256  # cuts that are tried, before the best is moved to its exact place
_REACHES = np.array([[_GRID], [32], [8], [2]])  # on each side; the short ones find an outage
_LEVEL = 1e-6  # of one cut, of the many that are tried
_HARMFUL, _LEAST_Z, _REWARD_ALARM = 0.4, 2.0, 5.0  # standard errors
_FEWEST_PLAYS = 10
_LEAP, _LEAP_ALARM = math.log(1.5), 4.0  # in an action's log odds; standard errors
_TELLING = 0.5  # a correlation with the reward


class Tosses(NamedTuple):
    """The draws of the action."""

    actions: np.ndarray
    weights: np.ndarray  # how many independent tosses each is worth
    rewards: np.ndarray

    def take(self, rows: np.ndarray) -> "Tosses":
        return Tosses(self.actions[rows], self.weights[rows], self.rewards[rows])


class SplitHistory:
    """Draws in time order. A cut is a place among the `edges`, which lie between two times."""

    def __init__(self, draws: Tosses, times: np.ndarray) -> None:
        self.edges = np.flatnonzero(np.diff(times, prepend=-np.inf, append=np.inf))
        groups = np.unique(draws.actions % _GROUPS, return_inverse=True)[1]
        order = groups.argsort(kind="stable")
        self._offsets = np.arange(groups.max() + 1) * len(times)
        self._freedom = max(groups.max(), 1)
        self._keys = self._offsets[groups[order]] + order
        self._tosses = np.append(0, draws.weights[order].cumsum())
        residuals = centred(groups, draws.rewards / (np.abs(draws.rewards).max() or 1))
        self._moments = [np.append(0, (draws.weights * residuals**n).cumsum()) for n in range(3)]

    def cuts(self, histories: int, by_rewards: bool) -> np.ndarray:
        """With the two ends. So many `histories` share the risk of a needless cut."""
        bar = chdtri(self._freedom, _LEVEL / histories)
        cuts = [0, len(self.edges) - 1]
        stretches = [(0, len(self.edges) - 1)]
        while stretches:
            start, stop = stretches.pop()
            if stop - start < 2:
                continue
            grid = np.unique(np.linspace(start, stop, _GRID + 1).astype(int))
            cut = self._change(grid, bar) or (self._harmful_cut(grid) if by_rewards else None)
            if cut:
                cuts.append(cut)
                stretches += [(start, cut), (cut, stop)]
        return np.sort(cuts)

    def is_ramp(self, cuts: np.ndarray) -> bool:
        """Whether the shares leap at a cut, and the rewards do not follow from the stretch.

        Along a date that came after the action, they change little or by degrees.
        """
        starts, inner, stops = cuts[:-2], cuts[1:-1], cuts[2:]
        reach = np.minimum(inner - starts, stops - inner) // 4 + 1
        odds, variance = [], np.zeros(1)
        for plays in (self._plays(inner - reach, inner), self._plays(inner, inner + reach)):
            own, others = plays + 0.5, plays.sum(axis=1, keepdims=True) - plays + 0.5
            odds.append(np.log(own / others))
            variance = variance + 1 / own + 1 / others
        leaps = np.abs(odds[0] - odds[1]) - _LEAP_ALARM * np.sqrt(variance)
        return bool(leaps.max() > _LEAP and self._ties(starts, inner, stops).max() < _TELLING)

    def _change(self, grid: np.ndarray, bar: float) -> int | None:
        """The surest change of the shares, if any is beyond chance."""
        inner = np.arange(1, len(grid) - 1)
        starts, stops = (grid.take(inner + side * _REACHES, mode="clip") for side in (-1, 1))
        deviances = self._deviances(starts, grid[inner], stops)
        if deviances.max() < bar:
            return None
        best = np.unravel_index(deviances.argmax(), deviances.shape)
        near = np.arange(grid[best[1]] + 1, grid[best[1] + 2])
        return int(near[self._deviances(starts[best], near, stops[best]).argmax()])

    def _harmful_cut(self, grid: np.ndarray) -> int | None:
        start, cuts, stop = grid[0], grid[1:-1], grid[-1]
        chances = chdtrc(self._freedom, self._deviances(start, cuts, stop).clip(0))
        z, ties = -ndtri(chances / 2), self._ties(start, cuts, stop)
        before, after = self._plays(start, cuts), self._plays(cuts, stop)
        is_played = (np.minimum(before, after) >= _FEWEST_PLAYS) | (before + after == 0)
        is_real = ties * math.sqrt(self.edges[stop] - self.edges[start]) > _REWARD_ALARM
        biases = z * ties * (is_real & (z > _LEAST_Z) & is_played.all(axis=1))
        return int(cuts[biases.argmax()]) if biases.max() > _HARMFUL else None

    def _plays(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """With a last axis for the actions."""
        first, last = (
            self._keys.searchsorted(self.edges[cuts][..., None] + self._offsets)
            for cuts in (starts, stops)
        )
        return self._tosses[last] - self._tosses[first]

    def _deviances(self, starts: np.ndarray, cuts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        before, after = self._plays(starts, cuts), self._plays(cuts, stops)
        return 2 * (log_likelihood(before) + log_likelihood(after) - log_likelihood(before + after))

    def _ties(self, starts: np.ndarray, cuts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The correlation of the reward with being on one side of each cut."""
        (n, total, squares), (m, other_total, other_squares) = (
            [sums[self.edges[last]] - sums[self.edges[first]] for sums in self._moments]
            for first, last in ((starts, cuts), (cuts, stops))
        )
        spread = (squares + other_squares) * (n + m) - (total + other_total) ** 2
        return np.abs(total * m - other_total * n) / np.sqrt((n * m * spread).clip(1e-9))


def log_likelihood(plays: np.ndarray) -> np.ndarray:
    """Of the plays in each row, under their own shares."""
    totals = plays.sum(axis=-1)
    return xlogy(plays, plays).sum(axis=-1) - xlogy(totals, totals)
