"""The anytime interval as it stood after each round."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from reweigh._core.log import BanditLog
from reweigh._core.overlap import overlap_warnings
from reweigh._support.validation import whole_number
from reweigh.evaluation.intervals._compare import meet_baseline
from reweigh.evaluation.intervals._pass import Pass, Question, as_alpha
from reweigh.evaluation.intervals._plays import player
from reweigh.evaluation.intervals._sequence import ROUNDS, Sequence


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
    policy: Any,
    log: BanditLog,
    *,
    reward_range: tuple[float, float],
    baseline: Any = None,
    alpha: float = 0.05,
    every: int = 1,
    allow_overlap: bool = False,
) -> ConfidencePath:
    """What method "anytime" gives after each `every` rounds, and at the log's end.

    With a `baseline`, as in `compare`, the path is that of the difference. Where a batch shares a
    coin, points come only at the ends of batches. If rewards drift, each interval is about the
    mean value over the rounds so far.
    """
    alpha, every = as_alpha(alpha), whole_number("every", every, 1)
    question = Question(player(policy, log))
    if baseline is not None:
        question = Question(question.policy, *meet_baseline(baseline, log))
    leaks = overlap_warnings(policy, log, allow_overlap)
    leaks += overlap_warnings(baseline, log, allow_overlap, "baseline")
    running = Pass(log, [question], "anytime", reward_range)
    (sequence,) = running.tallies
    assert isinstance(sequence, Sequence)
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
    warnings = leaks + running.estimates(alpha)[0].warnings
    return ConfidencePath(rounds.astype(np.int64), value, lower, upper, alpha, warnings)
