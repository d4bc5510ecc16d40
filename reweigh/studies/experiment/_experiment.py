"""The main job: learn from a log's earlier rounds, and judge on the later ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from reweigh._core.callbacks import Notifier
from reweigh._core.log import BanditLog, by_place, columns_of, header_of
from reweigh._core.matching import PolicyOnLog
from reweigh._core.overlap import first_fresh_row
from reweigh._core.policy import LearnedPolicy, encoder_of, with_rule
from reweigh._core.protocols import AnyPolicy
from reweigh._core.views import only_rows
from reweigh._support.validation import require_cells
from reweigh.evaluation.diagnostics._audit import Audit
from reweigh.evaluation.diagnostics._check import diagnose
from reweigh.evaluation.intervals._estimate import Estimate, as_alpha
from reweigh.evaluation.intervals._guardrails import as_guardrails
from reweigh.evaluation.intervals._holdout import rounds_to_learn, stages
from reweigh.evaluation.intervals._judging import judge
from reweigh.evaluation.intervals._segments import segment_column
from reweigh.evaluation.intervals._trial import Trial, judged_baseline
from reweigh.evaluation.learners._budget import BudgetedPolicy
from reweigh.evaluation.learners._learn import PolicyRecipe
from reweigh.evaluation.scores._scores import require_scorable
from reweigh.studies.experiment._outcome import Outcome

ROLLING = "rolling"
_STRETCHES = 5
_PRICED_ROUNDS = 10_000
_BUDGET_SCALES = (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, np.inf)

Holdout = float | str


@dataclass(frozen=True)
class Judging:
    """What is asked of the held-out rounds."""

    alpha: float = 0.05
    baseline: AnyPolicy = "logger"
    by: str | None = None
    guardrails: Sequence[str] = ()
    budget_curve: bool = False

    def require_answerable(self, log: BanditLog, audit: Audit) -> None:
        """Fail before the learning, and not after it."""
        as_alpha(self.alpha)
        as_guardrails(self.guardrails, header_of(log).roles.metrics)
        for baseline in judged_baseline(self.baseline).values():
            PolicyOnLog(baseline, by_place(log)).on(by_place(log)[:1000])
        if self.by is not None:
            segment_column(log, self.by, audit)


def cuts_of(rounds: int, holdout: Holdout) -> list[int]:
    """The rows from which a newly learned policy is judged."""
    if holdout == ROLLING:
        return [rounds_to_learn(rounds, left / _STRETCHES) for left in range(_STRETCHES - 1, 0, -1)]
    if isinstance(holdout, str):
        raise ValueError(f"holdout must be a share of the rounds or 'rolling', not {holdout!r}")
    return [cut for cut in [rounds_to_learn(rounds, holdout)] if cut < rounds]


def learn_and_judge(
    log: BanditLog,
    recipe: PolicyRecipe,
    holdout: Holdout,
    callbacks: Sequence[object],
    judging: Judging | None = None,
) -> Outcome:
    """Each stretch after the first is played by a policy learned from those before it.

    With a share as the `holdout` there are two stretches, and the result is the judged policy.
    With "rolling" there are five, and it is a last policy that learns from them all.
    """
    judging, cuts = judging or Judging(), cuts_of(len(log), holdout)
    deadline = recipe.deadline()
    diagnosis, audit = diagnose(log)
    judging.require_answerable(log, audit)
    if not cuts:
        return Outcome(
            log, recipe.fit(log, audit.after_action, callbacks, deadline), len(log), diagnosis
        )
    if not audit.in_time_order:
        raise ValueError(f"{audit.findings[0]} As it is, its last rows are no fair test.")
    stage, rolling = stages(log, cuts, recipe.seed), holdout == ROLLING
    held_out = _new_to_baseline(stage > 0, log, judging.baseline)
    judged = by_place(only_rows(log, held_out))
    scales = _BUDGET_SCALES if recipe.max_share and judging.budget_curve else ()
    require_scorable(by_place(log)[: int((stage == 0).sum())])
    advice = "Hold out fewer rounds, or learn from a slice."
    require_cells((1 + len(scales)) * len(judged), judged.n_actions, "the policy's choices", advice)
    played = np.zeros((1 + len(scales), len(judged), judged.n_actions))
    for number in np.unique(stage[held_out]):
        earlier, later = (
            only_rows(log, stage < number),
            by_place(only_rows(log, held_out & (stage == number))),
        )
        own = deadline.share(1 / (len(cuts) + rolling + 1 - number))  # of the fits that are left
        policy = recipe.fit(earlier, audit.after_action, () if rolling else callbacks, own)
        variants = [
            policy,
            *(_rebudgeted(policy, scale, earlier[-_PRICED_ROUNDS:]) for scale in scales),
        ]
        for matrix, variant in zip(played, variants, strict=True):
            if variant:
                matrix[stage[held_out] == number] = (
                    PolicyOnLog(variant, later).on(later).probabilities
                )
    if rolling:
        earlier, policy = log, recipe.fit(log, audit.after_action, callbacks, deadline)

    def ask(
        matrix: np.ndarray, baseline: AnyPolicy | None, guardrails: Sequence[str] = ()
    ) -> Estimate:
        policies = {"policy": judged.align(matrix, "log"), **judged_baseline(baseline)}
        trial = Trial(policies, judged, "stabilized", None, costs=recipe.costs, whole=audit)
        if rolling:
            trial.settings = trial.settings._replace(steady=())
        return judge(trial, ["policy"], baseline, judging.alpha, judging.by, guardrails)[0]

    estimate, lead = ask(played[0], None), ask(played[0], judging.baseline, judging.guardrails)
    Notifier(callbacks).on_end("evaluate", {"policy": estimate, "against_logger": lead})
    outcome = Outcome(log, policy, len(earlier), diagnosis, estimate, lead, judged, rolling)
    if not isinstance(policy.rule, BudgetedPolicy):
        return outcome
    limited = policy.rule.limits < 1
    curve = [
        (m[:, limited].sum() / len(m), ask(m, None)) for m in played[1:] if m.any(axis=1).all()
    ]
    return replace(outcome, budgets=curve)


def _new_to_baseline(held_out: np.ndarray, log: BanditLog, baseline: AnyPolicy) -> np.ndarray:
    """Yesterday's policy may have learned from some of the held-out rounds."""
    fresh = held_out & (np.arange(len(log)) >= first_fresh_row(baseline, log))
    if not fresh.any():
        raise ValueError(
            "the baseline learned from the held-out rounds, which would flatter it. "
            "Give a log that goes on past its training"
        )
    return fresh


def _rebudgeted(policy: LearnedPolicy, scale: float, log: BanditLog) -> LearnedPolicy | None:
    """With every limit multiplied by `scale`, if those can be met."""
    rule = policy.rule
    assert isinstance(rule, BudgetedPolicy)
    limits = np.where(rule.limits < 1, np.minimum(rule.limits * min(scale, 1e9), 1), 1)
    features = encoder_of(policy).transform(columns_of(log))
    try:
        return with_rule(policy, BudgetedPolicy.fit(rule.rule, limits, features, log.masks))
    except ValueError:
        return None
