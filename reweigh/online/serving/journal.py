"""What a Decider keeps in its journal, and finds there again."""

import json
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

from reweigh._support.files import PathLike
from reweigh.io.ingest.late_rewards.journal import read_journal
from reweigh.io.ingest.late_rewards.journal_outcomes import Journalled
from reweigh.io.ingest.late_rewards.waiting import Waiting
from reweigh.io.stored.journal_access import OpenJournal, connect, open_journal
from reweigh.io.stored.journal_counts import COUNTED, lost_calls, read_counts
from reweigh.io.stored.journal_file import (
    DESCRIBED,
    FORMAT_VERSION,
    LIVE_RUN,
    Version,
    as_version,
    create_tables,
    format_version,
    upgrade_tables,
)
from reweigh.online.serving.arguments import Key
from reweigh.online.serving.records import StoredDecision, StoredReward
from reweigh.online.serving.settling import Settler
from reweigh.online.serving.store import JournalStore

_PAGE_BYTES = 1024  # each commit writes whole pages, and a decision is far smaller than one
_CLOCK_SLACK = 60_000_000  # microseconds


class Journal:
    """In a file, or without a `path` in memory. Hold `lock` around every use but `read`."""

    AT_ONCE = 1000

    def __init__(self, path: PathLike | None = None, copy_of: Path | None = None) -> None:
        """`copy_of` is a file that `copy_to` wrote."""
        store = self._store = JournalStore(path)
        self.path, self.lock, self.close = store.path, store.lock, store.close
        self._settler = Settler(store)
        with self.lock, store.errors():
            if copy_of is not None:
                with closing(connect(copy_of)) as source:
                    source.backup(store.database)
            store.rows(f"PRAGMA page_size = {_PAGE_BYTES}")
            with store.transaction():
                self._prepare()
                self.run_id = str(self.setting("run_id"))
                if self.path is not None:
                    self._note_losses(self.path)
            store.use_write_ahead_log()

    def waiting(self) -> Waiting:
        """Another worker's first window is noticed at the next write, which saves a read."""
        if self._settler.waiting.window is not None:
            self._settler.refresh()
        return self._settler.waiting

    def wait_as(self, asked: Waiting) -> None:
        """Whatever is asked for takes the place of the journal's own window or missing reward."""
        with self._store.transaction():
            self._settler.adopt(asked)
        self._settler.refresh()

    def clock(self) -> int | None:
        """In microseconds. In memory, only a window needs it."""
        clocked = self.path is not None or self._settler.waiting.window is not None
        return time.time_ns() // 1000 if clocked else None

    def find(self, id: Key) -> StoredDecision | None:
        return self._store.find(str(id))

    def settled_after(self, count: int) -> list[tuple[StoredDecision, float]]:
        """Up to `AT_ONCE` of the next settled decisions, with their rewards."""
        clause = "WHERE number > ? ORDER BY number LIMIT ?"
        rows = self._store.select("settled", clause, count, self.AT_ONCE)
        return [(self._store.decision(number), reward) for _, number, reward in rows]

    def pending(self) -> list[Key]:
        query = "SELECT id FROM decisions WHERE number NOT IN (SELECT decision FROM rewards)"
        if self.waiting().window is not None:
            query += " AND number IN (SELECT decision FROM waiting)"
        return [id for (id,) in self._store.rows(f"{query} ORDER BY number")]

    def count(self, table: str) -> int:
        return self._store.last_number(table)

    def has_tables_of_candidates(self) -> bool | None:
        """All of its decisions have, or none. None while it has no decision."""
        first = self._store.rows("SELECT candidates FROM decisions LIMIT 1")
        return (first[0][0] or "").startswith(DESCRIBED) if first else None

    def latest_settled(self, count: int) -> int:
        """The number of the latest decision among the first so many that were settled, or 0."""
        query = "SELECT coalesce(max(decision), 0) FROM settled WHERE number <= ?"
        return self._store.rows(query, (count,))[0][0]

    def advance(self, now: float) -> None:
        """Settle the decisions whose window has closed by the time of a new one."""
        self._settler.advance(now, 1)

    def add_decision(self, decision: StoredDecision) -> bool:
        """It is given its number. False if its id is taken."""
        store = self._store
        with store.transaction():
            if self.find(decision.id) is not None:
                return False
            last = store.rows("SELECT number, clock FROM decisions ORDER BY number DESC LIMIT 1")
            number, before = last[0] if last else (0, None)
            # Processes read the clock in one order and may write in another. But after a clock
            # that was far ahead, times must come back.
            clock = decision.clock
            if clock and before and clock < before < clock + _CLOCK_SLACK:
                clock = before
            decision = decision._replace(number=number + 1, clock=clock)
            store.insert("decisions", decision)
            self._settler.refresh()
            self._settler.decided(decision)
        store.acknowledge(self.run_id, "decisions", decision.number)
        return True

    def add_reward(
        self, decision: StoredDecision, value: float, time: float | None, metrics: str | None
    ) -> StoredReward | None:
        """None if it is added, and otherwise the reward that the decision has already."""
        store, settler = self._store, self._settler
        with store.transaction():
            if (earlier := store.reward_of(decision.number)) is not None:
                return earlier
            settler.refresh()
            number, follows = store.last_number("rewards") + 1, store.last_number("decisions")
            reward = StoredReward(
                number, decision.number, value, time, self.clock(), metrics, follows, None
            )
            store.insert("rewards", reward := settler.timed(decision, reward))
            missed = (
                settler.counts_silence and not reward.late and settler.is_settled(decision.number)
            )
            settler.reported(decision, reward)
        store.acknowledge(self.run_id, "rewards", number)
        if (now := reward.moment(decision, settler.dated)) is not None:
            settler.advance(now, 2)  # the reward's time may come from the last decision's
        if missed:
            warnings.warn(
                "A reward is dated within its window, but was reported after that had closed. It "
                "counts in the log, but agents have learned the missing_reward in its place: "
                "report sooner, or use a longer window.",
                stacklevel=3,
            )
        return None

    def add_old_rewards(self, rewards: Mapping[int, float]) -> None:
        """By their decisions' numbers, from a file that holds no journal."""
        with self._store.transaction():
            for number, pair in enumerate(rewards.items(), start=1):
                self._store.insert("rewards", (number, *pair, *[None] * 5))
            self._settler.settle_old_rewards(surely=True)

    def setting(self, name: str) -> str | int | None:
        rows = self._store.select("settings", "WHERE name = ?", name)
        return rows[0][1] if rows else None

    def put(self, name: str, value: str | int, *, replace: bool) -> None:
        self._store.insert("settings", (name, value), "REPLACE" if replace else "INSERT OR IGNORE")

    def claim(self, counter: str, count: int) -> int:
        """The first of `count` numbers that nobody else gets, even after a power cut."""
        self._store.rows("PRAGMA synchronous = FULL")
        try:
            with self._store.transaction():
                first = int(self.setting(counter) or 0)
                self.put(counter, first + count, replace=True)
        finally:
            self._store.rows("PRAGMA synchronous = NORMAL")
        return first

    def settle_kinds(self, proposed: Mapping[str, str]) -> dict[str, str]:
        """Every feature's kind. The first to be proposed for it stands."""
        with self._store.transaction():
            for pair in proposed.items():
                self._store.insert("features", pair, "INSERT OR IGNORE")
            return dict(self._store.select("features"))

    def versions(self) -> dict[int, Version]:
        """By number, oldest first."""
        rows = self._store.select("versions", "ORDER BY number")
        return {number: as_version(*stored) for number, *stored, _ in rows}

    def name_for(self, name: str, digest: str) -> str:
        """The name, unless that is another policy's. A version from format 2 has no digest."""
        others = {row[-1] for row in self._store.select("versions", "WHERE name = ?", name)}
        return name if others <= {None, digest} else f"{name}-{digest[:8]}"

    def register(
        self, choose: Callable[[list[Version]], Version], digest: str | None
    ) -> tuple[int, Version]:
        """Number the version that `choose` makes in view of the earlier ones."""
        with self._store.transaction():
            earlier = self.versions()
            version = choose([*earlier.values()])
            stored = version.name, json.dumps(version.labels), json.dumps(version.features)
            same = "WHERE (name, action_labels, feature_names) = (?, ?, ?)"
            found = self._store.select("versions", same, *stored)
            number = found[0][0] if found else len(earlier) + 1
            self._store.insert("versions", (number, *stored, digest), "REPLACE")
            return number, version

    def snapshot(self, version: int) -> tuple[int, bytes] | None:
        """How many rewards that version's agent had learned from, and its state then."""
        rows = self._store.select("snapshots", "WHERE version = ?", version)
        return rows[0][1:] if rows else None

    def add_snapshot(self, version: int, learned: int, state: bytes) -> None:
        with self._store.transaction():
            further = "SELECT 1 FROM snapshots WHERE version = ? AND learned >= ?"
            if not self._store.rows(further, (version, learned)):
                self._store.insert("snapshots", (version, learned, state), "REPLACE")

    def read(self, asked: Waiting) -> Journalled | None:
        if self.path is None:
            with self.lock, self._store.errors():
                return read_journal(OpenJournal(self._store.database, FORMAT_VERSION, []), asked)
        with open_journal(self.path) as opened:  # on its own, so that decisions go on meanwhile
            if opened is None:
                raise ValueError(f"the journal {self.path} has been moved or replaced")
            return read_journal(opened, asked)

    def copy_to(self, path: Path) -> None:
        with self._store.errors():
            self._store.rows("VACUUM INTO ?", (str(path),))

    def _prepare(self) -> None:
        database = self._store.database
        if not self._store.rows("SELECT 1 FROM sqlite_master"):
            create_tables(database)
            # No draw depends on this name, and two Deciders on one seed must not share it.
            self.put("run_id", LIVE_RUN + uuid.uuid4().hex, replace=True)
        elif (version := format_version(database, self._store.name)) < FORMAT_VERSION:
            upgrade_tables(database, version)
            # A saved agent's state is opened whole, and it has learned from them all.
            self._settler.settle_old_rewards(surely=self.path is None)
        self._settler.refresh()

    def _note_losses(self, path: Path) -> None:
        """A service must start again after a power cut, so its logs say what it lost."""
        if lost := lost_calls(self._store.database, read_counts(path)):
            warnings.warn(f"The journal {path} has {lost}. It goes on without them.", stacklevel=4)
            earlier = self.setting("losses") or ""
            self.put("losses", f"{earlier}The journal once {lost}.\n", replace=True)
        for table in COUNTED:
            self._store.write_count(self.run_id, table, self.count(table))
