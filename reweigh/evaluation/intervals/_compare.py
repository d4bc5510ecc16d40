"""Whether a policy is better than another, from a log."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from reweigh._core.log import BanditLog, require_log
from reweigh._core.overlap import overlap_warnings
from reweigh.evaluation.intervals._estimate import Estimate
from reweigh.evaluation.intervals._pass import Pass, Question, as_alpha
from reweigh.evaluation.intervals._plays import Player, play_greedy, player
from reweigh.evaluation.intervals._tallies import Against

Name = TypeVar("Name")


def compare(
    policy: Any,
    log: BanditLog,
    baseline: Any = "logger",
    *,
    method: str = "stabilized",
    alpha: float = 0.05,
    reward_range: tuple[float, float] | None = None,
    allow_overlap: bool = False,
) -> Estimate:
    """The policy's lead over `baseline` in reward a round, on the same rounds, with a verdict.

    `baseline` is "logger", "greedy" (the logger's most likely action in each round), "uniform" or
    any policy. The first two are judged by their mean over the log, so a logger that was still
    learning may by now be better than that. With no true difference, the verdict is "better"
    with probability about `alpha` / 2. The options and assumptions are those of `evaluate`.
    """
    options = (method, alpha, reward_range, allow_overlap)
    return _compare([("policy", policy)], log, baseline, *options)[0]


def compare_many(
    policies: Mapping[Name, Any],
    log: BanditLog,
    baseline: Any = "logger",
    *,
    method: str = "stabilized",
    alpha: float = 0.05,
    reward_range: tuple[float, float] | None = None,
    allow_overlap: bool = False,
) -> dict[Name, Estimate]:
    """`compare` for each named policy, with intervals that all hold at once (Bonferroni).

    So the best-looking one may be picked afterwards, and its interval still holds.
    """
    if not isinstance(policies, Mapping) or not policies:
        raise ValueError("policies must be a dict from names to policies, with at least one")
    subjects = [(f"policy {name!r}", policy) for name, policy in policies.items()]
    found = _compare(subjects, log, baseline, method, alpha, reward_range, allow_overlap)
    return dict(zip(policies, found, strict=True))


def meet_baseline(baseline: Any, log: BanditLog) -> tuple[Against, Player | None]:
    if not isinstance(baseline, str) or baseline == "uniform":
        return "policy", player(baseline, log)
    if baseline == "logger":
        return "logger", None
    if baseline != "greedy":
        raise ValueError(
            f"baseline must be 'logger', 'greedy', 'uniform' or a policy, not {baseline!r}"
        )
    if not require_log(log).has_probabilities:
        raise ValueError(
            "the baseline 'greedy' needs every action's probability, and this log has only the "
            "chosen propensities"
        )
    return "greedy", play_greedy


def _compare(
    subjects: list[tuple[str, Any]],
    log: BanditLog,
    baseline: Any,
    method: str,
    alpha: float,
    reward_range: Any,
    allow_overlap: bool,
) -> list[Estimate]:
    alpha, count = as_alpha(alpha), len(subjects)
    against, other = meet_baseline(baseline, log)
    questions = [Question(player(policy, log), against, other) for _, policy in subjects]
    leaks = [overlap_warnings(policy, log, allow_overlap, subject) for subject, policy in subjects]
    baseline_leaks = overlap_warnings(baseline, log, allow_overlap, "baseline")
    if against == "logger" and log.has_probabilities:
        questions += [Question(each.policy, "greedy", play_greedy) for each in questions]
    found = Pass(log, questions, method, reward_range).read(log).estimates(alpha / count)

    def judged(index: int, name: str) -> Estimate:
        estimate = found[index]
        verdict = "better" if estimate.lower > 0 else "worse" if estimate.upper < 0 else "undecided"
        return replace(
            estimate,
            alpha=alpha,
            simultaneous=count,
            verdict=verdict,
            baseline=name,
            warnings=leaks[index % count] + baseline_leaks + estimate.warnings,
            against_greedy=judged(index + count, "greedy") if index + count < len(found) else None,
        )

    name = baseline if isinstance(baseline, str) else "policy"
    return [judged(index, name) for index in range(count)]
