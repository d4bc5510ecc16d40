"""Envs, agents and learners by name, as the command line and study grids give them."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, TypeVar, cast

import gymnasium
import numpy as np

from reweigh.online.collecting.sources import AnyEnv, env_spaces
from reweigh.protocols import AgentLike, Learner, Sb3Model

Made = TypeVar("Made")

AGENTS = {
    "auto": "AutoAgent",
    "epsilon-greedy": "EpsilonGreedy",
    "thompson": "ThompsonSampling",
    "beta-thompson": "BetaThompsonSampling",
    "uniform": "Uniform",
    "squarecb": "SquareCB",
    "linucb": "LinUCB",
}
LEARNERS = {"tree": "TreeLearner", "softmax": "SoftmaxLearner"}
SB3_AGENTS = ("ppo", "a2c", "dqn", "maskable-ppo")


def make_env(name: str, /, **settings: object) -> gymnasium.Env:
    """Any Gymnasium id, `module:id`, or one of ours by its short name, such as "linear"."""
    ours = [spec for spec in gymnasium.registry.values() if spec.namespace == "reweigh"]
    short = {
        alias.lower().replace("-", ""): spec.id
        for spec in ours
        for alias in (spec.name, spec.id[8:])
    }
    try:
        env = gymnasium.make(
            short.get(name.lower().replace("-", "").replace("_", ""), name), **cast(dict, settings)
        )
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        known = ", ".join(spec.id for spec in ours)
        raise ValueError(f"cannot make the env {name!r}: {error} Ours are {known}") from error
    except TypeError as error:
        cause = str(error).partition(" was raised from")[0]
        raise ValueError(f"the env {name!r} does not take these settings: {cause}") from error
    env_spaces(env)
    return env


def make_agent(name: str, env: AnyEnv, seed: int, /, **settings: object) -> AgentLike | Sb3Model:
    """A built-in or stable-baselines3 agent, a policy file to deploy, or `module:factory`."""
    if name in SB3_AGENTS:
        from reweigh.integrations.sb3._models import make_model

        return make_model(name, env, seed, **settings)
    if name in AGENTS:
        agent_type = getattr(import_module("reweigh.agents"), AGENTS[name])
        drawn = {"seed": seed} if "regressor" in settings else {}  # nothing else of theirs draws
        return build(name, agent_type, int(env_spaces(env)[1].n), **drawn | settings)
    if name.endswith(".rwp"):
        from reweigh.agents import Deployed
        from reweigh.io.stored.policy_file import load_policy

        trusted = cast(Sequence[str], settings.pop("trust", ()))
        return build(name, Deployed, load_policy(name, trusted=trusted), **settings)
    if ":" in name:
        return build(name, import_factory(name), env, seed, **settings)
    raise ValueError(
        f"unknown agent {name!r}: use one of {', '.join([*AGENTS, *SB3_AGENTS])}, "
        "a policy file (.rwp), or module:factory"
    )


def make_learner(name: str, /, **settings: object) -> Learner | str:
    """What `learn` takes for "auto", "tree", "softmax" or `module:factory`."""
    if name == "auto":
        return build(name, lambda: "auto", **settings)
    if name in LEARNERS:
        return build(name, getattr(import_module("reweigh.evaluation"), LEARNERS[name]), **settings)
    if ":" in name:
        return build(name, import_factory(name), **settings)
    raise ValueError(f"unknown learner {name!r}: use auto, {', '.join(LEARNERS)} or module:factory")


def import_factory(name: str) -> Callable[..., Any]:
    module, _, attribute = name.partition(":")
    try:
        factory = getattr(import_module(module), attribute)
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(f"cannot load {name!r}: {error}") from error
    if not callable(factory):
        raise ValueError(f"{name!r} must be a function or a class, not {type(factory).__name__}")
    return factory


def keywords_of(maker: Callable[..., object]) -> set[str]:
    """The arguments that it names, and those of the parents to which a class passes the rest."""
    names: set[str] = set()
    for each in maker.__mro__[:-1] if isinstance(maker, type) else [maker]:
        parameters = inspect.signature(each).parameters
        names |= parameters.keys()
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    return names


def seeds_for(maker: Callable[..., object], seed: int) -> dict[str, object]:
    """A run's seed, under each usual name that the maker takes."""
    usual = {"seed": seed, "random_state": seed, "rng": np.random.default_rng(seed)}
    bound = maker.keywords if isinstance(maker, partial) else {}
    return {name: usual[name] for name in (usual.keys() & keywords_of(maker)) - bound.keys()}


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
