"""A least probability for each allowed action, in what a model samples and in what it trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import CategoricalDistribution

_FORBIDDEN = -1e8  # the logit that sb3-contrib gives a masked action
_ROUNDING = 1e-5  # float32 must not take a probability under the floor

# Of the models that were made by name. Not on them, since `model.save` pickles every attribute.
FLOORS_IN_COLLECT: "WeakKeyDictionary[BaseAlgorithm, float]" = WeakKeyDictionary()


class FlooredDistribution(CategoricalDistribution):
    """`floor` for each allowed action, and the rest shared out by the network's softmax.

    PPO's ratios and A2C's gradients are taken of this too, so they stay on-policy.
    """

    def __init__(self, n_actions: int, floor: float) -> None:
        super().__init__(n_actions)
        self._floor = min(floor * (1 + _ROUNDING), 1 / n_actions)

    def proba_distribution(self, action_logits: torch.Tensor) -> Self:
        self._logits = action_logits
        self.apply_masking(None)
        return self

    def apply_masking(self, masks: np.ndarray | None) -> None:
        allowed = torch.ones_like(self._logits, dtype=torch.bool)
        if masks is not None:
            allowed = torch.as_tensor(masks).to(allowed).reshape(allowed.shape)
        shares = self._logits.masked_fill(~allowed, _FORBIDDEN).softmax(dim=-1)
        rest = (1 - self._floor * allowed.sum(dim=-1, keepdim=True)).clamp(min=0)
        logits = (rest * shares + self._floor).log().masked_fill(~allowed, _FORBIDDEN)
        self.distribution = torch.distributions.Categorical(logits=logits)


def require_floor_fits(floor: float, n_actions: int) -> None:
    if floor * n_actions > 1 + 1e-12:
        raise ValueError(
            f"{n_actions} actions cannot each have a probability of {floor:g}: "
            f"the floor must be at most {1 / n_actions:.6g}"
        )


class Floor:
    """It is on a model only for the moments in which that samples or trains."""

    def __init__(self, model: BaseAlgorithm, least: float) -> None:
        self._model, self.least = model, least
        self._n_actions = int(model.action_space.n)
        require_floor_fits(least, self._n_actions)
        # Q-learning is off-policy, so more exploration needs no correction.
        self.least_epsilon = min(least * self._n_actions * (1 + 1e-12), 1.0)

    @contextmanager
    def on_the_network(self) -> Iterator[None]:
        if not self.least or isinstance(self._model, DQN):
            yield
            return
        policy = self._model.policy
        own, policy.action_dist = (
            policy.action_dist,
            FlooredDistribution(self._n_actions, self.least),
        )
        try:
            yield
        finally:
            policy.action_dist = own

    @contextmanager
    def on_epsilon(self) -> Iterator[None]:
        own = self._model.exploration_rate
        self._model.exploration_rate = max(own, self.least_epsilon)
        try:
            yield
        finally:
            self._model.exploration_rate = own
