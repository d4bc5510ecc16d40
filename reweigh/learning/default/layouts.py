"""How rounds are laid out as rows and outputs, and which families suit each layout."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial

import numpy as np

from reweigh._support.sampling import spread_sample
from reweigh._support.validation import require_cells
from reweigh.data.log import BanditLog
from reweigh.data.units import unit_hashes
from reweigh.learning.default import bilinear, losses
from reweigh.learning.default.linear import RidgeFamily
from reweigh.learning.default.network import NetworkFamily
from reweigh.learning.default.rounds import PooledRounds, logger_chances, pool, standardise
from reweigh.learning.default.search import (
    LONG_LOG,
    Entry,
    Holdout,
    Search,
    Tuned,
    best_blend,
    steady_blend,
)
from reweigh.learning.default.shrinkage import action_effects, context_corrections
from reweigh.learning.default.sparse import SparseFamily
from reweigh.learning.default.stacking import TOKENS, Stack
from reweigh.learning.default.trees import BranchingTreeFamily, LevelTreeFamily
from reweigh.models import basis as bases
from reweigh.models.basis import Basis
from reweigh.models.fitted import BLOCK, Blend, LayeredModel, Link
from reweigh.models.pairs import Pairs, named_count, shared, situation_keys
from reweigh.models.token_layer import Crossing, TokenLayer
from reweigh.models.tokens import Tokens, with_marks
from reweigh.policy.ensemble import BARRED, Ensemble, PairColumns
from reweigh.policy.selectors import best_allowed

_MIN_CONTEXTS = 12  # with fewer, nothing can be learned about contexts that were not seen
_MIN_FLEXIBLE = 100  # contexts
_MIN_SITUATIONS = 50
_MAX_ACTIONS, _MAX_SPARSE_ACTIONS, _MAX_TREE_ACTIONS = 1000, 100, 64
_MAX_STACKED = 32  # actions, each of whose sums of tokens is a feature
_MAX_COLUMNS, _MAX_NETWORK_INPUTS = 4096, 1024
_MAX_PARAMETERS = 400_000  # columns times actions
_MAX_SEARCHED = 100_000  # contexts, for up to 40 actions
_CENTRES = 400
_HOPELESS = 0.98  # a plain model's risk, as a share of a competing one's, that ends the contest
_SIMPLE = "constant", "linear", "sparse", TOKENS
_CLEAR = 1.5  # standard errors; a blend always looks a little better on the rounds that chose it
_STRONG = 0.04  # the variance between actions' means, as a share of what is left unexplained
_FEW_COLUMNS = 8  # which a kernel's centres cover closely
_OFFER_SAMPLE = 32


class RowLayout(ABC):
    """A log as the default learner sees it.

    Args:
        rewards: The log's own, or a transform of them.
        costs: For each of the known actions.
    """

    rows: np.ndarray
    """What the models read, for each round."""

    tokens: Tokens | None = None
    stack: Stack | None = None
    max_columns: int
    max_searched: int

    def __init__(
        self, log: BanditLog, pairs: Pairs, rewards: np.ndarray, costs: np.ndarray
    ) -> None:
        self.log, self._pairs, self.rewards = log, pairs, standardise(rewards)
        self._costs = costs / self.rewards.scale
        # Where the rewards were transformed, the means are no longer in any units of the user's.
        self._units = self.rewards[1:] if rewards is log.rewards else None

    @abstractmethod
    def pool(self, rewards: np.ndarray, rows: np.ndarray) -> PooledRounds: ...

    def pool_with(self, marks: np.ndarray) -> PooledRounds:
        """With these further columns, which tell contexts apart."""
        return self.pool(self.rewards.values, np.hstack([self.rows, marks]))

    def widen(self, stack: Stack) -> None:
        """Let the models read the stack's columns too."""
        assert self.tokens is not None
        self.stack, self.rows = stack, np.hstack([self.rows, stack.columns(self.tokens)])

    def fresh_means(self, ensemble: Ensemble) -> np.ndarray:
        """Of the log's own rounds, by sums of tokens that were not fitted to them."""
        if self.stack is None:
            return ensemble.standard_means(self._pairs)
        means = np.empty(self._pairs.rows.shape)
        for rounds, layer in self.stack.unseen:
            unseen = replace(ensemble, tokens=self._served(layer))
            means[rounds] = unseen.standard_means(self._pairs[rounds])
        return means

    def _served(self, layer: TokenLayer) -> TokenLayer:
        return layer

    @abstractmethod
    def enter(self, search: Search) -> None:
        """Try the families, a line first."""

    @abstractmethod
    def weights(self, search: Search) -> np.ndarray:
        """Each tuned entry's share of the blend."""

    @abstractmethod
    def ensemble(self, blend: Blend, level: Blend | None) -> Ensemble:
        """The scorer, corrected by the rewards of whatever recurs."""

    def why_not_search(self, warnings: list[str]) -> str | None:
        """Why no model of the features is worth fitting."""
        return None

    def only_model(self, pooled: PooledRounds, columns: np.ndarray) -> tuple[Blend, str] | None:
        """If models cannot be compared on this log: the one to use, and the reason."""
        return None

    def level_columns(self, columns: np.ndarray) -> np.ndarray:
        """Those of the columns on which a model of the reward's level is fitted first."""
        return columns[:0]

    def value(self, pooled: PooledRounds, means: np.ndarray) -> float | None:
        """What it earns to be greedy in the later contexts' `means`, if they cover every action."""
        return None


class ByContext(RowLayout):
    """For fixed actions: a row is a context, and a model has an output for each action.

    Unless `thorough`, networks and trees are left out. `round_costs` are all of each round's costs,
    those in columns too, which the policy takes off by itself.
    """

    def __init__(
        self,
        log: BanditLog,
        pairs: Pairs,
        rewards: np.ndarray,
        costs: np.ndarray,
        round_costs: np.ndarray,
        thorough: bool,
    ) -> None:
        super().__init__(log, pairs, rewards, costs)
        self._round_costs = np.broadcast_to(round_costs / self.rewards.scale, pairs.rows.shape)
        self.rows, self.tokens, self._thorough = pairs.contexts, pairs.tokens, thorough
        self.max_columns = min(_MAX_COLUMNS, _MAX_PARAMETERS // log.n_actions)
        self.max_searched = _MAX_SEARCHED * 40 // max(40, log.n_actions)
        self._played = np.bincount(log.actions, minlength=log.n_actions) > 0
        self._offsets = -self._costs
        self._offsets[~self._played] += self._offsets.min() - self._offsets.max() + BARRED
        self._across_units = self._pool(self.rewards.values, self.rows, None)
        self._chances: np.ndarray | None = None  # the logger's, unless the actions clearly compete

    def pool(self, rewards: np.ndarray, rows: np.ndarray) -> PooledRounds:
        units = _if_many(unit_hashes(self.log), _MIN_CONTEXTS)
        if units is None and rewards is self.rewards.values and rows is self._pairs.contexts:
            return self._across_units
        return self._pool(rewards, rows, units)

    def _pool(
        self, rewards: np.ndarray, rows: np.ndarray, units: np.ndarray | None
    ) -> PooledRounds:
        log = self.log
        return pool(rows, log.actions, rewards, log.propensities, log.n_actions, units)

    def widen(self, stack: Stack) -> None:
        assert self.tokens is not None
        served = np.hstack([self.rows, stack.layer.columns(self.tokens)])
        self._across_units = self._pool(self.rewards.values, served, None)
        if stack.model:  # it has taken its share of the time
            self.max_searched //= 3
        super().widen(stack)

    def only_model(self, pooled: PooledRounds, columns: np.ndarray) -> tuple[Blend, str] | None:
        """On a long log, the dense families add only time to a choice that tokens decide."""
        if self.stack is None or self.stack.model is None:
            return None
        entry, is_alone = self.stack.model.entry, columns[0] >= self._pairs.contexts.shape[1]
        competes = entry.link.kind == "competing" and pooled.n_actions > 2
        if (
            not (is_alone and competes and pooled.n_contexts >= LONG_LOG)
            and pooled.n_actions <= _MAX_STACKED
        ):
            return None
        return entry.alone(pooled), (
            "Linear models of the tokens were fitted on earlier rounds and compared on later ones. "
            f"That led to {entry.name}, which was then refitted on all rounds."
        )

    def why_not_search(self, warnings: list[str]) -> str | None:
        if self._played.sum() == 1:
            return "Only one action was played"
        if (count := self._across_units.n_contexts) < _MIN_CONTEXTS:
            return f"The log has only {count} distinct context(s)"
        if self.log.n_actions > _MAX_ACTIONS:
            cause = f"The log has more than {_MAX_ACTIONS:,} actions"
            warnings.append(f"{cause}, so no model of the features was fitted.")
            return cause
        return None

    def enter(self, search: Search) -> None:
        """Cheap models come first and choose the link. Dear ones must qualify on a small sample."""
        workers, pooled = search.workers, search.holdout.pooled
        if (both := workers.result(workers.submit(partial(_plain_bases, search)))) is None:
            return
        linear, ramps = both
        lines = [
            Entry("linear", partial(RidgeFamily, linear), link)
            for link in losses.plain_links(pooled)
        ]
        if not (plain := search.enter(lines)):
            return
        link = search.holdout.best(plain).entry.link
        additive = Entry("additive", partial(RidgeFamily, ramps), link)
        competing = workers.submit(partial(_competing, search.holdout, plain[0], additive))
        plain += search.enter([additive])
        rivals = [search.add(each) for each in workers.result(competing) or []]
        links = _likely_links(search, link, plain, rivals)
        if self.stack and self.stack.model:
            search.admit(self.stack.model)
        search.reweigh()
        started = []
        if link in links:
            self._chances = logger_chances(pooled, linear, self.log.probabilities)
            if pooled.n_actions <= _MAX_SPARSE_ACTIONS:
                started += search.start([Entry("sparse", partial(self._sparse, search, linear))])
        curves = [each for each in search.tuned if each.entry.kind == "additive"]
        if curves and pooled.n_contexts >= _MIN_FLEXIBLE:
            flexible = self._flexible(search, linear, search.holdout.best(curves), links)
            is_long = pooled.n_contexts >= _MAX_SEARCHED
            started += search.start(
                _promising(search, linear, flexible) if is_long else search.qualified(flexible)
            )
        search.gather(started)

    def _sparse(self, search: Search, linear: Basis, pooled: PooledRounds) -> SparseFamily:
        chances = logger_chances(pooled, linear, self.log.probabilities)
        return SparseFamily(linear, chances, search.rng("sparse"), pooled)

    def _flexible(
        self, search: Search, linear: Basis, additive: Tuned, links: list[Link]
    ) -> list[Entry]:
        pooled, curves = search.holdout.pooled, additive.fit.model
        assert isinstance(curves, LayeredModel)
        count = min(_CENTRES, search.max_width, max(32, 10_000 // pooled.n_actions))
        sample = pooled.features[search.rng("centres").permutation(pooled.later)[:count]]
        relevance = bases.relevance(curves.basis, curves.weights[0], sample)
        tempered = bases.stretched(linear, relevance**0.5, sample)
        kernel = bases.kernel_basis(tempered, sample)
        smooth = partial(RidgeFamily, kernel, strongest=16 * additive.penalty)
        entries = [Entry("kernel", smooth, links[0])]
        if self._thorough and linear.width <= _MAX_NETWORK_INPUTS:
            for link in links:
                network = partial(NetworkFamily, tempered, search.variance(), search.rng(link.kind))
                entries.append(Entry("network", network, link))
        if self._thorough and pooled.n_actions <= _MAX_TREE_ACTIONS:
            trees = partial(LevelTreeFamily, search.columns, search.rng("trees"))
            link = links[0] if links[0].kind == "competing" else Link()
            entries.append(Entry("trees", trees, link))
        return entries

    def weights(self, search: Search) -> np.ndarray:
        """Flexible models are kept only if they predict the rewards clearly better than the simple
        ones, and the differences between actions too. A better level alone brings only noise."""
        holdout, rng = search.holdout, search.rng()
        means = np.array([each.means for each in search.tuned])
        simple = np.array([each.entry.kind in _SIMPLE for each in search.tuned])

        def blend(means: np.ndarray, among: np.ndarray) -> np.ndarray:
            weights = np.zeros(len(means))
            errors = np.column_stack([holdout.errors(each) for each in means[among]])
            weights[among] = steady_blend(errors, holdout.weights, rng)
            return weights

        def ahead(means: np.ndarray, weights: np.ndarray, over: np.ndarray) -> bool:
            blended = np.tensordot(weights, means, 1), np.tensordot(over, means, 1)
            return holdout.lead(*blended) > _CLEAR

        everyone = np.ones_like(simple)
        full = blend(means, everyone)
        if self._chances is None:  # the actions compete, and there is no level
            return full
        plain = blend(means, simple)
        if not ahead(means, full, plain):
            return plain
        levels = (means * self._chances[holdout.pooled.later :]).sum(axis=2, keepdims=True)
        relevelled = means - levels + np.tensordot(full, levels, 1)
        sharp = blend(relevelled, everyone)
        return (full + sharp) / 2 if ahead(relevelled, sharp, plain) else plain

    def value(self, pooled: PooledRounds, means: np.ndarray) -> float:
        """It is doubly robust, and self-normalised."""
        log, context = self.log, pooled.context[pooled.rounds.group] - pooled.later
        rounds, context = pooled.rounds.row[context >= 0], context[context >= 0]
        choice = np.empty(len(rounds), dtype=int)
        for first in range(0, len(rounds), BLOCK):
            part = slice(first, first + BLOCK)
            allowed = None if log.masks is None else log.masks[rounds[part]]
            net = means[context[part]] - self._round_costs[rounds[part]]
            choice[part] = best_allowed(np.where(self._played, net, -np.inf), allowed).argmax(1)
        predicted = means[context, choice].astype(float)
        weights = (choice == log.actions[rounds]) / log.propensities[rounds]
        correction = weights @ (self.rewards.values[rounds] - predicted) / max(weights.sum(), 1.0)
        return float((predicted - self._round_costs[rounds, choice]).mean() + correction)

    def ensemble(self, blend: Blend, level: Blend | None) -> Ensemble:
        corrections = context_corrections(self._across_units, blend)
        offsets = np.append(self._offsets, -np.inf)
        width, layer = self.rows.shape[1], self.stack.layer if self.stack else None
        return Ensemble(blend, width, offsets, self._units, corrections=corrections, tokens=layer)


def _plain_bases(search: Search) -> tuple[Basis, Basis]:
    features, columns = search.holdout.pooled.features, search.columns
    return (
        bases.linear_basis(features, columns),
        bases.additive_basis(features, columns, search.max_width),
    )


def _promising(search: Search, linear: Basis, flexible: list[Entry]) -> list[Entry]:
    """Those that are worth their time on a very long log."""
    holdout, best = search.holdout, search.holdout.best(search.tuned)
    # A kernel learns more from the small sample on which they qualify, and from faint effects. But
    # its few centres cannot follow strong ones as closely as a network does, given so many rounds.
    names = {each.name for each in search.qualified(flexible)}
    kernel, network = flexible[0], next((e for e in flexible if e.kind == "network"), None)
    is_strong = best.means.var(axis=1).mean() > _STRONG * holdout.risk(best.means)
    if is_strong and linear.width > _FEW_COLUMNS and network and kernel.name in names:
        names = names - {kernel.name} | {network.name}
    return [each for each in flexible if each.name in names]


def _competing(holdout: Holdout, linear: Tuned, additive: Entry) -> list[Tuned]:
    """The linear and additive models under the competing link, which each one sharpens."""
    link = losses.first_competing_link(holdout.pooled, linear.all_means())
    first = holdout.tune(linear.entry._replace(link=link), linear.family)
    far_behind = holdout.risk(linear.means) < _HOPELESS * holdout.risk(first.means)
    if far_behind and holdout.lead(linear.means, first.means) > 3:
        return [first]
    return [first, holdout.tune(additive._replace(link=_sharpened(holdout, first)))]


def _sharpened(holdout: Holdout, tuned: Tuned) -> Link:
    return losses.refined_competing_link(tuned.entry.link, holdout.pooled, tuned.all_means())


def _likely_links(
    search: Search, link: Link, plain: list[Tuned], rivals: list[Tuned]
) -> list[Link]:
    """Those of the plain `link` and the competing one that may yet be best, the likelier first."""
    if not rivals:
        return [link]
    holdout, constant = search.holdout, search.tuned[0]
    rival = holdout.best(rivals)
    lead = holdout.lead(rival.means, holdout.best(plain).means)
    if lead < -2 or holdout.lead(rival.means, constant.means) < 3:
        return [link]
    return [_sharpened(holdout, rival)] + [link] * (lead < 2)


class ByPair(RowLayout):
    """For candidates: a row is a context with the candidate played, and a model has one output."""

    max_columns, max_searched = 1024, 40_000

    def __init__(
        self,
        log: BanditLog,
        pairs: Pairs,
        rewards: np.ndarray,
        costs: np.ndarray,
        places: np.ndarray,
    ) -> None:
        """`places` are those that were played."""
        super().__init__(log, pairs, rewards, costs)
        context_like, offers_change = shared(pairs), (pairs.rows != pairs.rows[:1]).any()
        relative = np.flatnonzero(~context_like & offers_change)
        self._columns = PairColumns(named_count(pairs, places), relative)
        width = self._columns.width(pairs)
        require_cells(len(log), width, "the played pairs", "Learn from a slice.")
        self.rows = self._columns.rows(pairs, np.arange(len(log)), places).whole
        self._kinds = np.concatenate(
            [
                np.full(pairs.contexts.shape[1], bilinear.CONTEXT),
                np.where(context_like, bilinear.CONTEXT, bilinear.FEATURE),
                np.full(self._columns.named, bilinear.IDENTITY),
                np.full(len(relative), bilinear.RELATIVE),
            ]
        )
        # What must not be both fitted and judged on: a customer, or else a context with its offer.
        self._clusters = _if_many(unit_hashes(log), _MIN_SITUATIONS)
        if self._clusters is None:
            self._clusters = _if_many(
                situation_keys(log, with_marks(pairs.contexts, pairs.tokens)), _MIN_SITUATIONS
            )
        self._crossing: Crossing | None = None
        if pairs.tokens is not None or pairs.action_tokens is not None:
            self._crossing, self.tokens = self._crossed()

    def _crossed(self) -> tuple[Crossing, Tokens]:
        sample, basis = self.rows[spread_sample(self.rows, BLOCK)], bases.NO_RAMPS
        columns = np.sort(bases.varying_columns(sample))
        if len(columns := columns[self._kinds[columns] != bilinear.RELATIVE]):
            basis = bases.with_plain_flags(bases.linear_basis(sample, columns), sample)
        is_left = self._kinds[columns] == bilinear.CONTEXT
        sides = np.flatnonzero(is_left), np.flatnonzero(~is_left)
        return Crossing.fit(basis, *sides, self._pairs, self.log.actions, self.rows)

    def pool(self, rewards: np.ndarray, rows: np.ndarray) -> PooledRounds:
        one_action = np.zeros(len(rewards), dtype=int)
        return pool(rows, one_action, rewards, self.log.propensities, 1, self._clusters)

    def widen(self, stack: Stack) -> None:
        super().widen(stack)
        added = np.full(self.rows.shape[1] - len(self._kinds), bilinear.RELATIVE)
        self._kinds = np.append(self._kinds, added)

    def _served(self, layer: TokenLayer) -> TokenLayer:
        return replace(layer, crossing=self._crossing)

    def only_model(self, pooled: PooledRounds, columns: np.ndarray) -> tuple[Blend, str] | None:
        if (count := pooled.n_contexts) >= _MIN_FLEXIBLE:
            return None
        pooled = replace(pooled.discounting_repeats(pooled.repeat_variance() or 1.0), later=count)
        reason = f"The log has only {count} distinct pairs, so one linear model was fitted."
        return self._bilinear(pooled, columns).alone(pooled), reason

    def level_columns(self, columns: np.ndarray) -> np.ndarray:
        return columns[self._kinds[columns] == bilinear.CONTEXT]

    def enter(self, search: Search) -> None:
        pooled, columns = search.holdout.pooled, search.columns
        search.enter([self._bilinear(pooled, columns)])
        search.reweigh()
        ramps = bases.additive_basis(pooled.features, columns, search.max_width)
        trees = partial(BranchingTreeFamily, columns, search.rng("trees"))
        search.enter([Entry("additive", partial(RidgeFamily, ramps)), Entry("trees", trees)])

    def _bilinear(self, pooled: PooledRounds, columns: np.ndarray) -> Entry:
        linear = bases.linear_basis(pooled.features, columns)
        return Entry("bilinear", partial(bilinear.BilinearFamily, linear, self._kinds[columns]))

    def weights(self, search: Search) -> np.ndarray:
        """All get the same mean over an offer, so only what tells candidates apart counts."""
        errors, means = search.errors(), self._offer_means(search)
        errors += (means @ best_blend(errors, search.holdout.weights))[:, None] - means
        return search.steady_weights(errors)

    def _offer_means(self, search: Search) -> np.ndarray:
        """Each model's mean over the offer of each later group, or over a sample of a long one."""
        row, group, _ = search.holdout.pooled.rounds
        offers = self._pairs[row[np.unique(group, return_index=True)[1]][search.holdout.groups]]
        means, layer = [], self._served(self.stack.unseen[-1][1]) if self.stack else None
        for block in self._columns.blocks(offers, layer):
            mask = (part := offers[block]).mask
            stride = mask.sum(axis=1, keepdims=True) // _OFFER_SAMPLE + 1
            rounds, places = np.nonzero(mask & (mask.cumsum(axis=1) % stride == 0))
            rows = self._columns.rows(part, rounds, places, layer).whole
            sums = [np.bincount(rounds, each.fit.model.means(rows)[:, 0]) for each in search.tuned]
            means.append(np.column_stack(sums) / np.bincount(rounds)[:, None])
        return np.concatenate(means)

    def ensemble(self, blend: Blend, level: Blend | None) -> Ensemble:
        log, pairs, offsets = self.log, self._pairs, np.append(-self._costs, 0.0)
        residuals = self.rewards.values
        for model in filter(None, (level, blend)):
            residuals = residuals - model.means(self.rows)[:, 0]
        return Ensemble(
            blend,
            self.rows.shape[1],
            offsets,
            self._units,
            reward_range=[log.rewards.min(), log.rewards.max()],
            columns=self._columns,
            level=level,
            tokens=self._served(self.stack.layer) if self.stack else None,
            effects=action_effects(
                pairs.identities[pairs.at(log.actions)], residuals, len(offsets)
            ),
        )


def _if_many(keys: np.ndarray | None, fewest: int) -> np.ndarray | None:
    return keys if keys is not None and len(np.unique(keys)) >= fewest else None
