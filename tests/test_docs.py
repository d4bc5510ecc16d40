"""Every Python block in the docs runs, and so does every `console` block's command."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import call
from scripts import run_script, working_in

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PLAIN_COMMAND = re.compile(r'reweigh ("[^"]*"|[^"|&;<>])*')


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


WITH_EXAMPLES = [page for page in PAGES if blocks(page, "python") or blocks(page, "console")]


def run_in_shell(line, variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | variables | {"PATH": path}
    done = subprocess.run(["bash", "-ec", line], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_examples_run(page, tmp_path):
    """A page's Python runs first, so that its commands can use the files that it wrote.

    The shell splits a plain command into words, and it then runs here, to save starting Python.
    """
    (script := tmp_path / "page.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    variables = {}
    with working_in(tmp_path):
        run_script(script)
        for line in re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.M):
            if assigned := re.fullmatch(r'(\w+)="([^"]*)"', line):
                variables[assigned[1]] = assigned[2]
            elif PLAIN_COMMAND.fullmatch(line):
                words = run_in_shell(f"printf '%s\\n' {line}", variables).splitlines()
                ending = call(words[1:])
                assert ending.exit_code == 0, ending.stderr
            else:
                run_in_shell(line, variables)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        assert (target := page.parent / (file or page.name)).exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_ci_runs_the_readmes_test_command():
    (command,) = [block.strip() for block in blocks(PAGES[0], "sh") if "pytest" in block]
    assert command in (ROOT / ".ci" / "run").read_text()
