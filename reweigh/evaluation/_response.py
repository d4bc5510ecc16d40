"""The dose-response curve: what each amount would earn, if it were played for everyone."""

from typing import NamedTuple

import numpy as np

from reweigh.data.amounts import POINT_BAND, Grid
from reweigh.data.log import BanditLog
from reweigh.evaluation._costs import Costs
from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation._evaluation import Evaluation
from reweigh.evaluation._judging import Judging
from reweigh.policy.matching import CONSTANT

_MOST_ROUNDS = 50_000


class DoseResponse(NamedTuple):
    amounts: list[float]
    points: list[Estimate]  # their intervals hold at once
    alpha: float
    valid: bool

    def caption(self) -> str:
        point = self.points[0]
        return (
            f"The mean {point.outcome}{', net of costs,' * bool(point.costs)} if everyone were "
            f"given about the same amount, from the last {point.rounds:,} rounds. The "
            f"{100 * (1 - self.alpha):.4g}% band holds for all the amounts at once. A gap marks "
            "amounts that the log cannot bound."
        )


def dose_response(grid: Grid, log: BanditLog, alpha: float, costs: Costs | None) -> DoseResponse:
    """The bands around its amounts tile the range, and each heap is a point too."""
    shares = np.arange(POINT_BAND / 2, 1, POINT_BAND)
    middles = grid.centres if grid.cells <= len(shares) else grid.low + grid.length * shares
    amounts = sorted({*map(grid.tidy, [*middles.tolist(), *grid.heaps])})
    policies = {f"policy {amount}": f"{CONSTANT}{amount}" for amount in amounts}
    evaluation = Evaluation(policies, log[-_MOST_ROUNDS:], Judging(alpha, None, costs=costs))
    found = evaluation.estimation().read().result(alpha / len(amounts))
    points = [*map(evaluation.reported, found, policies)]
    return DoseResponse(amounts, points, alpha, all(point.valid for point in points))
