"""The competing link, in which one action holds a prize at each context.

The rewards have one distribution where the action played held it, and another where it did not.
Both are histograms, fitted by expectation-maximisation, so they may have any shape.
"""

import numpy as np

from reweigh.learning.auto.links import Link
from reweigh.learning.auto.pooled_rounds import PooledRounds

_BINS = 16
_ROUNDS_A_BIN = 100  # at least
_STEPS = 12
_MAX_LOG_ODDS = 7.0  # no cell is trusted further, in case the prize is not quite fixed


def cell_odds(link: Link, cells: PooledRounds) -> np.ndarray:
    """How many times as likely each cell's rewards are if its action holds the prize."""
    return _odds(np.asarray(link.log_odds), np.searchsorted(link.edges, cells.rounds.reward), cells)


def first_link(cells: PooledRounds, means: np.ndarray) -> Link:
    """A guess from another model's `means`, whose extremes stand for winning and losing."""
    played = means[cells.context, cells.action]
    low, high = means.min(axis=1).mean(), np.quantile(played, 0.75)
    shares = np.clip((means - min(low, high)) / max(high - low, 1e-6), 1e-3, 1) ** 2
    return _fitted(cells, shares / shares.sum(axis=1, keepdims=True))


def refined_link(link: Link, cells: PooledRounds, means: np.ndarray) -> Link:
    """The link that best explains the rewards, given the `means` of a model fitted under `link`."""
    return _fitted(cells, np.maximum((means - link.low) / link.span, 1e-6))


def _fitted(cells: PooledRounds, shares: np.ndarray) -> Link:
    rewards = cells.rounds.reward
    count = int(np.clip(len(rewards) // _ROUNDS_A_BIN, 2, _BINS))
    below_top = rewards[rewards < rewards.max()].max(initial=rewards.min())
    edges = np.quantile(rewards, np.arange(1, count) / count, method="lower")
    edges = np.unique(np.minimum(edges, below_top))
    bins = np.searchsorted(edges, rewards)
    sizes = np.bincount(bins, minlength=len(edges) + 1)
    held = prior = shares[cells.context, cells.action].astype(float)
    for _ in range(_STEPS):
        wins = np.bincount(bins, held[cells.rounds.cell], len(sizes))
        won, lost = wins + 0.5, sizes - wins + 0.5
        log_odds = np.log(won / won.sum()) - np.log(lost / lost.sum())
        joint = prior * _odds(log_odds, bins, cells)
        unplayed = np.maximum(1 - np.bincount(cells.context, prior), 0)
        held = joint / (unplayed + np.bincount(cells.context, joint))[cells.context]
    winners = held * cells.count + 1e-9
    low, high = (
        np.average(cells.reward, weights=w) for w in (cells.count - winners + 2e-9, winners)
    )
    span = max(float(high - low), 0.01)
    return Link("competing", float(low), span, 0.0, edges.tolist(), log_odds.tolist())


def _odds(log_odds: np.ndarray, bins: np.ndarray, cells: PooledRounds) -> np.ndarray:
    total = np.bincount(cells.rounds.cell, log_odds[bins], len(cells))
    return np.exp(np.clip(total, -_MAX_LOG_ODDS, _MAX_LOG_ODDS))
