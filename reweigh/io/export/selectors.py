"""Selectors in a graph: from scores to the chance of each place, with exploration and a draw."""

from functools import singledispatch

import numpy as np

from reweigh.data.extras import mix
from reweigh.io.export.hashes import mixed, row_keys
from reweigh.io.export.rounds import RoundTensors
from reweigh.io.export.tensors import Tensor, arange, tensor, where
from reweigh.policy.selectors import LEAST_ODDS, TIED_DECIMALS, Budget, Greedy, Page, Softmax

_LARGEST, _ROUNDING = np.finfo(float).max, 1e-13


@singledispatch
def probabilities(selector: Greedy, rounds: RoundTensors) -> Tensor:
    """A round in which nothing can be played gets zeros."""
    return _one_hot_best(rounds.scores())


@probabilities.register
def _drawn(selector: Softmax, rounds: RoundTensors) -> Tensor:
    return _softmax(rounds.scores())


@probabilities.register
def _within_budget(selector: Budget, rounds: RoundTensors) -> Tensor:
    prices = tensor(np.append(selector.prices, 0))[rounds.columns_in(selector.labels)]
    logits = (rounds.scores() - prices) / selector.temperature
    if selector.stochastic:
        return _softmax(logits, LEAST_ODDS)
    known = rounds.policy.featurizer.known
    salts = tensor(mix(np.append(np.arange(len(known)), -1).astype(np.uint64)))
    keys = mixed(row_keys(rounds.contexts.marked)[:, None] + salts[rounds.columns_in(known)])
    uniforms = ((keys >> 12).astype(float) + 0.5) / 2**52
    return _one_hot_best(logits - (-uniforms.apply("Log")).apply("Log"))


@probabilities.register
def _on_page(selector: Page, rounds: RoundTensors) -> Tensor:
    """The page is filled as by `Page`, and then each round gets its own slot's action."""
    assert rounds.slots is not None
    count, size, slots = rounds.slots.size(), rounds.rows.size(1), np.arange(len(selector.levels))
    scores = rounds.scores().reshape(len(slots), count, size).apply("Transpose", perm=[1, 0, 2])
    playable, own = scores > -np.inf, rounds.slots[:, None].equals(slots)[:, :, None]
    gains = (scores + where(playable, -scores, -_LARGEST).max(2)).round(TIED_DECIMALS)
    gains = where(playable[:, :1].sum(2, keepdims=True) > slots[:, None], gains, -np.inf)
    page = tensor(0.0)
    for _ in slots:
        chosen = _one_hot_best(gains.reshape(count, size * len(slots))).reshape(
            count, len(slots), size
        )
        page += chosen
        gains = where(chosen.any(1) | chosen.any(2), -np.inf, gains)
    placed = (page * own).sum(1)
    return where(placed.any(1), placed, _one_hot_best(where(own, scores, -np.inf).max(1)[:, 0]))


def exploring(given: Tensor, epsilon: float, rounds: RoundTensors) -> Tensor:
    """As `Deployed.probabilities`."""
    weights = rounds.mask.astype(float)
    if grid := rounds.policy.grid:
        lengths = weights * grid.uniform
        return given * (1 - epsilon) + lengths / lengths.sum(1, keepdims=True) * epsilon
    others = weights.sum(1, keepdims=True) - 1
    share = (others / (others + 1)).at_most(epsilon)
    if budget := rounds.policy.budget:
        limits = tensor(np.append(budget.limits, 1))[rounds.columns_in(budget.labels)] * weights
        ordered, _ = limits.sorted(1)
        level = (1 - (ordered.cumsum(1) - ordered)) / (limits.size(1) - arange(limits.size(1)))
        weights = (others + 1) * limits.at_most(level.max(1))
    moved = weights - given * (weights.sum(1, keepdims=True) - others)
    return (1 - share) * given + share * moved / others.at_least(1)


def drawn_places(chances: Tensor, uniforms: Tensor) -> Tensor:
    """As `draw_actions`."""
    cumulative = chances.cumsum(1)
    return (cumulative <= uniforms[:, None] * cumulative[:, -1:]).sum(1)


def _one_hot_best(scores: Tensor) -> Tensor:
    """The runtime rounds a sum by where it lies in memory, which must not settle a tie."""
    best = scores.max(1).at_least(-_LARGEST / 2)
    first = (scores >= best - best.apply("Abs") * _ROUNDING).argmax(1)
    is_best = first[:, None].equals(arange(scores.size(1)))
    return (is_best & (scores > -np.inf)).astype(float)


def _softmax(logits: Tensor, least: float = 0.0) -> Tensor:
    odds = (logits - logits.max(1).at_least(-_LARGEST)).apply("Exp")
    odds = where((odds >= least) & (logits > -np.inf), odds, 0)
    return odds / odds.sum(1, keepdims=True).at_least(1)
