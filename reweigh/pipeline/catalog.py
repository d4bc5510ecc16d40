"""Envs, agents, learners and policies, made from what a command, a config or a grid calls them.

Agents and learners load numba, so they are imported only once one is asked for.
"""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import gymnasium
import numpy as np

import reweigh
from reweigh.online.collecting.sources import AnyEnv, env_grid, env_names, env_spaces
from reweigh.policy.adapt import adapt_learner
from reweigh.policy.matching import COLUMN, CONSTANT
from reweigh.protocols import AgentLike, AnyPolicy, Learner, Sb3Model

if TYPE_CHECKING:
    from reweigh.evaluation import Scores

Made = TypeVar("Made")
Factory = Callable[..., Any]

SB3_AGENTS = ("ppo", "a2c", "dqn", "sac", "maskable-ppo")


def agent_classes() -> dict[str, Callable[..., AgentLike]]:
    from reweigh import agents

    return {
        "auto": agents.AutoAgent,
        "epsilon-greedy": agents.EpsilonGreedy,
        "thompson": agents.ThompsonSampling,
        "beta-thompson": agents.BetaThompsonSampling,
        "uniform": agents.Uniform,
        "squarecb": agents.SquareCB,
        "linucb": agents.LinUCB,
    }


def learner_factories() -> dict[str, Callable[..., Learner | str]]:
    from reweigh.evaluation import SoftmaxLearner, TreeLearner

    return {"auto": lambda: "auto", "tree": TreeLearner, "softmax": SoftmaxLearner}


def make_env(maker: str | Factory, /, **settings: Any) -> AnyEnv:
    """Any Gymnasium id, `module:id`, one of ours by a short name such as "linear", or a factory."""
    if isinstance(maker, str):
        env = _registered_env(maker, **settings)
    else:
        env = build(name_of(maker), maker, **settings)
    if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        raise ValueError(f"its factory must return a Gymnasium env, not {type(env).__name__}")
    env_spaces(env)
    return env


def _registered_env(name: str, /, **settings: Any) -> gymnasium.Env:
    def key(text: str) -> str:
        return text.lower().replace("-", "").replace("_", "")

    ours = [spec for spec in gymnasium.registry.values() if spec.namespace == "reweigh"]
    short = {
        key(alias): spec.id
        for spec in ours
        for alias in (spec.name, spec.id.removeprefix("reweigh/"))
    }
    try:
        return gymnasium.make(short.get(key(name), name), **settings)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        known = ", ".join(spec.id for spec in ours)
        raise ValueError(f"cannot make the env {name!r}: {error} Ours are {known}") from error
    except TypeError as error:
        cause = str(error).partition(" was raised from")[0]
        raise ValueError(f"the env {name!r} does not take these settings: {cause}") from error


def make_agent(
    maker: str | Factory, env: AnyEnv, seed: int, /, **settings: object
) -> AgentLike | Sb3Model:
    """One of ours or of stable-baselines3's, a policy file to deploy, a class, or a factory."""
    name, grid = name_of(maker), env_grid(env)

    def of_class(kind: Factory, **drawn: object) -> AgentLike:
        if grid is None:
            return build(name, kind, len(env_names(env)[0]), **drawn | settings)
        if "action_range" not in keywords_of(kind):
            raise ValueError(f"{name!r} takes no action_range, so it cannot play amounts {grid}")
        return build(name, kind, **{"action_range": grid.ends} | drawn | settings)

    if isinstance(maker, type):
        return of_class(maker, **_seeds_for(maker, seed))
    if not isinstance(maker, str):
        return build(name, maker, env, seed, **settings)
    if name in SB3_AGENTS:
        from reweigh.integrations.sb3._collect import make_model

        return make_model(name, env, seed, **settings)
    if name in (ours := agent_classes()):
        drawn = {"seed": seed} if "regressor" in settings else {}  # nothing else of theirs draws
        return of_class(ours[name], **drawn)
    if name.endswith(".rwp"):
        policy = reweigh.load_policy(name, trusted=cast(Sequence[str], settings.pop("trust", ())))
        return build(name, reweigh.agents.Deployed, policy, **settings)
    if ":" in name:
        return build(name, import_factory(name), env, seed, **settings)
    raise ValueError(
        f"unknown agent {name!r}: use one of {', '.join([*ours, *SB3_AGENTS])}, "
        "a policy file (.rwp), or module:factory"
    )


def make_learner(maker: object, seed: int | None, /, **settings: object) -> Learner | str:
    """What `learn` takes, for one of ours by name or for anything that `make` takes."""
    if isinstance(maker, str) and ":" not in maker:
        if maker not in (ours := learner_factories()):
            raise ValueError(f"unknown learner {maker!r}: use {', '.join(ours)} or module:factory")
        return build(maker, ours[maker], **settings)
    if not isinstance(learner := make(maker, seed, **settings), str):
        adapt_learner(learner)
    return learner


def make_scores(given: "str | Scores", /, **settings: object) -> "str | Scores":
    """Those scores, with these settings changed."""
    from reweigh.evaluation import Scores
    from reweigh.learning.learn import _as_scores

    named = _as_scores(given)
    if not settings:
        return given
    return build("scores", Scores, **with_regressor((vars(named) if named else {}) | settings))


def with_regressor(settings: dict[str, object]) -> dict[str, object]:
    """With the `regressor` made, if that is given as `module:factory`."""
    name = settings.get("regressor")
    return settings | {"regressor": make(name, None)} if isinstance(name, str) else settings


def policy_named(name: str, trust: Sequence[str]) -> AnyPolicy:
    """A policy file, `module:factory`, or a name that `evaluate` takes as it is."""
    if name == "uniform" or name.startswith((COLUMN, CONSTANT)):
        return name
    module, _, factory = name.partition(":")
    is_code = factory.isidentifier() and module.replace(".", "").isidentifier()
    if is_code and not Path(name).exists():
        return make(name, None)
    if not (Path(name).suffix or Path(name).exists()):
        raise ValueError(f"there is no policy file {name}. For an action, write {CONSTANT}{name}")
    return reweigh.load_policy(name, trusted=trust)


def is_champion(baseline: str, out: Path) -> bool:
    """Whether writing `out` would replace the policy that `baseline` names."""
    is_name = baseline in ("logger", "greedy", "uniform")
    return not is_name and Path(baseline).resolve() == out.resolve()


def make(maker: object, seed: int | None, /, **settings: object) -> Any:
    """From `module:factory`, from a factory, or as a copy of the thing itself."""
    found = import_factory(maker) if isinstance(maker, str) else maker
    factory = found if callable(found) else lambda: deepcopy(found)
    drawn = {} if seed is None else _seeds_for(factory, seed)
    return build(name_of(maker), factory, **drawn | settings)


def import_factory(name: str) -> Factory:
    module, _, attribute = name.partition(":")
    try:
        factory = getattr(import_module(module), attribute)
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(f"cannot load {name!r}: {error}") from error
    if not callable(factory):
        raise ValueError(f"{name!r} must be a function or a class, not {type(factory).__name__}")
    return factory


def build(
    name: str, factory: Callable[..., Made], /, *arguments: object, **settings: object
) -> Made:
    """Call it, or say which settings it takes."""
    signature = inspect.signature(factory)
    try:
        signature.bind(*arguments, **settings)
    except TypeError as error:
        takes = ", ".join(list(signature.parameters)[len(arguments) :]) or "none"
        raise ValueError(f"{name!r} {error}; its settings are: {takes}") from error
    return factory(*arguments, **settings)


def name_of(value: object) -> str:
    """What to call a maker or a setting, alike in every process."""
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}={name_of(item)}" for key, item in value.items()) + "}"
    is_named = inspect.isclass(value) or inspect.isroutine(value)
    text = cast(type, value).__name__ if is_named else repr(value)
    # An address differs from run to run, and a table of data is no name.
    return type(value).__name__ if " at 0x" in text or "\n" in text else text


def keywords_of(factory: Factory) -> set[str]:
    """The arguments that it names, and those of the parents to which a class passes the rest."""
    names: set[str] = set()
    for each in factory.__mro__[:-1] if isinstance(factory, type) else [factory]:
        names |= inspect.signature(each).parameters.keys()
        if not takes_any_keyword(each):
            break
    return names


def takes_any_keyword(factory: Factory) -> bool:
    parameters = inspect.signature(factory).parameters.values()
    return any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)


def _seeds_for(factory: Factory, seed: int) -> dict[str, object]:
    """A run's seed, under each usual name that the factory takes."""
    usual = {"seed": seed, "random_state": seed, "rng": np.random.default_rng(seed)}
    bound = factory.keywords if isinstance(factory, partial) else {}
    return {name: usual[name] for name in (usual.keys() & keywords_of(factory)) - bound.keys()}
