"""Ordinary inputs that are easy to misread in silence, each with its right value."""

import json

import numpy as np
import pandas as pd
import pytest

from reweigh import read_log
from reweigh.evaluation import evaluate

ITEMS = [{"a": "1"}, {"a": "2"}, {"a": "3"}]


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def event(ranked, index, **more):
    label = {"_label_cost": -1, "_label_probability": 0.8, "_labelIndex": index}
    return label | {"a": ranked, "p": [0.8, 0.1, 0.1], "c": {"age": 3, "_multi": ITEMS}} | more


def test_plain_json_keeps_its_features_and_all_its_actions(written):
    label = {"_labelIndex": 1, "_label_Cost": 1, "_label_Probability": 0.5}
    inner = {"_label": {"Action": 0, "Cost": -2, "Probability": 0.25}}
    records = (
        {"age": 30, "_multi": ITEMS} | label,
        {"age": 40, "_multi": [inner | ITEMS[0], *ITEMS[1:]]},
    )
    log = read_log(written(json_lines(*records), "log.json"))
    assert (log.n_actions, log.feature_names) == (3, ("age",))
    assert log.actions.tolist() == [1, 0]
    assert log.rewards.tolist() == [-1, 2]
    assert log.propensities.tolist() == [0.5, 0.25]


def test_the_order_of_a_features_values_does_not_matter(written):
    values = "seen=bags seen=hats", "seen=hats seen=bags", "seen=hats"
    log = read_log(written("".join(f"1:0:0.5 |u {each}\n" for each in values), "log.vw"))
    first, second, third = np.asarray(log.contexts).tolist()
    assert first == second != third


def test_an_eval_label_is_a_policy_and_no_mask(written):
    log = read_log(
        written("2 1:0:0.5 | w\n2 2:-1:0.5 | w\n1 2:-1:0.5 | w\n1 1:0:0.5 | w\n", "a.vw")
    )
    assert log.masks is None
    assert evaluate("column:eval_action", log, method="ips").value == 0.5


def test_a_value_after_a_colon_may_be_a_word(written):
    log = read_log(written("1:0:0.5 | town:leeds\n2:0:0.5 | town:york\n", "log.vw"))
    assert log.categories == {"town": ("leeds", "york")}


def test_costs_of_unplayed_actions_are_passed_over(written):
    log = read_log(written("1:1:1.0 2:2 3:3 | a\n1:1 2:2:0.7 3:3 | b\n", "log.dat"))
    assert (log.actions.tolist(), log.rewards.tolist()) == ([0, 1], [-1, -2])


def apprentice(guess, cost):
    """Users see action 1, and only a guess of that one is given what it cost."""
    ranked = [guess, *(action for action in (1, 2, 3) if action != guess)]
    return event(ranked, guess - 1, _label_cost=cost * (guess == 1), _original_label_cost=cost)


def test_an_apprentice_log_holds_what_users_were_shown_and_did(written):
    events = apprentice(2, 0), apprentice(1, -1), apprentice(3, -2), apprentice(2, -1)
    log = read_log(written(json_lines(*events), "a.json"))
    assert log.rewards.tolist() == [0, 1, 2, 1]
    assert log.actions.tolist() == [0] * 4
    assert log.probabilities.tolist() == [[1, 0, 0]] * 4
    assert "line 3" in log.warnings[0] and "apprentice mode" in log.warnings[0]
    assert evaluate("constant:1", log, method="ips").value == 1


def test_online_events_are_not_taken_for_an_apprentices(written):
    online = event([2, 1, 3], 1, _original_label_cost=-1)
    log = read_log(written(json_lines(online), "a.json"))
    assert (log.actions.tolist(), log.propensities.tolist(), log.warnings) == ([1], [0.8], ())
    with pytest.raises(ValueError, match=r"line 1.*apprentice mode.*line 2 is from online mode"):
        read_log(written(json_lines(apprentice(3, -1), online), "b.json"))


@pytest.mark.parametrize("name", ["log.vw", "log.txt"])
@pytest.mark.parametrize(
    "text",
    [
        "ccb shared |U a\nccb action |A x\nccb action |A y\nccb slot 1:-1:0.5 |S s\n\n",
        "ccb shared |U a\nccb action |A x\nccb action |A y\nccb slot 1:-1:0.5,0:0.5 0,1 |S s\n\n",
        "slates shared 0.8 |U a\nslates action 0 |A x\nslates slot 0:1 |S s\n\n",
    ],
)
def test_the_labels_of_other_reductions_are_refused(written, name, text):
    with pytest.raises(ValueError, match=f"line 1: '{text.split()[0]}' examples have"):
        read_log(written(text * 3, name), skip_invalid=True)


def test_a_word_in_a_labels_place_is_no_action(written):
    text = "shared | u\n0:1:0.5 | a\n| b\n\nheader | u\n0:1:0.5 | a\n| b\n"
    with pytest.raises(ValueError, match=r"line 5.*not 'header'"):
        read_log(written(text, "log.vw"))


@pytest.mark.parametrize(
    "text",
    [
        "action|reward|propensity\n1|0|0.5\n2|1|0.5\n",
        "action | reward | propensity\n1 | 0 | 0.5\n2 | 1 | 0.5\n",
        '{"o":"1|2","t":"a:b","action":1,"reward":0,"propensity":0.5}\n'
        '{"o":"1|2","t":"a:b","action":2,"reward":1,"propensity":0.5}\n',
    ],
)
def test_a_table_with_bars_is_not_taken_for_unlabelled_examples(written, text):
    assert read_log(written(text, "log.txt")).rewards.tolist() == [0, 1]


def test_dsjson_may_count_from_zero_and_hold_checkpoints(written):
    clean = read_log(written(json_lines(event([3, 1, 2], 2), event([1, 3, 2], 0)), "a.json"))
    lines = (
        json_lines(event([2, 0, 1], 2)),
        '[{"RewardValue": 0}]\n',
        json_lines(event([0, 2, 1], 0)),
    )
    log = read_log(written("".join(lines), "b.json"))
    assert log.actions.tolist() == clean.actions.tolist() == [2, 0]
    np.testing.assert_array_equal(log.probabilities, clean.probabilities)


@pytest.mark.parametrize("name", ["count", "weight", "N", "impressions"])
def test_a_column_of_counts_is_named(name):
    table = {"action": [0, 0, 1, 1], "reward": [0, 1, 0, 1], name: [970, 30, 960, 40]}
    assert any(repr(name) in each for each in read_log(table, propensity="1/2").warnings)


def test_a_bodys_weight_is_an_ordinary_feature():
    rng = np.random.default_rng(0)
    table = {"action": rng.integers(2, size=500), "reward": rng.integers(2, size=500)}
    assert not read_log(
        table | {"weight": rng.normal(75, 9, 500).round()}, propensity="1/2"
    ).warnings


def test_a_dict_with_pscore_keeps_its_other_columns():
    table = {"action": [0, 1], "reward": [1, 0], "pscore": [0.5, 0.5], "age": [30, 40]}
    assert read_log(table).feature_names == ("age",)
    assert read_log(table, propensity="pscore").feature_names == ("age",)
    rng = np.random.default_rng(0)
    continuous = {"context": rng.random((50, 2)), "n_rounds": 50, "pscore": np.full(50, 0.4)}
    with pytest.raises(ValueError, match="continuous"):
        read_log(continuous | {"action": rng.random(50), "reward": rng.random(50)})


def test_the_mixture_of_several_loggers_is_no_feature():
    feedback = {"n_rounds": 2, "n_actions": 2, "n_strata": 2, "context": np.eye(2)}
    feedback |= {"action": [0, 1], "reward": [1, 0], "stratum_idx": [0, 1]}
    feedback |= {"pscore": [0.2, 0.4], "pscore_avg": [0.4, 0.6], "pi_b_avg": np.ones((2, 2, 1))}
    log = read_log(feedback)
    assert (log.feature_names, log.warnings) == (("x0", "x1"), ())
    assert (log.propensities.tolist(), log.contexts.tolist()) == ([0.2, 0.4], [[1, 0], [0, 1]])
    assert read_log(feedback, keep="stratum_idx").extras["stratum_idx"].tolist() == [0, 1]
    balanced = read_log(feedback, propensity="pscore_avg")
    assert (balanced.feature_names, balanced.propensities.tolist()) == (("x0", "x1"), [0.4, 0.6])


def columns_of(log):
    return {name: cells.tolist() for name, cells in log.contexts.to_dict().items()}


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_names_that_differ_only_in_case_are_two_columns(tmp_path, kind):
    def saved(name, **features):
        table = pd.DataFrame({"action": [0], "reward": [1], "propensity": [0.5]} | features)
        getattr(table, f"to_{kind}")(path := tmp_path / f"{name}.{kind}", index=False)
        return path

    both, swapped = saved("both", age=1, Age=30), saved("swapped", Age=40, age=2)
    assert columns_of(read_log([both, swapped])) == {"age": [1, 2], "Age": [30, 40]}
    assert columns_of(read_log(both, features="Age")) == {"Age": [30]}
    assert columns_of(read_log(both, ignore="Age")) == {"age": [1]}
    np.testing.assert_equal(
        columns_of(read_log([saved("one", age=3), both])), {"age": [3, 1], "Age": [np.nan, 30]}
    )


def test_parquet_keeps_case_apart_in_structs_and_folders(tmp_path):
    table = frame()[["action", "reward", "propensity"]][:1].assign(user=[{"age": 1, "Age": 30}])
    table.to_parquet(tmp_path / "1.parquet")
    table.to_parquet(tmp_path / "2.parquet")
    assert columns_of(read_log(tmp_path)) == {"user.age": [1, 1], "user.Age": [30, 30]}
    table.assign(user=[{"Age": 40}]).to_parquet(tmp_path / "3.parquet")
    with pytest.raises(ValueError, match="cannot be told apart"):
        read_log(tmp_path)


@pytest.mark.parametrize("name", ["log.json", "log.txt"])
def test_a_json_array_may_be_one_long_line(written, name):
    row = {"action": 0, "propensity": 0.5, "note": "x" * 100_000}
    text = json.dumps([row | {"reward": at} for at in range(170)])
    assert read_log(written(text, name), ignore="note").rewards.tolist() == [*range(170)]
    with pytest.raises(ValueError, match="one JSON document"):
        read_log(written(f'{{"rows": {text}}}', name))


@pytest.mark.parametrize(
    ("time", "format", "utc"),
    [
        ("2024-07-01 10:00:00 Europe/Paris", None, "2024-07-01T08:00"),
        ("2024-01-01 10:00:00 Europe/Paris", None, "2024-01-01T09:00"),
        ("7/31/2024 1:00 PM America/Chicago", None, "2024-07-31T18:00"),
        ("2024-07-01 10:00 Asia/Kolkata", None, "2024-07-01T04:30"),
        ("2024-07-01 10:00:00 CET", None, "2024-07-01T09:00"),
        ("2024-07-01 10:00:00 EST", None, "2024-07-01T15:00"),
        ("Mon Jul 01 10:00:00 BST 2024", None, "2024-07-01T09:00"),
        ("2024-10-27T02:30:00+02:00[Europe/Paris]", None, "2024-10-27T00:30"),
        ("2024-07-01 10:00:00 +0800 CST", None, "2024-07-01T02:00"),
        ("01/07/2024 10:00 Europe/Paris", "%d/%m/%Y", "2024-07-01T08:00"),
        ("01/07/2024 10:00 BST", "%d/%m/%Y %H:%M %Z", "2024-07-01T09:00"),
        ("01/07/2024 10:00 CST", "%d/%m/%Y %H:%M CST", "2024-07-01T10:00"),
    ],
)
def test_a_named_zone_has_its_offset_on_that_date(time, format, utc):
    table = {"action": [0], "reward": [1], "propensity": [0.5], "time": [time]}
    assert read_log(table, time_format=format).extras["time"][0] == np.datetime64(utc)


def test_zones_order_the_rounds_and_close_the_window():
    times = ["2024-07-01 08:30:00", "2024-07-01 10:00:00 Europe/Paris", "2024-07-02T00:00:00Z"]
    table = {"id": [1, 2, 3], "action": [0, 1, 0], "propensity": [0.5] * 3, "time": times}
    paid = ["2024-07-01 05:00 America/New_York", "2024-07-01 05:01 America/New_York"]
    sales = {"id": [1, 2], "reward": [5, 7], "time": paid}
    log = read_log(table, id="id", rewards=sales, window="1h", missing_reward=0)
    assert (log.extras["id"].tolist(), log.rewards.tolist()) == ([2, 1], [0, 5])


@pytest.mark.parametrize("zone", ["IST", "CST", "Mars/Olympus"])
def test_a_zone_that_is_ambiguous_or_unknown_is_refused(zone):
    times = ["2024-07-01 10:00 UTC", f"2024-07-01 11:00 {zone}"]
    with pytest.raises(ValueError, match=f"row 1.*No one time zone is called '{zone.upper()}'"):
        read_log({"action": [0, 1], "reward": [1, 0], "time": times}, propensity="1/2")


def frame():
    columns = {"action": [0, 1, 0, 1], "reward": [1, 0, 0, 1], "propensity": 0.5}
    return pd.DataFrame(columns | {"store": pd.Categorical([7, 7, 12, 12]), "country": [*"aabb"]})


def test_a_partitioned_folder_is_one_log(tmp_path):
    frame().to_parquet(tmp_path / "log", partition_cols=["country"])
    for source in (tmp_path / "log", sorted((tmp_path / "log").rglob("*.parquet"))):
        log = read_log(source)
        assert log.contexts["country"].tolist() == [*"aabb"]
        assert log.rewards.tolist() == [1, 0, 0, 1]


def test_a_folder_passes_over_only_what_is_surely_no_data(tmp_path):
    frame = pd.DataFrame({"action": [0, 1], "reward": [1, 0], "propensity": 0.5})
    (tmp_path / "_temporary").mkdir()
    for name in ("part-0.parquet", "._part-0.parquet", "_metadata", "_temporary/part-1.parquet"):
        frame.to_parquet(tmp_path / name)
    assert len(read_log(tmp_path)) == 2
    frame.to_parquet(tmp_path / "_part-1.parquet")
    with pytest.raises(ValueError, match="_part-1.parquet may be a part of the table"):
        read_log(tmp_path)


def test_parquet_from_pandas_reads_as_the_frame_does(tmp_path):
    table = frame().set_index(pd.Index([5, 9, 2, 4], name="customer"))
    table.to_parquet(tmp_path / "log.parquet")
    stored, direct = read_log(tmp_path / "log.parquet"), read_log(table)
    assert stored.feature_names == direct.feature_names == ("store", "country")
    assert stored.categories == direct.categories
    assert set(stored.categories["store"]) == {"7", "12"}


@pytest.mark.parametrize("columns", [[0, 1, 2, 3], [1, 2, 0, 3], [1, 2, 3, 0]])
def test_a_header_may_hold_a_line_break(written, columns):
    rows = (
        ['"Age\n(years)"', "action", "reward", "propensity"],
        ["31", "a", "1", "0.5"],
        ["45", "b", "0", "0.5"],
    )
    log = read_log(written("".join(",".join(row[at] for at in columns) + "\n" for row in rows)))
    (name,) = log.feature_names
    assert name.split() == ["Age", "(years)"]
    assert np.asarray(log.contexts).tolist() == [[31], [45]]


def test_a_missing_propensity_is_said_in_plain_words():
    with pytest.raises(ValueError, match="never guessed") as refusal:
        read_log({"action": [0], "reward": [1]})
    assert "only none" not in str(refusal.value)
