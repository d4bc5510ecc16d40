"""The default learner for actions with features: a blend of models of the played pairs."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Self

import numpy as np

from reweigh._core.candidate_policy import ActionEncoder, CandidateRule
from reweigh._core.log import BanditLog
from reweigh._core.pairs import Pairs
from reweigh._core.ranking import Judged
from reweigh._core.units import unit_hashes
from reweigh._support.strict_json import Document
from reweigh._support.validation import require_cells
from reweigh.evaluation.learners.auto import _bases
from reweigh.evaluation.learners.auto._auto import CUT_SHORT, reason_for
from reweigh.evaluation.learners.auto._holdout import Holdout, Tuned, first_later
from reweigh.evaluation.learners.auto._links import Link
from reweigh.evaluation.learners.auto._means import ConstantFamily, shrunk_departures
from reweigh.evaluation.learners.auto._model import (
    BlendMember,
    Model,
    blended_means,
    members_from_state,
    model_from_state,
)
from reweigh.evaluation.learners.auto._pooled_rounds import PooledRounds, merge, standardise
from reweigh.evaluation.learners.auto._selection import Entry, ModelSelection
from reweigh.evaluation.learners.auto._stack import steady_blend
from reweigh.evaluation.learners.auto._workers import Deadline, Workers
from reweigh.evaluation.learners.auto.families._network import NetworkFamily
from reweigh.evaluation.learners.auto.families._penalised_linear import RidgeFamily
from reweigh.evaluation.learners.candidates import _bilinear
from reweigh.evaluation.learners.candidates._encoding import PairLayout, shared
from reweigh.evaluation.learners.candidates._trees import GrownFamily, GrownTrees

_MIN_FLEXIBLE, _MIN_SITUATIONS = 100, 50
_MAX_COLUMNS, _MAX_SEARCHED = 1024, 40_000
_CELLS_AT_ONCE = 2_000_000
_PERIODS = 20


@dataclass(eq=False)
class PairEnsemble(CandidateRule):
    """Plays the candidate with the highest mean reward: a blend's, plus its action's own effect."""

    layout: PairLayout
    members: list[BlendMember]
    effects: np.ndarray  # for each recurring action, and last a 0 for any other
    centre: float
    scale: float
    reward_range: Sequence[float] | None  # None if these are not the log's own rewards

    def judge(self, pairs: Pairs) -> Judged:
        means = self.centre + self.scale * self.standard_means(pairs)
        return means, None if self.reward_range is None else means.clip(*self.reward_range)

    def standard_means(self, pairs: Pairs) -> np.ndarray:
        means = self.effects[pairs.identities][pairs.rows]
        step = _CELLS_AT_ONCE // self.layout.width(pairs) // means.shape[1] + 1
        for start in range(0, len(pairs), step):
            part = pairs[start : start + step]
            rounds, places = np.nonzero(part.mask)
            blend = blended_means(self.members, self.layout.rows(part, rounds, places))
            means[start + rounds, places] += blend[:, 0]
        return means

    def describe(self, contexts: Sequence[str], features: Sequence[str]) -> str:
        lines = [f"  {member.weight:4.0%}  {member.name}" for member in self.members]
        if known := np.count_nonzero(self.effects):
            lines.append(f"corrected by the rewards of {known:,} recurring action(s)")
        return "\n".join(["Play the candidate with the best reward as predicted by", *lines])

    def _state(self) -> Document:
        return vars(self) | {"layout": self.layout.state(), "members": [*map(asdict, self.members)]}

    @classmethod
    def _from_state(cls, state: Document) -> Self:
        layout, members = (
            PairLayout(**state["layout"]),
            members_from_state(state["members"], _model),
        )
        parts: Document = state | {"layout": layout, "members": members}
        return cls(**parts)


@dataclass
class PairFit:
    """`log` goes by place, and `situations` has a hash of each round's context and offer."""

    log: BanditLog
    encoder: ActionEncoder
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
        log, layout = self.log, self._layout
        require_cells(len(log), layout.width(self.pairs), "the played pairs", "Learn from a slice.")
        played = layout.rows(self.pairs, np.arange(len(log)), log.actions)
        cells = merge(
            played, np.zeros(len(log), int), self.standard, log.propensities, 1, self._units()
        )
        columns = _bases.varying_columns(cells.features)
        if len(columns) > _MAX_COLUMNS:
            self._warnings.append(
                f"Of {len(columns):,} encoded features, only the {_MAX_COLUMNS:,} that vary in the "
                "most rounds were used."
            )
        if self.standard.any() and len(columns) and len(cells) > 1:
            members, reason = self._search(cells, np.sort(columns[:_MAX_COLUMNS]))
        else:
            members = [BlendMember("constant", 1.0, [ConstantFamily().fit(cells, Link(), 0).model])]
            reason = "No feature or reward varies, so actions are ranked by their mean rewards."
        bounds = [log.rewards.min(), log.rewards.max()] if self.rewards is log.rewards else None
        effects = self._effects(self.standard - blended_means(members, played)[:, 0])
        for member in members:
            self._records.get(member.name, {})["weight"] = member.weight
        selection = {
            "chosen": " + ".join(member.name for member in members),
            "reason": reason,
            "candidates": [*self._records.values()],
            "warnings": self._warnings,
        }
        return PairEnsemble(layout, members, effects, self.centre, self.scale, bounds), selection

    def _units(self) -> np.ndarray | None:
        """What must not be both fitted and judged on: a customer, or else a situation."""
        for units in (unit_hashes(self.log), self.situations):
            if units is not None and len(np.unique(units)) >= _MIN_SITUATIONS:
                return units
        return None

    def _search(self, cells: PooledRounds, columns: np.ndarray) -> tuple[list[BlendMember], str]:
        linear = _bases.linear_basis(cells.features, columns)
        bilinear = partial(_bilinear.BilinearFamily, linear, self._kinds()[columns])
        if len(cells) < _MIN_FLEXIBLE:  # too few to hold any out, and each repeat is evidence
            cells = cells.discounting_repeats(cells.repeat_variance() or 1.0)
            model = bilinear(cells, len(cells)).fit(cells, Link(), 0).model
            reason = (
                f"The log has only {len(cells)} distinct pairs, so one linear model was fitted."
            )
            return [BlendMember("bilinear", 1.0, [model])], reason
        holdout = Holdout(cells.discounting_repeats(1.0), first_later(cells))
        if holdout.stop > _MAX_SEARCHED:
            holdout = holdout.sample(3 * _MAX_SEARCHED // 4, _MAX_SEARCHED // 4)
        with Workers(self.deadline.share(0.6)) as workers:
            record = partial(self._record, holdout)
            search = ModelSelection(
                holdout, columns, _MAX_COLUMNS, None, self.seed, workers, record
            )
            search.run_entries([("bilinear", bilinear, Link())], partial(_flexible, linear))
            errors = np.column_stack([holdout.errors(each.means) for each in search.tuned])
            weights = steady_blend(errors, search.holdout.weights, np.random.default_rng(self.seed))
            workers.deadline = self.deadline.share(0.9)
            members = search.blend(weights, cells)
        self._warnings += [CUT_SHORT] * workers.cut_short
        return members, reason_for(members, search)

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
        effects, known = np.zeros(len(self.encoder.recurring) + 1), identities >= 0
        for _ in range(5 * known.any()):
            seasons = np.bincount(period, residuals - effects[identities]) / np.bincount(period)
            effects[:-1] = shrunk_departures(
                identities[known], (residuals - seasons[period])[known]
            )
        return effects


def _model(state: Document) -> Model:
    if "paired" in state:
        parts: Document = state | {"basis": _bases.Basis(**state["basis"])}
        return _bilinear.BilinearModel(**parts)
    return GrownTrees(**state) if "child" in state else model_from_state(state)


def _flexible(linear: _bases.Basis, search: ModelSelection) -> list[Entry]:
    features, columns = search.holdout.cells.features, search.columns
    ramps = _bases.additive_basis(features, columns, _MAX_COLUMNS)
    return [
        ("additive", partial(RidgeFamily, ramps), Link()),
        (
            "network",
            partial(NetworkFamily, linear, search.variance(), search.rng("network")),
            Link(),
        ),
        ("trees", partial(GrownFamily, columns, search.rng("trees")), Link()),
    ]
