"""A Decider's journal as a log: its decisions, and the rewards that count."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from reweigh._support.labels import label_text, name_key
from reweigh._support.validation import rows_from
from reweigh.data.amounts import Grid
from reweigh.data.arrays import validated_rounds
from reweigh.data.candidates import Candidates, offer_size, padded
from reweigh.data.extras import DTYPES, EXACT_BELOW, Roles
from reweigh.data.log import BanditLog, header_of, with_header
from reweigh.data.offers import catalogue_of_rows
from reweigh.data.places import from_places
from reweigh.data.rounds import Header, Rounds
from reweigh.data.views import part_id
from reweigh.io.ingest.late_rewards.faults import still_arriving, uneven_by_action
from reweigh.io.ingest.late_rewards.since import Since
from reweigh.io.ingest.late_rewards.window import (
    Clock,
    Rewards,
    RewardWindow,
    Settlement,
    believed,
    only_usable,
)
from reweigh.io.ingest.spool import Spool
from reweigh.io.stored.journal_file import (
    DESCRIBED,
    NUMBER,
    NUMBERS,
    TEXT,
    TIME,
    Version,
    reward_time_sql,
    stored_window,
)

_CELLS_AT_ONCE = 500_000
_BRIEF = 3600e6  # microseconds: within an hour, the clock shows how a program ran, and no delays
_FACTS = "time", "version", "learned", "reward", "reward_time", "follows"
_ADVICE = "Report them or, if no reward means 0, say so with --missing-reward 0."


class SettledLog(NamedTuple):
    log: BanditLog  # every decision, with the outcomes that count
    usable: np.ndarray
    warnings: list[str]
    unreported: str | None  # the warning about decisions that are left out for want of a reward


class JournalContents:
    """Every decision as a log whose rewards are 0, and beside it what was reported."""

    def __init__(
        self, log: BanditLog, facts: np.ndarray, order: np.ndarray, window: RewardWindow
    ) -> None:
        """The log's rounds are the rows of `facts` in that `order`."""
        self.log, self.window, self._times = log, window, facts["time"][order]
        every = Rewards(np.arange(len(order)), facts["reward"][order], facts["reward_time"][order])
        self.reported = every.only(~np.isnan(every.amounts))
        reached = _reached(facts, window.leap)
        self._reached = reached[order]
        # This time has surely come, even if the last decision's clock is behind.
        self.latest = float(reached[-2:][0])

    def settled(self, since: Since | None = None) -> SettledLog:
        window, metrics = self.window, header_of(self.log).roles.metrics
        if window.text and np.isnan(self._times).any():
            raise ValueError("a window needs the time of every decision, and some have none")
        settled = Settlement(window, self._times, self.reported, self._reached)
        log, usable = settled.applied_to(self.log, metrics=metrics), settled.closed
        notes = [self._count_note(settled), *window.notes(usable, None)] if window.text else []
        if not settled.lacking.any():
            return SettledLog(log, usable, notes, None)
        first = (
            since.first_row(log[: np.flatnonzero(usable)[-1] + 1]) if since and usable.any() else 0
        )
        log = with_header(log, faults=self._faults(settled, first))
        if window.missing_reward is not None:
            notes.append(settled.missing_note(delays_checked=False))
            notes += ["Their metrics are taken to be 0."] * bool(metrics)
            return SettledLog(log, usable, notes, None)
        unreported = (
            f"{settled.share_lacking()} decisions have no reward yet and are left out. "
            "That biases the log if late rewards differ from prompt ones, or if only successes "
            "are reported: --missing-reward, or the Decider's `missing_reward`, gives them one."
        )
        return SettledLog(log, usable & settled.rewarded, [*notes, unreported], unreported)

    def without_wrong_clocks(self) -> BanditLog:
        """For a join with other rewards, which cannot tell in what order the times were given."""
        if not (ahead := self._times > self.latest + self.window.leap).any():
            return self.log
        note = f"{ahead.sum():,} decisions are left out, as they are dated far after the latest."
        return only_usable(self.log, ~ahead, [note])

    def _count_note(self, settled: Settlement) -> str:
        note = (
            f"Of the {len(self.reported.rows):,} rewards in the journal, "
            f"{len(settled.counted.rows):,} matched a round, and {settled.late:,} came late "
            f"(after {self.window.text}) and do not count."
        )
        if untimed := np.isnan(self.reported.times).sum():
            note += f" {untimed:,} were reported without a time, and count as in time."
        return note

    def _faults(self, settled: Settlement, first: int) -> dict[str, str]:
        """Of rounds that are left out unevenly, or that get a reward while theirs may yet come."""
        window, lacking = self.window, first + np.flatnonzero(settled.lacking[first:])
        if not len(lacking):
            return {}
        if window.missing_reward is None:
            # A logger that learns plays otherwise in the latest rounds, which are those that wait.
            since = settled.closed & (np.arange(len(self.log)) >= lacking[0])
            return uneven_by_action(self.log, lacking, "decisions without a reward", _ADVICE, since)
        if window.text or not np.ptp(self._times) > window.clock.dated * _BRIEF:
            return {}
        return still_arriving(self.log, self._times, window.clock, settled.counted, first)


def _reached(facts: np.ndarray, leap: float) -> np.ndarray:
    """The latest time that was given from each decision on.

    As in the Decider, a time closes only the windows of the decisions that came before it.
    """
    times = facts["time"]
    previous = np.append(times[0], times[:-1])
    given = believed(times, previous, leap)
    # A report that does not say which decision it follows is taken to follow the last.
    places = np.nan_to_num(facts["follows"], nan=len(times)).astype(int) - 1
    before = np.minimum(times, previous)[places]
    np.fmax.at(given, places, believed(facts["reward_time"], before, leap))
    return np.fmax.accumulate(given[::-1])[::-1]


def read_journal(
    database: sqlite3.Connection, notes: Sequence[str], asked: RewardWindow
) -> JournalContents | None:
    """None if it is empty. What is not `asked` of the window is as the journal has it."""
    settings = dict(database.execute("SELECT name, value FROM settings"))
    dated = settings.get("times") != NUMBERS
    rows = database.execute(
        f"SELECT {TIME}, version, learned, reward, {reward_time_sql(dated)}, follows "
        "FROM decisions LEFT JOIN rewards ON decision = decisions.number ORDER BY decisions.number"
    )
    if not len(facts := np.fromiter(rows, [(name, float) for name in _FACTS])):
        return None
    reader = _DecisionReader(database, facts, dated)
    log = reader.log(settings["run_id"], [*notes, *settings.get("losses", "").splitlines()])
    window = asked.completed_by(RewardWindow.of(*stored_window(settings)))
    clock = Clock.of(dated, float(np.median(facts["time"])))
    return JournalContents(log, facts, reader.order, window.on(clock))


class _Offers:
    """The tables of candidates that a Decider was given, as one catalogue."""

    def __init__(self, tables: Iterable[tuple[int, str]]) -> None:
        rows: dict[tuple[tuple[str, object], ...], int] = {}
        self._lists = {
            number: [rows.setdefault(tuple(row.items()), len(rows)) for row in json.loads(table)]
            for number, table in tables
        }
        read = catalogue_of_rows([*map(dict, rows)])
        self.catalogue = read.fixed() or read
        self._entries = read.actions if self.catalogue.is_fixed else np.arange(len(rows))
        self.width = max(map(len, self._lists.values()))
        self.size = offer_size(len(read.labels), self.width)

    def of(self, numbers: Iterable[int]) -> Candidates:
        lists = [self._lists[number] for number in numbers]
        sizes, entries = np.array([*map(len, lists)]), self._entries[np.concatenate(lists)]
        return Candidates(self.catalogue, padded(sizes, entries, self.width))


class _Cells(NamedTuple):
    """Columns of some rows of the table `decisions`."""

    number: Sequence[int]
    version: Sequence[int]
    context: Sequence[bytes]
    texts: Sequence[str | None]
    mask: Sequence[bytes | None]
    action: Sequence[float]
    chances: Sequence[bytes]
    kept: Sequence[str | None]


class _DecisionReader:
    """Puts the decisions of all versions into the same columns, in the order of their times."""

    def __init__(self, database: sqlite3.Connection, facts: np.ndarray, dated: bool) -> None:
        self._database, self._facts, self._dated = database, facts, dated
        times, used = facts["time"], np.unique(facts["version"])
        self._timed = not np.isnan(times).any()
        self._sorted = self._timed and bool((times[1:] < times[:-1]).any())
        self.order = times.argsort(kind="stable") if self._sorted else np.arange(len(times))
        stored = database.execute("SELECT * FROM versions ORDER BY number")
        self._versions = {row[0]: Version.from_row(row) for row in stored if row[0] in used}
        versions = self._versions.values()
        self._grids = {each.grid for each in versions if each.grid}
        self._grid = _shared(self._grids)
        labels = self._grid.labels if self._grid else [a for each in versions for a in each.labels]
        self._labels = {label_text(label): label for label in labels}
        self._features = _places(name for each in versions for name in each.features)
        self._codes = self._category_codes()
        described = f"candidates LIKE '{DESCRIBED}%'"
        [(masks, tables)] = database.execute(f"SELECT count(mask), sum({described}) FROM decisions")
        self._masked = masks > 0 or any(len(each.labels) != len(self._labels) for each in versions)
        query = f"SELECT number, candidates FROM decisions WHERE {described} ORDER BY number"
        self._offers = _Offers(database.execute(query)) if tables else None
        self._width = self._offers.width if self._offers else len(self._labels)
        self._taken = {*map(name_key, self._features)}  # as names of the log's columns

    def log(self, run_id: str, notes: list[str]) -> BanditLog:
        if self._sorted:
            run_id = part_id(run_id, self.order)
            notes.append(
                "The decisions were not made in the order of their times, so they were sorted."
            )
        roles, keys = self._keys(notes)
        version, metrics, kept = self._free_name("policy_version"), self._metrics(), self._kept()
        batches = _batches(self._facts["learned"], self._facts["version"])
        batches, spool = np.maximum.accumulate(batches[self.order]), Spool()
        cursor = self._database.execute(
            "SELECT number, version, context, texts, mask, action, probabilities, kept, "
            f"{', '.join(sql for sql, _ in keys.values())} "
            f"FROM decisions ORDER BY {f'{TIME}, ' * self._sorted}number"
        )
        step = _CELLS_AT_ONCE // (len(self._features) + self._width + 20) + 1
        while rows := cursor.fetchmany(step):
            columns, block = [*zip(*rows, strict=True)], slice(spool.size, spool.size + len(rows))
            cells = _Cells(*columns[:8])
            extras = {
                name: _column(values, keys[name][1])
                for name, values in zip(keys, columns[8:], strict=True)
            }
            extras |= {name: values[block] for name, values in metrics.items()}
            others = [json.loads(text or "{}") for text in cells.kept] if kept else []
            for name, (key, kind) in kept.items():
                extras[name] = _column([row.get(key) for row in others], kind)
            extras[version] = np.array([self._versions[n].name for n in cells.version], object)
            with rows_from(spool.size):
                spool.append(self._rounds(cells, batches[block])._replace(extras=extras))
        roles = replace(roles, metrics=tuple(metrics), keep=(*roles.keep, version, *kept))
        return spool.log(self._header(run_id, roles, notes))

    def _header(self, run_id: str, roles: Roles, notes: list[str]) -> Header:
        categories = {name: tuple(codes) for name, codes in self._codes.items()}
        header = Header(
            tuple(self._labels.values()),
            tuple(self._features),
            run_id,
            categories,
            bool(categories),
            warnings=tuple(notes),
            growing=True,
            roles=roles,
            grid=self._grid,
        )
        if (offers := self._offers) is None:
            return header
        return replace(
            header,
            action_labels=offers.catalogue.labels,
            named_contexts=True,
            action_name="action",
            catalogue=offers.catalogue,
            offer_size=offers.size,
        )

    def _rounds(self, cells: _Cells, batches: np.ndarray) -> Rounds:
        """From each version's own places to the log's."""
        size, places = len(batches), _places(self._labels)
        contexts = np.full((size, len(self._features)), np.nan)
        actions, densities = np.array(cells.action, float if self._grid else int), np.empty(size)
        chances, allowed = np.zeros((size, self._width)), np.zeros((size, self._width), bool)
        for number in set(cells.version):
            version = self._versions[number]
            rows = [row for row, each in enumerate(cells.version) if each == number]
            features = [self._features[name] for name in version.features]
            _fill(contexts, rows, features, (cells.context[row] for row in rows))
            if version.grid is not None:
                stated = np.array([np.frombuffer(cells.chances[row], "<f8") for row in rows])
                densities[rows] = version.grid.densities(stated, actions[rows])
                chances[rows] = stated if len(self._grids) == 1 else 0
                continue
            own = [places[label_text(label)] for label in version.labels]
            own = [*range(self._width)] if self._offers else own
            padding, everything = 8 * len(own), b"\1" * len(own)
            _fill(chances, rows, own, (cells.chances[row].ljust(padding, b"\0") for row in rows))
            _fill(allowed, rows, own, (cells.mask[row] or everything for row in rows))
            actions[rows] = np.array(own)[actions[rows]]
        for row, stored in enumerate(cells.texts):
            for name, text in json.loads(stored).items() if stored else ():
                codes = self._codes.get(name)
                contexts[row, self._features[name]] = float(text) if codes is None else codes[text]
        rounds = validated_rounds(
            contexts,
            actions,
            np.zeros(size),
            self._width,
            probabilities=chances if len(self._grids) < 2 else None,
            propensities=densities if self._grid else None,
            masks=allowed if self._masked and not self._grid else None,
            batches=batches,
            grid=self._grid,
        )
        if self._offers:
            rounds = from_places(rounds, self._offers.of(cells.number), self._offers.size)
        return rounds._replace(source_rows=np.array(cells.number) - 1 if self._sorted else None)

    def _category_codes(self) -> dict[str, dict[str, int]]:
        kinds = dict(self._database.execute("SELECT name, kind FROM features"))
        levels: dict[str, set[str]] = {name: set() for name in kinds if kinds[name] == TEXT}
        for (texts,) in self._database.execute("SELECT texts FROM decisions WHERE texts NOT NULL"):
            for name, text in json.loads(texts).items():
                if kinds.get(name) != NUMBER:
                    levels.setdefault(name, set()).add(text)
        return {name: _places(sorted(levels[name])) for name in self._features if name in levels}

    def _keys(self, notes: list[str]) -> tuple[Roles, dict[str, tuple[str, str]]]:
        """The roles of the id, the time and the unit, and by name the SQL and the type of each."""
        size = len(self.order)
        [(whole_ids, whole_times, times, whole_units, units)] = self._database.execute(
            f"SELECT sum(typeof(id) = 'integer'), sum(typeof(time) = 'integer'), count({TIME}), "
            "sum(typeof(unit) = 'integer'), count(unit) FROM decisions"
        )
        roles = Roles(id := self._free_name("id"))
        keys = {id: ("id", "integer" if whole_ids == size else "text")}
        if times:
            time = self._free_name("time")
            kind = "time" if self._dated else "integer" if whole_times == size else "number"
            keys[time] = TIME, kind
            roles = replace(roles, time=time) if self._timed else replace(roles, keep=(time,))
        if units:
            roles = replace(roles, unit=(unit := self._free_name("unit")))
            kind = "integer" if whole_units == size else "text"
            keys[unit] = "coalesce(unit, 'decision ' || id)", kind
        if 0 < units < size:
            notes.append(
                f"{size - units:,} decisions have no unit, so each counts as a unit of its own."
            )
        return roles, keys

    def _metrics(self) -> dict[str, np.ndarray]:
        """By their names in the log, and NaN where not reported."""
        metrics: dict[str, np.ndarray] = defaultdict(lambda: np.full(len(self.order), np.nan))
        for number, stored in self._database.execute(
            "SELECT decision, metrics FROM rewards WHERE metrics NOT NULL ORDER BY number"
        ):
            for key, value in json.loads(stored).items():
                metrics[key][number - 1] = value
        return {self._free_name(key, "reward"): each[self.order] for key, each in metrics.items()}

    def _kept(self) -> dict[str, tuple[str, str]]:
        """The keys of contexts that are no features, and their types, by their names in the log."""
        query = f"""
            SELECT key, sum(type = 'integer') = {len(self.order)},
                   min(type = 'real' OR (type = 'integer' AND abs(1.0 * value) < {EXACT_BELOW}))
            FROM decisions, json_each(kept) GROUP BY key
        """
        return {
            self._free_name(key): (key, "integer" if whole else "number" if numeric else "text")
            for key, whole, numeric in self._database.execute(query)
        }

    def _free_name(self, name: str, *reserved: str) -> str:
        """Takes that name for a column, with underscores appended if another has it."""
        while name_key(name) in {*self._taken, *reserved}:
            name += "_"
        self._taken.add(name_key(name))
        return name


def _shared(grids: Collection[Grid]) -> Grid | None:
    """Versions that cut the range up differently have only their densities in common."""
    first, heaps = next(iter(grids), None), sorted({heap for each in grids for heap in each.heaps})
    return Grid.over(first.ends, heaps=heaps) if first and len(grids) > 1 else first


def _batches(learned: np.ndarray, versions: np.ndarray) -> np.ndarray:
    """A batch ends when any process's agent has learned more than all before it, or at a swap."""
    most = np.maximum.accumulate(np.nan_to_num(learned))
    if not most[-1]:
        return np.arange(len(learned))
    apart = np.isnan(learned[1:]) | (np.diff(versions) != 0)
    return np.append(most[0], np.maximum(np.diff(most), apart)).cumsum().astype(np.int64)


def _fill(target: np.ndarray, rows: list[int], columns: list[int], stored: Iterable[bytes]) -> None:
    values = np.frombuffer(b"".join(stored), target.dtype.newbyteorder("<"))
    target[np.array(rows)[:, None], columns] = values.reshape(len(rows), len(columns))


def _places(names: Iterable[str]) -> dict[str, int]:
    return {name: place for place, name in enumerate(dict.fromkeys(names))}


def _column(values: Sequence[object], kind: str) -> np.ndarray:
    if kind == "text":
        values = [None if value is None else label_text(value) for value in values]
    return np.array(values, dtype=DTYPES[kind])
