"""One pass over a log that answers several questions, a block at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from reweigh.data.log import BanditLog
from reweigh.evaluation.diagnostics._exploration import StarvedRounds
from reweigh.evaluation.diagnostics._findings import on_weights
from reweigh.evaluation.intervals._estimate import Estimate
from reweigh.evaluation.intervals._measure import Contrast, Measure, Settings
from reweigh.evaluation.intervals._support import MissingSupport
from reweigh.evaluation.weights._tally import WeightTally


class Evaluation:
    """Give it the log's blocks in order. Estimates can be read between any two of them.

    Each policy is asked once a block, however many `metrics` are judged beside the reward.
    """

    def __init__(
        self,
        log: BanditLog,
        contrasts: Sequence[Contrast],
        settings: Settings,
        metrics: Mapping[str, Settings] | None = None,
    ) -> None:
        self._log, self._contrasts, self._starved = log, contrasts, StarvedRounds()
        self.reward = Measure(log, contrasts, settings)
        self._metrics = {
            name: Measure(log.with_reward(name), contrasts, own)
            for name, own in (metrics or {}).items()
        }
        self._supports = [
            MissingSupport(
                log,
                self.reward.survey,
                "comparison" if each.baseline else "policy",
                settings.method.grouped_by is not None,
                settings.holes,
            )
            for each in contrasts
        ]
        self._weights = {
            weigh: WeightTally() for c in contrasts for weigh in (c.policy, c.baseline) if weigh
        }

    def add(self, block: BanditLog) -> None:
        self._starved.add(block)
        counters = [self.reward.open(block)]
        counters += [each.open(block.with_reward(name)) for name, each in self._metrics.items()]
        # Baselines are few and shared. Policies may be many, so only one is held at a time.
        baselines = {each: each(block) for each in {c.baseline for c in self._contrasts} if each}
        for weigh, weights in self._weights.items():
            policy = baselines[weigh] if weigh in baselines else weigh(block)
            weights.add(block, policy.weights)
            for index, contrast in enumerate(self._contrasts):
                if contrast.policy is weigh:
                    other = baselines[contrast.baseline] if contrast.baseline else None
                    shown = [count(index, policy, other) for count in counters]
                    # Where two policies agree, nothing needs to be known.
                    self._supports[index].add(block, shown[0].difference)

    def read(self) -> "Evaluation":
        for block in self._log.blocks():
            self.add(block)
        return self

    def estimates(self, alpha: float) -> list[Estimate]:
        found = []
        for index, (contrast, support) in enumerate(
            zip(self._contrasts, self._supports, strict=True)
        ):
            weights = self._weights[contrast.policy]
            notes = [*on_weights(weights, "The policy's")]
            if contrast.baseline and contrast.against == "policy":
                notes += on_weights(self._weights[contrast.baseline], "The baseline's")
            asked = index, alpha, support, weights.ess
            estimate = self.reward.estimate(*asked)
            warnings = (*estimate.warnings, *map(str, notes), *self._on_starving())
            metrics = {name: each.estimate(*asked) for name, each in self._metrics.items()}
            warnings += tuple(
                f"For the metric {name!r}: {warning}"
                for name, each in metrics.items()
                for warning in each.warnings
                if not any(warning[:40] == other[:40] for other in estimate.warnings)
            )
            found.append(replace(estimate, warnings=warnings, metrics=metrics))
        return found

    def _on_starving(self) -> list[str]:
        return [
            "The logger seems to have no exploration floor, like plain Thompson sampling: in "
            f"{self._starved.share:.0%} of rounds some action had almost no chance. "
            "Intervals for policies that use such actions can be far too narrow, above all "
            "when only the chosen propensities are logged. Method 'anytime' with a reward_range "
            "holds regardless; for the next log, give the logger a floor."
        ] * (self._starved.share > 0.01)
