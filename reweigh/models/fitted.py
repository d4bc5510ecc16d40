"""Fitted reward models, each a few plain operations on arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from reweigh.models.basis import Basis, Joined
from reweigh.models.token_layer import Crossing, TokenLayer

BLOCK = 4096  # rows that are expanded at a time, so that temporaries stay in the cache
MAX_LOGIT = 20.0  # beyond this float32 gradients turn denormal, and arithmetic slow
_FEW_ROWS = 16  # for which a loop over the trees costs more than their sums do
_FEW_PAIRS = 500  # which are expanded sooner than their tables are

Times = Callable[[np.ndarray], np.ndarray]
"""Multiplies some rows, expanded in a model's basis, by a matrix."""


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
            inputs = self.basis.expand(features[first : first + BLOCK])
            means[first : first + BLOCK] = self.means_from(inputs.__matmul__)
        return means

    def means_from(self, times: Times) -> np.ndarray:
        (weights, bias), *later = self._layers
        values = times(weights) + bias
        for weights, bias in later:
            values = np.maximum(values, 0.0) @ weights + bias
        return self.link.means(values)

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
        return self.means_from(self.basis.expand(features).__matmul__)

    def means_from(self, times: Times) -> np.ndarray:
        picked, partners = map(times, self._factors)
        return self.bias + times(self.linear[:, None]) + np.vecdot(picked, partners)[:, None]

    @cached_property
    def _factors(self) -> tuple[np.ndarray, np.ndarray]:
        """Weights that pick out the shorter side's columns, and give what each is multiplied by."""
        few, many, paired = self.left, self.right, self.paired
        if len(few) > len(many):
            few, many, paired = many, few, paired.T
        picked, partners = np.zeros((2, len(self.linear), len(few)))
        picked[few, np.arange(len(few))], partners[many] = 1, paired.T
        return picked, partners


@dataclass(frozen=True)
class LevelTrees:
    """A sum of trees, then a link. All nodes on one level of a tree ask the same question."""

    column: np.ndarray  # (trees, depth)
    threshold: np.ndarray  # (trees, depth); exceeding it at level d adds 2^d to the leaf's number
    leaves: np.ndarray  # (trees, 2^depth, outputs)
    link: Link

    def means(self, features: np.ndarray) -> np.ndarray:
        outputs = np.zeros((len(features), self.leaves.shape[2]))
        for first in range(0, len(features), BLOCK):
            by_column = features[first : first + BLOCK].T.copy()
            leaf = np.zeros((len(self.leaves), by_column.shape[1]), dtype=np.uint8)
            for level in range(self.column.shape[1]):
                above = by_column[self.column[:, level]] > self.threshold[:, level, None]
                leaf |= above.view(np.uint8) << level
            if len(features) <= _FEW_ROWS:
                outputs += self.leaves[np.arange(len(leaf))[:, None], leaf].sum(axis=0, dtype=float)
                continue
            for values, reached in zip(self.leaves.astype(float), leaf, strict=True):
                outputs[first : first + BLOCK] += values.take(reached, axis=0)
        return self.link.means(outputs)


@dataclass(frozen=True)
class BranchingTrees:
    """A sum of trees, with one output. Each array has a row a tree, and a column a node.

    A node's children are `child` and the next, and a leaf's `child` is 0.
    """

    column: np.ndarray
    threshold: np.ndarray
    child: np.ndarray
    value: np.ndarray

    @classmethod
    def of(cls, *trees: Sequence[np.ndarray]) -> "BranchingTrees":
        """Each is its row of those four arrays."""
        return cls(*map(np.array, zip(*trees, strict=True)))

    def __post_init__(self) -> None:
        # Compiled code does not check its indices, and these may come from a file.
        nodes = np.arange(self.child.shape[1])
        forward = (self.child == 0) | ((self.child > nodes) & (self.child < nodes[-1]))
        alike = self.column.shape == self.threshold.shape == self.value.shape == self.child.shape
        if not (alike and forward.all() and self.column.min() >= 0):
            raise ValueError("the trees' nodes do not fit together")

    def means(self, features: np.ndarray) -> np.ndarray:
        from reweigh.models.trees import branching_sums  # it loads numba

        if self.column.max() >= features.shape[1]:
            raise ValueError("the trees read more columns than there are")
        rows = np.ascontiguousarray(features, dtype=np.float64)
        return branching_sums(rows, self.column, self.threshold, self.child, self.value)[:, None]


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
class ShiftedModel:
    """A model whose last column, an amount, is first moved by what `shift` makes of the others."""

    model: Model
    shift: Model

    def means(self, features: np.ndarray) -> np.ndarray:
        moved = features[:, -1:] + self.shift.means(features)
        return self.model.means(np.hstack([features[:, :-1], moved]))


@dataclass(frozen=True)
class ResponseCurves:
    """From a model of a context and an amount, one of the context with an output for each place."""

    model: Model
    knots: np.ndarray  # the amounts at which it is asked
    to_places: np.ndarray  # (knots, places)

    def means(self, features: np.ndarray) -> np.ndarray:
        means, size = np.empty((len(features), self.to_places.shape[1])), len(self.knots)
        for first in range(0, len(features), BLOCK // size):
            rows = np.pad(features[first : first + BLOCK // size], [(0, 0), (0, 1)])
            if isinstance(model := self.model, ShiftedModel):  # one shift serves all the knots
                rows[:, -1], model = model.shift.means(rows)[:, 0], model.model
            asked = np.repeat(rows, size, axis=0)
            asked[:, -1] += np.tile(self.knots, len(rows))
            means[first : first + len(rows)] = model.means(asked).reshape(-1, size) @ self.to_places
        return means


@dataclass(frozen=True)
class Member:
    name: str
    weight: float
    models: list[Model]  # averaged


@dataclass(frozen=True)
class Blend:
    members: list[Member]

    def means(self, features: np.ndarray | Joined) -> np.ndarray:
        parts = (
            member.weight / len(member.models) * _means(model, features)
            for member in self.members
            for model in member.models
        )
        return sum(parts, next(parts))


def _means(model: Model, features: np.ndarray | Joined) -> np.ndarray:
    """A model that starts with sums of ramps has no need of the whole matrix."""
    if not isinstance(features, Joined):
        return model.means(features)
    if (
        isinstance(model, LayeredModel | BilinearModel)
        and model.basis.centres is None
        and len(features) > _FEW_PAIRS
    ):
        return model.means_from(partial(features.times, model.basis))
    return model.means(features.whole)


@dataclass(frozen=True)
class LevelledModel:
    """One model's mean over the actions, weighted by `shares`, plus another model.

    Only policy files of version 1 hold these, and no other model can say the same.
    """

    level: Model
    shares: np.ndarray
    effects: Model

    def means(self, features: np.ndarray) -> np.ndarray:
        return (self.level.means(features) @ self.shares)[:, None] + self.effects.means(features)


_TYPES: dict[str, type] = {
    "basis": Basis,
    "link": Link,
    "layered": LayeredModel,
    "bilinear": BilinearModel,
    "level_trees": LevelTrees,
    "sparse": SparseModel,
    "hurdle": HurdleModel,
    "shifted": ShiftedModel,
    "response_curves": ResponseCurves,
    "member": Member,
    "blend": Blend,
    "levelled": LevelledModel,
    "branching_trees": BranchingTrees,
    "crossing": Crossing,
    "token_layer": TokenLayer,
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
