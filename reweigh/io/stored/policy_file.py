"""A policy as plain arrays and JSON. Loading one runs no code from the file."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Protocol, runtime_checkable

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.files import PathLike
from reweigh._support.labels import as_labels
from reweigh.data.candidates import Catalogue
from reweigh.data.lineage import Lineage
from reweigh.data.offers import OfferNames
from reweigh.io.legacy import upgraded_policy
from reweigh.io.stored.archive import FormatError, blamed_on, read_archive, write_archive
from reweigh.models.featurizer import Featurizer
from reweigh.models.pairs import PairFeaturizer
from reweigh.policy.amount_support import AmountSupport
from reweigh.policy.amounts import Amounts
from reweigh.policy.ensemble import Ensemble
from reweigh.policy.graph import GraphPolicy
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.policy import Policy
from reweigh.policy.scorers import ClassifierPolicy, Criteria, LinearPolicy, Rule, Scorer
from reweigh.policy.selectors import Budget, Page
from reweigh.policy.support import Support
from reweigh.policy.tree import TreePolicy

FORMAT_VERSION = 4
_SCORERS: dict[str, type[Scorer]] = {
    each.kind: each
    for each in (ClassifierPolicy, Criteria, Ensemble, GraphPolicy, LinearPolicy, TreePolicy)
}


@runtime_checkable
class _HasParams(Protocol):
    def get_params(self) -> object: ...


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
    if isinstance(value, LearnedPolicy):
        return {"$kind": "learned", "state": pack_policy(_state_of(value))}
    if isinstance(value, Scorer):
        names = value.feature_names if isinstance(value, Rule) else None
        return {"$kind": value.kind, "state": pack_policy(value.state()), "feature_names": names}
    if isinstance(value, _HasParams):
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
    if value["$kind"] == "skops":
        return _load_estimator(value["state"].tobytes(), trusted)
    value = upgraded_policy(value)
    state: Document = {key: unpack_policy(item, trusted) for key, item in value["state"].items()}
    if value["$kind"] == "learned":
        return _learned(state)
    scorer = _SCORERS[value["$kind"]].from_state(state)
    if isinstance(scorer, Rule):
        scorer.feature_names = value["feature_names"] and tuple(value["feature_names"])
    return scorer


def _state_of(policy: LearnedPolicy) -> Document:
    featurizer = policy.featurizer
    rarer = {"support": policy.support, "amounts": policy.amounts}
    return {
        "rule": policy.rule,
        "contexts": featurizer.contexts.state(),
        "actions": featurizer.actions and (featurizer.actions.state(), featurizer.known),
        "action_labels": policy.action_labels,
        "lineage": asdict(policy.lineage),
        "page": policy.page and asdict(policy.page),
        "budget": policy.budget and asdict(policy.budget),
        "selection": policy.selection,
        "costs": [*policy.costs.items()],
        "names": policy.offer_names,
        "catalogue": None if policy.catalogue is None else policy.catalogue.state(),
        "raw_contexts": policy.raw_contexts,
        "offers_vary": policy.offers_vary,
    } | {name: part.state() for name, part in rarer.items() if part}


def _learned(state: Document) -> LearnedPolicy:
    contexts, labels = Featurizer.from_state(state["contexts"]), as_labels(state["action_labels"])
    featurizer = PairFeaturizer(contexts, labels)
    if state["actions"]:
        own, known = state["actions"]
        featurizer = PairFeaturizer(contexts, as_labels(known), Featurizer.from_state(own))
    features = tuple(state["lineage"].get("features", contexts.feature_names))
    amounts = Amounts.from_state(state["amounts"]) if "amounts" in state else None
    support = AmountSupport if amounts else Support
    return LearnedPolicy(
        state["rule"],
        featurizer,
        labels,
        Lineage(**state["lineage"] | {"features": features}),
        Page(**state["page"]) if state["page"] else state["budget"] and Budget(**state["budget"]),
        state["selection"],
        dict(state["costs"]),
        OfferNames(*state["names"]),
        state["catalogue"] and Catalogue.from_state(state["catalogue"]),
        state["raw_contexts"],
        support.from_state(state["support"]) if "support" in state else None,
        amounts,
        state.get("offers_vary", False),
    )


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
