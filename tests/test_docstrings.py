"""The examples in docstrings run."""

import doctest
import importlib
from pathlib import Path

import pytest

import reweigh

PACKAGE = Path(reweigh.__file__).parent
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in PACKAGE.rglob("*.py")
    if ">>> " in path.read_text("utf-8")
)
EXTRAS = {"sb3": "stable_baselines3", "wandb": "wandb", "dask": "distributed"}


def imported(name):
    for part in EXTRAS.keys() & name.split("."):
        pytest.importorskip(EXTRAS[part])
    return importlib.import_module(name)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(imported(name))
    assert attempted > failed == 0
