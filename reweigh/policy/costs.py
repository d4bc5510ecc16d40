"""Costs that differ from round to round, and so are read from a column."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np

from reweigh._support.labels import Label, shown
from reweigh._support.validation import refuse_rows, rows_named
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Columns
from reweigh.models.featurizer import Featurizer

NamedCosts: TypeAlias = Mapping[Label, float | str]
"""For each action a number, or the name of a column."""

OTHERS = "*"  # with a column, it stands for every action that is not named, new ones too


def cost_columns(costs: object) -> list[str]:
    """Those that costs name, in any form that they can be given."""
    entries = costs.values() if isinstance(costs, Mapping) else [costs]
    return list(dict.fromkeys(cost for cost in entries if isinstance(cost, str)))


class ColumnCosts:
    """Those of the `costs` that are in these columns, of the contexts or else of the candidates."""

    def __init__(self, costs: NamedCosts, columns: Collection[str]) -> None:
        self.labels, entries = tuple(costs), [*costs.values(), costs.get(OTHERS)]
        self.names = [name for name in cost_columns(costs) if name in columns]
        self.payers = {name: np.array([each == name for each in entries]) for name in self.names}

    def charged(self, name: str, offers: Candidates) -> np.ndarray:
        """The places whose cost is in that column."""
        return self.payers[name][offers.columns_in(self.labels)] & offers.mask

    def cells(self, name: str, contexts: Columns, offers: Candidates) -> np.ndarray:
        """What the column holds for each place, with NaN for a blank."""
        numbers, catalogue = Featurizer.of({name: None}), offers.catalogue
        if name in contexts.names:
            return np.broadcast_to(numbers.transform(contexts), offers.shape)
        with rows_named(catalogue.place):
            return numbers.transform(catalogue.features)[offers.rows, 0]

    def at_places(self, contexts: Columns, offers: Candidates) -> np.ndarray:
        """A blank is refused, since it is no more likely to mean 0 than any other cost."""
        costs = np.zeros(offers.shape)
        for name in self.names:
            np.copyto(costs, self.cells(name, contexts, offers), where=self.charged(name, offers))

        def problem(row: int) -> str:
            own, place = offers.take([row]), np.isnan(costs[row]).argmax()
            name = next(name for name in self.names if self.charged(name, own)[0, place])
            return (
                f"{name!r} is missing, and it is the cost of {shown(own.actions[0, place])}. "
                "If that means 0, fill it in"
            )

        refuse_rows(np.isnan(costs).any(axis=1), problem)
        return costs
