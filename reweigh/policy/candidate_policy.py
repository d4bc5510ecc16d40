"""A learned policy that goes by the actions' features, and so can play a new action."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.labels import Label, listed, shown
from reweigh._support.strict_json import Document
from reweigh._support.validation import (
    as_mask,
    refuse_rows,
    require_cells,
    require_probabilities,
    rows_named,
)
from reweigh.data.candidates import Candidates, Catalogue, whole_catalogue
from reweigh.data.columns import Columns, Contexts
from reweigh.data.lineage import Lineage
from reweigh.data.offers import GivenCandidates, OfferNames, with_offers
from reweigh.models.featurizer import Featurizer, NewValues
from reweigh.models.pairs import Pairs, used_rows
from reweigh.policy.policy import LearnedPolicy
from reweigh.policy.ranking import Judged, Slots


class CandidateRule(ABC):
    """What a learner returns for actions with features: it judges each pair by one model."""

    stochastic = False
    """Whether the policy draws from the softmax of what `judge` says."""

    @abstractmethod
    def judge(self, pairs: Pairs) -> Judged:
        """For each round and place. What it says of an empty place is not used."""

    @abstractmethod
    def describe(self, contexts: Sequence[str], features: Sequence[str]) -> str:
        """The rule, given the names of the pairs' columns."""

    @abstractmethod
    def _state(self) -> Document: ...

    @classmethod
    @abstractmethod
    def _from_state(cls, state: Document) -> Self: ...


class ActionEncoder:
    """Candidates as numbers. `recurring` are the actions that are also known by name."""

    def __init__(self, features: Featurizer, recurring: Sequence[Label]) -> None:
        self.features, self.recurring = features, tuple(recurring)

    def pairs(self, contexts: np.ndarray, candidates: Candidates) -> Pairs:
        used, rows = used_rows(candidates)
        catalogue = candidates.catalogue
        with rows_named(lambda row: catalogue.place(used[row])):
            features = self.features.transform(self.select(catalogue.features[used]))
        return Pairs(contexts, features, rows, catalogue.among(self.recurring)[used])

    def select(self, features: Columns) -> Columns:
        try:
            return self.features.select(features)
        except ValueError as error:
            raise ValueError(str(error).replace("the contexts", "the candidates")) from None


class CandidatePolicy(LearnedPolicy):
    """What `learn` returns for actions that have features. Its constructor is not public.

    If no action's features changed in the log, it keeps that catalogue, and chooses from it where
    it is given no candidates.
    """

    def __init__(
        self,
        rule: CandidateRule,
        *,
        encoder: Featurizer,
        actions: ActionEncoder,
        catalogue: Catalogue | None,
        action_labels: Sequence[Label],
        lineage: Lineage,
        selection: Document,
        costs: Mapping[Label, float],
        names: OfferNames,
        slots: Slots | None,
    ) -> None:
        super().__init__(
            rule,  # type: ignore[arg-type]
            encoder=encoder,
            action_labels=action_labels,
            lineage=lineage,
            selection=selection,
            costs=costs,
            names=names,
            slots=slots,
        )
        self._rule, self._actions, self._catalogue = rule, actions, catalogue
        self._costly, self._costs = tuple(costs), np.array([*costs.values(), 0.0])
        self.action_feature_names = actions.features.feature_names

    def probabilities(
        self,
        contexts: Contexts,
        mask: ArrayLike | None = None,
        candidates: GivenCandidates | None = None,
    ) -> np.ndarray:
        """Say what the policy does.

        Args:
            contexts: A frame or a dict, read by column name, or an array, read by position.
            mask: Which places each row allows, with shape (n, S) or (S,).
            candidates: As for `predict`. By default they are the policy's own catalogue.

        Returns:
            An (n, S) matrix, with a column for each candidate in the order that they were given.
        """
        contexts, offers = with_offers(contexts, candidates, self._names, self._catalogue)
        columns = self._columns(contexts)
        offers = self.described(offers, len(columns))
        require_probabilities(*offers.shape)
        offers = offers.within(as_mask(mask, *offers.shape))
        if not self._rule.stochastic:
            return self._greedy(columns, offers.mask, offers)
        liked = np.where(offers.mask, self._judged(columns, offers)[0], -np.inf)
        odds = np.exp(liked - liked.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def __str__(self) -> str:
        return self._rule.describe(self._encoder.names, self._actions.features.names)

    def _with_offers(
        self, contexts: Contexts, candidates: GivenCandidates | None
    ) -> tuple[Contexts, Candidates]:
        columns, given = super()._with_offers(contexts, candidates)
        offers = self.described(given, len(self._columns(columns)))
        if given is not None and len(offers) > 1:
            for warning in self.on_new_values(offers.catalogue):
                warnings.warn(warning, stacklevel=3)
        return columns, offers

    def on_new_values(self, catalogue: Catalogue, subject: str = "policy") -> list[str]:
        """Warnings of candidates' categories that it does not know, where they are many."""
        if not catalogue.features.names:
            return []
        features = self._actions.select(catalogue.features[:100_000])
        return NewValues(self._actions.features).add(features).warnings(subject)

    def described(self, offers: Candidates | None, rounds: int) -> Candidates:
        """Offers that are only labels, or none at all, are from its own catalogue."""
        if offers is not None and (offers.names or not self.action_feature_names):
            return offers
        if self._catalogue is None:
            raise ValueError(
                "this policy chooses among each round's own candidates, by their "
                f"{listed(self.action_feature_names)}. Give them with candidates= (--candidates)"
            )
        if offers is None:
            return whole_catalogue(self._catalogue, rounds)
        require_cells(len(offers), offers.shape[1], "the offers", "Ask about fewer rows at a time.")
        rows = offers.columns_in(self._catalogue.labels)
        unknown = offers.mask & (rows < 0)
        refuse_rows(
            unknown.any(axis=1),
            lambda row: (
                f"{shown(offers.take([row]).actions[0, unknown[row].argmax()])} is on offer, but "
                "its features are not known. Give them with candidates= (--candidates)"
            ),
        )
        return Candidates(self._catalogue, rows)

    def _judged(self, columns: Columns, offers: Candidates | None) -> Judged:
        assert offers is not None
        liked, paid = self._rule.judge(
            self._actions.pairs(self._encoder.transform(columns), offers)
        )
        if paid is None or not self._costly:  # a rule without a model was fitted net of the costs
            return liked, paid
        costs = self._costs[offers.columns_in(self._costly)]
        return liked - costs, paid - costs


def action_encoder_of(policy: CandidatePolicy) -> ActionEncoder:
    return policy._actions


def catalogue_of(policy: object) -> Catalogue | None:
    return policy._catalogue if isinstance(policy, LearnedPolicy) else None
