"""The main job: learn from a log's earlier rounds, and judge on the later ones."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from reweigh import evaluation
from reweigh._core.callbacks import Notifier
from reweigh._core.log import BanditLog
from reweigh._support.validation import real_number

if TYPE_CHECKING:
    from reweigh._core.policy import LearnedPolicy
    from reweigh.evaluation import Estimate
    from reweigh.evaluation.diagnostics._diagnosis import Diagnosis


@dataclass(frozen=True)
class Outcome:
    """A policy learned from the start of a log, and what the rest of the log says of it."""

    log: BanditLog
    policy: "LearnedPolicy"
    learned_rounds: int
    diagnosis: "Diagnosis"
    estimate: "Estimate | None" = None
    comparison: "Estimate | None" = None
    truth: dict[str, float] = field(default_factory=dict)

    @property
    def warnings(self) -> list[str]:
        judged = [each.warnings for each in (self.estimate, self.comparison) if each]
        # These findings undo the verdict; the others are advice for the next log.
        grave = [str(f) for f in self.diagnosis.findings if f.serious or f.code.endswith("drift")]
        notes = [grave, self.log.warnings, self.policy.selection["warnings"], *judged]
        return list(dict.fromkeys(note for group in notes for note in group))

    def summary(self) -> dict[str, Any]:
        """Flat JSON values. What was not judged is None."""
        estimate = self.estimate.to_dict() if self.estimate else {}
        lead = self.comparison.to_dict() if self.comparison else {}
        return {
            "rounds": len(self.log),
            "learned_rounds": self.learned_rounds,
            "evaluated_rounds": len(self.log) - self.learned_rounds,
            "n_actions": self.log.n_actions,
            "features": list(self.log.feature_names),
            "chosen": self.policy.selection["chosen"],
            **{
                key: estimate.get(key) for key in ("logged_value", "value", "lower", "upper", "ess")
            },
            "baseline": estimate.get("logged_value"),
            "difference": lead.get("value"),
            "difference_lower": lead.get("lower"),
            "difference_upper": lead.get("upper"),
            "verdict": lead.get("verdict"),
            "verdict_against_greedy": (lead.get("against_greedy") or {}).get("verdict"),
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
    learner: Any,
    holdout: float,
    callbacks: Sequence[Any],
    judging: Mapping[str, Any] | None = None,
    **learning: Any,
) -> Outcome:
    """Learn from all but the last `holdout` share of `log`, and judge that policy on the rest."""
    cut = _cut_between_batches(log, _earlier_share(len(log), holdout))
    diagnosis = evaluation.check(log)
    disorder = [each for each in diagnosis.findings if each.code == "not_in_time_order"]
    if disorder and cut < len(log):
        raise ValueError(f"{disorder[0]} As it is, its last rows are no fair test of a policy.")
    policy = evaluation.learn(log[:cut], learner, callbacks=callbacks, **learning)
    if cut == len(log):
        return Outcome(log, policy, cut, diagnosis)
    estimate = evaluation.evaluate(policy, log[cut:], **(judging or {}))
    comparison = evaluation.compare(policy, log[cut:], **(judging or {}))
    Notifier(callbacks).on_end("evaluate", {"policy": estimate, "against_logger": comparison})
    return Outcome(log, policy, cut, diagnosis, estimate, comparison)


def _earlier_share(rounds: int, holdout: float) -> int:
    if real_number("holdout", holdout, 0, 1) == 0:
        return rounds
    if holdout == 1 or rounds < 2:
        raise ValueError(
            f"a holdout of {holdout} leaves none of {rounds:,} round(s) to learn from; "
            "a holdout of 0 learns from all, and gives no interval"
        )
    return min(max(round(rounds * (1 - holdout)), 1), rounds - 1)


def _cut_between_batches(log: BanditLog, wanted: int) -> int:
    if wanted == len(log):
        return wanted
    starts = np.flatnonzero(np.diff(log.batches)) + 1
    if len(starts):
        return int(starts[np.abs(starts - wanted).argmin()])
    if log.shared_draws:
        raise ValueError("the log is one batch of dependent rounds, so none can be held out")
    warnings.warn(
        f"The log is a single batch, so it is cut within it, at {wanted:,}.", stacklevel=2
    )
    return wanted
