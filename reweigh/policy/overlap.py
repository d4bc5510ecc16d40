"""The refusal to judge a policy on what it has learned from."""

from collections.abc import Sequence

import numpy as np

from reweigh.data.lineage import first_unseen_row, known_units, learned_from, shares_draws
from reweigh.data.log import BanditLog, each_block, header_of
from reweigh.data.views import Marker
from reweigh.policy.adapt import as_policy
from reweigh.protocols import AnyPolicy


class OverlapError(ValueError):
    """A policy was to be scored on rounds that it learned from, or on earlier ones.

    `first_fresh` is the first row of the given log from which scoring is honest.
    """

    def __init__(self, reason: str, first_fresh: int = 0, rows: int = 0) -> None:
        self.reason, self.first_fresh, self.rows = reason, first_fresh, rows
        remedy = f"log[{first_fresh}:]" if first_fresh < rows else "a later log"
        super().__init__(f"{reason} Use {remedy}, or insist with allow_overlap=True.")

    def __reduce__(self) -> tuple[type, tuple[str, int, int]]:
        return type(self), (self.reason, self.first_fresh, self.rows)


def first_fresh_row(policy: AnyPolicy, log: BanditLog) -> int:
    """From which row `log` is new to `policy`."""
    return max((first_unseen_row(each, log) for each in learned_from(as_policy(policy))), default=0)


def overlap_warnings(
    policy: AnyPolicy, log: BanditLog, allow_overlap: bool, subject: str = "policy"
) -> tuple[str, ...]:
    """Refuse a policy that has seen the log or, if the user insists, say what that costs."""
    if fresh := first_fresh_row(policy, log):
        reason = (
            f"The {subject} learned from these rounds, or from later ones of the same run: the "
            f"first {fresh:,} of the {len(log):,} rows overlap its training, and would flatter it."
        )
        if not allow_overlap:
            raise OverlapError(reason, fresh, len(log))
        return (f"{reason} The interval does not hold.",)
    if not any(shares_draws(each, log) for each in learned_from(as_policy(policy))):
        return ()
    return (
        "Do not trust this estimate: the log was collected with the same env and seed as the "
        f"{subject}'s training log, so it repeats those contexts and that noise. Use another seed.",
    )


def fresh_units(
    policies: Sequence[AnyPolicy], log: BanditLog, allow_overlap: bool
) -> tuple[Marker | None, list[str]]:
    """Which rounds to judge on, unless all, as no unit may have been learned from, and why."""
    lineages = [each for policy in policies for each in learned_from(policy) if len(each.units)]

    def is_fresh(block: BanditLog) -> np.ndarray:
        return ~np.any([known_units(each, block) for each in lineages], axis=0)

    if not lineages or header_of(log).roles.unit is None:
        return None, []
    if not (known := len(log) - sum(each_block(log, lambda block: int(is_fresh(block).sum())))):
        return None, []
    count = "All" if known == len(log) else f"{known:,}"
    reason = f"{count} of the {len(log):,} rounds are about units that were learned from"
    if allow_overlap:
        return None, [f"{reason}. The interval does not hold."]
    if known == len(log):
        raise OverlapError(
            f"{reason}, which would flatter the policy. "
            "`reweigh learn` and `split_log` keep each unit on one side."
        )
    return is_fresh, [f"{reason}, and are left out. The estimate is about the other units."]
