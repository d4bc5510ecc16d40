"""`collect` for a stable-baselines3 model: it trains as usual, on the env that it is lent."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.utils import set_random_seed

from reweigh._support.sampling import spawn_streams
from reweigh.callbacks import Notifier
from reweigh.data.rounds import Rounds
from reweigh.integrations.sb3._action_draws import (
    algorithm_of,
    require_known,
    takes_masks,
)
from reweigh.integrations.sb3._envs import SourceVecEnv, playing_width
from reweigh.integrations.sb3._floor import FLOORS_IN_COLLECT
from reweigh.integrations.sb3._settings import resolved_settings
from reweigh.integrations.sb3._step_logger import ShownAndPaid, StepLogger
from reweigh.integrations.sb3._supervision import PlayedStep
from reweigh.online.collecting.sources import AnyEnv, env_name, open_source


def shares_draws(env: AnyEnv, model: BaseAlgorithm) -> bool:
    """Whether one coin decides for several rounds, as DQN's does for all envs of a step."""
    require_known(model)
    return isinstance(model, DQN) and playing_width(open_source(env, 0), model.n_envs) > 1


def collect_model(
    env: AnyEnv,
    model: BaseAlgorithm,
    *,
    rounds: int,
    seed: int,
    sink: Callable[[Rounds], bool],
    notifier: Notifier,
    config: Mapping[str, object],
) -> None:
    """Train `model` on `env`, and hand exactly `rounds` rounds to `sink`, unless it says stop."""
    require_known(model)
    env_seed, draws = spawn_streams(seed)
    source = open_source(env, env_seed)
    lent = SourceVecEnv(env, source, playing_width(source, model.n_envs))
    floor = FLOORS_IN_COLLECT.get(model)
    collector = _Collector(lent, env_name(env), rounds, sink, notifier, floor)
    resolved = {
        "num_envs": lent.num_envs,
        "floor": floor,
        "agent_settings": resolved_settings(model),
    }
    notifier.on_start("collect", rounds, {**config, **resolved})
    with own_randomness(), _lending(model, lent, env_name(env)):
        set_random_seed(int(draws.integers(2**31)))
        model.action_space.seed(int(draws.integers(2**62)))
        try:
            model.learn(rounds, callback=collector, reset_num_timesteps=False)
        finally:
            collector.close()


@contextlib.contextmanager
def own_randomness() -> Iterator[None]:
    """SB3 seeds and draws from the global generators, which the caller gets back as they were."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        # Asked for all of them, torch would start up every GPU.
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


class _Collector(StepLogger):
    def __init__(
        self,
        env: SourceVecEnv,
        name: str,
        rounds: int,
        sink: Callable[[Rounds], bool],
        notifier: Notifier,
        floor: float | None,
    ) -> None:
        super().__init__(floor, notifier)
        self._env, self._name, self._rounds, self._sink = env, name, rounds, sink

    def close(self) -> None:
        try:
            if self._played:
                self._on_training_end()
        finally:
            self._history.keep_only_lineage()

    def _on_step(self) -> bool:
        if self._stopped:
            return False
        self._record_step(self._rounds - self._played)
        # After a full last rollout the model trains once more, and then ends by itself.
        ends_rollout = self.locals.get("n_steps", 0) + 1 == self.locals.get("n_rollout_steps")
        return not self._stopped and (self._played < self._rounds or ends_rollout)

    def _outcome(self, step: PlayedStep) -> ShownAndPaid:
        contexts, masks, rewards, regrets = self._env.played
        if masks is not None and not masks.all() and not takes_masks(self.model):
            raise ValueError(
                f"{self._name} forbids some actions, and {algorithm_of(self.model).__name__} "
                "ignores masks: use MaskablePPO (maskable-ppo)"
            )
        return contexts, rewards, regrets

    def _deliver(self, block: Rounds) -> bool:
        return self._sink(block)


@contextlib.contextmanager
def _lending(model: BaseAlgorithm, env: SourceVecEnv, name: str) -> Iterator[None]:
    """Put `env` in the place of the model's own, under the same running normalisation."""
    buffer = "replay_buffer" if isinstance(model, DQN) else "rollout_buffer"
    own = {key: getattr(model, key) for key in ("env", "n_envs", "_vec_normalize_env", buffer)}
    try:
        try:
            if (normalizer := copy.copy(model.get_vec_normalize_env())) is not None:
                normalizer.set_venv(env)  # the copy shares the statistics, and has no env
            model.n_envs = env.num_envs
            model.set_env(normalizer or env)
        except (AssertionError, ValueError) as error:
            raise ValueError(f"the model was made for another env than {name}: {error}") from error
        if env.num_envs != own["n_envs"]:
            setattr(model, buffer, _fresh(model, buffer))
        yield
    finally:
        vars(model).update(own, _last_obs=None)


def _fresh(model: BaseAlgorithm, buffer: str) -> BaseBuffer:
    """An empty buffer for the model's present number of envs."""
    twin = copy.copy(model)
    vars(twin).update({buffer: None, "seed": None})
    twin._setup_model()
    return getattr(twin, buffer)
