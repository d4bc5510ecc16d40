"""Policies, amounts and groups of settings, as commands, sweeps and grids write them."""

from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import reweigh
from reweigh._support.labels import Label, as_names, refuse_repeats
from reweigh._support.strict_json import Document
from reweigh.policy.matching import COLUMN, CONSTANT
from reweigh.protocols import AnyPolicy
from reweigh.studies.experiment._catalog import build, import_factory


def policy_named(name: str, trust: Sequence[str] | None) -> AnyPolicy:
    if name == "uniform" or name.startswith((COLUMN, CONSTANT)):
        return name
    module, _, factory = name.partition(":")
    if (
        factory.isidentifier()
        and module.replace(".", "").isidentifier()
        and not Path(name).exists()
    ):
        return build(name, import_factory(name))
    return reweigh.load_policy(name, trusted=trust or ())


def baseline_named(name: str, trust: Sequence[str] | None) -> AnyPolicy:
    return name if name in ("logger", "greedy") else policy_named(name, trust)


def by_label(text: str | None, flag: str) -> dict[Label, float] | None:
    """ "a=1,b=20%", quoted as in CSV where a label has a comma."""
    if text is None:
        return None
    pairs = [pair.rpartition("=") for pair in as_names(text)]
    refuse_repeats(f"action in {flag},", (label.strip() for label, _, _ in pairs))
    try:
        if all(label for label, _, _ in pairs):
            return {
                label.strip(): float(
                    Fraction(n.removesuffix("%")) / (100 if n.endswith("%") else 1)
                )
                for label, _, n in pairs
            }
    except (ValueError, ZeroDivisionError):
        pass
    raise ValueError(f'{flag} takes a number for each action, as in "a=0.2,b=0.1", not {text!r}')


def dotted(config: Mapping[str, object], groups: Collection[str]) -> Document:
    """`{"agent": {"name": "linucb", "alpha": 2}}` as `{"agent": "linucb", "agent.alpha": 2}`."""
    pairs: list[tuple[str, object]] = []
    for key, value in config.items():
        if key in groups and isinstance(value, Mapping):
            pairs += [(key if k == "name" else f"{key}.{k}", x) for k, x in value.items()]
        else:
            pairs.append((str(key), value))
    refuse_repeats("setting", [key for key, _ in pairs])
    return dict(pairs)
