"""What was reported for a journal's decisions, and which of them have had their whole window."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from reweigh.data.log import BanditLog, derived_log, header_of, rounds_of
from reweigh.data.rounds import Rounds
from reweigh.io.ingest.late_rewards.arriving import still_arriving
from reweigh.io.ingest.late_rewards.waiting import (
    Waiting,
    missing_note,
    only_usable,
    ticks_per_second,
)
from reweigh.io.ingest.late_rewards.window import Span
from reweigh.io.ingest.log_builder import uneven_skips

TIME = "coalesce(decisions.time, decisions.clock)"
_BRIEF = 3600e6  # microseconds: within an hour, the clock shows how a program ran, and no delays
NO_REWARD_YET = "have no reward yet and are left out"


class Journalled:
    """Every decision of a journal, with rewards of 0, and beside them what was reported."""

    def __init__(
        self, log: BanditLog, facts: np.ndarray, order: np.ndarray, dated: bool, waiting: Waiting
    ) -> None:
        """The log's rounds are the rows of `facts` in that `order`."""
        self.log, self.waiting = log, waiting
        self._facts, self._order, self._dated = facts, order, dated
        self._times, self._reward_times = facts["time"][order], facts["reward_time"][order]
        self.rewards = facts["reward"][order]  # NaN where there is none

    @property
    def latest(self) -> float:
        """A time that has surely come, even if the last decision's clock is behind."""
        return float(self._reached[-2:][0])

    @cached_property
    def _span(self) -> Span:
        return Span.of(self.waiting, self._dated, float(np.median(self._times)))

    @cached_property
    def _reached(self) -> np.ndarray:
        """The latest time that was given from each decision on, in the order of `facts`.

        As in the Decider, a time closes only the windows of the decisions that came before it.
        """
        times, span = self._facts["time"], self._span
        previous = np.append(times[0], times[:-1])
        given = span.believed(times, previous)
        # A report that does not say which decision it follows is taken to follow the last.
        places = np.nan_to_num(self._facts["follows"], nan=len(times)).astype(int) - 1
        before = np.minimum(times, previous)[places]
        np.fmax.at(given, places, span.believed(self._facts["reward_time"], before))
        return np.fmax.accumulate(given[::-1])[::-1]

    def settled(self) -> tuple[BanditLog, np.ndarray, list[str]]:
        """The log with the outcomes that count, which of its rounds can be used, and why."""
        waiting, rewards = self.waiting, self.rewards
        usable, notes = np.ones(len(self.log), dtype=bool), []
        if waiting.window is not None:
            if np.isnan(self._times).any():
                raise ValueError("a window needs the time of every decision, and some have none")
            ends = self._times + self._span.window
            late, usable = self._reward_times > ends, ends <= self._reached[self._order]
            rewards, notes = np.where(late, np.nan, rewards), self._window_notes(late, usable)
        missing, closed = np.isnan(rewards), usable.copy()
        if (lacking := int((missing & usable).sum())) and waiting.missing_reward is not None:
            notes.append(missing_note(lacking, int(usable.sum()), waiting))
            notes += ["Their metrics are taken to be 0."] * bool(header_of(self.log).roles.metrics)
        elif lacking:
            notes.append(
                f"{lacking:,} of {usable.sum():,} decisions {NO_REWARD_YET}. "
                "That biases the log if late rewards differ from prompt ones, or if only successes "
                "are reported: --missing-reward, or the Decider's `missing_reward`, gives them one."
            )
            usable &= ~missing
        header = replace(header_of(self.log), faults=self._faults(missing, closed))
        rewards = np.where(missing, waiting.missing_reward or 0.0, rewards)
        read = partial(_read_settled, self.log, rewards, missing)
        return derived_log(header, read, len(self.log), 0, [self.log]), usable, notes

    def _faults(self, missing: np.ndarray, closed: np.ndarray) -> dict[str, str]:
        """Of rounds that are left out unevenly, or that get a reward while theirs may yet come."""
        log, lacking = self.log, np.flatnonzero(missing & closed)
        if not len(lacking):
            return {}
        if self.waiting.missing_reward is None:
            actions = np.concatenate([block.actions for block in log.blocks()])
            # A logger that learns plays otherwise in the latest rounds, which are those that wait.
            parts = actions[lacking], actions[lacking[0] :][closed[lacking[0] :]]
            skipped, rounds = (np.bincount(each, minlength=log.n_actions) for each in parts)
            return uneven_skips(skipped, rounds, log.action_labels, "decisions without a reward")
        if self.waiting.window or not np.ptp(self._times) > self._dated * _BRIEF:
            return {}
        rows = np.flatnonzero(~missing)
        came = rows, self.rewards[rows], self._reward_times[rows]
        return still_arriving(log, self._times, self._dated, *came)

    def without_wrong_clocks(self) -> BanditLog:
        """For a join with other rewards, which takes the last round's time for the present."""
        if not (ahead := self._times > self.latest + self._span.leap).any():
            return self.log
        note = f"{ahead.sum():,} decisions are left out, as they are dated far after the latest."
        return only_usable(self.log, ~ahead, [note])

    def _window_notes(self, late: np.ndarray, closed: np.ndarray) -> list[str]:
        window, reported = self.waiting.window, ~np.isnan(self.rewards)
        notes = [
            f"Of the {reported.sum():,} rewards in the journal, {(reported & ~late).sum():,} "
            f"matched a round, and {late.sum():,} came late (after {window}) and do not count."
        ]
        if untimed := (reported & np.isnan(self._reward_times)).sum():
            notes[0] += f" {untimed:,} were reported without a time, and count as in time."
        if self.waiting.in_seconds and not self._dated:
            notes.append(
                f"The times are taken for Unix times, {ticks_per_second(self.latest):,.0f} to the "
                "second. If they are not, give the window as a plain number in their unit."
            )
        if not closed.all():
            notes.append(
                f"{(~closed).sum():,} of {len(closed):,} rounds are left out, because their window "
                f"of {window} is still open."
            )
        return notes


def read_facts(database: sqlite3.Connection, dated: bool, format_version: int) -> np.ndarray:
    """The few numbers about each decision that are needed all at once."""
    # A caller's dates need not be the clock's, but they pass at its pace.
    waited = f"{TIME} + rewards.clock - decisions.clock" if dated else "NULL"
    query = (
        f"SELECT {TIME}, version, learned, reward, coalesce(rewards.time, {waited}), "
        f"{'follows' if format_version >= 3 else 'NULL'} "
        "FROM decisions LEFT JOIN rewards ON decision = decisions.number ORDER BY decisions.number"
    )
    names = "time", "version", "learned", "reward", "reward_time", "follows"
    return np.fromiter(database.execute(query), [(name, float) for name in names])


def read_metrics(database: sqlite3.Connection, size: int) -> Mapping[str, np.ndarray]:
    """By name, in the order of the decisions' numbers, and NaN where not reported."""
    metrics: dict[str, np.ndarray] = defaultdict(lambda: np.full(size, np.nan))
    for number, stored in database.execute(
        "SELECT decision, metrics FROM rewards WHERE metrics NOT NULL ORDER BY number"
    ):
        for name, value in json.loads(stored).items():
            metrics[name][number - 1] = value
    return metrics


def _read_settled(
    log: BanditLog, rewards: np.ndarray, missing: np.ndarray, start: int, stop: int
) -> Rounds:
    rounds, names = rounds_of(log[start:stop]), header_of(log).roles.metrics
    metrics = {name: np.where(missing[start:stop], 0.0, rounds.extras[name]) for name in names}
    return rounds._replace(rewards=rewards[start:stop], extras={**rounds.extras, **metrics})
