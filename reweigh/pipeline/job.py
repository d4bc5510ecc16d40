"""The main job: learn from a log's earlier rounds, and judge on the later ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from reweigh._support.labels import Label, label_text
from reweigh._support.spreading import spreading
from reweigh.callbacks import Notifier
from reweigh.data.extras import CHOICES, STAGE, TIME_CLUE
from reweigh.data.log import STRETCH, BanditLog, each_block, header_of, rounds_of, with_header
from reweigh.data.places import by_place, offers_of
from reweigh.data.rounds import Rounds
from reweigh.data.views import only_rows, rows_in, with_hidden
from reweigh.evaluation._check import diagnose
from reweigh.evaluation._costs import ActionCosts, fixed_costs, with_known_costs
from reweigh.evaluation._curve import GainCurve, by_predicted_gain, gain_curve, predicts_gains
from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation._evaluation import Evaluation
from reweigh.evaluation._judging import Judging, as_alpha, as_guardrails
from reweigh.evaluation._splits import randomised_stretch, rounds_to_learn, segment_column, stages
from reweigh.evaluation.diagnostics._audit import Audit, as_drawn
from reweigh.io.ingest.spool import made_once
from reweigh.learning.default.workers import Deadline
from reweigh.learning.learn import PolicyRecipe, as_limits
from reweigh.pipeline import verdict
from reweigh.pipeline.options import Options, Step
from reweigh.pipeline.outcome import Outcome
from reweigh.pipeline.single_action import SingleAction, best_single_actions
from reweigh.pipeline.verdict import POLICY, WINS
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.matching import CONSTANT, PolicyOnLog
from reweigh.policy.overlap import first_fresh_row

ROLLING = "rolling"
_STRETCHES, _EARLIER_STRETCHES = 5, 4
_PRICED_ROUNDS = 10_000
_BUDGET_SCALES = (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, np.inf)

_Players = Mapping[int, Sequence[LearnedPolicy | None]]


@dataclass(frozen=True)
class Job:
    """How a policy is learned, which rounds are held out from it, and what is asked of those.

    A stretch of the log is played by a policy that was learned from those before it. With a share
    as the `holdout`, the result is the policy that played the last stretch, and the others are
    played only if that leaves a win in doubt. With "rolling" all are played, and the result learns
    from every round.
    """

    recipe: PolicyRecipe = field(default_factory=PolicyRecipe)
    judging: Judging = field(default_factory=Judging)
    holdout: float | str = 0.25

    @classmethod
    def of(cls, options: Options) -> "Job":
        recipe = PolicyRecipe(**options.arguments(Step.LEARN))
        judging = Judging(**options.arguments(Step.COMPARE))
        return cls(recipe, judging, **options.arguments(Step.HOLD_OUT))

    def require_fits(self, labels: Sequence[Label], rounds: int) -> None:
        """Find what slips can be found before any round is played."""
        sample = BanditLog(None, [0], [0.0], propensities=[1.0], action_labels=labels)
        self.recipe.deadline()
        fixed_costs(self.recipe.costs, sample)
        as_limits(self.recipe.max_share or {}, sample)
        as_alpha(self.judging.alpha)
        self.cuts(rounds)

    def cuts(self, rounds: int) -> list[int]:
        """The rows from which a newly learned policy may be judged."""
        if self.holdout == ROLLING:
            shares = (left / _STRETCHES for left in range(_STRETCHES - 1, 0, -1))
            return [rounds_to_learn(rounds, share) for share in shares]
        if isinstance(self.holdout, str):
            raise ValueError(
                f"holdout must be a share of the rounds or 'rolling', not {self.holdout!r}"
            )
        if (cut := rounds_to_learn(rounds, self.holdout)) == rounds:
            return []
        return [cut * (n + 1) // _EARLIER_STRETCHES for n in range(_EARLIER_STRETCHES)]

    @spreading()
    def run(
        self, log: BanditLog, callbacks: Sequence[object] = (), *, curves: bool = False
    ) -> Outcome:
        """With `curves`, the policy is also judged on each top share, and under scaled limits."""
        deadline = self.recipe.deadline()
        log, realised = with_known_costs(log, self.recipe.costs)
        diagnosis, audit = diagnose(log, realised=realised)
        self._require_answerable(log, audit)
        most = self.recipe.rounds_learned(log)
        if not self.cuts(len(log)):
            policy = self.recipe.fit(log, audit, callbacks, deadline)
            return Outcome(log, policy, len(log), diagnosis, most_learned=most)
        if not (audit.in_time_order or audit.is_fixed):
            disorder = (f for f in audit.findings if f.code == "not_in_time_order")
            cause = next(disorder, "The rounds of each row lie together, and the logger changed.")
            raise ValueError(f"{cause} As it is, its last rows are no fair test.")
        stretches = _Stretches(self, _until_the_test_ended(log), audit, curves)
        policy, learned = stretches.learn(callbacks, deadline)
        lead, judged = stretches.lead(policy, deadline)
        (estimate,) = judged.against(None).asking(self.judging.alpha, self.judging.by).estimates()
        Notifier(callbacks).on_end("evaluate", {"policy": estimate, "against_logger": lead})
        return Outcome(
            stretches.log,
            policy,
            learned,
            diagnosis,
            estimate,
            lead,
            judged.rounds,
            most_learned=most,
            rolling=self.holdout == ROLLING,
            single=stretches.single_action(lead, judged),
            budgets=stretches.budget_curve(policy),
            curve=stretches.gain_curve(judged) if curves and lead.valid else None,
        )

    def _require_answerable(self, log: BanditLog, audit: Audit) -> None:
        """Fail before the learning, and not after it."""
        judging = self.judging
        as_alpha(judging.alpha)
        as_guardrails(judging.guardrails, header_of(log).roles.metrics)
        if (baseline := judging.baseline_policy) is not None:
            PolicyOnLog(baseline, by_place(log)).on(by_place(log)[:1000])
        if judging.by is not None:
            segment_column(log, judging.by, audit)


class _Stretches:
    """A log cut into stretches, and the policies that have been learned to play them."""

    def __init__(self, job: Job, log: BanditLog, audit: Audit, curves: bool) -> None:
        self.log = log = as_drawn(log, audit.recurrence)
        self._audit, self._recipe = audit, job.recipe
        self._judging = replace(job.judging, costs=job.recipe.costs)
        self._rolling = job.holdout == ROLLING
        stage_of, count = stages(log, job.cuts(len(log)), job.recipe.seed, audit.is_sorted)
        self._staged, self._last = with_hidden(log, STAGE, stage_of), count - 1
        self._first = 1 if self._rolling else self._last  # of those that give the figures
        # Yesterday's policy may have learned from some of the held-out rounds.
        baseline = job.judging.baseline_policy
        first_fresh = 0 if baseline is None else first_fresh_row(baseline, log)
        self._fresh = by_place(self._staged)[first_fresh:]
        if first_fresh and not (len(self._fresh) and len(_in_stages(self._fresh, self._last))):
            raise ValueError(
                "the baseline learned from the held-out rounds, which would flatter it. "
                "Give a log that goes on past its training"
            )
        if first_fresh and (stale := len(_in_stages(self._staged[:first_fresh], self._first))):
            note = (
                f"The baseline learned from {stale:,} of the held-out rounds, or from later ones. "
                "Those would flatter it, and are left out."
            )
            notes = *header_of(log).notes, note
            self.log, self._fresh = (with_header(each, notes=notes) for each in (log, self._fresh))
        self._scales = _BUDGET_SCALES if job.recipe.max_share and curves else ()
        # For each stretch, its policy, and then that one at each scale of its budget.
        self._policies: dict[int, list[LearnedPolicy | None]] = {}
        self._logs: dict[int, BanditLog] = {}  # with their choices, by the first stretch

    def learn(self, callbacks: Sequence[object], deadline: Deadline) -> tuple[LearnedPolicy, int]:
        """The policy to write, and how many rounds it learned from."""
        if not self._rolling:
            return self._play(self._last, callbacks, deadline)
        for number in range(1, self._last + 1):
            self._play(number, (), deadline.share(1 / (self._last + 2 - number)))
        return self._recipe.fit(self.log, self._audit, callbacks, deadline), len(self.log)

    def lead(self, policy: LearnedPolicy, deadline: Deadline) -> tuple[Estimate, Evaluation]:
        """That policy's lead over the baseline, and the evaluation that its figures are from."""
        judging, audit, roles = self._judging, self._audit, header_of(self.log).roles
        evaluation = self._played(self._first)
        lead = verdict.lead_in(evaluation, judging)
        if not (self._rolling or audit.drifts or self._last == 1):
            is_timeless = audit.is_fixed and not (roles.time or roles.clues(TIME_CLUE))
            pooled = partial(self._pooled, deadline)
            lead = verdict.settled(lead, evaluation, judging, pooled, is_timeless)
        lead, judged = verdict.from_now_on(lead, evaluation, judging)
        if lead.verdict in WINS and (self._rolling or roles.unit or roles.clues(TIME_CLUE)):
            played = made_once(self._fresh, partial(_with_choices, {0: [policy]}))
            seen = self._evaluation({POLICY: _choices(0)}, played, steady=False)
            lead = verdict.as_written(lead, seen, judging)
        return lead, judged

    def single_action(self, lead: Estimate, judged: Evaluation) -> SingleAction | None:
        """`lead` is the policy's over the baseline, in the evaluation `judged`."""
        log = self.log
        costs = ActionCosts(self._recipe.costs, log)
        training = costs.net_of_columns(self._before(self._last), costs.columns.names)
        limited = as_limits(self._recipe.max_share or {}, log)
        unlimited = np.array([label not in limited for label in header_of(log).true_labels])
        found, judging = None, replace(self._judging, by=None)
        for label in best_single_actions(training, judged.log, costs.fixed, unlimited):
            name = CONSTANT + label_text(label)
            (over,) = judged.against(name).asking(judging.alpha).estimates()
            own = lead
            if over.lower < over.upper:  # or else they are one policy
                looks = 1 if lead.verdict in WINS else 2  # this is then a second try
                alone = self._evaluation({POLICY: name}, self._judged(self._last), True)
                own, _ = verdict.from_now_on(verdict.lead_in(alone, judging, looks), alone, judging)
            if own.verdict != "blocked":  # nobody would ship one that breaks a guardrail
                return SingleAction(label, over, own)
            found = found or SingleAction(label, over, own)
        return found

    def budget_curve(self, policy: LearnedPolicy) -> list[tuple[float, Estimate]]:
        """Its value at each scale of its limits, by the limited actions' share of the rounds."""
        if policy.budget is None or not self._scales:
            return []
        played, labels = self._judged(self._first), policy.budget.labels
        variants = _playable(self._policies_from(self._first))[1:]
        met = {f"policy {n}": _choices(n) for n in variants}

        def limited(block: BanditLog) -> list[float]:
            is_limited = offers_of(block).columns_in(labels) >= 0
            return [(rounds_of(block).extras[name] * is_limited).sum() for name in met.values()]

        shares = np.sum(each_block(played, limited), axis=0) / len(played)
        # One audit and one pass serve all the scales. Each interval holds by itself.
        estimation = self._evaluation(met, played, not self._rolling).against(None).estimation()
        return list(zip(shares, estimation.read().result(self._judging.alpha), strict=True))

    def gain_curve(self, judged: Evaluation) -> GainCurve | None:
        """Of the policy that played the last stretch, which its gains were not fitted to."""
        if not ((policy := self._policies[self._last][0]) and predicts_gains(policy)):
            return None
        last = self._played(self._last) if self._rolling else judged
        if (early := len(rounds := last.log) - STRETCH) > 0:  # ranking takes memory for each round
            last = last.only(lambda block: rows_in(rounds, block) >= early)
        return gain_curve(last, by_predicted_gain(last, policy))

    def _before(self, number: int) -> BanditLog:
        return _in_stages(self._staged, 0, number)

    def _play(
        self, number: int, callbacks: Sequence[object], deadline: Deadline
    ) -> tuple[LearnedPolicy, int]:
        earlier = self._before(number)
        policy = self._recipe.fit(earlier, self._audit, callbacks, deadline)
        scaled = (_rebudgeted(policy, scale, earlier[-_PRICED_ROUNDS:]) for scale in self._scales)
        self._policies[number] = [policy, *scaled]
        return policy, len(earlier)

    def _policies_from(self, first: int) -> _Players:
        return {number: own for number, own in self._policies.items() if number >= first}

    def _judged(self, first: int) -> BanditLog:
        """The fresh rounds of that stretch and of the later ones, with their policies' choices."""
        if first not in self._logs:
            play = partial(_with_choices, self._policies_from(first))
            self._logs[first] = made_once(_in_stages(self._fresh, first), play)
        return self._logs[first]

    def _played(self, first: int) -> Evaluation:
        return self._evaluation({POLICY: _choices(0)}, self._judged(first), first == self._last)

    def _pooled(self, deadline: Deadline) -> Evaluation:
        """With the stretches before the last played too."""
        for number in range(1, self._last):
            self._play(number, (), deadline)
        return self._played(1)

    def _evaluation(self, policies: Mapping[str, str], log: BanditLog, steady: bool) -> Evaluation:
        """It is not `steady` if each stretch has its own policy."""
        return Evaluation(policies, log, self._judging, self._audit, steady)


def _in_stages(log: BanditLog, start: int, stop: float = np.inf) -> BanditLog:
    def is_inside(block: BanditLog) -> np.ndarray:
        stage = rounds_of(block).extras[STAGE]
        return (stage >= start) & (stage < stop)

    return only_rows(log, is_inside)


def _choices(variant: int) -> str:
    return f"{CHOICES} {variant}"


def _playable(players: _Players) -> list[int]:
    """The variants of the policy that every stretch has."""
    return [n for n, each in enumerate(zip(*players.values(), strict=True)) if all(each)]


def _with_choices(players: _Players, block: BanditLog) -> Rounds:
    """Each round is played by the latest of the policies that are not for a later stretch."""
    rounds, firsts = rounds_of(block), sorted(players)
    player = np.searchsorted(firsts, rounds.extras[STAGE], "right") - 1
    choices = {n: np.empty((len(block), block.n_actions)) for n in _playable(players)}
    for place in np.unique(player):
        own = only_rows(block, rows := player == place)
        for variant, matrix in choices.items():
            policy = players[firsts[place]][variant]
            assert policy is not None
            matrix[rows] = PolicyOnLog(policy, own).on(own).probabilities
    return rounds._replace(extras={**rounds.extras, **{_choices(n): m for n, m in choices.items()}})


def _until_the_test_ended(log: BanditLog) -> BanditLog:
    """Rounds in which all got one action could be no test of a policy."""
    if (stretch := randomised_stretch(log)) is None or log[-1:].propensities[0] < 1:
        return log
    return with_header(stretch[0], warnings=(*header_of(log).warnings, stretch[1]))


def _rebudgeted(policy: LearnedPolicy, scale: float, log: BanditLog) -> LearnedPolicy | None:
    """With every limit multiplied by `scale`, if those can be met."""
    assert policy.budget is not None
    limits = np.minimum(policy.budget.limits * min(scale, 1e9), 1)
    try:
        return policy.within(dict(zip(policy.budget.labels, limits, strict=True)), log)
    except ValueError:
        return None
