"""Logs that reweigh made itself: as they are, several as one, or with their columns used anew."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, combinations, pairwise
from pathlib import Path
from typing import cast

import numpy as np

from reweigh._support.labels import listed, name_key, refuse_repeats
from reweigh._support.spreading import is_on_cluster, spread
from reweigh.data.amounts import Grid
from reweigh.data.extras import key_hashes
from reweigh.data.lineage import world_of
from reweigh.data.log import BanditLog, header_of, rounds_of, sample_of, with_header
from reweigh.data.rounds import FileRows, Numbering, column_names
from reweigh.data.views import joined, with_features, without_features
from reweigh.io.ingest.clues import with_unit_clue
from reweigh.io.ingest.layout import Request
from reweigh.io.readers.parquet import is_parquet, parquet_files
from reweigh.io.readers.source_table import SourceTable
from reweigh.io.readers.sources import Source
from reweigh.io.stored.checkpoint import is_checkpoint
from reweigh.io.stored.journal_file import LIVE_RUN
from reweigh.io.stored.log_file import open_log

_ROUNDS_COMPARED = 256
_MOST_BYTES_HELD = 64_000_000  # of several files together


def with_folders_of_logs(sources: Sequence[Source]) -> list[Source]:
    """A folder of our own logs stands for its files, so that each keeps its header."""
    opened: list[Source] = []
    for source in sources:
        is_folder = isinstance(source, Path) and source.is_dir() and not is_checkpoint(source)
        files = parquet_files(cast(Path, source)) if is_folder else []
        opened += files if files and open_log(files[0], may_hold=False) is not None else [source]
    return opened


def own_logs(sources: Sequence[object], origins: Sequence[str]) -> dict[int, BanditLog]:
    """The sources that are logs of ours, by their place."""
    files = [s for s in sources if isinstance(s, Path) and s.is_file() and is_parquet(s)]
    is_long = len(files) > 1 and sum(file.stat().st_size for file in files) > _MOST_BYTES_HELD
    opening = partial(_opened, not (is_long or is_on_cluster()))
    paths = [file.absolute() for file in files] if is_on_cluster() else files
    found = dict(zip(files, spread(opening, paths, is_long), strict=True)) if files else {}
    opened = [
        (found[s] if s in found else open_log(s)) if isinstance(s, Path) else s for s in sources
    ]
    logs = {place: log for place, log in enumerate(opened) if isinstance(log, BanditLog)}
    for one, other in combinations(logs, 2):
        by_ids = all(header_of(logs[place]).roles.id for place in (one, other))
        if not by_ids and (round := _shared_round(logs[one], logs[other])) is not None:
            raise ValueError(
                f"{origins[one]} and {origins[other]} both hold round {round:,} of one run, "
                "which would be counted twice"
            )
    return _with_deciders_apart(logs, origins)


def _opened(may_hold: bool, path: Path) -> BanditLog | None:
    path.stat()  # a worker that cannot see the file must not take it for a plain table
    return open_log(path, may_hold)


def role_columns(log: BanditLog) -> dict[str, str]:
    """What the columns of the log's id, time and unit are called in its table."""
    roles = header_of(log).roles
    written = dict(zip(roles.names, _extra_columns(log), strict=True))
    return {role: written[name] for role, name in roles.single.items()}


def as_stored(
    origins: Sequence[str], logs: Sequence[BanditLog], request: Request
) -> BanditLog | None:
    """None if the request, or the logs' differences, need them to be read as plain tables."""
    if not all(_keeps_the_columns(request, log) for log in logs):
        return None
    logs = [_narrowed(log, request, origin) for log, origin in zip(logs, origins, strict=True)]
    if len({_shape(log) for log in logs}) > 1 or not _in_time_order(logs):
        return None
    log = logs[0] if len(logs) == 1 else joined(logs)
    if logs[1:]:
        files = FileRows(origins, [0, *accumulate(map(len, logs))])
        log = with_header(log, numbering=Numbering(log.run_id, log.first_round, None, files))
    return log if request.reward in (None, "reward") else log.with_reward(request.reward)


def inheriting(log: BanditLog, sources: Sequence[BanditLog], are_all: bool) -> BanditLog:
    """A log that was read anew from logs of ours, with what those knew and a table cannot hold."""
    # A column that may be a count is looked at anew.
    stored = [
        replace(each, faults={k: v for k, v in each.faults.items() if k not in each.feature_names})
        for each in map(header_of, sources)
    ]
    said = {each.assignment for each in stored} if are_all else set()
    assignment = header_of(log).assignment or (said.pop() if len(said) == 1 else None)
    header = replace(header_of(log).inheriting(stored), assignment=assignment)
    vouched = [{*each.feature_names} - {*each.unvouched} for each in stored]
    known = set.intersection(*vouched) if are_all else set()
    faults = {**header.faults}
    if header.count and not (are_all and all(each.count for each in stored)):
        faults["counts"] = "Only some files were saved with --count. Read all of them as exported."
    unvouched = tuple(name for name in header.unvouched if name not in known)
    return with_header(log, **vars(replace(header, unvouched=unvouched, faults=faults)))


def with_stored_grid(request: Request, logs: Sequence[BanditLog]) -> Request:
    """Read as tables, logs of amounts keep their range, and the heaps on its bounds."""
    grids = [header_of(log).grid for log in logs]
    stored = [*filter(None, grids)]
    if not (grid := request.grid or next(iter(stored), None)):
        return request
    if len(stored) < len(grids):
        raise ValueError("a log that was saved with a set of actions cannot be read as amounts")
    heaps = sorted({heap for each in stored for heap in each.heaps})
    differ = any(each.ends != grid.ends for each in stored)
    if differ and (request.grid is None or not {*heaps} <= {*grid.ends}):
        raise ValueError(
            f"the amounts go {listed([*dict.fromkeys(map(str, [*stored, grid]))], quote=False)}. "
            "Give one --action-range, which must keep any bound at which a logger clipped"
        )
    return replace(request, grid=Grid.over(grid.ends, heaps=heaps))


def with_stored_roles(request: Request, log: BanditLog, renamed: Sequence[str]) -> Request:
    """Read as a table, a log's extras keep their roles unless the user gives them others."""
    roles, asked = header_of(log).roles, request.roles
    named = (*asked.names, *request.header_names, *request.ignore, *(request.features or ()))
    taken = set(map(name_key, named))
    free = {
        name: column
        for name, column in zip(roles.names, _extra_columns(log), strict=True)
        if name_key(column) not in taken and column not in renamed
    }
    single = {
        role: free.pop(name)
        for role, name in roles.single.items()
        if role not in asked.single and name in free
    }
    metrics = tuple(free.pop(name) for name in roles.metrics if name in free)
    merged = replace(
        asked, **single, metrics=metrics + asked.metrics, keep=(*free.values(), *asked.keep)
    )
    return replace(request, roles=merged)


def _extra_columns(log: BanditLog) -> list[str]:
    return column_names(header_of(log), sample_of(log))["extras"]


def _with_deciders_apart(
    logs: dict[int, BanditLog], origins: Sequence[str]
) -> dict[int, BanditLog]:
    """Each Decider counts from 0, so an id that two share is no copy, and is no id of the whole."""
    ids = {
        place: np.concatenate([key_hashes(block.extras[name]) for block in log.blocks()])
        for place, log in logs.items()
        if len(logs) > 1 and len(log) and log.run_id.startswith(LIVE_RUN)
        if (name := header_of(log).roles.id)
    }
    clash = None
    for one, other in combinations(ids, 2):
        if shared := int(np.isin(ids[one], ids[other]).sum()):
            clash = f"{origins[one]} and {origins[other]} have {shared:,} ids in common"
            if len({logs[place].run_id.partition(".")[0] for place in (one, other)}) == 1:
                raise ValueError(
                    f"{clash}. They are from one Decider, so those rounds would be counted twice: "
                    "use the later one alone"
                )
    if clash is None:
        return logs
    note = f"{clash}. They are from different Deciders, so the ids are only a kept column."
    changed = {}
    for place in ids:
        roles = header_of(logs[place]).roles
        roles = replace(roles, id=None, keep=(*filter(None, [roles.id]), *roles.keep))
        changed[place] = with_header(
            logs[place], roles=roles, warnings=(*header_of(logs[place]).warnings, note)
        )
    return logs | changed


def _shared_round(one: BanditLog, other: BanditLog) -> int | None:
    """Runs on one seed are told apart by their rounds too, since the ids of two may differ."""
    start = max(one.first_round, other.first_round)
    stop = min(log.first_round + len(log) for log in (one, other))
    if start >= stop or world_of(one.run_id) != world_of(other.run_id):
        return None
    if one.run_id == other.run_id:
        return start
    start = max(start, stop - _ROUNDS_COMPARED)
    ours, theirs = (
        rounds_of(log[start - log.first_round : stop - log.first_round]) for log in (one, other)
    )
    same = all(
        np.array_equal(a, b, equal_nan=True) for a, b in zip(ours[:4], theirs[:4], strict=True)
    )
    return start if same and stop - start == _ROUNDS_COMPARED else None


def _keeps_the_columns(request: Request, log: BanditLog) -> bool:
    roles, asked = header_of(log).roles, request.roles
    moved = {*request.ignore, *(request.features or ())}
    return (
        request.action in (None, "action")
        and request.propensity in (None, "propensity", header_of(log).assignment)
        and request.reward in (None, "reward", *roles.metrics)
        and not (request.cost or request.kinds or request.actions)
        and (request.grid is None or request.grid.ends == log.action_range)
        and asked.single.items() <= roles.single.items()
        and request.offered in (None, header_of(log).offered)
        and request.position in (None, header_of(log).position)
        and set(asked.metrics) <= set(roles.metrics)
        and set(asked.keep) <= set(roles.keep)
        and set(map(name_key, moved)).isdisjoint(map(name_key, roles.names))
    )


def _shape(log: BanditLog) -> tuple[object, ...]:
    types = frozenset((name, column.dtype) for name, column in sample_of(log).extras.items())
    categories = tuple(log.categories.items())
    header = header_of(log)
    offers = header.position, id(header.catalogue), header.grid
    return log.action_labels, log.feature_names, categories, header.roles, types, offers


def _in_time_order(logs: Sequence[BanditLog]) -> bool:
    name = header_of(logs[0]).roles.time
    return name is None or not any(
        later[:1].extras[name][0] < earlier[-1:].extras[name][0]
        for earlier, later in pairwise(logs)
    )


def _narrowed(log: BanditLog, request: Request, origin: str) -> BanditLog:
    if request.features is None and not request.ignore:
        return log
    catalogue = header_of(log).catalogue
    names = [*log.feature_names, *(catalogue.features.names if catalogue else ())]
    names = [*dict.fromkeys(names)]
    table = SourceTable(origin, names, [], "")
    ignored = {table.require(name) for name in request.ignore}
    wanted = names if request.features is None else request.features
    kept = [names[position] for position in map(table.require, wanted) if position not in ignored]
    refuse_repeats("feature", kept)
    if catalogue and {*kept}.isdisjoint(catalogue.features.names) and request.features is not None:
        leaving = [names[position] for position in ignored]
    else:
        leaving = [name for name in names if name not in kept]
    log = without_features(with_unit_clue(log, leaving), leaving)
    given_roles = {*(names[position] for position in ignored), *(kept if request.features else ())}
    log = with_header(
        log,
        unvouched=() if request.features is not None else header_of(log).unvouched,
        faults={k: v for k, v in header_of(log).faults.items() if k not in given_roles},
    )
    return with_features(log, [name for name in kept if name in log.feature_names])
