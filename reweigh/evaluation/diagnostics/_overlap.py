"""What is asked of estimated propensities: overlap, balance, and a fit to what was played.

They cannot be tested for truth, as logged ones are. A hidden cause leaves no trace here.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import chdtrc

from reweigh._support.labels import listed
from reweigh.data.log import BanditLog
from reweigh.data.units import centred
from reweigh.evaluation.diagnostics._diagnosis import (
    ActionOverlap,
    Balance,
    Finding,
    actions_named,
)
from reweigh.evaluation.diagnostics._sampling import Sample
from reweigh.policy.support import supported

_A_RULE = 0.5  # if fewer rounds seem to have had a choice, they may be only a rule's blurred edge
_WORTH_SAYING, _HINT = 0.01, 0.05


class OverlapTally:
    """For each action, the rounds that allowed it and those in which it has support."""

    def __init__(self, log: BanditLog) -> None:
        self._labels = log.action_labels
        self._counts = np.zeros((3, log.n_actions), dtype=np.int64)  # played, allowed, supported
        self._offers = self._choices = 0

    def add(self, block: BanditLog) -> None:
        known = supported(block)
        allowed = np.ones(known.shape, dtype=bool) if block.masks is None else block.masks
        plays = np.bincount(block.actions, minlength=block.n_actions)
        self._counts += plays, allowed.sum(axis=0), known.sum(axis=0)
        self._offers += int((allowed.sum(axis=1) > 1).sum())
        self._choices += int((known.sum(axis=1) > 1).sum())

    def merge(self, later: "OverlapTally") -> None:
        self._counts += later._counts
        self._offers += later._offers
        self._choices += later._choices

    def result(self) -> tuple[ActionOverlap, ...]:
        return tuple(
            ActionOverlap(label, plays, known / max(allowed, 1))
            for label, plays, allowed, known in zip(
                self._labels, *self._counts.tolist(), strict=True
            )
        )

    def findings(self) -> Iterator[Finding]:
        share = self._choices / max(self._offers, 1)
        short = tuple(a.action for a in self.result() if a.supported < 1 - _WORTH_SAYING)
        if share < _A_RULE:
            yield Finding(
                "no_overlap",
                f"The features all but decide the action: only {share:.1%} of the rounds seem to "
                "have had a chance of another. So its effect cannot be told from theirs.",
                "If a feature was recorded after the action, leave it out. If rows are about the "
                "same customers, name those in --unit. If only some were ever eligible, keep only "
                "those. If a rule chose, let a share of the rounds toss a coin.",
                serious=True,
            )
        elif short:
            yield Finding(
                "no_support",
                f"In some rounds there was practically no chance of {actions_named(short)}. The "
                f"log can speak for two or more actions in {share:.1%} of the rounds.",
                "Estimates leave out the rounds in which a policy has no support, and a learned "
                "policy keeps to the actions that have it.",
            )


def balance(log: BanditLog) -> tuple[Balance, ...]:
    """For each encoded feature and the time, the largest first."""
    from reweigh.models.nuisance import confounders  # it loads numba

    names, columns, _ = confounders(log)
    spread = columns.std(axis=0)
    columns = (columns - columns.mean(axis=0)) / np.where(spread > 0, spread, np.inf)
    known = supported(log)
    played = log.actions[:, None] == np.arange(log.n_actions)
    # Each action's plays stand for the rounds in which it and another have support.
    known &= known.sum(axis=1, keepdims=True) > 1
    weights = played * known / log.propensities[:, None]
    before = _means(played[:, played.any(axis=0)], columns)
    after = _means(weights[:, (used := weights.any(axis=0))], columns)
    after -= _means(known[:, used], columns)
    found = (
        Balance(name, float(np.ptp(raw)), float(np.ptp(weighted)) if len(weighted) > 1 else None)
        for name, raw, weighted, varies in zip(names, before.T, after.T, spread > 0, strict=True)
        if name and varies
    )
    return tuple(sorted(found, key=lambda each: -each.before))


def _means(weights: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return (weights / weights.sum(axis=0)).T @ columns


def on_misfit() -> Finding:
    return Finding(
        "probability_mismatch",
        "The estimated propensities do not fit what was played.",
        "Each must be the calibrated chance of the action that was played, and not of treatment, "
        "by a model that did not see its round. --propensity estimate fits such ones.",
        serious=True,
    )


def rewards_follow_order(sample: Sample) -> bool:
    """Whether the parts of the log differ in their rewards, beyond the actions."""
    residuals, sizes = (
        centred(sample.rounds.actions, sample.rounds.rewards),
        np.bincount(sample.parts),
    )
    between = (np.bincount(sample.parts, residuals) ** 2 / np.maximum(sizes, 1)).sum()
    return bool(chdtrc(len(sizes) - 1, between / (residuals.var() or 1)) < _HINT)


def on_unnamed_time(what: str, serious: bool) -> Finding:
    return Finding(
        "unnamed_cause",
        f"The actions' shares change with {what}, beyond what the features explain.",
        "Name the action's time with --time or, if that stands for something else, add it to "
        "--features.",
        serious,
    )


def on_unnamed_columns(names: Sequence[str]) -> Finding:
    return Finding(
        "unnamed_cause",
        f"The actions and the rewards both go with {listed(names)}, which the features leave out.",
        "If that was known before the action, the estimates are biased until you add it to "
        "--features. If not, name it in --metrics or --ignore.",
    )


def on_imbalance(names: Sequence[str]) -> Finding:
    return Finding(
        "imbalance",
        f"Even after weighting, the actions differ in {listed(names)}. For that, estimates rest on "
        "the reward model alone.",
        "If the propensities were fitted elsewhere, fit a richer model, or use --propensity "
        "estimate.",
    )


def on_named_outcomes(names: Sequence[str]) -> Finding:
    return Finding(
        "reward_leak",
        f"Much of the reward is given away by {listed(names)}, as by an outcome. Adjusting for an "
        "outcome hides what the action did.",
        "Leave it out of --features. If it is the reward's earlier value, take the change as the "
        "reward. If it rules out any reward, leave out those rows.",
        serious=True,
    )
