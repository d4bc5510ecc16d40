"""The steps before and after reading a log's tables, for journals and for late rewards."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from reweigh.data.columns import default_names
from reweigh.data.log import BanditLog, header_of, with_header
from reweigh.io.ingest.late_rewards.faults import LATE, still_arriving_by_own_dates
from reweigh.io.ingest.late_rewards.join import RewardTable, join_rewards
from reweigh.io.ingest.late_rewards.journal import JournalContents, read_journal
from reweigh.io.ingest.late_rewards.since import Since
from reweigh.io.ingest.late_rewards.window import (
    RewardWindow,
    latest_believed,
    only_usable,
    times_of,
    with_warnings,
)
from reweigh.io.readers.sources import Source, refuse_files_given_twice
from reweigh.io.stored.journal_database import open_journal


def read_with_rewards(
    sources: Sequence[Source],
    read: Callable[[list[Source], list[str]], BanditLog],
    rewards: RewardTable | None,
    window: RewardWindow,
    since: Since,
) -> BanditLog:
    """`read` makes one log of sources that are no journals, given what messages call them.

    The log has the earlier rounds too, but its faults are those of the rounds `since` then.
    """
    refuse_files_given_twice(sources)
    refuse_files_given_twice(() if rewards is None else rewards.sources)
    opened: list[Source] = []
    origins, notes, latest, journals = [], [], -np.inf, 0
    for number, source in enumerate(sources, start=1):
        origin = "the table" if len(sources) == 1 else f"table {number}"
        origin = str(source) if isinstance(source, Path) else origin
        if isinstance(source, Path) and (journal := _journal_at(source, window)):
            journals, latest = journals + 1, max(latest, journal.latest)
            if rewards is None:
                log, usable, said, _ = journal.settled(since if len(sources) == 1 else None)
                notes += [f"{origin}: {note}" if sources[1:] else note for note in said]
                if not usable.any():
                    continue
                source = only_usable(log, usable, [])
            else:
                source, window = journal.without_wrong_clocks(), journal.window
                if reported := len(journal.reported.rows):
                    notes.append(
                        f"The rewards come from their own table, so the {reported:,} that were "
                        f"reported to {origin} are not used."
                    )
        opened.append(source)
        origins.append(origin)
    if not opened:
        raise ValueError(" ".join(["no round is left.", *notes]))
    log = with_warnings(read(opened, origins), notes)
    if rewards is not None:
        return join_rewards(log, rewards, window, since)
    if window.text is None:
        return with_header(
            log, faults={**header_of(log).faults, **still_arriving_by_own_dates(log, since)}
        )
    return log if journals == len(sources) else _without_open_rounds(log, window, latest)


def _journal_at(path: Path, window: RewardWindow) -> JournalContents | None:
    """None if the file is no journal."""
    with open_journal(path) as opened:
        if opened is None:
            return None
        journal = read_journal(*opened, window)
    if journal is None:
        raise ValueError(f"the journal {path} holds no decisions yet")
    names = journal.log.feature_names
    if names != default_names(len(names)):
        journal.log = with_header(journal.log, named_contexts=True)
    return journal


def _without_open_rounds(log: BanditLog, window: RewardWindow, latest: float) -> BanditLog:
    """For a log that has its rewards already. `latest` is a time that is known to have come."""
    times, clock = times_of(log)
    window = window.on(clock)
    now = max(latest_believed(times, window.leap), latest)
    closed = window.has_closed(times, now)
    faults = {subject: fault for subject, fault in header_of(log).faults.items() if subject != LATE}
    return only_usable(with_header(log, faults=faults), closed, window.notes(closed, now))
