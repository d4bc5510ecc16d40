"""Whether what an item earns depends on what else is on its page."""

import math

import numpy as np

from reweigh.data.log import BanditLog, columns_of, header_of, rounds_of
from reweigh.data.rounds import played_actions
from reweigh.data.units import likeness, unit_hashes
from reweigh.data.views import sampled

_FARTHEST = 5  # slots between two that are held against each other
_HEAVIEST = 5  # times the usual weight
_ALARM = 3.7  # standard errors
_BY_PAIR = 1.5  # times that, for a statistic with a longer tail


def slots_interact(log: BanditLog) -> bool:
    """If not, a round's residual has mean 0 whatever the other slots hold.

    It is held against the other item's own worth, as when good items take clicks from the rest or
    from each other, and against each pair of items. Weights undo the logger's choice of both.
    """
    if (position := header_of(log).position) is None:
        return False
    sample = sampled(log)[0]
    slots, units = (
        columns_of(sample).matrix[:, log.feature_names.index(position)],
        unit_hashes(sample),
    )
    order = np.arange(len(sample)) if units is None else units.argsort(kind="stable")
    slots, pages = (
        slots[order].astype(int),
        _pages(slots[order], None if units is None else units[order]),
    )
    items = np.unique(
        played_actions(header_of(log), rounds_of(sample))[order], return_inverse=True
    )[1]
    weights = 1 / sample.propensities[order]
    weights = np.minimum(weights / np.median(weights), _HEAVIEST)
    rewards = sample.rewards[order] / (np.abs(sample.rewards).max() or 1)
    residuals = rewards - _means(items * (slots.max() + 1) + slots, rewards, weights)
    # From other pages, since one user's mood lifts all the slots of theirs.
    level = rewards - _means(slots, rewards, weights)
    worth = (np.bincount(items, weights * level)[items] - weights * level) / (
        np.bincount(items, weights)[items] - weights + 10
    )
    worth -= _means(slots, worth, weights)
    pairs = [
        (first, first + step)
        for step in range(1, _FARTHEST + 1)
        if len(first := np.flatnonzero(pages[step:] == pages[:-step]))
    ]
    if not pairs:
        return False
    earlier, later = map(np.concatenate, zip(*pairs, strict=True))
    own, other = np.append(earlier, later), np.append(later, earlier)
    terms = residuals[own] * weights[own] * weights[other]
    by_page = [
        np.bincount(pages[own], terms * score)
        for score in (worth[other], worth[other] * worth[own])
    ]
    if any(abs(sums.sum()) > _ALARM * math.sqrt(sums @ sums) for sums in by_page):
        return True
    cells = np.unique(items[own] * (items.max() + 1) + items[other], return_inverse=True)[1]
    return likeness(cells, terms) > _BY_PAIR * _ALARM


def _pages(slots: np.ndarray, units: np.ndarray | None) -> np.ndarray:
    """A page ends where its unit does, or where a slot comes again."""
    pages, page, filled = np.empty(len(slots), dtype=np.int64), 0, set[float]()
    opens = (
        np.zeros(len(slots), bool) if units is None else np.append(False, units[1:] != units[:-1])
    )
    for row, (slot, is_new) in enumerate(zip(slots.tolist(), opens.tolist(), strict=True)):
        if is_new or slot in filled:
            page, filled = page + 1, set()
        filled.add(slot)
        pages[row] = page
    return pages


def _means(groups: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    groups = np.unique(groups, return_inverse=True)[1]
    return (np.bincount(groups, weights * values) / np.bincount(groups, weights))[groups]
