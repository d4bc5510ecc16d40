"""A policy's value, from a log."""

from reweigh.data.log import BanditLog
from reweigh.evaluation._costs import Costs
from reweigh.evaluation.estimators._protocol import Estimator
from reweigh.evaluation.intervals._estimate import Estimate
from reweigh.evaluation.intervals._judging import judge
from reweigh.evaluation.intervals._trial import Trial
from reweigh.protocols import AnyPolicy, RewardModel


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
        costs: Taken off each action's reward: a dict by label, or a number for each action. By
            default they are those that the policy was learned with, and `{}` means none.
        regressor: A scikit-learn regressor as the reward model, in place of ridge and trees.
        by: A feature or a kept column. Each of its levels gets an estimate in `segments`.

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
    trial = Trial({"policy": policy}, log, method, reward_range, allow_overlap, costs, regressor)
    return judge(trial, ["policy"], None, alpha, by)[0]
