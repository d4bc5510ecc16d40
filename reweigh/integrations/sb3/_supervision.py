"""Standing between a model and its env while `learn` runs.

SB3's callbacks hear of a step only afterwards, in turn, and each may change the model, the env or
the step's arrays. So a step is taken down as it happens.

SB3 tells no callback about an exception, and `model.save` pickles whatever is set on the instance.
So the model borrows a subclass, which a checkpoint does not record, and which takes itself off when
an exception passes through it or another `learn` begins.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from reweigh.integrations.sb3._action_draws import ActionDraw, Borrowed, present_draw
from reweigh.integrations.sb3._env_use import EnvUse, shared_env_error
from reweigh.integrations.sb3._envs import raw_rows
from reweigh.integrations.sb3._floor import Floor


class PlayedStep(NamedTuple):
    """A row for each env, with contexts and rewards as they were before VecNormalize."""

    number: int
    contexts: np.ndarray
    draw: ActionDraw
    rewards: np.ndarray
    ended: bool
    infos: list[dict[str, object]]


class Supervision:
    """One call of `learn`, which all of its LogCallbacks share."""

    def __init__(self, model: BaseAlgorithm) -> None:
        self.model, self._algorithm = model, type(model)
        self.env_use = EnvUse(model.get_env())
        self.floor = Floor(model, 0.0)
        self.rollout_env = _RolloutEnv(model.get_env(), self)
        self.last_step: PlayedStep | None = None
        self.shown = np.empty((0, 0))  # the contexts of the next step, once there has been one
        members = {"supervision": self, "algorithm": self._algorithm}
        model.__class__ = type(self._algorithm.__name__, (_Supervised, self._algorithm), members)

    @classmethod
    def of(cls, model: BaseAlgorithm) -> "Supervision":
        return model.supervision if isinstance(model, _Supervised) else cls(model)

    def impose_floor(self, floor: float) -> None:
        if self.floor.least:
            raise ValueError("this model already has a floor: give only one LogCallback a floor")
        self.floor = Floor(self.model, floor)

    def play(self, env: VecEnv, actions: np.ndarray, masks: np.ndarray | None) -> VecEnvStepReturn:
        if self.env_use.by_others:
            raise shared_env_error("another callback has played the training env")
        model, normalizer = self.model, self.model.get_vec_normalize_env()
        contexts = raw_rows(model, model._last_obs) if self.last_step is None else self.shown
        draw = present_draw(model, actions, masks, self.floor.least_epsilon)
        observations, rewards, dones, infos = env.step(actions)
        self.env_use.claim()
        self.shown = raw_rows(model, observations)
        paid = np.array(rewards if normalizer is None else normalizer.get_original_reward(), float)
        number = 1 if self.last_step is None else self.last_step.number + 1
        self.last_step = PlayedStep(number, contexts, draw, paid, dones.all(), [*map(dict, infos)])
        return observations, rewards, dones, infos

    @contextmanager
    def in_force(self) -> Iterator[None]:
        try:
            with self.floor.on_the_network():
                yield
        except BaseException:
            self.end()
            raise

    def end(self) -> None:
        self.model.__class__ = self._algorithm
        self.env_use.stop_counting()


class _RolloutEnv(VecEnvWrapper):
    """The env as the model's rollouts alone see it."""

    def __init__(self, venv: VecEnv, supervision: Supervision) -> None:
        super().__init__(venv)
        self._supervision = supervision
        self._masks: np.ndarray | None = None

    def env_method(self, method_name: str, *arguments: object, **options: object) -> list[object]:
        answers = self.venv.env_method(method_name, *arguments, **options)
        if method_name == "action_masks":
            self._masks = np.array(answers, dtype=bool).reshape(self.num_envs, -1)
        return answers

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        masks, self._masks = self._masks, None
        return self._supervision.play(self.venv, actions, masks)

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()


class _Supervised(Borrowed):
    supervision: ClassVar[Supervision]

    def _setup_learn(self, *arguments: object, **options: object) -> object:
        self.supervision.end()  # of a call in which some callback failed to start
        return self._setup_learn(*arguments, **options)

    def collect_rollouts(self, env: VecEnv, *arguments: object, **options: object) -> object:
        seen = self.supervision.rollout_env
        if env is not seen.venv:
            self.supervision.end()
            raise ValueError("the model's env was replaced during learn, so its log must end here")
        return self._in_force(self.algorithm.collect_rollouts, seen, *arguments, **options)

    def train(self, *arguments: object, **options: object) -> object:
        return self._in_force(self.algorithm.train, *arguments, **options)

    def dump_logs(self, *arguments: object, **options: object) -> object:
        return self._in_force(self.algorithm.dump_logs, *arguments, **options)

    def _sample_action(self, *arguments: object, **options: object) -> object:
        with self.supervision.floor.on_epsilon():
            return self.algorithm._sample_action(self, *arguments, **options)

    def _in_force(
        self, method: Callable[..., object], *arguments: object, **options: object
    ) -> object:
        with self.supervision.in_force():
            return method(self, *arguments, **options)
