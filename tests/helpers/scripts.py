"""Running a user's script in the test's own process, which has its libraries loaded already."""

import runpy
import sys
from contextlib import chdir, contextmanager
from importlib.util import find_spec

import gymnasium as gym
import pytest

EXTRAS = ("stable_baselines3", "wandb", "dask")


@contextmanager
def working_in(folder):
    """The folder is the current one and is on the path. What is registered there is forgotten."""
    registered = {*gym.registry}
    with pytest.MonkeyPatch.context() as patch, chdir(folder):
        patch.syspath_prepend(folder)
        for name in ("", "CACHE_", "CONFIG_", "DATA_", "ARTIFACT_"):
            patch.setenv(f"WANDB_{name}DIR", str(folder))
        try:
            yield
        finally:
            if "wandb" in sys.modules:
                sys.modules["wandb"].teardown()
            for name in {*gym.registry} - registered:
                del gym.registry[name]
            for path in folder.glob("*.py"):
                sys.modules.pop(path.stem, None)


def run_script(path):
    for package in EXTRAS:
        if package in path.read_text("utf-8") and not find_spec(package):
            pytest.skip(f"{package} is not installed")
    runpy.run_path(str(path), run_name="__main__")
