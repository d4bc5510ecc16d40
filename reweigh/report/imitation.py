"""A small tree that imitates a policy, to say who gets which action."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from reweigh.data.lineage import Lineage
from reweigh.data.log import BanditLog, by_place, columns_of, header_of, offers_of, sample_of
from reweigh.learning.task import Described, Task, advantages, fit_learner, inverse
from reweigh.learning.tree.learner import TreeLearner
from reweigh.models.featurizer import Featurizer
from reweigh.models.pairs import PairFeaturizer, named_count
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.matching import PolicyOnLog
from reweigh.policy.tree import Leaf, Node, TreePolicy
from reweigh.protocols import AnyPolicy

_ROWS, _COLUMNS, _MOST_ACTIONS, _CELLS = 6000, 30, 100, 2_000_000
_LEAST_LEAF, _WORTH_A_LEVEL = 0.03, 0.02


class Imitation(NamedTuple):
    policy: LearnedPolicy
    agreement: float | None  # None where it is the policy itself
    rules: list[tuple[str, str, float]]  # who, the action, and their share of the rounds


def imitate(policy: AnyPolicy, log: BanditLog) -> Imitation | None:
    """It is fitted to the policy's choices and sees no reward, so `log` can still judge it."""
    learned = policy if isinstance(policy, LearnedPolicy) else None
    if learned and learned.tree and not learned.page:
        return Imitation(learned, None, _rules(*learned.tree))
    header, sample = header_of(log), by_place(log)[-_ROWS:]
    # Where the actions' features change, their names say little of who gets what.
    by_name = len(header.true_labels) <= _MOST_ACTIONS and sample_of(log).offers is None
    if len(log) < 4 or not (by_name or (header.catalogue and header.catalogue.features.names)):
        return None
    sample = sample[-max(_CELLS // sample.n_actions, 4) :]
    choices = PolicyOnLog(policy, by_place(log)).on(sample).probabilities
    featurizer, offers = _featurizer(learned, sample, by_name), offers_of(sample)
    pairs = featurizer.pairs(columns_of(sample), offers)
    leanings = choices if by_name else pairs.sums(advantages(choices, pairs.mask))
    pairs = replace(pairs, contexts=_telling(pairs.contexts, leanings))
    described = None if by_name else Described(offers, pairs, named_count(pairs, sample.actions))
    task = Task(pairs.contexts, choices, pairs.mask, described=described)
    # Even rows fit each tree, and odd ones say how often it agrees.
    fitting, checking, best = task[::2], task[1::2], []
    for depth in (1, 2):
        learner = TreeLearner(depth, min_leaf=max(int(_LEAST_LEAF * len(sample) / 2), 1))
        rule = fit_learner(learner, fitting)
        best.append((float((checking.played(rule) * checking.scores).sum(axis=1).mean()), rule))
    agreement, rule = best[best[1][0] > best[0][0] + _WORTH_A_LEVEL]
    small = LearnedPolicy(rule, featurizer, header.true_labels, Lineage(log.run_id, 0, 0))
    assert small.tree is not None
    return Imitation(small, agreement, _rules(*small.tree))


def _featurizer(policy: LearnedPolicy | None, log: BanditLog, by_name: bool) -> PairFeaturizer:
    """The policy's own where it has one, so that the tree reads no column that it does not."""
    if policy is not None and not (by_name or policy.by_label):
        return policy.featurizer
    contexts = Featurizer.fit(columns_of(log)) if policy is None else policy.featurizer.contexts
    if by_name:
        return PairFeaturizer(contexts, log.action_labels)
    fitted = PairFeaturizer.fit(log)
    return PairFeaturizer(contexts, fitted.known, fitted.actions)


def _telling(contexts: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """With zeros for all but the columns that go most with the choices, for a short search."""
    ties = np.abs((contexts - contexts.mean(axis=0)).T @ choices) @ inverse(choices.std(axis=0))
    ranks = np.argsort(np.argsort(-ties * inverse(contexts.std(axis=0))))
    return np.where(ranks < _COLUMNS, contexts, 0.0)


def _rules(tree: TreePolicy, names: PairFeaturizer) -> list[tuple[str, str, float]]:
    rows = sum(leaf.rows for leaf in tree.leaves)

    def below(node: Node, conditions: list[str]) -> list[tuple[str, str, float]]:
        if isinstance(node, Leaf):
            return [
                (" and ".join(conditions) or "everyone", node.text(names.known), node.rows / rows)
            ]
        low, high = names.contexts.describe_split(node.feature, node.threshold)
        return below(node.low, [*conditions, low]) + below(node.high, [*conditions, high])

    return below(tree.root, [])
