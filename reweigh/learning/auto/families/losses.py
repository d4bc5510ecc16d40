"""The loss of a model's outputs under a link, with its slope and curvature.

For "direct" it is the squared error. For "bounded" it is the quasi-likelihood for the variance
`p(1-p) + noise`. For "competing" it is the likelihood of all of a context's rewards, summed over
which action holds the prize.
"""

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.learning.auto.links import MAX_LOGIT, Link
from reweigh.learning.auto.pooled_rounds import PooledRounds
from reweigh.learning.auto.prize import cell_odds

_DIRECT, _BOUNDED, _COMPETING = range(3)
NO_CURVATURE = np.empty((0, 0), np.float32)

# The contexts' first cells; the cells' actions, targets and weights; the link's kind and numbers.
Loss = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int, np.ndarray]


def loss_of(cells: PooledRounds, link: Link) -> tuple[Loss, np.ndarray]:
    """What `to_slopes` needs, and each context's weight in the loss."""
    kind = ("direct", "bounded", "competing").index(link.kind)
    targets, weights, numbers = (cells.reward - link.low) / link.span, cells.weight, np.zeros(4)
    totals = np.bincount(cells.context, weights)
    if kind == _COMPETING:  # repeats tell more surely who holds a prize, but it is one prize
        targets, weights, totals = cell_odds(link, cells), np.sign(weights), np.sign(totals)
    elif kind == _BOUNDED:
        steepness, intercept = link.sigmoid_scale
        # In this unit the loss is the direct one near the mean, so penalties carry over.
        unit = link.span * steepness + link.span**2 * link.noise
        numbers[:] = steepness, intercept, np.sqrt(link.noise + 0.25) - 0.5, unit
    return (cells.starts, cells.action, targets, weights, kind, numbers), totals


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
    if kind == _COMPETING:
        exponentiate(outputs)
    curvature.fill(0)
    for row in range(len(outputs)):
        first, last = starts[contexts[row]], starts[contexts[row] + 1]
        kept = np.float32(0)  # of each output, in its slope
        if kind == _COMPETING:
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
