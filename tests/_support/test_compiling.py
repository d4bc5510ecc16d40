import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import reweigh

MODULES = {
    "_constant": "STEP = 1",
    "_inner": """
from reweigh._constant import STEP
from reweigh._support.compiling import jitable

@jitable
def inner(x):
    return x + STEP
""",
    "_outer": """
from reweigh._inner import inner
from reweigh._support.compiling import compiled

@compiled()
def outer(x):
    return inner(x)
""",
}
PROGRAM = "from reweigh._outer import outer; print(outer(10), len(outer.stats.cache_hits))"
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)); "


@pytest.fixture
def package(tmp_path):
    """reweigh's own compiling, under a function that calls one in another file."""
    support = Path(reweigh.__file__).parent / "_support"
    shutil.copytree(support, tmp_path / "reweigh/_support", ignore=lambda *_: ["__pycache__"])
    for name, text in (MODULES | {"__init__": ""}).items():
        (tmp_path / "reweigh" / f"{name}.py").write_text(text)
    return tmp_path / "reweigh"


def answer_and_hits(package, first="", **variables):
    done = subprocess.run(
        [sys.executable, "-B", "-c", first + PROGRAM],
        cwd=package.parent,
        env=os.environ | {"NUMBA_CACHE_DIR": ""} | variables,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return [*map(int, done.stdout.split())]


def test_an_upgrade_never_runs_the_old_inner_code_even_after_a_full_disk(package):
    assert answer_and_hits(package) == [11, 0]
    (package / "_constant.py").write_text("STEP = 2")
    assert answer_and_hits(package, FULL_DISK) == [12, 0]
    assert answer_and_hits(package) == [12, 0]
    assert len([*package.rglob("*.nbc")]) == 1


def test_a_damaged_cache_is_made_again(package):
    answer_and_hits(package)
    for path in package.rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:40])
    assert [answer_and_hits(package) for _ in range(2)] == [[11, 0], [11, 1]]


def test_compiled_code_runs_where_no_cache_can_be_written(package):
    # A file in each folder's place stops even the superuser, whom permissions do not.
    (package / "__pycache__").touch()
    (home := package.parent / "home").touch()
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(home))
    assert answer_and_hits(package, **folders) == [11, 0]
