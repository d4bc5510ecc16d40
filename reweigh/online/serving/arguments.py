"""The ids, times, outcomes and offers that a caller passes, as a journal holds them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from itertools import chain
from numbers import Integral, Real
from typing import cast
from uuid import UUID

import numpy as np

from reweigh._support.labels import (
    Label,
    as_labels,
    label_text,
    listed,
    name_key,
    refuse_repeats,
    shown,
)
from reweigh._support.strict_json import Document
from reweigh._support.validation import LARGEST, as_mask, real_number
from reweigh.data.offers import GivenCandidates, OfferNames, is_table, with_offers
from reweigh.data.table import Frame

Key = int | str
Time = datetime | date | np.datetime64 | str | float

DATES, NUMBERS = "dates", "numbers"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNIX_SECONDS = 1e9, 1e10  # from 2001 to 2286


def as_key(role: str, value: object) -> Key:
    """An id or a unit, exact to every digit."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value) if -(2**63) <= int(value) < 2**63 else str(value)
    if isinstance(value, str | UUID) and str(value).strip():
        return as_text(f"the {role}", str(value))
    raise ValueError(f"the {role} must be a whole number or text, not {value!r:.80}")


def as_text(what: str, text: str) -> str:
    """Python's text may hold half of a UTF-16 pair, as from a cut string, and no file's may."""
    try:
        return text if text.isascii() else text.encode().decode()
    except UnicodeEncodeError:
        raise ValueError(
            f"{what} must be valid Unicode, but {shown(text)} holds a lone surrogate"
        ) from None


def require_storable(what: str, cells: Iterable[object]) -> None:
    """Refuse a cell that would later stop an agent, or the reading of the log."""
    for cell in cells:
        if isinstance(cell, str):
            as_text(what, cell)
        elif isinstance(cell, float) and abs(cell) > LARGEST:
            raise ValueError(f"{what} must be finite and within ±{LARGEST:g}, not {cell!r}")


def as_outcome(name: str, value: object) -> float:
    """A reward or a metric."""
    if isinstance(value, Integral | np.bool_):
        value = float(str(int(value)))  # too large a whole number becomes infinite
    return real_number(name, value, -LARGEST, LARGEST)


def as_metrics(metrics: object) -> str | None:
    """As they are stored. One whose value is None was not measured."""
    if metrics is None:
        return None
    if not isinstance(metrics, Mapping) or not all(isinstance(n, str) and n for n in metrics):
        raise ValueError(f"metrics must be a dict of numbers by name, not {metrics!r:.80}")
    refuse_repeats("metric", map(name_key, metrics))
    measured = {
        as_text("a metric's name", name): as_outcome(f"the metric {name!r}", value)
        for name, value in metrics.items()
        if value is not None
    }
    return json.dumps(measured) if measured else None


def as_time(value: object, kind: str | None) -> tuple[float, str]:
    """A number or a date's microseconds since 1970, and which. Earlier times were of `kind`."""
    if isinstance(value, Real) and not isinstance(value, np.timedelta64):
        number = real_number("time", value, -LARGEST, LARGEST)
        if kind != DATES:
            exact = isinstance(value, Integral) and abs(number) < 2**63
            return int(value) if exact else number, NUMBERS  # type: ignore[call-overload]
        if _UNIX_SECONDS[0] <= number < _UNIX_SECONDS[1]:
            return round(number * 1e6), DATES
    elif kind != NUMBERS:
        return (_as_datetime(value) - _EPOCH) // timedelta(microseconds=1), DATES
    raise ValueError(f"the times so far are {kind}, so this one cannot be {value!r:.80}")


def allowed_actions(
    labels: Sequence[Label], mask: object, candidates: Iterable[Label] | None
) -> tuple[np.ndarray | None, list[Label] | None]:
    """A (1, K) mask of what is both allowed and on offer, and the offer as it was listed."""
    allowed = as_mask(mask, 1, len(labels))
    if candidates is None:
        return allowed, None
    if isinstance(candidates, str | Mapping | Frame) or not isinstance(candidates, Iterable):
        raise ValueError(
            "this agent or policy knows no features of actions, so candidates must be a list of "
            f"action labels, not {candidates!r:.80}"
        )
    offered, texts = as_labels(candidates), [*map(label_text, labels)]
    wanted = {*map(label_text, offered)}
    if unknown := wanted.difference(texts):
        raise ValueError(
            f"the candidate {shown(min(unknown))} is not one of the actions {listed(labels, 10)}"
        )
    on_offer = np.array([[text in wanted for text in texts]])
    return as_mask(on_offer if allowed is None else on_offer & allowed, 1, len(labels)), [*offered]


def described_offer(candidates: object, mask: object, names: OfferNames) -> list[Document] | None:
    """The allowed rows of a table of candidates, as they are stored. None if it is no table."""
    if not is_table(candidates):
        return None
    offers = with_offers(None, cast(GivenCandidates, candidates), names._replace(offered=None))[1]
    if offers is None or len(offers) != 1:
        raise ValueError("decide takes the candidates of one round")
    table = offers.within(as_mask(mask, *offers.shape)).to_dict()
    del table["round"]
    rows = [*zip(*(column.tolist() for column in table.values()), strict=True)]
    require_storable("the candidates", chain(table, *rows))
    return [
        {n: cell if cell == cell else None for n, cell in zip(table, row, strict=True)}
        for row in rows
    ]


def _as_datetime(value: object) -> datetime:
    """Without a zone it is in UTC, as in a table."""
    try:
        moment = (
            value.astype("datetime64[us]").item() if isinstance(value, np.datetime64) else value
        )
        if not isinstance(moment, datetime) or moment != moment:
            moment = datetime.fromisoformat(str(moment))
    except ValueError:
        raise ValueError(
            f"the time must be a datetime, ISO 8601 text or a number, not {value!r:.80}"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
