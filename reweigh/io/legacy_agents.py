"""Agents as earlier releases stored them: their names, and their states."""

import re
from collections.abc import Mapping

import numpy as np

# An agent's name once spelled out these settings even at their defaults. Those that have None here
# keep a place in the order, and were left out at their defaults, as all are now.
_SPELLED_OUT: dict[str, dict[str, str | None]] = {
    "AutoAgent": {"floor": "1.0", "floor_decay": "0.5"},
    "BetaThompsonSampling": {"prior": "(1.0, 1.0)", "floor": "1.0", "floor_decay": "0.5"},
    "EpsilonGreedy": {
        "beta": repr(1 / 3),
        "epsilon": None,
        "penalty": "1.0",
        "model": None,
        "discount": None,
        "regressor": "None",
        "seed": "0",
    },
    "LinUCB": {"alpha": "1.0", "floor": "1.0", "floor_decay": repr(1 / 3), "penalty": "1.0"},
    "SquareCB": {"gamma": "1.0", "floor": "0.0", "floor_decay": "0.5", "penalty": "1.0"},
    "ThompsonSampling": {"floor": "1.0", "floor_decay": "0.5", "penalty": "1.0", "noise": "None"},
}
_PIECES = re.compile(r"[(\[{]|[)\]}]|, ")


def upgrade_run_settings(config: Mapping[str, object]) -> Mapping[str, object]:
    """A checkpoint's settings, with the `repr` that its agent has now."""
    kind, settings = _parsed(str(config.get("agent")))
    if kind not in _SPELLED_OUT or not settings:
        return config
    defaults = {f"{key}={value}" for key, value in _SPELLED_OUT[kind].items() if value}
    kept = [setting for setting in settings if setting not in defaults]
    return {**config, "agent": f"{kind}({', '.join(kept)})"}


def former_agent(name: str, state: Mapping[str, np.ndarray]) -> tuple[str, dict[str, np.ndarray]]:
    """An agent's `repr` and state as they were. Journals hold only a digest of the two."""
    kind, settings = _parsed(name)
    if kind in _SPELLED_OUT:
        stated = dict(setting.split("=", 1) for setting in settings)
        spelled = {"n_actions": None} | _SPELLED_OUT[kind] | stated
        name = f"{kind}({', '.join(f'{key}={value}' for key, value in spelled.items() if value)})"
    order = [key for key in ("rounds", "state", "layout", "learned_from") if key in state]
    return name, {key: state[key] for key in [*order, *state] if key != "for_candidates"}


def upgrade_agent_state(state: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """A state once did not say that its model is for candidates."""
    return {**state, "for_candidates": np.array(True)} if "alike" in state else state


def _parsed(name: str) -> tuple[str, list[str]]:
    kind, _, inside = name.removesuffix(")").partition("(")
    settings, start, depth = [], 0, 0
    for piece in _PIECES.finditer(inside):
        depth += (piece[0] in "([{") - (piece[0] in ")]}")
        if piece[0] == ", " and not depth:
            settings.append(inside[start : piece.start()])
            start = piece.end()
    return kind, [*settings, inside[start:]] if inside else []
