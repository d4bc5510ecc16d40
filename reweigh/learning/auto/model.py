"""Fitted reward models, as plain arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from reweigh._support.strict_json import Document
from reweigh.learning.auto.links import Link
from reweigh.learning.auto.pooled_rounds import BLOCK, PooledRounds
from reweigh.models.basis import Basis

_FEW_ROWS = 16  # for which a loop over the trees costs more than their sums do


class Model(Protocol):
    """A dataclass of plain arrays."""

    def means(self, features: np.ndarray) -> np.ndarray:
        """The standardised mean reward of every action."""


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
class BoostedTrees:
    """A sum of trees, then a link. All nodes on one level of a tree ask the same question."""

    column: np.ndarray  # (trees, depth)
    threshold: np.ndarray  # (trees, depth); exceeding it at level d adds 2^d to the leaf's number
    leaves: np.ndarray  # (trees, 2^depth, actions)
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
class SparseModel:
    """A weighted sum of terms, then a link. A term is the product of two shifted ramps."""

    ramps: Basis
    shift: np.ndarray
    pairs: np.ndarray  # (2, terms)
    weights: np.ndarray  # (terms, actions)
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
class LevelledModel:
    """One model's mean over the actions, weighted by `shares`, plus another model.

    Only policy files of version 1 hold these.
    """

    level: Model
    shares: np.ndarray
    effects: Model
    link: Link

    def means(self, features: np.ndarray) -> np.ndarray:
        return (self.level.means(features) @ self.shares)[:, None] + self.effects.means(features)


def model_from_state(state: Document) -> Model:
    """Undo `dataclasses.asdict`."""
    if "usual" in state:
        parts = model_from_state(state["whether"]), model_from_state(state["how_much"])
        return HurdleModel(state["usual"], *parts)
    link = Link(**state["link"])
    if "pairs" in state:
        ramps = Basis(**state["ramps"])
        return SparseModel(ramps, state["shift"], state["pairs"], state["weights"], link)
    if "leaves" in state:
        return BoostedTrees(state["column"], state["threshold"], state["leaves"], link)
    if "level" in state:
        level, effects = model_from_state(state["level"]), model_from_state(state["effects"])
        return LevelledModel(level, state["shares"], effects, link)
    return LayeredModel(Basis(**state["basis"]), state["weights"], state["biases"], link)


@dataclass(frozen=True)
class BlendMember:
    name: str
    weight: float
    models: list[Model]  # averaged


def members_from_state(
    members: list[Document], model: Callable[[Document], Model] = model_from_state
) -> list[BlendMember]:
    return [
        BlendMember(each["name"], each["weight"], [*map(model, each["models"])]) for each in members
    ]


def blended_means(members: list[BlendMember], features: np.ndarray) -> np.ndarray:
    parts = (
        member.weight / len(member.models) * model.means(features)
        for member in members
        for model in member.models
    )
    return sum(parts, next(parts))


@dataclass(frozen=True)
class FittedModel:
    """A model, and the optimiser's own parameters, from which a like fit can start."""

    model: Model
    parameters: object = None


class Family(Protocol):
    """Models that differ only in their link and the strength of their penalty."""

    def penalties(self, link: Link) -> np.ndarray:
        """The penalties worth trying, the strongest first."""

    def fit(
        self, cells: PooledRounds, link: Link, penalty: float, start: FittedModel | None = None
    ) -> FittedModel:
        """Fit the cells that have weight."""

    def means(self, fit: FittedModel, start: int, stop: int) -> np.ndarray:
        """The fitted means of the contexts from `start` up to `stop`."""
