"""What actions cost, and a log whose rewards are net of that."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.labels import Label, label_text, matched
from reweigh._support.validation import as_floats
from reweigh.data.log import BanditLog, changed_log, header_of
from reweigh.data.rounds import Header, Rounds, played_actions
from reweigh.policy.learned import LearnedPolicy

Costs: TypeAlias = Mapping[Label, float] | ArrayLike


def as_costs(costs: Costs | None, log: BanditLog) -> np.ndarray:
    """A number for each of the log's actions. One that a dict leaves out costs nothing."""
    if costs is None:
        return np.zeros(len(header_of(log).true_labels))
    if isinstance(costs, Mapping):
        costs = by_action("costs name", costs, log, 0.0)
    vector = as_floats("costs", costs)
    if vector.shape != (len(header_of(log).true_labels),) or not np.isfinite(vector).all():
        raise ValueError(
            f"costs must be {len(header_of(log).true_labels)} finite numbers, one for each action"
        )
    return vector


def by_action(
    what: str, given: Mapping[Label, float], log: BanditLog, default: float
) -> list[float]:
    """A dict's entries in the order of the log's actions."""
    places = matched(map(label_text, given), [*map(label_text, header_of(log).true_labels)])
    entries = [default] * len(header_of(log).true_labels)
    for label, entry in given.items():
        if label_text(label) not in places:
            raise ValueError(
                f"{what} the action {label_text(label)!r}, but the log's actions are "
                f"{list(header_of(log).true_labels[:10])}"
            )
        entries[places[label_text(label)]] = entry
    return entries


def costs_by_label(costs: np.ndarray, log: BanditLog) -> dict[Label, float]:
    return {
        header_of(log).true_labels[action]: float(costs[action]) for action in np.flatnonzero(costs)
    }


def learned_costs(policies: Sequence[object], log: BanditLog) -> np.ndarray:
    """The costs that any of these policies was learned with, on which they must agree."""
    stated = [each.costs for each in policies if isinstance(each, LearnedPolicy) and each.costs]
    by_text = [{label_text(label): cost for label, cost in each.items()} for each in stated]
    vectors = {
        tuple(each.get(label_text(a), 0.0) for a in header_of(log).true_labels) for each in by_text
    }
    if len(vectors) > 1:
        raise ValueError(
            f"the policies were learned with different costs, {' and '.join(map(str, stated))}. "
            "Say which to judge them by, with costs= or --action-costs"
        )
    return as_costs(vectors.pop() if vectors else None, log)


def net_of_costs(log: BanditLog, costs: np.ndarray) -> BanditLog:
    return (
        changed_log(log, header_of(log), partial(_less, costs, header_of(log)))
        if costs.any()
        else log
    )


def _less(costs: np.ndarray, header: Header, rounds: Rounds) -> Rounds:
    return rounds._replace(
        rewards=rounds.rewards - costs[played_actions(header, rounds)], regrets=None
    )
