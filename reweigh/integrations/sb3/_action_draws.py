"""The algorithms whose way of drawing actions is known, and the g_t of each of their steps."""

import sys
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.dqn.policies import DQNPolicy

_DRAWING_METHODS = (
    "forward",
    "predict",
    "_predict",
    "get_distribution",
    "evaluate_actions",
    "_get_action_dist_from_latent",
)
_TOLERANCE = 1e-3


class ActionDraw(NamedTuple):
    """One step of a model, with a row for each env."""

    probabilities: np.ndarray
    masks: np.ndarray | None
    actions: np.ndarray


class Borrowed(BaseAlgorithm):
    """A base of the subclass that a model has while it is supervised."""

    algorithm: ClassVar[type[BaseAlgorithm]]


def algorithm_of(model: BaseAlgorithm) -> type[BaseAlgorithm]:
    """The model's own class."""
    return model.algorithm if isinstance(model, Borrowed) else type(model)


def takes_masks(model: BaseAlgorithm) -> bool:
    return algorithm_of(model).__name__ == "MaskablePPO"


def require_known(model: BaseAlgorithm) -> None:
    """Refuse a model that may draw its actions in a way of its own."""
    policy_types = {PPO: ActorCriticPolicy, A2C: ActorCriticPolicy, DQN: DQNPolicy}
    if "sb3_contrib" in sys.modules:
        from sb3_contrib import MaskablePPO
        from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy

        policy_types[MaskablePPO] = MaskableActorCriticPolicy
    name = algorithm_of(model).__name__
    if (policy_type := policy_types.get(algorithm_of(model))) is None:
        raise ValueError(
            f"{name} is not supported: probabilities are exact only for PPO, A2C, DQN and "
            "MaskablePPO themselves. Any other algorithm, a subclass too, may draw its actions "
            "differently, and a propensity is never guessed"
        )
    if not isinstance(model.action_space, spaces.Discrete) or model.action_space.start:
        raise ValueError(
            f"{name} needs a Discrete action space that starts at 0, not {model.action_space}"
        )
    replaced = [
        f"{name}.{method}" for method in ("predict", "_sample_action") if method in vars(model)
    ]
    replaced += [
        f"{type(model.policy).__name__}.{method}"
        for method in _DRAWING_METHODS
        if method in vars(model.policy)
        or getattr(type(model.policy), method, None) is not getattr(policy_type, method, None)
    ]
    if replaced:
        raise ValueError(
            f"{replaced[0]} replaces how {name} draws its actions, so their probabilities are "
            "unknown. A network of your own, through policy_kwargs, is fine"
        )


def present_draw(
    model: BaseAlgorithm, chosen: np.ndarray, masks: np.ndarray | None, least_epsilon: float
) -> ActionDraw:
    """What the model has just drawn from. Ask before anything else can change it."""
    actions = np.array(chosen, dtype=np.int64).ravel()
    if isinstance(model, DQN):
        return ActionDraw(_epsilon_greedy(model, len(actions), least_epsilon), None, actions)
    with torch.no_grad():
        masking = {} if masks is None else {"action_masks": masks}
        observations = obs_as_tensor(model._last_obs, model.device)
        drawn_from = model.policy.get_distribution(observations, **masking).distribution
    given = drawn_from.probs.cpu().numpy().astype(np.float64)
    allowed = None if masks is None or masks.all() else masks
    return ActionDraw(given / given.sum(axis=1, keepdims=True), allowed, actions)


def require_as_stated(model: BaseAlgorithm, draw: ActionDraw, log_probs: torch.Tensor) -> None:
    """Check a draw against the log-probabilities that an on-policy algorithm kept of it."""
    chosen = draw.probabilities[np.arange(len(draw.actions)), draw.actions]
    if not np.allclose(chosen, log_probs.exp().cpu().numpy(), rtol=_TOLERANCE, atol=0):
        raise _noisy_network(model)


def require_steady_values(model: BaseAlgorithm) -> None:
    """Refuse a DQN that explores by noise in its network, which no ε describes."""
    model.policy.set_training_mode(False)
    observations, _ = model.policy.obs_to_tensor(model._last_obs)
    with torch.no_grad():
        first, second = model.q_net(observations), model.q_net(observations)
    if not torch.allclose(first, second, equal_nan=True):
        raise _noisy_network(model)


def _epsilon_greedy(model: BaseAlgorithm, rows: int, least: float) -> np.ndarray:
    """Unlike our own ε-greedy, DQN spreads ε over all actions, the greedy one included."""
    n_actions = int(model.action_space.n)
    warming_up = model.num_timesteps < model.learning_starts
    epsilon = 1.0 if warming_up else min(max(float(model.exploration_rate), least), 1.0)
    given = np.full((rows, n_actions), epsilon / n_actions)
    if epsilon < 1:
        greedy, _ = model.policy.predict(model._last_obs, deterministic=True)
        given[np.arange(rows), greedy] += 1 - epsilon
    return given


def _noisy_network(model: BaseAlgorithm) -> ValueError:
    return ValueError(
        f"the network of this {algorithm_of(model).__name__} answers differently when asked twice "
        "about one context, so the probabilities of its actions are unknown"
    )
