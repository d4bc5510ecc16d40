"""What the played actions' propensities show of a logger that has only a few different ones.

It may be a fixed design, which did not learn. And it may have given an action no chance in some
rounds, which a log without the other actions' probabilities does not say outright.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from reweigh._core.log import BanditLog, columns_of, rounds_of
from reweigh._core.rounds import Rounds
from reweigh.evaluation.diagnostics._sampling import Sample
from reweigh.evaluation.weights._importance import allowed_counts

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

    def closed(self, block: BanditLog) -> np.ndarray | None:
        """An (n, K) matrix of 1 where an action had no chance, or of how likely that is."""
        if not (self.by_chance or self.gaps):
            return None
        closed, chances = np.zeros((len(block), block.n_actions)), _rounded(block.propensities)
        for chance, shares in self.by_chance.items():
            closed[chances == chance] = shares
        for action, feature, low, high in self.gaps:
            values = block.first_round + np.arange(len(block))
            if feature is not None:
                values = columns_of(block).matrix[:, block.feature_names.index(feature)]
            closed[
                np.isnan(values) if low != low else (values >= low) & (values <= high), action
            ] = 1
        return closed


class Design:
    """Counts the plays of each action at each propensity. It must be shown independent draws."""

    def __init__(self, log: BanditLog) -> None:
        self._log, self._is_uniform = log, True
        self._least, self._most = np.full(log.n_actions, np.inf), np.zeros(log.n_actions)
        is_plain = not (log.has_probabilities or log.has_masks) and log.n_actions <= _MOST_ACTIONS
        self._plays: Counter[tuple[float, int]] | None = Counter() if is_plain else None
        self._is_few = True

    def add(self, rounds: Rounds) -> None:
        if not self._is_few:
            return
        chances, places = np.unique(_rounded(rounds.propensities), return_inverse=True)
        np.minimum.at(self._least, rounds.actions, rounds.propensities)
        np.maximum.at(self._most, rounds.actions, rounds.propensities)
        even = rounds.propensities * allowed_counts(rounds, self._log.n_actions)
        self._is_uniform &= bool((np.abs(even - 1) < 1e-3).all())
        self._is_few = self._is_uniform or len(chances) <= _MOST_CHANCES
        if self._plays is not None and self._is_few:
            cells = np.bincount(places * _MOST_ACTIONS + rounds.actions)
            for cell in np.flatnonzero(cells).tolist():
                self._plays[chances[cell // _MOST_ACTIONS], cell % _MOST_ACTIONS] += int(
                    cells[cell]
                )

    def is_fixed(self, sample: Sample) -> bool:
        """Whether an action's chance never changed, at least within the levels of one feature."""
        log = self._log
        if log.shared_draws or log[:1].batches[0] == log[-1:].batches[0]:
            return not log.shared_draws
        if not self._is_few or self._is_uniform or (self._most <= 1.001 * self._least).all():
            return self._is_few
        chances = _rounded(sample.rounds.propensities)
        for values in sample.contexts.matrix.T:
            strata = np.unique(values, return_inverse=True)[1] * log.n_actions
            _, first, cells = np.unique(strata + sample.rounds.actions, True, True)
            if (
                _FEWEST_A_STRATUM * len(first) <= len(cells)
                and (chances[first][cells] == chances).all()
            ):
                return True
        return False

    def holes(self, sample: Sample, outcomes: Collection[str], is_ordered: bool) -> Holes:
        if not (self._plays and self._is_few):
            return Holes({})
        chances = sorted({chance for chance, _ in self._plays})
        table = np.array([[self._plays[g, a] for a in range(self._log.n_actions)] for g in chances])
        by_chance = {
            chance: shares
            for row, chance in enumerate(chances)
            if (shares := _shut_out(np.array(chances), table, row)).any()
        }
        return Holes(by_chance, tuple(self._gaps(sample, outcomes, is_ordered)))

    def _gaps(self, sample: Sample, outcomes: Collection[str], is_ordered: bool) -> Iterator[Gap]:
        """Were an action's chance no less than it ever was when played, it would have come up."""
        contexts, actions, n_actions = sample.contexts, sample.rounds.actions, self._log.n_actions
        keys: dict[str | None, np.ndarray] = {None: 1.0 * sample.numbers} if is_ordered else {}
        pairs = zip(contexts.names, contexts.matrix.T, strict=True)
        keys |= {name: values for name, values in pairs if name not in outcomes}
        # The others share what the played action leaves, so none can have had more than that.
        rates = -np.log1p(-np.minimum(self._least, 1 - self._most.max() / 2) * 0.99)
        rates = np.minimum(
            rates, (1 - sample.rounds.propensities.mean()) / max(n_actions - 1, 1) * 2
        )
        bar = _EVIDENCE + math.log(max(len(keys), 1) * n_actions * _BINS / 10)
        for name, values in keys.items():
            is_category = name in contexts.categories
            spaced = np.sort(values[:: len(values) // 4096 + 1])
            starts = np.unique(spaced if is_category else spaced[:: len(spaced) // _BINS + 1])
            starts = np.append(-np.inf, starts[~np.isnan(starts)][1:])
            if is_category:
                starts = np.arange(min(len(contexts.categories[name or ""]), 10 * _BINS) + 1.0)
            bins = np.where(np.isnan(values), len(starts), starts.searchsorted(values, "right") - 1)
            plays = np.bincount(bins * n_actions + actions, None, (len(starts) + 1) * n_actions)
            plays = plays.reshape(-1, n_actions)
            sizes, ends = plays.sum(axis=1), np.nextafter(np.append(starts[1:], np.inf), -np.inf)
            for action in np.flatnonzero((plays == 0).any(axis=0) & plays.any(axis=0)).tolist():
                empty = plays[:, action] == 0
                # Bins in a row are one range, but no category lies beside another.
                runs = np.arange(len(empty)) if is_category else np.cumsum(~empty)
                runs[-1] = runs[-2] + 1
                for run in np.flatnonzero(np.bincount(runs, sizes * empty) * rates[action] > bar):
                    own = np.flatnonzero(empty & (runs == run))
                    span = (
                        (np.nan,) * 2 if own[0] == len(starts) else (starts[own[0]], ends[own[-1]])
                    )
                    yield Gap(action, name, *map(float, span))


def shut_out_share(holes: Holes, sample: BanditLog) -> float:
    """Of all the actions in all these rounds, the share that is sure to have had no chance."""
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
    if left >= (seen.sum() - 1) * chances[0] * (1 - _ROUNDING) or rounds * left < _EVIDENCE:
        return shares
    expected = chance * rounds
    if abs(1 / chance - round(1 / chance)) < _ROUNDING / chance / 2:  # an even draw among a few
        is_short = plays[row] < expected - _SHORT * math.sqrt(expected * left)
        return np.where(is_short & seen, 1 - plays[row] / expected, 0)
    partners = np.abs(chances - left) < _ROUNDING * left
    return 1.0 * (seen & (plays[row] + plays[partners].sum(axis=0) == 0))


def _rounded(propensities: np.ndarray) -> np.ndarray:
    return propensities.astype(np.float32).astype(float).round(9)
