"""The anytime interval as it stood after each round."""

from dataclasses import dataclass

import numpy as np

from reweigh._support.validation import whole_number
from reweigh.data.log import BanditLog
from reweigh.evaluation._costs import Costs
from reweigh.evaluation.estimators._confidence_sequence import ROUNDS, ConfidenceSequence
from reweigh.evaluation.intervals._estimate import as_alpha
from reweigh.evaluation.intervals._evaluation import Evaluation
from reweigh.evaluation.intervals._trial import Trial, judged_baseline
from reweigh.protocols import AnyPolicy

_MOST_POINTS = 200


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
    reward_range: tuple[float, float] | None = None,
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
        reward_range: The lowest and the highest reward that can be. Without it, or with units, the
            level is approximate, and the path has at most 200 points.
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
    (tally,) = running.reward.tallies
    if isinstance(tally, ConfidenceSequence):
        points = _exact_points(running, tally, log, alpha, every)
    else:
        points = _approximate_points(running, log, alpha, every)
    rounds, value, lower, upper = np.hstack(points)
    warnings = trial.reported(running.estimates(alpha)[0], "policy").warnings
    return ConfidencePath(rounds.astype(np.int64), value, lower, upper, alpha, warnings)


def _approximate_points(
    running: Evaluation, log: BanditLog, alpha: float, every: int
) -> list[np.ndarray]:
    points, step = [], every * -(-len(log) // (every * _MOST_POINTS))
    for start in range(0, len(log), step):
        for block in log[start : start + step].blocks():
            running.add(block)
        (each,) = running.estimates(alpha)
        points.append(np.array([[each.rounds], [each.value], [each.lower], [each.upper]]))
    return points


def _exact_points(
    running: Evaluation, sequence: ConfidenceSequence, log: BanditLog, alpha: float, every: int
) -> list[np.ndarray]:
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
    return points
