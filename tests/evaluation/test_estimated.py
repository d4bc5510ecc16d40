"""Logs whose propensities are fitted, here or elsewhere."""

import json
import math

import numpy as np
import pytest
import unknown_loggers
from scipy.stats import norm

import reweigh
from reweigh.agents import EpsilonGreedy
from reweigh.evaluation import check, compare, evaluate, learn, replay
from reweigh.studies import write_report


def read(case, **options):
    options = {"propensity": "estimate", "features": case.features} | options
    return reweigh.read_log(case.columns, **options)


def effect(log, **options):
    return compare("constant:1", log, "constant:0", **options)


def case_of(name, n):
    return getattr(unknown_loggers, name)(np.random.default_rng(0), n)


def codes(log):
    return {finding.code for finding in check(log).findings}


@pytest.fixture(scope="module")
def targeted():
    return read(case_of("targeted", 1000))


@pytest.fixture(scope="module")
def corner():
    """Action 1 gains 1 + x0, and is never played where x0 > 0.5."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 2))
    actions = (x[:, 0] < 0.5) * (rng.random(2000) < 0.5)
    rewards = actions * (1 + x[:, 0]) + 0.3 * rng.normal(size=2000)
    table = {"x0": x[:, 0], "x1": x[:, 1], "action": 1 * actions, "reward": rewards}
    return reweigh.read_log(table, propensity="estimate", features="x0,x1")


@pytest.mark.parametrize(
    ("name", "n"), [("bent", 3000), ("rolled_out", 4000), ("shops", 1500), ("five_actions", 1200)]
)
def test_the_effect_is_found_where_the_raw_difference_misleads(name, n):
    found = effect(read(case := case_of(name, n)), alpha=0.01)
    assert found.valid and found.lower < case.effect < found.upper < found.lower + 0.8
    assert "no hidden cause" in found.sentence()


def test_a_rule_alone_gives_no_verdict():
    log = read(case_of("rule_alone", 1000))
    found = effect(log)
    assert (found.verdict, found.upper, found.sensitivity) == ("undecided", math.inf, 1)
    assert found.supported < 0.05 and "no_overlap" in codes(log)


def test_nothing_is_extrapolated(corner):
    found = effect(corner)
    assert found.verdict == "undecided" and found.lower == -math.inf
    assert found.supported == pytest.approx(norm.cdf(0.5), abs=0.04)
    assert found.value == pytest.approx(1 - norm.pdf(0.5) / norm.cdf(0.5), abs=0.08)
    assert [a.supported for a in check(corner).overlap] == [1, found.supported]


@pytest.mark.parametrize("learner", ["tree", "softmax"])
def test_a_saved_policy_keeps_to_the_support(corner, learner, tmp_path):
    learn(corner[:1500], learner, scores="dr").save(tmp_path / "policy.rwp")
    policy = reweigh.load_policy(tmp_path / "policy.rwp")
    assert policy.predict({"x0": [-2, 0, 0.8, 3], "x1": [0] * 4}).tolist() == [0, 1, 0, 0]
    assert policy.predict({"x0": [2], "x1": [0]}, mask=[False, True]).tolist() == [1]
    assert compare(policy, corner[1500:]).verdict == "better"


def test_sensitivity_is_that_of_the_marginal_model():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=8000)
    table = {"x": rng.normal(size=8000), "action": actions}
    table["reward"] = actions + rng.normal(size=8000)
    table["visits"] = rng.normal(size=8000)
    log = reweigh.read_log(table, propensity=0.5, features="x", metrics="visits", estimated=True)
    found = effect(log)
    factor = found.sensitivity
    # Each action's missing half can be off by this much, under unit normal noise.
    bias = (factor - 1 / factor) * norm.pdf(norm.ppf(1 / (1 + factor)))
    assert bias == pytest.approx(found.lower, rel=0.04)
    assert json.loads(json.dumps(found.to_dict()))["sensitivity"] == factor
    guarded = effect(log, guardrails="visits>=-0.2")
    assert guarded.verdict == "ship" and 1 < guarded.sensitivity < 1.5 < factor
    assert effect(reweigh.read_log(table, propensity=0.5)).sensitivity is None


def test_the_loggers_value_is_exact_and_weighting_balances(targeted):
    assert compare("constant:1", targeted).baseline_value == pytest.approx(targeted.rewards.mean())
    worst = check(targeted).balance[0]
    assert worst.feature == "x0" and worst.before > 0.5 and worst.after < 0.15


def test_it_survives_saving(targeted, tmp_path):
    targeted.save(tmp_path / "log.parquet")
    expected = effect(targeted)
    for options in ({}, {"propensity": "estimate"}):
        found = effect(reweigh.read_log(tmp_path / "log.parquet", **options))
        assert (found, found.supported) == (expected, expected.supported)


def test_what_needs_true_propensities_is_refused(targeted):
    for method in ("ips", "snips", "dm", "anytime"):
        with pytest.raises(ValueError, match="no honest interval"):
            evaluate("uniform", targeted, method=method)
    with pytest.raises(ValueError, match="estimates"):
        learn(targeted, "tree", scores="is")
    with pytest.raises(ValueError, match="estimates"):
        replay(EpsilonGreedy(2), targeted, seed=0)
    with pytest.raises(ValueError, match="name them in --features"):
        read(case_of("targeted", 50), features=None)


def test_a_named_outcome_bars_a_verdict():
    case = case_of("targeted", 500)
    case.columns["spent"] = 2 * case.columns["reward"]
    log = read(case, features=[*case.features, "spent"])
    assert "reward_leak" in codes(log) and not effect(log).valid


def test_a_declared_chance_of_treatment_bars_a_verdict():
    case = case_of("targeted", 1000)
    treated = 1 / (1 + np.exp(-0.8 * case.columns["x0"] - 0.4 * case.columns["x1"]))
    case.columns["score"] = treated
    assert not effect(read(case, propensity="score", estimated=True)).valid
    case.columns["score"] = np.where(case.columns["action"], treated, 1 - treated)
    assert effect(read(case, propensity="score", estimated=True)).valid


def test_a_unit_lies_in_one_fold():
    case = case_of("targeted", 300)
    columns = {name: np.repeat(each, 5) for name, each in case.columns.items()}
    columns["reward"] += np.random.default_rng(1).normal(size=1500)
    log = read(case._replace(columns=columns | {"who": np.arange(1500) // 5}), unit="who")
    # Learned by heart, the played actions would seem all but certain.
    assert log.propensities.mean() < 0.65
    assert effect(log).lower < 0 < effect(log).upper


def test_the_report_shows_overlap_and_balance(corner, tmp_path):
    write_report(tmp_path / "report.html", corner[:500], command="check")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(text in page for text in ("Overlap", "After weighting", "no hidden cause"))
