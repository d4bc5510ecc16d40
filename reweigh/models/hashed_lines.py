"""Lines on hashed tokens, which learn a round at a time in a table of fixed size.

Each weight has a mean and a precision of its own, and no covariance with the others. A term is the
tokens of one side, or their products with those of a second. It has three lines for each action:

- A cautious one, on top of a line that all the actions share. It suits small effects in much noise.
- A bold one, for rewards that the tokens nearly settle.
- One in the log-odds that this action is the one that pays, if any does. A success of one action
  then tells against all the others.
"""

from typing import NamedTuple

import numpy as np

from reweigh._support.compiling import compiled

LINES, _CONTEST = 3, 2
NO_SIDE, PLAIN_SIDE, TEXT_SIDE, CODE_SIDE, WHOLE_SIDE = range(5)
# For each line, beside noise of variance 1.
_OWN, _SHARED = (0.05, 4.0, 12.0), (0.03, 0.0, 0.0)  # a weight's prior variance
_CONSTANT = 8.0, 1.0, 0.05  # the feature that every round has
_GAIN = 1.0, 4.0, 4.0  # of a round's precision. Tokens come together, so each is known sooner
_SUREST = 1e9, 100.0, 100.0  # over the prior's precision, so that a change is still followed
_DOUBT = 1.0, 0.5, 0.25  # the share of its deviation that is worth exploring
_DAMPING = 0.3  # of a step in the log-odds
_TEXT_PIECE, _CODE_PIECE = 0.67, 0.3  # beside a whole token
_BRIEF = 32  # whole tokens, to which a side is cut in products


class Bags(NamedTuple):
    """The tokens of some rounds. A side is its type, and two numbers that say where it is here."""

    tokens: np.ndarray  # end to end, as each `Reading` gives them
    ends: np.ndarray  # of those: all the rounds of the first reading, and so on
    keys: np.ndarray  # (rounds, columns): a token for each plain number or category
    values: np.ndarray
    sides: np.ndarray  # (terms, 2, 3)
    counts: np.ndarray  # the rounds that had each token, and last all the rounds


def empty_table(n_actions: int) -> np.ndarray:
    """By token: the lines, their means and their added precisions, and the actions and `shared`."""
    cells = min(max(2**17 * (n_actions + 1), 2**20), 2**22)
    return np.zeros((cells // (n_actions + 1) + 1, LINES, 2, n_actions + 1), np.float32)


@compiled(error_model="numpy")
def forecast_lines(
    table: np.ndarray, bounds: np.ndarray, noise: float, *parts: np.ndarray
) -> np.ndarray:
    """Means, and deviations over the noise's: (2, rounds, the lines of all terms, actions).

    The rewards lie within `bounds`. The bags come in `parts`, since a tuple is slow to pass.
    """
    bags, actions = Bags(*parts), table.shape[3] - 1
    low, span = bounds[0], bounds[1] - bounds[0]
    out = np.empty((2, len(bags.keys), len(bags.sides) * LINES, actions))
    for row in range(len(bags.keys)):
        for term in range(len(bags.sides)):
            slots, values = _features(bags, row, term, len(table))
            means, variances = _heights(table, slots, values)
            for line in range(LINES):
                for action in range(actions):
                    mean, slope = means[line, action], 1.0
                    if line == _CONTEST:
                        mean, slope = low + span * mean, span * mean * (1 - mean) / noise
                    deviation = _DOUBT[line] * slope * np.sqrt(variances[line, action])
                    out[0, row, term * LINES + line, action] = mean
                    out[1, row, term * LINES + line, action] = deviation
    return out


@compiled()
def add_weighted(each: np.ndarray, weights: np.ndarray, below: np.ndarray, start: int) -> None:
    """Into `below`, from its row `start` on. There are weights for the means and for the
    deviations, and the first of each is that of the forecast below."""
    for row in range(each.shape[1]):
        for action in range(each.shape[3]):
            level = below[0, start + row, action]
            mean = level + weights[0, 0] * (below[1, start + row, action] - level)
            for line in range(each.shape[2]):
                mean += weights[0, 1 + line] * (each[0, row, line, action] - level)
                below[2, start + row, action] += weights[1, 1 + line] * each[1, row, line, action]
            below[1, start + row, action] = mean


@compiled(error_model="numpy")
def learn_lines(
    table: np.ndarray,
    bags: Bags,
    first_term: int,
    actions: np.ndarray,
    rewards: np.ndarray,
    shares: np.ndarray,
    is_again: bool,
) -> None:
    """`shares` are the rewards from 0 to 1. Rounds that come again make no weight more certain."""
    width = table.shape[3]
    for row in range(len(actions)):
        for term in range(first_term, len(bags.sides)):
            slots, values = _features(bags, row, term, len(table))
            means, variances = _heights(table, slots, values)
            steps, gains = _steps(means, variances, actions[row], rewards[row], shares[row])
            for at in range(len(slots)):
                for line in range(is_again, LINES):
                    x, cell = values[at] if at else _CONSTANT[line], table[slots[at], line]
                    # The first two lines change only for the played action and for all together.
                    first = 0 if line == _CONTEST else actions[row]
                    for action in range(first, width, 1 if line == _CONTEST else width - 1 - first):
                        prior = _OWN[line] if action < width - 1 else _SHARED[line]
                        precision = 1 + cell[1, action]
                        cell[0, action] += steps[line, action] * x * prior / precision
                        added = 0.0 if is_again else gains[line, action] * x * x * prior
                        cell[1, action] = min(cell[1, action] + added, _SUREST[line])


@compiled(error_model="numpy")
def _steps(
    means: np.ndarray, variances: np.ndarray, played: int, reward: float, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """What a round adds to the mean and to the precision of a weight, for each unit of feature."""
    steps, gains = np.zeros(means.shape), np.zeros(means.shape)
    for line in range(_CONTEST):
        trust = 1 / (1 + variances[line, played])
        steps[line, played] = steps[line, -1] = trust * (reward - means[line, played])
        gains[line, played] = gains[line, -1] = trust * _GAIN[line]
    chance = means[_CONTEST, played]
    surprise = share - (1 - share) * chance / max(1 - chance, 1e-9)
    for action in range(means.shape[1] - 1):
        slope = surprise * ((action == played) - means[_CONTEST, action])
        curvature = max(abs(slope) * (1 - abs(slope)), 0.0)
        stiffness = curvature * variances[_CONTEST, action]
        steps[_CONTEST, action] = slope / (1 + _DAMPING * stiffness)
        gains[_CONTEST, action] = _GAIN[_CONTEST] * curvature / (1 + stiffness)
    return steps, gains


@compiled(error_model="numpy")
def _heights(
    table: np.ndarray, slots: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each line's mean and variance for each action. The last line's mean is a chance."""
    width = table.shape[3]
    means, variances = np.zeros((LINES, width)), np.zeros((LINES, width))
    for at in range(len(slots)):
        for line in range(LINES):
            x, cell = values[at] if at else _CONSTANT[line], table[slots[at], line]
            for action in range(width):
                means[line, action] += x * cell[0, action]
                variances[line, action] += x * x / (1 + cell[1, action])
    top = 0.0  # the log-odds that no action pays
    for action in range(width - 1):
        top = max(top, means[_CONTEST, action])
        for line in range(LINES):
            means[line, action] += means[line, -1]
            variances[line, action] *= _OWN[line]
            variances[line, action] += _SHARED[line] * variances[line, -1]
    total = 0.0
    for action in range(width):
        means[_CONTEST, action] = np.exp(means[_CONTEST, action] - top)
        total += means[_CONTEST, action]
    for action in range(width):
        means[_CONTEST, action] /= total
    return means, variances


@compiled(error_model="numpy")
def _features(bags: Bags, row: int, term: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Their places in the table, and their values: the constant, the match, and the products."""
    first, second = bags.sides[term, 0], bags.sides[term, 1]
    both_tokens = second[0] > PLAIN_SIDE
    keys, weights = _side(bags, row, first, both_tokens)
    other_keys, other_weights = _side(bags, row, second, True)
    slots = np.empty(2 + len(keys) * len(other_keys), np.int64)
    values, at = np.zeros(len(slots)), 2
    slots[0], slots[1] = _slot(term, -1, 0, size), _slot(term, -2, 0, size)
    for i in range(len(keys)):
        for j in range(len(other_keys)):
            slots[at] = _slot(term, keys[i], other_keys[j], size)
            values[at] = weights[i] * other_weights[j]
            # That two sides share a word says something even if the word is new.
            values[1] += 2 * values[at] * (both_tokens and keys[i] == other_keys[j])
            at += 1
    return slots, values


@compiled(error_model="numpy")
def _side(bags: Bags, row: int, side: np.ndarray, is_brief: bool) -> tuple[np.ndarray, np.ndarray]:
    """Its tokens and their weights. As in a fitted featurizer, a text's rare ones weigh more."""
    kind, start, stop = side[0], side[1], side[2]
    if kind == NO_SIDE:
        return np.zeros(1, np.int64), np.ones(1)
    whole = count = stop - start
    if kind != PLAIN_SIDE:
        bag = start * len(bags.keys) + row
        start, whole = bags.ends[bag] + 1, np.int64(bags.tokens[bags.ends[bag]])
        count = min(whole, _BRIEF) if is_brief else bags.ends[bag + 1] - start
    keys, weights, squares = np.empty(count, np.int64), np.ones(count), 0.0
    for at in range(count):
        if kind == PLAIN_SIDE:
            keys[at], weights[at] = bags.keys[row, start + at], bags.values[row, start + at]
        else:
            keys[at] = bags.tokens[start + at]
        if at >= whole:
            weights[at] = _TEXT_PIECE if kind == TEXT_SIDE else _CODE_PIECE
        if kind == TEXT_SIDE:
            seen = bags.counts[keys[at] % (len(bags.counts) - 1)]
            weights[at] *= np.log1p((bags.counts[-1] + 1) / (seen + 1))
        squares += weights[at] ** 2
    length = np.sqrt(squares if kind == TEXT_SIDE else count if kind == PLAIN_SIDE else 1.0)
    for at in range(count):
        weights[at] /= length
    return keys, weights


@compiled()
def _slot(term: int, key: int, other: int, size: int) -> np.int64:
    bits = np.uint64(term)
    for each in (key, other, 0):
        bits = (bits + np.uint64(each)) * np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(32)
    return np.int64(bits % np.uint64(size))
