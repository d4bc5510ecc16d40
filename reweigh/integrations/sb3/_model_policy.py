"""A trained stable-baselines3 model as a Policy."""

import copy
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.vec_env import VecNormalize

from reweigh._core.columns import Columns, as_contexts, default_names
from reweigh._core.encoder import Encoder
from reweigh._core.policy import Policy, best_allowed
from reweigh._support.files import PathLike
from reweigh._support.validation import as_mask
from reweigh.integrations.sb3._action_draws import algorithm_of, require_known
from reweigh.integrations.sb3._envs import as_observations, raw_space, require_finite, stated_names
from reweigh.integrations.sb3._history import past_runs

_ROWS_AT_ONCE = 8192


def as_policy(model: Any, *, deterministic: bool = True, vec_normalize: Any = None) -> Policy:
    """A frozen copy of PPO, A2C, DQN or MaskablePPO as it is now, which takes raw contexts.

    It plays the model's best allowed action, as `model.predict(deterministic=True)` does.
    Otherwise it has the model's own distribution, without any floor. `vec_normalize` supplies the
    statistics for a model that was loaded without its env.

    It is refused on the rounds that `collect` or a LogCallback saw this very object play. Of
    other training, or of any before `model.save`, nothing is known.
    """
    require_known(model)
    if vec_normalize is not None and not isinstance(vec_normalize, VecNormalize):
        raise ValueError(f"vec_normalize must be a VecNormalize, not {vec_normalize!r}")
    normalizer = vec_normalize or model.get_vec_normalize_env()
    if normalizer is None and not isinstance(model, DQN) and model._last_original_obs is not None:
        warnings.warn(
            "This model was trained under VecNormalize and no longer has it. If that scaled the "
            "observations, pass it as vec_normalize=, or the policy is not the one trained.",
            stacklevel=2,
        )
    return ModelPolicy(model, deterministic, normalizer)


class ModelPolicy(Policy):
    def __init__(self, model: Any, deterministic: bool, normalizer: Any) -> None:
        env = model.get_env()
        self._name, self._n_actions = algorithm_of(model).__name__, int(model.action_space.n)
        self._space = model.observation_space if env is None else raw_space(env)
        self.action_labels, self.feature_names = (None, None) if env is None else stated_names(env)
        self._deterministic = deterministic
        self._epsilon = min(model.exploration_rate, 1.0) if isinstance(model, DQN) else None
        self._normalizer = copy.deepcopy(normalizer)  # the statistics, and not the env
        self.learned_from = tuple(past_runs(model))
        # The live distribution holds part of a gradient's graph, which cannot be copied.
        stand_ins: dict[int, Any] = {id(model.policy.optimizer): None}
        if self._epsilon is None:
            stand_ins[id(model.policy.action_dist)] = CategoricalDistribution(self._n_actions)
        self._network = copy.deepcopy(model.policy, stand_ins)
        self._network.set_training_mode(False)

    def probabilities(self, contexts: Any, mask: Any = None) -> np.ndarray:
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

    def _rows(self, contexts: Any) -> np.ndarray:
        raw = as_contexts(contexts)
        names = self.feature_names or default_names(spaces.flatdim(self._space))
        if isinstance(raw, Columns) and self.feature_names is None and not raw.categories:
            raw = raw.matrix  # with no names to go by, columns go by position
        columns = Encoder.fit(Columns(np.zeros((1, len(names))), names)).select(raw)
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
        tensor, _ = self._network.obs_to_tensor(observations)
        with torch.no_grad():
            if self._epsilon is not None:
                return self._network.q_net(tensor).cpu().numpy()
            return self._network.get_distribution(tensor).distribution.logits.cpu().numpy()
