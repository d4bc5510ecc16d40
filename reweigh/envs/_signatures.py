"""What a user's subclass of `BanditEnv` takes, read off its own methods."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import TypeVar, cast

Constructor = TypeVar("Constructor", bound=Callable[..., None])


def takes_rounds(mean_rewards: Callable[..., object]) -> bool:
    """Whether it has a second argument that it needs, or one called `rounds`."""
    return any(
        each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        and (each.default is each.empty or each.name == "rounds")
        for each in list(inspect.signature(mean_rewards).parameters.values())[1:2]
    )


def accepting_render_mode(constructor: Constructor) -> Constructor:
    """Let an `__init__` take the `render_mode=None` that Gymnasium's tools pass to every env."""
    parameters = inspect.signature(constructor).parameters.values()
    if any(each.name == "render_mode" or each.kind == each.VAR_KEYWORD for each in parameters):
        return constructor

    @wraps(constructor)
    def construct(
        self: object, *arguments: object, render_mode: str | None = None, **settings: object
    ) -> None:
        if render_mode is not None:
            # On a TypeError, stable-baselines3 asks again without a mode.
            raise TypeError(
                f"{type(self).__name__} draws nothing, so its render_mode must be None, "
                f"not {render_mode!r}"
            )
        constructor(self, *arguments, **settings)

    return cast(Constructor, construct)
