"""Features and metrics that are kept in other tables."""

import numpy as np
import pytest
from command_line import call

from reweigh import read_log
from reweigh.data.log import header_of
from reweigh.evaluation import TreeLearner, learn

LOG = {"id": [4, 3, 2, 1], "user": [7, 8, 7, 9], "action": [*"abab"], "reward": [1, 0, 0, 1]}
HOW = {"propensity": "1/2", "id": "id", "unit": "user"}


def test_rounds_keep_their_order_and_what_did_not_match_is_reported(written):
    users = written("Users\nuser,age,time\n8.0,30,x\n7,45,y\n7,45,y\n5,1,x\n5,2,x\n", "users.csv")
    visits = {"id": [1, 2, 3, 4], "age": [0.1, 0.2, 0.3, 0.4]}
    log = read_log(LOG, join=[users, visits], **HOW)
    assert log.extras["id"].tolist() == LOG["id"]
    np.testing.assert_array_equal(log.contexts["age"], [45, 30, 45, np.nan])
    assert log.contexts["age_joined"].tolist() == [0.4, 0.3, 0.2, 0.1]
    assert header_of(log).unvouched == log.feature_names == ("age", "time", "age_joined")
    said = " ".join(log.warnings)
    assert "1 of 4 rounds have no row" in said and "1 row(s)" in said and "'age_joined'" in said


def test_a_saved_log_vouches_for_its_own_features_only():
    own = read_log(LOG | {"x": [1, 2, 3, 4]}, features="x", **HOW)
    log = read_log(own, join={"user": [7, 8, 9], "age": [1, 2, 3]})
    assert log.feature_names == ("x", "age") and header_of(log).unvouched == ("age",)


@pytest.mark.parametrize(
    ("users", "message"),
    [
        ("user,age,x\n7,1,0\n8,2,0\n7,3,0\n", "line 4: the user '7' .* line 2, .* in 'age'. Keep"),
        ("user,age\nu7,1\n", "no row .* start with 'u7', .* '7', '8'"),
        ("who,age\n7,1\n", "no column 'user'"),
        ("user,age\n7,1\n8,2,3\n", "users.csv, line 3"),
        ("user,age\n7,1\n8,2\n9,old\n", r"column 'age' \(joined from .*users.csv\)"),
    ],
)
def test_refusals(written, users, message):
    with pytest.raises(ValueError, match=message):
        read_log(LOG, join=written(users, "users.csv"), **HOW)


def test_rows_may_differ_in_a_column_that_is_not_used():
    users = {"user": [7, 7, 8, 9], "age": [1, 1, 2, 3], "loaded": [*"abcd"]}
    assert read_log(LOG, join=users, ignore="loaded", **HOW).feature_names == ("age",)


def test_predict_joins_likewise(written, tmp_path):
    age, action = np.tile([20, 20, 60, 60], 50), np.tile([0, 1], 100)
    table = {"age": age, "action": action, "reward": 1.0 * (action == (age > 40))}
    log = read_log(table, propensity="1/2", features="age")
    learn(log, TreeLearner(depth=1)).save(tmp_path / "policy.rwp")
    files = written("user\n8\n7\n8\n"), "--join", written("user,age\n7,20\n8,60\n", "users.csv")
    arguments = ["predict", tmp_path / "policy.rwp", *files, "--unit", "user"]
    assert call(arguments).stdout == "action\n1\n0\n1\n"


def test_metrics_are_summed_from_the_rewards_within_the_window():
    offers = {"id": [1, 2, 3, 4], "time": [10, 10, 10, 30], "action": [*"abab"], "own": [5] * 4}
    orders = {"id": [1, 1, 2], "time": [11, 12, 11], "reward": [30, 10, 20], "fee": [1, 2, None]}
    refunds = {"id": [1, 1, 2, 2], "time": [9, 13, 14, 29], "refund": [100, 4, 5, 100]}
    how = {"propensity": "1/2", "id": "id", "window": 10, "missing_reward": 0}
    log = read_log(offers, rewards=[orders, refunds], metrics="own,fee,refund", **how)
    assert log.rewards.tolist() == [40, 20, 0]
    found = [log.extras[name].tolist() for name in ("own", "fee", "refund")]
    assert found == [[5, 5, 5], [3, 0, 0], [4, 5, 0]]
    with pytest.raises(ValueError, match="no column 'fees'.*Nor has the log"):
        read_log(offers, rewards=orders, metrics="fees", **how)
