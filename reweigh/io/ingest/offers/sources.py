"""Giving a log's tables one column of offers, wherever each one's offers come from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from reweigh._support.labels import label_text, name_key
from reweigh.data.log import BanditLog, header_of, sample_of
from reweigh.data.offers import LIST_MARK
from reweigh.io.ingest.layout import Request
from reweigh.io.ingest.offers.candidate_table import CandidateTable
from reweigh.io.ingest.offers.lists import with_list
from reweigh.io.readers.source_table import CATALOGUE_ROWS, SourceTable

_LABELS = "(offered)"


def table_with_offers(log: BanditLog, by_label: bool) -> dict[str, np.ndarray]:
    """One of our logs as a table. Its offers are rows of its catalogue, or else just labels."""
    table, offers, header = log.to_dict(), log.candidates, header_of(log)
    assert offers is not None
    if header.offer_size is not None:
        table.popitem()  # its lists of labels
    elif sample_of(log).offers is None and (by_label or not log.has_masks):
        return table
    cells = offers.actions if by_label else offers.rows
    texts = (
        "".join(LIST_MARK + label_text(cell) for cell in row[mask].tolist())
        for row, mask in zip(cells, offers.mask, strict=True)
    )
    return table | {_LABELS if by_label else CATALOGUE_ROWS: np.fromiter(texts, object)}


def with_offer_columns(
    tables: Sequence[SourceTable],
    own: Mapping[int, BanditLog],
    request: Request,
    candidates: CandidateTable | None,
) -> tuple[list[SourceTable], Request]:
    """And the request, without the names that are the candidates' alone."""
    tables, ignored = [*tables], {*map(name_key, request.ignore)}
    columns = [*candidates.columns] if candidates else []
    for place, table in enumerate(tables):
        catalogue = header_of(own[place]).catalogue if place in own else table.catalogue
        if candidates:
            table, catalogue = table.without([CATALOGUE_ROWS]), None
        if catalogue is not None:
            columns += catalogue.features.names
            if not ignored.isdisjoint(map(name_key, names := catalogue.features.names)):
                catalogue = catalogue.with_features(
                    [n for n in names if name_key(n) not in ignored]
                )
        tables[place] = with_list(table, request.offered) if request.offered else table
        tables[place] = replace(tables[place], catalogue=catalogue)
    if len({table.catalogue is None for table in tables}) > 1:
        raise ValueError(
            "only some of these files say what was on offer, so they cannot form one log. "
            "Give the features of all their actions with --candidates"
        )
    offered = next((n for n in (CATALOGUE_ROWS, _LABELS) if n in tables[0].names), request.offered)
    stored = (header_of(log).position for log in own.values())
    position = request.position or next(filter(None, stored), None)
    theirs = {*map(name_key, columns)} - {name_key(n) for table in tables for n in table.names}

    def ours(names: Sequence[str]) -> list[str]:
        return [name for name in names if name_key(name) not in theirs]

    return tables, replace(
        request,
        offered=offered,
        position=position,
        ignore=ours(request.ignore),
        categorical=ours(request.categorical),
        features=request.features and ours(request.features),
    )
