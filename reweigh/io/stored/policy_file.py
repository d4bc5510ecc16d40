"""A policy as plain arrays and JSON. Loading one runs no code from the file."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from reweigh._support.files import PathLike
from reweigh._support.labels import as_labels
from reweigh._support.registry import lookup, name_of
from reweigh._support.strict_json import Document
from reweigh.data.candidates import Catalogue
from reweigh.data.lineage import Lineage
from reweigh.data.offers import OfferNames
from reweigh.io.stored.archive import FormatError, blamed_on, read_archive, write_archive
from reweigh.models.featurizer import Featurizer
from reweigh.policy.candidate_policy import (
    ActionEncoder,
    CandidatePolicy,
    CandidateRule,
    action_encoder_of,
    catalogue_of,
)
from reweigh.policy.policy import (
    LearnedPolicy,
    Policy,
    Rule,
    encoder_of,
    offer_names_of,
    slots_of,
    takes_raw_contexts,
)
from reweigh.policy.ranking import Slots

FORMAT_VERSION = 3


def write_policy(policy: Policy, path: PathLike) -> None:
    write_archive(path, "policy", FORMAT_VERSION, {"policy": pack_policy(policy)})


def load_policy(path: PathLike, *, trusted: Sequence[str] = ()) -> Policy:
    """Open a policy that `save` wrote.

    Args:
        path: The policy's file.
        trusted: A policy that holds an estimator of yours is stored through skops. It opens only
            if this lists the estimator's type, and any other that skops does not vouch for; the
            error names them.

    Returns:
        The policy, which makes the same choices as the one that was saved.
    """
    content = read_archive(path, "policy", FORMAT_VERSION)
    with blamed_on(path, "policy"):
        policy = unpack_policy(content["policy"], trusted)
        if not isinstance(policy, Policy):
            raise TypeError("it holds no policy")
        return policy


def pack_policy(value: object) -> object:
    """A policy, or any part of one, as JSON values and arrays."""
    if isinstance(value, dict):
        return {key: pack_policy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [pack_policy(item) for item in value]
    if value is None or isinstance(value, str | int | float | np.ndarray | np.generic):
        return value
    if type(value) is LearnedPolicy or type(value) is CandidatePolicy:
        state = {
            "rule": value.rule,
            "encoder": encoder_of(value).state(),
            "action_labels": value.action_labels,
            "lineage": asdict(value.learned_from[0]),
            "selection": value.selection,
            "raw_contexts": takes_raw_contexts(value),
            "costs": list(value.costs.items()),
            "names": offer_names_of(value),
            "slots": (slots := slots_of(value)) and asdict(slots),
        }
        if isinstance(value, CandidatePolicy):
            actions, catalogue = action_encoder_of(value), catalogue_of(value)
            state["actions"] = actions.features.state(), actions.recurring
            state["catalogue"] = catalogue and catalogue.state()
        return {"$kind": "learned", "state": pack_policy(state)}
    if isinstance(value, Rule | CandidateRule) and (name := name_of(type(value))):
        kind, packed = name.removeprefix("rule."), pack_policy(value._state())
        names = value.feature_names if isinstance(value, Rule) else None
        return {"$kind": kind, "state": packed, "feature_names": names}
    if hasattr(value, "get_params"):
        import skops.io

        return {"$kind": "skops", "state": np.frombuffer(skops.io.dumps(value), dtype=np.uint8)}
    raise ValueError(
        f"cannot save a {type(value).__name__}: a policy file holds no code, only the policies of "
        "reweigh's learners and scikit-learn estimators"
    )


def unpack_policy(value: object, trusted: Sequence[str]) -> object:
    if isinstance(value, list):
        return [unpack_policy(item, trusted) for item in value]
    if not isinstance(value, dict):
        return value
    if "$kind" not in value:
        return {key: unpack_policy(item, trusted) for key, item in value.items()}
    kind = value["$kind"]
    if kind == "skops":
        return _load_estimator(value["state"].tobytes(), trusted)
    state: Document = {key: unpack_policy(item, trusted) for key, item in value["state"].items()}
    if kind == "learned":
        return _learned(state)
    rule = lookup(f"rule.{kind}")._from_state(state)
    if isinstance(rule, Rule):
        rule.feature_names = value["feature_names"] and tuple(value["feature_names"])
    return rule


def _learned(state: Document) -> LearnedPolicy:
    """Version 1 has no costs, nor features, ids or units in its lineage. Version 3 adds offers."""
    encoder, slots = Featurizer.from_state(state["encoder"]), state.get("slots")
    parts: Document = {
        "encoder": encoder,
        "action_labels": as_labels(state["action_labels"]),
        "lineage": Lineage(**state["lineage"] | {"features": encoder.feature_names}),
        "selection": state["selection"],
        "costs": dict(state.get("costs", ())),
        "names": OfferNames(*state.get("names", ())),
        "slots": slots and Slots(slots["name"], tuple(slots["levels"])),
    }
    if "actions" not in state:
        return LearnedPolicy(state["rule"], raw_contexts=state["raw_contexts"], **parts)
    features, recurring = state["actions"]
    actions = ActionEncoder(Featurizer.from_state(features), as_labels(recurring))
    catalogue = state["catalogue"] and Catalogue.from_state(state["catalogue"])
    return CandidatePolicy(state["rule"], actions=actions, catalogue=catalogue, **parts)


def _load_estimator(data: bytes, trusted: Sequence[str]) -> object:
    import io
    import json
    import zipfile

    import skops.io

    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        schema = json.loads(archive.read("schema.json"))
    needed = {
        f"{schema['__module__']}.{schema['__class__']}",
        *skops.io.get_untrusted_types(data=data),
    }
    if not needed <= set(trusted):
        raise FormatError(
            "this policy holds an estimator, which is opened only with your trust. If you trust "
            f"the file, pass trusted={sorted(needed)}, or --trust with each of these types"
        )
    return skops.io.loads(data, trusted=list(trusted))
