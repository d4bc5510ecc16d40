"""Giving a log the rewards of another table, by the rounds' ids."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import duckdb
import numpy as np

from reweigh._support.labels import listed, name_key, shown
from reweigh.data.extras import INTEGER_TEXT, Roles
from reweigh.data.log import BanditLog, header_of, with_header
from reweigh.io.duck import Workspace, in_workspace
from reweigh.io.ingest.clues import DATES
from reweigh.io.ingest.extra_columns import extra_fields
from reweigh.io.ingest.late_rewards.arriving import still_arriving
from reweigh.io.ingest.late_rewards.waiting import (
    AMBIGUOUS_DATES,
    EARLIEST_UNIX_TIME,
    RoundTimes,
    Waiting,
    missing_note,
    only_usable,
    surely_reached,
    ticks_per_second,
    with_rewards,
)
from reweigh.io.ingest.log_builder import uneven_skips
from reweigh.io.ingest.times import dates_sql, order_by_time
from reweigh.io.ingest.typed_table import Field, TypedTable
from reweigh.io.readers.source_table import SourceTable
from reweigh.io.readers.sources import Source, format_of, open_table

_NAME_THE_TIME = "Name the column of the rewards' times with --reward-time"
_CLOCKS_APART = 15 * 3600  # seconds, as between two time zones
_EARLY = "rewards that are dated just before their action", "Give both tables the same clock."
_SURE_TO_SEE = 15  # so many rewards fail to come by chance less than once in a million times


@dataclass(frozen=True)
class RewardTable:
    """Where the rewards are, and the user's options about reading them."""

    sources: Sequence[Source]
    outcome: str
    is_cost: bool
    time: str | None
    decimal: str | None
    time_format: str | None
    encoding: str
    skip_invalid: bool

    def stand_in(self, table: SourceTable, tell: bool) -> SourceTable:
        """A table of decisions with rewards of 0, so that it can be read before the join."""
        names = {"reward", name_key(self.outcome)}
        own = [name for name in table.names if name_key(name) in names]
        table = table.without(own).with_columns({"reward": "0::DOUBLE"}, "number")
        notes = [
            f"The rewards come from their own table, so column {name!r} of {table.origin} is not "
            "used."
            for name in own
            if tell
        ]
        return replace(table, warnings=[*table.warnings, *notes])


class _TimesUnreadable(ValueError):
    """The times of the two tables cannot be set against each other."""


@dataclass
class _Account:
    """What is to be said of a join."""

    origin: str
    notes: list[str] = field(default_factory=list)  # what was to be expected
    warnings: list[str] = field(default_factory=list)  # what was left out, and what is suspect
    faults: dict[str, str] = field(default_factory=dict)


def join_rewards(log: BanditLog, source: RewardTable, waiting: Waiting) -> BanditLog:
    """The rounds whose window has closed, each with the sum of the rewards within its window."""
    if header_of(log).roles.id is None:
        raise ValueError(
            "rewards are joined by an id that no two rounds share: name its column in --id"
        )
    try:
        return _joined(log, source, waiting, True)
    except _TimesUnreadable as error:
        if waiting.window is not None:
            raise
        fault = f"It cannot be told whether each reward came after its action: {error}."
        log = with_header(log, faults={**header_of(log).faults, "times of rewards": fault})
        return _joined(log, source, waiting, False)


@in_workspace
def _joined(
    space: Workspace, log: BanditLog, source: RewardTable, waiting: Waiting, timed: bool
) -> BanditLog:
    roles = header_of(log).roles
    assert roles.id is not None
    cells, time, account = _reward_cells(space, source, roles, waiting, timed)
    timeline, moment = None, "NULL"
    guessed = None if roles.time or waiting.window else next(iter(roles.clues(DATES)), None)
    if time and guessed and len(dates := [*roles.clues(DATES)]) > 1:
        raise _TimesUnreadable(f"the log has dates in {listed(dates)}. Name its time with --time")
    try:
        if waiting.window or time:
            timeline = RoundTimes(log, waiting, guessed and DATES + guessed)
        if timeline and time:
            moment = _time_sql(cells, time, source.time_format, timeline, not waiting.window)
    except ValueError as error:
        raise _TimesUnreadable(str(error)) from error
    space.database.execute(
        f"CREATE TABLE rewards AS SELECT {_key_sql(cells.slot(roles.id))} AS id, "
        f"nullif({cells.slot(source.outcome)}, 'nan') AS reward, ({moment})::DOUBLE AS time "
        "FROM cells"
    )
    account.warnings += cells.skip_warnings(cells.count())
    _load_rounds(space, log, roles.id, timeline)
    step = _resolution(space, timeline)
    rewards, counted = _sums(space, len(log), account, waiting, timeline, guessed, step)
    if timeline:  # a clock that is a little off takes more from an action whose rewards are quick
        query = "SELECT DISTINCT row FROM pairs WHERE early AND lead < ?"
        near = [_CLOCKS_APART * timeline.per_second]
        account.faults |= _uneven(space.database.execute(query, near), log, _EARLY)
    missing, closed = np.isnan(rewards), np.ones(len(log), dtype=bool)
    if timeline and waiting.window:
        times = space.database.execute(
            "SELECT time FROM rewards WHERE time IS NOT NULL"
        ).fetchnumpy()
        last = surely_reached(np.asarray(times["time"])) if len(times["time"]) else None
        timeline.latest = max(timeline.latest, -np.inf if last is None else last)
        closed, left_out = timeline.closed()
        account.notes += left_out
        account.warnings += left_out
        account.faults |= _stale_export(timeline, closed, missing, last and last + step)
    elif timeline and (missing.any() or len(counted["row"]) > len(log)):
        came = counted["row"], counted["reward"], np.ma.filled(counted["time"], np.nan)
        account.faults |= still_arriving(log, timeline.times, timeline.dated, *came, step)
    if cells.skipped:
        query = f"SELECT row FROM rounds WHERE id IN (SELECT {_key_sql('x')} FROM unnest(?) t(x))"
        rows = space.database.execute(query, [[id or "" for id in cells.skipped]])
        account.faults |= _uneven(rows, log, ("rewards that are invalid", "Mend them."))
    if lacking := int((missing & closed).sum()):
        if waiting.missing_reward is None:
            row = int((missing & closed).argmax())
            raise ValueError(
                f"{lacking:,} of {closed.sum():,} rounds have no reward in {account.origin}"
                f"{' within their window' * bool(waiting.window)}, such as the id "
                f"{shown(log[row : row + 1].extras[roles.id].tolist()[0])}. Say what that means, "
                "as in --missing-reward 0"
            )
        account.notes.append(missing_note(lacking, int(closed.sum()), waiting, bool(time)))
    rewards[missing] = waiting.missing_reward or 0.0
    log = with_header(
        with_rewards(log, 0.0 - rewards if source.is_cost else rewards),
        reward_name="minus " * source.is_cost + source.outcome,
        notes=(*header_of(log).notes, *account.notes),
        faults={**header_of(log).faults, **account.faults},
    )
    return only_usable(log, closed, account.warnings)


def _reward_cells(
    space: Workspace, source: RewardTable, roles: Roles, waiting: Waiting, timed: bool
) -> tuple[TypedTable, str | None, _Account]:
    """The rewards with their ids, and the name of their times if the rounds have times too."""
    assert roles.id is not None
    wanted = [roles.id, source.outcome]
    tables = []
    for each in source.sources:
        format_of(each, "table", source.encoding)
        tables.append(
            open_table(space, each, source.encoding, wanted, origin="the table of rewards")
        )
    first = tables[0]
    account = _Account(listed([table.origin for table in tables], 3, quote=False))
    first.require(roles.id, "The rewards need the column of ids, named as in the log")
    first.require(
        source.outcome, "Name the column of rewards with --reward, or of costs with --cost"
    )
    (id,) = extra_fields(Roles(roles.id), ())
    fields = [
        replace(id, valid=f"{{0}} IS NULL OR {id.valid}"),
        Field(source.outcome, True, "NOT isinf({})", "a reward must be a number", yes_no=True),
    ]
    time = None
    if timed and (roles.time or waiting.window or roles.clues(DATES)):
        spare = [n for n in first.names if n and name_key(n) not in map(name_key, wanted)]
        time = source.time or _time_column(space, first, spare, roles.time, source.time_format)
        if time is not None:
            fields.append(
                Field(time, False if source.time_format else None, "true", with_text=True)
            )
        elif waiting.window and spare:
            first.require(roles.time or "time", _NAME_THE_TIME)
        elif waiting.window:
            account.warnings.append(
                f"There are no times in {account.origin}, so all its rewards count as in time."
            )
    cells = TypedTable(
        space, tables, fields, decimal=source.decimal, skip_invalid=source.skip_invalid, totals=True
    )
    cells.require_rows(cells.count())
    account.warnings += cells.warnings
    return cells, time, account


def _time_column(
    space: Workspace, table: SourceTable, spare: list[str], own: str | None, format: str | None
) -> str | None:
    """The one that is named as the log's, or "time", or else the only one of dates."""
    for name in (own, "time"):
        if name and table.find(name) is not None:
            return name
    if format and len(spare) == 1:
        return spare[0]
    dated = []
    for name in spare:
        cell = f"c{table.require(name)}::VARCHAR"
        query = f"SELECT left({cell}, 64) FROM ({table.query}) WHERE {cell} != '' LIMIT 1000"
        sample = [text for (text,) in space.database.execute(query, table.parameters).fetchall()]
        dated += [name] * bool(dates_sql(space.database, sample, "CELL"))
    if len(dated) > 1:
        raise _TimesUnreadable(f"{table.origin} has dates in {listed(dated)}. {_NAME_THE_TIME}")
    return next(iter(dated), None)


def _time_sql(
    cells: TypedTable, name: str, time_format: str | None, timeline: RoundTimes, may_lack: bool
) -> str:
    """The rewards' times in the unit of the decisions'."""
    place = f"column {name!r} of {cells.tables[0].origin}"
    # An outcome that never came has no time either.
    outcome, slot = cells.slot(cells.fields[1].name), cells.slot(name)
    untimed = (
        f"{cells.text_slot(name)} IS NULL AND (isnan({outcome}) OR {outcome} = 0 OR {may_lack})"
    )
    cells.database.execute(f"CREATE TABLE untimed AS FROM cells WHERE {untimed}")
    cells.database.execute(f"DELETE FROM cells WHERE {untimed}")
    seconds = order_by_time(cells, name, time_format, None).moment
    unix_rounds = timeline.dated or timeline.times[-1] > EARLIEST_UNIX_TIME
    if cells.is_numeric(name):
        [(last,)] = cells.database.execute(f"SELECT coalesce(max({slot}), 0) FROM cells").fetchall()
        unix_rewards, seconds = last > EARLIEST_UNIX_TIME, f"{slot} / {ticks_per_second(last)}"
    elif seconds is None:
        raise ValueError(f"the dates in {place} {AMBIGUOUS_DATES}")
    else:
        unix_rewards = True
    cells.database.execute("INSERT INTO cells BY NAME FROM untimed")
    if unix_rounds and unix_rewards:
        return f"nullif(round(1e6 * ({seconds})) * {timeline.per_second / 1e6:e}, 'nan')"
    if timeline.dated or not cells.is_numeric(name):
        raise ValueError(
            f"the times in {place} cannot be compared with the decisions': one table has dates, "
            "and the other has numbers that are not Unix times"
        )
    return f"nullif({slot}, 'nan')"


def _key_sql(text: str) -> str:
    """A whole number that went through a float is still that id."""
    return rf"regexp_replace({text}, '^({INTEGER_TEXT})\.0+$', '\1')"


def _load_rounds(space: Workspace, log: BanditLog, id: str, timeline: RoundTimes | None) -> None:
    space.database.execute("CREATE TABLE rounds (row BIGINT, id VARCHAR, time DOUBLE)")
    for block in log.blocks():
        rows = block.first_round - log.first_round + np.arange(len(block))
        times = np.zeros(len(block)) if timeline is None else timeline.times[rows]
        space.database.register(
            "block", {"row": rows, "id": block.extras[id].copy(), "time": times}
        )
        space.database.execute(
            f"INSERT INTO rounds SELECT row, {_key_sql('id::VARCHAR')}, time FROM block"
        )


def _sums(
    space: Workspace,
    size: int,
    account: _Account,
    waiting: Waiting,
    timeline: RoundTimes | None,
    guessed: str | None,
    step: float,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each round's reward, or NaN, and the `row`, `reward` and `time` of those that count.

    `guessed` names a column of dates that only may be the rounds' times.
    """
    database, origin = space.database, account.origin
    database.execute(
        """CREATE TABLE pairs AS
        SELECT row, reward, rewards.time, rounds.time - rewards.time AS lead,
               coalesce(rewards.time > rounds.time + ?, false) AS late,
               (rewards.time < rounds.time AND rewards.time + ? <= rounds.time) IS TRUE AS early
        FROM rewards LEFT JOIN rounds USING (id) WHERE reward IS NOT NULL""",
        [timeline.length if timeline else np.inf, step],
    )
    [(total, found, late, early)] = database.execute(
        "SELECT count(*), count(row), count(*) FILTER (late), count(*) FILTER (early) FROM pairs"
    ).fetchall()
    if not found:
        theirs, ours = (
            listed([id for (id,) in database.execute(f"SELECT id FROM {name} LIMIT 2").fetchall()])
            for name in ("rewards", "rounds")
        )
        raise ValueError(
            f"none of the {total:,} rewards in {origin} matches a round: their ids start with "
            f"{theirs}, and the log's with {ours}"
        )
    if guessed and early:
        raise _TimesUnreadable(
            f"{early:,} are dated before their round's {guessed!r}. Name the time of the action "
            "with --time"
        )
    counted = database.execute(
        "SELECT row, reward, time FROM pairs WHERE row IS NOT NULL AND NOT (late OR early) "
        "ORDER BY ALL"
    ).fetchnumpy()
    with np.errstate(over="ignore"):
        rewards = 1.0 * np.bincount(counted["row"], counted["reward"], size)
    if not np.isfinite(rewards).all():
        raise ValueError(f"the rewards of one id in {origin} add up to more than a float holds")
    rewarded = np.bincount(counted["row"], minlength=size) > 0
    lateness = f", {late:,} came late (after {waiting.window}) and do not count,"
    note = (
        f"Of the {total:,} rewards in {origin}, {found - late - early:,} matched a round"
        f"{lateness * bool(waiting.window)} and {total - found:,} matched nothing."
    )
    if rewarded.sum() < len(counted["row"]):
        note += f" Those of one id are added up, so {rewarded.sum():,} rounds have a reward."
    if early:
        note += (
            f" {early:,} are dated before their decision, and do not count. If that is a surprise, "
            "check the time zones."
        )
    account.notes += [note] * (found == total and not early)
    account.warnings += [note] * (len(counted["row"]) < total)
    return np.where(rewarded, rewards, np.nan), counted


def _resolution(space: Workspace, timeline: RoundTimes | None) -> float:
    """A reward with a date and no time of day may have come at any time that day, and so on."""
    steps = [seconds * (timeline.per_second if timeline else 1) for seconds in (86_400, 60, 1)]
    query = f"SELECT {', '.join(['bool_and(time % ? = 0)'] * len(steps))} FROM rewards"
    return float(max(steps * np.array(space.database.execute(query, steps).fetchone(), dtype=bool)))


def _uneven(
    rows: duckdb.DuckDBPyConnection, log: BanditLog, words: tuple[str, str]
) -> dict[str, str]:
    """Of the rounds in this result, each of which lost a reward."""
    actions = np.concatenate([block.actions for block in log.blocks()])
    parts = actions[rows.fetchnumpy()["row"]], actions
    lost, rounds = (np.bincount(each, minlength=log.n_actions) for each in parts)
    return uneven_skips(lost, rounds, log.action_labels, f"rounds with {words[0]}", words[1])


def _stale_export(
    timeline: RoundTimes, closed: np.ndarray, missing: np.ndarray, last: float | None
) -> dict[str, str]:
    """Rewards that were exported well before the decisions make closed rounds look unrewarded."""
    if last is None:
        return {}
    after = (timeline.times > last) & (timeline.times <= timeline.latest)
    if (~missing[~after]).sum() * after.sum() <= _SURE_TO_SEE * ((~after).sum() + after.sum()):
        return {}
    unfinished = int((closed & (timeline.times + timeline.length > last)).sum())
    fault = (
        f"The rewards end at {timeline.shown(last)}, but the decisions go on to "
        f"{timeline.shown(timeline.times[-1])}. If the rewards were exported earlier, "
        f"{unfinished:,} rounds may lack theirs: export both up to the same time."
    )
    return {"end of rewards": fault} if unfinished else {}
