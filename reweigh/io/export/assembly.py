"""A whole policy as one ONNX model."""

import json
from collections.abc import Collection
from typing import NamedTuple

from reweigh._support.documents import Document
from reweigh.io.export.amounts import drawn_amounts
from reweigh.io.export.hashes import as_uniforms, fresh_uniforms, row_keys
from reweigh.io.export.interface import Interface
from reweigh.io.export.rounds import RoundTensors
from reweigh.io.export.selectors import drawn_places, exploring, probabilities
from reweigh.io.export.tensors import concatenate, serialised, tensor
from reweigh.policy.learned import LearnedPolicy


class PolicyGraph(NamedTuple):
    model: bytes
    interface: Interface
    summary: Document  # which is in the model's metadata too


def policy_graph(policy: LearnedPolicy, epsilon: float, required: Collection[str]) -> PolicyGraph:
    """With `epsilon` it explores, as `Deployed` does."""
    interface = Interface(policy, bool(epsilon) or policy.is_stochastic, required)
    rounds = RoundTensors.of(interface)
    chances = probabilities(policy.selector, rounds)
    chances = chances.unless(
        ~(chances > 0).any(1), "a row allows no action that the policy can play"
    )
    rounds = rounds.first(count := chances.size())
    if epsilon:
        chances = exploring(chances, epsilon, rounds)
    uniforms = tensor([0.0])
    if interface.uniform:
        given, contexts = interface.uniform.value, rounds.contexts.dense[:count]
        is_hashed = policy.amounts and policy.amounts.hashed and not epsilon
        own = as_uniforms(row_keys(contexts)) if is_hashed else fresh_uniforms(contexts)
        faults = ~((given >= 0) & (given < 1) & given.size().equals(count))
        given = given.unless(faults, "each row needs a uniform in [0, 1)")
        uniforms = concatenate([given, own])[:count]
    if policy.grid:
        action = drawn_amounts(policy.grid, chances, uniforms)
    else:
        places = drawn_places(chances, uniforms)[:, None]
        action = rounds.labels[rounds.rows.along_rows(places)[:, 0]]
    summary = interface.summary() | {"epsilon": epsilon}
    outputs = {interface.action: action, interface.probabilities: chances}
    metadata = {key: json.dumps(value) for key, value in summary.items()}
    return PolicyGraph(serialised(interface.inputs, outputs, metadata), interface, summary)
