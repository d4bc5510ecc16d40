"""Actions that are known by their features, and which of them each round had on offer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import Label, as_labels, label_array, label_text, plain_number, shown
from reweigh._support.validation import require_cells
from reweigh.data.columns import Columns, as_columns

NO_CANDIDATE = -1
_FEW_ACTIONS = 50


@dataclass(frozen=True, eq=False)
class Catalogue:
    """A row for each candidate. An action whose features change has several."""

    labels: tuple[Label, ...]
    actions: np.ndarray  # each row's index in `labels`
    features: Columns
    _found: dict[int, tuple[object, np.ndarray]] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, labels: Sequence[Label], features: Columns | None = None) -> "Catalogue":
        """One row for each action."""
        features = Columns(np.empty((len(labels), 0)), ()) if features is None else features
        return cls(tuple(labels), np.arange(len(labels)), features)

    def __len__(self) -> int:
        return len(self.actions)

    @cached_property
    def is_fixed(self) -> bool:
        """Whether row i is action i."""
        return np.array_equal(self.actions, np.arange(len(self.labels)))

    @cached_property
    def named(self) -> np.ndarray:
        """The labels, as an array."""
        return label_array(self.labels)

    @cached_property
    def texts(self) -> dict[str, int]:
        """Each label's index, by its text."""
        return {label_text(label): index for index, label in enumerate(self.labels)}

    def place(self, row: int) -> str:
        """What an error calls that row."""
        return f"the candidate {shown(self.labels[self.actions[row]])}"

    def rows_of(self, labels: Sequence[object]) -> np.ndarray:
        """Each one's row, or -1, where an action has only one."""
        found = _places([*map(label_text, labels)], self.texts)
        return found if self.is_fixed else np.append(np.argsort(self.actions), -1)[found]

    def among(self, labels: Sequence[Label]) -> np.ndarray:
        """Where each row's action is in `labels`, or -1. The answer is kept for the next block."""
        if labels is self.labels:
            return self.actions
        if (found := self._found.get(id(labels))) is None:
            if len(self._found) > 16:
                self._found.clear()
            places = label_places(self.labels, labels)
            found = self._found[id(labels)] = labels, places[self.actions]
        return found[1]

    def fixed(self) -> "Catalogue | None":
        """With one row for each action, in order, if no action's features change."""
        played, firsts = np.unique(self.actions, return_index=True)
        if len(played) < len(self.labels):
            return None
        own = firsts[self.actions]
        if not all(np.array_equal(c, c[own], equal_nan=True) for c in self.features.matrix.T):
            return None
        return Catalogue.of(self.labels, self.features[firsts])

    def with_features(self, names: Sequence[str]) -> "Catalogue":
        own = self.features
        matrix = own.matrix[:, [own.names.index(name) for name in names]]
        categories = {name: own.categories[name] for name in names if name in own.categories}
        return replace(self, features=Columns(matrix, names, categories))

    def state(self) -> Document:
        own = self.features
        features = {"matrix": own.matrix, "names": own.names, "levels": [*own.categories.items()]}
        return {"labels": self.labels, "actions": self.actions, **features}

    @classmethod
    def from_state(cls, state: Document) -> "Catalogue":
        categories = {name: tuple(levels) for name, levels in state["levels"]}
        features = Columns(state["matrix"], state["names"], categories)
        if features.shape != (len(state["actions"]), len(features.names)):
            raise ValueError("the candidates' features have the wrong shape")
        return cls(as_labels(state["labels"]), state["actions"], features)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Catalogue, (self.labels, self.actions, self.features)


class Candidates:
    """A `CandidatesLike`: the catalogue's row in each place of each round."""

    def __init__(self, catalogue: Catalogue, rows: np.ndarray, in_place: bool = False) -> None:
        self.catalogue, self.rows = catalogue, rows
        self.in_place = in_place  # place i holds row i or nothing, as it does for fixed actions

    @property
    def mask(self) -> np.ndarray:
        return self.rows != NO_CANDIDATE

    @property
    def restriction(self) -> np.ndarray | None:
        """The mask, or None if every place is filled."""
        rows = self.rows[:1] if self.rows.strides[0] == 0 else self.rows  # one offer for all
        return self.mask if NO_CANDIDATE in rows else None

    @property
    def actions(self) -> np.ndarray:
        return self._spread(self.catalogue.named[self.catalogue.actions[self.rows]].astype(object))

    @property
    def names(self) -> tuple[str, ...]:
        return self.catalogue.features.names

    @property
    def shape(self) -> tuple[int, ...]:
        """The rounds, and the places in each."""
        return self.rows.shape

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._spread(self.catalogue.features[self.rows.ravel()][name].reshape(self.shape))

    def columns_in(self, labels: Sequence[Label]) -> np.ndarray:
        """Where the action in each place is among `labels`, or -1."""
        return np.where(self.mask, self.catalogue.among(labels)[self.rows], NO_CANDIDATE)

    def take(self, rounds: slice | np.ndarray | list[int]) -> "Candidates":
        return Candidates(self.catalogue, self.rows[rounds], self.in_place)

    def within(self, mask: np.ndarray | None) -> "Candidates":
        """With the places that `mask` forbids left empty."""
        if mask is None:
            return self
        return Candidates(self.catalogue, np.where(mask, self.rows, -1), self.in_place)

    def by_label(self, matrix: np.ndarray) -> np.ndarray:
        """From a column for each place to a column for each of the catalogue's actions."""
        labels, mask = self.catalogue.labels, self.mask
        advice = "This needs few actions, or a slice of the log; `log.candidates` has the offers."
        require_cells(len(self), len(labels), "a column for every action", advice)
        spread = np.zeros((len(self), len(labels)), matrix.dtype)
        spread[np.nonzero(mask)[0], self.catalogue.actions[self.rows[mask]]] = matrix[mask]
        return spread

    def in_order(self, offer_size: int | None) -> "Candidates":
        """In the order of the labels: so many places, or with None a place for every label."""
        labels = self.catalogue.labels
        actions = self.columns_in(labels)
        if offer_size is not None:
            order = np.argsort(np.where(self.mask, actions, len(labels)), axis=1, kind="stable")
            return Candidates(self.catalogue, np.take_along_axis(self.rows, order, axis=1))
        return Candidates(self.catalogue, self.by_label(self.rows + 1) - 1)

    def to_dict(self) -> dict[str, np.ndarray]:
        catalogue, rows = self.catalogue, self.rows[self.mask]
        own = {
            "round": np.nonzero(self.mask)[0],
            "action": catalogue.named[catalogue.actions[rows]],
        }
        return own | {
            f"{n}_" if n in own else n: c for n, c in catalogue.features[rows].to_dict().items()
        }

    def __repr__(self) -> str:
        return f"Candidates({len(self):,} rounds of {self.shape[1]:,}: {', '.join(self.names)})"

    def _spread(self, cells: np.ndarray) -> np.ndarray:
        cells[~self.mask] = None
        return cells


class ContextsOnOffer(Columns):
    """A log's contexts, which remember their rounds' candidates."""

    def __init__(self, contexts: Columns, candidates: Candidates) -> None:
        super().__init__(contexts.matrix, contexts.names, contexts.categories, contexts.extras)
        self.candidates = candidates

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        return ContextsOnOffer(part, self.candidates.take(key)) if type(part) is Columns else part


def whole_catalogue(catalogue: Catalogue, rounds: int) -> Candidates:
    """All of it on offer in every round. This takes no memory for the rounds."""
    rows = np.arange(len(catalogue))[None]
    rows = rows if rounds == 1 else np.broadcast_to(rows, (rounds, len(catalogue)))
    return Candidates(catalogue, rows, in_place=True)


def offer_size(n_actions: int, longest_offer: int) -> int | None:
    """The places that a log needs, or None where a place for each action costs little more."""
    return longest_offer if n_actions > max(2 * longest_offer, _FEW_ACTIONS) else None


def padded(sizes: np.ndarray, entries: np.ndarray, width: int | None = None) -> np.ndarray:
    """Lists that lie end to end in `entries`, as the rows of a matrix."""
    width = int(sizes.max(initial=1)) if width is None else width
    require_cells(len(sizes), width, "the offers, each as long as the longest,")
    filled = np.arange(width) < sizes[:, None]
    rows = np.full(filled.shape, NO_CANDIDATE, dtype=np.int32)
    rows[filled] = entries
    return rows


def repeated_in_row(actions: np.ndarray) -> np.ndarray:
    """For each row, an action that it holds twice, or -1."""
    ordered = np.sort(actions, axis=1)
    twice = np.where(ordered[:, 1:] == ordered[:, :-1], ordered[:, 1:], NO_CANDIDATE)
    return twice.max(axis=1, initial=NO_CANDIDATE)


def label_places(labels: Sequence[object], known: Sequence[Label]) -> np.ndarray:
    """Where each of `labels` is in `known`, or -1."""
    places = {label_text(label): place for place, label in enumerate(known)}
    return _places([*map(label_text, labels)], places)


def _places(texts: Sequence[str], places: dict[str, int]) -> np.ndarray:
    if others := [text for text in texts if text not in places]:
        places = places | {t: places[n] for t in others if (n := plain_number(t)) in places}
    return np.array([places.get(text, -1) for text in texts], dtype=np.int64)


def joined_catalogue(parts: Sequence[Catalogue]) -> Catalogue:
    """Their rows end to end. A feature that one lacks is missing there."""
    if len(parts) == 1:
        return parts[0]
    labels = tuple({label_text(x): x for part in parts for x in part.labels}.values())
    names = list(dict.fromkeys(name for part in parts for name in part.features.names))
    tables = [part.features.to_dict() for part in parts]
    columns: Mapping[str, np.ndarray] = {
        name: np.concatenate(
            [t.get(name, np.full(len(part), np.nan)) for t, part in zip(tables, parts, strict=True)]
        )
        for name in names
    }
    actions = np.concatenate([part.among(labels) for part in parts])
    return Catalogue(labels, actions, feature_columns(columns, len(actions)))


def feature_columns(columns: Mapping[str, np.ndarray], rows: int) -> Columns:
    return as_columns(columns) if columns else Columns(np.empty((rows, 0)), ())
