"""What the plots show, summed over a log block by block."""

from typing import Any

import numpy as np

from reweigh._core.log import (
    BanditLog,
    columns_of,
    header_of,
    held_log,
    require_log,
    rounds_of,
    sample_of,
)
from reweigh._core.matching import PolicyOnLog
from reweigh._core.policy import LearnedPolicy, Rule, encoder_of, takes_raw_contexts
from reweigh._core.rounds import join_rounds
from reweigh.evaluation.diagnostics._sampling import stream
from reweigh.evaluation.weights._tally import PolicyTally

_WINDOWS, _WINDOW_CELLS = 60, 2_000_000
_STEPS_A_DECADE, _DECADES = 20, (-7, 101)  # of the weights' histogram
_PREDICTIONS, _MOST_FEATURES = 16_000, 100  # for the features' effects


class Timeline:
    """Means over consecutive windows of rounds."""

    def __init__(self, log: BanditLog) -> None:
        self.log = require_log(log)
        count = min(
            _WINDOWS, len(log), max(len(log) // 25, 10), _WINDOW_CELLS // log.n_actions or 1
        )
        self.edges = log.first_round + np.arange(count + 1) * len(log) // count
        self.rewards = np.zeros(count)
        self.regrets = None if sample_of(log).regrets is None else np.zeros(count)
        self.shares = np.zeros((count, log.n_actions))  # mean g_t, or else the share of plays
        for block in stream(log):
            cuts = (self.edges - block.first_round).clip(0, len(block)).tolist()
            for window in np.flatnonzero(np.diff(cuts)).tolist():
                size = self.edges[window + 1] - self.edges[window]
                self._add(window, block[cuts[window] : cuts[window + 1]], size)

    def _add(self, window: int, block: BanditLog, size: int) -> None:
        self.rewards[window] += block.rewards.sum() / size
        if self.regrets is not None and block.regrets is not None:
            self.regrets[window] += block.regrets.sum()
        if block.probabilities is None:
            self.shares[window] += np.bincount(block.actions, minlength=block.n_actions) / size
        else:
            self.shares[window] += np.ones(len(block)) @ block.probabilities / size


class PolicyProfile:
    """A policy on a log: the histogram of its weights, and its share of each action."""

    def __init__(self, log: BanditLog, policy: Any = None) -> None:
        self.log = require_log(log)
        self.tally = PolicyTally(log, policy)
        bins = (_DECADES[1] - _DECADES[0]) * _STEPS_A_DECADE
        self.counts, self.totals = np.zeros((2, bins))
        self.smallest = np.full(bins, np.inf)
        self.logged_shares, self.uniform_shares = np.zeros((2, log.n_actions))
        for block in stream(log, dense=not self.tally.is_uniform):
            weights = self.tally.add(block)
            weights = weights[weights > 0]
            steps = ((np.log10(weights) - _DECADES[0]) * _STEPS_A_DECADE).clip(0, bins - 1)
            steps = steps.astype(int)
            self.counts += np.bincount(steps, minlength=bins)
            self.totals += np.bincount(steps, weights, bins)
            np.minimum.at(self.smallest, steps, weights)
            self.logged_shares += np.bincount(block.actions, minlength=log.n_actions) / len(log)
            if block.masks is None:
                self.uniform_shares += len(block) / len(log) / log.n_actions
            elif self.tally.is_uniform:
                self.uniform_shares += 1 / block.masks.sum(axis=1) @ block.masks / len(log)

    @property
    def shares(self) -> np.ndarray:
        return self.uniform_shares if self.tally.is_uniform else self.tally.support.shares


def feature_effects(policy: Any, log: BanditLog) -> dict[str, float]:
    """How far the policy moves when one feature is shuffled, as a share of how far when all are.

    It rests on a sample of rounds. Of very many features, those that vary most often are tried.
    """
    if not hasattr(policy, "probabilities") or not log.feature_names:
        return {}
    wanted = _PREDICTIONS // min(len(log.feature_names), _MOST_FEATURES)
    sample = _evenly_spaced(log, min(wanted, 2_000, _WINDOW_CELLS // log.n_actions or 1))
    own = rounds_of(sample).contexts
    others = own[_far_partners(len(own))]
    usual = _leanings(policy, sample, own)
    whole = np.abs(_leanings(policy, sample, others) - usual).sum() or 1.0
    differs = ((own != others) & ~(np.isnan(own) & np.isnan(others))).sum(axis=0)
    effects = {}
    for column in np.argsort(-differs, kind="stable")[: min(_MOST_FEATURES, (differs > 0).sum())]:
        swapped = own.copy()
        swapped[:, column] = others[:, column]
        moved = np.abs(_leanings(policy, sample, swapped) - usual).sum()
        effects[log.feature_names[column]] = float(moved / whole)
    return effects


def _far_partners(count: int) -> np.ndarray:
    """A fixed shuffle, by the golden ratio, which follows no cycle that a log may have."""
    return np.argsort(np.arange(1, count + 1) * (5**0.5 - 1) / 2 % 1)


def _evenly_spaced(log: BanditLog, count: int) -> BanditLog:
    rows = log.first_round + np.unique(np.linspace(0, len(log) - 1, count).astype(int))
    pieces = []
    for block in stream(log):
        inside = rows - block.first_round
        pieces.append(rounds_of(block).take(inside[(inside >= 0) & (inside < len(block))]))
    return held_log(header_of(log), join_rounds(pieces))


def _leanings(policy: Any, sample: BanditLog, contexts: np.ndarray) -> np.ndarray:
    """A model's scores, which move even where its choice does not; otherwise the choices."""
    changed = held_log(header_of(sample), rounds_of(sample)._replace(contexts=contexts))
    rule = (
        policy.rule
        if isinstance(policy, LearnedPolicy) and not takes_raw_contexts(policy)
        else None
    )
    if not isinstance(rule, Rule) or hasattr(rule, "leaves"):  # a tree's scores are only ranks
        return PolicyOnLog(policy, changed).on(changed).probabilities
    scores = rule.preferences(encoder_of(policy).transform(columns_of(changed)))
    scores = np.where(np.isfinite(scores), scores, np.nan)  # -inf marks an action it never plays
    return np.nan_to_num(scores - np.nanmean(scores, axis=1, keepdims=True))
