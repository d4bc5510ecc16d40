"""Signs that rounds are about the same customers again, in a log that names no unit."""

import math
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from reweigh._core.encoder import MAX_LEVELS
from reweigh._core.extras import key_hashes, mix
from reweigh.evaluation.diagnostics._calibration import best_log_wealth
from reweigh.evaluation.diagnostics._sampling import Sample
from reweigh.evaluation.weights._importance import inverse

_PERSON = "customer|cust|user|client|member|visitor|account|patient|player|session|device|household"
_ID_NAME = re.compile(
    rf"(?i:({_PERSON}|subscriber|person|student|shopper)[\W_]?(key|no|number|hash|code|name)?"
    r"|e-?mail|uid|uuid|.*[\W_]id|id|(user|cust|customer)id)|.*[a-z](Id|ID)"
)
_FEWEST_UNITS = 20
_RECURRING_SHARE = 0.05
_KEPT = 1.25  # the mean weight of a repeated action is 1 with fresh draws, and K without
_HEAVIEST = 30


class Recurrence(NamedTuple):
    column: str | None  # None where whole contexts recur
    keeps_action: bool


def recurrence(
    sample: Sample, kept: Collection[str], outcomes: Collection[str], alpha: float
) -> Recurrence | None:
    """Of a column that looks like an id, or else of contexts that keep their first action."""
    found = [
        Recurrence(name, _keeps_action(sample, keys, alpha)) for name, keys in _ids(sample, kept)
    ]
    if not any(each.keeps_action for each in found):
        keys = np.zeros(sample.rounds.size, dtype=np.uint64)
        for name, values in zip(sample.contexts.names, sample.contexts.matrix.T, strict=True):
            if name not in outcomes:
                keys = mix(keys + values.view(np.uint64))
        if keys.any() and _keeps_action(sample, keys, alpha):
            return Recurrence(None, True)
    return max(found, key=lambda each: each.keeps_action, default=None)


def _ids(sample: Sample, kept: Collection[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Columns of many values that recur, and that are named like ids or are no plain numbers."""
    contexts, extras = sample.contexts, sample.rounds.extras
    for name, values in [
        *zip(contexts.names, contexts.matrix.T, strict=True),
        *((name, extras[name]) for name in kept if extras[name].dtype.kind in "iO"),
    ]:
        named, is_text = _ID_NAME.fullmatch(name), name in contexts.categories
        if values.dtype == object:
            values, is_text = key_hashes(values.astype(str).astype(object)), True
        elif not (is_text or (named and not (values % 1 > 0).any())):
            continue
        present = values[values == values]
        distinct = len(np.unique(present))
        many = distinct >= _FEWEST_UNITS if named else distinct > MAX_LEVELS
        if many and distinct <= (1 - _RECURRING_SHARE) * len(present):
            yield name, values


def _keeps_action(sample: Sample, keys: np.ndarray, alpha: float) -> bool:
    """With a fresh draw, 1{the action is that of the key's last round}/g has mean at most 1."""
    if np.count_nonzero(np.diff(np.sort(keys)) == 0) < _FEWEST_UNITS:
        return False
    order = np.argsort(keys, kind="stable")
    again = keys[order][1:] == keys[order][:-1]
    if np.count_nonzero(np.diff(again, prepend=False) & again) < _FEWEST_UNITS:
        return False  # a few segments, and no customers
    repeated = np.diff(sample.rounds.actions[order]) == 0
    weights = np.minimum(inverse(sample.rounds.propensities[order][1:]), _HEAVIEST)
    gains = (repeated * weights)[again] / _KEPT - 1
    return bool(best_log_wealth(gains.sum(), gains @ gains) > -math.log(alpha))
