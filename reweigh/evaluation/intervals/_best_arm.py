"""Which single action is best, by intervals that may be watched as the log grows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from reweigh._support.labels import Label
from reweigh._support.validation import real_number, whole_number
from reweigh.callbacks import Callback
from reweigh.data.log import BanditLog, by_label, header_of, require_log
from reweigh.evaluation.estimators._methods import EXACT_ANYTIME, METHODS
from reweigh.evaluation.estimators._survey import as_range
from reweigh.evaluation.intervals._estimate import Estimate, as_alpha
from reweigh.evaluation.intervals._evaluation import Evaluation
from reweigh.evaluation.intervals._measure import Contrast, Settings
from reweigh.evaluation.intervals._trial import Trial
from reweigh.evaluation.weights._importance import weigh_arm

_MAX_ARMS = 1000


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
    trial = Trial({}, by_label(log), "anytime", reward_range)
    log, in_order = trial.log, trial.audit.in_time_order
    running = watch._start(log, in_order, steady=in_order and not trial.audit.drifts).read()
    estimates = [trial.reported(each, "policy") for each in watch._estimates(running)]
    return watch._judge(estimates, log.action_labels)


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
        self._running: Evaluation | None = None

    def on_start(self, stage: str, total: int | None, config: Mapping[str, object]) -> None:
        if stage == "collect":
            self.result = self._running = None

    def on_rounds(self, block: BanditLog) -> bool:
        self._running = self._running or self._start(block)
        for part in block.blocks():
            self._running.add(part)
        self.result = self._judge(self._estimates(self._running), block.action_labels)
        return self.result.best is not None

    def _start(self, log: BanditLog, in_order: bool = True, steady: bool = True) -> Evaluation:
        if require_log(log).n_actions > _MAX_ARMS:
            raise ValueError(f"best_arm takes at most {_MAX_ARMS:,} arms, not {log.n_actions:,}")
        arms = [Contrast(partial(weigh_arm, arm)) for arm in range(log.n_actions)]
        # Without features, whose scaling would depend on when the first look came.
        is_exact = self.reward_range and header_of(log).roles.unit is None
        method = EXACT_ANYTIME if is_exact else METHODS["anytime"]
        settings = Settings(method, self.reward_range, None, None, in_order)
        settings = settings if steady else settings._replace(steady=())
        return Evaluation(log, arms, settings._replace(growing=True))

    def _estimates(self, running: Evaluation) -> list[Estimate]:
        return running.estimates(self.alpha / len(running.reward.tallies))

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
