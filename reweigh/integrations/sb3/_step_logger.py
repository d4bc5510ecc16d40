"""What `LogCallback` and `collect` share: following a model's steps, and passing them on."""

import math
import time
from abc import abstractmethod
from numbers import Real

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback

from reweigh._support.validation import real_number, refuse_rows
from reweigh.callbacks import Notifier
from reweigh.data.rounds import Rounds, join_rounds
from reweigh.integrations.sb3._action_draws import (
    require_as_stated,
    require_known,
    require_steady_values,
)
from reweigh.integrations.sb3._history import PlayedRounds
from reweigh.integrations.sb3._supervision import PlayedStep, Supervision

_BLOCK_SECONDS = 0.2

ShownAndPaid = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # contexts, rewards, regrets


class StepLogger(BaseCallback):
    """Turns each step into rounds, and hands those to `_deliver` in blocks."""

    def __init__(self, floor: float | None, notifier: Notifier) -> None:
        super().__init__()
        self._floor = 0.0 if floor is None else real_number("floor", floor, 0, 1)
        self._notifier, self._next_look = notifier, notifier.rounds_to_next_look
        self._unsent: list[Rounds] = []
        self._played = self._sent = 0
        self._batch = -1
        self._stopped = False
        self._history = PlayedRounds()
        self._supervision: Supervision

    @abstractmethod
    def _outcome(self, step: PlayedStep) -> ShownAndPaid:
        """What the env showed and paid in the step just played."""

    @abstractmethod
    def _deliver(self, block: Rounds) -> bool:
        """Take a block, and say whether to stop."""

    def _init_callback(self) -> None:
        require_known(self.model)
        if self.parent is not None:
            raise _skipped_steps(f"a {type(self.parent).__name__} calls this LogCallback")
        self._supervision, self._steps = Supervision.of(self.model), 0

    def on_training_start(self, locals_: dict[str, object], globals_: dict[str, object]) -> None:
        with self._supervision.in_force():  # which ends if this is refused
            super().on_training_start(locals_, globals_)

    def _on_training_start(self) -> None:
        self._history.follow(self.model)
        if isinstance(self.model, DQN):
            require_steady_values(self.model)
            # SB3 gives this space the env's own seed, which ties random actions to the contexts.
            space = self.model.action_space
            space.seed(int(space.np_random.integers(2**62)))
        if self._floor:
            self._supervision.impose_floor(self._floor)
        self._stopped = False
        self._sent_at = self._paused_at = time.monotonic()
        self._pause = math.inf

    def _on_rollout_start(self) -> None:
        self._batch += 1
        if self._played:
            self._pause = time.monotonic() - self._paused_at
        stated = self.logger.name_to_value
        if losses := {
            key: float(stated[key])
            for key in stated
            if key.startswith("train/") and isinstance(stated[key], Real)
        }:
            self._notifier.on_step("collect", {"round": self._played, **losses})

    def _on_rollout_end(self) -> None:
        self._paused_at = time.monotonic()
        # The model now trains, probably for as long as it did last time.
        if self._paused_at + self._pause > self._sent_at + _BLOCK_SECONDS:
            self._send()

    def _on_training_end(self) -> None:
        self._supervision.end()
        self._send()

    def _record_step(self, most: int | None = None) -> None:
        step, self._steps = self._supervision.last_step, self._steps + 1
        if step is None or step.number != self._steps:
            raise _skipped_steps("this LogCallback was called")
        if not isinstance(self.model, DQN):
            require_as_stated(self.model, step.draw, self.locals["log_probs"])
        contexts, rewards, regrets = self._outcome(step)
        refuse_rows(
            ~np.isfinite(rewards),
            lambda row: f"the env paid {rewards[row]}, not a finite reward",
            self._played,
        )
        if isinstance(self.model, DQN) and self.locals["num_collected_steps"] > 1:
            self._batch += 1  # one coin serves a step's envs, so each step is a batch
        given, masks, actions = step.draw
        propensities = given[np.arange(len(actions)), actions]
        batches = np.full(len(actions), self._batch)
        rounds = Rounds(contexts, actions, rewards, propensities, batches, given, masks, regrets)
        self._unsent.append(rounds if most is None else rounds.cut(0, most))
        self._history.add(self._unsent[-1])
        self._played += self._unsent[-1].size
        look = self._next_look(self._sent) or math.inf
        if self._played - self._sent >= look or time.monotonic() > self._sent_at + _BLOCK_SECONDS:
            self._send()

    def _send(self) -> None:
        while self._unsent and not self._stopped:
            held = join_rounds(self._unsent)
            block = held.cut(0, self._next_look(self._sent) or held.size)
            self._unsent = [held.cut(block.size, held.size)] if block.size < held.size else []
            self._sent += block.size
            self._stopped = self._deliver(block)
        self._sent_at = time.monotonic()


def _skipped_steps(how: str) -> ValueError:
    return ValueError(
        f"{how} only now and then, and a log must have every step. Pass it to learn itself, "
        "alone or in a list"
    )
