"""The reward model for small effects: a few simple terms, each as large as its evidence."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.learning.default.rounds import PooledRounds
from reweigh.learning.default.search import Family, Fit
from reweigh.learning.default.terms import Dictionary, Terms
from reweigh.models.basis import Basis
from reweigh.models.fitted import BLOCK, HurdleModel, Link, SparseModel

_USUAL = 0.3  # the share of rounds with one same reward, from which the others are modelled apart
_NEW_LEVEL_TERMS, _NEW_EFFECT_TERMS = 120, 320  # from one screening
_LEVEL_SWEEPS, _EFFECT_SWEEPS = 60, 300
_WARM_TURNS = "effects", "level"
_COLD_TURNS = "level", "level", "effects", "level", *_WARM_TURNS
_OPENING = 12_000  # groups of a long log, on which the cold turns are taken
_NEGLIGIBLE = 0.01  # of a coefficient's standard error
# Of a term's contribution, in standard deviations of the noise, in log odds or in log ratios.
_SCALES = np.array([0.03, 0.08, 0.2, 0.6, 3.0])
_SCALE_COUNTS = np.array([0.3, 0.4, 0.25, 0.04, 0.01])  # their prior: one term of a kind in all
_BURN_IN = 0.15


@dataclass(frozen=True)
class Observations:
    """Groups with weight, and one outcome of them."""

    context: np.ndarray
    action: np.ndarray
    outcome: np.ndarray
    weight: np.ndarray
    surprise: np.ndarray  # (actions, groups): 1 for the action played, less each action's chance
    cluster: np.ndarray  # groups that share a number are adjacent, and may share their noise

    def every(self, stride: int) -> "Observations":
        return Observations(*(each[..., ::stride].copy() for each in vars(self).values()))


@dataclass(frozen=True)
class TermSum:
    """For each output, the sum of its terms, each less its `centre` and times its `size`."""

    terms: Terms
    centre: np.ndarray
    size: np.ndarray
    outputs: int

    @classmethod
    def zero(cls, outputs: int) -> Self:
        none = np.zeros(outputs, dtype=np.int64)
        return cls(
            Terms(none, none, np.arange(outputs)), np.zeros(outputs), np.zeros(outputs), outputs
        )

    def at(self, dictionary: Dictionary, contexts: np.ndarray) -> np.ndarray:
        """A row for each output."""
        sizes = np.zeros((self.outputs, len(self.size)), np.float32)
        sizes[self.terms.output, np.arange(len(self.size))] = self.size
        blocks = dictionary.blocks(self.terms, contexts, self.centre)
        return np.hstack([sizes @ values for _, values in blocks])


class NormalEquations(NamedTuple):
    """A quadratic log-likelihood, `pull·β - β·gram·β / 2`, for terms of variance 1."""

    gram: np.ndarray
    pull: np.ndarray
    doubt: np.ndarray  # how many times as variable each pull is as the gram says


class SparseFamily(Family):
    """Its prior is learned within the fit, so it has no penalty to tune, and picks its own links.

    Where most rounds pay nothing, whether one pays is far less noisy than what it pays. Modelled
    apart, each is personalised as far as its own evidence goes.
    """

    _turns: tuple[str, ...] = _WARM_TURNS  # that follow a start

    def __init__(
        self, basis: Basis, chances: np.ndarray, rng: np.random.Generator, pooled: PooledRounds
    ) -> None:
        """`basis` standardises the features. `chances` are the logger's, for each context."""
        super().__init__(pooled)
        self._basis, self._chances, self._rng = basis, chances, rng
        inputs = np.empty((basis.width, pooled.n_contexts), np.float32)
        for first in range(0, pooled.n_contexts, BLOCK):
            inputs[:, first : first + BLOCK] = basis.expand(pooled.features[first:][:BLOCK]).T
        self._dictionary = Dictionary(inputs)

    def fit(
        self, pooled: PooledRounds, link: Link, penalty: float, start: Fit | None = None
    ) -> Fit:
        earlier = start.parameters if start and isinstance(start.parameters, dict) else {}
        sums: dict[tuple[str, str], tuple[TermSum, TermSum]] = {}

        def part(name: str, link: Link, outcome: np.ndarray, weight: np.ndarray) -> SparseModel:
            seen = self._observations(pooled, outcome, weight)
            regression = SparseRegression(self._dictionary, seen, link, self._rng)
            sums[name, link.kind] = regression.fit(earlier.get((name, link.kind)), self._turns)
            return self._model(*sums[name, link.kind], link)

        usual = _usual_rewards(pooled)
        if usual is None:
            return Fit(part("reward", Link(), pooled.reward, pooled.weight), sums)
        _, group, reward = pooled.rounds
        departures = reward - usual[pooled.action[group]]
        share = np.bincount(group, departures != 0) / pooled.count
        whether = part("whether", Link("logit"), share, pooled.weight)
        amounts = (pooled.reward - usual[pooled.action]) / np.maximum(share, 1e-12)
        weight = pooled.weight * share
        seen = departures[(departures != 0) & (pooled.weight[group] > 0)]
        size = float(np.average(amounts, weights=weight))
        if np.ptp(seen) < 1e-3 * abs(size):
            zero = TermSum.zero(1), TermSum.zero(pooled.n_actions)
            how_much = self._model(*zero, Link("log", 0.0, size))
        elif seen.min() * seen.max() > 0:
            how_much = part("how much", Link("log"), amounts / size, weight)
            how_much = replace(how_much, link=Link("log", 0.0, size))
        else:
            how_much = part("how much", Link(), amounts, weight)
        return Fit(HurdleModel(usual, whether, how_much), sums)

    def take_over(self, sampled: Self, fit: Fit) -> Fit:
        """The level ranks no actions, so a long log's sample is enough for it."""
        self._dictionary, self._turns = sampled._dictionary.on(self._dictionary), ("effects",)
        return fit

    def _observations(
        self, pooled: PooledRounds, outcome: np.ndarray, weight: np.ndarray
    ) -> Observations:
        kept = np.flatnonzero(weight)
        context, action = pooled.context[kept], pooled.action[kept]
        surprise = np.ascontiguousarray(-self._chances[context].T, np.float32)
        surprise[action, np.arange(len(kept))] += 1
        return Observations(
            context, action, outcome[kept], weight[kept], surprise, pooled.unit[context]
        )

    def _model(self, level: TermSum, effects: TermSum, link: Link) -> SparseModel:
        """The two sums as one model of the features in their own units."""
        dictionary, basis = self._dictionary, self._basis
        both = np.hstack([level.terms[:2], effects.terms[:2]])
        pairs, term = np.unique(both, axis=1, return_inverse=True)
        shared, own = np.split(term.ravel(), [len(level.size)])
        weights = np.zeros((pairs.shape[1], effects.outputs))
        weights[own, effects.terms.output] = effects.size
        weights[shared] += level.size[:, None]
        centres = np.bincount(effects.terms.output, effects.size * effects.centre)
        weights[0] -= centres + level.size @ level.centre  # the first term is the constant
        factors, pairs = np.unique(pairs, return_inverse=True)
        column, real = dictionary.column[factors], factors > 0
        start, stop = (
            basis.start[column]
            + (basis.stop - basis.start)[column] * (end / basis.height[column] + 0.5)
            for end in (dictionary.start[factors], np.where(real, dictionary.stop[factors], 1))
        )
        stop = np.maximum(stop, np.nextafter(start, np.inf))
        ramps = Basis(basis.column[column], start, stop, 1.0 * real)
        shift = dictionary.shift[factors] + 0.5 * real
        return SparseModel(ramps, shift, pairs.reshape(2, -1), weights, link)


def _usual_rewards(pooled: PooledRounds) -> np.ndarray | None:
    """What each action pays when nothing happens, if there is such a reward.

    It is the commonest of all, but for an action with its own: its cost may have been taken off.
    """
    _, group, reward = pooled.rounds
    seen = pooled.weight[group] > 0
    reward, action = reward[seen], pooled.action[group[seen]]
    usual = np.full(pooled.n_actions, _commonest(reward)[0])
    for each in np.setdiff1d(action, action[reward == usual[0]]):
        value, count = _commonest(own := reward[action == each])
        if count >= max(10, _USUAL * len(own)):
            usual[each] = value
    return usual if _USUAL <= (reward == usual[action]).mean() < 1 else None


def _commonest(values: np.ndarray) -> tuple[float, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()], counts.max()


class SparseRegression:
    """Fits the level and the effects in turn, each by a Newton step on the other's residuals.

    Effects are regressed on the `surprise` of each action, which the logger's randomness makes
    independent of the context and the time. So an error in the level, or a trend, adds noise to
    them but no bias (Robinson's transformation, or the R-learner).
    """

    def __init__(
        self, dictionary: Dictionary, seen: Observations, link: Link, rng: np.random.Generator
    ) -> None:
        self._dictionary, self._seen, self._link, self._rng = dictionary, seen, link, rng

    def fit(
        self, start: tuple[TermSum, TermSum] | None, turns: tuple[str, ...] = _WARM_TURNS
    ) -> tuple[TermSum, TermSum]:
        seen = self._seen
        if start is None and (stride := len(seen.context) // _OPENING) > 2:
            some = SparseRegression(self._dictionary, seen.every(stride), self._link, self._rng)
            start = some.fit(None)
        level, effects = start or (TermSum.zero(1), TermSum.zero(len(seen.surprise)))
        if start is None:
            mean = np.average(seen.outcome, weights=seen.weight)
            level = replace(level, size=np.array([_output_for(self._link, mean)]))
        shared, own = (part.at(self._dictionary, seen.context) for part in (level, effects))
        everywhere, played = np.ones_like(shared), (seen.action, np.arange(len(seen.action)))
        for turn in turns if start else _COLD_TURNS:
            outputs = shared[0] + own[played]
            if turn == "level":
                level = self._step(
                    level, shared, everywhere, outputs, _NEW_LEVEL_TERMS, _LEVEL_SWEEPS
                )
                shared = level.at(self._dictionary, seen.context)
            else:
                effects = self._step(
                    effects, own, seen.surprise, outputs, _NEW_EFFECT_TERMS, _EFFECT_SWEEPS
                )
                own = effects.at(self._dictionary, seen.context)
        return level, effects

    def _step(
        self,
        old: TermSum,
        values: np.ndarray,
        exposure: np.ndarray,
        outputs: np.ndarray,
        count: int,
        sweeps: int,
    ) -> TermSum:
        """Replace `old`, whose `values` reach the groups' `outputs` through `exposure`."""
        dictionary, seen = self._dictionary, self._seen
        means = self._link.means(outputs.astype(float))
        residual, curvature = _slopes(self._link, means, seen.outcome)
        residual, curvature = seen.weight * residual, seen.weight * curvature
        noise = 1.0 if self._link.kind == "logit" else max(np.mean(residual**2 / curvature), 1e-6)
        unit = np.sqrt(noise) if self._link.kind == "direct" else 1.0
        pulls = exposure * np.float32(residual)
        variances = exposure**2 @ np.float32(curvature * noise) + 1e-9
        new, totals = dictionary.screen(seen.context, pulls, variances, count)
        both = np.hstack([old.terms, new])
        kept = np.sort(np.unique(both, axis=1, return_index=True)[1])
        terms = Terms(*np.ascontiguousarray(both[:, kept]))
        centre, spread = dictionary.moments(terms)
        root = np.sqrt(curvature / noise)
        errors = residual / noise / root
        gram, pull, doubt = self._evidence(
            terms,
            centre,
            exposure * np.float32(root),
            errors,
            root * (exposure * values).sum(axis=0),
        )
        scale = unit / spread
        start = np.r_[old.size, np.zeros(len(kept) - len(old.size))] / scale
        evidence = NormalEquations(gram * np.outer(scale, scale), pull * scale, doubt)
        kinds = dictionary.kinds(terms.first, terms.second)
        size = scale * posterior_means(evidence, start, kinds, totals, sweeps, self._rng)
        kept = (np.abs(size) * np.sqrt(gram.diagonal()) > _NEGLIGIBLE) | (terms.first == 0)
        return TermSum(terms.take(kept), centre[kept], size[kept], old.outputs)

    def _evidence(
        self,
        terms: Terms,
        centre: np.ndarray,
        scales: np.ndarray,
        errors: np.ndarray,
        fitted: np.ndarray,
    ) -> NormalEquations:
        """Least squares for `fitted + errors`, with a sandwich variance for each term's pull."""
        gram, pull, spread = np.zeros((len(centre), len(centre))), *np.zeros((2, len(centre)))
        errors, target = errors.astype(np.float32), (fitted + errors).astype(np.float32)
        for rows, values in self._dictionary.blocks(terms, self._seen.context, centre, scales):
            gram += values @ values.T
            pull += values @ target[rows]
            values *= errors[rows]
            starts = np.flatnonzero(np.diff(self._seen.cluster[rows], prepend=-1))
            if len(starts) < values.shape[1]:
                values = np.add.reduceat(values, starts, axis=1)
            spread += np.einsum("ij,ij->i", values, values)
        return NormalEquations(gram, pull, np.maximum(spread / (gram.diagonal() + 1e-12), 1.0))


def _output_for(link: Link, mean: float) -> float:
    if link.kind == "direct":
        return mean
    mean = max(mean, 1e-6)
    return float(np.log(mean if link.kind == "log" else mean / max(1 - mean, 1e-6)))


def _slopes(link: Link, means: np.ndarray, outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normal, gamma or binomial log-likelihood's slope in each output, and its curvature."""
    if link.kind == "logit":
        return outcomes - means, means * (1 - means) + 1e-4
    return outcomes - means if link.kind == "direct" else outcomes / means - 1, np.ones(len(means))


def posterior_means(
    evidence: NormalEquations,
    start: np.ndarray,
    kinds: np.ndarray,
    totals: np.ndarray,
    sweeps: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Of coefficients that are each zero, or normal at one of several scales, by Gibbs sampling.

    How often each is the case is learned for each kind of term, so a log with no sign of a kind
    shrinks all of its terms to nearly nothing. `totals` counts each kind's terms, with those that
    were screened out. A kind whose total is 0 has no coefficient that is exactly zero.
    """
    gram, pull, doubt = evidence
    precision = (gram.diagonal() / doubt)[:, None] + _SCALES**-2
    occam = 1 / (_SCALES * np.sqrt(precision))
    state, means = start.copy(), np.zeros(len(pull))
    rest = pull - gram @ state
    counts = np.zeros((len(totals), len(_SCALES)))
    draws = rng.random((sweeps, len(pull))), rng.standard_normal((sweeps, len(pull)))
    for sweep, (uniform, normal) in enumerate(zip(*draws, strict=True)):
        # The zeros' count is large, so its gamma draw is close to its mean.
        zeros = np.maximum(1.5 * totals - counts.sum(axis=1), 1e-100)
        odds = (rng.standard_gamma(counts + _SCALE_COUNTS) + 0.1 * _SCALE_COUNTS) / zeros[:, None]
        if sweep <= _BURN_IN * sweeps:
            means[:], kept = 0.0, sweeps - sweep
        _sweep(
            gram, doubt, precision, occam, kinds, odds, uniform, normal, state, rest, counts, means
        )
    return means / kept


@compiled(nogil=True, fastmath=True, error_model="numpy")
def _sweep(
    gram: np.ndarray,
    doubt: np.ndarray,
    precision: np.ndarray,
    occam: np.ndarray,
    kinds: np.ndarray,
    odds: np.ndarray,
    uniform: np.ndarray,
    normal: np.ndarray,
    state: np.ndarray,
    rest: np.ndarray,
    counts: np.ndarray,
    means: np.ndarray,
) -> None:
    """Draw each coefficient given the others, and add its conditional mean to `means`."""
    scales = odds.shape[1]
    chance = np.empty(scales)
    counts.fill(0)
    for j in range(len(state)):
        pull = (rest[j] + gram[j, j] * state[j]) / doubt[j]
        largest = pull * pull / precision[j, scales - 1] / 2
        total, mean = np.exp(-min(largest, 600.0)), 0.0
        for s in range(scales):
            gain = max(pull * pull / precision[j, s] / 2 - largest, -600.0)
            chance[s] = odds[kinds[j], s] * occam[j, s] * np.exp(gain)
            total += chance[s]
            mean += chance[s] * pull / precision[j, s]
        means[j] += mean / total
        left, drawn = uniform[j] * total, 0.0
        for s in range(scales):
            left -= chance[s]
            if left < 0:
                drawn = pull / precision[j, s] + normal[j] / np.sqrt(precision[j, s])
                counts[kinds[j], s] += 1
                break
        step = drawn - state[j]
        if step != 0:
            state[j] = drawn
            for i in range(len(rest)):
                rest[i] -= gram[j, i] * step
