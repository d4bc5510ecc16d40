"""The best single action or amount, and whether to ship it in the place of the policy."""

from typing import NamedTuple

import numpy as np

from reweigh._support.labels import Label, label_text
from reweigh.data.amounts import BINS, POINT_BAND, Grid
from reweigh.data.log import BanditLog, each_stretch, header_of, rounds_of
from reweigh.data.rounds import played_actions
from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation.diagnostics._exploration import ActionCounts
from reweigh.pipeline.verdict import POLICY, WINS
from reweigh.policy.matching import CONSTANT

_TRIED = 3
_PRIOR_ROUNDS = 10  # of the mean reward, so that an action of few plays does not win by luck
_SMOOTHING, _COVERED = 0.3, 0.95  # of the range, for one round; and of the contexts


class SingleAction(NamedTuple):
    """The action that did best in the training rounds, as an alternative to the policy."""

    label: Label
    policy_lead: Estimate  # over it
    own_lead: Estimate  # over the baseline

    @property
    def name(self) -> str:
        return CONSTANT + label_text(self.label)


def best_single_actions(
    training: BanditLog, judged: BanditLog, costs: np.ndarray, allowed: np.ndarray
) -> list[Label]:
    """The best few that are `allowed`, were played, and were on offer in every judged round."""
    header, origin = header_of(judged), training[:1].rewards[0]
    size = len(header.true_labels)

    def offers(stretch: BanditLog) -> np.ndarray:
        counts = ActionCounts(stretch)
        for block in stretch.blocks():
            counts.add(block)
        return counts.allowed

    def sums(block: BanditLog) -> np.ndarray:
        rounds, rewards = rounds_of(block), block.rewards - origin
        actions, weights = played_actions(header, rounds), 1 / rounds.propensities.clip(1e-12)
        terms = weights, weights**2, weights * rewards, rewards
        return np.array([np.bincount(actions, each, size) for each in terms])

    each = each_stretch(training, lambda stretch: sum(map(sums, stretch.blocks())))
    totals, squares, gains, earned = np.asarray(sum(each))
    gains = gains - totals * earned.sum() / len(training)
    if header.grid:
        return _best_amounts(header.grid, len(training), totals, squares, gains)
    allowed = allowed & (sum(each_stretch(judged, offers)) == len(judged)) & (totals > 0)
    if header.position is not None or not allowed.any():
        return []
    ranked = np.argsort(costs - _worth(totals, squares, gains), kind="stable")
    return [header.true_labels[action] for action in ranked[allowed[ranked]][:_TRIED]]


def _worth(totals: np.ndarray, squares: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """The shrunken lead over the mean reward, from the sums of w, of w² and of w times that."""
    effective = totals**2 / np.maximum(squares, 1e-300)
    return gains / np.maximum(totals, 1e-300) * effective / (effective + _PRIOR_ROUNDS)


def _best_amounts(
    grid: Grid, rounds: int, totals: np.ndarray, squares: np.ndarray, gains: np.ndarray
) -> list[Label]:
    """With those sums smoothed over the cells, the best amount of each of the best bins."""
    shares, is_heap = grid.positions, np.arange(len(totals)) >= grid.cells
    distances = np.subtract.outer(shares, shares) / (_SMOOTHING * rounds**-0.2)
    kernel = np.exp(-0.5 * distances**2) * np.outer(~is_heap, ~is_heap) + np.diag(is_heap)
    totals, squares, gains = kernel @ totals, kernel**2 @ squares, kernel @ gains
    # Where all the contexts have support, each place's weights add up to the rounds.
    allowed = totals + 2 * np.sqrt(squares) > _COVERED * rounds * kernel.sum(axis=1)
    if grid.step < POINT_BAND * grid.length:  # near a bound, its band would be too narrow to judge
        allowed &= is_heap | (np.abs(shares - 0.5) < 0.501 - POINT_BAND / 2)
    ranked = np.argsort(-_worth(totals, squares, gains), kind="stable")
    amounts = grid.centres[ranked[allowed[ranked]]]
    firsts = np.unique(grid.coarser(BINS).places(amounts), return_index=True)[1]
    return [*map(grid.tidy, amounts[np.sort(firsts)[:_TRIED]].tolist())]


def recommendation(lead: Estimate, single: SingleAction | None) -> str | None:
    """Of the two that beat the baseline, the simpler, unless the policy is shown to be better."""
    if single is None:
        return POLICY if lead.verdict in WINS else None
    over, own = single.policy_lead, single.own_lead
    if lead.verdict not in WINS:
        return single.name if own.verdict in WINS else None
    is_safe = own.valid and own.value > 0 and all(g.status == "holds" for g in own.guardrails)
    if over.verdict != "better" and (own.verdict in WINS or (is_safe and over.value <= 0)):
        return single.name
    return POLICY
