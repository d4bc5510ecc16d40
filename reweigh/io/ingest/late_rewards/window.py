"""A window in a journal's times, and which of those times show that it has closed."""

import json
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from reweigh.io.ingest.late_rewards.waiting import Waiting, ticks_per_second

Times = TypeVar("Times", float, np.ndarray)

# A longer step forward is more likely a wrong clock than a pause.
_LEAP_SECONDS, _LEAP_WINDOWS, _LEAP_PLAIN_WINDOWS = 100 * 86_400, 10, 10_000


class Span(NamedTuple):
    """Lengths in the unit of a journal's times, which for dates is the microsecond."""

    window: float
    leap: float

    @classmethod
    def of(cls, waiting: Waiting, dated: bool, usual_time: float) -> "Span":
        require_unit(waiting, dated)
        if not waiting.in_seconds:
            return cls(waiting.length, _LEAP_PLAIN_WINDOWS * waiting.length)
        ticks = 1e6 if dated else ticks_per_second(usual_time)
        leap = max(_LEAP_SECONDS, _LEAP_WINDOWS * waiting.length)
        return cls(ticks * waiting.length, ticks * leap)

    def believed(self, time: Times, before: Times) -> Times:
        """How late a call shows it to be. One wrong clock must not close every open window."""
        return np.where(time - before > self.leap, before, time)[()]  # type: ignore[return-value]


def require_unit(waiting: Waiting, dated: bool) -> None:
    if dated and waiting.window is not None and not waiting.in_seconds:
        raise ValueError(f"the times are dates, so the window needs a unit: {waiting.window}d?")


def as_setting(waiting: Waiting) -> str:
    return json.dumps([waiting.window, waiting.missing_reward])


def with_stored(asked: Waiting, setting: object) -> Waiting:
    """What is not asked for is as the journal's setting has it."""
    stored = Waiting.of(*json.loads(setting)) if isinstance(setting, str) else Waiting()
    missing = stored.missing_reward if asked.missing_reward is None else asked.missing_reward
    return replace(stored if asked.window is None else asked, missing_reward=missing)
