"""Reward models with a flexible level and simple differences between actions."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from reweigh.evaluation.learners.auto._links import Link
from reweigh.evaluation.learners.auto._model import Family, FittedModel, LevelledModel
from reweigh.evaluation.learners.auto._pooled_rounds import PooledRounds


class LevelledFamily:
    """Fits `effects` to what is left of each reward once a flexible model's level is taken off.

    Where contexts move the reward much and actions little, a flexible model spends itself on the
    level, and a simple one mistakes the level's curves for effects of the actions played there.
    """

    def __init__(self, level: Family, link: Link, penalty: float, effects: Family) -> None:
        self._level, self._link, self._penalty, self._effects = level, link, penalty, effects
        self._fitted: tuple[PooledRounds, FittedModel] | None = None

    def penalties(self, link: Link) -> np.ndarray:
        return self._effects.penalties(link)

    def fit(
        self, cells: PooledRounds, link: Link, penalty: float, start: FittedModel | None = None
    ) -> FittedModel:
        if self._fitted is None or self._fitted[0] is not cells:
            self._fitted = cells, self._level.fit(cells, self._link, self._penalty)
        level = self._fitted[1]
        played = np.bincount(cells.action, cells.weight, cells.n_actions)
        shares = played / played.sum()
        levels = self._level.means(level, 0, len(cells.features)) @ shares
        rest = replace(cells, reward=cells.reward - levels[cells.context])
        effects = self._effects.fit(rest, link, penalty, start)
        return FittedModel(
            LevelledModel(level.model, shares, effects.model, link), effects.parameters, levels
        )

    def means(self, fit: FittedModel, start: int, stop: int) -> np.ndarray:
        assert fit.levels is not None
        return self._effects.means(fit, start, stop) + fit.levels[start:stop, None]
