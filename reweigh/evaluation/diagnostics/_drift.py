"""Whether contexts, or the reward of a fixed choice, change over the log.

Both tests set stretches of the log against the rest of it, and pay for every look (Bonferroni).
They rest on large-sample approximations, and pass over changes too small to matter.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from reweigh._support.compiling import compiled
from reweigh._support.labels import listed
from reweigh.data.columns import select_columns
from reweigh.data.log import BanditLog
from reweigh.evaluation._weights import (
    allowed_counts,
    inverse,
)
from reweigh.evaluation.diagnostics._diagnosis import (
    Finding,
    number,
)
from reweigh.evaluation.diagnostics._sampling import PARTS, DrawnRounds, Sample, rounds_in

# Everything after each cut, and each inner eighth, quarter and half.
_SPANS = [(start, PARTS) for start in range(1, PARTS)] + [
    (start, start + size) for size in (1, 2, 4) for start in range(1, PARTS - size)
]
_INSIDE = np.array(
    [[start <= part < stop for part in range(PARTS)] for start, stop in _SPANS], float
)
_SHARE_THAT_MATTERS = 0.05
_DEVIATIONS_THAT_MATTER = 0.02
_MIN_ESS = 30
_ACTIONS_TESTED, _ACTIONS_TESTED_BY_CONTEXT, _CUT_FEATURES = 200, 30, 16
_MEDIAN_ROWS = 10_000
_HINT = 1.7  # standard errors

_OVERFLOW_IS_PASSED_OVER = np.errstate(over="ignore", invalid="ignore")  # by `_surest`


class Shift(NamedTuple):
    surprise: float  # -ln p, after paying for every look
    what: str
    parts: tuple[int, int]
    inside: float
    outside: float
    feature: str | None = None


def context_shifts(sample: Sample, log: BanditLog, alpha: float) -> list[Shift]:
    """For each feature that drifts, the share of rounds that changed most surely."""
    sizes = np.bincount(sample.parts, minlength=PARTS)
    if not sizes.all():
        return []
    found = []
    for name, _, ranges in sample.ranges():
        width = ranges.members.shape[1]
        counts = np.bincount(ranges.bins * PARTS + sample.parts, minlength=width * PARTS)
        counts = ranges.members @ counts.reshape(width, PARTS)
        n_inside, n_outside = (_INSIDE @ sizes)[:, None], ((1 - _INSIDE) @ sizes)[:, None]
        inside, outside = _INSIDE @ counts.T / n_inside, (1 - _INSIDE) @ counts.T / n_outside
        overall = counts.sum(axis=1) / sizes.sum()
        surprise = n_inside * _divergence(inside, overall) + n_outside * _divergence(
            outside, overall
        )
        surprise -= math.log(surprise.size * len(log.feature_names))
        surprise[np.abs(inside - outside) < _SHARE_THAT_MATTERS] = -np.inf
        best = np.unravel_index(surprise.argmax(), surprise.shape)
        if surprise[best] > -math.log(alpha):
            event, span = ranges.names[best[1]], _SPANS[best[0]]
            found.append(Shift(surprise[best], event, span, inside[best], outside[best], name))
    return sorted(found, key=lambda shift: -shift.surprise)


def _divergence(share: np.ndarray, overall: np.ndarray) -> np.ndarray:
    p, q = share.clip(1e-12, 1 - 1e-12), overall.clip(1e-12, 1 - 1e-12)
    return p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))


class DriftTally:
    """Importance-weighted mean rewards, of each action and of uniform play, in each part.

    Unlike the logger's own mean reward, these stay put while a logger improves.
    """

    def __init__(self, log: BanditLog) -> None:
        self._labels, self._has_masks = log.action_labels, log.has_masks
        self._naming = "playing {}" if log.action_range else "action {!r}"
        self._origin = float(log[:1].rewards[0])  # keeps sums of squares accurate far from zero
        self._by_action = np.zeros((PARTS, 6, log.n_actions))
        self._uniform = np.zeros((PARTS, 6, 1))
        self._offers = np.zeros((PARTS, log.n_actions))
        self._sizes = np.zeros((PARTS, 1))
        self._alike = np.zeros((PARTS, 3, 2 * log.n_actions))  # count, ΣY and ΣY² of like plays

    def add(self, draws: DrawnRounds) -> None:
        rounds, part, n_actions = draws.rounds, draws.part, len(self._labels)
        allowed = np.atleast_1d(allowed_counts(rounds, n_actions))
        sums = self._by_action[part], self._uniform[part], self._alike[part]
        _add_rounds(
            *sums, rounds.actions, rounds.propensities, rounds.rewards, self._origin, allowed
        )
        self._offers[part] += rounds.size if rounds.masks is None else rounds.masks.sum(axis=0)
        self._sizes[part] += rounds.size * n_actions

    @_OVERFLOW_IS_PASSED_OVER
    def merge(self, later: Self) -> None:
        self._by_action += later._by_action
        self._uniform += later._uniform
        self._offers += later._offers
        self._sizes += later._sizes
        self._alike += later._alike

    @np.errstate(all="ignore")
    def trends(self) -> bool:
        """Whether like plays, of one action and both greedy or both not, hint at a trend.

        It proves no drift: one log in ten does so by chance, and a contextual logger's learning
        can too. But it sees a trend far too small for `result`, since it needs no weights.
        """
        counts, totals, squares = self._alike.swapaxes(0, 1)
        sizes = np.maximum(counts.sum(axis=0), 1)
        times = np.arange(PARTS)[:, None] - np.arange(PARTS) @ counts / sizes
        means = totals.sum(axis=0) / sizes
        variances = np.maximum(squares.sum(axis=0) / sizes - means**2, 0)
        error = np.sqrt((counts * times**2 * variances).sum())
        return bool(abs((times * (totals - counts * means)).sum()) > _HINT * error > 0)

    @_OVERFLOW_IS_PASSED_OVER
    def result(self, sample: Sample, features: Sequence[str], alpha: float) -> Shift | None:
        """The surest change in reward, if there is one. Four families of looks share alpha."""
        # Actions whose weights rest on the most rounds, which their rewards have no part in.
        total, _, _, squares = self._by_action.sum(axis=0)[:4]
        ranked = np.argsort(-(total**2) / np.maximum(squares, 1), kind="stable")[:_ACTIONS_TESTED]
        names = [self._naming.format(self._labels[action]) for action in ranked]
        whole = [(name, None) for name in names]
        found = [
            _surest(self._uniform, self._sizes, [("uniform play", None)]),
            _surest(self._by_action[..., ranked], self._offers[:, ranked], whole),
        ]
        if not self._has_masks:  # the sample cannot tell which actions were on offer
            found += self._by_context(sample, features, ranked[:_ACTIONS_TESTED_BY_CONTEXT], names)
        best = max(found, key=lambda shift: shift.surprise)
        if best.surprise <= math.log(4 / alpha):
            return None
        origin = self._origin
        return best._replace(inside=best.inside + origin, outside=best.outside + origin)

    def _by_context(
        self, sample: Sample, features: Sequence[str], actions: np.ndarray, names: list[str]
    ) -> Iterator[Shift]:
        """Changes in which contexts suit an action, which leave its mean reward as it was."""
        count = len(actions)
        slots = np.full(len(self._labels), count)  # the last slot holds every other action
        slots[actions] = np.arange(count)
        played = slots[sample.rounds.actions]
        weights, rewards = inverse(sample.rounds.propensities), sample.rounds.rewards - self._origin
        terms = np.stack([*_terms(weights, rewards), np.ones(len(weights))])

        def surest(sums: np.ndarray, names: list[str], cuts: Sequence[str | None]) -> Shift:
            """Of sums by side, part, term and group. Each side is of a cut in some feature."""
            offers = sums[:, :, -1].sum(axis=2).T.repeat(len(names), axis=1)
            sums = np.concatenate(sums[:, :, :-1, :-1], axis=2)
            return _surest(sums, offers, [(name, cut) for cut in cuts for name in names])

        if not (halves := list(_halves(sample, features))):
            return
        cuts, sides = zip(*halves, strict=True)
        sums = _sums_within(np.array(sides), sample.parts, played, count + 1, terms)
        yield surest(sums, names[:count], cuts)
        # A rule close to the logger's has small weights, and so little noise.
        if len(self._labels) <= _ACTIONS_TESTED and sample.parts[0] == 0:
            rule = _early_favourites(sample, features, len(self._labels))
            later, differs = sample.parts[None] > 0, rule != sample.rounds.actions
            sums = _sums_within(later, sample.parts, differs, 2, terms)
            yield surest(sums, ["the rule that was best at first"], [None])


def _halves(sample: Sample, features: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    """For the features that cut the rounds most evenly, the name and rows of each side."""
    cuts = []
    for name, values in zip(sample.contexts.names, sample.contexts.matrix.T.copy(), strict=True):
        spaced = values[:: len(values) // _MEDIAN_ROWS + 1]
        if name in features and len(present := spaced[~np.isnan(spaced)]):
            present.sort()  # quicker than a partition
            middle = (present[len(present) // 2] + present[(len(present) - 1) // 2]) / 2
            cuts.append((name, max(values > middle, values < middle, key=np.count_nonzero)))
    cuts.sort(key=lambda cut: -np.count_nonzero(cut[1]))
    for name, side in cuts[:_CUT_FEATURES]:
        if side.any():
            yield name, side
            yield name, ~side


def _early_favourites(sample: Sample, features: Sequence[str], n_actions: int) -> np.ndarray:
    """Each round's best action, by the reward model of the log's first part."""
    from reweigh.models.held_out import ModelRecipe  # it loads SciPy's linear algebra

    recipe = ModelRecipe(select_columns(features, sample.contexts), n_actions)
    rows, early, model = recipe.pairs(sample.contexts), sample.parts == 0, recipe.new_model()
    model.add(rows[early], sample.rounds.actions[early], sample.rounds.rewards[early])
    model.refit()
    return model.forecast(rows).means.argmax(axis=1)


def _terms(w: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
    wy = w * y
    return w, wy, wy * y, w * w, w * wy, wy * wy


_terms_of_one = compiled(inline="always")(_terms)


@compiled(error_model="numpy")
def _add_rounds(
    by_action: np.ndarray,
    uniform: np.ndarray,
    alike: np.ndarray,
    actions: np.ndarray,
    propensities: np.ndarray,
    rewards: np.ndarray,
    origin: float,
    allowed: np.ndarray,
) -> None:
    """`allowed` counts the actions of each round, or of all rounds."""
    step, evenly = int(len(allowed) > 1), np.zeros(len(uniform))
    for t in range(len(actions)):
        action, count = np.uint64(actions[t]), allowed[np.uint64(t * step)]
        weight, reward = 1 / (propensities[t] + 1e-100), rewards[t] - origin
        for term, amount in enumerate(_terms_of_one(weight, reward)):
            by_action[term, action] += amount
        for term, amount in enumerate(_terms_of_one(weight * by_action.shape[1] / count, reward)):
            evenly[term] += amount
        kind = np.uint64(2 * actions[t] + (propensities[t] * count < 0.99))  # whether it explored
        for term, power in enumerate((1.0, reward, reward * reward)):
            alike[term, kind] += power
    for term in range(len(uniform)):
        uniform[term, 0] += evenly[term]


def _sums_within(
    sides: np.ndarray, parts: np.ndarray, groups: np.ndarray, count: int, terms: np.ndarray
) -> np.ndarray:
    """Over the rounds that each of the sides marks: shape (sides, parts, terms, groups)."""
    cells = (parts * count + groups).astype(np.uint16)
    order, ends = cells.argsort(kind="stable"), np.bincount(cells, None, PARTS * count).cumsum()
    sides, terms = sides.take(order, axis=1), terms.take(order, axis=1)
    sums = [sides[:, a:b].astype(float) @ terms[:, a:b].T for a, b in pairwise([0, *ends])]
    return np.reshape(sums, (PARTS, count, len(sides), len(terms))).transpose(2, 0, 3, 1)


def _surest(sums: np.ndarray, offers: np.ndarray, names: Sequence[tuple[str, str | None]]) -> Shift:
    """The surest difference, over spans and groups, of a weighted mean inside and outside.

    A group's name is what was played, and any feature in a range of which that was.
    """
    with np.errstate(all="ignore"):  # an empty side gives NaN, and is passed over below
        total, first, second = sums.sum(axis=0)[:3]
        overall = second / total - (first / total) ** 2
        sides = [
            _side(np.tensordot(s, sums, 1), s @ offers, overall) for s in (_INSIDE, 1 - _INSIDE)
        ]
        (inside, outside), variances, sizes = zip(*sides, strict=True)
        gap, freedom = np.abs(inside - outside), np.minimum(*sizes)
        # The tail of Student's t, up to a factor that is below 1 out there.
        surprise = freedom / 2 * np.log1p(gap**2 / np.add(*variances) / freedom)
        usable = (freedom >= _MIN_ESS) & (gap > _DEVIATIONS_THAT_MATTER * np.sqrt(overall))
        usable &= np.isfinite(surprise) & (overall > 1e-12 * (first / total) ** 2)
    surprise = np.where(usable, surprise - math.log(surprise.size), -np.inf)
    best = np.unravel_index(surprise.argmax(), surprise.shape)
    what, feature = names[int(best[1])]
    return Shift(surprise[best], what, _SPANS[best[0]], inside[best], outside[best], feature)


def _side(
    sums: np.ndarray, offers: np.ndarray, overall: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A weighted mean, its variance, and its effective sample size (0 if it is not usable)."""
    w, wy, _, ww, wwy, wwyy = sums.swapaxes(0, 1)
    mean, ess = wy / w, w**2 / ww
    # The first is too small when rare rewards are unseen, the second when one has a heavy weight.
    variance = np.maximum((wwyy - 2 * mean * wwy + mean**2 * ww) / w**2, overall / ess)
    # Weights that fall short of the rounds miss contexts where the logger gave the action up.
    noise = np.sqrt(np.maximum(ww - w**2 / offers, 0)) / offers
    covered = 1 - w / offers <= np.minimum(2.5 * noise + 0.02, 0.25)
    return mean, variance, np.where(covered, ess, 0)


def on_context_drift(log: BanditLog, shifts: list[Shift]) -> Finding:
    first, others = shifts[0], [shift.feature for shift in shifts[1:]]
    return Finding(
        "context_drift",
        f"The contexts drift: {first.feature!r} is {first.what} in {first.inside:.0%} of "
        f"{rounds_in(log, first.parts)}, and in {first.outside:.0%} of the rest."
        + (f" There is also drift in {listed(others)}." if others else ""),
        "Estimates describe the log's mix of contexts, which may not be tomorrow's. Leave out "
        "features that only count time or rows, and evaluate on recent rounds.",
    )


def on_reward_drift(log: BanditLog, shift: Shift) -> Finding:
    among = "" if shift.feature is None else f", in one range of {shift.feature!r},"
    return Finding(
        "reward_drift",
        f"The rewards drift: {shift.what}{among} earns about {number(shift.inside)} in "
        f"{rounds_in(log, shift.parts)}, and {number(shift.outside)} in the rest. The logger's own "
        "learning does not explain that.",
        "Estimates are means over these rounds, and no forecast. Look for a change in the product, "
        "or rewards that have yet to arrive, and use only the rounds that are like those to come.",
    )
