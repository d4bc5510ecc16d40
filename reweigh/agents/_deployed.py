"""A fixed policy as an agent."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.validation import as_floats, as_mask, real_number
from reweigh.agents._agent import Agent
from reweigh.data.columns import Contexts, as_contexts
from reweigh.data.lineage import Lineage, learned_from
from reweigh.data.log import BanditLog
from reweigh.data.offers import GivenCandidates, OfferNames, with_offers
from reweigh.policy.adapt import adapt, as_policy, is_sb3
from reweigh.policy.learned import LearnedPolicy
from reweigh.protocols import PolicyLike


class Deployed(Agent):
    """A fixed policy that explores, so that its log can be learned from in turn.

    It explores every action that is allowed, also one for which the policy's log had no support,
    since that is how the next log gets some. It keeps to the policy's `max_share`.

    Args:
        policy: The policy, whose action gets 1 - ε.
        epsilon: ε, which the other allowed actions share equally. One whose `max_share` is under
            1/K is explored less. For amounts, it is the share of draws that are uniform.
        n_actions: K, for a policy that has no `action_labels`.
    """

    def __init__(
        self, policy: PolicyLike, *, epsilon: float = 0.1, n_actions: int | None = None
    ) -> None:
        self.policy = as_policy(policy) if is_sb3(policy) else policy
        self.epsilon = real_number("epsilon", epsilon, 0, 1)
        own = adapt(self.policy)
        self.action_labels, self.feature_names = own.action_labels, own.feature_names
        if own.grid is not None:
            self.grid, self.action_range = own.grid.finer, own.grid.ends
            self.action_labels = self.grid.labels
        if self.action_labels is not None:
            n_actions = len(self.action_labels)
        if n_actions is None:
            raise ValueError("this policy has no action_labels, so Deployed needs n_actions")
        super().__init__(n_actions)

    @property
    def learned_from(self) -> tuple[Lineage, ...]:
        """The rounds that its policy learned from."""
        return learned_from(self.policy)

    @property
    def takes_candidates(self) -> bool:
        """Whether its policy can be told of them."""
        return self.grid is None and adapt(self.policy).takes_candidates

    def probabilities(
        self,
        contexts: Contexts,
        mask: ArrayLike | None = None,
        candidates: GivenCandidates | None = None,
    ) -> np.ndarray:
        """Give g_t.

        Args:
            contexts: A row for each round.
            mask: Which actions each row allows, with shape (n, K) or (K,).
            candidates: The actions on offer, in any form that `Policy.predict` takes.

        Returns:
            An (n, K) matrix of distributions, or one with a column for each candidate.
        """
        own = self.policy
        if self.grid is not None:
            if mask is not None or candidates is not None:
                raise ValueError(f"{self!r} plays amounts, which take no mask or candidates")
            given = adapt(own).distribution_on(self.grid, as_contexts(contexts))
            return (1 - self.epsilon) * given + self.epsilon * self.grid.uniform
        known = (
            (own.offer_names, own.catalogue)
            if isinstance(own, LearnedPolicy)
            else (OfferNames(), None)
        )
        shown, offers = (
            (contexts, None) if candidates is None else with_offers(contexts, candidates, *known)
        )
        if offers is None:
            given = as_floats("the policy's probabilities", adapt(own).stated(contexts, mask))
            allowed = as_mask(mask, len(given), self.n_actions)
        else:
            offers = offers.within(as_mask(mask, *offers.shape))
            given = adapt(own).on_offer(as_contexts(shown), offers)
            allowed = offers.mask
        if allowed is None:
            allowed = np.ones(given.shape, dtype=bool)
        others = allowed.sum(axis=1, keepdims=True) - 1
        epsilon = np.minimum(self.epsilon, others / (others + 1))
        weights: np.ndarray = allowed
        if isinstance(own, LearnedPolicy) and own.budget:
            limited = own.described(offers, len(given)).columns_in(own.budget.labels)
            weights = (others + 1) * _evenly_within(
                np.append(own.budget.limits, 1)[limited] * allowed
            )
        moved = weights - given * (weights.sum(axis=1, keepdims=True) - others)
        return (1 - epsilon) * given + epsilon * moved / np.maximum(others, 1)

    def update(
        self,
        contexts: Contexts,
        actions: ArrayLike,
        rewards: ArrayLike,
        propensities: ArrayLike | None = None,
        candidates: GivenCandidates | None = None,
    ) -> None:
        """Do nothing, as a deployed policy does not learn.

        Args:
            contexts: Not used.
            actions: Not used.
            rewards: Not used.
            propensities: Not used.
            candidates: Not used.
        """

    def warm_start(self, log: BanditLog, **names: object) -> Self:
        """Do nothing, as a deployed policy does not learn.

        Args:
            log: Not used.
            **names: Not used.

        Returns:
            The agent itself.
        """
        return self

    def __repr__(self) -> str:
        learned = isinstance(self.policy, LearnedPolicy)
        name = repr(self.policy) if learned else type(self.policy).__name__
        return f"Deployed({name}, epsilon={self.epsilon})"


def _evenly_within(limits: np.ndarray) -> np.ndarray:
    """In each row, the most even shares that keep to these limits, and add up to 1 if they can.

    Exploring mixes the policy with these shares, so the mixture keeps to the limits as both do.
    """
    ordered = np.sort(limits, axis=1)
    left = 1 - (ordered.cumsum(axis=1) - ordered)
    level = (left / np.arange(limits.shape[1], 0, -1)).max(axis=1, keepdims=True)
    return np.minimum(limits, level)
