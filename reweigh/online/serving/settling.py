"""When a decision's reward is final, so that agents may learn from it.

Agents learn from the table `settled` and from nothing else. Many sites report only their clicks,
and an agent that learned from each as it came would find that every action always pays.
"""

import warnings

from reweigh.io.ingest.late_rewards.waiting import Waiting
from reweigh.io.ingest.late_rewards.window import Span, as_setting, require_unit, with_stored
from reweigh.online.serving.arguments import NUMBERS
from reweigh.online.serving.records import StoredDecision, StoredReward
from reweigh.online.serving.store import JournalStore

_NEIGHBOURS = 32  # rewards on each side, by which one is judged
_NEARLY_ALL = 0.9
_AT_ONCE = 1000
_SIDE = (
    "SELECT * FROM (SELECT decision, reward FROM rewards WHERE decision {} ?1 AND late IS NOT 1 "
    f"ORDER BY decision {{}} LIMIT {_NEIGHBOURS})"
)
_SUMMARY = "SELECT count(*), min(decision), max(decision), min(reward), max(reward) FROM"
_AROUND = f"{_SUMMARY} ({_SIDE.format('<=', 'DESC')} UNION ALL {_SIDE.format('>', 'ASC')})"
_UNSETTLED = "NOT EXISTS (SELECT 1 FROM settled WHERE settled.decision = {})"


class Settler:
    """All its methods that write, but for `advance`, are for use within a transaction."""

    def __init__(self, store: JournalStore) -> None:
        self._store = store
        self._setting: object = None
        self._rows: list[tuple] = []  # of all the settings, as they were last read
        self.waiting, self.dated, self._varied = Waiting(), True, False

    def refresh(self) -> None:
        """The window is the journal's, so that all its workers go by one."""
        if (rows := self._store.rows("SELECT * FROM settings")) == self._rows:
            return
        found, self._rows = dict(self._store.select("settings")), rows
        self.dated, self._varied = found.get("times") != NUMBERS, "varied" in found
        if (setting := found.get("waiting")) != self._setting:
            self._setting, self.waiting = setting, with_stored(Waiting(), setting)

    @property
    def counts_silence(self) -> bool:
        """Whether a decision that gets no report is settled too. All then wait out the window."""
        return self.waiting.window is not None and self.waiting.missing_reward is not None

    def adopt(self, asked: Waiting) -> None:
        self.refresh()
        if (waiting := with_stored(asked, self._setting)) == self.waiting:
            return
        require_unit(waiting, self.dated and self._store.last_number("decisions") > 0)
        self._store.insert("settings", ("waiting", as_setting(waiting)), "REPLACE")
        if waiting.window is not None:
            self._store.rows(
                "INSERT OR IGNORE INTO waiting SELECT coalesce(time, clock), number FROM decisions "
                f"WHERE {_UNSETTLED.format('decisions.number')}"
            )

    def decided(self, decision: StoredDecision) -> None:
        if self.waiting.window is not None:
            self._store.rows(
                "INSERT INTO waiting VALUES (?, ?)", (decision.moment, decision.number)
            )

    def advance(self, now: float, looking_back: int) -> None:
        """Close the windows that have ended by `now`, if so many latest decisions bear it out."""
        if self.waiting.window is None or not (latest := self._latest_times(looking_back)):
            return
        span = Span.of(self.waiting, self.dated, min(now, *latest))
        cutoff = float(span.believed(float(now), float(min(latest)))) - span.window
        while self._store.rows("SELECT 1 FROM waiting WHERE time < ? LIMIT 1", (cutoff,)):
            with self._store.transaction():
                self._close_windows(cutoff)

    def _close_windows(self, cutoff: float) -> None:
        """Some of them, so that other workers never wait long."""
        store, query = self._store, "SELECT * FROM waiting WHERE time < ? ORDER BY 1, 2 LIMIT ?"
        for time, number in store.rows(query, (cutoff, _AT_ONCE)):
            store.rows("DELETE FROM waiting WHERE (time, decision) = (?, ?)", (time, number))
            [(deleted,)], decision = store.rows("SELECT changes()"), store.decision(number)
            store.require_sound(deleted == 1 and decision.moment == time, "decisions")
            if (value := self.waiting.missing_reward) is not None and not self.is_settled(number):
                if (reward := store.reward_of(number)) and not self._is_late(decision, reward):
                    value = reward.reward
                self._settle(number, value)

    def timed(self, decision: StoredDecision, reward: StoredReward) -> StoredReward:
        """With a window, a reward that has no time came no earlier than the latest decisions."""
        if self.waiting.window is None:
            return reward
        if reward.time is None and decision.time is not None:
            *_, before, last = [decision.time, *self._latest_times(2)[::-1]]
            now = Span.of(self.waiting, self.dated, min(before, last)).believed(last, before)
            if now >= (reward.moment(decision, self.dated) or decision.time):
                reward = reward._replace(time=float(now))
        return reward._replace(late=int(self._is_late(decision, reward)))

    def reported(self, decision: StoredDecision, reward: StoredReward) -> None:
        if self.counts_silence or reward.late:
            return
        self._settle_around(decision.number)
        every_one = self.waiting.window is None and reward.number == reward.follows
        if every_one and self._store.last_number("settled") < reward.number:
            self._settle_between(1, reward.number)

    def settle_old_rewards(self, surely: bool) -> None:
        """Those of a file from before the table `settled`, in the order of their reports."""
        [(count, _, last, low, high)] = self._store.rows(f"{_SUMMARY} rewards")
        if not surely and count >= _NEIGHBOURS and not _shows_failures(count, last, low, high):
            self._store.rows("DELETE FROM snapshots")
            warnings.warn(
                f"Only {count:,} of {last:,} decisions have a reward, and none is 0, so agents "
                "start afresh and leave those out. A window and a missing_reward settle them all.",
                stacklevel=5,
            )
            return
        for after in range(0, count, _AT_ONCE):
            clause = "WHERE number > ? ORDER BY number LIMIT ?"
            for _, number, reward, *_ in self._store.select("rewards", clause, after, _AT_ONCE):
                self._settle(number, reward)
        if count and low < high:
            self._store.insert("settings", ("varied", 1), "REPLACE")

    def is_settled(self, number: int) -> bool:
        return bool(self._store.rows("SELECT 1 FROM settled WHERE decision = ?", (number,)))

    def _settle_around(self, number: int) -> None:
        """Settle the rewards near this decision's, unless they may be the successes alone."""
        [(count, first, last, low, high)] = self._store.rows(_AROUND, (number,))
        if not self._varied and (low < high or self._differs_from_first(low)):
            self._store.insert("settings", ("varied", 1), "REPLACE")
            self.refresh()
        if self._varied or low == 0:
            # Where there are few earlier rewards, all the decisions from the first count.
            size = last if count < _NEIGHBOURS else last - first + 1
            if _shows_failures(count, size, low, high):
                self._settle_between(first, last)
        else:  # however many clicks come in a row, they show nothing once one round lacks its own
            number = self._store.last_number("settled") + 1
            while self._settle_between(number, number):
                number += 1

    def _differs_from_first(self, reward: float) -> bool:
        query = "SELECT 1 FROM settled WHERE number = 1 AND reward != ?"
        return bool(self._store.rows(query, (reward,)))

    def _settle_between(self, first: int, last: int) -> bool:
        unsettled = _UNSETTLED.format("rewards.decision")
        clause = f"WHERE decision BETWEEN ? AND ? AND {unsettled} AND late IS NOT 1"
        found = self._store.select("rewards", clause, first, last)
        for _, number, reward, *_ in found:
            self._settle(number, reward)
        return bool(found)

    def _settle(self, number: int, reward: float) -> None:
        self._store.insert("settled", (self._store.last_number("settled") + 1, number, reward))

    def _is_late(self, decision: StoredDecision, reward: StoredReward) -> bool:
        start, end = decision.moment, reward.moment(decision, self.dated)
        if start is None or end is None:
            return False
        return end > start + Span.of(self.waiting, self.dated, start).window

    def _latest_times(self, count: int) -> list[float]:
        query = "SELECT coalesce(time, clock) FROM decisions ORDER BY number DESC LIMIT ?"
        return [time for (time,) in self._store.rows(query, (count,))]


def _shows_failures(rewards: int, decisions: int, low: float, high: float) -> bool:
    """Whether rewards from `low` to `high`, for so many decisions, are not just the successes."""
    return low <= 0 <= high or rewards >= _NEARLY_ALL * decisions
