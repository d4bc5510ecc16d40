"""Logs made of other logs. They stay on disk if those do."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from reweigh._support.documents import fingerprint
from reweigh._support.sampling import spread_sample
from reweigh.data.log import (
    BanditLog,
    changed_log,
    derived_log,
    header_of,
    held_log,
    refuse_repeated_ids,
    rounds_of,
    row_numbers,
    sample_of,
    with_header,
)
from reweigh.data.rounds import Numbering, Rounds, join_rounds

ONLY_PROPENSITIES = (
    "Only some files hold every action's probability, so only propensities are used."
)
_STRETCHES, _SAMPLE_CELLS = 16, 4_000_000


def with_features(log: BanditLog, names: Sequence[str]) -> BanditLog:
    """With only these of its features, in this order."""
    header = replace(
        header_of(log),
        feature_names=tuple(names),
        categories={name: levels for name, levels in log.categories.items() if name in names},
        named_contexts=True,
        unvouched=tuple(name for name in header_of(log).unvouched if name in names),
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


def with_kept(
    log: BanditLog,
    added: Mapping[str, Callable[[Rounds], np.ndarray]],
    dropped: Collection[str] = (),
) -> BanditLog:
    """With further kept columns, each made from the rounds by a picklable function."""
    if not (added or dropped):
        return log
    roles = header_of(log).roles
    keep = tuple(name for name in roles.keep if name not in {*dropped, *added})
    header = replace(header_of(log), roles=replace(roles, keep=(*keep, *added)))
    return changed_log(log, header, partial(_with_extras, added, dropped))


def with_kept_as_features(log: BanditLog, names: Collection[str]) -> BanditLog:
    """These kept columns of numbers become its last features, for which nobody has vouched."""
    if not names:
        return log
    header = header_of(log)
    moved = tuple(name for name in header.roles.keep if name in names)
    header = replace(
        header,
        feature_names=(*header.feature_names, *moved),
        named_contexts=True,
        unvouched=(*header.unvouched, *moved),
        roles=replace(header.roles, keep=tuple(n for n in header.roles.keep if n not in names)),
    )
    return changed_log(log, header, partial(_with_features_from, moved))


def sampled(log: BanditLog, most: int = 65_536) -> tuple[BanditLog, np.ndarray]:
    """A few stretches from all over the log, in memory, and their rows."""
    most = min(most, _SAMPLE_CELLS // (len(log.feature_names) + 1) + _STRETCHES)
    if len(log) <= most:
        return held_log(header_of(log), rounds_of(log[:]), log.first_round), np.arange(len(log))
    if header_of(log).count is not None:  # a stretch would hold only a few of its table's rows
        return evenly_spaced(log, most), spread_sample(log, most)
    size = most // _STRETCHES
    starts = np.linspace(0, len(log) - size, _STRETCHES).astype(int)
    pieces = [rounds_of(log[start : start + size]) for start in starts.tolist()]
    slim = join_rounds([piece._replace(probabilities=None) for piece in pieces])
    return held_log(header_of(log), slim), (starts[:, None] + np.arange(size)).ravel()


def evenly_spaced(log: BanditLog, most: int) -> BanditLog:
    """Single rounds from all over the log, in memory."""
    return held_log(header_of(log), _read_rows(log, spread_sample(log, most), 0, 0, most))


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
    headers = [*map(header_of, logs)]
    warnings = [warning for header in headers for warning in header.warnings]
    if len({log.has_probabilities for log in logs}) > 1:
        warnings.append(ONLY_PROPENSITIES)
    pieces = [(log.run_id, log.first_round, len(log)) for log in logs]
    header = replace(
        headers[0].inheriting(headers),
        run_id=first.run_id if one_run else fingerprint(pieces),
        warnings=tuple(dict.fromkeys(warnings)),
        unvouched=tuple(dict.fromkeys(name for header in headers for name in header.unvouched)),
    )
    read = partial(_read_joined, logs, [first_round + start for start in starts], shifts)
    log = derived_log(header, read, starts[-1], first_round, logs)
    refuse_repeated_ids(log)
    return log


def _with_columns(positions: list[int], rounds: Rounds) -> Rounds:
    return rounds._replace(contexts=rounds.contexts.take(positions, axis=1))


def _with_features_from(names: Sequence[str], rounds: Rounds) -> Rounds:
    contexts = np.column_stack([rounds.contexts, *(rounds.extras[name] for name in names)])
    return _with_extras({}, names, rounds)._replace(contexts=contexts)


def _with_extras(
    added: Mapping[str, Callable[[Rounds], np.ndarray]], dropped: Collection[str], rounds: Rounds
) -> Rounds:
    kept = {name: column for name, column in rounds.extras.items() if name not in dropped}
    return rounds._replace(extras=kept | {name: make(rounds) for name, make in added.items()})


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
