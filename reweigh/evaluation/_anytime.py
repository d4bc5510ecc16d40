"""Intervals that may be watched as a log grows: their path, and the search for the best arm."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from reweigh._support.labels import Label
from reweigh._support.validation import real_number, whole_number
from reweigh.callbacks import Callback
from reweigh.data.log import BanditLog, require_log
from reweigh.data.places import by_label
from reweigh.evaluation._costs import Costs
from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation._estimation import Contrast, Estimation
from reweigh.evaluation._evaluation import Evaluation
from reweigh.evaluation._judging import Judging, as_alpha, as_range
from reweigh.evaluation._predictor import RewardPredictor
from reweigh.evaluation._weights import weigh_arm
from reweigh.evaluation.estimators._confidence_sequence import ROUNDS, ConfidenceSequence
from reweigh.evaluation.estimators._methods import METHODS
from reweigh.protocols import AnyPolicy

_MOST_POINTS, _MAX_ARMS = 200, 1000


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
    judging = Judging(alpha, baseline, None, (), "anytime", reward_range, allow_overlap, costs)
    evaluation = Evaluation({"policy": policy}, log, judging)
    log, running = evaluation.log, evaluation.estimation()
    tally = running.by_contrast[0][0].own
    if isinstance(tally, ConfidenceSequence):
        points = _exact_points(running, tally, log, alpha, every)
    else:
        points = _approximate_points(running, log, alpha, every)
    rounds, value, lower, upper = np.hstack(points)
    warnings = evaluation.reported(running.result(alpha)[0], "policy").warnings
    return ConfidencePath(rounds.astype(np.int64), value, lower, upper, alpha, warnings)


def _approximate_points(
    running: Estimation, log: BanditLog, alpha: float, every: int
) -> list[np.ndarray]:
    points, step = [], every * -(-len(log) // (every * _MOST_POINTS))
    for start in range(0, len(log), step):
        for block in log[start : start + step].blocks():
            running.add(block)
        (each,) = running.result(alpha)
        points.append(np.array([[each.rounds], [each.value], [each.lower], [each.upper]]))
    return points


def _exact_points(
    running: Estimation, sequence: ConfidenceSequence, log: BanditLog, alpha: float, every: int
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


@dataclass(frozen=True)
class BestArm:
    estimates: Mapping[Label, Estimate]
    """Each arm's mean reward over all contexts. The intervals hold at once, at every look."""
    contenders: tuple[Label, ...]
    """The arms that can still be best."""
    best: Label | None
    """The arm shown to be best, or within the tolerance of it; None while there is none."""

    def to_dict(self) -> dict[str, object]:
        """Give the result as data.

        Returns:
            Plain JSON values: `best`, `contenders`, and each of the `arms` with its estimate.
        """
        arms = [{"action": arm, **each.to_dict()} for arm, each in self.estimates.items()]
        return {"best": self.best, "contenders": list(self.contenders), "arms": arms}

    def __str__(self) -> str:
        if self.best is None:
            opening = f"No arm is shown to be best yet; {list(self.contenders)} still can be."
        elif len(self.contenders) == 1:
            opening = f"Arm {self.best!r} is the best."
        else:
            opening = f"Arm {self.best!r} is within the tolerance of the best."
        arms = self.estimates.items()
        warnings = dict.fromkeys(warning for _, each in arms for warning in each.warnings)
        return "\n".join(
            [
                opening,
                *(f"  {arm!r}: {e._number(e.value)} ({e._interval()})" for arm, e in arms),
                *(f"Warning: {warning}" for warning in warnings),
            ]
        )


def best_arm(
    log: BanditLog,
    *,
    alpha: float = 0.05,
    reward_range: tuple[float, float] | None = None,
    tolerance: float = 0.0,
) -> BestArm:
    """Find the single action with the highest mean reward, by intervals that may be watched.

    However often this is called on a growing log, the chance that it ever names an arm more than
    `tolerance` below the best is at most `alpha`.

    Args:
        log: The rounds so far, with at most 1,000 actions.
        alpha: That chance.
        reward_range: With it, the guarantee is exact. Without, it is approximate, and the
            intervals are narrower if rewards are rare: see the method "anytime".
        tolerance: How far below the best an arm may be. Tied arms need more than 0.

    Returns:
        The `estimates` of all arms, the `contenders` that can still be best, and the `best` one
        or None.
    """
    watch = BestArmStop(alpha=alpha, reward_range=reward_range, tolerance=tolerance)
    judging = Judging(baseline=None, method="anytime", reward_range=reward_range)
    evaluation = Evaluation({}, by_label(log), judging)
    log, in_order = evaluation.log, evaluation.audit.in_time_order
    running = watch._start(log, in_order, steady=in_order and not evaluation.audit.drifts)
    found = running.read().result(watch.alpha / log.n_actions)
    return watch._judge([evaluation.reported(each, "policy") for each in found], log.action_labels)


class BestArmStop(Callback):
    """Stops `collect` once `best_arm` would name an arm, looking after each `every` rounds.

    The error rate is `best_arm`'s, whatever `every` is.

    Args:
        alpha: As for `best_arm`.
        reward_range: As for `best_arm`.
        tolerance: As for `best_arm`.
        every: The rounds between looks.

    Attributes:
        result: What `best_arm` gave at the latest look.
    """

    def __init__(
        self,
        *,
        alpha: float = 0.05,
        reward_range: tuple[float, float] | None = None,
        tolerance: float = 0.0,
        every: int = 100,
    ) -> None:
        self.alpha = as_alpha(alpha)
        self.reward_range = as_range(reward_range)
        self.tolerance = real_number("tolerance", tolerance, 0)
        self.every = whole_number("every", every, 1)
        self.result: BestArm | None = None
        self._running: Estimation | None = None

    def on_start(self, stage: str, total: int | None, config: Mapping[str, object]) -> None:
        if stage == "collect":
            self.result = self._running = None

    def on_rounds(self, block: BanditLog) -> bool:
        self._running = self._running or self._start(block)
        for part in block.blocks():
            self._running.add(part)
        found = self._running.result(self.alpha / block.n_actions)
        self.result = self._judge(found, block.action_labels)
        return self.result.best is not None

    def _start(self, log: BanditLog, in_order: bool = True, steady: bool = True) -> Estimation:
        if require_log(log).n_actions > _MAX_ARMS:
            raise ValueError(f"best_arm takes at most {_MAX_ARMS:,} arms, not {log.n_actions:,}")
        arms = [Contrast(partial(weigh_arm, arm)) for arm in range(log.n_actions)]
        # Without features, whose scaling would depend on when the first look came.
        predictor = RewardPredictor(log, in_time_order=in_order, growing=True)
        return Estimation(
            log,
            arms,
            METHODS["anytime"],
            self.reward_range,
            predictor,
            ["nothing"] if steady else [],
        )

    def _judge(self, found: list[Estimate], labels: tuple[Label, ...]) -> BestArm:
        estimates = {
            label: replace(
                each,
                alpha=self.alpha,
                simultaneous=len(labels),
                warnings=tuple(w.replace("The policy", f"Arm {label}") for w in each.warnings),
            )
            for label, each in zip(labels, found, strict=True)
        }
        leader = max(labels, key=lambda label: estimates[label].lower)
        bar = estimates[leader].lower
        contenders = tuple(label for label in labels if estimates[label].upper >= bar)
        rival = max((e.upper for arm, e in estimates.items() if arm != leader), default=None)
        decided = found[0].valid and (rival is None or rival - self.tolerance < bar)
        return BestArm(estimates, contenders, leader if decided else None)
