"""A log as a learner is to see it, and the policy that is made of the learner's rule."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import Label, listed
from reweigh._support.sampling import spread_sample
from reweigh.data.amounts import BINS, Grid
from reweigh.data.candidates import Catalogue
from reweigh.data.lineage import Lineage, sampled_lineage
from reweigh.data.log import BanditLog, columns_of, header_of, held_log, naming_rows, rounds_of
from reweigh.data.offers import OfferNames
from reweigh.data.places import by_bin, by_label, by_place
from reweigh.data.views import evenly_spaced, without_features
from reweigh.evaluation._costs import ActionCosts, Costs
from reweigh.evaluation._limits import on_unread_dates, require_learnable
from reweigh.evaluation._weights import at_played
from reweigh.evaluation.diagnostics._audit import Audit
from reweigh.learning.featurizing import Screen, from_now_on, showing_support
from reweigh.learning.scores import Scores
from reweigh.learning.softmax import SoftmaxLearner
from reweigh.learning.tree.learner import TreeLearner
from reweigh.models.featurizer import Featurizer
from reweigh.models.pairs import PairFeaturizer
from reweigh.policy.adapt import adapt_learner
from reweigh.policy.amount_support import AmountSupport, showing_placement
from reweigh.policy.amounts import Amounts, band_cells
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.scorers import Scorer
from reweigh.policy.selectors import Page
from reweigh.policy.support import Support, supported
from reweigh.protocols import Learner, PolicyLike

_FEW_ACTIONS = 50  # so many, if their features never change, a tree calls by their names
_TREE_TOKENS, _MOST_TOKENS = 40, 500
_BANDS_IN_SUPPORT, _WIDTH_ROUNDS = 4, 3000
_BY_LABEL = (
    "This policy knows the actions by their labels, and not by their features, so it cannot play "
    "a new one. The learners 'auto' and 'softmax' use the features."
)
_SAMPLED = (
    "The policy learned from a random sample of {:,} of its {:,} training rounds, which bounds the "
    "memory. All of them count as seen. --max-rounds (max_rounds=) sets the sample's size."
)
_REALISED = (
    "The cost in {} seems to be known only after the action. So the policy does not read it, and "
    "goes by what such rounds cost on average."
)


class TrainingRounds:
    """A `sample` of the rounds of `span`, which may be all of them.

    `whole` has them by place, by label or by bin, as the learner takes its actions. `log` is
    that without the columns which behave like outcomes. A `learner` of None is "auto", and so are
    `options` of None.
    """

    def __init__(
        self,
        sample: BanditLog,
        span: BanditLog,
        audit: Audit,
        costs: Costs | None,
        learner: Learner | None,
        options: Scores | None,
    ) -> None:
        self._logged, self._span, self._outcomes = sample, span, audit.outcomes
        self._learner, self._options = learner, options
        self.raw_contexts = learner is not None and adapt_learner(learner).raw_contexts
        self._header = header = header_of(sample)
        self._described = header.catalogue and header.described_actions
        self._by_features = _goes_by_features(learner, self._described)
        self._costs = ActionCosts(costs, sample)
        self.whole = by_place(sample) if self._by_features or header.grid else by_label(sample)
        require_learnable(self.whole, self._outcomes)
        self.log = without_features(self.whole, self._outcomes)
        self.featurizer = self._screened(audit)
        actions = self.featurizer.actions
        self._read = [*self.log.feature_names, *(actions.feature_names if actions else ())]
        # What the policy cannot weigh for itself comes off the rewards that it learns from.
        self._unread = [name for name in self._costs.columns.names if name not in self._read]
        self._rewards = self._costs.net_of_columns(sample, self._unread).rewards
        self._support: Support | AmountSupport | None = None
        self._supported: np.ndarray | None = None  # by round and place, if the learner is told
        self._amounts: Amounts | None = None
        if header.grid:
            self._lay_out_amounts(header.grid)
        elif header.estimated:
            self._find_support()

    @property
    def fixed_costs(self) -> dict[Label, float]:
        named = self._costs.named
        return {label: cost for label, cost in named.items() if not isinstance(cost, str)}

    def weighed_costs(self) -> np.ndarray:
        """Of each place, with those in the columns that the policy reads."""
        return np.zeros(1) if self._header.grid else self._costs.at_places(self.log, self._read)

    def for_learner(self) -> BanditLog:
        """Net of the other costs, and masked to the actions that have support or were played."""
        log = self.log
        rounds = rounds_of(log)._replace(rewards=self._rewards)
        if self._supported is not None:
            played = log.actions[:, None] == np.arange(log.n_actions)
            rounds = rounds._replace(masks=self._supported | played)
        return held_log(header_of(log), rounds, log.first_round)

    def policy(
        self,
        rule: Scorer | PolicyLike,
        selection: Document,
        page: Page | None,
        limits: Mapping[Label, float],
    ) -> LearnedPolicy:
        """The rule, with all that it takes to serve and to judge it."""
        log, header, span, featurizer = self.log, self._header, self._span, self.featurizer
        selection["warnings"] += self._warnings()
        if self.raw_contexts or not header.named_contexts:  # it is given all the columns
            log = self.whole
            featurizer = featurizer.with_contexts(featurizer.contexts.padded(log.feature_names))
        if not (isinstance(rule, Scorer) and rule.reads_tokens):
            featurizer = featurizer.changed(Featurizer.narrowed)
        catalogue = header_of(self.log).catalogue
        policy = LearnedPolicy(
            rule,
            featurizer.knowing(self.fixed_costs),  # a scorer takes costs off by name
            header_of(log).true_labels,
            Lineage.of(log) if len(log) == len(span) else sampled_lineage(log, by_place(span)),
            page,
            selection,
            self._costs.named,
            OfferNames(header.roles.id, header.offered, header.action_name),
            catalogue if catalogue is not None and catalogue.is_fixed else None,
            self.raw_contexts,
            self._support,
            self._amounts,
            self._logged.has_masks,
        )
        if self._amounts and self._is_default:
            cells = _band_cells(policy, by_place(self._logged), self._rewards)
            policy = replace(policy, amounts=replace(self._amounts, cells=cells))
        policy = from_now_on(policy, log)
        return policy.within(limits, log) if limits else policy

    @property
    def _is_default(self) -> bool:
        """Whether the reward models are the policy, and no class is fitted to scores."""
        return self._learner is None and self._options is None

    def _screened(self, audit: Audit) -> PairFeaturizer:
        featurizer = PairFeaturizer.fit(self.log)
        if self.raw_contexts:
            return featurizer
        # An array of contexts has no place for a time.
        with_time = self._header.named_contexts or not self.whole.feature_names
        # A tree's search is the one that slows most with each column.
        most = _TREE_TOKENS if isinstance(self._learner, TreeLearner) else _MOST_TOKENS
        with naming_rows(self.log):
            screen = Screen(by_bin(self.log), featurizer)
            return screen.featurizer(None if self._is_default else most, audit.is_prior, with_time)

    def _find_support(self) -> None:
        """Of propensities that were estimated."""
        log = self.log
        self.featurizer = showing_support(self.featurizer, log)
        self._support = Support.fit(log, self.featurizer.contexts.transform(columns_of(log)))
        self._supported = supported(log) if self._support else None

    def _lay_out_amounts(self, grid: Grid) -> None:
        """To any learner but the default, the actions are a few wide bins of the range."""
        columns, rounds = columns_of(self.log), rounds_of(self.log)
        self.featurizer = self.featurizer.changed(partial(showing_placement, columns, rounds))
        encoded, count = self.featurizer.contexts.transform(columns), grid.cells
        support = AmountSupport.fit(grid, rounds, encoded)
        if not self._is_default:
            count = _bin_count(support)
            self.whole, self.log = by_bin(self.whole, count), by_bin(self.log, count)
            self.featurizer = PairFeaturizer(self.featurizer.contexts, self.log.action_labels)
            if support:
                support = replace(support, stretches=count)
                self._supported = support.allowed(encoded)
        self._support, self._amounts = support, Amounts.of(grid.coarser(count), encoded)

    def _warnings(self) -> list[str]:
        outcomes, unread, described = self._outcomes, self._unread, self._described
        late = [name for name in unread if name in outcomes or name in self._header.roles.names]
        return [
            *[_SAMPLED.format(len(self.log), len(self._span))] * (len(self.log) < len(self._span)),
            *_left_out([name for name in outcomes if name not in unread], self.raw_contexts),
            *[_REALISED.format(listed(late))] * bool(late),
            *on_unread_dates(self.whole, outcomes),
            *(_unplayed(self.log, self._options) if self.featurizer.actions is None else ()),
            *[_BY_LABEL] * bool(described and described.features.names and not self._by_features),
        ]


def _goes_by_features(learner: Learner | None, catalogue: Catalogue | None) -> bool:
    if catalogue is None or isinstance(learner, SoftmaxLearner | None):
        return catalogue is not None
    traits = adapt_learner(learner)
    if traits.takes_candidates or traits.raw_contexts:
        return traits.takes_candidates
    nameable = catalogue.is_fixed and len(catalogue) <= _FEW_ACTIONS
    return bool(catalogue.features.names) and not (isinstance(learner, TreeLearner) and nameable)


def _bin_count(support: AmountSupport | None) -> int:
    """Enough that several lie within the support, however narrow that is."""
    share = 1 - support.explained if support else 1
    return max(BINS, round(_BANDS_IN_SUPPORT / max(share, 0.01)))


def _unplayed(log: BanditLog, options: Scores | None) -> list[str]:
    unplayed = np.flatnonzero(np.bincount(log.actions, minlength=log.n_actions) == 0)
    if not len(unplayed) or header_of(log).grid:  # the support keeps a policy from such amounts
        return []
    labels = ", ".join(repr(log.action_labels[action]) for action in unplayed[:5])
    effect = "avoids them" if options is None else "may choose them on no evidence"
    return [
        f"{len(unplayed):,} action(s) were never played ({labels}"
        f"{', ...' * (len(unplayed) > 5)}). The policy {effect}."
    ]


def _left_out(features: Sequence[str], raw_contexts: bool) -> list[str]:
    if not features:
        return []
    fate = "No policy of the class may read" if raw_contexts else "The policy leaves out"
    return [f"{fate} {listed(features, 20)}: such a column behaves like an outcome."]


def _band_cells(policy: LearnedPolicy, log: BanditLog, rewards: np.ndarray) -> int:
    """`rewards` are the log's, net of costs."""
    assert policy.grid is not None
    rewards = rewards[spread_sample(log, _WIDTH_ROUNDS)]
    sample, scale = evenly_spaced(log, _WIDTH_ROUNDS), policy.reward_scale
    scores, means = policy.offered(columns_of(sample), None).scored()
    # In the scores' own units, in which the rewards have variance 1.
    residuals = np.ones(len(sample))
    if means is not None and scale:
        residuals = (rewards - at_played(means, sample)) / scale
    return band_cells(policy.grid, scores, rounds_of(sample), residuals, len(log))
