import numpy as np
import pytest

from reweigh import BanditLog, read_log
from reweigh.data.log import header_of

CSV = "action,reward,propensity,age\nemail,1,0.5,30\ntext,0,0.5,40\n"


def own(**extras):
    return BanditLog(
        {"age": [50, 60]},
        [1, 0],
        [2, 3],
        [[0.2, 0.8], [0.9, 0.1]],
        action_labels=["email", "text"],
        batches=[0, 0],
        **extras,
    )


@pytest.mark.parametrize("step", [1, -1])
def test_a_csv_and_our_own_file_form_one_log(written, tmp_path, step):
    own(id=[7, 8], time=[1, 2], unit=["u", "u"], regrets=[0, 1]).save(tmp_path / "today.parquet")
    log = read_log([written(CSV), tmp_path / "today.parquet"][::step])
    table = {name: np.roll(cells, 1 - step).tolist() for name, cells in log.to_dict().items()}
    assert table["action"] == ["email", "text", "text", "email"]
    assert (table["reward"], table["propensity"]) == ([1, 0, 2, 3], [0.5, 0.5, 0.8, 0.9])
    assert (log.feature_names, table["age"]) == (("age",), [30, 40, 50, 60])
    assert (table["id"][2:], len(set(table["unit"]))) == ([7, 8], 3)
    assert header_of(log).roles.unit == "unit"
    for word in ("'batch'", "'regret'", "'id'", "'time'", "'unit'", "only propensities"):
        assert word in " ".join(log.warnings)


def test_our_own_log_takes_the_names_and_keeps_its_propensities(written):
    path = written(
        "offer;revenue;at;order;age\nemail;1,5;13/01/2024;a;30\ntext;0;14/01/2024;b;40\n"
    )
    today = own(id=["c", "d"], time=np.array(["2024-01-15", "2024-01-16"], "M8[us]"))
    names = {"action": "offer", "reward": "revenue", "time": "at", "id": "order"}
    log = read_log([today, path], **names, propensity="1/2", time_format="%d/%m/%Y")
    assert (log.rewards.tolist(), log.extras["order"].tolist()) == ([1.5, 0, 2, 3], [*"abcd"])
    assert log.propensities.tolist() == [0.5, 0.5, 0.8, 0.9]


def test_another_outcome_is_never_taken_for_the_reward(written):
    path = written("action,reward,revenue,propensity,age\nemail,1,9,0.5,30\n")
    with pytest.raises(ValueError, match="table 2 has no column 'revenue'"):
        read_log([path, own()], reward="revenue")
    with pytest.raises(ValueError, match="log.csv has no column 'unit'"):
        read_log([path, own(unit=[1, 2])], unit="unit")
    with pytest.raises(ValueError, match="no column 'propensity'"):
        read_log([own(), written("action,reward,age\nemail,1,3\n", "bare.csv")])


def test_new_features_actions_and_masks_are_filled_in(written):
    first = written("action;reward;prob_a;prob_b;x\na;1;0,25;0,75;1\nb;1;0,25;0,75;1\n", "1.csv")
    second = {"action": ["c"], "reward": [0], "prob_a": [0.6], "prob_c": [0.4], "city": ["Oslo"]}
    log = read_log([first, second | {"allowed_b": [0], "allowed_c": [1], "propensity": [0.4]}])
    assert log.probabilities.tolist() == [[0.25, 0.75, 0]] * 2 + [[0.6, 0, 0.4]]
    assert log.masks.tolist() == [[1, 1, 1]] * 2 + [[1, 0, 1]]
    assert log.contexts["city"].tolist() == [None, None, "Oslo"]
    np.testing.assert_equal(log.contexts["x"], [1, 1, np.nan])
    assert any("'city'" in note and "1.csv" in note for note in log.warnings)
    assert read_log([first, written(CSV)]).propensities.tolist() == [0.25, 0.75, 0.5, 0.5]


def test_rounds_that_shared_a_coin_stay_one_batch(written):
    log = read_log([written(CSV), own(shared_draws=True)])
    assert (log.shared_draws, np.diff(log.batches).tolist()) == (True, [1, 1, 0])
