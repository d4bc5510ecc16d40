from datetime import UTC, date, datetime, timedelta
from functools import partial

import numpy as np
import pandas as pd
import pytest
from command_line import answer, call
from hypothesis import given, settings
from hypothesis import strategies as st
from overlap import first_fresh_row

import reweigh
from reweigh.agents import Uniform
from reweigh.evaluation import TreeLearner, learn

START, HOUR = np.datetime64("2025-03-01T00:00:00"), np.timedelta64(1, "h")


def hourly(rounds=720, **changed):
    rng = np.random.default_rng(0)
    return {
        "time": START + HOUR * np.arange(rounds),
        "x": rng.normal(size=rounds),
        "action": rng.integers(2, size=rounds),
        "reward": rng.normal(size=rounds),
        "propensity": np.full(rounds, 0.5),
    } | changed


def stump(log):
    return learn(log, TreeLearner(1), scores="is")


@pytest.fixture(scope="module")
def month():
    return reweigh.read_log(hourly())


@pytest.mark.parametrize(
    ("since", "left_out"),
    [
        ("2025-03-11", 240),
        ("20250311", 240),
        ("2025-03-11T05:00+02:00", 243),
        (date(2025, 3, 11), 240),
        (datetime(2025, 3, 11, 0, 30, tzinfo=UTC), 241),
        (np.datetime64("2025-03-11T01:00:00.000000000"), 241),
        ("2d", 671),
        (timedelta(hours=3), 716),
        ("9999999w", 0),
    ],
)
def test_each_spelling_of_the_start(month, since, left_out):
    log = reweigh.read_log(month, since=since)
    assert np.array_equal(log.rewards, month.rewards[left_out:])
    assert (log.run_id, log.first_round) == (month.run_id, left_out)
    assert f"{left_out} of 720 are earlier" in log.notes[-1]
    assert log.warnings == month.warnings


@settings(max_examples=25)
@given(st.lists(st.integers(-9, 9), min_size=1, max_size=30), st.integers(-9, 9))
def test_a_number_keeps_the_rounds_from_it_on(times, since):
    times, count = sorted([*times, 9]), len(times) + 1
    log = reweigh.BanditLog(None, [0] * count, times, propensities=[1] * count, time=times)
    assert reweigh.read_log(log, since=since).rewards.tolist() == [t for t in times if t >= since]


def test_unix_times_take_dates_and_lengths_and_a_wrong_clock_is_not_the_latest_time():
    times = (START + HOUR * np.arange(720)).astype("datetime64[ms]").astype(np.int64)
    times[-1] *= 2
    log = reweigh.read_log(hourly(time=times))
    assert len(reweigh.read_log(log, since="2025-03-11")) == 480
    recent = reweigh.read_log(log, since="1d")
    assert len(recent) == 26
    assert "1d before the log's latest time, 2025-03-30 22:00:00" in recent.notes[-1]


@pytest.mark.parametrize("since", ["2d", "2025-03-28T23:00"])
def test_predict_answers_the_recent_rows_in_the_tables_order(month, tmp_path, since):
    (policy := stump(month)).save(tmp_path / "p.rwp")
    table = pd.DataFrame(hourly(row=np.arange(720))).sample(frac=1, random_state=0)
    table.rename(columns={"time": "seen"}).to_csv(tmp_path / "t.csv", index=False)
    ending = call(f"predict {tmp_path}/p.rwp {tmp_path}/t.csv --id row --time seen --since {since}")
    recent = table[table.row >= 671]
    pairs = zip(policy.predict(recent), recent.row, strict=True)
    assert ending.stdout.split() == ["action,row", *(f"{a},{row}" for a, row in pairs)]
    assert "671 of 720 are earlier" in ending.stderr


def test_what_cannot_be_meant_is_refused(month):
    untimed = hourly()
    untimed["sent"] = untimed.pop("time")
    for source, since, message in [
        (untimed, "2d", "has none. Name its column in --time: there are dates in 'sent'"),
        (month, "14", "needs a unit: 14d?"),
        (month, "last week", "since takes a date"),
        (month, "2026-01-01", "no round is left since 2026-01-01 00:00:00: the log ends at 2025"),
        (hourly(time=np.arange(720)), "2d", "plain numbers, up to 719"),
    ]:
        with pytest.raises(ValueError, match=message):
            reweigh.read_log(source, since=since)


@pytest.mark.parametrize("count", [None, "n"])
def test_a_policy_knows_its_rounds_in_every_window(count):
    table = hourly(n=np.full(720, 2)) if count else hourly()
    whole, late, later = (
        reweigh.read_log(table, since=since, count=count) for since in (None, "10d", "5d")
    )
    for learned in (whole, late, later):
        policy = stump(learned[:-48])
        for judged in (whole, late, later):
            assert first_fresh_row(policy, judged) == len(judged) - 48


def test_a_policy_knows_its_rounds_in_a_window_of_a_longer_export():
    table = hourly()
    policy = stump(reweigh.read_log({k: v[:600] for k, v in table.items()}, since="10d"))
    assert first_fresh_row(policy, reweigh.read_log(table, since="2025-03-21")) == 120
    assert first_fresh_row(policy, reweigh.read_log(table, since="2025-03-26")) == 0


def test_a_stated_split_need_hold_only_since_then():
    table = hourly(action=np.r_[np.zeros(400, int), np.arange(320) % 2])
    del table["propensity"]
    with pytest.raises(ValueError, match="split otherwise"):
        reweigh.read_log(table, propensity="0=0.5,1=0.5")
    assert len(reweigh.read_log(table, propensity="0=0.5,1=0.5", since="13d")) == 313


def test_a_length_is_counted_from_the_latest_round_whose_window_has_closed():
    table = hourly(id=np.arange(720))
    sales = {name: table[name][300:] for name in ("id", "time", "reward")}
    del table["reward"]
    log = reweigh.read_log(table, id="id", rewards=sales, window="7d", since="2d")
    assert log.extras["id"].tolist() == [*range(503, 552)]
    assert np.array_equal(log.rewards, sales["reward"][203:252])
    with pytest.raises(ValueError, match="such as the id 240"):
        reweigh.read_log(table, id="id", rewards=sales, window="7d", since="2025-03-11")


def test_rewards_that_are_still_arriving_matter_more_in_a_short_stretch():
    table = hourly(4000, id=np.arange(4000))
    del table["reward"]
    came = table["time"] + 20 * HOUR * table["action"]
    sold = (np.arange(4000) % 3 == 0) & (came <= table["time"][-1])
    sales = {"id": table["id"][sold], "time": came[sold], "reward": np.ones(sold.sum())}
    read = partial(reweigh.read_log, table, id="id", rewards=sales, missing_reward=0)
    whole, recent = (" ".join(read(since=since).warnings) for since in (None, "3d"))
    assert ("still arriving" in whole, "still arriving" in recent) == (False, True)


def test_a_journal_is_cut_by_its_decisions_times(tmp_path):
    path = tmp_path / "live.db"
    with reweigh.Decider(Uniform(2), seed=0, journal=path, window=5, missing_reward=0) as decider:
        for step in range(40):
            decider.report(decider.decide({"x": step}, time=step).id, step % 2, time=step)
    assert reweigh.read_log(path, since=30).extras["time"].tolist() == [30, 31, 32, 33, 34]


def test_a_stored_log_is_not_loaded_whole(month, tmp_path, monkeypatch):
    month.save(tmp_path / "log.parquet")
    monkeypatch.setattr("reweigh.io.ingest.late_rewards.since._LATEST_ROUNDS", 10)
    monkeypatch.setattr("reweigh.io.stored.log_file._CELLS_AT_ONCE", 100)
    monkeypatch.setattr("reweigh._support.validation.MAX_CELLS", 200)
    with pytest.raises(ValueError, match="the log"):
        len(reweigh.read_log(tmp_path / "log.parquet").rewards)
    recent = reweigh.read_log(tmp_path / "log.parquet", since="1d")
    assert np.array_equal(recent.rewards, month.rewards[-25:])


@pytest.mark.parametrize(
    "line",
    [
        "check log.csv",
        "learn log.csv --learner tree --scores is",
        "evaluate log.csv --policy uniform",
        "compare log.csv constant:1",
        "curve log.csv constant:1 --rank x --shares 2",
        "plan log.csv --policy constant:1 --lift 0.1",
    ],
)
def test_every_command_that_reads_a_log_takes_it_and_says_so(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(hourly()).to_csv("log.csv", index=False)
    assert answer(f"{line} --since 2025-03-11")["rounds"] == 480
    assert "240 of 720 are earlier" in call(f"{line} --since 2025-03-11").stdout
