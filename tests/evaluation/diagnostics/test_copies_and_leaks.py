"""Rows that were exported twice, and columns that give the outcome away."""

import re

import numpy as np
import pytest

from reweigh import read_log
from reweigh.evaluation import check


def codes_of(table):
    return {finding.code for finding in check(read_log(table)).findings}


def simulated(n, seed=0, contexts=None, explore=0.3, noise=0.0):
    """Epsilon-greedy on three actions. `contexts` is how many there are to draw from."""
    rng = np.random.default_rng(seed)
    x = rng.integers(contexts or 10**12, size=n)
    actions = np.where(rng.random(n) < explore, rng.integers(3, size=n), x % 3)
    return {
        "x": np.sin(x),
        "action": actions,
        "reward": (actions == x % 3) + noise * rng.normal(size=n),
        "propensity": explore / 3 + (1 - explore) * (actions == x % 3),
    }


def copy_warnings(table, rows=slice(None)):
    log = read_log({name: values[rows] for name, values in table.items()})
    return [str(each) for each in check(log).findings if each.code == "duplicate_rows"]


@pytest.mark.parametrize("copies", [150, 1000, 2000])
@pytest.mark.parametrize("telling", ["feature", "time", "reward"])
def test_copied_rows_are_counted(telling, copies):
    table = simulated(1000, contexts=None if telling == "feature" else 3, noise=telling == "reward")
    if telling == "time":
        table["time"] = np.arange(1000)
    if telling == "reward":  # rewards alone need more copies to tell
        copies = max(copies, 300)
    assert not copy_warnings(table)
    (warning,) = copy_warnings(table, np.arange(1000 + copies) % 1000)
    assert warning.startswith(f"About {copies:,} rows")


def test_neither_copies_nor_sorting_make_a_feature_look_like_a_leak():
    table = simulated(1000, explore=1)
    codes = codes_of({name: np.tile(values, 2) for name, values in table.items()})
    assert "duplicate_rows" in codes and "reward_leak" not in codes
    table = simulated(1000, contexts=4, explore=1)
    order = np.argsort(table["action"])
    assert "reward_leak" not in codes_of({name: values[order] for name, values in table.items()})


def test_copies_are_found_in_a_sample_and_without_a_propensity_column(monkeypatch):
    monkeypatch.setattr("reweigh.evaluation.diagnostics._dependence._SAMPLE_ROWS", 500)
    table = simulated(1000, explore=1) | {f"prob_{k}": np.full(1000, 1 / 3) for k in range(3)}
    del table["propensity"]
    assert copy_warnings(table, np.arange(2000) % 1000)


@pytest.mark.parametrize("explore", [0.01, 0.3, 1])
@pytest.mark.parametrize("contexts", [1, 30, 1000, 10_000])
def test_rows_alike_by_chance_are_no_copies(contexts, explore):
    table = simulated(2000, contexts, contexts, explore)
    assert not copy_warnings(table, np.argsort(table["action"]))
    assert not copy_warnings(table | {"propensity": table["propensity"] / 10})
    rounded = simulated(2000, contexts, 1, explore, noise=contexts / 10)
    assert not copy_warnings(rounded | {"reward": rounded["reward"].round()})


def test_ids_and_give_aways_are_warned_of_and_honest_features_are_not():
    rng, n = np.random.default_rng(0), 3000
    segment, signal = rng.integers(3, size=n), rng.normal(size=n)
    explores = rng.random(n) < 0.02
    actions = np.where(explores, (segment + rng.integers(1, 3, size=n)) % 3, segment)
    clicks = (rng.random(n) < 0.2 / (1 + np.exp(-3 * signal))).astype(float)
    log = read_log(
        {
            "action": actions,
            "reward": clicks,
            "propensity": np.where(explores, 0.01, 0.98),
            "segment": segment,
            "signal": signal,
            "income": rng.integers(10**7, size=n),
            "row": rng.permutation(n),
            "event": [f"e{row}" for row in range(n)],
            "shown": np.array(["x", "y", "z"])[actions],
            "revenue": clicks * rng.uniform(1, 50, size=n),
            "outcome": np.where(clicks, "won", "lost"),
        }
    )
    found = {finding.code: "" for finding in check(log).findings}
    for finding in check(log).findings:
        found[finding.code] += str(finding)
    named = {
        code: set(re.findall(r"'(\w+)'", text)) & {*log.feature_names}
        for code, text in found.items()
    }
    assert named.pop("row_id") == {"row", "event"}
    assert set().union(*named.values()) == {"shown", "revenue", "outcome"}
