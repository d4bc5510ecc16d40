"""Faults of real logs are corrected for, or else named, and never give a confident verdict."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reweigh
from reweigh import BanditLog
from reweigh.evaluation import check, compare, evaluate, learn, split_log
from reweigh.studies.built_in._awkward_logs import returning_customers, second_outcome, skewed_costs

rng = np.random.default_rng


def said(estimate):
    return " ".join(estimate.warnings)


def test_an_outcome_among_the_features_is_named_and_changes_nothing():
    log, policy, _, lead, _ = second_outcome(rng(0))
    without = BanditLog(
        {"age": log.contexts[:, 0]}, log.actions, log.rewards, None, log.propensities
    )
    for method in ("stabilized", "dr", "dm"):
        found, clean = (compare(policy, each, method=method) for each in (log, without))
        assert (found.value, found.lower) == pytest.approx((clean.value, clean.lower))
        assert "'converted'" in said(found)
    found = compare(policy, log)
    assert found.verdict == "better" and found.lower <= lead <= found.upper


def test_learn_leaves_an_outcome_out_and_says_so():
    policy = learn(second_outcome(rng(1)).log, "softmax")
    assert "'converted'" in policy.selection["warnings"][0]
    assert list(policy.feature_names) == ["age"]


def test_hillstroms_visits_and_conversions_are_outcomes(shared_data):
    path = shared_data / "logs" / "hillstrom.csv.gz"
    log = reweigh.read_log(path, action="treatment", reward="spend", propensity="1/3")
    found = compare("constant:Mens E-Mail", log, "constant:No E-Mail", by="channel")
    assert "'visit'" in said(found) and "'conversion'" in said(found)
    assert found.verdict == "better"
    assert found.value == pytest.approx(1.423 - 0.653, abs=0.02)


def test_a_policy_that_reads_the_outcome_gets_no_verdict():
    class Peeks:
        def probabilities(self, contexts):
            return np.eye(2)[np.asarray(contexts)[:, 1].astype(int)]

    found = compare(Peeks(), second_outcome(rng(2)).log)
    assert (found.verdict, found.valid) == ("undecided", False)
    assert "not known until after the action" in said(found)


@pytest.mark.parametrize("assigned_once", [False, True])
def test_customers_who_return_are_clustered_and_warned_of_until_they_are_named(assigned_once):
    for seed in range(5):
        log, policy, *_ = returning_customers(rng(seed), assigned_once=assigned_once, named=False)
        found = compare(policy, log)
        assert "--unit" in said(found)
        log, policy, *_ = returning_customers(rng(seed), assigned_once=assigned_once)
        named = compare(policy, log)
        assert "--unit" not in said(named)
        assert found.valid and found.upper - found.lower >= 0.9 * (named.upper - named.lower)


@pytest.mark.parametrize("method", ["ips", "snips"])
def test_copies_of_a_round_within_its_unit_add_no_information(method):
    draws = rng(0)
    actions, rewards = draws.integers(2, size=60), draws.normal(size=60)
    once = BanditLog(None, actions, rewards, propensities=[0.5] * 60)
    rows = np.tile(np.arange(60), 10)
    often = BanditLog(None, actions[rows], rewards[rows], propensities=[0.5] * 600, unit=rows)
    one, ten = (evaluate("constant:1", log, method=method) for log in (once, often))
    assert (ten.lower, ten.upper) == pytest.approx((one.lower, one.upper), rel=0.05)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), customers=st.integers(20, 300), holdout=st.floats(0.3, 0.6))
def test_no_unit_is_on_both_sides_of_a_split_and_no_round_is_lost(seed, customers, holdout):
    who = rng(seed).integers(customers, size=400)
    log = BanditLog(None, who % 2, np.arange(400.0), propensities=[0.5] * 400, unit=who)
    earlier, later = split_log(log, holdout, seed=seed)
    assert not set(earlier.extras["unit"]) & set(later.extras["unit"])
    assert sorted([*earlier.rewards, *later.rewards]) == list(range(400))
    assert all((np.diff(part.rewards) > 0).all() for part in (earlier, later))


def test_units_that_a_policy_learned_from_do_not_judge_it():
    log = returning_customers(rng(0), customers=1500).log
    policy, later = learn(log[:1500], "tree"), log[1500:]
    new = ~np.isin(later.extras["unit"], log[:1500].extras["unit"])
    found = evaluate(policy, later)
    assert found.rounds == new.sum()
    assert found.logged_value == pytest.approx(later.rewards[new].mean())
    assert "unit" in said(found)


def test_only_tails_too_heavy_for_an_interval_are_warned_of():
    def warned(sigma):
        cases = (skewed_costs(rng(seed), sigma=sigma) for seed in range(20))
        return sum("tail" in said(evaluate(policy, log)) for log, policy, *_ in cases)

    assert warned(0.5) == 0
    assert warned(3) >= 18


def gift_log(seed, rounds=4000):
    """A gift of cost 2 brings 4 more where x > 0, and 1 more elsewhere."""
    draws = rng(seed)
    x, gift = draws.normal(size=rounds), draws.random(rounds) < 0.9
    rewards = gift * np.where(x > 0, 4, 1) + draws.normal(size=rounds)
    chances = np.tile([0.1, 0.9], (rounds, 1))
    return BanditLog({"x": x}, 1 * gift, rewards, chances, action_labels=["none", "gift"])


def test_a_policy_keeps_its_costs_and_both_sides_pay_them(tmp_path):
    learn(gift_log(0), "tree", costs={"gift": 2}).save(tmp_path / "policy.rwp")
    policy, log = reweigh.load_policy(tmp_path / "policy.rwp"), gift_log(1)
    net, gross = compare(policy, log), compare(policy, log, costs={})
    assert net.lower <= 1 - 0.9 * 0.5 <= net.upper and net.verdict == "better"
    assert "net of action costs" in net.sentence() and net.costs == {"gift": 2}
    assert gross.lower <= 2 - 0.9 * 2.5 <= gross.upper


def test_an_array_in_the_files_order_is_not_scored_against_sorted_rows():
    draws = rng(0)
    best, actions = draws.integers(2, size=(2, 500))
    table = {"t": draws.permutation(500), "action": actions, "reward": 1 * (actions == best)}
    log = reweigh.read_log(pd.DataFrame(table | {"propensity": 0.5}), time="t")
    with pytest.raises(ValueError, match="align"):
        evaluate(np.eye(2)[best], log)
    assert evaluate(log.align(np.eye(2)[best], "source"), log, method="snips").value == 1


def test_a_chance_of_treatment_in_every_row_is_named_and_gives_no_verdict():
    draws = rng(0)
    chance = draws.uniform(0.1, 0.4, 5000)
    treated = 1 * (draws.random(5000) < chance)
    log = BanditLog(None, treated, treated + draws.normal(size=5000), propensities=chance)
    found = compare("constant:1", log)
    assert found.verdict == "undecided"
    assert "chance of" in said(found)
    assert any("chance of" in warning for warning in check(log).warnings)
