"""The search: fit candidates on earlier contexts, judge them on later ones, blend the best."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np

from reweigh.evaluation.learners.auto import _bases, _links
from reweigh.evaluation.learners.auto._links import Link
from reweigh.evaluation.learners.auto._means import ConstantFamily
from reweigh.evaluation.learners.auto._model import Family, FittedModel, LayeredModel, Model
from reweigh.evaluation.learners.auto._pooled_rounds import PooledRounds
from reweigh.evaluation.learners.auto._stack import best_blend, standard_gain, steady_blend
from reweigh.evaluation.learners.auto.families._levelled import LevelledFamily
from reweigh.evaluation.learners.auto.families._network import NetworkFamily
from reweigh.evaluation.learners.auto.families._penalised_linear import RidgeFamily

BLOCKS = 4
_CENTRES = 500
_MIN_NONLINEAR = 100  # contexts
_MAX_NETWORK_INPUTS = 1024
_MAX_TREE_ACTIONS = 64
_MAX_FINALISTS = 6


@dataclass
class Candidate:
    """A family and link, with the penalty that did best on the later contexts."""

    name: str
    make_family: Callable[[PooledRounds, int], Family]
    link: Link
    penalty: float
    fit: FittedModel  # on the earlier contexts
    held_out: list[np.ndarray] = field(default_factory=list)  # means by block, the last one last

    @property
    def is_linear(self) -> bool:
        return self.name.startswith("linear")


class ModelSelection:
    """Contexts are cut into blocks in order of first appearance; the last block is "later"."""

    def __init__(
        self, cells: PooledRounds, rng: np.random.Generator, report: Callable[[Candidate], None]
    ) -> None:
        self.cells = cells.discounting_repeats(1.0)
        self.edges = [len(cells.features) * block // BLOCKS for block in range(BLOCKS + 1)]
        self.later = self.edges[-2]
        self.candidates: list[Candidate] = []
        self._later_cells = cells.between(self.later, self.edges[-1])
        self._families: dict[str, Family] = {}
        self._rng, self._report = rng, report

    def run(self, columns: np.ndarray, max_width: int, bounded: Link, *, thorough: bool) -> None:
        """Try the cheap bases with every link, and the dear ones with the links that did best."""
        features = self.cells.features
        self._try("constant", lambda cells, later: ConstantFamily(), [Link()])
        linear = _bases.linear_basis(features, columns)
        direct = self._try("linear", partial(RidgeFamily, linear), [Link()])
        competing = self._first_competing_link(direct)
        self._try("linear", direct.make_family, [bounded, competing])
        ramps = _bases.additive_basis(features, columns, max_width)
        additive = self._try("additive", partial(RidgeFamily, ramps), self._best_links(3)).fit.model
        assert isinstance(additive, LayeredModel)
        if len(features) < _MIN_NONLINEAR:
            return
        centres = min(_CENTRES, max_width, max(32, 10_000 // self.cells.n_actions))
        sample = features[self._rng.permutation(self.later)[:centres]]
        kernel = _bases.kernel_basis(linear, sample)
        self._try("kernel", partial(RidgeFamily, kernel), self._best_links(2))
        relevant = _bases.by_relevance(ramps, additive.weights[0], sample)
        kernel = _bases.kernel_basis(relevant, sample)
        self._try("relevance kernel", partial(RidgeFamily, kernel), self._best_links(1))
        if thorough and len(columns) <= _MAX_NETWORK_INPUTS:
            for name, jitter in (("network", 0.1), ("smooth network", 0.35)):
                family = partial(NetworkFamily, linear, jitter, self._rng)
                self._try(name, family, self._best_links(1))
        if thorough and self.cells.n_actions <= _MAX_TREE_ACTIONS:
            self._try_trees(columns)
        self._try_levelled(direct)

    def _try_trees(self, columns: np.ndarray) -> None:
        from reweigh.evaluation.learners.auto.families._boosted import BoostedFamily

        links = [link for link in self._best_links(1) if link.kind == "competing"] or [Link()]
        self._try("trees", partial(BoostedFamily, columns, self._rng), links)

    def _try_levelled(self, linear: Candidate) -> None:
        best = self._ranked()[0]
        if best.link.kind == "competing" or best.is_linear or best.name == "constant":
            return  # there is no curved level to take off

        def make_family(cells: PooledRounds, later: int) -> Family:
            level, effects = (self._family_on(each, cells, later) for each in (best, linear))
            return LevelledFamily(level, best.link, best.penalty, effects)

        self._try("levelled linear", make_family, [Link()])

    def _family_on(self, candidate: Candidate, cells: PooledRounds, later: int) -> Family:
        if cells.features is self.cells.features:
            return self.family(candidate)
        return candidate.make_family(cells, later)

    def finalists(self) -> list[Candidate]:
        """Those that help a blend on the later contexts, then those not clearly behind the best."""
        errors = np.column_stack([self._errors(each.held_out) for each in self.candidates])
        weights = self._risk_weights()[self._later_cells]
        blend, risks = best_blend(errors, weights), weights @ errors**2
        best = errors[:, np.argmin(risks)]
        close = [
            self.candidates[i]
            for i in np.lexsort((risks, -blend))
            if blend[i] > 0 or standard_gain(errors[:, i], best, weights) < 3
        ]
        return [each for rank, each in enumerate(close) if rank < _MAX_FINALISTS or each.is_linear]

    def cross_fit(self, candidate: Candidate) -> None:
        """Predict each earlier block from the others, so that the blend rests on every context."""
        family = self.family(candidate)
        for block, (start, stop) in enumerate(pairwise(self.edges[:-1])):
            # No warm start: the last fit has seen this block.
            fit = family.fit(self.cells.without(start, stop), candidate.link, candidate.penalty)
            candidate.held_out.insert(block, family.means(fit, start, stop))

    def blend(self, candidates: list[Candidate]) -> np.ndarray:
        errors = np.column_stack([self._errors(each.held_out) for each in candidates])
        weights = self._risk_weights()[-len(errors) :]
        blend = steady_blend(errors, weights, self._rng)
        linear = np.array([each.is_linear for each in candidates])
        if linear.any():  # a blend always looks a little better on the rounds that chose it
            plain = np.zeros(len(candidates))
            plain[linear] = best_blend(errors[:, linear], weights)
            if standard_gain(errors @ plain, errors @ blend, weights) < 1.5:
                return plain
        return blend

    def refit(self, candidate: Candidate, cells: PooledRounds) -> list[Model]:
        """Fit on all of `cells`, of which the search may have seen only a sample.

        A network's fit depends much on its seed, so there are several, to be averaged.
        """
        if cells.features is self.cells.features:
            family, link, penalty = self.family(candidate), candidate.link, candidate.penalty
            copies = 3 if isinstance(family, NetworkFamily) else 1
            return [
                family.fit(self.cells, link, penalty, candidate.fit).model for _ in range(copies)
            ]
        self._families.clear()  # their matrices are large
        cells = cells.discounting_repeats(self._variance(self._ranked()[0].held_out[-1:]))
        family = candidate.make_family(cells, len(cells.features) * (BLOCKS - 1) // BLOCKS)
        return [family.fit(cells, candidate.link, candidate.penalty).model]

    def family(self, candidate: Candidate) -> Family:
        return self._families[candidate.name.partition(" (")[0]]

    def risk(self, held_out: np.ndarray) -> float:
        """The weighted squared error of means for the later contexts."""
        weights = self._risk_weights()[self._later_cells]
        return float(np.average(self._errors([held_out]) ** 2, weights=weights))

    def _try(
        self, name: str, make_family: Callable[[PooledRounds, int], Family], links: list[Link]
    ) -> Candidate:
        """Add a candidate for each link, and return the best of them."""
        if name not in self._families:
            self._families[name] = make_family(self.cells, self.later)
        added = []
        for link in links:
            penalty, fit, means = self._tune(self._families[name], link)
            label = name if link.kind == "direct" else f"{name} ({link.kind})"
            added.append(Candidate(label, make_family, link, penalty, fit, [means]))
            self.candidates.append(added[-1])
            self._report(added[-1])
        self.cells = self.cells.discounting_repeats(self._variance(self._ranked()[0].held_out))
        return min(added, key=lambda each: self.risk(each.held_out[-1]))

    def _tune(self, family: Family, link: Link) -> tuple[float, FittedModel, np.ndarray]:
        """Weaken the penalty until the later contexts are clearly predicted worse."""
        earlier = self.cells.without(self.later, self.edges[-1])
        fit, tried, risks = None, [], []
        penalties = family.penalties(link)
        slack = 1.002 + 3 / len(self.cells.reward[self._later_cells])
        for penalty in penalties[penalties <= max(earlier.weight.sum() / 4, penalties.min())]:
            fit = family.fit(earlier, link, penalty, fit)
            tried.append((float(penalty), fit, family.means(fit, self.later, self.edges[-1])))
            risks.append(self.risk(tried[-1][2]))
            behind = len(risks) - 1 - int(np.argmin(risks))
            levelled_off = len(risks) > 2 and risks[-2] - risks[-1] < 0.002 * (risks[0] - risks[-1])
            if risks[-1] > slack * min(risks) or behind >= 2 or (levelled_off and not behind):
                break
        return tried[int(np.argmin(risks))]

    def _ranked(self) -> list[Candidate]:
        return sorted(self.candidates, key=lambda each: self.risk(each.held_out[-1]))

    def _best_links(self, count: int) -> list[Link]:
        leaders: dict[str, Candidate] = {}
        for candidate in self._ranked():
            leaders.setdefault(candidate.link.kind, candidate)
        return [self._refined(each.link, each.held_out) for each in leaders.values()][:count]

    def _first_competing_link(self, direct: Candidate) -> Link:
        """Linear models barely overfit, so here all contexts help to find the range."""
        cells, family = self.cells, self.family(direct)
        played = cells.context, cells.action
        predicted = family.means(direct.fit, 0, self.edges[-1])[played]
        link = _links.competing_link(predicted, cells.reward, self._variance(direct.held_out))
        _, fit, held_out = self._tune(family, link)
        predicted = family.means(fit, 0, self.edges[-1])[played]
        variance = self._variance([held_out])
        return _links.recalibrated(link, predicted, cells.reward, cells.weight, variance)

    def _refined(self, link: Link, held_out: list[np.ndarray]) -> Link:
        if link.kind != "competing":
            return link
        observed = self.cells.reward[self._later_cells]
        predicted = observed + self._errors(held_out)
        weights = self.cells.weight[self._later_cells]
        return _links.recalibrated(link, predicted, observed, weights, self._variance(held_out))

    def _variance(self, held_out: list[np.ndarray]) -> float:
        """The mean squared error of a single later round, with every cell counted once."""
        count = self.cells.count[self._later_cells]
        averaged_away = (self.cells.repeat_variance() or 0.0) * (1 - 1 / count)
        return float((self._errors(held_out) ** 2 + averaged_away).mean())

    def _errors(self, held_out: list[np.ndarray]) -> np.ndarray:
        """Predicted minus observed, for the cells of the last `len(held_out)` blocks."""
        start = self.edges[-1 - len(held_out)]
        own = self.cells.between(start, self.edges[-1])
        means = np.concatenate(held_out)[self.cells.context[own] - start, self.cells.action[own]]
        return means - self.cells.reward[own]

    def _risk_weights(self) -> np.ndarray:
        # Full importance weights would judge a model on all actions alike, but by so few rounds
        # that the choice is mostly noise.
        return self.cells.weight * self.cells.importance**0.125
