"""A caller's loose arrays as a log's labels, columns and rounds, each checked on the way."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.labels import Label, as_labels, refuse_repeats
from reweigh._support.validation import (
    SUM_TOLERANCE,
    as_distributions,
    as_mask,
    as_vector,
    refuse_rows,
    whole_number,
)
from reweigh.data.amounts import Grid
from reweigh.data.columns import Columns, as_columns
from reweigh.data.rounds import Rounds

MAX_ACTIONS = 1_000_000


def action_count(n_actions: object) -> int:
    """A stated number of actions, checked before anything is made for each of them."""
    count = whole_number("n_actions", n_actions, 1)
    if count > MAX_ACTIONS:
        raise ValueError(f"{count:,} actions are past the limit of {MAX_ACTIONS:,}")
    return count


def given_labels(
    labels: Sequence[Label] | None,
    n_actions: int | None,
    actions: np.ndarray,
    *matrices: ArrayLike | None,
) -> tuple[Label, ...]:
    if n_actions is not None:
        whole_number("n_actions", n_actions, 1)
    if labels is not None:
        if n_actions not in (None, len(labels)):
            raise ValueError(f"n_actions is {n_actions}, but there are {len(labels)} action_labels")
        return as_labels(labels)
    if n_actions is None:
        widths = [
            np.shape(matrix)[-1] for matrix in matrices if matrix is not None and np.ndim(matrix)
        ]
        n_actions = widths[0] if widths else int(actions[np.isfinite(actions)].max(initial=0)) + 1
    if n_actions > MAX_ACTIONS:
        raise ValueError(
            f"{n_actions:,} actions are past the limit of {MAX_ACTIONS:,}. If the actions are "
            "ids, pass them as action_labels, and their indices as actions"
        )
    return tuple(range(n_actions))


def named_columns(raw: np.ndarray | Columns, feature_names: Sequence[str] | None) -> Columns:
    columns = as_columns(raw)
    if feature_names is None:
        return columns
    names = tuple(map(str, feature_names))
    if len(names) != len(columns.names):
        raise ValueError(f"{len(names)} feature_names were given for {len(columns.names)} features")
    refuse_repeats("feature name", names)
    renamed = dict(zip(columns.names, names, strict=True))
    categories = {renamed[name]: levels for name, levels in columns.categories.items()}
    return Columns(columns.matrix, names, categories)


def validated_rounds(
    contexts: np.ndarray,
    actions: ArrayLike | None,
    rewards: ArrayLike | None,
    n_actions: int,
    *,
    probabilities: ArrayLike | None = None,
    propensities: ArrayLike | None = None,
    masks: ArrayLike | None = None,
    batches: ArrayLike | None = None,
    regrets: ArrayLike | None = None,
    grid: Grid | None = None,
) -> Rounds:
    """Rounds from loose arrays, or a ValueError that names the first bad row.

    On a `grid`, the actions are amounts, and the propensities their densities.
    """
    rows, amounts, densities = len(contexts), None, None
    if grid is not None:
        amounts, densities = _amounts(grid, actions, propensities, rows)
        actions = grid.places(amounts)
        propensities = None if densities is None else densities * grid.widths[actions]
    if np.isinf(contexts).any():
        refuse_rows(
            np.isinf(contexts).any(axis=1),
            lambda row: f"context column {np.isinf(contexts[row]).argmax()} is infinite",
        )
    played = _whole_numbers("actions", actions, rows)
    refuse_rows(
        (played < 0) | (played >= n_actions),
        lambda row: f"action {played[row]} is not an index from 0 to {n_actions - 1}",
    )
    paid = as_vector("rewards", rewards, rows)
    refuse_rows(~np.isfinite(paid), lambda row: f"the reward {paid[row]} is not a finite number")
    allowed = as_mask(masks, rows, n_actions)
    if allowed is not None:
        refuse_rows(
            ~allowed[np.arange(rows), played],
            lambda row: f"action {played[row]} was played, but the mask forbids it",
        )
    if probabilities is not None:
        probabilities = as_distributions("the log", probabilities, rows, n_actions, allowed)
    chosen = _propensities(propensities, probabilities, played, 1 if grid is None else np.inf)
    if grid is not None and densities is None:
        densities = chosen / grid.widths[played]
    return Rounds(
        contexts,
        played,
        paid,
        chosen,
        _batches(batches, rows),
        probabilities,
        allowed,
        None if regrets is None else as_vector("regrets", regrets, rows),
        amounts=amounts,
        densities=densities,
    )


def _amounts(
    grid: Grid, actions: ArrayLike | None, propensities: ArrayLike | None, rows: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """And their densities, if those are given."""
    amounts = grid.checked(as_vector("actions", actions, rows))
    if propensities is None:
        return amounts, None
    densities = as_vector("propensities", propensities, rows)
    refuse_rows(
        ~((densities > 0) & np.isfinite(densities)),
        lambda row: f"the played amount's density must be finite and above 0, not {densities[row]}",
    )
    refuse_rows(grid.overfills(amounts, densities), lambda row: grid.on_overfill(densities[row]))
    return amounts, densities


def _whole_numbers(name: str, values: ArrayLike | None, rows: int) -> np.ndarray:
    numbers = as_vector(name, values, rows)
    refuse_rows(
        ~np.isfinite(numbers) | (numbers != np.floor(numbers)),
        lambda row: (
            f"{name} must be whole numbers, not {numbers[row]}"
            + ". If they are amounts, give action_range (--action-range)" * (name == "actions")
        ),
    )
    return np.asarray(values).astype(np.int64)


def _propensities(
    given: ArrayLike | None, probabilities: np.ndarray | None, actions: np.ndarray, most: float
) -> np.ndarray:
    rows = len(actions)
    chosen = None if probabilities is None else probabilities[np.arange(rows), actions]
    stated = chosen if given is None else as_vector("propensities", given, rows)
    if stated is None:
        raise ValueError(
            "a log needs `propensities` or `probabilities`: without the chance that each action "
            "had, the bandit's bias cannot be undone, and a propensity is never guessed"
        )
    refuse_rows(
        ~((stated > 0) & (stated <= most)),
        lambda row: f"the propensity of the played action must be in (0, 1], not {stated[row]}",
    )
    if chosen is None:
        return stated
    refuse_rows(
        np.abs(stated - chosen) > SUM_TOLERANCE * stated,
        lambda row: f"the propensity is {stated[row]}, but the probabilities say {chosen[row]}",
    )
    return chosen


def _batches(given: ArrayLike | None, rows: int) -> np.ndarray:
    if given is None:
        return np.arange(rows)
    batches = _whole_numbers("batches", given, rows)
    refuse_rows(
        np.diff(batches) < 0,
        lambda row: f"batch {batches[row + 1]} follows {batches[row]}, but a log is in time order",
        first_row=1,
    )
    return batches
