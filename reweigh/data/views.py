"""Logs made of other logs. They stay on disk if those do."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
    each_block,
    files_of,
    header_of,
    held_log,
    is_held,
    is_long,
    refuse_repeated_ids,
    rounds_of,
    row_numbers,
    sample_of,
    stored_log,
    with_header,
)
from reweigh.data.rounds import Header, Numbering, Rounds, RowLookup, join_rounds, pieces_between

ONLY_PROPENSITIES = (
    "Only some files hold every action's probability, so only propensities are used."
)
_STRETCHES, _SAMPLE_CELLS = 16, 4_000_000

Marker = Callable[[BanditLog], np.ndarray]
"""Says which of a block's rounds are wanted, however its log is cut into blocks."""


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
    slim = join_rounds([piece.without_choices()._replace(probabilities=None) for piece in pieces])
    return held_log(header_of(log), slim), (starts[:, None] + np.arange(size)).ravel()


def evenly_spaced(log: BanditLog, most: int) -> BanditLog:
    """Single rounds from all over the log, in memory."""
    return held_log(header_of(log), _rounds_at(log, spread_sample(log, most)))


def random_rounds(log: BanditLog, count: int, seed: int) -> tuple[BanditLog, np.ndarray]:
    """One from each of so many equal parts of the log, in memory, and their rows."""
    edges = np.arange(count + 1) * len(log) // count
    rows = np.random.default_rng(seed).integers(edges[:-1], edges[1:])
    header = _of_part(log, int(rows[0]), log.first_round + rows, rows)
    return held_log(header, _rounds_at(log, rows), log.first_round + int(rows[0])), rows


def part_id(run_id: str, rows: np.ndarray) -> str:
    """The run id of a log that holds only these rows of a run."""
    return f"{run_id}.{fingerprint(rows)}"


def only_rows(log: BanditLog, wanted: np.ndarray | Marker) -> BanditLog:
    """The rounds that a boolean array marks, or a function does."""
    if callable(wanted) and is_long(log) and not is_held(log):
        return _MarkedRounds(log, wanted).log()
    if not len(rows := np.flatnonzero(marked(log, wanted))):
        return log[:0]
    if rows[-1] - rows[0] + 1 == len(rows):
        return log[int(rows[0]) : int(rows[-1]) + 1]
    header = _of_part(log, int(rows[0]), log.first_round + rows, rows)
    first = log.first_round + int(rows[0])
    return derived_log(header, partial(_read_rows, log, rows, first), len(rows), first, [log])


def origin_of(part: BanditLog) -> tuple[BanditLog, Marker] | None:
    """The stretch of another log that these rounds were picked from, and which of it they are."""
    numbering = header_of(part).numbering
    if not (numbering and numbering.run_id == part.run_id and isinstance(numbering.rows, _Picked)):
        return None
    picked, start = numbering.rows, part.first_round - numbering.first
    (first,), (last,) = (picked.rows[np.array([row])] for row in (start, start + len(part) - 1))
    return picked.log[int(first) : int(last) + 1], picked.marker


def marked(log: BanditLog, wanted: np.ndarray | Marker) -> np.ndarray:
    """As an array, which takes memory for every round."""
    return np.concatenate(each_block(log, wanted)) if callable(wanted) else wanted


def rows_in(log: BanditLog, block: BanditLog) -> np.ndarray:
    """Where the rounds of one of its blocks stand in a log."""
    return block.first_round - log.first_round + np.arange(len(block))


def with_hidden(log: BanditLog, name: str, make: Callable[[BanditLog], np.ndarray]) -> BanditLog:
    """With an array among the rounds' extras that has no role, and that is made from blocks."""
    read = partial(_read_with_hidden, log, name, make)
    return derived_log(header_of(log), read, len(log), log.first_round, [log])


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
    empty = join_rounds([sample_of(log).cut(0, 0) for log in logs])._replace(source_rows=None)
    read = partial(_read_joined, logs, [first_round + start for start in starts], shifts, empty)
    log = derived_log(header, read, starts[-1], first_round, logs)
    refuse_repeated_ids(log)
    return log


class _MarkedRounds:
    """A long log's marked rounds. It keeps only a count for each block, and marks them anew."""

    def __init__(self, log: BanditLog, marker: Marker) -> None:
        def counted(block: BanditLog) -> tuple[int, int, int]:
            rows = rows_in(log, block)[marker(block)]
            return (len(rows), rows[0], rows[-1] + 1) if len(rows) else (0, 0, 0)

        self._log, self.marker = log, marker
        found = np.array(each_block(log, counted))
        counts, self._starts, self._stops = found[found[:, 0] > 0].T
        self._ends = np.append(0, counts.cumsum())

    def log(self) -> BanditLog:
        if not (count := int(self._ends[-1])):
            return self._log[:0]
        start, stop = int(self._starts[0]), int(self._stops[-1])
        if stop - start == count:
            return self._log[start:stop]
        summary = self._log.first_round + np.array([self._starts, self._stops, self._ends[1:]])
        header = _of_part(self._log, start, summary, self)
        return stored_log(header, self._read, count, self._log.first_round + start)

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        """The rows of the log that these of the marked rounds are."""
        pieces = self._pieces(start := int(places.min()), int(places.max()) + 1)
        rows = np.concatenate([rows_in(self._log, block)[own] for block, own in pieces])
        return rows[places - start]

    def _read(self, start: int, stop: int) -> Rounds:
        first = self._log.first_round + int(self._starts[0])
        pieces = self._pieces(start - first, stop - first) if start < stop else ()
        taken = [rounds_of(block).take(own) for block, own in pieces]
        return join_rounds(taken or [sample_of(self._log).cut(0, 0)])

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[BanditLog, np.ndarray]]:
        first, last = self._ends.searchsorted(start, "right") - 1, self._ends.searchsorted(stop) - 1
        passed = int(self._ends[first])
        for block in self._log[self._starts[first] : self._stops[last]].blocks():
            rows = np.flatnonzero(self.marker(block))
            yield block, rows[max(start - passed, 0) : max(stop - passed, 0)]
            passed += len(rows)


class _Picked:
    """Some rows of a log. As an array it gives the user's numbers for them, for a message."""

    def __init__(self, log: BanditLog, rows: np.ndarray | _MarkedRounds) -> None:
        self.log, self.rows = log, rows

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        return row_numbers(self.log, self.rows[places])

    def marker(self, block: BanditLog) -> np.ndarray:
        if isinstance(self.rows, _MarkedRounds):
            return self.rows.marker(block)
        return np.isin(rows_in(self.log, block), self.rows)

    def __reduce__(self) -> tuple[Callable[..., RowLookup], tuple[object, ...]]:
        """A part does not travel with all the rounds that it was picked from."""
        if is_held(self.log) and isinstance(self.rows, np.ndarray):
            return np.asarray, (row_numbers(self.log, self.rows),)
        return _Picked, (self.log, self.rows)


def _of_part(
    log: BanditLog, first_row: int, rounds: np.ndarray, rows: np.ndarray | _MarkedRounds
) -> Header:
    """No round's new number is above its old one, so nothing learned from can pass for later."""
    run_id = part_id(log.run_id, rounds)
    numbering = Numbering(run_id, log.first_round + first_row, _Picked(log, rows), files_of(log))
    return replace(header_of(log), run_id=run_id, numbering=numbering)


def _rounds_at(log: BanditLog, rows: np.ndarray) -> Rounds:
    return join_rounds(each_block(log, partial(_among, log, rows)))


def _among(log: BanditLog, rows: np.ndarray, block: BanditLog) -> Rounds:
    offset = block.first_round - log.first_round
    inside = rows[slice(*rows.searchsorted([offset, offset + len(block)]))]
    return rounds_of(block).take(inside - offset)


def _read_with_hidden(
    log: BanditLog, name: str, make: Callable[[BanditLog], np.ndarray], start: int, stop: int
) -> Rounds:
    part = log[start - log.first_round : stop - log.first_round]
    rounds = rounds_of(part)
    hidden = np.concatenate([make(block) for block in (part.blocks() if len(part) else [log[:1]])])
    return rounds._replace(extras={**rounds.extras, name: hidden[: len(part)]})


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
    blocks = log[int(rows[0]) : int(rows[-1]) + 1].blocks()
    return join_rounds([_among(log, rows, block) for block in blocks])


def _read_joined(
    logs: Sequence[BanditLog],
    starts: list[int],
    shifts: list[int],
    empty: Rounds,
    start: int,
    stop: int,
) -> Rounds:
    """`empty` has the arrays that every piece must have."""
    pieces = [empty]
    for at, first, last in pieces_between(starts, start, stop):
        rounds = rounds_of(logs[at][first:last])
        pieces.append(rounds._replace(batches=rounds.batches + shifts[at]))
    return join_rounds(pieces)
