"""A decision tree as a policy: served, saved, printed and drawn."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Self

import numpy as np

from reweigh._support.labels import Label
from reweigh._support.strict_json import Document
from reweigh.data.columns import default_names
from reweigh.learning.inputs import require_width
from reweigh.learning.tree.nodes import Leaf, Node, Split
from reweigh.models.featurizer import Featurizer, NumberFeature
from reweigh.policy.policy import Rule

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class TreePolicy(Rule):
    """A tree whose leaves rank the actions, and play the first that is allowed.

    `proven_optimal` says that no tree of the class has a higher total on the training scores.
    It says nothing of new rows: judge those with `evaluate`.
    """

    def __init__(self, root: Node, n_features: int, *, proven_optimal: bool, note: str) -> None:
        self.root = root
        self.n_features = n_features
        self.proven_optimal = proven_optimal
        self._note = note

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(leaf for leaf, _ in _route(self.root, np.empty((0, self.n_features))))

    def preferences(self, features: np.ndarray) -> np.ndarray:
        require_width(features, self.n_features)
        preferences = np.empty((len(features), len(self.leaves[0].ranking)))
        for leaf, rows in _route(self.root, features):
            preferences[rows] = -np.argsort(leaf.ranking)
        return preferences

    def describe(self, encoder: Featurizer, labels: Sequence[Label]) -> str:
        return "\n".join([*_lines(self.root, encoder, labels), self._note])

    def plot(
        self, encoder: Featurizer | None = None, labels: Sequence[Label] | None = None
    ) -> "Figure":
        """The tree as a matplotlib figure, with its root on the left."""
        from reweigh.learning.tree.plot import plot_tree

        plain_encoder, plain_labels = self._plain_names()
        return plot_tree(
            self.root, encoder or plain_encoder, plain_labels if labels is None else labels
        )

    def __str__(self) -> str:
        return self.describe(*self._plain_names())

    def __repr__(self) -> str:
        return f"TreePolicy({len(self.leaves)} leaves, proven_optimal={self.proven_optimal})"

    def _plain_names(self) -> tuple[Featurizer, Sequence[Label]]:
        encoder = Featurizer(
            [NumberFeature(name) for name in self.feature_names or default_names(self.n_features)]
        )
        return encoder, range(len(self.leaves[0].ranking))

    def _state(self) -> Document:
        return {
            "root": asdict(self.root),
            "n_features": self.n_features,
            "proven_optimal": self.proven_optimal,
            "note": self._note,
        }

    @classmethod
    def _from_state(cls, state: Document) -> Self:
        width = int(state["n_features"])
        root, proven = _node(state["root"], width), bool(state["proven_optimal"])
        tree = cls(root, width, proven_optimal=proven, note=str(state["note"]))
        actions = list(range(len(tree.leaves[0].ranking)))
        if any(sorted(leaf.ranking) != actions for leaf in tree.leaves):
            raise ValueError("a leaf of the tree does not rank each action once")
        return tree


def _node(state: Document, width: int) -> Node:
    if "ranking" in state:
        return Leaf(tuple(map(int, state["ranking"])), int(state["rows"]), int(state["fallbacks"]))
    if state["feature"] not in range(width):
        raise ValueError(f"the tree splits on feature {state['feature']!r} of {width}")
    low, high = _node(state["low"], width), _node(state["high"], width)
    return Split(int(state["feature"]), float(state["threshold"]), low, high)


def _route(
    node: Node, features: np.ndarray, rows: np.ndarray | None = None
) -> Iterator[tuple[Leaf, np.ndarray]]:
    rows = np.arange(len(features)) if rows is None else rows
    if isinstance(node, Leaf):
        yield node, rows
        return
    low = features[rows, node.feature] <= node.threshold
    yield from _route(node.low, features, rows[low])
    yield from _route(node.high, features, rows[~low])


def _lines(node: Node, encoder: Featurizer, labels: Sequence[Label]) -> list[str]:
    if isinstance(node, Leaf):
        return [f"play {node.text(labels)}  ({node.rows:,} row{'s' * (node.rows != 1)})"]
    lines = []
    conditions = encoder.describe_split(node.feature, node.threshold)
    for condition, child in zip(conditions, (node.low, node.high), strict=True):
        below = _lines(child, encoder, labels)
        if isinstance(child, Leaf):
            lines.append(f"if {condition}: {below[0]}")
        else:
            lines += [f"if {condition}:", *(f"    {line}" for line in below)]
    return lines
