"""How long a round waits for its reward, and what becomes of one that gets none."""

import re
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import numpy as np

from reweigh._support.validation import real_number
from reweigh.data.log import BanditLog, derived_log, header_of, rounds_of, sample_of, with_header
from reweigh.data.rounds import Rounds
from reweigh.data.views import only_rows

Window = str | float | timedelta | np.timedelta64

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
AMBIGUOUS_DATES = "can be read in two ways, so delays cannot be told: pass --time-format"
LATE = "late rewards"  # the subject of that fault
EARLIEST_UNIX_TIME = 1e8  # 1973


@dataclass(frozen=True)
class Waiting:
    window: str | None = None  # as the user wrote it
    length: float = np.inf
    in_seconds: bool = False  # or else in the unit of the times
    missing_reward: float | None = None

    @classmethod
    def of(cls, window: Window | None, missing_reward: float | None) -> "Waiting":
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
        length = float(match[1]) * _SECONDS.get(match[2].lower(), 1)
        return cls(str(window).strip(), length, bool(match[2]), missing_reward)


class RoundTimes:
    """A log's times and its window as floats of one unit, which for dates is the microsecond."""

    def __init__(self, log: BanditLog, waiting: Waiting, name: str | None = None) -> None:
        """`name` is that of an extra column, to be taken in place of the log's time."""
        name, self._window = name or header_of(log).roles.time, waiting.window
        if name is None:
            raise ValueError("a window needs the time of every decision: name its column in --time")
        kind = sample_of(log).extras[name].dtype.kind
        if kind == "O":
            raise ValueError(f"the dates in column {name!r} {AMBIGUOUS_DATES}")
        self.dated = kind == "M"
        if self.dated and waiting.window and not waiting.in_seconds:
            raise ValueError(f"the times are dates, so the window needs a unit: {self._window}d?")
        self.times = np.concatenate([rounds_of(b).extras[name].astype(float) for b in log.blocks()])
        self.per_second = 1e6 if self.dated else ticks_per_second(self.times[-1])
        self.length = waiting.length * (self.per_second if waiting.in_seconds else 1)
        self.latest = surely_reached(self.times)
        self._guess = ""
        if waiting.in_seconds and not self.dated:
            self._guess = (
                f"The numbers in column {name!r} are taken for {_UNIX_UNITS[self.per_second]}. "
                "If they are not, give the window as a plain number in their unit."
            )

    def closed(self) -> tuple[np.ndarray, list[str]]:
        """Which rounds have had their whole window by the time `latest`, and what to say of it."""
        closed, notes = self.times + self.length <= self.latest, [*filter(None, [self._guess])]
        if not closed.all():
            notes.append(
                f"{(~closed).sum():,} of {len(closed):,} rounds are left out, because their window "
                f"of {self._window} is still open at the latest time, {self.shown(self.latest)}."
            )
        return closed, notes

    def shown(self, time: float) -> str:
        if not self.dated:
            return f"{time:.15g}"
        return str(np.datetime64(int(time // 1e6), "s")).replace("T", " ")


def surely_reached(times: np.ndarray) -> float:
    """The latest of them, but for a few that lie further ahead than all the others span."""
    times = np.sort(times[np.isfinite(times)])
    last = times[-(len(times) // 100) - 1 :]
    is_leap = (np.diff(last) > last[:-1] - times[0]) & (last[:-1] > times[0])
    return float(last[is_leap.argmax()] if is_leap.any() else last[-1])


def as_window(length: float, per_second: float | None) -> str:
    """A length of time as a user would write it, in its own unit if that is not known."""
    if per_second is None:
        return f"{length:.3g}"
    unit = next((each for each in "dhm" if length / per_second >= _SECONDS[each]), "s")
    return f"{length / per_second / _SECONDS[unit]:.3g}{unit}"


def ticks_per_second(unix_time: float) -> float:
    """The coarsest unit in which this time comes before the year 5000."""
    return next((ticks for ticks in _UNIX_UNITS if unix_time < 1e11 * ticks), 1e9)


def missing_note(missing: int, rounds: int, waiting: Waiting, timed: bool = False) -> str:
    note = f"{missing:,} of {rounds:,} rounds have no reward, and get {waiting.missing_reward:g}."
    if timed or waiting.window is not None:
        return note
    return (
        f"{note} If rewards can still come, that is unfair to actions whose rewards are slow: "
        "--window leaves out the rounds that are still waiting."
    )


def with_rewards(log: BanditLog, rewards: np.ndarray) -> BanditLog:
    read = partial(_read_with_rewards, log, rewards)
    return derived_log(header_of(log), read, len(log), log.first_round, [log])


def with_notes(log: BanditLog, notes: list[str]) -> BanditLog:
    return with_header(log, warnings=tuple(dict.fromkeys([*header_of(log).warnings, *notes])))


def only_usable(log: BanditLog, usable: np.ndarray, notes: list[str]) -> BanditLog:
    """Those rounds. The notes say why others are left out."""
    if not usable.any():
        raise ValueError(" ".join(["no round is left.", *notes]))
    return with_notes(only_rows(log, usable), notes)


def without_open_rounds(log: BanditLog, waiting: Waiting, latest: float) -> BanditLog:
    """For a log that has its rewards already. `latest` is a time that is known to have come."""
    timeline = RoundTimes(log, waiting)
    timeline.latest = max(timeline.latest, latest)
    faults = {subject: f for subject, f in header_of(log).faults.items() if subject != LATE}
    return only_usable(with_header(log, faults=faults), *timeline.closed())


def _read_with_rewards(log: BanditLog, rewards: np.ndarray, start: int, stop: int) -> Rounds:
    rows = slice(start - log.first_round, stop - log.first_round)
    return rounds_of(log[rows])._replace(rewards=rewards[rows], regrets=None)
