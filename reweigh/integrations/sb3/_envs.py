"""Between SB3's vector envs and a log's rows: observations, names, and our envs as theirs."""

from collections.abc import Sequence

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, VecTransposeImage
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from reweigh._support.labels import Label, as_labels
from reweigh._support.validation import refuse_rows
from reweigh.online.collecting.sources import BulkSource, Source, env_name, env_names, env_spaces


def raw_space(env: VecEnv) -> spaces.Space:
    """The observations as the env gives them, before SB3 normalises or transposes them."""
    space = env.observation_space
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecNormalize | VecTransposeImage):
            space = env.venv.observation_space
        env = env.venv
    return space


def as_rows(space: spaces.Space, observations: VecEnvObs, count: int) -> np.ndarray:
    """A batch of observations as a new matrix, laid out as `collect` lays out any env's."""
    if isinstance(space, spaces.Dict):
        return np.hstack([as_rows(part, observations[key], count) for key, part in space.items()])
    if isinstance(space, spaces.Box):
        if observations.shape[1:] != space.shape:  # an image, whose channels SB3 put first
            observations = np.moveaxis(observations, 1, -1)
        return np.array(observations, dtype=np.float64).reshape(count, -1)
    each = iterate(batch_space(space, count), observations)
    return np.array([spaces.flatten(space, one) for one in each], dtype=np.float64)


def raw_rows(model: BaseAlgorithm, seen: VecEnvObs) -> np.ndarray:
    """The contexts that the env has just shown, given what the model saw of them."""
    env, normalizer = model.get_env(), model.get_vec_normalize_env()
    raw = seen if normalizer is None else normalizer.get_original_obs()
    return as_rows(raw_space(env), raw, env.num_envs)


def as_observations(space: spaces.Space, rows: np.ndarray) -> VecEnvObs:
    """The inverse of `as_rows`."""
    if isinstance(space, spaces.Box):
        return rows.reshape(len(rows), *space.shape).astype(space.dtype)
    each = [spaces.unflatten(space, row) for row in rows]
    batch: VecEnvObs = create_empty_array(space, len(rows))
    return concatenate(space, each, batch)


def require_finite(contexts: np.ndarray, first_row: int = 0) -> None:
    refuse_rows(
        ~np.isfinite(contexts).all(axis=1),
        lambda _: "a context is missing or infinite, which a stable-baselines3 model cannot take",
        first_row,
    )


def stated_names(env: VecEnv) -> tuple[tuple[Label, ...] | None, tuple[str, ...] | None]:
    """The env's action labels and feature names, where it has ones that fit its spaces."""
    labels, names = _stated(env, "action_labels"), _stated(env, "feature_names")
    return (
        as_labels(labels) if len(labels) == env.action_space.n else None,
        tuple(map(str, names)) if len(names) == spaces.flatdim(raw_space(env)) else None,
    )


def vec_env_name(env: VecEnv) -> str:
    spec = env.get_attr("spec", [0])[0] if env.has_attr("spec") else None
    if spec is not None:
        return str(spec.id)
    inner = getattr(env.unwrapped, "envs", None)
    return env_name(inner[0]) if inner else "the model's env"


def _stated(env: VecEnv, name: str) -> Sequence[object]:
    stated = env.get_attr(name, [0])[0] if env.has_attr(name) else None
    return () if stated is None else stated


def playing_width(source: Source, wanted: int) -> int:
    """How many rounds a step holds. Only a built-in env can show any number at once."""
    return wanted if isinstance(source, BulkSource) else source.width


class SourceVecEnv(VecEnv):
    """Any single or vector Gymnasium env as SB3's VecEnv. It keeps the last step in float64."""

    def __init__(self, env: gymnasium.Env | VectorEnv, source: Source, width: int) -> None:
        labels, names = env_names(env)
        self._attributes: dict[str, object] = {
            "render_mode": None,
            "action_labels": labels,
            "feature_names": names,
            "action_masks": self.action_masks,
        }
        observations, actions = env_spaces(env)
        super().__init__(width, observations, spaces.Discrete(int(actions.n)))
        self._source = source
        self._rounds = 0

    def reset(self) -> VecEnvObs:
        self._contexts, self._masks = self._source.observe(self.num_envs)
        require_finite(self._contexts, self._rounds)
        return as_observations(self.observation_space, self._contexts)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        rewards, regrets = self._source.act(self._actions)
        self.played = self._contexts, self._masks, rewards, regrets
        self._rounds += self.num_envs
        infos = [{"episode": {"r": reward, "l": 1}} for reward in rewards.tolist()]
        return self.reset(), rewards.astype(np.float32), np.ones(self.num_envs, dtype=bool), infos

    def action_masks(self) -> np.ndarray:
        everything = np.ones((self.num_envs, self.action_space.n), dtype=bool)
        return everything if self._masks is None else self._masks

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[object]:
        if attr_name not in self._attributes:
            raise AttributeError(attr_name)
        return [self._attributes[attr_name] for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        self._attributes[attr_name] = value

    def env_method(
        self, method_name: str, *_: object, indices: VecEnvIndices = None, **__: object
    ) -> list[object]:
        self.get_attr(method_name)  # the only method among them is this
        rows = self.action_masks()
        return [rows[index] for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def close(self) -> None:
        """The env is its owner's to close."""
