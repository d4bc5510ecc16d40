"""A journal's decisions as a log, and the rewards that were reported for them."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from reweigh._core.columns import default_names
from reweigh._core.extras import DTYPES, EXACT_BELOW, Roles
from reweigh._core.log import BanditLog, with_header
from reweigh._core.rounds import Header, from_places, validated_rounds
from reweigh._core.views import part_id
from reweigh._support.labels import label_text, name_key
from reweigh.formats.ingest._spool import Spool
from reweigh.formats.ingest.late_rewards._waiting import (
    RoundTimes,
    Waiting,
    missing_note,
    with_rewards,
)
from reweigh.formats.ingest.offers._journal import journal_offers
from reweigh.formats.stored._archive import blamed_on
from reweigh.formats.stored._journal_file import open_journal, versions_of

_CELLS_AT_ONCE = 500_000
_TIME = "coalesce(decisions.time, decisions.clock)"


@dataclass
class Journalled:
    """Every decision of a journal, with rewards of 0, and beside them what was reported."""

    log: BanditLog
    rewards: np.ndarray  # NaN where there is none
    reward_times: np.ndarray  # as `RoundTimes` holds times, and NaN where unknown
    latest: float  # of all the times

    def settled(self, waiting: Waiting) -> tuple[BanditLog, np.ndarray, list[str]]:
        """The log with the rewards that count, which of its rounds can be used, and why."""
        rewards, usable, notes = self.rewards, np.ones(len(self.log), dtype=bool), []
        if waiting.window is not None:
            timeline = RoundTimes(self.log, waiting)
            timeline.latest = self.latest
            late, reported = (
                self.reward_times > timeline.times + timeline.length,
                ~np.isnan(rewards),
            )
            note = (
                f"Of the {reported.sum():,} rewards in the journal, {(reported & ~late).sum():,} "
                f"matched a round, and {late.sum():,} came late (after {waiting.window}) and do "
                "not count."
            )
            if untimed := (reported & np.isnan(self.reward_times)).sum():
                note += f" {untimed:,} were reported without a time, and count as in time."
            usable, left_out = timeline.closed()
            rewards, notes = np.where(late, np.nan, rewards), [note, *left_out]
        missing = np.isnan(rewards)
        if (lacking := int((missing & usable).sum())) and waiting.missing_reward is not None:
            notes.append(missing_note(lacking, int(usable.sum()), waiting))
        elif lacking:
            notes.append(
                f"{lacking:,} of {usable.sum():,} decisions have no reward yet and are left out. "
                "That biases the log if late rewards differ from prompt ones, or if only successes "
                "are reported: --missing-reward, or `unreported` in Decider.log, gives them one."
            )
            usable &= ~missing
        rewards = np.where(missing, waiting.missing_reward or 0.0, rewards)
        return with_rewards(self.log, rewards), usable, notes


def journal_at(path: Path) -> Journalled | None:
    """None if the file is no journal."""
    if (database := open_journal(path)) is None:
        return None
    with closing(database), blamed_on(path, "journal"):
        journal = read_journal(database)
    if journal is None:
        raise ValueError(f"the journal {path} holds no decisions yet")
    names = journal.log.feature_names
    if names != default_names(len(names)):
        journal.log = with_header(journal.log, named_contexts=True)
    return journal


def read_journal(database: sqlite3.Connection) -> Journalled | None:
    """The journal as it is at one moment, while others may write. None if it is empty."""
    database.execute("BEGIN")
    try:
        if not database.execute("SELECT 1 FROM decisions LIMIT 1").fetchall():
            return None
        return _JournalReader(database).read()
    finally:
        database.rollback()


class _JournalReader:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._settings = dict(database.execute("SELECT * FROM settings"))
        self._dated = self._settings.get("times") != "numbers"
        used = {number for (number,) in database.execute("SELECT DISTINCT version FROM decisions")}
        self._versions = {n: each for n, each in versions_of(database).items() if n in used}
        versions = self._versions.values()
        self._labels = {label_text(label): label for each in versions for label in each.labels}
        self._features = _places([name for each in versions for name in each.features])
        self._codes = self._category_codes()
        self._notes: list[str] = []
        self._offers = journal_offers(database)
        self._width = self._offers.width if self._offers else len(self._labels)

    def read(self) -> Journalled:
        facts = self._facts()
        times = facts["time"]
        timed = not np.isnan(times).any()
        order = np.arange(len(facts))
        run_id, by = self._settings["run_id"], "number"
        if timed and (times[1:] < times[:-1]).any():
            order, by = times.argsort(kind="stable"), f"{_TIME}, number"
            run_id = part_id(run_id, order)
            self._notes.append(
                "The decisions were not made in the order of their times, so they were sorted."
            )
        batches = np.maximum.accumulate(_batches(facts["learned"], facts["version"])[order])
        roles, extras = self._extras(len(facts), timed)
        query = (
            "SELECT number, version, context, texts, mask, action, probabilities, "
            f"{', '.join(sql for sql, _ in extras.values())}, kept FROM decisions ORDER BY {by}"
        )
        kept = self._kept_types(len(facts), roles)
        masked = (
            len({len(each.labels) for each in self._versions.values()} | {len(self._labels)}) > 1
        )
        masked |= bool(self._one("SELECT count(mask) FROM decisions")[0])
        cursor, spool = self._database.execute(query), Spool()
        step = _CELLS_AT_ONCE // (len(self._features) + self._width + 20) + 1
        while rows := cursor.fetchmany(step):
            numbers, *cells = zip(*rows, strict=True)
            contexts, actions, probabilities, masks = self._arrays(*cells[:6])
            rounds = validated_rounds(
                contexts,
                actions,
                np.zeros(len(rows)),
                self._width,
                probabilities=probabilities,
                masks=masks if masked else None,
                batches=batches[spool.size : spool.size + len(rows)],
                first_row=spool.size,
            )
            if self._offers:
                rounds = from_places(rounds, self._offers.of(numbers), self._offers.size)
            pairs = zip(extras.items(), cells[6:-1], strict=True)
            columns = {name: _column(values, kind) for (name, (_, kind)), values in pairs}
            others = [json.loads(text or "{}") for text in cells[-1]] if kept else []
            for name, (key, kind) in kept.items():
                columns[name] = _column([row.get(key) for row in others], kind)
            columns[roles.keep[-1]] = np.array(
                [self._versions[number].name for number in cells[0]], dtype=object
            )
            source_rows = None if by == "number" else np.array(numbers) - 1
            spool.append(rounds._replace(extras=columns, source_rows=source_rows))
        categories = {name: tuple(codes) for name, codes in self._codes.items()}
        header = Header(
            tuple(self._labels.values()),
            tuple(self._features),
            run_id,
            categories,
            bool(categories),
            warnings=tuple(self._notes),
            growing=True,
            roles=Roles(roles.id, roles.time, roles.unit, (), (*roles.keep, *kept)),
        )
        if offers := self._offers:
            header = replace(
                header,
                action_labels=offers.catalogue.labels,
                named_contexts=True,
                action_name="action",
                catalogue=offers.catalogue,
                offer_size=offers.size,
            )
        latest = np.fmax.reduce(np.fmax(times, facts["reward_time"]))
        return Journalled(
            spool.log(header), facts["reward"][order], facts["reward_time"][order], float(latest)
        )

    def _one(self, query: str) -> tuple[int, ...]:
        return self._database.execute(query).fetchall()[0]

    def _facts(self) -> np.ndarray:
        """The few numbers about each decision that are needed all at once."""
        # A caller's dates need not be the clock's, but they pass at its pace.
        waited = f"{_TIME} + rewards.clock - decisions.clock" if self._dated else "NULL"
        query = (
            f"SELECT {_TIME}, version, learned, reward, coalesce(rewards.time, {waited}) "
            "FROM decisions LEFT JOIN rewards ON decision = decisions.number "
            "ORDER BY decisions.number"
        )
        names = "time", "version", "learned", "reward", "reward_time"
        return np.fromiter(self._database.execute(query), [(name, float) for name in names])

    def _category_codes(self) -> dict[str, dict[str, int]]:
        kinds = dict(self._database.execute("SELECT * FROM features"))
        levels: dict[str, set[str]] = {name: set() for name in kinds if kinds[name] == "text"}
        for (texts,) in self._database.execute("SELECT texts FROM decisions WHERE texts NOT NULL"):
            for name, text in json.loads(texts).items():
                if kinds.get(name) != "number":
                    levels.setdefault(name, set()).add(text)
        return {name: _places(sorted(levels[name])) for name in self._features if name in levels}

    def _extras(self, size: int, timed: bool) -> tuple[Roles, dict[str, tuple[str, str]]]:
        """The roles, and by name the SQL and the type of the id, the time and the unit."""
        whole_ids, whole_times, times, whole_units, units = self._one(
            f"SELECT sum(typeof(id) = 'integer'), sum(typeof(time) = 'integer'), count({_TIME}), "
            "sum(typeof(unit) = 'integer'), count(unit) FROM decisions"
        )
        id, time, unit, version = (
            _free_name(name, [*self._features]) for name in ("id", "time", "unit", "policy_version")
        )
        extras = {id: ("id", "integer" if whole_ids == size else "text")}
        if times:
            kind = "time" if self._dated else "integer" if whole_times == size else "number"
            extras[time] = _TIME, kind
        if units:
            kind = "integer" if whole_units == size else "text"
            extras[unit] = "coalesce(unit, 'decision ' || id)", kind
        if 0 < units < size:
            self._notes.append(
                f"{size - units:,} decisions have no unit, so each counts as a unit of its own."
            )
        keep = (time, version) if times and not timed else (version,)
        return Roles(id, time if timed else None, unit if units else None, (), keep), extras

    def _kept_types(self, size: int, roles: Roles) -> dict[str, tuple[str, str]]:
        """The keys of contexts that are no features, and their types, by their names in the log."""
        query = f"""
            SELECT key, sum(type = 'integer') = {size},
                   min(type = 'real' OR (type = 'integer' AND abs(1.0 * value) < {EXACT_BELOW}))
            FROM decisions, json_each(kept) GROUP BY key
        """
        kept: dict[str, tuple[str, str]] = {}
        for key, whole, numeric in self._database.execute(query):
            name = _free_name(key, [*self._features, *roles.names, *kept])
            kept[name] = key, "integer" if whole else "number" if numeric else "text"
        return kept

    def _arrays(
        self,
        versions: Sequence[int],
        numbers: Sequence[bytes],
        texts: Sequence[str | None],
        masks: Sequence[bytes | None],
        played: Sequence[int],
        chances: Sequence[bytes],
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Contexts, actions, probabilities and masks, from each version's places to the log's."""
        size, places = len(versions), _places([*self._labels])
        contexts, actions = np.full((size, len(self._features)), np.nan), np.array(played)
        probabilities, allowed = np.zeros((size, self._width)), np.zeros((size, self._width), bool)
        for number in set(versions):
            version = self._versions[number]
            rows = [row for row, each in enumerate(versions) if each == number]
            features = np.array([self._features[name] for name in version.features], dtype=int)
            own = () if self._offers else version.labels
            labels = np.array([places[label_text(label)] for label in own] or range(self._width))
            everything = b"\1" * len(labels)
            for target, columns, cells, dtype in (
                (contexts, features, (numbers[row] for row in rows), "<f8"),
                (
                    probabilities,
                    labels,
                    (chances[row].ljust(8 * len(labels), b"\0") for row in rows),
                    "<f8",
                ),
                (allowed, labels, (masks[row] or everything for row in rows), "?"),
            ):
                values = np.frombuffer(b"".join(cells), dtype)
                target[np.ix_(np.array(rows), columns)] = values.reshape(len(rows), len(columns))
            actions[rows] = labels[actions[rows]]
        for row, stored in enumerate(texts):
            for name, text in json.loads(stored).items() if stored else ():
                codes = self._codes.get(name)
                contexts[row, self._features[name]] = float(text) if codes is None else codes[text]
        return contexts, actions, probabilities, allowed


def _batches(learned: np.ndarray, versions: np.ndarray) -> np.ndarray:
    """A batch ends when any process's agent has learned more than all before it, or at a swap."""
    most = np.maximum.accumulate(np.nan_to_num(learned))
    if not most[-1]:
        return np.arange(len(learned))
    apart = np.isnan(learned[1:]) | (np.diff(versions) != 0)
    return np.append(most[0], np.maximum(np.diff(most), apart)).cumsum().astype(np.int64)


def _places(names: Sequence[str]) -> dict[str, int]:
    return {name: place for place, name in enumerate(dict.fromkeys(names))}


def _free_name(name: str, taken: Sequence[str]) -> str:
    while name_key(name) in map(name_key, taken):
        name += "_"
    return name


def _column(values: Sequence[object], kind: str) -> np.ndarray:
    if kind == "text":
        values = [None if value is None else label_text(value) for value in values]
    return np.array(values, dtype=DTYPES[kind])
