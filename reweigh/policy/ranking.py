"""From how much each action is liked to a list of them: the best first, or one for each slot."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from reweigh._support.labels import label_text, listed, name_key
from reweigh._support.validation import refuse_rows
from reweigh.data.candidates import label_places
from reweigh.data.columns import Columns, Contexts, as_contexts

# How much each action is liked, with -inf for "never", and the expected rewards if any are known.
Judged = tuple[np.ndarray, np.ndarray | None]


class Ranking(NamedTuple):
    places: np.ndarray  # (n, count), with -1 where no action is left
    values: np.ndarray
    fills_slots: bool

    def led_by(self, first: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The places and the values, with the action that was drawn moved to the front."""
        places = self.places.copy()
        places[(places != first[:, None]).all(axis=1), -1] = -2  # it makes room
        leads = (places == first[:, None]) | (places == -2)
        order = np.argsort(~leads, axis=1, kind="stable")[:, :count]
        places, values = (np.take_along_axis(m, order, axis=1) for m in (places, self.values))
        places[:, 0] = first
        missing = [(0, 0), (0, count - order.shape[1])]
        return np.pad(places, missing, constant_values=-1), np.pad(
            values, missing, constant_values=np.nan
        )


@dataclass(frozen=True)
class Slots:
    """The feature that says where an action is shown, and its values in order."""

    name: str
    levels: tuple[str, ...]

    def filled(self, contexts: Contexts) -> Contexts:
        """Named contexts that do not say are about the first slot."""
        table = as_contexts(contexts)
        if not isinstance(table, Columns) or name_key(self.name) in map(name_key, table.names):
            return table
        matrix = np.column_stack([table.matrix, np.zeros(len(table))])
        return Columns(
            matrix, [*table.names, self.name], table.categories | {self.name: self.levels}
        )

    def of(self, columns: Columns) -> np.ndarray:
        """Each row's slot, from 0."""
        codes, inverse = np.unique(
            columns.matrix[:, columns.names.index(self.name)], return_inverse=True
        )
        texts = columns.categories.get(self.name)
        said = [code if texts is None or code != code else texts[int(code)] for code in codes]
        slots = label_places(said, self.levels)[inverse]
        refuse_rows(
            slots < 0,
            lambda row: (
                f"{self.name!r} is {label_text(said[inverse[row]])}, but the policy fills the "
                f"slots {listed(self.levels, 10)}"
            ),
        )
        return slots

    def moved(self, columns: Columns, slot: int) -> Columns:
        matrix = columns.matrix.copy()
        matrix[:, columns.names.index(self.name)] = slot
        return Columns(matrix, columns.names, columns.categories | {self.name: self.levels})


def best_first(liked: np.ndarray, count: int) -> np.ndarray:
    """The places of each row's best, with ties to the lowest, and -1 once only -inf is left."""
    if count == 1:
        order = liked.argmax(axis=1)[:, None]
    else:
        order = np.argsort(-liked, axis=1, kind="stable")[:, :count]
    order = np.where(np.take_along_axis(liked, order, axis=1) > -np.inf, order, -1)
    return np.pad(order, [(0, 0), (0, count - order.shape[1])], constant_values=-1)


def rank(
    judge: Callable[[Columns], Judged],
    columns: Columns,
    allowed: np.ndarray,
    slots: Slots | None,
    count: int,
) -> Ranking:
    """With slots, a list of one holds the row's own slot, and a longer one starts at the first."""
    views = (
        [columns] if slots is None else [slots.moved(columns, s) for s in range(len(slots.levels))]
    )
    each, paid = zip(*map(judge, views), strict=True)
    liked = np.where(allowed, each, -np.inf)
    rows = np.arange(len(columns))[:, None]
    if slots is None:
        places, shown_in = best_first(liked[0], count), np.zeros((1, 1), dtype=int)
    elif count == 1:
        shown_in = slots.of(columns)[:, None]
        places = _slate(liked)[rows, shown_in]
        # With fewer actions than slots a page has gaps, but a row that is asked about needs one.
        places = np.where(places < 0, best_first(liked[shown_in[:, 0], rows[:, 0]], 1), places)
    else:
        slate, spare = _slate(liked), liked[-1].copy()
        spare[np.nonzero(slate >= 0)[0], slate[slate >= 0]] = -np.inf
        places = np.hstack([slate, best_first(spare, count)])[:, :count]
        shown_in = np.arange(count).clip(max=len(views) - 1)[None]
    values = np.nan if paid[0] is None else np.array(paid)[shown_in, rows, places]
    return Ranking(places, np.where(places < 0, np.nan, values), slots is not None)


def _slate(liked: np.ndarray) -> np.ndarray:
    """An action for each slot, and none twice. `liked` has shape (slots, rows, actions).

    The pair that gains most over its slot's worst is settled first. If slots differ only in how
    much attention they get, that gives the best page.
    """
    n_slots, n_rows, n_actions = liked.shape
    playable = liked > -np.inf
    gains = liked - np.where(playable, liked, np.finfo(float).max).min(axis=2, keepdims=True)
    gains[np.arange(n_slots)[:, None] >= playable[0].sum(axis=1)] = -np.inf  # the first come first
    gains = np.ascontiguousarray(gains.swapaxes(0, 1))
    slate, rows = np.full((n_rows, n_slots), -1), np.arange(n_rows)
    for _ in range(n_slots):
        slot, action = np.divmod(
            gains.reshape(n_rows, n_slots * n_actions).argmax(axis=1), n_actions
        )
        open_rows = rows[gains[rows, slot, action] > -np.inf]
        slate[open_rows, slot[open_rows]] = action[open_rows]
        gains[rows, slot] = gains[rows, :, action] = -np.inf
    return slate
