"""The reward window: when a round is settled, and with what reward.

A Decider, the reading of its journal and the join of a table of rewards all go by these rules.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from reweigh._support.validation import real_number
from reweigh.data.extras import Extras
from reweigh.data.log import BanditLog, derived_log, header_of, rounds_of, sample_of, with_header
from reweigh.data.rounds import Rounds
from reweigh.data.views import only_rows

Window = str | float | timedelta | np.timedelta64
Times = TypeVar("Times", float, np.ndarray)

AMBIGUOUS_DATES = "can be read in two ways, so delays cannot be told: pass --time-format"
_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        1e-3: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86_400: "d day days",
        604_800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_UNIX_UNITS = {1.0: "seconds", 1e3: "milliseconds", 1e6: "microseconds", 1e9: "nanoseconds"}
_EARLIEST_UNIX_TIME = 1e8  # 1973
# A longer step forward is more likely a wrong clock than a pause.
_LEAP_SECONDS, _LEAP_WINDOWS, _LEAP_PLAIN_WINDOWS = 100 * 86_400, 10, 10_000


class Clock(NamedTuple):
    """The unit of a log's times. Dates are held as microseconds since 1970."""

    dated: bool = False
    per_second: float = 1.0
    is_unix: bool = False

    @classmethod
    def of(cls, dated: bool, usual_time: float) -> "Clock":
        """Numbers are in the coarsest unit that puts that time before the year 5000."""
        if dated:
            return cls(True, 1e6, True)
        per_second = next((ticks for ticks in _UNIX_UNITS if usual_time < 1e11 * ticks), 1e9)
        return cls(False, per_second, usual_time > _EARLIEST_UNIX_TIME)

    def shown(self, time: float) -> str:
        if not self.dated:
            return f"{time:.15g}"
        return str(np.datetime64(int(time // 1e6), "s")).replace("T", " ")

    def shown_length(self, length: float) -> str:
        """As a user would write it for a window."""
        if not self.is_unix:
            return f"{length:.3g}"
        seconds = length / self.per_second
        unit = next((each for each in "dhm" if seconds >= _SECONDS[each]), "s")
        return f"{seconds / _SECONDS[unit]:.3g}{unit}"


@dataclass(frozen=True)
class RewardWindow:
    """How long a round waits for rewards, and what it gets if none comes.

    Put it `on` the clock of the times before asking about them.
    """

    text: str | None = None  # as the user wrote it; with None, a round waits for ever
    amount: float = np.inf
    in_seconds: bool = False  # or else in the unit of the times
    missing_reward: float | None = None
    clock: Clock = Clock()  # noqa: RUF009

    @classmethod
    def of(cls, window: Window | None, missing_reward: float | None) -> "RewardWindow":
        if missing_reward is not None:
            missing_reward = real_number("missing_reward", missing_reward)
        if window is None:
            return cls(missing_reward=missing_reward)
        if isinstance(window, timedelta | np.timedelta64):
            window = f"{np.timedelta64(window) / np.timedelta64(1, 's'):.15g}s"
        # To some a capital M is a month, so it is not taken for a minute.
        match = re.fullmatch(r"\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*(?!M\s*$)([a-zA-Z]*)\s*", str(window))
        if not match or match[2].lower() not in ("", *_SECONDS) or not 0 < float(match[1]) < np.inf:
            raise ValueError(
                "the window must be a length of time above 0, such as 90s, 30m, 12h, 7d or 2w, "
                f"or a number in the unit of the times, not {window!r}"
            )
        amount = float(match[1]) * _SECONDS.get(match[2].lower(), 1)
        return cls(str(window).strip(), amount, bool(match[2]), missing_reward)

    def completed_by(self, other: "RewardWindow") -> "RewardWindow":
        """What this one leaves unsaid is as the other has it."""
        missing = other.missing_reward if self.missing_reward is None else self.missing_reward
        return replace(self if self.text else other, missing_reward=missing)

    def require_unit(self, dated: bool) -> None:
        if dated and self.text and not self.in_seconds:
            raise ValueError(f"the times are dates, so the window needs a unit: {self.text}d?")

    def on(self, clock: Clock) -> "RewardWindow":
        self.require_unit(clock.dated)
        return self if clock == self.clock else replace(self, clock=clock)

    @property
    def settles_all(self) -> bool:
        """Whether every round has a reward once its window has closed."""
        return self.text is not None and self.missing_reward is not None

    @property
    def length(self) -> float:
        return self.amount * (self.clock.per_second if self.in_seconds else 1)

    @property
    def leap(self) -> float:
        """The longest step forward that is believed on the word of one time."""
        if not self.in_seconds:
            return _LEAP_PLAIN_WINDOWS * self.length
        return max(_LEAP_SECONDS * self.clock.per_second, _LEAP_WINDOWS * self.length)

    def is_late(self, decided: Times, came: Times) -> np.ndarray:
        """A reward that comes as the window ends still counts, and so does one without a time."""
        return np.greater(came, decided + self.length)

    def has_closed(self, decided: np.ndarray, now: float | np.ndarray) -> np.ndarray:
        """Whether those rounds have had their whole window. Without one, none is kept waiting."""
        return (decided + self.length <= now) | (self.text is None)

    def notes(self, closed: np.ndarray, now: float | None) -> list[str]:
        """What a reader of the log must know: a unit that was guessed, and the open rounds."""
        notes = []
        if self.in_seconds and not self.clock.dated:
            notes.append(
                f"The times are taken for Unix times, in {_UNIX_UNITS[self.clock.per_second]}. "
                "If they are not, give the window as a plain number in their unit."
            )
        if not closed.all():
            when = "" if now is None else f" at the latest time, {self.clock.shown(now)}"
            notes.append(
                f"{(~closed).sum():,} of {len(closed):,} rounds are left out, because their window "
                f"of {self.text} is still open{when}."
            )
        return notes


def believed(time: Times, before: Times, leap: float | np.ndarray) -> np.ndarray:
    """How late a time shows it to be. One wrong clock must not close every open window."""
    return np.where(time - before > leap, before, time)


def latest_believed(times: np.ndarray, leap: float = np.inf) -> float:
    """Of a table's times, whose last hundredth may be wrong. -inf if it has none.

    With all of them at hand, a step that is longer than all the others span is a leap too.
    """
    times = np.sort(times[np.isfinite(times)])
    last = times[-(len(times) // 100) - 1 :]
    if len(last) > 1:
        spans = last[:-1] - times[0]
        leaps = np.where(spans > 0, np.minimum(spans, leap), np.inf)
        if (doubted := believed(last[1:], last[:-1], leaps) < last[1:]).any():
            return float(last[doubted.argmax()])
    return float(last.max(initial=-np.inf))


def times_of(log: BanditLog, name: str | None = None) -> tuple[np.ndarray, Clock]:
    """The log's times as floats, or those of the extra column of that name."""
    if (name := name or header_of(log).roles.time) is None:
        raise ValueError("a window needs the time of every decision: name its column in --time")
    if (kind := sample_of(log).extras[name].dtype.kind) == "O":
        raise ValueError(f"the dates in column {name!r} {AMBIGUOUS_DATES}")
    times = np.concatenate([rounds_of(block).extras[name].astype(float) for block in log.blocks()])
    return times, Clock.of(kind == "M", latest_believed(times))


class Rewards(NamedTuple):
    """The rewards that came, of which a round may have any number."""

    rows: np.ndarray
    amounts: np.ndarray
    times: np.ndarray  # NaN where unknown

    def only(self, wanted: np.ndarray) -> "Rewards":
        return Rewards(self.rows[wanted], self.amounts[wanted], self.times[wanted])


class Settlement:
    """What each round has earned within its window, and whether that is final."""

    def __init__(
        self, window: RewardWindow, times: np.ndarray, came: Rewards, now: float | np.ndarray
    ) -> None:
        """`now` is the latest time that has surely come, for all the rounds or for each."""
        self.window, self.times = window, times
        self.counted = counted = came.only(~window.is_late(times[came.rows], came.times))
        self.late = len(came.rows) - len(counted.rows)
        self.closed = window.has_closed(times, now)
        self.rewarded = np.bincount(counted.rows, minlength=len(times)) > 0
        self.lacking = self.closed & ~self.rewarded
        with np.errstate(over="ignore"):
            sums = np.bincount(counted.rows, counted.amounts, len(times))
        self.rewards = np.where(self.rewarded, sums, window.missing_reward or 0.0)

    def share_lacking(self) -> str:
        return f"{self.lacking.sum():,} of {self.closed.sum():,}"

    def missing_note(self, delays_checked: bool) -> str:
        window = self.window
        note = f"{self.share_lacking()} rounds have no reward, and get {window.missing_reward:g}."
        if delays_checked or window.text:
            return note
        return (
            f"{note} If rewards can still come, that is unfair to actions whose rewards are slow: "
            "--window leaves out the rounds that are still waiting."
        )

    def applied_to(
        self,
        log: BanditLog,
        *,
        are_costs: bool = False,
        metrics: Sequence[str] = (),
        added: Extras | None = None,
    ) -> BanditLog:
        """All its rounds, with these rewards. The `metrics` came with them, and are 0 without.

        `added` has further columns.
        """
        rewards = 0.0 - self.rewards if are_costs else self.rewards
        read = partial(_read_settled, log, rewards, self.rewarded, metrics, added or {})
        return derived_log(header_of(log), read, len(log), log.first_round, [log])


def _read_settled(
    log: BanditLog,
    rewards: np.ndarray,
    rewarded: np.ndarray,
    metrics: Sequence[str],
    added: Extras,
    start: int,
    stop: int,
) -> Rounds:
    rows = slice(start - log.first_round, stop - log.first_round)
    rounds = rounds_of(log[rows])
    measured = {name: np.where(rewarded[rows], rounds.extras[name], 0.0) for name in metrics}
    extras = {**rounds.extras, **measured, **{name: each[rows] for name, each in added.items()}}
    return rounds._replace(rewards=rewards[rows], regrets=None, extras=extras)


def with_warnings(log: BanditLog, warnings: list[str]) -> BanditLog:
    return with_header(log, warnings=tuple(dict.fromkeys([*header_of(log).warnings, *warnings])))


def only_usable(log: BanditLog, usable: np.ndarray, warnings: list[str]) -> BanditLog:
    """Those rounds. The warnings say why others are left out."""
    if not usable.any():
        raise ValueError(" ".join(["no round is left.", *warnings]))
    return with_warnings(only_rows(log, usable), warnings)
