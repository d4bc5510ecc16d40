"""What a Decider keeps in its journal, and when a decision's reward is final.

Agents learn from the table `settled` and from nothing else. Many sites report only their clicks,
and an agent that learned from each as it came would find that every action always pays.
"""

import json
import secrets
import time
import warnings
from collections.abc import Callable, Mapping

from reweigh.io.ingest.late_rewards.window import Clock, RewardWindow, believed
from reweigh.io.stored.journal_database import JournalDatabase
from reweigh.io.stored.journal_file import (
    NUMBERS,
    TIME,
    Key,
    StoredDecision,
    StoredReward,
    Version,
    stored_window,
)

AT_ONCE = 1000  # rows, so that other workers never wait long
_IDS_AT_ONCE = 10_000
# Beyond any id that was counted from 0, and within the 15 digits that a spreadsheet keeps.
_BRANCH_IDS = range(10**12, 9 * 10**14)
_CLOCK_SLACK = 60_000_000  # microseconds
_NEIGHBOURS = 32  # rewards on each side, by which one is judged
_NEARLY_ALL = 0.9
_SIDE = (
    "SELECT * FROM (SELECT decision, reward FROM rewards WHERE decision {} ?1 AND late IS NOT 1 "
    f"ORDER BY decision {{}} LIMIT {_NEIGHBOURS})"
)
_AROUND = (
    "SELECT count(*), min(decision), max(decision), min(reward), max(reward) "
    f"FROM ({_SIDE.format('<=', 'DESC')} UNION ALL {_SIDE.format('>', 'ASC')})"
)
_UNSETTLED = "NOT EXISTS (SELECT 1 FROM settled WHERE settled.decision = {})"


class Journal:
    """Hold the database's lock around every use."""

    def __init__(self, database: JournalDatabase) -> None:
        self.database = database
        self._ids = iter(range(0))
        self._has_tables: bool | None = None
        self._setting_rows: list[tuple] = []
        self._refresh()

    # What all its workers share

    def _refresh(self) -> None:
        if (rows := self.database.rows("SELECT * FROM settings")) != self._setting_rows:
            settings = dict(self.database.select("settings"))
            self._window = RewardWindow.of(*stored_window(settings))
            self._times: str | None = settings.get("times")
            self._varied, self._setting_rows = "varied" in settings, rows

    def window(self) -> RewardWindow:
        """Another worker's first window is noticed at the next write, which saves a read."""
        if self._window.text:
            self._refresh()
        return self._window

    def set_window(self, asked: RewardWindow) -> None:
        """Whatever is asked for takes the place of the journal's own window or missing reward."""
        database = self.database
        with database.transaction():
            self._refresh()
            if (window := asked.completed_by(self._window)) == self._window:
                return
            window.require_unit(self._dated and database.last_number("decisions") > 0)
            setting = json.dumps([window.text, window.missing_reward])
            database.insert("settings", ("waiting", setting), "REPLACE")
            if window.text:
                database.rows(
                    f"INSERT OR IGNORE INTO waiting SELECT {TIME}, number FROM decisions "
                    f"WHERE {_UNSETTLED.format('decisions.number')}"
                )
        self._refresh()

    def kind_of_times(self, proposed: str | None = None) -> str | None:
        """Whether they are dates or numbers. The first to be proposed stands."""
        if self._times is None:
            if proposed is not None:
                self.database.insert("settings", ("times", proposed), "INSERT OR IGNORE")
            self._refresh()
        return self._times

    @property
    def _dated(self) -> bool:
        return self._times != NUMBERS

    def kinds_of_features(self, proposed: Mapping[str, str]) -> dict[str, str]:
        """Whether each is a number or text. The first kind to be proposed for it stands."""
        with self.database.transaction():
            for pair in proposed.items():
                self.database.insert("features", pair, "INSERT OR IGNORE")
            return dict(self.database.select("features"))

    def has_tables(self) -> bool | None:
        """Of candidates: all its decisions have one, or none has. None until the first."""
        if self._has_tables is None and (first := self.database.select("decisions", "LIMIT 1")):
            self._has_tables = StoredDecision._make(first[0]).has_table
        return self._has_tables

    def require_like_the_others(self, has_table: bool) -> None:
        if self.has_tables() not in (None, has_table):
            raise ValueError(
                f"the decisions so far {'had no' if has_table else 'each had a'} table of "
                "candidates, and one log cannot hold both kinds. Start another journal"
            )

    def clock(self) -> int | None:
        """In microseconds. In memory, only a window needs it."""
        return time.time_ns() // 1000 if self.database.path or self._window.text else None

    def begin_session(self) -> int:
        """A number that no other Decider or fork has. It also gets ids of its own."""
        self._ids = iter(range(0))
        return self.database.claim("sessions", 1)

    def next_id(self) -> int:
        while (id := next(self._ids, None)) is None:
            first = self.database.claim("ids", _IDS_AT_ONCE)
            self._ids = iter(range(first, first + _IDS_AT_ONCE))
        return id

    def branch_ids(self) -> None:
        """A copy cannot know which ids were issued after it was made, or by the other copies."""
        self.database.insert("settings", ("ids", secrets.choice(_BRANCH_IDS)), "REPLACE")

    # Versions

    def versions(self) -> dict[int, Version]:
        """By number, oldest first."""
        rows = self.database.select("versions", "ORDER BY number")
        return {row[0]: Version.from_row(row) for row in rows}

    def has_version(self, name: str, digest: str) -> bool:
        return bool(self.database.select("versions", "WHERE name = ? OR digest = ?", name, digest))

    def register(
        self, name: str, digest: str, choose: Callable[[str], Version]
    ) -> tuple[int, Version]:
        """Number the version that `choose` makes, while no other worker can add one.

        It is given the name, with a suffix if that is another policy's.
        """
        database = self.database
        with database.transaction():
            digests = {row[-1] for row in database.select("versions", "WHERE name = ?", name)}
            version = choose(name if digests <= {None, digest} else f"{name}-{digest[:8]}")
            stored = version.stored
            same = "WHERE (name, action_labels, feature_names) = (?, ?, ?)"
            found = database.select("versions", same, *stored)
            number = found[0][0] if found else database.last_number("versions") + 1
            database.insert("versions", (number, *stored, digest), "REPLACE")
            return number, version

    def snapshot(self, version: int) -> tuple[int, bytes] | None:
        """How many rewards that version's agent had learned from, and its state then."""
        rows = self.database.select("snapshots", "WHERE version = ?", version)
        return rows[0][1:] if rows else None

    def add_snapshot(self, version: int, learned: int, state: bytes) -> None:
        with self.database.transaction():
            further = "SELECT 1 FROM snapshots WHERE version = ? AND learned >= ?"
            if not self.database.rows(further, (version, learned)):
                self.database.insert("snapshots", (version, learned, state), "REPLACE")

    # Decisions and rewards

    def find(self, id: Key) -> StoredDecision | None:
        rows = self.database.select("decisions", "WHERE CAST(id AS TEXT) = ?", str(id))
        decision = StoredDecision._make(rows[0]) if rows else None
        self.database.require_sound(decision is None or str(decision.id) == str(id), "decisions")
        return decision

    def _decision(self, number: int) -> StoredDecision:
        rows = self.database.select("decisions", "WHERE number = ?", number)
        self.database.require_sound(bool(rows), "decisions")
        return StoredDecision._make(rows[0])

    def _reward_of(self, number: int) -> StoredReward | None:
        rows = self.database.select("rewards", "WHERE decision = ?", number)
        reward = StoredReward._make(rows[0]) if rows else None
        self.database.require_sound(reward is None or reward.decision == number, "rewards")
        return reward

    def pending(self) -> list[Key]:
        query = "SELECT id FROM decisions WHERE number NOT IN (SELECT decision FROM rewards)"
        if self.window().text:
            query += " AND number IN (SELECT decision FROM waiting)"
        return [id for (id,) in self.database.rows(f"{query} ORDER BY number")]

    def add_decision(self, decision: StoredDecision) -> StoredDecision | None:
        """None if it is added, under the next number, and otherwise the one that has its id."""
        database = self.database
        with database.transaction():
            if (earlier := self.find(decision.id)) is not None:
                return earlier
            self.require_like_the_others(decision.has_table)
            last = database.rows("SELECT number, clock FROM decisions ORDER BY number DESC LIMIT 1")
            number, before = last[0] if last else (0, None)
            # Processes read the clock in one order and may write in another. But after a clock
            # that was far ahead, times must come back.
            clock = decision.clock
            if clock and before and clock < before < clock + _CLOCK_SLACK:
                clock = before
            decision = decision._replace(number=number + 1, clock=clock)
            database.insert("decisions", decision)
            self._refresh()
            if self._window.text:
                database.rows("INSERT INTO waiting VALUES (?, ?)", (decision.moment, number + 1))
        database.acknowledge("decisions", decision.number)
        return None

    def add_reward(
        self, decision: StoredDecision, value: float, time: float | None, metrics: str | None
    ) -> StoredReward | None:
        """None if it is added, and otherwise the reward that the decision has already."""
        database = self.database
        with database.transaction():
            if (earlier := self._reward_of(decision.number)) is not None:
                return earlier
            self._refresh()
            number, follows = database.last_number("rewards") + 1, database.last_number("decisions")
            reward = StoredReward(
                number, decision.number, value, time, self.clock(), metrics, follows, None
            )
            database.insert("rewards", reward := self._timed(decision, reward))
            # Where the unreported get a reward too, all wait for their window to close.
            waits = self._window.settles_all
            missed = waits and not reward.late and self._is_settled(decision.number)
            if not waits and not reward.late:
                self._settle_reported(reward)
        database.acknowledge("rewards", number)
        if (now := reward.moment(decision, self._dated)) is not None:
            self.advance(now, 2)  # the reward's time may come from the last decision's
        if missed:
            warnings.warn(
                "A reward is dated within its window, but was reported after that had closed. It "
                "counts in the log, but agents have learned the missing_reward in its place: "
                "report sooner, or use a longer window.",
                stacklevel=3,
            )
        return None

    # Settling

    def settled_after(self, count: int) -> list[tuple[StoredDecision, float]]:
        """Up to `AT_ONCE` of the next settled decisions, with their rewards."""
        clause = "WHERE number > ? ORDER BY number LIMIT ?"
        rows = self.database.select("settled", clause, count, AT_ONCE)
        return [(self._decision(number), reward) for _, number, reward in rows]

    def latest_settled(self, count: int) -> int:
        """The number of the latest decision among the first so many that were settled, or 0."""
        query = "SELECT coalesce(max(decision), 0) FROM settled WHERE number <= ?"
        return self.database.rows(query, (count,))[0][0]

    def advance(self, now: float, looking_back: int = 1) -> None:
        """Close the windows that have ended by `now`, if so many latest decisions bear it out."""
        if not self._window.text or not (latest := self._latest_times(looking_back)):
            return
        window = self._window_at(min(now, *latest))
        # A reward may still come at the very end of a window, so that one stays open.
        cutoff = float(believed(float(now), float(min(latest)), window.leap)) - window.length
        while self.database.rows("SELECT 1 FROM waiting WHERE time < ? LIMIT 1", (cutoff,)):
            with self.database.transaction():
                self._close_windows(cutoff)

    def _close_windows(self, cutoff: float) -> None:
        database = self.database
        query = "SELECT * FROM waiting WHERE time < ? ORDER BY 1, 2 LIMIT ?"
        for moment, number in database.rows(query, (cutoff, AT_ONCE)):
            database.rows("DELETE FROM waiting WHERE (time, decision) = (?, ?)", (moment, number))
            [(deleted,)], decision = database.rows("SELECT changes()"), self._decision(number)
            database.require_sound(deleted == 1 and decision.moment == moment, "decisions")
            if (value := self._window.missing_reward) is not None and not self._is_settled(number):
                if (reward := self._reward_of(number)) and not self._is_late(decision, reward):
                    value = reward.reward
                self._settle(number, value)

    def _timed(self, decision: StoredDecision, reward: StoredReward) -> StoredReward:
        """With a window, a reward that has no time came no earlier than the latest decisions."""
        if not self._window.text:
            return reward
        if reward.time is None and decision.time is not None:
            *_, before, last = [decision.time, *self._latest_times(2)[::-1]]
            now = float(believed(last, before, self._window_at(min(before, last)).leap))
            if now >= float(reward.moment(decision, self._dated) or decision.time):
                reward = reward._replace(time=now)
        return reward._replace(late=int(self._is_late(decision, reward)))

    def _is_late(self, decision: StoredDecision, reward: StoredReward) -> bool:
        start, end = decision.moment, reward.moment(decision, self._dated)
        if start is None or end is None:
            return False
        return bool(self._window_at(start).is_late(float(start), float(end)))

    def _window_at(self, moment: float) -> RewardWindow:
        self._window = self._window.on(Clock.of(self._dated, moment))  # seldom another clock
        return self._window

    def _latest_times(self, count: int) -> list[float]:
        query = f"SELECT {TIME} FROM decisions ORDER BY number DESC LIMIT ?"
        return [moment for (moment,) in self.database.rows(query, (count,))]

    def _settle_reported(self, reward: StoredReward) -> None:
        """Settle the rewards near this one, unless they may be the successes alone."""
        database = self.database
        all_reported = not self._window.text and reward.number == reward.follows
        if all_reported and self._varied and database.last_number("settled") == reward.number - 1:
            database.insert("settled", (reward.number, reward.decision, reward.reward))
            return  # it is the only one that waits, so its neighbours need not be read
        [(count, first, last, low, high)] = database.rows(_AROUND, (reward.decision,))
        differs = "SELECT 1 FROM settled WHERE number = 1 AND reward != ?"
        if not self._varied and (low < high or database.rows(differs, (low,))):
            database.insert("settings", ("varied", 1), "REPLACE")
            self._refresh()
        if self._varied or low == 0:
            # Where there are few earlier rewards, all the decisions from the first count.
            decisions = last if count < _NEIGHBOURS else last - first + 1
            if low <= 0 <= high or count >= _NEARLY_ALL * decisions:
                self._settle_between(first, last)
        else:  # however many clicks come in a row, they show nothing once one round lacks its own
            number = database.last_number("settled") + 1
            while self._settle_between(number, number):
                number += 1
        if all_reported and database.last_number("settled") < reward.number:
            self._settle_between(1, reward.number)

    def _settle_between(self, first: int, last: int) -> bool:
        unsettled = _UNSETTLED.format("rewards.decision")
        clause = f"WHERE decision BETWEEN ? AND ? AND {unsettled} AND late IS NOT 1"
        found = self.database.select("rewards", clause, first, last)
        for _, number, reward, *_ in found:
            self._settle(number, reward)
        return bool(found)

    def _settle(self, number: int, reward: float) -> None:
        self.database.insert("settled", (self.database.last_number("settled") + 1, number, reward))

    def _is_settled(self, number: int) -> bool:
        return bool(self.database.rows("SELECT 1 FROM settled WHERE decision = ?", (number,)))
