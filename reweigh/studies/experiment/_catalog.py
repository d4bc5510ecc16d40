"""Envs, agents and learners by name, as the command line and study grids give them."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

import gymnasium

from reweigh._collecting.sources import env_spaces

AGENTS = {
    "epsilon-greedy": "EpsilonGreedy",
    "thompson": "ThompsonSampling",
    "beta-thompson": "BetaThompsonSampling",
    "uniform": "Uniform",
    "squarecb": "SquareCB",
    "linucb": "LinUCB",
}
LEARNERS = {"tree": "TreeLearner", "softmax": "SoftmaxLearner"}
SB3_AGENTS = ("ppo", "a2c", "dqn", "maskable-ppo")


def make_env(name: str, /, **settings: Any) -> gymnasium.Env:
    """Any Gymnasium id, `module:id`, or one of ours by its short name, such as "linear"."""
    ours = [spec for spec in gymnasium.registry.values() if spec.namespace == "reweigh"]
    short = {
        alias.lower().replace("-", ""): spec.id
        for spec in ours
        for alias in (spec.name, spec.id[8:])
    }
    try:
        env = gymnasium.make(
            short.get(name.lower().replace("-", "").replace("_", ""), name), **settings
        )
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        known = ", ".join(spec.id for spec in ours)
        raise ValueError(f"cannot make the env {name!r}: {error} Ours are {known}") from error
    except TypeError as error:
        cause = str(error).partition(" was raised from")[0]
        raise ValueError(f"the env {name!r} does not take these settings: {cause}") from error
    env_spaces(env)
    return env


def make_agent(name: str, env: Any, seed: int, /, **settings: Any) -> Any:
    """A built-in or stable-baselines3 agent, a policy file to deploy, or `module:factory`."""
    if name in SB3_AGENTS:
        from reweigh.integrations.sb3._models import make_model

        return make_model(name, env, seed, **settings)
    if name in AGENTS:
        agent_type = getattr(import_module("reweigh.agents"), AGENTS[name])
        return _call(name, agent_type, int(env_spaces(env)[1].n), **settings)
    if name.endswith(".rwp"):
        from reweigh.agents import Deployed
        from reweigh.formats.stored._policy_file import load_policy

        return _call(
            name, Deployed, load_policy(name, trusted=settings.pop("trust", ())), **settings
        )
    if ":" in name:
        return _call(name, import_factory(name), env, seed, **settings)
    raise ValueError(
        f"unknown agent {name!r}: use one of {', '.join([*AGENTS, *SB3_AGENTS])}, "
        "a policy file (.rwp), or module:factory"
    )


def make_learner(name: str, /, **settings: Any) -> Any:
    """What `learn` takes for "auto", "tree", "softmax" or `module:factory`."""
    if name == "auto":
        return _call(name, lambda: "auto", **settings)
    if name in LEARNERS:
        return _call(name, getattr(import_module("reweigh.evaluation"), LEARNERS[name]), **settings)
    if ":" in name:
        return _call(name, import_factory(name), **settings)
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


def _call(name: str, factory: Callable[..., Any], /, *arguments: Any, **settings: Any) -> Any:
    signature = inspect.signature(factory)
    try:
        signature.bind(*arguments, **settings)
    except TypeError as error:
        takes = ", ".join(list(signature.parameters)[len(arguments) :]) or "none"
        raise ValueError(f"{name!r} {error}; its settings are: {takes}") from error
    return factory(*arguments, **settings)
