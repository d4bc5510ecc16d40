"""Whether the logged probabilities are those that the actions were drawn from.

Each bet gains D_t >= -1 a round, and if the probabilities are true it gains nothing on average
given the past, however the logger learns. Then exp(λ ΣD - ψ(λ) ΣD²), with ψ(λ) = -ln(1 - λ) - λ,
has mean at most 1 (Fan, Grama and Liu, 2015), and so has any average of such terms. The average
over bets, stakes λ and stretches of the log passes 1/α with probability at most α.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from reweigh.data.log import BanditLog
from reweigh.data.rounds import Rounds
from reweigh.evaluation._weights import allowed_counts, inverse
from reweigh.evaluation.diagnostics._sampling import PARTS, Sample

_STAKES = np.r_[0.9, 0.75, 0.5 ** np.arange(1, 15)]
ROUNDING = 1.025  # an error of this factor, as of 0.33 for 1/3, wins no bet
_LEAST_CHANCE, _SINGLE_ERROR = 1e-30, 1e-6  # of single precision
_CAP = 30  # one huge weight would otherwise drown a bet's evidence in its ΣD²
# The whole log, then its halves, quarters and eighths, with their shares of the capital.
_STRETCHES = [(0, PARTS, 0.5)] + [
    (start, start + size, size / PARTS / 6) for size in (4, 2, 1) for start in range(0, PARTS, size)
]


class Evidence(NamedTuple):
    log_e: float
    kind: str  # of the bet that gained most
    action: int = 0  # if the bet was on one
    parts: tuple[int, int] = (0, PARTS)


class Calibration:
    """ΣD and ΣD² of every bet, in each part of a log. It must be shown independent draws."""

    def __init__(self, log: BanditLog) -> None:
        self._log = log
        self._sums: dict[str, np.ndarray] = {}  # (part, moment, bet)
        self._count = 0
        self._shortfall = np.zeros(2)
        self._top_weight = 0.0
        self.plays = np.zeros(log.n_actions, dtype=np.int64)

    def add(self, rounds: Rounds, part: int) -> None:
        n_actions = self._log.n_actions
        self.plays += (plays := np.bincount(rounds.actions, minlength=n_actions))
        if rounds.probabilities is not None:
            bets = _bets_on_distributions(rounds, rounds.probabilities, plays)
        else:
            weights = inverse(rounds.propensities) / allowed_counts(rounds, n_actions)
            bets = _bets_on_propensities(rounds, weights, n_actions)
            self._count += rounds.size
            self._shortfall += _moments(1 / ROUNDING - weights)[:, 0]
            self._top_weight = max(self._top_weight, weights.max(initial=0))
        for kind, sums in bets:
            if kind not in self._sums:
                self._sums[kind] = np.zeros((PARTS, *sums.shape))
            self._sums[kind][part] += sums

    def evidence(self, by_stretch: bool) -> Evidence:
        """The e-value of all bets together, and the one that did best."""
        stretches = _STRETCHES if by_stretch else _STRETCHES[:1]
        return _pooled(
            [_over_stretches(kind, sums, stretches) for kind, sums in self._sums.items()]
        )

    def shortfall(self, shut_out: float = 0.0) -> float:
        """ln e against: the lone propensities are true, and no action was too rare to show up.

        The weights 1/(K g) then average 1, less the share of actions that were `shut_out`. A lower
        mean proves nothing unless weights are bounded, and the bound assumed is √T, or four times
        the largest weight seen if that is more.
        """
        bound = max(math.sqrt(self._count), 4 * self._top_weight, 1)
        sums = self._shortfall - [1.1 * shut_out * self._count, 0]  # the share is from a sample
        return _over_bets("", (sums / [bound, bound**2])[:, None])[0]


def _moments(gains: np.ndarray) -> np.ndarray:
    return np.array([[gains.sum()], [gains @ gains]])


def _bets_on_distributions(
    rounds: Rounds, logged: np.ndarray, plays: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    # Single precision and a row for each action are for speed. `ROUNDING` dwarfs their error.
    chosen = rounds.propensities.astype(np.float32).clip(_LEAST_CHANCE, 1)
    chances = logged.T.astype(np.float32, order="C")
    scratch, ones = np.square(chances), np.ones(len(chances), np.float32)
    squares, sharper = scratch.sum(axis=1), chosen / (ones @ scratch)
    # q(A)/g(A) for q ∝ g^τ. A stake under 1 mixes q with g, which stands for a τ nearer to 1.
    flatter = 1 / (np.sqrt(chosen) * (ones @ np.sqrt(chances, out=scratch)))
    for kind, gains in (("flatter", flatter.clip(0, _CAP) - 1), ("sharper", sharper - 1)):
        yield kind, _moments(np.minimum(gains, gains / ROUNDING**2))
    # 1{A = a} - g(a) for each action a, apart for the rounds that played it and the others.
    np.add.at(when_played := np.zeros(len(plays)), rounds.actions, rounds.propensities)
    played, passed = plays - when_played, chances.sum(axis=1) - when_played
    squares = squares + plays - 2 * when_played + _SINGLE_ERROR * rounds.size
    yield "overplayed", np.stack([played / ROUNDING**2 - passed, squares])
    yield "underplayed", np.stack([passed / ROUNDING**2 - played, squares])


def _bets_on_propensities(
    rounds: Rounds, weights: np.ndarray, n_actions: int
) -> Iterator[tuple[str, np.ndarray]]:
    """For any set of actions, 1{A in it}/g(A) averages at most the size of the set."""
    chosen, allowed = rounds.propensities, allowed_counts(rounds, n_actions)
    rare = (weights > 2) * weights * allowed / np.maximum(allowed - 1, 1)
    for kind, payoffs in (
        ("understated", [np.minimum(weights, _CAP), weights]),
        ("flatter", [np.minimum(rare, _CAP), rare]),
        ("sharper", [(chosen > 0.5) / chosen.clip(min=0.5)]),
    ):
        yield kind, np.hstack([_moments(payoff / ROUNDING - 1) for payoff in payoffs])
    offers = rounds.size if rounds.masks is None else rounds.masks.sum(axis=0)
    yield "overplayed", _action_bets(rounds.actions, chosen, offers, n_actions)


def _action_bets(
    actions: np.ndarray, chosen: np.ndarray, offers: np.ndarray | int, n_actions: int
) -> np.ndarray:
    """D = 1{A = a}/g(A) - 1 for each action a, over the `offers` rounds that allowed it."""
    payoff = np.minimum(inverse(chosen), _CAP * n_actions) / ROUNDING
    total, squares = (np.bincount(actions, term, n_actions) for term in (payoff, payoff**2))
    return np.stack([total - offers, squares - 2 * total + offers])


def treated_action(sample: Sample, log: BanditLog, alpha: float) -> int | None:
    """The action, of two, whose chance the propensities are in every row, whatever was played.

    That reading must leave the weights right, where the plain one does not.
    """
    if log.n_actions != 2 or log.has_probabilities:
        return None
    actions, logged = sample.rounds.actions, sample.rounds.propensities

    def misfit(propensities: np.ndarray) -> float:
        weights = inverse(propensities)
        gaps = [(actions == action) * weights - 1 for action in (0, 1)]
        return max((abs(gap.sum()) - 0.025 * len(gap)) / math.sqrt(1 + gap @ gap) for gap in gaps)

    misfits = [misfit(np.where(actions == action, logged, 1 - logged)) for action in (0, 1)]
    bar = math.sqrt(-2 * math.log(alpha))
    return int(np.argmin(misfits)) if min(misfits) < bar < misfit(logged) else None


def _over_bets(kind: str, sums: np.ndarray) -> tuple[float, str, int]:
    """ln of the mean wealth over bets and stakes, with the best bet. Losing bets count as 0."""
    ahead = np.flatnonzero(sums[0] > 0)
    if not len(ahead):
        return -math.inf, kind, 0
    gains, squares = sums[:, ahead]
    by_stake = np.outer(_STAKES, gains) + np.outer(np.log1p(-_STAKES) + _STAKES, squares)
    wealth = np.logaddexp.reduce(by_stake)
    log_e = np.logaddexp.reduce(wealth) - math.log(len(_STAKES) * sums.shape[1])
    return float(log_e), kind, int(ahead[wealth.argmax()])


def _over_stretches(
    kind: str, sums: np.ndarray, stretches: list[tuple[int, int, float]]
) -> Evidence:
    found = [
        Evidence(*_over_bets(kind, sums[start:stop].sum(axis=0)), (start, stop))
        for start, stop, _ in stretches
    ]
    return _pooled(found, [share for *_, share in stretches])


def _pooled(found: list[Evidence], shares: list[float] | None = None) -> Evidence:
    wealth = np.array([evidence.log_e for evidence in found]) + np.log(shares or 1 / len(found))
    return found[wealth.argmax()]._replace(log_e=float(np.logaddexp.reduce(wealth)))
