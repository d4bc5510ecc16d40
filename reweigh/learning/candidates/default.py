"""The default learner for actions with features: a blend of models of the played pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from reweigh._support.strict_json import Document
from reweigh._support.validation import require_cells
from reweigh.data.log import BanditLog
from reweigh.data.units import unit_hashes
from reweigh.learning.auto.auto import CUT_SHORT, kept_columns, reason_for
from reweigh.learning.auto.families.penalised_linear import RidgeFamily
from reweigh.learning.auto.holdout import Holdout, MakeFamily, Tuned, first_later
from reweigh.learning.auto.links import Link
from reweigh.learning.auto.means import ConstantFamily, shrunk_departures
from reweigh.learning.auto.model import (
    BlendMember,
    blended_means,
)
from reweigh.learning.auto.pooled_rounds import PooledRounds, merge, standardise
from reweigh.learning.auto.selection import Entry, ModelSelection
from reweigh.learning.auto.stack import best_blend, steady_blend
from reweigh.learning.auto.workers import Deadline, Workers
from reweigh.learning.candidates import bilinear as _bilinear
from reweigh.learning.candidates.encoding import PairLayout
from reweigh.learning.candidates.ensemble import CELLS_AT_ONCE, PairEnsemble
from reweigh.learning.candidates.trees import GrownFamily
from reweigh.models import basis as _bases
from reweigh.models.pairs import PairFeaturizer, Pairs, shared

_MIN_FLEXIBLE, _MIN_SITUATIONS = 100, 50
_MAX_COLUMNS, _MAX_SEARCHED = 1024, 40_000
_PERIODS, _OFFER_SAMPLE = 20, 32


@dataclass
class PairFit:
    """`log` goes by place, and `situations` has a hash of each round's context and offer."""

    log: BanditLog
    featurizer: PairFeaturizer
    pairs: Pairs
    situations: np.ndarray
    rewards: np.ndarray
    seed: int
    report: Callable[[Document], None]
    deadline: Deadline

    def __post_init__(self) -> None:
        self.standard, self.centre, self.scale = standardise(self.rewards)
        self._layout = PairLayout.of(self.pairs, self.log.actions)
        self._records: dict[str, Document] = {}
        self._warnings: list[str] = []

    def run(self) -> tuple[PairEnsemble, Document]:
        log, layout, left = self.log, self._layout, self.standard
        require_cells(len(log), layout.width(self.pairs), "the played pairs", "Learn from a slice.")
        self._played = played = layout.rows(self.pairs, np.arange(len(log)), log.actions)
        cells, level = self._cells(left), list[BlendMember]()
        columns = kept_columns(cells, _MAX_COLUMNS, self._warnings)
        if not (left.any() and len(columns)):
            members = [BlendMember("constant", 1.0, [ConstantFamily().fit(cells, Link(), 0).model])]
            reason = "No feature or reward varies, so actions are ranked by their mean rewards."
        elif len(cells) < _MIN_FLEXIBLE:
            members = self._line(cells.discounting_repeats(cells.repeat_variance() or 1.0), columns)
            reason = (
                f"The log has only {len(cells)} distinct pairs, so one linear model was fitted."
            )
        else:
            if level := self._level(cells, columns):
                cells = self._cells(left := left - blended_means(level, played)[:, 0])
            members, search = self._search(cells, columns, self.deadline, is_final=True)
            reason = reason_for(members, search)
        bounds = [log.rewards.min(), log.rewards.max()] if self.rewards is log.rewards else None
        effects = self._effects(left - blended_means(members, played)[:, 0])
        for member in members:
            self._records.get(member.name, {})["weight"] = member.weight
        selection = {
            "chosen": " + ".join(member.name for member in members),
            "reason": reason,
            "candidates": [*self._records.values()],
            "warnings": [*dict.fromkeys(self._warnings)],
        }
        return PairEnsemble(
            layout, members, level, effects, self.centre, self.scale, bounds
        ), selection

    def _cells(self, rewards: np.ndarray) -> PooledRounds:
        one_action = np.zeros(len(rewards), dtype=int)
        return merge(self._played, one_action, rewards, self.log.propensities, 1, self._units())

    def _units(self) -> np.ndarray | None:
        """What must not be both fitted and judged on: a customer, or else a situation."""
        for units in (unit_hashes(self.log), self.situations):
            if units is not None and len(np.unique(units)) >= _MIN_SITUATIONS:
                return units
        return None

    def _bilinear(self, cells: PooledRounds, columns: np.ndarray) -> MakeFamily:
        linear = _bases.linear_basis(cells.features, columns)
        return partial(_bilinear.BilinearFamily, linear, self._kinds()[columns])

    def _line(self, cells: PooledRounds, columns: np.ndarray) -> list[BlendMember]:
        family = self._bilinear(cells, columns)(cells, len(cells))
        return [BlendMember("bilinear", 1.0, [family.fit(cells, Link(), 0).model])]

    def _level(self, cells: PooledRounds, columns: np.ndarray) -> list[BlendMember]:
        """What the context alone says of the reward, if that is clearly more than a line.

        The logger's choices follow the context, so a curve that was left in would pass for an
        effect of the features that it chose.
        """
        own = columns[self._kinds()[columns] == _bilinear.CONTEXT]
        if not len(own):
            return []
        level, search = self._search(cells, own, self.deadline.share(0.4), is_final=False)
        holdout, line = search.holdout, search.tuned[:2][-1]
        return level if holdout.lead(holdout.best(search.tuned).means, line.means) > 2 else []

    def _search(
        self, cells: PooledRounds, columns: np.ndarray, deadline: Deadline, is_final: bool
    ) -> tuple[list[BlendMember], ModelSelection]:
        holdout = Holdout(cells.discounting_repeats(1.0), first_later(cells))
        if holdout.stop > _MAX_SEARCHED:
            holdout = holdout.sample(3 * _MAX_SEARCHED // 4, _MAX_SEARCHED // 4)
        with Workers(deadline.share(0.6)) as workers:
            report = partial(self._record, holdout) if is_final else lambda tuned: None
            search = ModelSelection(
                holdout, columns, _MAX_COLUMNS, None, self.seed, workers, report
            )
            search.run_entries([("bilinear", self._bilinear(cells, columns), Link())], _flexible)
            errors = np.column_stack([holdout.errors(each.means) for each in search.tuned])
            if is_final:  # so that they differ only in how they tell a round's candidates apart
                means = self._offer_means(search)
                errors += (means @ best_blend(errors, holdout.weights))[:, None] - means
            weights = steady_blend(errors, search.holdout.weights, np.random.default_rng(self.seed))
            workers.deadline = deadline.share(0.9)
            members = search.blend(weights, cells)
        self._warnings += [CUT_SHORT] * workers.cut_short
        return members, search

    def _offer_means(self, search: ModelSelection) -> np.ndarray:
        """Each model's mean over the offer of each later cell, or over a sample of a long one."""
        holdout, (rows, cells, _) = search.holdout, search.holdout.cells.rounds
        later = holdout.cells.between(holdout.later, holdout.stop)
        offers = self.pairs[rows[np.unique(cells, return_index=True)[1]][later]]
        means, step = [], CELLS_AT_ONCE // self._layout.width(offers) // offers.rows.shape[1] + 1
        for start in range(0, len(offers), step):
            mask = (part := offers[start : start + step]).mask
            stride = mask.sum(axis=1, keepdims=True) // _OFFER_SAMPLE + 1
            rounds, places = np.nonzero(mask & (mask.cumsum(axis=1) % stride == 0))
            pairs = self._layout.rows(part, rounds, places)
            sums = [np.bincount(rounds, each.fit.model.means(pairs)[:, 0]) for each in search.tuned]
            means.append(np.column_stack(sums) / np.bincount(rounds)[:, None])
        return np.concatenate(means)

    def _kinds(self) -> np.ndarray:
        own = np.where(shared(self.pairs), _bilinear.CONTEXT, _bilinear.FEATURE)
        return np.concatenate(
            [
                np.full(self.pairs.contexts.shape[1], _bilinear.CONTEXT),
                own,
                np.full(self._layout.named, _bilinear.IDENTITY),
                np.full(len(self._layout.relative), _bilinear.RELATIVE),
            ]
        )

    def _record(self, holdout: Holdout, tuned: Tuned) -> None:
        record = {"name": tuned.name, "error": self.scale * holdout.risk(tuned.means) ** 0.5}
        self._records[tuned.name] = record | {"penalty": tuned.penalty, "weight": 0.0}
        self.report(record)

    def _effects(self, residuals: np.ndarray) -> np.ndarray:
        """What each recurring action earns beyond the blend, and beyond the season that it had."""
        identities = self.pairs.identities[self.pairs.at(self.log.actions)]
        period = (
            np.arange(len(residuals)) * min(_PERIODS, len(residuals) // 100 + 1) // len(residuals)
        )
        effects, known = np.zeros(len(self.featurizer.known) + 1), identities >= 0
        for _ in range(5 * known.any()):
            seasons = np.bincount(period, residuals - effects[identities]) / np.bincount(period)
            effects[:-1] = shrunk_departures(
                identities[known], (residuals - seasons[period])[known]
            )
        return effects


def _flexible(search: ModelSelection) -> list[Entry]:
    features, columns = search.holdout.cells.features, search.columns
    ramps = _bases.additive_basis(features, columns, _MAX_COLUMNS)
    return [
        ("additive", partial(RidgeFamily, ramps), Link()),
        ("trees", partial(GrownFamily, columns, search.rng("trees")), Link()),
    ]
