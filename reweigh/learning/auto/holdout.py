"""Fitting a family on the earlier contexts, and judging it on the later ones."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from reweigh.learning.auto.links import Link
from reweigh.learning.auto.model import Family, FittedModel
from reweigh.learning.auto.pooled_rounds import PooledRounds, evenly
from reweigh.learning.auto.stack import standard_gain

MakeFamily = Callable[[PooledRounds, int], Family]  # from cells, and the first later context


@dataclass(frozen=True)
class Tuned:
    """A family and link, with the penalty that did best on the later contexts."""

    kind: str
    make_family: MakeFamily
    family: Family
    link: Link
    penalty: float
    fit: FittedModel  # on the earlier contexts
    means: np.ndarray  # of the later ones

    @property
    def name(self) -> str:
        return self.kind if self.link.kind == "direct" else f"{self.kind} ({self.link.kind})"


def first_later(cells: PooledRounds) -> int:
    """Where the last quarter of the contexts starts, moved so that it splits no unit."""
    wanted = len(cells.features) * 3 // 4
    firsts = np.flatnonzero(np.diff(cells.unit)) + 1
    return int(firsts[np.abs(firsts - wanted).argmin()]) if len(firsts) else wanted


class Holdout:
    """The contexts from `later` on judge what was fitted on those before."""

    def __init__(self, cells: PooledRounds, later: int) -> None:
        self.cells, self.later, self.stop = cells, later, len(cells.features)
        self._own = own = cells.between(later, self.stop)
        self._played = cells.context[own] - later, cells.action[own]
        # Full importance weights would judge a model on all actions alike, but by so few rounds
        # that the choice is mostly noise.
        self.weights = cells.weight[own] * cells.importance[own] ** 0.125
        self.units = cells.unit[cells.context[own]]

    def sample(self, earlier: int, later: int) -> "Holdout":
        """The same, on at most so many evenly spaced contexts from each side."""
        sides = evenly(0, self.later, earlier), evenly(self.later, self.stop, later)
        return Holdout(self.cells.take(np.concatenate(sides)), len(sides[0]))

    def tune(
        self, kind: str, make_family: MakeFamily, link: Link, family: Family | None = None
    ) -> Tuned:
        """Weaken the penalty until the later contexts are clearly predicted worse."""
        family = family or make_family(self.cells, self.later)
        earlier = self.cells.without(self.later, self.stop)
        fit, tried, risks = None, [], []
        penalties, slack = family.penalties(link), 1.002 + 3 / len(self.weights)
        for penalty in penalties[penalties <= max(earlier.weight.sum() / 4, penalties.min())]:
            fit = family.fit(earlier, link, penalty, fit)
            tried.append((float(penalty), fit, family.means(fit, self.later, self.stop)))
            risks.append(self.risk(tried[-1][2]))
            behind = len(risks) - 1 - int(np.argmin(risks))
            levelled_off = len(risks) > 2 and risks[-2] - risks[-1] < 0.002 * (risks[0] - risks[-1])
            if risks[-1] > slack * min(risks) or behind >= 2 or (levelled_off and not behind):
                break
        return Tuned(kind, make_family, family, link, *tried[int(np.argmin(risks))])

    def errors(self, means: np.ndarray) -> np.ndarray:
        """Predicted less observed, for each later cell."""
        return means[self._played] - self.cells.reward[self._own]

    def risk(self, means: np.ndarray) -> float:
        return float(np.average(self.errors(means) ** 2, weights=self.weights))

    def best(self, candidates: list[Tuned]) -> Tuned:
        return min(candidates, key=lambda each: self.risk(each.means))

    def lead(self, means: np.ndarray, over: np.ndarray) -> float:
        """How much better `means` predict than `over`, in standard errors."""
        return standard_gain(self.errors(over), self.errors(means), self.weights, self.units)

    def variance(self, means: np.ndarray) -> float:
        """The mean squared error of a single later round, with every cell counted once."""
        count = self.cells.count[self._own]
        averaged_away = (self.cells.repeat_variance() or 0.0) * (1 - 1 / count)
        return float((self.errors(means) ** 2 + averaged_away).mean())
