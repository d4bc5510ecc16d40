"""Scorers: what the built-in learners return. Each is a few plain operations on arrays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.documents import Document
from reweigh._support.labels import Label
from reweigh._support.validation import as_floats, as_mask, refuse_rows
from reweigh.data.columns import Columns, Contexts, as_contexts, default_names, select_columns
from reweigh.models.features import NumberFeature
from reweigh.models.featurizer import Featurizer
from reweigh.models.pairs import PairFeaturizer, Pairs
from reweigh.policy.adapt import adapt, class_support
from reweigh.policy.policy import Policy
from reweigh.policy.selectors import Scored, best_allowed, softmax
from reweigh.protocols import PolicyLike

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

_TERMS_SHOWN, _LINES_SHOWN = 6, 30


@dataclass(eq=False, repr=False)
class Scorer(ABC):
    """Says how good each place of each offer is. A selector then makes the choice."""

    kind: ClassVar[str]
    """Its name in a policy file."""

    stochastic = False
    """Whether its scores are the logits of a softmax to draw from."""

    @property
    def reads_tokens(self) -> bool:
        """Whether it needs the wide part of the features."""
        return False

    @abstractmethod
    def score(self, pairs: Pairs) -> Scored:
        """What it says of an empty place is not used."""

    @abstractmethod
    def describe(self, featurizer: PairFeaturizer) -> str:
        """In the user's names for the features and the actions."""

    def state(self) -> Document:
        """JSON values, arrays and other scorers, nested at will. By default they are its fields."""
        return {each.name: vars(self)[each.name] for each in fields(self)}

    @classmethod
    def from_state(cls, state: Document) -> Self:
        return cls(**state)

    def play(self, pairs: Pairs) -> np.ndarray:
        """The chance of each place, with no budget and no page."""
        scores, mask = self.score(pairs).scores, pairs.mask
        if self.stochastic:
            return softmax(np.where(mask, scores, -np.inf))
        return best_allowed(scores, None if mask.all() else mask)


class Rule(Scorer, Policy):
    """A scorer that is a policy by itself, on the matrix and the fixed actions of a bare `fit`."""

    feature_names: tuple[str, ...] | None = None
    """The columns of the frame that it was fitted on; None if that was an array."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The numbers of features and of actions."""

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        named = self.feature_names
        features = as_features(contexts if named is None else select_columns(named, contexts))
        width, n_actions = self.shape
        if features.shape[1] != width:
            raise ValueError(
                f"the policy takes {width} features a row, but the contexts have shape "
                f"{features.shape}"
            )
        return self.play(Pairs.fixed(features, n_actions, as_mask(mask, len(features), n_actions)))

    def named_after(self, contexts: Contexts) -> Self:
        table = as_contexts(contexts)
        self.feature_names = table.names if isinstance(table, Columns) else None
        return self

    def plain_names(self) -> PairFeaturizer:
        names = self.feature_names or default_names(self.shape[0])
        return PairFeaturizer(Featurizer([*map(NumberFeature, names)]), range(self.shape[1]))

    def __str__(self) -> str:
        return self.describe(self.plain_names())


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


@dataclass(eq=False, repr=False)
class LinearPolicy(Rule):
    """Linear in the context: `contexts @ weights + intercepts` has a column for each action.

    For candidates it has a column for each of their features, which it multiplies, and then one
    for each of the commonest actions. Their features in `context_like` count as context.
    """

    kind = "linear"

    weights: np.ndarray
    intercepts: np.ndarray
    stochastic: bool = field()
    spreads: np.ndarray  # of the context's columns, by which the terms are ordered when shown
    context_like: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=int))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weights), len(self.intercepts)

    def score(self, pairs: Pairs) -> Scored:
        if pairs.by_label:
            return Scored(pairs.to_places(pairs.contexts @ self.weights + self.intercepts, -np.inf))
        wide = pairs.widened(self.context_like, len(self.intercepts) - pairs.features.shape[1])
        return Scored(wide.products(wide.contexts @ self.weights + self.intercepts))

    def describe(self, featurizer: PairFeaturizer) -> str:
        own = () if featurizer.actions is None else featurizer.actions.names
        names = [*featurizer.contexts.names, *(own[j] for j in self.context_like)]
        heads = [*(f"each unit of {name}" for name in own), *featurizer.known]
        lines = []
        for head, intercept, weights in zip(heads, self.intercepts, self.weights.T, strict=False):
            terms = _sum(weights, _largest_first(weights, self.spreads), names)
            if terms or intercept or not own:
                lines.append(f"  {head}: {intercept:.3g}{terms}")
        if len(lines) > _LINES_SHOWN:
            lines[_LINES_SHOWN:] = [f"  and {len(lines) - _LINES_SHOWN:,} more actions"]
        verb = "Draw from the softmax" if self.stochastic else "Play the action with the highest"
        return "\n".join([f"{verb} {'sum ' * bool(own)}of these:", *lines])

    @classmethod
    def from_state(cls, state: Document) -> Self:
        rule = cls(**state)
        shape = rule.spreads.shape + rule.intercepts.shape
        if rule.weights.shape != shape or not np.isfinite(rule.weights).all():
            raise ValueError("the linear policy's weights are not finite, or have the wrong shape")
        return rule


def _largest_first(weights: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """The columns that have a weight, by how much they move the sum."""
    order = np.argsort(-np.abs(weights) * spreads, kind="stable")
    return order[weights[order] != 0]


def _sum(weights: np.ndarray, order: np.ndarray, names: Sequence[str]) -> str:
    terms = [f" {'+-'[int(weights[j] < 0)]} {abs(weights[j]):.3g} * {names[j]}" for j in order]
    if len(terms) > _TERMS_SHOWN:
        terms[_TERMS_SHOWN:] = [f" + {len(terms) - _TERMS_SHOWN:,} weaker terms"]
    return "".join(terms)


@dataclass(eq=False, repr=False)
class ClassifierPolicy(Rule):
    """Plays the allowed action that its classifiers favour. `ranking` settles what they cannot.

    There is one classifier over all the actions, or one for each of the `pairs` of actions.
    """

    kind = "classifier"

    estimators: Sequence["BaseEstimator"]
    ranking: np.ndarray
    n_features: int
    pairs: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_features, len(self.ranking)

    def score(self, pairs: Pairs) -> Scored:
        """Minus each action's place in each row's order of preference."""
        features, support = pairs.contexts, np.zeros((len(pairs), len(self.ranking)))
        if len(features) and self.pairs is not None:
            rows, allowed = np.arange(len(features)), pairs.allowed(len(self.ranking))
            for estimator, pair in zip(self.estimators, self.pairs, strict=True):
                support[rows, pair[estimator.predict(features)]] += allowed[:, pair].all(axis=1)
        elif len(features) and self.estimators:
            support[:] = -np.inf
            support[:, self.estimators[0].classes_] = class_support(self.estimators[0], features)
        order = self.ranking[np.argsort(-support[:, self.ranking], axis=1, kind="stable")]
        return Scored(pairs.to_places(-1.0 * np.argsort(order, axis=1), -np.inf))

    def describe(self, featurizer: PairFeaturizer) -> str:
        if not self.estimators:
            return f"Always play {featurizer.known[self.ranking[0]]}."
        if self.pairs is None:
            return f"Play the action that {self.estimators[0]!r} favours."
        names = " and ".join(dict.fromkeys(repr(estimator) for estimator in self.estimators))
        return f"Play the allowed action that wins most pairings, as judged by {names}."


@dataclass(eq=False)
class Criteria(Scorer):
    """Lets a policy over fixed actions choose among candidates, even ones that are new.

    Its actions are criteria, such as "the lowest price". Each is a row of `directions`, which
    weighs a candidate's features, and then a 0/1 for each of the commonest actions. The first is a
    weighted sum, which also settles the ties of the others.
    """

    kind = "criteria"

    policy: PolicyLike
    directions: np.ndarray
    columns: np.ndarray  # the one that each criterion after the first goes by
    context_like: np.ndarray
    spreads: np.ndarray  # of the columns, by which the terms are ordered when shown

    def score(self, pairs: Pairs) -> Scored:
        wide = pairs.widened(self.context_like, self.directions.shape[1] - pairs.features.shape[1])
        chosen = adapt(self.policy).by_label(wide.contexts, None, range(len(self.directions)))
        return Scored(wide.products(self.directions[chosen.argmax(axis=1)]))

    def names(self, featurizer: PairFeaturizer) -> PairFeaturizer:
        """What its policy's features and actions are called."""
        assert featurizer.actions is not None
        actions, overall = featurizer.actions, self.directions[0]
        own = actions.names

        def criterion(direction: np.ndarray, column: int) -> Label:
            is_high = int(direction[column] > 0)
            if column >= len(own):
                return f"{featurizer.known[column - len(own)]} if it is on offer, else {first}"
            if actions.origins[column][1] is None:
                return f"the {('lowest', 'highest')[is_high]} {own[column]}"
            return f"one whose {actions.describe_split(column, 0)[is_high]}"

        used = _largest_first(overall, self.spreads)
        total = _sum(overall, used, own).removeprefix(" + ").removeprefix(" ")
        first = criterion(overall, used[0]) if len(used) == 1 else f"the highest ({total or 0})"
        labels = [first, *map(criterion, self.directions[1:], self.columns)]
        features = (
            featurizer.contexts.features
            if featurizer.contexts.origins
            else [NumberFeature("constant")]
        )
        contexts = Featurizer([*features, *(NumberFeature(own[j]) for j in self.context_like)])
        return PairFeaturizer(contexts, labels)

    def describe(self, featurizer: PairFeaturizer) -> str:
        names = self.names(featurizer)
        if isinstance(self.policy, Scorer):
            return self.policy.describe(names)
        return f"{self.policy} chooses among: {'; '.join(map(str, names.known))}"
