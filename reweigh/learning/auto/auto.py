"""From a log to the default policy, and the account of how it was chosen."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from reweigh.data.lineage import unit_hashes
from reweigh.data.log import BanditLog
from reweigh.learning.auto.blending import choose_blend
from reweigh.learning.auto.ensemble import BARRED, EnsemblePolicy
from reweigh.learning.auto.holdout import Holdout, Tuned, first_later
from reweigh.learning.auto.links import Link
from reweigh.learning.auto.means import ConstantFamily, fit_corrections
from reweigh.learning.auto.model import BlendMember, blended_means
from reweigh.learning.auto.pooled_rounds import BLOCK, PooledRounds, merge, standardise
from reweigh.learning.auto.selection import ModelSelection
from reweigh.learning.auto.workers import Deadline, Workers
from reweigh.models.basis import varying_columns
from reweigh.policy.selectors import best_allowed

_MIN_CONTEXTS = 12  # with fewer, nothing can be learned about contexts that were not seen
MAX_ACTIONS = 1000
_MAX_COLUMNS = 4096
_MAX_PARAMETERS = 400_000  # columns times actions
_MAX_DESIGN = 2**28  # numbers in one expanded matrix: 1 GB
_MAX_SEARCHED = 100_000  # contexts that candidates are compared on
_SEARCH_TIME, _REFIT_TIME = 0.65, 0.9  # shares of the time that is left when each begins
CUT_SHORT = (
    "The time limit cut the search short, so this is the best policy found by then, and another "
    "run may give another."
)


@dataclass
class AutoFit:
    """The default learner on one log. `rewards` are the log's, or a transform of them."""

    log: BanditLog
    features: np.ndarray
    rewards: np.ndarray
    costs: np.ndarray
    seed: int
    report: Callable[[dict[str, object]], None]
    deadline: Deadline = field(default_factory=Deadline)
    thorough: bool = True  # False leaves out the network and the trees

    def __post_init__(self) -> None:
        self.standard, self.centre, self.scale = standardise(self.rewards)
        self.played = np.bincount(self.log.actions, minlength=self.log.n_actions) > 0
        self._offsets = -self.costs / self.scale
        self._offsets[~self.played] += self._offsets.min() - self._offsets.max() + BARRED
        self._records: dict[str, dict[str, object]] = {}
        self._warnings: list[str] = []

    def run(self) -> tuple[EnsemblePolicy, dict[str, object]]:
        """The policy, and its `selection`."""
        cells = self._merge(None)
        with Workers(self.deadline.share(_SEARCH_TIME)) as workers:
            if reason := self._why_not_search(cells):
                model = ConstantFamily().fit(cells, Link(), 0.0).model
                members = [BlendMember("constant", 1.0, [model])]
            else:
                members, reason = self._search(cells, workers)
            memory = fit_corrections(cells, _cell_means(members, cells))
        self._warnings += [CUT_SHORT] * workers.cut_short
        for member in members:
            self._records.get(member.name, {})["weight"] = member.weight
        selection: dict[str, object] = {
            "chosen": " + ".join(member.name for member in members),
            "reason": reason,
            "candidates": list(self._records.values()),
            "warnings": self._warnings,
        }
        # Where the rewards were transformed, the means are no longer in any units of the user's.
        units = (self.centre, self.scale) if self.rewards is self.log.rewards else None
        width = self.features.shape[1]
        return EnsemblePolicy(members, memory, self._offsets, width, units), selection

    def _merge(self, units: np.ndarray | None) -> PooledRounds:
        log = self.log
        rounds = self.features, log.actions, self.standard, log.propensities
        return merge(*rounds, log.n_actions, units)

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

    def _search(self, cells: PooledRounds, workers: Workers) -> tuple[list[BlendMember], str]:
        units = unit_hashes(self.log)
        if units is not None and len(np.unique(units)) >= _MIN_CONTEXTS:
            cells = self._merge(units)
        quarter = _MAX_SEARCHED * 10 // max(40, cells.n_actions)
        holdout = Holdout(cells.discounting_repeats(1.0), first_later(cells))
        if holdout.stop > 4 * quarter:
            holdout = holdout.sample(3 * quarter, quarter)
        search = ModelSelection(
            holdout,
            kept_columns(holdout.cells, self._max_columns, self._warnings),
            min(_MAX_DESIGN // len(cells.features), self._max_columns),
            self.log.probabilities,
            self.seed,
            workers,
            lambda candidate: self._record(candidate, holdout),
        )
        search.run(thorough=self.thorough)
        chances = None if search.chances is None else search.chances[holdout.later :]
        rng = np.random.default_rng(self.seed)
        weights = choose_blend(search.tuned, search.holdout, chances, rng)
        workers.deadline = self.deadline.share(_REFIT_TIME)
        members = search.blend(weights, cells)
        return members, reason_for(members, search)

    @property
    def _max_columns(self) -> int:
        return min(_MAX_COLUMNS, _MAX_PARAMETERS // self.log.n_actions)

    def _record(self, candidate: Tuned, holdout: Holdout) -> None:
        row, cell, _ = holdout.cells.rounds
        context = holdout.cells.context[cell] - holdout.later
        means = candidate.means
        value = self._value(means, context[context >= 0], row[context >= 0])
        record = {
            "name": candidate.name,
            "value": self.centre + self.scale * value,
            "error": self.scale * holdout.risk(means) ** 0.5,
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


def kept_columns(cells: PooledRounds, most: int, warnings: list[str]) -> np.ndarray:
    columns = varying_columns(cells.features)
    if len(columns) > most:
        warnings.append(
            f"Of {len(columns):,} encoded features, only the {most:,} that vary in the most rounds "
            "were used."
        )
    return np.sort(columns[:most])


def _cell_means(members: list[BlendMember], cells: PooledRounds) -> np.ndarray:
    """The blend's mean for each cell of a repeated context; the other cells need none."""
    means = np.zeros(len(cells))
    repeated = np.flatnonzero(np.bincount(cells.context, cells.count)[cells.context] > 1)
    for first in range(0, len(repeated), BLOCK):
        own = repeated[first : first + BLOCK]
        contexts, row = np.unique(cells.context[own], return_inverse=True)
        means[own] = blended_means(members, cells.features[contexts])[row, cells.action[own]]
    return means


def reason_for(members: list[BlendMember], search: ModelSelection) -> str:
    cells, tried = search.holdout.cells, len(search.tuned)
    later = int(cells.count[cells.starts[search.holdout.later] :].sum())
    shares = ", ".join(f"{member.weight:.0%} {member.name}" for member in members)
    winner = members[0].name if len(members) == 1 else f"a blend of {shares}"
    return (
        f"{tried} reward models were fitted on earlier rounds and compared on {later:,} later "
        f"ones. Their weighted squared errors there led to {winner}, which was then "
        "refitted on all rounds."
    )
