"""The questions that users ask of a log: a policy's value, its lead, and the rounds to show one."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from reweigh._support.spreading import Cluster, spreading
from reweigh._support.validation import real_number
from reweigh.data.log import BanditLog
from reweigh.evaluation._costs import Costs
from reweigh.evaluation._estimate import POWER, Estimate, Plan
from reweigh.evaluation._evaluation import Evaluation
from reweigh.evaluation._judging import Judging, as_alpha, require_baseline
from reweigh.evaluation.estimators._protocol import Estimator
from reweigh.protocols import AnyPolicy, RewardModel

Name = TypeVar("Name")


def evaluate(
    policy: AnyPolicy,
    log: BanditLog,
    *,
    method: str | Estimator | None = None,
    alpha: float = 0.05,
    reward_range: tuple[float, float] | None = None,
    allow_overlap: bool = False,
    costs: Costs | None = None,
    regressor: RewardModel | None = None,
    by: str | None = None,
    cluster: Cluster | None = None,
) -> Estimate:
    """Estimate the mean reward a round that a policy would have earned in these rounds.

    It needs true propensities, and a policy that was chosen without sight of these rounds. The
    serious tests of `check` are run first, and what they find is among the warnings.

    Args:
        policy: Anything with `probabilities`, a fitted scikit-learn classifier, an (n, K) array
            or frame, a label for each round, "uniform", "constant:LABEL" or "column:NAME".
        log: The rounds, in time order.
        method: "stabilized" is doubly robust, and approximate, for one look at the log. "anytime"
            holds however often one looks, and is wider. The first is the default, but for the log
            of a Decider or a journal. "ips", "snips", "dr" and "dm" are the textbook estimators.
            An `Estimator` is a method of your own.
        alpha: One minus the level of the interval.
        reward_range: The lowest and the highest reward that can be, before any costs.
        allow_overlap: Judge a policy on rounds or units that it learned from, with a warning.
        costs: Taken off each action's reward: a dict by label, of numbers or names of columns; a
            number for each action; or one column for all. By default they are those that the
            policy was learned with, and `{}` means none.
        regressor: A scikit-learn regressor as the reward model, in place of ridge and trees.
        by: A feature or a kept column. Each of its levels gets an estimate in `segments`.
        cluster: A Dask scheduler's address, or a client. Its workers read the log and count it,
            which changes no answer. By default, this machine's cores share a long stored log.

    Returns:
        The value, with its interval, and the same for each of the log's `metrics`.

    Examples:
        >>> import numpy as np, reweigh
        >>> actions = np.random.default_rng(0).integers(2, size=1000)
        >>> rewards = np.random.default_rng(1).random(1000) < np.array([0.2, 0.6])[actions]
        >>> log = reweigh.BanditLog(None, actions, rewards, propensities=[0.5] * 1000)
        >>> second = np.tile([0, 1], (1000, 1))
        >>> found = evaluate(second, log)
        >>> found.lower < 0.6 < found.upper
        True
    """
    judging = Judging(alpha, None, by, (), method, reward_range, allow_overlap, costs, regressor)
    with spreading(cluster):
        return Evaluation({"policy": policy}, log, judging).estimates()[0]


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
    cluster: Cluster | None = None,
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
        cluster: As for `evaluate`.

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
    require_baseline(baseline)
    judging = Judging(
        alpha, baseline, by, guardrails, method, reward_range, allow_overlap, costs, regressor
    )
    with spreading(cluster):
        return Evaluation({"policy": policy}, log, judging).estimates()[0]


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
    cluster: Cluster | None = None,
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
        cluster: As for `evaluate`.

    Returns:
        What `compare` gives, by name.
    """
    if not isinstance(policies, Mapping) or not policies:
        raise ValueError("policies must be a dict from names to policies, with at least one")
    subjects = {f"policy {name!r}": policy for name, policy in policies.items()}
    require_baseline(baseline)
    judging = Judging(
        alpha, baseline, by, guardrails, method, reward_range, allow_overlap, costs, regressor
    )
    with spreading(cluster):
        return dict(zip(policies, Evaluation(subjects, log, judging).estimates(), strict=True))


def plan(
    policy: AnyPolicy,
    log: BanditLog,
    lift: float | str,
    *,
    baseline: AnyPolicy = "logger",
    alpha: float = 0.05,
    power: float = POWER,
    costs: Costs | None = None,
) -> Plan:
    """Say how many new rounds `compare` would need, to show a lead of a given size.

    The noise is taken from the log, and scaled to how the logger explored in its last fifth.
    The split test is one that `compare` judges, from each action's overall propensity, so rounds
    in which both sides agree add no noise. Rounds that the policy learned from may be used, since
    no verdict is given on them.

    Args:
        policy: As for `evaluate`.
        log: The rounds so far.
        lift: A share of the baseline's value, such as "5%", or an amount of reward a round.
        baseline: As for `compare`.
        alpha: As for `compare`.
        power: The chance that the verdict is then "better".
        costs: As for `evaluate`.

    Returns:
        The rounds and days that it takes under the present logger, and in a split test.

    Examples:
        >>> import numpy as np, reweigh
        >>> rng = np.random.default_rng(0)
        >>> actions, rewards = rng.integers(2, size=20_000), rng.normal(size=20_000)
        >>> log = reweigh.BanditLog(None, actions, rewards, propensities=[0.5] * 20_000)
        >>> found = plan("constant:1", log, 0.1, baseline="constant:0")
        >>> round(found.split_test_rounds, -3)  # 4 · 2.8² / 0.1²
        3000
    """
    alpha, power = as_alpha(alpha), real_number("power", power, 0.5, 0.999)
    size, in_percent = _as_lift(lift)
    require_baseline(baseline)
    judging = Judging(alpha, baseline, method="stabilized", allow_overlap=True, costs=costs)
    evaluation = Evaluation({"policy": policy}, log, judging)
    estimation = evaluation.estimation().read()
    lead = evaluation.reported(estimation.result(alpha)[0], "policy")
    precision, level = estimation.by_contrast[0][0].precision(alpha), lead.baseline_value or 0.0
    if precision is None or not lead.valid:
        raise ValueError(
            " ".join(["this log cannot say how many rounds are needed.", *lead.warnings])
        )
    if in_percent and not level:
        raise ValueError("the baseline earns 0, so give the lift as an amount, and not in percent")
    size = size * abs(level) / 100 if in_percent else size
    found = precision.plan(size, level, alpha, power, evaluation.rounds_a_day)
    return found._replace(warnings=tuple(map(str, evaluation.audit.findings)))


def _as_lift(lift: float | str) -> tuple[float, bool]:
    if not isinstance(lift, str):
        return real_number("lift", lift, 0, strict=True), False
    if not (found := re.fullmatch(r"\s*\+?(\d*\.?\d+(?:[eE][-+]?\d+)?)\s*(%?)\s*", lift)):
        raise ValueError(f"lift must be a share such as 5%, or an amount above 0, not {lift!r}")
    return real_number("lift", float(found[1]), 0, strict=True), bool(found[2])
