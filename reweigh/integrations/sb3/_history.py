"""The rounds that a model was seen to play, so that it is never scored on them."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm

from reweigh.data.columns import default_names
from reweigh.data.lineage import Lineage
from reweigh.data.log import BanditLog, held_log
from reweigh.data.rounds import Header, Rounds, content_id, join_rounds
from reweigh.integrations.sb3._envs import raw_space, stated_names
from reweigh.models.observations import as_logged, named_after

_STEPS_A_BLOCK = 1024

# Beside the models and not on them, since `model.save` pickles every attribute.
_HISTORIES: "WeakKeyDictionary[BaseAlgorithm, list[PlayedRounds]]" = WeakKeyDictionary()


class PlayedRounds:
    """A log that grows step by step."""

    header: Header

    def __init__(self) -> None:
        self._blocks: list[Rounds] = []
        self._steps: list[Rounds] = []
        self._log: BanditLog | None = None
        self._lineage: Lineage | None = None

    def __bool__(self) -> bool:
        return bool(self._blocks or self._steps or self._lineage)

    def follow(self, model: BaseAlgorithm) -> None:
        """The next rounds are this model's."""
        env = model.get_env()
        labels, names = stated_names(env)
        header = Header(
            labels or tuple(range(env.action_space.n)),
            names or default_names(spaces.flatdim(raw_space(env))),
            run_id="",
            shared_draws=isinstance(model, DQN) and env.num_envs > 1,
        )
        header = named_after(header, raw_space(env))
        if self and header != self.header:
            raise ValueError(
                "this LogCallback holds rounds with other actions, features or kind of draws; "
                "make a new one for this model"
            )
        self.header = header
        if self not in _HISTORIES.setdefault(model, []):
            _HISTORIES[model].append(self)

    def add(self, rounds: Rounds) -> None:
        self._steps.append(rounds)
        self._log = self._lineage = None
        if len(self._steps) == _STEPS_A_BLOCK:  # a step's small arrays are mostly overhead
            self._blocks, self._steps = [*self._blocks, join_rounds(self._steps)], []

    def log(self) -> BanditLog:
        if self._log is None:
            rounds = join_rounds(self._blocks + self._steps)
            self._blocks, self._steps = [rounds], []
            rounds = as_logged(self.header, rounds)
            header = replace(self.header, run_id=content_id(rounds, rounds.size))
            self._log = held_log(header, rounds)
        return self._log

    def lineage(self) -> Lineage:
        self._lineage = self._lineage or Lineage.of(self.log())
        return self._lineage

    def keep_only_lineage(self) -> None:
        if self:
            self.lineage()
        self._blocks, self._steps, self._log = [], [], None


def past_runs(model: BaseAlgorithm) -> list[Lineage]:
    """The logs that a model has learned from so far."""
    return [history.lineage() for history in _HISTORIES.get(model, ()) if history]
