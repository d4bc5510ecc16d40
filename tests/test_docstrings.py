"""Docstrings name every public argument, and their examples run."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest

import reweigh

PACKAGE = Path(reweigh.__file__).parent
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in PACKAGE.rglob("*.py")
    if ">>> " in path.read_text("utf-8")
)
PUBLIC = ["", ".agents", ".envs", ".evaluation", ".protocols", ".studies"]
PUBLIC += [".integrations.sb3", ".integrations.torch", ".integrations.wandb"]
EXTRAS = {
    "sb3": "stable_baselines3",
    "torch": "onnxscript",
    "wandb": "wandb",
    "dask": "distributed",
}


def imported(name):
    for part in EXTRAS.keys() & name.split("."):
        pytest.importorskip(EXTRAS[part])
    return importlib.import_module(name)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(imported(name))
    assert attempted > failed == 0


def public_callables(package):
    module = imported(f"reweigh{package}")
    for name in module.__all__:
        yield name, (public := getattr(module, name))
        kinds = getattr(public, "__mro__", ())
        foreign = {own for kind in kinds if "stable_b" in kind.__module__ for own in vars(kind)}
        for kind in kinds:
            if kind.__module__.startswith("reweigh"):
                for own in vars(kind).keys() - foreign:
                    if not own.startswith("_") and inspect.isroutine(method := getattr(kind, own)):
                        yield from [(f"{name}.{own}", method)] * callable(method)


@pytest.mark.parametrize("package", PUBLIC)
def test_every_public_argument_is_documented(package):
    missing = []
    for name, public in public_callables(package):
        text = inspect.getdoc(public) or ""
        if "constructor is not public" in text or "listed here are public" in text:
            continue
        arguments = set(inspect.signature(public).parameters) - {"self", "args", "kwargs"}
        missing += [name] * (not text)
        missing += [
            f"{name}({each})"
            for each in sorted(arguments)
            if not each.startswith("_") and not re.search(rf"\b{each}\b[\w, ]*:", text)
        ]
    assert missing == []
