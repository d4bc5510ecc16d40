"""The main job: learn from a log's earlier rounds, and judge on the later ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from reweigh._support.labels import label_text
from reweigh._support.validation import require_cells
from reweigh.callbacks import Notifier
from reweigh.data.extras import TIME_CLUE
from reweigh.data.log import BanditLog, by_place, header_of, offers_of, with_header
from reweigh.data.views import only_rows
from reweigh.evaluation._check import diagnose
from reweigh.evaluation._costs import as_costs
from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation._evaluation import Evaluation
from reweigh.evaluation._limits import require_scorable
from reweigh.evaluation._splits import randomised_stretch, rounds_to_learn, stages
from reweigh.evaluation.diagnostics._audit import Audit, as_drawn
from reweigh.learning.auto.workers import Deadline
from reweigh.learning.learn import PolicyRecipe, as_limits
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.matching import CONSTANT, PolicyOnLog
from reweigh.policy.overlap import first_fresh_row
from reweigh.protocols import AnyPolicy
from reweigh.studies.experiment._outcome import Outcome
from reweigh.studies.experiment._verdict import (
    POLICY,
    WINS,
    HeldOutJudging,
    SingleAction,
    best_single_actions,
)

ROLLING = "rolling"
_STRETCHES, _EARLIER_STRETCHES = 5, 4
_PRICED_ROUNDS = 10_000
_BUDGET_SCALES = (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, np.inf)

Holdout = float | str


def cuts_of(rounds: int, holdout: Holdout) -> list[int]:
    """The rows from which a newly learned policy may be judged."""
    if holdout == ROLLING:
        return [rounds_to_learn(rounds, left / _STRETCHES) for left in range(_STRETCHES - 1, 0, -1)]
    if isinstance(holdout, str):
        raise ValueError(f"holdout must be a share of the rounds or 'rolling', not {holdout!r}")
    cut = rounds_to_learn(rounds, holdout)
    return [cut * (n + 1) // _EARLIER_STRETCHES for n in range(_EARLIER_STRETCHES) if cut < rounds]


def learn_and_judge(
    log: BanditLog,
    recipe: PolicyRecipe,
    holdout: Holdout,
    callbacks: Sequence[object],
    judging: HeldOutJudging | None = None,
) -> Outcome:
    """A stretch of the log is played by a policy that was learned from those before it.

    With a share as the `holdout`, the result is the policy that played the last stretch, and the
    others are played only if that leaves a win in doubt. With "rolling" all are played, and the
    result learns from every round.
    """
    judging, deadline = judging or HeldOutJudging(), recipe.deadline()
    diagnosis, audit = diagnose(log)
    judging.require_answerable(log, audit)
    if not cuts_of(len(log), holdout):
        return Outcome(log, recipe.fit(log, audit, callbacks, deadline), len(log), diagnosis)
    if not (audit.in_time_order or audit.is_fixed):
        disorder = (f for f in audit.findings if f.code == "not_in_time_order")
        cause = next(disorder, "The rounds of each row lie together, and the logger changed.")
        raise ValueError(f"{cause} As it is, its last rows are no fair test.")
    rolling = holdout == ROLLING
    run = _Stretches(_until_the_test_ended(log), audit, recipe, judging, holdout)
    if rolling:
        for number in range(1, run.last + 1):
            run.play(number, (), deadline.share(1 / (run.last + 2 - number)))
        policy = recipe.fit(run.log, audit, callbacks, deadline)
    else:
        policy = run.play(run.last, callbacks, deadline)
    trial = run.played(first := 1 if rolling else run.last)
    lead = judging.lead(trial)
    roles = header_of(log).roles
    is_timeless = audit.is_fixed and not (roles.time or roles.clues(TIME_CLUE))
    if not (rolling or audit.drifts or run.last == 1):
        lead = judging.settled(lead, trial, partial(run.pooled, deadline), is_timeless)
    lead, judged = judging.from_now_on(lead, trial)
    if lead.verdict in WINS and (
        rolling or header_of(run.log).roles.unit or roles.clues(TIME_CLUE)
    ):
        choices = PolicyOnLog(policy, by_place(run.log)).on(by_place(run.log)).probabilities
        lead = judging.as_written(lead, run.trial(choices, run.stage >= 0))
    (estimate,) = judged.against(None).asking(judging.alpha, judging.by).estimates()
    Notifier(callbacks).on_end("evaluate", {"policy": estimate, "against_logger": lead})
    learned = len(run.log) if rolling else int((run.stage < run.last).sum())
    single = run.single_action(lead, judged)
    outcome = Outcome(
        run.log, policy, learned, diagnosis, estimate, lead, judged.rounds, rolling, single
    )
    if policy.budget is None:
        return outcome
    limited = offers_of(run.log).columns_in(policy.budget.labels) >= 0
    curve = [
        (matrix[limited[run.stage >= first]].sum() / len(matrix), estimate)
        for matrix in (run.choices_from(first, 1 + scale) for scale in range(len(run.scales)))
        if matrix.any(axis=1).all()
        for estimate in run.trial(matrix, run.stage >= first)
        .against(None)
        .asking(judging.alpha)
        .estimates()
    ]
    return replace(outcome, budgets=curve)


class _Stretches:
    """A log cut into stages, and the choices with which they have been played so far."""

    def __init__(
        self,
        log: BanditLog,
        audit: Audit,
        recipe: PolicyRecipe,
        judging: HeldOutJudging,
        holdout: Holdout,
    ) -> None:
        self.log = log = as_drawn(log, audit.recurrence)
        self._audit, self._recipe, self._judging = audit, recipe, judging
        self.stage = stages(log, cuts_of(len(log), holdout), recipe.seed, audit.is_sorted)
        self.last = int(self.stage.max())
        # Yesterday's policy may have learned from some of the held-out rounds.
        self._fresh = np.arange(len(log)) >= first_fresh_row(judging.baseline, log)
        if not self._fresh[self.stage == self.last].any():
            raise ValueError(
                "the baseline learned from the held-out rounds, which would flatter it. "
                "Give a log that goes on past its training"
            )
        self.scales = _BUDGET_SCALES if recipe.max_share and judging.budget_curve else ()
        self._choices: dict[int, np.ndarray] = {}  # by the policy, and at each scale of its budget

    def play(self, number: int, callbacks: Sequence[object], deadline: Deadline) -> LearnedPolicy:
        earlier = only_rows(self.log, self.stage < number)
        later = by_place(only_rows(self.log, self.stage == number))
        require_scorable(by_place(earlier))
        shape = 1 + len(self.scales), len(later), later.n_actions
        advice = "Hold out fewer rounds, or learn from a slice."
        require_cells(shape[0] * shape[1], shape[2], "the policy's choices", advice)
        policy = self._recipe.fit(earlier, self._audit, callbacks, deadline)
        scaled = (_rebudgeted(policy, scale, earlier[-_PRICED_ROUNDS:]) for scale in self.scales)
        self._choices[number] = np.zeros(shape)
        for matrix, variant in zip(self._choices[number], [policy, *scaled], strict=True):
            if variant:
                matrix[:] = PolicyOnLog(variant, later).on(later).probabilities
        return policy

    def choices_from(self, first: int, variant: int = 0) -> np.ndarray:
        """In the rounds of that stage and of the later ones."""
        stage = self.stage[self.stage >= first]
        matrix = np.empty((len(stage), self._choices[first].shape[2]))
        for number in range(first, self.last + 1):
            matrix[stage == number] = self._choices[number][variant]
        return matrix

    def played(self, first: int) -> Evaluation:
        return self.trial(self.choices_from(first), self.stage >= first)

    def pooled(self, deadline: Deadline) -> Evaluation:
        """With the stages before the last played too."""
        for number in range(1, self.last):
            self.play(number, (), deadline)
        return self.played(1)

    def trial(self, policy: np.ndarray | str, rows: np.ndarray) -> Evaluation:
        """An array has a row for each of those rounds."""
        fresh, rows = self._fresh[rows], rows & self._fresh
        judged = by_place(only_rows(self.log, rows))
        own: AnyPolicy = policy if isinstance(policy, str) else judged.align(policy[fresh], "log")
        judging = replace(self._judging, costs=self._recipe.costs)
        steady = not np.ptp(self.stage[rows])  # each stretch has its own policy
        return Evaluation({POLICY: own}, judged, judging, self._audit, steady)

    def single_action(self, lead: Estimate, judged: Evaluation) -> SingleAction | None:
        """`lead` is the policy's over the baseline, in the trial `judged`."""
        log, recipe, judging, rows = self.log, self._recipe, self._judging, self.stage == self.last
        costs = as_costs(recipe.costs, log)
        limited = as_limits(recipe.max_share or {}, log)
        unlimited = np.array([label not in limited for label in header_of(log).true_labels])
        found, judging = None, replace(judging, by=None)
        for label in best_single_actions(only_rows(log, ~rows), judged.log, costs, unlimited):
            name = CONSTANT + label_text(label)
            (over,) = judged.against(name).asking(judging.alpha).estimates()
            own = lead
            if over.lower < over.upper:  # or else they are one policy
                # If the policy did not win, this is a second try.
                own = judging.lead(trial := self.trial(name, rows), 1 + (lead.verdict not in WINS))
                own = judging.from_now_on(own, trial)[0]
            if own.verdict != "blocked":  # nobody would ship one that breaks a guardrail
                return SingleAction(label, over, own)
            found = found or SingleAction(label, over, own)
        return found


def _until_the_test_ended(log: BanditLog) -> BanditLog:
    """Rounds in which all got one action could be no test of a policy."""
    if (stretch := randomised_stretch(log)) is None or stretch[0][-1]:
        return log
    return with_header(only_rows(log, stretch[0]), warnings=(*header_of(log).warnings, stretch[1]))


def _rebudgeted(policy: LearnedPolicy, scale: float, log: BanditLog) -> LearnedPolicy | None:
    """With every limit multiplied by `scale`, if those can be met."""
    assert policy.budget is not None
    limits = np.minimum(policy.budget.limits * min(scale, 1e9), 1)
    try:
        return policy.within(dict(zip(policy.budget.labels, limits, strict=True)), log)
    except ValueError:
        return None
