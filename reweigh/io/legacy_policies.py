"""Policies of earlier format versions, as the present one would hold them."""

import numpy as np

from reweigh._support.strict_json import Document


def upgraded_policy(packed: Document) -> Document:
    """It goes by shape, since deciders hold policies without their version."""
    state = packed["state"]
    if packed["$kind"] == "bilinear":
        return {"$kind": "linear", "state": _unstandardised(state), "feature_names": None}
    if packed["$kind"] != "learned" or "encoder" not in state:
        return packed
    # Version 2 added costs. Version 3 added offers and pages, and kept a budget around the rule.
    state = {"costs": [], "names": [], "slots": None, "actions": None, "catalogue": None} | state
    state |= {"contexts": state.pop("encoder"), "page": state.pop("slots"), "budget": None}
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
