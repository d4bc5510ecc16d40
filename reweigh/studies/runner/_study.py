"""What a study is: settings, a measurement to repeat over seeds, and a reading of the results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from reweigh._support.files import PathLike
from reweigh.data.log import BanditLog
from reweigh.studies.runner._results import Results, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CURVES = "curves"
"""The side table of an agent's `reward`, `regret` and `cumulative_regret`, against `round`."""


class SideRows(NamedTuple):
    """Rows for another table than the results, by column. One value stands for all of them."""

    table: str
    columns: Row


Setting = Mapping[str, Any]
Measure = Callable[[Setting, int], Iterable[Row | SideRows | BanditLog]]


@dataclass(frozen=True)
class Conclusion:
    """What the results say. `tables` go into the report and, under their keys, into the JSON."""

    headline: str
    findings: Sequence[str] = ()
    tables: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    figures: Mapping[str, tuple["Figure", str]] = field(default_factory=dict)  # with captions
    as_hoped: bool | None = None


@dataclass(frozen=True)
class Study:
    """A cell is one setting under one seed, and `measure(setting, seed)` gives its rows.

    Those rows must depend on nothing else. Every setting meets the same seeds, so comparisons
    are paired. The seed and the setting's plain values become columns of the table.
    """

    name: str
    about: str
    settings: Sequence[Setting]
    seeds: int
    measure: Measure
    conclude: Callable[[Results], Conclusion]
    row_names: Sequence[str] = ("rounds",)  # the columns that tell a cell's rows apart
    keep_logs: bool | None = None  # None if `measure` does not give its log
    inputs: Sequence[PathLike] = ()  # the files that `measure` reads
