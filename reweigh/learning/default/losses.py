"""Each link's loss, with its slope and curvature, and how a link's own numbers are fitted.

For "direct" the loss is the squared error. For "bounded" it is the quasi-likelihood for the
variance `p(1-p) + noise`. For "competing" it is the likelihood of all of a context's rewards,
summed over which action holds the prize. The rewards then have one distribution where the action
played held it, and another where it did not. Both are histograms, fitted by
expectation-maximisation, so they may have any shape.
"""

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.learning.default.rounds import PooledRounds
from reweigh.models.fitted import MAX_LOGIT, Link

_BINS = 16
_ROUNDS_A_BIN = 100  # at least
_STEPS = 12
_MAX_LOG_ODDS = 7.0  # no group is trusted further, in case the prize is not quite fixed
_DIRECT, _BOUNDED, COMPETING = range(3)
NO_CURVATURE = np.empty((0, 0), np.float32)

# The contexts' first groups; the groups' actions, targets and weights; the link's kind and numbers.
Loss = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int, np.ndarray]


def loss_of(pooled: PooledRounds, link: Link) -> tuple[Loss, np.ndarray]:
    """What `to_slopes` needs, and each context's weight in the loss."""
    kind = ("direct", "bounded", "competing").index(link.kind)
    targets, weights, numbers = (pooled.reward - link.low) / link.span, pooled.weight, np.zeros(4)
    totals = np.bincount(pooled.context, weights)
    if kind == COMPETING:  # repeats tell more surely who holds a prize, but it is one prize
        bins = np.searchsorted(link.edges, pooled.rounds.reward)
        targets = _odds(np.asarray(link.log_odds), bins, pooled)
        weights, totals = np.sign(weights), np.sign(totals)
    elif kind == _BOUNDED:
        steepness, intercept = link.sigmoid_scale
        # In this unit the loss is the direct one near the mean, so penalties carry over.
        unit = link.span * steepness + link.span**2 * link.noise
        numbers[:] = steepness, intercept, np.sqrt(link.noise + 0.25) - 0.5, unit
    return (pooled.starts, pooled.action, targets, weights, kind, numbers), totals


@compiled(nogil=True, fastmath=True, error_model="numpy")
def exponentiate(outputs: np.ndarray) -> None:
    """exp of each output less its row's greatest, by a polynomial that vector units can run."""
    for row in range(len(outputs)):
        top = outputs[row, 0]
        for k in range(outputs.shape[1]):
            top = max(top, outputs[row, k])
        for k in range(outputs.shape[1]):
            outputs[row, k] -= top
    flat = outputs.reshape(-1)
    for i in range(len(flat)):
        x = max(np.float64(flat[i]), -MAX_LOGIT) / 256
        y = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24)))
        for _ in range(8):
            y *= y
        flat[i] = y


@compiled(nogil=True, fastmath=True, error_model="numpy")
def to_slopes(
    outputs: np.ndarray, contexts: np.ndarray, loss: Loss, curvature: np.ndarray
) -> float:
    """Return the loss of some contexts, and overwrite their float32 `outputs` with its slopes.

    `curvature` is filled with second derivatives, unless it is `NO_CURVATURE`.
    """
    starts, actions, targets, weights, kind, numbers = loss
    steepness, intercept, margin, unit = numbers[0], numbers[1], numbers[2], numbers[3]
    n_actions, bends = outputs.shape[1], len(curvature) > 0
    pulls, total = np.empty(n_actions), 0.0
    if kind == COMPETING:
        exponentiate(outputs)
    curvature.fill(0)
    for row in range(len(outputs)):
        first, last = starts[contexts[row]], starts[contexts[row] + 1]
        kept = np.float32(0)  # of each output, in its slope
        if kind == COMPETING:
            before = 0.0
            for k in range(n_actions):
                before += outputs[row, k]
            after, weight = before, weights[first]
            for i in range(first, last):
                pulls[i - first] = outputs[row, actions[i]] * (1 - targets[i])
                after -= pulls[i - first]
            total += weight * np.log(before / after)
            for i in range(last - first):
                pulls[i] *= weight / after
            kept = np.float32(weight * (1 / before - 1 / after))
            if bends:  # as if the winner were seen, which is an upper bound
                for k in range(n_actions):
                    share = outputs[row, k] / before
                    curvature[row, k] = weight * share * (1 - share)
        else:
            for i in range(first, last):
                mean, target, weight = np.float64(outputs[row, actions[i]]), targets[i], weights[i]
                rise = variance = 1.0
                if kind == _DIRECT:
                    total += weight * (mean - target) ** 2 / 2
                else:
                    logit = min(max(mean / steepness + intercept, -MAX_LOGIT), MAX_LOGIT)
                    mean = 1 / (1 + np.exp(-logit))
                    above, below = mean + margin, 1 + margin - mean
                    rise, variance = mean * (1 - mean) / steepness, above * below / unit
                    fit = (target + margin) * np.log(above) + (1 + margin - target) * np.log(below)
                    total -= weight * unit * fit / (1 + 2 * margin)
                pulls[i - first] = weight * rise * (mean - target) / variance
                if bends:
                    curvature[row, actions[i]] = weight * rise * rise / variance
        for k in range(n_actions):
            outputs[row, k] *= kept
        for i in range(first, last):
            outputs[row, actions[i]] += pulls[i - first]
    return total


def plain_links(pooled: PooledRounds) -> list[Link]:
    """The direct link, and the bounded one where most rewards are the least or the greatest."""
    rewards = pooled.rounds.reward
    at_an_end = (rewards == rewards.min()) | (rewards == rewards.max())
    if at_an_end.mean() > 0.5 and rewards.min() < 0 < rewards.max():
        return [Link(), bounded_link(rewards)]
    return [Link()]


def bounded_link(rewards: np.ndarray) -> Link:
    """The bounded link over the range of `rewards`, which are standardised and not constant."""
    low, span = float(rewards.min()), float(np.ptp(rewards))
    binomial = -low * (low + span) / span**2
    return Link("bounded", low, span, max(1 / span**2 - binomial, 0.0) + 0.2 * binomial + 2e-3)


def first_competing_link(pooled: PooledRounds, means: np.ndarray) -> Link:
    """A guess from another model's `means`, whose extremes stand for winning and losing."""
    played = means[pooled.context, pooled.action]
    low, high = means.min(axis=1).mean(), np.quantile(played, 0.75)
    shares = np.clip((means - min(low, high)) / max(high - low, 1e-6), 1e-3, 1) ** 2
    return _competing_link(pooled, shares / shares.sum(axis=1, keepdims=True))


def refined_competing_link(link: Link, pooled: PooledRounds, means: np.ndarray) -> Link:
    """The link that best explains the rewards, given the `means` of a model fitted under `link`."""
    return _competing_link(pooled, np.maximum((means - link.low) / link.span, 1e-6))


def _competing_link(pooled: PooledRounds, shares: np.ndarray) -> Link:
    rewards = pooled.rounds.reward
    count = int(np.clip(len(rewards) // _ROUNDS_A_BIN, 2, _BINS))
    below_top = rewards[rewards < rewards.max()].max(initial=rewards.min())
    edges = np.quantile(rewards, np.arange(1, count) / count, method="lower")
    edges = np.unique(np.minimum(edges, below_top))
    bins = np.searchsorted(edges, rewards)
    sizes = np.bincount(bins, minlength=len(edges) + 1)
    held = prior = shares[pooled.context, pooled.action].astype(float)
    for _ in range(_STEPS):
        wins = np.bincount(bins, held[pooled.rounds.group], len(sizes))
        won, lost = wins + 0.5, sizes - wins + 0.5
        log_odds = np.log(won / won.sum()) - np.log(lost / lost.sum())
        joint = prior * _odds(log_odds, bins, pooled)
        unplayed = np.maximum(1 - np.bincount(pooled.context, prior), 0)
        held = joint / (unplayed + np.bincount(pooled.context, joint))[pooled.context]
    winners = held * pooled.count + 1e-9
    low, high = (
        np.average(pooled.reward, weights=w) for w in (pooled.count - winners + 2e-9, winners)
    )
    span = max(float(high - low), 0.01)
    return Link("competing", float(low), span, 0.0, edges.tolist(), log_odds.tolist())


def _odds(log_odds: np.ndarray, bins: np.ndarray, pooled: PooledRounds) -> np.ndarray:
    """How many times as likely each group's rewards are if its action holds the prize."""
    total = np.bincount(pooled.rounds.group, log_odds[bins], len(pooled.count))
    return np.exp(np.clip(total, -_MAX_LOG_ODDS, _MAX_LOG_ODDS))
