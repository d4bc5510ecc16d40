"""A policy as a file that runs without this package."""

import os
from collections.abc import Sequence
from pathlib import Path

from reweigh._support.documents import Document
from reweigh._support.files import PathLike, atomic_path
from reweigh._support.labels import aligned, as_names, listed
from reweigh._support.validation import real_number
from reweigh.agents import Deployed
from reweigh.data.columns import Columns, Contexts
from reweigh.data.lineage import Lineage
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.scorers import Rule


def export_policy(
    policy: object,
    out: PathLike | None = None,
    *,
    format: str | None = None,
    dialect: str | None = None,
    epsilon: float = 0.0,
    inputs: str | Sequence[str] | None = None,
    table: Contexts | PathLike | None = None,
    seed: int = 0,
) -> Document:
    """Write a policy as an ONNX model or an SQL expression that chooses as `predict` does.

    A model is first run beside the policy, and is written only if the two agree. What cannot be
    exported faithfully is refused.

    Args:
        policy: What `learn` or a built-in learner returned.
        out: The file, which ONNX needs.
        format: "onnx" or "sql". By default it is ONNX if `out` ends in `.onnx`.
        dialect: Of the SQL; by default "duckdb".
        epsilon: The model then explores, just as `Deployed(policy, epsilon=epsilon)` does.
        inputs: Optional inputs of the model that are to be required, such as "mask". ONNX Runtime
            for Node ignores any that is optional.
        table: Contexts of your own, or their file, on which the model is checked too.
        seed: The seed of the rows that are made up for that check.

    Returns:
        For SQL, the expression as "sql". For ONNX, its "inputs", "outputs", "action_labels" and
        "epsilon", with the "checked_rows" and the "ties" among those.
    """
    is_named = out is not None and Path(out).suffix.lower() == ".onnx"
    format = (format or ("onnx" if is_named else "sql")).lower()
    epsilon, learned = real_number("epsilon", epsilon, 0, 1), _exportable(policy)
    if format not in ("onnx", "sql"):
        raise ValueError(f"the format must be onnx or sql, not {format!r}")
    for_onnx = {"--epsilon": epsilon, "--inputs": inputs, "--table": table is not None}
    others = for_onnx if format == "sql" else {"--dialect": dialect}
    if misplaced := [flag for flag, value in others.items() if value]:
        other = "onnx" if format == "sql" else "sql"
        raise ValueError(f"{misplaced[0]} is for --format {other}, and not for {format}")
    if format == "sql":
        from reweigh.io.export.sql import case_expression

        summary: Document = {"sql": case_expression(learned, dialect or "duckdb")}
        content = f"{summary['sql']}\n".encode()
    elif out is None:
        raise ValueError("an ONNX model needs a file: name one with --out, such as policy.onnx")
    else:
        from reweigh.io.export.agreement import require_agreement
        from reweigh.io.export.assembly import policy_graph

        rows, graph = _contexts(learned, table), policy_graph(learned, epsilon, as_names(inputs))
        served = Deployed(learned, epsilon=epsilon) if epsilon else learned
        checked, ties = require_agreement(graph, served, rows, seed)
        summary, content = graph.summary | {"checked_rows": checked, "ties": ties}, graph.model
    if out is not None:
        with atomic_path(out) as scratch:
            scratch.write_bytes(content)
    return summary


def model_text(summary: Document, out: PathLike) -> str:
    """What a service's author needs to know of an ONNX model."""

    def table(ports: Sequence[Document]) -> list[str]:
        shapes = (f"({', '.join(map(str, port['shape']))})" for port in ports)
        rows = zip(ports, shapes, strict=True)
        return aligned([[p["name"], p["type"], shape, p["about"]] for p, shape in rows])

    inputs, labels, ties = summary["inputs"], summary["action_labels"], summary["ties"]
    optional = [port for port in inputs if port["optional"]]
    lines = [
        f"Wrote {out}. It agrees with predict on all {summary['checked_rows']:,} rows of its check"
        + (f", but for {ties:,} tied." if ties else ".")
    ]
    for title, ports in (
        ("Inputs:", [port for port in inputs if not port["optional"]]),
        ("Optional inputs, which Node ignores unless you name them in --inputs:", optional),
        ("Outputs:", summary["outputs"]),
    ):
        lines += [title, *table(ports)] if ports else []
    if labels:
        lines.append(f"The probabilities are of {listed(labels, 10)}.")
    return "\n".join(lines)


def _exportable(policy: object) -> LearnedPolicy:
    if isinstance(policy, Rule):
        names = policy.plain_names()
        return LearnedPolicy(policy, names, names.known, Lineage("", 0, 0))
    if not isinstance(policy, LearnedPolicy):
        raise ValueError(
            f"only what `learn` or a built-in learner returns can be exported, and not a "
            f"{type(policy).__name__}. To explore, pass the policy itself with epsilon="
        )
    if not policy.raw_contexts:
        return policy
    # A finite class's choice is a policy by itself, unless the log's support restricts it.
    if isinstance(policy.rule, LearnedPolicy | Rule) and not (policy.support or policy.constraint):
        member = _exportable(policy.rule)
        if member.action_labels == policy.action_labels:
            return member
    raise ValueError(
        f"this policy is a FiniteLearner's choice, your own {type(policy.rule).__name__}, which "
        "cannot be exported. Serve it with `predict`"
    )


def _contexts(policy: LearnedPolicy, table: Contexts | PathLike | None) -> Columns | None:
    if isinstance(table, str | os.PathLike):
        from reweigh.io.predictions import read_contexts

        table = read_contexts(policy, Path(table))
    return (
        None if table is None else policy.featurizer.contexts.select(policy.selector.select(table))
    )
