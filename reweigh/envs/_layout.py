"""How an env's flat observations are read: as contexts, and as what each round has on offer.

Everything that plays an env, or logs one, goes through its layout. Fixed actions have the simplest.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import ArrayLike

from reweigh._support.files import PathLike
from reweigh._support.labels import Label, label_text, listed
from reweigh._support.validation import as_mask, refuse_rows, require_cells
from reweigh.data.amounts import Grid
from reweigh.data.candidates import NO_CANDIDATE, Candidates, Catalogue, label_places, offer_size
from reweigh.data.columns import Columns, Contexts, as_contexts
from reweigh.data.lineage import Lineage, learned_from
from reweigh.data.log import BanditLog, changed_log, header_of, rounds_of
from reweigh.data.offers import GivenCandidates, OfferNames, with_offers
from reweigh.data.places import from_places
from reweigh.data.rounds import Header, Rounds
from reweigh.models.featurizer import Featurizer
from reweigh.models.observations import from_one_hot, named_after, one_hot
from reweigh.models.pairs import action_columns
from reweigh.policy.adapt import Chooser, Shown
from reweigh.policy.policy import Policy

_FEWEST_IN_CELL = 8  # numbers of the type of a Box
_UNIT = 2.0**-40  # of an item's number in an observation: exact, and too small to sway a network


class Layout:
    """The whole observation is the context, and the actions are always the same.

    Attributes:
        labels: The names of the env's actions.
        names: The names of an observation's numbers.
        header: That of the rounds as they are recorded, in which a Dict has its own columns.
    """

    _key = ""  # stands for whatever a layout knows beyond its header

    def __init__(
        self, labels: Sequence[Label], names: Sequence[str], space: Space | None = None
    ) -> None:
        self.labels, self.names = tuple(labels), tuple(names)
        flat = Header(self.labels, self.names, run_id="")
        self.header = flat if space is None else named_after(flat, space)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and (self.header, self._key) == (other.header, other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    def on_grid(self, grid: Grid | None) -> Self:
        """With its places as the actions, if there is one."""
        if grid is None:
            return self
        own = copy(self)
        own.labels = grid.labels
        own.header = replace(self.header, action_labels=grid.labels, grid=grid)
        return own

    def row(self, space: Space, observation: object) -> np.ndarray:
        """One of the env's own observations, flat."""
        if not isinstance(space, spaces.Box):
            observation = spaces.flatten(space, observation)
        return np.array(observation, dtype=np.float64).ravel()

    def rows_of(self, log: BanditLog) -> np.ndarray:
        """The flat observations of rounds as they were recorded."""
        if header_of(log).one_hot_by_position:
            return one_hot(log.contexts, log.feature_names, log.categories)
        return rounds_of(log).contexts

    def shows_candidates(self, chooser: Chooser) -> bool:
        return False

    def read(self, chooser: Chooser, observations: np.ndarray) -> tuple[Shown, Candidates | None]:
        """The contexts and the candidates that `chooser` is given for these observations."""
        return observations, None

    def ask(
        self, chooser: Chooser, observations: np.ndarray, masks: np.ndarray | None
    ) -> np.ndarray:
        """Its checked distribution over the env's actions."""
        if self.header.grid is not None:
            return chooser.distribution_on(self.header.grid, self.named_for(chooser, observations))
        contexts, offers = self.read(chooser, observations)
        if offers is None:
            contexts = self.named_for(chooser, observations)
        else:
            offers = offers.within(masks)
        return chooser.distribution_to_draw(contexts, masks, self.labels, offers)

    def finished(self, log: BanditLog) -> BanditLog:
        """The log that users get, from rounds that were recorded as the env showed them."""
        return log

    def named_for(self, chooser: Chooser, observations: np.ndarray) -> Shown:
        """The observations as named columns, if it knows those names."""
        header, wanted = self.header, chooser.feature_names
        if header.one_hot_by_position and wanted and not {*wanted} <= {*self.names}:
            return from_one_hot(observations, header)
        names = self.names if header.categories else header.feature_names
        return chooser.observed(observations.copy(), names)


class OfferLayout(Layout, ABC):
    """An observation is the context, and then for each place an item's number and its features.

    Any agent can so play it by place. One that takes `candidates` is shown those instead, and the
    log of either has them. `named` are the labels that get a 0/1 feature each.
    """

    def __init__(
        self, contexts: Featurizer, features: Featurizer, named: Sequence[Label], places: int
    ) -> None:
        self.contexts, self.features, self._named = contexts, features, tuple(named)
        self.context_width = len(contexts.names)
        own = ["(item)", *features.names, *(f"action={label}" for label in named)]
        offered = [f"{place}.{name}" for place in range(places) for name in own]
        super().__init__(range(places), [*contexts.names, *offered])

    @abstractmethod
    def contexts_of(self, observations: np.ndarray) -> Columns:
        """The raw contexts."""

    @abstractmethod
    def _described(self, items: np.ndarray) -> tuple[Sequence[Label], Columns]:
        """These items' labels and raw features."""

    @abstractmethod
    def _numbers(self, labels: Sequence[Label]) -> np.ndarray:
        """What to show as the item's number, for candidates with these labels."""

    def observations(
        self, contexts: np.ndarray, items: np.ndarray, features: np.ndarray
    ) -> np.ndarray:
        """From encoded contexts, and encoded features of the shape (rounds, places, features)."""
        places = np.concatenate([(items[..., None] + 1) * _UNIT, features], axis=2)
        return np.hstack([contexts, places.reshape(len(items), -1)])

    def items_in(self, observations: np.ndarray) -> np.ndarray:
        """The number of the item in each place, or -1."""
        step = (len(self.names) - self.context_width) // len(self.labels)
        return (observations[:, self.context_width :: step] / _UNIT).round().astype(np.int64) - 1

    def shows_candidates(self, chooser: Chooser) -> bool:
        if isinstance(chooser.source, ByPlace) and chooser.source.layout == self:
            return False  # it would only make this very observation of them
        return chooser.takes_candidates

    def read(self, chooser: Chooser, observations: np.ndarray) -> tuple[Shown, Candidates | None]:
        if not self.shows_candidates(chooser):
            return observations, None
        offered = self.items_in(observations)
        items = np.unique(offered[offered >= 0])
        rows = np.where(offered >= 0, items.searchsorted(offered), NO_CANDIDATE)
        return self.contexts_of(observations), Candidates(self._catalogue(items), rows)

    def fold(self, contexts: Contexts, offers: Candidates) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `read`: observations, and the offer's column in each place, or -1.

        The candidates go in the order of their labels. A log's own order is not the env's, and it
        may give away the action that was played.
        """
        places, sizes = len(self.labels), offers.mask.sum(axis=1)
        refuse_rows(
            sizes > places,
            lambda row: (
                f"{sizes[row]:,} candidates are on offer, and this model has places for {places}"
            ),
        )
        require_cells(len(offers), len(self.names), "the observations", "Ask about fewer rows.")
        catalogue, used = offers.catalogue, np.unique(offers.rows[offers.mask])
        actions, each = np.unique(catalogue.actions[used], return_inverse=True)
        labels = [catalogue.labels[action] for action in actions.tolist()]
        ranks = np.argsort(sorted(range(len(labels)), key=lambda at: _natural(labels[at])))
        encoded = self._encoded(catalogue.features[used], label_places(labels, self._named)[each])

        # From here on, a last row of each array stands for an empty place.
        rows = np.where(offers.mask, used.searchsorted(offers.rows), len(used))
        rows = np.pad(rows, [(0, 0), (0, places)], constant_values=len(used))
        columns = np.argsort(np.append(ranks[each], len(labels))[rows], axis=1)[:, :places]
        rows = np.take_along_axis(rows, columns, axis=1)
        items = np.append(self._numbers(labels)[each], NO_CANDIDATE)[rows]
        features = np.pad(encoded, [(0, 1), (0, 0)])[rows]
        observations = self.observations(self.contexts.transform(contexts), items, features)
        return observations, np.where(rows < len(used), columns, NO_CANDIDATE)

    def finished(self, log: BanditLog) -> BanditLog:
        each = [np.unique(self.items_in(rounds_of(block).contexts)) for block in log.blocks()]
        items = np.setdiff1d(np.concatenate(each), [NO_CANDIDATE])
        played = self._catalogue(items)
        catalogue = played.fixed() or played
        contexts = self.contexts_of(rounds_of(log[:1]).contexts)
        header = replace(
            header_of(log),
            action_labels=catalogue.labels,
            feature_names=contexts.names,
            categories=contexts.categories,
            named_contexts=True,
            action_name="action",
            catalogue=catalogue,
            offer_size=offer_size(len(catalogue.labels), len(self.labels)),
        )
        rows = played.actions if catalogue.is_fixed else np.arange(len(items))
        return changed_log(log, header, partial(self._with_candidates, header, items, rows))

    def _with_candidates(
        self, header: Header, items: np.ndarray, rows: np.ndarray, flat: Rounds
    ) -> Rounds:
        """`rows` has the catalogue's row for each of the `items`."""
        assert header.catalogue is not None
        offered = self.items_in(flat.contexts)
        places = np.where(offered >= 0, rows[items.searchsorted(offered)], NO_CANDIDATE)
        offers = Candidates(header.catalogue, places.astype(np.int32))
        rounds = flat._replace(contexts=self.contexts_of(flat.contexts).matrix.copy())
        return from_places(rounds, offers, header.offer_size)

    def _catalogue(self, items: np.ndarray) -> Catalogue:
        """With a row for each of these items."""
        labels, features = self._described(items)
        places = {label: place for place, label in enumerate(dict.fromkeys(labels))}
        return Catalogue(tuple(places), np.array([places[label] for label in labels]), features)

    def _encoded(self, features: Columns, named: np.ndarray) -> np.ndarray:
        """Candidates as a place shows them. `named` says which of the named labels each has."""
        encoded = self.features.transform(action_columns(self.features, features))
        return np.hstack([encoded, named[:, None] == np.arange(len(self._named))])


class ByPlace(Policy):
    """A policy of an env's observations, as a policy of any contexts and candidates like them."""

    def __init__(self, policy: Policy, layout: OfferLayout) -> None:
        self._policy, self.layout = policy, layout
        self.action_labels, self.feature_names = layout.labels, layout.contexts.feature_names

    @property
    def learned_from(self) -> tuple[Lineage, ...]:
        return learned_from(self._policy)

    def probabilities(
        self,
        contexts: Contexts,
        mask: ArrayLike | None = None,
        candidates: GivenCandidates | None = None,
    ) -> np.ndarray:
        """With a column for each candidate as it was given. Without any, it takes observations."""
        contexts, offers = with_offers(contexts, candidates, OfferNames())
        if offers is None:
            if as_contexts(contexts).shape[1] < len(self.layout.names):
                raise ValueError(
                    "this model chooses among each round's own candidates, by their "
                    f"{listed(self.layout.features.feature_names or ['action'])}. Give them with "
                    "candidates=, or give whole observations of its env"
                )
            return self._policy.probabilities(contexts, mask)
        offers = offers.within(as_mask(mask, *offers.shape))
        observations, columns = self.layout.fold(contexts, offers)
        filled, given = columns >= 0, np.zeros(offers.shape)
        by_place = self._policy.probabilities(observations, filled)
        given[np.nonzero(filled)[0], columns[filled]] = by_place[filled]
        return given

    def save(self, path: PathLike) -> None:
        self._policy.save(path)

    def __repr__(self) -> str:
        return repr(self._policy)


def grid_of(space: Space, owner: str) -> Grid | None:
    """None for a set of actions. Any space but that, or a range of one number, is refused."""
    if isinstance(space, spaces.Discrete):
        return None
    if not isinstance(space, spaces.Box) or space.low.size != 1:
        several = isinstance(space, spaces.Box)
        raise ValueError(
            f"{owner} must have a Discrete action space, or a Box of one number, not {space}"
            + ". An action of several numbers is not supported" * several
        )
    if not space.is_bounded() or space.low.dtype.kind != "f":
        raise ValueError(
            f"the Box of {owner}'s action must have finite bounds and a floating type, unlike "
            f"{space}. Whole numbers go in a Discrete space"
        )
    # As they were written: 0.1, and not its nearest neighbour in single precision.
    ends = space.low.flat[0], space.high.flat[0]
    grid = Grid.over([float(str(end) if end.dtype == np.float32 else end) for end in ends])
    if _FEWEST_IN_CELL * np.spacing(np.abs(ends).max()) > grid.widths[0]:
        raise ValueError(
            f"{space.dtype} is too coarse for the range {grid} of {owner}: use float64"
        )
    return grid


def grid_to_play(chooser: Chooser, grid: Grid | None, place: str) -> Grid | None:
    """Where it is to play on `grid`, that of its log. It may keep to a part of the range."""
    own = chooser.grid
    if own is None and grid is not None:
        raise ValueError(
            f"the action of {place} is a number {grid}, but {chooser.name} plays a set of "
            f"actions. Give it action_range=({grid.low:g}, {grid.high:g})"
        )
    if own is not None and not (grid and grid.holds(np.array(own.ends)).all()):
        raise ValueError(
            f"{chooser.name} plays amounts {own}, but {place} has "
            + (f"those {grid}" if grid else "a set of actions, and no action_range")
        )
    return own and own.finer


def _natural(label: Label) -> tuple[list[str | int], str]:
    """Sorts runs of digits by their value, so that "item 9" comes before "item 10"."""
    parts = re.split("([0-9]{1,18})", text := label_text(label))
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], text
