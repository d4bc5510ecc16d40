"""The search: which models are tried, in what order, and how the chosen ones are refitted."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from reweigh.learning.auto import prize as _prize
from reweigh.learning.auto.chances import logger_chances
from reweigh.learning.auto.families.boosted import BoostedFamily
from reweigh.learning.auto.families.network import NetworkFamily
from reweigh.learning.auto.families.penalised_linear import RidgeFamily
from reweigh.learning.auto.families.sparse.family import SparseFamily
from reweigh.learning.auto.holdout import Holdout, MakeFamily, Tuned, first_later
from reweigh.learning.auto.links import Link, bounded_link
from reweigh.learning.auto.means import ConstantFamily
from reweigh.learning.auto.model import BlendMember, LayeredModel, Model
from reweigh.learning.auto.pooled_rounds import PooledRounds
from reweigh.learning.auto.stack import best_blend
from reweigh.learning.auto.workers import Workers
from reweigh.models import basis as _bases

_CENTRES = 400
_MIN_FLEXIBLE = 100  # contexts
_MAX_NETWORK_INPUTS = 1024
_MAX_TREE_ACTIONS = 64
_MAX_SPARSE_ACTIONS = 100
_BASIS_SAMPLE = 20_000  # contexts that place the ramps
_PILOT = 4000, 4000  # earlier and later contexts on which flexible models qualify
_MIN_PILOTED = 16_000  # contexts
_QUALIFYING = 0.3  # of the weight in a blend there
_HOPELESS = 0.98  # a plain model's risk, as a share of a competing one's, that ends the contest

Entry = tuple[str, MakeFamily, Link]


@dataclass
class ModelSelection:
    """Cheap models come first and choose the link. Dear ones must qualify on a small sample.

    Whatever the workers' deadline cuts short is left out, with all that depends on it.
    """

    holdout: Holdout
    columns: np.ndarray
    max_width: int
    probabilities: np.ndarray | None  # the log's
    seed: int
    workers: Workers
    report: Callable[[Tuned], None]
    tuned: list[Tuned] = field(default_factory=list)
    chances: np.ndarray | None = None  # the logger's, unless the actions clearly compete

    def run(self, *, thorough: bool) -> None:
        """Fill `tuned`. Unless `thorough`, networks and trees are left out."""
        self._add(self.holdout.tune("constant", lambda cells, later: ConstantFamily(), Link()))
        bases = self.workers.result(self.workers.submit(self._plain_bases))
        if bases is None:
            return
        linear, ramps = bases
        plain = self._gather(
            self._start(
                [("linear", partial(RidgeFamily, linear), link) for link in self._plain_links()]
            )
        )
        if not plain:
            return
        link = self.holdout.best(plain).link
        competing = self.workers.submit(partial(self._competing, plain[0], ramps))
        plain += self._gather(self._start([("additive", partial(RidgeFamily, ramps), link)]))
        rivals = self.workers.result(competing) or []
        for candidate in rivals:
            self._add(candidate)
        links = self._links(plain, rivals)
        self._reweigh()
        sparse = []
        if link in links:
            self.chances = logger_chances(self.holdout.cells, linear, self.probabilities)
            if self.holdout.cells.n_actions <= _MAX_SPARSE_ACTIONS:
                sparse = self._start([("sparse", partial(self._sparse, linear), Link())])
        additive = [each for each in self.tuned if each.kind == "additive"]
        flexible = []
        if additive and self.holdout.stop >= _MIN_FLEXIBLE:
            entries = self._flexible(linear, self.holdout.best(additive), links, thorough)
            flexible = self._start(self._qualified(entries))
        self._gather(sparse + flexible)

    def run_entries(
        self, plain: list[Entry], flexible: Callable[["ModelSelection"], list[Entry]]
    ) -> None:
        """Fill `tuned` with the caller's own models. The flexible ones come second."""
        self._add(self.holdout.tune("constant", lambda cells, later: ConstantFamily(), Link()))
        self._gather(self._start(plain))
        self._reweigh()
        self._gather(self._start(flexible(self)))

    def blend(self, weights: np.ndarray, cells: PooledRounds) -> list[BlendMember]:
        """Those of `tuned` with weight, refitted on `cells`, of which it may have seen a sample.

        Where time runs out, the fit on the earlier contexts stands in.
        """
        kept = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        searched = self.holdout.cells
        cells = cells.discounting_repeats(self._variance())

        def fit(candidate: Tuned) -> list[Model]:
            family, start = (
                (candidate.family, candidate.fit)
                if cells.features is searched.features
                else (candidate.make_family(cells, first_later(cells)), None)
            )
            # On a short log, a network's fit depends much on its seed.
            twice = candidate.kind == "network" and len(cells.features) < _MIN_PILOTED
            fits = (
                family.fit(cells, candidate.link, candidate.penalty, start)
                for _ in range(1 + twice)
            )
            return [each.model for each in fits]

        chosen = [self.tuned[index] for index in kept]
        futures = [self.workers.submit(partial(fit, each)) for each in chosen]
        return [
            BlendMember(each.name, float(weight), self.workers.result(future) or [each.fit.model])
            for each, weight, future in zip(chosen, weights[kept], futures, strict=True)
        ]

    def _plain_bases(self) -> tuple[_bases.Basis, _bases.Basis]:
        features = self.holdout.cells.features
        return (
            _bases.linear_basis(features, self.columns),
            _bases.additive_basis(features, self.columns, self.max_width),
        )

    def _plain_links(self) -> list[Link]:
        rewards = self.holdout.cells.rounds.reward
        at_an_end = (rewards == rewards.min()) | (rewards == rewards.max())
        return (
            [Link(), bounded_link(rewards)]
            if at_an_end.mean() > 0.5 and rewards.min() < 0 < rewards.max()
            else [Link()]
        )

    def _competing(self, linear: Tuned, ramps: _bases.Basis) -> list[Tuned]:
        """The linear and additive models under the competing link, which each one sharpens."""
        holdout, cells = self.holdout, self.holdout.cells
        link = _prize.first_link(cells, linear.family.means(linear.fit, 0, holdout.stop))
        first = holdout.tune("linear", linear.make_family, link, linear.family)
        if holdout.lead(linear.means, first.means) > 3 and holdout.risk(
            linear.means
        ) < _HOPELESS * holdout.risk(first.means):
            return [first]
        second = holdout.tune("additive", partial(RidgeFamily, ramps), self._sharpened(first))
        return [first, second]

    def _sharpened(self, candidate: Tuned) -> Link:
        means = candidate.family.means(candidate.fit, 0, self.holdout.stop)
        return _prize.refined_link(candidate.link, self.holdout.cells, means)

    def _links(self, plain: list[Tuned], rivals: list[Tuned]) -> list[Link]:
        """The links that may yet be the best, the likelier first."""
        holdout = self.holdout
        best = holdout.best(plain)
        link = holdout.best([each for each in plain if each.kind == "linear"]).link
        if not rivals:
            return [link]
        rival = holdout.best(rivals)
        lead = holdout.lead(rival.means, best.means)
        if lead < -2 or holdout.lead(rival.means, self.tuned[0].means) < 3:
            return [link]
        return [self._sharpened(rival)] + [link] * (lead < 2)

    def _flexible(
        self, linear: _bases.Basis, additive: Tuned, links: list[Link], thorough: bool
    ) -> list[Entry]:
        cells, model = self.holdout.cells, additive.fit.model
        assert isinstance(model, LayeredModel)
        count = min(_CENTRES, self.max_width, max(32, 10_000 // cells.n_actions))
        sample = cells.features[self.rng("centres").permutation(self.holdout.later)[:count]]
        relevance = _bases.relevance(model.basis, model.weights[0], sample)
        tempered = _bases.stretched(linear, relevance**0.5, sample)
        kernel = partial(
            RidgeFamily, _bases.kernel_basis(tempered, sample), strongest=16 * additive.penalty
        )
        entries: list[Entry] = [("kernel", kernel, links[0])]
        if thorough and linear.width <= _MAX_NETWORK_INPUTS:
            for link in links:
                network = partial(NetworkFamily, tempered, self._variance(), self.rng(link.kind))
                entries.append(("network", network, link))
        if thorough and cells.n_actions <= _MAX_TREE_ACTIONS:
            link = links[0] if links[0].kind == "competing" else Link()
            entries.append(("trees", partial(BoostedFamily, self.columns, self.rng("trees")), link))
        return entries

    def _qualified(self, entries: list[Entry]) -> list[Entry]:
        """On a long log, those that matter to a blend on a small sample."""
        if self.holdout.stop < _MIN_PILOTED:
            return entries
        pilot = self.holdout.sample(*_PILOT)
        futures = [self.workers.submit(partial(pilot.tune, *entry)) for entry in entries]
        tried = [each for each in map(self.workers.result, futures) if each]
        if not tried:
            return []
        blend = best_blend(
            np.column_stack([pilot.errors(each.means) for each in tried]), pilot.weights
        )
        return [
            (each.kind, each.make_family, each.link)
            for each, weight in zip(tried, blend, strict=True)
            if weight >= min(_QUALIFYING, blend.max())
        ]

    def _sparse(self, linear: _bases.Basis, cells: PooledRounds, later: int) -> SparseFamily:
        chances = logger_chances(cells, linear, self.probabilities)
        return SparseFamily(linear, chances, self.rng("sparse"), cells)

    def _start(self, entries: list[Entry]) -> list[Future[Tuned]]:
        return [self.workers.submit(partial(self.holdout.tune, *entry)) for entry in entries]

    def _gather(self, futures: list[Future[Tuned]]) -> list[Tuned]:
        return [self._add(each) for each in map(self.workers.result, futures) if each]

    def _add(self, candidate: Tuned) -> Tuned:
        self.tuned.append(candidate)
        self.report(candidate)
        return candidate

    def _reweigh(self) -> None:
        cells = self.holdout.cells.discounting_repeats(self._variance())
        self.holdout = Holdout(cells, self.holdout.later)

    def _variance(self) -> float:
        return self.holdout.variance(self.holdout.best(self.tuned).means)

    def rng(self, purpose: str) -> np.random.Generator:
        """A stream of its own for each task, so that their order in time cannot matter."""
        return np.random.default_rng([self.seed, *purpose.encode()])
