"""A log's actions as the places of each round's offer, or else by label.

A log's methods go by label, and give amounts and densities. The arrays of `rounds_of` go by place,
in the offer or on the grid, and so do the methods of the view that `by_place` gives, whose cost
does not grow with the catalogue.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from reweigh.data.amounts import BINS, Grid
from reweigh.data.candidates import Candidates, Catalogue, whole_catalogue
from reweigh.data.log import (
    BanditLog,
    changed_log,
    header_of,
    hides_places,
    require_log,
    with_header,
)
from reweigh.data.rounds import Header, Rounds, labelled_columns, played_actions


def offers_of(log: BanditLog) -> Candidates:
    """Its candidates. Fixed actions are all on offer, but for those that a mask forbids."""
    if (offers := log.candidates) is not None:
        return offers
    catalogue = header_of(log).described_actions or Catalogue.of(log.action_labels)
    return whole_catalogue(catalogue, len(log)).within(log.masks)


def by_place(log: BanditLog) -> BanditLog:
    """The log whose actions are the places of each offer. A policy still meets it by label."""
    if header_of(require_log(log)).grid is not None:
        return with_header(log, shows_places=True)
    if not hides_places(log):
        return log
    places = tuple(f"place {place + 1} of the offer" for place in range(header_of(log).width))
    return with_header(log, action_labels=places)


def by_bin(log: BanditLog, count: int = BINS) -> BanditLog:
    """As `by_place`, but amounts are on a grid of a few wide cells, which each hold many plays."""
    header = header_of(log := by_place(log))
    if header.grid is None or header.grid.cells <= count:
        return log
    wide = header.grid.coarser(count)
    change = partial(regridded, header.grid, wide)
    return changed_log(log, replace(header, grid=wide, action_labels=wide.labels), change)


def by_label(log: BanditLog) -> BanditLog:
    """The log with its offers as masks over all the actions, which then have no features."""
    header = header_of(require_log(log))
    if header.grid is not None:
        raise ValueError(
            f"this needs a set of actions, and the log's are amounts {header.grid}. `learn`, "
            "`evaluate` and `compare` take those"
        )
    if header.catalogue is None:
        return log
    plain = replace(header, action_labels=header.true_labels, catalogue=None, offer_size=None)
    return changed_log(log, plain, partial(_without_offers, header))


def with_candidates(rounds: Rounds, candidates: Candidates) -> Rounds:
    """Rounds whose actions go by label, with offers that are `in_order`."""
    catalogue = candidates.catalogue
    if candidates.shape[1] == len(catalogue.labels):
        return rounds if catalogue.is_fixed else rounds._replace(offers=candidates.rows)
    places = (candidates.columns_in(catalogue.labels) == rounds.actions[:, None]).argmax(axis=1)
    return rounds._replace(actions=places, masks=candidates.mask, offers=candidates.rows)


def from_places(rounds: Rounds, candidates: Candidates, offer_size: int | None) -> Rounds:
    """Rounds that were played by place, laid out as in a log of that `offer_size`."""
    assert rounds.probabilities is not None
    if offer_size is not None:
        return rounds._replace(masks=candidates.mask, offers=candidates.rows)
    catalogue, by_label = candidates.catalogue, candidates.in_order(None)
    return rounds._replace(
        actions=catalogue.actions[candidates.rows[np.arange(rounds.size), rounds.actions]],
        probabilities=candidates.by_label(rounds.probabilities),
        masks=by_label.mask,
        offers=None if catalogue.is_fixed else by_label.rows,
    )


def regridded(old: Grid, new: Grid, rounds: Rounds) -> Rounds:
    """On a grid whose places each join some of the old ones."""
    assert rounds.amounts is not None and rounds.densities is not None
    places = new.places(rounds.amounts)
    if rounds.probabilities is None:
        return rounds._replace(actions=places, propensities=rounds.densities * new.widths[places])
    chances = rounds.probabilities @ old.onto(new)
    chosen = chances[np.arange(rounds.size), places]
    return rounds._replace(actions=places, propensities=chosen, probabilities=chances)


def _without_offers(header: Header, rounds: Rounds) -> Rounds:
    return rounds._replace(
        actions=played_actions(header, rounds),
        masks=labelled_columns(header, rounds, rounds.masks),
        probabilities=labelled_columns(header, rounds, rounds.probabilities),
        offers=None,
    )
