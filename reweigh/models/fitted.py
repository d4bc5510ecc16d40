"""Fitted reward models, each a few plain operations on arrays. Only numpy is needed to run them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from reweigh.models.basis import Basis

BLOCK = 4096  # rows that are expanded at a time, so that temporaries stay in the cache
MAX_LOGIT = 20.0  # beyond this float32 gradients turn denormal, and arithmetic slow
_FEW_ROWS = 16  # for which a loop over the trees costs more than their sums do


class Model(Protocol):
    def means(self, features: np.ndarray) -> np.ndarray:
        """The standardised mean reward, with a column for each output."""


@dataclass(frozen=True)
class Link:
    """How a model's outputs become standardised mean rewards, as `low + span * share`.

    direct     the output is the mean itself
    bounded    each mean is squeezed by itself between the least and the greatest reward
    competing  a softmax says which action holds the one prize, so every round informs all of them
    logit      the output is the log odds of an event
    log        the output is the logarithm of an amount

    None assumes anything of the rewards. Each is a guess that held-out rounds accept or reject.
    """

    kind: str = "direct"
    low: float = 0.0
    span: float = 1.0
    noise: float = 0.0  # the part of a reward's variance, in spans, that ignores the share
    edges: Sequence[float] = ()  # "competing" cuts the rewards into bins here,
    log_odds: Sequence[float] = ()  # and each bin says this much for its action having the prize

    def means(self, outputs: np.ndarray) -> np.ndarray:
        if self.kind == "direct":
            return outputs
        if self.kind == "competing":
            return self.low + self.span * _shares(outputs)
        if self.kind == "bounded":
            steepness, intercept = self.sigmoid_scale
            outputs = outputs / steepness + intercept
        outputs = np.minimum(np.maximum(outputs, -MAX_LOGIT), MAX_LOGIT)
        shares = np.exp(outputs) if self.kind == "log" else 1 / (1 + np.exp(-outputs))
        return self.low + self.span * shares

    @property
    def sigmoid_scale(self) -> tuple[float, float]:
        """The divisor and the intercept that make a bounded link the direct one near 0."""
        high = self.low + self.span
        return -self.low * high / self.span, float(np.log(-self.low / high))


def _shares(outputs: np.ndarray) -> np.ndarray:
    shares = outputs.T.copy()  # reductions along short rows are slow
    shares -= shares.max(axis=0)
    np.exp(np.maximum(shares, -MAX_LOGIT, out=shares), out=shares)
    shares /= shares.sum(axis=0)
    return shares.T


@dataclass(frozen=True)
class LayeredModel:
    """A basis, then affine layers with rectifiers between them, then a link."""

    basis: Basis
    weights: list[np.ndarray]
    biases: list[np.ndarray]
    link: Link

    def means(self, features: np.ndarray) -> np.ndarray:
        means = np.empty((len(features), len(self.biases[-1])))
        for first in range(0, len(features), BLOCK):
            values = self.basis.expand(features[first : first + BLOCK])
            for weights, bias in self._layers[:-1]:
                values = np.maximum(values @ weights + bias, 0.0)
            weights, bias = self._layers[-1]
            means[first : first + BLOCK] = self.link.means(values @ weights + bias)
        return means

    @cached_property
    def _layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """In double precision, so that a row gets the same action alone as among others."""
        layers = zip(self.weights, self.biases, strict=True)
        return [(weights.astype(float), bias.astype(float)) for weights, bias in layers]


@dataclass(frozen=True)
class BilinearModel:
    """A line in a basis, plus every product of a `left` and a `right` column. It has one output."""

    basis: Basis
    bias: float
    linear: np.ndarray
    left: np.ndarray
    right: np.ndarray
    paired: np.ndarray  # (left, right)

    def means(self, features: np.ndarray) -> np.ndarray:
        inputs = self.basis.expand(features)
        products = np.vecdot(inputs[:, self.left] @ self.paired, inputs[:, self.right])
        return (self.bias + np.vecdot(inputs, self.linear) + products)[:, None]


@dataclass(frozen=True)
class BoostedTrees:
    """A sum of trees, then a link. All nodes on one level of a tree ask the same question."""

    column: np.ndarray  # (trees, depth)
    threshold: np.ndarray  # (trees, depth); exceeding it at level d adds 2^d to the leaf's number
    leaves: np.ndarray  # (trees, 2^depth, outputs)
    link: Link

    def means(self, features: np.ndarray) -> np.ndarray:
        outputs = np.zeros((len(features), self.leaves.shape[2]))
        if len(features) <= _FEW_ROWS:
            above = features[:, self.column] > self.threshold
            leaf = above @ (1 << np.arange(above.shape[2]))
            outputs += self.leaves[np.arange(len(self.leaves)), leaf].sum(axis=1, dtype=float)
            return self.link.means(outputs)
        columns, thresholds, asked = self._questions
        for first in range(0, len(features), BLOCK):
            by_column = features[first : first + BLOCK].T.copy()
            above = np.empty((len(columns), by_column.shape[1]), dtype=bool)
            for start in range(0, len(columns), 16):
                some = slice(start, start + 16)
                np.greater(by_column[columns[some]], thresholds[some, None], out=above[some])
            leaf = np.zeros((len(asked), by_column.shape[1]), dtype=np.uint8)
            for questions in asked.T[::-1]:
                leaf += leaf
                leaf += above.view(np.uint8)[questions]
            for values, reached in zip(self.leaves.astype(float), leaf, strict=True):
                outputs[first : first + BLOCK] += values.take(reached, axis=0)
        return self.link.means(outputs)

    @cached_property
    def _questions(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct columns and thresholds, and which of them each level of each tree asks."""
        both = np.column_stack([self.column.ravel(), self.threshold.ravel()])
        distinct, asked = np.unique(both, axis=0, return_inverse=True)
        return distinct[:, 0].astype(int), distinct[:, 1], asked.reshape(self.column.shape)


@dataclass(frozen=True)
class SparseModel:
    """A weighted sum of terms, then a link. A term is the product of two shifted ramps."""

    ramps: Basis
    shift: np.ndarray
    pairs: np.ndarray  # (2, terms)
    weights: np.ndarray  # (terms, outputs)
    link: Link

    def means(self, features: np.ndarray) -> np.ndarray:
        outputs = np.empty((len(features), self.weights.shape[1]))
        for first in range(0, len(features), BLOCK // 8):
            rows = slice(first, first + BLOCK // 8)
            factors = self.ramps.expand(features[rows]) + self.shift
            terms = factors.take(self.pairs[0], axis=1) * factors.take(self.pairs[1], axis=1)
            outputs[rows] = terms @ self.weights
        return self.link.means(outputs)


@dataclass(frozen=True)
class HurdleModel:
    """Each action's usual reward, plus the chance of any other times how far off that is."""

    usual: np.ndarray
    whether: Model
    how_much: Model

    def means(self, features: np.ndarray) -> np.ndarray:
        return self.usual + self.whether.means(features) * self.how_much.means(features)


@dataclass(frozen=True)
class Member:
    name: str
    weight: float
    models: list[Model]  # averaged


@dataclass(frozen=True)
class Blend:
    members: list[Member]

    def means(self, features: np.ndarray) -> np.ndarray:
        parts = (
            member.weight / len(member.models) * model.means(features)
            for member in self.members
            for model in member.models
        )
        return sum(parts, next(parts))


# No learner fits the next two. Old files hold them, and no other model says the same as cheaply.


@dataclass(frozen=True)
class LevelledModel:
    """One model's mean over the actions, weighted by `shares`, plus another model."""

    level: Model
    shares: np.ndarray
    effects: Model

    def means(self, features: np.ndarray) -> np.ndarray:
        return (self.level.means(features) @ self.shares)[:, None] + self.effects.means(features)


@dataclass(frozen=True)
class BranchingTrees:
    """A row a tree. A node's children are `child` and the next, and a leaf's `child` is 0."""

    column: np.ndarray
    threshold: np.ndarray
    child: np.ndarray
    value: np.ndarray

    def __post_init__(self) -> None:
        nodes = np.arange(self.child.shape[1])
        forward = (self.child == 0) | ((self.child > nodes) & (self.child < nodes[-1]))
        alike = self.column.shape == self.threshold.shape == self.value.shape == self.child.shape
        if not (alike and forward.all() and self.column.min() >= 0):
            raise ValueError("the trees' nodes do not fit together")

    def means(self, features: np.ndarray) -> np.ndarray:
        totals, roots = (
            np.empty((len(features), 1)),
            self.child.shape[1] * np.arange(len(self.child)),
        )
        step = 4 * BLOCK // len(roots) + 1
        for first in range(0, len(features), step):
            block = features[first : first + step]
            row, root = np.repeat(np.arange(len(block)), len(roots)), np.tile(roots, len(block))
            node, moving = root.copy(), np.flatnonzero(self.child.take(root))
            while len(moving):
                at = node[moving]
                above = block[row[moving], self.column.take(at)] > self.threshold.take(at)
                node[moving] = at = root[moving] + self.child.take(at) + above
                moving = moving[self.child.take(at) > 0]
            totals[first : first + step, 0] = np.bincount(row, self.value.take(node))
        return totals


_TYPES: dict[str, type] = {
    "basis": Basis,
    "link": Link,
    "layered": LayeredModel,
    "bilinear": BilinearModel,
    "trees": BoostedTrees,
    "sparse": SparseModel,
    "hurdle": HurdleModel,
    "member": Member,
    "blend": Blend,
    "levelled": LevelledModel,
    "branching": BranchingTrees,
}
_NAMES = {kind: name for name, kind in _TYPES.items()}


def model_state(part: object) -> object:
    """A model, or any part of one, as JSON values and arrays."""
    if isinstance(part, list):
        return [model_state(each) for each in part]
    if not is_dataclass(part):
        return part
    return {"type": _NAMES[type(part)]} | {
        field.name: model_state(vars(part)[field.name]) for field in fields(part)
    }


def model_from_state(state: object) -> object:
    if isinstance(state, list):
        return [model_from_state(each) for each in state]
    if not isinstance(state, dict):
        return state
    parts = {name: model_from_state(each) for name, each in state.items() if name != "type"}
    return _TYPES[state["type"]](**parts)
