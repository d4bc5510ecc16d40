"""A decision tree as a scorer: served, saved, printed and drawn."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count
from typing import TYPE_CHECKING, Self

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import Label
from reweigh.models.featurizer import Featurizer
from reweigh.models.pairs import PairFeaturizer, Pairs
from reweigh.policy.scorers import Rule
from reweigh.policy.selectors import Scored

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INCHES_A_LEVEL, _INCHES_A_LEAF = 2.2, 0.75
_GREY = "#8a8f98"


@dataclass(frozen=True)
class Leaf:
    ranking: tuple[int, ...]  # it plays the first allowed
    rows: int
    fallbacks: int  # how far down the ranking its training rows went

    def text(self, labels: Sequence[Label]) -> str:
        return ", else ".join(str(labels[a]) for a in self.ranking[: self.fallbacks + 1])


@dataclass(frozen=True)
class Split:
    feature: int
    threshold: float
    low: "Node"  # at or below the threshold
    high: "Node"


Node = Leaf | Split


@dataclass(eq=False, repr=False)
class TreePolicy(Rule):
    """A tree whose leaves rank the actions, and play the first that is allowed.

    `proven_optimal` says that no tree of the class has a higher total on the training scores.
    It says nothing of new rows: judge those with `evaluate`.
    """

    kind = "tree"

    root: Node
    n_features: int
    proven_optimal: bool
    note: str

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(leaf for leaf, _ in _route(self.root, np.empty((0, self.n_features))))

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_features, len(self.leaves[0].ranking)

    def score(self, pairs: Pairs) -> Scored:
        scores = np.empty((len(pairs), self.shape[1]))
        for leaf, rows in _route(self.root, pairs.contexts):
            scores[rows] = -np.argsort(leaf.ranking)
        return Scored(pairs.to_places(scores, -np.inf))

    def describe(self, featurizer: PairFeaturizer) -> str:
        return "\n".join([*_lines(self.root, featurizer.contexts, featurizer.known), self.note])

    def plot(self, featurizer: PairFeaturizer | None = None) -> "Figure":
        """The tree as a matplotlib figure, with its root on the left."""
        names = featurizer or self.plain_names()
        return _plot(self.root, names.contexts, names.known)

    def __repr__(self) -> str:
        return f"TreePolicy({len(self.leaves)} leaves, proven_optimal={self.proven_optimal})"

    def state(self) -> Document:
        return super().state() | {"root": asdict(self.root)}

    @classmethod
    def from_state(cls, state: Document) -> Self:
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


def _lines(node: Node, featurizer: Featurizer, labels: Sequence[Label]) -> list[str]:
    if isinstance(node, Leaf):
        return [f"play {node.text(labels)}  ({node.rows:,} row{'s' * (node.rows != 1)})"]
    lines = []
    conditions = featurizer.describe_split(node.feature, node.threshold)
    for condition, child in zip(conditions, (node.low, node.high), strict=True):
        below = _lines(child, featurizer, labels)
        if isinstance(child, Leaf):
            lines.append(f"if {condition}: {below[0]}")
        else:
            lines += [f"if {condition}:", *(f"    {line}" for line in below)]
    return lines


def _plot(root: Node, featurizer: Featurizer, labels: Sequence[Label]) -> "Figure":
    """From left to right, which leaves room for long names."""
    from matplotlib import colormaps

    from reweigh._support.figures import LabelledFigure

    figure = LabelledFigure()
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    depth, places = _depth(root), count()

    def write(x: float, y: float, text: str, **style: object) -> None:
        lines = [textwrap.fill(line, 26, max_lines=2) for line in text.split("\n")]
        axes.text(x, y, "\n".join(lines), {"size": 9, "parse_math": False, **style})

    def draw(node: Node, level: int) -> float:
        """Draw a subtree, and return the height of its root."""
        if isinstance(node, Leaf):
            y = float(next(places))
            colour = colormaps["Set3"](node.ranking[0] % 12)
            box = {"boxstyle": "round,pad=0.4", "facecolor": colour, "edgecolor": _GREY}
            text = f"play {node.text(labels)}\n{node.rows:,} row{'s' * (node.rows != 1)}"
            write(level + 0.02, y, text, va="center", bbox=box)
            return y
        heights = [draw(child, level + 1) for child in (node.low, node.high)]
        conditions = featurizer.describe_split(node.feature, node.threshold)
        axes.plot([level + 1, level, level, level + 1], sorted(heights * 2), color=_GREY, lw=1.2)
        for condition, y in zip(conditions, heights, strict=True):
            write(level + 0.05, y - 0.05, condition, va="bottom")
        return sum(heights) / 2

    draw(root, 0)
    leaves = next(places)
    axes.set(xlim=(-0.1, depth + 1), ylim=(leaves - 0.4, -0.6))
    figure.set_size_inches(_INCHES_A_LEVEL * (depth + 1.1), _INCHES_A_LEAF * (leaves + 0.2))
    return figure


def _depth(node: Node) -> int:
    return 0 if isinstance(node, Leaf) else 1 + max(_depth(node.low), _depth(node.high))
