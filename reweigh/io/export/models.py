"""The fitted reward models in a graph. Each function mirrors the method that it is named after."""

from functools import reduce, singledispatch
from operator import add

import numpy as np

from reweigh.io.export.tensors import Tensor, concatenate, tensor
from reweigh.models.basis import Basis
from reweigh.models.fitted import (
    MAX_LOGIT,
    BilinearModel,
    Blend,
    BranchingTrees,
    HurdleModel,
    LayeredModel,
    LevelledModel,
    LevelTrees,
    Link,
    ResponseCurves,
    ShiftedModel,
    SparseModel,
)

_VALUES_A_ROW = 1024  # of leaves, which are fetched for so many trees and outputs at a time


@singledispatch
def means(model: object, features: Tensor) -> Tensor:
    raise ValueError(f"a reward model of the kind {type(model).__name__} cannot be exported")


@means.register
def _blend(model: Blend, features: Tensor) -> Tensor:
    parts = (
        means(each, features) * (member.weight / len(member.models))
        for member in model.members
        for each in member.models
    )
    return reduce(add, parts)


@means.register
def _layered(model: LayeredModel, features: Tensor) -> Tensor:
    values = expand(model.basis, features)
    for layer, (weights, bias) in enumerate(zip(model.weights, model.biases, strict=True)):
        values = (values.at_least(0) if layer else values) @ weights + bias
    return _linked(model.link, values)


@means.register
def _bilinear(model: BilinearModel, features: Tensor) -> Tensor:
    inputs = expand(model.basis, features)
    products = (inputs[:, model.left] @ model.paired * inputs[:, model.right]).sum(1)
    return ((inputs * model.linear).sum(1) + model.bias + products)[:, None]


@means.register
def _level_trees(model: LevelTrees, features: Tensor) -> Tensor:
    count, size, width = model.leaves.shape
    outputs, step = tensor(0.0).broadcast(features.size(), width), _VALUES_A_ROW // width + 1
    for trees in (slice(first, first + step) for first in range(0, count, step)):
        above = features.apply("Transpose")[model.column[trees]] > model.threshold[trees, :, None]
        leaves = model.leaves[trees].astype(float)
        reached = (above * 2 ** np.arange(model.column.shape[1])[:, None]).sum(1)
        reached += size * np.arange(len(leaves))[:, None]
        outputs += tensor(leaves.reshape(-1, width))[reached].sum(0)
    return _linked(model.link, outputs)


@means.register
def _branching_trees(model: BranchingTrees, features: Tensor) -> Tensor:
    splits: list[tuple[float, ...]] = []  # a column, a threshold, and each side's `branch`
    leaves: list[float] = []

    def split(tree: int, node: int) -> int:
        """A tree that is one leaf gets a split too, which the operator needs."""
        low = model.child[tree, node]
        sides = [each for child in (low, low + bool(low)) for each in branch(tree, child)]
        splits.append((model.column[tree, node], model.threshold[tree, node], *sides))
        return len(splits) - 1

    def branch(tree: int, node: int) -> tuple[int, bool]:
        if model.child[tree, node]:
            return split(tree, node), False
        leaves.append(model.value[tree, node])
        return len(leaves) - 1, True

    roots = [split(tree, 0) for tree in range(len(model.child))]
    column, threshold, *links = zip(*splits, strict=True)
    names = "nodes_truenodeids", "nodes_trueleafs", "nodes_falsenodeids", "nodes_falseleafs"
    return features.apply(
        "TreeEnsemble",
        n_targets=1,
        tree_roots=roots,
        nodes_featureids=[*map(int, column)],
        nodes_splits=np.array(threshold, float),
        nodes_modes=np.zeros(len(splits), np.uint8),  # true is at or below the threshold
        leaf_weights=np.array(leaves, float),
        leaf_targetids=[0] * len(leaves),
        **{name: [*map(int, each)] for name, each in zip(names, links, strict=True)},
    )


@means.register
def _sparse(model: SparseModel, features: Tensor) -> Tensor:
    factors = expand(model.ramps, features) + model.shift
    terms = factors[:, model.pairs[0]] * factors[:, model.pairs[1]]
    return _linked(model.link, terms @ model.weights)


@means.register
def _hurdle(model: HurdleModel, features: Tensor) -> Tensor:
    return means(model.whether, features) * means(model.how_much, features) + model.usual


@means.register
def _levelled(model: LevelledModel, features: Tensor) -> Tensor:
    return means(model.level, features) @ model.shares[:, None] + means(model.effects, features)


@means.register
def _shifted(model: ShiftedModel, features: Tensor) -> Tensor:
    moved = features[:, -1:] + means(model.shift, features)
    return means(model.model, concatenate([features[:, :-1], moved], 1))


@means.register
def _response_curves(curves: ResponseCurves, features: Tensor) -> Tensor:
    model, shift = curves.model, tensor(0.0).broadcast(features.size(), 1)
    if isinstance(model, ShiftedModel):  # one shift serves all the knots
        shift = means(model.shift, concatenate([features, shift], 1))
        model = model.model
    at_knots = means(model, with_each(features, shift + curves.knots))
    return at_knots.reshape(features.size(), len(curves.knots)) @ curves.to_places


def with_each(features: Tensor, values: Tensor) -> Tensor:
    """Each row once for each of its values, which is then its last column."""
    rows = features[:, None].broadcast(1, values.size(1), 1)
    return concatenate([rows, values[:, :, None]], 2).apply("Flatten", axis=2)


def expand(basis: Basis, features: Tensor) -> Tensor:
    start, stop = basis.start, basis.stop
    ramps = (features[:, basis.column].clip(start, stop) - start) / (stop - start) - 0.5
    ramps *= basis.height
    if basis.centres is None:
        return ramps
    centres = basis.centres.astype(float)
    squares = ramps @ (-2 * centres.T) + (ramps * ramps).sum(1, True) + (centres**2).sum(axis=1)
    distance = squares.clip(0, 900).apply("Sqrt")
    return (distance + 1) * (-distance).apply("Exp")


def _linked(link: Link, outputs: Tensor) -> Tensor:
    if link.kind == "direct":
        return outputs
    if link.kind == "competing":
        odds = (outputs - outputs.max(1)).at_least(-MAX_LOGIT).apply("Exp")
        return odds / odds.sum(1, True) * link.span + link.low
    if link.kind == "bounded":
        steepness, intercept = link.sigmoid_scale
        outputs = outputs / steepness + intercept
    outputs = outputs.clip(-MAX_LOGIT, MAX_LOGIT)
    shares = (
        outputs.apply("Exp") if link.kind == "log" else tensor(1.0) / ((-outputs).apply("Exp") + 1)
    )
    return shares * link.span + link.low
