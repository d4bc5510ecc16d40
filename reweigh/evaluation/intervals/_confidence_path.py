"""The anytime interval as it stood after each round."""

from dataclasses import dataclass

import numpy as np

from reweigh._core.log import BanditLog
from reweigh._core.protocols import AnyPolicy
from reweigh._support.validation import whole_number
from reweigh.evaluation.estimators._confidence_sequence import ROUNDS, ConfidenceSequence
from reweigh.evaluation.intervals._estimate import as_alpha
from reweigh.evaluation.intervals._evaluation import Evaluation
from reweigh.evaluation.intervals._trial import Trial, judged_baseline
from reweigh.evaluation.scores._costs import Costs


@dataclass(frozen=True, eq=False)
class ConfidencePath:
    """With probability 1 - `alpha`, every one of these intervals holds the truth."""

    rounds: np.ndarray  # how many of the log's rounds each point has seen
    value: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    alpha: float
    warnings: tuple[str, ...]


def confidence_path(
    policy: AnyPolicy,
    log: BanditLog,
    *,
    reward_range: tuple[float, float],
    baseline: AnyPolicy | None = None,
    alpha: float = 0.05,
    every: int = 1,
    allow_overlap: bool = False,
    costs: Costs | None = None,
) -> ConfidencePath:
    """Follow the interval of method "anytime" through a log.

    If rewards drift, each interval is about the mean value over the rounds so far.

    Args:
        policy: As for `evaluate`.
        log: The rounds, in time order.
        reward_range: The lowest and the highest reward that can be.
        baseline: As for `compare`. With one, the path is that of the difference.
        alpha: The chance that any interval on the path misses the truth.
        every: The rounds between points. Where a batch shares a coin, points come only at the
            ends of batches.
        allow_overlap: As for `evaluate`.
        costs: As for `evaluate`.

    Returns:
        The arrays `rounds`, `value`, `lower` and `upper`, with `alpha` and `warnings`.
    """
    alpha, every = as_alpha(alpha), whole_number("every", every, 1)
    policies = {"policy": policy, **judged_baseline(baseline)}
    trial = Trial(policies, log, "anytime", reward_range, allow_overlap, costs)
    log = trial.log
    running = Evaluation(log, trial.contrasts(["policy"], baseline), trial.settings)
    (sequence,) = running.reward.tallies
    assert isinstance(sequence, ConfidenceSequence)
    points, passed = [], 0.0

    def keep(sums: np.ndarray) -> None:
        points.append(np.vstack([sums[ROUNDS], sequence.bounds(sums, alpha)]))

    for block in log.blocks():
        running.add(block)
        seen = sequence.steps[ROUNDS]
        marks = np.append(passed, seen // every)
        keep(sequence.steps[:, (np.diff(marks) > 0) & (seen < len(log))])
        passed = marks[-1]
    keep(sequence.latest())
    rounds, value, lower, upper = np.hstack(points)
    warnings = trial.reported(running.estimates(alpha)[0], "policy").warnings
    return ConfidencePath(rounds.astype(np.int64), value, lower, upper, alpha, warnings)
