"""The command as a process of its own: what it imports, and how it ends when things go wrong."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT, MODULE = [str(Path(sys.executable).with_name("reweigh"))], [sys.executable, "-m", "reweigh"]
TREE = Path(__file__).parents[1] / "formats/fixtures/v2/tree.rwp"
TRIPWIRE = "open('imported', 'a').write(__name__)"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    return tmp_path


def ending(line, program=SCRIPT, stdout=subprocess.DEVNULL):
    done = subprocess.run([*program, *line.split()], stdout=stdout, stderr=subprocess.PIPE)
    return done.returncode, done.stderr.decode()


def with_agent(folder, body):
    (folder / "mine.py").write_text(f"import os, signal, time\ndef make(env, seed):\n    {body}\n")
    return "collect margin --agent mine:make --out log.parquet --json"


@pytest.mark.parametrize(
    ("program", "names"), [(SCRIPT, ["coverage"]), (MODULE, ["coverage", "numpy", "pathlib"])]
)
def test_only_the_modules_that_the_user_names_are_imported(program, names, folder):
    for name in names:
        (folder / f"{name}.py").write_text(TRIPWIRE)
    (folder / "parts.py").write_text("from reweigh.agents import Uniform")
    line = with_agent(folder, "import parts; return parts.Uniform(2)")
    assert ending(f"{line} --rounds 5", program) == (0, "")
    assert not (folder / "imported").exists()


def test_workers_import_as_the_command_does_and_the_death_of_one_is_explained(folder):
    for name in ("coverage", "socket"):
        (folder / f"{name}.py").write_text(TRIPWIRE)
    dies = "if seed: os.kill(os.getpid(), 9)"  # the command itself tries the agent under seed 0
    with_agent(folder, f"from reweigh.agents import Uniform\n    {dies}\n    return Uniform(2)")
    (folder / "grid.toml").write_text('envs = "margin"\nagents = "mine:make"\nlearners = []')
    status, said = ending("study grid.toml --seed 1 --seeds 2 --jobs 2 --json")
    assert (status, len(said.splitlines())) == (2, 1), said
    assert "a worker was killed" in said
    assert not (folder / "imported").exists()


@pytest.mark.parametrize("program", [SCRIPT, MODULE])
def test_ctrl_c_during_the_imports(program, folder, monkeypatch):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(
        "import signal, sys\n"
        "def press(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'numpy':\n"
        "        signal.raise_signal(signal.SIGINT)\n"
        "sys.addaudithook(press)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder / "site"), prepend=os.pathsep)
    assert ending("--version", program) == (130, "Interrupted.\n")


@pytest.mark.parametrize(
    "body",
    [
        "try: signal.raise_signal(2)\n    finally: raise SystemError('in an extension')",
        "type('Dropped', (), {'__del__': lambda _: signal.raise_signal(2)})()\n"
        "    for _ in range(3000): time.sleep(0.01)",
    ],
)
def test_ctrl_c_that_a_library_disguises_or_drops(body, folder):
    assert ending(with_agent(folder, body)) == (130, "Interrupted.\n")


@pytest.mark.parametrize(
    "body",
    [
        "import numpy; numpy.empty(2**58)",
        "import duckdb; duckdb.execute(\"SET memory_limit = '1KB'\")\n"
        "    duckdb.execute('SELECT list(i) FROM range(99999) r(i)').fetchall()",
    ],
)
def test_running_out_of_memory(body, folder):
    status, said = ending(with_agent(folder, body))
    assert (status, said[:21], len(said.splitlines())) == (2, "Error: out of memory.", 1)


def test_a_bug_keeps_its_traceback(folder):
    status, said = ending(with_agent(folder, "1 / 0"))
    assert status == 70 and 'mine.py", line 3' in said


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is full")
@pytest.mark.parametrize("line", ["--help", "--version", "export tree.rwp"])
def test_a_full_disk_while_printing(line, folder):
    (folder / "tree.rwp").write_bytes(TREE.read_bytes())
    with Path("/dev/full").open("w") as full:
        status, said = ending(line, stdout=full)
    assert (status, len(said.splitlines())) == (2, 1), said
    assert said.endswith("No space left on device\n")
