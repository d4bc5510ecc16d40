"""Rows that were lost from an action, that it brought about, or that are sums of the others."""

import numpy as np
import pytest
from alarms import TESTS, visits

from reweigh import BanditLog, read_log
from reweigh.evaluation import check, compare

CODES = {"probability_mismatch", "uneven_returns", "totals_row"}


def found(log):
    return {each.code: each for each in check(log).findings if each.code in CODES}


def verdict(log):
    return compare("constant:1", log, "constant:0").verdict


def split(counts, chances):
    rng = np.random.default_rng(0)
    actions = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    rewards = rng.normal(actions / 10)
    return BanditLog(None, actions, rewards, propensities=np.take(chances, actions))


@pytest.mark.parametrize("name", [name for name in TESTS if name.startswith("clean")])
def test_clean_tests_raise_no_alarm(name):
    assert not [each for seed in range(5) if (each := found(visits(seed, **TESTS[name])))]


# Of 40,000 fair coins, a count is off by 389 once in 10,000 times.
@pytest.mark.parametrize(
    ("counts", "chances", "is_broken"),
    [
        ([20_380, 19_620], [0.5, 0.5], False),
        ([20_400, 19_600], [0.5, 0.5], True),
        ([100_000] * 3, [0.33] * 3, False),
        ([400_000, 200_000], [0.67, 0.33], False),
        ([67_500, 32_500], [0.67, 0.33], False),
        ([68_200, 31_800], [0.67, 0.33], True),
    ],
)
def test_counts_must_fit_a_fixed_split_as_far_as_it_was_rounded(counts, chances, is_broken):
    log = split(counts, chances)
    assert [*found(log)] == ["probability_mismatch"] * is_broken
    assert verdict(log) == ("undecided" if is_broken else "better")


@pytest.mark.parametrize("stretch", [2**20, 1000])
def test_an_action_that_earns_more_by_more_visits_is_not_called_worse(stretch, monkeypatch):
    monkeypatch.setattr("reweigh.data.log.STRETCH", stretch)
    log = visits(0, returns=(1.0, 2.0), spends=(10.0, 7.5))
    message = found(log)["uneven_returns"].message
    for action in 0, 1:
        own = log.actions == action
        customers = len(np.unique(log.extras["who"][own]))
        total = log.rewards[own].sum() / customers
        assert f"{own.sum() / customers:.3g} rounds that earn {total:.4g} in all" in message
    assert verdict(log) == "undecided"


def test_so_too_where_nobody_named_the_customers():
    table = visits(0, returns=(1.0, 2.0), spends=(10.0, 7.5)).to_dict()
    table = {name: table[name] for name in ("action", "reward", "propensity", "who")}
    table["who"] = np.random.default_rng(0).permutation(1500)[table["who"]]
    assert found(read_log(table))["uneven_returns"].serious


def test_a_verdict_stands_if_the_totals_agree():
    log = visits(0, returns=(1.0, 2.0), spends=(10.0, 13.0))
    assert not found(log)["uneven_returns"].serious
    assert verdict(log) == "better"


def test_the_advice_gives_the_difference_for_a_customer():
    table = visits(0, returns=(1.0, 2.0), spends=(10.0, 10.0), customers=4000).to_dict()
    who, firsts = np.unique(table["who"], return_index=True)
    customers = {"who": who, "action": table["action"][firsts]}
    sales = {name: table[name] for name in ("who", "reward")}
    log = read_log(customers, propensity="1/2", id="who", rewards=sales)
    lead = compare("constant:1", log, "constant:0")
    assert 0 < lead.lower < 10 < lead.upper  # one more visit, which earns 10


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("of_each", "of_all"), [(False, True), (True, False), (True, True)])
def test_totals_are_known_in_any_language(of_each, of_all, sign):
    rng = np.random.default_rng(0)
    actions, rewards = rng.choice(["a", "b"], 600), rng.gamma(2, 10, 600).round(2)
    rows = [(each, rewards[actions == each].sum()) for each in "ab" * of_each]
    labels, totals = zip(*rows, *[("Toplam", rewards.sum())] * of_all, strict=True)
    table = {"action": [*actions, *labels], "reward": sign * np.r_[rewards, np.round(totals)]}
    assert found(read_log(table, propensity="shares"))["totals_row"].serious


@pytest.mark.parametrize(
    "rewards", [[1, 1, 0, 0], [1, 1, 1, 3], [1, -1] * 30 + [1, 1], [1] * 30 + [29], [0] * 40]
)
def test_rewards_that_add_up_by_chance_are_no_totals(rewards):
    log = BanditLog(None, [0] * len(rewards), rewards, propensities=[1] * len(rewards))
    assert "totals_row" not in found(log)
