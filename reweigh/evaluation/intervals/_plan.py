"""How many rounds it takes to detect a lift."""

import re

from reweigh._support.validation import real_number
from reweigh.data.log import BanditLog
from reweigh.evaluation._costs import Costs
from reweigh.evaluation.intervals._estimate import POWER, Plan, as_alpha
from reweigh.evaluation.intervals._evaluation import Evaluation
from reweigh.evaluation.intervals._trial import Trial, judged_baseline
from reweigh.protocols import AnyPolicy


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
    policies = {"policy": policy, **judged_baseline(baseline)}
    trial = Trial(policies, log, "stabilized", None, allow_overlap=True, costs=costs)
    evaluation = Evaluation(trial.log, trial.contrasts(["policy"], baseline), trial.settings).read()
    lead = trial.reported(evaluation.estimates(alpha)[0], "policy")
    precision, level = evaluation.reward.precisions[0], lead.baseline_value or 0.0
    if precision is None or not lead.valid:
        raise ValueError(
            " ".join(["this log cannot say how many rounds are needed.", *lead.warnings])
        )
    if in_percent and not level:
        raise ValueError("the baseline earns 0, so give the lift as an amount, and not in percent")
    found = precision.plan(size * abs(level) / 100 if in_percent else size, level, alpha, power)
    return found._replace(warnings=tuple(map(str, trial.audit.findings)))


def _as_lift(lift: float | str) -> tuple[float, bool]:
    if not isinstance(lift, str):
        return real_number("lift", lift, 0, strict=True), False
    if not (found := re.fullmatch(r"\s*\+?(\d*\.?\d+(?:[eE][-+]?\d+)?)\s*(%?)\s*", lift)):
        raise ValueError(f"lift must be a share such as 5%, or an amount above 0, not {lift!r}")
    return real_number("lift", float(found[1]), 0, strict=True), bool(found[2])
