"""Further outcomes that an env states in its `info`, as the metrics of its log."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import SupportsFloat

import gymnasium
import numpy as np

from reweigh._support.labels import listed
from reweigh.data.log import BanditLog, header_of, held_log, rounds_of
from reweigh.online.collecting.sources import AnyEnv, env_name


class _NotedInfos(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, names: Sequence[str]) -> None:
        super().__init__(env)
        self.noted: dict[str, list[float]] = {name: [] for name in names}

    def step(self, action: int) -> tuple[object, SupportsFloat, bool, bool, dict[str, object]]:
        *_, info = outcome = self.env.step(action)
        for name, values in self.noted.items():
            if not isinstance(info.get(name), Real | np.bool_):
                raise ValueError(
                    f"a guardrail is about {name!r}, but the info of {env_name(self.env)}'s step "
                    f"has no such number; it has {listed(list(info), 20)}"
                )
            values.append(float(info[name]))
        return outcome


def with_metrics(
    env: AnyEnv, names: Sequence[str], play: Callable[[AnyEnv], BanditLog]
) -> BanditLog:
    """The log that `play` makes of the env, with those entries of each step's `info`."""
    if not names:
        return play(env)
    if not isinstance(env, gymnasium.Env):
        raise ValueError("a guardrail needs a single env, and not a vector of them")
    log = play(noting := _NotedInfos(env, names))
    header = header_of(log)
    header = replace(header, roles=replace(header.roles, metrics=tuple(noting.noted)))
    extras = {name: np.array(values[: len(log)]) for name, values in noting.noted.items()}
    return held_log(header, rounds_of(log)._replace(extras=extras))
