"""How much the logger explored: γ_t, its growth, heavy weights, and actions that had no chance."""

import math
from collections.abc import Iterator
from typing import Self

import numpy as np

from reweigh.data.amounts import BINS
from reweigh.data.log import BanditLog, batch_start, header_of, rounds_of
from reweigh.data.rounds import Rounds
from reweigh.evaluation._weights import (
    SupportTally,
    WeightTally,
    action_plays,
    action_totals,
    allowed_counts,
    least_probability,
)
from reweigh.evaluation.diagnostics._diagnosis import (
    GIVE_A_FLOOR,
    Finding,
    GammaWindow,
    labels_where,
    named_in,
    number,
)

_WINDOWS = 80
_FLOOR_DECAY = 0.8  # no logger's exploration should die away faster
_FLOOR_EDGES = np.logspace(-12, -1, 111)
_FEW = 50  # effective rounds
_FIT_FROM = 10  # before this round, most loggers are still uniform


def gammas(rounds: Rounds, n_actions: int) -> np.ndarray:
    """Each round's largest g*/g_t over its allowed actions, with g* = 1/K.

    With only the played action's propensity p it is a lower bound: the least likely action has
    at most p, and at most an even share of 1 - p. For ε-greedy the bound is exact. The least
    density is at most the played one, and at most the uniform one.
    """
    if rounds.probabilities is None:
        others = np.asarray(allowed_counts(rounds, n_actions) - 1)
        rest = np.where(others > 0, (1 - rounds.propensities) / np.maximum(others, 1), 1)
        least = np.minimum(rounds.propensities, rest if rounds.amounts is None else 1 / n_actions)
    else:
        allowed = True if rounds.masks is None else rounds.masks
        least = rounds.probabilities.min(axis=1, where=allowed, initial=1)
    with np.errstate(divide="ignore", over="ignore"):
        return 1 / (n_actions * np.abs(least))  # abs: a logged -0.0 is a zero too


class Exploration:
    """γ_t, summed over the blocks of one log in order, from that row on."""

    def __init__(self, log: BanditLog, row: int = 0) -> None:
        self._rounds = len(log)
        start, stop = log.first_round, log.first_round + len(log)
        spaced = np.geomspace(start + 1, stop + 1, _WINDOWS + 1).round().astype(np.int64) - 1
        self._edges = np.unique(spaced)
        self._sums = np.zeros(len(self._edges) - 1)
        self._peaks = np.zeros(len(self._edges) - 1)
        self._fit = np.zeros((3, 3))  # weighted products of 1, ln t and ln γ
        self._fit_from = max(_FIT_FROM, stop / 100)
        self._batch, self._batch_start = None, start + batch_start(log, row)
        self._shows_decay = log.has_probabilities or header_of(log).grid is None
        self.unsupported_rounds = 0
        self.forced_rounds = 0  # other actions were allowed, and none had a chance

    def add(self, block: BanditLog) -> None:
        gamma = gammas(rounds_of(block), block.n_actions)
        numbers = block.first_round + np.arange(len(block))
        windows = np.searchsorted(self._edges, numbers, side="right") - 1
        self._sums += np.bincount(windows, gamma / self._rounds, len(self._sums))
        np.maximum.at(self._peaks, windows, gamma)
        self.unsupported_rounds += int(np.isinf(gamma).sum())
        self.forced_rounds += int((np.isinf(gamma) & (block.propensities == 1)).sum())
        # A logger's clock stands still within a batch.
        before = block.batches[0] if self._batch is None else self._batch
        opens, self._batch = np.diff(block.batches, prepend=before) != 0, block.batches[-1]
        starts = np.maximum.accumulate(np.where(opens, numbers, self._batch_start))
        self._batch_start = starts[-1]
        used = (starts + 1 >= self._fit_from) & np.isfinite(gamma)
        clock = starts[used] + 1.0
        terms = np.stack([np.ones(len(clock)), np.log(clock), np.log(gamma[used])])
        self._fit += (terms / clock) @ terms.T  # 1/t gives each decade the same say

    def merge(self, later: Self) -> None:
        self._sums += later._sums
        self._peaks = np.maximum(self._peaks, later._peaks)
        self._fit += later._fit
        self.unsupported_rounds += later.unsupported_rounds
        self.forced_rounds += later.forced_rounds

    @property
    def average(self) -> float:
        return float(self._sums.sum())

    @property
    def largest(self) -> float:
        return float(self._peaks.max())

    def path(self) -> tuple[GammaWindow, ...]:
        edges = self._edges.tolist()
        return tuple(
            GammaWindow(start, stop, total / (stop - start) * self._rounds, peak)
            for start, stop, total, peak in zip(
                edges[:-1], edges[1:], self._sums.tolist(), self._peaks.tolist(), strict=True
            )
        )

    def decay(self) -> float | None:
        """β of γ_t ∝ t^β over the last 99% of the run, if the log spans enough of it."""
        if (
            not (self._shows_decay and self._fit[0, 0])
            or self.unsupported_rounds > self._rounds / 2
        ):
            return None
        moments = self._fit / self._fit[0, 0]
        time, gamma = moments[0, 1:]
        spread = moments[1, 1] - time**2
        if spread < math.log(2) ** 2 / 12:  # t does not even double
            return None
        return float((moments[1, 2] - time * gamma) / spread)


class StarvedRounds:
    """Rounds in which some action's chance was below any floor that a logger should have."""

    def __init__(self) -> None:
        self._counts = np.zeros(len(_FLOOR_EDGES) + 1, dtype=np.int64)
        self._rounds = self._stop = 0

    def add(self, block: BanditLog) -> None:
        self._rounds, self._stop = self._rounds + len(block), block.first_round + len(block)
        header = header_of(block)
        if header.estimated or header.assignment:  # such chances count as none
            return
        floor, rounds = self._stop**-_FLOOR_DECAY, rounds_of(block)  # no later floor is higher
        allowed = allowed_counts(rounds, block.n_actions)
        if block.probabilities is None or least_probability(block) * np.min(allowed) < floor:
            least = allowed / block.n_actions / gammas(rounds, block.n_actions)
            slots = _FLOOR_EDGES.searchsorted(least[least < floor], "right")
            self._counts += np.bincount(slots, minlength=len(self._counts))

    def merge(self, later: Self) -> None:
        self._counts += later._counts
        self._rounds, self._stop = self._rounds + later._rounds, max(self._stop, later._stop)

    def result(self) -> list[str]:
        """A warning, if they are many."""
        below = _FLOOR_EDGES.searchsorted(self._stop**-_FLOOR_DECAY, "right")
        share = float(self._counts[:below].sum() / self._rounds)
        return [
            "The logger seems to have no exploration floor, like plain Thompson sampling: in "
            f"{share:.0%} of rounds some action had almost no chance. "
            "Intervals for policies that use such actions can be far too narrow, above all "
            "when only the chosen propensities are logged. Method 'anytime' with a reward_range "
            "holds regardless; for the next log, give the logger a floor."
        ] * (share > 0.01)


class ActionCounts:
    """For each action, the rounds in which it was allowed, played, and allowed with no chance."""

    def __init__(self, log: BanditLog) -> None:
        header = header_of(log)
        self._is_sparse, self._grid = header.offer_size is not None, header.grid
        shape = 3, len(header.true_labels)
        self.allowed, self.played, self.impossible = np.zeros(shape, dtype=np.int64)

    def add(self, block: BanditLog) -> None:
        self.played += action_plays(block)
        self.allowed += len(block) if block.masks is None else self._count(block.masks, block)
        if block.probabilities is not None and not block.probabilities.all():
            zero = block.probabilities == 0
            self.impossible += self._count(
                zero if block.masks is None else zero & block.masks, block
            )

    def merge(self, later: Self) -> None:
        self.allowed += later.allowed
        self.played += later.played
        self.impossible += later.impossible

    @property
    def unplayed(self) -> np.ndarray:
        """None of a large catalogue, most of which is offered too seldom to be missed."""
        if self._grid:  # a narrow cell is missed by chance
            wide = self._grid.onto(self._grid.coarser(BINS))
            return wide @ (self.played @ wide == 0) > 0
        return (self.allowed > 0) & (self.played == 0) & (not self._is_sparse)

    def _count(self, marked: np.ndarray, block: BanditLog) -> np.ndarray:
        return action_totals(marked, block).round().astype(np.int64)


def on_support(
    log: BanditLog, support: ActionCounts, exploration: Exploration
) -> Iterator[Finding]:
    closed = labels_where(log, support.impossible > 0)
    rounds = exploration.unsupported_rounds
    if rounds and (closed or not log.has_probabilities):
        what = "the propensity is 1, so other actions have probability 0"
        if closed:
            what = f"probability 0 goes to {'some of ' * (len(closed) > 1)}{named_in(log, closed)}"
        yield Finding(
            "no_support",
            f"In {rounds:,} of {len(log):,} rounds {what}. The log has no support there, and γ is "
            "infinite.",
            "A policy that goes there cannot be learned or evaluated. "
            + "If those actions were not on offer, mark them with a mask. " * (not log.action_range)
            + GIVE_A_FLOOR,
            serious=exploration.forced_rounds > len(log) / 2,
        )
    elif exploration.average > max(len(log) / 10, 10):
        yield Finding(
            "thin_exploration",
            f"Some actions had next to no chance: γ averages {number(exploration.average)} over "
            f"only {len(log):,} rounds.",
            f"Trust only policies that stay close to the logger. {GIVE_A_FLOOR}",
        )
    if unplayed := labels_where(log, support.unplayed):
        yield Finding(
            "unplayed_actions",
            f"The log never plays {named_in(log, unplayed)}, so it has no support there.",
            "Explore more, or keep policies to the actions that were played.",
        )


def on_decay(log: BanditLog, exploration: Exploration) -> Iterator[Finding]:
    beta = exploration.decay()
    # γ also climbs steeply on its way up to a floor, but then it stays small.
    if beta is not None and beta > _FLOOR_DECAY and exploration.average > len(log) ** 0.6:
        yield Finding(
            "fast_decay",
            f"Exploration dies away like t^-{beta:.2f}, so further rounds teach little about "
            "the actions that the logger has given up.",
            "Let exploration decay no faster than t^-1/2.",
        )


def on_policy(support: SupportTally, counts: ActionCounts) -> Iterator[Finding]:
    share = max(support.impossible, support.shares[counts.unplayed].sum())
    if share > 1e-9:
        yield Finding(
            "policy_unsupported",
            f"At least {100 * share:.3g}% of the policy's choices have no support: the logger "
            "gave them no chance, or never played them.",
            "The log cannot tell what they earn. Keep the policy from them, or explore them first.",
            serious=bool(share > 0.01),
        )


def on_weights(weights: WeightTally, whose: str = "The") -> Iterator[Finding]:
    heaviest = weights.heaviest()
    if heaviest and heaviest[0].share > 0.1 and heaviest[0].weight > 20 * max(weights.mean, 1):
        row = heaviest[0]
        yield Finding(
            "heavy_weight",
            f"One huge weight: round {row.round:,} (action {row.action!r}, propensity "
            f"{row.propensity:.3g}) has weight {number(row.weight)}, {row.share:.0%} of the total. "
            f"{whose} effective sample size is {number(weights.ess)} of {weights.rounds:,} rounds.",
            f"Check that row's propensity, and do not trust plain IPS on this log. {GIVE_A_FLOOR}",
        )
    elif weights.ess < _FEW:
        yield Finding(
            "small_sample",
            f"{whose} effective sample size is only {number(weights.ess)} "
            f"(of {weights.rounds:,} logged).",
            "Expect wide intervals. Collect more rounds"
            + (", with more exploration." if weights.ess < weights.rounds / 5 else "."),
        )
