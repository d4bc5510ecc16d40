"""Whether anyone but the model has played its env.

A model remembers the context that it was last shown. Once someone else has stepped or reset the
env, its next action is paid for another context.
"""

from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

import gymnasium
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    EvalCallback,
    EventCallback,
)
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

_STREAMS_LEFT: "WeakKeyDictionary[VecEnv, list[object]]" = WeakKeyDictionary()


def shared_env_error(cause: str) -> ValueError:
    return ValueError(
        f"{cause}, so rewards would be logged against the wrong contexts. Give it an env of its own"
    )


class _CountedMethod:
    def __init__(self, method: Callable[..., object]) -> None:
        self.method, self.calls = method, 0

    def __call__(self, *arguments: object, **options: object) -> object:
        self.calls += 1
        return self.method(*arguments, **options)


class EnvUse:
    """Counts the resets and steps of the innermost envs, through whichever wrapper they come."""

    def __init__(self, env: VecEnv) -> None:
        self._env = env.unwrapped
        self._counted: list[tuple[object, str, bool, _CountedMethod]] = []
        for inner in _innermost(env):
            for name in ("reset", "step_async" if isinstance(inner, VecEnv) else "step"):
                counted = _CountedMethod(getattr(inner, name))
                self._counted.append((inner, name, name in vars(inner), counted))
                setattr(inner, name, counted)
        self._claimed = 0

    @property
    def by_others(self) -> bool:
        return self._calls() != self._claimed

    @property
    def since_last_training(self) -> bool:
        """Nothing is counted between two calls of `learn`, but the envs' random streams move."""
        return self._env in _STREAMS_LEFT and _STREAMS_LEFT[self._env] != self._streams()

    def claim(self) -> None:
        """All use so far was the model's own."""
        self._claimed = self._calls()

    def stop_counting(self) -> None:
        if self._counted:
            _STREAMS_LEFT[self._env] = [] if self.by_others else self._streams()
        while self._counted:
            inner, name, was_own, counted = self._counted.pop()
            if was_own:
                setattr(inner, name, counted.method)
            else:
                delattr(inner, name)

    def _calls(self) -> int:
        return sum(entry[-1].calls for entry in self._counted)

    def _streams(self) -> list[object]:
        envs = [each for each in _innermost(self._env) if isinstance(each, gymnasium.Env)]
        return [repr(each.np_random.bit_generator.state) for each in envs]


def refuse_evaluation_on(env: VecEnv, callback: BaseCallback) -> None:
    """The commonest case, which need not wait for the first evaluation."""
    ours = set(map(id, _innermost(env)))
    for each in _nested(callback):
        if isinstance(each, EvalCallback) and ours & set(map(id, _innermost(each.eval_env))):
            raise shared_env_error(f"{type(each).__name__} plays the training env itself")


def _nested(callback: BaseCallback | None) -> Iterator[BaseCallback | None]:
    yield callback
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            yield from _nested(child)
    elif isinstance(callback, EventCallback):
        yield from _nested(callback.callback)


def _innermost(env: VecEnv) -> list[gymnasium.Env | VecEnv]:
    """Envs in other processes can be played only through their vector env."""
    inner = env.unwrapped
    return [each.unwrapped for each in inner.envs] if isinstance(inner, DummyVecEnv) else [inner]
