"""Features that a policy should not be given: row ids, and what is only known afterwards."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from reweigh._core.log import BanditLog, header_of, rounds_of
from reweigh._core.rounds import Rounds
from reweigh.evaluation.diagnostics._diagnosis import Finding

_FEWEST_ROUNDS = 10
_MOST_ROUNDS, _MOST_CELLS = 16_384, 500_000
_EVIDENCE = 12.0  # nats: chance alone passes this less than once in 100,000 times
_REWARD_LEAK = "gives away the reward, so it may not be known before the action is chosen"
_ADVICE = "If so, leave it out with --ignore."
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|index))$|[a-z](Id|ID)$")


def leak_findings(
    log: BanditLog, explained: Collection[str], has_copies: bool
) -> Iterator[Finding]:
    """Judged from the log's first rounds. These are signs, and no proof either way."""
    yield from _among_candidates(log, explained)
    if not log.feature_names:
        return
    rounds = rounds_of(log[: min(_MOST_ROUNDS, _MOST_CELLS // len(log.feature_names) + 1000)])
    if has_copies:  # they share their rewards, which would make any feature look like a leak
        rows = np.nan_to_num(np.column_stack([rounds.contexts, rounds.actions, rounds.rewards]))
        rounds = rounds.take(np.sort(np.unique(rows, axis=0, return_index=True)[1]))
    if rounds.size < _FEWEST_ROUNDS:
        return
    outcomes, said = _Outcomes(rounds.rewards), " ".join(log.warnings)
    for name, values in zip(log.feature_names, rounds.contexts.T, strict=True):
        is_category = name in header_of(log).categories
        values = np.nan_to_num(values, nan=np.nanmin(values, initial=0) - 1).clip(-1e100, 1e100)
        distinct = 1 + int(np.count_nonzero(np.diff(np.sort(values))))
        if distinct == 1 or name in explained:
            continue
        if _is_row_id(name, values, distinct, is_category):
            code, fault = "row_id", "looks like a row id, which says nothing about a new round"
        elif 2 * distinct <= len(values) and _gives_away_action(values, rounds):
            code = "action_leak"
            fault = "gives away the action, so it may not be known before the action is chosen"
        elif outcomes.follow_groups(values, distinct) or (
            not is_category and outcomes.follow(values)
        ):
            code, fault = "reward_leak", _REWARD_LEAK
        else:
            continue
        if code != "row_id" or f"Column {name!r} holds dates" not in said:
            yield Finding(code, f"Column {name!r} {fault}.", _ADVICE)


def _among_candidates(log: BanditLog, explained: Collection[str]) -> Iterator[Finding]:
    """A feature that changes from round to round, and that is the played candidate's reward."""
    catalogue = header_of(log).catalogue
    if catalogue is None or catalogue.is_fixed or len(log) < _FEWEST_ROUNDS:
        return
    rounds, table = rounds_of(log[:_MOST_ROUNDS]), catalogue.features
    assert rounds.offers is not None
    played = table.matrix[rounds.offers[np.arange(rounds.size), rounds.actions]]
    outcomes = _Outcomes(rounds.rewards)
    for name, values in zip(table.names, np.nan_to_num(played).clip(-1e100, 1e100).T, strict=True):
        if name not in (*explained, *table.categories) and outcomes.follow(values):
            yield Finding(
                "reward_leak", f"The candidates' column {name!r} {_REWARD_LEAK}.", _ADVICE
            )


def _is_row_id(name: str, values: np.ndarray, distinct: int, is_category: bool) -> bool:
    if distinct < 0.95 * len(values):
        return False
    if is_category:
        return True
    steps = np.diff(values)
    whole = bool((values == values.round()).all())
    counts_rows = np.ptp(values) < 1.05 * len(values) or (steps > 0).all() or (steps < 0).all()
    return whole and bool(counts_rows or _ID_NAME.search(name))


def _gives_away_action(values: np.ndarray, rounds: Rounds) -> bool:
    """Rounds with one value share their action, far more often than the logger would have them.

    Under a nearly greedy logger this tells sooner than the weights do.
    """
    # Ties are scattered, since neighbours in a log that is sorted by action always share theirs.
    order = np.lexsort((np.arange(len(values)) * np.sqrt(2) % 1, values))
    paired = np.diff(values[order]) == 0
    repeated = (np.diff(rounds.actions[order]) == 0)[paired]
    propensities = rounds.propensities[order][1:][paired]
    # A logger that follows this feature repeats itself too, but its rare choices never do.
    surprise = -np.log(propensities)
    return bool(
        np.ptp(rounds.actions)
        and surprise[repeated].sum() > max(0.95 * surprise.sum(), _EVIDENCE)
        and np.mean(1 / propensities[repeated]) > 1.5
    )


class _Outcomes:
    def __init__(self, rewards: np.ndarray) -> None:
        self._rewards = rewards = rewards / (np.abs(rewards).max() or 1)
        self._values, counts = np.unique(rewards, return_counts=True)
        surprise = -(counts * np.log(counts / len(rewards))).sum()
        self._telling = bool(surprise >= _EVIDENCE and rewards.var() >= 1e-30)

    def follow_groups(self, values: np.ndarray, distinct: int) -> bool:
        """Whether rounds with one value have one reward."""
        rewards = self._rewards
        if not self._telling or 2 * distinct > len(rewards):
            return False
        _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
        residuals = rewards - (np.bincount(groups, rewards) / sizes)[groups]
        # A value that occurs once explains its own round, and that proves nothing.
        shared = rewards[sizes[groups] > 1].var()
        return bool(residuals @ residuals / (len(rewards) - distinct) < 0.02 * shared)

    def follow(self, values: np.ndarray) -> bool:
        """Whether a threshold parts two rewards, or a line gives them all."""
        if not self._telling or values.std() == 0:
            return False
        if len(self._values) == 2:
            low, high = (values[self._rewards == outcome] for outcome in self._values)
            return bool(low.max() < high.min() or high.max() < low.min())
        return bool(abs(np.corrcoef(values, self._rewards)[0, 1]) > 0.99)
