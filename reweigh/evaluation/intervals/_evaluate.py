"""A policy's value, from a log."""

from dataclasses import replace
from typing import Any

from reweigh._core.log import BanditLog
from reweigh._core.overlap import overlap_warnings
from reweigh.evaluation.intervals._estimate import Estimate
from reweigh.evaluation.intervals._pass import Pass, Question, as_alpha
from reweigh.evaluation.intervals._plays import player


def evaluate(
    policy: Any,
    log: BanditLog,
    *,
    method: str = "stabilized",
    alpha: float = 0.05,
    reward_range: tuple[float, float] | None = None,
    allow_overlap: bool = False,
) -> Estimate:
    """The mean reward a round that `policy` would earn, with a 1 - `alpha` interval.

    `policy` is anything with `probabilities`, an (n, K) array, or "uniform". The methods:

    - "stabilized": doubly robust, with time weights. Approximate, for one look at the log.
    - "anytime": exact however often one looks, and wider. It needs `reward_range`.
    - "ips", "snips", "dr": the textbook estimators. Their intervals run short as exploration
      decays.
    - "dm": the reward model alone. Its interval holds only if rewards are linear in the features.

    All need true propensities, and a policy chosen without sight of these rounds: one that `learn`
    fitted to them, or to later rounds of the same run, is refused unless `allow_overlap`. All but
    "anytime" also need contexts and rewards that do not drift.
    """
    alpha = as_alpha(alpha)
    question = Question(player(policy, log))
    leaks = overlap_warnings(policy, log, allow_overlap)
    (estimate,) = Pass(log, [question], method, reward_range).read(log).estimates(alpha)
    return replace(estimate, warnings=leaks + estimate.warnings)
