"""The law of the amount that a model plays: a normal that is clipped or squashed into its range."""

import math
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from scipy.special import ndtr
from stable_baselines3 import SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.sac.policies import Actor

from reweigh.data.amounts import Grid

_ROUNDING = 5e-7  # of a number, over the few steps in single precision that make an action


def with_bounds(grid: Grid | None, model: BaseAlgorithm) -> Grid | None:
    """The places that it plays. All but SAC clip, which gives each bound a chance of its own."""
    return grid if grid is None or isinstance(model, SAC) else Grid.over(grid.ends, heaps=grid.ends)


def acting_network(model: BaseAlgorithm) -> BasePolicy:
    return model.policy.actor if isinstance(model, SAC) else model.policy


def normal_of(network: BasePolicy, observations: PyTorchObs) -> torch.Tensor:
    """The means and the deviations of its draws, before they are clipped or squashed."""
    with torch.no_grad():
        if isinstance(network, Actor):
            means, log_deviations, _ = network.get_action_dist_params(observations)
            return torch.hstack([means, log_deviations.exp()])
        normal = network.get_distribution(observations).distribution
        return torch.hstack([normal.loc, normal.scale])


class AmountLaw(NamedTuple):
    """A row for each round. The model's own `box` stands for the range of the grid."""

    grid: Grid
    box: spaces.Box
    normal: np.ndarray  # means and deviations
    uniform_share: float = 0.0

    def chances(self) -> np.ndarray:
        """Of each of the grid's places."""
        edges = self.grid.shares_of(np.array(self.grid.edges))
        inside = self._between(edges[:-1], edges[1:])
        return np.hstack([inside, self._tails()]) if self.grid.heaps else inside

    def densities(self, amounts: np.ndarray) -> np.ndarray:
        """Each is the mean over what rounds to the amount, so it also holds where tanh is 1."""
        grid, shares = self.grid, self.grid.shares_of(amounts)[:, None]
        reach = _ROUNDING * max(-grid.low, grid.high, grid.length) / grid.length
        starts, stops = (shares - reach).clip(0, 1), (shares + reach).clip(0, 1)
        inside = self._between(starts, stops) / ((stops - starts) * grid.length)
        columns = (grid.places(amounts) - grid.cells + 1).clip(0)
        return np.hstack([inside, self._tails()])[np.arange(len(amounts)), columns]

    def modes(self) -> np.ndarray:
        """What `predict(deterministic=True)` plays."""
        means, low, high = self.normal[:, 0], self.box.low.item(), self.box.high.item()
        shares = (means - low) / (high - low) if self.grid.heaps else (np.tanh(means) + 1) / 2
        return self.grid.low + self.grid.length * shares.clip(0, 1)

    def _between(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        low, high = self._scores(starts), self._scores(stops)
        # Each tail is taken from its own side, where it keeps its digits.
        drawn = np.where(low > 0, ndtr(-low) - ndtr(-high), ndtr(high) - ndtr(low))
        return (1 - self.uniform_share) * drawn + self.uniform_share * (stops - starts)

    def _tails(self) -> np.ndarray:
        return (1 - self.uniform_share) * ndtr(self._scores(np.array([0.0, 1.0])) * [1, -1])

    def _scores(self, shares: np.ndarray) -> np.ndarray:
        """The standard scores of the draws that end up so far along the range."""
        low, high = self.box.low.item(), self.box.high.item()
        with np.errstate(divide="ignore"):
            draws = low + (high - low) * shares if self.grid.heaps else np.arctanh(2 * shares - 1)
        return (draws - self.normal[:, :1]) / self.normal[:, 1:]


class FlooredNormal(DiagGaussianDistribution):
    """The network's normal, but for a `share` of draws that are uniform over the range.

    PPO's ratios and A2C's gradients are taken of this mixture, so they stay on-policy. The
    entropy, which only rewards a wider normal, is still the normal's.
    """

    def __init__(self, box: spaces.Box, share: float) -> None:
        super().__init__(1)
        self._low, self._high, self._share = box.low.item(), box.high.item(), share

    def sample(self) -> torch.Tensor:
        drawn = super().sample()
        even = torch.empty_like(drawn).uniform_(self._low, self._high)
        return torch.where(torch.rand_like(drawn) < self._share, even, drawn)

    def log_prob(self, actions: torch.Tensor) -> torch.Tensor:
        inside = ((actions >= self._low) & (actions <= self._high)).ravel()
        even = (inside * (self._share / (self._high - self._low))).log()
        return torch.logaddexp(super().log_prob(actions) + math.log(1 - self._share or 1e-30), even)
