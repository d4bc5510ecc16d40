import json

import numpy as np
import pytest

from reweigh import read_log
from reweigh.evaluation import evaluate

MULTI_LINE = """shared |User age:30 city=Paris
|Item id=x
0:-1.5:0.25 |Item id=y
|Item id=z

shared |User city=Rome
|Item id=x
|Item id=y

shared |User age:40
0:2:0.5 |Item id=x
|Item id=y
"""
EVENT = {
    "_label_Cost": -1,
    "_label_probability": 0.7,
    "_label_Action": 1,
    "_labelIndex": 2,
    "a": [3, 1, 2],
    "p": [0.7, 0.2, 0.1],
    "c": {"User": {"age": 30, "city": "Paris", "_id": 1}, "_multi": [{"i": 1}, {"i": 2}, {"i": 3}]},
}


def dsjson(*changes):
    return "".join(json.dumps(EVENT | change) + "\n" for change in changes)


def test_one_line_a_round(written):
    text = "1:2:0.4 'tag |n:2 f:1.5 w w | time:3\n\n| f:9\n3:-1:0.5 1 tag|n f:1\n"
    log = read_log(written(text, "log.txt"))
    assert (log.action_labels, log.actions.tolist()) == ((1, 2, 3), [0, 2])
    assert (log.rewards.tolist(), log.propensities.tolist()) == ([-2, 1], [0.4, 0.5])
    assert log.feature_names == ("n^f", "n^w", "^time")
    assert log.contexts.matrix.tolist() == [[3, 4, 3], [1, 0, 0]]
    assert log.masks.tolist() == [[True, True, True], [True, False, True]]
    assert "Left out 1 example" in log.warnings[0]


def test_multi_line(written):
    log = read_log(written(MULTI_LINE, "log.dat"))
    assert (log.actions.tolist(), log.rewards.tolist()) == ([1, 0], [1.5, -2])
    assert log.masks.tolist() == [[True, True, True], [True, True, False]]
    assert np.asarray(log.contexts).tolist() == [[30, "Paris"], [40, None]]
    assert log.candidates.mask.tolist() == log.masks.tolist()


def test_multi_line_without_shared_lines_goes_by_position(written):
    log = read_log(written("| a\n1:1:0.5 | b\n\n1:0:0.5 | a\n| b\n", "log.vw"))
    assert log.actions.tolist() == [1, 0]


def test_hashed_columns_are_the_same_in_every_file(written):
    one = read_log(written("1:1:0.5 | cat dog:2\n", "1.vw"), hash_width=64)
    two = read_log(written("1:1:0.5 | bird\n1:1:0.5 | dog:2 cat\n", "2.vw"), hash_width=64)
    assert one.contexts.matrix[0].tolist() == two.contexts.matrix[1].tolist()
    assert sorted(one.contexts.matrix[0])[-3:] == [0, 1, 2]
    assert "hashed into 64 columns" in one.warnings[0]


def test_dsjson(written):
    log = read_log(written(dsjson({}, {"_skipLearn": True}), "log.json"))
    assert (log.actions.tolist(), log.rewards.tolist()) == ([2], [1])
    assert log.probabilities.tolist() == [[0.2, 0.1, 0.7]]
    assert log.feature_names == ("User^age", "User^city")
    assert np.asarray(log.contexts).tolist() == [[30, "Paris"]]


def test_pdrop_scales_the_weight(written):
    log = read_log(written(dsjson({"pdrop": 0.9}, {}), "log.json"))
    assert log.propensities == pytest.approx([0.07, 0.7])
    assert not log.has_probabilities


def test_the_method_that_the_pdrop_warning_names_is_right(written):
    # Of 40 events, half with reward 1, the rewarded ones were kept one time in ten.
    one_action = {"a": [1], "p": [1], "_labelIndex": 0, "_label_probability": 1, "c": {}}
    events = [one_action | {"pdrop": 0.9}] * 2 + [one_action | {"_label_Cost": 0}] * 20
    log = read_log(written(dsjson(*events), "log.json"))
    assert "The default method and 'snips' allow" in log.warnings[0]
    assert evaluate("uniform", log).value == pytest.approx(20 / 40)
    assert evaluate("uniform", log, method="snips").value == pytest.approx(20 / 40)
    assert evaluate("uniform", log, method="ips").value == pytest.approx(20 / 22)


def test_dsjson_is_ordered_by_its_timestamp_on_request(written):
    text = dsjson(
        {"Timestamp": "2021-02-04T16:31:29.2460000Z"},
        {"Timestamp": "2021-02-04T16:31:29.1Z", "_label_Cost": 5},
    )
    assert read_log(written(text, "log.json"), time="timestamp").rewards.tolist() == [-5, 1]


@pytest.mark.parametrize(
    ("format", "text", "message"),
    [
        *(
            ("vw", f"1:1:0.5 | a\n2:1:0.5 | a\n{line}\n", f"line 3.*{message}")
            for line, message in [
                ("1:1:0 | a", "propensity"),
                ("1:1:1.5 | a", "propensity"),
                ("1:1 | a", "never guessed"),
                ("1:1| a", "never guessed"),
                ("1:nan:0.5 | a", "cost"),
                ("0:1:0.5 | a", "from 1"),
                ("999999999:1:0.5 | a", "past the limit"),
                ("1:1:0.5 2:1:0.5 | a", "one played action"),
                ("1:1:0.5 | a:b", "feature 'a'"),
                ("1:1:0.5 a", "before its features"),
            ]
        ),
        ("vw", MULTI_LINE + "0:1:0.5 | c\n", "line 13.*line 11 already labels"),
        ("vw", MULTI_LINE + "shared | c\n", "line 13.*empty line"),
        *(
            ("dsjson", dsjson({}, change), f"line 2.*{message}")
            for change, message in [
                ({"_label_probability": 0.2}, "propensity is 0.2"),
                ({"_label_Cost": None}, "cost"),
                ({"_labelIndex": 3}, "not among those offered"),
                ({"p": [0.7, 0.2, 0.3]}, "sum to 1.2"),
                ({"p": [1]}, "1 probabilities"),
                ({"pdrop": 1}, "pdrop"),
            ]
        ),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_example_is_refused_by_line_or_skipped(written, format, text, message):
    path = written(text, "log")
    with pytest.raises(ValueError, match=message):
        read_log(path, format=format)
    assert "Skipped 1 " in read_log(path, format=format, skip_invalid=True).warnings[0]


@pytest.mark.parametrize(
    ("name", "rounds", "mean"),
    [
        ("rcv1_raw_cb_small.vw", 1000, -0.477),
        ("cb_load.dat", 113, 0.362832),
        ("cb_test.ldf", 2, -0.5),
        ("cb_test_medium.ldf", 10, -0.5),
        ("dsjson_cb.json", 23, 0.521739),
        ("cb_test.json", 2, -0.5),
        ("cb_multi_cost.dat", 5, -2.4),
        ("cb_simple.json", 1, 1),
        ("cb_simple_pdrop.json", 1, 1),
    ],
)
def test_vowpal_wabbits_own_files(shared_data, name, rounds, mean):
    log = read_log(shared_data / "logs" / "vw" / name)
    assert (len(log), log.rewards.mean()) == (rounds, pytest.approx(mean, abs=1e-6))
