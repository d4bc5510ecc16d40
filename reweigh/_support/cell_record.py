"""What callbacks are told of a study's finished cell."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_Row = Mapping[str, Any]


class CellRecord(dict[str, Any]):
    """A flat dict of `seed`, `settings`, and each measured number under a name like "regret/512".

    `row_names` are the columns that tell `rows` apart. `play` has the columns of the agent's curve.
    """

    def __init__(
        self,
        seed: int,
        settings: _Row,
        rows: Sequence[_Row],
        row_names: Sequence[str],
        play: Mapping[str, Sequence[float]] | None,
    ) -> None:
        super().__init__(seed=seed, settings=settings)
        self._rows, self._row_names, self.play = rows, row_names, play
        for row in rows:
            place = [str(row[name]) for name in row_names if name in row]
            self.update({"/".join([name, *place]): x for name, x in _measured(row).items()})

    def by_rounds(self) -> dict[int, _Row]:
        """The measured numbers for each length of log. Ask it of one of `lines`."""
        rows = self._rows if "rounds" in self._row_names else ()
        return {row["rounds"]: _measured(row) for row in rows}

    def lines(self) -> Iterator["CellRecord"]:
        """The cell cut into curves against the rounds, such as one for each learner."""
        names = tuple(name for name in self._row_names if name != "rounds")
        lines: dict[tuple[object, ...], list[_Row]] = {}
        for row in self._rows if "rounds" in self._row_names else ():
            lines.setdefault(tuple(row.get(name) for name in names), []).append(row)
        for rows in lines.values():
            own = {key: x for key, x in rows[0].items() if key.partition(".")[0] in names}
            yield CellRecord(self["seed"], self["settings"] | own, rows, self._row_names, self.play)
        if not lines:
            yield self


def _measured(row: _Row) -> _Row:
    """A name with a dot is a setting."""
    return {name: x for name, x in row.items() if isinstance(x, float | bool) and "." not in name}
