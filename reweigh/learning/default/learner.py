"""From a log to the default policy, and the account of how it was chosen."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from reweigh._support.documents import Document
from reweigh.learning.default.layouts import RowLayout
from reweigh.learning.default.rounds import PooledRounds
from reweigh.learning.default.search import CONSTANT, Holdout, Search, Tuned
from reweigh.learning.default.stacking import stacked
from reweigh.learning.default.workers import Deadline, Workers
from reweigh.models.basis import varying_columns
from reweigh.models.fitted import Blend
from reweigh.models.tokens import Tokens
from reweigh.policy.ensemble import Ensemble

_MAX_DESIGN = 2**28  # numbers in one expanded matrix: 1 GB
# Shares of the time that is left when each begins.
_TOKEN_TIME, _LEVEL_TIME, _SEARCH_TIME, _REFIT_TIME = 0.7, 0.4, 0.65, 0.9
_CLEARLY_CURVED = 2  # standard errors


@dataclass
class DefaultLearner:
    """Pools the rounds, tries families of models on them, blends the best, and refits those.

    All that differs between fixed actions and candidates is in the `layout`.
    """

    layout: RowLayout
    seed: int
    report: Callable[[Document], None]
    deadline: Deadline
    _records: dict[str, Document] = field(default_factory=dict, init=False)
    _warnings: list[str] = field(default_factory=list, init=False)

    def fit(self) -> tuple[Ensemble, Document]:
        """The scorer, and the policy's `selection`."""
        with Workers(self.deadline) as workers:
            blend, level, reason = self._choose(workers)
            ensemble = self.layout.ensemble(blend, level)
        if workers.cut_short:
            self._warnings.append(
                "The time limit cut the search short, so this is the best policy found by then, "
                "and another run may give another."
            )
        for member in blend.members:
            self._records.get(member.name, {})["weight"] = member.weight
        return ensemble, {
            "chosen": " + ".join(member.name for member in blend.members),
            "reason": reason,
            "candidates": [*self._records.values()],
            "warnings": self._warnings,
        }

    def _choose(self, workers: Workers) -> tuple[Blend, Blend | None, str]:
        """The blend, the level that it adds to, and the reason."""
        layout, rewards = self.layout, self.layout.rewards.values
        if layout.tokens is not None and rewards.any():
            self._stack(layout.tokens, workers)
        pooled = layout.pool(rewards, layout.rows)
        if rewards.any():
            cause = layout.why_not_search(self._warnings)
        else:
            cause = "The rewards never vary"
            self._warnings.append("Every reward is the same, so the log favours no action.")
        if cause or not len(columns := self._columns(pooled)):
            ranked = "so actions are ranked by their mean rewards, shrunk together."
            idle = (
                "No feature varies" if layout.tokens is None else "No feature tells of new contexts"
            )
            return CONSTANT.alone(pooled), None, f"{cause or idle}, {ranked}"
        if only := layout.only_model(pooled, columns):
            return only[0], None, only[1]
        if level := self._level(pooled, layout.level_columns(columns), workers):
            pooled = layout.pool(rewards - level.means(layout.rows)[:, 0], layout.rows)
        search = self._search(pooled, columns, workers, self.deadline, self._record)
        weights = layout.weights(search)
        workers.deadline = self.deadline.share(_REFIT_TIME)
        blend = search.refit(weights, pooled)
        return blend, level, _reason(blend, search)

    def _stack(self, tokens: Tokens, workers: Workers) -> None:
        layout, workers.deadline = self.layout, self.deadline.share(_TOKEN_TIME)
        if stack := stacked(tokens, layout.pool_with, workers):
            layout.widen(stack)

    def _level(self, pooled: PooledRounds, columns: np.ndarray, workers: Workers) -> Blend | None:
        """What these columns of the context say of the reward, if that is more than a line.

        The logger's choices follow the context, so a curve that was left in would pass for an
        effect of the features that it chose.
        """
        if not len(columns):
            return None
        deadline = self.deadline.share(_LEVEL_TIME)
        search = self._search(pooled, columns, workers, deadline, lambda *_: None)
        holdout, line = search.holdout, search.tuned[:2][-1]  # the constant, if time ran out
        if holdout.lead(holdout.best(search.tuned).means, line.means) <= _CLEARLY_CURVED:
            return None
        workers.deadline = deadline.share(_REFIT_TIME)
        return search.refit(search.steady_weights(search.errors()), pooled)

    def _search(
        self,
        pooled: PooledRounds,
        columns: np.ndarray,
        workers: Workers,
        deadline: Deadline,
        report: Callable[[Holdout, Tuned], None],
    ) -> Search:
        holdout = Holdout(self._sample(pooled.discounting_repeats(1.0)))
        max_width = min(_MAX_DESIGN // pooled.n_contexts, self.layout.max_columns)
        workers.deadline = deadline.share(_SEARCH_TIME)
        search = Search(holdout, columns, max_width, self.seed, workers, partial(report, holdout))
        search.add(holdout.tune(CONSTANT))
        self.layout.enter(search)
        return search

    def _sample(self, pooled: PooledRounds) -> PooledRounds:
        """The contexts that the models are compared on."""
        quarter = self.layout.max_searched // 4
        return pooled.sample(3 * quarter, quarter) if pooled.n_contexts > 4 * quarter else pooled

    def _columns(self, pooled: PooledRounds) -> np.ndarray:
        columns, most = varying_columns(self._sample(pooled).features), self.layout.max_columns
        if stack := self.layout.stack:
            columns = columns[columns < pooled.features.shape[1] - stack.marks]
        if len(columns) > most:
            self._warnings.append(
                f"Of {len(columns):,} encoded features, only the {most:,} that vary in the most "
                "rounds were used."
            )
        return np.sort(columns[:most])

    def _record(self, holdout: Holdout, tuned: Tuned) -> None:
        name, (_, centre, scale) = tuned.entry.name, self.layout.rewards
        record: Document = {"name": name}
        if (value := self.layout.value(holdout.pooled, tuned.means)) is not None:
            record["value"] = centre + scale * value
        record |= {"error": scale * holdout.risk(tuned.means) ** 0.5, "penalty": tuned.penalty}
        self._records[name] = record | {"weight": 0.0}
        self.report(record)


def _reason(blend: Blend, search: Search) -> str:
    later = int(search.holdout.pooled.count[search.holdout.groups].sum())
    shares = ", ".join(f"{member.weight:.0%} {member.name}" for member in blend.members)
    winner = blend.members[0].name if len(blend.members) == 1 else f"a blend of {shares}"
    return (
        f"{len(search.tuned)} reward models were fitted on earlier rounds and compared on "
        f"{later:,} later ones. Their weighted squared errors there led to {winner}, which was "
        "then refitted on all rounds."
    )
