"""One way to play rounds against any Gymnasium env, single or vector."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, TypeAlias, TypeVar

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from reweigh._core.columns import default_names
from reweigh._support.labels import Label, as_labels
from reweigh._support.validation import as_mask
from reweigh.envs._base import BanditEnv, draws_in_bulk

AnyEnv: TypeAlias = gymnasium.Env | VectorEnv
Observed = tuple[np.ndarray, np.ndarray | None]  # contexts, masks
Outcome = tuple[np.ndarray, np.ndarray | None]  # rewards, regrets
_CHECKERS = (OrderEnforcing, PassiveEnvChecker)


def env_name(env: AnyEnv) -> str:
    spec = getattr(env.unwrapped, "spec", None)
    return str(spec.id) if spec is not None else type(env.unwrapped).__name__


def env_spaces(env: AnyEnv) -> tuple[spaces.Space, spaces.Discrete]:
    """One round's observation and action spaces."""
    if isinstance(env, VectorEnv):
        observations, actions = env.single_observation_space, env.single_action_space
    elif isinstance(env, gymnasium.Env):
        observations, actions = env.observation_space, env.action_space
    else:
        raise ValueError(f"a Gymnasium env or vector env is needed, not {env!r}")
    if not isinstance(actions, spaces.Discrete):
        raise ValueError(f"{env_name(env)} must have a Discrete action space, not {actions}")
    return observations, actions


def env_names(env: AnyEnv) -> tuple[tuple[Label, ...], tuple[str, ...]]:
    """The env's action labels and feature names, where it has ones that fit its spaces."""
    observations, actions = env_spaces(env)
    first, count, width = int(actions.start), int(actions.n), spaces.flatdim(observations)
    labels = getattr(env.unwrapped, "action_labels", ())
    names = getattr(env.unwrapped, "feature_names", ())
    return (
        as_labels(labels) if len(labels) == count else tuple(range(first, first + count)),
        tuple(map(str, names)) if len(names) == width else default_names(width),
    )


def bare_env(env: AnyEnv) -> AnyEnv:
    """What lies under the two checking wrappers of `gymnasium.make`, which change nothing."""
    while isinstance(env, gymnasium.Wrapper) and type(env) in _CHECKERS and not is_patched(env):
        env = env.env
    return env


def is_patched(instance: object) -> bool:
    """Whether a method was replaced on this very object."""
    return any(callable(getattr(type(instance), name, None)) for name in vars(instance))


def stated_regret(info: Mapping[str, Any], reward: Any) -> Any:
    """None if a wrapper has changed the reward, since the regret is then in other units."""
    if "regret" not in info:
        return None
    paid = info.get("reward", reward)
    unchanged = np.all(np.abs(paid - reward) <= 1e-6 * np.abs(paid))  # float32 changes no unit
    return info["regret"] if unchanged else None


def multi_step_error(name: str) -> ValueError:
    return ValueError(
        f"{name} is a multi-step env: its episode did not end after one step. "
        "A bandit's episode is one round, whose step returns terminated=True"
    )


Env = TypeVar("Env", bound=AnyEnv)


class Source(ABC, Generic[Env]):
    """Shows rounds, then takes their actions. `width` of them are played side by side."""

    width = 1

    def __init__(self, env: Env, seed: int) -> None:
        self.env = env
        self._observations, self._actions = env_spaces(env)
        self._seed: int | None = seed

    @abstractmethod
    def observe(self, most: int) -> Observed:
        """The next rounds: at least one, and at most `most`."""

    @abstractmethod
    def act(self, actions: np.ndarray) -> Outcome: ...

    def _reset(self) -> tuple[Any, dict[str, Any]]:
        seed, self._seed = self._seed, None
        return self.env.reset(seed=seed)

    def _flat(self, observation: Any) -> np.ndarray:
        if not isinstance(self._observations, spaces.Box):
            observation = spaces.flatten(self._observations, observation)
        return np.array(observation, dtype=np.float64).ravel()

    def _masks(self, masks: object, rows: int) -> np.ndarray | None:
        return as_mask(masks, rows, int(self._actions.n))


class BulkSource(Source[BanditEnv]):
    """A built-in env, which draws many rounds at once exactly as it would one by one."""

    def __init__(self, env: BanditEnv, seed: int) -> None:
        super().__init__(env, seed)
        env._seed(seed)

    def observe(self, most: int) -> Observed:
        self.drawn = self.env._draw(most)
        return self.drawn.contexts.astype(np.float64, copy=False), self.drawn.masks

    def act(self, actions: np.ndarray) -> Outcome:
        cells = np.arange(len(actions)) * self.env.n_actions + actions
        return self.drawn.rewards.take(cells), self.drawn.regrets.take(cells)


class SingleSource(Source[gymnasium.Env]):
    def __init__(self, env: gymnasium.Env, seed: int) -> None:
        super().__init__(env, seed)
        # Ours always has `action_masks`, and says in its info whether it has any.
        ours = isinstance(env.unwrapped, BanditEnv)
        method = (
            env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
        )
        inherited = ours and getattr(method, "__func__", None) is BanditEnv.action_masks
        self._ask_mask = None if inherited else method

    def observe(self, most: int) -> Observed:
        observation, info = self._reset()
        mask = info.get("action_mask")
        if mask is None and self._ask_mask is not None:
            mask = self._ask_mask()
        return self._flat(observation)[None], self._masks(mask, 1)

    def act(self, actions: np.ndarray) -> Outcome:
        _, reward, terminated, truncated, info = self.env.step(
            int(actions[0] + self._actions.start)
        )
        if not (terminated or truncated):
            raise multi_step_error(env_name(self.env))
        regret = stated_regret(info, reward)
        rewards = np.array(reward, dtype=np.float64).reshape(1)
        return rewards, None if regret is None else np.array([regret], dtype=np.float64)


class VectorSource(Source[VectorEnv]):
    def __init__(self, env: VectorEnv, seed: int) -> None:
        super().__init__(env, seed)
        self.width = env.num_envs
        self._resets_itself = env.metadata.get("autoreset_mode") == AutoresetMode.SAME_STEP
        self._next: tuple[Any, Mapping[str, Any]] | None = None

    def observe(self, most: int) -> Observed:
        # Resetting by hand avoids the fake step that NEXT_STEP spends on it.
        observations, info = self._next or self._reset()
        rows = [self._flat(each) for each in iterate(self.env.observation_space, observations)]
        self._allowed = self._masks(self._stated_masks(info), self.width)
        return np.array(rows[:most]), None if self._allowed is None else self._allowed[:most]

    def act(self, actions: np.ndarray) -> Outcome:
        # A last, short step still needs an allowed action for each env, though none is logged.
        padded = (
            np.zeros(self.width, int) if self._allowed is None else self._allowed.argmax(axis=1)
        )
        padded[: len(actions)] = actions
        observations, rewards, terminated, truncated, info = self.env.step(
            padded + self._actions.start
        )
        if not np.logical_or(terminated, truncated).all():
            raise multi_step_error(env_name(self.env))
        self._next = (observations, info) if self._resets_itself else None
        regrets = stated_regret(info.get("final_info", info), rewards)
        kept = slice(len(actions))
        return (
            np.array(rewards, dtype=np.float64)[kept],
            None if regrets is None else np.array(regrets, dtype=np.float64)[kept],
        )

    def _stated_masks(self, info: Mapping[str, Any]) -> object:
        if "action_mask" in info:
            stated = info.get("_action_mask", np.ones(self.width, dtype=bool))
            everything = np.ones(self._actions.n)
            pairs = zip(info["action_mask"], stated, strict=True)
            return [mask if has_one else everything for mask, has_one in pairs]
        inner = self.env.unwrapped
        if hasattr(inner, "call") and all(inner.call("has_wrapper_attr", "action_masks")):
            masks = np.array(inner.call("action_masks"))
            return None if masks.all() else masks
        return None


def open_source(env: AnyEnv, seed: int) -> Source:
    env_spaces(env)
    if isinstance(env, VectorEnv):
        return VectorSource(env, seed)
    bare = bare_env(env)
    if isinstance(bare, BanditEnv) and draws_in_bulk(bare) and not is_patched(bare):
        return BulkSource(bare, seed)
    return SingleSource(env, seed)
