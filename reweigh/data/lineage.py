"""Which rounds a policy or an agent has learned from, and how they are known again."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Protocol, TypeGuard, runtime_checkable

import numpy as np

from reweigh._support.documents import Document, fingerprint
from reweigh.data.extras import key_hashes
from reweigh.data.kinds import has_clocks
from reweigh.data.log import (
    BanditLog,
    each_block,
    each_stretch,
    header_of,
    require_log,
    rounds_of,
)
from reweigh.data.places import by_place
from reweigh.data.round_hashes import action_hashes, all_hashed, hashed_blocks, window_hashes
from reweigh.data.units import unit_hashes
from reweigh.data.views import Marker, origin_of, with_kept_as_features

_MAX_MARKS = 8192
_ROWS_A_RUN, _MOST_RUNS = 100, 2**17  # of a log that is too long for so few
_WINDOWS = tuple(2**power for power in range(3, 13))
_SURPRISE_BITS = 48.0
_STATE_KEY = "learned_from"


def _no_hashes() -> np.ndarray:
    return np.empty(0, dtype=np.uint64)


@dataclass(frozen=True, eq=False)
class Lineage:
    """A stretch of one run that was learned from, with hashes that know its rounds elsewhere.

    Make one with `Lineage.of`. Only the attributes listed here are public.

    Attributes:
        run_id: The `run_id` of the log.
        start: The number of its first round.
        stop: The number after that of its last round.
    """

    run_id: str
    start: int
    stop: int
    # Hashes of `window` consecutive rows, whose actions are too improbable to be drawn again.
    window: int = 1
    runs: np.ndarray = field(default_factory=_no_hashes, repr=False)  # sorted
    rows_after: np.ndarray = field(default_factory=_no_hashes, repr=False)  # each of the runs
    # For a file that was shuffled or filtered: hashes of outcomes that occur once, which an
    # independent row matches with probability about `chance`, and of their whole rows.
    singles: np.ndarray = field(default_factory=_no_hashes, repr=False)  # sorted
    single_rows: np.ndarray = field(default_factory=_no_hashes, repr=False)
    chance: float = 0.0
    features: Sequence[str] = field(default=(), repr=False)  # that those hashes are of
    # Hashes of every id, each with that of its action, and of every unit.
    ids: np.ndarray = field(default_factory=_no_hashes, repr=False)  # sorted
    id_actions: np.ndarray = field(default_factory=_no_hashes, repr=False)
    units: np.ndarray = field(default_factory=_no_hashes, repr=False)  # sorted
    # Each run that its rounds were picked from, as by a split by unit, and where they stop there.
    origins: Mapping[str, int] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, log: BanditLog) -> "Lineage":
        """Describe a log that was learned from.

        Args:
            log: The training rounds.

        Returns:
            An entry for the `learned_from` of a policy or an agent.
        """
        return _traced(cls._alone(require_log(log)), log)

    @classmethod
    def _alone(cls, log: BanditLog) -> "Lineage":
        # A longer export of these rounds may have its times of day rounded as it is read.
        levels = log.categories
        features = tuple(name for name in log.feature_names if not has_clocks(levels.get(name, ())))
        hashed = [
            (outcomes, rows, _surprise(block, outcomes), *_key_hashes(block))
            for block, outcomes, rows in hashed_blocks(log, features)
        ]
        outcomes, rows, surprise, ids, actions, units = map(
            np.concatenate, zip(*hashed, strict=True)
        )
        window, telling = _telling_windows(surprise)
        starts = _spread(np.flatnonzero(telling))
        runs = window_hashes(rows, window)[starts]
        order = np.argsort(runs, kind="stable")
        _, first, counts = np.unique(outcomes, return_index=True, return_counts=True)
        once = np.sort(first[counts == 1])
        singles = _spread(once)
        singles = singles[np.argsort(outcomes[singles])]
        # By Good-Turing, a fresh outcome repeats an old one as often as old ones repeat each other.
        repeat_rate = (len(log) - len(once) + 1) / (len(log) + 2)
        by_id = np.argsort(ids)
        return cls(
            log.run_id,
            log.first_round,
            log.first_round + len(log),
            window,
            runs[order],
            len(log) - window - starts[order],
            outcomes[singles],
            rows[singles],
            repeat_rate * len(singles) / max(len(once), 1),
            features,
            ids[by_id],
            actions[by_id],
            np.unique(units),
        )

    @property
    def is_hashed(self) -> bool:
        """False for the mere count that an agent keeps of a run as it plays."""
        return self.window > 1 or len(self.singles) > 0


def has_id(lineage: Lineage, id: int | str) -> bool:
    return len(_find(key_hashes(np.array([str(id)], dtype=object)), lineage.ids)[0]) > 0


def sampled_lineage(sample: BanditLog, log: BanditLog) -> Lineage:
    """All of `log` counts as seen. Its ids and units are known only if the sample has them."""
    own = replace(Lineage._alone(sample), runs=_no_hashes(), rows_after=_no_hashes())
    own = replace(own, run_id=log.run_id, start=log.first_round, stop=log.first_round + len(log))
    return _traced(_with_runs(own, log, lambda block: np.ones(len(block), dtype=bool)), log)


def _traced(own: Lineage, log: BanditLog) -> Lineage:
    """Rounds that were picked from a log lie among others there, and in any copy of it."""
    origins: dict[str, int] = {}
    while origin := origin_of(log):
        own = own if origins else _with_runs(own, *origin)
        log = origin[0]
        origins[log.run_id] = log.first_round + len(log)
    return replace(own, origins=origins)


def _with_runs(own: Lineage, log: BanditLog, is_seen: Marker) -> Lineage:
    """With runs from all over `log` too. Each ends in a round that was seen, as `log` does."""
    window, features, stop = own.window, own.features, log.first_round + len(log)
    wanted = min(max(len(log) // _ROWS_A_RUN, _MAX_MARKS), _MOST_RUNS)
    step = (own.stop - own.start) // wanted + 1

    def some_runs(block: BanditLog) -> tuple[np.ndarray, np.ndarray]:
        """Their hashes, and the rows after each. A block's last rows have one, if any can."""
        seen = is_seen(block)[window - 1 :]
        # A kept column of costs may have become a feature since the rounds were picked.
        block = with_kept_as_features(by_place(block), {*features} - {*block.feature_names})
        outcomes, rows = all_hashed(block, features)
        starts = np.flatnonzero(seen & _are_telling(_surprise(block, outcomes), window))[::-step]
        runs = window_hashes(rows, window)[starts]
        return runs, stop - block.first_round - window - starts

    found = [(own.runs, own.rows_after.astype(np.int64)), *each_block(log, some_runs)]
    runs, after = map(np.concatenate, zip(*found, strict=True))
    order = runs.argsort(kind="stable")
    return replace(own, runs=runs[order], rows_after=after[order])


@runtime_checkable
class Trained(Protocol):
    """A policy or an agent that says which rounds it has learned from.

    `evaluate` and `compare` refuse to judge it on those. For an agent of your own, set
    `learned_from = ()`, and `collect` and `Decider` keep it up to date. A policy that wraps
    another passes on that one's, through a read-only property.
    """

    @property
    def learned_from(self) -> Sequence[Lineage]:
        """The stretches of rounds, in any order."""
        ...


@runtime_checkable
class _TrainedAgent(Protocol):
    learned_from: Sequence[Lineage]

    def update(self, *arguments: object) -> object: ...


def learned_from(policy: object) -> tuple[Lineage, ...]:
    """What a `Trained` object says, and nothing for any other."""
    stated = policy.learned_from if isinstance(policy, Trained) else ()
    entries = stated if isinstance(stated, tuple | list) else ()
    return tuple(entry for entry in entries if isinstance(entry, Lineage))


def is_untrained_agent(policy: object) -> bool:
    return isinstance(policy, _TrainedAgent) and policy.learned_from == ()


def remember(agent: object, run_id: str, stop: int, *, formerly: str | None = None) -> None:
    """Tell a `Trained` agent that it has learned from that run, up to round `stop`."""
    if keeps_lineage(agent):
        add_run(agent, run_id, stop, formerly)


def keeps_lineage(agent: object) -> TypeGuard[_TrainedAgent]:
    """Protocols are slow to check, so a caller with many single rounds asks this once."""
    return isinstance(agent, _TrainedAgent) and isinstance(agent.learned_from, tuple)


def add_run(agent: _TrainedAgent, run_id: str, stop: int, formerly: str | None = None) -> None:
    known = [entry for entry in agent.learned_from if isinstance(entry, Lineage)]
    stop = max([stop, *(entry.stop for entry in known if entry.run_id == run_id)])
    others = (entry for entry in known if entry.run_id not in (run_id, formerly) or entry.is_hashed)
    with suppress(AttributeError):  # a read-only one speaks for a policy that stays as it is
        agent.learned_from = (*others, Lineage(run_id, 0, stop))


def runs_as_state(entries: Sequence[Lineage]) -> dict[str, np.ndarray]:
    """An agent's `learned_from`, as part of its state."""
    runs = [
        [each.run_id, each.start, each.stop] + [_plain_fields(each)] * each.is_hashed
        for each in entries
    ]
    hashes = {
        f"{_STATE_KEY}.{number}.{name}": part.copy()
        for number, entry in enumerate(entries)
        for name, part in vars(entry).items()
        if entry.is_hashed and isinstance(part, np.ndarray)
    }
    listing = np.frombuffer(json.dumps(runs).encode(), np.uint8).copy()
    return {_STATE_KEY: listing, **hashes} if runs else {}


def _plain_fields(entry: Lineage) -> Document:
    plain: Document = {"window": entry.window, "chance": entry.chance, "features": entry.features}
    return plain | ({"origins": entry.origins} if entry.origins else {})


def runs_in_state(state: Mapping[str, np.ndarray]) -> tuple[Lineage, ...]:
    stored = np.asarray(state.get(_STATE_KEY, ()), dtype=np.uint8).tobytes()
    entries = []
    for number, (run_id, start, stop, *plain) in enumerate(json.loads(stored or b"[]")):
        own = f"{_STATE_KEY}.{number}."
        arrays = {
            key.removeprefix(own): np.array(state[key]) for key in state if key.startswith(own)
        }
        entries.append(Lineage(run_id, start, stop, **dict(*plain, **arrays)))
    return tuple(entries)


def training_name(policy: object) -> str | None:
    """Tells apart the logs from which policies were learned, or agents were warm-started."""
    if not (entries := [entry for entry in learned_from(policy) if entry.is_hashed]):
        return None
    digest = fingerprint(*runs_as_state(entries).values())
    return f"{sum(entry.stop - entry.start for entry in entries):,} rounds ({digest})"


def world_of(run_id: str) -> str:
    """The half of a collected run's id that names its contexts and its noise."""
    return run_id.partition("-")[0]


def shares_draws(lineage: Lineage, log: BanditLog) -> bool:
    """Whether `log` is another agent's run over the same contexts and noise."""
    ours, theirs = (run_id.partition(".")[0] for run_id in (lineage.run_id, log.run_id))
    same_seed = ours != theirs and world_of(ours) == world_of(theirs)
    return (
        same_seed and log.first_round < lineage.stop and lineage.start < log.first_round + len(log)
    )


def replay_id(source: BanditLog, digest: str) -> str:
    """The run id of a replay, which says how far into its source it may have reached."""
    return f"{source.run_id}.to{source.first_round + len(source)}_{digest}"


def first_unseen_row(lineage: Lineage, log: BanditLog) -> int:
    """The row of `log` after the last that was learned from, or could have been foreseen."""
    if f"{log.run_id}.".startswith(f"{lineage.run_id}."):  # the run itself, or some of its rows
        stop = lineage.stop
    elif replayed := re.match(rf"{re.escape(log.run_id)}\.to(\d+)_", lineage.run_id):
        stop = int(replayed[1])
    elif log.run_id in lineage.origins:
        stop = lineage.origins[log.run_id]
    else:
        return max(_after_known_ids(lineage, log), _after_known_hashes(lineage, log))
    return min(max(stop - log.first_round, 0), len(log))


def known_units(lineage: Lineage, log: BanditLog) -> np.ndarray:
    """Which rounds are about a unit that was learned from."""
    known = np.zeros(len(log), dtype=bool)
    for block in log.blocks() if len(lineage.units) else ():
        if (units := unit_hashes(block)) is not None:
            known[_find(units, lineage.units)[0] + block.first_round - log.first_round] = True
    return known


def _after_known_ids(lineage: Lineage, log: BanditLog) -> int:
    if (name := header_of(log).roles.id) is None or not len(lineage.ids):
        return 0

    def known(block: BanditLog) -> tuple[int, int, float]:
        hits, slots = _find(key_hashes(block.extras[name]), lineage.ids)
        return (
            block.first_round - log.first_round + int(hits[-1]) + 1 if len(hits) else 0,
            int((action_hashes(block)[hits] != lineage.id_actions[slots]).sum()),
            float((1 - _chances(block)[hits]).sum()),
        )

    after, redrawn, expected_redrawn = zip(*each_block(log, known), strict=True)
    # Ids that start again in each export name other rounds, whose actions were drawn afresh.
    return max(after) if sum(redrawn) <= sum(expected_redrawn) / 10 else 0


class _Sightings:
    """Where a stretch of a log has a lineage's marks, by the rows of the log that follow them."""

    def __init__(self, lineage: Lineage, log: BanditLog, stretch: BanditLog) -> None:
        self.after_runs = self.after_singles = self.redrawn = 0
        self.expected_redrawn, self.matched = 0.0, set[int]()
        seen = stretch.first_round - log.first_round
        recent = all_hashed(log[max(seen - lineage.window, 0) : seen], lineage.features)[1]
        for block, outcomes, rows in hashed_blocks(stretch, lineage.features):
            hits, slots = _find(outcomes, lineage.singles)
            same = rows[hits] == lineage.single_rows[slots]
            self.matched.update(slots[same].tolist())
            self.redrawn += int((~same).sum())
            self.expected_redrawn += float((1 - _chances(block)[hits]).sum())
            if same.any():
                self.after_singles = seen + int(hits[same][-1]) + 1
            seen += len(rows)
            recent = np.concatenate([recent[-lineage.window :], rows])
            windows = window_hashes(recent, lineage.window)
            hits, slots = _find(windows, lineage.runs)
            if len(hits):
                end = seen - (len(windows) - 1 - hits[-1])
                self.after_runs = int(end + lineage.rows_after[slots[-1]])

    def merge(self, later: "_Sightings") -> "_Sightings":
        self.after_runs = later.after_runs or self.after_runs
        self.after_singles = later.after_singles or self.after_singles
        self.redrawn += later.redrawn
        self.expected_redrawn += later.expected_redrawn
        self.matched |= later.matched
        return self


def _after_known_hashes(lineage: Lineage, log: BanditLog) -> int:
    if not (len(log) and (len(lineage.runs) or len(lineage.singles))):
        return 0
    found = reduce(_Sightings.merge, each_stretch(log, partial(_Sightings, lineage, log)))
    # Where the same users merely came back, their actions were drawn again and often differ.
    copied = found.redrawn <= found.expected_redrawn / 10
    copied = copied and _beyond_chance(len(found.matched), 5 * lineage.chance * len(log))
    return min(found.after_runs or found.after_singles * copied, len(log))


def _chances(block: BanditLog) -> np.ndarray:
    """That each round's action would be drawn again or, for an amount, one that is near it."""
    return np.minimum(rounds_of(block).propensities, 1)


def _surprise(block: BanditLog, outcomes: np.ndarray) -> np.ndarray:
    """Of each row, in bits. Rows that are sorted by action tell no more than their outcomes do."""
    chances = _chances(block)
    if np.count_nonzero(np.diff(rounds_of(block).actions)) < (1 - chances).sum() / 10:
        _, which, counts = np.unique(outcomes, return_inverse=True, return_counts=True)
        is_repeat = np.append(True, outcomes[1:] == outcomes[:-1])
        chances = np.maximum(chances, np.where(is_repeat, 1, counts[which] / len(block)))
    return -np.log2(chances)


def _telling_windows(surprise: np.ndarray) -> tuple[int, np.ndarray]:
    """The shortest window in which most runs of rows are too improbable to recur, and which are."""
    for window in _WINDOWS:
        window = min(window, len(surprise))
        if (telling := _are_telling(surprise, window)).mean() > 0.5:
            break
    return window, telling


def _are_telling(surprise: np.ndarray, window: int) -> np.ndarray:
    bits = np.concatenate([[0], np.cumsum(surprise)])
    return bits[window:] - bits[:-window] >= _SURPRISE_BITS


def _spread(indices: np.ndarray) -> np.ndarray:
    """At most `_MAX_MARKS` of them, evenly spaced, with both ends."""
    return indices[
        np.linspace(0, len(indices) - 1, min(len(indices), _MAX_MARKS)).round().astype(int)
    ]


def _find(hashes: np.ndarray, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which hashes are among the sorted marks, and where."""
    slots = np.searchsorted(marks, hashes)
    inside = np.flatnonzero(slots < len(marks))
    hits = inside[marks[slots[inside]] == hashes[inside]]
    return hits, slots[hits]


def _beyond_chance(count: int, expected: float) -> bool:
    """Whether a Poisson count this high has a probability below e^-20, by Chernoff's bound."""
    return count > expected and count * math.log(count / expected) - count + expected > 20


def _key_hashes(block: BanditLog) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of its ids, of the actions that go with those, and of its units."""
    roles = header_of(block).roles
    ids, units = (
        _no_hashes() if name is None else key_hashes(rounds_of(block).extras[name])
        for name in (roles.id, roles.unit)
    )
    return ids, action_hashes(block)[: len(ids)], units
