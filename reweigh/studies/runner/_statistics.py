"""Summaries over seeds. Intervals are 95%, and NaN where one seed gives none."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

_RESAMPLES = 400


class Band(NamedTuple):
    mean: float
    lower: float
    upper: float

    def text(self, style: str = ".3g") -> str:
        if math.isnan(self.mean):
            return "undefined"
        ends = "" if math.isnan(self.lower) else f" [{self.lower:{style}}, {self.upper:{style}}]"
        return f"{self.mean:{style}}{ends}"

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.mean, f"{name}_lower": self.lower, f"{name}_upper": self.upper}


def mean_band(values: np.ndarray, together: int = 1) -> Band:
    """The mean of one value a seed, with Student's interval. That many hold `together`."""
    mean, n = float(np.mean(values)), len(values)
    if n < 2:
        return Band(mean, math.nan, math.nan)
    half = float(stats.t.ppf(1 - 0.025 / together, n - 1) * np.std(values, ddof=1) / math.sqrt(n))
    return Band(mean, mean - half, mean + half)


def share_band(hits: np.ndarray) -> Band:
    """The share of seeds in which something happened, with Clopper and Pearson's interval."""
    found = stats.binomtest(int(hits.sum()), len(hits))
    return Band(found.statistic, *found.proportion_ci())


def log_slope(rounds: np.ndarray, means: np.ndarray) -> float:
    """The least-squares slope on log-log axes; NaN if a mean has reached zero."""
    if not (means > 0).all():
        return math.nan
    return float(np.polyfit(np.log(rounds), np.log(means), 1)[0])


def resampled(statistic: Callable[[np.ndarray], float], runs: np.ndarray) -> Band:
    """A statistic of the means over axis 0, with a bootstrap interval that keeps each run whole."""
    value, n = statistic(runs.mean(axis=0)), len(runs)
    if n < 2:
        return Band(value, math.nan, math.nan)
    shares = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), _RESAMPLES) / n
    again = [statistic(means) for means in np.einsum("bn,n...->b...", shares, runs)]
    lower, upper = np.quantile(again, [0.025, 0.975])
    return Band(value, float(lower), float(upper))


def paired_verdict(ours: np.ndarray, theirs: np.ndarray) -> str:
    """Whether our losses are "better" (lower) or "worse" than theirs, seed by seed."""
    difference = mean_band(ours - theirs)
    return "better" if difference.upper < 0 else "worse" if difference.lower > 0 else "undecided"
