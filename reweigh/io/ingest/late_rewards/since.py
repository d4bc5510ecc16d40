"""A log's recent rounds. They are a slice of its run, so a policy's lineage knows them."""

from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from typing import Self

import numpy as np

from reweigh._support.labels import listed
from reweigh._support.validation import real_number
from reweigh.data.extras import TIME_CLUE, Roles
from reweigh.data.log import BanditLog, header_of, with_header
from reweigh.io.duck import Workspace
from reweigh.io.ingest.clues import DATES
from reweigh.io.ingest.extra_columns import extra_fields
from reweigh.io.ingest.late_rewards.window import (
    AMBIGUOUS_DATES,
    Clock,
    RewardWindow,
    Window,
    latest_believed,
    times_of,
)
from reweigh.io.ingest.times import order_by_time
from reweigh.io.ingest.typed_table import TypedTable
from reweigh.io.readers.source_table import SourceTable

Start = Window | date | np.datetime64

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST_ROUNDS = 100_000  # among which a wrong clock is looked for


@dataclass(frozen=True)
class Since:
    """Each way in which the user's text can be read. The log's times settle which one counts."""

    text: str | None = None  # with None, every round is recent
    number: float | None = None
    moment: int | None = None  # in microseconds since 1970
    span: RewardWindow | None = None

    @classmethod
    def of(cls, given: Start | None, time_format: str | None = None) -> Self:
        if given is None:
            return cls()
        text, number, moment, span = str(given).strip(), None, None, None
        with suppress(ValueError):
            number = real_number("since", float(text))
        with suppress(ValueError):
            moment = _microseconds(datetime.fromisoformat(text))
        with suppress(ValueError):
            moment = _microseconds(datetime.strptime(text, time_format)) if time_format else moment
        if number is None and not isinstance(given, date | np.datetime64):
            with suppress(ValueError):
                span = RewardWindow.of(given, None)
        if (number, moment, span) == (None, None, None):
            raise ValueError(
                "since takes a date or a time, such as 2025-03-01 or 2025-03-01T09:00, a length of "
                "time, such as 12h, 14d or 2w, or a number where the times are numbers. It cannot "
                f"be {text!r}"
            )
        return cls(text, number, moment, span)

    def first_row(self, log: BanditLog) -> int:
        return 0 if self.text is None else self._found(log)[0]

    def applied_to(self, log: BanditLog) -> BanditLog:
        """With a note of how many rounds that leaves out."""
        if self.text is None:
            return log
        first, start = self._found(log)
        note = (
            f"Only the rounds since {start} are used: {first:,} of {len(log):,} are earlier, and "
            "are left out."
        )
        return with_header(log[first:], notes=(*header_of(log).notes, note))

    def rows_of(
        self, space: Workspace, table: SourceTable, time: str | None, time_format: str | None
    ) -> SourceTable:
        """A table's recent rows, in its own order, and with a warning of how many are left out."""
        if self.text is None:
            return table
        name = table.spelled(time or "time", "since needs a column of times: name it in --time")
        cells = TypedTable(space, [table], extra_fields(Roles(time=name), {}))
        cells.require_rows(size := cells.count())
        moment = order_by_time(cells, name, time_format, None).moment
        if moment is None and not cells.is_numeric(name):
            raise ValueError(f"the dates in column {name!r} {AMBIGUOUS_DATES}")
        value = f"round(1e6 * ({moment}))" if moment else cells.slot(name)
        ends = f"SELECT {value} AS t FROM cells WHERE rowid = 0 OR rowid >= {size - _LATEST_ROUNDS}"
        times = space.database.execute(ends).fetchnumpy()["t"]
        cutoff, start = self._within(times, Clock.of(moment is not None, latest_believed(times)))
        recent = f"CREATE TABLE recent AS SELECT line FROM cells WHERE {value} >= ?"
        [(count,)] = space.database.execute(recent, [cutoff]).fetchall()
        warning = (
            f"Only the rows since {start} are answered: {size - count:,} of {size:,} are earlier, "
            "and are left out. --id says which row each answer is for."
        )
        query = f"FROM ({table.query}) WHERE line IN (FROM recent) ORDER BY line"
        return replace(table, query=query, files=None, warnings=[*table.warnings, warning])

    def _found(self, log: BanditLog) -> tuple[int, str]:
        """The first recent row, and the cutoff in words. It reads little of a stored log."""
        if (roles := header_of(log).roles).time is None:
            dates = [*roles.clues(DATES), *roles.clues(TIME_CLUE)]
            raise ValueError(
                "since goes by the time of each round, and this log has none. Name its column in "
                "--time" + f": there are dates in {listed(dates)}" * bool(dates)
            )

        def time_of(row: int) -> float:
            return float(times_of(log[row : row + 1])[0][0])

        times, clock = times_of(log[-_LATEST_ROUNDS:])
        cutoff, start = self._within(np.append(time_of(0), times), clock)
        return bisect_left(range(len(log)), cutoff, key=time_of), start

    def _within(self, times: np.ndarray, clock: Clock) -> tuple[float, str]:
        """The cutoff, and that in words. `times` are the first one and the latest."""
        cutoff, start = self._cutoff(times, clock)
        if cutoff > times[-1]:
            raise ValueError(
                f"no round is left since {start}: the log ends at {clock.shown(times[-1])}"
            )
        return cutoff, start

    def _cutoff(self, times: np.ndarray, clock: Clock) -> tuple[float, str]:
        if self.number is not None and not clock.dated:
            return self.number, clock.shown(self.number)
        if not clock.is_unix:
            raise ValueError(
                f"the times are plain numbers, up to {clock.shown(times[-1])}, so since must be "
                f"one too, and not {self.text!r}"
            )
        if self.moment is not None:
            cutoff = self.moment / (1e6 / clock.per_second)
            return cutoff, _in_words(cutoff, clock)
        if self.span is None:
            raise ValueError(f"the times are dates, so since needs a unit: {self.text}d?")
        span = self.span.on(clock)
        latest = latest_believed(times, span.leap)
        cutoff = max(latest - span.length, min(times[0], 0))  # any length leaves a date
        counted = f"{self.text} before the log's latest time, {_in_words(latest, clock)}"
        return cutoff, f"{_in_words(cutoff, clock)} ({counted})"


def _microseconds(moment: datetime) -> int:
    """Without a zone it is in UTC, as in a table."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def _in_words(time: float, clock: Clock) -> str:
    """As a date also where it is a Unix time, so that a wrong guess at the unit shows."""
    return Clock(dated=True).shown(time * (1e6 / clock.per_second))
