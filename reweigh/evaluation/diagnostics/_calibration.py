"""Whether the logged probabilities are those that the actions were drawn from.

Each bet gains D_t >= -1 a round, and if the probabilities are true it gains nothing on average
given the past, however the logger learns. Then exp(λ ΣD - ψ(λ) ΣD²), with ψ(λ) = -ln(1 - λ) - λ,
has mean at most 1 (Fan, Grama and Liu, 2015), and so has any average of such terms. The average
over bets, stakes λ and stretches of the log passes 1/α with probability at most α.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.data.amounts import WHAT_A_DENSITY_IS
from reweigh.data.log import BanditLog
from reweigh.data.rounds import Rounds
from reweigh.evaluation._weights import (
    allowed_counts,
    inverse,
)
from reweigh.evaluation.diagnostics._diagnosis import (
    GIVE_A_FLOOR,
    LOG_THE_TRUTH,
    Finding,
)
from reweigh.evaluation.diagnostics._sampling import PARTS, DrawnRounds, Sample, rounds_in

_STAKES = np.r_[0.9, 0.75, 0.5 ** np.arange(1, 15)]
ROUNDING = 1.025  # an error of this factor, as of 0.33 for 1/3, wins no bet
_LEAST_CHANCE = 1e-30  # that single precision holds
_SLACK = 1e-6  # a round, lest rounding leave a sum of squares too small
_TILE = 256  # rounds
_CAP = 30  # one huge weight would otherwise drown a bet's evidence in its ΣD²
# The whole log, then its halves, quarters and eighths, with their shares of the capital.
_STRETCHES = [(0, PARTS, 0.5)] + [
    (start, start + size, size / PARTS / 6) for size in (4, 2, 1) for start in range(0, PARTS, size)
]
_INSIDE = np.array(
    [[start <= part < stop for part in range(PARTS)] for start, stop, _ in _STRETCHES], float
)
_MISMATCHES = {
    "flatter": "unlikely actions were played more often than their probabilities say",
    "sharper": "likely actions were played more often than their probabilities say",
    "understated": "the propensities are too small for the number of actions",
    "overplayed": "action {action!r} was played more often than its probabilities say",
    "underplayed": "action {action!r} was played less often than its probabilities say",
}


_OF_AMOUNTS = {
    "flatter": "unlikely amounts were played more often than their densities say",
    "sharper": "likely amounts were played more often than their densities say",
    "understated": "the densities are too small for the range",
    "overplayed": "the amounts {action} were played more often than their densities say",
    "underplayed": "the amounts {action} were played less often than their densities say",
}


class Evidence(NamedTuple):
    log_e: float
    kind: str  # of the bet that gained most
    action: int = 0  # if the bet was on one
    parts: tuple[int, int] = (0, PARTS)


class CalibrationTally:
    """ΣD and ΣD² of every bet, in each part of a log."""

    def __init__(self, n_actions: int) -> None:
        self._sums: dict[str, np.ndarray] = {}  # (part, moment, bet)
        self._shortfall = np.zeros(2)
        self._top_weight = 0.0
        self.plays = np.zeros(n_actions, dtype=np.int64)

    def add(self, draws: DrawnRounds) -> None:
        rounds, n_actions = draws.rounds, len(self.plays)
        self.plays += (plays := draws.plays)
        if rounds.probabilities is not None:
            bets = _bets_on_distributions(rounds, rounds.probabilities, plays)
        else:
            weights = draws.weights / allowed_counts(rounds, n_actions)
            bets = _bets_on_propensities(rounds, weights, n_actions)
            self._shortfall += _moments(1 / ROUNDING - weights)[:, 0]
            self._top_weight = max(self._top_weight, weights.max(initial=0))
        for kind, sums in bets:
            if kind not in self._sums:
                self._sums[kind] = np.zeros((PARTS, *sums.shape))
            self._sums[kind][draws.part] += sums

    def merge(self, later: Self) -> None:
        self.plays += later.plays
        self._shortfall += later._shortfall
        self._top_weight = max(self._top_weight, later._top_weight)
        for kind, sums in later._sums.items():
            self._sums[kind] = self._sums.get(kind, 0) + sums

    def result(self, by_stretch: bool) -> Evidence:
        """The e-value of all bets together, and the one that did best."""
        count = len(_STRETCHES) if by_stretch else 1
        shares = np.log([share for *_, share in _STRETCHES[:count]]) - math.log(len(self._sums))
        found = []
        for kind, sums in self._sums.items():
            wealth = _log_wealth(*np.tensordot(_INSIDE[:count], sums, 1).swapaxes(0, 1))
            pooled = np.logaddexp.reduce(wealth, axis=1) - math.log(wealth.shape[1]) + shares
            best = int(pooled.argmax())
            log_e, bet = float(np.logaddexp.reduce(pooled)), int(wealth[best].argmax())
            found.append(Evidence(log_e, kind, bet, _STRETCHES[best][:2]))
        total = float(np.logaddexp.reduce([each.log_e for each in found]))
        return max(found, key=lambda each: each.log_e)._replace(log_e=total)

    def shortfall(self, shut_out: float = 0.0) -> float:
        """ln e against: the lone propensities are true, and no action was too rare to show up.

        The weights 1/(K g) then average 1, less the share of actions that were `shut_out`. A lower
        mean proves nothing unless weights are bounded, and the bound assumed is √T, or four times
        the largest weight seen if that is more.
        """
        count = int(self.plays.sum())
        bound = max(math.sqrt(count), 4 * self._top_weight, 1)
        sums = self._shortfall - [1.1 * shut_out * count, 0]  # the share is from a sample
        return float(_log_wealth(sums[:1] / bound, sums[1:] / bound**2)[0])


def _log_wealth(gains: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Of bets with these ΣD and ΣD², as a mean over the stakes. A losing bet has none."""
    ahead, wealth = gains > 0, np.full(gains.shape, -np.inf)
    by_stake = np.outer(_STAKES, gains[ahead])
    by_stake += np.outer(np.log1p(-_STAKES) + _STAKES, squares[ahead])
    wealth[ahead] = np.logaddexp.reduce(by_stake) - math.log(len(_STAKES))
    return wealth


def _moments(gains: np.ndarray) -> np.ndarray:
    return np.array([[gains.sum()], [gains @ gains]])


def _bets_on_distributions(
    rounds: Rounds, logged: np.ndarray, plays: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    actions, played, counts = rounds.actions, rounds.propensities, np.ones(1)
    if (logged[0] == logged[-1]).all() and (logged[1:] == logged[:-1]).all():
        # In a fixed design, one round stands for all those that played its action.
        actions = np.flatnonzero(plays)
        logged, played, counts = logged[: len(actions)], logged[0, actions], 1.0 * plays[actions]
    tilted, (expected, squares, when_played) = _sums(logged, actions, played, counts)
    yield from zip(("flatter", "sharper"), tilted[..., None], strict=True)
    # 1{A = a} - g(a) for each action a, apart for the rounds that played it and the others.
    over, passed = plays - when_played, expected - when_played
    squares = squares + plays - 2 * when_played + _SLACK * rounds.size
    yield "overplayed", np.array([over / ROUNDING**2 - passed, squares])
    yield "underplayed", np.array([passed / ROUNDING**2 - over, squares])


@compiled(error_model="numpy", fastmath={"reassoc", "nnan", "nsz"})
def _sums(
    logged: np.ndarray, actions: np.ndarray, played: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """ΣD and ΣD² of the two tilted bets; and by action Σg, Σg² and Σg where it was played.

    A row stands for `counts` rounds, of which one number may serve all. Tiles of rows go side by
    side, in single precision: `ROUNDING` dwarfs its error.
    """
    tilted, by_action = np.zeros((2, 2)), np.zeros((3, logged.shape[1]))
    chances, times = np.empty(_TILE, np.float32), np.empty(_TILE, np.float32)
    squares, roots = np.empty(_TILE, np.float32), np.empty(_TILE, np.float32)
    for first in range(0, len(actions), _TILE):
        tile, chosen = logged[first : first + _TILE], played[first : first + _TILE]
        for t in range(len(tile)):
            times[t], squares[t], roots[t] = counts[(first + t) * (len(counts) > 1)], 0, 0
            by_action[2, np.uint64(actions[first + t])] += times[t] * chosen[t]
        for action in range(logged.shape[1]):
            total = total_square = np.float32(0)
            for t in range(len(tile)):
                chances[t] = tile[t, action]
            for t in range(len(tile)):
                total += times[t] * chances[t]
                total_square += times[t] * chances[t] * chances[t]
                squares[t] += chances[t] * chances[t]
                roots[t] += np.sqrt(chances[t])
            by_action[0, action] += total
            by_action[1, action] += total_square
        # q(A)/g(A) for q ∝ g^τ. A stake under 1 mixes q with g, which stands for a τ nearer to 1.
        for t in range(len(tile)):
            chance = np.float32(max(chosen[t], _LEAST_CHANCE))
            roots[t] = min(np.float32(1) / (np.sqrt(chance) * roots[t]), np.float32(_CAP))
            squares[t] = chance / squares[t]
        for bet, ratios in enumerate((roots, squares)):
            gains = gain_squares = 0.0
            for t in range(len(tile)):
                gain = min(ratios[t] - 1.0, (ratios[t] - 1.0) * ROUNDING**-2)
                gains, gain_squares = gains + times[t] * gain, gain_squares + times[t] * gain * gain
            tilted[bet, 0] += gains
            tilted[bet, 1] += gain_squares
    return tilted, by_action


def _bets_on_propensities(
    rounds: Rounds, weights: np.ndarray, n_actions: int
) -> Iterator[tuple[str, np.ndarray]]:
    """For any set of actions, 1{A in it}/g(A) averages at most the size of the set."""
    chosen, allowed = rounds.propensities, allowed_counts(rounds, n_actions)
    rare = (weights > 2) * weights * allowed / np.maximum(allowed - 1, 1)
    # Only one action can have over half the chance, but a density can be that high in two places.
    likely = (chosen > 0.5) / chosen.clip(min=0.5) / (1 if rounds.amounts is None else 2)
    if rounds.amounts is not None:  # and it can be low nearly everywhere
        rare = (weights > 2) * weights
    for kind, payoffs in (
        ("understated", [np.minimum(weights, _CAP), weights]),
        ("flatter", [np.minimum(rare, _CAP), rare]),
        ("sharper", [likely]),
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
    if log.n_actions != 2 or log.has_probabilities or log.action_range:
        return None
    actions, logged = sample.rounds.actions, sample.rounds.propensities

    def misfit(propensities: np.ndarray) -> float:
        weights = inverse(propensities)
        gaps = [(actions == action) * weights - 1 for action in (0, 1)]
        return max((abs(gap.sum()) - 0.025 * len(gap)) / math.sqrt(1 + gap @ gap) for gap in gaps)

    misfits = [misfit(np.where(actions == action, logged, 1 - logged)) for action in (0, 1)]
    bar = math.sqrt(-2 * math.log(alpha))
    return int(np.argmin(misfits)) if min(misfits) < bar < misfit(logged) else None


def on_mismatch(log: BanditLog, evidence: Evidence, plays: np.ndarray) -> Finding:
    too_small = not log.has_probabilities and evidence.kind in ("understated", "flatter")
    are_amounts = log.action_range is not None
    # Where some actions were seen just once, others were likely never seen, and so not listed.
    if too_small and plays.min() == 1 and not (log.has_masks or are_amounts):
        return Finding(
            "unlisted_actions",
            f"The propensities are too small for {log.n_actions:,} actions. The logger seems to "
            "have had others, which the log never shows; if not, the propensities are wrong.",
            "List all the actions, and check again. If they are amounts, give --action-range.",
        )
    what = (_OF_AMOUNTS if are_amounts else _MISMATCHES)[evidence.kind].format(
        action=log.action_labels[evidence.action] if evidence.action < log.n_actions else None,
    )
    where = (
        ""
        if evidence.parts == (0, PARTS)
        else f", most clearly in {rounds_in(log, evidence.parts)}"
    )
    advice = LOG_THE_TRUTH
    if are_amounts:
        advice += f" {WHAT_A_DENSITY_IS}. On a bound at which the logger clips, it is the chance."
    elif too_small:
        advice += " If the logger had actions that the log does not show, list them all."
    return Finding(
        "probability_mismatch",
        f"The logged probabilities do not match what was played: {what}{where} "
        f"(e-value 10^{evidence.log_e / math.log(10):,.1f}).",
        advice,
        serious=True,
    )


def on_chance_of_treatment(log: BanditLog, treated: int) -> Finding:
    label, other = log.action_labels[treated], log.action_labels[1 - treated]
    return Finding(
        "probability_mismatch",
        f"The propensity column seems to hold the chance of treatment, that is of {label!r}, in "
        f"the untreated rows too. It must be the chance of the action that was played.",
        f"In the rows of {other!r}, replace p with 1 - p.",
        serious=True,
    )


def on_shortfall(log: BanditLog) -> Finding:
    if log.action_range:
        return Finding(
            "weight_shortfall",
            "The mean of 1/density falls well short of the length of the range. Either the "
            "densities are overstated, or many amounts had no chance, by a rule that the features "
            "do not show.",
            f"Both bias estimates. {WHAT_A_DENSITY_IS}. {GIVE_A_FLOOR}",
            serious=True,
        )
    return Finding(
        "weight_shortfall",
        "The mean of 1/propensity falls well short of the number of actions. Either the "
        "propensities are overstated, or some actions had next to no chance in many rounds.",
        "Both bias estimates. Check how the propensity is computed, and log every action's "
        f"probability and which actions were allowed. {GIVE_A_FLOOR}"
        + " It is the played action's chance, not the chance of treatment."
        * (log.n_actions == 2),
        serious=True,
    )
