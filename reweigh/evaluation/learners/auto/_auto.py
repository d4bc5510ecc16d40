"""From a log to the default policy, and the account of how it was chosen."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from reweigh._core.log import BanditLog
from reweigh._core.policy import best_allowed
from reweigh.evaluation.learners.auto._bases import varying_columns
from reweigh.evaluation.learners.auto._ensemble import EnsemblePolicy
from reweigh.evaluation.learners.auto._links import Link, bounded_link
from reweigh.evaluation.learners.auto._means import ConstantFamily, fit_corrections
from reweigh.evaluation.learners.auto._model import BlendMember, blended_means
from reweigh.evaluation.learners.auto._pooled_rounds import BLOCK, PooledRounds, merge, standardise
from reweigh.evaluation.learners.auto._selection import Candidate, ModelSelection

_MIN_CONTEXTS = 12  # with fewer, nothing can be learned about contexts that were not seen
MAX_ACTIONS = 1000
_MAX_COLUMNS = 4096
_MAX_PARAMETERS = 400_000  # columns times actions
_MAX_DESIGN = 2**28  # numbers in one expanded matrix: 1 GB
_MAX_SEARCHED = 100_000  # rounds that candidates are compared on, once contexts are as many
_MAX_CROSS_FITTED = 130_000  # contexts times (actions + 10), which is what a fit costs
_BARRED = -1e9  # the offset of an action that was never played


@dataclass
class AutoFit:
    """The default learner on one log. `rewards` are the log's, or a transform of them."""

    log: BanditLog
    features: np.ndarray
    rewards: np.ndarray
    costs: np.ndarray
    seed: int
    report: Callable[[dict[str, object]], None]
    thorough: bool = True  # False leaves out the network and the trees

    def __post_init__(self) -> None:
        self.standard, self.centre, self.scale = standardise(self.rewards)
        self.played = np.bincount(self.log.actions, minlength=self.log.n_actions) > 0
        self._offsets = -self.costs / self.scale
        self._offsets[~self.played] += self._offsets.min() - self._offsets.max() + _BARRED
        self._records: dict[str, dict[str, object]] = {}
        self._warnings: list[str] = []

    def run(self) -> tuple[EnsemblePolicy, dict[str, object]]:
        """The policy, and its `selection`."""
        cells, context = self._merge(slice(None))
        # The matrices are small, so more threads only wait, and would change the rounding.
        with threadpool_limits(1):
            if reason := self._why_not_search(cells):
                model = ConstantFamily().fit(cells, Link(), 0.0).model
                members = [BlendMember("constant", 1.0, [model])]
            else:
                members, reason = self._search(cells, context)
            memory = fit_corrections(cells, _cell_means(members, cells))
        for member in members:
            self._records.get(member.name, {})["weight"] = member.weight
        selection: dict[str, object] = {
            "chosen": " + ".join(member.name for member in members),
            "reason": reason,
            "candidates": list(self._records.values()),
            "warnings": self._warnings,
        }
        return EnsemblePolicy(members, memory, self._offsets, self.features.shape[1]), selection

    def _merge(self, rows: slice | np.ndarray) -> tuple[PooledRounds, np.ndarray]:
        log = self.log
        parts = self.features, log.actions, self.standard, log.propensities
        features, actions, rewards, propensities = (part[rows] for part in parts)
        return merge(features, actions, rewards, propensities, log.n_actions)

    def _why_not_search(self, cells: PooledRounds) -> str | None:
        if not self.standard.any():
            self._warnings.append("Every reward is the same, so the log favours no action.")
            cause = "The rewards never vary"
        elif self.played.sum() == 1:
            cause = "Only one action was played"
        elif len(cells.features) < _MIN_CONTEXTS:
            cause = f"The log has only {len(cells.features)} distinct context(s)"
        elif cells.n_actions > MAX_ACTIONS:
            cause = f"The log has more than {MAX_ACTIONS:,} actions"
            self._warnings.append(f"{cause}, so no model of the features was fitted.")
        else:
            return None
        return f"{cause}, so actions are ranked by their mean rewards, shrunk together."

    def _search(self, cells: PooledRounds, context: np.ndarray) -> tuple[list[BlendMember], str]:
        searched, rounds = cells, np.arange(len(self.log))
        limit = _MAX_SEARCHED * 40 // max(40, cells.n_actions)
        if len(cells.features) > limit:
            rounds = np.linspace(0, len(self.log) - 1, limit).astype(int)
            searched, context = self._merge(rounds)
        columns = self._columns(searched)
        search = ModelSelection(
            searched,
            np.random.default_rng(self.seed),
            lambda candidate: self._record(candidate, search, rounds, context),
        )
        width = min(_MAX_DESIGN // len(cells.features), self._max_columns)
        search.run(columns, width, bounded_link(self.standard), thorough=self.thorough)
        finalists = search.finalists()
        crossed = len(searched.features) * (cells.n_actions + 10) <= _MAX_CROSS_FITTED
        if crossed := crossed and len(finalists) > 1:
            for candidate in finalists:
                search.cross_fit(candidate)
        ranked = sorted(zip(search.blend(finalists), finalists, strict=True), key=lambda p: -p[0])
        members = [
            BlendMember(candidate.name, float(weight), search.refit(candidate, cells))
            for weight, candidate in ranked
            if weight > 0
        ]
        later = int((context >= search.later).sum())
        return members, _reason(members, len(search.candidates), later, crossed)

    @property
    def _max_columns(self) -> int:
        return min(_MAX_COLUMNS, _MAX_PARAMETERS // self.log.n_actions)

    def _columns(self, cells: PooledRounds) -> np.ndarray:
        columns = varying_columns(cells.features)
        if len(columns) > self._max_columns:
            self._warnings.append(
                f"Of {len(columns):,} encoded features, only the {self._max_columns:,} that vary "
                "in the most rounds were used."
            )
        return np.sort(columns[: self._max_columns])

    def _record(
        self, candidate: Candidate, search: ModelSelection, rounds: np.ndarray, context: np.ndarray
    ) -> None:
        later = context >= search.later
        means = candidate.held_out[-1]
        value = self._value(means, context[later] - search.later, rounds[later])
        record = {
            "name": candidate.name,
            "value": self.centre + self.scale * value,
            "error": self.scale * search.risk(means) ** 0.5,
            "penalty": candidate.penalty,
        }
        self._records[candidate.name] = record | {"weight": 0.0}
        self.report(record)

    def _value(self, means: np.ndarray, context: np.ndarray, rounds: np.ndarray) -> float:
        """The self-normalised doubly robust value of being greedy in `means`, on some rounds."""
        log, choice = self.log, np.empty(len(rounds), dtype=int)
        for first in range(0, len(rounds), BLOCK):
            part = slice(first, first + BLOCK)
            allowed = None if log.masks is None else log.masks[rounds[part]]
            choice[part] = best_allowed(means[context[part]] + self._offsets, allowed).argmax(1)
        predicted = means[context, choice].astype(float)
        weights = (choice == log.actions[rounds]) / log.propensities[rounds]
        correction = weights @ (self.standard[rounds] - predicted) / max(weights.sum(), 1.0)
        return float((predicted - self.costs[choice] / self.scale).mean() + correction)


def _cell_means(members: list[BlendMember], cells: PooledRounds) -> np.ndarray:
    """The blend's mean for each cell of a repeated context; the other cells need none."""
    means = np.zeros(len(cells))
    repeated = np.flatnonzero(np.bincount(cells.context, cells.count)[cells.context] > 1)
    for first in range(0, len(repeated), BLOCK):
        own = repeated[first : first + BLOCK]
        contexts, row = np.unique(cells.context[own], return_inverse=True)
        means[own] = blended_means(members, cells.features[contexts])[row, cells.action[own]]
    return means


def _reason(members: list[BlendMember], tried: int, later: int, crossed: bool) -> str:
    shares = ", ".join(f"{member.weight:.0%} {member.name}" for member in members)
    winner = members[0].name if len(members) == 1 else f"a blend of {shares}"
    where = "over four held-out stretches of the log" if crossed else "there"
    return (
        f"{tried} reward models were fitted on earlier rounds and compared on {later:,} later "
        f"ones. Their weighted squared errors {where} led to {winner}, which was then "
        "refitted on all rounds."
    )
