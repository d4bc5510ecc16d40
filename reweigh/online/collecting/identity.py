"""A run's id. Its first half names the contexts and the noise, and its second all else."""

import hashlib
import inspect
from collections.abc import Mapping

import gymnasium

from reweigh._support.digests import fingerprint
from reweigh.data.log import BanditLog, rounds_of
from reweigh.online.collecting.sources import AnyEnv, bare_env, env_name


def planned_id(env: AnyEnv, config: Mapping[str, object]) -> str:
    """From the settings. Any agent on this env and seed gets the same first half."""
    made = getattr(env.unwrapped, "single_env", env.unwrapped)
    defaults = {n: p.default for n, p in inspect.signature(type(made)).parameters.items()}
    settings = {
        name: value
        for name, value in plain_settings(env).items()
        if not (_is_plain(defaults.get(name)) and value == defaults[name])
    }
    world = fingerprint(env_name(env), settings, config["seed"])
    # Stored runs that have no delay were named without it.
    named = {name: value for name, value in config.items() if (name, value) != ("delay", 0)}
    return f"{world}-{fingerprint({**named, 'env_settings': settings})}"


def final_id(env: AnyEnv, log: BanditLog) -> str:
    """A user's env or wrapper may keep its settings anywhere, so its rounds tell its runs apart."""
    if _is_described(env):
        return log.run_id
    digests = [hashlib.blake2b() for _ in range(4)]
    for block in log.blocks():
        for digest, array in zip(digests, rounds_of(block)[:4], strict=True):
            digest.update(array.tobytes())
    world = log.run_id.partition("-")[0]
    return f"{world}-{fingerprint(log.run_id, *(digest.digest() for digest in digests))}"


def plain_settings(env: AnyEnv) -> dict[str, object]:
    """Those that were given to `gymnasium.make`, and that can be shown and stored."""
    return {name: value for name, value in sorted(_settings(env).items()) if _is_plain(value)}


def _is_described(env: AnyEnv) -> bool:
    """Whether it is one of ours, unchanged, with settings that are all plain."""
    bare = bare_env(env.env if type(env) is gymnasium.Wrapper else env)
    plain = all(value is None or _is_plain(value) for value in _settings(env).values())
    registered = getattr(env.unwrapped.spec, "namespace", None) == "reweigh"
    return plain and type(bare).__module__.startswith("reweigh.envs.") and registered


def _settings(env: AnyEnv) -> Mapping[str, object]:
    return getattr(getattr(env.unwrapped, "spec", None), "kwargs", {})


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= 100 and all(map(_is_plain, value))
    return isinstance(value, str | int | float)
