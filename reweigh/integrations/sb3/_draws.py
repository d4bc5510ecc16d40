"""How each known algorithm draws its actions: the g_t of a step, and a floor under it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import Actor, SACPolicy

from reweigh.data.amounts import Grid
from reweigh.envs._layout import grid_of
from reweigh.integrations.sb3._amounts import AmountLaw, FlooredNormal, acting_network, normal_of

_DRAWING_METHODS = (
    "forward",
    "predict",
    "_predict",
    "get_distribution",
    "evaluate_actions",
    "_get_action_dist_from_latent",
    "get_action_dist_params",
    "unscale_action",
)
_TOLERANCE = 1e-3
_FORBIDDEN = -1e8  # the logit that sb3-contrib gives a masked action
_ROUNDING = 1e-5  # float32 must not take a probability under the floor


def algorithm_of(model: BaseAlgorithm) -> type[BaseAlgorithm]:
    """The model's own class."""
    return model.algorithm if isinstance(model, _Floored) else type(model)


def require_known(model: BaseAlgorithm) -> None:
    """Refuse a model that may draw its actions in a way of its own."""
    policy_types = {PPO: ActorCriticPolicy, A2C: ActorCriticPolicy, DQN: DQNPolicy, SAC: SACPolicy}
    if "sb3_contrib" in sys.modules:
        from sb3_contrib import MaskablePPO
        from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy

        policy_types[MaskablePPO] = MaskableActorCriticPolicy
    name = algorithm_of(model).__name__
    if (policy_type := policy_types.get(algorithm_of(model))) is None:
        raise ValueError(
            f"{name} is not supported: probabilities are exact only for PPO, A2C, DQN, SAC and "
            "MaskablePPO themselves. Any other algorithm, a subclass too, may draw its actions "
            "differently, and a propensity is never guessed"
        )
    if grid_of(model.action_space, name) is None and model.action_space.start:
        raise ValueError(
            f"{name} needs a Discrete action space that starts at 0, not {model.action_space}"
        )
    if model.use_sde or model.action_noise is not None:
        raise ValueError(
            f"{'use_sde (gSDE)' if model.use_sde else 'action_noise'} is not supported: the exact "
            f"density of {name}'s action is known only without it. A floor explores in its place"
        )
    networks = [(model.policy, policy_type)]
    networks += [(model.policy.actor, Actor)] if isinstance(model, SAC) else []
    replaced = [
        f"{name}.{method}" for method in ("predict", "_sample_action") if method in vars(model)
    ]
    replaced += [
        f"{type(network).__name__}.{method}"
        for network, usual in networks
        for method in _DRAWING_METHODS
        if method in vars(network)
        or getattr(type(network), method, None) is not getattr(usual, method, None)
    ]
    if replaced:
        raise ValueError(
            f"{replaced[0]} replaces how {name} draws its actions, so their probabilities are "
            "unknown. A network of your own, through policy_kwargs, is fine"
        )


def require_steady_values(model: BaseAlgorithm) -> None:
    """Refuse a DQN that explores by noise in its network, which no ε describes."""
    model.policy.set_training_mode(False)
    observations, _ = model.policy.obs_to_tensor(model._last_obs)
    with torch.no_grad():
        first, second = model.q_net(observations), model.q_net(observations)
    if not torch.allclose(first, second, equal_nan=True):
        raise _noisy_network(model)


def softmax_drawn_from(
    model: BaseAlgorithm, actions: np.ndarray, masks: np.ndarray | None, log_probs: torch.Tensor
) -> np.ndarray:
    """An on-policy model's g_t in the step just played, checked against its own `log_probs`."""
    with torch.no_grad():
        masking = {} if masks is None else {"action_masks": masks}
        observations = obs_as_tensor(model._last_obs, model.device)
        drawn_from = model.policy.get_distribution(observations, **masking).distribution
    given = drawn_from.probs.cpu().numpy().astype(np.float64)
    given /= given.sum(axis=1, keepdims=True)
    chosen = given[np.arange(len(actions)), actions]
    if not np.allclose(chosen, log_probs.exp().cpu().numpy(), rtol=_TOLERANCE, atol=0):
        raise _noisy_network(model)
    return given


def epsilon_greedy_drawn_from(model: DQN) -> np.ndarray:
    """DQN's g_t in the step just played. It spreads ε over all actions, the greedy one included."""
    rows, n_actions = model.n_envs, int(model.action_space.n)
    warming_up = model.num_timesteps - rows < model.learning_starts
    epsilon = 1.0 if warming_up else min(_floored_epsilon(model), 1.0)
    given = np.full((rows, n_actions), epsilon / n_actions)
    if epsilon < 1:
        greedy, _ = model.policy.predict(model._last_obs, deterministic=True)
        given[np.arange(rows), greedy] += 1 - epsilon
    return given


def amounts_drawn_from(model: BaseAlgorithm, grid: Grid) -> AmountLaw:
    """The law of the step just played, checked against the normal that the model drew from."""
    if isinstance(model, SAC) and model.num_timesteps - model.n_envs < model.learning_starts:
        return AmountLaw(grid, model.action_space, np.ones((model.n_envs, 2)), 1.0)
    network = acting_network(model)
    used = network.action_dist.distribution
    normal = normal_of(network, network.obs_to_tensor(model._last_obs)[0])
    if not torch.allclose(normal, torch.hstack([used.loc, used.scale])):
        raise _noisy_network(model)
    floor = model.floor if isinstance(model, _Floored) else 0.0
    return AmountLaw(grid, model.action_space, normal.cpu().numpy().astype(np.float64), floor)


def _noisy_network(model: BaseAlgorithm) -> ValueError:
    return ValueError(
        f"the network of this {algorithm_of(model).__name__} answers differently when asked twice "
        "about one context, so the probabilities of its actions are unknown"
    )


def floored_actions(space: spaces.Space) -> int:
    """How many each get the floor. The whole range of an amount counts as one."""
    return int(space.n) if isinstance(space, spaces.Discrete) else 1


def require_floor_fits(floor: float, n_actions: int) -> None:
    if floor * n_actions > 1 + 1e-12:
        raise ValueError(
            f"{n_actions} actions cannot each have a probability of {floor:g}: "
            f"the floor must be at most {1 / n_actions:.6g}"
        )


def impose_floor(model: BaseAlgorithm, floor: float) -> None:
    """For the present call of `learn`."""
    if isinstance(model, _Floored):
        raise ValueError("this model already has a floor: give only one LogCallback a floor")
    require_floor_fits(floor, floored_actions(model.action_space))
    own = type(model)
    model.__class__ = type(own.__name__, (_Floored, own), {"algorithm": own, "floor": floor})


def lift_floor(model: BaseAlgorithm) -> None:
    if isinstance(model, _Floored):
        model.__class__ = model.algorithm


class _Floored(BaseAlgorithm):
    """A base of the subclass that a model borrows while it has a floor.

    A callback cannot do this. SB3 tells it of no exception, so the floor would outlive an
    interrupt, and `model.save` pickles whatever is set on the instance. A checkpoint does not
    record the subclass, which takes itself off when an exception passes or another `learn` begins.
    """

    algorithm: ClassVar[type[BaseAlgorithm]]
    floor: ClassVar[float]

    def _setup_learn(self, *arguments: object, **options: object) -> object:
        lift_floor(self)  # of a call in which some callback failed to start
        return self._setup_learn(*arguments, **options)

    def collect_rollouts(self, *arguments: object, **options: object) -> object:
        with self._in_force():
            return self.algorithm.collect_rollouts(self, *arguments, **options)

    def train(self, *arguments: object, **options: object) -> object:
        with self._in_force():
            return self.algorithm.train(self, *arguments, **options)

    def dump_logs(self, *arguments: object, **options: object) -> object:
        with self._in_force():
            return self.algorithm.dump_logs(self, *arguments, **options)

    def _sample_action(self, *arguments: object, **options: object) -> object:
        """DQN and SAC are off-policy, so more exploration needs no correction."""
        if isinstance(self, SAC):
            actions, scaled = self.algorithm._sample_action(self, *arguments, **options)
            for row in np.flatnonzero(self.action_space.np_random.random(self.n_envs) < self.floor):
                actions[row] = self.action_space.sample()
                scaled[row] = self.policy.scale_action(actions[row])
            return actions, scaled
        own: float = self.exploration_rate
        self.exploration_rate: float = _floored_epsilon(self)
        try:
            return self.algorithm._sample_action(self, *arguments, **options)
        finally:
            self.exploration_rate = own

    @contextmanager
    def _in_force(self) -> Iterator[None]:
        own = None if isinstance(self, DQN | SAC) else self.policy.action_dist
        try:
            if own is not None and isinstance(self.action_space, spaces.Box):
                self.policy.action_dist = FlooredNormal(self.action_space, self.floor)
            elif own is not None:
                self.policy.action_dist = FlooredDistribution(int(self.action_space.n), self.floor)
            yield
        except BaseException:
            lift_floor(self)
            raise
        finally:
            if own is not None:
                self.policy.action_dist = own


def _floored_epsilon(model: DQN) -> float:
    floor = model.floor if isinstance(model, _Floored) else 0.0
    least = min(floor * int(model.action_space.n) * (1 + 1e-12), 1.0)
    return max(float(model.exploration_rate), least)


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
