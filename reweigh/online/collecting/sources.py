"""One way to play rounds against any Gymnasium env, single or vector."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Generic, Protocol, SupportsFloat, TypeAlias, TypeVar, cast, runtime_checkable

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate
from gymnasium.wrappers import FlattenObservation, OrderEnforcing, PassiveEnvChecker

from reweigh._support.labels import Label, as_labels
from reweigh._support.validation import as_mask
from reweigh.data.amounts import Grid
from reweigh.data.arrays import action_count
from reweigh.data.columns import default_names
from reweigh.envs._bandit_env import (
    BanditEnv,
    draw_rounds,
    draws_in_bulk,
    pay,
    seed_rounds,
)
from reweigh.envs._layout import Layout, grid_of
from reweigh.envs._texts import TextLayout, holds_text
from reweigh.envs._vector import BanditVectorEnv

AnyEnv: TypeAlias = gymnasium.Env | VectorEnv
Observed = tuple[np.ndarray, np.ndarray | None]  # contexts, masks
Outcome = tuple[np.ndarray, np.ndarray | None]  # rewards, regrets
Info = Mapping[str, object]
_CHECKERS = (OrderEnforcing, PassiveEnvChecker)
_OBSERVATION_WRAPPERS = (gymnasium.ObservationWrapper, gymnasium.vector.VectorObservationWrapper)
_FLATTENERS = (FlattenObservation, gymnasium.wrappers.vector.FlattenObservation)


@runtime_checkable
class _NamesActions(Protocol):
    action_labels: Sequence[Label]


@runtime_checkable
class _NamesFeatures(Protocol):
    feature_names: Sequence[str]


@runtime_checkable
class _CallsEach(Protocol):
    """A vector env that is made of single ones."""

    def call(self, name: str, *arguments: object) -> Sequence[object]: ...


def env_name(env: AnyEnv) -> str:
    spec = env.unwrapped.spec
    return str(spec.id) if spec is not None else type(env.unwrapped).__name__


def env_spaces(env: AnyEnv) -> tuple[spaces.Space, spaces.Discrete | spaces.Box]:
    """One round's observation and action spaces."""
    if isinstance(env, VectorEnv):
        observations, actions = env.single_observation_space, env.single_action_space
    elif isinstance(env, gymnasium.Env):
        observations, actions = env.observation_space, env.action_space
    else:
        raise ValueError(f"a Gymnasium env or vector env is needed, not {env!r}")
    grid_of(actions, env_name(env))
    return observations, cast(spaces.Discrete | spaces.Box, actions)


def env_grid(env: AnyEnv) -> Grid | None:
    """If its action is a number."""
    return grid_of(env_spaces(env)[1], env_name(env))


def env_names(env: AnyEnv) -> tuple[tuple[Label, ...], tuple[str, ...]]:
    """The env's action labels and feature names, where it has ones that fit its spaces."""
    observations, actions = env_spaces(env)
    inner = env.unwrapped
    labels = inner.action_labels if isinstance(inner, _NamesActions) else ()
    names = inner.feature_names if isinstance(inner, _NamesFeatures) else ()
    if isinstance(actions, spaces.Box):
        labels = cast(Grid, env_grid(env)).labels
    elif len(labels) != action_count(actions.n):
        labels = range(int(actions.start), int(actions.start + actions.n))
    width = 0 if holds_text(observations) else spaces.flatdim(observations)
    return (
        as_labels(labels),
        tuple(map(str, names)) if len(names) == width else default_names(width),
    )


def env_layout(env: AnyEnv) -> Layout:
    """An env's offers can be read only if no wrapper has changed what it shows."""
    own, inner = env_spaces(env), inner_env(env)
    offers = inner._offer_layout if isinstance(inner, BanditEnv) else None
    if offers is not None and own == env_spaces(inner) and not _changes_observations(env):
        return offers
    labels, names = env_names(env)
    layout = TextLayout(labels, own[0]) if holds_text(own[0]) else Layout(labels, names, own[0])
    return layout.on_grid(env_grid(env))


def inner_env(env: AnyEnv) -> AnyEnv:
    """What lies under all wrappers, and under our own vector form."""
    inner = env.unwrapped
    return inner.single_env if isinstance(inner, BanditVectorEnv) else inner


def _changes_observations(env: AnyEnv) -> bool:
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        if isinstance(env, _OBSERVATION_WRAPPERS) and not isinstance(env, _FLATTENERS):
            return True
        env = env.env
    return False


def bare_env(env: AnyEnv) -> AnyEnv:
    """What lies under the two checking wrappers of `gymnasium.make`, which change nothing."""
    while isinstance(env, gymnasium.Wrapper) and type(env) in _CHECKERS and not is_patched(env):
        env = env.env
    return env


def is_patched(instance: object) -> bool:
    """Whether a method was replaced on this very object."""
    return any(callable(getattr(type(instance), name, None)) for name in vars(instance))


def stated_regret(info: Info, reward: SupportsFloat) -> float | None:
    """None if a wrapper has changed the reward, since the regret is then in other units."""
    if "regret" not in info:
        return None
    paid = np.asarray(info.get("reward", reward), dtype=np.float64).item()
    unchanged = abs(paid - np.asarray(reward).item()) <= 1e-6 * abs(paid)  # but for float32
    return np.asarray(info["regret"], dtype=np.float64).item() if unchanged else None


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
        (observations, self.actions), layout = env_spaces(env), env_layout(env)
        self._flat, self._n_actions = partial(layout.row, observations), len(layout.labels)
        self._seed: int | None = seed

    @abstractmethod
    def observe(self, most: int) -> Observed:
        """The next rounds: at least one, and at most `most`."""

    @abstractmethod
    def act(self, actions: np.ndarray) -> Outcome:
        """They are indices from 0, or amounts."""

    def _as_taken(self, actions: np.ndarray) -> np.ndarray:
        if isinstance(self.actions, spaces.Discrete):
            return actions + self.actions.start
        return actions.astype(self.actions.dtype).reshape(len(actions), *self.actions.shape)

    def _mask(self, stated: object) -> np.ndarray | None:
        if isinstance(self.actions, spaces.Discrete):
            return as_mask(stated, self.width, self._n_actions)
        if stated is not None and not np.all(np.asarray(stated)):
            raise ValueError(f"the action of {env_name(self.env)} is a number, which has no mask")
        return None

    def _reset(self) -> tuple[object, Info]:
        seed, self._seed = self._seed, None
        return self.env.reset(seed=seed)


class BulkSource(Source[BanditEnv]):
    """A built-in env, which draws many rounds at once exactly as it would one by one."""

    def __init__(self, env: BanditEnv, seed: int) -> None:
        super().__init__(env, seed)
        seed_rounds(env, seed)

    def observe(self, most: int) -> Observed:
        self.drawn = draw_rounds(self.env, most)
        contexts = self.drawn.contexts
        return contexts.astype(np.result_type(contexts, np.float64), copy=False), self.drawn.masks

    def act(self, actions: np.ndarray) -> Outcome:
        return pay(self.env, self.drawn, actions)


class SingleSource(Source[gymnasium.Env]):
    def __init__(self, env: gymnasium.Env, seed: int) -> None:
        super().__init__(env, seed)
        self._ask_mask = None
        if env.has_wrapper_attr("action_masks"):
            method = env.get_wrapper_attr("action_masks")
            # Ours always has this method, and says in its info whether it has any masks.
            if not (isinstance(method, MethodType) and method.__func__ is BanditEnv.action_masks):
                self._ask_mask = method

    def observe(self, most: int) -> Observed:
        observation, info = self._reset()
        mask = info.get("action_mask")
        if mask is None and self._ask_mask is not None:
            mask = self._ask_mask()
        return self._flat(observation)[None], self._mask(mask)

    def act(self, actions: np.ndarray) -> Outcome:
        taken = self._as_taken(actions)[0, ...]
        action = taken if isinstance(self.actions, spaces.Box) else int(taken)
        _, reward, terminated, truncated, info = self.env.step(action)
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
        self._next: tuple[object, Info] | None = None

    def observe(self, most: int) -> Observed:
        # Resetting by hand avoids the fake step that NEXT_STEP spends on it.
        observations, info = self._next or self._reset()
        rows = [self._flat(each) for each in iterate(self.env.observation_space, observations)]
        self._allowed = self._mask(self._stated_masks(info))
        return np.array(rows[:most]), None if self._allowed is None else self._allowed[:most]

    def act(self, actions: np.ndarray) -> Outcome:
        # A last, short step still needs an allowed action for each env, though none is logged.
        padded = (
            np.resize(actions, self.width) if self._allowed is None else self._allowed.argmax(1)
        )
        padded[: len(actions)] = actions
        observations, rewards, terminated, truncated, info = self.env.step(self._as_taken(padded))
        if not np.logical_or(terminated, truncated).all():
            raise multi_step_error(env_name(self.env))
        self._next = (observations, info) if self._resets_itself else None
        paid = np.array(rewards, dtype=np.float64)[: len(actions)]
        ends = [cast(Info, each.get("final_info", each)) for each in _per_env(info, self.width)]
        regrets = list(map(stated_regret, ends, paid))
        return paid, None if None in regrets else np.array(regrets, dtype=np.float64)

    def _stated_masks(self, info: Info) -> object:
        infos = _per_env(info, self.width)
        if any("action_mask" in each for each in infos):
            return [each.get("action_mask", np.ones(self._n_actions)) for each in infos]
        inner = self.env.unwrapped
        if isinstance(inner, _CallsEach) and all(inner.call("has_wrapper_attr", "action_masks")):
            masks = np.array(inner.call("action_masks"))
            return None if masks.all() else masks
        return None


def _per_env(info: Info | Sequence[Info], width: int) -> Sequence[Info]:
    """What each env of a vector said of its round. `DictInfoToList` gives this form already."""
    if not isinstance(info, Mapping):
        return info
    infos: list[dict[str, object]] = [{} for _ in range(width)]
    for key in info.keys() & {"action_mask", "final_info", "regret", "reward"}:
        column = info[key]
        values = _per_env(column, width) if isinstance(column, Mapping) else np.asarray(column)
        stated = np.broadcast_to(np.asarray(info.get(f"_{key}", True)), width)
        for index in np.flatnonzero(stated).tolist():
            infos[index][key] = values[index]
    return infos


def open_source(env: AnyEnv, seed: int) -> Source:
    if isinstance(env, VectorEnv):
        return VectorSource(env, seed)
    bare = bare_env(env)
    if isinstance(bare, BanditEnv) and draws_in_bulk(bare) and not is_patched(bare):
        return BulkSource(bare, seed)
    return SingleSource(env, seed)
