"""Means of actions and of what recurs, shrunk by empirical Bayes."""

import numpy as np

from reweigh.learning.default.rounds import PooledRounds
from reweigh.models.fitted import BLOCK, Model
from reweigh.models.pairs import context_keys
from reweigh.policy.ensemble import ContextCorrections

_SPREADS = np.geomspace(1e-5, 1e2, 36)  # variances of true means, on standardised rewards
_MAX_REMEMBERED = 200_000  # groups; it keeps a policy file to a few megabytes
_PERIODS = 20


def action_means(pooled: PooledRounds) -> tuple[np.ndarray, float]:
    """Each action's shrunken mean reward, and the ridge penalty that shrinks as much."""
    played = np.bincount(pooled.action, pooled.weight, pooled.n_actions)
    totals = np.bincount(pooled.action, pooled.weight * pooled.reward, pooled.n_actions)
    seen = played > 0
    means, noise = totals[seen] / played[seen], 1 / played[seen]
    spread = _best_spread(_log_evidence(means - totals.sum() / played.sum(), noise))
    typical = np.average(means, weights=1 / (noise + spread))
    return (totals + typical / spread) / (played + 1 / spread), 1 / spread


def context_corrections(pooled: PooledRounds, model: Model) -> ContextCorrections | None:
    """What each action earns beyond the model, at the contexts that recur."""
    visits = np.bincount(pooled.context, pooled.count)[pooled.context]
    kept = np.argsort(-visits, kind="stable")[: min(np.count_nonzero(visits > 1), _MAX_REMEMBERED)]
    residuals, keys = pooled.reward[kept], np.empty(len(kept), dtype=np.uint64)
    for first in range(0, len(kept), BLOCK):
        part = slice(first, first + BLOCK)
        contexts, row = np.unique(pooled.context[kept[part]], return_inverse=True)
        residuals[part] -= model.means(pooled.features[contexts])[row, pooled.action[kept[part]]]
        keys[part] = context_keys(pooled.features[contexts])[row]
    variance = pooled.repeat_variance()
    correction = _shrunk(residuals, (1.0 if variance is None else variance) / pooled.count[kept])
    if not correction.any():
        return None
    order = np.argsort(keys, kind="stable")
    return ContextCorrections(
        keys[order], pooled.action[kept[order]].astype(np.int32), correction[order].astype("f4")
    )


def action_effects(actions: np.ndarray, residuals: np.ndarray, size: int) -> np.ndarray:
    """What each action earns beyond the model, and beyond the season that it had.

    `actions` has -1 for one that does not recur, and skips no number. The rest of `size` is 0.
    """
    count = len(residuals)
    period = np.arange(count) * min(_PERIODS, count // 100 + 1) // count
    effects, recurs = np.zeros(size), actions >= 0
    own = actions[recurs]
    plays = np.bincount(own)
    for _ in range(5 if len(own) else 0):
        seasons = np.bincount(period, residuals - effects[actions]) / np.bincount(period)
        left = (residuals - seasons[period])[recurs]
        means = np.bincount(own, left) / plays
        scatter = ((left - means[own]) ** 2).sum() / max(len(own) - len(plays), 1)
        effects[: len(plays)] = _shrunk(means, max(scatter, 1e-6) / plays)
    return effects


def _shrunk(departures: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """As much of each as is unlikely to be noise: nothing, unless together they stand out."""
    evidence = _log_evidence(departures, noise)
    if evidence.max() - evidence[0] < 1:
        return np.zeros(len(departures))
    spread = _best_spread(evidence)
    return departures * spread / (spread + noise)


def _log_evidence(departures: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """For each of the spreads, how likely these noisy departures from a prediction are."""
    return np.array(
        [-(np.log(noise + each) + departures**2 / (noise + each)).sum() / 2 for each in _SPREADS]
    )


def _best_spread(evidence: np.ndarray) -> float:
    # The mild prior keeps the answer off zero, where all actions would tie.
    return float(_SPREADS[np.argmax(evidence + np.log(_SPREADS) / 4)])
