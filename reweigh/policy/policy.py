"""Policies: fixed maps from a context and an offer to a distribution over actions."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.files import PathLike
from reweigh._support.labels import Label, label_array
from reweigh._support.sampling import draw_actions, spawn_streams
from reweigh._support.validation import (
    as_distributions,
    as_mask,
    require_cells,
    require_probabilities,
    whole_number,
)
from reweigh.data.arrays import MAX_ACTIONS
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Contexts, as_contexts
from reweigh.data.offers import GivenCandidates, OfferNames, with_offers
from reweigh.policy.adapt import adapt
from reweigh.policy.selectors import Ranker, Scored, ranked
from reweigh.protocols import PolicyLike


class Policy(ABC):
    """A fixed rule for choosing actions. A subclass writes `probabilities`."""

    action_labels: tuple[Label, ...] | None = None
    """What each column of `probabilities` stands for. With None, columns go by position."""

    @abstractmethod
    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        """Say what the policy does.

        Args:
            contexts: A frame or a dict, read by column name, or an array, read by position.
            mask: Which actions each row allows, with shape (n, K) or (K,).

        Returns:
            An (n, K) matrix whose rows are distributions over the allowed actions.
        """

    def predict(
        self,
        contexts: Contexts,
        mask: ArrayLike | None = None,
        *,
        seed: int | None = None,
        candidates: GivenCandidates | None = None,
        top: int | None = None,
        values: bool = False,
    ) -> Any:
        """Choose actions, by drawing from `probabilities`.

        Args:
            contexts: As for `probabilities`.
            mask: As for `probabilities`.
            seed: The seed of the draws, which a stochastic policy needs. Without one, a policy of
                amounts draws by a hash of the context, if its log's contexts seldom recurred.
            candidates: The actions on offer, which may be new: a table of `action` and its
                features, a list of labels, or such a list for each row. A table that has the
                rounds' id column, as `contexts` then must, holds each round's own offer.
            top: Give so many actions a row, the best first, and None where there are no more.
                For a policy that fills slots, they are the first slots in order.
            values: Also give each action's expected reward, net of any costs. It is NaN for a
                policy that has no model of the reward.

        Returns:
            An action label or an amount for each context, or with `top` a row of labels. With
            `values`, a pair: those actions, and the rewards in the same shape.
        """
        contexts, offers = self._with_offers(contexts, candidates)
        draw = None if seed is None else spawn_streams(seed)[1]
        count = 1 if top is None else as_top(top)
        picks = pick(self, contexts, mask, offers, draw, count, values)
        found = [each[:, 0] if top is None else each for each in (picks.actions, picks.values)]
        return tuple(found) if values else found[0]

    def density(self, contexts: Contexts, amounts: ArrayLike) -> np.ndarray:
        """Say how a policy of amounts draws.

        Args:
            contexts: As for `probabilities`.
            amounts: One for each row. A single amount or row goes with all the others.

        Returns:
            The density of each amount, or on a bound with a chance of its own, that chance.
        """
        return adapt(self).density(contexts, amounts)

    def _with_offers(
        self, contexts: Contexts, candidates: GivenCandidates | None
    ) -> tuple[Contexts, Candidates | None]:
        return with_offers(contexts, candidates, OfferNames())

    def _ranking(
        self, contexts: Contexts, mask: ArrayLike | None, offers: Candidates | None
    ) -> tuple[np.ndarray, Ranker] | None:
        """Its probabilities and its ranking, if it knows more than the probabilities say."""
        return None

    def _uniforms(self, contexts: Contexts) -> np.ndarray | None:
        """If it can make its own draws, from the contexts alone."""
        return None

    def save(self, path: PathLike) -> None:
        """Write the policy as arrays and JSON, which `reweigh.load_policy` opens.

        Args:
            path: The file, by custom ending in `.rwp`.
        """
        from reweigh.io.stored.policy_file import write_policy

        write_policy(self, path)


class Picks(NamedTuple):
    actions: np.ndarray  # labels, with a column for each rank
    values: np.ndarray
    probabilities: np.ndarray


def as_top(top: object) -> int:
    if (count := whole_number("top", top, 1)) > MAX_ACTIONS:
        raise ValueError(f"top is {count:,}, past the limit of {MAX_ACTIONS:,} actions")
    return count


def pick(
    policy: PolicyLike,
    contexts: Contexts,
    mask: ArrayLike | None,
    offers: Candidates | None,
    draw: np.random.Generator | None,
    count: int = 1,
    with_values: bool = False,
) -> Picks:
    """The action that a policy plays, and after it those that it likes next best."""
    chooser = adapt(policy)
    if (grid := chooser.grid) and (count > 1 or offers is not None):
        raise ValueError(
            "this policy draws one amount a row, so it takes neither top nor candidates"
        )
    ranks, ranker = count > 1 or with_values, None
    if ranks and isinstance(policy, Policy) and (own := policy._ranking(contexts, mask, offers)):
        given, ranker = own
    elif offers is None:
        given = np.asarray(chooser.stated(contexts, mask))
        allowed = as_mask(mask, *given.shape)
        as_distributions("the policy", given, len(given), given.shape[1], allowed)
    else:
        require_probabilities(*offers.shape)
        offers = offers.within(as_mask(mask, *offers.shape))
        given = chooser.on_offer(as_contexts(contexts), offers)
    if draw is not None:
        uniforms: np.ndarray | None = draw.random(len(given))
    else:
        uniforms = policy._uniforms(contexts) if isinstance(policy, Policy) else None
    if uniforms is not None:
        first = draw_actions(given, uniforms)
    elif grid is None and (np.count_nonzero(given, axis=1) == 1).all():
        first = given.argmax(axis=1)
    else:
        raise ValueError("this policy is stochastic, so drawing its actions needs a seed (--seed)")
    require_cells(len(first), count, "the top actions", "Ask for fewer.")
    places, values = first[:, None], np.full((len(first), 1), np.nan)
    if ranks:
        ranker = ranker or partial(ranked, Scored(np.where(given > 0, given, -np.inf)))
        places, values = ranker(first, count)
    if grid is not None and uniforms is not None:
        actions = grid.draw(given, uniforms)[:, None]
    elif offers is not None:
        rows = np.take_along_axis(offers.rows, places, axis=1)
        actions = offers.catalogue.named[offers.catalogue.actions[rows]]
    elif chooser.action_labels is not None:
        actions = label_array(tuple(chooser.action_labels))[places]
    else:
        actions = places
    if (places < 0).any():
        actions = np.where(places < 0, np.array(None), actions)
    return Picks(actions, values, given)
