"""Selectors: from the scores of an offer to the chance of each place, and to a ranking."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from reweigh._support.labels import Label, label_text, listed, name_key
from reweigh._support.validation import refuse_rows, require_cells
from reweigh.data.amounts import Grid
from reweigh.data.candidates import Candidates, label_places
from reweigh.data.columns import Columns, Contexts, as_contexts
from reweigh.data.extras import mix
from reweigh.models.pairs import PairFeaturizer, Pairs, context_keys
from reweigh.models.tokens import with_marks

_TEMPERATURES = 10.0 ** -np.arange(4)  # in units of the usual gap between two actions
_BARRED = 1e6  # gaps from here on mark actions that a scorer never plays
_SLACK = 0.002
LEAST_ODDS = 1e-9  # beside the best action's, of any that a budget still draws
TIED_DECIMALS = 9  # gains that differ only beyond these are tied, however their sums were rounded


class Scored(NamedTuple):
    """For each round and place."""

    scores: np.ndarray  # higher is better, and -inf is never
    rewards: np.ndarray | None = None  # expected, net of costs, if there is a model of them


class Ranking(NamedTuple):
    places: np.ndarray  # (n, count), with -1 where no action is left
    rewards: np.ndarray


Ranker = Callable[[np.ndarray, int], Ranking]
"""For each round: the place that was drawn, and after it the next best, up to so many."""


@dataclass
class Offered:
    """Some rounds, which are encoded and scored at most once. An empty place scores -inf."""

    contexts: Columns
    offers: Candidates
    scorer: Callable[["Offered"], Scored]
    featurizer: PairFeaturizer
    wide: bool  # whether the scorer reads tokens
    _pairs: Pairs | None = field(default=None, init=False)
    _scored: Scored | None = field(default=None, init=False)

    def pairs(self) -> Pairs:
        if self._pairs is None:
            self._pairs = self.featurizer.pairs(self.contexts, self.offers, self.wide)
        return self._pairs

    def scored(self) -> Scored:
        self._scored = self._scored or self.scorer(self)
        return self._scored


class Greedy:
    """Plays the highest score, with ties to the first place. Every other selector refines it."""

    def probabilities(self, rounds: Offered) -> np.ndarray:
        """A round in which nothing can be played gets zeros."""
        return one_hot_best(rounds.scored().scores)

    def ranking(self, rounds: Offered) -> tuple[np.ndarray, Ranker]:
        """The probabilities, and the means to rank the places once one has been drawn."""
        return self.probabilities(rounds), partial(ranked, rounds.scored())

    def select(self, contexts: Contexts) -> Contexts:
        """The contexts, with any column that the selector can supply."""
        return contexts

    def describe(self) -> list[str]:
        return []


class Softmax(Greedy):
    def probabilities(self, rounds: Offered) -> np.ndarray:
        return softmax(rounds.scored().scores)


class AsStated(Greedy):
    """For a user's own policy, whose scores are its probabilities."""

    def probabilities(self, rounds: Offered) -> np.ndarray:
        return np.maximum(rounds.scored().scores, 0)


@dataclass(frozen=True)
class BestBand(Greedy):
    """Spreads its chances evenly over the run of so many cells whose mean score is highest.

    No log can judge a single amount, which it never plays, but it can judge a band.
    """

    grid: Grid
    cells: int

    def probabilities(self, rounds: Offered) -> np.ndarray:
        return self.best(rounds.scored().scores)

    def best(self, scores: np.ndarray) -> np.ndarray:
        """Where no whole band can be played, it is cut down to the places that can."""
        is_open = scores > -np.inf
        room = is_open @ self._bands.T
        means = np.where(is_open, scores, 0) @ self._bands.T / room.clip(1e-9)
        means[room < room.max(axis=1, keepdims=True) - 1e-9] = -np.inf
        # Rounded, so that a tie goes the same way in a row alone as among others.
        chances = self._bands[means.round(TIED_DECIMALS).argmax(axis=1)] * is_open
        return chances / chances.sum(axis=1, keepdims=True).clip(1e-9)

    @cached_property
    def _bands(self) -> np.ndarray:
        return self.grid.bands(self.cells)


@dataclass(frozen=True, eq=False)
class Budget(Greedy):
    """Plays the highest score once each of `labels` has paid a price that keeps it in its limit.

    The prices solve the dual of the linear programme, smoothed at a small `temperature`. Near
    ties are broken by a hash of the context. Where many rounds have one context, a tie must be
    split among them, and so the policy is `stochastic`.
    """

    labels: Sequence[Label]
    limits: np.ndarray  # the largest share of the rounds
    prices: np.ndarray
    temperature: float
    stochastic: bool

    def __post_init__(self) -> None:
        if not (np.isfinite(self.prices).all() and self.temperature > 0):
            raise ValueError("the budget's prices are not finite")

    @classmethod
    def fit(
        cls, rounds: Offered, labels: tuple[Label, ...], limits: np.ndarray, draws: bool
    ) -> Self:
        """`draws` says that the scores are the logits of a softmax."""
        scores, columns = rounds.scored().scores, rounds.offers.columns_in(labels)
        require_cells(len(scores), len(labels), "the limited actions", "Limit fewer actions.")
        gaps = scores - scores.max(axis=1, keepdims=True)
        playable = gaps > -_BARRED
        scale = 1.0 if draws else float(-gaps[playable].mean()) or 1.0
        gaps, prices = np.where(playable, gaps / scale, -np.inf), np.zeros(len(limits))
        for temperature in _TEMPERATURES[: 1 if draws else None]:
            prices = _prices(gaps, columns, limits, prices, temperature)

        def shares(budget: Budget) -> np.ndarray:
            """That of all other actions, and then each limited one's."""
            given = budget.probabilities(rounds).ravel()
            return np.bincount(columns.ravel() + 1, given, len(labels) + 1) / len(scores)

        soft = cls(labels, limits, prices * scale, float(temperature * scale), True)
        if ((wanted := shares(soft))[1:] > limits + _SLACK).any():
            raise ValueError(
                "max_share cannot be met: too many rounds allow no other action that was played"
            )
        if draws:
            return soft
        # Broken ties move the shares, and for good where contexts recur, so price them too.
        gaps = gaps + temperature * _tie_breaks(rounds)
        for cooler in temperature * _TEMPERATURES[1:3]:
            prices = _prices(gaps, columns, limits, prices, cooler)
        hard = replace(soft, prices=prices * scale, stochastic=False)
        chance = 3 * np.sqrt(np.maximum(wanted * (1 - wanted), 0) / len(scores)) + 1e-9
        return hard if (np.abs(shares(hard) - wanted) <= chance).all() else soft

    def probabilities(self, rounds: Offered) -> np.ndarray:
        logits = self._priced(rounds).scores / self.temperature
        if not self.stochastic:
            return one_hot_best(logits + _tie_breaks(rounds))
        return softmax(logits, least=LEAST_ODDS)

    def ranking(self, rounds: Offered) -> tuple[np.ndarray, Ranker]:
        return self.probabilities(rounds), partial(ranked, self._priced(rounds))

    def describe(self) -> list[str]:
        pairs = zip(self.labels, self.limits, strict=True)
        limits = ", ".join(f"{label} at most {limit:.1%}" for label, limit in pairs)
        return [f"with prices that keep {limits}"]

    def _priced(self, rounds: Offered) -> Scored:
        scores, rewards = rounds.scored()
        prices = np.append(self.prices, 0)[rounds.offers.columns_in(self.labels)]
        return Scored(scores - prices, rewards)


def _tie_breaks(rounds: Offered) -> np.ndarray:
    """Gumbel noise for each place, which depends on the context and the action alone."""
    featurizer, pairs = rounds.featurizer, rounds.pairs()
    tokens = pairs.tokens if rounds.wide else featurizer.contexts.tokens(rounds.contexts)
    salts = mix(rounds.offers.columns_in(featurizer.known).astype(np.uint64))
    keys = context_keys(with_marks(pairs.contexts, tokens))
    return -np.log(-np.log(((mix(keys[:, None] + salts) >> np.uint64(12)) + 0.5) / 2**52))


def _prices(
    gaps: np.ndarray, columns: np.ndarray, limits: np.ndarray, start: np.ndarray, temperature: float
) -> np.ndarray:
    """`columns` says which limited action each place holds, or -1."""
    from scipy.optimize import minimize
    from scipy.special import logsumexp

    # A row for each limited action, and one that stands for all the others at this temperature.
    rows = np.full((len(limits) + 1, len(gaps)), -np.inf)
    rows[columns, np.arange(len(gaps))[:, None]] = gaps
    rows[-1] = temperature * logsumexp(np.where(columns < 0, gaps / temperature, -np.inf), axis=1)

    def dual(prices: np.ndarray) -> tuple[float, np.ndarray]:
        net = rows - np.append(prices, 0)[:, None]
        best = net.max(axis=0)
        odds = np.exp(np.maximum((net - best) / temperature, -50))
        totals = odds.sum(axis=0)
        value = (best + temperature * np.log(totals)).mean() + prices @ limits
        return value, limits - odds[:-1] @ (1 / totals) / len(gaps)

    # At this price an action is as good as barred, which a limit of 0 needs.
    most = 30 - gaps[np.isfinite(gaps)].min()
    bounds = [(most * (limit == 0), most * (limit < 1)) for limit in limits]
    options = {"ftol": 1e-13, "gtol": 1e-4, "maxls": 50}
    return minimize(dual, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x


@dataclass(frozen=True)
class Page(Greedy):
    """Fills a page without repeats. The feature `name` says which of the slots a round is."""

    name: str
    levels: Sequence[str]

    def probabilities(self, rounds: Offered) -> np.ndarray:
        return self.ranking(rounds)[0]

    def ranking(self, rounds: Offered) -> tuple[np.ndarray, Ranker]:
        """A list of one holds the row's own slot, and a longer one starts at the first."""
        scores, rewards = self._in_each_slot(rounds)
        rows, slots = np.arange(len(rounds.offers)), self._slots(rounds.contexts)
        own = (page := _filled(scores))[rows, slots]
        # With fewer actions than slots a page has gaps, but a row that is asked about needs one.
        own = np.where(own < 0, best_first(scores[slots, rows], 1)[:, 0], own)[:, None]

        def rank(drawn: np.ndarray, count: int) -> Ranking:
            if count == 1:
                return _with_rewards(own, rewards, slots[:, None])
            spare = scores[-1].copy()
            spare[np.nonzero(page >= 0)[0], page[page >= 0]] = -np.inf
            places = np.hstack([page, best_first(spare, count)])[:, :count]
            return _with_rewards(places, rewards, np.arange(count).clip(max=len(scores) - 1)[None])

        return 1.0 * (own == np.arange(rounds.offers.shape[1])), rank

    def select(self, contexts: Contexts) -> Contexts:
        """Named contexts that do not say are about the first slot."""
        table = as_contexts(contexts)
        if not isinstance(table, Columns) or name_key(self.name) in map(name_key, table.names):
            return table
        matrix = np.column_stack([table.matrix, np.zeros(len(table))])
        return Columns(
            matrix, [*table.names, self.name], table.categories | {self.name: tuple(self.levels)}
        )

    def _in_each_slot(self, rounds: Offered) -> Scored:
        """With shape (slots, rounds, places)."""
        own, each = rounds.contexts, []
        for slot in range(len(self.levels)):
            matrix = own.matrix.copy()
            matrix[:, own.names.index(self.name)] = slot
            moved = Columns(matrix, own.names, own.categories | {self.name: tuple(self.levels)})
            each.append(replace(rounds, contexts=moved).scored())
        scores, rewards = zip(*each, strict=True)
        return Scored(np.array(scores), None if rewards[0] is None else np.array(rewards))

    def _slots(self, columns: Columns) -> np.ndarray:
        """Each row's slot, from 0."""
        codes, inverse = np.unique(
            columns.matrix[:, columns.names.index(self.name)], return_inverse=True
        )
        texts = columns.categories.get(self.name)
        said = [code if texts is None or code != code else texts[int(code)] for code in codes]
        slots = label_places(said, self.levels)[inverse]
        refuse_rows(
            slots < 0,
            lambda row: (
                f"{self.name!r} is {label_text(said[inverse[row]])}, but the policy fills the "
                f"slots {listed(self.levels, 10)}"
            ),
        )
        return slots


def _filled(scores: np.ndarray) -> np.ndarray:
    """An action for each slot, and none twice. `scores` has shape (slots, rows, actions).

    The pair that gains most over its slot's worst is settled first. If slots differ only in how
    much attention they get, that gives the best page.
    """
    n_slots, n_rows, n_actions = scores.shape
    playable = scores > -np.inf
    gains = scores - np.where(playable, scores, np.finfo(float).max).min(axis=2, keepdims=True)
    gains[np.arange(n_slots)[:, None] >= playable[0].sum(axis=1)] = -np.inf  # the first come first
    gains = np.ascontiguousarray(gains.swapaxes(0, 1)).round(TIED_DECIMALS)
    page, rows = np.full((n_rows, n_slots), -1), np.arange(n_rows)
    for _ in range(n_slots):
        slot, action = np.divmod(
            gains.reshape(n_rows, n_slots * n_actions).argmax(axis=1), n_actions
        )
        open_rows = rows[gains[rows, slot, action] > -np.inf]
        page[open_rows, slot[open_rows]] = action[open_rows]
        gains[rows, slot] = gains[rows, :, action] = -np.inf
    return page


def _with_rewards(places: np.ndarray, rewards: np.ndarray | None, slots: np.ndarray) -> Ranking:
    """`rewards` has a matrix for each slot."""
    found = np.nan if rewards is None else rewards[slots, np.arange(len(places))[:, None], places]
    return Ranking(places, np.where(places < 0, np.nan, found))


def ranked(scored: Scored, drawn: np.ndarray, count: int) -> Ranking:
    scores = scored.scores.copy()
    scores[np.arange(len(drawn)), drawn] = np.inf
    rewards = None if scored.rewards is None else scored.rewards[None]
    return _with_rewards(best_first(scores, count), rewards, np.zeros((1, 1), dtype=int))


def best_first(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of each row's best, with ties to the lowest, and -1 once only -inf is left."""
    if count == 1:
        order = scores.argmax(axis=1)[:, None]
    else:
        order = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    order = np.where(np.take_along_axis(scores, order, axis=1) > -np.inf, order, -1)
    return np.pad(order, [(0, 0), (0, count - order.shape[1])], constant_values=-1)


def one_hot_best(scores: np.ndarray) -> np.ndarray:
    """Ties go to the lowest place. A row of -inf gets zeros."""
    chosen = np.zeros(scores.shape)
    best = scores.argmax(axis=1) + np.arange(0, scores.size, scores.shape[1])
    chosen.ravel()[best] = scores.take(best) > -np.inf
    return chosen


def best_allowed(scores: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    """As `one_hot_best`, where some allowed action is played whatever its score."""
    scores = np.maximum(scores, np.finfo(np.float64).min)
    return one_hot_best(scores if allowed is None else np.where(allowed, scores, -np.inf))


def softmax(logits: np.ndarray, least: float = 0.0) -> np.ndarray:
    """Odds of under `least` times the best count as none. A row of -inf gets zeros."""
    odds = np.exp(logits - logits.max(axis=1, keepdims=True, initial=np.finfo(np.float64).min))
    odds[odds < least] = 0
    return odds / np.maximum(odds.sum(axis=1, keepdims=True), 1)
