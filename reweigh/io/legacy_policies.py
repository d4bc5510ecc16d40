"""Policies of earlier format versions, as the present one would hold them."""

import numpy as np

from reweigh._support.documents import Document

# Up to version 3, a part of a reward model was known by which of these keys it had.
_MODEL_TYPES = {
    "models": "member",
    "kind": "link",
    "height": "basis",
    "biases": "layered",
    "paired": "bilinear",
    "leaves": "level_trees",
    "child": "branching_trees",
    "pairs": "sparse",
    "usual": "hurdle",
    "shares": "levelled",
}


def upgraded_policy(packed: Document) -> Document:
    """It goes by shape, since deciders hold policies without their version."""
    state = packed["state"]
    if packed["$kind"] == "bilinear":
        return {"$kind": "linear", "state": _unstandardised(state), "feature_names": None}
    if packed["$kind"] == "ensemble" and "members" in state:
        return packed | {"state": _ensemble(state)}
    if packed["$kind"] != "learned" or "encoder" not in state:
        return packed
    # Version 2 added costs. Version 3 added offers and pages, and kept a budget around the rule.
    state = {"costs": [], "names": [], "slots": None, "actions": None, "catalogue": None} | state
    state |= {"contexts": state.pop("encoder"), "page": state.pop("slots"), "budget": None}
    if state["rule"]["$kind"] == "pair_ensemble":
        (features, recurring), costs = state["actions"], dict(state["costs"])
        known = [*dict.fromkeys([*recurring, *costs])]
        ensemble = _pair_ensemble(state["rule"]["state"], [costs.get(each, 0.0) for each in known])
        state["rule"] = {"$kind": "ensemble", "state": ensemble, "feature_names": None}
        state["actions"] = [features, known]
    if state["rule"]["$kind"] == "budgeted":
        budget = dict(state["rule"]["state"])
        limited = np.flatnonzero(budget["limits"] < 1)
        state["rule"] = budget.pop("rule")
        state["budget"] = budget | {
            "labels": [state["action_labels"][action] for action in limited],
            "limits": budget["limits"][limited],
            "prices": budget["prices"][limited],
        }
    return packed | {"state": state}


def _unstandardised(bilinear: Document) -> Document:
    """Version 3's softmax of candidates, whose weights were on standardised columns."""
    (centres, _), (scales, action_scales) = bilinear["centres"], bilinear["scales"]
    fitted = bilinear["weights"] * action_scales
    weights = fitted[:-1] * scales[:, None]
    return {
        "weights": weights,
        "intercepts": fitted[-1] - centres @ weights,
        "stochastic": bilinear["stochastic"],
        "spreads": np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0),
        "context_like": bilinear["context_like"],
    }


def _ensemble(old: Document) -> Document:
    """The default learner's scorer for fixed actions. Version 3 added the units."""
    return {
        "blend": {"type": "blend", "members": _typed(old["members"])},
        "width": old["n_features"],
        "offsets": np.append(old["offsets"], -np.inf),
        "units": old.get("units"),
        "corrections": old["memory"] if len(old["memory"]["key"]) else None,
        "columns": None,
        "level": None,
    }


def _pair_ensemble(old: Document, costs: list[float]) -> Document:
    """Version 3's for candidates. It left the costs to the policy, unless its rewards held them."""
    own_rewards = old["reward_range"] is not None
    offsets = np.append(costs, 0.0) * (-own_rewards / old["scale"])
    return {
        "blend": {"type": "blend", "members": _typed(old["members"])},
        "width": _width([old["members"], old["level"]]),
        "offsets": offsets,
        "units": [old["centre"], old["scale"]] if own_rewards else None,
        "reward_range": old["reward_range"],
        "corrections": None,
        "columns": old["layout"],
        "level": {"type": "blend", "members": _typed(old["level"])} if old["level"] else None,
        "effects": np.pad(old["effects"], (0, len(offsets) - len(old["effects"]))),
    }


def _typed(part: object) -> object:
    if isinstance(part, list):
        return [_typed(each) for each in part]
    if not isinstance(part, dict):
        return part
    (name,) = (name for key, name in _MODEL_TYPES.items() if key in part)
    unused = "link" if name == "levelled" else None
    return {"type": name} | {key: _typed(each) for key, each in part.items() if key != unused}


def _width(part: object) -> int:
    """How many columns these models read."""
    if isinstance(part, dict):
        return (
            int(part["column"].max(initial=-1)) + 1
            if "column" in part
            else _width([*part.values()])
        )
    return max(map(_width, part), default=0) if isinstance(part, list) else 0
