"""Whatever is too large is refused before it is allocated, and `check` tells of it beforehand."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from command_line import call

from reweigh import BanditLog, read_log
from reweigh.agents import Uniform
from reweigh.evaluation import TreeLearner, check, learn

N = 100_000


@pytest.fixture
def little_memory():
    """Eight gigabytes beyond what the process has now."""
    if sys.platform != "linux":
        pytest.skip("the cap on memory is Linux's")
    import resource

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**33, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


def table(rows=400, actions=2, **columns):
    rng = np.random.default_rng(0)
    played = {"action": rng.integers(actions, size=rows), "reward": rng.random(rows)}
    return played | {"propensity": np.full(rows, 1 / actions), "x": rng.random(rows)} | columns


def log_of(rows, actions, features=1, **options):
    played, paid, chances, _ = table(rows, actions).values()
    contexts = np.random.default_rng(1).random((rows, features))
    return BanditLog(contexts, played, paid, propensities=chances, n_actions=actions, **options)


def predict(rows, actions=2, **options):
    return learn(log_of(20, actions)).predict(np.zeros((rows, 1)), **options)


TOO_LARGE = {
    "rows by actions": lambda: predict(N, 20_000),
    "an agent's rows by actions": lambda: Uniform(N).probabilities(np.zeros((N, 1))),
    "top": lambda: predict(1, top=10**9),
    "rows by top": lambda: predict(N, top=N),
    "one offer for all rows": lambda: predict(N, candidates=[*range(10_000)]),
    "one long offer": lambda: predict(N, candidates=[[0]] * (N - 1) + [[*range(N)]]),
    "a key for each candidate": lambda: predict(1, candidates=[{at: 1} for at in range(N)]),
    "a key for each context": lambda: BanditLog([{at: 1} for at in range(N)], np.zeros(N)),
    "one mask for all rows": lambda: log_of(N, N, masks=np.ones(N, dtype=bool)),
    "one long list": lambda: read_log(table(2 * N, x=[[1]] * (2 * N - 1) + [[1] * 4000])),
    "the softmax's weights": lambda: learn(log_of(20, N, 2000), "softmax", scores="is"),
    "an env's features": lambda: gym.make("reweigh/Margin-v0", n_features=10**10),
    "its items' features": lambda: gym.make("reweigh/Catalogue-v0", n_action_features=10**10),
    "payoffs by class": lambda: gym.make(
        "reweigh/Table-v0",
        data=(np.arange(N), np.arange(N) % 2),
        payoffs=dict.fromkeys([0, 1], dict.fromkeys(range(10_000), 1)),
    ),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_size_is_checked_before_it_is_allocated(little_memory, case):
    with pytest.raises(ValueError, match="past the limit"):
        TOO_LARGE[case]()


def test_one_long_label_does_not_widen_every_row(little_memory):
    log = read_log(table(N, action=["x" * N] + ["a"] * (N - 1)))
    assert log.to_dict()["action"][-1] == "a"


REFUSED_LOGS = {
    "the scores would hold": lambda: log_of(80_000, N),
    "a page may have 100 slots": lambda: read_log(table(at=np.arange(400) % 150), position="at"),
    "too few units": lambda: log_of(400, 2, unit=[1] * 400),
    "one batch of dependent rounds": lambda: log_of(400, 2, batches=[0] * 400, shared_draws=True),
    "the reward 1e+160 is outside": lambda: read_log(table(reward=[0, 1] * 199 + [1e160, 0])),
    "the metric 'm' of 1e+160": lambda: log_of(400, 2, metrics={"m": [0] * 399 + [1e160]}),
    "cannot have been drawn": lambda: read_log(table(propensity=[0.5] * 399 + [1e-200])),
}


@pytest.mark.parametrize("cause", REFUSED_LOGS)
def test_check_names_what_learn_refuses(little_memory, tmp_path, cause):
    log = REFUSED_LOGS[cause]()
    diagnosis = check(log)
    (finding,) = (each for each in diagnosis.findings if each.code == "learn_refuses")
    assert cause in finding.message
    assert diagnosis.verdict != "sound" and "can be learned" not in diagnosis.sentence()
    log.save(path := tmp_path / "log.parquet")
    line = ["learn", str(path), "--out", str(tmp_path / "policy.rwp"), "--scores", "is"]
    result = call([*line, "--learner", "softmax"])
    assert result.exit_code != 0 and cause in " ".join(result.stderr.split())


def test_check_counts_the_columns_that_categories_become(monkeypatch):
    for module in ("_support.validation", "evaluation._limits"):
        monkeypatch.setattr(f"reweigh.{module}.MAX_CELLS", 20_000 * 101)
    shops = [f"shop {at % 150}" for at in range(20_000)]
    fits, too_wide = (
        read_log(table(20_000, shop=[first, *shops[1:]])) for first in ("shop 0", None)
    )
    assert "learn_refuses" not in [finding.code for finding in check(fits).findings]
    assert learn(fits, TreeLearner(1), scores="is").feature_names == ("x", "shop")
    assert "would hold 20,000 × 102" in check(too_wide).warnings[0]
    with pytest.raises(ValueError, match="would hold 20,000 × 102"):
        learn(too_wide)
