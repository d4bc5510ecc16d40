"""Which of a log's actions and columns are an agent's own. They go by name, or are refused."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from reweigh._support.labels import Label, as_labels, as_names, label_text, listed, matched
from reweigh.data.amounts import Grid
from reweigh.data.candidates import label_places
from reweigh.data.columns import Columns, Contexts, default_names, select_columns
from reweigh.data.kinds import is_plain
from reweigh.data.log import BanditLog, header_of, rounds_of
from reweigh.data.rounds import Header
from reweigh.data.table import Frame
from reweigh.data.views import with_features, without_features
from reweigh.models.observations import one_hot

ColumnLevels = Mapping[str, Sequence[str] | None]  # None for a number

_MOST_LEVELS = 256  # each is a term of a line, whose cost goes by the square of its terms


@dataclass(frozen=True)
class KnownNames:
    """What an agent knows its places by, once a log or an env has told it."""

    labels: tuple[Label, ...] | None = None  # only a warm start gives these
    columns: ColumnLevels = field(default_factory=dict)  # without any, it goes by position
    takes_text: bool = False  # or else categories become 0/1 columns

    @classmethod
    def of(cls, log: BanditLog, labels: tuple[Label, ...], takes_text: bool) -> Self:
        names, levels = log.feature_names, header_of(log).categories
        takes_text = takes_text and not header_of(log).one_hot_by_position
        if names == default_names(len(names)) and not levels:
            return cls(labels, {}, takes_text)
        if takes_text:
            return cls(labels, {name: () if name in levels else None for name in names}, True)
        if wide := [name for name in levels if len(levels[name]) > _MOST_LEVELS]:
            raise ValueError(
                f"this agent's model takes at most {_MOST_LEVELS} categories in a column, and "
                f"{listed(wide)} has more. Use AutoAgent, or name the other columns in "
                "feature_names"
            )
        return cls(labels, {name: levels.get(name) for name in names})

    def with_columns_of(self, header: Header) -> Self:
        """Those of an env, unless a warm start has named others."""
        if self.labels and self.columns:
            return self
        columns = {name: header.categories.get(name) for name in header.feature_names}
        return replace(self, columns=columns, takes_text=() in columns.values())

    def read(self, contexts: Contexts) -> Contexts:
        """As a model of fixed actions takes them."""
        if self.columns and self.takes_text:
            return _typed_columns(contexts, self.columns)
        if self.columns and isinstance(contexts, Mapping | Columns | Frame):
            return one_hot(contexts, list(self.columns), self.columns)
        return contexts

    def are_in_order(self, header: Header, place: str) -> bool:
        """Whether a warm start's are these actions and columns, place by place.

        If they are not even the same, that is refused.
        """
        if self.labels is None:
            return True
        labels, names = header.action_labels, header.feature_names
        if len(self.labels) != len(labels) or (label_places(labels, self.labels) < 0).any():
            raise ValueError(
                f"the agent was warm-started with the actions {listed(self.labels, 10)}, but "
                f"{place} has {listed(labels, 10)}. Give the same action_labels to both"
            )
        by_position = names == default_names(len(names)) and self.columns.keys().isdisjoint(names)
        if not by_position and (absent := [name for name in self.columns if name not in names]):
            raise ValueError(
                f"the agent was warm-started with {listed(absent)}, but {place} shows only "
                f"{listed(names, 20)}. Give warm_start the feature_names that both have"
            )
        own = [(name, *(levels or ())) for name, levels in self.columns.items()]
        given = [(name, *header.categories.get(name, ())) for name in names]
        return self.labels == labels and own in ([], given)

    def state(self) -> dict[str, np.ndarray]:
        state = {"layout": np.array(json.dumps(self.columns))} if self.columns else {}
        if self.labels or self.takes_text:
            state["warm_start"] = np.array(json.dumps([self.labels, self.takes_text]))
        return state

    def restored(self, state: Mapping[str, np.ndarray]) -> "KnownNames":
        """Where the state is silent, what an env has said stays, and what a log has said goes."""
        names = KnownNames() if self.labels else self
        if "layout" in state:
            names = replace(names, columns=json.loads(str(state["layout"])))
        if "warm_start" in state:
            labels, takes_text = json.loads(str(state["warm_start"]))
            names = replace(names, labels=labels and tuple(labels), takes_text=takes_text)
        return names


def own_actions(
    log: BanditLog,
    count: int,
    known: Sequence[Label] | None,
    stated: Sequence[Label] | None,
    has_learned: bool,
) -> tuple[tuple[Label, ...], np.ndarray]:
    """The names of an agent's actions, and where each of the log's is among them, or -1."""
    logged, numbers = log.action_labels, tuple(range(count))
    are_numbers = (as_indices := label_places(logged, numbers)).min() >= 0
    labels = known if stated is None else as_labels(stated)
    if known is not None and labels != known:
        raise ValueError(f"the agent's actions already have the labels {listed(known, 10)}")
    if labels is None and has_learned and not are_numbers:
        raise ValueError(
            f"the agent has learned its actions by place, and the log's are {listed(logged, 10)}. "
            "Say which is which, in action_labels"
        )
    labels = tuple(labels or (numbers if are_numbers else logged))
    if len(labels) != count:
        raise ValueError(
            f"the agent has {count} actions, and not the {len(labels):,} {listed(labels, 10)}. "
            "Name each of its own in action_labels"
        )
    places = label_places(logged, labels)
    return labels, as_indices if stated and are_numbers and places.max() < 0 else places


def with_own_columns(log: BanditLog, wanted: Sequence[str] | None) -> BanditLog:
    """Those columns, or else all that do not behave like outcomes."""
    if wanted is not None:
        places = matched(names := as_names(wanted), log.feature_names)
        if absent := [name for name in names if name not in places]:
            raise ValueError(
                f"the agent reads {listed(absent)}, but the log's features are "
                f"{listed(log.feature_names, 20)}. If the agent has learned by position, say "
                "which is which, in feature_names"
            )
        return with_features(log, [log.feature_names[places[name]] for name in names])
    from reweigh.evaluation.diagnostics._audit import Audit  # slow to import

    if outcomes := Audit(log).outcomes:
        warnings.warn(
            f"The agent leaves out {listed(outcomes, 20)}: such a column behaves like an outcome. "
            "If it is known before the action, name it in feature_names.",
            stacklevel=3,
        )
    return without_features(log, outcomes)


def suits_a_line(log: BanditLog) -> bool:
    """Whether its features are a few categories, and numbers that are never missing."""
    levels = header_of(log).categories
    numbers = [name not in levels for name in log.feature_names]
    gaps = (np.isnan(rounds_of(block).contexts[:, numbers]).any() for block in log.blocks())
    return all(map(is_plain, levels.values())) and not any(gaps)


def _typed_columns(contexts: Contexts, levels: ColumnLevels) -> Columns:
    """Those columns, each as numbers or as text like the log's, so that 7 and "7" are one."""
    columns = select_columns(list(levels), contexts)
    others = [n for n, own in levels.items() if (own is None) == (n in columns.categories)]
    if not others:
        return columns
    matrix, texts = columns.matrix.copy(), dict(columns.categories)
    for name in others:
        values = matrix[:, columns.names.index(name)]
        if texts.pop(name, None) is not None:
            values[:] = one_hot(columns, [name], {})[:, 0]
        else:
            present = ~np.isnan(values)
            codes, values[present] = np.unique(values[present], return_inverse=True)
            texts[name] = tuple(map(label_text, codes))
    return Columns(matrix, columns.names, texts)


def require_same_kind(own: Grid | None, logged: Grid | None, labels: object) -> None:
    if own is None and logged is not None:
        raise ValueError(
            f"the log's actions are amounts {logged}, so make the agent with an action_range"
        )
    if own is not None and (logged is None or labels is not None):
        raise ValueError(
            f"the agent plays amounts {own}, which have no labels. Read its log with action_range"
        )
