"""Which features a policy goes by, of those that the log shows to matter."""

import numpy as np
from scipy.special import ndtri

from reweigh.data.log import BanditLog, columns_of, header_of, held_log, rounds_of
from reweigh.data.rounds import join_rounds
from reweigh.evaluation.diagnostics._sampling import Ranges, stream
from reweigh.learning.scores import Scores
from reweigh.learning.task import advantages
from reweigh.policy.adapt import as_policy
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.matching import PolicyOnLog
from reweigh.protocols import AnyPolicy, PolicyLike

_PREDICTIONS, _MOST_FEATURES, _CELLS = 16_000, 100, 2_000_000
_TESTED_ROUNDS, _ALPHA = 100_000, 0.05


def telling_features(log: BanditLog) -> list[str]:
    """Those in some range of which an action's advantage differs by more than chance would give.

    With any number of features that are pure noise, one is named in about 5% of logs.
    """
    sample = evenly_spaced(log, min(_TESTED_ROUNDS, _CELLS // log.n_actions or 1))
    gains = advantages(Scores().matrix(sample), sample.masks)
    gains -= gains.mean(axis=0)
    found = []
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
        if ((centred @ sums) ** 2 > bar**2 * variance + 1e-12 * squares.sum()).any():
            found.append(name)
    return found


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


def evenly_spaced(log: BanditLog, count: int) -> BanditLog:
    rows = log.first_round + np.unique(np.linspace(0, len(log) - 1, count).astype(int))
    pieces = []
    for block in stream(log):
        inside = rows - block.first_round
        pieces.append(rounds_of(block).take(inside[(inside >= 0) & (inside < len(block))]))
    return held_log(header_of(log), join_rounds(pieces))


def _leanings(policy: AnyPolicy, sample: BanditLog, contexts: np.ndarray) -> np.ndarray:
    """A model's scores, which move even where its choice does not; otherwise the choices."""
    changed = held_log(header_of(sample), rounds_of(sample)._replace(contexts=contexts))
    if not isinstance(policy, LearnedPolicy) or policy.scorer is None or policy.tree:
        return PolicyOnLog(policy, changed).on(changed).probabilities
    offers = None if policy.by_label else changed.candidates
    scores = policy.offered(columns_of(changed), offers).scored().scores
    scores = np.where(np.isfinite(scores), scores, np.nan)  # -inf marks an action it never plays
    return np.nan_to_num(scores - np.nanmean(scores, axis=1, keepdims=True))
