"""The search: families are fitted on earlier contexts, judged on later ones, and blended."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from reweigh.learning.default.rounds import PooledRounds
from reweigh.learning.default.shrinkage import action_means
from reweigh.learning.default.workers import Workers
from reweigh.models.basis import NO_RAMPS
from reweigh.models.fitted import Blend, LayeredModel, Link, Member, Model
from reweigh.models.ridge import least_squares_blend

LONG_LOG = 16_000  # contexts
_PILOT = 4000, 4000  # earlier and later contexts on which dear models qualify
_QUALIFYING = 0.3  # of the weight in a blend there
_MIN_WEIGHT = 0.04  # a member below this costs more to store and run than it adds
_MINOR = 0.2  # a member below this gains little from up to four times the contexts that it saw
_SURE = 20_000  # later groups, on which one step for the worse is no accident
_CHUNKS, _RESAMPLES = 64, 40


@dataclass(frozen=True)
class Fit:
    """A model, and the optimiser's own parameters, from which a like fit can start."""

    model: Model
    parameters: object = None


class Family(ABC):
    """Models of these contexts, which differ only in their link and the strength of a penalty."""

    averaged = 1
    """How many fits make the final model."""

    def __init__(self, pooled: PooledRounds) -> None:
        self._features = pooled.features

    def penalties(self, link: Link) -> np.ndarray:
        """The penalties worth trying, the strongest first."""
        return np.zeros(1)

    @abstractmethod
    def fit(
        self, pooled: PooledRounds, link: Link, penalty: float, start: Fit | None = None
    ) -> Fit:
        """Fit the groups that have weight."""

    def means(self, fit: Fit, contexts: slice) -> np.ndarray:
        return fit.model.means(self._features[contexts])

    def take_over(self, sampled: Self, fit: Fit) -> Fit:
        """A fit of the same family on a sample of its contexts, as a start for its own."""
        return Fit(fit.model)


class ConstantFamily(Family):
    def fit(
        self, pooled: PooledRounds, link: Link, penalty: float, start: Fit | None = None
    ) -> Fit:
        weights = np.empty((0, pooled.n_actions))
        return Fit(LayeredModel(NO_RAMPS, [weights], [action_means(pooled)[0]], link))


class Entry(NamedTuple):
    """A family and a link to try."""

    kind: str
    make_family: Callable[[PooledRounds], Family]
    link: Link = Link()

    @property
    def name(self) -> str:
        return self.kind if self.link.kind == "direct" else f"{self.kind} ({self.link.kind})"

    def alone(self, pooled: PooledRounds) -> Blend:
        """Fitted on all rounds, where there is nothing to tune or to compare it with."""
        model = self.make_family(pooled).fit(pooled, self.link, 0.0).model
        return Blend([Member(self.name, 1.0, [model])])


CONSTANT = Entry("constant", ConstantFamily)


@dataclass(frozen=True)
class Tuned:
    """An entry, with the penalty that did best on the later contexts."""

    entry: Entry
    family: Family
    penalty: float
    fit: Fit  # on the earlier contexts
    means: np.ndarray  # of the later ones

    def all_means(self) -> np.ndarray:
        return self.family.means(self.fit, slice(None))


class Holdout:
    """The later contexts judge what was fitted on those before."""

    def __init__(self, pooled: PooledRounds) -> None:
        self.pooled = pooled
        self.groups = own = pooled.between(pooled.later, pooled.n_contexts)
        self._played = pooled.context[own] - pooled.later, pooled.action[own]
        # Full importance weights would judge a model on all actions alike, but by so few rounds
        # that the choice is mostly noise.
        self.weights = pooled.weight[own] * pooled.importance[own] ** 0.125
        self._units = pooled.unit[pooled.context[own]]

    def tune(self, entry: Entry, family: Family | None = None) -> Tuned:
        """Weaken the penalty until the later contexts are clearly predicted worse."""
        family, earlier = family or entry.make_family(self.pooled), self.pooled.earlier()
        fit, tried, risks = None, [], []
        penalties, slack = family.penalties(entry.link), 1.002 + 3 / len(self.weights)
        patience = 1 if len(self.weights) >= _SURE else 2
        for penalty in penalties[penalties <= max(earlier.weight.sum() / 4, penalties.min())]:
            fit = family.fit(earlier, entry.link, penalty, fit)
            means = family.means(fit, slice(earlier.later, None))
            tried.append(Tuned(entry, family, float(penalty), fit, means))
            risks.append(self.risk(means))
            behind = len(risks) - 1 - int(np.argmin(risks))
            levelled_off = len(risks) > 2 and risks[-2] - risks[-1] < 0.002 * (risks[0] - risks[-1])
            if (
                risks[-1] > slack * min(risks)
                or behind >= patience
                or (levelled_off and not behind)
            ):
                break
        return tried[int(np.argmin(risks))]

    def errors(self, means: np.ndarray) -> np.ndarray:
        """Predicted less observed, for each later group."""
        return means[self._played] - self.pooled.reward[self.groups]

    def risk(self, means: np.ndarray) -> float:
        return float(np.average(self.errors(means) ** 2, weights=self.weights))

    def best(self, tuned: list[Tuned]) -> Tuned:
        return min(tuned, key=lambda each: self.risk(each.means))

    def lead(self, means: np.ndarray, over: np.ndarray) -> float:
        """How much better `means` predict than `over`, in standard errors."""
        old, new, weights = self.errors(over), self.errors(means), self.weights
        gains = old**2 - new**2
        departures = weights * (gains - np.average(gains, weights=weights))
        seen = np.linalg.norm(np.bincount(self._units - self._units.min(), departures))
        # With rare rewards, the rounds that would show the variance may not have come.
        expected = 2 * np.linalg.norm(weights * (old - new)) * np.sqrt(np.mean(new**2))
        return float(weights @ gains / max(seen, expected, 1e-12))

    def variance(self, means: np.ndarray) -> float:
        """The mean squared error of a single later round, with every group counted once."""
        count = self.pooled.count[self.groups]
        averaged_away = (self.pooled.repeat_variance() or 0.0) * (1 - 1 / count)
        return float((self.errors(means) ** 2 + averaged_away).mean())


@dataclass
class Search:
    """Tunes the entries that it is given, side by side, and keeps them in the order of entry.

    Whatever the workers' deadline cuts short is left out.
    """

    holdout: Holdout
    columns: np.ndarray  # that the models may read
    max_width: int  # of a basis
    seed: int
    workers: Workers
    report: Callable[[Tuned], None]
    tuned: list[Tuned] = field(default_factory=list)

    def start(self, entries: list[Entry]) -> list[Future[Tuned]]:
        return [self.workers.submit(partial(self.holdout.tune, entry)) for entry in entries]

    def admit(self, tuned: Tuned) -> None:
        """Add one that was fitted elsewhere, on none of the later contexts."""
        family = tuned.entry.make_family(pooled := self.holdout.pooled)
        means = family.means(tuned.fit, slice(pooled.later, None))
        self.add(replace(tuned, family=family, means=means))

    def gather(self, futures: list[Future[Tuned]]) -> list[Tuned]:
        return [self.add(each) for each in map(self.workers.result, futures) if each]

    def enter(self, entries: list[Entry]) -> list[Tuned]:
        return self.gather(self.start(entries))

    def add(self, tuned: Tuned) -> Tuned:
        self.tuned.append(tuned)
        self.report(tuned)
        return tuned

    def qualified(self, entries: list[Entry]) -> list[Entry]:
        """On a long log, those that matter to a blend on a small sample."""
        if self.holdout.pooled.n_contexts < LONG_LOG:
            return entries
        pilot = Holdout(self.holdout.pooled.sample(*_PILOT))
        futures = [self.workers.submit(partial(pilot.tune, entry)) for entry in entries]
        tried = [each for each in map(self.workers.result, futures) if each]
        if not tried:
            return []
        errors = np.column_stack([pilot.errors(each.means) for each in tried])
        weights = best_blend(errors, pilot.weights)
        least = min(_QUALIFYING, weights.max())
        return [each.entry for each, weight in zip(tried, weights, strict=True) if weight >= least]

    def variance(self) -> float:
        """What the best so far leaves unexplained."""
        return self.holdout.variance(self.holdout.best(self.tuned).means)

    def reweigh(self) -> None:
        """Discount repeats anew, now that the noise can be told from the models' error."""
        self.holdout = Holdout(self.holdout.pooled.discounting_repeats(self.variance()))

    def errors(self) -> np.ndarray:
        """A row for each later group, and a column for each tuned entry."""
        return np.column_stack([self.holdout.errors(each.means) for each in self.tuned])

    def steady_weights(self, errors: np.ndarray) -> np.ndarray:
        return steady_blend(errors, self.holdout.weights, self.rng())

    def refit(self, weights: np.ndarray, pooled: PooledRounds) -> Blend:
        """Those with weight, refitted on all of `pooled`, of which it may have seen a sample.

        The fit on the earlier contexts stands in where time runs out, and for a minor member of
        a log that was sampled.
        """
        pooled = pooled.discounting_repeats(self.variance())
        sampled = pooled.features is not self.holdout.pooled.features
        minor = _MINOR * min(4 * self.holdout.pooled.later / pooled.n_contexts, 1) ** 0.5

        def models(tuned: Tuned, weight: float) -> list[Model]:
            family, start = tuned.family, tuned.fit
            if sampled and weight < minor:
                return [start.model]
            if sampled:
                family = tuned.entry.make_family(pooled)
                start = family.take_over(tuned.family, start)
            fit = partial(family.fit, pooled, tuned.entry.link, tuned.penalty, start)
            return [fit().model for _ in range(family.averaged)]

        kept = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        chosen = [(self.tuned[index], float(weights[index])) for index in kept]
        futures = [self.workers.submit(partial(models, *each)) for each in chosen]
        members = [
            Member(each.entry.name, weight, self.workers.result(future) or [each.fit.model])
            for (each, weight), future in zip(chosen, futures, strict=True)
        ]
        return Blend(members)

    def rng(self, purpose: str = "") -> np.random.Generator:
        """A stream of its own for each task, so that their order in time cannot matter."""
        return np.random.default_rng([self.seed, *purpose.encode()])


def best_blend(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The convex combination of the columns with the least weighted squared error."""
    return _pruned(least_squares_blend(_gram(errors, weights)))


def steady_blend(errors: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The best blend averaged over resamples, so that models in a near tie share the weight."""
    chunks = np.array_split(np.arange(len(errors)), min(_CHUNKS, len(errors)))
    grams = np.array([_gram(errors[chunk], weights[chunk]) for chunk in chunks])
    resampled = np.tensordot(rng.gamma(1 / 3, size=(_RESAMPLES, len(grams))), grams, 1)
    return _pruned(np.mean([least_squares_blend(gram) for gram in resampled], axis=0))


def _gram(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return errors.T @ (errors * weights[:, None])


def _pruned(blend: np.ndarray) -> np.ndarray:
    kept = np.where(blend < _MIN_WEIGHT, 0.0, blend)
    return kept / kept.sum()
