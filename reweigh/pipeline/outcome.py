"""What learning and judging came to, as data, as text and as a report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reweigh._support.documents import Document
from reweigh._support.labels import listed
from reweigh.data.kinds import with_kinds
from reweigh.data.log import BanditLog, header_of
from reweigh.evaluation._curve import GainCurve
from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation.diagnostics._diagnosis import Diagnosis
from reweigh.pipeline.single_action import SingleAction, recommendation
from reweigh.pipeline.verdict import POLICY
from reweigh.policy.learned import LearnedPolicy

_TRUTHS = {
    "true_value": "True value",
    "holdout_value": "On rows never served",
    "optimal_value": "Optimum",
}
_ROLLING = (
    "Each was played by a policy learned from the rounds before it. The figures are the mean of "
    "those policies; the one that was written learned from more rounds, and was not itself judged "
    "on new ones. Its own rounds can overturn a win, but not give one."
)


@dataclass(frozen=True)
class Outcome:
    log: BanditLog
    policy: LearnedPolicy
    learned_rounds: int
    diagnosis: Diagnosis
    estimate: Estimate | None = None
    comparison: Estimate | None = None
    judged: BanditLog | None = None
    rolling: bool = False
    most_learned: int | None = None  # of any more rounds, the policy saw a sample of this size
    single: SingleAction | None = None
    budgets: Sequence[tuple[float, Estimate]] = ()  # by the limited actions' share of the rounds
    curve: GainCurve | None = None
    truth: dict[str, float] = field(default_factory=dict)

    @property
    def recommended(self) -> str | None:
        return recommendation(self.comparison, self.single) if self.comparison else None

    def advice(self) -> list[str]:
        """What to ship, and then why."""
        lead, single = self.comparison, self.single
        if lead is None:
            return []
        assumed = ", if there is no hidden cause" * header_of(self.log).estimated
        other, over = lead._baseline_name(), [single.policy_lead.sentence()] if single else []
        if single and single.policy_lead.lower == single.policy_lead.upper:
            over = [f"The policy plays {single.label!r} in every round that was judged."]
        over = [line for line in over if line != lead.sentence()]
        if self.recommended is None:
            return [f"Nothing is shown to be fit to ship in place of {other}.", *over]
        if single is None or self.recommended == POLICY:
            unvouched = [f for f in self.policy.feature_names if f in header_of(self.log).unvouched]
            proviso = f", if it can know {listed(unvouched)} before it acts" * bool(unvouched)
            return [f"Ship the policy{proviso}{assumed}.", *over]
        own = single.own_lead
        return [
            f"Play {single.label!r} for everyone{assumed}: targeting is not shown to do better.",
            f"Against {other}, that gains about {own._number(own.value)} a round "
            f"({own._interval()}, from {own.rounds:,} rounds).",
            *over,
        ]

    @property
    def notes(self) -> tuple[str, ...]:
        if self.comparison is None:
            return self.log.notes
        of_single = self.single.policy_lead.notes if self.single else ()
        return tuple(dict.fromkeys([*self.comparison.notes, *of_single]))

    @property
    def warnings(self) -> list[str]:
        judged = [each.warnings for each in (self.estimate, self.comparison) if each]
        # These findings undo the verdict; the others are advice for the next log.
        grave = [
            str(f)
            for f in self.diagnosis.findings
            if f.serious or f.code.endswith(("drift", "_leak", "row_id", "duplicate_rows"))
        ]
        notes = [grave, header_of(self.log).concerns, self.policy.selection["warnings"], *judged]
        return list(dict.fromkeys(note for group in notes for note in group))

    def summary(self) -> Document:
        """JSON values. What was not judged is None."""
        estimate: Document = self.estimate.to_dict() if self.estimate else {}
        lead: Document = self.comparison.to_dict() if self.comparison else {}
        of_lead = "lift", "lift_lower", "lift_upper", "costs", "guardrails", "rounds_needed"
        over = self.single.policy_lead.to_dict() if self.single else {}
        return {
            "recommended": self.recommended,
            "against_single": self.single
            and {"action": self.single.label}
            | {key: over[key] for key in ("value", "lower", "upper", "verdict", "sensitivity")},
            "rounds": len(self.log),
            "learned_rounds": self.learned_rounds,
            "sampled_rounds": self._sampled,
            "evaluated_rounds": estimate.get("rounds", 0),
            "n_actions": self.log.n_actions,
            **({"action_range": list(self.log.action_range)} if self.log.action_range else {}),
            "features": list(self.policy.feature_names),
            "action_features": list(self.policy.action_feature_names),
            "kinds": self.policy.kinds,
            "action_kinds": self.policy.action_kinds,
            "chosen": self.policy.selection["chosen"],
            **{
                key: estimate.get(key) for key in ("logged_value", "value", "lower", "upper", "ess")
            },
            "baseline": lead.get("baseline_value"),
            "difference": lead.get("value"),
            "difference_lower": lead.get("lower"),
            "difference_upper": lead.get("upper"),
            **{key: lead.get(key) for key in (*of_lead, "metrics", "segments", "verdict")},
            **{key: lead.get(key) for key in ("sensitivity", "supported")},
            "verdict_against_greedy": (lead.get("against_greedy") or {}).get("verdict"),
            **self.truth,
            "notes": list(self.notes),
            "warnings": self.warnings,
        }

    def text(self, written: str) -> str:
        """What to ship, what was learned, what it is worth, and last of all the verdict."""
        estimate, lead, features = self.estimate, self.comparison, with_kinds(self.policy.kinds)
        own = with_kinds(self.policy.action_kinds)
        sample = f"a random sample of {self._sampled:,} out of " if self._sampled else ""
        lines = [
            *([*self.advice(), ""] if lead else []),
            f"Learned from {sample}{self._learned()}.",
            f"Features: {listed(features, 20, quote=False)}"
            + " (--json lists all)" * (len(features) > 20),
            *[f"Features of actions: {listed(own, 20, quote=False)}"] * bool(own),
            self.policy.selection["reason"],
            *([str(self.policy)] if self.policy.proven_optimal is not None else []),
            *(
                [amounts.describe()]
                if (amounts := self.policy.amounts) and not self.policy.tree
                else []
            ),
            *[f"Wrote {written}."] * bool(written),
            "",
        ]
        figures = {}
        if estimate is not None:
            lines.append(
                f"Evaluated on {self._held_out()}" + (f". {_ROLLING}" if self.rolling else ":")
            )
            figures = {
                "Logged value": estimate._number(estimate.logged_value),
                "Estimate": f"{estimate._number(estimate.value)}  ({estimate._interval()})",
            }
        show = estimate._number if estimate else "{:.4g}".format
        figures |= {
            name: show(self.truth[key]) for key, name in _TRUTHS.items() if key in self.truth
        }
        lines += [f"  {title:<22}{figure}" for title, figure in figures.items()]
        lines += [*(lead._details() if lead else ()), ""]
        lines += [f"Note: {note}" for note in self.notes]
        lines += [f"Warning: {warning}" for warning in self.warnings]
        if lead is None:
            return "\n".join(
                [*lines, "No rounds were held out, so there is no interval and no verdict."]
            )
        lines += [each.sentence() for each in (lead.against_greedy, lead) if each]
        return "\n".join(lines + lead._next_steps())

    def write_report(self, path: Path, command: str) -> None:
        from reweigh.report.log_report import Report

        Report(
            self.log,
            self.diagnosis,
            self.policy,
            self.estimate,
            [self.comparison] if self.comparison else [],
            self.truth,
            held_out=self.judged,
            budgets=self.budgets,
            curve=self.curve,
            caveat=_ROLLING if self.rolling else None,
            advice=self.advice(),
            recommended=self.recommended,
            against_single=self.single.policy_lead if self.single else None,
        ).write(path, command)

    @property
    def _sampled(self) -> int | None:
        return self.most_learned if self.learned_rounds > (self.most_learned or math.inf) else None

    @property
    def _by_unit(self) -> bool:
        return header_of(self.log).roles.unit is not None

    @property
    def _is_cut(self) -> bool:
        return self.judged is None or self.judged.run_id == self.log.run_id

    def _learned(self) -> str:
        if self.learned_rounds == len(self.log):
            return f"all {len(self.log):,} rounds"
        counts = f"{self.learned_rounds:,} of {len(self.log):,} rounds"
        if self._by_unit:
            return f"{counts}, with each unit kept whole"
        return f"the first {counts}" if self._is_cut else f"{counts}, drawn at random"

    def _held_out(self) -> str:
        rounds = f"{self.estimate.rounds if self.estimate else 0:,} rounds"
        if self._by_unit:
            return f"{rounds} about other units"
        return f"the last {rounds}" if self._is_cut else f"{rounds} that it did not learn from"
