"""`learn`: from a log to a policy that can be served and judged."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import Label, listed
from reweigh._support.sampling import spread_sample
from reweigh._support.spreading import spreading
from reweigh._support.validation import real_number, whole_number
from reweigh.callbacks import Notifier
from reweigh.data.amounts import STRETCHES
from reweigh.data.candidates import Candidates, Catalogue
from reweigh.data.columns import Columns
from reweigh.data.lineage import Lineage, sampled_lineage
from reweigh.data.log import (
    BanditLog,
    by_label,
    by_place,
    by_stretch,
    columns_of,
    header_of,
    held_log,
    naming_rows,
    offers_of,
    require_log,
    rounds_of,
)
from reweigh.data.offers import OfferNames
from reweigh.data.support import supported
from reweigh.data.views import evenly_spaced, random_rounds, without_features
from reweigh.evaluation._costs import ActionCosts, Costs, by_action, with_known_costs
from reweigh.evaluation._limits import most_rounds_learned, on_unread_dates, require_learnable
from reweigh.evaluation._weights import at_played
from reweigh.evaluation.diagnostics._audit import Audit, as_drawn
from reweigh.learning.choosing import NestedLearner
from reweigh.learning.default.rounds import standardise
from reweigh.learning.default.workers import Deadline
from reweigh.learning.featurizing import Screen, from_now_on, showing_support
from reweigh.learning.scores import Reference, Scores, corrected, rescale
from reweigh.learning.softmax import SoftmaxLearner
from reweigh.learning.task import Described, Fitting, Logged, Quota, Task, TaskLearner, fit_learner
from reweigh.learning.tree.learner import TreeLearner
from reweigh.models.featurizer import Featurizer
from reweigh.models.pairs import PairFeaturizer, Pairs, named_count
from reweigh.policy.adapt import adapt_learner
from reweigh.policy.amount_support import AmountSupport, showing_placement
from reweigh.policy.amounts import Amounts, band_cells
from reweigh.policy.ensemble import Ensemble
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.matching import ready
from reweigh.policy.scorers import Scorer
from reweigh.policy.selectors import Page
from reweigh.policy.support import Support
from reweigh.protocols import AnyPolicy, Learner, PolicyLike

if TYPE_CHECKING:
    from reweigh.learning.default.layouts import RowLayout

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


@spreading()
def learn(
    log: BanditLog,
    learner: str | Learner = "auto",
    *,
    scores: str | Scores = "auto",
    reference: AnyPolicy | None = None,
    costs: Costs | None = None,
    max_share: Mapping[Label, float] | None = None,
    time_limit: float | None = None,
    max_rounds: int | None = None,
    seed: int = 0,
    callbacks: Iterable[object] = (),
) -> LearnedPolicy:
    """Learn a policy from the rounds of a log.

    The bound on excess risk covers "is" scores with a learner that finds its class's optimum.
    The defaults usually do better and have no such bound. To know what any policy is worth,
    `evaluate` it on later rounds. A column that is like an outcome is left out, with a warning.

    If the log has `candidates`, the policy goes by the actions' features, and can play actions that
    it has never seen. If its actions are amounts, the policy draws one from a narrow band.

    Args:
        log: The rounds, in time order.
        learner: "auto" blends reward models and plays their best action. Otherwise "tree",
            "softmax", or any `Learner`.
        scores: What that learner is given: "is" (ISWERM exactly), "dr", a `Scores`, or "auto".
        reference: g*, a policy. The objective is E Σ_a g*(a|X) f(a|X) Y(a), so any g* but the
            default 1/K changes which action is best.
        costs: Taken off each action's reward: a dict by label, of numbers or names of columns; a
            number for each action; or one column for all. The policy keeps them, and is judged net
            of them. It needs such a column to act, unless that is known only after the action.
        max_share: The largest share of rounds that an action may get, by label. The default
            learner and "softmax" can keep to it, and any other is refused.
        time_limit: Seconds, after which the default learner or a `TorchLearner` returns the best
            that it has found. Another runs to its end, and a warning says if that took longer.
        max_rounds: Of a longer log, it learns from a random sample of so many, with a warning, and
            the whole log counts as seen. By default 800,000, or from 300,000 if they are wide.
        seed: The seed of every random draw.
        callbacks: Told of the start, of each candidate or epoch, and of the end.

    Returns:
        The policy. Its `selection` says what was chosen, and why.

    Examples:
        >>> import reweigh
        >>> ages, actions = [20, 20, 60, 60] * 25, [0, 1] * 50
        >>> log = reweigh.BanditLog({"age": ages}, actions, [1, 0, 0, 1] * 25, [[0.5, 0.5]] * 100)
        >>> learn(log, "tree", scores="is").predict({"age": [25, 55]}).tolist()
        [0, 1]
    """
    recipe = PolicyRecipe(
        learner, scores, reference, costs, max_share, seed, time_limit, max_rounds
    )
    deadline = recipe.deadline()
    log, realised = with_known_costs(require_log(log), costs)
    return recipe.fit(log, Audit(log, realised=realised), callbacks, deadline)


@dataclass(frozen=True)
class PolicyRecipe:
    """The choices of `learn`, which can be applied to several parts of a log."""

    learner: str | Learner = "auto"
    scores: str | Scores = "auto"
    reference: AnyPolicy | None = None
    costs: Costs | None = None
    max_share: Mapping[Label, float] | None = None
    seed: int = 0
    time_limit: float | None = None
    max_rounds: int | None = None

    def deadline(self) -> Deadline:
        """Start the clock."""
        if self.time_limit is None:
            return Deadline()
        return Deadline.after(real_number("time_limit", self.time_limit, 0, strict=True))

    def fit(
        self,
        whole: BanditLog,
        audit: Audit,
        callbacks: Iterable[object],
        deadline: Deadline,
    ) -> LearnedPolicy:
        """`audit` is of this log, or of one that it is a part of."""
        span, outcomes = as_drawn(whole, audit.recurrence), audit.outcomes
        whole, reference = self._sample(span)
        learner, options = _as_learner(self.learner), _as_scores(self.scores)
        traits = None if learner is None else adapt_learner(learner)
        raw_contexts = traits is not None and traits.raw_contexts
        header, seed = header_of(whole), whole_number("seed", self.seed)
        grid, described = header.grid, header.catalogue and header.described_actions
        by_features = _goes_by_features(learner, described)
        costs, drawn = ActionCosts(self.costs, whole), whole
        whole = by_place(whole) if by_features or grid else by_label(whole)
        require_learnable(whole, outcomes)
        notifier, log = Notifier(callbacks), without_features(whole, outcomes)
        page, featurizer = _page(log, learner, self.max_share), PairFeaturizer.fit(log)
        if not raw_contexts:
            # An array of contexts has no place for a time.
            with_time = header.named_contexts or not whole.feature_names
            shown = _tokens_shown(learner, options)
            with naming_rows(log):
                featurizer = Screen(by_stretch(log), featurizer).featurizer(
                    shown, audit.is_prior, with_time
                )
        # What the policy cannot weigh for itself comes off the rewards that it learns from.
        read = [
            *log.feature_names,
            *(featurizer.actions.feature_names if featurizer.actions else ()),
        ]
        unread = [name for name in costs.columns.names if name not in read]
        rewards = costs.net_of_columns(drawn, unread).rewards
        support: Support | AmountSupport | None = None
        amounts, known = None, None
        if grid:
            featurizer = featurizer.changed(
                partial(showing_placement, columns_of(log), rounds_of(log))
            )
            encoded, stretches = featurizer.contexts.transform(columns_of(log)), None
            support = AmountSupport.fit(grid, rounds_of(log), encoded)
            if learner is not None or options is not None:  # its actions are a few wide bands
                stretches = _stretch_count(support)
                whole, log = by_stretch(whole, stretches), by_stretch(log, stretches)
                featurizer = PairFeaturizer(featurizer.contexts, log.action_labels)
                support = support and replace(support, stretches=stretches)
                known = support.allowed(encoded) if support else None
            amounts = Amounts.of(grid.coarser(stretches or grid.cells), encoded)
        elif header.estimated:
            featurizer = showing_support(featurizer, log)
            support = Support.fit(log, featurizer.contexts.transform(columns_of(log)))
            known = supported(log) if support else None
        rounds = rounds_of(log)._replace(rewards=rewards)
        if known is not None:  # a learner keeps to the actions that have it, or were played
            rounds = rounds._replace(
                masks=known | (log.actions[:, None] == np.arange(log.n_actions))
            )
        problem = _Problem(
            held_log(header_of(log), rounds, log.first_round),
            featurizer,
            # The members of a finite class are the user's own, and read any columns that they like.
            columns_of(whole) if raw_contexts else None,
            None if reference is None else Reference(reference, whole).on(whole),
            {label: cost for label, cost in costs.named.items() if not isinstance(cost, str)},
            np.zeros(1) if grid else costs.at_places(log, read),
            as_limits(self.max_share, log) if self.max_share else {},
            seed,
            lambda record: notifier.on_step("learn", record),
            deadline,
        )
        if learner is None and options is not None:
            learner = problem.policy_class()
        name = "auto" if learner is None else adapt_learner(learner).name
        if self.max_share and not isinstance(learner, SoftmaxLearner | None):
            raise ValueError(
                f"{name} cannot keep to max_share: use the learner 'auto' or 'softmax'"
            )
        config = {"learner": name, "scores": str(self.scores), "rounds": len(log), "seed": seed}
        notifier.on_start("learn", None, config)
        with naming_rows(log):
            rule, selection = problem.auto() if learner is None else problem.fit(learner, options)
        late = [n for n in unread if n in outcomes or n in header.roles.names]
        selection["warnings"] += [
            *[_SAMPLED.format(len(whole), len(span))] * (len(whole) < len(span)),
            *_left_out([name for name in outcomes if name not in unread], raw_contexts),
            *[_REALISED.format(listed(late))] * bool(late),
            *on_unread_dates(whole, outcomes),
            *(_unplayed(log, options) if featurizer.actions is None else ()),
            *[_BY_LABEL] * bool(described and described.features.names and not by_features),
        ]
        if raw_contexts or not header.named_contexts:
            contexts, log = featurizer.contexts.padded(whole.feature_names), whole
            featurizer = PairFeaturizer(contexts, featurizer.known, featurizer.actions)
        if not (isinstance(rule, Scorer) and rule.reads_tokens):
            featurizer = featurizer.changed(Featurizer.narrowed)
        catalogue = header_of(problem.log).catalogue
        policy = LearnedPolicy(
            rule,
            featurizer.knowing(problem.fixed_costs),  # a scorer takes costs off by name
            header_of(log).true_labels,
            Lineage.of(log) if len(log) == len(span) else sampled_lineage(log, by_place(span)),
            page,
            selection,
            costs.named,
            OfferNames(header.roles.id, header.offered, header.action_name),
            catalogue if catalogue is not None and catalogue.is_fixed else None,
            raw_contexts,
            support,
            amounts,
            drawn.has_masks,
        )
        if amounts and learner is None:
            cells = _band_cells(policy, by_place(drawn), rewards)
            policy = replace(policy, amounts=replace(amounts, cells=cells))
        policy = from_now_on(policy, log)
        if problem.limits:
            policy = policy.within(problem.limits, log)
        notifier.on_end("learn", policy)
        return policy

    def rounds_learned(self, log: BanditLog) -> int:
        """The most that it takes of a log like this one."""
        if self.max_rounds is None:
            return most_rounds_learned(log)
        return whole_number("max_rounds", self.max_rounds, 1)

    def _sample(self, log: BanditLog) -> tuple[BanditLog, AnyPolicy | None]:
        """The rounds to learn from, and the reference for those."""
        if len(log) <= (count := self.rounds_learned(log)):
            return log, self.reference
        sample, rows = random_rounds(log, count, whole_number("seed", self.seed))
        reference = None if self.reference is None else ready(self.reference, by_place(log))
        return sample, reference[rows] if isinstance(reference, np.ndarray) else reference


@dataclass(frozen=True)
class _Problem:
    """A log that is ready to be learned from. If it has candidates, it goes by place."""

    log: BanditLog
    featurizer: PairFeaturizer
    raw_contexts: Columns | None  # for a learner that takes those
    reference: np.ndarray | None
    fixed_costs: Mapping[Label, float]
    costs: np.ndarray  # of each place, with those in the columns that the policy reads
    limits: Mapping[Label, float]
    seed: int
    report: Callable[[Document], None]
    deadline: Deadline

    @cached_property
    def _offers(self) -> Candidates:
        return offers_of(self.log)

    @cached_property
    def _pairs(self) -> Pairs:
        return self.featurizer.pairs(columns_of(self.log), self._offers)

    def policy_class(self) -> Learner:
        """What "auto" chooses among when the scores are given, and it cannot use reward models."""
        if self.limits or not self._pairs.by_label:
            return SoftmaxLearner()
        penalties = [SoftmaxLearner(penalty=penalty) for penalty in (100.0, 10.0, 1.0)]
        rows, width = self._pairs.contexts.shape
        deeper = [TreeLearner(2)] if rows * width**2 <= 10_000_000 else []  # a few seconds' search
        return NestedLearner([TreeLearner(1), *penalties, *deeper])

    def auto(self) -> tuple[Scorer, Document]:
        log, rewards = self.log, self.log.rewards
        if self.reference is not None:  # the mean of these rewards is the objective's own term
            played = np.arange(len(log)), log.actions
            paid = np.broadcast_to(self.costs, self.reference.shape)[played]
            rewards = log.n_actions * self.reference[played] * (rewards - paid)
        layout = self._layout(self.featurizer, rewards, self.reference is not None, thorough=True)
        return self._default(layout, self.deadline)

    def fit(self, learner: Learner, options: Scores | None) -> tuple[Scorer | PolicyLike, Document]:
        log, name = self.log, adapt_learner(learner).name
        task, account = self._task(options)
        candidates: list[Document] = []

        def record(candidate: Document) -> None:
            candidates.append(candidate | {"value": candidate["value"] * log.n_actions})
            self.report(candidates[-1])

        reason = f"{name} was fitted on {account}."
        if isinstance(learner, NestedLearner):
            # The default scores draw on all rounds, and the later ones must be fresh.
            fresh = task if options else self._task(Scores(clip=len(log) ** (1 / 3)))[0]
            chosen, why = learner._choose(fresh, record)
            learner, name = learner.learners[chosen], learner.names[chosen]
            reason = f"{why} It was then fitted on all rounds, with {account}."
        rule = fit_learner(learner, task)
        overran = f"{name} cannot stop early, and ran past the time limit."
        late = task.fitting.warnings or [overran] * (self.deadline.left < 0)
        reason = " ".join([reason, *task.fitting.reasons])
        return rule, {"chosen": name, "reason": reason, "candidates": candidates, "warnings": late}

    def _task(self, options: Scores | None) -> tuple[Task, str]:
        """And what to call its scores."""
        log, pairs, described, quota = self.log, self._pairs, None, None
        scores, logged, account = self._scores(options)
        if not pairs.by_label:
            described = Described(self._offers, pairs, named_count(pairs, log.actions))
            scores = np.where(pairs.mask, scores, 0.0)
        if self.limits:
            limits = np.array([*self.limits.values()])
            quota = Quota(limits, self._offers.columns_in(tuple(self.limits)))
        contexts = pairs.contexts if self.raw_contexts is None else self.raw_contexts
        labels, fitting = log.action_labels, Fitting(self.seed, self.deadline, self.report)
        return Task(contexts, scores, log.masks, labels, described, quota, logged, fitting), account

    def _default(self, layout: "RowLayout", deadline: Deadline) -> tuple[Ensemble, Document]:
        from reweigh.learning.default.learner import DefaultLearner  # slow to import

        return DefaultLearner(layout, self.seed, self.report, deadline).fit()

    def _layout(
        self, featurizer: PairFeaturizer, rewards: np.ndarray, net: bool, thorough: bool
    ) -> "RowLayout":
        """`net` says that the costs have been taken off the rewards already."""
        from reweigh.learning.default.amounts import ByAmount
        from reweigh.learning.default.layouts import ByContext, ByPair

        log, named = self.log, self.fixed_costs
        pairs = featurizer.pairs(columns_of(log), self._offers, wide=True)
        if grid := header_of(log).grid:
            return ByAmount(log, grid, pairs, rewards, thorough, self.deadline)
        known = self.featurizer.knowing(named).known
        costs = np.array([0.0 if net else named.get(label, 0.0) for label in known])
        return (
            ByContext(log, pairs, rewards, costs, np.zeros(1) if net else self.costs, thorough)
            if pairs.by_label
            else ByPair(log, pairs, rewards, costs, log.actions)
        )

    def _scores(self, options: Scores | None) -> tuple[np.ndarray, Logged, str]:
        """What a learner is given, g* times the scores net of costs, and what to call them."""
        if options is None:
            scores, logged, account = self._default_scores()
        else:
            scores, logged = options._matrix(self.log, self.seed, self.costs)
            kind = "doubly robust" if options.kind == "dr" else "importance-weighted"
            clipped = f" with weights clipped at {options.clip:.3g}" if options.clip else ""
            account = f"{kind} scores{clipped}"
        rescale(
            scores, logged, 1 / self.log.n_actions if self.reference is None else self.reference
        )
        return scores, logged, account

    def _default_scores(self) -> tuple[np.ndarray, Logged, str]:
        """In standard deviations of the reward, so that its units cannot sway the learner."""
        log, (rewards, centre, scale) = self.log, standardise(self.log.rewards)
        # The reward model finds its own tokens. Those that are shown were chosen on all rounds.
        unshown = self.featurizer.changed(lambda side: side.showing(()))
        layout = self._layout(unshown, log.rewards, False, thorough=False)
        ensemble, selection = self._default(layout, self.deadline.share(0.5))
        clip = len(log) ** 0.25  # it grows, so the model's bias fades as the log lengthens
        scores, logged = corrected(layout.fresh_means(ensemble), log, rewards, clip)
        scores -= self.costs / scale
        if self._pairs.by_label:
            unplayed = np.bincount(log.actions, minlength=log.n_actions) == 0
            scores[:, unplayed] = scores.min(axis=1, keepdims=True) - 1
        if self.reference is not None:  # only then does the rewards' zero matter
            scores += centre / scale
        account = f"doubly robust scores with weights clipped at {clip:.3g}"
        return scores, logged, f"{account}, from the reward model {selection['chosen']}"


def as_limits(max_share: Mapping[Label, float], log: BanditLog) -> dict[Label, float]:
    """The limits that can bind, by the log's own labels."""
    if not isinstance(max_share, Mapping):
        raise ValueError(f"max_share must be a dict from actions to shares, not {max_share!r}")
    given, labels = by_action("max_share names", max_share, log), header_of(log).true_labels
    shares = [real_number("each max_share", given.get(a, 1.0), 0, 1) for a in range(len(labels))]
    if sum(shares) < 1 - 1e-9:
        raise ValueError(f"every round needs an action, but max_share adds up to {sum(shares):g}")
    pairs = zip(labels, shares, strict=True)
    return {label: share for label, share in pairs if share < 1}


def _goes_by_features(learner: Learner | None, catalogue: Catalogue | None) -> bool:
    if catalogue is None or isinstance(learner, SoftmaxLearner | None):
        return catalogue is not None
    traits = adapt_learner(learner)
    if traits.takes_candidates or traits.raw_contexts:
        return traits.takes_candidates
    nameable = catalogue.is_fixed and len(catalogue) <= _FEW_ACTIONS
    return bool(catalogue.features.names) and not (isinstance(learner, TreeLearner) and nameable)


def _tokens_shown(learner: Learner | None, options: Scores | None) -> int | None:
    """A tree's search is the one that slows most with each column."""
    if learner is None and options is None:
        return None
    return _TREE_TOKENS if isinstance(learner, TreeLearner) else _MOST_TOKENS


def _stretch_count(support: AmountSupport | None) -> int:
    """Enough that several lie within the support, however narrow that is."""
    share = 1 - support.explained if support else 1
    return max(STRETCHES, round(_BANDS_IN_SUPPORT / max(share, 0.01)))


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


def _as_learner(learner: str | Learner) -> Learner | None:
    """A learner object, or None for "auto"."""
    if not isinstance(learner, str):
        return learner
    if learner not in ("auto", "tree", "softmax"):
        raise ValueError(
            f"learner must be 'auto', 'tree', 'softmax' or a learner object, not {learner!r}"
        )
    if learner == "auto":
        return None
    return TreeLearner() if learner == "tree" else SoftmaxLearner()


def _as_scores(scores: str | Scores) -> Scores | None:
    if isinstance(scores, Scores):
        return scores
    if not isinstance(scores, str) or scores not in ("auto", "is", "dr"):
        raise ValueError(f"scores must be 'auto', 'is', 'dr' or a Scores, not {scores!r}")
    return None if scores == "auto" else Scores(scores)


def _left_out(features: Sequence[str], raw_contexts: bool) -> list[str]:
    if not features:
        return []
    fate = "No policy of the class may read" if raw_contexts else "The policy leaves out"
    return [f"{fate} {listed(features, 20)}: such a column behaves like an outcome."]


def _page(log: BanditLog, learner: Learner | None, max_share: object) -> Page | None:
    if (name := header_of(log).position) is None:
        return None
    if max_share or (isinstance(learner, TaskLearner) and learner.stochastic):
        raise ValueError(
            "a policy that fills slots without repeats can be neither stochastic nor held to "
            "max_share. Read the log without `position` for those"
        )
    return Page(name, tuple(sorted(log.categories[name], key=lambda level: level.zfill(20))))
