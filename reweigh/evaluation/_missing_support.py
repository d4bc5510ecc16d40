"""How much of a policy lies where the log says nothing, and what to say about it."""

import math
from typing import Self

import numpy as np

from reweigh._support.labels import listed
from reweigh.data.log import BanditLog, header_of, rounds_of
from reweigh.evaluation._weights import ImportanceWeights, SupportTally, left_over
from reweigh.evaluation.diagnostics._design import Holes
from reweigh.evaluation.estimators._moments import Moments
from reweigh.evaluation.estimators._protocol import UNBOUNDED, Range

_ALARM = 4.5  # standard errors
_ROUNDING = 0.02  # a mean weight may be off by this much if propensities were rounded
_BLUR = 0.05  # of the range of amounts
_SELDOM, _FEW_PLAYS, _THIN_SHARE = 0.1, 3, 0.005


class MissingSupport:
    """Read from the logged probabilities where there are some, and else inferred from weights."""

    def __init__(
        self, log: BanditLog, subject: str, holes: Holes | None, *, grouped: bool, ranged: bool
    ) -> None:
        """If `grouped`, an action is supported by the plays of the others in its group.

        If `ranged`, the rewards' range is stated, and the interval allows for thin support itself.
        """
        self._subject, self._labels, self._ranged = subject, log.action_labels, ranged
        self._holes, self._is_inferred = None if grouped else holes, not log.has_probabilities
        self.tally = SupportTally(log)
        # Of a large catalogue or a grid, many actions go unplayed by chance.
        self._on_grid = header_of(log).grid is not None
        by_chance = grouped or header_of(log).offer_size is not None or self._on_grid
        self._unplayed = np.full(len(header_of(log).true_labels), not by_chance)
        self._gaps = Moments(2)  # of 1, and of Σ|f| - |w|, whose mean is 0 under full support
        self._least_squares = 0.0  # a lower bound on Σ E[w²]
        self._seldom_mass = self._seldom_plays = self._in_holes = self._deep_in_holes = 0.0

    def add(self, block: BanditLog, policy: ImportanceWeights) -> None:
        closed = self._holes.closed(block) if self._holes else None
        if self._on_grid and closed is not None:
            self._in_holes += _unplayed_mass(closed, block, policy)
            self._deep_in_holes += _unplayed_mass(_deep(closed), block, policy)
            closed = None
        self.tally.add(block, policy, closed)
        if block.probabilities is None:
            self._add_weights(block, policy)
        elif self._seldom_plays < _FEW_PLAYS and not (self._ranged or header_of(block).estimated):
            logged = block.probabilities
            seldom = np.abs(policy.matrix) * ((logged < _SELDOM) & (logged > 0))
            self._seldom_mass += float(seldom.sum())
            self._seldom_plays += float(np.vdot(logged, seldom > 0))

    def merge(self, later: Self) -> None:
        self.tally.merge(later.tally)
        self._gaps.merge(later._gaps)
        self._unplayed &= later._unplayed
        self._least_squares += later._least_squares
        self._in_holes += later._in_holes
        self._deep_in_holes += later._deep_in_holes
        self._seldom_mass += later._seldom_mass
        self._seldom_plays += later._seldom_plays

    def result(self, bounds: Range) -> tuple[float, list[str]]:
        """The share of the policy's choices that has no support, and the reasons."""
        share, found = self.tally.impossible, []
        # The edge of a hole among amounts is known only roughly.
        in_holes, deep = self._in_holes / self.tally.rounds, self._deep_in_holes / self.tally.rounds
        if in_holes > _ROUNDING or deep > _THIN_SHARE:
            share += max(in_holes, deep)
        if share > 0:
            found.append(
                f"No support: {_percent(share)} of the {self._subject}'s choices are "
                f"{'amounts' if self._on_grid else 'actions'} that the logger could not play there."
            )
        if self._is_inferred:
            share = self._infer(share, found)
        if share > 0 and bounds == UNBOUNDED:
            found[-1] += " Rewards there could be anything; reward_range would bound them."
        thin = self._seldom_mass / self.tally.rounds
        if bounds == UNBOUNDED and self._seldom_plays < _FEW_PLAYS and thin > _THIN_SHARE:
            found.append(
                f"Thin support: {_percent(thin)} of the {self._subject}'s choices are ones that "
                f"the logger seldom makes, with {self._seldom_plays:.1f} plays to be expected. "
                "The interval holds only if their rewards are like the others'; with reward_range "
                "it allows for any."
            )
        # The share is itself a mean over sampled contexts.
        return share + 2 * math.sqrt(share * max(1 - share, 0) / self.tally.rounds), found

    def _add_weights(self, block: BanditLog, policy: ImportanceWeights) -> None:
        if self._unplayed.any():
            self._unplayed[block.actions] = False
        self._gaps.add([policy.mass - np.abs(policy.weights)], block)
        unplayed = policy.mass - np.abs(policy.chosen)
        left = left_over(rounds_of(block))
        self._least_squares += float(unplayed @ (unplayed * (left > 0) / np.maximum(left, 1e-4)))

    def _infer(self, share: float, found: list[str]) -> float:
        """Add what unplayed actions and a low mean weight show to be missing."""
        rounds, gap = self._gaps.sums
        shortfall = float(gap / rounds)
        variance, _ = self._gaps.variance(np.array([-shortfall, 1]) / rounds)
        # Heavy weights that were not drawn leave no mark on the observed variance.
        error = math.sqrt(max(variance, (self._least_squares - rounds) / rounds**2))
        unplayed = self.tally.shares * self._unplayed
        # With very many actions some go unplayed by chance, and the weights then still add up.
        if unplayed.sum() > share and shortfall + _ALARM * error > unplayed.sum() / 2:
            share += float(unplayed.sum())
            names = listed([self._labels[a] for a in np.flatnonzero(unplayed)])
            found.append(
                f"No support: {_percent(unplayed.sum())} of the {self._subject}'s choices are "
                f"actions that were never played in these rounds, such as {names}."
            )
        if shortfall - share > max(_ALARM * error, _ROUNDING):
            found.append(
                f"No support: the {self._subject}'s mean weight falls {shortfall:.2g} short of "
                "what full support gives, so it goes where the logger seldom or never went, or "
                "the propensities are wrong."
            )
            return shortfall + 2 * error
        # A few rounds say little of their own spread, so the alarm also allows for one of them.
        if -shortfall > max(_ALARM * error, _ROUNDING, _ALARM / rounds):
            found.append(
                f"The {self._subject}'s mean weight is {-shortfall:.2g} above what true "
                "propensities give. Check how they were logged and whether rows were filtered."
            )
        return share


def _unplayed_mass(closed: np.ndarray, block: BanditLog, policy: ImportanceWeights) -> float:
    """The policy's in these places, less what plays there show to have had support after all."""
    played = closed[np.arange(len(block)), block.actions]
    return float((closed * np.abs(policy.matrix)).sum() - played @ np.abs(policy.weights))


def _deep(closed: np.ndarray) -> np.ndarray:
    """The places that lie well past the edge of the support."""
    from scipy.ndimage import minimum_filter1d

    return minimum_filter1d(closed, 2 * int(_BLUR * closed.shape[1]) + 1, axis=1)


def _percent(share: float) -> str:
    return f"{100 * min(share, 1):.3g}%"
