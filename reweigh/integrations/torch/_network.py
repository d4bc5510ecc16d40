"""A user's module behind a scaling of its inputs, and the two as one ONNX graph."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from copy import deepcopy

import numpy as np
import torch
from onnxscript.ir.passes import common as passes

from reweigh.learning.task import inverse
from reweigh.models.basis import linear_basis, with_plain_flags
from reweigh.policy.graph import GraphPolicy

_ROWS_COMPARED, _ROWS_ALONE = 512, 4
_TOLERANCE = 1e-3  # of the largest logit


class InputScaling(torch.nn.Module):
    """The default learner's linear basis: standard scores held within reach, and flags as 0 or 1.

    They are taken in float64, which a timestamp needs. A column that never varied is always 0.
    """

    def __init__(self, features: np.ndarray) -> None:
        super().__init__()
        basis = with_plain_flags(linear_basis(features, np.arange(features.shape[1])), features)
        self.register_buffer("centre", torch.tensor((basis.start + basis.stop) / 2))
        self.register_buffer(
            "scale", torch.tensor(basis.height * inverse(basis.stop - basis.start))
        )
        self.reach = float(basis.height.max()) / 2

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return ((features - self.centre) * self.scale).float().clamp(-self.reach, self.reach)


class Conversion:
    """A module's graph. It is traced once, which is slow, and then takes any later weights."""

    def __init__(
        self, module: torch.nn.Module, scaling: InputScaling, features: np.ndarray
    ) -> None:
        self._name, self._scaling = type(module).__name__, scaling
        # The exporter would take a single row for a fixed number of them.
        self._rows = features[np.linspace(0, len(features) - 1, _ROWS_COMPARED).astype(int)]
        try:
            with _quietly():
                self._program = torch.onnx.export(
                    self._on_cpu(deepcopy(module)),
                    (torch.tensor(self._rows),),
                    input_names=["features"],
                    output_names=["logits"],
                    dynamic_shapes=({0: "n"},),
                    optimize=False,  # which would fold the weights into one another
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            raise self._refusal(_first_cause(error)) from error
        # The metadata holds the paths and the lines of the user's code.
        for tidy in passes.InlinePass(), passes.ClearMetadataAndDocStringPass():
            tidy(self._program.model)

    def policy(self, module: torch.nn.Module) -> GraphPolicy:
        """With the weights of this trained copy, and shown to give its logits."""
        network, wanted = self._on_cpu(module), self._program.model.graph.initializers
        held = dict(network.named_parameters(remove_duplicate=False))
        held |= dict(network.named_buffers(remove_duplicate=False))
        self._program.apply_weights({name: held[name].detach() for name in held if name in wanted})
        with torch.no_grad():
            logits = network(torch.tensor(self._rows)).numpy()
        try:
            policy = GraphPolicy(self._program.model_proto.SerializeToString()).checked()
        except ValueError as error:
            raise self._refusal(str(error)) from error
        for rows in slice(None), *(slice(row, row + 1) for row in range(_ROWS_ALONE)):
            gap = np.abs(policy.logits(self._rows[rows]) - logits[rows]).max()
            if not gap <= _TOLERANCE * np.abs(logits).max():
                raise self._refusal(
                    f"the graph's logits differ from the module's by {gap:.3g}. In eval mode, a "
                    "row's logits must depend only on that row, the parameters and the buffers"
                )
        return policy

    def _on_cpu(self, module: torch.nn.Module) -> torch.nn.Module:
        return torch.nn.Sequential(self._scaling, module.cpu()).eval()

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"{self._name} cannot be converted to ONNX, in which a policy is "
            f"saved and served: {cause}"
        )


def _first_cause(error: BaseException) -> str:
    """The exporter wraps it in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    said = str(error).strip().partition("\n")[0]
    if "data-dependent" in said:
        return "its forward branches on the value of a tensor. Use torch.where for that"
    return f"{said[:300]} Write that step with other operations."


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own insides, and prints the graph at which it failed."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
