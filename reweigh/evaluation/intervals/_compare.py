"""Whether a policy is better than another, from a log."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from reweigh.data.log import BanditLog
from reweigh.evaluation._costs import Costs
from reweigh.evaluation.estimators._protocol import Estimator
from reweigh.evaluation.intervals._estimate import Estimate
from reweigh.evaluation.intervals._judging import judge
from reweigh.evaluation.intervals._trial import Trial, judged_baseline
from reweigh.protocols import AnyPolicy, RewardModel

Name = TypeVar("Name")


def compare(
    policy: AnyPolicy,
    log: BanditLog,
    baseline: AnyPolicy = "logger",
    *,
    method: str | Estimator | None = None,
    alpha: float = 0.05,
    reward_range: tuple[float, float] | None = None,
    allow_overlap: bool = False,
    costs: Costs | None = None,
    regressor: RewardModel | None = None,
    by: str | None = None,
    guardrails: str | Sequence[str] = (),
) -> Estimate:
    """Estimate a policy's lead over a baseline on the same rounds, and give a verdict.

    With no true difference, the verdict is "better" with probability about `alpha` / 2. It is
    "undecided" whenever the log has a serious fault that cannot be corrected for.

    Args:
        policy: As for `evaluate`.
        log: The rounds, in time order.
        baseline: "logger", "greedy" (the logger's most likely action in each round), "uniform" or
            any policy. The first two are judged by their mean over the log, so a logger that was
            still learning may by now be better than that.
        method: As for `evaluate`.
        alpha: As for `evaluate`.
        reward_range: As for `evaluate`.
        allow_overlap: As for `evaluate`.
        costs: As for `evaluate`.
        regressor: As for `evaluate`.
        by: As for `evaluate`.
        guardrails: Limits on how the log's metrics may change from the baseline, such as
            "unsubscribed<=0.001" or "visits>=-2%". With any, "better" becomes "ship" if all are
            shown to hold, and else "undecided". One that is shown to be broken gives "blocked".
            A metric that never varied needs its range stated, as in "left<=0.01 in 0..1".

    Returns:
        The lead in reward a round, with its interval, its `lift` and its `verdict`.

    Examples:
        >>> import numpy as np, reweigh
        >>> actions = np.random.default_rng(0).integers(2, size=1000)
        >>> rewards = np.random.default_rng(1).random(1000) < np.array([0.2, 0.6])[actions]
        >>> log = reweigh.BanditLog(None, actions, rewards, propensities=[0.5] * 1000)
        >>> second = np.tile([0, 1], (1000, 1))
        >>> compare(second, log).verdict, compare(second, log, costs={1: 0.8}).verdict
        ('better', 'worse')
    """
    options = method, reward_range, allow_overlap, costs, regressor
    trial = Trial({"policy": policy, **_against(baseline)}, log, *options)
    return judge(trial, ["policy"], baseline, alpha, by, guardrails)[0]


def compare_many(
    policies: Mapping[Name, AnyPolicy],
    log: BanditLog,
    baseline: AnyPolicy = "logger",
    *,
    method: str | Estimator | None = None,
    alpha: float = 0.05,
    reward_range: tuple[float, float] | None = None,
    allow_overlap: bool = False,
    costs: Costs | None = None,
    regressor: RewardModel | None = None,
    by: str | None = None,
    guardrails: str | Sequence[str] = (),
) -> dict[Name, Estimate]:
    """Compare several policies, with intervals that all hold at once (Bonferroni).

    So the best-looking one may be picked afterwards, and its interval still holds.

    Args:
        policies: The policies, by any names.
        log: The rounds, in time order.
        baseline: As for `compare`.
        method: As for `evaluate`.
        alpha: As for `evaluate`.
        reward_range: As for `evaluate`.
        allow_overlap: As for `evaluate`.
        costs: As for `evaluate`.
        regressor: As for `evaluate`.
        by: As for `evaluate`.
        guardrails: As for `compare`.

    Returns:
        What `compare` gives, by name.
    """
    if not isinstance(policies, Mapping) or not policies:
        raise ValueError("policies must be a dict from names to policies, with at least one")
    subjects = {f"policy {name!r}": policy for name, policy in policies.items()}
    options = method, reward_range, allow_overlap, costs, regressor
    trial = Trial(subjects | _against(baseline), log, *options)
    leads = judge(trial, [*subjects], baseline, alpha, by, guardrails)
    return dict(zip(policies, leads, strict=True))


def _against(baseline: AnyPolicy | None) -> dict[str, AnyPolicy]:
    if baseline is None:
        raise ValueError("baseline must be 'logger', 'greedy', 'uniform' or a policy, not None")
    return judged_baseline(baseline)
