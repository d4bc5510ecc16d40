"""The built-in envs with candidates, whose actions are the places of an offer."""

import hashlib
import math
import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from reweigh._support.documents import fingerprint
from reweigh._support.files import PathLike
from reweigh._support.labels import Label, label_text
from reweigh._support.validation import (
    as_floats,
    real_number,
    refuse_rows,
    require_cells,
    whole_number,
)
from reweigh.data.candidates import (
    NO_CANDIDATE,
    Candidates,
    Catalogue,
    label_places,
    padded,
    repeated_in_row,
)
from reweigh.data.columns import Columns, Contexts, default_names, select_columns
from reweigh.data.extras import mix
from reweigh.envs._bandit_env import BanditEnv
from reweigh.envs._layout import OfferLayout
from reweigh.envs._payoffs import distinct_labels, read_table, take_column
from reweigh.envs._tables import TabularEnv
from reweigh.envs._truth import Measure, RoundNumbers, equally_likely
from reweigh.models.featurizer import Featurizer

_REACH = math.sqrt(3)
_TRUTH_ROUNDS, _TRUTH_CELLS = 2**16, 2**23
_MOST_NAMED = 50  # with no more actions than these, an observation also says which each is
_UNSEEN, _AMBIGUOUS = -1, -2  # in place of a situation's number


class _CatalogueLayout(OfferLayout):
    """Item i has the label "item i". An offer rises by number, and so is in its labels' order."""

    def __init__(self, n_features: int, places: int, salts: np.ndarray) -> None:
        contexts, features = (
            Featurizer.fit(Columns(np.zeros((1, len(names))), names))
            for names in (default_names(n_features), [f"c{j}" for j in range(len(salts) - 1)])
        )
        super().__init__(contexts, features, (), places)
        self._salts, self._key = salts, fingerprint(salts)

    def traits(self, items: np.ndarray) -> np.ndarray:
        """Each item's own effect and then its features, which follow from its number alone."""
        bits = mix(mix(items.astype(np.uint64))[..., None] + self._salts) >> np.uint64(11)
        return _REACH * (bits / 2**52 - 1)

    def contexts_of(self, observations: np.ndarray) -> Columns:
        return Columns(observations[:, : self.context_width], self.contexts.feature_names)

    def _described(self, items: np.ndarray) -> tuple[Sequence[Label], Columns]:
        features = Columns(self.traits(items)[:, 1:], self.features.feature_names)
        return [f"item {item}" for item in items.tolist()], features

    def _numbers(self, labels: Sequence[Label]) -> np.ndarray:
        found = (re.fullmatch("item ([0-9]{1,9})", label_text(label)) for label in labels)
        return np.array([int(each[1]) if each else 0 for each in found], dtype=np.int64)


class CatalogueEnv(BanditEnv):
    """Each round offers `n_actions` of the `n_items` that are on sale, each for `lifetime` rounds.

    An item's mean reward is c·w + x·Wc for its features c and the context x, plus an effect of its
    own with the deviation `item_noise`. Features are uniform with variance 1, and each of the two
    terms has a variance of about 1/2.
    """

    _offer_layout: _CatalogueLayout

    def __init__(
        self,
        n_actions: int = 10,
        n_features: int = 5,
        *,
        n_action_features: int = 5,
        n_items: int = 200,
        lifetime: int = 2000,
        item_noise: float = 0.2,
        noise: float = 1.0,
        problem_seed: int = 0,
    ) -> None:
        whole_number("n_features", n_features, 1)
        whole_number("n_action_features", n_action_features, 1)
        self.n_items = whole_number("n_items", n_items, whole_number("n_actions", n_actions, 1))
        self.lifetime = whole_number("lifetime", lifetime, 1)
        self.item_noise = real_number("item_noise", item_noise, 0)
        require_cells(n_features + n_actions, 1000 * n_action_features, "a thousand observations")
        rng = np.random.default_rng([whole_number("problem_seed", problem_seed), 0])
        self.coefficients = rng.standard_normal((1 + n_features, n_action_features))
        spread = np.sqrt(2 * n_action_features * np.r_[1, [n_features] * n_features])
        self.coefficients /= spread[:, None]
        salts = rng.integers(2**63, size=n_action_features + 1).astype(np.uint64)
        self._offer_layout = layout = _CatalogueLayout(n_features, n_actions, salts)
        super().__init__(
            n_actions,
            len(layout.names),
            low=-_REACH,
            high=_REACH,
            noise=noise,
            feature_names=layout.names,
            problem_seed=problem_seed,
        )

    def sample_contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self._observations(np.zeros(n, dtype=np.int64), rng)

    def mean_rewards(self, contexts: np.ndarray, rounds: np.ndarray | None = None) -> np.ndarray:
        layout = self._offer_layout
        own = layout.traits(layout.items_in(contexts))
        # Not BLAS, whose rounding depends on how many rows it is given.
        tastes = np.einsum("np,pq->nq", contexts[:, : layout.context_width], self.coefficients[1:])
        liked = np.einsum("nq,nsq->ns", tastes + self.coefficients[0], own[..., 1:])
        return liked + self.item_noise * own[..., 0]

    def _observations(self, rounds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One item is drawn from each of `n_actions` equal parts of those on sale."""
        layout = self._offer_layout
        uniforms = rng.random((len(rounds), layout.context_width + self.n_actions))
        contexts, draws = np.hsplit(uniforms, [layout.context_width])
        edges = np.arange(self.n_actions + 1) * self.n_items // self.n_actions
        items = (rounds * self.n_items // self.lifetime)[:, None] + edges[:-1]
        items += (draws * np.diff(edges)).astype(np.int64)
        return layout.observations(
            _REACH * (2 * contexts - 1), items, layout.traits(items)[..., 1:]
        )

    def _draw_outcomes(
        self, rounds: np.ndarray, noise_rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        means = self.mean_rewards(contexts := self._observations(rounds, self.np_random))
        return contexts, means, self.sample_rewards(means, noise_rng)

    def _true_average(self, measure: Measure, rounds: RoundNumbers | None) -> float:
        """Over offers from what was on sale in those rounds."""
        asked = self._rounds_asked(rounds)
        count = min(_TRUTH_ROUNDS, _TRUTH_CELLS // self.n_features + 1)
        numbers = np.array([asked[(2 * i + 1) * len(asked) // (2 * count)] for i in range(count)])
        contexts = self._observations(numbers, np.random.default_rng([self.problem_seed, 1]))
        return float(measure(contexts, numbers).mean())


class _SituationLayout(OfferLayout):
    """An item is a row of the table, and `situations` has the items of each in their places."""

    def __init__(
        self,
        contexts: Columns,
        features: Columns,
        labels: Sequence[Label],
        actions: np.ndarray,
        situations: np.ndarray,
    ) -> None:
        named = labels if len(labels) <= _MOST_NAMED else ()
        places = situations.shape[1]
        super().__init__(Featurizer.fit(contexts), Featurizer.fit(features), named, places)
        require_cells(len(situations), len(self.names), "the table's observations")
        self._shared, self._own, self.situations = contexts, features, situations
        self._actions, self._action_labels = actions, tuple(labels)
        tables = (part for each in (contexts, features) for part in (each.matrix, each.categories))
        self._key = fingerprint(*tables, labels, actions, situations)

    def observations_of(self, items: np.ndarray) -> np.ndarray:
        rows = items.ravel()
        own = self._encoded(self._own[rows], self._actions[rows]).reshape(*items.shape, -1)
        contexts = self.contexts.transform(self._shared[items[:, 0]])
        return self.observations(contexts, items, own * (items >= 0)[..., None])

    def contexts_of(self, observations: np.ndarray) -> Columns:
        return self._shared[self.items_in(observations)[:, 0]]

    def fold(self, contexts: Contexts, offers: Candidates) -> tuple[np.ndarray, np.ndarray]:
        """The table has an order of its own for each of its situations, which is kept for those."""
        observations, columns = super().fold(contexts, offers)
        known, moves = _situations(self)
        found = np.array([known.get(_digest(each), _UNSEEN) for each in observations], dtype=int)
        refuse_rows(
            found == _AMBIGUOUS,
            lambda _: (
                "the env's table has this context and offer in several orders, so a model that "
                "goes by place has no one answer. Sort each situation's rows by action, and train "
                "it on that table"
            ),
        )
        if len(rows := np.flatnonzero(found >= 0)):
            observations[rows] = self.observations_of(self.situations[found[rows]])
            columns[rows] = np.take_along_axis(columns[rows], moves[found[rows]], axis=1)
        return observations, columns

    def _described(self, items: np.ndarray) -> tuple[Sequence[Label], Columns]:
        return [self._action_labels[a] for a in self._actions[items].tolist()], self._own[items]

    def _numbers(self, labels: Sequence[Label]) -> np.ndarray:
        return label_places(labels, self._action_labels)


@lru_cache(maxsize=4)  # not on the layout, whose contents name a Decider's policy
def _situations(layout: _SituationLayout) -> tuple[dict[bytes, int], np.ndarray]:
    """Each situation by its observation in label order, and where in that its own places went."""
    catalogue = Catalogue(layout._action_labels, layout._actions, layout._own)
    items = layout.situations
    contexts, offers = layout._shared[items[:, 0]], Candidates(catalogue, items)
    observations, columns = OfferLayout.fold(layout, contexts, offers)
    moves = np.argsort(np.where(columns < 0, items.shape[1], columns), axis=1, kind="stable")
    known: dict[bytes, int] = {}
    for situation, key in enumerate(map(_digest, observations)):
        first = known.setdefault(key, situation)
        if first not in (situation, _AMBIGUOUS) and (moves[first] != moves[situation]).any():
            known[key] = _AMBIGUOUS
    return known, moves


def _digest(observation: np.ndarray) -> bytes:
    """To a network's precision, and with -0.0 as 0.0."""
    return hashlib.blake2b((observation.astype(np.float32) + 0).tobytes(), digest_size=16).digest()


class OffersEnv(TabularEnv):
    """A table with a row for each situation and action on offer in it, with what that would pay.

    `data` is a file or a frame, and `round`, `action` and `payoff` name its columns. Any other
    column is a feature: of the context if it is alike within every situation, and else of the
    action. A `holdout` share of the situations is kept back, and the rest are served at random.
    """

    _offer_layout: _SituationLayout

    def __init__(
        self,
        data: PathLike | Contexts | None = None,
        *,
        round: str = "round",
        action: str = "action",
        payoff: str = "payoff",
        holdout: float = 0.25,
        noise: float = 0.0,
        problem_seed: int = 0,
    ) -> None:
        if data is None:
            raise ValueError("Offers-v0 needs `data`, a file or a frame with a row for each offer")
        table, situations = take_column(read_table(data, [round]), round, "round")
        table, actions = take_column(table, action, "action")
        table, payoffs = take_column(table, payoff, "payoff")
        self._payoffs = np.append(as_floats("the payoffs", payoffs), 0.0)
        refuse_rows(~np.isfinite(self._payoffs), lambda _: "a payoff is missing or infinite")
        situation = distinct_labels(situations, round)[1]
        items = padded(np.bincount(situation), np.argsort(situation, kind="stable"))
        labels, actions = distinct_labels(actions, action)
        twice = repeated_in_row(np.append(actions, NO_CANDIDATE)[items])
        for own, repeated in zip(items[twice >= 0], twice[twice >= 0], strict=True):
            raise ValueError(f"the {round} of row {own[0]} offers {labels[repeated]!r} twice")
        contexts, features = _shared_and_own(table, items[situation, 0])
        self._offer_layout = layout = _SituationLayout(contexts, features, labels, actions, items)
        observations = layout.observations_of(items)
        super().__init__(
            observations,
            items.shape[1],
            int(len(items) * real_number("holdout", holdout, 0, 1) + 0.5),
            noise=noise,
            feature_names=layout.names,
            problem_seed=problem_seed,
        )
        self._population = equally_likely(observations[self._served_rows])
        if self.holdout_rows:
            self._kept_back = equally_likely(observations[self._kept_rows])
        self._has_gaps = bool((items < 0).any())

    def sample_contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        served = self._population.contexts
        return served[rng.integers(len(served), size=n)]

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        """An empty place pays 0."""
        return self._payoffs[self._offer_layout.items_in(contexts)]

    def allowed_actions(self, contexts: np.ndarray) -> np.ndarray | None:
        return self._offer_layout.items_in(contexts) >= 0 if self._has_gaps else None


CatalogueVector, OffersVector = CatalogueEnv.vector, OffersEnv.vector


def _shared_and_own(table: Columns, firsts: np.ndarray) -> tuple[Columns, Columns]:
    """The columns that are alike in each row and the first of its situation, and the others."""
    ours, theirs = table.matrix, table.matrix[firsts]
    alike = ((ours == theirs) | (np.isnan(ours) & np.isnan(theirs))).all(axis=0)
    shared = [name for name, same in zip(table.names, alike, strict=True) if same]
    own = [name for name in table.names if name not in shared]
    return select_columns(shared, table), select_columns(own, table)
