"""The tables of candidates that a Decider was given, as one catalogue."""

import json
import sqlite3
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reweigh.data.candidates import Candidates, Catalogue, offer_size, padded
from reweigh.data.offers import catalogue_of_rows
from reweigh.io.ingest.candidate_table import Lists
from reweigh.io.stored.journal_file import DESCRIBED


class JournalOffers(NamedTuple):
    catalogue: Catalogue
    numbers: np.ndarray  # of the decisions, in order, with one of the `lists` for each
    lists: Lists
    width: int
    size: int | None

    def of(self, numbers: Sequence[int]) -> Candidates:
        sizes, entries = self.lists.take(self.numbers.searchsorted(numbers))
        return Candidates(self.catalogue, padded(sizes, entries, self.width))


def journal_offers(database: sqlite3.Connection) -> JournalOffers | None:
    """None if its decisions had no such tables."""
    query = (
        f"SELECT number, candidates FROM decisions WHERE candidates LIKE '{DESCRIBED}%' ORDER BY 1"
    )
    rows: dict[tuple[tuple[str, object], ...], int] = {}
    offers = {
        number: [rows.setdefault(tuple(row.items()), len(rows)) for row in json.loads(table)]
        for number, table in database.execute(query)
    }
    if not offers:
        return None
    read, sizes = catalogue_of_rows([*map(dict, rows)]), np.array([*map(len, offers.values())])
    catalogue, entries = read.fixed() or read, np.concatenate([*offers.values()])
    lists = Lists(
        sizes.cumsum() - sizes, sizes, read.actions[entries] if catalogue.is_fixed else entries
    )
    width = int(sizes.max())
    return JournalOffers(
        catalogue, np.array([*offers]), lists, width, offer_size(len(read.labels), width)
    )
