"""A column of texts in the table `cells`, and the codes that stand for them in a log."""

from collections import Counter
from collections.abc import Mapping, Sequence

import duckdb
import numpy as np

from reweigh._support.labels import tidy_text
from reweigh.io.ingest.totals import may_mark_totals

_LEAST_REPEATS = 10  # on average, or most cells would be looked up in vain


def common_texts(sample: Sequence[str | None]) -> list[str]:
    """Those of a column's first cells that need no further look, wherever they come again."""
    texts = {*filter(None, sample)}
    if len(texts) * _LEAST_REPEATS > len(sample):
        return []
    return sorted(text for text in texts if tidy_text(text) == text and not may_mark_totals(text))


class TextColumn:
    """Its `common` texts are held as small numbers, and only the others as text, in `slot`.

    That spares tidying, storing and hashing nearly every cell of a column of categories.
    `rows` is SQL for `cells`, or for a part of it.
    """

    def __init__(self, database: duckdb.DuckDBPyConnection, slot: str, common: Sequence[str]):
        self._database, self._slot, self._common = database, slot, common
        self._others: list[str] = []
        self._codes = np.empty(0)
        self.place = f"common_{slot}" if common else "NULL::INT"
        """SQL for a cell's place among the common texts."""
        self.text = f"coalesce({self.place}::VARCHAR, {slot})" if common else slot
        if common:
            database.execute("SET VARIABLE common = ?", [[*common]])
            self._define(self.place, "SELECT unnest(getvariable('common'))")

    def found_in(self, cell: str) -> str:
        return f"try_cast({cell} AS {self.place}) AS {self.place}"

    def count(self) -> int:
        """About how many different texts it has. Millions of ids need not be held to say so."""
        slot = self._slot
        query = f"SELECT count(DISTINCT hash({slot})) FROM cells WHERE {slot} NOTNULL"
        return len(self._common) + int(self._database.execute(query).fetchall()[0][0])

    def counts(self, rows: str) -> Counter[str]:
        query = f"SELECT {self.text} AS text, count(*) FROM {rows} WHERE text NOTNULL GROUP BY 1"
        return Counter(dict(self._database.execute(query).fetchall()))

    def distinct(self, rows: str) -> set[str]:
        slot, execute = self._slot, self._database.execute
        self._define(f"others_{slot}", f"SELECT DISTINCT {slot} FROM {rows} WHERE {slot} NOTNULL")
        [(self._others,)] = execute(f"SELECT enum_range(NULL::others_{slot})").fetchall()
        query = f"SELECT DISTINCT {self.place} AS text FROM {rows} WHERE text NOTNULL"
        return {*self._others, *(text for (text,) in execute(query).fetchall())}

    def assign(self, codes: Mapping[str, int]) -> str:
        """Give these to the `distinct` texts. The result is SQL for what `coded` takes."""
        texts = [*self._common, *self._others]
        self._codes = np.array([*(codes.get(text, np.nan) for text in texts), np.nan])
        other = f"{len(self._common)} + enum_code({self._slot}::others_{self._slot})::INT"
        places = [f"enum_code({self.place})::INT"] * bool(self._common)
        return f"coalesce({', '.join([*places, *[other] * bool(self._others), '-1'])})"

    def coded(self, places: np.ndarray) -> np.ndarray:
        return self._codes.take(places)

    def _define(self, name: str, texts: str) -> None:
        self._database.execute(f"CREATE OR REPLACE TYPE {name} AS ENUM ({texts})")
