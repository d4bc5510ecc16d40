"""A journal's decisions as a log."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from reweigh._support.labels import label_text, name_key
from reweigh.data.columns import default_names
from reweigh.data.extras import DTYPES, EXACT_BELOW, Roles
from reweigh.data.log import with_header
from reweigh.data.rounds import Header, from_places, validated_rounds
from reweigh.data.views import part_id
from reweigh.io.ingest.late_rewards.journal_offers import journal_offers
from reweigh.io.ingest.late_rewards.journal_outcomes import (
    TIME,
    Journalled,
    read_facts,
    read_metrics,
)
from reweigh.io.ingest.late_rewards.waiting import Waiting
from reweigh.io.ingest.late_rewards.window import with_stored
from reweigh.io.ingest.spool import Spool
from reweigh.io.stored.journal_access import OpenJournal, open_journal
from reweigh.io.stored.journal_file import versions_of

_CELLS_AT_ONCE = 500_000


def journal_at(path: Path, waiting: Waiting) -> Journalled | None:
    """None if the file is no journal."""
    with open_journal(path) as opened:
        if opened is None:
            return None
        journal = read_journal(opened, waiting)
    if journal is None:
        raise ValueError(f"the journal {path} holds no decisions yet")
    names = journal.log.feature_names
    if names != default_names(len(names)):
        journal.log = with_header(journal.log, named_contexts=True)
    return journal


def read_journal(opened: OpenJournal, waiting: Waiting) -> Journalled | None:
    """None if it is empty."""
    if not opened.database.execute("SELECT 1 FROM decisions LIMIT 1").fetchall():
        return None
    return _JournalReader(opened).read(waiting)


class _JournalReader:
    def __init__(self, opened: OpenJournal) -> None:
        database = self._database = opened.database
        self._format_version = opened.version
        self._settings = dict(database.execute("SELECT name, value FROM settings"))
        self._dated = self._settings.get("times") != "numbers"
        used = {number for (number,) in database.execute("SELECT DISTINCT version FROM decisions")}
        self._versions = {n: each for n, each in versions_of(database).items() if n in used}
        versions = self._versions.values()
        self._labels = {label_text(label): label for each in versions for label in each.labels}
        self._features = _places([name for each in versions for name in each.features])
        self._codes = self._category_codes()
        self._notes = [*opened.notes, *self._settings.get("losses", "").splitlines()]
        self._offers = journal_offers(database)
        self._width = self._offers.width if self._offers else len(self._labels)

    def read(self, waiting: Waiting) -> Journalled:
        facts = read_facts(self._database, self._dated, self._format_version)
        times = facts["time"]
        timed = not np.isnan(times).any()
        order = np.arange(len(facts))
        run_id, by = self._settings["run_id"], "number"
        if timed and (times[1:] < times[:-1]).any():
            order, by = times.argsort(kind="stable"), f"{TIME}, number"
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
        metrics = self._metrics(order, roles)
        roles = replace(roles, metrics=tuple(metrics))
        kept = self._kept_types(len(facts), roles)
        masked = (
            len({len(each.labels) for each in self._versions.values()} | {len(self._labels)}) > 1
        )
        masked |= bool(self._one("SELECT count(mask) FROM decisions")[0])
        cursor, spool = self._database.execute(query), Spool()
        step = _CELLS_AT_ONCE // (len(self._features) + self._width + 20) + 1
        while rows := cursor.fetchmany(step):
            numbers, *cells = zip(*rows, strict=True)
            block = slice(spool.size, spool.size + len(rows))
            contexts, actions, probabilities, masks = self._arrays(*cells[:6])
            rounds = validated_rounds(
                contexts,
                actions,
                np.zeros(len(rows)),
                self._width,
                probabilities=probabilities,
                masks=masks if masked else None,
                batches=batches[block],
                first_row=spool.size,
            )
            if self._offers:
                rounds = from_places(rounds, self._offers.of(numbers), self._offers.size)
            pairs = zip(extras.items(), cells[6:-1], strict=True)
            columns = {name: _column(values, kind) for (name, (_, kind)), values in pairs}
            columns |= {name: values[block] for name, values in metrics.items()}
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
            roles=replace(roles, keep=(*roles.keep, *kept)),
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
        waiting = with_stored(waiting, self._settings.get("waiting"))
        return Journalled(spool.log(header), facts, order, self._dated, waiting)

    def _one(self, query: str) -> tuple[int, ...]:
        return self._database.execute(query).fetchall()[0]

    def _metrics(self, order: np.ndarray, roles: Roles) -> dict[str, np.ndarray]:
        """By their names in the log."""
        reported = read_metrics(self._database, len(order)) if self._format_version >= 3 else {}
        metrics: dict[str, np.ndarray] = {}
        for key, values in reported.items():
            taken = ["reward", *self._features, *roles.names, *metrics]
            metrics[_free_name(key, taken)] = values[order]
        return metrics

    def _category_codes(self) -> dict[str, dict[str, int]]:
        kinds = dict(self._database.execute("SELECT name, kind FROM features"))
        levels: dict[str, set[str]] = {name: set() for name in kinds if kinds[name] == "text"}
        for (texts,) in self._database.execute("SELECT texts FROM decisions WHERE texts NOT NULL"):
            for name, text in json.loads(texts).items():
                if kinds.get(name) != "number":
                    levels.setdefault(name, set()).add(text)
        return {name: _places(sorted(levels[name])) for name in self._features if name in levels}

    def _extras(self, size: int, timed: bool) -> tuple[Roles, dict[str, tuple[str, str]]]:
        """The roles, and by name the SQL and the type of the id, the time and the unit."""
        whole_ids, whole_times, times, whole_units, units = self._one(
            f"SELECT sum(typeof(id) = 'integer'), sum(typeof(time) = 'integer'), count({TIME}), "
            "sum(typeof(unit) = 'integer'), count(unit) FROM decisions"
        )
        id, time, unit, version = (
            _free_name(name, [*self._features]) for name in ("id", "time", "unit", "policy_version")
        )
        extras = {id: ("id", "integer" if whole_ids == size else "text")}
        if times:
            kind = "time" if self._dated else "integer" if whole_times == size else "number"
            extras[time] = TIME, kind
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
