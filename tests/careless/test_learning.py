"""What `reweigh learn` says to ship, given a raw export."""

import careless_logs as logs
import numpy as np
import pytest
from careless import learned

import reweigh
from reweigh.evaluation import compare, evaluate

rng = np.random.default_rng
TREE = "--learner", "tree", "--learner-arg", "depth=1"


def test_the_best_single_action_is_recommended_where_targeting_adds_nothing(tmp_path):
    report = tmp_path / "report.html"
    found = learned(logs.control_is_best(rng(0)), tmp_path, *TREE, "--report", str(report))
    single = found["against_single"]
    assert (found["verdict"], found["recommended"]) == ("better", "constant:control")
    assert single["action"] == "control" and single["verdict"] != "better"
    assert single["lower"] <= single["value"] <= single["upper"] < 0.03
    assert "for everyone" in report.read_text()


def test_the_single_action_is_the_best_net_of_costs_and_within_its_budget(tmp_path):
    case = logs.control_is_best(rng(0), 6000)
    for flags in (("--action-costs", "control=0.2"), ("--max-share", "control=0.1")):
        found = learned(case, tmp_path, "--learner", "softmax", *flags)
        assert found["against_single"]["action"] == "a"


@pytest.mark.parametrize("holdout", ["0.25", "rolling"])
def test_the_latest_week_overturns_a_win(holdout, tmp_path):
    found = learned(logs.tastes_flip(rng(0)), tmp_path, *TREE, "--holdout", holdout)
    assert (found["verdict"], found["recommended"]) == ("worse", None)
    assert found["difference_lower"] < -0.15 < found["difference_upper"] + 0.02


def test_the_latest_week_is_found_in_an_export_that_starts_with_it(tmp_path):
    columns = {name: cells[::-1] for name, cells in logs.tastes_flip(rng(0)).columns.items()}
    columns["created"] = columns.pop("time")
    case = logs.Case(columns, {"propensity": "1/2", "features": "x"})
    assert learned(case, tmp_path, *TREE)["recommended"] is None


def test_the_single_action_is_the_best_that_breaks_no_guardrail(tmp_path):
    draws = rng(0)
    actions = draws.integers(3, size=6000)
    columns = {"action": actions, "reward": 0.4 * actions + draws.normal(size=6000)}
    columns["left"] = 1 * (draws.random(6000) < 0.01 + 0.2 * (actions == 2))
    options = {"propensity": "1/3", "guardrail": "left<=0.05", "baseline": "constant:0"}
    found = learned(logs.Case(columns, options), tmp_path)
    assert (found["verdict"], found["recommended"]) == ("blocked", "constant:1")


def test_a_steady_gain_is_not_overturned(tmp_path):
    case = logs.tastes_flip(rng(0))
    early = {name: cells[:10_000] for name, cells in case.columns.items()}
    found = learned(case._replace(columns=early), tmp_path, *TREE)
    assert (found["verdict"], found["recommended"]) == ("better", "policy")
    assert found["against_single"]["verdict"] == "better"


def test_a_guardrail_holds_for_the_policy_that_is_written(tmp_path):
    found = learned(logs.late_launch(rng(0)), tmp_path)
    assert found["verdict"] == "blocked" and found["recommended"] != "policy"


@pytest.mark.parametrize("kind", ["flag", "text", "noisy", "minutes", "pages", "visit"])
def test_a_policy_may_not_read_who_bought(kind, tmp_path):
    case, draws = logs.coupon_for_buyers(rng(0), 4000), rng(1)
    bought = case.columns["bought"]
    case.columns["bought"] = {
        "flag": bought,
        "text": np.where(bought, "paid", "abandoned"),
        "noisy": bought ^ (draws.random(4000) < 0.03),
        "minutes": 6 * bought + draws.normal(size=4000),
        "pages": draws.poisson(3 + 8 * bought),
        "visit": bought | (draws.random(4000) < 0.2),
    }[kind]
    found = learned(case, tmp_path, *TREE)
    assert found["features"] == ["tier"] and found["verdict"] == "undecided"


def test_a_policy_may_read_what_is_vouched_for_and_a_good_predictor(tmp_path):
    found = learned(logs.coupon_for_buyers(rng(0)), tmp_path, *TREE, "--features", "tier,bought")
    assert found["recommended"] == "policy"
    draws = rng(0)
    x, new = draws.normal(size=3000), draws.integers(2, size=3000)
    columns = {"x": x, "action": new, "reward": 2 * x + new * np.sign(x) + draws.normal(size=3000)}
    assert learned(logs.Case(columns, {"propensity": "1/2"}), tmp_path, *TREE)["features"] == ["x"]


def test_slots_that_interact_get_no_verdict_and_others_do(tmp_path):
    case = logs.near_duplicates(rng(0), 3000)
    found = learned(case, tmp_path, "--learner", "softmax")
    assert found["recommended"] is None and "else is on its page" in " ".join(found["warnings"])
    draws = rng(1)
    rates = np.where(case.columns["action"] < 3, 0.5, 0.25) * draws.uniform(0.3, 1.5, 3000).repeat(
        3
    )
    case.columns["reward"] = 1 * (draws.random(9000) < rates)
    assert learned(case, tmp_path, "--learner", "softmax")["recommended"] == "policy"


def test_earlier_stretches_settle_a_small_gain_and_the_last_quarter_stays_unlearned(tmp_path):
    pooled = 0
    for seed in range(4):
        found = learned(logs.small_gain(rng(seed)), tmp_path)
        log = reweigh.read_log(tmp_path / "log.csv", propensity="1/3", features="u,v,w")[1500:]
        policy = reweigh.load_policy(tmp_path / "policy.rwp")
        assert evaluate(policy, log).value == pytest.approx(found["value"])
        assert (found["verdict"] == "better") == (found["difference_lower"] > 0)
        pooled += found["verdict"] == "better" != compare(policy, log).verdict
    assert pooled


def test_a_trial_that_was_exported_arm_by_arm_is_cut_at_random(tmp_path):
    assert learned(logs.sorted_by_arm(rng(0)), tmp_path, *TREE)["recommended"] == "constant:new"
