"""Giving a log the rewards of another table, by the rounds' ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from reweigh._core.extras import INTEGER_TEXT, Roles
from reweigh._core.log import BanditLog, header_of, with_header
from reweigh._support.labels import name_key
from reweigh._support.wording import listed, shown
from reweigh.formats.ingest._extra_columns import extra_fields
from reweigh.formats.ingest._times import order_by_time
from reweigh.formats.ingest._typed_table import Field, TypedTable
from reweigh.formats.ingest.late_rewards._waiting import (
    AMBIGUOUS_DATES,
    RoundTimes,
    Waiting,
    missing_note,
    only_usable,
    ticks_per_second,
    with_rewards,
)
from reweigh.formats.readers._source_table import SourceTable, Workspace, in_workspace
from reweigh.formats.readers._sources import Source, format_of, open_table

_NAME_THE_TIME = "Name the column of the rewards' times with --reward-time"
_EARLIEST_UNIX_TIME = 1e8  # 1973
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


@in_workspace
def join_rewards(
    space: Workspace, log: BanditLog, source: RewardTable, waiting: Waiting
) -> BanditLog:
    """The rounds whose window has closed, each with the sum of the rewards within its window."""
    roles = header_of(log).roles
    if roles.id is None:
        raise ValueError(
            "rewards are joined by an id that no two rounds share: name its column in --id"
        )
    timeline = None if waiting.window is None else RoundTimes(log, waiting)
    origin, notes = _load_rewards(space, source, roles, timeline)
    _load_rounds(space, log, roles.id, timeline)
    rewards, counted = _sums(space, len(log), origin, waiting, timeline)
    [(last,)] = space.database.execute("SELECT max(time) FROM rewards").fetchall()
    notes, closed = counted + notes, np.ones(len(log), dtype=bool)
    missing = np.isnan(rewards)
    if timeline is not None:
        timeline.latest = max(timeline.latest, -np.inf if last is None else last)
        closed, left_out = timeline.closed()
        notes += left_out + _stale_export(timeline, closed, missing, last)
    if lacking := int((missing & closed).sum()):
        if waiting.missing_reward is None:
            row = int((missing & closed).argmax())
            raise ValueError(
                f"{lacking:,} of {closed.sum():,} rounds have no reward in {origin}"
                f"{'' if timeline is None else ' within their window'}, such as the id "
                f"{shown(log[row : row + 1].extras[roles.id].tolist()[0])}. Say what that means, "
                "as in --missing-reward 0"
            )
        notes.append(missing_note(lacking, int(closed.sum()), waiting))
    rewards[missing] = waiting.missing_reward or 0.0
    log = with_rewards(log, 0.0 - rewards if source.is_cost else rewards)
    log = with_header(log, reward_name="minus " * source.is_cost + source.outcome)
    return only_usable(log, closed, notes)


def _load_rewards(
    space: Workspace, source: RewardTable, roles: Roles, timeline: RoundTimes | None
) -> tuple[str, list[str]]:
    """Make the table `rewards`, of id, reward and time. Give its name for messages, and notes."""
    assert roles.id is not None
    wanted = [roles.id, source.outcome]
    tables = []
    for each in source.sources:
        format_of(each, "table", source.encoding)
        tables.append(
            open_table(space, each, source.encoding, wanted, origin="the table of rewards")
        )
    first, origin = tables[0], listed([table.origin for table in tables], 3, quote=False)
    first.require(roles.id, "The rewards need the column of ids, named as in the log")
    first.require(
        source.outcome, "Name the column of rewards with --reward, or of costs with --cost"
    )
    (id,) = extra_fields(Roles(roles.id), ())
    fields = [
        replace(id, valid=f"{{0}} IS NULL OR {id.valid}"),
        Field(source.outcome, True, "NOT isinf({})", "a reward must be a number", yes_no=True),
    ]
    named = source.time or next(
        (name for name in (roles.time, "time") if name and first.find(name) is not None), None
    )
    spare = [name for name in first.names if name and name_key(name) not in map(name_key, wanted)]
    time = named or (spare[0] if len(spare) == 1 else None)
    if timeline is not None and time is not None:
        as_text = source.time_format is not None and timeline.dated
        fields.append(Field(time, False if as_text else None, "true", with_text=True))
    elif timeline is not None and spare:
        first.require(roles.time or "time", _NAME_THE_TIME)
    cells = TypedTable(
        space, tables, fields, decimal=source.decimal, skip_invalid=source.skip_invalid, totals=True
    )
    cells.require_rows(cells.count())
    notes, moment = [*cells.warnings], "NULL"
    if timeline is not None and time is None:
        notes.append(f"There are no times in {origin}, so all its rewards count as in time.")
    elif timeline is not None and time is not None:
        if named is None and cells.is_numeric(time):  # only dates are surely times
            first.require(roles.time or "time", _NAME_THE_TIME)
        moment = _time_sql(cells, time, source.time_format, timeline)
    space.database.execute(
        f"CREATE TABLE rewards AS SELECT {_key_sql(cells.slot(roles.id))} AS id, "
        f"nullif({cells.slot(source.outcome)}, 'nan') AS reward, ({moment})::DOUBLE AS time "
        "FROM cells"
    )
    return origin, notes + cells.skip_warnings(cells.count())


def _time_sql(cells: TypedTable, name: str, time_format: str | None, timeline: RoundTimes) -> str:
    """The rewards' times in the unit of the decisions'."""
    place = f"column {name!r} of {cells.tables[0].origin}"
    # An outcome that never came has no time either.
    outcome, slot = cells.slot(cells.fields[1].name), cells.slot(name)
    untimed = f"{cells.text_slot(name)} IS NULL AND (isnan({outcome}) OR {outcome} = 0)"
    cells.database.execute(f"CREATE TABLE untimed AS FROM cells WHERE {untimed}")
    cells.database.execute(f"DELETE FROM cells WHERE {untimed}")
    seconds = order_by_time(cells, name, time_format, None).moment
    unix_rounds = timeline.dated or timeline.times[-1] > _EARLIEST_UNIX_TIME
    if cells.is_numeric(name):
        [(last,)] = cells.database.execute(f"SELECT coalesce(max({slot}), 0) FROM cells").fetchall()
        unix_rewards, seconds = last > _EARLIEST_UNIX_TIME, f"{slot} / {ticks_per_second(last)}"
    elif seconds is None:
        raise ValueError(f"the dates in {place} {AMBIGUOUS_DATES}")
    else:
        unix_rewards = True
    cells.database.execute("INSERT INTO cells BY NAME FROM untimed")
    if unix_rounds and unix_rewards:
        return f"nullif(round(1e6 * ({seconds})) * {timeline.per_second} / 1e6, 'nan')"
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
    space: Workspace, size: int, origin: str, waiting: Waiting, timeline: RoundTimes | None
) -> tuple[np.ndarray, list[str]]:
    """Each round's reward, or NaN, and the account of where the rewards went."""
    database = space.database
    database.execute(
        """CREATE TABLE pairs AS
        SELECT row, reward, coalesce(rewards.time > rounds.time + ?, false) AS late,
               rewards.time < rounds.time AS early
        FROM rewards LEFT JOIN rounds USING (id) WHERE reward IS NOT NULL""",
        [np.inf if timeline is None else timeline.length],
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
    sums = database.execute(
        "SELECT row, sum(reward) AS reward FROM pairs WHERE row IS NOT NULL AND NOT late GROUP BY 1"
    ).fetchnumpy()
    if not np.isfinite(sums["reward"]).all():
        raise ValueError(f"the rewards of one id in {origin} add up to more than a float holds")
    rewards = np.full(size, np.nan)
    rewards[sums["row"]] = sums["reward"]
    lateness = f", {late:,} came late (after {waiting.window}) and do not count," * bool(timeline)
    note = (
        f"Of the {total:,} rewards in {origin}, {found - late:,} matched a round{lateness} and "
        f"{total - found:,} matched nothing."
    )
    if len(sums["row"]) < found - late:
        note += f" Those of one id are added up, so {len(sums['row']):,} rounds have a reward."
    if early:
        note += f" {early:,} are dated before their decision and still count: check the time zones."
    return rewards, [note]


def _stale_export(
    timeline: RoundTimes, closed: np.ndarray, missing: np.ndarray, last: float | None
) -> list[str]:
    """Rewards that were exported well before the decisions make closed rounds look unrewarded."""
    if last is None:
        return []
    after = timeline.times > last
    if (~missing[~after]).sum() * after.sum() <= _SURE_TO_SEE * ((~after).sum() + after.sum()):
        return []
    unfinished = int((closed & (timeline.times + timeline.length > last)).sum())
    return [
        f"The rewards end at {timeline.shown(last)}, but the decisions go on to "
        f"{timeline.shown(timeline.times[-1])}. If the rewards were exported earlier, "
        f"{unfinished:,} rounds may lack theirs: export both up to the same time."
    ] * bool(unfinished)
