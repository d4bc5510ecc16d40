"""A study's results, a row an observation, and their summaries over seeds.

Intervals are 95%, and NaN where one seed gives none.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from reweigh._support.files import PathLike, atomic_path

Row = Mapping[str, Any]
"""Numbers and text by column name. Which column holds which is each study's own affair."""
Record = dict[str, Any]

FORMAT_VERSION = 1
_SQL_TYPES = {"b": "BOOLEAN", "i": "BIGINT", "f": "DOUBLE", "O": "VARCHAR"}
_RESAMPLES = 400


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

        def entries(name: str) -> Iterator[object]:
            for row, size in zip(rows, sizes, strict=True):
                yield from value if isinstance(value := row.get(name), list) else [value] * size

        return cls({name: _column([*entries(name)]) for name in names})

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

    def by(self, name: str, value: str) -> dict[Any, np.ndarray]:
        """The column `value`, for each level of the column `name`."""
        return {key[name]: rows[value] for key, rows in self.groups(name)}

    def means(self, names: Sequence[str], **values: str) -> list[Record]:
        """A row for each of those groups, with the means of `values`, named by their keywords."""
        table = []
        for key, rows in self.groups(*names):
            for name, column in values.items():
                key |= mean_band(rows[column]).columns(name)
            table.append(key)
        return table

    def by_seed(self, value: str, across: str = "rounds") -> np.ndarray:
        """`value` as a matrix with a row a seed, and a column for each level of `across`."""
        return np.column_stack([*self.by(across, value).values()])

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
    """Whether a value fits in one place of a table."""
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


class Band(NamedTuple):
    mean: float
    lower: float
    upper: float

    @classmethod
    def of(cls, row: Row, name: str) -> "Band":
        """The inverse of `columns`."""
        return cls(row[name], row[f"{name}_lower"], row[f"{name}_upper"])

    def text(self, style: str = ".3g") -> str:
        if math.isnan(self.mean):
            return "undefined"
        ends = "" if math.isnan(self.lower) else f" [{self.lower:{style}}, {self.upper:{style}}]"
        return f"{self.mean:{style}}{ends}"

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.mean, f"{name}_lower": self.lower, f"{name}_upper": self.upper}


def mean_band(values: np.ndarray, together: int = 1) -> Band:
    """The mean of one value a seed, with Student's interval. That many hold `together`."""
    mean, n = float(np.mean(values)), len(values)
    if n < 2:
        return Band(mean, math.nan, math.nan)
    half = float(stats.t.ppf(1 - 0.025 / together, n - 1) * np.std(values, ddof=1) / math.sqrt(n))
    return Band(mean, mean - half, mean + half)


def share_band(hits: np.ndarray) -> Band:
    """The share of seeds in which something happened, with Clopper and Pearson's interval."""
    found = stats.binomtest(int(hits.sum()), len(hits))
    return Band(found.statistic, *found.proportion_ci())


def log_slope(rounds: np.ndarray, means: np.ndarray) -> float:
    """The least-squares slope on log-log axes; NaN if a mean has reached zero."""
    if not (means > 0).all():
        return math.nan
    return float(np.polyfit(np.log(rounds), np.log(means), 1)[0])


def resampled(statistic: Callable[[np.ndarray], float], runs: np.ndarray) -> Band:
    """A statistic of the means over axis 0, with a bootstrap interval that keeps each run whole."""
    value, n = statistic(runs.mean(axis=0)), len(runs)
    if n < 2:
        return Band(value, math.nan, math.nan)
    shares = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), _RESAMPLES) / n
    again = [statistic(means) for means in np.einsum("bn,n...->b...", shares, runs)]
    lower, upper = np.quantile(again, [0.025, 0.975])
    return Band(value, float(lower), float(upper))


def paired_verdict(ours: np.ndarray, theirs: np.ndarray) -> str:
    """Whether our losses are "better" (lower) or "worse" than theirs, seed by seed."""
    difference = mean_band(ours - theirs)
    return "better" if difference.upper < 0 else "worse" if difference.lower > 0 else "undecided"
