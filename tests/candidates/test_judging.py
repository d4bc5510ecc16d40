import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from reweigh import read_log
from reweigh.evaluation import check, compare, empirical_risk, evaluate, learn


class Best:
    """The shop's optimal policy, as a user would write it."""

    def probabilities(self, contexts, candidates):
        means = candidates["quality"] + contexts["taste"][:, None] * candidates["style"]
        return 1.0 * (np.arange(means.shape[1]) == np.nanargmax(means, axis=1)[:, None])


def log_of(shop, **options):
    return read_log(shop.table, id="id", offered="offer", candidates=shop.catalogue, **options)


@pytest.fixture(scope="module", params=[8, 300], ids=["few", "many"])
def shop(request, shop_of):
    return shop_of(items=request.param)


def test_ips_is_the_hand_worked_sum_for_every_form_of_policy(shop):
    log, table = log_of(shop), shop.table
    best = shop.labels[np.arange(len(table)), shop.means.argmax(axis=1)]
    terms = table["reward"] / table["propensity"]
    wanted = np.mean(terms * (best == table["action"]))
    by_label = 1.0 * (best[:, None] == np.array(log.action_labels))
    for policy in (Best(), best, by_label):
        assert evaluate(policy, log, method="ips").value == pytest.approx(wanted)
    assert evaluate("uniform", log, method="ips").value == pytest.approx(terms.mean() / 5)
    assert empirical_risk(Best(), log) == pytest.approx(-wanted / log.n_actions)
    net = evaluate(Best(), log, method="ips", costs={"item 3": 2.0}).value
    fined = (best == table["action"]) & (best == "item 3")
    assert net == pytest.approx(wanted - np.mean(2 * fined / table["propensity"]))


@pytest.mark.parametrize("method", ["stabilized", "anytime", "dr", "dm", "ips", "offcem"])
def test_costs_of_some_labels_are_taken_off_as_if_the_log_had_done_it(shop, method):
    costs = {f"item {number}": 0.5 + number % 3 for number in range(0, len(shop.catalogue), 2)}
    table = shop.table[:600]
    net = table.assign(reward=table["reward"] - table["action"].map(costs).fillna(0))
    log, by_hand = (
        read_log(each, id="id", offered="offer", candidates=shop.catalogue, features="taste")
        for each in (table, net)
    )
    found = compare(Best(), log, "uniform", method=method, costs=costs)
    wanted = compare(Best(), by_hand, "uniform", method=method)
    assert found.costs == costs
    assert (found.value, found.lower, found.upper, found.logged_value) == pytest.approx(
        (wanted.value, wanted.lower, wanted.upper, wanted.logged_value)
    )


def test_a_policy_brings_the_costs_that_it_was_learned_with(shop):
    log, costs = log_of(shop, features="taste"), {"item 1": 9.0, "item 5": 0.25}
    policy = learn(log[:1500], "softmax", scores="is", costs=costs)
    own, stated, free = (evaluate(policy, log[1500:], costs=each) for each in (None, costs, {}))
    assert own == stated and own.costs == costs
    paid = shop.table["action"][1500:].map(costs).fillna(0).mean()
    assert free.logged_value - own.logged_value == pytest.approx(paid)
    with pytest.raises(ValueError, match="costs name the action 'item 999'"):
        evaluate(policy, log[1500:], costs={"item 999": 1})


def test_an_action_that_is_not_on_offer_has_no_support(shop):
    found = compare("constant:item 3", log_of(shop))
    assert found.verdict == "undecided" and "No support" in found.warnings[0]


def test_intervals_cover_and_the_features_narrow_them(shop_of):
    covered, widths = [], []
    for seed in range(20):
        shop = shop_of(rounds=600, seed=seed)
        found = evaluate(Best(), log := log_of(shop, features="taste"))
        covered.append(found.lower < shop.means.max(axis=1).mean() < found.upper)
        plain = evaluate(Best(), log, method="ips")
        widths.append((found.upper - found.lower) / (plain.upper - plain.lower))
    assert sum(covered) >= 17 and np.median(widths) < 0.7


@pytest.mark.parametrize("options", [{"method": "dm"}, {"method": "dr"}, {"regressor": Ridge()}])
def test_each_reward_model_serves(shop, options):
    found = evaluate(Best(), log_of(shop), **options)
    assert found.value == pytest.approx(shop.means.max(axis=1).mean(), abs=0.12)


def test_a_clean_log_is_sound(shop):
    found = check(log_of(shop))
    assert (found.verdict, found.n_actions) == ("sound", len(shop.catalogue))
    assert found.heaviest[0].action in shop.catalogue["action"].tolist()


def test_a_candidates_column_that_is_filled_in_afterwards_is_named_and_left_out(shop):
    won = shop.table.loc[shop.table["reward"] > 1, ["id", "action"]].assign(bought=1)
    rows = shop.by_round.merge(won, how="left").fillna({"bought": 0})
    log = read_log(shop.table, id="id", ignore="offer", candidates=rows)
    (finding,) = [each for each in check(log).findings if each.serious]
    assert finding.code == "feature_after_action" and "'bought'" in finding.message
    found = evaluate(Best(), log)
    assert found.lower < shop.means.max(axis=1).mean() < found.upper
    assert "bought" not in learn(log, "softmax", scores="is").action_feature_names

    class Cheat:
        def probabilities(self, contexts, candidates):
            liked = np.nan_to_num(candidates["bought"], nan=-1)
            return np.eye(liked.shape[1])[liked.argmax(axis=1)]

    assert compare(Cheat(), log).verdict == "undecided"


def wide(seed, quirk=0.0, items=1000, rounds=1500):
    """All the items are always on offer, and played uniformly. Odd ones pay `quirk` more."""
    rng = np.random.default_rng(seed)
    catalogue = pd.DataFrame({"action": range(items), "size": np.linspace(-1, 1, items)})
    catalogue["aisle"] = np.arange(items) * 10 // items
    means = catalogue["size"].to_numpy() + quirk * (np.arange(items) % 2)
    actions = rng.integers(items, size=rounds)
    table = {"action": actions, "reward": means[actions] + rng.normal(size=rounds)}
    return read_log(table, propensity=1 / items, candidates=catalogue), means


def test_grouped_weights_decide_where_plain_ones_cannot():
    found = [compare("constant:999", wide(seed)[0], method="offcem:aisle") for seed in range(10)]
    assert sum(each.lower < 1 < each.upper for each in found) >= 8
    assert {each.verdict for each in found} == {"better"}
    assert "assumes that its reward model is right" in found[0].warnings[0]
    assert compare("constant:999", wide(0)[0]).verdict == "undecided"


def test_two_policies_in_one_group_are_told_apart_by_the_model():
    found = compare("constant:999", wide(0)[0], "constant:900", method="offcem:aisle")
    assert found.lower < 0.198 < found.upper and found.value > 0


def test_with_an_action_to_a_group_it_is_the_default_estimate(shop_of):
    log = log_of(shop_of(items=8), features="taste")
    grouped, plain = (compare(Best(), log, method=name) for name in ("offcem:8", "stabilized"))
    assert (grouped.lower, grouped.upper) == pytest.approx((plain.lower, plain.upper))


def test_a_log_that_contradicts_the_assumption_says_so():
    log, _ = wide(0, quirk=1.0)
    odd = np.tile(np.arange(1000) % 2 / 500, (len(log), 1))
    found = compare(odd, log, method="offcem")
    assert not found.valid and any("contradicts" in note for note in found.warnings)


def test_groups_need_features():
    log = read_log({"action": [0, 1], "reward": [0, 1]}, propensity=0.5)
    with pytest.raises(ValueError, match="--candidates"):
        evaluate("uniform", log, method="offcem")
