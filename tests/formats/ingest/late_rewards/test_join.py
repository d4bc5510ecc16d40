from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reweigh import read_log
from reweigh.evaluation import compare

BIG = 1234567890123456700
DECISIONS = "order,time,action,propensity\n" + "".join(
    f"{BIG + day},2024-01-{day:02d} 12:00,{'ab'[day % 2]},0.5\n" for day in (1, 2, 3, 4, 20)
)
ROWS = [(1, 2, 1.5), (1, 8, 2), (2, 10, 5), (3, 3, 1), (20, 21, 7), (99, 5, 9)]  # id, day, reward
REWARDS = "order,time,reward\n" + "".join(
    f"{BIG + id},2024-01-{day:02d} 12:00,{reward}\n" for id, day, reward in ROWS
)
JOIN = {"id": "order", "window": "7d", "missing_reward": 0}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (REWARDS, {}),
        (REWARDS, {"window": timedelta(weeks=1)}),
        ("Outcomes\n\n" + REWARDS.replace(",", ";").replace(".", ",").upper(), {}),
        (REWARDS.replace("time,reward", "paid_at,revenue"), {"reward": "revenue"}),
        (
            "reward,at,order,shop\n"
            + "".join(f"{r},{1704024000_000 + d * 86400_000},{BIG + i},x\n" for i, d, r in ROWS),
            {"reward_time": "at"},
        ),
        (REWARDS + f"{BIG + 4},,\n", {}),
    ],
)
def test_rewards_are_added_up_within_their_window_and_accounted_for(written, text, options):
    log = read_log(written(DECISIONS), rewards=written(text, "paid.csv"), **JOIN | options)
    assert (log.extras["order"] - BIG).tolist() == [1, 2, 3, 4]
    assert (log.rewards.tolist(), log.feature_names) == ([3.5, 0, 1, 0], ())
    notes = " ".join(log.warnings)
    for count in (
        "4 matched a round",
        "1 came late",
        "1 matched nothing",
        "1 of 5 rounds are left",
    ):
        assert count in notes


def test_a_stored_log_takes_costs_from_several_tables(written, tmp_path):
    paid = written(REWARDS, "paid.csv")
    read_log(written(DECISIONS), rewards=paid, **JOIN).save(tmp_path / "log.parquet")
    costs = [{"order": [BIG + 1, BIG + 2], "fee": [1, 2]}, {"order": [str(BIG + 2)], "fee": [3]}]
    log = read_log(tmp_path / "log.parquet", rewards=costs, cost="fee", missing_reward=0.5)
    assert log.rewards.tolist() == [-1, -5, -0.5, -0.5]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (REWARDS, {"missing_reward": None}, "2 of 4 rounds have no reward.*--missing-reward 0"),
        (REWARDS, {"id": None}, "name its column in --id"),
        (REWARDS, {"window": "30d"}, "no round is left.*still open"),
        (REWARDS, {"window": "1M"}, "the window must be"),
        (REWARDS, {"window": 7}, "needs a unit"),
        (REWARDS, {"ignore": "time"}, "needs the time"),
        (REWARDS.replace(",9\n", ",lots\n"), {}, "line 7, column 'reward'"),
        ("order,reward\n5,1\n", {}, "none of the 1 rewards"),
        ("order,reward\n1.23457E+18,1\n", {}, "lost digits"),
        (f"order,reward,count\n{BIG + 1},1,3\n", {}, "--reward-time"),
        (f"order,reward,time\n{BIG + 1},1,3\n", {}, "cannot be compared"),
        (f"order,reward,time\n{BIG + 1},1,02/01/2024\n", {}, "--time-format"),
    ],
)
def test_a_join_that_would_be_a_guess_is_refused(written, text, options, message):
    with pytest.raises(ValueError, match=message):
        read_log(written(DECISIONS), rewards=written(text, "paid.csv"), **JOIN | options)


def test_a_table_with_its_own_rewards_has_gaps_filled_and_open_rounds_left_out():
    table = {"action": [*"abab"], "reward": [1, None, 2, None], "time": [0, 1, 2, 5]}
    log = read_log(table, propensity="1/2", window=3, missing_reward=0)
    assert log.rewards.tolist() == [1, 0, 2]


@settings(max_examples=10)
@given(
    times=st.lists(st.integers(0, 20), min_size=1, max_size=8),
    events=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 30), st.integers(-2, 2))),
    window=st.integers(1, 9),
)
def test_the_join_is_the_one_by_hand(times, events, window):
    times, events = [-10, *times], [(0, -10, 1), *events]
    decisions = {"id": range(len(times)), "time": times, "action": ["a"] * len(times)}
    rewards = dict(zip(("id", "time", "reward"), zip(*events, strict=True), strict=True))
    log = read_log(
        decisions, id="id", propensity=1, rewards=rewards, window=window, missing_reward=9
    )
    latest, expected = max(*times, *rewards["time"]), {}
    for id, time in enumerate(times):
        if time + window <= latest:
            expected[id] = sum(
                [r for i, t, r in events if i == id and 0 <= t - time <= window] or [9]
            )
    assert dict(zip(log.extras["id"], log.rewards, strict=True)) == expected


def slow_winner(n, exported=28):
    """Over 28 days, "slow" converts 7% after two days and "quick" 5% at once."""
    rng, day = np.random.default_rng(0), 86_400
    slow, time = rng.random(n) < 0.5, np.sort(rng.uniform(0, 28 * day, n))
    paid_at = time + 2 * day * slow
    ids = np.flatnonzero((rng.random(n) < 0.05 + 0.02 * slow) & (paid_at < exported * day))
    decisions = {"id": np.arange(n), "time": time, "action": 1 * slow, "propensity": [0.5] * n}
    return decisions, {"id": ids, "time": paid_at[ids], "reward": np.ones(len(ids))}


def test_a_window_is_fair_to_the_action_whose_rewards_are_slow():
    decisions, rewards = slow_winner(100_000)
    hasty, fair = (
        read_log(decisions, rewards=rewards, id="id", missing_reward=0, window=window)
        for window in (None, "3d")
    )
    assert compare("constant:1", hasty[-len(hasty) // 8 :]).upper < 0
    lead = compare("constant:1", fair[-len(fair) // 4 :])
    assert 0 < lead.lower < 0.01 < lead.upper
    assert "--window" in " ".join(hasty.warnings)
    assert "exported earlier" not in " ".join(fair.warnings)


def test_rewards_that_were_exported_before_the_decisions_are_noticed():
    decisions, rewards = slow_winner(5000, exported=23)
    log = read_log(decisions, rewards=rewards, id="id", missing_reward=0, window="3d")
    assert "exported earlier" in " ".join(log.warnings)


@pytest.mark.parametrize("wrong", ["decisions", "rewards"])
def test_one_date_far_ahead_closes_no_window(wrong):
    times = {"decisions": np.arange(1000), "rewards": np.arange(1000)}
    times[wrong][-1] = 10**6
    decisions = {"id": range(1000), "time": times["decisions"], "action": [0, 1] * 500}
    rewards = {"id": range(1000), "time": times["rewards"], "reward": [1, 0] * 500}
    log = read_log(decisions, id="id", propensity=0.5, rewards=rewards, window=100)
    assert len(log) == 900


@pytest.mark.parametrize("joined", [False, True])
def test_a_date_in_the_wrong_year_closes_no_window_of_a_log_that_spans_years(joined):
    days = np.datetime64("2022-01-01") + np.append(np.arange(999), 999 + 365)
    table = {"id": range(1000), "time": days, "action": [0, 1] * 500}
    outcomes = {"id": range(1000), "time": days, "reward": [1, 0] * 500}
    source, rewards = (table, outcomes) if joined else (table | outcomes, None)
    log = read_log(source, id="id", propensity=0.5, rewards=rewards, window="7d")
    assert len(log) == 999 - 7
