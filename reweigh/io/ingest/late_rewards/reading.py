"""The steps before and after reading a log's tables, for journals and for late rewards."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from reweigh.data.log import BanditLog
from reweigh.io.ingest.late_rewards.arriving import with_own_delays
from reweigh.io.ingest.late_rewards.join import RewardTable, join_rewards
from reweigh.io.ingest.late_rewards.journal import journal_at
from reweigh.io.ingest.late_rewards.waiting import (
    Waiting,
    only_usable,
    with_notes,
    without_open_rounds,
)
from reweigh.io.readers.sources import Source, refuse_files_given_twice


def read_with_rewards(
    sources: Sequence[Source],
    read: Callable[[list[Source], list[str]], BanditLog],
    rewards: RewardTable | None,
    waiting: Waiting,
) -> BanditLog:
    """`read` makes one log of sources that are no journals, given what messages call them."""
    refuse_files_given_twice(sources)
    refuse_files_given_twice(() if rewards is None else rewards.sources)
    opened: list[Source] = []
    origins, notes, latest, journals = [], [], -np.inf, 0
    for number, source in enumerate(sources, start=1):
        origin = "the table" if len(sources) == 1 else f"table {number}"
        origin = str(source) if isinstance(source, Path) else origin
        if isinstance(source, Path) and (journal := journal_at(source, waiting)):
            journals, latest = journals + 1, max(latest, journal.latest)
            if rewards is None:
                log, usable, said = journal.settled()
                notes += [f"{origin}: {note}" if sources[1:] else note for note in said]
                if not usable.any():
                    continue
                source = only_usable(log, usable, [])
            else:
                source, waiting = journal.without_wrong_clocks(), journal.waiting
                if reported := int((~np.isnan(journal.rewards)).sum()):
                    notes.append(
                        f"The rewards come from their own table, so the {reported:,} that were "
                        f"reported to {origin} are not used."
                    )
        opened.append(source)
        origins.append(origin)
    if not opened:
        raise ValueError(" ".join(["no round is left.", *notes]))
    log = with_notes(read(opened, origins), notes)
    if rewards is not None:
        return join_rewards(log, rewards, waiting)
    if waiting.window is not None and journals < len(sources):
        return without_open_rounds(log, waiting, latest)
    return log if waiting.window else with_own_delays(log)
