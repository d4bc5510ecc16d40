"""A small tree that imitates a policy, to say who gets which action."""

from typing import NamedTuple

import numpy as np

from reweigh.data.lineage import Lineage
from reweigh.data.log import BanditLog, columns_of, header_of, sample_of
from reweigh.learning.tree.learner import TreeLearner
from reweigh.learning.tree.nodes import Leaf, Node
from reweigh.learning.tree.policy import TreePolicy
from reweigh.models.featurizer import Featurizer
from reweigh.policy.matching import PolicyOnLog
from reweigh.policy.policy import LearnedPolicy, encoder_of, slots_of
from reweigh.protocols import AnyPolicy

_ROWS, _COLUMNS, _MOST_ACTIONS = 6000, 30, 100
_LEAST_LEAF, _WORTH_A_LEVEL = 0.03, 0.02


class Imitation(NamedTuple):
    policy: LearnedPolicy
    agreement: float | None  # None where it is the policy itself
    rules: list[tuple[str, str, float]]  # who, the action, and their share of the rounds


def imitate(policy: AnyPolicy, log: BanditLog) -> Imitation | None:
    """It is fitted to the policy's choices and sees no reward, so `log` can still judge it."""
    if (
        isinstance(policy, LearnedPolicy)
        and isinstance(policy.rule, TreePolicy)
        and not slots_of(policy)
    ):
        return Imitation(policy, None, _rules(policy, policy.rule))
    # Where the actions' features change, a rule about the context says little of who gets what.
    header = header_of(log)
    if len(header.true_labels) > _MOST_ACTIONS or len(log) < 4 or sample_of(log).offers is not None:
        return None
    sample = log[-_ROWS:]
    choices = PolicyOnLog(policy, log).on(sample).probabilities
    encoder = (
        encoder_of(policy)
        if isinstance(policy, LearnedPolicy)
        else Featurizer.fit(columns_of(sample))
    )
    features = encoder.transform(columns_of(sample)).copy()
    ties = np.abs((features - features.mean(axis=0)).T @ choices).sum(axis=1)
    features[:, np.argsort(-ties / (features.std(axis=0) + 1e-300))[_COLUMNS:]] = 0
    # Even rows fit each tree, and odd ones say how often it agrees.
    masks = np.ones(choices.shape, dtype=bool) if sample.masks is None else sample.masks
    fitting, checking = ([a[half::2] for a in (features, choices, masks)] for half in (0, 1))
    best: tuple[float, TreePolicy] | None = None
    for depth in (1, 2):
        learner = TreeLearner(depth, min_leaf=max(int(_LEAST_LEAF * len(sample) / 2), 1))
        tree = learner.fit(*fitting)
        agreement = float(
            np.vdot(tree.probabilities(*checking[::2]), checking[1]) / len(checking[1])
        )
        if best is None or agreement > best[0] + _WORTH_A_LEVEL:
            best = agreement, tree
    assert best is not None
    lineage = Lineage(log.run_id, 0, 0)
    small = LearnedPolicy(
        best[1], encoder=encoder, action_labels=log.action_labels, lineage=lineage
    )
    return Imitation(small, best[0], _rules(small, best[1]))


def _rules(policy: LearnedPolicy, tree: TreePolicy) -> list[tuple[str, str, float]]:
    rows = sum(leaf.rows for leaf in tree.leaves)

    def below(node: Node, conditions: list[str]) -> list[tuple[str, str, float]]:
        if isinstance(node, Leaf):
            who = " and ".join(conditions) or "everyone"
            return [(who, node.text(policy.action_labels), node.rows / rows)]
        low, high = encoder_of(policy).describe_split(node.feature, node.threshold)
        return below(node.low, [*conditions, low]) + below(node.high, [*conditions, high])

    return below(tree.root, [])
