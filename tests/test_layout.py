"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import importlib
import re
from collections import Counter
from pathlib import Path

import pytest

import reweigh

PACKAGE = Path(reweigh.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}


def test_only_public_modules_lie_at_the_top():
    loose = {path.stem for path in SOURCES if len(path.parts) == 1}
    assert loose == {"__init__", "__main__", "callbacks", "protocols"}


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name.lstrip("_")
        for text in SOURCES.values()
        for node in ast.parse(text).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_a_logs_attributes_stay_in_its_own_file():
    reach = re.compile(r"(?<!self)\._(header|held|read|sample|first_round|length)\b")
    assert [path.name for path, text in SOURCES.items() if reach.search(text)] == ["log.py"]


def test_no_private_name_is_probed_for():
    probe = re.compile(r"(has|get)attr\([^,]+, \"_(?!_)")
    # Other libraries' objects have no other way in.
    ours = [path for path in SOURCES if path.parts[0] != "integrations"]
    assert [path for path in ours if probe.search(SOURCES[path])] == []


@pytest.mark.parametrize("package", ["", ".agents", ".envs", ".evaluation", ".studies"])
def test_every_public_name_can_be_imported_and_is_documented(package):
    module = importlib.import_module(f"reweigh{package}")
    manual = "".join(
        page.read_text("utf-8") for page in Path(__file__).parents[1].glob("docs/*.md")
    )
    assert all(callable(getattr(module, name)) for name in module.__all__)
    assert [name for name in module.__all__ if name not in manual] == []
