"""Draws a tree from left to right, which leaves room for long names."""

import textwrap
from collections.abc import Sequence
from itertools import count

from matplotlib import colormaps
from matplotlib.figure import Figure

from reweigh._support.figures import LabelledFigure
from reweigh._support.labels import Label
from reweigh.learning.tree.nodes import Leaf, Node
from reweigh.models.featurizer import Featurizer

_INCHES_A_LEVEL, _INCHES_A_LEAF = 2.2, 0.75
_GREY = "#8a8f98"


def plot_tree(root: Node, encoder: Featurizer, labels: Sequence[Label]) -> Figure:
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
        conditions = encoder.describe_split(node.feature, node.threshold)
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
