"""What a policy goes by: a small tree that imitates it, and each feature's effect on it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from reweigh.data.lineage import Lineage
from reweigh.data.log import BanditLog, columns_of, header_of, held_log, rounds_of, sample_of
from reweigh.data.places import by_bin, by_place, offers_of
from reweigh.data.views import evenly_spaced
from reweigh.evaluation.diagnostics._sampling import Ranges
from reweigh.learning.scores import Scores
from reweigh.learning.task import Described, Task, advantages, fit_learner, inverse
from reweigh.learning.tree.learner import TreeLearner
from reweigh.models.features import Feature
from reweigh.models.featurizer import Featurizer
from reweigh.models.pairs import PairFeaturizer, named_count
from reweigh.models.screening import chance_of_ranges, telling_tokens
from reweigh.models.token_features import MISSING, DateFeature
from reweigh.policy.adapt import as_policy
from reweigh.policy.amounts import Amounts
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.matching import PolicyOnLog
from reweigh.policy.tree import Leaf, Node, TreePolicy
from reweigh.protocols import AnyPolicy, PolicyLike

_ROWS, _COLUMNS, _MOST_ACTIONS, _CELLS = 6000, 30, 100, 2_000_000
_LEAST_LEAF, _WORTH_A_LEVEL = 0.03, 0.02
_PREDICTIONS, _MOST_FEATURES = 16_000, 100
_TESTED_ROUNDS, _ALPHA = 100_000, 0.05


class Imitation(NamedTuple):
    policy: LearnedPolicy
    agreement: float | None  # None where it is the policy itself
    rules: list[tuple[str, str, float]]  # who, the action, and their share of the rounds


def imitate(policy: AnyPolicy, log: BanditLog) -> Imitation | None:
    """It is fitted to the policy's choices and sees no reward, so `log` can still judge it."""
    learned = policy if isinstance(policy, LearnedPolicy) else None
    if learned and learned.tree and not (learned.page or learned.support):
        return Imitation(learned, None, _rules(*learned.tree))
    fine, log = by_place(log), by_bin(log)
    header, sample = header_of(log), log[-_ROWS:]
    # Where the actions' features change, their names say little of who gets what.
    by_name = len(header.true_labels) <= _MOST_ACTIONS and sample_of(log).offers is None
    if len(log) < 4 or not (by_name or (header.catalogue and header.catalogue.features.names)):
        return None
    sample = sample[-max(_CELLS // sample.n_actions, 4) :]
    choices = PolicyOnLog(policy, fine).on(fine[-len(sample) :]).probabilities
    if header.grid and (grid := header_of(fine).grid):
        choices = choices @ grid.onto(header.grid)
    featurizer, offers = _featurizer(learned, sample, by_name), offers_of(sample)
    if featurizer.actions is not None:
        own = featurizer.actions.showing(featurizer.actions.commonest(_COLUMNS))
        featurizer = PairFeaturizer(featurizer.contexts, featurizer.known, own)
    pairs = featurizer.pairs(columns_of(sample), offers, wide=True)
    leanings = choices if by_name else pairs.sums(advantages(choices, pairs.mask))
    if pairs.tokens is not None:
        telling = telling_tokens(pairs.tokens[::2], leanings[::2], _COLUMNS, _ALPHA)
        featurizer = featurizer.with_contexts(featurizer.contexts.showing(telling))
        pairs = featurizer.pairs(columns_of(sample), offers)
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
    small.amounts = Amounts(header.grid, False) if header.grid else None
    assert small.tree is not None
    return Imitation(small, agreement, _rules(*small.tree))


def _featurizer(policy: LearnedPolicy | None, log: BanditLog, by_name: bool) -> PairFeaturizer:
    """The policy's own where it has one, so that the tree reads no column that it does not."""
    if policy is not None and not (by_name or policy.by_label):
        return policy.featurizer
    contexts = (
        Featurizer.fit(columns_of(log), header_of(log).kinds)
        if policy is None
        else policy.featurizer.contexts
    )
    if by_name:
        return PairFeaturizer(contexts, log.action_labels)
    return PairFeaturizer.fit(log).with_contexts(contexts)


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


def telling_features(log: BanditLog) -> list[str]:
    """Those in some range of which an action's advantage differs by more than chance would give.

    With any number of features that are pure noise, one is named in about 5% of logs.
    """
    log = by_bin(log) if log.action_range else log
    sample = evenly_spaced(log, min(_TESTED_ROUNDS, _CELLS // log.n_actions or 1))
    gains = advantages(Scores().matrix(sample), sample.masks)
    gains -= gains.mean(axis=0)
    featurizer, found = Featurizer.fit(columns_of(sample), header_of(log).kinds), []
    alpha = _ALPHA / len(log.feature_names)
    for name, values in zip(log.feature_names, columns_of(sample).matrix.T, strict=True):
        ranges = Ranges.of(values, log.categories.get(name))
        bins = ranges.members.shape[1]
        counts = np.bincount(ranges.bins, minlength=bins)
        sums, squares = (
            np.column_stack([np.bincount(ranges.bins, column, bins) for column in terms.T])
            for terms in (gains, gains**2)
        )
        centred = ranges.members - (ranges.members @ counts / len(sample))[:, None]
        # In a range where an action was seldom played, its own terms understate the noise.
        variance = np.maximum(
            centred**2 @ squares, np.outer(centred**2 @ counts, gains.var(axis=0))
        )
        bar = -ndtri(_ALPHA / 2 / len(log.feature_names) / variance.size)
        if ((centred @ sums) ** 2 > bar**2 * variance + 1e-12 * squares.sum()).any() or any(
            _tells(f, sample, gains, alpha) for f in featurizer.features if f.name == name
        ):
            found.append(name)
    return found


def _tells(feature: Feature, log: BanditLog, gains: np.ndarray, alpha: float) -> bool:
    """Whether its tokens do, or the part of a date that it is."""
    alone, gains = Featurizer([feature]), gains[:, :_MOST_ACTIONS]
    if isinstance(feature, DateFeature) and feature.part != MISSING:
        return chance_of_ranges(alone.transform(columns_of(log))[:, 0], gains) < alpha / 4
    tokens = alone.tokens(columns_of(log))
    return tokens is not None and len(telling_tokens(tokens, gains, 1, alpha)) > 0


def feature_effects(policy: AnyPolicy, log: BanditLog) -> dict[str, float]:
    """How far the policy moves when one feature is shuffled, as a share of how far when all are.

    It rests on a sample of rounds, and is given for at most 100 of the `telling_features`.
    """
    if not isinstance(policy := as_policy(policy), PolicyLike) or not log.feature_names:
        return {}
    if header_of(log).offer_size is not None:  # no action is offered often enough to test
        return {}
    wanted = _PREDICTIONS // min(len(log.feature_names), _MOST_FEATURES)
    sample = evenly_spaced(log, min(wanted, 2_000, _CELLS // log.n_actions or 1))
    own = rounds_of(sample).contexts
    others = own[_far_partners(len(own))]
    usual = _leanings(policy, sample, own)
    whole = np.abs(_leanings(policy, sample, others) - usual).sum() or 1.0
    effects = {}
    for column in map(log.feature_names.index, telling_features(log)[:_MOST_FEATURES]):
        swapped = own.copy()
        swapped[:, column] = others[:, column]
        moved = np.abs(_leanings(policy, sample, swapped) - usual).sum()
        effects[log.feature_names[column]] = float(moved / whole)
    return effects


def _far_partners(count: int) -> np.ndarray:
    """A fixed shuffle, by the golden ratio, which follows no cycle that a log may have."""
    return np.argsort(np.arange(1, count + 1) * (5**0.5 - 1) / 2 % 1)


def _leanings(policy: AnyPolicy, sample: BanditLog, contexts: np.ndarray) -> np.ndarray:
    """A model's scores, which move even where its choice does not; otherwise the choices."""
    changed = held_log(header_of(sample), rounds_of(sample)._replace(contexts=contexts))
    if not isinstance(policy, LearnedPolicy) or policy.scorer is None or policy.tree:
        return PolicyOnLog(policy, changed).on(changed).probabilities
    offers = None if policy.by_label else changed.candidates
    scores = policy.offered(columns_of(changed), offers).scored().scores
    scores = np.where(np.isfinite(scores), scores, np.nan)  # -inf marks an action it never plays
    return np.nan_to_num(scores - np.nanmean(scores, axis=1, keepdims=True))
