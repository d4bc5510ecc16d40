"""What the played actions' propensities show of a logger that has only a few different ones.

It may be a fixed design, which did not learn. And it may have given an action no chance in some
rounds, which a log without the other actions' probabilities does not say outright.
"""

import math
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from reweigh.data.columns import select_columns
from reweigh.data.log import BanditLog, columns_of, header_of, rounds_of
from reweigh.data.units import set_by_action
from reweigh.data.views import sampled
from reweigh.evaluation._weights import (
    allowed_counts,
)
from reweigh.evaluation.diagnostics._diagnosis import (
    Finding,
    actions_named,
    labels_where,
    named_in,
)
from reweigh.evaluation.diagnostics._sampling import Sample
from reweigh.io.ingest.assignment import own_shares
from reweigh.models.featurizer import Featurizer
from reweigh.policy.amount_support import AmountSupport, showing_placement

_MOST_CHANCES, _MOST_ACTIONS, _BINS = 64, 128, 200
_ROUNDING = 0.06  # as of 0.14 for 1/7
_EVIDENCE = 12.0  # plays that were to be expected, where there is none
_SHORT = 3.5  # standard errors
_FEWEST_A_STRATUM = 20


class Gap(NamedTuple):
    """A range of a feature, or of the rounds' numbers, in which an action was never played."""

    action: int
    feature: str | None
    low: float  # both ends are NaN for the rounds in which the feature is missing
    high: float


class Holes(NamedTuple):
    """Where actions that were allowed had no chance."""

    by_chance: dict[float, np.ndarray]  # for a propensity, the share of its rounds without each
    gaps: tuple[Gap, ...] = ()
    amounts: tuple[Featurizer, AmountSupport] | None = None

    def closed(self, block: BanditLog) -> np.ndarray | None:
        """An (n, K) matrix of 1 where an action had no chance, or of how likely that is."""
        if self.amounts:
            return _closed_amounts(*self.amounts, block)
        if not (self.by_chance or self.gaps):
            return None
        closed, chances = np.zeros((len(block), block.n_actions)), _rounded(block.propensities)
        for chance, shares in self.by_chance.items():
            closed[chances == chance] = shares
        for action, feature, low, high in self.gaps:
            values = block.first_round + np.arange(len(block))
            if feature is not None:
                values = columns_of(block).matrix[:, block.feature_names.index(feature)]
            inside = np.isnan(values) if math.isnan(low) else (values >= low) & (values <= high)
            closed[inside, action] = 1
        return closed


@lru_cache(maxsize=1)  # every policy that is judged asks about the same block
def _closed_amounts(featurizer: Featurizer, support: AmountSupport, block: BanditLog) -> np.ndarray:
    return support.closed(featurizer.transform(columns_of(block)))


def is_fixed(log: BanditLog, sample: Sample) -> bool:
    """Whether an action's chance never changed, at least within the levels of one feature."""
    if header_of(log).estimated:  # that is assumed, given the features and the time
        return True
    if log.shared_draws or log[:1].batches[0] == log[-1:].batches[0]:
        return not log.shared_draws
    if own_shares(header_of(log).assignment):  # a ramp changes the chances, but learns nothing
        return True
    chances, actions = _rounded(sample.rounds.propensities), sample.rounds.actions
    if log.has_masks:
        rounds = rounds_of(sampled(log, 4096)[0])
        if np.allclose(rounds.propensities * allowed_counts(rounds, log.n_actions), 1, 1e-3):
            return True
    if set_by_action(chances, actions):
        return True
    for values in sample.contexts.matrix.T if len(np.unique(chances)) <= _MOST_CHANCES else ():
        if _FEWEST_A_STRATUM * (len(levels := np.unique(values)) - 1) >= len(values):
            continue
        strata = levels.searchsorted(values) * log.n_actions + actions
        strata = np.unique(strata, return_inverse=True)[1]
        if _FEWEST_A_STRATUM * strata.max() < len(strata) and set_by_action(chances, strata):
            return True
    return False


def find_holes(
    log: BanditLog, sample: Sample, outcomes: Collection[str], is_ordered: bool
) -> Holes:
    if (grid := header_of(log).grid) and not log.has_probabilities:
        known = select_columns([n for n in log.feature_names if n not in outcomes], sample.contexts)
        featurizer = Featurizer.fit(known, header_of(log).kinds)
        featurizer = showing_placement(known, sample.rounds, featurizer).narrowed()
        support = AmountSupport.fit(grid, sample.rounds, featurizer.transform(known))
        return Holes({}, (), (featurizer, support) if support and support.trees else None)
    if log.has_probabilities or log.has_masks or log.n_actions > _MOST_ACTIONS:
        return Holes({})
    propensities, actions = _rounded(sample.rounds.propensities), sample.rounds.actions
    if len(chances := np.unique(propensities)) > _MOST_CHANCES:
        return Holes({})
    pairs = chances.searchsorted(propensities) * log.n_actions + actions
    plays = np.bincount(pairs, None, len(chances) * log.n_actions).reshape(len(chances), -1)
    by_chance = {
        chance: shares
        for row, chance in enumerate(chances.tolist())
        if (shares := _shut_out(chances, plays, row)).any()
    }
    # An action is taken to have had the least chance that it ever had when it was played.
    spare = 2 * (1 - propensities.mean()) / max(log.n_actions - 1, 1)
    rates = np.minimum(chances[(plays > 0).argmax(axis=0)], spare) * plays.any(axis=0)
    columns = zip(sample.contexts.names, sample.contexts.matrix.T, strict=True)
    keys: dict[str | None, np.ndarray] = {name: x for name, x in columns if name not in outcomes}
    keys |= {None: 1.0 * sample.numbers} if is_ordered else {}
    rates /= _EVIDENCE + math.log(max(len(keys), 1) * log.n_actions * _BINS / 10)
    gaps = (
        Gap(action, name, *span)
        for name, values in keys.items()
        for action, span in _gaps(values, name in log.categories, actions, rates)
    )
    return Holes(by_chance, tuple(gaps))


def _gaps(
    values: np.ndarray, is_category: bool, actions: np.ndarray, rates: np.ndarray
) -> Iterator[tuple[int, tuple[float, float]]]:
    """The ranges without a play of an action that hold more rounds than one over its rate."""
    spaced = np.sort(values[:: len(values) // 4096 + 1])
    starts = np.unique(spaced[:: len(spaced) // _BINS + 1])
    starts = np.append(-np.inf, starts[~np.isnan(starts)][1:])
    if is_category:
        starts = np.arange(min(np.nan_to_num(values).max(), 10 * _BINS) + 1)
    bins = np.where(np.isnan(values), len(starts), starts.searchsorted(values, "right") - 1)
    plays = np.bincount(bins * len(rates) + actions, None, (len(starts) + 1) * len(rates))
    plays = plays.reshape(-1, len(rates))
    ends = np.append(np.nextafter(starts[1:], -np.inf), np.inf)
    for action, is_empty in enumerate(plays.T == 0):
        # Bins in a row are one range, but no category lies beside another, nor does "missing".
        runs = np.arange(len(plays)) if is_category else np.cumsum(~is_empty)
        runs[-1] = runs[-2] + 1
        sizes = np.bincount(runs, plays.sum(axis=1) * is_empty)
        for run in np.flatnonzero(sizes * rates[action] > 1):
            first, last = np.flatnonzero(is_empty & (runs == run))[[0, -1]]
            yield action, (np.nan, np.nan) if first == len(starts) else (starts[first], ends[last])


def shut_out_share(holes: Holes, sample: BanditLog) -> float:
    """Of all the actions in all these rounds, the share that is sure to have had no chance."""
    if header_of(sample).grid:
        return holes.amounts[1].explained if holes.amounts else 0.0
    closed = holes.closed(sample)
    closed = np.zeros((len(sample), 1)) if closed is None else closed == 1
    forced = rounds_of(sample).propensities == 1
    return float(np.where(forced, 1 - 1 / sample.n_actions, closed.mean(axis=1)).mean())


def _shut_out(chances: np.ndarray, plays: np.ndarray, row: int) -> np.ndarray:
    """For each action, the share of the rounds at this propensity in which it had no chance.

    That happens where the propensity leaves too little for each of the others to have had even
    the least chance that the log shows.
    """
    chance, rounds, seen = chances[row], plays[row].sum(), plays.any(axis=0)
    left, shares = 1 - chance, np.zeros(plays.shape[1])
    slack = next((0.5 / 10**d for d in (2, 3, 4) if np.allclose(chances, chances.round(d))), 0)
    needed = (seen.sum() - 1) * (chances[0] - slack) * (1 - _ROUNDING)
    if left + slack >= needed or rounds * left < _EVIDENCE:
        return shares
    expected = chance * rounds
    if abs(chance * max(round(1 / chance), 2) - 1) < _ROUNDING / 2:  # an even draw among a few
        is_short = plays[row] < expected - _SHORT * math.sqrt(expected * left)
        return np.where(is_short & seen, 1 - plays[row] / expected, 0)
    partners = np.abs(chances - left) < _ROUNDING * left
    return 1.0 * (seen & (plays[row] + plays[partners].sum(axis=0) == 0))


def _rounded(propensities: np.ndarray) -> np.ndarray:
    return propensities.astype(np.float32).astype(float)


def on_holes(log: BanditLog, holes: Holes, sample: Sample) -> Iterator[Finding]:
    if holes.amounts:
        featurizer, support = holes.amounts
        shares = support.closed(featurizer.transform(sample.contexts[: _BINS * 10])).mean(axis=0)
        which = "some" if ((shares > 0) & (shares < 1)).any() else "all"
        if shares.any():
            yield Finding(
                "no_support",
                f"In {which} contexts there seems to have been next to no chance of "
                f"{named_in(log, labels_where(log, shares > 0))}.",
                "A policy that goes there cannot be evaluated, and a learned one keeps away. "
                "Let the logger draw from the whole range in a share of the rounds.",
            )
    closed = sum(holes.by_chance.values(), np.zeros(log.n_actions)) > 0
    closed[[gap.action for gap in holes.gaps]] = True
    if closed.any():
        yield Finding(
            "no_support",
            "In some rounds there seems to have been no chance of "
            f"{actions_named(labels_where(log, closed))}.",
            "A policy that goes there cannot be evaluated. If a rule forbade that, mark it with "
            "an allowed_<action> column, which a learned policy then keeps to.",
        )
