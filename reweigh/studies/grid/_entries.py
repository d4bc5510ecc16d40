"""The envs, agents, learners, estimators and policies that a grid lists."""

import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple, cast

import gymnasium

from reweigh._support.files import PathLike
from reweigh.evaluation import Estimator
from reweigh.evaluation.estimators._methods import METHODS, as_method
from reweigh.online.collecting.sources import AnyEnv, env_spaces
from reweigh.policy.adapt import adapt_learner
from reweigh.protocols import AgentLike, Learner, Sb3Model
from reweigh.studies.experiment import _catalog
from reweigh.studies.experiment._procedure import JUDGING_KEYS, Procedure
from reweigh.studies.experiment._written import dotted
from reweigh.studies.runner._results import Record, is_plain

PLAY_KEYS = {"batch_size": 1, "delay": 0}  # options of `collect`, whose defaults are the least
_SB3_SCHEDULES = {"update_every", "n_steps", "train_freq"}
_EVALUATE_KEYS = ("alpha", "reward_range", "regressor")
_OWN_NAMES = {"agent": _catalog.AGENTS, "learner": _catalog.LEARNERS}


class Entry(NamedTuple):
    """One thing that a grid lists. `maker` is a name, a factory, or the thing itself.

    `settings` go to the maker, and `options` to the call that uses what it makes.
    """

    label: str
    maker: str | Callable[..., object] | Learner
    settings: Record
    options: Record

    def columns(self, kind: str) -> dict[str, object]:
        given = dotted(self.settings | self.options, ["scores"])
        plain = {f"{kind}.{key}": x for key, x in given.items() if is_plain(x)}
        return {kind: self.label, **plain}

    def make_env(self, **defaults: object) -> AnyEnv:
        settings = defaults | deepcopy(self.settings)
        if isinstance(self.maker, str):
            return _catalog.make_env(self.maker, **settings)
        env = _catalog.build(self.label, cast(Callable[..., object], self.maker), **settings)
        if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise ValueError(f"its factory must return a Gymnasium env, not {type(env).__name__}")
        env_spaces(env)
        return env

    def make_agent(self, env: AnyEnv, seed: int) -> AgentLike | Sb3Model:
        settings = deepcopy(self.settings)
        if self.maker in _catalog.SB3_AGENTS:
            names = {"minibatch_size": "batch_size", "batch_size": "update_every"}
            given = settings | {k: x for k, x in self.options.items() if k in names}
            settings = {names.get(key, key): value for key, value in given.items()}
        if isinstance(self.maker, str):
            return _catalog.make_agent(self.maker, env, seed, **settings)
        if isinstance(self.maker, type):  # Agent(n_actions, *, settings)
            settings = _catalog.seeds_for(self.maker, seed) | settings
            return _catalog.build(self.label, self.maker, int(env_spaces(env)[1].n), **settings)
        factory = cast(Callable[..., AgentLike], self.maker)
        return _catalog.build(self.label, factory, env, seed, **settings)

    def play_options(self) -> Record:
        """For `collect`. A stable-baselines3 agent has its batches built in."""
        return self.options | ({"batch_size": 1} if self.maker in _catalog.SB3_AGENTS else {})

    def make_learner(self, seed: int) -> Learner | str:
        settings = deepcopy(self.settings)
        if self.maker == "tree":
            settings.setdefault("threads", 1)  # the cores are taken by other cells
        if isinstance(self.maker, str) and ":" not in self.maker:
            learner: object = _catalog.make_learner(self.maker, **settings)
        else:
            learner = self.make(seed)
        if learner != "auto":
            adapt_learner(learner)
        return cast(Learner | str, learner)

    def procedure(self) -> Procedure:
        """A learner learns from all of a log, unless something is asked of held-out rounds."""
        judged = any(key in self.options for key in (*JUDGING_KEYS, "guardrails"))
        return Procedure.from_config(({} if judged else {"holdout": 0}) | deepcopy(self.options))

    def make_estimator(self, seed: int) -> Record:
        """The arguments of `evaluate` that it stands for."""
        named = isinstance(self.maker, str) and (self.maker in METHODS or ":" not in self.maker)
        method = (
            _catalog.build(self.label, lambda: self.maker, **self.settings)
            if named
            else self.make(seed)
        )
        as_method(cast(Estimator, method))
        options = deepcopy(self.options)
        if isinstance(regressor := options.get("regressor"), str):
            options["regressor"] = _catalog.build(regressor, _catalog.import_factory(regressor))
        return {"method": method, **options}

    def make(self, seed: int | None = None) -> object:
        """From `module:factory`, a factory, or a copy of the thing itself."""
        maker = _catalog.import_factory(self.maker) if isinstance(self.maker, str) else self.maker
        factory = maker if callable(maker) else lambda: deepcopy(maker)
        drawn = {} if seed is None else _catalog.seeds_for(factory, seed)
        return _catalog.build(self.label, factory, **drawn | deepcopy(self.settings))

    def files(self) -> list[PathLike]:
        """Those that the entry names or is defined in."""
        parts = (self.maker, *self.settings.values(), *self.options.values())
        return [*filter(os.path.isfile, (path for each in parts for path in _files(each)))]

    def file_digests(self) -> list[str]:
        """So that editing one of its files reruns it."""
        digests = []
        for path in self.files():
            with Path(path).open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return digests


def read_entries(
    kind: str, listed: object, shared: Mapping[str, list[int]] | None = None
) -> list[Entry]:
    """The entries of that kind, with each `vary` table multiplied out.

    An agent is also tried with the `shared` values of every option that it does not set.
    """
    items = listed if isinstance(listed, list | tuple) else [listed]
    expanded = (entry for item in items for entry in _expand(kind, item))
    entries = [
        each
        for entry in expanded
        for each in ([entry] if shared is None else _with_shared(entry, shared))
    ]
    labels = [entry.label for entry in entries]
    if repeated := next((label for label in labels if labels.count(label) > 1), None):
        raise ValueError(
            f"two {_plural(kind)} are called {repeated!r}: drop one, or give it a label"
        )
    return entries


def _with_shared(entry: Entry, shared: Mapping[str, list[int]]) -> Iterator[Entry]:
    offered = {key: shared.get(key, [default]) for key, default in PLAY_KEYS.items()}
    if entry.maker in _catalog.SB3_AGENTS and (
        "batch_size" not in shared or entry.settings.keys() & _SB3_SCHEDULES
    ):
        del offered["batch_size"]  # it keeps to its own schedule
    unset = {key: values for key, values in offered.items() if key not in entry.options}
    for values in product(*unset.values()):
        chosen = dict(zip(unset, values, strict=True))
        details = [f"{key}={value}" for key, value in chosen.items() if len(unset[key]) > 1]
        yield entry._replace(
            label=" ".join([entry.label, *details]), options=entry.options | chosen
        )


def _expand(kind: str, item: object) -> Iterator[Entry]:
    settings: Record = dict(item) if isinstance(item, Mapping) else {"name": item}
    maker, label, vary = (settings.pop(key, None) for key in ("name", "label", "vary"))
    if maker is None:
        raise ValueError(f"each of the {_plural(kind)} needs a name, which {item!r} lacks")
    if kind in ("env", "agent") and not (isinstance(maker, str) or callable(maker)):
        raise ValueError(
            f"each run makes its {kind} afresh, so give a name, a class or a factory, not {maker!r}"
        )
    vary = dotted(vary, ["scores"]) if isinstance(vary, Mapping) else {} if vary is None else vary
    if kind == "learner":
        settings = dotted(settings, ["scores"])
    if not isinstance(vary, Mapping) or not all(
        isinstance(values, list | tuple | range) and values for values in vary.values()
    ):
        raise ValueError(f"vary takes lists, such as vary = {{beta = [0.2, 0.5]}}, not {vary!r}")
    if both := settings.keys() & vary.keys():
        raise ValueError(f"the {kind} {_text(maker)!r} both sets and varies {min(both)!r}")
    for values in product(*vary.values()):
        varied = dict(zip(vary, values, strict=True))
        named = varied if label else settings | varied
        details = (f"{key}={_text(value)}" for key, value in named.items())
        given = settings | varied
        options = {key: given.pop(key) for key in list(given) if _is_option(kind, maker, key)}
        yield Entry(" ".join([_text(label or maker), *details]), maker, given, options)


def _is_option(kind: str, maker: object, key: str) -> bool:
    """Whether a key is for `collect`, `learn` or `evaluate`. The maker has the first claim."""
    if kind == "learner" and key == "scores":
        return True
    known = {"agent": PLAY_KEYS, "estimator": _EVALUATE_KEYS}.get(kind, ())
    if not (key in known or (kind == "learner" and Procedure.takes(key))):
        return False
    if isinstance(maker, str) and maker in _OWN_NAMES.get(kind, ()):
        package = {"agent": "agents", "learner": "evaluation"}[kind]
        maker = f"reweigh.{package}:{_OWN_NAMES[kind][maker]}"
    if isinstance(maker, str) and ":" in maker and not maker.endswith(".rwp"):
        maker = _catalog.import_factory(maker)
    if not callable(maker):
        return True
    # An agent's `**settings` would swallow its batch size, and it would play with another.
    parameters = () if kind == "agent" else inspect.signature(maker).parameters.values()
    return key not in _catalog.keywords_of(maker) and all(
        p.kind != p.VAR_KEYWORD for p in parameters
    )


def _plural(kind: str) -> str:
    return "policies" if kind == "policy" else f"{kind}s"


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}={_text(item)}" for key, item in value.items()) + "}"
    text = getattr(value, "__name__", None) or repr(value)
    # An address differs from run to run, and a table of data is no label.
    return type(value).__name__ if " at 0x" in text or "\n" in text else text


def _files(value: object) -> Iterator[PathLike]:
    if isinstance(value, partial):
        for part in (value.func, *value.args, *value.keywords.values()):
            yield from _files(part)
    elif isinstance(value, str | os.PathLike):
        yield value
        module, colon, _ = str(value).partition(":")
        if colon and (loaded := sys.modules.get(module)):
            yield getattr(loaded, "__file__", None) or ""
    else:
        module = getattr(value, "__module__", None) or ""
        # A script's own functions are sent whole to workers, and so are hashed whole.
        if module != "__main__":
            yield getattr(sys.modules.get(module), "__file__", None) or ""
