import os
from collections.abc import Sequence
from functools import cached_property
from typing import cast

import numpy as np

from reweigh._support.files import PathLike
from reweigh._support.labels import Label
from reweigh._support.validation import as_floats, real_number, refuse_rows, require_cells
from reweigh.data.candidates import Candidates, Catalogue, padded, repeated_in_row
from reweigh.data.columns import Columns, Contexts, as_columns, select_columns
from reweigh.envs._bandit_env import drawn_in_bulk
from reweigh.envs._on_offer import OfferEnv
from reweigh.envs._payoffs import distinct_labels, take_column
from reweigh.envs._truth import Population, equally_likely
from reweigh.models.featurizer import Featurizer
from reweigh.protocols import PolicyLike, Sb3Model

_MOST_NAMED = 50  # with no more actions than these, an observation also says which each is


@drawn_in_bulk
class OffersEnv(OfferEnv):
    """A table with a row for each situation and action on offer in it, with what that would pay.

    `data` is a file or a frame, and `round`, `action` and `payoff` name its columns. Any other
    column is a feature: of the context if it is alike within every situation, and else of the
    action. A `holdout` share of the situations is kept back, and the rest are served at random.
    """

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
        if isinstance(data, str | os.PathLike):
            from reweigh.io.ingest.typed_table import read_columns  # it loads DuckDB

            data = read_columns(data, text_if_present=[round])
        table, situations = take_column(as_columns(cast(Contexts, data)), round, "round")
        table, actions = take_column(table, action, "action")
        table, payoffs = take_column(table, payoff, "payoff")
        self._payoffs = np.append(as_floats("the payoffs", payoffs), 0.0)
        refuse_rows(~np.isfinite(self._payoffs), lambda _: "a payoff is missing or infinite")
        situation = distinct_labels(situations, round)[1]
        items = padded(np.bincount(situation), np.argsort(situation, kind="stable"))
        self._whole = self._split(table, items[situation, 0], *distinct_labels(actions, action))
        twice = repeated_in_row(Candidates(self._whole, items).columns_in(self._whole.labels))
        for own, repeated in zip(items[twice >= 0], twice[twice >= 0], strict=True):
            raise ValueError(
                f"the {round} of row {own[0]} offers {self._whole.labels[repeated]!r} twice"
            )
        observations, names = self._observations(items)
        kept_back = int(len(items) * real_number("holdout", holdout, 0, 1) + 0.5)
        if kept_back >= len(items):
            raise ValueError(
                f"holdout={holdout} leaves none of the {len(items)} situations to serve"
            )
        low, high = observations.min(axis=0), observations.max(axis=0)
        super().__init__(
            items.shape[1],
            len(names),
            low=low,
            high=np.where(high > low, high, np.nextafter(low + 1, np.inf)),
            noise=noise,
            feature_names=names,
            problem_seed=problem_seed,
        )
        order = np.random.default_rng([problem_seed, 0]).permutation(len(items))
        self._served, self._kept_back = (
            observations[order[kept_back:]],
            observations[order[:kept_back]],
        )
        self.holdout_rows, self._has_gaps = kept_back, bool((items < 0).any())

    def sample_contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self._served[rng.integers(len(self._served), size=n)]

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        """An empty place pays 0."""
        return self._payoffs[self.items_in(contexts)]

    def allowed_actions(self, contexts: np.ndarray) -> np.ndarray | None:
        return self.items_in(contexts) >= 0 if self._has_gaps else None

    def holdout_value(self, policy: PolicyLike | Sb3Model | str) -> float:
        """The policy's mean payoff in the situations that are never served."""
        if not self.holdout_rows:
            raise ValueError("no situations were kept back: make the env with a holdout above 0")
        return self._value_on(equally_likely(self._kept_back), policy)

    @cached_property
    def _population(self) -> Population:
        return equally_likely(self._served)

    def _split(
        self, table: Columns, firsts: np.ndarray, labels: list[Label], actions: np.ndarray
    ) -> Catalogue:
        """Set the contexts apart, which are alike in each row and the first of its situation."""
        ours, theirs = table.matrix, table.matrix[firsts]
        alike = ((ours == theirs) | (np.isnan(ours) & np.isnan(theirs))).all(axis=0)
        self._shared, own = (
            select_columns(
                [name for name, a in zip(table.names, alike, strict=True) if a == side], table
            )
            for side in (True, False)
        )
        return Catalogue(tuple(labels), actions, own)

    def _observations(self, items: np.ndarray) -> tuple[np.ndarray, list[str]]:
        whole, shared = self._whole, Featurizer.fit(self._shared)
        encoder = Featurizer.fit(whole.features)
        named = whole.labels if len(whole.labels) <= _MOST_NAMED else ()
        own = [*encoder.names, *(f"action={label}" for label in named)]
        width = len(shared.names) + items.shape[1] * len(own)
        require_cells(len(items), width, "the table's observations")
        features = np.hstack(
            [encoder.transform(whole.features), whole.actions[:, None] == np.arange(len(named))]
        )
        contexts = shared.transform(self._shared[items[:, 0]])
        self._context_width = contexts.shape[1]
        folded = self._folded(contexts, items, features[items] * (items >= 0)[..., None])
        return folded, self._names(shared.names, own, items.shape[1])

    def contexts_of(self, observations: np.ndarray) -> Columns:
        return self._shared[self.items_in(observations)[:, 0]]

    def _described(self, items: np.ndarray) -> tuple[Sequence[Label], Columns]:
        whole = self._whole
        return [whole.labels[a] for a in whole.actions[items].tolist()], whole.features[items]


make_vector = OffersEnv.vector
