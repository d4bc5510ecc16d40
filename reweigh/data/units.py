"""Units: the customers, patients or sessions that several rounds can be about.

Where the user names none, a column is taken for them if its values recur, and if rounds with one
value keep their action or have like rewards. What it is called, and whether it is a feature, play
no part.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from reweigh.data.columns import as_texts
from reweigh.data.extras import CAUSE_CLUE, CLUE, KEPT_SHARE, TIME_CLUE, UNIT_CLUE, key_hashes, mix
from reweigh.data.log import BanditLog, header_of, rounds_of, with_header
from reweigh.data.rounds import Rounds
from reweigh.data.views import sampled, with_kept

INFERRED = f"{CLUE}unit"  # the unit of a view in which it was inferred
_FEWEST_UNITS = 20
_FEWEST_CONTEXTS = 50  # with fewer, a draw for each cannot be told from a rule
_NOBODY = 10  # times the rounds of the next most common value
_RECURRING_SHARE, _MEASUREMENTS = 0.05, 16
_KEPT = 1.25  # the mean weight of a repeated action is 1 with fresh draws, and K without
_HEAVIEST = 30
_GLANCE = 256  # rounds, which nearly always suffice to say no
_EVIDENCE = 7.0  # nats
_ALIKE, _SMOOTH = 3.0, 0.6  # standard errors, and a ratio

Keys = Callable[[Rounds], np.ndarray]
# Several tallies ask about each block, and hashing text is slow.
_HASHES = WeakKeyDictionary[BanditLog, np.ndarray]()


class Recurrence(NamedTuple):
    column: str | None  # None where whole contexts recur
    keys: Keys  # whole numbers below 2**52, as floats, and NaN where there is none
    keeps_action: bool
    drawn_once: bool  # they keep it, just as if it had been drawn once for each
    likeness: float


def unit_hashes(block: BanditLog) -> np.ndarray | None:
    """64 bits for each round's unit, if the log has units."""
    if (name := header_of(block).roles.unit) is None:
        return None
    if block not in _HASHES:
        _HASHES[block] = key_hashes(rounds_of(block).extras[name])
    return _HASHES[block]


def with_unit(log: BanditLog, recurrence: Recurrence) -> BanditLog:
    """The view in which those are the units."""
    if (roles := header_of(log).roles).unit is not None:
        return log
    log = with_kept(log, {INFERRED: partial(_units, recurrence.keys)})
    return with_header(log, roles=replace(roles, unit=INFERRED))


def find_recurrence(log: BanditLog, among: Collection[str] | None = None) -> Recurrence | None:
    """The column that is most like a unit, of all the features and kept columns or of some."""
    header = header_of(log)
    is_simulated = log[:1].regrets is not None  # an env draws each round afresh
    if (
        header.roles.unit is not None
        or is_simulated
        or not (log.feature_names or header.roles.keep)
    ):
        return None
    if among is None and header.estimated:  # a feature is to be adjusted for, and not held out
        among = header.roles.keep
    rounds = rounds_of(sampled(log)[0])
    # Rows that were sorted by action would always seem to keep it.
    rounds = rounds.without_choices()._replace(probabilities=None, masks=None, offers=None)
    rounds = rounds.take(mix(np.arange(rounds.size, dtype=np.uint64)).argsort())
    found = [
        each
        for name, values, keys in _columns(log, rounds)
        if name != header.count and (among is None or name in among)
        if (each := _tested(name.removeprefix(UNIT_CLUE), values, keys, rounds, len(log)))
        if each.keeps_action or name not in header.roles.clues(TIME_CLUE)
    ]
    if among is None and not any(each.keeps_action for each in found):
        free = [not set_by_action(values, rounds.actions) for values in rounds.contexts.T]
        keys = partial(_context_keys, np.flatnonzero(free))
        whole = _tested(None, keys(rounds), keys, rounds, len(log)) if any(free) else None
        found += [whole] if whole and whole.keeps_action else []
    return max(found, key=lambda each: each[2:], default=None)


def set_by_action(values: np.ndarray, actions: np.ndarray) -> bool:
    """Whether each action has one value of the column, as with an offer's price."""
    if len(values) > _GLANCE and not set_by_action(values[:_GLANCE], actions[:_GLANCE]):
        return False
    usual = np.zeros(actions.max() + 1)
    usual[actions] = values
    return np.array_equal(usual[actions], values, equal_nan=True)


def likeness(groups: np.ndarray, residuals: np.ndarray) -> float:
    """By how many standard errors the residuals of one group are alike."""
    sums, squares, fourths = (np.bincount(groups, residuals**power) for power in (1, 2, 4))
    variance = 2 * (squares @ squares - fourths.sum())
    return float(sums @ sums - squares.sum()) / math.sqrt(variance) if variance > 1e-20 else 0.0


def best_log_wealth(gains: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Of bets with these ΣD and ΣD², at the best stake. For large ones it is about z²/2."""
    gains = np.maximum(gains, 0)
    return gains - squares * np.log1p(gains / np.maximum(squares, 1e-9))


def _columns(log: BanditLog, rounds: Rounds) -> Iterator[tuple[str, np.ndarray, Keys]]:
    """Those that may name someone: the name, the values in their own order, and the keys."""
    for index, (name, values) in enumerate(zip(log.feature_names, rounds.contexts.T, strict=True)):
        # A measurement that recurs to the last digit marks a customer, or a row that was copied.
        if (values[:100] % 1 > 0).any():
            if index < _MEASUREMENTS and (np.diff(np.sort(values)) == 0).sum() >= _FEWEST_UNITS:
                yield name, values, partial(_context_keys, np.array([index]))
        elif np.fmax.reduce(values) >= _FEWEST_UNITS - 1:
            yield name, values, partial(_feature_keys, index, log.categories.get(name))
    for name in header_of(log).roles.keep:
        values = rounds.extras[name]
        if not name.startswith((TIME_CLUE, CAUSE_CLUE, KEPT_SHARE)) and values.dtype.kind != "M":
            keys = partial(_kept_keys, name)
            values = keys(rounds) if values.dtype == object else values
            if not (values % 1 > 0).any():
                yield name, values, keys


def _tested(
    name: str | None, values: np.ndarray, keys: Keys, rounds: Rounds, among: int
) -> Recurrence | None:
    """`rounds` are a sample from `among` so many, and so show fewer of a unit's other rounds."""
    distinct, counts = np.unique(values[values == values], return_counts=True)
    if np.count_nonzero(counts > 1) < _FEWEST_UNITS:
        return None
    if len(distinct) > _FEWEST_UNITS and counts.max() > _NOBODY * np.sort(counts)[-2]:  # "guest"
        is_guest = values == distinct[counts.argmax()]
        keys = partial(_without, keys, keys(rounds.take(np.flatnonzero(is_guest)[:1]))[0])
        values = np.where(is_guest, np.nan, values)
    order = np.argsort(values, kind="stable")[: np.count_nonzero(values == values)]
    again = values[order][1:] == values[order][:-1]
    recurring = np.count_nonzero(np.diff(again, prepend=False) & again)
    if recurring < _FEWEST_UNITS or again.mean() < _RECURRING_SHARE * rounds.size / among:
        return None
    units, actions = np.append(0, np.cumsum(~again)), rounds.actions[order]
    if set_by_action(units, actions):
        return None
    # With a fresh draw, 1{the action is that of the round before}/g has mean at most 1.
    repeated = np.diff(actions) == 0
    gains = repeated * np.minimum(1 / rounds.propensities[order][1:], _HEAVIEST) / _KEPT - 1
    keeps, neighbours = (best_log_wealth(g.sum(), g @ g) for g in (gains[again], gains[~again]))
    # Neighbouring ids have nothing in common. Neighbouring ages have.
    keeps_action = bool(keeps > _EVIDENCE > 2 * neighbours)
    rewards = rounds.rewards[order] / (np.abs(rounds.rewards).max() or 1)
    residuals = centred(actions, rewards)
    width = int(actions.max()) + 1
    alike = max(
        _likeness_of_ids(units, 1, residuals),
        _likeness_of_ids(units * width + actions, width, residuals),
    )
    name = None if (distinct % 1 > 0).any() else name  # a measurement stands for its context
    if not (keeps_action or (name and alike > _ALIKE and units[-1] ** 2 > len(units) / 4)):
        return None
    once = keeps_action and repeated[again].mean() > 0.9 and (name or units[-1] >= _FEWEST_CONTEXTS)
    return Recurrence(name, keys, keeps_action, bool(once), alike)


def centred(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values - (np.bincount(groups, values) / np.maximum(np.bincount(groups), 1))[groups]


def _likeness_of_ids(keys: np.ndarray, step: int, residuals: np.ndarray) -> float:
    """Beyond the likeness of rounds whose keys are a step apart, and 0 if that is most of it."""
    distinct, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    sums, following = np.bincount(groups, residuals), distinct.searchsorted(distinct + step)
    own = np.flatnonzero(np.append(distinct, -1)[following] == distinct + step)
    between = sums[own] @ sums[following[own]] / max(sizes[own] @ sizes[following[own]], 1)
    within = (sums @ sums - residuals @ residuals) / max(sizes @ (sizes - 1), 1)
    if not between < _SMOOTH * within > 0:
        return 0.0
    return likeness(groups, residuals) * (1 - max(between, 0) / within)


def _hashed(values: np.ndarray) -> np.ndarray:
    if values.dtype == object:
        absent, hashes = (
            np.equal(values, np.array(None)),
            key_hashes(values.astype(str).astype("O")),
        )
    else:
        absent = values != values
        hashes = key_hashes(np.nan_to_num(values).clip(-(2**63), 2**63 - 1024).astype(np.int64))
    return np.where(absent, np.nan, hashes >> np.uint64(12))


def _feature_keys(index: int, levels: tuple[str, ...] | None, rounds: Rounds) -> np.ndarray:
    values = rounds.contexts[:, index]
    return _hashed(values if levels is None else as_texts(values, levels))


def _without(keys: Keys, nobody: float, rounds: Rounds) -> np.ndarray:
    found = keys(rounds)
    return np.where(found == nobody, np.nan, found)


def _kept_keys(name: str, rounds: Rounds) -> np.ndarray:
    return _hashed(rounds.extras[name])


def _context_keys(columns: np.ndarray, rounds: Rounds) -> np.ndarray:
    keys = np.zeros(rounds.size, dtype=np.uint64)
    for values in rounds.contexts.T[columns]:
        keys = mix(keys + np.ascontiguousarray(values).view(np.uint64))
    return 1.0 * (keys >> np.uint64(12))


def _units(keys: Keys, rounds: Rounds) -> np.ndarray:
    """A round without a key, such as a guest's, is a unit of its own, or with its batch."""
    found = keys(rounds)
    return np.where(np.isnan(found), -1.0 - rounds.batches, found).astype(np.int64)
