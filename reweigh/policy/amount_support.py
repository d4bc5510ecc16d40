"""Which amounts a logger could play in which contexts, as far as its densities show.

Where it could play everything, the weights of the plays in any region add up to that region's
size. Trees look for regions in which they fall short, and rounds that the trees have not seen say
whether they really do. The trees read the context, the amount, and its distance from the logger's
usual amount there, since many loggers keep to a band that moves with the context.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from reweigh._support.documents import Document
from reweigh.data.amounts import Grid
from reweigh.data.columns import Columns
from reweigh.data.extras import fixed_lots
from reweigh.data.rounds import Rounds
from reweigh.models.basis import Basis, additive_basis, linear_basis, side_by_side, varying_columns
from reweigh.models.featurizer import Featurizer
from reweigh.models.fitted import (
    BranchingTrees,
    LayeredModel,
    LevelTrees,
    Link,
    Model,
    model_from_state,
    model_state,
)

_MOST_ROUNDS, _FEWEST_ROUNDS, _MOST_TERMS, _ROUNDS_A_TERM = 60_000, 40, 200, 30
_PROBES = 4  # places a round, which measure a region's size
_TREES, _SPLITS = 8, 12
_CLEAR, _LEAST_LACK = 3.7, 0.1  # standard errors, and a share of the contexts
_MARGIN, _WIDEST_MARGIN = 0.02, 0.35  # shares of the range, and of the support
_PROBED, _NEARLY_ALL = 3000, 0.998
_FARTHEST = 2.0  # an edge strays so many times as far as plays, of which few fall at its very end
_EMPTY, _ALPHA = 0.9, 0.01


def showing_placement(contexts: Columns, rounds: Rounds, featurizer: Featurizer) -> Featurizer:
    """With the tokens too that the logger's amounts follow, as prices follow a product's code."""
    from reweigh.models.screening import telling_tokens

    if rounds.amounts is None or (tokens := featurizer.tokens(contexts)) is None:
        return featurizer
    telling = telling_tokens(
        tokens,
        (rounds.amounts - rounds.amounts.mean())[:, None] / (rounds.amounts.std() or 1),
        _MOST_TERMS,
        _ALPHA,
    )
    return featurizer.showing(np.union1d(featurizer.shown, telling))


class UsualAmount(NamedTuple):
    """A model of how far along its range the logger plays: a sum of parts."""

    parts: list[Model]

    @classmethod
    def fit(cls, features: np.ndarray, shares: np.ndarray) -> "UsualAmount":
        from reweigh.models.boosting import boosted_trees  # these load numba
        from reweigh.models.ridge import Ridge
        from reweigh.models.screening import clear_steps

        room = min(_MOST_TERMS, len(shares) // _ROUNDS_A_TERM + 1)
        if not len(columns := np.sort(varying_columns(features)[:_MOST_TERMS])):
            return cls([])
        parts: list[Model] = []

        def add(basis: Basis, shares: np.ndarray) -> np.ndarray:
            design = np.column_stack([basis.expand(features), np.ones(len(shares))])
            ridge = Ridge(np.append(np.ones(basis.width), 0)).add(design, shares)
            weights = ridge.solve().coefficients().T
            parts.append(LayeredModel(basis, [weights[:-1]], [weights[-1]], Link()))
            return shares - design @ weights[:, 0]

        straight, curves = (
            add(linear_basis(features, columns), shares),
            [additive_basis(features, columns, room)],
        )
        if steps := clear_steps(features, columns, straight):
            below = np.array([*steps.values()])
            jumps = Basis(
                np.array([*steps]), below, np.nextafter(below, np.inf), np.ones(len(steps))
            )
            curves += [linear_basis(features, columns), jumps]
        shares = add(side_by_side(*curves), straight)
        rows = np.column_stack([np.ones(len(shares)), features[:, columns]])
        if trees := boosted_trees(rows, shares):
            column, threshold, leaves = trees
            parts.append(LevelTrees(columns[column - 1], threshold, leaves[..., None], Link()))
        return cls(parts)

    def of(self, features: np.ndarray) -> np.ndarray:
        return sum((part.means(features)[:, 0] for part in self.parts), np.zeros(len(features)))


@dataclass(frozen=True, eq=False)
class AmountSupport:
    """The first tree whose leaf is not 0 says what share of such contexts lack an amount.

    `explained` is the share of all contexts and amounts that is so found to have had no chance.
    """

    grid: Grid
    usual: UsualAmount
    trees: list[BranchingTrees]
    played: tuple[float, float]  # the least and the greatest amount
    explained: float
    stretches: int | None = None  # if `allowed` is about a grid of so many wider cells
    margin: float = _MARGIN  # of the range, since the edge of a band is known only roughly

    @classmethod
    def fit(cls, grid: Grid, rounds: Rounds, features: np.ndarray) -> Self | None:
        """From rounds with their encoded contexts. None if they show no lack anywhere."""
        assert rounds.amounts is not None and rounds.densities is not None
        # In a random order, so that the halves are alike however the rows were sorted.
        rows = fixed_lots(rounds.size).argsort()[:_MOST_ROUNDS]
        played = float(rounds.amounts.min()), float(rounds.amounts.max())
        found = cls(grid, UsualAmount([]), [], played, 0.0)
        if len(rows) >= _FEWEST_ROUNDS:
            features, amounts, half = features[rows], rounds.amounts[rows], len(rows) // 2
            usual = UsualAmount.fit(features[:half], grid.shares_of(amounts[:half]))
            search = _HoleSearch(grid, usual, features, amounts, rounds.densities[rows])
            found = cls(grid, usual, search.trees(), played, search.explained())
            if found.trees:
                unseen = rounds.take(rows[half:][:_PROBED])
                margin = found._margin(features[half:][:_PROBED], unseen, search.supported())
                found = replace(found, margin=margin)
        return found if found.trees or not found.within_reach.all() else None

    def lacking(self, features: np.ndarray) -> np.ndarray:
        """For each context and place, the share of such rounds in which it had no chance."""
        lack = np.zeros((len(self.grid.widths), len(features)))
        rows, usual = np.pad(features, [(0, 0), (0, 2)]), self.usual.of(features)
        for own, position in zip(lack, self.grid.positions, strict=True):
            rows[:, -2], rows[:, -1] = position, position - usual
            for tree in self.trees:
                np.copyto(own, tree.means(rows)[:, 0], where=own == 0)
        return lack.T

    def closed(self, features: np.ndarray) -> np.ndarray:
        """Which places as good as surely had no chance."""
        return self.lacking(features) > _EMPTY

    def allowed(self, features: np.ndarray) -> np.ndarray:
        """The places that are well within the support, or else are nearest to it."""
        from scipy.ndimage import maximum_filter1d

        lack = np.maximum(self.lacking(features), ~self.within_reach)
        if self.trees:  # halved, so that a support which is all margin still comes first
            cells, size = lack[:, : self.grid.cells], 2 * self.margin_cells + 1
            cells[:] = np.maximum(cells, maximum_filter1d(cells, size, axis=1) / 2)
        if self.stretches:
            lack = lack @ self.grid.coarser(self.stretches).onto(self.grid).T
        return lack <= 1.1 * lack.min(axis=1, keepdims=True)

    def state(self) -> Document:
        models = {"usual": model_state(self.usual.parts), "trees": model_state(self.trees)}
        return vars(self) | models | {"grid": self.grid.state()}

    @classmethod
    def from_state(cls, state: Document) -> Self:
        parts: Document = {name: model_from_state(state[name]) for name in ("usual", "trees")}
        parts |= {"usual": UsualAmount(parts["usual"]), "grid": Grid.from_state(state["grid"])}
        return cls(**state | parts)

    def _margin(self, features: np.ndarray, unseen: Rounds, supported: float) -> float:
        """The true edge strays inwards as far as outwards, and there the plays show how far.

        On average it lies where the open places would be as many as the `supported` ones.
        """
        assert unseen.amounts is not None and unseen.densities is not None
        is_open = (self.lacking(features) == 0) & self.within_reach
        gaps = np.abs(self.grid.positions - self.grid.shares_of(unseen.amounts)[:, None])
        # A rare play beyond the edge is from the tail of a law, and is no sign of a stray edge.
        usual = is_open.any(axis=1) & (unseen.densities >= np.median(unseen.densities) / 2)
        overhangs = np.append(np.where(is_open, gaps, np.inf).min(axis=1)[usual], 0)
        spare = (is_open.mean() - supported) / 2  # from the average edge to that of the open places
        margin = _FARTHEST * (np.quantile(overhangs, _NEARLY_ALL) + spare) + spare + _MARGIN / 4
        return float(max(min(margin, _WIDEST_MARGIN * is_open.mean()), _MARGIN))

    @property
    def margin_cells(self) -> int:
        return int(self.margin * self.grid.cells + 1e-9)

    @property
    def within_reach(self) -> np.ndarray:
        edges, (least, most) = np.array(self.grid.edges), self.played
        heaps = self.grid.places(np.array(self.played))
        cells = (edges[1:] > least) & (edges[:-1] <= most)
        return np.append(cells, np.isin(self.grid.cells + np.arange(len(self.grid.heaps)), heaps))


class _HoleSearch:
    """A row for each round's play, and for each of its probes, which are spread over the places."""

    def __init__(
        self,
        grid: Grid,
        usual: UsualAmount,
        features: np.ndarray,
        amounts: np.ndarray,
        densities: np.ndarray,
    ) -> None:
        count, size, played = len(amounts), len(grid.widths), grid.places(amounts)
        probes = (np.arange(count) * (5**0.5 - 1) / 2 + np.arange(_PROBES)[:, None] / _PROBES) % 1
        positions = grid.positions[np.append(played, (probes * size).astype(int))]
        rounds = np.tile(np.arange(count), 1 + _PROBES)
        distances = positions - usual.of(features)[rounds]
        self._rows = np.column_stack([features[rounds], positions, distances])
        # An amount that is played less often than this is as good as never played.
        heaviest = max(math.sqrt(count) / 3, 10)
        weights = 1 / np.maximum(size * densities * grid.widths[played], 1 / heaviest)
        self._weights = np.append(weights, np.full(count * _PROBES, 1 / _PROBES))
        self._is_play, self._is_tested = np.arange(len(rounds)) < count, rounds >= count // 2
        self._is_left = np.ones(len(rounds), dtype=bool)

    def trees(self) -> list[BranchingTrees]:
        """Each is grown on what the earlier ones left, until one finds nothing."""
        from reweigh.models.trees import NODES, BranchGrower  # it loads numba

        grower = BranchGrower(self._rows, np.arange(self._rows.shape[1]))
        trees: list[BranchingTrees] = []
        offered = np.zeros((NODES, self._rows.shape[1]), dtype=bool)
        offered[: 2 * _SPLITS] = True
        while len(trees) < _TREES and len(own := np.flatnonzero(self._is_left & ~self._is_tested)):
            *splits, _ = grower.grow(own, 2.0 * self._is_play[own] - 1, self._weights[own], offered)
            column, threshold, child = (each[None] for each in splits)
            numbered = BranchingTrees(column, threshold, child, 1.0 * np.arange(NODES)[None])
            leaves = numbered.means(self._rows)[:, 0].astype(int)
            if not (lack := self._lack(leaves, NODES)).any():
                break
            trees.append(BranchingTrees(column, threshold, child, lack[None]))
            self._is_left &= lack[leaves] == 0
        return trees

    def explained(self) -> float:
        """Nothing, if most plays fall short too: the densities may then be overstated."""
        if self._is_left[self._is_play].mean() < 0.5:
            return 0.0
        missing = np.where(self._is_play, -self._weights, self._weights) @ ~self._is_left
        return max(float(missing / self._is_play.sum()), 0.0)

    def supported(self) -> float:
        """The share of all contexts and amounts that the plays' weights add up to."""
        return float(self._weights[self._is_play].mean())

    def _lack(self, leaves: np.ndarray, count: int) -> np.ndarray:
        tested = self._weights * (self._is_tested & self._is_left)
        plays, size, squares = (
            np.bincount(leaves, each, count)
            for each in (tested * self._is_play, tested * ~self._is_play, tested**2)
        )
        # The plays that are missing may be the rarest, which leave no mark on the squares.
        missing = (size - plays).clip(0)
        variance = squares + missing * self._weights.max()
        is_clear = (missing**2 > _CLEAR**2 * variance) & (missing > _LEAST_LACK * size)
        return np.where(is_clear, missing / np.maximum(size, 1e-9), 0)
