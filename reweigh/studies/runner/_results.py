"""A study's results, a row an observation, in memory and as Parquet."""

import json
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from reweigh._support.files import PathLike, atomic_path

Row = Mapping[str, Any]
"""Numbers and text by column name. Which column holds which is each study's own affair."""
Record = dict[str, Any]

FORMAT_VERSION = 1
_SQL_TYPES = {"b": "BOOLEAN", "i": "BIGINT", "f": "DOUBLE", "O": "VARCHAR"}


class Results:
    """Named columns of equal length. A missing number is NaN, and missing text is None.

    `beside` holds a study's other tables, whose rows are of another kind.
    """

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self.columns = dict(columns)
        self.beside: dict[str, Results] = {}

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Results":
        """A row that holds lists stands for as many rows as those are long."""
        names = dict.fromkeys(name for row in rows for name in row)
        sizes = [next((len(x) for x in row.values() if isinstance(x, list)), 1) for row in rows]

        def cells(name: str) -> Iterator[object]:
            for row, size in zip(rows, sizes, strict=True):
                yield from value if isinstance(value := row.get(name), list) else [value] * size

        return cls({name: _column([*cells(name)]) for name in names})

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def where(self, **wanted: object) -> "Results":
        keep = np.ones(len(self), dtype=bool)
        for name, value in wanted.items():
            keep &= self[name] == value
        return Results({name: column[keep] for name, column in self.columns.items()})

    def levels(self, name: str) -> list[Any]:
        """A column's distinct values, in order of appearance."""
        return list(dict.fromkeys(self[name].tolist()))

    def groups(self, *names: str) -> Iterator[tuple[Record, "Results"]]:
        """Each combination of those columns that occurs, and its rows."""
        if not names:
            yield {}, self
            return
        for level in self.levels(names[0]):
            for key, rows in self.where(**{names[0]: level}).groups(*names[1:]):
                yield {names[0]: level, **key}, rows

    def by_seed(self, value: str, across: str = "rounds") -> np.ndarray:
        """`value` as a matrix with a row a seed, and a column for each level of `across`."""
        return np.column_stack([rows[value] for _, rows in self.groups(across)])

    def write(self, path: PathLike) -> None:
        from reweigh.io.duck import connect, disk_errors, quoted

        # A column travels as one JSON text, which is far quicker than a parameter a value.
        fields = ", ".join(
            f"""unnest(from_json(?, '["{_SQL_TYPES[column.dtype.kind]}"]')) AS {quoted(name)}"""
            for name, column in self.columns.items()
        )
        texts = [
            json.dumps([value if value == value else None for value in column.tolist()])
            for column in self.columns.values()
        ]
        options = f"FORMAT parquet, KV_METADATA {{reweigh_study_format: '{FORMAT_VERSION}'}}"
        with atomic_path(path) as scratch, disk_errors(), connect(threads=1) as duck:
            duck.execute(f"CREATE TABLE results AS SELECT {fields}", texts)
            duck.execute(f"COPY results TO ? ({options})", [str(scratch)])


def is_plain(value: object) -> bool:
    """Whether a value fits in one cell of a table."""
    return value is None or isinstance(value, str | Real | np.bool_)


def _column(values: list[object]) -> np.ndarray:
    kinds = {type(value) for value in values}
    if kinds == {bool}:
        return np.array(values)
    if all(issubclass(kind, Integral) for kind in kinds):
        return np.array(values, dtype=np.int64)
    if all(issubclass(kind, Real | None) for kind in kinds):
        return np.array(values, dtype=np.float64)
    return np.array([None if value is None else str(value) for value in values], dtype=object)
