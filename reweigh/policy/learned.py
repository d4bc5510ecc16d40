"""What `learn` returns: a featurizer, a scorer and a selector, with where they came from."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.documents import Document
from reweigh._support.labels import Label, listed, shown
from reweigh._support.validation import (
    as_mask,
    refuse_rows,
    require_cells,
    require_probabilities,
    rows_from,
)
from reweigh.data.amounts import Grid
from reweigh.data.candidates import Candidates, Catalogue, whole_catalogue
from reweigh.data.columns import Columns, Contexts
from reweigh.data.lineage import Lineage, learned_from
from reweigh.data.log import BanditLog, columns_of
from reweigh.data.offers import GivenCandidates, OfferNames, with_offers
from reweigh.data.places import offers_of
from reweigh.models.features import NumberFeature
from reweigh.models.featurizer import NewValues
from reweigh.models.pairs import PairFeaturizer, action_columns
from reweigh.policy.adapt import Chooser, KnowsOffers, adapt, offers_as_mask, refuse_unplayable
from reweigh.policy.amount_support import AmountSupport
from reweigh.policy.amounts import Amounts
from reweigh.policy.costs import ColumnCosts, NamedCosts
from reweigh.policy.ensemble import Ensemble
from reweigh.policy.policy import Policy
from reweigh.policy.scorers import Criteria, Scorer
from reweigh.policy.selectors import (
    AsStated,
    Budget,
    Greedy,
    Offered,
    Page,
    Ranker,
    Ranking,
    Scored,
    Softmax,
)
from reweigh.policy.support import Support
from reweigh.policy.tree import TreePolicy
from reweigh.protocols import PolicyLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS_AT_ONCE, _CELLS_AT_ONCE = 16_384, 1_000_000


@dataclass(eq=False, repr=False)
class LearnedPolicy(Policy, KnowsOffers):
    """What `learn` returns. Its constructor is not public.

    Attributes:
        rule: What the learner returned.
        action_labels: The actions' names.
        selection: What was chosen, and why: "chosen", "reason", "candidates" and "warnings".
        costs: What each action costs, by label, if `learn` was given costs: a number or a column.
    """

    rule: Scorer | PolicyLike
    featurizer: PairFeaturizer
    action_labels: tuple[Label, ...] = field()
    lineage: Lineage
    constraint: Budget | Page | None = None
    selection: Document = field(default_factory=dict)
    costs: NamedCosts = field(default_factory=dict)
    offer_names: OfferNames = field(default_factory=OfferNames)
    # The log's, if it reads the actions' features and those never changed. It is the default offer.
    catalogue: Catalogue | None = None
    raw_contexts: bool = False  # a finite class's member does its own encoding
    support: Support | AmountSupport | None = None
    amounts: Amounts | None = None
    offers_vary: bool = False  # whether its log's did, so that a service must send each round's

    @property
    def grid(self) -> Grid | None:
        """If it plays amounts, the places that its `probabilities` are about."""
        return self.amounts.grid if self.amounts else None

    @property
    def action_range(self) -> tuple[float, float] | None:
        """The lowest and the highest amount, if its actions are numbers."""
        return self.grid.ends if self.grid else None

    @property
    def learned_from(self) -> tuple[Lineage, ...]:
        """The log that `learn` was given, and then any that its rule had learned from before."""
        return self.lineage, *learned_from(self.rule)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The columns that the policy reads."""
        return self.featurizer.contexts.feature_names

    @property
    def action_feature_names(self) -> tuple[str, ...]:
        """The candidates' columns that it reads. If there are any, it can play new actions."""
        return () if self.featurizer.actions is None else self.featurizer.actions.feature_names

    @property
    def kinds(self) -> dict[str, str]:
        """What it takes each of its columns for, such as "number" or "text"."""
        return self.featurizer.contexts.kinds

    @property
    def action_kinds(self) -> dict[str, str]:
        """Likewise for the candidates' columns."""
        return {} if self.featurizer.actions is None else self.featurizer.actions.kinds

    @cached_property
    def weighed_costs(self) -> ColumnCosts:
        """The costs in columns that it reads. Any others were off the rewards that it learned."""
        parts = filter(None, (self.featurizer.contexts, self.featurizer.actions))
        read = {f.name for part in parts for f in part.features if isinstance(f, NumberFeature)}
        return ColumnCosts(self.costs, read)

    @property
    def by_label(self) -> bool:
        """Whether it can play only its `action_labels`."""
        return self.featurizer.actions is None

    @property
    def scorer(self) -> Scorer | None:
        """The rule, unless that is a user's own policy."""
        return self.rule if isinstance(self.rule, Scorer) and not self.raw_contexts else None

    @property
    def reward_scale(self) -> float | None:
        """The reward that a unit of its scores stands for, if they are from a model of rewards."""
        return self.rule.units[1] if isinstance(self.rule, Ensemble) and self.rule.units else None

    @property
    def is_stochastic(self) -> bool:
        """Whether a built-in rule's actions are drawn."""
        if self.budget:
            return self.budget.stochastic
        return self.amounts is not None or isinstance(self.selector, Softmax)

    @property
    def page(self) -> Page | None:
        return self.constraint if isinstance(self.constraint, Page) else None

    @property
    def budget(self) -> Budget | None:
        return self.constraint if isinstance(self.constraint, Budget) else None

    @property
    def tree(self) -> tuple[TreePolicy, PairFeaturizer] | None:
        """If it is a tree: that, and the names of its features and its actions."""
        if isinstance(self.rule, Criteria) and isinstance(self.rule.policy, TreePolicy):
            return self.rule.policy, self.rule.names(self.featurizer)
        return (self.rule, self.featurizer) if isinstance(self.rule, TreePolicy) else None

    @property
    def proven_optimal(self) -> bool | None:
        """For a tree, whether the search proved it the best of its depth."""
        return found[0].proven_optimal if (found := self.tree) else None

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
            candidates: As for `predict`. By default they are the policy's own actions.

        Returns:
            An (n, S) matrix, with a column for each action in the order that they were given.
        """
        offers = None
        if candidates is not None or not self.by_label:
            contexts, offers = self._given(contexts, candidates)
        columns = self._columns(contexts)
        described = self.described(offers, len(columns))
        require_probabilities(*described.shape)
        described = described.within(as_mask(mask, *described.shape))
        given = self._selected(columns, described)
        if offers is not None:
            refuse_unplayable(given.sum(axis=1) == 0, described)
        return given

    def plot(self) -> "Figure":
        """Draw a tree, in the log's feature and action names.

        Returns:
            A matplotlib figure.
        """
        if (found := self.tree) is None:
            raise ValueError("only a tree plots itself; reweigh.studies.plot_policy takes any")
        tree, names = found
        return tree.plot(names)

    def described(self, offers: Candidates | None, rounds: int) -> Candidates:
        """Offers that are only labels, or none at all, are from its own catalogue."""
        if offers is not None and (offers.names or not self.action_feature_names):
            return offers
        if (own := self._own_actions) is None:
            raise ValueError(
                "this policy chooses among each round's own candidates, by their "
                f"{listed(self.action_feature_names)}. Give them with candidates= (--candidates)"
            )
        if offers is None:
            return whole_catalogue(own, rounds)
        require_cells(len(offers), offers.shape[1], "the offers", "Ask about fewer rows at a time.")
        rows = offers.columns_in(own.labels)
        unknown = offers.mask & (rows < 0)
        refuse_rows(
            unknown.any(axis=1),
            lambda row: (
                f"{shown(offers.take([row]).actions[0, unknown[row].argmax()])} is on offer, but "
                "its features are not known. Give them with candidates= (--candidates)"
            ),
        )
        return Candidates(own, rows)

    def on_new_values(self, catalogue: Catalogue | None, subject: str = "policy") -> list[str]:
        """Warnings of candidates' categories that it does not know, where they are many."""
        if self.featurizer.actions is None or catalogue is None or not catalogue.features.names:
            return []
        features = action_columns(self.featurizer.actions, catalogue.features[:100_000])
        return NewValues(self.featurizer.actions).add(features).warnings(subject)

    def within(self, max_share: Mapping[Label, float], log: BanditLog) -> "LearnedPolicy":
        """With the prices that keep these actions to their shares of that log's rounds."""
        assert self.scorer is not None
        whole = self.offered(columns_of(log), offers_of(log))
        scores = np.concatenate(
            [each.scored().scores for _, each in self._blocks(whole.contexts, whole.offers)]
        )
        rounds = replace(whole, scorer=lambda _: Scored(scores))
        limits = np.array([*max_share.values()], dtype=float)
        budget = Budget.fit(rounds, tuple(max_share), limits, self.scorer.stochastic)
        return replace(self, constraint=budget)

    def offered(self, contexts: Contexts, offers: Candidates | None) -> Offered:
        columns = self._columns(contexts)
        return self._offered(columns, self.described(offers, len(columns)))

    @cached_property
    def selector(self) -> Greedy:
        if self.amounts and self.amounts.band:
            return self.amounts.band
        if self.scorer is None:
            return self.constraint or AsStated()
        return self.constraint or (Softmax() if self.scorer.stochastic else Greedy())

    @cached_property
    def _own_actions(self) -> Catalogue | None:
        return Catalogue.of(self.featurizer.known) if self.by_label else self.catalogue

    @cached_property
    def _users(self) -> Chooser:
        return adapt(self.rule)

    def _columns(self, contexts: Contexts) -> Columns:
        return self.featurizer.contexts.select(self.selector.select(contexts))

    def _offered(self, columns: Columns, offers: Candidates) -> Offered:
        wide = self.scorer is not None and self.scorer.reads_tokens
        return Offered(columns, offers, self._scored, self.featurizer, wide)

    def _scored(self, rounds: Offered) -> Scored:
        columns, offers = rounds.contexts, rounds.offers
        if self.support is not None:
            offers = self._supported(self.support.allowed(rounds.pairs().contexts), offers)
        if (scorer := self.scorer) is not None:
            pairs = rounds.pairs()
            scores, rewards = scorer.score(pairs.within(offers.mask) if self.support else pairs)
        else:
            scores, rewards = self._stated(columns, offers), None
        if self.weighed_costs.names:
            costs = self.weighed_costs.at_places(columns, offers)
            # Only a model of the rewards leaves them to the last. Other rules learned net of them.
            if self.reward_scale and rewards is not None:
                scores, rewards = scores - costs / self.reward_scale, rewards - costs
        mask = offers.restriction
        return Scored(scores if mask is None else np.where(mask, scores, -np.inf), rewards)

    def _supported(self, allowed: np.ndarray, offers: Candidates) -> Candidates:
        """A round must have an action, so an offer in which none has support stays whole."""
        places = offers.columns_in(self.action_labels)
        known = np.take_along_axis(allowed, places, axis=1) & (places >= 0)
        return offers.within(known | ~known.any(axis=1, keepdims=True))

    def _stated(self, columns: Columns, offers: Candidates) -> np.ndarray:
        """The probabilities of a user's own policy."""
        shown = columns if self.raw_contexts else self.featurizer.contexts.transform(columns)
        if not self.by_label:
            return self._users.ask_on_offer(shown, offers).probabilities
        known = self.featurizer.known
        places = offers.columns_in(known)
        given = self._users.by_label(shown, offers_as_mask(places, len(known)), known)
        return np.where(places >= 0, np.take_along_axis(given, places, axis=1), -np.inf)

    def _blocks(self, columns: Columns, offers: Candidates) -> Iterator[tuple[slice, Offered]]:
        widest = max(offers.shape[1], len(self.featurizer.known) * self.by_label)
        step = min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // widest + 1)
        for start in range(0, max(len(columns), 1), step):
            rows = slice(start, start + step)
            yield rows, self._offered(columns[rows], offers.take(rows))

    def _shares(self, contexts: Contexts, offers: Candidates) -> np.ndarray:
        columns = self._columns(contexts)
        return self._selected(columns, self.described(offers, len(columns)))

    def _selected(self, columns: Columns, offers: Candidates) -> np.ndarray:
        if len(columns) == 1:  # a live decision, for which the blocks would cost most
            return self.selector.probabilities(self._offered(columns, offers))
        given = np.empty(offers.shape)
        for rows, rounds in self._blocks(columns, offers):
            with rows_from(rows.start):
                given[rows] = self.selector.probabilities(rounds)
        return given

    def _ranking(
        self, contexts: Contexts, mask: ArrayLike | None, offers: Candidates | None
    ) -> tuple[np.ndarray, Ranker]:
        whole, rankers = self.offered(contexts, offers), []
        require_probabilities(*whole.offers.shape)
        offers = whole.offers.within(as_mask(mask, *whole.offers.shape))
        given = np.empty(offers.shape)
        for rows, rounds in self._blocks(whole.contexts, offers):
            with rows_from(rows.start):
                given[rows], ranker = self.selector.ranking(rounds)
            rankers.append((rows, ranker))
        refuse_unplayable(given.sum(axis=1) == 0, offers)

        def rank(drawn: np.ndarray, count: int) -> Ranking:
            parts = (ranker(drawn[rows], count) for rows, ranker in rankers)
            return Ranking(*map(np.concatenate, zip(*parts, strict=True)))

        return given, rank

    def _uniforms(self, contexts: Contexts) -> np.ndarray | None:
        if not (self.amounts and self.amounts.hashed):
            return None
        return self.amounts.uniforms(self.featurizer.contexts.transform(contexts))

    def _given(
        self, contexts: Contexts, candidates: GivenCandidates | None
    ) -> tuple[Contexts, Candidates | None]:
        known = self.offer_names, self.catalogue, self.action_labels
        return with_offers(contexts, candidates, *known)

    def _with_offers(
        self, contexts: Contexts, candidates: GivenCandidates | None
    ) -> tuple[Contexts, Candidates | None]:
        contexts, given = self._given(contexts, candidates)
        columns = self._columns(contexts)
        offers = given if self.by_label else self.described(given, len(columns))
        if len(columns) > 1:
            found = NewValues(self.featurizer.contexts).add(columns).warnings()
            if given and offers:
                found += self.on_new_values(offers.catalogue)
            for warning in found:
                warnings.warn(warning, stacklevel=3)
        return columns, offers

    def __str__(self) -> str:
        rule = str(self.rule) if self.scorer is None else self.scorer.describe(self.featurizer)
        kept = ["but only where the log has support for the action"] * bool(self.support)
        drawn = [self.amounts.describe()] if self.amounts else []
        return "\n".join([rule, *self.selector.describe(), *kept, *drawn])

    def __repr__(self) -> str:
        actions = f"amounts {self.grid}" if self.grid else f"{len(self.action_labels)} actions"
        return (
            f"Policy({self.selection.get('chosen', type(self.rule).__name__)}, "
            f"{actions}, {len(self.feature_names)} features, "
            f"learned from rounds {self.lineage.start}:{self.lineage.stop})"
        )

    def _repr_html_(self) -> str:
        reason = escape(str(self.selection.get("reason", "")))
        return f"<p>{escape(repr(self))}</p><pre>{escape(str(self))}</pre><p>{reason}</p>"
