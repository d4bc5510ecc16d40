import os
import shutil
import subprocess
import sys
from pathlib import Path

import reweigh

PACKAGE = Path(reweigh.__file__).parent
PROGRAM = """
import reweigh
from reweigh.agents import EpsilonGreedy

print(reweigh.__file__, EpsilonGreedy(2).probabilities([[1.0]]))
"""


def test_compiled_code_runs_where_no_cache_can_be_written(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "reweigh", ignore=lambda *_: ["__pycache__"])
    # A file in each folder's place stops even the superuser, whom permissions do not.
    for package in copy.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    (home := tmp_path / "home").touch()
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(home))
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=tmp_path,
        env=os.environ | folders,
        capture_output=True,
        text=True,
    )
    assert done.stdout == f"{copy / '__init__.py'} [[0.5 0.5]]\n", done.stderr
