"""Giving a log the rewards of another table, by the rounds' ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from reweigh._support.labels import listed, name_key, shown
from reweigh.data.extras import Roles
from reweigh.data.log import BanditLog, header_of, with_header
from reweigh.data.views import rows_in
from reweigh.io.duck import Workspace, in_workspace
from reweigh.io.ingest.clues import DATES
from reweigh.io.ingest.extra_columns import extra_fields, key_sql
from reweigh.io.ingest.late_rewards.faults import stale_export, still_arriving, uneven_by_action
from reweigh.io.ingest.late_rewards.since import Since
from reweigh.io.ingest.late_rewards.window import (
    AMBIGUOUS_DATES,
    Clock,
    Rewards,
    RewardWindow,
    Settlement,
    latest_believed,
    only_usable,
    times_of,
)
from reweigh.io.ingest.times import dates_sql, order_by_time
from reweigh.io.ingest.typed_table import Field, TypedTable, skip_warnings
from reweigh.io.readers.source_table import SourceTable
from reweigh.io.readers.sources import Source, format_of, open_table

_NAME_THE_TIME = "Name the column of the rewards' times with --reward-time"
_NAME_THE_REWARD = "Name the column of rewards with --reward, or of costs with --cost"
_CLOCKS_APART = 15 * 3600  # seconds, as between two time zones
_EARLY = (
    "rounds with rewards that are dated just before their action",
    "Give both tables the same clock.",
)
_INVALID = "rounds with rewards that are invalid", "Mend them."
_NO_ROUND = -1


@dataclass(frozen=True)
class RewardTable:
    """Where the rewards are, and the user's options about reading them."""

    sources: Sequence[Source]
    outcome: str
    is_cost: bool
    metrics: Sequence[str]  # those that the log lacks are to be found here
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


def join_rewards(
    log: BanditLog, source: RewardTable, window: RewardWindow, since: Since
) -> BanditLog:
    """The rounds whose window has closed, each with the sum of the rewards within its window."""
    if (id := header_of(log).roles.id) is None:
        raise ValueError(
            "rewards are joined by an id that no two rounds share: name its column in --id"
        )
    own = {*map(name_key, header_of(log).roles.metrics)}
    source = replace(source, metrics=[name for name in source.metrics if name_key(name) not in own])
    try:
        matched = _matched(log, id, source, window, timed=True)
    except _TimesUnreadable as error:
        if window.text:
            raise
        fault = f"It cannot be told whether each reward came after its action: {error}."
        log = with_header(log, faults={**header_of(log).faults, "times of rewards": fault})
        matched = _matched(log, id, source, window, timed=False)
    return _settled(log, id, source, window.on(matched.clock), matched, since)


@dataclass
class _Matched:
    """Every row of the table of rewards, with the round that has its id."""

    origin: str
    table: Rewards  # a row without a match has _NO_ROUND, and one without a reward NaN
    decided: np.ndarray  # the rounds' times, or zeros if they are of no use
    clock: Clock
    invalid: np.ndarray  # the rounds with a row that was skipped
    warnings: list[str]
    metrics: dict[str, np.ndarray]  # a value or NaN for each row

    def of_metric(self, name: str) -> Rewards:
        """Its values that count unless they are late, as if they were the rewards."""
        own = replace(self, table=self.table._replace(amounts=self.metrics[name]))
        return own.found.only(~own.early)

    @property
    def total(self) -> int:
        return int((~np.isnan(self.table.amounts)).sum())

    @property
    def is_timed(self) -> bool:
        return not np.isnan(self.table.times).all()

    @cached_property
    def step(self) -> float:
        """A reward with a date and no time of day may have come at any time that day, and so on."""
        times = self.table.times[~np.isnan(self.table.times)]
        steps = (seconds * self.clock.per_second for seconds in (86_400, 60, 1))
        return next((step for step in steps if not (times % step).any()), 0.0)

    @cached_property
    def found(self) -> Rewards:
        return self.table.only((self.table.rows != _NO_ROUND) & ~np.isnan(self.table.amounts))

    @cached_property
    def early(self) -> np.ndarray:
        """Which of those `found` are surely dated before their action."""
        times, decided = self.found.times, self.decided[self.found.rows]
        return (times < decided) & (times + self.step <= decided)


def _settled(
    log: BanditLog,
    id: str,
    source: RewardTable,
    window: RewardWindow,
    matched: _Matched,
    since: Since,
) -> BanditLog:
    origin, decided, found, early = matched.origin, matched.decided, matched.found, matched.early
    end = latest_believed(matched.table.times, window.leap)
    now = max(latest_believed(decided, window.leap), end)
    settled = Settlement(window, decided, found.only(~early), now)
    if not np.isfinite(settled.rewards).all():
        raise ValueError(f"the rewards of one id in {origin} add up to more than a float holds")
    counts, left_out = _count_note(matched, settled), window.notes(settled.closed, now)
    notes = [counts] * (len(found.rows) == matched.total and not early.any()) + left_out
    warnings = matched.warnings + [counts] * (len(settled.counted.rows) < matched.total) + left_out
    first = since.first_row(log[: settled.closed.sum()]) if settled.closed.any() else 0
    if settled.lacking[first:].any():
        if window.missing_reward is None:
            row = first + int(settled.lacking[first:].argmax())
            raise ValueError(
                f"{settled.share_lacking()} rounds have no reward in {origin}"
                f"{' within their window' * bool(window.text)}, such as the id "
                f"{shown(log[row : row + 1].extras[id].tolist()[0])}. Say what that means, "
                "as in --missing-reward 0"
            )
        notes.append(settled.missing_note(delays_checked=matched.is_timed))
    # A clock that is a little off takes more from an action whose rewards are quick.
    near = decided[found.rows] - found.times < _CLOCKS_APART * matched.clock.per_second
    faults = uneven_by_action(log, found.rows[early & near], *_EARLY)
    arriving = partial(still_arriving, log, decided, matched.clock, first=first, step=matched.step)
    if window.text and matched.is_timed:
        faults |= stale_export(settled, end + matched.step, now)
    elif settled.lacking.any() or len(settled.counted.rows) > len(log):
        faults |= arriving(settled.counted)
    faults |= uneven_by_action(log, matched.invalid, *_INVALID)
    sums, roles = {}, header_of(log).roles
    for name in matched.metrics:
        own = Settlement(replace(window, missing_reward=0), decided, matched.of_metric(name), now)
        sums[name] = own.rewards
        notes.append(
            f"The metric {name!r} is a round's sum in {origin}. It is 0 in the "
            f"{own.share_lacking()} rounds that have no value there."
        )
        if not window.text:
            faults |= arriving(own.counted, what=f"Values of {name!r}")
    log = with_header(
        settled.applied_to(log, are_costs=source.is_cost, added=sums),
        roles=replace(roles, metrics=(*roles.metrics, *sums)),
        reward_name="minus " * source.is_cost + source.outcome,
        notes=(*header_of(log).notes, *notes),
        faults={**header_of(log).faults, **faults},
    )
    return only_usable(log, settled.closed, warnings)


def _count_note(matched: _Matched, settled: Settlement) -> str:
    total = matched.total
    window, counted, rewarded = settled.window, len(settled.counted.rows), settled.rewarded.sum()
    late = f", {settled.late:,} came late (after {window.text}) and do not count,"
    note = (
        f"Of the {total:,} rewards in {matched.origin}, {counted:,} matched a round"
        f"{late * bool(window.text)} and {total - len(matched.found.rows):,} matched nothing."
    )
    if rewarded < counted:
        note += f" Those of one id are added up, so {rewarded:,} rounds have a reward."
    if early := matched.early.sum():
        note += (
            f" {early:,} are dated before their decision, and do not count. If that is a surprise, "
            "check the time zones."
        )
    return note


@in_workspace
def _matched(
    space: Workspace,
    log: BanditLog,
    id: str,
    source: RewardTable,
    window: RewardWindow,
    timed: bool,
) -> _Matched:
    database, roles = space.database, header_of(log).roles
    cells, time, warnings = _reward_cells(space, source, roles, window, timed)
    origin = listed([table.origin for table in cells.tables], 3, quote=False)
    decided, clock, moment = np.zeros(len(log)), Clock(), "NULL"
    # A log without a time may have a column of dates that only may be its actions'.
    dates = {} if roles.time or window.text else roles.clues(DATES)
    if time and len(dates) > 1:
        raise _TimesUnreadable(
            f"the log has dates in {listed([*dates])}. Name its time with --time"
        )
    try:
        if window.text or time:
            decided, clock = times_of(log, *dates.values())
            window.require_unit(clock.dated)
        if time:
            moment = _time_sql(cells, time, source.time_format, clock, not window.text)
    except ValueError as error:
        raise _TimesUnreadable(str(error)) from error
    _load_ids(space, log, id)
    slots = {name: cells.slot(name) for name in source.metrics}
    database.execute(
        f"CREATE TABLE rewards AS SELECT {key_sql(cells.slot(id))} AS id, "
        f"{cells.slot(source.outcome)} AS reward, ({moment})::DOUBLE AS time"
        f"{''.join(f', {slot}' for slot in slots.values())} FROM cells"
    )
    table = database.execute(  # in one order, so that the sums are always the same
        f"SELECT coalesce(row, {_NO_ROUND}), coalesce(reward, 'nan'), coalesce(time, 'nan')"
        f"{''.join(f', {slot}' for slot in slots.values())} "
        "FROM rewards LEFT JOIN rounds USING (id) ORDER BY ALL"
    ).fetchnumpy()
    metrics = {name: table.pop(slot) for name, slot in slots.items()}
    invalid = database.execute(
        f"SELECT row FROM rounds WHERE id IN (SELECT {key_sql('x')} FROM unnest(?::TEXT[]) t(x))",
        [[each or "" for each in cells.skipped]],
    ).fetchnumpy()["row"]
    warnings += skip_warnings(cells.skips, cells.first_skip, cells.count())
    matched = _Matched(origin, Rewards(*table.values()), decided, clock, invalid, warnings, metrics)
    if not len(matched.found.rows):
        theirs, ours = (
            listed([id for (id,) in database.execute(f"SELECT id FROM {name} LIMIT 2").fetchall()])
            for name in ("rewards", "rounds")
        )
        raise ValueError(
            f"none of the {matched.total:,} rewards in {origin} matches a round: their ids start "
            f"with {theirs}, and the log's with {ours}"
        )
    if dates and (early := matched.early.sum()):
        raise _TimesUnreadable(
            f"{early:,} are dated before their round's {listed([*dates])}. Name the time of the "
            "action with --time"
        )
    return matched


def _reward_cells(
    space: Workspace, source: RewardTable, roles: Roles, window: RewardWindow, timed: bool
) -> tuple[TypedTable, str | None, list[str]]:
    """The rewards with their ids, the name of their times if the rounds have any, and warnings."""
    assert roles.id is not None
    outcomes = [*dict.fromkeys([source.outcome, *source.metrics])]
    wanted = [roles.id, *outcomes]
    tables = _outcome_tables(space, source, roles.id, outcomes)
    first, warnings = tables[0], [warning for table in tables for warning in table.warnings]
    (id,) = extra_fields(Roles(roles.id), {})
    fields = [
        replace(id, valid=f"{{0}} IS NULL OR {id.valid}"),
        Field(source.outcome, True, "NOT isinf({})", "a reward must be a number", yes_no=True),
        *extra_fields(Roles(metrics=tuple(outcomes[1:])), {}),
    ]
    time = None
    if timed and (roles.time or window.text or roles.clues(DATES)):
        spare = [n for n in first.names if n and name_key(n) not in map(name_key, wanted)]
        time = source.time or _time_column(space, first, spare, roles.time, source.time_format)
        if time is not None:
            fields.append(
                Field(time, False if source.time_format else None, "true", with_text=True)
            )
        elif window.text and spare:
            first.require(roles.time or "time", _NAME_THE_TIME)
        elif window.text:
            origin = listed([table.origin for table in tables], 3, quote=False)
            warnings.append(f"There are no times in {origin}, so all its rewards count as in time.")
    cells = TypedTable(
        space, tables, fields, decimal=source.decimal, skip_invalid=source.skip_invalid, totals=True
    )
    cells.require_rows(cells.count())
    return cells, time, warnings + cells.warnings


def _outcome_tables(
    space: Workspace, source: RewardTable, id: str, outcomes: Sequence[str]
) -> list[SourceTable]:
    """Each with all the outcomes, of which it need have only one: refunds may be kept apart."""
    tables, wanted = [], [id, *outcomes]
    for each in source.sources:
        format_of(each, "table", source.encoding)
        table = open_table(space, each, source.encoding, wanted, origin="the table of rewards")
        table.require(id, "The rewards need the column of ids, named as in the log")
        if all(table.find(name) is None for name in outcomes):
            table.require(source.outcome, _NAME_THE_REWARD)
        tables.append(table)
    for name in outcomes:
        if all(table.find(name) is None for table in tables):
            advice = _NAME_THE_REWARD if name == source.outcome else "Nor has the log that metric"
            tables[0].require(name, advice)
    return [
        table.with_columns({n: "NULL::DOUBLE" for n in outcomes if table.find(n) is None}, "number")
        for table in tables
    ]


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
        found = table.select(space, f"left({cell}, 64)", f"WHERE {cell} != '' LIMIT 1000")
        sample = [text for (text,) in found.fetchall()]
        dated += [name] * bool(dates_sql(space.database, sample, "CELL"))
    if len(dated) > 1:
        raise _TimesUnreadable(f"{table.origin} has dates in {listed(dated)}. {_NAME_THE_TIME}")
    return next(iter(dated), None)


def _time_sql(
    cells: TypedTable, name: str, time_format: str | None, clock: Clock, may_lack: bool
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
    if cells.is_numeric(name):
        [(last,)] = cells.database.execute(f"SELECT coalesce(max({slot}), 0) FROM cells").fetchall()
        own = Clock.of(False, last)
        unix_rewards, seconds = own.is_unix, f"{slot} / {own.per_second}"
    elif seconds is None:
        raise ValueError(f"the dates in {place} {AMBIGUOUS_DATES}")
    else:
        unix_rewards = True
    cells.database.execute("INSERT INTO cells BY NAME FROM untimed")
    if clock.is_unix and unix_rewards:
        return f"nullif(round(1e6 * ({seconds})) * {clock.per_second / 1e6:e}, 'nan')"
    if clock.dated or not cells.is_numeric(name):
        raise ValueError(
            f"the times in {place} cannot be compared with the decisions': one table has dates, "
            "and the other has numbers that are not Unix times"
        )
    return f"nullif({slot}, 'nan')"


def _load_ids(space: Workspace, log: BanditLog, id: str) -> None:
    space.database.execute("CREATE TABLE rounds (row BIGINT, id VARCHAR)")
    for block in log.blocks():
        space.database.register(
            "block", {"row": rows_in(log, block), "id": block.extras[id].copy()}
        )
        space.database.execute(
            f"INSERT INTO rounds SELECT row, {key_sql('id::VARCHAR')} FROM block"
        )
