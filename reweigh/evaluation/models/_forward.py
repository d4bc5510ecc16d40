"""Predictions of each round's rewards that use only earlier batches."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from reweigh._core.log import BanditLog
from reweigh._support.estimators import seeded_clone
from reweigh._support.validation import refuse_rows

_GROWTH = 1.5  # between refits, so that all of them together see at most 3T rows
_MIN_ROWS = 20  # of one action, before a regressor is asked to fit them


def forward_means(log: BanditLog, features: np.ndarray, regressor: Any, seed: int) -> np.ndarray:
    """An (n, K) matrix of mean rewards, from one clone of `regressor` an action.

    An action with few earlier rounds gets the mean of all earlier rewards.
    """
    means: np.ndarray = np.empty((len(log), log.n_actions))
    template = seeded_clone(_default_regressor() if regressor is None else regressor, seed)
    for start, stop in _stretches(log.batches):
        if start == 0:
            means[:stop] = _mean_of_the_others(log.rewards[:stop])[:, None]
            continue
        actions, rewards = log.actions[:start], log.rewards[:start]
        means[start:stop] = rewards.mean()
        for action in np.flatnonzero(np.bincount(actions) >= _MIN_ROWS):
            own = np.flatnonzero(actions == action)
            model = clone(template).fit(features[own], rewards[own])
            means[start:stop, action] = np.ravel(model.predict(features[start:stop]))
        if regressor is None:  # a line fitted to a few rounds can extrapolate wildly
            np.clip(means[start:stop], rewards.min(), rewards.max(), out=means[start:stop])
    refuse_rows(~np.isfinite(means.sum(axis=1)), lambda _: "the regressor's output is not finite")
    return means


def _default_regressor() -> Any:
    return make_pipeline(StandardScaler(), RidgeCV(alphas=10.0 ** np.arange(-1, 6)))


def _stretches(batches: np.ndarray) -> Iterator[tuple[int, int]]:
    """Ever longer runs of whole batches."""
    ends = np.append(np.flatnonzero(np.diff(batches)) + 1, len(batches))
    start = 0
    while start < len(batches):
        stop = int(ends[np.searchsorted(ends[:-1], _GROWTH * start)])
        yield start, stop
        start = stop


def _mean_of_the_others(rewards: np.ndarray) -> np.ndarray:
    """A baseline for the first batch, whose rounds do not depend on one another.

    A baseline of zero would make the scores depend on where the rewards' zero lies.
    """
    return rewards if len(rewards) == 1 else (rewards.sum() - rewards) / (len(rewards) - 1)
