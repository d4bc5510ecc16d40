"""Envs whose actions are the places of an offer, which the observation describes."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from reweigh._support.labels import Label
from reweigh.data.candidates import Candidates, Catalogue
from reweigh.data.columns import Columns
from reweigh.envs._bandit_env import BanditEnv
from reweigh.policy.adapt import adapt
from reweigh.protocols import PolicyLike

_UNIT = 2.0**-40  # of an item's number in an observation: exact, and too small to sway a network


class OfferEnv(BanditEnv):
    """An observation is the context, and then for each place an item's number and its features.

    Any agent can so play it by place. One that takes `candidates` is shown those instead, and the
    log of either has them.
    """

    _context_width: int

    @abstractmethod
    def contexts_of(self, observations: np.ndarray) -> Columns: ...

    @abstractmethod
    def _described(self, items: np.ndarray) -> tuple[Sequence[Label], Columns]:
        """These items' labels and features."""

    def items_in(self, observations: np.ndarray) -> np.ndarray:
        """The number of the item in each place, or -1."""
        step = (observations.shape[1] - self._context_width) // self.n_actions
        return (observations[:, self._context_width :: step] / _UNIT).round().astype(np.int64) - 1

    def catalogue(self, items: np.ndarray) -> Catalogue:
        """With a row for each of these items."""
        labels, features = self._described(items)
        places = {label: place for place, label in enumerate(dict.fromkeys(labels))}
        return Catalogue(tuple(places), np.array([places[label] for label in labels]), features)

    def unfold(self, observations: np.ndarray) -> tuple[Columns, Candidates]:
        """The contexts and the candidates that some observations show."""
        offered = self.items_in(observations)
        items = np.unique(offered[offered >= 0])
        rows = np.where(offered >= 0, items.searchsorted(offered), -1)
        return self.contexts_of(observations), Candidates(self.catalogue(items), rows)

    def _folded(self, contexts: np.ndarray, items: np.ndarray, features: np.ndarray) -> np.ndarray:
        """`features` has shape (rounds, places, features)."""
        places = np.concatenate([(items[..., None] + 1) * _UNIT, features], axis=2)
        return np.hstack([contexts, places.reshape(len(items), -1)])

    def _names(self, contexts: Sequence[str], features: Sequence[str], places: int) -> list[str]:
        return [
            *contexts,
            *(f"{a}.{name}" for a in range(places) for name in ("(item)", *features)),
        ]

    def _probabilities(
        self, policy: PolicyLike, contexts: np.ndarray, masks: np.ndarray | None
    ) -> np.ndarray:
        if not adapt(policy).takes_candidates:
            return super()._probabilities(policy, contexts, masks)
        return adapt(policy).on_offer(*self.unfold(contexts))
