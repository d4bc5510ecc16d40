"""Means of actions and of repeated contexts, shrunk by empirical Bayes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from reweigh.learning.auto.links import Link
from reweigh.learning.auto.model import FittedModel, LayeredModel
from reweigh.learning.auto.pooled_rounds import PooledRounds
from reweigh.models.basis import Basis
from reweigh.models.pairs import context_keys

_SPREADS = np.geomspace(1e-5, 1e2, 36)  # variances of true means, on standardised rewards
_MAX_REMEMBERED = 200_000  # cells; it keeps a policy file to a few megabytes


def _log_evidence(departures: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """For each of the spreads, how likely these noisy departures from a prediction are."""
    return np.array(
        [-(np.log(noise + each) + departures**2 / (noise + each)).sum() / 2 for each in _SPREADS]
    )


def _best_spread(evidence: np.ndarray) -> float:
    # The mild prior keeps the answer off zero, where all actions would tie.
    return float(_SPREADS[np.argmax(evidence + np.log(_SPREADS) / 4)])


def action_means(cells: PooledRounds) -> tuple[np.ndarray, float]:
    """Each action's shrunken mean reward, and the ridge penalty that shrinks as much."""
    played = np.bincount(cells.action, cells.weight, cells.n_actions)
    totals = np.bincount(cells.action, cells.weight * cells.reward, cells.n_actions)
    seen = played > 0
    means, noise = totals[seen] / played[seen], 1 / played[seen]
    spread = _best_spread(_log_evidence(means - totals.sum() / played.sum(), noise))
    typical = np.average(means, weights=1 / (noise + spread))
    return (totals + typical / spread) / (played + 1 / spread), 1 / spread


def shrunk_departures(groups: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Each group's mean residual, as far as it is unlikely to be noise. No group may be empty."""
    counts = np.bincount(groups)
    means = np.bincount(groups, residuals) / counts
    scatter = ((residuals - means[groups]) ** 2).sum() / max(len(groups) - len(counts), 1)
    noise = max(float(scatter), 1e-6) / counts
    evidence = _log_evidence(means, noise)
    spread = _best_spread(evidence) * (evidence.max() - evidence[0] >= 1)
    return means * spread / (spread + noise)


class ConstantFamily:
    """The model that ignores the context."""

    def penalties(self, link: Link) -> np.ndarray:
        return np.zeros(1)

    def fit(
        self, cells: PooledRounds, link: Link, penalty: float, start: FittedModel | None = None
    ) -> FittedModel:
        nothing = Basis(np.empty(0, dtype=np.int64), np.empty(0), np.empty(0), np.empty(0))
        weights = np.empty((0, cells.n_actions))
        return FittedModel(LayeredModel(nothing, [weights], [action_means(cells)[0]], link))

    def means(self, fit: FittedModel, start: int, stop: int) -> np.ndarray:
        return fit.model.means(np.empty((stop - start, 0)))


@dataclass(frozen=True)
class ContextCorrections:
    """Corrections to the models' means at contexts that the log holds many times.

    The models are chosen for contexts they have not met; this restores what repeats have shown.
    """

    key: np.ndarray  # sorted, one for each corrected cell
    action: np.ndarray
    correction: np.ndarray

    def correct(self, features: np.ndarray, means: np.ndarray) -> None:
        if not len(self.key):
            return
        keys = context_keys(features)
        first = np.searchsorted(self.key, keys)
        found = np.searchsorted(self.key, keys, side="right") - first
        rows = np.repeat(np.arange(len(keys)), found)
        entries = np.arange(len(rows)) + np.repeat(first - (np.cumsum(found) - found), found)
        means[rows, self.action[entries]] += self.correction[entries]


def fit_corrections(cells: PooledRounds, predicted: np.ndarray) -> ContextCorrections:
    """Keep as much of each repeated cell's residual as is unlikely to be noise."""
    visits = np.bincount(cells.context, cells.count)[cells.context]
    kept = np.argsort(-visits, kind="stable")[: min(np.count_nonzero(visits > 1), _MAX_REMEMBERED)]
    variance = cells.repeat_variance()
    residuals = (cells.reward - predicted)[kept]
    noise = (1.0 if variance is None else variance) / cells.count[kept]
    evidence = _log_evidence(residuals, noise)
    spread = _best_spread(evidence)
    correction = residuals * spread / (spread + noise)
    if evidence.max() - evidence[0] < 1:
        kept, correction = kept[:0], correction[:0]
    keys = context_keys(cells.features)[cells.context[kept]]
    order = np.argsort(keys, kind="stable")
    return ContextCorrections(
        keys[order],
        cells.action[kept[order]].astype(np.int32),
        correction[order].astype(np.float32),
    )
