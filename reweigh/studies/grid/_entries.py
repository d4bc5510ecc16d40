"""The envs, agents and learners that a grid lists."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple, cast

import gymnasium

from reweigh._collecting.sources import AnyEnv, env_spaces
from reweigh._core.protocols import AgentLike, Learner, Sb3Model
from reweigh._support.files import PathLike
from reweigh.evaluation import Scores
from reweigh.evaluation.learners._learn import _as_scores
from reweigh.evaluation.learners._nested import require_learner
from reweigh.studies.experiment import _catalog
from reweigh.studies.runner._results import Record, is_plain


class Entry(NamedTuple):
    """One env, agent or learner. `maker` is a name, a factory, or a learner itself."""

    label: str
    maker: str | Callable[..., object] | Learner
    settings: dict[str, object]

    def columns(self, kind: str) -> dict[str, object]:
        plain = {f"{kind}.{key}": x for key, x in self.settings.items() if is_plain(x)}
        return {kind: self.label, **plain}

    def make_env(self) -> AnyEnv:
        if isinstance(self.maker, str):
            return _catalog.make_env(self.maker, **deepcopy(self.settings))
        env = _catalog.build(
            self.label, cast(Callable[..., object], self.maker), **deepcopy(self.settings)
        )
        if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise ValueError(f"its factory must return a Gymnasium env, not {type(env).__name__}")
        env_spaces(env)
        return env

    def make_agent(self, env: AnyEnv, seed: int) -> AgentLike | Sb3Model:
        if isinstance(self.maker, str):
            return _catalog.make_agent(self.maker, env, seed, **deepcopy(self.settings))
        if isinstance(self.maker, type):  # Agent(n_actions, *, settings)
            n_actions = int(env_spaces(env)[1].n)
            return _catalog.build(self.label, self.maker, n_actions, **deepcopy(self.settings))
        factory = cast(Callable[..., AgentLike], self.maker)
        return _catalog.build(self.label, factory, env, seed, **deepcopy(self.settings))

    def make_learner(self) -> tuple[Learner | str, Scores | str]:
        """A fresh learner, and its scores."""
        settings = deepcopy(self.settings)
        _as_scores(scores := cast(Scores | str, settings.pop("scores", "auto")))
        if self.maker == "tree":
            settings.setdefault("threads", 1)  # the cores are taken by other cells
        learner: object
        if isinstance(self.maker, str):
            learner = _catalog.make_learner(self.maker, **settings)
        elif callable(self.maker):
            learner = _catalog.build(self.label, self.maker, **settings)
        else:
            learner = _catalog.build(self.label, lambda: deepcopy(self.maker), **settings)
        if learner != "auto":
            require_learner(learner)
        return cast(Learner | str, learner), scores

    def file_digests(self) -> list[str]:
        """Of the files that the entry names or is defined in, so that editing one reruns it."""
        paths = (path for each in (self.maker, *self.settings.values()) for path in _files(each))
        digests = []
        for path in filter(os.path.isfile, paths):
            with Path(path).open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return digests


def read_entries(kind: str, listed: object) -> list[Entry]:
    """The entries under the key `kind`s, with each `vary` table multiplied out."""
    items = listed if isinstance(listed, list | tuple) else [listed]
    if not items:
        raise ValueError(f"{kind}s is empty: list at least one")
    entries = [entry for item in items for entry in _expand(kind, item)]
    labels = [entry.label for entry in entries]
    if repeated := next((label for label in labels if labels.count(label) > 1), None):
        raise ValueError(f"two {kind}s are called {repeated!r}: drop one, or give it a label")
    return entries


def _expand(kind: str, item: object) -> Iterator[Entry]:
    settings: Record = dict(item) if isinstance(item, Mapping) else {"name": item}
    maker, label, vary = (settings.pop(key, None) for key in ("name", "label", "vary"))
    if maker is None:
        raise ValueError(f"each of the {kind}s needs a name, which {item!r} lacks")
    if not (isinstance(maker, str) or callable(maker) or kind == "learner"):
        raise ValueError(
            f"each run makes its {kind} afresh, so give a name, a class or a factory, not {maker!r}"
        )
    vary = {} if vary is None else vary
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
        yield Entry(" ".join([_text(label or maker), *details]), maker, settings | varied)


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, str | os.PathLike):
        return str(value)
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
