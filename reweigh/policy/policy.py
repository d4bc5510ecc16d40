"""Policies: fixed maps from a context to a distribution over actions."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.files import PathLike
from reweigh._support.labels import Label, label_array
from reweigh._support.sampling import draw_actions, spawn_streams
from reweigh._support.strict_json import Document
from reweigh._support.validation import (
    as_distributions,
    as_floats,
    as_mask,
    refuse_rows,
    require_cells,
    require_probabilities,
    rows_from,
    whole_number,
)
from reweigh.data.candidates import Candidates, Catalogue
from reweigh.data.columns import Columns, Contexts, as_contexts, select_columns
from reweigh.data.lineage import Lineage, learned_from
from reweigh.data.log import MAX_ACTIONS
from reweigh.data.offers import GivenCandidates, OfferNames, with_offers
from reweigh.models.featurizer import Featurizer, NewValues
from reweigh.policy.adapt import adapt
from reweigh.policy.ranking import Judged, Ranking, Slots, best_first, rank
from reweigh.protocols import PolicyLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS_AT_ONCE, _CELLS_AT_ONCE = 16_384, 1_000_000


class Policy(ABC):
    """A fixed rule for choosing actions. A subclass writes `probabilities`."""

    action_labels: tuple[Label, ...] | None = None
    """What each column of `probabilities` stands for. With None, columns go by position."""

    @abstractmethod
    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        """Say what the policy does.

        Args:
            contexts: A frame or a dict, read by column name, or an array, read by position.
            mask: Which actions each row allows, with shape (n, K) or (K,).

        Returns:
            An (n, K) matrix whose rows are distributions over the allowed actions.
        """

    def predict(
        self,
        contexts: Contexts,
        mask: ArrayLike | None = None,
        *,
        seed: int | None = None,
        candidates: GivenCandidates | None = None,
        top: int | None = None,
        values: bool = False,
    ) -> Any:
        """Choose actions, by drawing from `probabilities`.

        Args:
            contexts: As for `probabilities`.
            mask: As for `probabilities`.
            seed: The seed of the draws, which a stochastic policy needs.
            candidates: The actions on offer, which may be new: a table of `action` and its
                features, a list of labels, or such a list for each row. A table that has the
                rounds' id column, as `contexts` then must, holds each round's own offer.
            top: Give so many actions a row, the best first, and None where there are no more.
                For a policy that fills slots, they are the first slots in order.
            values: Also give each action's expected reward, net of any costs. It is NaN for a
                policy that has no model of the reward.

        Returns:
            An action label for each context, or with `top` a row of them. With `values`, a pair:
            those labels, and the rewards in the same shape.
        """
        contexts, offers = self._with_offers(contexts, candidates)
        draw = None if seed is None else spawn_streams(seed)[1]
        count = 1 if top is None else as_top(top)
        picks = pick(self, contexts, mask, offers, draw, count, values)
        found = [each[:, 0] if top is None else each for each in (picks.actions, picks.values)]
        return tuple(found) if values else found[0]

    def _with_offers(
        self, contexts: Contexts, candidates: GivenCandidates | None
    ) -> tuple[Contexts, Candidates | None]:
        return with_offers(contexts, candidates, OfferNames())

    def _ranking(
        self, contexts: Contexts, allowed: np.ndarray, offers: Candidates | None, count: int
    ) -> Ranking | None:
        """What it knows beyond its probabilities."""
        return None

    def save(self, path: PathLike) -> None:
        """Write the policy as arrays and JSON, which `reweigh.load_policy` opens.

        Args:
            path: The file, by custom ending in `.rwp`.
        """
        from reweigh.io.stored.policy_file import write_policy

        write_policy(self, path)


class Rule(Policy):
    """What a built-in learner returns: it plays the allowed action that it prefers most."""

    feature_names: tuple[str, ...] | None = None
    """The columns of the frame that it was fitted on; None if that was an array."""

    @abstractmethod
    def preferences(self, features: np.ndarray) -> np.ndarray:
        """An (n, K) matrix for encoded features; higher is better."""

    def expected_rewards(self, features: np.ndarray) -> np.ndarray | None:
        """In the same shape, net of costs, if the rule has a model of them."""
        return None

    @abstractmethod
    def _state(self) -> Document:
        """JSON values, arrays and other rules, nested at will."""

    @classmethod
    @abstractmethod
    def _from_state(cls, state: Document) -> Self: ...

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        preferences = self.preferences(self._features(contexts))
        return best_allowed(preferences, as_mask(mask, *preferences.shape))

    def _features(self, contexts: Contexts) -> np.ndarray:
        if self.feature_names is not None:
            contexts = select_columns(self.feature_names, contexts)
        return as_features(contexts)

    def _named_after(self, contexts: Contexts) -> Self:
        table = as_contexts(contexts)
        self.feature_names = table.names if isinstance(table, Columns) else None
        return self

    def describe(self, encoder: Featurizer, labels: Sequence[Label]) -> str:
        """The rule in the user's feature and action names."""
        return type(self).__name__


class LearnedPolicy(Policy):
    """What `learn` returns: a rule, with what it needs to be served and judged.

    Its constructor is not public.

    Attributes:
        rule: What the learner returned.
        action_labels: The actions' names.
        action_feature_names: The candidates' columns that it reads. If there are any, it can play
            new actions, and `probabilities` also takes `candidates` as `predict` does.
        selection: What was chosen, and why: "chosen", "reason", "candidates" and "warnings".
        costs: What each action costs, by label, if `learn` was given costs.
    """

    action_labels: tuple[Label, ...]
    action_feature_names: tuple[str, ...] = ()
    _catalogue: Catalogue | None = None

    def __init__(
        self,
        rule: PolicyLike,
        *,
        encoder: Featurizer,
        action_labels: Sequence[Label],
        lineage: Lineage,
        selection: Document | None = None,
        raw_contexts: bool = False,
        costs: Mapping[Label, float] | None = None,
        names: OfferNames | None = None,
        slots: Slots | None = None,
    ) -> None:
        self.rule = rule
        self.action_labels = tuple(action_labels)
        self.selection = dict(selection or {})
        self._encoder = encoder
        self._lineage = lineage
        self.costs = dict(costs or {})
        self._raw_contexts = raw_contexts  # a finite class's member does its own encoding
        self._names, self._slots = names or OfferNames(), slots

    @property
    def learned_from(self) -> tuple[Lineage, ...]:
        """The log that `learn` was given, and then any that its rule had learned from before."""
        return self._lineage, *learned_from(self.rule)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The columns that the policy reads."""
        return self._encoder.feature_names

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        columns = self._columns(contexts)
        require_probabilities(len(columns), len(self.action_labels))
        allowed = as_mask(mask, len(columns), len(self.action_labels))
        if self._slots is not None:
            everything = np.ones((len(columns), len(self.action_labels)), dtype=bool)
            return self._greedy(columns, everything if allowed is None else allowed, None)
        given = np.empty((len(columns), len(self.action_labels)))
        for start in range(0, len(columns), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            with rows_from(start):
                part = (
                    columns[rows] if self._raw_contexts else self._encoder.transform(columns[rows])
                )
                own = None if allowed is None else allowed[rows]
                given[rows] = adapt(self.rule).by_label(part, own, self.action_labels)
        return given

    def _with_offers(
        self, contexts: Contexts, candidates: GivenCandidates | None
    ) -> tuple[Contexts, Candidates | None]:
        contexts, offers = with_offers(contexts, candidates, self._names, self._catalogue)
        columns = self._columns(contexts)
        for warning in NewValues(self._encoder).add(columns).warnings() if len(columns) > 1 else ():
            warnings.warn(warning, stacklevel=3)
        return columns, offers

    def _columns(self, contexts: Contexts) -> Columns:
        return self._encoder.select(
            contexts if self._slots is None else self._slots.filled(contexts)
        )

    def _judged(self, columns: Columns, offers: Candidates | None) -> Judged:
        """How much the rule likes each action, or each place of the offers, and what it expects."""
        if isinstance(self.rule, Rule):
            features = self._encoder.transform(columns)
            found = self.rule.preferences(features), self.rule.expected_rewards(features)
        else:
            shown = columns if self._raw_contexts else self._encoder.transform(columns)
            found = adapt(self.rule).by_label(shown, None, self.action_labels), None
        if offers is None:
            return found
        own = offers.columns_in(self.action_labels)
        liked, paid = (m if m is None else np.take_along_axis(m, own, axis=1) for m in found)
        return np.where(own >= 0, cast(np.ndarray, liked), -np.inf), paid

    def _greedy(
        self, columns: Columns, allowed: np.ndarray, offers: Candidates | None
    ) -> np.ndarray:
        """One-hot rows for the best allowed action, or for the one that falls to the row's slot."""
        places = self._ranking(columns, allowed, offers, 1).places
        return 1.0 * (places == np.arange(allowed.shape[1]))

    def _ranking(
        self, contexts: Contexts, allowed: np.ndarray, offers: Candidates | None, count: int
    ) -> Ranking:
        columns, parts = self._columns(contexts), []
        step = min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // allowed.shape[1] + 1)
        for start in range(0, max(len(columns), 1), step):
            rows = slice(start, start + step)
            judge = partial(self._judged, offers=offers and offers.take(rows))
            with rows_from(start):
                parts.append(rank(judge, columns[rows], allowed[rows], self._slots, count))
        places, paid, _ = zip(*parts, strict=True)
        return Ranking(np.concatenate(places), np.concatenate(paid), self._slots is not None)

    @property
    def proven_optimal(self) -> bool | None:
        """For a tree, whether the search proved it the best of its depth."""
        return getattr(self.rule, "proven_optimal", None)

    def plot(self) -> "Figure":
        """Draw a tree, in the log's feature and action names.

        Returns:
            A matplotlib figure.
        """
        if not hasattr(self.rule, "plot"):
            raise ValueError("only a tree plots itself; reweigh.studies.plot_policy takes any")
        return self.rule.plot(self._encoder, self.action_labels)

    def __str__(self) -> str:
        if isinstance(self.rule, Rule):
            return self.rule.describe(self._encoder, self.action_labels)
        return str(self.rule)

    def __repr__(self) -> str:
        return (
            f"Policy({self.selection.get('chosen', type(self.rule).__name__)}, "
            f"{len(self.action_labels)} actions, {len(self.feature_names)} features, "
            f"learned from rounds {self._lineage.start}:{self._lineage.stop})"
        )

    def _repr_html_(self) -> str:
        reason = escape(str(self.selection.get("reason", "")))
        return f"<p>{escape(repr(self))}</p><pre>{escape(str(self))}</pre><p>{reason}</p>"


class Picks(NamedTuple):
    actions: np.ndarray  # labels, with a column for each rank
    values: np.ndarray
    probabilities: np.ndarray


def as_top(top: object) -> int:
    if (count := whole_number("top", top, 1)) > MAX_ACTIONS:
        raise ValueError(f"top is {count:,}, past the limit of {MAX_ACTIONS:,} actions")
    return count


def pick(
    policy: PolicyLike,
    contexts: Contexts,
    mask: ArrayLike | None,
    offers: Candidates | None,
    draw: np.random.Generator | None,
    count: int = 1,
    with_values: bool = False,
) -> Picks:
    """The action that a policy plays, and after it those that it likes next best."""
    if offers is None:
        given = np.asarray(adapt(policy).stated(contexts, mask))
        allowed = as_mask(mask, *given.shape)
        as_distributions("the policy", given, len(given), given.shape[1], allowed)
    else:
        require_probabilities(*offers.shape)
        offers = offers.within(as_mask(mask, *offers.shape))
        given = adapt(policy).on_offer(as_contexts(contexts), offers)
        allowed = offers.mask
    if draw is not None:
        first = draw_actions(given, draw.random(len(given)))
    elif (np.count_nonzero(given, axis=1) == 1).all():
        first = given.argmax(axis=1)
    else:
        raise ValueError("this policy is stochastic, so drawing its actions needs a seed (--seed)")
    require_cells(len(first), count, "the top actions", "Ask for fewer.")
    places, values = first[:, None], np.full((len(first), count), np.nan)
    if count > 1 or with_values:
        allowed = np.ones(given.shape, dtype=bool) if allowed is None else allowed
        asked = contexts, allowed, offers, count
        own = policy._ranking(*asked) if isinstance(policy, Policy) else None
        if own is None:
            own = Ranking(best_first(np.where(given > 0, given, -np.inf), count), values, False)
        elif not own.fills_slots and (own.places[:, 0] != first).any():
            own = cast(Ranking, cast(Policy, policy)._ranking(*asked[:3], given.shape[1]))
        places, values = own.places, own.values
        if not own.fills_slots:
            places, values = own.led_by(first, count)
    if offers is not None:
        rows = np.take_along_axis(offers.rows, places, axis=1)
        actions = offers.catalogue.named[offers.catalogue.actions[rows]]
    elif (labels := getattr(policy, "action_labels", None)) is not None:
        actions = label_array(tuple(labels))[places]
    else:
        actions = places
    return Picks(
        np.where(places < 0, np.array(None), actions) if (places < 0).any() else actions,
        values,
        given,
    )


def sees_candidates(chooser: object) -> bool:
    """A learned policy is from a log that has them, even if it goes by label."""
    return adapt(chooser).takes_candidates or isinstance(chooser, LearnedPolicy)


def offer_names_of(policy: object) -> OfferNames:
    return policy._names if isinstance(policy, LearnedPolicy) else OfferNames()


def slots_of(policy: object) -> Slots | None:
    return policy._slots if isinstance(policy, LearnedPolicy) else None


def encoder_of(policy: LearnedPolicy) -> Featurizer:
    return policy._encoder


def with_rule(policy: LearnedPolicy, rule: PolicyLike) -> LearnedPolicy:
    changed = copy(policy)
    changed.rule = rule
    return changed


def takes_raw_contexts(policy: LearnedPolicy) -> bool:
    """Whether its rule is given the named columns, and not the encoded ones."""
    return policy._raw_contexts


def as_features(contexts: Contexts) -> np.ndarray:
    """Contexts that a learner or a rule is given directly, as a finite matrix."""
    features = as_floats("contexts", contexts)
    if features.ndim != 2:
        raise ValueError(f"contexts must have shape (rounds, features), not {features.shape}")
    if not np.isfinite(features).all():
        refuse_rows(
            ~np.isfinite(features).all(axis=1),
            lambda _: "a context is missing or infinite; `learn` encodes missing values",
        )
    return features


def best_allowed(preferences: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    """One-hot rows for each row's most preferred allowed action; ties go to the lowest index."""
    if allowed is not None:
        lowest = np.finfo(np.float64).min
        preferences = np.where(allowed, np.maximum(preferences, lowest), -np.inf)
    chosen = np.zeros(preferences.shape)
    chosen[np.arange(len(chosen)), preferences.argmax(axis=1)] = 1
    return chosen
