"""The main job: learn from a log's earlier rounds, and judge on the later ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reweigh._core.callbacks import Notifier
from reweigh._core.log import BanditLog
from reweigh._core.policy import LearnedPolicy
from reweigh._support.strict_json import Document
from reweigh.evaluation.diagnostics._check import diagnose
from reweigh.evaluation.diagnostics._diagnosis import Diagnosis
from reweigh.evaluation.intervals._compare import leads
from reweigh.evaluation.intervals._estimate import Estimate, as_alpha
from reweigh.evaluation.intervals._evaluate import values
from reweigh.evaluation.intervals._holdout import rounds_to_learn, split_log
from reweigh.evaluation.intervals._trial import Trial
from reweigh.evaluation.learners._learn import PolicyRecipe


@dataclass(frozen=True)
class Outcome:
    """A policy learned from the start of a log, and what the rest of the log says of it."""

    log: BanditLog
    policy: LearnedPolicy
    learned_rounds: int
    diagnosis: Diagnosis
    estimate: Estimate | None = None
    comparison: Estimate | None = None
    truth: dict[str, float] = field(default_factory=dict)

    @property
    def warnings(self) -> list[str]:
        judged = [each.warnings for each in (self.estimate, self.comparison) if each]
        # These findings undo the verdict; the others are advice for the next log.
        grave = [str(f) for f in self.diagnosis.findings if f.serious or f.code.endswith("drift")]
        notes = [grave, self.log.warnings, self.policy.selection["warnings"], *judged]
        return list(dict.fromkeys(note for group in notes for note in group))

    def summary(self) -> Document:
        """Flat JSON values. What was not judged is None."""
        estimate = self.estimate.to_dict() if self.estimate else {}
        lead = self.comparison.to_dict() if self.comparison else {}
        greedy = self.comparison and self.comparison.against_greedy
        return {
            "rounds": len(self.log),
            "learned_rounds": self.learned_rounds,
            "evaluated_rounds": len(self.log) - self.learned_rounds,
            "n_actions": self.log.n_actions,
            "features": list(self.policy.feature_names),
            "chosen": self.policy.selection["chosen"],
            **{
                key: estimate.get(key) for key in ("logged_value", "value", "lower", "upper", "ess")
            },
            "baseline": estimate.get("logged_value"),
            "difference": lead.get("value"),
            "difference_lower": lead.get("lower"),
            "difference_upper": lead.get("upper"),
            "verdict": lead.get("verdict"),
            "verdict_against_greedy": greedy and greedy.verdict,
            **self.truth,
            "warnings": self.warnings,
        }

    def write_report(self, path: Path, command: str) -> None:
        from reweigh.studies.report._log_report import write_report

        write_report(
            path,
            self.log,
            command=command,
            diagnosis=self.diagnosis,
            policy=self.policy,
            estimate=self.estimate,
            comparisons=[self.comparison] if self.comparison else [],
            truth=self.truth,
        )


def learn_and_judge(
    log: BanditLog,
    recipe: PolicyRecipe,
    holdout: float,
    callbacks: Sequence[object],
    alpha: float = 0.05,
) -> Outcome:
    """Learn from all but the last `holdout` share of `log`, and judge that policy on the rest."""
    alpha, judged = as_alpha(alpha), rounds_to_learn(len(log), holdout) < len(log)
    diagnosis, audit = diagnose(log)
    if not judged:
        return Outcome(log, recipe.fit(log, audit.after_action, callbacks), len(log), diagnosis)
    if not audit.in_time_order:
        raise ValueError(
            f"{audit.findings[0]} As it is, its last rows are no fair test of a policy."
        )
    earlier, later = split_log(log, holdout, seed=recipe.seed)
    policy = recipe.fit(earlier, audit.after_action, callbacks)
    trial = Trial({"policy": policy}, later, "stabilized", None, whole=audit)
    (estimate,), (lead,) = (
        values(trial, ["policy"], alpha),
        leads(trial, ["policy"], "logger", alpha),
    )
    Notifier(callbacks).on_end("evaluate", {"policy": estimate, "against_logger": lead})
    return Outcome(log, policy, len(earlier), diagnosis, estimate, lead)
