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


def test_apprentice_mode_is_warned_of(written):
    for original, warned in ((-1, False), (0, True)):
        text = json_lines(event([1, 2, 3], 0, _original_label_cost=original))
        assert ("imitation" in " ".join(read_log(written(text, "a.json")).warnings)) == warned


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


def frame():
    columns = {"action": [0, 1, 0, 1], "reward": [1, 0, 0, 1], "propensity": 0.5}
    return pd.DataFrame(columns | {"store": pd.Categorical([7, 7, 12, 12]), "country": [*"aabb"]})


def test_a_partitioned_folder_is_one_log(tmp_path):
    frame().to_parquet(tmp_path / "log", partition_cols=["country"])
    for source in (tmp_path / "log", sorted((tmp_path / "log").rglob("*.parquet"))):
        log = read_log(source)
        assert log.contexts["country"].tolist() == [*"aabb"]
        assert log.rewards.tolist() == [1, 0, 0, 1]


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
