"""Logs made of other logs. They stay on disk if those do."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from reweigh._core.log import (
    BanditLog,
    changed_log,
    derived_log,
    header_of,
    refuse_repeated_ids,
    rounds_of,
    row_numbers,
    sample_of,
    with_header,
)
from reweigh._core.rounds import Numbering, Rounds, join_rounds
from reweigh._support.digests import fingerprint


def with_features(log: BanditLog, names: Sequence[str]) -> BanditLog:
    """With only these of its features, in this order."""
    header = replace(
        header_of(log),
        feature_names=tuple(names),
        categories={name: levels for name, levels in log.categories.items() if name in names},
        named_contexts=True,
        position=position if (position := header_of(log).position) in names else None,
    )
    positions = {name: position for position, name in enumerate(log.feature_names)}
    return changed_log(log, header, partial(_with_columns, [positions[name] for name in names]))


def without_features(log: BanditLog, names: Collection[str]) -> BanditLog:
    """Without these features, whether they are the context's or the candidates'."""
    catalogue = header_of(log).catalogue
    if catalogue is not None and not {*names}.isdisjoint(own := catalogue.features.names):
        log = with_header(
            log, catalogue=catalogue.with_features([n for n in own if n not in names])
        )
    if {*names}.isdisjoint(log.feature_names):
        return log
    return with_features(log, [name for name in log.feature_names if name not in names])


def part_id(run_id: str, rows: np.ndarray) -> str:
    """The run id of a log that holds only these rows of a run."""
    return f"{run_id}.{fingerprint(rows)}"


def only_rows(log: BanditLog, wanted: np.ndarray) -> BanditLog:
    """The rounds that the boolean `wanted` marks, of which there must be some."""
    rows = np.flatnonzero(wanted)
    if rows[-1] - rows[0] + 1 == len(rows):
        return log[int(rows[0]) : int(rows[-1]) + 1]
    # No round's new number is above its old one, so nothing learned from can pass for later.
    first = log.first_round + int(rows[0])
    run_id = part_id(log.run_id, log.first_round + rows)
    numbering = Numbering(run_id, first, row_numbers(log, rows))
    header = replace(header_of(log), run_id=run_id, numbering=numbering)
    return derived_log(header, partial(_read_rows, log, rows, first), len(rows), first, [log])


def joined(logs: Sequence[BanditLog]) -> BanditLog:
    """Logs of one shape, end to end. Consecutive pieces of one run stay that run."""
    starts = [0, *accumulate(map(len, logs))]
    first = logs[0]
    one_run = all(
        (log.run_id, log.first_round) == (first.run_id, first.first_round + start)
        for log, start in zip(logs, starts, strict=False)
    )
    first_round, shifts = first.first_round if one_run else 0, [0]
    for earlier, later in pairwise(logs):
        gap = int(earlier[-1:].batches[0] + 1 - later[:1].batches[0])
        shifts.append(0 if one_run else shifts[-1] + gap)
    warnings = [warning for log in logs for warning in log.warnings]
    if len({log.has_probabilities for log in logs}) > 1:
        warnings.append(
            "Only some files hold every action's probability, so only propensities are used."
        )
    pieces = [(log.run_id, log.first_round, len(log)) for log in logs]
    header = replace(
        header_of(first),
        run_id=first.run_id if one_run else fingerprint(pieces),
        shared_draws=any(log.shared_draws for log in logs),
        warnings=tuple(dict.fromkeys(warnings)),
    )
    read = partial(_read_joined, logs, [first_round + start for start in starts], shifts)
    log = derived_log(header, read, starts[-1], first_round, logs)
    refuse_repeated_ids(log)
    return log


def _with_columns(positions: list[int], rounds: Rounds) -> Rounds:
    return rounds._replace(contexts=rounds.contexts.take(positions, axis=1))


def _read_rows(log: BanditLog, rows: np.ndarray, first: int, start: int, stop: int) -> Rounds:
    if not len(rows := rows[start - first : stop - first]):
        return sample_of(log).cut(0, 0)
    pieces = []
    for block in log[int(rows[0]) : int(rows[-1]) + 1].blocks():
        offset = block.first_round - log.first_round
        inside = rows[slice(*rows.searchsorted([offset, offset + len(block)]))]
        pieces.append(rounds_of(block).take(inside - offset))
    return join_rounds(pieces)


def _read_joined(
    logs: Sequence[BanditLog], starts: list[int], shifts: list[int], start: int, stop: int
) -> Rounds:
    pieces = []
    for log, offset, shift in zip(logs, starts, shifts, strict=False):
        rounds = rounds_of(log[max(start - offset, 0) : max(stop - offset, 0)])
        pieces.append(rounds._replace(batches=rounds.batches + shift, source_rows=None))
    return join_rounds(pieces)
