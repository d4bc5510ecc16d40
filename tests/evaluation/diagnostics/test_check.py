import json
import math
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reweigh import BanditLog
from reweigh.data.log import header_of, held_log, rounds_of
from reweigh.evaluation import check
from reweigh.evaluation.diagnostics import _sampling as _stretches

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

G = np.array([[0.5, 0.25, 0.25], [0.8, 0.1, 0.1], [0.2, 0.75, 0.05], [0.1, 0.3, 0.6]])


def codes(diagnosis):
    return {finding.code for finding in diagnosis.findings}


def greedy_log(rounds, beta, *, batch=1, full=True):
    rng = np.random.default_rng(0)
    batches = np.arange(rounds) // batch
    epsilon = np.minimum((1.0 + batches * batch) ** -beta, 2 / 3)
    g = np.column_stack([1 - epsilon, epsilon / 2, epsilon / 2])
    actions = (rng.random((rounds, 1)) > g.cumsum(axis=1)).sum(axis=1)
    known = {"probabilities": g} if full else {"propensities": g[np.arange(rounds), actions]}
    contexts, rewards = rng.normal(size=(rounds, 2)), rng.normal(size=rounds)
    return BanditLog(contexts, actions, rewards, n_actions=3, batches=batches, **known)


def test_gamma_and_weights_by_hand():
    found = check(BanditLog(None, [0, 1, 1, 2], [1, 0, 2, 1], G, action_labels="abc"))
    assert found.gamma_avg == pytest.approx((4 + 10 + 20 + 10) / 3 / 4)
    assert found.gamma_max == pytest.approx(20 / 3)
    assert [w.mean for w in found.gamma_path] == pytest.approx([4 / 3, 10 / 3, 20 / 3, 10 / 3])
    assert not found.gamma_is_lower_bound
    weights = np.array([2, 10, 4 / 3, 5 / 3]) / 3
    assert found.ess == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert [(row.round, row.action) for row in found.heaviest] == [
        (1, "b"),
        (0, "a"),
        (3, "c"),
        (2, "b"),
    ]
    assert found.heaviest[0].share == pytest.approx(10 / 15)
    assert found.logged_value == 1


def test_lone_propensities_give_a_lower_bound_that_is_marked():
    log = BanditLog(None, [0, 1, 1, 2], [1, 0, 2, 1], propensities=[0.5, 0.1, 0.75, 0.6])
    found = check(log)
    assert found.gamma_avg == pytest.approx((4 + 10 + 8 + 5) / 3 / 4)
    assert found.gamma_is_lower_bound
    assert "at least" in str(found)


@pytest.mark.parametrize("full", [True, False])
@pytest.mark.parametrize(("beta", "batch"), [(0.2, 1), (1 / 3, 100), (0.5, 1)])
def test_the_decay_of_epsilon_greedy_is_recovered(beta, batch, full):
    log = greedy_log(4_000, beta, batch=batch, full=full)
    for found in check(log), check(log[1_000:]):
        assert found.beta == pytest.approx(beta, abs=1e-6)
        assert found.rate_exponent == pytest.approx(-(1 - beta) / 2, abs=1e-6)
        assert found.verdict == "sound"
        assert "not a guarantee" in " ".join(str(found).split())


def test_exploration_that_dies_gets_a_warning_and_no_rate():
    found = check(greedy_log(4_000, 1.2))
    assert found.rate_exponent is None
    assert {"fast_decay", "thin_exploration"} <= codes(found)


def test_probability_zero_is_infinite_unless_the_action_is_masked():
    g = np.tile([0.5, 0.5, 0], (200, 1))
    arrays = None, np.arange(200) % 2, np.arange(200) % 3, g
    found = check(BanditLog(*arrays, action_labels="abc"))
    assert found.gamma_max == found.gamma_avg == math.inf
    assert found.to_dict()["gamma_max"] is None
    assert found.rate_exponent is None
    assert found.unsupported_actions == found.unplayed_actions == ("c",)
    assert "no_support" in codes(found)
    masked = check(BanditLog(*arrays, masks=g > 0))
    assert masked.gamma_max == pytest.approx(2 / 3)
    assert masked.warnings == ()


@pytest.mark.parametrize("known", ["probabilities", "propensities"])
def test_a_deterministic_logger_is_unsound(known):
    actions = np.random.default_rng(0).integers(2, size=300)
    given = np.eye(2)[actions] if known == "probabilities" else np.ones(300)
    log = BanditLog(None, actions, np.arange(300) % 2, **{known: given})
    found = check(log, policy=np.full((300, 2), 0.5))
    assert found.verdict == "unsound"
    assert found.gamma_max == math.inf
    assert any("At least 50% of the policy's" in warning for warning in found.warnings)


def test_the_weights_are_those_of_a_given_policy():
    log = greedy_log(2_000, 1 / 3)
    weights = (log.actions == 1) / log.propensities
    found = check(log, policy=np.tile([0, 1, 0], (2_000, 1)))
    assert found.ess == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert found.heaviest[0].round == weights.argmax()


def test_actions_that_the_log_never_shows_are_not_called_false_probabilities():
    rng = np.random.default_rng(0)
    _, actions = np.unique(rng.integers(2_000, size=1_000), return_inverse=True)
    log = BanditLog(None, actions, rng.random(1_000), propensities=np.full(1_000, 1 / 2_000))
    assert codes(check(log)) == {"unlisted_actions"}


def test_constant_rewards_and_the_readers_warnings_are_reported_as_text():
    log = BanditLog({"<b>": [1, 2]}, [0, 1], [0, 0], [[0.5, 0.5]] * 2, action_labels="a\x1b")
    log = held_log(replace(header_of(log), warnings=("<i> is a row id.",)), rounds_of(log))
    found = check(log)
    assert found.findings[0].code == "constant_reward"
    assert "<i> is a row id." in found.warnings
    assert found.features == ("<b>",)
    assert "\x1b" not in str(found)
    assert "&lt;i&gt;" in found._repr_html_()
    assert '<td style="text-align:left">&lt;b&gt;' in found._repr_html_()


def test_the_size_of_a_block_changes_nothing(monkeypatch):
    log = greedy_log(3_000, 0.5, batch=7, full=False)
    log = held_log(replace(header_of(log), shared_draws=True), rounds_of(log))
    whole = check(log)
    monkeypatch.setattr(_stretches, "_BLOCK_ROWS", 101)
    pieces = check(log)
    for name in ("gamma_avg", "gamma_max", "beta", "ess", "log_e_value", "logged_value"):
        assert getattr(pieces, name) == pytest.approx(getattr(whole, name))
    assert [row.round for row in pieces.heaviest] == [row.round for row in whole.heaviest]


def test_ten_thousand_actions_need_no_matrix():
    rng, rounds = np.random.default_rng(0), 200_000
    actions, chances = rng.integers(10_000, size=rounds), np.full(rounds, 1e-4)
    log = BanditLog(None, actions, rng.random(rounds), propensities=chances, n_actions=10_000)
    tracemalloc.start()
    found = check(log, policy="uniform")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50e6
    assert found.ess == pytest.approx(rounds)
    assert [finding.code for finding in found.findings] == ["learn_refuses"]


@given(
    st.integers(1, 60),
    st.integers(1, 5),
    st.sampled_from([0.003, 0.1, 5.0]),
    st.sampled_from([1e-200, 1.0, 1e200]),
    st.booleans(),
    st.integers(0, 2**32),
)
def test_any_log_gets_a_diagnosis_in_plain_json(rounds, k, evenness, scale, masked, seed):
    rng = np.random.default_rng(seed)
    g = rng.dirichlet(np.full(k, evenness), rounds)
    actions = np.array([rng.choice(np.flatnonzero(row)) for row in g])
    contexts = np.where(rng.random((rounds, 2)) < 0.3, np.nan, rng.normal(size=(rounds, 2)) * scale)
    arrays = contexts, actions, rng.normal(size=rounds) * scale
    options = {"masks": g > 0 if masked else None, "n_actions": k}
    log = BanditLog(*arrays, g, **options)
    full, lone = check(log), check(BanditLog(*arrays, propensities=log.propensities, **options))
    for found in full, lone:
        assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["rounds"] == rounds
        assert 1 - 1e-9 <= found.ess <= rounds + 1e-9
        assert found.gamma_avg <= found.gamma_max * (1 + 1e-9)
        assert "nan" not in str(found)
        assert all(finding.advice for finding in found.findings)
    if log.propensities.max() < 1 - 1e-9:  # nearer to 1, what is left is lost to rounding
        assert lone.gamma_avg <= full.gamma_avg * (1 + 1e-5)


def test_a_tiny_log_is_not_called_fit_to_learn_from():
    found = check(BanditLog(None, [0], [1], propensities=[0.5], n_actions=2))
    assert found.sentence().startswith("Little can be learned")


def test_bad_arguments_are_named():
    log = greedy_log(10, 0.5)
    with pytest.raises(ValueError, match="alpha"):
        check(log, alpha=1)
    with pytest.raises(ValueError, match="empty"):
        check(log[:0])
    with pytest.raises(ValueError, match="BanditLog"):
        check("log.csv")


def test_no_heavy_library_is_loaded():
    script = (
        "import sys, reweigh; from reweigh.evaluation import check;"
        "check(reweigh.BanditLog(None, [0], [1], propensities=[0.5], n_actions=2));"
        "print({'sklearn', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("name", "ess", "expected"),
    [("bts_men", 655.71, set()), ("bts_women", 2.08, {"heavy_weight"}), ("random_men", 1e4, set())],
)
def test_the_open_bandit_logs(shared_data, name, ess, expected):
    table = pd.read_csv(shared_data / "logs" / "obd" / f"{name}.csv.gz")
    contexts = table.filter(regex="user|position")
    found = check(
        BanditLog(contexts, table.item_id, table.click, propensities=table.propensity_score)
    )
    assert found.ess == pytest.approx(ess, abs=0.01)
    assert codes(found) == expected
    assert ("21,739" in "".join(found.warnings)) == bool(expected)
