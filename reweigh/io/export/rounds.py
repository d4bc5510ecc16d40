"""From a graph's inputs to rounds: their encoded contexts, their offers and their scores."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce, singledispatch
from typing import Self

import numpy as np

from reweigh._support.labels import Label, label_text, plain_number
from reweigh.io.export.features import EncodedColumns
from reweigh.io.export.interface import Interface, as_inputs
from reweigh.io.export.models import means
from reweigh.io.export.scorers import PairTensors, score
from reweigh.io.export.tensors import Tensor, arange, concatenate, tensor, where
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.support import DOUBT, Support


@dataclass(frozen=True, eq=False)
class RoundTensors:
    """As `Offered`. For a page, all the rounds are there once for each of its slots."""

    policy: LearnedPolicy
    contexts: EncodedColumns
    actions: EncodedColumns | None
    labels: Tensor  # of the candidates, of which all the rounds may share the same ones
    rows: Tensor  # (n, S): the candidate in each place
    mask: Tensor  # (n, S)
    slots: Tensor | None = None  # each round's own

    @classmethod
    def of(cls, interface: Interface) -> Self:
        policy = interface.policy
        raw = {name: port.value for name, port in interface.columns.items()}
        sizes = [port.value.size() for port in interface.inputs]
        count = sizes[0] if raw else reduce(Tensor.at_least, sizes)
        labels, features = _offered(interface)
        rows = arange(labels.size() * labels.size(1)).apply("Reshape", labels.shape, allowzero=1)
        rows, labels = rows.broadcast(count, 1), labels.ravel()
        mask = interface.mask.value if interface.mask else tensor([[True]])
        mask = mask.apply("Expand", rows.shape)
        if interface.candidates and labels.dtype in (object, float):
            mask &= ~(labels.equals("") if labels.dtype == object else labels.is_nan())[rows]
        actions = None
        if own := policy.featurizer.actions:
            if policy.catalogue is not None:
                features, lacking = _from_catalogue(interface, labels, features)
                problem = "a candidate is not in the catalogue, and its features are not all given"
                rows = rows.unless(lacking[rows] & mask, problem)
            actions = EncodedColumns(own, features, labels.size())
        slots = None
        if page := policy.page:
            slots = places_in(raw[page.name], page.levels)
            slots = slots.unless(slots < 0, f"{page.name!r} is none of the policy's slots")
            copies = arange(count * len(page.levels))
            rounds, slot = copies % count.at_least(1), copies // count.at_least(1)
            raw = {name: column[rounds] for name, column in raw.items()}
            raw[page.name] = tensor(page.levels)[slot]
            rows, mask, count = rows[rounds], mask[rounds], copies.size()
        contexts = EncodedColumns(policy.featurizer.contexts, raw, count)
        return cls(policy, contexts, actions, labels, rows, mask, slots)

    def first(self, count: Tensor) -> Self:
        """With only so many rounds' offers."""
        return replace(self, rows=self.rows[:count], mask=self.mask[:count])

    def columns_in(self, labels: Sequence[Label]) -> Tensor:
        """Where the action in each place is among `labels`, or -1."""
        return places_in(self.labels, labels)[self.rows]

    def scores(self) -> Tensor:
        """As those of `LearnedPolicy`, with -inf for a place that it may not play."""
        policy, mask = self.policy, self.mask
        if policy.support is not None:
            places = self.columns_in(policy.action_labels)
            known = allowed(policy.support, self.contexts.dense).along_rows(places)
            known &= (places >= 0) & mask
            mask &= known | ~known.any(1)
        identities = self.columns_in(policy.featurizer.known)
        pairs = PairTensors(self.contexts, self.actions, self.rows, identities, mask)
        scores = score(policy.rule, pairs)
        for name in policy.weighed_costs.names:
            costs = self._costs(name, mask)
            scores = scores.unless(costs.is_nan(), f"the cost in column {name!r} is missing")
            if policy.reward_scale:
                scores -= costs / policy.reward_scale
        return where(mask, scores, -np.inf)

    def _costs(self, name: str, mask: Tensor) -> Tensor:
        costs = self.policy.weighed_costs
        if self.actions is None or name in self.contexts.raw:
            cells = self.contexts.raw[name][:, None]
        else:
            cells = self.actions.raw[name][self.rows]
        return where(tensor(costs.payers[name])[self.columns_in(costs.labels)] & mask, cells, 0)


@singledispatch
def allowed(support: object, features: Tensor) -> Tensor:
    """Which actions have support in each of these encoded contexts."""
    raise NotImplementedError


@allowed.register
def _without_holes(support: Support, features: Tensor) -> Tensor:
    ones = tensor(1.0).broadcast(features.size(), 1)
    rows = concatenate([features, ones], 1)
    lacks = (
        means(support.holes[action], rows) if action in support.holes else ones * 0
        for action in range(support.n_actions)
    )
    return concatenate(lacks, 1) < DOUBT


def places_in(given: Tensor, labels: Sequence[Label]) -> Tensor:
    """As `label_places`."""
    places = {label_text(label): place for place, label in enumerate(labels)}
    if given.dtype == float:
        numbers = {}
        for text, place in places.items():
            with suppress(ValueError):
                numbers[float(text)] = place
        return given.lookup(numbers)
    texts = where(given, "True", "False") if given.dtype == bool else given.astype(object)
    pointed = {f"{t}.0": place for t, place in places.items() if plain_number(f"{t}.0") == t}
    return texts.lookup(pointed | places)


def _offered(interface: Interface) -> tuple[Tensor, dict[str, Tensor]]:
    """The labels, in one row or in a row a round, and all the features that are given, flat."""
    if interface.candidates is None:
        return tensor(interface.typed(interface.labels or ())[None]), {}
    labels, features = interface.candidates.value, {}
    given = {name: port.value for name, port in interface.features.items()}
    for column in given.values():
        labels = labels.broadcast(column.size().at_least(1), 1)
    for name, column in given.items():
        is_given = column.size() > 0
        misfit = is_given & ~column.size(1).equals(labels.size(1))
        height = (labels.size() * is_given).unless(misfit, f"{name!r} needs a cell a candidate")
        features[name] = column.broadcast(height, 1).ravel()
    return labels, features


def _from_catalogue(
    interface: Interface, labels: Tensor, given: dict[str, Tensor]
) -> tuple[dict[str, Tensor], Tensor]:
    """With the features that are not given, and which candidates lack any for that reason."""
    catalogue, actions = interface.policy.catalogue, interface.policy.featurizer.actions
    assert catalogue is not None and actions is not None
    rows, features, is_whole = places_in(labels, catalogue.labels), {}, tensor(True)
    for name, stored in as_inputs(actions, catalogue.features).items():
        own = given.get(name, tensor(stored[:0]))
        features[name] = concatenate([own, tensor(stored)[rows]])[: labels.size()]
        is_whole &= own.size() > 0
    return features, (rows < 0) & ~is_whole
