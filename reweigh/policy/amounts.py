"""How a learned policy turns its scores into an amount."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from reweigh._support.documents import Document
from reweigh.data.amounts import Grid
from reweigh.data.extras import mix
from reweigh.data.rounds import Rounds
from reweigh.models.pairs import context_keys
from reweigh.policy.selectors import BestBand

_WIDEST = 0.2  # of the range
_MANY_CONTEXTS = 100  # then fixed draws move the value by a tenth of its spread within a band


@dataclass(frozen=True)
class Amounts:
    """A policy plays a band of so many `cells` of its grid, or with None whatever its rule says.

    If `hashed`, a hash of the context can stand in for the draw within the band. That is the same
    policy only where contexts seldom recur.
    """

    grid: Grid
    hashed: bool
    cells: int | None = None

    @classmethod
    def of(cls, grid: Grid, contexts: np.ndarray) -> Self:
        """For a policy that learned from these encoded contexts."""
        counts = np.unique(context_keys(contexts), return_counts=True)[1]
        return cls(grid, bool(len(contexts) ** 2 >= _MANY_CONTEXTS * (counts @ counts)))

    @property
    def band(self) -> BestBand | None:
        return None if self.cells is None else BestBand(self.grid, self.cells)

    def uniforms(self, contexts: np.ndarray) -> np.ndarray:
        return (mix(context_keys(contexts)) >> np.uint64(11)) / 2**53

    def describe(self) -> str:
        if self.cells is None:
            return f"Each stretch of the range {self.grid} is played by a uniform draw from it."
        width = self.grid.length * self.cells / self.grid.cells
        return (
            f"The actions are amounts {self.grid}. It draws one uniformly from the band of width "
            f"{width:.3g} whose mean reward is predicted to be best."
        )

    def state(self) -> Document:
        return vars(self) | {"grid": self.grid.state()}

    @classmethod
    def from_state(cls, state: Document) -> Self:
        found = cls(Grid.from_state(state["grid"]), state["hashed"], state["cells"])
        if found.cells is not None and found.cells not in range(1, found.grid.cells + 1):
            raise ValueError("the band does not fit in the range")
        return found


def band_cells(
    grid: Grid, scores: np.ndarray, sample: Rounds, residuals: np.ndarray, rounds: int
) -> int:
    """The width at which the policy's value, less its standard error on so many rounds, is best.

    A wider band earns less, as the model's `scores` in a sample of the rounds say. But more plays
    fall in it, so the variance, which the model's `residuals` there give, falls in proportion.
    """
    widths = np.unique(np.geomspace(1, max(_WIDEST * grid.cells, 1), 10).round().astype(int))
    known, values = np.where(scores > -np.inf, scores, 0), []
    for cells in widths:
        chances = BestBand(grid, cells).best(scores)
        values.append(np.vdot(chances, known) / len(scores))
    weights = chances[np.arange(sample.size), sample.actions] / sample.propensities
    if not weights.any():
        return int(widths[-1])
    variances = weights**2 @ residuals**2 / weights.sum() * widths[-1] / widths
    return int(widths[np.argmax(values - np.sqrt(variances / rounds))])
