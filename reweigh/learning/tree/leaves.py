"""What a leaf can be told to do, and what each such choice earns on each row.

A leaf ranks the actions and plays the first that is allowed. Under masks the search therefore
chooses among rankings, each scored by the action that it would really play.
"""

from typing import NamedTuple

import numpy as np

from reweigh._support.validation import require_cells
from reweigh.learning.inputs import overall_ranking

_MAX_RANKINGS = 32  # or twice the actions, if that is more


class LeafChoices(NamedTuple):
    scores: np.ndarray  # (n, choices)
    rankings: np.ndarray | None  # (choices, K); None without masks, where a choice is an action
    free_places: int | None  # how much of its ranking a leaf chooses; None if all that matters

    def best_ranking(self, costs: np.ndarray) -> np.ndarray:
        """The ranking for a leaf, given what each choice costs on its rows."""
        if self.rankings is None:
            return np.argsort(costs, kind="stable")
        return self.rankings[costs.argmin()]


def leaf_choices(scores: np.ndarray, allowed: np.ndarray | None) -> LeafChoices:
    """Every ranking that the masks tell apart or, where those are too many, every opening.

    There are up to K! rankings, and to find the best for even one leaf is NP-hard. So past a
    limit a leaf chooses its first places only, and all leaves share one order for the rest.
    """
    if allowed is None:
        return LeafChoices(scores, None, None)
    shared = overall_ranking(scores, allowed).tolist()
    openings, free_places = _openings(allowed, shared)
    require_cells(len(scores), len(openings), "the scores of a leaf's rankings", "Use fewer rows.")
    rankings = np.array([head + [a for a in shared if a not in head] for head in openings])
    rows = np.arange(len(scores))
    earned = [scores[rows, ranking[allowed[:, ranking].argmax(axis=1)]] for ranking in rankings]
    return LeafChoices(np.column_stack(earned), rankings, free_places)


def _openings(allowed: np.ndarray, actions: list[int]) -> tuple[list[list[int]], int | None]:
    limit = max(_MAX_RANKINGS, 2 * len(actions))
    openings: list[list[int]] = [[]]
    for places in range(len(actions)):
        longer = []
        for head in openings:
            # What follows matters only to rows that are still unserved, and have a choice.
            open_rows = allowed[~allowed[:, head].any(axis=1)]
            matters = open_rows[open_rows.sum(axis=1) > 1].any(axis=0)
            longer += [[*head, action] for action in actions if matters[action]] or [head]
            if len(longer) > limit:
                return openings, places
        if longer == openings:
            break
        openings = longer
    return openings, None
