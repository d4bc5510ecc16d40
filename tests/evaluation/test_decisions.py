"""Own policies, metrics, guardrails, segments and plans, on a campaign whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom
from sklearn.tree import DecisionTreeClassifier

import reweigh
from reweigh.evaluation import compare, evaluate, plan

OFFERS = np.array(["none", "coupon"])


def campaign(seed, rounds=4000, gain=1.0, chance=0.5):
    """A coupon adds `gain` to a spend of 5 in the north alone, and doubles a 5% rate of leaving."""
    rng = np.random.default_rng(seed)
    region = rng.choice(["north", "south", "isles"], rounds, p=[0.5, 0.49, 0.01])
    coupon = rng.random(rounds) < chance
    return pd.DataFrame(
        {
            "age": rng.integers(18, 80, rounds),
            "region": region,
            "advice": OFFERS[1 * (region == "north")],
            "action": OFFERS[1 * coupon],
            "propensity": np.where(coupon, chance, 1 - chance),
            "spend": 5 + gain * coupon * (region == "north") + 2 * rng.normal(size=rounds),
            "left": 1 * (rng.random(rounds) < 0.05 * (1 + coupon)),
        }
    )


def as_log(table, **options):
    return reweigh.read_log(table, reward="spend", metrics=["left"], keep=["advice"], **options)


def without_reading(table):
    """The same rounds, for simulations that would spend much of their time in the reader."""
    return reweigh.BanditLog(
        None,
        1 * (table.action == "coupon").to_numpy(),
        table.spend,
        propensities=table.propensity,
        action_labels=OFFERS.tolist(),
        metrics={"left": table.left},
        keep={"region": table.region},
    )


@pytest.fixture(scope="module")
def table():
    return campaign(0, 20_000)


@pytest.fixture(scope="module")
def log(table):
    return as_log(table)


def test_each_way_to_name_a_policy_gives_the_mean_of_its_matching_rows(table, log):
    expected = table.spend[table.action == table.advice].mean()
    for policy in ("column:advice", table.advice, table.advice.to_numpy(), list(table.advice)):
        assert evaluate(policy, log, method="snips").value == pytest.approx(expected)
        assert compare("column:advice", log, policy).value == 0
    expected = table.spend[table.action == "coupon"].mean()
    assert evaluate("constant:coupon", log, method="snips").value == pytest.approx(expected)


def test_a_classifier_plays_the_class_that_it_predicts(table, log):
    classifier = DecisionTreeClassifier().fit(table[["age"]], OFFERS[1 * (table.age > 40)])
    expected = table.spend[(table.action == "coupon") == (table.age > 40)].mean()
    assert evaluate(classifier, log, method="snips").value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("column:missing", "no column 'missing'"),
        ("column:region", "no label in common"),
        ("constant:gift", "gift"),
        (["none"] * 7, "7"),
    ],
)
def test_a_policy_that_does_not_fit_the_log_is_refused(log, policy, message):
    with pytest.raises(ValueError, match=message):
        evaluate(policy, log)


def test_a_metric_is_estimated_as_it_would_be_as_the_reward(log):
    found = compare("column:advice", log, "constant:none", method="dr").metrics["left"]
    alone = compare("column:advice", log.with_reward("left"), "constant:none", method="dr")
    assert (found.lower, found.upper, *found.lift) == pytest.approx(
        (alone.lower, alone.upper, *alone.lift)
    )


def test_lifts_and_segments_cover_the_truth():
    repeats, misses = 50, np.zeros(3)
    for seed in range(repeats):
        log = without_reading(campaign(seed, 1500))
        found = compare("constant:coupon", log, "constant:none", by="region")
        truths = {"north": 1, "south": 0, "isles": 0}
        misses += [
            not found.lift.lower <= 10 <= found.lift.upper,
            not found.metrics["left"].lift.lower <= 100 <= found.metrics["left"].lift.upper,
            any(not s.lower <= truths[name] <= s.upper for name, s in found.segments.items()),
        ]
    assert misses.max() <= binom.isf(0.002, repeats, 0.05)


def test_no_lift_says_that_clicks_fall_by_more_than_all_of_them():
    actions = np.arange(2000) % 40
    clicks = (np.random.default_rng(0).random(2000) < 0.02) & (actions > 0)
    log = reweigh.BanditLog(None, actions, clicks, propensities=[1 / 40] * 2000)
    assert compare("constant:0", log).lift.lower == pytest.approx(-100, abs=0.5)


@pytest.mark.parametrize(
    ("guardrails", "verdict", "statuses"),
    [
        (["left<=0.05"], "ship", ["holds"]),
        (["left<=0.025"], "undecided", ["undecided"]),
        (["left<=0.01"], "blocked", ["broken"]),
        (["LEFT <= 100%", "left>=0"], "ship", ["holds", "holds"]),
        (["left<=0.05", "left<=10%"], "blocked", ["holds", "broken"]),
    ],
)
def test_ship_needs_every_guardrail_to_be_shown(log, guardrails, verdict, statuses):
    found = compare("column:advice", log, "constant:none", guardrails=guardrails)
    assert (found.verdict, [each.status for each in found.guardrails]) == (verdict, statuses)


def test_guardrails_that_hold_do_not_ship_a_worse_policy(log):
    assert compare("constant:none", log, guardrails="left<=0").verdict == "worse"


@pytest.mark.parametrize("text", ["left", "left<=few", "stayed<=0.1"])
def test_a_bad_guardrail_is_named(log, text):
    with pytest.raises(ValueError, match=text):
        compare("uniform", log, guardrails=text)


def test_segments_share_out_the_rounds_and_small_ones_are_marked():
    table = campaign(1)
    log = as_log(table)
    regions = evaluate("constant:coupon", log, by="region", method="snips").segments
    means = table[table.action == "coupon"].groupby("region").spend.mean()
    assert {name: each.value for name, each in regions.items()} == pytest.approx(dict(means))
    assert [name for name, each in regions.items() if each.small] == ["isles"]
    bands = evaluate("constant:coupon", log, by="age").segments
    assert len(bands) == 5 and sum(each.rounds for each in bands.values()) == len(log)
    with pytest.raises(ValueError, match="depends on the action"):
        evaluate("uniform", log, by="left")


def test_the_planned_rounds_give_the_planned_power():
    def logged(seed, rounds, gain, chance):
        table = campaign(seed, rounds, gain, chance)
        actions = 1 * (table.action == "coupon")
        return reweigh.BanditLog(None, actions, table.spend, None, table.propensity)

    # A gain of 0.6 in half of the rounds, which the logger takes in a fifth of those.
    found = plan("constant:1", logged(0, 20_000, 0, 0.2), 0.6 * 0.5 * 0.8)
    repeats = 100
    logs = (logged(seed, found.rounds_needed, 0.6, 0.2) for seed in range(repeats))
    as_now = np.mean([compare("constant:1", log).verdict == "better" for log in logs])
    assert as_now == pytest.approx(0.8, abs=3 * (0.16 / repeats) ** 0.5)
    # The split plays the coupon in 0.6 of the rounds, and the two differ by 0.8 in each action.
    spread = 4 * (0.8**2 / 0.6 + 0.8**2 / 0.4)
    assert found.split_test_rounds == pytest.approx(spread * 2.8016**2 / 0.24**2, rel=0.05)


def test_a_split_test_of_clicks_has_the_textbook_size_though_the_policy_showed_none():
    actions = np.random.default_rng(0).permutation(10_000) < 100
    clicks = ~actions & (np.cumsum(~actions) % 100 == 0)
    log = reweigh.BanditLog(None, 1 * actions, 1.0 * clicks, None, np.where(actions, 0.01, 0.99))
    found = plan("constant:1", log, 0.02, baseline="constant:0")
    textbook = 2 * 2.8016**2 * (0.01 * 0.99 + 0.03 * 0.97) / 0.02**2
    assert found.split_test_rounds == pytest.approx(textbook, rel=0.01)


def test_an_undecided_verdict_ends_with_the_rounds_and_days_that_it_would_take():
    table = campaign(2, gain=0)
    table["day"] = pd.Timestamp("2024-03-01") + pd.to_timedelta(table.index // 400, "D")
    found = compare("constant:coupon", as_log(table, time="day"))
    assert found.verdict == "undecided" and found.plan.rounds_needed > len(table)
    assert found.plan.days_needed == pytest.approx(found.plan.rounds_needed / 400)
    assert str(found).endswith("in a split test.")
