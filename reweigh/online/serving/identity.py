"""What tells one agent or policy from another, alike in every process."""

import json
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

import numpy as np

from reweigh._support.documents import fingerprint
from reweigh.agents import Deployed
from reweigh.data.amounts import Grid
from reweigh.io.legacy import former_agent
from reweigh.io.stored.policy_file import pack_policy
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.scorers import Scorer


class Identity(NamedTuple):
    digest: str  # of its settings, its code, and what it had learned before it was served
    name: str  # for one that the user does not name
    former: "Identity | None" = None  # of a built-in agent, in the journals of earlier releases

    @classmethod
    def of(cls, agent: object, state: Mapping[str, np.ndarray] | None) -> "Identity":
        walk = _Walk(agent.policy if isinstance(agent, Deployed) else agent)
        if state is None or _package(type(agent)) != "reweigh":
            contents = [walk.contents(agent), dict(state)] if state else walk.contents(agent)
            return cls._of(agent, contents, walk)
        if (regressor := vars(agent).get("regressor")) is not None:  # whose repr leaves things out
            return cls._of(agent, [repr(agent), walk.contents(regressor), dict(state)], walk)
        former = cls._of(agent, former_agent(repr(agent), state), walk)
        return cls._of(agent, [repr(agent), dict(state)], walk)._replace(former=former)

    @classmethod
    def _of(cls, agent: object, contents: object, walk: "_Walk") -> "Identity":
        digest = fingerprint(json.dumps(contents, default=_plain))
        # What cannot be looked into may be anything, so it shares its name with nothing.
        mark = uuid.uuid4().hex if walk.is_opaque else digest
        return cls(digest, f"{type(agent).__name__}-{mark[:8]}")


class _Walk:
    """Goes through all that an object holds, and through the code of its own package."""

    def __init__(self, policy: object) -> None:
        self._own = {_package(type(policy)), "__main__"} - {"reweigh", *sys.stdlib_module_names}
        self._seen: dict[int, tuple[int, object]] = {}  # each is kept, so that no id is reused
        self.is_opaque = False

    def contents(self, value: object) -> object:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.names:  # the padding between fields holds anything
                return [self.contents(value[name]) for name in value.dtype.names]  # type: ignore[index]
            return self.contents(value.tolist()) if value.dtype == object else value
        if isinstance(value, bytes | bytearray):
            return np.frombuffer(value, np.uint8)
        if type(value) in (tuple, set, frozenset):
            parts = [*map(self.contents, value)]  # type: ignore[call-overload]
            return (
                parts
                if type(value) is tuple
                else sorted(json.dumps(p, default=_plain) for p in parts)
            )
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        self._seen[id(value)] = len(self._seen), value
        try:
            return self._inside(value)
        except RecursionError:
            self.is_opaque = True
            return None

    def _inside(self, value: object) -> object:
        if isinstance(value, LearnedPolicy | Scorer):
            # It may hold code, and so have no stored form, or an estimator, whose form varies.
            with suppress(ValueError):
                if '"$kind": "skops"' not in json.dumps(packed := pack_policy(value), default=str):
                    return packed
        if isinstance(value, Grid):  # without what it has cached
            return value.state()
        if isinstance(value, list):
            return [*map(self.contents, value)]
        if type(value) is dict:
            return {_key(key, self): self.contents(item) for key, item in [*value.items()]}
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type):
            return [value.__qualname__, *map(self._members, value.__mro__)]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, CodeType):
            return self.contents((value.co_code, value.co_consts, value.co_names))
        if isinstance(value, property | staticmethod | classmethod):
            return self.contents(value.fget if isinstance(value, property) else value.__func__)
        if _package(type(value)) == "reweigh" and hasattr(value, "__dict__"):
            return [type(value).__qualname__, self.contents(vars(value))]
        if _package(type(value)) == "torch" and hasattr(value, "detach"):  # a copy holds addresses
            return value.detach().cpu().double().numpy()
        return self._copied(value)

    def _copied(self, value: object) -> object:
        """What `copy` would make it of, which also reaches into slots and compiled classes."""
        try:
            parts = value.__reduce_ex__(4)
        except Exception:  # a lock or a file says nothing of a policy, but a model's session does
            self.is_opaque |= _package(type(value)) not in sys.stdlib_module_names
            return self.contents((type(value), getattr(value, "__dict__", None)))
        if isinstance(parts, str):
            return parts
        return self.contents(tuple([*p] if isinstance(p, Iterator) else p for p in parts))

    def _members(self, kind: type) -> object:
        if _package(kind) not in self._own:
            return None
        return {
            name: self.contents(member)
            for name, member in [*vars(kind).items()]
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
        }

    def _function(self, function: FunctionType) -> object:
        held = [function.__code__, function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                held.append(cell.cell_contents)
        if _package(function) in self._own:
            held += [function.__globals__.get(name) for name in _names(function.__code__)]
        return self.contents(tuple(held))


def _key(key: object, walk: _Walk) -> str:
    return key if type(key) is str else json.dumps([walk.contents(key)], default=_plain)


def _names(code: CodeType) -> Iterable[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else ()


def _package(thing: type | FunctionType) -> str:
    return str(thing.__module__).partition(".")[0]


def _plain(value: np.ndarray | np.generic) -> object:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return value.item()
    return fingerprint(np.asarray(value))
