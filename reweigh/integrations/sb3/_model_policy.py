"""A trained stable-baselines3 model as a Policy."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.vec_env import VecNormalize

from reweigh._support.files import PathLike
from reweigh._support.validation import as_mask
from reweigh.data.columns import Columns, Contexts, as_contexts, default_names
from reweigh.data.rounds import Header
from reweigh.integrations.sb3._action_draws import algorithm_of, require_known
from reweigh.integrations.sb3._envs import as_observations, raw_space, require_finite, stated_names
from reweigh.integrations.sb3._history import past_runs
from reweigh.integrations.sb3._loaded import former_space, warn_of_lost_normalisation
from reweigh.models.featurizer import Featurizer
from reweigh.models.observations import named_after, one_hot
from reweigh.policy.policy import Policy
from reweigh.policy.selectors import best_allowed

_ROWS_AT_ONCE = 8192


def as_policy(
    model: BaseAlgorithm,
    *,
    deterministic: bool = True,
    vec_normalize: VecNormalize | Literal[False] | None = None,
    observation_space: spaces.Space | None = None,
) -> Policy:
    """Freeze a copy of a model as it is now.

    The copy is refused on the rounds that `collect` or a LogCallback saw this very object play. Of
    other training, or of any before `model.save`, nothing is known.

    Args:
        model: PPO, A2C, DQN or MaskablePPO.
        deterministic: Whether to play the best allowed action, as `model.predict` can. Otherwise
            the policy has the model's own distribution, without any floor.
        vec_normalize: For a model that was loaded without its env, the statistics that it was
            trained under, or False to say that there were none.
        observation_space: For such a model, the env's own space. It tells how an image's numbers
            are ordered in a context.

    Returns:
        A policy that takes raw contexts.

    Examples:
        >>> from stable_baselines3 import A2C
        >>> as_policy(A2C("MlpPolicy", "reweigh/Linear-v0"))
        Policy(A2C, deterministic, 5 actions)
    """
    require_known(model)
    if vec_normalize not in (None, False) and not isinstance(vec_normalize, VecNormalize):
        raise ValueError(f"vec_normalize must be a VecNormalize, not {vec_normalize!r}")
    normalizer = model.get_vec_normalize_env() if vec_normalize is None else vec_normalize or None
    if normalizer is None and vec_normalize is None:
        warn_of_lost_normalisation(model)
    if observation_space is None:
        env = model.get_env()
        observation_space = former_space(model) if env is None else raw_space(env)
    elif spaces.flatdim(observation_space) != spaces.flatdim(model.observation_space):
        raise ValueError(f"the model sees {model.observation_space}, not {observation_space}")
    return ModelPolicy(model, deterministic, normalizer, observation_space)


class ModelPolicy(Policy):
    def __init__(
        self,
        model: BaseAlgorithm,
        deterministic: bool,
        normalizer: VecNormalize | None,
        space: spaces.Space,
    ) -> None:
        env = model.get_env()
        self._name, self._n_actions = algorithm_of(model).__name__, int(model.action_space.n)
        self._space = space
        self.action_labels, self.feature_names = (None, None) if env is None else stated_names(env)
        self._deterministic = deterministic
        self._epsilon = min(model.exploration_rate, 1.0) if isinstance(model, DQN) else None
        self._normalizer = copy.deepcopy(normalizer)  # the statistics, and not the env
        self.learned_from = tuple(past_runs(model))
        # The live distribution holds part of a gradient's graph, which cannot be copied.
        stand_ins: dict[int, object] = {id(model.policy.optimizer): None}
        if self._epsilon is None:
            stand_ins[id(model.policy.action_dist)] = CategoricalDistribution(self._n_actions)
        self._network = copy.deepcopy(model.policy, stand_ins)
        self._network.set_training_mode(False)

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        rows = self._rows(contexts)
        allowed = as_mask(mask, len(rows), self._n_actions)
        values = np.empty((len(rows), self._n_actions))
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            values[part] = self._values(rows[part])
        if self._deterministic:
            return best_allowed(values, allowed)
        allowed = np.ones(values.shape, dtype=bool) if allowed is None else allowed
        if self._epsilon is not None:
            even = allowed / allowed.sum(axis=1, keepdims=True)
            return (1 - self._epsilon) * best_allowed(values, allowed) + self._epsilon * even
        logits = torch.from_numpy(np.where(allowed, values, -np.inf))
        return logits.softmax(dim=1).numpy()

    def save(self, path: PathLike) -> None:
        raise ValueError(f"a policy file cannot hold a {self._name} network: use model.save")

    def __repr__(self) -> str:
        kind = "deterministic" if self._deterministic else "stochastic"
        return f"Policy({self._name}, {kind}, {self._n_actions} actions)"

    def _rows(self, contexts: Contexts) -> np.ndarray:
        names = self.feature_names or default_names(spaces.flatdim(self._space))
        observed = named_after(Header((), names, ""), self._space)
        if observed.feature_names != names and isinstance(contexts, Mapping | Columns):
            with suppress(ValueError):  # the columns may also be those of the flat vector
                contexts = one_hot(contexts, observed.feature_names, observed.categories)
        raw = as_contexts(contexts)
        if isinstance(raw, Columns) and self.feature_names is None and not raw.categories:
            raw = raw.matrix  # with no names to go by, columns go by position
        columns = Featurizer.fit(Columns(np.zeros((1, len(names))), names)).select(raw)
        if columns.categories:
            text = next(iter(columns.categories))
            raise ValueError(f"{self._name} takes only numbers, but column {text!r} holds text")
        require_finite(columns.matrix)
        return columns.matrix

    def _values(self, rows: np.ndarray) -> np.ndarray:
        """Q-values or logits."""
        observations = as_observations(self._space, rows)
        if self._normalizer is not None:
            observations = self._normalizer.normalize_obs(observations)
        # This also puts an image's channels where the network has them.
        tensor, _ = self._network.obs_to_tensor(observations)
        with torch.no_grad():
            if self._epsilon is not None:
                return self._network.q_net(tensor).cpu().numpy()
            return self._network.get_distribution(tensor).distribution.logits.cpu().numpy()
