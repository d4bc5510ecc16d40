"""Policies: fixed maps from a context to a distribution over actions."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from html import escape
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from reweigh._core.columns import Columns, Contexts, as_contexts
from reweigh._core.encoder import Encoder, NewValues, select_columns
from reweigh._core.lineage import Lineage, learned_from
from reweigh._core.matching import call_with_mask, probabilities_by_label
from reweigh._core.protocols import PolicyLike
from reweigh._core.sampling import draw_actions, spawn_streams
from reweigh._support.files import PathLike
from reweigh._support.labels import Label, label_array
from reweigh._support.registry import lookup
from reweigh._support.strict_json import Document
from reweigh._support.validation import as_floats, as_mask, refuse_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS_AT_ONCE = 16_384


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
        self, contexts: Contexts, mask: ArrayLike | None = None, *, seed: int | None = None
    ) -> np.ndarray:
        """Choose actions, by drawing from `probabilities`.

        Args:
            contexts: As for `probabilities`.
            mask: As for `probabilities`.
            seed: The seed of the draws, which a stochastic policy needs.

        Returns:
            An action label for each context.
        """
        given = np.asarray(call_with_mask(self, contexts, mask))
        if seed is not None:
            actions = draw_actions(given, spawn_streams(seed)[1].random(len(given)))
        elif (np.count_nonzero(given, axis=1) == 1).all():
            actions = given.argmax(axis=1)
        else:
            raise ValueError("this policy is stochastic, so drawing its actions needs a seed")
        return actions if self.action_labels is None else label_array(self.action_labels)[actions]

    def save(self, path: PathLike) -> None:
        """Write the policy as arrays and JSON, which `reweigh.load_policy` opens.

        Args:
            path: The file, by custom ending in `.rwp`.
        """
        lookup("write_policy")(self, path)


class Rule(Policy):
    """What a built-in learner returns: it plays the allowed action that it prefers most."""

    feature_names: tuple[str, ...] | None = None
    """The columns of the frame that it was fitted on; None if that was an array."""

    @abstractmethod
    def preferences(self, features: np.ndarray) -> np.ndarray:
        """An (n, K) matrix for encoded features; higher is better."""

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

    def describe(self, encoder: Encoder, labels: Sequence[Label]) -> str:
        """The rule in the user's feature and action names."""
        return type(self).__name__


class LearnedPolicy(Policy):
    """What `learn` returns: a rule, with what it needs to be served and judged.

    Its constructor is not public.

    Attributes:
        rule: What the learner returned.
        action_labels: The actions' names.
        selection: What was chosen, and why: "chosen", "reason", "candidates" and "warnings".
        costs: What each action costs, by label, if `learn` was given costs.
    """

    action_labels: tuple[Label, ...]

    def __init__(
        self,
        rule: PolicyLike,
        *,
        encoder: Encoder,
        action_labels: Sequence[Label],
        lineage: Lineage,
        selection: Document | None = None,
        raw_contexts: bool = False,
        costs: Mapping[Label, float] | None = None,
    ) -> None:
        self.rule = rule
        self.action_labels = tuple(action_labels)
        self.selection = dict(selection or {})
        self._encoder = encoder
        self._lineage = lineage
        self.costs = dict(costs or {})
        self._raw_contexts = raw_contexts  # a finite class's member does its own encoding

    @property
    def learned_from(self) -> tuple[Lineage, ...]:
        """The log that `learn` was given, and then any that its rule had learned from before."""
        return self._lineage, *learned_from(self.rule)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The columns that the policy reads."""
        return self._encoder.feature_names

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        columns = self._encoder.select(contexts)
        allowed = as_mask(mask, len(columns), len(self.action_labels))
        given = np.empty((len(columns), len(self.action_labels)))
        for start in range(0, len(columns), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            given[rows] = probabilities_by_label(
                self.rule,
                columns[rows] if self._raw_contexts else self._encoder.transform(columns[rows]),
                None if allowed is None else allowed[rows],
                self.action_labels,
            )
        return given

    def predict(
        self, contexts: Contexts, mask: ArrayLike | None = None, *, seed: int | None = None
    ) -> np.ndarray:
        """As `Policy.predict`, with a warning if many of a column's categories are new."""
        columns = self._encoder.select(contexts)
        for warning in NewValues(self._encoder).add(columns).warnings() if len(columns) > 1 else ():
            warnings.warn(warning, stacklevel=2)
        return super().predict(columns, mask, seed=seed)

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


def encoder_of(policy: LearnedPolicy) -> Encoder:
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
