"""Rows that are not independent rounds in time order.

They may be sorted by their actions or rewards, be copies of others, be about one customer, or be
slots of a page whose items take from one another.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Self

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.data.extras import key_hashes, mix
from reweigh.data.log import BanditLog, columns_of, header_of, rounds_of
from reweigh.data.rounds import Rounds, played_actions
from reweigh.data.units import Recurrence, likeness, unit_hashes
from reweigh.data.views import sampled
from reweigh.evaluation.diagnostics._diagnosis import (
    Finding,
)
from reweigh.evaluation.diagnostics._sampling import DrawnRounds

_ORDER_ALARM = 6.0  # standard errors
_HEAVIEST_REPEAT = 100.0
_LOG_CHANCE = -20.0
_SORTED = 0.1  # of the changes of action that a shuffled log would have

_SAMPLE_ROWS, _MOST_WHOLE = 100_000, 200_000
_NONE = np.zeros(1, np.uint64)
_MOST_COPIES = 5  # a value that is more common than this is taken to be an ordinary one
_FEWEST, _LEAST_SHARE, _SERIOUS_SHARE = 10, 0.01, 0.1
_ODD = mix(np.arange(1, 7, dtype=np.uint64)) | np.uint64(1)  # one for each doubling of a window
_WINDOW, _SAMPLE_WINDOWS, _MOST_KINDS = 2 ** len(_ODD), 20_000, 5000
_EVIDENCE = 14.0  # nats: chance alone passes this less than once in a million times

_FARTHEST = 5  # slots between two that are held against each other
_HEAVIEST_SLOT = 5  # times the usual weight
_SLOT_ALARM = 3.7  # standard errors
_BY_PAIR = 1.5  # times that, for a statistic with a longer tail


class OrderTally:
    """Holds each of a log's independent draws against the one before it."""

    def __init__(self, n_actions: int) -> None:
        self._plays = np.zeros(n_actions)
        self._rounds = self._repeated_rounds = 0
        self._repeats = self._repeat_squares = self._expected = 0.0
        self._rises = self._falls = False
        self._first_change = self._last_change = 0
        self._first: tuple[np.ndarray, ...] = ()
        self._last: tuple[int, float] | None = None

    def add(self, draws: DrawnRounds) -> None:
        rounds = draws.rounds
        weights = draws.weights
        self._count_pairs(rounds.actions, rounds.rewards, weights)
        self._plays += draws.plays
        # This has mean 1 too, and grows with the repeats if all propensities are too small.
        self._expected += float(weights.sum()) / len(self._plays)
        self._rounds += rounds.size

    def merge(self, later: Self) -> None:
        if not later._rounds:
            return
        self._count_pairs(*later._first)
        self._last = later._last
        self._plays += later._plays
        self._expected += later._expected
        self._repeated_rounds += later._repeated_rounds
        self._repeats += later._repeats
        self._repeat_squares += later._repeat_squares
        if later._rises or later._falls:
            self._note_changes(later._rises, later._falls, later._first_change, later._last_change)
        self._rounds += later._rounds

    def result(self) -> Finding | None:
        if self._sorted_by_reward():
            cause = "sorted by reward"
        elif self._grouped_by_action():
            cause = "grouped by action, or else their propensities are wrong"
        else:
            return None
        message = f"The rows are {cause}. A log must be in time order: sort it, or give --time."
        return Finding("not_in_time_order", message, serious=True)

    def is_sorted(self, estimated: bool) -> bool:
        """Whether by reward, or by action so strictly that no change of the shares explains it.

        Propensities that were `estimated` without the order cannot be what explains it.
        """
        expected = self._rounds - float(self._plays @ self._plays) / self._rounds
        changes = self._rounds - self._repeated_rounds
        return self._sorted_by_reward() or (
            changes < _SORTED * expected and (estimated or self._grouped_by_action())
        )

    def _count_pairs(self, actions: np.ndarray, rewards: np.ndarray, weights: np.ndarray) -> None:
        action, reward = self._last or (-1, rewards[0])
        self._first = self._first or tuple(each[:1].copy() for each in (actions, rewards, weights))
        self._last = actions[-1], rewards[-1]
        # In time order, 1{A_t = A_t-1} / g_t has mean at most 1, however the logger adapts.
        count, total, squares = _repeats(actions, weights, action)
        self._repeated_rounds += count
        self._repeats += total
        self._repeat_squares += squares
        if not (self._rises and self._falls):
            steps = np.diff(rewards, prepend=reward)
            if len(changes := np.flatnonzero(steps)):
                self._note_changes(steps.max() > 0, steps.min() < 0, changes[0], changes[-1])

    def _note_changes(self, rises: bool, falls: bool, first: int, last: int) -> None:
        """Of the reward, in rounds that are numbered on from those counted so far."""
        self._rises, self._falls = self._rises or rises, self._falls or falls
        self._first_change = self._first_change or self._rounds + int(first)
        self._last_change = self._rounds + int(last)

    def _grouped_by_action(self) -> bool:
        if self._repeated_rounds < self._rounds / 2:  # live systems are often a little sticky
            return False
        excess = self._repeats - max(self._rounds, self._expected)
        # Squares about 1, not about the mean, which is what the martingale bound needs.
        squares = self._repeat_squares - 2 * self._repeats + self._rounds
        return excess > max(_ORDER_ALARM * math.sqrt(max(squares, 0)), 0.2 * self._repeats)

    def _sorted_by_reward(self) -> bool:
        if self._rises == self._falls:
            return False
        # By chance, the rewards on one side of a change all come first once in this many orders.
        rounds, middle = self._rounds, (self._first_change + self._last_change) // 2
        orders = (
            math.lgamma(rounds + 1) - math.lgamma(middle + 1) - math.lgamma(rounds - middle + 1)
        )
        return -orders < _LOG_CHANCE and min(middle, rounds - middle) >= 10


@compiled(fastmath={"reassoc", "nnan"})
def _repeats(actions: np.ndarray, weights: np.ndarray, before: int) -> tuple[int, float, float]:
    """How many rounds repeat the action before them, and the sum and squares of their weights."""
    count, total, squares = 0, 0.0, 0.0
    for t in range(len(actions)):
        repeats, before = actions[t] == before, actions[t]
        weight = min(weights[t], _HEAVIEST_REPEAT) * repeats
        count, total, squares = count + repeats, total + weight, squares + weight * weight
    return count, total, squares


class CopyTally:
    """Tells rows that were exported twice from rows that are alike by chance.

    Either their times, features or rewards seldom recur, or a long stretch of rows comes again, or
    every kind of row comes an even number of times.
    """

    def __init__(self, log: BanditLog) -> None:
        roles = header_of(log).roles
        self._rounds, self._n_actions, self._time = len(log), log.n_actions, roles.time
        # One key in so many is kept, which bounds memory and keeps copies together.
        self._step = len(log) // _SAMPLE_ROWS + 1 if len(log) >= _MOST_WHOLE else 1
        self._weight = 0.0
        self._by_context = [np.empty((4, 0), dtype=np.uint64)]
        self._by_reward: list[np.ndarray] = []
        # Rounds that share a coin, or a unit that keeps its action, are alike for good reason.
        self._applies = roles.time is not None or not (log.shared_draws or roles.unit)
        self._is_counted = header_of(log).count is not None
        self._opening = self._recent = np.empty(0, dtype=np.uint32)  # a window's rows, less one
        self._start = 0  # the number of the opening's first round
        self._windows: list[np.ndarray] = []  # sampled hashes of runs of rows, and their numbers
        self._window_step = len(log) // _SAMPLE_WINDOWS + 1
        self._kinds: Counter[int] | None = Counter() if self._step == 1 else None

    def add(self, block: BanditLog) -> None:
        if self._is_counted:
            return
        rounds = rounds_of(block)
        keys = self._context_keys(rounds)
        paid, rows, short = _row_keys(
            rounds.actions, rounds.rewards, _NONE if keys is None else keys
        )
        self._add_windows(short, block.first_round)
        if self._kinds is not None:
            kinds, counts = (
                each[:_MOST_KINDS].tolist() for each in np.unique(rows, return_counts=True)
            )
            self._add_kinds(Counter(dict(zip(kinds, counts, strict=True))))
        if not self._applies:
            return
        if keys is not None:
            self._weight += float((1 / rounds.propensities.clip(1e-6, 1)).sum())
            self._by_context.append(self._kept(block, keys, rows))
        self._by_reward.append(self._kept(block, paid, rows))

    def merge(self, later: Self) -> None:
        self._weight += later._weight
        self._by_context += later._by_context
        self._by_reward += later._by_reward
        self._add_kinds(later._kinds)
        self._add_windows(later._opening, later._start)  # those that span the cut
        self._windows += later._windows
        if len(later._recent) == _WINDOW - 1:
            self._recent = later._recent

    def result(self) -> Iterator[Finding]:
        copies, first = (0, 0) if self._is_counted else max(self._rare_copies(), self._pasted())
        if copies >= max(_FEWEST, _LEAST_SHARE * self._rounds):
            where = f" (one is round {first:,})" * (first >= 0)
            yield Finding(
                "duplicate_rows",
                f"About {copies:,} rows are exact duplicates of others, more than chance "
                f"explains{where}.",
                "A round that counts twice makes intervals too narrow: remove the copies.",
                serious=copies >= _SERIOUS_SHARE * self._rounds,
            )

    def _add_kinds(self, kinds: Counter[int] | None) -> None:
        """They are counted only while they are few."""
        both = None if self._kinds is None or kinds is None else self._kinds + kinds
        self._kinds = both if both is not None and len(both) < _MOST_KINDS else None

    def _add_windows(self, rows: np.ndarray, start: int) -> None:
        self._start = self._start if len(self._opening) else start
        self._opening = np.append(self._opening, rows[:_WINDOW])[: _WINDOW - 1]
        windows = np.append(self._recent, rows)
        self._recent = windows[1 - _WINDOW :].copy()
        for level, factor in enumerate(_ODD.astype(np.uint32)):
            halves, windows = windows, windows[: -(2**level)] * factor
            windows += halves[2**level :]
        kept = np.flatnonzero(windows <= (2**32 - 1) // self._window_step)
        # 32 bits are enough to sample a window, and its halves' 64 to tell it from the others.
        hashes = halves[kept].astype(np.uint64) << 32 | halves[kept + _WINDOW // 2]
        numbers = start + len(rows) - len(windows) + kept
        self._windows.append(np.array([hashes, numbers.astype(np.uint64)]))

    def _pasted(self) -> tuple[int, int]:
        """How many rows repeat earlier ones, though none is rare, and the first that does."""
        counts = np.array([*(self._kinds or {}).values()], dtype=int)
        is_uneven = len(np.unique(counts)) > 2  # unlike a grid that was filled in
        if is_uneven and len(counts) * math.log(times := np.gcd.reduce(counts)) > _EVIDENCE:
            return self._rounds - self._rounds // int(times), -1
        table = np.concatenate(self._windows, axis=1)
        windows, numbers = table[:, _may_recur(table[0])]
        order = windows.argsort(kind="stable")
        _, starts, sizes = np.unique(windows[order], return_index=True, return_counts=True)
        starts = starts[(sizes > 1) & (sizes <= _MOST_COPIES)]
        again = numbers[order][starts + 1].astype(np.int64)
        shifts = again - numbers[order][starts].astype(np.int64)
        if not len(shifts):
            return 0, 0
        distinct, counts = np.unique(shifts, return_counts=True)
        rows, shift = int(counts.max()) * self._window_step, distinct[counts.argmax()]
        # Fewer may be those around a lone click, in rows that are all alike.
        if rows < 3 * _WINDOW or counts.max() < _FEWEST:
            return 0, 0
        return rows + _WINDOW - 1, int(again[shifts == shift].min()) - _WINDOW + 1

    def _context_keys(self, rounds: Rounds) -> np.ndarray | None:
        keys = _hashes(rounds.contexts) if rounds.contexts.size else None
        if self._time is None:
            return keys
        times = rounds.extras[self._time]
        times = key_hashes(times) if times.dtype == object else times.view(np.uint64)
        return mix(times if keys is None else keys + times)

    def _kept(self, block: BanditLog, keys: np.ndarray, wholes: np.ndarray) -> np.ndarray:
        """For the sampled keys' rounds: the key, a hash of the row, the propensity, the number."""
        rounds, rows = rounds_of(block), np.flatnonzero(keys <= (2**64 - 1) // self._step)
        # A key that is common is of no use, and keeping all its rounds would fill memory.
        if _may_recur(keys[rows], _MOST_COPIES + 1).any():
            rows = rows[np.argsort(keys[rows], kind="stable")]
            own, first = keys[rows], np.ones(len(rows), dtype=bool)
            first[_MOST_COPIES + 1 :] = own[_MOST_COPIES + 1 :] != own[: -_MOST_COPIES - 1]
            rows = rows[first]
        numbers = (block.first_round + rows).astype(np.uint64)
        bits = rounds.propensities[rows].view(np.uint64)
        return np.stack([keys[rows], mix(wholes[rows]) + bits, bits, numbers])

    def _rare_copies(self) -> tuple[int, int]:
        if not self._applies:
            return 0, 0
        excess = max(self._weight / self._rounds / self._n_actions, 1)
        by_context, by_reward = _Groups(self._by_context), _Groups(self._by_reward)
        found = [by_context] * by_context.share_draws(excess)
        found += [by_reward] * by_reward.have_equal_sizes()
        return max([(each.copies * self._step, each.first_copy) for each in found], default=(0, 0))


class _Groups:
    """Rounds that share a key, where they are few."""

    def __init__(self, pieces: list[np.ndarray]) -> None:
        every = np.concatenate(pieces, axis=1)
        table = every[:, _may_recur(every[0])]
        keys, wholes, chances, numbers = table[:, np.argsort(table[0], kind="stable")]
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))[: len(keys)]
        sizes = np.diff(starts, append=len(keys))
        same = np.minimum.reduceat(wholes, starts) == np.maximum.reduceat(wholes, starts)
        repeated = (sizes > 1) & (sizes <= _MOST_COPIES)
        self._sizes, self._same = np.bincount(sizes, minlength=_MOST_COPIES + 1), same[repeated]
        self._sizes[1] += every.shape[1] - table.shape[1]
        self._weights = 1 / np.maximum(chances[starts[repeated]].view(np.float64), 1e-6)
        self.copies = int((sizes[repeated & same] - 1).sum())
        self.first_copy = int(numbers[starts[repeated & same] + 1].min()) if self.copies else 0

    def share_draws(self, excess: float) -> bool:
        """Two rounds in one context share their action only as often as its propensity says.

        This bets on that, with a mean of at most 1. Propensities that are too small, by the
        factor `excess`, would pass for evidence.
        """
        winnings = 0.1 + 0.9 * self._same * self._weights / excess
        return bool(excess < 2 and np.log(winnings).sum() > _EVIDENCE)

    def have_equal_sizes(self) -> bool:
        """If f(k) keys occur k times each, then chance keeps k·f(k)² below (k+1)·f(k-1)·f(k+1)."""

        def bound(size: int, side: int) -> float:
            return max(math.sqrt(self._sizes[size]) + 2.5 * side, 0) ** 2

        return any(
            size * bound(size, -1) ** 2 > (size + 1) * bound(size - 1, 1) * bound(size + 1, 1)
            for size in range(2, _MOST_COPIES)
        )


def _may_recur(keys: np.ndarray, times: int = 1) -> np.ndarray:
    """Marks all that come more than so many times, and a few others. Short keys are soon sorted."""
    ordered = np.sort(short := (keys ^ keys >> 32).astype(np.uint32))
    return np.isin(short, np.unique(ordered[times:][ordered[times:] == ordered[:-times]]))


@compiled()
def _row_keys(actions: np.ndarray, rewards: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, ...]:
    """Hashes of each reward, of its whole row, and of that in 32 bits, which are quicker to use.

    A product mixes only its top bits well, and those pick the sample.
    """
    paid, rows = np.empty(len(actions), np.uint64), np.empty(len(actions), np.uint64)
    short, step = np.empty(len(actions), np.uint32), int(len(keys) > 1)
    for t in range(len(actions)):
        paid[t] = own = ~np.float64(rewards[t] + 0.0).view(np.uint64) * np.uint64(
            0x9E3779B97F4A7C15
        )
        rows[t] = own = own + np.uint64(actions[t]) * _ODD[0] + keys[np.uint64(t * step)]
        top = np.uint32((own >> 32 ^ own >> 48) * 0x85EBCA6B)
        short[t] = top ^ top >> 16
    return paid, rows, short


def _hashes(matrix: np.ndarray) -> np.ndarray:
    """64 bits for each row."""
    factors = mix(np.arange(1, matrix.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    return _mixed_sums(np.ascontiguousarray(matrix).view(np.uint64), factors)


_mix_one = compiled(inline="always")(mix)


@compiled()
def _mixed_sums(bits: np.ndarray, factors: np.ndarray) -> np.ndarray:
    sums = np.empty(len(bits), np.uint64)
    for t in range(len(bits)):
        total = np.uint64(0)
        for j in range(len(factors)):
            # A small whole number's low bits are all 0, and a product would lose its high ones.
            total += (bits[t, j] ^ bits[t, j] >> np.uint64(32)) * factors[j]
        sums[t] = _mix_one(total)  # type: ignore[arg-type]
    return sums


def on_recurrence(recurring: Recurrence) -> Finding:
    flag = "--unit (`unit=` in Python)"
    what = "context" if recurring.column is None else repr(recurring.column)
    if recurring.keeps_action and not recurring.drawn_once:
        return Finding(
            "assigned_once",
            f"Rounds with the same {what} keep their action, far more often than fresh draws "
            "would. Either each was assigned once, or a rule chose and the propensities are wrong.",
            f"If each was drawn at random, name their column with {flag}.",
            serious=True,
        )
    sign = "keep their action" if recurring.keeps_action else "have like rewards"
    return Finding(
        "assigned_once" if recurring.keeps_action else "recurring_id",
        f"Rounds with the same {what} {sign}, as a returning customer's do, so intervals are "
        "clustered by it.",
        f"Say who each round is about with {flag}.",
    )


def slots_interact(log: BanditLog) -> bool:
    """If not, a round's residual has mean 0 whatever the other slots hold.

    It is held against the other item's own worth, as when good items take clicks from the rest or
    from each other, and against each pair of items. Weights undo the logger's choice of both.
    """
    if (position := header_of(log).position) is None:
        return False
    sample = sampled(log)[0]
    slots, units = (
        columns_of(sample).matrix[:, log.feature_names.index(position)],
        unit_hashes(sample),
    )
    order = np.arange(len(sample)) if units is None else units.argsort(kind="stable")
    pages = _pages(slots[order], None if units is None else units[order])
    slots = slots[order].astype(int)
    items = np.unique(
        played_actions(header_of(log), rounds_of(sample))[order], return_inverse=True
    )[1]
    weights = 1 / sample.propensities[order]
    weights = np.minimum(weights / np.median(weights), _HEAVIEST_SLOT)
    rewards = sample.rewards[order] / (np.abs(sample.rewards).max() or 1)
    residuals = rewards - _means(items * (slots.max() + 1) + slots, rewards, weights)
    # From other pages, since one user's mood lifts all the slots of theirs.
    level = rewards - _means(slots, rewards, weights)
    worth = (np.bincount(items, weights * level)[items] - weights * level) / (
        np.bincount(items, weights)[items] - weights + 10
    )
    worth -= _means(slots, worth, weights)
    pairs = [
        (first, first + step)
        for step in range(1, _FARTHEST + 1)
        if len(first := np.flatnonzero(pages[step:] == pages[:-step]))
    ]
    if not pairs:
        return False
    earlier, later = map(np.concatenate, zip(*pairs, strict=True))
    own, other = np.append(earlier, later), np.append(later, earlier)
    terms = residuals[own] * weights[own] * weights[other]
    by_page = [
        np.bincount(pages[own], terms * score)
        for score in (worth[other], worth[other] * worth[own])
    ]
    if any(abs(sums.sum()) > _SLOT_ALARM * math.sqrt(sums @ sums) for sums in by_page):
        return True
    pair = np.unique(items[own] * (items.max() + 1) + items[other], return_inverse=True)[1]
    return likeness(pair, terms) > _BY_PAIR * _SLOT_ALARM


def _pages(slots: np.ndarray, units: np.ndarray | None) -> np.ndarray:
    """A page ends where its unit does, or where a slot comes again."""
    pages, page, filled = np.empty(len(slots), dtype=np.int64), 0, set[float]()
    opens = (
        np.zeros(len(slots), bool) if units is None else np.append(False, units[1:] != units[:-1])
    )
    for row, (slot, is_new) in enumerate(zip(slots.tolist(), opens.tolist(), strict=True)):
        if is_new or slot in filled:
            page, filled = page + 1, set()
        filled.add(slot)
        pages[row] = page
    return pages


def _means(groups: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    groups = np.unique(groups, return_inverse=True)[1]
    return (np.bincount(groups, weights * values) / np.bincount(groups, weights))[groups]


def on_slots() -> Finding:
    return Finding(
        "slots_interact",
        "What an item earns depends on what else is on its page, so slots cannot be judged one by "
        "one, and a page of the best items may earn less than a mixed one.",
        "Make each page one round, with its whole layout as the action, or test new pages live.",
        serious=True,
    )
