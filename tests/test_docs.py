"""Every Python block in the docs runs, and so does every `console` block's command."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTRAS = ("stable_baselines3", "wandb", "dask")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


WITH_EXAMPLES = [page for page in PAGES if blocks(page, "python") or blocks(page, "console")]


def run(command, folder):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        **{f"WANDB_{name}DIR": str(folder) for name in ("", "CACHE_", "CONFIG_", "DATA_")},
    }
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_examples_run(page, tmp_path):
    """A page's Python runs first, so that its commands can use the files that it wrote."""
    code = "\n".join(blocks(page, "python"))
    for package in EXTRAS:
        if package in code and not find_spec(package):
            pytest.skip(f"{package} is not installed")
    (tmp_path / "page.py").write_text(code, "utf-8")
    commands = re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.M)
    run(["bash", "-ec", "\n".join([f"'{sys.executable}' page.py", *commands])], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_ci_runs_the_readmes_test_command():
    (command,) = [block.strip() for block in blocks(PAGES[0], "sh") if "pytest" in block]
    assert command in (ROOT / ".ci" / "run").read_text()
