"""What earlier releases stored, upgraded to the present formats. No reader knows of an old one."""

import json
import re
import sqlite3
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager

import numpy as np

from reweigh._support.documents import Document, fingerprint
from reweigh.data.columns import Columns

# Logs


def upgraded_log(metadata: Document) -> Document:
    header = metadata["header"]
    # Before version 4, only a log's origin vouches: a run of ours, or an array of contexts.
    is_ours = "-" in header["run_id"] or header["run_id"].startswith("live")
    named = header["feature_names"] if header["named_contexts"] and not is_ours else []
    unvouched = [name for name in named if name != header.get("position")]
    absent_from_version_1: Document = {"extra_types": {}, "digest": None}
    return absent_from_version_1 | metadata | {"header": {"unvouched": unvouched} | header}


# Policies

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


# Agents, whose names and states are in checkpoints, deciders and journals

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


# Journals and deciders

# The tables of a journal before version 3, and how many values a row of each has in version 3.
_JOURNAL_WIDTHS = {
    "settings": 2,
    "features": 2,
    "versions": 5,
    "snapshots": 3,
    "decisions": 14,
    "rewards": 8,
}


@contextmanager
def old_journal_rows(
    database: sqlite3.Connection, all_learned: bool
) -> Iterator[dict[str, Iterable[tuple]]]:
    """Moves the old tables aside, gives the rows of version 3 by table, and then drops them.

    Agents used to learn from every reward as it came, so all count as settled. But where they may
    be the successes alone, agents start afresh, unless they have `all_learned` beyond recall.
    """
    database.execute("DROP INDEX IF EXISTS ids")
    for table in _JOURNAL_WIDTHS:
        database.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    rows: dict[str, Iterable[tuple]] = {name: _padded(database, name) for name in _JOURNAL_WIDTHS}
    [(count, last, low, high)] = database.execute(
        "SELECT count(*), max(decision), min(reward), max(reward) FROM old_rewards"
    )
    if all_learned or count < 32 or low <= 0 <= high or count >= 0.9 * last:
        rows["settled"] = (row[:3] for row in _padded(database, "rewards"))
        rows["settings"] = [*rows["settings"], *[("varied", 1)] * (low != high)]
    else:
        del rows["snapshots"]
        warnings.warn(
            f"Only {count:,} of {last:,} decisions have a reward, and none is 0, so agents "
            "start afresh and leave those out. A window and a missing_reward settle them all.",
            stacklevel=1,
        )
    yield rows
    for table in _JOURNAL_WIDTHS:
        database.execute(f"DROP TABLE old_{table}")


def _padded(database: sqlite3.Connection, table: str) -> Iterator[tuple]:
    for row in database.execute(f"SELECT * FROM old_{table} ORDER BY 1"):
        yield (*row, *[None] * (_JOURNAL_WIDTHS[table] - len(row)))


def upgraded_decider(content: Document) -> Document:
    """Version 1 holds plain arrays. They become a version 2 journal, which is upgraded in turn."""
    if content["format_version"] > 1:
        return content
    rows = _tables_of_decider(content)
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        database.execute(f"PRAGMA application_id = {int.from_bytes(b'rwgh')}")
        database.execute("PRAGMA user_version = 2")
        for table, width in _JOURNAL_WIDTHS.items():
            names = ["number", "decision", "reward", *(f"c{place}" for place in range(3, width))]
            database.execute(f"CREATE TABLE {table} ({', '.join(names[:width])})")
            insert = f"INSERT INTO {table} VALUES ({', '.join('?' * width)})"
            database.executemany(insert, ((*row, *[None] * width)[:width] for row in rows[table]))
        image = np.frombuffer(database.serialize(), np.uint8)
    return content | {"journal": image, "learned": len(content["rewards"]), "version": None}


def _tables_of_decider(content: Document) -> dict[str, list[tuple]]:
    rows: dict[str, list[tuple]] = {table: [] for table in _JOURNAL_WIDTHS}
    if (stored := content["decisions"]) is None:
        return rows | {"settings": [("run_id", f"live{uuid.uuid4().hex}")]}
    labels, names, levels = content["action_labels"], content["feature_names"], stored["categories"]
    contexts = Columns(stored["contexts"], names, levels)
    is_text = np.array([name in contexts.categories for name in names], dtype=bool)
    # These files have no run id. All that one Decider saved share its seed and its first context.
    run = fingerprint(content["rng"]["state"]["inc"], np.asarray(contexts)[0].tolist())
    rows["settings"] = [("run_id", f"live{run}")]
    rows["versions"] = [(1, content["agent"], json.dumps(labels), json.dumps(names))]
    for name, text, column in zip(names, is_text, contexts.matrix.T, strict=True):
        rows["features"] += [(name, "text" if text else "number")] * (not np.isnan(column).all())
    for id, cells in enumerate(np.asarray(contexts).tolist()):
        texts = {name: cell for name, cell in zip(names, cells, strict=True) if type(cell) is str}
        context = np.where(is_text, np.nan, contexts.matrix[id]).astype("<f8").tobytes()
        mask = None if stored["masks"] is None else stored["masks"][id].tobytes()
        given = context, json.dumps(texts) if texts else None, None, mask, None
        drawn = int(stored["actions"][id]), stored["probabilities"][id].astype("<f8").tobytes()
        learned = int(stored["reports_before"][id])
        rows["decisions"].append((id + 1, id, 1, None, None, *given, *drawn, learned))
    reports = zip((content["reported"] + 1).tolist(), content["rewards"].tolist(), strict=True)
    rows["rewards"] = [(number, *report) for number, report in enumerate(reports, start=1)]
    return rows
