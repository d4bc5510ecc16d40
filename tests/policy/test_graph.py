"""A network's policy file, which needs no PyTorch."""

import io
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import reweigh

FILE = Path(__file__).parents[1] / "formats" / "fixtures" / "v4" / "network.rwp"
WITHOUT_TORCH = f"""
import sys
sys.modules["torch"] = sys.modules["onnxscript"] = None
import reweigh
print(*reweigh.load_policy({str(FILE)!r}).predict({{"age": [20, 45, 75]}}))
import reweigh.integrations.torch
"""


def test_it_opens_without_torch_and_only_training_asks_for_the_extra():
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], capture_output=True, text=True)
    assert done.stdout == "email call email\n"
    assert 'pip install ".[torch]"' in done.stderr


def external(model):
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights.bin")


def external_within_an_operator(model):
    tensor = onnx.numpy_helper.from_array(np.zeros(1), "inner")
    onnx.external_data_helper.set_external_data(tensor, "weights.bin")
    model.graph.node.append(helper.make_node("Constant", [], ["unused"], value=tensor))


def foreign_within_a_branch(model):
    node = helper.make_node("Gelu", ["logits"], ["bent"], domain="com.microsoft")
    branch = helper.make_graph([node], "branch", [], [])
    model.graph.node.append(helper.make_node("If", [], [], then_branch=branch))


def with_operator(name):
    return lambda model: model.graph.node.append(helper.make_node(name, [], []))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (external, "external data"),
        (external_within_an_operator, "'inner' is external data"),
        (foreign_within_a_branch, "'com.microsoft.Gelu' is not standard"),
        (with_operator("SimplifiedLayerNormalization"), "is not standard"),
        (with_operator("Loop"), "might never end"),
        (lambda model: model.functions.add(name="Own"), "defines the operator 'Own'"),
        (lambda model: model.graph.node.pop(0), "cannot be run"),
    ],
)
def test_a_graph_that_is_not_self_contained_is_refused(change, message, tmp_path):
    graph = reweigh.load_policy(FILE).rule.graph
    change(model := onnx.load_from_string(graph))
    np.save(changed := io.BytesIO(), np.frombuffer(model.SerializeToString(), np.uint8))
    with zipfile.ZipFile(FILE) as old, zipfile.ZipFile(tmp_path / "changed.rwp", "w") as new:
        for name in old.namelist():
            new.writestr(name, changed.getvalue() if graph in old.read(name) else old.read(name))
    with pytest.raises(ValueError, match=message):
        reweigh.load_policy(tmp_path / "changed.rwp")
