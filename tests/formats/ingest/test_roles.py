import json
import pickle

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reweigh import BanditLog, read_log
from reweigh.data.log import is_held

IDS = [1234567890123456780 + step for step in range(7)]
ROLES = {"id": "id", "unit": "who", "time": "at", "metrics": "spend", "keep": "note,score"}
TABLE = {
    "id": IDS,
    "at": [f"2024-03-0{day} 10:30" for day in (3, 1, 2, 4, 5, 7, 6)],
    "who": ["007", "7", "b", "007", "c", "b", "7"],
    "age": [30, 31, 32, 33, 34, 35, 36],
    "action": list("abababa"),
    "reward": [0, 1, 0, 0, 1, 1, 0],
    "propensity": [0.5] * 7,
    "spend": [0.0, 9.5, 0.0, 0.0, 3.0, 2.0, 0.0],
    "note": ["x", None, "=1+1", "y", "z", "x", "y"],
    "score": [0.5, None, 1.5, 2.5, 3.5, 4.5, 5.5],
}
ORDER = [1, 2, 0, 3, 4, 6, 5]


def assert_whole(log, rows=ORDER):
    assert log.feature_names == ("age",)
    assert log.contexts["age"].tolist() == [TABLE["age"][row] for row in rows]
    for name in ("id", "who", "spend", "note"):
        assert log.extras[name].tolist() == [TABLE[name][row] for row in rows]
    np.testing.assert_array_equal(log.extras["score"], np.array(TABLE["score"], float)[rows])
    np.testing.assert_array_equal(log.extras["at"], np.array(TABLE["at"], "M8[us]")[rows])


@pytest.mark.parametrize("kind", ["dict", "pandas", "polars", "csv", "parquet", "jsonl"])
def test_extras_follow_their_rows_through_sorting_slices_and_files(kind, tmp_path):
    frame, path = pl.DataFrame(TABLE), tmp_path / f"export.{kind}"
    source = {"dict": TABLE, "pandas": pd.DataFrame(TABLE), "polars": frame}.get(kind, path)
    if source is path:
        getattr(frame, f"write_{kind.replace('jsonl', 'ndjson')}")(path)
    log = read_log(source, **ROLES)
    assert_whole(log)
    log[2:5].save(tmp_path / "own.parquet")
    assert_whole(read_log(tmp_path / "own.parquet"), ORDER[2:5])
    assert_whole(read_log(pd.DataFrame(log.to_dict()), **ROLES))


def test_a_role_is_given_only_when_it_is_named():
    log = read_log(TABLE)
    assert (log.extras, log.feature_names[0]) == ({}, "id")


@pytest.mark.parametrize(
    "ids", [[2**63 + 1, 2**63 + 2], ["01", "1"], [-(2**63), 2**63 - 1], [10**25, 10**25 + 1]]
)
def test_ids_and_kept_columns_keep_every_digit(ids, written):
    rows = "".join(f"{id},{id},a,1,0.5\n" for id in ids)
    path = written(f"id,copy,action,reward,propensity\n{rows},,a,1,0.5\n")
    with pytest.raises(ValueError, match="line 4, column 'id': every round needs its id"):
        read_log(path, id="id")
    made = BanditLog(None, [0, 0], [1, 1], propensities=[1, 1], id=ids)
    read = read_log(path, id="id", skip_invalid=True, ignore="copy")
    kept = read_log(path, keep="id", ignore="copy")
    for log in (made, read, kept):
        assert [str(id) for id in log.extras["id"][:2]] == [str(id) for id in ids]


def test_an_id_that_a_spreadsheet_has_rounded_is_refused(written):
    with pytest.raises(ValueError, match="line 2.*lost digits"):
        read_log(written("who,action,reward,propensity\n1.23457E+18,a,1,0.5\n"), unit="who")
    with pytest.raises(ValueError, match="lost digits"):
        read_log(TABLE | {"id": np.array(IDS, dtype=float)}, unit="id")
    with pytest.raises(ValueError, match="lost digits"):
        BanditLog(None, [0], [1], propensities=[1], id=[1.2e18])


def test_a_round_that_appears_twice_is_refused(written, tmp_path):
    header = "id,action,reward,propensity\n"
    first, second = (
        written(f"{header}1,a,1,.5\n2,a,0,.5\n"),
        written(f"{header}2.0,a,1,.5\n", "b.csv"),
    )
    with pytest.raises(ValueError, match=r"b.csv, line 2, column 'id': the id 2 .*log.csv, line 3"):
        read_log([first, second], id="id")
    with pytest.raises(ValueError, match="rows 1 and 2 have the same id, 2"):
        read_log([read_log(first, id="id"), read_log(second, id="id")])
    with pytest.raises(ValueError, match="rows 0 and 1 have the same id, 'x'"):
        BanditLog(None, [0, 0], [1, 1], propensities=[1, 1], id=["x", "x"])


def test_joined_logs_keep_their_roles_and_are_put_in_time_order(tmp_path):
    log = read_log(TABLE, **ROLES)
    log[:3].save(early := tmp_path / "early.parquet")
    log[3:].save(late := tmp_path / "late.parquet")
    assert_whole(read_log([early, late]))
    assert_whole(read_log([late, early]))
    assert read_log([early, late], **ROLES).run_id == log.run_id


def test_a_stored_logs_columns_can_take_other_roles(tmp_path):
    read_log(TABLE, **ROLES).save(path := tmp_path / "own.parquet")
    by_age = read_log(path, unit="age")
    assert by_age.feature_names == ()
    assert set(by_age.extras) == {"id", "at", "age", "who", "spend", "note", "score"}
    assert "note" not in read_log(path, ignore="note").extras
    assert read_log(path, features="age,score").feature_names == ("age", "score")
    spend = read_log(path, reward="spend")
    assert spend.rewards.tolist() == spend.extras["spend"].tolist()


def test_with_reward_keeps_the_run_and_refuses_gaps():
    log = read_log(TABLE, **ROLES)[1:]
    other = log.with_reward("spend")
    assert other.rewards.tolist() == [0, 0, 0, 3, 0, 2]
    assert (other.run_id, other.first_round) == (log.run_id, 1)
    with pytest.raises(ValueError, match=r"row 1 \(round 0 in time order\): 'score' is missing"):
        read_log(TABLE, **ROLES).with_reward("score")
    with pytest.raises(ValueError, match="no metric 'note'; it has 'spend', 'score'"):
        log.with_reward("note")


def test_dates_that_could_be_read_two_ways_stay_as_written():
    table = {"time": ["01/02/2024", "01/03/2024"], "action": [0, 1], "reward": [0, 1]}
    assert read_log(table, propensity=0.5).extras["time"].tolist() == table["time"]
    stated = read_log(table, propensity=0.5, time_format="%d/%m/%Y")
    assert str(stated.extras["time"][1]).startswith("2024-03-01")


def test_a_fixed_propensity_stands_in_only_for_a_missing_column():
    table = {"action": [0, 1], "reward": [0, 1]}
    assert read_log(table, propensity="1/3").propensities.tolist() == [1 / 3, 1 / 3]
    assert read_log(table | {"1/3": [0.5, 0.25]}, propensity="1/3").propensities[1] == 0.25
    with pytest.raises(ValueError, match="at most 1, not 3"):
        read_log(table, propensity="3")
    with pytest.raises(ValueError, match="cannot also be 1/3"):
        read_log(TABLE, propensity="1/3")


def test_an_events_id_and_time_are_read_from_dsjson(written):
    event = {"_label_cost": -1, "_label_probability": 0.5, "_labelIndex": 0, "a": [1, 2], "c": {}}
    lines = [event | {"EventId": id, "Timestamp": f"2024-01-0{id}T00:00:00Z"} for id in "21"]
    path = written("\n".join(map(json.dumps, lines)), "log.json")
    assert read_log(path, id="EventId", time="Timestamp").extras["EventId"].tolist() == [1, 2]


def test_logs_on_disk_stream_their_extras_and_can_be_pickled(monkeypatch, tmp_path):
    monkeypatch.setattr("reweigh.io.ingest.spool._MOST_BYTES_HELD", 100)
    monkeypatch.setattr("reweigh.io.ingest.typed_table._CELLS_AT_ONCE", 30)
    monkeypatch.setattr("reweigh.io.stored.log_file._CELLS_AT_ONCE", 5)
    spooled = read_log(TABLE, **ROLES)
    spooled[:3].save(early := tmp_path / "early.parquet")
    spooled[3:].save(late := tmp_path / "late.parquet")
    for log in (spooled, read_log([early, late], features="age").with_reward("spend")):
        assert not is_held(log)
        assert [id for block in log.blocks(2) for id in block.extras["id"]] == [
            IDS[r] for r in ORDER
        ]
        assert_whole(pickle.loads(pickle.dumps(log[1:6])), ORDER[1:6])
    joblib.dump(spooled, tmp_path / "log.joblib")
    del spooled
    assert_whole(joblib.load(tmp_path / "log.joblib"))


CELLS = st.one_of(
    st.lists(st.integers(-(2**70), 2**70) | st.none(), min_size=3, max_size=3),
    st.lists(st.floats(), min_size=3, max_size=3),
    st.lists(st.text() | st.none(), min_size=3, max_size=3),
    st.lists(st.datetimes() | st.none(), min_size=3, max_size=3),
)


@settings(max_examples=16)
@given(CELLS, st.sampled_from(["reward", "Note", 'a"b']))
def test_any_kept_column_comes_back_from_the_file(tmp_path_factory, cells, name):
    log = BanditLog(None, [0, 0, 0], [1, 2, 3], propensities=[1, 1, 1], keep={name: cells})
    log.save(path := tmp_path_factory.mktemp("kept") / "log.parquet")
    again = read_log(path)
    np.testing.assert_array_equal(again.extras[name], log.extras[name], strict=True)
    assert again.to_dict()["reward"].tolist() == [1, 2, 3]


def test_a_16_digit_id_that_went_through_a_float_is_refused(written):
    with pytest.raises(ValueError, match="row 1.*lost digits"):
        read_log(
            {"id": [1.0, 2.0**53 + 2], "action": [0, 1], "reward": [0, 1]}, id="id", propensity=1
        )
    with pytest.raises(ValueError, match="line 2.*lost digits"):
        read_log(written("id,action,reward\n9007199254740994.0,a,1\n"), id="id", propensity=1)


def test_times_in_nanoseconds_are_sorted_to_the_last_digit():
    times = [1_700_000_000_000_000_000 + step for step in (3, 1, 2)]
    log = read_log({"time": times, "action": [0, 0, 1], "reward": [3, 1, 2]}, propensity=0.5)
    assert (log.extras["time"].tolist(), log.rewards.tolist()) == (sorted(times), [1, 2, 3])


def test_a_kept_column_keeps_its_words_and_its_dates(written):
    path = written(
        "old,score,paid,action,reward\n5,NA,2024-01-02 10:00:00+01,5,1\nnone,1.5,,none,0\n"
    )
    log = read_log(path, keep="old,score,paid", propensity=0.5)
    assert log.extras["old"].tolist() == ["5", "none"]
    np.testing.assert_array_equal(log.extras["score"], [np.nan, 1.5])
    paid = np.array(["2024-01-02T09:00", "NaT"], "M8[us]")
    for again in (log, read_log(pd.DataFrame(log.to_dict()), keep="old,score,paid")):
        np.testing.assert_array_equal(again.extras["paid"], paid, strict=True)


def test_ids_tell_apart_two_logs_whose_rounds_are_alike():
    logs = [BanditLog(None, [0], [1], propensities=[1], id=[id]) for id in (7, "x")]
    assert read_log(logs).extras["id"].tolist() == ["7", "x"]


def test_a_role_takes_a_name_and_not_the_values():
    with pytest.raises(ValueError, match="id takes the name of a column"):
        read_log(TABLE, id=IDS)
