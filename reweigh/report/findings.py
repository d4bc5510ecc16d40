"""All that a report is about."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reweigh._support.strict_json import Document
from reweigh.data.log import BanditLog, by_place
from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation.diagnostics._diagnosis import Diagnosis
from reweigh.policy.adapt import as_policy
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.matching import ready
from reweigh.protocols import AnyPolicy, PolicyLike
from reweigh.report.plots.data import PolicyProfile

_POLICY_ROUNDS = 100_000  # asking a policy is the one slow step


@dataclass(frozen=True)
class Findings:
    log: BanditLog
    diagnosis: Diagnosis
    policy: AnyPolicy | None
    estimate: Estimate | None
    given_comparisons: Sequence[Estimate]
    truth: Mapping[str, float | None]
    held_out: BanditLog | None = None  # by default, the log's last rounds
    budgets: Sequence[tuple[float, Estimate]] = ()
    caveat: str | None = None  # where the figures are not about `policy` itself
    advice: Sequence[str] = ()  # what to ship, and then why
    recommended: str | None = None
    against_single: Estimate | None = None

    @cached_property
    def comparisons(self) -> list[Estimate]:
        """A comparison with the logger may carry one with its greedy rule, which is shown too."""
        given = list(self.given_comparisons)
        if any(comparison.verdict is None for comparison in given):
            raise ValueError("comparisons must come from `compare`; pass `evaluate`'s as estimate")
        if given and given[0].against_greedy and all(c.baseline != "greedy" for c in given):
            given.insert(1, given[0].against_greedy)
        return given

    @property
    def estimates(self) -> list[Estimate]:
        return [*([] if self.estimate is None else [self.estimate]), *self.comparisons]

    @cached_property
    def judged(self) -> BanditLog:
        if self.held_out is not None or not self.estimates:
            return by_place(self.held_out or self.log)
        return by_place(self.log[-self.estimates[0].rounds :])

    @cached_property
    def asked(self) -> tuple[AnyPolicy, BanditLog]:
        """The policy, or uniform play, and the rounds in which it is asked."""
        if self.policy is None:
            return "uniform", self.log
        rounds = self.judged[-_POLICY_ROUNDS:]
        if isinstance(as_policy(self.policy), str | PolicyLike) or not isinstance(
            self.policy, Sized
        ):
            return self.policy, rounds
        rows = ready(self.policy, self.log[-len(self.policy) :])
        assert isinstance(rows, np.ndarray)
        return rows[-len(rounds) :], rounds

    @cached_property
    def profile(self) -> PolicyProfile:
        return PolicyProfile(self.asked[1], self.asked[0])

    @property
    def selection(self) -> Document:
        return self.policy.selection if isinstance(self.policy, LearnedPolicy) else {}

    @cached_property
    def warnings(self) -> list[str]:
        found = [
            *self.diagnosis.warnings,
            *(warning for estimate in self.estimates for warning in estimate.warnings),
            *self.selection.get("warnings", ()),
        ]
        return list(dict.fromkeys(found))
