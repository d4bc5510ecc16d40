"""An action's cost that is a column: known beforehand, realised, or of the candidates."""

import command_line
import numpy as np
import pandas as pd
import pytest

from reweigh import load_policy, read_log
from reweigh.evaluation import compare, evaluate, learn

COSTS = {"coupon": "discount", "mail": 2}
ASKED = {"noise": [0, 0, 0], "discount": [1, 5, 1001]}


def campaign(seed=0, rounds=1500):
    """A coupon brings 3 more, and mail 1 more. The discount is anything from 0 to 6."""
    rng = np.random.default_rng(seed)
    action, discount = rng.choice(["coupon", "mail", "none"], rounds), rng.uniform(0, 6, rounds)
    reward = 3 * (action == "coupon") + (action == "mail") + rng.normal(0, 0.3, rounds)
    table = pd.DataFrame({"noise": rng.normal(size=rounds), "discount": discount})
    return table.assign(action=action, reward=reward, propensity=1 / 3)


def realised(table, elsewhere):
    return table.assign(discount=table.discount.where(table.action == "coupon", elsewhere))


@pytest.mark.parametrize(
    ("elsewhere", "role"),
    [(None, {}), (np.nan, {}), (np.nan, {"keep": "discount"}), (0, {"features": "noise,discount"})],
)
def test_judging_takes_off_what_each_round_cost(elsewhere, role):
    table = campaign(rounds=600)
    paid = (table.action == "coupon") * table.discount + 2 * (table.action == "mail")
    log = read_log(table if elsewhere is None else realised(table, elsewhere), **role)
    found = compare("constant:coupon", log, "constant:mail", costs=COSTS, method="ips")
    signs = 3 * (table.action == "coupon") - 3 * (table.action == "mail")
    assert found.value == pytest.approx((signs * (table.reward - paid)).mean())
    assert found.valid and not found.warnings and found.costs == COSTS


@pytest.mark.parametrize("learner", ["auto", "tree", "softmax"])
def test_a_policy_weighs_a_cost_that_is_known_beforehand(learner, tmp_path):
    learn(read_log(campaign(), keep="discount"), learner, costs=COSTS).save(tmp_path / "p.rwp")
    policy = load_policy(tmp_path / "p.rwp")
    actions, values = policy.predict(ASKED, values=True)
    assert actions.tolist() == ["coupon", "none", "none"]
    assert learner != "auto" or values == pytest.approx([2, 0, 0], abs=0.1)
    found = evaluate(policy, read_log(campaign(1), keep="discount"))
    assert found.lower < 0.75 < found.upper  # E max(3 - discount, 0)
    with pytest.raises(ValueError, match="needs the column 'discount'"):
        policy.predict({"noise": [0]})
    with pytest.raises(ValueError, match="row 1: 'discount' is missing"):
        policy.predict({"noise": [0, 0], "discount": [1, None]})
    with pytest.raises(ValueError, match="only where it was paid"):
        evaluate(policy, read_log(realised(campaign(1), 0)))


def test_a_budget_goes_to_the_cheapest_rounds():
    policy = learn(read_log(campaign()), costs=COSTS, max_share={"coupon": 0.2})
    given = policy.predict({"noise": [0, 0], "discount": [0.9, 1.5]}, seed=0)
    assert given.tolist() == ["coupon", "none"]


@pytest.mark.parametrize("elsewhere", [np.nan, 0])
def test_a_policy_never_reads_a_realised_cost(elsewhere):
    table = realised(campaign(), elsewhere)
    policy = learn(read_log(table.assign(reward=table.reward + table.discount.gt(0))), costs=COSTS)
    actions, values = policy.predict({"noise": [0]}, values=True)
    assert actions[0] == "coupon" and values[0] == pytest.approx(4 - 3, abs=0.25)
    assert "only after the action" in policy.selection["warnings"][0]


@pytest.mark.parametrize(("keep", "costs"), [(None, "spent"), ("spent", {"coupon": "spent"})])
def test_a_cost_that_follows_the_action_is_realised(keep, costs):
    table = campaign()
    table["spent"] = table.discount / 6 + 4 * (table.action == "coupon")
    log = read_log(table, keep=keep)
    assert compare("constant:mail", log, costs=costs).verdict == "better"
    policy = learn(log, "tree", costs=costs, scores="dr")
    assert "spent" not in policy.feature_names and set(policy.predict(ASKED)[:2]) == {"mail"}


def test_a_stated_range_allows_for_the_dearest_round():
    table = campaign(rounds=300).assign(reward=lambda own: own.reward.clip(0, 4))
    log = read_log(table, actions=["coupon", "gift", "mail", "none"])
    found = evaluate("constant:gift", log, costs={"gift": "discount"}, reward_range=(0, 4))
    assert (found.lower, found.upper) == (-table.discount.max(), 4)


def test_a_price_of_the_candidates_holds_for_new_ones_too():
    rng, rounds = np.random.default_rng(0), 1500
    items = {"action": range(20), "quality": rng.random(20), "price": rng.random(20)}
    played = rng.integers(20, size=rounds)
    rewards = items["quality"][played] + rng.normal(0, 0.05, rounds)
    log = read_log({"action": played, "reward": rewards}, propensity="1/20", candidates=items)
    found = evaluate("uniform", log, costs="price", method="ips")
    assert found.value == pytest.approx((rewards - items["price"][played]).mean())
    new = {"action": ["dear", "cheap"], "quality": [0.9, 0.5], "price": [0.8, 0.1]}
    policy = learn(log, costs={"*": "price", 3: 0})
    actions, values = policy.predict(np.empty((1, 0)), candidates=new, top=2, values=True)
    assert actions.tolist() == [["cheap", "dear"]] and policy.costs == {3: 0, "*": "price"}
    assert values[0] == pytest.approx([0.4, 0.1], abs=0.03)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.drop(columns="discount"), "neither a number nor a column"),
        (lambda table: table.assign(discount="some"), "must hold only numbers"),
        (lambda table: table.assign(discount=table.discount[1:]), "row 0: 'discount' is missing"),
    ],
)
def test_a_cost_that_is_not_there_is_refused(change, message):
    table = campaign(rounds=100)
    table.loc[0, "action"] = "coupon"
    with pytest.raises(ValueError, match=message):
        evaluate("uniform", read_log(change(table)), costs=COSTS)


def test_the_command_line_keeps_the_column_and_finds_the_best_single_action(tmp_path, monkeypatch):
    def answer(line):
        return command_line.answer(f"{line} --features noise")

    monkeypatch.chdir(tmp_path)
    for seed in (0, 1):
        campaign(seed).to_csv(f"{seed}.csv", index=False)
    found = answer("learn 0.csv --action-costs coupon=discount")
    assert found["against_single"]["action"] == "mail" and found["recommended"] == "policy"
    later = answer("evaluate 1.csv --policy policy.rwp")
    assert later["costs"] == {"coupon": "discount"} and later["lower"] < 4 / 3 < later["upper"]
