"""Whether the rows are the rounds that were drawn.

Some may have been lost from one action, some brought about by it, and one may be a sum of others.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
from scipy.special import chdtrc, ndtri

from reweigh._support.labels import shown
from reweigh.data.log import BanditLog, each_stretch, header_of, rounds_of
from reweigh.data.units import set_by_action, unit_hashes
from reweigh.evaluation._weights import inverse
from reweigh.evaluation.diagnostics._diagnosis import Finding, number
from reweigh.evaluation.diagnostics._sampling import Sample, stream
from reweigh.io.ingest.assignment import SPLIT_ADVICE, own_shares

_RARER = 100  # these tests are not exact, so each is held to the level over this
_SECOND_DECIMAL, _SUM_SLACK = 0.005, 0.025  # what rounding may do to a chance, and to their sum
_FEWEST_PLAYS, _FEWEST_UNITS, _FEWEST_TERMS = 10, 30, 10
_SAMPLE_ROWS, _MOST_ACTIONS = 200_000, 200
_SWITCHES = 0.05  # of the later rounds of units that keep their action
_AHEAD = 2.0  # standard errors
_TOTAL_SLACK = 1e-4


def on_broken_split(
    log: BanditLog, sample: Sample, plays: np.ndarray, alpha: float
) -> Finding | None:
    """Where each action has one chance, its count is known far better than the bets can tell."""
    actions, logged = sample.rounds.actions, sample.rounds.propensities
    if log.has_masks or log.action_range or own_shares(header_of(log).assignment):
        return None
    chances = np.zeros(log.n_actions)
    chances[actions] = logged
    if abs(chances.sum() - 1) > _SUM_SLACK or not set_by_action(logged, actions):
        return None
    played, draws = np.flatnonzero(chances), plays[chances > 0].sum()
    expected = draws * chances[played] / chances.sum()
    if len(played) < 2 or expected.min() < _FEWEST_PLAYS:
        return None
    # Rounding leaves equal chances equal.
    slack = _SECOND_DECIMAL * draws * (np.ptp(expected) > 0)
    gaps = np.maximum(np.abs(plays[played] - expected) - slack, 0) ** 2 / expected
    if chdtrc(len(played) - 1, gaps.sum()) > alpha / _RARER:
        return None
    short = played[(plays[played] / expected).argmin()]
    return Finding(
        "probability_mismatch",
        f"Action {shown(log.action_labels[short])} has the chance {chances[short]:.3g}, but only "
        f"{plays[short] / draws:.2%} of the draws, which is beyond chance.",
        f"{SPLIT_ADVICE}.",
        serious=True,
    )


class _Means(NamedTuple):
    """Of something about units, for each action."""

    values: np.ndarray
    variances: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, actions: np.ndarray, weights: np.ndarray) -> Self:
        """An action whose few units happen to be alike is taken to vary as the others do."""
        shares = weights / np.bincount(actions, weights)[actions]
        means = np.bincount(actions, shares * values)
        squares = (values - means[actions]) ** 2
        own = np.bincount(actions, shares**2 * squares)
        return cls(means, np.maximum(own, np.bincount(actions, shares**2) * squares.mean()))

    def leads(self, errors: float) -> np.ndarray:
        """Whether the row's action is above the column's by so many standard errors."""
        spreads = np.sqrt(self.variances[:, None] + self.variances)
        return self.values[:, None] - self.values > errors * spreads + 1e-9


class ReturnTally:
    """Whether a unit that keeps its action has more rounds under one action than under another.

    Its later rounds are then outcomes, and a mean over rounds can favour the action that earns
    less. This keeps all the rounds of some units, which are picked by their hashes.
    """

    def __init__(self, log: BanditLog) -> None:
        self._applies = header_of(log).count is None and log.n_actions <= _MOST_ACTIONS
        self._highest_hash = (2**64 - 1) // (len(log) // _SAMPLE_ROWS + 1)
        self._kept: list[tuple[np.ndarray, ...]] = []

    def add(self, block: BanditLog) -> None:
        if self._applies and (units := unit_hashes(block)) is not None:
            rounds, rows = rounds_of(block), np.flatnonzero(units <= self._highest_hash)
            columns = units, rounds.actions, rounds.rewards, rounds.propensities
            self._kept.append(tuple(column[rows] for column in columns))

    def merge(self, later: Self) -> None:
        self._kept += later._kept

    def result(self, log: BanditLog, alpha: float) -> Iterator[Finding]:
        if not self._kept:
            return
        units, played, rewards, chances = map(np.concatenate, zip(*self._kept, strict=True))
        _, firsts, units = np.unique(units, return_index=True, return_inverse=True)
        actions, weights = played[firsts], inverse(chances[firsts])
        if np.count_nonzero(played != actions[units]) >= _SWITCHES * (len(units) - len(firsts)):
            return
        masses, squares = (np.bincount(actions, weights**power) for power in (1, 2))
        common = np.flatnonzero(masses**2 > _FEWEST_UNITS * squares)
        if len(common) < 2:
            return
        kept, scale = np.isin(actions, common), np.abs(rewards).max() or 1
        sizes, totals = (np.bincount(units, each)[kept] for each in (None, rewards / scale))
        # The logarithm keeps a few robots from hiding the others.
        returns, rounds, earned = (
            _Means.of(each, common.searchsorted(actions[kept]), weights[kept])
            for each in (np.log(sizes), sizes, totals)
        )
        more = returns.leads(-ndtri(alpha / _RARER / (len(common) * (len(common) - 1))))
        per_round = earned.values / rounds.values
        misleads = (more | more.T) & (per_round[:, None] > per_round) & ~earned.leads(_AHEAD)
        for pair in np.argwhere(misleads if misleads.any() else more)[:1]:
            one, other = (
                f"{rounds.values[at]:.3g} rounds that earn {number(scale * earned.values[at])} in "
                f"all under {shown(log.action_labels[common[at]])}"
                for at in pair
            )
            yield Finding(
                "uneven_returns",
                f"The action changes how often a unit comes back. On average, one has {one}, and "
                f"{other}. A mean over rounds leaves that out"
                + (", and may favour the action that earns less." if misleads.any() else "."),
                "To judge what each unit earns in all, make the log a table with one row for each, "
                "name them in --id, and give this table in --rewards.",
                serious=bool(misleads.any()),
            )


def on_totals(log: BanditLog, largest: float, mean: float) -> Iterator[Finding]:
    """The reader knows a spreadsheet's totals by their label. In any language, they add up."""
    # The sum of all rows is at most three times the rounds', and some action has its share of it.
    if not 0 < abs(mean) * len(log) <= 3.01 * log.n_actions * largest < 1e100:
        return

    def moments(stretch: BanditLog) -> np.ndarray:
        highest, sums, squares = found = np.zeros((3, log.n_actions))
        for rounds in map(rounds_of, stream(stretch)):
            rewards = rounds.rewards * np.sign(mean) / largest
            np.maximum.at(highest, rounds.actions, rewards)
            np.add.at(sums, rounds.actions, rewards)
            np.add.at(squares, rounds.actions, rewards**2)
        return found

    def merged(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        return np.vstack([np.maximum(earlier[0], later[0]), earlier[1:] + later[1:]])

    by_action = reduce(merged, each_stretch(log, moments))
    whole = [by_action[0].max(), *by_action[1:].sum(axis=1)]
    highest, sums, squares = np.column_stack([by_action, whole])
    is_sum = np.abs(sums - 2 * highest) < _TOTAL_SLACK * highest
    for at in np.flatnonzero(is_sum & (_FEWEST_TERMS * (squares - highest**2) < highest**2))[:1]:
        whose = f" of action {shown(log.action_labels[at])}" if at < log.n_actions else ""
        yield Finding(
            "totals_row",
            f"One row's reward, {number(highest[at] * np.sign(mean) * largest)}, is the sum of all "
            f"the others{whose}.",
            "Remove the rows of totals, which are no rounds.",
            serious=True,
        )
