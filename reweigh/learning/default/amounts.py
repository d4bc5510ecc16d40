"""The default learner on actions that are numbers: models of a context and an amount together."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline

from reweigh.data.amounts import CELLS, Grid
from reweigh.data.log import BanditLog, rounds_of
from reweigh.data.places import by_bin
from reweigh.learning.default import bilinear
from reweigh.learning.default.layouts import ByContext, ByPair
from reweigh.learning.default.linear import RidgeFamily
from reweigh.learning.default.network import NetworkFamily
from reweigh.learning.default.rounds import PooledRounds
from reweigh.learning.default.search import Entry, Family, Fit, Search
from reweigh.learning.default.stacking import Stack, stacked
from reweigh.learning.default.trees import BranchingTreeFamily
from reweigh.learning.default.workers import Deadline, Workers, check_time
from reweigh.models import basis as bases
from reweigh.models.basis import Basis
from reweigh.models.fitted import (
    BilinearModel,
    Blend,
    BranchingTrees,
    Link,
    Member,
    ResponseCurves,
    ShiftedModel,
)
from reweigh.models.pairs import Pairs
from reweigh.models.tokens import Tokens
from reweigh.models.trees import NODES, BranchGrower
from reweigh.policy.ensemble import Ensemble

_KNOTS = np.linspace(0, 1, 25)  # at which the models are asked; a spline gives the rest
_PIECES = 8  # of a curve in the amount that is linear between its bends
_REACH = 16.0  # of the amount as a network's input, so that it can bend sharply
_TOKEN_BINS, _TOKEN_TIME = 4, 0.4
_FEWEST_FLEXIBLE, _MOST_INPUTS, _MOST_BENT = 300, 1024, 40


class ByAmount(ByPair):
    """A row is a context, and last how far along the range its amount lay.

    To `ByPair`, every round has the knots on offer, and any sums of tokens are part of the context.
    The scorer has an output for each place.
    """

    def __init__(
        self,
        log: BanditLog,
        grid: Grid,
        given: Pairs,
        rewards: np.ndarray,
        thorough: bool,
        deadline: Deadline,
    ) -> None:
        contexts, self._layer = given.contexts, None
        if given.tokens is not None and (
            stack := _stack(log, given, given.tokens, rewards, deadline)
        ):
            contexts, self._layer = np.hstack([contexts, stack.columns(given.tokens)]), stack.layer
        amounts, count = rounds_of(log).amounts, len(_KNOTS)
        assert amounts is not None
        offers = np.broadcast_to(np.arange(count), (len(log), count))
        pairs = Pairs(contexts, _KNOTS[:, None], offers, np.full(count, -1))
        super().__init__(log, pairs, rewards, np.empty(0), np.zeros(len(log), dtype=int))
        self.rows[:, -1], self._grid, self._thorough = grid.shares_of(amounts), grid, thorough

    def fresh_means(self, ensemble: Ensemble) -> np.ndarray:
        pairs = Pairs.fixed(self._pairs.contexts, self.log.n_actions, None)
        return replace(ensemble, tokens=None).standard_means(pairs)

    def enter(self, search: Search) -> None:
        pooled, columns, amount = search.holdout.pooled, search.columns, self.rows.shape[1] - 1
        lines = search.enter([self._bilinear(pooled, columns)])
        search.reweigh()
        ramps = bases.additive_basis(pooled.features, columns, search.max_width)
        entries = [Entry("additive", partial(RidgeFamily, ramps))]
        # Without the amount, this is the search for the level.
        if lines and amount in columns and pooled.n_contexts >= _FEWEST_FLEXIBLE:
            line = lines[0].fit.model
            assert isinstance(line, BilinearModel)
            inputs = _inputs(line, pooled.features, amount)[: None if self._thorough else 1]
            networks = partial(
                ShiftedFamily, inputs, search.variance(), columns[:-1], search.rng("networks")
            )
            entries.append(Entry("networks", networks))
        if self._thorough:
            entries.append(Entry("trees", partial(_FewTrees, columns, search.rng("trees"))))
        search.enter(entries)

    def _bilinear(self, pooled: PooledRounds, columns: np.ndarray) -> Entry:
        """Each feature's slope is a curve in the amount."""
        if (amount := self.rows.shape[1] - 1) not in columns:
            return super()._bilinear(pooled, columns)
        lines = [bases.linear_basis(pooled.features, columns[:-1])] if len(columns) > 1 else []
        kinds = np.repeat([bilinear.CONTEXT, bilinear.FEATURE], [len(columns) - 1, _PIECES])
        basis = bases.side_by_side(*lines, _ramps(amount, _PIECES, 2.0))
        return Entry("bilinear", partial(bilinear.BilinearFamily, basis, kinds))

    def ensemble(self, blend: Blend, level: Blend | None) -> Ensemble:
        grid, rewards = self._grid, self.log.rewards
        fine = Grid.over(grid.ends, 4 * CELLS, grid.heaps)
        spline = CubicSpline(_KNOTS, np.eye(len(_KNOTS)), bc_type="natural")
        to_places = (grid.onto(fine) @ spline(fine.positions)).T
        members = [
            replace(
                member, models=[ResponseCurves(each, _KNOTS, to_places) for each in member.models]
            )
            for member in blend.members
        ]
        return Ensemble(
            Blend(members),
            self.rows.shape[1] - 1,
            np.append(np.zeros(len(grid.widths)), -np.inf),
            self._units,
            reward_range=[rewards.min(), rewards.max()],
            level=level,
            tokens=self._layer,
        )


class _AmountNetwork(NetworkFamily):
    """It is small, since it is asked at every knot, and trains as long as for many actions."""

    hidden = 64, 48

    def _batches(self, weight: np.ndarray, n_actions: int) -> np.ndarray:
        return super()._batches(weight, len(_KNOTS))


class _FewTrees(BranchingTreeFamily):
    """They need only find the steps that the networks miss."""

    counts, _MOST_ROWS = (25, 50, 100, 170), 6000


class _Shifting(NamedTuple):
    """What a fit with more trees goes on from."""

    pooled: PooledRounds
    networks: Blend
    curves: np.ndarray  # their means at the knots, for each context
    trees: list[tuple[np.ndarray, ...]]
    shifts: np.ndarray  # the sum of those, likewise


class ShiftedFamily(Family):
    """Networks, and boosted trees that slide each context's curve along the range.

    Networks find the shape of the response, and trees where it lies, if that turns on sharp
    features. Its penalty is one over the number of trees plus one.
    """

    _COUNTS, _STRIDE = (0, 15, 40, 80, 150, 250), 2.0
    _MOST_ROWS, _COLUMN_SHARE = 10_000, 0.6

    def __init__(
        self,
        inputs: list[Basis],
        variance: float,
        columns: np.ndarray,
        rng: np.random.Generator,
        pooled: PooledRounds,
    ) -> None:
        """There is a network for each of the `inputs`. The trees read the `columns`."""
        super().__init__(pooled)
        self._networks = [_AmountNetwork(basis, variance, rng, pooled) for basis in inputs]
        self._grower = BranchGrower(pooled.features, columns) if len(columns) else None
        self._rng = rng

    def penalties(self, link: Link) -> np.ndarray:
        return 1 / (1 + np.array(self._COUNTS[: None if self._grower else 1]))

    def fit(
        self, pooled: PooledRounds, link: Link, penalty: float, start: Fit | None = None
    ) -> Fit:
        count, begun = round(1 / penalty) - 1, start.parameters if start else None
        if not (isinstance(begun, _Shifting) and begun.pooled is pooled):
            models = [
                each.fit(pooled, link, each.penalties(link)[0]).model for each in self._networks
            ]
            networks = Blend([Member("", 1.0, models)])
            begun = _Shifting(pooled, networks, np.empty(0), [], np.zeros(pooled.n_contexts))
        if not count:
            return Fit(begun.networks, begun)
        if not begun.trees:
            at_knots = ResponseCurves(begun.networks, _KNOTS, np.eye(len(_KNOTS)))
            begun = begun._replace(curves=at_knots.means(self._features[:, :-1]))
        trees, shifts = begun.trees.copy(), begun.shifts.copy()
        while len(trees) < count:
            check_time()
            trees.append(self._tree(pooled, begun.curves, shifts))
            shifts += BranchingTrees.of(trees[-1]).means(self._features)[:, 0]
        model = ShiftedModel(begun.networks, BranchingTrees.of(*trees))
        return Fit(model, begun._replace(trees=trees, shifts=shifts))

    def _tree(
        self, pooled: PooledRounds, curves: np.ndarray, shifts: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """A step of Gauss and Newton's: a round says most of the shift where its curve is steep."""
        assert self._grower is not None
        used, width = np.flatnonzero(pooled.weight), len(self._grower.columns)
        own = np.sort(
            self._rng.choice(used, min(-(-len(used) // 2), self._MOST_ROWS), replace=False)
        )
        rows, pieces = pooled.context[own], len(_KNOTS) - 1
        along = (self._features[rows, -1] + shifts[rows]) * pieces
        knot = along.astype(int).clip(0, pieces - 1)
        rises = curves[rows, knot + 1] - curves[rows, knot]
        residuals = pooled.reward[own] - curves[rows, knot] - rises * (along - knot)
        slopes = np.copysign(np.abs(rises * pieces).clip(1e-6), rises)
        weights = pooled.weight[own] * slopes**2 / max(np.mean(slopes**2), 1.0)
        offered = self._rng.random((NODES, width)) < max(self._COLUMN_SHARE, 4 / width)
        *splits, value = self._grower.grow(rows, residuals / slopes, weights, offered)
        return *splits, self._STRIDE * value


def _stack(
    log: BanditLog, pairs: Pairs, tokens: Tokens, rewards: np.ndarray, deadline: Deadline
) -> Stack | None:
    """What the tokens say of each of a few bins, from which the curves are then learned."""
    wide = by_bin(log, _TOKEN_BINS)
    fixed, costs = Pairs.fixed(pairs.contexts, wide.n_actions, None), np.zeros(wide.n_actions)
    layout = ByContext(wide, fixed, rewards, costs, np.zeros(1), thorough=False)
    with Workers(deadline.share(_TOKEN_TIME)) as workers:
        stack = stacked(tokens, layout.pool_with, workers) if layout.rewards.values.any() else None
    if stack is None or stack.model:
        return stack
    layer = replace(stack.layer, weights=stack.layer.weights[:, :0])  # nothing is known by heart
    return Stack(layer, [(np.arange(len(log)), layer)]) if len(layer.shown) else None


def _inputs(line: BilinearModel, features: np.ndarray, amount: int) -> list[Basis]:
    """For a few networks that differ. A feature is scaled by how much it matters to the `line`."""
    straight, bent = _ramps(amount, 1, _REACH), _ramps(amount, _PIECES, 2.0)
    columns, sample = line.basis.column[:-_PIECES], features[:: len(features) // 2000 + 1]
    if not len(columns):
        return [straight, bases.side_by_side(straight, bent)]
    relevance = np.abs(line.linear[:-_PIECES]) + 1e-9
    swings = np.cumsum(2 * np.pad(line.paired, [(0, 0), (1, 0)]), axis=1).std(axis=1)
    relevance[line.left] = np.hypot(relevance[line.left], swings)
    lines = bases.stretched(bases.linear_basis(features, columns), relevance**0.5, sample)
    inputs = [[lines, straight], [lines, straight, bent], [_doubled(lines), straight]]
    if len(columns) <= _MOST_BENT:
        curves = bases.additive_basis(features, columns, _MOST_INPUTS)
        inputs.append([lines, _doubled(bases.stretched(curves, relevance**0.5, sample)), straight])
    return [bases.side_by_side(*parts) for parts in inputs]


def _ramps(column: int, count: int, height: float) -> Basis:
    edges = np.linspace(0, 1, count + 1)
    return Basis(np.full(count, column), edges[:-1], edges[1:], np.full(count, height))


def _doubled(basis: Basis) -> Basis:
    return replace(basis, height=2 * basis.height)
