"""Actions that are numbers, in a graph: their support, the best band, and the draw from it."""

import math
from functools import reduce

import numpy as np

from reweigh.data.amounts import Grid
from reweigh.io.export.models import means, with_each
from reweigh.io.export.rounds import RoundTensors, allowed
from reweigh.io.export.selectors import drawn_places, probabilities
from reweigh.io.export.tensors import Tensor, concatenate, tensor, where
from reweigh.policy.amount_support import AmountSupport
from reweigh.policy.selectors import TIED_DECIMALS, BestBand


@allowed.register
def _well_within(support: AmountSupport, features: Tensor) -> Tensor:
    grid, positions, count = support.grid, support.grid.positions, features.size()
    usual = lack = tensor(0.0).broadcast(count, 1)
    for part in support.usual.parts:
        usual += means(part, features)
    rows = with_each(features, tensor(positions).broadcast(count, 1))
    rows = concatenate([rows, (positions - usual).ravel()[:, None]], 1)
    for tree in support.trees:
        lack = where(lack.equals(0), means(tree, rows).reshape(count, len(positions)), lack)
    lack = lack.at_least(1.0 * ~support.within_reach)
    if support.trees:
        places, margin = np.arange(len(positions)), support.margin_cells
        near = (
            np.where(places < grid.cells, (places + step).clip(0, grid.cells - 1), places)
            for step in range(-margin, margin + 1)
        )
        lack = lack.at_least(reduce(Tensor.at_least, (lack[:, each] for each in near)) / 2)
    if support.stretches:
        lack @= grid.coarser(support.stretches).onto(grid).T
    return lack <= (-lack).max(1) * -1.1


@probabilities.register
def _best_band(selector: BestBand, rounds: RoundTensors) -> Tensor:
    scores, bands = rounds.scores(), selector.grid.bands(selector.cells)
    is_open = scores > -np.inf
    room = is_open @ bands.T
    worth = (where(is_open, scores, 0) @ bands.T / room.at_least(1e-9)).round(TIED_DECIMALS)
    chances = tensor(bands)[where(room < room.max(1) - 1e-9, -np.inf, worth).argmax(1)] * is_open
    return chances / chances.sum(1, keepdims=True).at_least(1e-9)


def drawn_amounts(grid: Grid, chances: Tensor, uniforms: Tensor) -> Tensor:
    """As `Grid.draw`."""
    places, cumulative = drawn_places(chances, uniforms)[:, None], chances.cumsum(1)
    beyond = cumulative.along_rows(places) - uniforms[:, None] * cumulative[:, -1:]
    centres, widths = tensor(grid.centres)[places], tensor(grid.widths)[places]
    drawn = centres + (0.5 - beyond / chances.along_rows(places)) * (1 - 1e-6) * widths
    if grid.step:
        origin = grid.edges[1] + grid.step / 2
        stepped = ((drawn - origin) / grid.step).apply("Round") * grid.step + origin
        drawn = stepped.round(8 - math.floor(math.log10(grid.length)))
    return where(places < grid.cells, drawn, centres)[:, 0]
