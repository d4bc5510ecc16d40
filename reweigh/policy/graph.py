"""A network as an ONNX graph, which needs nothing of the library that trained it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import listed
from reweigh._support.validation import refuse_rows
from reweigh.models.pairs import PairFeaturizer, Pairs
from reweigh.policy.scorers import Rule
from reweigh.policy.selectors import Scored

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from onnxruntime import InferenceSession


@dataclass(eq=False, repr=False)
class GraphPolicy(Rule):
    """Scores each action by its logit.

    `graph` is a serialised ONNX model of standard operators. Its one input, `features`, is the
    encoded contexts as float64 of shape (n, p). Its one output, `logits`, is float32 (n, K).
    """

    kind = "graph"

    graph: bytes
    stochastic: bool = False

    @cached_property
    def shape(self) -> tuple[int, int]:
        (features,), (logits,) = self._session.get_inputs(), self._session.get_outputs()
        return features.shape[1], logits.shape[1]

    def logits(self, features: np.ndarray) -> np.ndarray:
        if not len(features):
            return np.empty((0, self.shape[1]))
        (logits,) = self._session.run(["logits"], {"features": np.asarray(features, float)})
        refuse_rows(
            ~np.isfinite(logits).all(axis=1), lambda _: "the network's logits are not finite"
        )
        return logits.astype(float)

    def score(self, pairs: Pairs) -> Scored:
        return Scored(pairs.to_places(self.logits(pairs.contexts), -np.inf))

    def describe(self, featurizer: PairFeaturizer) -> str:
        verb = "Draw from the softmax" if self.stochastic else "Play the action with the highest"
        return f"{verb} of a network's logits for {listed(featurizer.known, 10)}."

    def state(self) -> Document:
        return super().state() | {"graph": np.frombuffer(self.graph, np.uint8)}

    @classmethod
    def from_state(cls, state: Document) -> Self:
        return cls(state["graph"].tobytes(), state["stochastic"]).checked()

    def checked(self) -> Self:
        """A graph that cannot run fails here, not when the policy is being served."""
        try:
            _require_self_contained(self.graph)
            width, n_actions = self.shape
            shape = self.logits(np.zeros((1, width))).shape
        except Exception as error:  # those of protobuf and of the runtime share no narrower class
            raise ValueError(f"the network's graph cannot be run: {error}") from error
        if shape != (1, n_actions):
            raise ValueError(f"the network's graph gives logits of shape {shape} for one row")
        return self

    @cached_property
    def _session(self) -> "InferenceSession":
        return open_session(self.graph)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_session"}


def open_session(graph: bytes) -> "InferenceSession":
    """On one thread, so that it survives a fork and rounds alike with any number of cores."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or the runtime reports to its makers
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # its errors are raised too
    # Left to guess, it might read the bytes in another format than the one that was checked.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _require_self_contained(graph: bytes) -> None:
    """It may read no other file and call no other code, and it must come to an end."""
    import onnx

    for part in _parts(onnx.ModelProto.FromString(graph)):
        if isinstance(part, onnx.TensorProto) and (part.data_location or part.external_data):
            raise ValueError(f"its tensor {part.name!r} is external data, kept in another file")
        if isinstance(part, onnx.FunctionProto):
            raise ValueError(f"it defines the operator {part.name!r}, which is not standard ONNX")
        if isinstance(part, onnx.NodeProto):
            if part.domain not in ("", "ai.onnx") or not onnx.defs.has(part.op_type):
                name = f"{part.domain}.{part.op_type}".removeprefix(".")
                raise ValueError(f"its operator {name!r} is not standard ONNX")
            if part.op_type == "Loop":
                raise ValueError("its operator 'Loop' might never end")


def _parts(message: "Message") -> Iterator["Message"]:
    """At any depth, since an operator's attributes can hold tensors and further graphs."""
    from google.protobuf.message import Message

    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _parts(part)
