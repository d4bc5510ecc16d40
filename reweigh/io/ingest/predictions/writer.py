"""A policy's choices as CSV."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from reweigh._support.labels import Label, label_text
from reweigh._support.sampling import spawn_streams
from reweigh._support.validation import rows_from
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Columns
from reweigh.policy.policy import as_top, pick
from reweigh.protocols import PolicyLike

_MOST_PROBABILITIES = 5000
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_CELLS_AT_ONCE = 2_000_000


class PredictionWriter:
    def __init__(
        self,
        policy: PolicyLike,
        probabilities: bool,
        seed: int | None,
        top: int,
        values: bool,
        verbatim: bool,
    ) -> None:
        """Labels and ids are made safe for a spreadsheet, unless a program wants them verbatim."""
        self.text = io.StringIO()
        # The csv module quotes a carriage return only if it is part of the line's end.
        self._writer = csv.writer(self.text, lineterminator="\r\n" if verbatim else "\n")
        self._spell: Callable[[Label], str] = str if verbatim else _inert
        self._policy, self._top = policy, as_top(top)
        self._with_probabilities, self._with_values, self._has_values = probabilities, values, False
        self._labels = getattr(policy, "action_labels", None)
        self._rng = None if seed is None else spawn_streams(seed)[1]

    def add(
        self,
        contexts: Columns,
        allowed: Mapping[int, np.ndarray],
        offers: Candidates | None,
        keys: Mapping[str, np.ndarray],
    ) -> None:
        """`allowed` has a column for some of the policy's actions. `keys` are written last."""
        if self._labels is None and offers is None:
            self._labels = range(np.shape(self._policy.probabilities(contexts[:1]))[1])
        labels = offers.catalogue.labels if offers else self._labels or ()
        listed = labels if self._with_probabilities else ()
        if len(listed) > _MOST_PROBABILITIES and offers:
            raise ValueError(
                f"{len(listed):,} actions are too many for a column of probabilities each"
            )
        if not self.text.tell():
            ranks = ["", *(f"_{rank}" for rank in range(2, self._top + 1))]
            names = [
                f"{kind}{rank}"
                for kind in ["action", "value"][: 1 + self._with_values]
                for rank in ranks
            ]
            self._writer.writerow(
                [*names, *(f"prob_{label_text(a)}" for a in listed), *map(self._spell, keys)]
            )
        step = max(
            _CELLS_AT_ONCE // max(offers.shape[1] if offers else len(labels), len(listed)), 1
        )
        for start in range(0, len(contexts), step):
            rows = slice(start, start + step)
            own, mask = offers and offers.take(rows), None
            if allowed:
                mask = np.ones((len(contexts[rows]), len(self._labels or ()) + 1), dtype=bool)
                mask[:, [*allowed]] = np.column_stack([each[rows] for each in allowed.values()])
                mask = (
                    np.take_along_axis(mask, own.columns_in(self._labels or ()), 1)
                    if own
                    else mask[:, :-1]
                )
            with rows_from(start):
                picks = pick(
                    self._policy, contexts[rows], mask, own, self._rng, self._top, self._with_values
                )
            parts = [_texts(picks.actions, self._spell)]
            if self._with_values:
                self._has_values |= bool(np.isfinite(picks.values).any())
                parts.append(np.where(np.isnan(picks.values), np.array(None), picks.values))
            if listed:
                parts.append(own.by_label(picks.probabilities) if own else picks.probabilities)
            parts += [_texts(column[rows, None], self._spell) for column in keys.values()]
            self._writer.writerows(np.hstack(parts, dtype=object).tolist())

    def warnings(self) -> list[str]:
        note = "The values are empty: only a policy of the learner 'auto' holds expected rewards."
        return [note] * (self._with_values and not self._has_values)


def _texts(labels: np.ndarray, spell: Callable[[Label], str]) -> np.ndarray:
    cells: Sequence[Label | None] = labels.ravel().tolist()
    texts = {cell: None if cell is None else spell(cell) for cell in set(cells)}
    return np.array([texts[cell] for cell in cells], dtype=object).reshape(labels.shape)


def _inert(label: Label) -> str:
    """The label, behind an apostrophe if a spreadsheet would run it as a formula."""
    text = str(label).replace("\r", "\n")
    runs = text.lstrip().startswith(("=", "+", "-", "@", "＝", "＋", "－", "＠")) or text[:1] in (
        "\t",
        "\n",
    )
    return f"'{text}" if runs and not _NUMBER.fullmatch(text) else text
