"""A column of texts in the table `cells`, and the codes that stand for them in a log."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import duckdb
import numpy as np

from reweigh._support.labels import tidy_text
from reweigh.io.ingest.totals import may_mark_totals

_LEAST_REPEATS = 10  # on average, or most cells would be looked up in vain
_FIRST_ROWS = 2**15
_RESPELLED = re.compile(r"\.0*$|^nan$")  # if its source holds it as a number


def common_texts(sample: Sequence[str | None]) -> list[str]:
    """Those of a column's first cells that need no further look, wherever they come again."""
    texts = {*filter(None, sample)}
    if len(texts) * _LEAST_REPEATS > len(sample):
        return []
    plain = (text for text in texts if tidy_text(text) == text and not _RESPELLED.search(text))
    return sorted(text for text in plain if not may_mark_totals(text))


class TextColumn:
    """Its `common` texts are held as small numbers, and only the others as text, in `slot`.

    That spares tidying, storing and hashing nearly every cell of a column of categories.
    `rows` is SQL for `cells`, or for a part of it.
    """

    def __init__(self, database: duckdb.DuckDBPyConnection, slot: str, common: Sequence[str]):
        self._database, self._slot, self._common = database, slot, common
        self._has_others = True
        self._codes: Mapping[str, int] = {}
        self.place = f"common_{slot}" if common else "NULL::INT"
        """SQL for a cell's place among the common texts."""
        self.text = f"coalesce({self.place}::VARCHAR, {slot})" if common else slot
        if common:
            database.execute("SET VARIABLE common = ?", [[*common]])
            texts = "SELECT unnest(getvariable('common'))"
            database.execute(f"CREATE OR REPLACE TYPE {self.place} AS ENUM ({texts})")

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
        def among(cell: str, rest: str = "") -> list[str]:
            query = f"SELECT DISTINCT text FROM (SELECT {cell} AS text FROM {rows} {rest})"
            return [text for (text,) in self._database.sql(query).fetchall() if text is not None]

        # They are from the first rows, unless those were skipped or are another part's.
        if len(common := among(self.place, f"LIMIT {_FIRST_ROWS}")) < len(self._common):
            common = among(self.place)
        self._has_others = bool(others := among(self._slot, f"WHERE {self._slot} NOTNULL"))
        return {*common, *others}

    def assign(self, codes: Mapping[str, int]) -> None:
        """Give these to the `distinct` texts."""
        self._codes = codes

    @property
    def selected(self) -> dict[str, str]:
        """SQL for the columns of a chunk that `encode` needs."""
        place = f"coalesce(enum_code({self.place})::INT, -1)" if self._common else "-1"
        return {self._slot: place} | (
            {f"other_{self._slot}": self._slot} if self._has_others else {}
        )

    def encode(self, chunk: dict[str, np.ndarray]) -> None:
        """Put the cells' codes in the chunk's slot, with NaN for an empty one."""
        common = np.array([*(self._codes.get(text, np.nan) for text in self._common), np.nan])
        chunk[self._slot] = codes = common.take(chunk[self._slot])
        if self._has_others:
            others = np.ma.asarray(chunk.pop(f"other_{self._slot}"))
            texts = others.compressed().tolist()
            codes[~np.ma.getmaskarray(others)] = np.fromiter(map(self._codes.get, texts), float)
