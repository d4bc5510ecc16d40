"""Scorers in a graph: from encoded contexts and offers to a score for each place."""

from dataclasses import dataclass, replace
from functools import singledispatch

import numpy as np

from reweigh.io.export.features import EncodedColumns
from reweigh.io.export.hashes import key_places, row_keys
from reweigh.io.export.models import expand, means
from reweigh.io.export.sparse import COLUMNS, SparseTensor, TokenTensors
from reweigh.io.export.tensors import Tensor, arange, concatenate, tensor, where
from reweigh.models.fitted import BranchingTrees
from reweigh.models.token_layer import Crossing, TokenLayer
from reweigh.policy.ensemble import ContextCorrections, Ensemble, PairColumns
from reweigh.policy.graph import GraphPolicy
from reweigh.policy.scorers import ClassifierPolicy, Criteria, LinearPolicy
from reweigh.policy.tree import Leaf, Node, TreePolicy

_ADVICE = "Serve it with `predict`, or learn with 'auto', 'tree', 'softmax' or a TorchLearner"


@dataclass(frozen=True, eq=False)
class PairTensors:
    """As `Pairs`, but `rows`, `identities` and `mask` are all of shape (n, S)."""

    contexts: EncodedColumns
    actions: EncodedColumns | None
    rows: Tensor  # of the actions' columns, also in an empty place
    identities: Tensor
    mask: Tensor

    @property
    def features(self) -> Tensor:
        """Of shape (n, S, q)."""
        assert self.actions is not None
        return self.actions.dense[self.rows]

    @property
    def rounds(self) -> Tensor:
        """The round of each place, with all the places end to end."""
        return arange(self.rows.size())[:, None].broadcast(1, self.rows.size(1)).ravel()

    @property
    def firsts(self) -> Tensor:
        """Each round's first place that is filled, among all of those."""
        return arange(self.rows.size()) * self.rows.size(1) + self.mask.argmax(1)

    def to_places(self, by_action: Tensor, unknown: float) -> Tensor:
        return where(self.identities >= 0, by_action.along_rows(self.identities), unknown)

    def widened(self, context_like: np.ndarray) -> Tensor:
        """The contexts, with these of the candidates' columns."""
        assert self.actions is not None
        own = self.actions.dense[self.rows.ravel()[self.firsts], context_like]
        return concatenate([self.contexts.dense, own], 1)

    def products(self, directions: Tensor) -> Tensor:
        """A direction weighs a candidate's features, and then the first of the known actions."""
        assert self.actions is not None
        width = len(self.actions.featurizer.names)
        named = concatenate([directions[:, width:], tensor(0.0).broadcast(directions.size(), 1)], 1)
        own = named.along_rows(self.identities.at_most(named.size(1) - 1))
        return (self.features * directions[:, None, :width]).sum(2) + own


@singledispatch
def by_action(rule: object, contexts: Tensor) -> Tensor:
    """The scores of fixed actions, for a matrix of contexts."""
    raise ValueError(
        f"this policy's rule is your own {type(rule).__name__}, which is Python code. {_ADVICE}"
    )


@by_action.register
def _classifier(rule: ClassifierPolicy, contexts: Tensor) -> Tensor:
    names = " and ".join({type(each).__name__: None for each in rule.estimators})
    raise ValueError(
        f"this policy holds a scikit-learn classifier ({names or 'unfitted'}), which cannot be "
        f"exported. {_ADVICE}"
    )


@by_action.register
def _linear(rule: LinearPolicy, contexts: Tensor) -> Tensor:
    return contexts @ rule.weights + rule.intercepts


@by_action.register
def _network(rule: GraphPolicy, contexts: Tensor) -> Tensor:
    logits = contexts.through(rule.graph).astype(float)
    return logits.unless(~(logits.apply("Abs") < np.inf), "the network's logits are not finite")


@by_action.register
def _tree(rule: TreePolicy, contexts: Tensor) -> Tensor:
    nodes: list[Node] = [rule.root]
    splits, ranks = [], []
    for node in nodes:
        if isinstance(node, Leaf):
            splits.append((0, 0.0, 0))
            ranks.append(-np.argsort(node.ranking))
        else:
            splits.append((node.feature, node.threshold, len(nodes)))
            ranks.append(np.zeros(rule.shape[1], int))
            nodes += [node.low, node.high]
    column, threshold, child = (np.array([each]) for each in zip(*splits, strict=True))
    numbered = BranchingTrees(column, threshold, child, np.arange(len(nodes))[None])
    return tensor(np.array(ranks, float))[means(numbered, contexts)[:, 0].astype(int)]


@by_action.register
def _ensemble(rule: Ensemble, rows: Tensor) -> Tensor:
    found = means(rule.blend, rows)
    if rule.corrections:
        found += _corrections(rule.corrections, rows, rule.shape[1])
    if rule.level:
        found += means(rule.level, rows)
    return found + rule.offsets[:-1]


@singledispatch
def score(rule: object, pairs: PairTensors) -> Tensor:
    """As `Scorer.score`."""
    return pairs.to_places(by_action(rule, pairs.contexts.dense), -np.inf)


@score.register
def _linear_score(rule: LinearPolicy, pairs: PairTensors) -> Tensor:
    if pairs.actions is None:
        return pairs.to_places(_linear(rule, pairs.contexts.dense), -np.inf)
    return pairs.products(_linear(rule, pairs.widened(rule.context_like)))


@score.register
def _criteria_score(rule: Criteria, pairs: PairTensors) -> Tensor:
    chosen = by_action(rule.policy, pairs.widened(rule.context_like)).argmax(1)
    return pairs.products(tensor(rule.directions)[chosen])


@score.register
def _ensemble_score(rule: Ensemble, pairs: PairTensors) -> Tensor:
    if rule.columns is None:
        rows = pairs.contexts.dense
        if rule.tokens and pairs.contexts.tokens is not None:
            rows = _widened(rule.tokens, rows, pairs.contexts.tokens)
        return pairs.to_places(_ensemble(rule, rows), rule.offsets[-1])
    rows = _pair_rows(rule.columns, pairs)
    if rule.tokens and rule.tokens.crossing:
        rows = _widened(rule.tokens, rows, _crossed(rule.tokens.crossing, pairs, rows))
    found = means(rule.blend, rows).apply("Reshape", pairs.rows.shape, allowzero=1)
    found += tensor(rule.effects)[pairs.identities]
    if rule.level:
        found += means(rule.level, rows[pairs.firsts])
    return found + tensor(rule.offsets)[pairs.identities]


def _corrections(corrections: ContextCorrections, rows: Tensor, n_actions: int) -> Tensor:
    keys, context = np.unique(corrections.key, return_inverse=True)
    entries = context * n_actions + corrections.action
    wanted = key_places(row_keys(rows), keys)[:, None] * n_actions + np.arange(n_actions)
    found = wanted.lookup({entry: place for place, entry in enumerate(entries.tolist())})
    return tensor(np.append(corrections.correction, 0.0))[found]


def _pair_rows(columns: PairColumns, pairs: PairTensors) -> Tensor:
    """As `PairColumns.rows`, for all the places end to end."""
    assert pairs.actions is not None
    features, rounds = pairs.actions.dense[pairs.rows.ravel()], pairs.rounds
    is_named = pairs.identities.ravel()[:, None].equals(np.arange(columns.named))
    parts = [pairs.contexts.dense[rounds], features, is_named]
    if len(columns.relative):
        terms = pairs.features[:, :, columns.relative]
        terms *= (pairs.mask / pairs.mask.sum(1, keepdims=True).at_least(1))[:, :, None]
        usual = terms.cumsum(1)[:, -1][rounds]  # added in order, since a tree may split on a bit
        gaps = features[:, columns.relative] - usual
        parts.append(where(gaps.apply("Abs") > usual.apply("Abs") * 1e-12, gaps, 0))
    return concatenate(parts, 1)


def _widened(layer: TokenLayer, rows: Tensor, tokens: TokenTensors | SparseTensor) -> Tensor:
    """With the layer's `columns`."""
    sums = tokens.times(tensor(layer.weights.astype(float))).astype(np.float32)
    return concatenate([rows, *[tokens.flags(layer.shown)] * bool(len(layer.shown)), sums], 1)


def _crossed(crossing: Crossing, pairs: PairTensors, rows: Tensor) -> SparseTensor:
    """As `Crossing.tokens`."""
    assert pairs.actions is not None and crossing.keys is not None
    inputs, reach, own = expand(crossing.basis, rows), crossing.reach, pairs.rows.ravel()
    ones = tensor(1.0).broadcast(rows.size(), 1)
    left, right = (
        SparseTensor.of(concatenate([ones, inputs[:, side]], 1)).leading(reach + 1)
        for side in (crossing.left, crossing.right)
    )
    first, second = 1 + len(crossing.left), 1 + len(crossing.right)
    ours, theirs = (
        side.tokens and side.tokens.product() for side in (pairs.contexts, pairs.actions)
    )

    def terms(tokens: SparseTensor, chosen: Tensor, most: int, start: int) -> SparseTensor:
        kept = tokens.signs().leading(most).take(chosen)
        return replace(kept, column=kept.column + start)

    parts = []
    if ours:
        parts.append(_products(terms(ours, pairs.rounds, 8 * reach, first), right))
    if theirs:
        parts.append(_products(left, terms(theirs, own, 8 * reach, second)))
    if ours and theirs and pairs.contexts.tokens:
        sides = terms(ours, pairs.rounds, reach, first), terms(theirs, own, reach, second)
        twin, other = map(tensor, crossing.twins)
        twins = SparseTensor.listing(twin, other, pairs.contexts.tokens.width)
        alike = (ours @ twins.merged()).take(pairs.rounds).dot(theirs.take(own))
        parts += [_products(*sides), SparseTensor.of(alike[:, None])]
    return SparseTensor.sum_of(parts).only(crossing.keys)


def _products(left: SparseTensor, right: SparseTensor) -> SparseTensor:
    """Of each entry of a row of `left` with each of the same row of `right`."""
    partners = right.take(left.row)
    own = partners.row
    columns = left.column[own] * COLUMNS + partners.column
    return SparseTensor(left.row[own], columns, left.value[own] * partners.value, left.height)
